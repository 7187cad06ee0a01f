//! When a run's current task is sent a signal: its own warning, or one that somebody has asked for.

use fairq_common::Reason;
use fairq_common::protocol::{End, Notice, SignalOrder};
use fairq_common::reason::Code;
use fairq_common::spec::{Signal, Warning};

use crate::clock::{self, Moment, ms};

#[derive(Default)]
pub struct Warnings {
    /// The current task's `signal`.
    pub wanted: Option<Warning>,
    /// How much notice the run's stop gives, if any.
    pub notice: Option<Notice>,
    /// When the keeper first heard of a stop with notice, and of its worker's drain.
    stopped_at: Option<Moment>,
    drained_at: Option<Moment>,
    sent_at: Option<Moment>,
    asked: Vec<SignalOrder>,
    last_number: u64,
}

impl Warnings {
    pub fn begin_task(&mut self, wanted: Option<Warning>) {
        (self.wanted, self.sent_at) = (wanted, None);
    }

    pub fn give_notice(&mut self, notice: Option<Notice>) {
        (self.notice, self.stopped_at) = (notice, self.stopped_at.or(notice.map(|_| clock::now())));
    }

    pub fn drain(&mut self) {
        self.drained_at.get_or_insert_with(clock::now);
    }

    pub fn is_draining(&self) -> bool {
        self.drained_at.is_some()
    }

    /// Steers repeat their orders.
    pub fn ask(&mut self, orders: Vec<SignalOrder>) {
        self.asked.extend(orders.into_iter().filter(|order| order.number > self.last_number));
        self.last_number = self.asked.last().map_or(self.last_number, |order| order.number);
    }

    /// When the next warning is due, for a task that began at `began_at`. One that was warned already is warned again
    /// if its limit has moved since, or if a stop comes after that notice has run out.
    pub fn next_at(&self, began_at: Moment, time_limit_ms: Option<u64>) -> Option<Moment> {
        let warning = self.wanted?;
        let is_new = |at: &Moment, pause| self.sent_at.is_none_or(|sent| sent + pause < *at);
        let of_limit =
            time_limit_ms.map(|limit| began_at + ms(warning.due_after(limit))).filter(|at| is_new(at, ms(0)));
        let of_stop = self.stopped_at.filter(|_| self.notice.is_some()).max(self.drained_at);
        clock::earliest([of_limit, of_stop.filter(|at| is_new(at, self.notice_time(warning)))])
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
        Some(self.sent_at? + self.notice_time(self.wanted.filter(|_| self.notice.is_some())?))
    }

    fn notice_time(&self, warning: Warning) -> std::time::Duration {
        ms(if self.notice == Some(Notice::Whole) { warning.before_ms } else { warning.notice_ms() })
    }

    /// What a task's own end counts as, and a note for its owner. A failure after the warning is its answer to that.
    pub fn interpret(&self, end: End) -> (End, Option<Reason>) {
        let is_current = |warning: &Warning| {
            self.sent_at.is_some_and(|at| self.is_draining() || clock::now() <= at + ms(warning.before_ms))
        };
        let Some(warning) = self.wanted.filter(is_current) else { return (end, None) };
        match end {
            End::Failed(how) if how.is(Code::ExitCode) || how.is(Code::Signal) => match self.is_draining() {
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
