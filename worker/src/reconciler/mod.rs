//! The reconciler owns the list of a worker's allocations, and decides what to do about each order.
//! It has no I/O and no clock, so the simulation drives the same code as the daemon.
//!
//! Orders may be lost, repeated or late. Whatever arrives, an assignment starts at most once, never
//! beyond the worker's capacity, and a final report stays until the scheduler releases it.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::Reason;
use fairq_common::protocol::{
    Assignment, Booking, CardState, CardUse, FromWorker, Heartbeat, Incarnation, LogRequest, Offer, Order, Orders,
    Phase, Report, Serial, Steer, Terms, Token, Trouble,
};
use fairq_common::ranges::Ranges;
use fairq_common::reason::Code;
use fairq_common::time::Millis;

/// Reports beyond this wait for the next message, so that none nears the broker's size limit.
const MESSAGE_BYTES: usize = 4 << 20;

pub struct Reconciler {
    name: String,
    incarnation: Incarnation,
    offer: Offer,
    phase: Phase,
    /// Why the host can't start tasks at present.
    sickness: Option<Reason>,
    terms: Option<Terms>,
    /// The epoch of the newest leader. Orders from older ones are ignored.
    epoch: u64,
    /// The numbers of the assignments that have been dealt with, by epoch.
    seen: BTreeMap<u64, Ranges>,
    held: BTreeMap<Token, Held>,
    unsent: BTreeSet<Token>,
    heartbeats: u64,
    heartbeat_due: bool,
    /// In the order of the offer's cards, if those are real.
    cards: Vec<CardState>,
    /// By allocation: the place of the task that was last measured, and its use.
    card_uses: BTreeMap<Token, (u32, CardUse)>,
}

struct Held {
    booking: Booking,
    report: Report,
    /// The scheduler has let it go, so it is forgotten as soon as it has ended.
    stale: bool,
    /// The newest steer so far. Obeying an older one would bring back an old time limit.
    newest_steer: SteerRank,
    /// The assignment of a gang's member, until a steer says to start it.
    waiting: Option<Box<Assignment>>,
}

/// Orders steers by age. A leader of release 1 numbers none, so the time decides among its steers.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct SteerRank {
    epoch: u64,
    number: u64,
    sent_at: Millis,
}

impl Held {
    fn new(booking: Booking, report: Report) -> Self {
        Self { booking, report, stale: false, newest_steer: SteerRank::default(), waiting: None }
    }
}

/// What the daemon must do.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Give it to a keeper. `sent_at` is the cluster's time.
    Start {
        assignment: Box<Assignment>,
        sent_at: Millis,
    },
    /// Pass it to the allocation's keeper.
    Steer(Steer),
    /// Stop the whole run. It still ends with a final report.
    Abort(Token),
    /// Delete the stored final report.
    Forget(Token),
    NewTerms(Terms),
    ReadLog(LogRequest),
    ExpectStreams,
    /// The scheduler refused this worker.
    Exit(Reason),
}

impl Reconciler {
    pub fn new(name: String, incarnation: Incarnation, offer: Offer) -> Self {
        Self {
            name,
            incarnation,
            offer,
            phase: Phase::Serving,
            sickness: None,
            terms: None,
            epoch: 0,
            seen: BTreeMap::new(),
            held: BTreeMap::new(),
            unsent: BTreeSet::new(),
            heartbeats: 0,
            heartbeat_due: true,
            cards: Vec::new(),
            card_uses: BTreeMap::new(),
        }
    }

    /// Takes over an allocation of an earlier incarnation, running or ended. Call it before the
    /// first heartbeat: what that doesn't list is lost.
    pub fn adopt(&mut self, serial: Serial, booking: Booking, report: Report) {
        self.epoch = self.epoch.max(serial.epoch);
        self.see(serial);
        self.hold(booking, report);
    }

