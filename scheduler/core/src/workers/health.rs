//! Takes out a worker on which everything fails at once, before it burns through the queue.
//!
//! A broken job fails at once too, and must not take workers away from everyone. So unless the
//! worker itself owns up to the fault, it is taken out only while the same kind of task does well
//! on another worker. It is tried again after a rest, which doubles.
//!
//! In an array of which many tasks fail, streaks of failures come by chance. So a streak counts only
//! as far as it goes beyond twice the longest that a success has lately ended.

use fairq_common::protocol::End;
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{Reason, text};

use super::WorkerId;
use super::allocation::Allocation;
use crate::Cluster;
use crate::cluster::Timer;
use crate::jobs::outcome::Ending;

pub(super) const QUICK_MS: u64 = 2000;
/// Quick failures in a row after which the worker pauses, while the others show what they can do.
pub(super) const SUSPICIOUS: u32 = 5;
pub(super) const FAILING: u32 = 8;
const FAULTS: u32 = 3;
/// A longer streak is taken for a broken job: its tasks travel in runs again, and it excuses no later one.
const LONGEST_DOUBT: u32 = 4 * FAILING;
const USUAL_MS: u64 = 10_000;
pub(super) const FIRST_REST_MS: u64 = 30_000;
const LONGEST_REST_MS: u64 = 15 * 60_000;

#[derive(Default)]
pub(crate) struct Health {
    /// Quick failures in a row.
    streak: u32,
    /// The longest streak that a success has lately ended, and when one last ended any.
    usual: (u32, Millis),
    /// Those that were the worker's own fault.
    faults: u32,
    /// When it last failed quickly.
    failed_at: Millis,
    paused_at: Option<Millis>,
    /// The end of a pause or of a rest.
    out_until: Option<Millis>,
    rests: u32,
}

impl Health {
    pub fn is_paused(&self) -> bool {
        self.out_until.is_some()
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        (2..LONGEST_DOUBT).contains(&self.unusual_streak())
    }

    fn unusual_streak(&self) -> u32 {
        self.streak.saturating_sub(2 * self.usual.0)
    }

    fn end_streak(&mut self, now: Millis) {
        if (1..=LONGEST_DOUBT).contains(&self.streak) && self.faults == 0 && self.rests == 0 {
            self.usual = (self.usual.0.max(self.streak), now);
        }
        (self.streak, self.faults, self.paused_at, self.rests) = Default::default();
    }
}

pub(super) fn rest_ms(earlier_rests: u32) -> u64 {
    (FIRST_REST_MS << earlier_rests.min(10)).min(LONGEST_REST_MS)
}

impl Cluster {
    pub(super) fn judge_health(&mut self, id: WorkerId, allocation: &Allocation, endings: &[Ending]) {
        let is_down_to_cards = self.judge_cards(id, allocation, endings);
        let (now, health) = (self.now, &mut self.workers[id].health);
        if now > health.usual.1 + USUAL_MS {
            health.usual.0 = 0;
        }
        let mut last = None;
        for ending in endings.iter().filter(|ending| ending.stop.is_none()) {
            match &ending.outcome.end {
                End::Faulted(reason) => {
                    (health.faults, health.streak, last) = (health.faults + 1, health.streak + 1, Some(reason))
                }
                End::Failed(_) if is_down_to_cards => {}
                End::Failed(reason) if ending.outcome.micros < QUICK_MS * 1000 => {
                    (health.streak, last) = (health.streak + 1, Some(reason))
                }
                End::Succeeded | End::Failed(_) => {
                    health.end_streak(now);
                    last = None;
                }
                End::Stopped | End::Interrupted(_) => {}
            }
        }
        let Some(last) = last else { return };
        health.failed_at = now;
        if health.is_paused() || (health.unusual_streak() < SUSPICIOUS && health.faults < FAULTS) {
            return;
        }
        let (streak, faults, paused_at) = (health.unusual_streak(), health.faults, health.paused_at);
        let tasks = text::count(health.streak.into(), "task");
        if faults >= FAULTS {
            return self.take_out(id, format!("{tasks} in a row could not be run here; the last: {last}"));
        }
        match paused_at {
            None if self.runs_elsewhere(id, allocation, now + QUICK_MS) => {
                self.workers[id].health.paused_at = Some(now);
                self.rest(id, QUICK_MS);
            }
            Some(paused_at) if streak >= FAILING && self.does_well_elsewhere(id, allocation, paused_at) => {
                // The event log is public, and the message may quote the task.
                self.take_out(
                    id,
                    format!(
                        "{tasks} in a row failed at once here ({}), while their like did well elsewhere",
                        last.code
                    ),
                );
            }
            _ => {}
        }
    }

    /// Whether a worker that has not been failing holds this kind of task, and will have held it
    /// for longer than a quick failure takes by `at`.
    fn runs_elsewhere(&self, id: WorkerId, like: &Allocation, at: Millis) -> bool {
        let mut others = self.workers.iter().filter(|(other, worker)| *other != id && worker.health.streak == 0);
        let is_like = |allocation: &Allocation| allocation.kind == like.kind && allocation.assigned_at + QUICK_MS <= at;
        others.any(|(_, worker)| worker.allocations.iter().filter_map(|token| self.allocations.get(token)).any(is_like))
    }

    fn does_well_elsewhere(&self, id: WorkerId, like: &Allocation, since: Millis) -> bool {
        let is_sound = |name: &str| {
            self.workers.id(name).is_some_and(|other| other != id && self.workers[other].health.failed_at < since)
        };
        self.last_success(like).is_some_and(|(worker, at)| at > since && is_sound(worker))
            || self.runs_elsewhere(id, like, self.now)
    }

    fn take_out(&mut self, id: WorkerId, message: String) {
        let worker = &mut self.workers[id];
        worker.record.failing =
            Some(Reason::new(Code::Failing, format!("{message}. It is tried again later, or on `fairq resume`")));
        let rest = rest_ms(worker.health.rests);
        worker.health.rests += 1;
        self.rest(id, rest);
        self.worker_changed(id);
    }

    fn rest(&mut self, id: WorkerId, ms: u64) {
        self.workers[id].health.out_until = Some(self.now + ms);
        self.timers.insert((self.now + ms, Timer::Worker(id)));
        self.reconsider(id, false);
    }

    /// Ends a pause or a rest that is over. The streak stays, so one more failure renews a rest.
    pub(crate) fn review_health(&mut self, id: WorkerId) {
        if self.workers.get(id).is_none_or(|worker| worker.health.out_until > Some(self.now)) {
            return;
        }
        self.workers[id].health.out_until = None;
        if self.workers[id].record.failing.take().is_some() {
            self.worker_changed(id);
        }
        self.reconsider(id, false);
    }
}
