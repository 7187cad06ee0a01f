//! When a job's attempts ran, from its submission to its end.

use askama::Template;
use fairq_common::{Attempt, Job, State, Task, Timestamp};

use super::Visit;
use super::job::elapsed;
use crate::text::{self, Moment, percent};

/// Further tasks of an array that are drawn under the chosen one.
const OTHER_TASKS: usize = 7;
/// The latest attempts of the chosen task.
const ATTEMPTS: usize = 20;

#[derive(Template)]
#[template(path = "timeline.html")]
pub struct Timeline {
    rows: Vec<Row>,
    from: Timestamp,
    length: String,
}

struct Row {
    label: String,
    link: Option<String>,
    note: String,
    /// Each bar's state, with its start and its width in percent.
    bars: Vec<(State, f64, f64)>,
}

impl Timeline {
    pub(super) fn new(visit: &Visit, job: &Job, grid: &[Task], chosen: Option<&Task>) -> Self {
        let from = job.submitted_at;
        let length = elapsed(Some(from), job.finished_at).unwrap_or(0);
        let bar = |state, start: Timestamp, end| {
            let part = |ms: u64| percent(ms as f64, length as f64);
            (state, part(start.0.saturating_sub(from.0)), part(elapsed(Some(start), end).unwrap_or(0)))
        };
        let bar_of = |attempt: &Attempt| {
            Some(bar(attempt.state, attempt.started_at.or(attempt.finished_at)?, attempt.finished_at))
        };
        let attempts = chosen.map_or(&[][..], |task| &task.attempts);
        let first_start = attempts.first().and_then(|first| first.started_at.or(first.finished_at)).or(job.finished_at);
        let mut rows = vec![Row {
            label: "Waiting".into(),
            link: None,
            note: text::span(elapsed(Some(from), first_start).unwrap_or(0)),
            bars: vec![bar(State::Pending, from, first_start)],
        }];
        rows.extend(attempts[attempts.len().saturating_sub(ATTEMPTS)..].iter().map(|attempt| Row {
            label: match chosen.filter(|_| !grid.is_empty()) {
                Some(task) if attempts.len() == 1 => format!("Task {}", task.index),
                Some(task) => format!("Task {}, attempt {}", task.index, attempt.attempt),
                None => format!("Attempt {}", attempt.attempt),
            },
            link: Some(visit.with("attempt", attempt.attempt)),
            note: describe(attempt),
            bars: bar_of(attempt).into_iter().collect(),
        }));
        let others = grid.iter().filter(|task| chosen.is_none_or(|chosen| task.index > chosen.index));
        rows.extend(others.filter_map(|task| Some((task, task.attempts.last()?))).take(OTHER_TASKS).map(
            |(task, last)| Row {
                label: format!("Task {}", task.index),
                link: Some(visit.with("task", task.index)),
                note: describe(last),
                bars: task.attempts.iter().filter_map(bar_of).collect(),
            },
        ));
        Self { rows, from, length: text::span(length) }
    }
}

fn describe(attempt: &Attempt) -> String {
    let time = elapsed(attempt.started_at, attempt.finished_at).map(|ms| format!(", {}", text::span(ms)));
    let reason = attempt.reason.as_ref().map(|reason| format!(": {reason}"));
    format!("{} on {}{}{}", attempt.state, attempt.worker, time.unwrap_or_default(), reason.unwrap_or_default())
}
