//! Finds the jobs that a command's options choose.

use anyhow::{Result, bail};
use fairq_common::api::op;
use fairq_common::{Error, Job, JobId, State, Timestamp, limits};
use futures_util::{StreamExt, TryStreamExt, future, stream};

use super::rows;
use crate::session::Session;
use crate::slurm::ids::{MOST_SPREAD_ELEMENTS, Name};

/// The leader works on so many lists of one client at once.
const LISTS_AT_ONCE: u64 = 4;
pub const ASKED_AT_ONCE: usize = 32;
const PAGE: u64 = 2000;

/// An empty list chooses all.
#[derive(Default)]
pub struct Selection {
    pub ids: Vec<Name>,
    pub users: Vec<String>,
    pub states: Vec<State>,
    pub names: Vec<String>,
    pub queues: Vec<String>,
    /// Tags, each with the values that it may have.
    pub tags: Vec<(&'static str, Vec<String>)>,
    pub since: Option<Timestamp>,
}

impl Selection {
    /// By id. Jobs that are named have their first tasks.
    pub async fn jobs(&self, session: &Session<'_>) -> Result<Vec<Job>> {
        let mut jobs = if self.ids.is_empty() { self.list(session).await? } else { named(&self.ids, session).await? };
        let allows = |all: &[String], one: &str| all.is_empty() || all.iter().any(|it| it == one);
        jobs.retain(|job| {
            allows(&self.users, &job.user)
                && allows(&self.names, &job.name)
                && allows(&self.queues, &job.queue)
                && self.tags.iter().all(|(name, values)| allows(values, job.tags.get(*name).map_or("", String::as_str)))
                && self.since.zip(job.finished_at).is_none_or(|(since, at)| at >= since)
        });
        jobs.sort_unstable_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        Ok(jobs)
    }

    async fn list(&self, session: &Session<'_>) -> Result<Vec<Job>> {
        let only = |all: &[String]| if let [one] = all { Some(one.clone()) } else { None };
        let request = op::Jobs {
            limit: Some(PAGE),
            user: only(&self.users),
            state: Some(self.states.clone()).filter(|states| !states.is_empty()),
            queue: only(&self.queues),
            name: only(&self.names),
            since: self.since,
            ..op::Jobs::default()
        };
        let first = session.call(&request).await?;
        let Some(below) = first.next.as_ref().and_then(|next| next.parse::<JobId>().ok()) else {
            return Ok(first.jobs);
        };
        // The rest is read as several ranges at once, and in more than that since some may be empty.
        let size = below.div_ceil(4 * LISTS_AT_ONCE).max(1);
        let ranges = (0..below).step_by(size as usize).map(|start| start..=(start + size).min(below) - 1);
        let lists = stream::iter(ranges).map(|ids| all(op::Jobs { ids: Some(ids), ..request.clone() }, session));
        lists.buffer_unordered(LISTS_AT_ONCE as usize).chain(stream::once(future::ok(first.jobs))).try_concat().await
    }
}

async fn all(mut request: op::Jobs, session: &Session<'_>) -> Result<Vec<Job>> {
    let mut jobs = Vec::new();
    loop {
        let page = session.call(&request).await?;
        jobs.extend(page.jobs);
        let Some(next) = page.next else { return Ok(jobs) };
        request.cursor = Some(next);
    }
}

/// Gives none for a job that is not there, or that the asker may not read.
pub async fn status(id: JobId, session: &Session<'_>) -> Result<Option<Job>> {
    match session.call(&op::Status { job: id.into() }).await {
        Err(Error::Refused(refusal)) if ["not_found", "forbidden"].contains(&refusal.code.as_str()) => Ok(None),
        answer => Ok(Some(answer?.job)),
    }
}

/// The jobs that hold what these names mean.
pub async fn named(names: &[Name], session: &Session<'_>) -> Result<Vec<Job>> {
    let find = async |name: &Name| {
        let Some(job) = status(name.job, session).await? else { return Ok(Vec::new()) };
        let is_array =
            job.tags.contains_key("array") || (!job.tags.contains_key("slurm") && rows::is_native_array(&job));
        if name.elements.is_some() && !is_array {
            return Ok(Vec::new());
        }
        let Some((0, count)) = place_in_array(&job) else { return Ok(vec![job]) };
        let ids = job.id..=(job.id + count - 1).min(limits::INDEX);
        let mut jobs = all(op::Jobs { ids: Some(ids), limit: Some(PAGE), ..op::Jobs::default() }, session).await?;
        let is_chosen = |job: &Job| {
            name.elements.as_ref().is_none_or(|it| index_of(job).and_then(|index| it.position_of(index)).is_some())
        };
        jobs.retain(is_chosen);
        anyhow::Ok(jobs)
    };
    stream::iter(names).map(find).buffered(ASKED_AT_ONCE).try_concat().await
}

/// The job of a name that means one allocation, and its task if that is one of fairq's arrays.
pub async fn one_task(name: &Name, session: &Session<'_>) -> Result<(JobId, Option<u64>)> {
    let Some(job) = status(name.job, session).await? else { bail!("Invalid job id specified") };
    let index = name.elements.as_ref().map(|elements| elements.index_at(0));
    match (place_in_array(&job), index) {
        (Some(_), Some(_)) => named(std::slice::from_ref(name), session)
            .await?
            .first()
            .map(|job| (job.id, None))
            .ok_or_else(|| anyhow::anyhow!("Invalid job id specified")),
        (None, None) if job.tags.contains_key("array") => {
            bail!("it is an array, so name one element, as in {}_0", job.id)
        }
        (None, Some(_)) if !job.tags.contains_key("array") => bail!("Invalid job id specified"),
        _ => Ok((job.id, index)),
    }
}

/// For an element of an array that is a job for each: its place, and how many there are.
pub fn place_in_array(job: &Job) -> Option<(u64, u64)> {
    let (place, count) = job.tags.get("element")?.split_once('/')?;
    place
        .parse()
        .ok()
        .filter(|place| *place < job.id)
        .zip(count.parse().ok().filter(|count| (1..=MOST_SPREAD_ELEMENTS).contains(count)))
}

/// The index of such an element.
pub fn index_of(job: &Job) -> Option<u64> {
    place_in_array(job).and(job.tags.get("array")?.parse().ok())
}
