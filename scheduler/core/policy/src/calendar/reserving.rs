//! Which cards a reservation gets, which reservations are refused, and what takes the place of a card that fails.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use fairq_common::protocol::Card;
use fairq_common::request::{Length, Wish};
use fairq_common::spec::{JobSpec, Tasks};
use fairq_common::{Refusal, Timestamp, limits, text};
use fairq_state::ClusterState;
use fairq_state::fleet::{Worker, WorkerId};
use fairq_state::reservations::{Part, Reservation};

use super::clearing::{self, Stayer};
use crate::admission::invalid;
use crate::placement::{filters, nvlink};

const CLASHES_NAMED: usize = 5;

/// The cards that a worker could add to a reservation, the best first.
struct Spare<'a> {
    worker: &'a Worker,
    places: Vec<usize>,
    /// The reservation has, or had, cards here.
    is_familiar: bool,
    /// How many tasks may have to be stopped for them.
    stayers: usize,
}

/// Gives a wish its cards or hosts. One that replaces a reservation of the same name keeps that one's cards if it can.
pub fn accept(state: &ClusterState, name: String, wish: Wish) -> Result<Reservation, Refusal> {
    let Wish { users, from, length, gpus, gpu_model, hosts } = wish;
    let from = from.after(state.now);
    let (field, until) = match length {
        Length::Ms(ms) => ("duration", from + ms),
        Length::Until(time) => ("until", time.after(state.now)),
    };
    if until <= from.max(state.now) {
        let cause = if until <= from { "no later than it begins" } else { "which has passed" };
        return Err(Refusal::new("invalid_request", format!("it would end at {}, {cause}", Timestamp(until))).at(field));
    }
    if state.reservations.count() >= limits::RESERVATIONS && state.reservations.get(&name).is_none() {
        return Err(Refusal::new("too_large", format!("a cluster may have {} reservations", limits::RESERVATIONS)));
    }
    let mut reservation = Reservation { name, users, from, until, gpu_model, hosts, ..Reservation::default() };
    let workers = workers_among(state, &reservation.hosts)?;
    let mut clashes = Vec::new();
    let shortfall = match gpus {
        Some(gpus) => {
            let found = add_cards(state, &mut reservation, gpus as usize, &workers, &mut clashes);
            (found < gpus as usize)
                .then(|| format!("it needs {}, and {found} could be kept", text::count(gpus.into(), "GPU")))
        }
        None => {
            for worker in workers.iter().map(|id| &state.fleet[*id]) {
                clashes.extend(clashes_over(state, &reservation, worker, &Part::Whole));
                reservation.parts.insert(worker.record.name.clone(), Part::Whole);
            }
            (!clashes.is_empty()).then(|| "its hosts are not free".into())
        }
    };
    let Some(shortfall) = shortfall else { return Ok(reservation) };
    let mut seen = BTreeSet::new();
    clashes.retain(|clash| seen.insert(clash.clone()));
    let more = clashes.split_off(clashes.len().min(CLASHES_NAMED)).len();
    clashes.extend((more > 0).then(|| format!("and {more} more")));
    if clashes.is_empty() {
        let cards = workers.iter().flat_map(|id| &state.fleet[*id].record.offer.cards);
        let models = Vec::from_iter(BTreeSet::from_iter(cards.map(|card| card.model.as_str()))).join(", ");
        let models = Some(models).filter(|models| reservation.gpu_model.is_some() && !models.is_empty());
        let models = models.map(|models| format!(" (the models are {})", text::excerpt(&models))).unwrap_or_default();
        clashes.push(format!("there are no more such cards{models}"));
    }
    let causes = clashes.join("; ");
    let (name, from, until) = (reservation.name, Timestamp(from), Timestamp(until));
    Err(Refusal::new(
        "conflict",
        format!("{name} can't be kept from {from} until {until}, since {shortfall}: {causes}"),
    ))
}

/// Refuses a job that names a reservation which it could not use.
pub(crate) fn check_job(state: &ClusterState, spec: &JobSpec, user: &str) -> Result<(), Refusal> {
    let Some(name) = &spec.reservation else { return Ok(()) };
    let reservation = named(state, name).map_err(|refusal| invalid("reservation", refusal.message))?;
    if !state.config.lists_user(&reservation.users, user) {
        let message =
            format!("the reservation {name} is only for {}, and not for {user}", reservation.users.join(", "));
        return Err(Refusal::new("forbidden", message).at("reservation"));
    }
    let (asked, kept) =
        (spec.all_tasks().map(|task| task.demand.gpus).max().unwrap_or(0), cards_of(state, reservation));
    if asked > kept {
        let kept = text::count(kept.into(), "GPU");
        return Err(invalid("gpus", format!("gpus is {asked}, and the reservation {name} has {kept}")));
    }
    if let Tasks::Nodes(nodes) = spec.tasks
        && spec.node_range.map_or(nodes, |[least, _]| least) as usize > reservation.parts.len()
    {
        let workers = text::count(reservation.parts.len() as u64, "worker");
        return Err(invalid("nodes", format!("nodes asks for more than the {workers} of the reservation {name}")));
    }
    Ok(())
}

