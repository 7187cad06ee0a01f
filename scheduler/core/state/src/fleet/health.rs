//! The streaks of quick failures on a worker and on each of its cards, and the rests that they earn.

use fairq_common::Reason;
use fairq_common::protocol::End;
use fairq_common::time::Millis;

use super::{Fleet, Worker, WorkerId};
use crate::allocations::{Allocation, Ending};

/// A failure within this time is a quick one.
pub const QUICK_MS: u64 = 2000;
/// A longer streak is taken for a broken job, and excuses no later one.
const LONGEST_DOUBT: u32 = 32;
/// A streak that a success has ended counts as usual for this long.
const USUAL_MS: u64 = 10_000;

#[derive(Default)]
pub struct Health {
    /// Quick failures in a row.
    pub streak: u32,
    /// Those of them that were the worker's own fault.
    pub faults: u32,
    /// When it last failed quickly.
    pub failed_at: Millis,
    pub paused_at: Option<Millis>,
    /// How many rests this streak has earned.
    pub rests: u32,
    /// The longest streak that a success has lately ended.
    usual_streak: u32,
    /// When a success last ended any streak.
    usual_at: Millis,
    /// The end of a pause or of a rest.
    out_until: Option<Millis>,
}

#[derive(Clone, Default)]
pub struct CardHealth {
    /// Quick failures in a row.
    pub streak: u32,
    pub streak_began_at: Millis,
    pub failed_at: Option<Millis>,
    /// The kind of task that last succeeded on it, and when.
    pub success: Option<(u64, Millis)>,
    pub has_paused: bool,
    /// How many rests this streak has earned.
    pub rests: u32,
    /// Another card did well at its last failure.
    is_accused: bool,
    /// The end of a pause or of a rest.
    out_until: Option<Millis>,
}

/// A time without work. Without a reason it is only a pause, which is neither stored nor shown.
pub struct Rest {
    pub until: Millis,
    pub reason: Option<Reason>,
}

impl Health {
    pub fn is_paused(&self) -> bool {
        self.out_until.is_some()
    }

    /// In an array of which many tasks fail, streaks come by chance. So a streak counts only as far as
    /// it goes beyond twice the longest that a success has lately ended.
    pub fn unusual_streak(&self) -> u32 {
        self.streak.saturating_sub(2 * self.usual_streak)
    }

    fn end_streak(&mut self, now: Millis) {
        if (1..=LONGEST_DOUBT).contains(&self.streak) && self.faults == 0 && self.rests == 0 {
            (self.usual_streak, self.usual_at) = (self.usual_streak.max(self.streak), now);
        }
        (self.streak, self.faults, self.paused_at, self.rests) = Default::default();
    }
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
            _ => {}
        }
    }
}

impl Worker {
    /// Whether it or one of its cards may be about to earn a rest.
    pub fn is_in_doubt(&self) -> bool {
        let is_in_doubt = |card: &CardHealth| card.is_accused && card.streak >= 2 && !card.is_out();
        (2..LONGEST_DOUBT).contains(&self.health.unusual_streak()) || self.card_health.iter().any(is_in_doubt)
    }

    /// Forgets its own failures.
    pub(super) fn forgive(&mut self) {
        (self.health, self.record.failing) = Default::default();
    }

    pub(super) fn forgive_cards(&mut self) {
        self.card_health.fill(CardHealth::default());
        self.record.failing_cards.clear();
    }
}

impl Fleet {
    /// Counts the ends of an allocation's tasks towards each of its cards.
    pub fn note_card_endings(&mut self, id: WorkerId, allocation: &Allocation, endings: &[Ending], now: Millis) {
        let worker = self.edit(id);
        for (_, health) in worker
            .record
            .offer
            .cards
            .iter()
            .zip(&mut worker.card_health)
            .filter(|(card, _)| allocation.has_card(&card.uuid))
        {
            for ending in endings.iter().filter(|ending| ending.stop.is_none()) {
                health.note(allocation.kind, ending, now);
            }
        }
    }

    /// Counts the ends of tasks towards the worker, leaving out failures that are `down_to_cards`. It gives
    /// the last reason, if they have lengthened the streak.
    pub fn note_endings<'a>(
        &mut self,
        id: WorkerId,
        endings: &'a [Ending],
        down_to_cards: bool,
        now: Millis,
    ) -> Option<&'a Reason> {
        let health = &mut self.edit(id).health;
        if now > health.usual_at + USUAL_MS {
            health.usual_streak = 0;
        }
        let mut last = None;
        for ending in endings.iter().filter(|ending| ending.stop.is_none()) {
            match &ending.outcome.end {
                End::Faulted(reason) => {
                    (health.faults, health.streak, last) = (health.faults + 1, health.streak + 1, Some(reason))
                }
                End::Failed(_) if down_to_cards => {}
                End::Failed(reason) if ending.outcome.micros < QUICK_MS * 1000 => {
                    (health.streak, last) = (health.streak + 1, Some(reason))
                }
                End::Succeeded | End::Failed(_) => {
                    health.end_streak(now);
                    last = None;
                }
                _ => {}
            }
        }
        health.failed_at = if last.is_some() { now } else { health.failed_at };
        last
    }

    pub fn accuse_card(&mut self, id: WorkerId, at: usize, is_accused: bool) {
        self.edit(id).card_health[at].is_accused = is_accused;
    }

    pub fn rest(&mut self, id: WorkerId, rest: Rest, now: Millis) {
        let worker = self.edit(id);
        worker.health.out_until = Some(rest.until);
        if rest.reason.is_some() {
            worker.record.failing = rest.reason;
            worker.health.rests += 1;
            self.publish(id);
        } else {
            worker.health.paused_at = Some(now);
            self.reindex(id, false);
        }
    }

    pub fn rest_card(&mut self, id: WorkerId, at: usize, rest: Rest) {
        self.change_cards(id, |worker| {
            let health = &mut worker.card_health[at];
            (health.out_until, health.has_paused) = (Some(rest.until), true);
            health.rests += u32::from(rest.reason.is_some());
            let uuid = &worker.record.offer.cards[at].uuid;
            worker.record.failing_cards.extend(rest.reason.map(|reason| (uuid.clone(), reason)));
        });
    }

    /// Ends the pauses and rests that are over. A streak stays, so one more failure renews a rest.
    pub fn end_rests(&mut self, id: WorkerId, now: Millis) {
        let Some(worker) = self.slots.get_mut(id.0).and_then(Option::as_mut) else { return };
        if worker.health.out_until <= Some(now) {
            worker.health.out_until = None;
            if worker.record.failing.take().is_some() {
                self.publish(id);
            }
            self.reindex(id, false);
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
