//! Which tasks may lose their cards for leaving them idle. [`preemption`](super::preemption) stops
//! the fewest of them that let a waiting job start, and none while no job would.
//!
//! Such an attempt counts against `max_lost`, so that a task which never computes ends one day.

use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use fairq_common::{JobId, Reason, units};

use super::backlog::Shape;
use super::preemption::Victim;
use crate::Cluster;
use crate::workers::WorkerId;
use crate::workers::allocation::Allocation;

const CODE: Code = Code::GpuIdle;
/// Long enough for other victims' grace, so that the task doesn't take back the room that it gave up.
const PAUSE_MS: u64 = 60_000;

/// How long a task that was lost for this reason waits before its next attempt.
pub(crate) fn pause_ms(reason: &Reason) -> Option<u64> {
    reason.is(CODE).then_some(PAUSE_MS)
}

impl Cluster {
    /// Call when there is news of an allocation's cards.
    pub(crate) fn review_idleness(&mut self, token: Token) {
        if !self.is_overly_idle(&self.allocations[&token]) {
            self.idlers.remove(&token);
        } else if self.idlers.insert(token) {
            self.backlog.stir();
        }
    }

    fn is_overly_idle(&self, allocation: &Allocation) -> bool {
        let queue = allocation.job().and_then(|id| self.config.queues.get(&self.job(id)?.record.queue));
        let most = queue.and_then(|queue| queue.max_gpu_idle);
        most.zip(allocation.card_use.as_ref()).is_some_and(|(most, cards)| cards.idle_ms >= most.0)
    }

    pub(super) fn may_reclaim(&self, shape: &Shape) -> bool {
        !self.idlers.is_empty() && shape.parts().any(|part| part.demand.gpus > 0)
    }

    /// Those on `workers` that may be stopped for a job, in the order of their tokens. A gang is idle
    /// when all its members are that still run on cards.
    pub(super) fn idle_victims(&self, for_job: JobId, workers: &[WorkerId]) -> Vec<Victim> {
        let is_at_rest = |member: &Allocation| {
            member.booking.cards.is_empty() || member.open_tasks().next().is_none() || self.is_overly_idle(member)
        };
        let victim = |token: &Token| {
            let allocation =
                self.allocations.get(token).filter(|held| self.is_overly_idle(held) && !self.is_stopping(held))?;
            let worker = self.workers.id(&allocation.worker).filter(|id| workers.binary_search(id).is_ok())?;
            let job = self.job(allocation.job()?).filter(|job| job.id != for_job)?;
            let is_idle =
                !job.spec.is_gang() || job.allocations.iter().all(|token| is_at_rest(&self.allocations[token]));
            is_idle.then_some(Victim { work: 0, worker, token: *token, is_idle })
        };
        self.idlers.iter().filter_map(victim).collect()
    }

    pub(super) fn reclaimed(&self, token: Token, by: JobId) -> Reason {
        let idle = units::duration(self.allocations[&token].card_use.as_ref().map_or(0, |cards| cards.idle_ms));
        let user = &self.jobs[&by].record.user;
        Reason::new(CODE, format!("its GPUs had been idle for {idle}, and job {by} of {user} was waiting for them"))
    }
}
