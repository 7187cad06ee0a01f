//! A job's pipeline as a graph: the jobs of its list, and those that they come after.

use std::collections::BTreeMap;

use askama::Template;
use axum::Extension;
use axum::extract::Path;
use fairq_common::api::argument::{Argument, Number};
use fairq_common::api::op;
use fairq_common::view::Condition;
use fairq_common::{Job, JobId};

use super::{Page, PageResult, Visit};
use crate::text::Amount;

const JOBS_OF_THE_LIST: u64 = 200;
/// Each of these takes a request of its own.
const OTHER_JOBS: usize = 20;
/// A job's box, and the distance from one box's corner to the next's, in pixels.
const BOX: (usize, usize) = (200, 54);
const STEP: (usize, usize) = (284, 70);

#[derive(Template)]
#[template(path = "graph.html")]
struct Graph {
    id: JobId,
    nodes: Vec<Node>,
    edges: Vec<Edge>,
    width: usize,
    height: usize,
    is_whole: bool,
}

struct Node {
    job: Job,
    x: usize,
    y: usize,
}

struct Edge {
    path: String,
    /// It is empty for success.
    label: String,
    x: usize,
    y: usize,
}

pub(super) async fn show(Extension(visit): Extension<Visit>, Path(id): Path<String>) -> PageResult {
    let id = Number::parse("job", &id)?;
    let one = |id| op::Jobs { ids: Some(id..=id), ..op::Jobs::default() };
    let own = visit.visitor.call(op::Status { job: id.into() }).await?.job;
    let [first, last] = own.pipeline.unwrap_or([id, id]);
    let from = first.max(id.saturating_sub(JOBS_OF_THE_LIST / 2).min((last + 1).saturating_sub(JOBS_OF_THE_LIST)));
    let ids = Some(from..=last.min(from + JOBS_OF_THE_LIST - 1));
    let listed = visit.visitor.call(op::Jobs { ids, limit: Some(JOBS_OF_THE_LIST), ..op::Jobs::default() }).await?.jobs;
    let mut jobs: BTreeMap<JobId, Job> = listed.into_iter().chain([own]).map(|job| (job.id, job)).collect();
    let mut asked = Vec::new();
    let missing = |jobs: &BTreeMap<JobId, Job>, asked: &[JobId]| {
        jobs.values()
            .flat_map(|job| &job.after)
            .map(|after| after.job)
            .find(|id| !jobs.contains_key(id) && !asked.contains(id))
    };
    while let Some(other) = missing(&jobs, &asked).filter(|_| asked.len() < OTHER_JOBS) {
        asked.push(other);
        jobs.extend(visit.visitor.call(one(other)).await?.jobs.into_iter().map(|job| (job.id, job)));
    }
    let is_whole = last - first < JOBS_OF_THE_LIST && missing(&jobs, &asked).is_none();
    Ok(Page::new(format!("Pipeline of job {id}"), &Graph::new(id, jobs, is_whole)))
}

impl Graph {
    /// Each job stands one column to the right of all that it comes after.
    fn new(id: JobId, jobs: BTreeMap<JobId, Job>, is_whole: bool) -> Self {
        let (mut corners, mut left) = (BTreeMap::<JobId, (usize, usize)>::new(), Vec::from_iter(jobs.values()));
        for column in 0..jobs.len() {
            let is_ready = |job: &mut &Job| {
                job.after.iter().all(|it| corners.contains_key(&it.job) || !jobs.contains_key(&it.job))
            };
            let ready = Vec::from_iter(left.extract_if(.., is_ready));
            corners.extend(ready.iter().enumerate().map(|(row, job)| (job.id, (column * STEP.0, row * STEP.1))));
        }
        let edge = |(from_x, from_y): (usize, usize), (x, y): (usize, usize), on: Condition| {
            let (from_x, from_y, y, bend) = (from_x + BOX.0, from_y + BOX.1 / 2, y + BOX.1 / 2, x - (STEP.0 - BOX.0));
            let turn = |x: usize, from, to| format!("C{0} {from} {x} {to} {0} {to}", x + 36);
            // It passes the columns between in the gap below its own row, and turns to its end in the last.
            let lane = if bend > from_x { from_y + STEP.1 / 2 } else { from_y };
            let passage = if bend > from_x { turn(from_x, from_y, lane) } else { String::new() };
            let path = format!("M{from_x} {from_y}{passage}H{bend}{}H{x}", turn(bend, lane, y));
            Edge {
                path,
                label: if on == Condition::Success { String::new() } else { on.to_string() },
                x: x - 6,
                y: y - 5,
            }
        };
        let pairs = jobs.values().flat_map(|job| job.after.iter().map(|after| (after.job, job.id, after.on)));
        let edges =
            pairs.filter_map(|(from, to, on)| Some(edge(*corners.get(&from)?, *corners.get(&to)?, on))).collect();
        let node = |job: Job| corners.get(&job.id).map(|(x, y)| Node { job, x: *x, y: *y });
        let nodes = Vec::from_iter(jobs.into_values().filter_map(node));
        let furthest = |side: fn(&Node) -> usize| nodes.iter().map(side).max().unwrap_or(0);
        let (width, height) = (furthest(|node| node.x) + BOX.0, furthest(|node| node.y) + STEP.1);
        Self { id, nodes, edges, width, height, is_whole }
    }

    fn progress(&self, job: &Job) -> String {
        let counts = job.counts;
        match counts.pending + counts.running + counts.succeeded + counts.failed + counts.cancelled {
            ..=1 => format!("job {}", job.id),
            all => format!("{}/{}", counts.succeeded.number(), all.number()),
        }
    }
}
