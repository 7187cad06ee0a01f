//! Which workers may join, and when a lost one is forgotten.

use fairq_common::protocol::{Incarnation, Offer, Terms};
use fairq_common::reason::Code;
use fairq_common::time::DAY_MS;
use fairq_common::{Reason, Refusal, limits, text, units};
use fairq_state::ClusterState;
use fairq_state::fleet::{Fleet, Worker, WorkerId};

/// A lost worker stays listed this long.
const REMEMBERED_MS: u64 = DAY_MS;
/// Events, snapshots and lists repeat an offer, and each must fit a message.
const OFFER_BYTES: usize = 256 << 10;

/// Whether a worker may have the name and the cards that it claims.
pub enum Claim {
    /// It may, once these lost workers that had its cards are removed.
    Granted {
        lost_owners: Vec<WorkerId>,
    },
    Refused(Reason),
    /// It is a late message from a dead incarnation.
    Ignored,
    /// Another worker has the name or a card. That one may be dead, and is either heard again or lost.
    Contested {
        owner: WorkerId,
        reason: Reason,
    },
}

pub fn judge_claim(fleet: &Fleet, name: &str, new: Incarnation, login: &str, offer: &Offer) -> Claim {
    if let Err(message) = check_offer(name, offer) {
        return Claim::Refused(Reason::new(Code::InvalidWorker, message));
    }
    if let Some(own) = login.strip_prefix(limits::HOST_ACCOUNT_PREFIX).filter(|own| *own != name) {
        let message = format!("the account {login} can't join as {name}; start it with --name {own}");
        return Claim::Refused(Reason::new(Code::InvalidWorker, message));
    }
    let known = fleet.id(name);
    if let Some(owner) = known.filter(|id| !fleet[*id].is(new, login)) {
        let record = &fleet[owner].record;
        let message = format!(
            "a worker named {name} is already running, at {}; give this one another --name",
            record.offer.address
        );
        let is_same_home = record.incarnation.home == new.home && record.login == login;
        match (is_same_home, new.count > record.incarnation.count, record.lost.is_some()) {
            (true, true, _) | (false, _, true) => {}
            (true, false, true) => return Claim::Ignored,
            // Its state directory was copied.
            (true, false, false) => return Claim::Refused(Reason::new(Code::NameTaken, message)),
            (false, _, false) => return Claim::Contested { owner, reason: Reason::new(Code::NameTaken, message) },
        }
    }
    let mut lost_owners = Vec::new();
    for card in &offer.cards {
        match fleet.owner_of(&card.uuid).filter(|id| Some(*id) != known) {
            Some(owner) if fleet[owner].is_lost() => lost_owners.push(owner),
            Some(owner) => {
                let message = format!(
                    "card {} belongs to worker {}; choose others with --gpu-ids",
                    card.uuid, fleet[owner].record.name
                );
                return Claim::Contested { owner, reason: Reason::new(Code::CardTaken, message) };
            }
            None => {}
        }
    }
    lost_owners.sort();
    lost_owners.dedup();
    Claim::Granted { lost_owners }
}

/// A drained worker is kept, since a drain outlasts the maintenance that it was for.
pub fn long_lost(state: &ClusterState) -> Vec<WorkerId> {
    let is_old = |worker: &Worker| worker.record.lost.as_ref().is_some_and(|(at, _)| at + REMEMBERED_MS < state.now);
    state.fleet.ids_where(|worker| is_old(worker) && !worker.has_drain())
}

/// A worker of release 1, which offers no capability, could not confirm that it is drained.
pub fn terms_of(worker: &Worker, usual: Terms) -> Terms {
    let offer = &worker.record.offer;
    let has_use_for_it = !offer.capabilities.is_empty() && offer.cards.iter().any(|card| !card.fake);
    Terms { is_drained: worker.record.drained && has_use_for_it, ..usual }
}

/// One that still runs would only join again.
pub fn removable(fleet: &Fleet, name: &str) -> Result<WorkerId, Refusal> {
    let id = named(fleet, name)?;
    let message = format!("worker {name} is not gone; drain it and stop it, or wait until it is lost");
    fleet[id].is_lost().then_some(id).ok_or_else(|| Refusal::new("conflict", message).at("worker"))
}

pub fn named(fleet: &Fleet, name: &str) -> Result<WorkerId, Refusal> {
    fleet.id(name).ok_or_else(|| {
        let hint =
            text::suggestion(name, fleet.by_name().map(|worker| worker.record.name.as_str())).unwrap_or_default();
        Refusal::new("not_found", format!("there is no worker {name:?}{hint}")).at("worker")
    })
}

/// The worker on which `set_resource` changes a total, or `None` if the resource is the whole cluster's.
pub fn counter_of(state: &ClusterState, resource: &str, worker: Option<&str>) -> Result<Option<WorkerId>, Refusal> {
    let conflict = |message: String| Err(Refusal::new("conflict", message).at("worker"));
    match (worker, state.config.resources.contains_key(resource)) {
        (Some(_), true) => conflict(format!("{resource} is counted across the cluster; leave out worker")),
        (Some(worker), false) => named(&state.fleet, worker).map(Some),
        (None, true) => Ok(None),
        (None, false) => match state.fleet.iter().find(|(_, worker)| worker.total_of(resource).is_some()) {
            Some((_, owner)) => {
                conflict(format!("{resource} is counted on each worker, such as {}; say on which", owner.record.name))
            }
            None => Ok(None),
        },
    }
}

fn check_offer(name: &str, offer: &Offer) -> Result<(), String> {
    text::check_name(name).map_err(|cause| format!("the worker's name {cause}"))?;
    let is_size = |bytes: u64| (1..=limits::SIZE).contains(&bytes);
    let is_unique = |at: usize| offer.cards[..at].iter().all(|card| card.uuid != offer.cards[at].uuid);
    if !(1..=limits::CPUS * units::CORE).contains(&offer.cpus) || !is_size(offer.memory) {
        Err("the worker's cores or memory are out of range".into())
    } else if offer.cards.len() as u64 > limits::GPUS
        || !offer.cards.iter().enumerate().all(|(at, card)| is_size(card.memory) && is_unique(at))
    {
        Err("the worker has too many cards, one twice, or one whose memory is out of range".into())
    } else if offer.resources.iter().any(|(name, total)| text::check_name(name).is_err() || *total > limits::COUNT) {
        Err("the worker has a resource whose name or total is out of range".into())
    } else if fairq_common::json::to_bytes(offer).len() > OFFER_BYTES {
        Err(format!(
            "the worker's cards, labels, functions and resources take more than {}",
            units::size(OFFER_BYTES as u64)
        ))
    } else {
        Ok(())
    }
}
