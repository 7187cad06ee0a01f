//! Workers joining, leaving, falling silent and coming back.

use fairq_common::protocol::{Heartbeat, Incarnation, Offer, Order, Phase, Terms};
use fairq_common::reason::Code;
use fairq_common::time::DAY_MS;
use fairq_common::{Reason, Refusal, limits, text, units, view};

use super::allocation::slot;
use super::{Used, Worker, WorkerId, WorkerRecord, health};
use crate::cluster::Timer;
use crate::policy::packing::scramble;
use crate::store::{Entry, Table};
use crate::{Cluster, Sender};

/// A lost worker stays listed this long.
const REMEMBERED_MS: u64 = DAY_MS;
/// A worker that has missed this many heartbeats gets no new work, long before it is lost.
const MISSED_HEARTBEATS: u64 = 3;
/// Events, snapshots and lists repeat an offer, and each must fit a message.
const OFFER_BYTES: usize = 256 << 10;

impl Worker {
    pub(super) fn is(&self, incarnation: Incarnation, login: &str) -> bool {
        self.record.incarnation == incarnation && self.record.login == login
    }

    fn capacities(&self) -> Vec<(String, u64)> {
        let (name, offer) = (&self.record.name, &self.record.offer);
        let mut totals = vec![(slot::cpus(name), offer.cpus), (slot::memory(name), offer.memory)];
        totals.extend(offer.cards.iter().map(|card| (slot::card(&card.uuid), card.memory)));
        totals.extend(
            self.resources().into_iter().map(|(resource, amounts)| (slot::local(name, &resource), amounts.total)),
        );
        totals
    }
}

impl Cluster {
    pub fn terms(&self) -> Terms {
        Terms::for_timeout(self.config.worker_timeout.0)
    }

    /// The worker that a heartbeat is from, which joins if it is new and may.
    pub(super) fn recognise(
        &mut self,
        name: &str,
        incarnation: Incarnation,
        login: &str,
        heartbeat: &Heartbeat,
    ) -> Option<WorkerId> {
        let known = self.workers.id(name);
        let current = known.filter(|id| self.workers[*id].is(incarnation, login));
        match current.map(|id| (id, &self.workers[id])) {
            Some((id, worker)) if heartbeat.number <= worker.last_heartbeat => {
                return Some(id).filter(|_| !worker.is_lost());
            }
            Some((id, worker)) if !worker.is_lost() && worker.record.offer == heartbeat.offer => return Some(id),
            _ if heartbeat.phase == Phase::Leaving && known.is_none() => return None,
            _ => {}
        }
        if let Err(refusal) = self.check_claim(known, incarnation, login, name, &heartbeat.offer) {
            refusal.into_iter().for_each(|reason| self.order(incarnation.id, Order::Refuse(reason)));
            return None;
        }
        self.workers.contenders.remove(&incarnation.id);
        let id =
            known.unwrap_or_else(|| self.workers.insert(WorkerRecord { name: name.into(), ..WorkerRecord::default() }));
        let worker = &mut self.workers[id];
        (worker.is_suspect, worker.is_in_step) = (worker.is_suspect || worker.is_lost(), false);
        if current.is_none() {
            (worker.last_heartbeat, worker.health, worker.record.failing) = Default::default();
            worker.forgive_cards();
            (worker.record.incarnation, worker.record.login) = (incarnation, login.into());
        }
        (worker.record.lost, worker.record.phase) = (None, heartbeat.phase);
        self.set_offer(id, heartbeat.offer.clone());
        self.worker_changed(id);
        if current.is_none() {
            self.lose_unadopted(id, &heartbeat.held);
        }
        Some(id)
    }

    /// Whether a worker may have this name and these cards. `Err(None)` means not yet: their owner
    /// may be dead, and is either heard again or lost.
    fn check_claim(
        &mut self,
        known: Option<WorkerId>,
        new: Incarnation,
        login: &str,
        name: &str,
        offer: &Offer,
    ) -> Result<(), Option<Reason>> {
        check_offer(name, offer).map_err(|message| Reason::new(Code::InvalidWorker, message))?;
        if let Some(own) = login.strip_prefix(limits::HOST_ACCOUNT_PREFIX).filter(|own| *own != name) {
            let message = format!("the account {login} can't join as {name}; start it with --name {own}");
            return Err(Some(Reason::new(Code::InvalidWorker, message)));
        }
        let taken = |owner: &WorkerRecord| {
            let address = &owner.offer.address;
            Reason::new(
                Code::NameTaken,
                format!("a worker named {name} is already running, at {address}; give this one another --name"),
            )
        };
        let mut rival = None;
        if let Some((id, owner)) =
            known.filter(|id| !self.workers[*id].is(new, login)).map(|id| (id, &self.workers[id].record))
        {
            let is_same_home = owner.incarnation.home == new.home && owner.login == login;
            if is_same_home && new.count <= owner.incarnation.count {
                // A late message from a dead incarnation, or a copied state directory.
                return Err(owner.lost.is_none().then(|| taken(owner)));
            }
            rival = (!is_same_home && owner.lost.is_none()).then(|| (id, taken(owner)));
        }
        let mut lost_owners = Vec::new();
        for card in &offer.cards {
            match self
                .workers
                .owners
                .get(&card.uuid)
                .filter(|id| Some(**id) != known)
                .map(|id| (*id, &self.workers[*id]))
            {
                Some((id, owner)) if owner.is_lost() => lost_owners.push(id),
                Some((id, owner)) => {
                    let message = format!(
                        "card {} belongs to worker {}; choose others with --gpu-ids",
                        card.uuid, owner.record.name
                    );
                    rival.get_or_insert((id, Reason::new(Code::CardTaken, message)));
                }
                None => {}
            }
        }
        if let Some((id, reason)) = rival {
            let (heartbeats, listened) = (self.workers[id].last_heartbeat, self.workers.listened_ms);
            self.order(self.workers[id].record.incarnation.id, Order::Hello);
            // One more heartbeat could have been on its way when the owner died.
            let first =
                (heartbeats > 0).then(|| self.workers.contenders.entry(new.id).or_insert((heartbeats, listened)).0);
            return Err(first.filter(|first| heartbeats >= first + 2).map(|_| reason));
        }
        lost_owners.sort();
        lost_owners.dedup();
        lost_owners.into_iter().for_each(|id| self.remove_worker(id));
        Ok(())
    }