pub fn named<'a>(state: &'a ClusterState, name: &str) -> Result<&'a Reservation, Refusal> {
    state.reservations.get(name).ok_or_else(|| {
        let hint = text::suggestion(name, state.reservations.iter().map(|it| it.name.as_str())).unwrap_or_default();
        Refusal::new("not_found", format!("there is no reservation {name:?}, or it has ended{hint}")).at("name")
    })
}

pub fn cards_of(state: &ClusterState, reservation: &Reservation) -> u32 {
    let count = |(name, part): (&String, &Part)| match part {
        Part::Cards(cards) => cards.len(),
        Part::Whole => state.fleet.find(name).map_or(0, |worker| worker.record.offer.cards.len()),
    };
    reservation.parts.iter().map(count).sum::<usize>() as u32
}

/// What a reservation lacks: each worker, the card unless it is the whole worker, and why.
pub fn faults<'a>(
    state: &'a ClusterState,
    reservation: &'a Reservation,
) -> impl Iterator<Item = (&'a String, Option<&'a String>, String)> {
    reservation.parts.iter().flat_map(move |(name, part)| {
        let worker = state.fleet.find(name);
        let of_worker = worker.map_or(Some(format!("{name} is gone")), |worker| worker_fault(reservation, worker));
        let of_card = |uuid: &String| {
            let cards = &worker?.record.offer.cards;
            match cards.iter().position(|card| card.uuid == *uuid) {
                Some(at) => card_fault(worker?, at),
                None => Some(format!("{name} no longer has the card {uuid}")),
            }
        };
        match part.cards() {
            Some(cards) => Vec::from_iter(
                cards.iter().filter_map(|uuid| Some((name, Some(uuid), of_worker.clone().or_else(|| of_card(uuid))?))),
            ),
            None => Vec::from_iter(of_worker.map(|cause| (name, None, cause))),
        }
    })
}

/// The reservation with cards of these workers in the place of those that have failed, if there is any to be had.
pub fn mended(state: &ClusterState, old: &Reservation, workers: &[WorkerId]) -> Option<Reservation> {
    let failed = Vec::from_iter(faults(state, old).filter_map(|(worker, uuid, _)| Some((worker, uuid?))));
    let mut new = Some(old).filter(|_| !failed.is_empty())?.clone();
    for (worker, uuid) in &failed {
        if let Some(Part::Cards(cards)) = new.parts.get_mut(*worker) {
            cards.remove(*uuid);
        }
    }
    let is_allowed = |id: &WorkerId| state.config.allows_host(&old.hosts, &state.fleet[*id].record.name);
    let workers = Vec::from_iter(workers.iter().copied().filter(is_allowed));
    let found = add_cards(state, &mut new, failed.len(), &workers, &mut Vec::new());
    for (worker, uuid) in failed.into_iter().skip(found) {
        keep(&mut new, worker, [uuid.clone()]);
    }
    new.parts.retain(|_, part| part.cards().is_none_or(|cards| !cards.is_empty()));
    (found > 0).then_some(new)
}

fn workers_among(state: &ClusterState, hosts: &[String]) -> Result<Vec<WorkerId>, Refusal> {
    let among = |hosts: &[String]| state.fleet.ids_where(|it| state.config.allows_host(hosts, &it.record.name));
    match hosts.iter().find(|host| among(std::slice::from_ref(host)).is_empty()) {
        Some(host) => Err(Refusal::new("not_found", format!("hosts has {host:?}, which names no worker")).at("hosts")),
        None => Ok(among(hosts)),
    }
}

