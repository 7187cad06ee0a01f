//! Debug logs by which one job can be followed through the worker.
//!
//! Each task gets a span with its `job`, `task`, `worker` and `user`. Keepers have no log, so the
//! daemon writes theirs from their reports. Above debug level nothing is kept.

use std::collections::HashMap;

use fairq_common::protocol::{Assignment, End, FromWorker, Order, Report, Token, Trouble};
use tracing::{Level, Span, debug, debug_span};

pub struct Spans {
    worker: String,
    runs: HashMap<Token, Run>,
}

struct Run {
    /// One span for each task, in the run's order.
    tasks: Vec<Span>,
    /// How many of the tasks have been logged as started, and as ended.
    started: usize,
    ended: usize,
}

impl Spans {
    pub fn new(worker: String) -> Self {
        Self { worker, runs: HashMap::new() }
    }

    pub fn note_orders(&mut self, orders: &[Order]) {
        if !tracing::enabled!(Level::DEBUG) {
            return;
        }
        for order in orders {
            match order {
                Order::Assign(assignment) => self.open(assignment),
                Order::Steer(steer) => {
                    for (place, span) in self.runs.get(&steer.token).iter().flat_map(|run| (0..).zip(&run.tasks)) {
                        span.in_scope(|| {
                            debug!(stop = steer.stop.contains(&place), start = steer.start, "task steered")
                        });
                    }
                }
                Order::Release(token) => {
                    for span in self.runs.remove(token).into_iter().flat_map(|run| run.tasks) {
                        span.in_scope(|| debug!("task released by the scheduler"));
                    }
                }
                _ => {}
            }
        }
    }

    fn open(&mut self, assignment: &Assignment) {
        let (worker, user, token) = (self.worker.as_str(), assignment.user.as_str(), assignment.token);
        self.runs.entry(token).or_insert_with(|| {
            let spans = assignment.tasks().map(|(leg, call)| {
                let span = debug_span!("task", job = leg.job, task = call.0, attempt = call.1, worker, user, %token);
                span.in_scope(|| debug!("task assigned"));
                span
            });
            Run { tasks: spans.collect(), started: 0, ended: 0 }
        });
    }

    pub fn note_sent(&mut self, message: &FromWorker) {
        if self.runs.is_empty() {
            return;
        }
        for report in &message.reports {
            if let Some(run) = self.runs.get_mut(&report.token) {
                run.note(report);
            }
        }
        // The worker never held an assignment of a deposed leader, and so gets no release for it.
        if let Some(heartbeat) = &message.heartbeat {
            self.runs.retain(|token, _| heartbeat.held.binary_search_by_key(token, |(held, _)| *held).is_ok());
        }
    }
}

impl Run {
    /// Only codes are logged, since a reason's message may be private.
    fn note(&mut self, report: &Report) {
        for (place, span) in self.tasks.iter().enumerate().skip(self.ended) {
            let _entered = span.enter();
            let outcome = report.outcomes.get(place);
            let current = report.current.as_ref().filter(|_| place == report.outcomes.len());
            let started = outcome.and_then(|outcome| outcome.started.as_ref()).or(current);
            if let Some(started) = started.filter(|_| place >= self.started) {
                debug!(pid = started.pid, "task started");
                self.started = place + 1;
            }
            match (outcome, &report.trouble) {
                (Some(outcome), _) => {
                    let end = match &outcome.end {
                        End::Succeeded => "succeeded",
                        End::Stopped => "stopped",
                        End::Failed(reason) | End::Faulted(reason) | End::Interrupted(reason) => reason.code.as_str(),
                    };
                    debug!(end, exit_code = outcome.exit_code, micros = outcome.micros, "task ended");
                }
                (None, Some(Trouble::Refused(reason))) => debug!(code = reason.code, "task refused"),
                (None, Some(Trouble::Lost(reason))) => debug!(code = reason.code, "task lost"),
                (None, None) if report.is_final() => debug!("task handed back"),
                (None, None) => return,
            }
            self.ended = place + 1;
        }
    }
}