    pub(super) fn take_heartbeat(&mut self, id: WorkerId, heartbeat: Heartbeat) {
        let (listened, terms) = (self.workers.listened_ms, self.terms());
        let worker = &mut self.workers[id];
        if heartbeat.number <= worker.last_heartbeat {
            return;
        }
        (worker.last_heartbeat, worker.heard_at) = (heartbeat.number, listened);
        let incarnation = worker.record.incarnation.id;
        if heartbeat.phase == Phase::Leaving {
            return self.let_go(id, heartbeat.held.is_empty());
        }
        if std::mem::replace(&mut worker.record.phase, heartbeat.phase) != heartbeat.phase {
            self.worker_changed(id);
        }
        if heartbeat.terms != Some(terms) {
            self.order(incarnation, Order::Welcome(terms));
        }
        self.take_card_states(id, heartbeat.cards);
        self.take_card_uses(id, heartbeat.uses);
        let is_clean = self.reconcile(id, &heartbeat.held);
        let worker = &mut self.workers[id];
        worker.is_suspect &= !is_clean;
        worker.is_in_step = !worker.is_suspect;
        self.reconsider(id, false);
    }

    /// A worker has exited. What it was sent and doesn't hold, it never started.
    fn let_go(&mut self, id: WorkerId, holds_nothing: bool) {
        if !holds_nothing && !self.workers[id].allocations.is_empty() {
            // It has results on its disk, and may be back with them.
            self.workers[id].record.phase = Phase::Leaving;
            return self.worker_changed(id);
        }
        for token in self.workers[id].allocations.clone() {
            if let Some(mut allocation) = self.allocations.remove(&token) {
                let jobs = allocation.open_jobs();
                if allocation.current.is_some() {
                    self.lose_tasks(&mut allocation, &Reason::new(Code::WorkerLost, "its worker stopped"));
                }
                self.hand_back(&mut allocation, 0);
                self.put_down_for_good(allocation, jobs);
            }
        }
        // A drain outlasts the maintenance that it was for.
        if self.workers[id].record.drained {
            self.lose_worker(id, Reason::new(Code::Stopped, "it was stopped"));
        } else {
            self.remove_worker(id);
        }
    }

    /// Gives a worker no work until a heartbeat shows that it holds only what it should.
    pub(crate) fn doubt(&mut self, id: WorkerId) {
        (self.workers[id].is_suspect, self.workers[id].is_in_step) = (true, false);
        self.reconsider(id, false);
    }

    /// A probe has come back through the queue that heartbeats take, so the scheduler has been able
    /// to hear for `ms` more.
    pub fn listened(&mut self, ms: u64) {
        self.workers.listened_ms += ms;
        let (listened, terms) = (self.workers.listened_ms, self.terms());
        self.workers.contenders.retain(|_, (_, since)| listened - *since <= 2 * terms.timeout_ms);
        let is_quiet =
            |worker: &Worker| !worker.is_lost() && listened - worker.heard_at > MISSED_HEARTBEATS * terms.heartbeat_ms;
        for id in self.workers.iter().filter(|(_, worker)| is_quiet(worker)).map(|(id, _)| id).collect::<Vec<_>>() {
            self.workers[id].is_in_step = false;
            self.reconsider(id, false);
            if listened - self.workers[id].heard_at > terms.timeout_ms {
                self.lose_worker(
                    id,
                    Reason::new(
                        Code::Silent,
                        format!("nothing was heard from it for {}", units::duration(terms.timeout_ms)),
                    ),
                );
            }
        }
    }

