//! Places for all of a gang's members at once.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fairq_common::protocol::Offer;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::Shape;
use fairq_state::fleet::{Used, WorkerId};

use super::{Draft, Place, best_place, cap_against, filters, shared_by};
use crate::eligibility::lacking_resource;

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
    groups.values().find_map(|workers| match &shape.same {
        Some(label) => tightest(&by_label(state, shape, label, workers, draft), |workers| {
            nearby(state, shape, workers, draft, cards)
        }),
        None => nearby(state, shape, workers, draft, cards),
    })
}

/// Under `near`, within one value of the label if there is room, and else within as few as will do.
fn nearby(
    state: &ClusterState,
    shape: &Shape,
    workers: &[WorkerId],
    draft: &Draft,
    cards: Cards,
) -> Option<Vec<Place>> {
    let within = |workers: &[WorkerId]| among(state, shape, workers, draft, cards);
    let Some(label) = &shape.near else { return within(workers) };
    let anywhere = within(workers)?;
    let groups = by_label(state, shape, label, workers, draft);
    tightest(&groups, within)
        .or_else(|| {
            let largest = |count: usize| within(&groups[groups.len() - count..].concat());
            let counts = Vec::from_iter(2..=groups.len());
            largest(*counts.get(counts.partition_point(|count| largest(*count).is_none()))?)
        })
        .or(Some(anywhere))
}

/// The workers that have room for a member, by their value of a label. The smallest group is first.
fn by_label(
    state: &ClusterState,
    shape: &Shape,
    label: &str,
    workers: &[WorkerId],
    draft: &Draft,
) -> Vec<Vec<WorkerId>> {
    let mut groups: BTreeMap<&str, Vec<WorkerId>> = BTreeMap::new();
    for (id, worker) in workers.iter().map(|id| (*id, &state.fleet[*id])) {
        if let Some(value) = worker.record.offer.labels.get(label)
            && shape.parts().any(|part| filters::fits(state, part, worker, draft.used(state, id)))
        {
            groups.entry(value).or_default().push(id);
        }
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(Vec::len);
    groups
}

/// The smallest group that will do leaves the larger ones to larger gangs.
fn tightest(groups: &[Vec<WorkerId>], within: impl Fn(&[WorkerId]) -> Option<Vec<Place>>) -> Option<Vec<Place>> {
    groups.iter().find_map(|workers| within(workers))
}

/// For a range of `nodes`, as many places as fit the workers, the user's caps and the cluster's resources. `least` are
/// those of the range's lower end, which is all that a gang waits for, earmarks or preempts for.
pub(crate) fn widen(
    state: &ClusterState,
    shape: &Shape,
    user: UserId,
    workers: &[WorkerId],
    draft: &Draft,
    least: Vec<Place>,
) -> Vec<Place> {
    let Some(most) = shape.most_nodes else { return least };
    let on = |nodes: u32| {
        places(state, &shape.with_nodes(nodes), workers, draft).filter(|places| {
            cap_against(state, user, places).is_none() && lacking_resource(state, &shared_by(places)).is_none()
        })
    };
    let counts = Vec::from_iter(least.len() as u32 + 1..=most.min(workers.len() as u32));
    counts[..counts.partition_point(|nodes| on(*nodes).is_some())].last().and_then(|nodes| on(*nodes)).unwrap_or(least)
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
