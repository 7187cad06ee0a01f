//! A card that fails usually ends its task before the next sample shows why. So a task that has
//! failed on real cards waits for a fresh sample, and is requeued if a card is to blame.

use fairq_common::protocol::{End, Outcome};

use super::Keeper;
use crate::cards::patience;
use crate::clock;
use crate::wire::FromKeeper;

/// The keeper itself stopped these, for what the task did.
const LIMITS: [&str; 3] = ["time_limit", "out_of_memory", "gpu_out_of_memory"];

impl Keeper {
    pub(super) fn blame_cards(&mut self, outcome: Outcome) -> Outcome {
        let (Some(interval), Some(_), End::Failed(reason) | End::Faulted(reason)) =
            (self.launcher.grant.interval, &outcome.started, &outcome.end)
        else {
            return outcome;
        };
        if LIMITS.contains(&reason.code.as_str()) {
            return outcome;
        }
        // By then a card that hangs has been withdrawn.
        let asked_at = clock::now();
        let deadline = asked_at + patience(interval) + interval * 2;
        self.desk.send(FromKeeper::SampleNow);
        loop {
            let glance = self.desk.run().glance.take();
            if let Some(fault) = glance.as_ref().and_then(|glance| glance.fault.clone()) {
                let end = End::Interrupted(fault);
                self.desk.run().stop_with(end.clone());
                return Outcome { end, ..outcome };
            }
            let is_cleared = glance.is_some_and(|glance| glance.at >= asked_at);
            // An interruption may be for this very fault, which the next glance names again.
            let is_cancelled = self.desk.run().stop == Some(End::Stopped);
            if is_cleared || is_cancelled || !self.desk.has_daemon() || clock::now() >= deadline {
                return outcome;
            }
            self.wait_between_tasks(Some(deadline));
        }
    }
}
