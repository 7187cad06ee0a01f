//! Takes out a card on which everything fails at once, though its driver reports nothing.
//!
//! As for a whole worker in [`health`](super::health), the job may be to blame. So it takes a
//! witness: another card of the worker that does well with the same kind of task, and has had no
//! quick failure lately.

use fairq_common::protocol::{Card, End};
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{Reason, text};

use super::allocation::Allocation;
use super::health::{FAILING, QUICK_MS, SUSPICIOUS, rest_ms};
use super::{Worker, WorkerId};
use crate::Cluster;
use crate::cluster::Timer;
use crate::jobs::outcome::Ending;

/// A card is a witness again this long after a quick failure.
const LATELY_MS: u64 = 60_000;

#[derive(Clone, Default)]
pub(super) struct CardHealth {
    /// Quick failures in a row.
    streak: u32,
    streak_began_at: Millis,
    failed_at: Option<Millis>,
    /// The kind of task that last succeeded on it, and when.
    success: Option<(u64, Millis)>,
    /// A witness spoke against it at its last failure.
    is_accused: bool,
    has_paused: bool,
    /// The end of a pause or of a rest.
    out_until: Option<Millis>,
    rests: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Witness {
    None,
    /// It runs the same kind of task, which may yet fail quickly.
    Young,
    Sure,
}

impl CardHealth {
    pub fn is_out(&self) -> bool {
        self.out_until.is_some()
    }

    fn note(&mut self, kind: u64, ending: &Ending, now: Millis) {
        match &ending.outcome.end {
            End::Failed(_) if ending.outcome.micros < QUICK_MS * 1000 => {
                self.streak_began_at = if self.streak == 0 { now } else { self.streak_began_at };
                (self.streak, self.failed_at) = (self.streak + 1, Some(now));
            }
            end @ (End::Succeeded | End::Failed(_)) => {
                (self.streak, self.has_paused, self.rests) = Default::default();
                self.success = (*end == End::Succeeded).then_some((kind, now)).or(self.success);
            }
            End::Faulted(_) | End::Stopped | End::Interrupted(_) => {}
        }
    }
}

impl Worker {
    /// While it or one of its cards is in doubt, it gets tasks one at a time.
    pub fn is_in_doubt(&self) -> bool {
        let is_in_doubt = |card: &CardHealth| card.is_accused && card.streak >= 2 && !card.is_out();
        self.health.is_in_doubt() || self.card_health.iter().any(is_in_doubt)
    }

    pub(super) fn forgive_cards(&mut self) {
        self.card_health.fill(CardHealth::default());
        self.record.failing_cards.clear();
    }
}

impl Cluster {
    /// True if these quick failures are no sign that the whole worker is broken.
    pub(super) fn judge_cards(&mut self, id: WorkerId, allocation: &Allocation, endings: &[Ending]) -> bool {
        if allocation.booking.cards.is_empty() {
            return false;
        }
        let (now, worker) = (self.now, &mut self.workers[id]);
        let cards = worker.record.offer.cards.iter().enumerate();
        let own: Vec<usize> = cards.filter(|(_, card)| allocation.has_card(&card.uuid)).map(|(at, _)| at).collect();
        let endings = || endings.iter().filter(|ending| ending.stop.is_none());
        for at in &own {
            endings().for_each(|ending| worker.card_health[*at].note(allocation.kind, ending, now));
        }
        let Some(End::Failed(last)) = endings().next_back().map(|ending| &ending.outcome.end) else { return false };
        let mut has_witness = false;
        for at in own {
            let health = self.workers[id].card_health[at].clone();
            let witness = if health.streak == 0 { Witness::None } else { self.witness(id, allocation, &health) };
            has_witness |= witness != Witness::None;
            self.workers[id].card_health[at].is_accused = witness != Witness::None;
            if health.is_out() {
                continue;
            }
            if witness == Witness::Sure && health.streak >= FAILING {
                let tasks = text::count(health.streak.into(), "task");
                // The event log is public, and the failure's message may quote the task.
                let message = format!(
                    "{tasks} in a row failed at once on it ({}), while their like did well on another card",
                    text::excerpt(&last.code)
                );
                self.rest_card(id, at, rest_ms(health.rests), Some(Reason::new(Code::GpuFailing, message)));
            } else if witness == Witness::Young && health.streak >= SUSPICIOUS && !health.has_paused {
                self.rest_card(id, at, QUICK_MS, None);
            }
        }
        has_witness
    }

    fn witness(&self, id: WorkerId, like: &Allocation, suspect: &CardHealth) -> Witness {
        let worker = &self.workers[id];
        let witness = |(card, health): (&Card, &CardHealth)| {
            if health.failed_at.is_some_and(|at| self.now < at + LATELY_MS) {
                return Witness::None;
            }
            let held = worker.allocations.iter().filter_map(|token| self.allocations.get(token));
            let alike = held.filter(|held| held.kind == like.kind && held.has_card(&card.uuid));
            match alike.map(|held| held.assigned_at).min() {
                _ if health.success.is_some_and(|(kind, at)| kind == like.kind && at >= suspect.streak_began_at) => {
                    Witness::Sure
                }
                Some(since) if since + QUICK_MS <= self.now => Witness::Sure,
                Some(_) => Witness::Young,
                None => Witness::None,
            }
        };
        worker.record.offer.cards.iter().zip(&worker.card_health).map(witness).max().unwrap_or(Witness::None)
    }

    /// Without a reason it is only a pause, in which the witness shows what it can do.
    fn rest_card(&mut self, id: WorkerId, at: usize, ms: u64, reason: Option<Reason>) {
        let until = self.now + ms;
        self.timers.insert((until, Timer::Worker(id)));
        self.change_cards(id, |worker| {
            let health = &mut worker.card_health[at];
            (health.out_until, health.has_paused) = (Some(until), true);
            health.rests += u32::from(reason.is_some());
            let uuid = &worker.record.offer.cards[at].uuid;
            worker.record.failing_cards.extend(reason.map(|reason| (uuid.clone(), reason)));
        });
    }

    /// Ends the pauses and rests that are over. A streak stays, so one more failure renews a rest.
    pub(crate) fn review_cards(&mut self, id: WorkerId) {
        let now = self.now;
        if self.workers.get(id).is_none() {
            return;
        }
        self.change_cards(id, |worker| {
            for (card, health) in worker.record.offer.cards.iter().zip(&mut worker.card_health) {
                if health.out_until <= Some(now) {
                    health.out_until = None;
                    worker.record.failing_cards.remove(&card.uuid);
                }
            }
        });
    }
}
