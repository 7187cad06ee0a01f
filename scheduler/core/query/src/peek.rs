//! Pages of tasks.
//!
//! Unfinished tasks are in memory and finished ones in the store. A [`Peek`] copies the first part,
//! so that the second can be read and merged away from the scheduling loop.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairq_common::json::to_bytes;
use fairq_common::protocol::Outcome;
use fairq_common::spec::{DEFAULT_QUEUE, JobSpec};
use fairq_common::time::Millis;
use fairq_common::{JobId, State, Timestamp, limits, view};
use fairq_state::jobs::task::{AttemptRecord, Shelf, TaskRecord};
use fairq_state::jobs::{Job, Jobs};

use crate::{Query, hints};

/// How many tasks `status` shows.
pub const FIRST_TASKS: usize = 100;

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub from: From,
    pub limit: usize,
    pub state: Option<State>,
}

#[derive(Clone, Copy, Debug)]
pub enum From {
    Start,
    Index(u64),
}

impl Window {
    pub const STATUS: Self = Self { from: From::Start, limit: FIRST_TASKS, state: None };

    fn shows(&self, state: State) -> bool {
        self.state.is_none_or(|wanted| wanted == state)
    }
}

#[derive(Clone, Debug)]
pub struct Peek {
    pub job: view::Job,
    pub spec: Arc<JobSpec>,
    pub window: Window,
    /// The window's first position.
    pub start: u64,
    /// The shelves that may hold more of the window.
    pub shelves: Vec<Shelf>,
    /// By position. The last attempt of a task that is starting or running has not ended.
    pub tasks: BTreeMap<u64, TaskRecord>,
    /// Nothing from this position on can be shown yet, since a shelf was not read that far.
    horizon: Option<u64>,
    ready_at: Option<Millis>,
}

impl Peek {
    /// All that a job itself knows of `window`.
    pub fn of(job: &Job, window: Window) -> Self {
        let spec = job.spec.to_arc();
        let start = match window.from {
            From::Start => job.record.kept.from,
            From::Index(index) => spec.position_from(index),
        };
        let mut tasks = BTreeMap::new();
        // One more than the limit shows whether there is a next page.
        let most = window.limit + 1;
        if window.shows(State::Pending) {
            tasks.extend(job.record.fresh.from(start).take(most).map(|position| (position, TaskRecord::default())));
            tasks.extend(job.record.gated.from(start).take(most).map(|position| (position, TaskRecord::default())));
            let waiting = job.due.range(start..).take(most).chain(job.backing_off.range(start..).take(most));
            tasks.extend(waiting.map(|position| (*position, job.tried[position].clone())));
        }
        if window.shows(State::Running) {
            // A member holds its allocation, and may be run again, until its whole gang has ended.
            let running =
                |position: &u64| (*position, TaskRecord { state: State::Running, ..job.tried[position].clone() });
            tasks.extend(job.ended.range(start..).map(running));
        }
        if window.shows(State::Cancelled) {
            let task =
                TaskRecord { state: State::Cancelled, reason: Some(job.cancel_reason()), ..TaskRecord::default() };
            let tail = job.endless_tail(&job.record.dropped);
            let dropped = job
                .record
                .dropped
                .iter()
                .filter(|range| Some(range) != tail.as_ref())
                .flat_map(|range| range.start.max(start)..range.end);
            tasks.extend(dropped.take(most).map(|position| (position, task.clone())));
        }
        let is_wanted = |shelf: &Shelf| {
            job.record.may_use(*shelf)
                && (*shelf == Shelf::Exec || window.state.is_none_or(|state| Shelf::of(state) == *shelf))
        };
        let shelves = Shelf::FINAL.into_iter().chain([Shelf::Exec]).filter(is_wanted).collect();
        Self {
            job: job.record.view(job.id),
            spec,
            window,
            start,
            shelves,
            tasks,
            horizon: None,
            ready_at: job.record.ready_at(),
        }
    }

    /// The status of a job that has finished in this turn.
    pub fn of_finished(jobs: &Jobs, id: JobId) -> Self {
        let job = &jobs[id];
        let mut peek = Self::of(job, Window::STATUS);
        let written = jobs.written_result(id, 0);
        if let Some(task) = written.filter(|_| job.spec.task_count() == 1 && !job.record.may_use(Shelf::Exec)) {
            peek.tasks.insert(0, task.clone());
            peek.shelves.clear();
        }
        peek
    }
}