    /// After a takeover or an outage: silence starts anew, and every worker is asked how it stands.
    pub fn hear_anew(&mut self) {
        let listened = self.workers.listened_ms;
        self.workers.slots.iter_mut().flatten().for_each(|worker| worker.heard_at = listened);
        self.changes.orders.entry(None).or_default().push(Order::Hello);
    }

    fn lose_worker(&mut self, id: WorkerId, cause: Reason) {
        let record = &mut self.workers[id].record;
        let reason = Reason::new(Code::WorkerLost, format!("worker {} was lost: {cause}", record.name));
        record.lost = Some((self.now, cause));
        self.workers[id].readings.clear();
        self.worker_changed(id);
        for token in self.workers[id].allocations.clone() {
            self.lose_allocation(token, &reason);
        }
    }

    pub(crate) fn forget_long_lost_workers(&mut self) {
        let is_old = |worker: &Worker| worker.record.lost.as_ref().is_some_and(|(at, _)| at + REMEMBERED_MS < self.now);
        let old: Vec<WorkerId> = self
            .workers
            .iter()
            .filter(|(_, worker)| is_old(worker) && !worker.record.drained)
            .map(|(id, _)| id)
            .collect();
        old.into_iter().for_each(|id| self.remove_worker(id));
    }

    /// Only a worker without allocations.
    fn remove_worker(&mut self, id: WorkerId) {
        self.workers[id].record.totals.values_mut().for_each(|total| *total = 0);
        self.set_offer(id, Offer::default());
        self.workers.open.remove(&id);
        self.changes.workers.remove(&id);
        self.workers.roster += 1;
        self.backlog.stir();
        let Some(worker) = self.workers.slots[id.0].take() else { return };
        self.workers.names.remove(&worker.record.name);
        self.announce("worker.removed", &serde_json::json!({"worker": worker.record.name}));
        self.changes.commit.delete(Table::Workers, worker.record.name);
    }

    pub(crate) fn restore_worker(&mut self, record: WorkerRecord) {
        let offer = record.offer.clone();
        let id = self.workers.insert(record);
        let worker = &mut self.workers[id];
        worker.was_lost = worker.is_lost();
        if worker.record.failing.is_some() || !worker.record.failing_cards.is_empty() {
            self.timers.insert((self.now + health::FIRST_REST_MS, Timer::Worker(id)));
        }
        self.set_offer(id, offer);
    }

    /// Changes what a worker has, here and in the ledger.
    fn set_offer(&mut self, id: WorkerId, offer: Offer) {
        let old = self.workers[id].capacities();
        let Self { workers, allocations, .. } = self;
        for card in std::mem::take(&mut workers[id].record.offer.cards) {
            workers.owners.remove(&card.uuid);
        }
        workers.owners.extend(offer.cards.iter().map(|card| (card.uuid.clone(), id)));
        let worker = &mut workers[id];
        if worker.record.offer.resources != offer.resources {
            worker.record.totals.clear();
        }
        worker.used = Used { cards: vec![0; offer.cards.len()], ..Used::default() };
        for allocation in worker.allocations.iter().filter_map(|token| allocations.get(token)) {
            worker.used.apply(&offer, &allocation.booking, true);
        }
        worker.models = offer
            .cards
            .iter()
            .flat_map(|card| card.model.bytes())
            .fold(0, |digest, byte| scramble(digest, byte.into()));
        worker.record.offer = offer;
        worker.recount_cards();
        let new = worker.capacities();
        let gone =
            old.into_iter().filter(|(slot, _)| new.iter().all(|(kept, _)| kept != slot)).map(|(slot, _)| (slot, 0));
        self.changes
            .commit
            .ledger
            .extend(gone.chain(new.iter().cloned()).map(|(slot, total)| Entry::Capacity { slot, total }));
    }

    pub(crate) fn named_worker(&self, name: &str) -> Result<WorkerId, Refusal> {
        self.workers.id(name).ok_or_else(|| {
            let hint = text::suggestion(name, self.workers.names.keys().map(String::as_str)).unwrap_or_default();
            Refusal::new("not_found", format!("there is no worker {name:?}{hint}")).at("worker")
        })
    }

    /// `drain`, or `resume`, which also gives a failing worker or card a new chance.
    pub fn drain(&mut self, name: &str, on: bool, sender: &Sender) -> Result<view::Worker, Refusal> {
        sender.check_admin(&self.config, "drain and resume workers")?;
        let id = self.named_worker(name)?;
        let worker = &mut self.workers[id];
        worker.record.drained = on;
        if !on {
            (worker.health, worker.record.failing) = Default::default();
            self.change_cards(id, Worker::forgive_cards);
        }
        self.worker_changed(id);
        Ok(self.workers[id].view())
    }

    pub(crate) fn set_worker_resource(
        &mut self,
        worker: &str,
        name: &str,
        total: u64,
    ) -> Result<view::Resource, Refusal> {
        let id = self.named_worker(worker)?;
        self.workers[id].record.totals.insert(name.into(), total);
        self.changes.commit.ledger.push(Entry::Capacity { slot: slot::local(worker, name), total });
        self.worker_changed(id);
        Ok(self.workers[id].resources()[name])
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