    pub fn obey(&mut self, orders: Orders) -> Vec<Action> {
        let mut actions = Vec::new();
        if orders.to.is_some_and(|to| to != self.incarnation.id) || self.is_deposed(orders.epoch) {
            return actions;
        }
        self.epoch = self.epoch.max(orders.epoch);
        for order in orders.orders {
            match order {
                Order::Hello => self.heartbeat_due = true,
                Order::Welcome(terms) => {
                    actions.extend((self.terms.replace(terms) != Some(terms)).then_some(Action::NewTerms(terms)))
                }
                Order::Refuse(reason) => actions.push(Action::Exit(reason)),
                Order::Assign(assignment) => actions.extend(self.assign(assignment, orders.sent_at)),
                Order::Steer(steer) => actions.extend(self.steer(steer, orders.sent_at)),
                Order::Ask(token) => self.unsent.extend(self.held.contains_key(&token).then_some(token)),
                Order::Release(token) => actions.extend(self.release(token)),
                Order::ReadLog(request) => actions.push(Action::ReadLog(request)),
                Order::ExpectStreams => actions.push(Action::ExpectStreams),
                Order::Unreadable { assignment: Some((token, serial)) } if self.is_new(token, serial) => {
                    let reason = Reason::new(Code::Unreadable, "the worker's release can't read this assignment");
                    self.end_unstarted(token, Some(Trouble::Refused(reason)));
                }
                Order::Unreadable { .. } => tracing::warn!("ignoring an order that this release can't read"),
            }
        }
        actions
    }

    fn is_deposed(&self, epoch: u64) -> bool {
        epoch < self.epoch
    }

    fn assign(&mut self, assignment: Box<Assignment>, sent_at: Millis) -> Option<Action> {
        let token = assignment.token;
        if !self.is_new(token, assignment.serial) {
            return None;
        }
        let booking = assignment.own_booking();
        let is_exec = assignment.inside.is_some();
        let checked = self.check_open(is_exec).and_then(|()| self.check_capabilities(&assignment));
        if let Err(reason) = checked.and_then(|()| self.check_room(&booking, &assignment.totals)) {
            self.end_unstarted(token, Some(Trouble::Refused(reason)));
            return None;
        }
        let report = Report { token, keep: assignment.tasks().count() as u32, ..Report::default() };
        let held = self.held.entry(token).or_insert(Held::new(booking, report));
        if assignment.gang.is_none() || is_exec {
            return Some(Action::Start { assignment, sent_at });
        }
        held.waiting = Some(assignment);
        self.unsent.insert(token);
        None
    }

    fn steer(&mut self, steer: Steer, sent_at: Millis) -> Option<Action> {
        let token = steer.token;
        // An assignment that its steer has overtaken must never start.
        if self.is_new(token, steer.serial) || (self.is_waiting(token) && !steer.stop.is_empty()) {
            self.end_unstarted(token, None);
        }
        let rank = SteerRank { epoch: self.epoch, number: steer.number, sent_at };
        let held = self.held.get_mut(&token).filter(|held| !held.report.is_final() && rank >= held.newest_steer)?;
        held.newest_steer = rank;
        let Some(assignment) = &mut held.waiting else { return Some(Action::Steer(steer)) };
        for (leg, (_, limit)) in assignment.legs.iter_mut().zip(steer.time_limits_ms) {
            leg.time_limit_ms = limit;
        }
        held.waiting.take_if(|_| steer.start).map(|assignment| Action::Start { assignment, sent_at })
    }

    fn is_waiting(&self, token: Token) -> bool {
        self.held.get(&token).is_some_and(|held| held.waiting.is_some())
    }

    /// Whether this is the first order that names the assignment.
    fn is_new(&mut self, token: Token, serial: Serial) -> bool {
        if self.held.contains_key(&token) {
            return false;
        }
        if self.see(serial) {
            return true;
        }
        // Usually a late copy, and the scheduler ignores this report. But a scheduler whose Redis
        // lost the result would otherwise wait for ever.
        let reason = Reason::new(Code::ResultLost, "the worker had already handed over this attempt's result");
        self.end_unstarted(token, Some(Trouble::Lost(reason)));
        false
    }

