//! One job, with one of its tasks in detail.

use askama::Template;
use axum::Extension;
use axum::extract::Path;
use fairq_common::api::argument::{Argument, Label, Number, StateName};
use fairq_common::api::{answer, op};
use fairq_common::view::Why;
use fairq_common::{Job, State, Task, Timestamp, text as words};

use super::timeline::Timeline;
use super::{Page, PageResult, Params, Visit, argument};
use crate::text::{self, Amount, Moment, percent};

const GRID_TASKS: u64 = 500;
/// How much of an input or a result is shown. The API has all of it.
const VALUE_BYTES: usize = 4000;

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage<'a> {
    visit: &'a Visit,
    job: &'a Job,
    why: Option<Why>,
    /// Empty for a job of one task.
    grid: &'a [Task],
    has_grid: bool,
    next: Option<String>,
    task: Option<&'a Task>,
    /// The attempt whose output is shown, or 0.
    attempt: u32,
    timeline: Timeline,
}

/// A resource that a task asked for, beside what it used.
struct Use {
    name: &'static str,
    asked: String,
    used: Option<String>,
    percent: Option<f64>,
}

pub(super) async fn show(Extension(visit): Extension<Visit>, Path(id): Path<String>) -> PageResult {
    let Params { state, cursor, task, attempt, .. } = &visit.params;
    let id = Number::parse("job", &id)?;
    let job = visit.visitor.call(op::Status { job: id.into() }).await?.job;
    let waits = !job.state.is_final() && (job.state == State::Pending || job.counts.pending > 0);
    let why = if waits { Some(visit.visitor.call(op::Why { job: id.into() }).await?) } else { None };
    let has_grid = job.tasks.len() > 1 || job.endless || job.task_count() > 1;
    let answer::Tasks { tasks: grid, next } = match has_grid {
        true => {
            let (state, cursor) = (argument::<StateName>("state", state)?, argument::<Label>("cursor", cursor)?);
            visit.visitor.call(op::Tasks { job: id.into(), state, cursor, limit: Some(GRID_TASKS) }).await?
        }
        false => answer::Tasks { tasks: Vec::new(), next: None },
    };
    let chosen = match argument::<Label>("cursor", task)? {
        Some(index) => {
            visit.visitor.call(op::Tasks { cursor: Some(index), limit: Some(1), ..op::Tasks::of(id) }).await?.tasks
        }
        None => Vec::new(),
    };
    // The choice must not jump about as the tasks run, or the output would.
    let failed = grid.iter().find(|task| job.state.is_final() && task.state == State::Failed);
    let task = chosen.first().or(failed).or(grid.first()).or(job.tasks.first());
    let latest = task.map_or(0, |task| task.attempt);
    let attempt = attempt.parse().ok().filter(|number| (1..=latest).contains(number)).unwrap_or(latest);
    let timeline = Timeline::new(&visit, &job, &grid, task);
    let why = why.filter(|why| !why.reasons.is_empty() || job.state == State::Pending);
    let page = JobPage { visit: &visit, job: &job, why, grid: &grid, has_grid, next, task, attempt, timeline };
    Ok(Page::new(format!("{} · job {}", job.name, job.id), &page))
}

