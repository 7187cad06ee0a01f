//! Whether a tree of processes keeps to its `gpu_memory`. No I/O and no clock.
//!
//! It lasts as long as the tree, so a warm function can't escape it with short calls.

use std::time::Duration;

use fairq_common::reason::Code;
use fairq_common::{Reason, units};

use crate::clock::Moment;
use crate::wire::CardUpdate;

/// A tree is killed when it has been above its budget for this many intervals.
const TOLERATED: u32 = 5;

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// For the task's log.
    Note(String),
    Stop(Reason),
}

pub struct CardBudget {
    /// On each card.
    bytes: u64,
    tolerated: Duration,
    seen_at: Moment,
    peak: u64,
    over_since: Option<Moment>,
    was_warned: bool,
    /// When its memory was last known. `None` once it has been told that it isn't.
    known_at: Option<Moment>,
}

impl CardBudget {
    pub fn new(bytes: u64, interval: Duration, now: Moment) -> Self {
        let tolerated = interval * TOLERATED;
        Self { bytes, tolerated, seen_at: now, peak: 0, over_since: None, was_warned: false, known_at: Some(now) }
    }

    pub fn take(&mut self, update: &CardUpdate) -> Option<Finding> {
        let at = Some(update.at).filter(|at| *at > self.seen_at)?;
        self.seen_at = at;
        let Some(memory) = update.most_memory() else {
            let note = "this worker can't tell which GPU processes are this task's, so its gpu_memory isn't policed";
            return self.known_at.take_if(|known| at >= *known + self.tolerated).map(|_| Finding::Note(note.into()));
        };
        (self.known_at, self.peak) = (self.known_at.and(Some(at)), self.peak.max(memory));
        if memory <= self.bytes {
            self.over_since = None;
            return None;
        }
        let [budget, memory, peak] = [self.bytes, memory, self.peak].map(units::size);
        if at >= *self.over_since.get_or_insert(at) + self.tolerated {
            let message =
                format!("the task stayed above its gpu_memory of {budget}, with a peak of {peak}; ask for more");
            return Some(Finding::Stop(Reason::new(Code::GpuOutOfMemory, message)));
        }
        let tolerated = units::duration(self.tolerated.as_millis() as u64);
        let note = format!(
            "this task holds {memory} of a GPU, above its gpu_memory of {budget}; it is stopped if that lasts {tolerated}"
        );
        (!std::mem::replace(&mut self.was_warned, true)).then_some(Finding::Note(note))
    }
}

#[cfg(test)]
mod tests {
    use fairq_common::units::GIB;

    use super::*;
    use crate::clock::ms;
    use crate::wire::CardShare;

    /// The findings of a task that booked 4 GiB, each with its second.
    fn findings(memories: &[Option<u64>]) -> Vec<(u64, Finding)> {
        let mut budget = CardBudget::new(4 * GIB, ms(2000), Moment::ZERO);
        let take = |(n, gib): (u64, &Option<u64>)| {
            let shares = vec![CardShare { memory: gib.map(|gib| gib * GIB), utilization: None }];
            Some((2 * n, budget.take(&CardUpdate { at: ms(2000 * n), shares, ..CardUpdate::default() })?))
        };
        (1..).zip(memories).filter_map(take).collect()
    }

    #[test]
    fn a_task_that_stays_above_its_budget_is_warned_and_then_stopped_with_its_peak() {
        let found = findings(&[4, 5, 9, 5, 5, 5, 5].map(Some));
        let [(4, Finding::Note(note)), (14, Finding::Stop(reason))] = &found[..] else { panic!("{found:?}") };
        assert!(note.contains("holds 5GiB") && note.contains("lasts 10s"), "{note}");
        assert!(reason.code == "gpu_out_of_memory" && reason.message.contains("4GiB, with a peak of 9GiB"), "{reason}");
    }

    #[test]
    fn spikes_cost_one_warning() {
        assert!(matches!(findings(&[5, 5, 5, 5, 5, 4].map(Some).repeat(3))[..], [(2, Finding::Note(_))]));
    }

    #[test]
    fn a_task_whose_memory_is_unknown_is_told_so_once_and_not_stopped() {
        let found = findings(&[None; 20]);
        assert!(matches!(&found[..], [(10, Finding::Note(note))] if note.contains("isn't policed")), "{found:?}");
        assert_eq!(findings(&[None, Some(1)].repeat(10)), []);
    }
}