    fn see(&mut self, serial: Serial) -> bool {
        let seen = self.seen.entry(serial.epoch).or_default();
        let is_new = !seen.contains(serial.number);
        seen.insert(serial.number..serial.number + 1);
        is_new
    }

    fn end_unstarted(&mut self, token: Token, trouble: Option<Trouble>) {
        self.hold(Booking::default(), Report { token, revision: 1, trouble, ..Report::default() });
    }

    fn hold(&mut self, booking: Booking, report: Report) {
        self.unsent.insert(report.token);
        self.held.insert(report.token, Held::new(booking, report));
    }

    fn release(&mut self, token: Token) -> Option<Action> {
        let held = self.held.get_mut(&token)?;
        if !held.report.is_final() && held.waiting.is_none() {
            held.stale = true;
            return Some(Action::Abort(token));
        }
        self.held.remove(&token);
        self.unsent.remove(&token);
        Some(Action::Forget(token))
    }

    /// A sick host still tries an exec task, which can run nowhere else and may be the cure.
    fn check_open(&self, is_exec: bool) -> Result<(), Reason> {
        if self.phase != Phase::Serving {
            return Err(Reason::new(Code::WorkerStopping, "the worker is shutting down"));
        }
        self.sickness.clone().filter(|_| !is_exec).map_or(Ok(()), Err)
    }

    /// The scheduler may have placed the task by what an earlier incarnation offered.
    fn check_capabilities(&self, assignment: &Assignment) -> Result<(), Reason> {
        if assignment.legs.iter().all(|leg| leg.spec.needs().is_subset(&self.offer.capabilities)) {
            return Ok(());
        }
        Err(Reason::new(Code::Unreadable, "the worker's release lacks a capability that this assignment needs"))
    }

    /// The last guard against overbooking. `totals` are those of the named resources.
    fn check_room(&self, wanted: &Booking, totals: &BTreeMap<String, u64>) -> Result<(), Reason> {
        let total = |amount: &dyn Fn(&Booking) -> u64| {
            self.running().map(|(_, booking)| amount(booking)).sum::<u64>() + amount(wanted)
        };
        let lacks = |what: &str| Err(Reason::new(Code::Overbooked, format!("the worker has too little free: {what}")));
        if total(&|booking| booking.cpus) > self.offer.cpus {
            return lacks("cores");
        }
        if wanted.memory.is_some() && total(&|booking| booking.memory.unwrap_or(0)) > self.offer.memory {
            return lacks("memory");
        }
        for (uuid, _) in &wanted.cards {
            if total(&|booking| booking.cards.iter().filter(|(card, _)| card == uuid).map(|(_, bytes)| bytes).sum())
                > self.room_on(uuid)
            {
                return lacks(uuid);
            }
        }
        let is_short = |(name, most): &(&String, &u64)| {
            total(&|booking| booking.resources.get(*name).copied().unwrap_or(0)) > **most
        };
        totals.iter().find(is_short).map_or(Ok(()), |(name, _)| lacks(name))
    }

    /// The scheduler may not have heard yet of an outsider or a fault.
    fn room_on(&self, uuid: &str) -> u64 {
        let Some(at) = self.offer.cards.iter().position(|card| card.uuid == uuid) else { return 0 };
        match self.cards.get(at).map(|state| &state.condition) {
            Some(condition) if condition.fault.is_some() => 0,
            condition => self.offer.cards[at].memory.saturating_sub(condition.map_or(0, |condition| condition.outside)),
        }
    }

    /// A change that matters to scheduling is sent at once, and the rest with the next heartbeat.
    pub fn set_cards(&mut self, cards: Vec<CardState>) {
        self.heartbeat_due |=
            !cards.iter().map(|card| &card.condition).eq(self.cards.iter().map(|card| &card.condition));
        self.cards = cards;
    }

