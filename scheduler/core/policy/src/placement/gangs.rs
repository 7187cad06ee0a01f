//! Places for all of a gang's members at once.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fairq_common::protocol::Offer;
use fairq_state::ClusterState;
use fairq_state::backlog::Shape;
use fairq_state::fleet::{Used, WorkerId};

use super::{Draft, Place, best_place, filters};

#[derive(Clone, Copy, PartialEq)]
enum Cards {
    OneMemberEach,
    Shared,
}

/// NCCL refuses two ranks on one card, so members share one only if the cluster has too few for any other way.
pub(super) fn places(state: &ClusterState, shape: &Shape, workers: &[WorkerId], draft: &Draft) -> Option<Vec<Place>> {
    if shape.is_spread || shape.parts().all(|part| part.demand.gpu_memory.is_none()) {
        return on_one_network(state, shape, workers, draft, Cards::Shared);
    }
    on_one_network(state, shape, workers, draft, Cards::OneMemberEach).or_else(|| {
        let crowded = on_one_network(state, shape, workers, draft, Cards::Shared)?;
        let all = state.fleet.ids_where(|worker| worker.is_ready());
        let idle = Draft(all.iter().map(|id| (*id, Used::clone(&state.fleet[*id].vacant))).collect());
        on_one_network(state, shape, &all, &idle, Cards::OneMemberEach).is_none().then_some(crowded)
    })
}

/// Every member must be able to reach every other's address.
fn on_one_network(
    state: &ClusterState,
    shape: &Shape,
    workers: &[WorkerId],
    draft: &Draft,
    cards: Cards,
) -> Option<Vec<Place>> {
    let (mut groups, has_images) =
        (BTreeMap::<_, Vec<WorkerId>>::new(), shape.parts().all(|part| part.needs_containers));
    for id in workers {
        reaches(&state.fleet[*id].record.offer, has_images)
            .for_each(|reach| groups.entry(reach).or_default().push(*id));
    }
    groups.values().find_map(|workers| among(state, shape, workers, draft, cards))
}

/// Members meet if their workers have one of these in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach<'a> {
    Addresses(Option<&'a str>),
    Overlay(&'a str),
}

pub(super) fn reaches(offer: &Offer, has_images: bool) -> impl Iterator<Item = Reach<'_>> {
    let swarm = offer.engine.as_ref().and_then(|engine| engine.swarm.as_deref()).filter(|_| has_images);
    [Reach::Addresses(offer.network.as_deref())].into_iter().chain(swarm.map(Reach::Overlay))
}

fn among(state: &ClusterState, shape: &Shape, workers: &[WorkerId], draft: &Draft, cards: Cards) -> Option<Vec<Place>> {
    let mut members = Vec::new();
    for (at, (member, _)) in shape.members.iter().enumerate() {
        let fits = |id: &WorkerId| filters::fits(state, member, &state.fleet[*id], draft.used(state, *id));
        members.push((at, workers.iter().copied().filter(fits).collect::<Vec<_>>()));
    }
    // The members with the least choice go first, and then the largest.
    members.sort_by_key(|(at, choice)| {
        let demand = &shape.members[*at].0.demand;
        (choice.len(), Reverse((demand.gpus, demand.cpus(), demand.memory)))
    });
    let (mut draft, mut places) = (draft.clone(), vec![Vec::new(); members.len()]);
    for (at, mut choice) in members {
        let (member, replicas) = &shape.members[at];
        if shape.is_spread && choice.len() < *replicas as usize {
            return None;
        }
        for _ in 0..*replicas {
            let place = best_place(state, member, &choice, &draft)?;
            let mut closed = place.booking.clone();
            for (uuid, bytes) in closed.cards.iter_mut().filter(|_| cards == Cards::OneMemberEach) {
                let mut offered = state.fleet[place.worker].record.offer.cards.iter();
                *bytes = offered.find(|card| card.uuid == *uuid).map_or(*bytes, |card| card.memory);
            }
            draft.add(state, place.worker, &closed);
            choice.retain(|id| !shape.is_spread || *id != place.worker);
            places[at].push(place);
        }
    }
    Some(places.concat())
}