impl Query<'_> {
    /// `None` if the job is not in memory.
    pub fn peek(&self, id: JobId, window: Window) -> Option<Peek> {
        let job = self.job(id)?;
        let mut peek = Peek::of(job, window);
        peek.job = self.explained(job, &mut Default::default());
        let mut placed = Vec::new();
        for allocation in job.allocations.iter().chain(job.execs.values()).map(|token| &self.state.allocations[*token])
        {
            for (nth, task) in allocation.open_tasks().filter(|task| task.job == id).enumerate() {
                let state = match nth {
                    0 if allocation.current_task() == Some(task) => State::Running,
                    0 => State::Starting,
                    _ => State::Pending,
                };
                placed.extend((task.position >= peek.start && window.shows(state)).then_some((
                    task.position,
                    state,
                    allocation,
                )));
            }
        }
        placed.sort_unstable_by_key(|(position, ..)| *position);
        for (position, state, allocation) in placed.into_iter().take(window.limit + 1) {
            let mut task = job.tried.get(&position).cloned().unwrap_or_default();
            if state != State::Pending {
                let started = allocation.current.clone().filter(|_| state == State::Running);
                let cards = allocation.card_use.clone().filter(|_| state == State::Running);
                let (number, outcome) = (task.attempts_made() + 1, Outcome { started, cards, ..Outcome::default() });
                task.push(AttemptRecord {
                    number,
                    state,
                    site: allocation.site(),
                    outcome,
                    ..AttemptRecord::default()
                });
                (task.state, task.reason) = (state, None);
            }
            peek.tasks.insert(position, task);
        }
        Some(peek)
    }
}

impl Peek {
    /// Adds members of one shelf, in order. `has_more` if the shelf goes on after them.
    pub fn add(&mut self, members: &[Vec<u8>], has_more: bool) {
        let (mut end, mut added) = (self.start, 0);
        for (_, first, bytes) in members.iter().filter_map(|member| Shelf::split(member)) {
            if added > self.window.limit {
                return;
            }
            end = end.max(first + 1);
            for (position, task) in
                (first..).zip(TaskRecord::decode(bytes).unwrap_or_default()).filter(|(at, _)| *at >= self.start)
            {
                // What memory said is older, and matches the job's counts.
                if self.window.shows(task.state) {
                    self.tasks.entry(position).or_insert(task);
                    added += 1;
                }
                end = position + 1;
            }
        }
        if has_more {
            self.horizon = Some(self.horizon.map_or(end, |horizon| horizon.min(end)));
        }
    }

    /// The window's tasks as far as they fit a page, and the index at which the next page starts.
    pub fn page(&self) -> (Vec<view::Task>, Option<u64>) {
        let (mut tasks, mut bytes) = (Vec::new(), 0);
        for (position, record) in self.tasks.range(..self.horizon.unwrap_or(u64::MAX)) {
            let mut task = record.view();
            task.index = self.spec.index_at(*position);
            task.member = self.spec.member_at(*position).map(|(member, _)| member.name.clone());
            task.exec = *position >= self.spec.first_exec();
            task.input = self.spec.input_at(*position).filter(|_| !task.exec);
            if let Some(last) = record.attempts.last().filter(|_| task.state.is_final()) {
                task.hints = hints::of(&self.job, self.spec.task_at(*position), &task, &last.outcome);
            }
            if task.state == State::Pending && task.reason.is_none() && self.job.state == State::Pending {
                task.reason.clone_from(&self.job.reason);
            }
            bytes += to_bytes(&task).len();
            if tasks.len() == self.window.limit || (bytes > limits::PAGE_BYTES && !tasks.is_empty()) {
                return (tasks, Some(task.index));
            }
            tasks.push(task);
        }
        (
            tasks,
            self.horizon
                .filter(|horizon| {
                    !self.spec.is_array() || *horizon < self.spec.task_count() || self.shelves.contains(&Shelf::Exec)
                })
                .map(|horizon| self.spec.index_at(horizon)),
        )
    }

    /// The job's spec, with what `update` and `retry` have changed.
    pub fn current_spec(&self) -> JobSpec {
        let (mut spec, job) = (JobSpec::clone(&self.spec), &self.job);
        let (priority, time_limit_ms) =
            (spec.priority.unwrap_or(0), job.time_limit.map(|seconds| (seconds * 1000.0).round() as u64));
        let is_updated = |field: &str| {
            (field == "priority" && job.priority != priority)
                || (field == "time_limit" && time_limit_ms != spec.time_limit_ms)
        };
        spec.defaulted.fields = spec.defaulted.fields.iter().filter(|field| !is_updated(field)).cloned().collect();
        spec.priority = (spec.priority.is_some() || job.priority != 0).then_some(job.priority);
        spec.queue = (spec.queue.is_some() || job.queue != DEFAULT_QUEUE).then(|| job.queue.clone());
        JobSpec { time_limit_ms, ..spec }
    }

    /// The job with its first tasks.
    pub fn status(self) -> view::Job {
        let (tasks, _) = self.page();
        let (mut job, demand) = (self.job, self.spec.task_at(0).demand.clone());
        (job.gpu_model, job.resources, job.hosts, job.labels) =
            (demand.gpu_model, demand.resources.to_map(), demand.hosts.to_vec(), demand.labels.to_map());
        (job.max_parallel, job.nodes) =
            (self.spec.max_parallel, self.spec.is_gang().then(|| self.spec.task_count() as u32));
        (job.node_range, job.reservation) = (self.spec.node_range, self.spec.reservation.clone());
        (job.same, job.near) = (self.spec.same.clone(), self.spec.near.clone());
        job.ready_at = self.ready_at.map(Timestamp);
        job.tasks = tasks;
        job
    }
}