/// Adds up to `wanted` cards on as few workers as it can, so that one task can use them together. It gives their number.
fn add_cards(
    state: &ClusterState,
    reservation: &mut Reservation,
    wanted: usize,
    workers: &[WorkerId],
    clashes: &mut Vec<String>,
) -> usize {
    let mut spares = Vec::from_iter(workers.iter().map(|id| spare(state, reservation, &state.fleet[*id], clashes)));
    spares.retain(|spare| !spare.places.is_empty());
    let mut left = wanted;
    while left > 0
        && let Some(best) = (0..spares.len()).min_by_key(|at| {
            let Spare { places, is_familiar, stayers, .. } = &spares[*at];
            (Reverse(places.len().min(left)), !is_familiar, *stayers, places.len())
        })
    {
        let Spare { worker, places, .. } = spares.remove(best);
        let cards = &worker.record.offer.cards;
        let chosen = nvlink::best_linked(cards, places, left);
        left -= chosen.len();
        keep(reservation, &worker.record.name, chosen.into_iter().map(|at| cards[at].uuid.clone()));
    }
    wanted - left
}

fn keep(reservation: &mut Reservation, worker: &str, uuids: impl IntoIterator<Item = String>) {
    if let Part::Cards(cards) = reservation.parts.entry(worker.into()).or_insert(Part::Cards(BTreeSet::new())) {
        cards.extend(uuids);
    }
}

fn spare<'a>(
    state: &ClusterState,
    reservation: &Reservation,
    worker: &'a Worker,
    clashes: &mut Vec<String>,
) -> Spare<'a> {
    let (name, cards) = (&worker.record.name, &worker.record.offer.cards);
    let mut kept = reservation.parts.get(name).and_then(Part::cards).cloned().unwrap_or_default();
    let old = state.reservations.get(&reservation.name).and_then(|old| old.parts.get(name));
    let is_suitable = |card: &Card| match &reservation.gpu_model {
        Some(model) => filters::is_model(model, &card.model),
        // A slice is not what one means by a card, unless its host is named.
        None => card.instance.is_none() || !reservation.hosts.is_empty(),
    };
    let stayers = Vec::from_iter(clearing::strangers(state, reservation, worker, None));
    let is_held = |card: &Card| stayers.iter().any(|it| it.allocation.has_card(&card.uuid));
    let mut places =
        Vec::from_iter((0..cards.len()).filter(|at| is_suitable(&cards[*at]) && !kept.contains(&cards[*at].uuid)));
    places.sort_by_key(|at| {
        (!old.is_some_and(|old| old.has(&cards[*at].uuid)), is_held(&cards[*at]), worker.used.booked(*at))
    });
    places.retain(|at| {
        let (uuid, before) = (&cards[*at].uuid, clashes.len());
        kept.insert(uuid.clone());
        clashes.extend(card_fault(worker, *at));
        clashes.extend(clashes_over(state, reservation, worker, &Part::Cards(kept.clone())));
        clashes.len() == before || !kept.remove(uuid)
    });
    Spare { worker, places, is_familiar: old.is_some(), stayers: stayers.len() }
}

/// Each thing for which the reservation could not have this part of a worker.
fn clashes_over(state: &ClusterState, reservation: &Reservation, worker: &Worker, part: &Part) -> Vec<String> {
    let name = &worker.record.name;
    let meets = |theirs: &Part| theirs.cards().zip(part.cards()).is_none_or(|(theirs, own)| !theirs.is_disjoint(own));
    let others = clearing::overlapping(state, reservation, worker).filter(|(_, theirs)| meets(theirs));
    let others = others.map(|(other, theirs)| {
        let what = theirs.cards().map_or("all".into(), |cards| text::count(cards.len() as u64, "GPU"));
        let (from, until) = (Timestamp(other.from), Timestamp(other.until));
        format!("the reservation {} has {what} of {name} from {from} until {until}", other.name)
    });
    let running =
        clearing::blockers(state, reservation, worker, part, None).into_iter().map(|Stayer { job, .. }| {
            let cause = if job.record.time_limit_ms.is_some() { "may not end in time" } else { "has no time_limit" };
            format!("job {} of {} on {name} {cause}", job.id, job.record.user)
        });
    worker_fault(reservation, worker).into_iter().chain(others).chain(running).collect()
}

fn worker_fault(reservation: &Reservation, worker: &Worker) -> Option<String> {
    let name = &worker.record.name;
    match (worker.state(), worker.drains_at().filter(|at| *at < reservation.until)) {
        ((state, Some(reason)), _) => Some(format!("{name} is {state} ({})", reason.public())),
        (_, at) => Some(format!("{name} will be drained at {}", Timestamp(at?))),
    }
}

fn card_fault(worker: &Worker, at: usize) -> Option<String> {
    let card = Some(&worker.record.offer.cards[at]).filter(|_| worker.vacant.card(at) > 0)?;
    let cause =
        if worker.outside(card) > 0 && worker.fault(card).is_none() { "used outside fairq" } else { "withdrawn" };
    Some(format!("GPU {} of {} is {cause}", card.label(), worker.record.name))
}
