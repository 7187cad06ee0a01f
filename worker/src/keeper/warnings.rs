//! When a run's current task is sent a signal: its own warning, or one that somebody has asked for.

use fairq_common::Reason;
use fairq_common::protocol::{End, SignalOrder};
use fairq_common::reason::Code;
use fairq_common::spec::{Signal, Warning};

use crate::clock::{Moment, ms};

#[derive(Default)]
pub struct Warnings {
    /// The current task's `signal`.
    pub wanted: Option<Warning>,
    /// The run's stop gives notice.
    pub precedes_stop: bool,
    pub is_draining: bool,
    sent_at: Option<Moment>,
    asked: Vec<SignalOrder>,
    last_number: u64,
}

impl Warnings {
    pub fn begin_task(&mut self, wanted: Option<Warning>) {
        (self.wanted, self.sent_at) = (wanted, None);
    }

    /// Steers repeat their orders.
    pub fn ask(&mut self, orders: Vec<SignalOrder>) {
        self.asked.extend(orders.into_iter().filter(|order| order.number > self.last_number));
        self.last_number = self.asked.last().map_or(self.last_number, |order| order.number);
    }

    /// When the next signal is due, for a task that began at `began_at`.
    pub fn next_at(&self, began_at: Moment, time_limit_ms: Option<u64>) -> Option<Moment> {
        match self.wanted.filter(|_| self.sent_at.is_none())? {
            _ if self.precedes_stop || self.is_draining => Some(began_at),
            warning => Some(began_at + ms(warning.due_after(time_limit_ms?))),
        }
    }

    /// Takes the signals for the task at this place in the run.
    pub fn take_due(&mut self, place: u32, warning_at: Option<Moment>, now: Moment) -> Vec<Signal> {
        let mut due = Vec::from_iter(self.asked.drain(..).filter(|order| order.place == place).map(|it| it.signal));
        if warning_at.is_some_and(|at| at <= now) {
            self.sent_at = Some(now);
            due.extend(self.wanted.map(|warning| warning.signal));
        }
        due
    }

    /// Until then, a task that is being stopped gets no TERM.
    pub fn notice_ends_at(&self) -> Option<Moment> {
        Some(self.sent_at? + ms(self.wanted.filter(|_| self.precedes_stop)?.notice_ms()))
    }

    /// What a task's own end counts as, and a note for its owner. A failure after the warning is its answer to that.
    pub fn interpret(&self, end: End) -> (End, Option<Reason>) {
        let Some(warning) = self.wanted.filter(|_| self.sent_at.is_some()) else { return (end, None) };
        match end {
            End::Failed(how) if how.is(Code::ExitCode) || how.is(Code::Signal) => match self.is_draining {
                true => {
                    let message = format!("was warned that its worker was stopping, and {how}");
                    (End::Interrupted(Reason::new(Code::WorkerStopped, message)), None)
                }
                false => (
                    End::Failed(Reason::new(Code::TimeLimit, format!("was warned of its time limit, and {how}"))),
                    None,
                ),
            },
            End::Succeeded => {
                let message = format!(
                    "it exited with code 0 after its {}, so it counts as finished; one that has more to do must exit with another code",
                    warning.signal
                );
                (end, Some(Reason::new(Code::Warned, message)))
            }
            end => (end, None),
        }
    }
}