impl JobPage<'_> {
    fn uses(&self, task: &Task) -> Vec<Use> {
        let job = self.job;
        let row = |name, asked: Option<f64>, unasked: &str, used: Option<f64>, write: &dyn Fn(f64) -> String| Use {
            name,
            asked: asked.map_or(unasked.into(), write),
            used: used.map(write),
            percent: used.zip(asked).map(|(used, asked)| percent(used, asked)),
        };
        let (bytes, size) = (|bytes: Option<u64>| bytes.map(|bytes| bytes as f64), |bytes: f64| bytes.size());
        let span = |seconds: f64| text::span((seconds * 1000.0) as u64);
        let seconds = elapsed(task.started_at, task.finished_at).map(|ms| ms as f64 / 1000.0);
        let mean_cores = task.cpu_time.zip(seconds).map(|(busy, all)| busy / all.max(busy / 1024.0).max(0.001));
        let mut uses = vec![
            row("Cores", Some(job.cpus), "", task.peak_cpus.or(mean_cores), &|cores| cores.number()),
            row("Memory", bytes(job.memory), "no limit", bytes(task.peak_memory), &size),
        ];
        if job.gpus > 0 {
            uses.push(row("GPU memory", bytes(job.gpu_memory), "whole cards", bytes(task.peak_gpu_memory), &size));
            uses.extend(task.gpu_time.map(|held| row("GPU time", Some(held), "", task.gpu_time_used, &span)));
        }
        uses.push(row("Time", job.time_limit, "no limit", seconds, &span));
        uses
    }

    /// The job's key, and what it asks for besides cores, memory and cards.
    fn other_needs(&self) -> Vec<(&'static str, String)> {
        let job = self.job;
        let joined = |words: Vec<String>| Some(words.join(", ")).filter(|text| !text.is_empty());
        let other_needs = [
            ("Key", job.key.clone()),
            ("Schedule", job.schedule.clone()),
            ("GPU model", job.gpu_model.clone()),
            ("Resources", joined(job.resources.iter().map(|(name, amount)| format!("{amount} {name}")).collect())),
            ("Hosts", joined(job.hosts.clone())),
            ("Labels", joined(job.labels.iter().map(|(name, value)| format!("{name}={value}")).collect())),
            ("At once", job.max_parallel.map(|most| format!("at most {}", most.of("task")))),
            ("Gang", job.nodes.map(|nodes| u64::from(nodes).of("task"))),
            ("Nodes", job.node_range.map(|[least, most]| format!("{least} to {most}, as many as fit"))),
            ("Same", job.same.clone()),
            ("Near", job.near.clone()),
            ("Reservation", job.reservation.clone()),
        ];
        other_needs.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    fn values(&self, task: &Task) -> Vec<(&'static str, String)> {
        let values = [("Input", &task.input), ("Progress", &task.progress), ("Result", &task.result)];
        values
            .iter()
            .filter_map(|(name, value)| Some((*name, words::shorten(value.as_ref()?.text(), VALUE_BYTES))))
            .collect()
    }

    fn is_chosen(&self, task: &Task) -> bool {
        self.task.is_some_and(|chosen| chosen.index == task.index)
    }

    fn idle(&self, task: &Task) -> Option<String> {
        task.gpu_idle.filter(|seconds| *seconds >= 60.0).map(|seconds| text::span(seconds as u64 * 1000))
    }
}

/// The milliseconds from `start` to `end`, or until now without an end.
pub fn elapsed(start: Option<Timestamp>, end: Option<Timestamp>) -> Option<u64> {
    Some(end.map_or_else(text::now, |end| end.0).saturating_sub(start?.0))
}

/// What both a job's page and the list of jobs say of a job.
pub trait Facts {
    /// Each state with its tasks, and their part in percent.
    fn parts(&self) -> Vec<(&'static str, u64, f64)>;
    fn task_count(&self) -> u64;
    fn ended_tasks(&self) -> u64;
    /// `2 cards · 8 cores · 16GiB`.
    fn asks(&self) -> String;
    fn run_time(&self) -> String;
}

impl Facts for Job {
    fn parts(&self) -> Vec<(&'static str, u64, f64)> {
        let fairq_common::Counts { pending, running, succeeded, failed, cancelled } = self.counts;
        let all = [
            ("succeeded", succeeded),
            ("failed", failed),
            ("cancelled", cancelled),
            ("running", running),
            ("pending", pending),
        ];
        let some = all.into_iter().filter(|(_, count)| *count > 0);
        some.map(|(state, count)| (state, count, percent(count as f64, self.task_count() as f64))).collect()
    }

    fn task_count(&self) -> u64 {
        self.counts.pending + self.counts.running + self.ended_tasks()
    }

    fn ended_tasks(&self) -> u64 {
        self.counts.succeeded + self.counts.failed + self.counts.cancelled
    }

    fn asks(&self) -> String {
        let cards = match (self.gpus, self.gpu_memory) {
            (0, _) => None,
            (gpus, None) => Some(u64::from(gpus).of("card")),
            (1, Some(bytes)) => Some(format!("{} of a card", bytes.size())),
            (gpus, Some(bytes)) => Some(format!("{} of {gpus} cards", bytes.size())),
        };
        let all = [cards, Some(self.cpus.of("core")), self.memory.map(|bytes| bytes.size())];
        all.into_iter().flatten().collect::<Vec<_>>().join(" · ")
    }

    fn run_time(&self) -> String {
        elapsed(self.started_at, self.finished_at).map(text::span).unwrap_or_default()
    }
}
