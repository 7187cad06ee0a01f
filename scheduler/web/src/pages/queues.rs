//! Queues and counted resources.

use std::collections::BTreeMap;

use askama::Template;
use axum::Extension;
use fairq_common::api::answer::Queue;
use fairq_common::api::op;
use fairq_common::view::{Resource, WorkerState};

use super::{Page, PageResult, Visit};
use crate::text::{Amount, percent};

#[derive(Template)]
#[template(path = "queues.html")]
struct Queues<'a> {
    visit: &'a Visit,
    queues: Vec<Queue>,
    /// Each resource with the number of workers that count it, which is 0 for one of the whole cluster.
    resources: Vec<(&'a str, Resource, u64)>,
}

pub(super) async fn list(Extension(visit): Extension<Visit>) -> PageResult {
    let mut queues = visit.visitor.call(op::Queues {}).await?.queues;
    queues.sort_by_key(|queue| std::cmp::Reverse(queue.rank));
    let fleet = visit.app.cache.fleet(&visit.visitor).await?;
    let mut local: BTreeMap<&str, (Resource, u64)> = BTreeMap::new();
    let present = fleet.workers.iter().filter(|worker| worker.state != WorkerState::Lost);
    for (name, resource) in present.flat_map(|worker| &worker.resources) {
        let (sum, workers) = local.entry(name).or_default();
        (sum.total, sum.allocated, *workers) =
            (sum.total + resource.total, sum.allocated + resource.allocated, *workers + 1);
    }
    let shared = visit.totals.summary.resources.iter().map(|(name, resource)| (name.as_str(), *resource, 0));
    let resources = shared.chain(local.into_iter().map(|(name, (sum, workers))| (name, sum, workers))).collect();
    Ok(Page::new("Queues", &Queues { visit: &visit, queues, resources }))
}

impl Queues<'_> {
    fn booked(&self, resource: &Resource) -> f64 {
        percent(resource.allocated as f64, resource.total as f64)
    }

    fn rules(&self, queue: &Queue) -> String {
        let list = |words, names: &[String]| (!names.is_empty()).then(|| format!("{words} {}", names.join(", ")));
        let time = queue.max_time.as_ref().map(|time| format!("at most {time}"));
        let rules = [list("for", &queue.users), list("on", &queue.hosts), time, list("preempts", &queue.preempts)];
        rules.into_iter().flatten().collect::<Vec<_>>().join(" · ")
    }
}
