//! The workers' messages of one turn.
//!
//! A job of very short tasks can make events faster than the broker takes them for its followers.
//! While the outbox is behind, reports of many results are therefore postponed. That slows such
//! jobs, whose allocations stay booked, and lets everything else go on.

use fairq_common::protocol::Report;
use fairq_core::Command;

use super::Leader;
use crate::broker::Heard;

const MANY_RESULTS: usize = 16;

impl Leader {
    /// Gives the bytes that it has added to this turn.
    pub(super) fn take_worker_message(&mut self, heard: Heard) -> usize {
        let (message, mut bytes) = (&heard.message, 0);
        if message.heartbeat.is_some() {
            // A heartbeat says what its worker holds after its earlier reports, so those go first.
            for earlier in std::mem::take(&mut self.postponed) {
                if earlier.message.incarnation == message.incarnation {
                    bytes += self.hear(earlier);
                } else {
                    self.postponed.push_back(earlier);
                }
            }
        } else if message.reports.iter().all(|report| report.outcomes.len() > MANY_RESULTS)
            && (self.handle.outbox.is_behind() || !self.postponed.is_empty())
        {
            self.postponed.push_back(heard);
            return 0;
        }
        bytes + self.hear(heard)
    }

    /// Takes one message a turn, so that the outbox doesn't fall far behind again.
    pub(super) fn take_postponed_reports(&mut self) -> usize {
        let next = if self.handle.outbox.is_behind() { None } else { self.postponed.pop_front() };
        next.map_or(0, |heard| self.hear(heard))
    }

    fn hear(&mut self, Heard { message, login, .. }: Heard) -> usize {
        let _span = tracing::debug_span!("worker_message", worker = %message.worker).entered();
        for Report { token, revision, outcomes, .. } in &message.reports {
            tracing::debug!(%token, revision, outcomes = outcomes.len(), "took a report");
        }
        let bytes = message.reports.iter().map(Report::weight).sum();
        self.cluster.apply(Command::Hear { message, login }).ok();
        bytes
    }
}
