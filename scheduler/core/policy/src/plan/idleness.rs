//! Which tasks may lose their cards for leaving them idle. Preemption stops the fewest of them that let a
//! waiting job start, and none while no job would.
//!
//! Such an attempt counts against `max_lost`, so that a task which never computes ends one day.

use fairq_common::reason::Code;
use fairq_common::{Reason, units};
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::jobs::Job;

/// Whether an allocation's cards have been idle for its queue's `max_gpu_idle`.
pub fn is_overly_idle(state: &ClusterState, allocation: &Allocation) -> bool {
    let most = state.job_of(allocation).and_then(|job| state.config.queues.get(&job.record.queue)?.max_gpu_idle);
    most.zip(allocation.card_use.as_ref()).is_some_and(|(most, cards)| cards.idle_ms >= most.0)
}

/// The allocations that may be stopped, in the order of their tokens. A gang is idle when all its members
/// are that still run on cards.
pub(super) fn idle_allocations(state: &ClusterState) -> impl Iterator<Item = &Allocation> {
    let is_at_rest = |member: &Allocation| {
        member.booking.cards.is_empty() || member.open_tasks().next().is_none() || is_overly_idle(state, member)
    };
    let is_idle = move |job: &Job| {
        !job.spec.is_gang() || job.allocations.iter().all(|token| is_at_rest(&state.allocations[*token]))
    };
    let idlers = state.allocations.idlers().iter().map(|token| &state.allocations[*token]);
    idlers.filter(move |held| is_overly_idle(state, held) && state.job_of(held).is_some_and(is_idle))
}

pub(super) fn reason(allocation: &Allocation, by: &Job) -> Reason {
    let idle = units::duration(allocation.card_use.as_ref().map_or(0, |cards| cards.idle_ms));
    Reason::new(
        Code::GpuIdle,
        format!("its GPUs had been idle for {idle}, and job {} of {} was waiting for them", by.id, by.record.user),
    )
}