    pub fn note_card_use(&mut self, token: Token, place: u32, card_use: CardUse) {
        self.card_uses.insert(token, (place, card_use));
    }

    /// Takes a keeper's report. Nothing changes a final report.
    pub fn update(&mut self, report: Report) -> Option<Action> {
        let token = report.token;
        let held = self
            .held
            .get_mut(&token)
            .filter(|held| !held.report.is_final() && report.revision > held.report.revision)?;
        held.report = report;
        if !held.stale {
            self.unsent.insert(token);
            return None;
        }
        // The scheduler gives a returning worker no work until it hears that the stale work is gone.
        self.heartbeat_due |= held.report.is_final();
        held.report.is_final().then(|| self.release(token)).flatten()
    }

    /// Ends an allocation whose keeper is gone, once its processes are.
    pub fn lose(&mut self, token: Token, reason: Reason) -> Option<Action> {
        let last = &self.held.get(&token)?.report;
        self.update(Report { revision: last.revision + 1, trouble: Some(Trouble::Lost(reason)), ..last.clone() })
    }

    /// The allocations that have not ended.
    pub fn running(&self) -> impl Iterator<Item = (Token, &Booking)> {
        self.held.iter().filter(|(_, held)| !held.report.is_final()).map(|(token, held)| (*token, &held.booking))
    }

    /// Nothing runs, and the scheduler has stored every result.
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
        self.refuse_waiting_if_closed();
        self.heartbeat_due = true;
    }

    /// While the host is sick, assignments are refused. A change is sent at once.
    pub fn set_sickness(&mut self, sickness: Option<Reason>) {
        if self.sickness != sickness {
            self.sickness = sickness;
            self.refuse_waiting_if_closed();
            self.heartbeat_due = true;
        }
    }

    fn refuse_waiting_if_closed(&mut self) {
        let Err(reason) = self.check_open(false) else { return };
        for token in self.held.keys().copied().filter(|token| self.is_waiting(*token)).collect::<Vec<_>>() {
            self.end_unstarted(token, Some(Trouble::Refused(reason.clone())));
        }
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// Changes the cores and memory on offer, and says so at once.
    pub fn resize(&mut self, cpus: u64, memory: u64) {
        (self.offer.cpus, self.offer.memory) = (cpus, memory);
        self.heartbeat_due = true;
    }

    /// Puts a heartbeat in the next message. Call it on a timer, and on each new connection.
    pub fn beat(&mut self) {
        self.heartbeat_due = true;
    }

    /// The next message to send. Call it until it gives none.
    pub fn next_message(&mut self) -> Option<FromWorker> {
        let (mut reports, mut bytes) = (Vec::new(), 0);
        while bytes < MESSAGE_BYTES
            && let Some(token) = self.unsent.pop_first()
        {
            let report = &self.held[&token].report;
            bytes += report.weight();
            reports.push(report.clone());
        }
        let heartbeat = (self.heartbeat_due && self.unsent.is_empty()).then(|| {
            self.heartbeat_due = false;
            self.heartbeats += 1;
            self.card_uses.retain(|token, _| self.held.get(token).is_some_and(|held| !held.report.is_final()));
            Heartbeat {
                sickness: self.sickness.clone(),
                number: self.heartbeats,
                offer: self.offer.clone(),
                phase: self.phase,
                terms: self.terms,
                held: self.held.iter().map(|(token, held)| (*token, held.report.revision)).collect(),
                cards: self.cards.clone(),
                uses: self.card_uses.iter().map(|(token, (place, card_use))| (*token, *place, *card_use)).collect(),
            }
        });
        (heartbeat.is_some() || !reports.is_empty()).then(|| FromWorker {
            worker: self.name.clone(),
            incarnation: self.incarnation,
            reports,
            heartbeat,
        })
    }
}

#[cfg(test)]
mod tests;
