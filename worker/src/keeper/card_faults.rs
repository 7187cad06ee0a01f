//! A card that fails usually ends its task before the next sample shows why. So a task that has
//! failed on real cards waits for a fresh sample, and is requeued if that shows a fault.

use fairq_common::protocol::{End, Outcome};
use fairq_common::reason::Code;

use super::Keeper;
use crate::cards::patience;
use crate::clock;
use crate::wire::FromKeeper;

/// A task that ended with one of these codes was stopped by the keeper, for what it did.
const LIMITS: [Code; 3] = [Code::TimeLimit, Code::OutOfMemory, Code::GpuOutOfMemory];

impl Keeper {
    pub(super) fn check_for_card_fault(&mut self, outcome: Outcome) -> Outcome {
        let (Some(interval), Some(_), End::Failed(reason) | End::Faulted(reason)) =
            (self.workspace.cards.interval, &outcome.started, &outcome.end)
        else {
            return outcome;
        };
        if LIMITS.iter().any(|code| reason.is(*code)) {
            return outcome;
        }
        let asked_at = clock::now();
        // A card that hangs is withdrawn before this deadline.
        let deadline = asked_at + patience(interval) + interval * 2;
        self.main.send(FromKeeper::SampleNow);
        loop {
            let update = self.main.run().card_update.take();
            if let Some(fault) = update.as_ref().and_then(|update| update.fault.clone()) {
                let end = End::Interrupted(fault);
                self.main.run().stop_with(end.clone());
                return Outcome { end, ..outcome };
            }
            let is_cleared = update.is_some_and(|update| update.at >= asked_at);
            // An interruption may be for this very fault, which the next update names again.
            let is_cancelled = self.main.run().stop == Some(End::Stopped);
            if is_cleared || is_cancelled || !self.main.has_daemon() || clock::now() >= deadline {
                return outcome;
            }
            self.wait_between_tasks(Some(deadline));
        }
    }
}
