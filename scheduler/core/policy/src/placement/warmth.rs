//! Sends a call to where its function is warm, and keeps other work off warm processes while there is room elsewhere.

use fairq_common::protocol::{Booking, End, Report};
use fairq_common::reason::Code;
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::backlog::Shape;
use fairq_state::fleet::WorkerId;

use super::{Draft, Place, filters, find_places, place_on};
use crate::calendar;

/// Whether the report ends a run of a served function, whose process has answered the last call.
pub fn leaves_process(state: &ClusterState, allocation: &Allocation, report: &Report) -> bool {
    let has_answered = report.outcomes.last().is_some_and(|outcome| match &outcome.end {
        End::Failed(reason) => reason.is(Code::FunctionError),
        end => *end == End::Succeeded,
    });
    report.is_final() && has_answered && state.job_of(allocation).is_some_and(|job| job.spec.task.is_served)
}

/// Like [`find_places`]. `kind` is that of a served function's run.
pub(crate) fn find_places_for(
    state: &ClusterState,
    shape: &Shape,
    kind: Option<u64>,
    workers: &[WorkerId],
    draft: &Draft,
) -> Option<Vec<Place>> {
    let warm = kind.and_then(|kind| workers.iter().find_map(|id| warm_place(state, shape, kind, *id, draft)));
    warm.map(|place| vec![place])
        .or_else(|| find_places(state, shape, workers, &with_warm_processes(state, shape, workers, draft)?))
        .or_else(|| find_places(state, shape, workers, draft))
}

/// A process serves only calls that have the very same cards.
fn warm_place(state: &ClusterState, shape: &Shape, kind: u64, id: WorkerId, draft: &Draft) -> Option<Place> {
    let (worker, used) = (&state.fleet[id], draft.used(state, id));
    let is_usable = |uuid: &String| {
        filters::usable_cards(&shape.demand, worker, &calendar::room_for(state, shape, worker, used))
            .any(|(at, _)| worker.record.offer.cards[at].uuid == *uuid)
    };
    let mut own = worker.warm(state.now).filter(|warm| warm.kind == kind);
    let warm = own.find(|warm| warm.booking.cards.iter().all(|(uuid, _)| is_usable(uuid)))?;
    filters::fits(state, shape, worker, used).then(|| place_on(state, shape, id, warm.booking.cards.clone()))
}

/// Counts what idle processes hold as taken. It gives nothing if that makes no difference.
fn with_warm_processes(state: &ClusterState, shape: &Shape, workers: &[WorkerId], draft: &Draft) -> Option<Draft> {
    if shape.parts().all(|part| part.demand.gpus == 0 && part.demand.memory.is_none()) {
        return None;
    }
    let mut with_them = None;
    for id in workers {
        let holders = state.fleet[*id].warm(state.now).map(|warm| &warm.booking);
        for booking in holders.filter(|booking| booking.memory.is_some() || !booking.cards.is_empty()) {
            with_them.get_or_insert_with(|| draft.clone()).add(state, *id, &Booking { cpus: 0, ..booking.clone() });
        }
    }
    with_them
}
