//! The daemon's keepers, and what each of them holds.

mod dispatch;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fairq_common::Reason;
use fairq_common::protocol::{self, Booking, Offer, Owner, Report, Steer, Token};

use super::Events;
use super::files::Deleter;
use super::keepers::Keepers;
use super::mailbox::Mailbox;
use super::pinning::{Busy, Pinning};
use super::shared_scripts::{SharedScript, SharedScripts};
use crate::clock::{self, Moment, ms};
use crate::cores::Cores;
use crate::state::{StateDir, random_token};
use crate::wire::{DEFAULT_TIMEOUT_MS, Record, Setup, Shape, Start, ToKeeper};

const IDLE_LIFE: Duration = ms(30_000);
const WARM_LIFE: Duration = ms(protocol::WARM_LIFE_MS);

pub struct Pool {
    keepers: Keepers,
    scripts: SharedScripts,
    setup: Setup,
    offer: Offer,
    timeout_ms: u64,
    members: BTreeMap<Token, Member>,
    waiting: Vec<Waiting>,
    /// The final reports of assignments that reached no keeper.
    unstarted: Vec<Report>,
    pinning: Option<Pinning>,
}

struct Member {
    mailbox: Mailbox,
    state: State,
    /// What its processes may be holding.
    booking: Booking,
    /// The allocation that its exec task runs inside.
    inside: Option<Token>,
    /// A keeper of an earlier daemon may be an older program, or have other flags.
    is_inherited: bool,
    /// It is dismissed when its run has ended.
    is_retired: bool,
    /// The large scripts of its run.
    scripts: Vec<Arc<SharedScript>>,
    has_hung_up: bool,
}

enum State {
    /// Inherited, and not heard from yet.
    Unknown,
    Idle {
        since: Moment,
        warm: Option<Shape>,
    },
    Busy(Token),
    Leaving,
}

struct Waiting {
    start: Start,
    /// The latest steer, which holds all that the earlier ones did.
    steer: Option<Steer>,
}

impl Pool {
    pub fn new(
        state: StateDir,
        setup: Setup,
        offer: Offer,
        events: Events,
        deleter: Deleter,
        pinning: Option<Pinning>,
    ) -> Self {
        let scripts = SharedScripts::new(state.clone(), deleter);
        let keepers = Keepers { state, cgroup: setup.cgroup.clone(), events };
        let (members, waiting, unstarted) = Default::default();
        Self { keepers, scripts, setup, offer, timeout_ms: DEFAULT_TIMEOUT_MS, members, waiting, unstarted, pinning }
    }

    /// Also says whether an earlier daemon started it.
    pub fn keeper_of(&self, run: Token) -> Option<(Token, bool)> {
        running(&self.members, run).map(|(id, member)| (id, member.is_inherited))
    }

    pub fn note_hosts_in_use(&self) {
        let hosts =
            HashSet::<Token>::from_iter(self.members.values().filter_map(|member| member.run().and(member.inside)));
        let keepers = self.members.values().filter(|member| member.run().is_some_and(|run| hosts.contains(&run)));
        keepers.for_each(|member| member.mailbox.send(ToKeeper::InUse));
    }

    pub fn warn_all(&self) {
        self.members.values().filter(|member| member.run().is_some()).for_each(|it| it.mailbox.send(ToKeeper::Warn));
    }

    /// Tells the keepers whose cores have changed.
    fn pin(&mut self) {
        let Some(pinning) = &mut self.pinning else { return };
        let busy = self.members.iter().filter(|(_, member)| member.run().is_some()).map(|(keeper, member)| Busy {
            keeper: *keeper,
            booking: &member.booking,
            host: member.inside.map(|host| running(&self.members, host).map_or(host, |(keeper, _)| keeper)),
        });
        for (keeper, cores) in pinning.review(&Vec::from_iter(busy)) {
            self.members[&keeper].mailbox.send(ToKeeper::Cores(cores));
        }
    }

    pub fn adopt_cores(&mut self, keeper: Token, cores: Option<Cores>) {
        let is_inherited = self.members.get(&keeper).is_some_and(|member| member.is_inherited);
        if let Some((pinning, cores)) = self.pinning.as_mut().zip(cores).filter(|_| is_inherited) {
            pinning.adopt(keeper, cores);
        }
    }

    pub fn hint(&self, run: Token, hint: Reason) {
        if let Some((_, member)) = running(&self.members, run) {
            member.mailbox.send(ToKeeper::Hint(hint));
        }
    }

    /// Picks the most recently used, so that keepers which aren't needed grow old and leave.
    fn latest_idle(&self, suits: impl Fn(Option<&Shape>) -> bool) -> Option<Token> {
        self.idle().filter(|(_, _, warm)| suits(*warm)).max_by_key(|(_, since, _)| *since).map(|(id, ..)| id)
    }

    fn idle(&self) -> impl Iterator<Item = (Token, Moment, Option<&Shape>)> {
        self.members.iter().filter_map(|(id, member)| match &member.state {
            State::Idle { since, warm } => Some((*id, *since, warm.as_ref())),
            _ => None,
        })
    }

    fn spawn(&mut self) -> Token {
        let id = random_token();
        let mailbox = self.keepers.spawn(id);
        mailbox.send(ToKeeper::Setup(self.setup.clone().into()));
        mailbox.send(ToKeeper::TimeoutMs(self.timeout_ms));
        self.members.insert(id, Member::new(mailbox, false));
        id
    }

    /// The keeper gets no further run.
    pub fn retire(&mut self, keeper: Token) {
        let Some(member) = self.members.get_mut(&keeper) else { return };
        member.is_retired = true;
        if member.run().is_none() {
            self.dismiss(keeper);
        }
    }

    /// False if there is no such keeper, or it has since gone on to something else.
    pub fn mark_busy(&mut self, keeper: Token, run: Token, booking: Booking, inside: Option<Token>) -> bool {
        let is_free = |member: &&mut Member| matches!(member.state, State::Unknown | State::Idle { .. });
        let member = self.members.get_mut(&keeper).filter(is_free);
        member
            .map(|member| (member.state, member.booking, member.inside) = (State::Busy(run), booking, inside))
            .is_some()
    }

    pub fn run_ended(&mut self, keeper: Token, warm: Option<Shape>) {
        let Some(member) = self.members.get_mut(&keeper) else { return };
        member.booking = warm.as_ref().map(|shape| shape.booking.clone()).unwrap_or_default();
        member.state = State::Idle { since: clock::now(), warm };
        member.scripts.clear();
        if member.is_retired {
            self.dismiss(keeper);
        }
        let warm = || self.idle().filter(|(.., warm)| warm.is_some());
        if warm().count() > protocol::most_warm(self.offer.cpus)
            && let Some((oldest, ..)) = warm().min_by_key(|(_, since, _)| *since)
        {
            self.dismiss(oldest);
        }
    }

    pub fn reconnect(&mut self, keeper: Token) {
        self.members.insert(keeper, Member::new(self.keepers.reconnect(keeper), true));
    }

    pub fn greet(&mut self, keeper: Token, record: Option<&Record>, warm: Option<Booking>) {
        let Some(member) = self.members.get_mut(&keeper).filter(|member| member.is_inherited) else { return };
        match record {
            Some(record) if !record.report.is_final() => {
                (member.state, member.booking) = (State::Busy(record.report.token), record.booking.clone());
                member.inside = record.inside;
            }
            // A keeper that was adopted by its record has ended that run since. It stays busy until
            // it is gone, and then its result is read.
            _ if member.run().is_some() => member.mailbox.send(ToKeeper::Leave),
            _ => {
                member.booking = warm.unwrap_or_default();
                self.dismiss(keeper);
            }
        }
    }

    pub fn awaits_greeting(&self) -> bool {
        self.members.values().any(|member| matches!(member.state, State::Unknown))
    }

    pub fn hung_up(&mut self, keeper: Token) {
        if let Some(member) = self.members.get_mut(&keeper) {
            member.has_hung_up = true;
            if let State::Idle { .. } = member.state {
                member.state = State::Leaving;
            }
        }
    }

    pub fn is_alive(&self, keeper: Token) -> bool {
        self.members.get(&keeper).is_some_and(|member| !member.has_hung_up)
    }

    /// Forgets a keeper that is gone. If it had a run, `Event::Orphaned` follows.
    pub fn remove(&mut self, keeper: Token) {
        if let Some(token) = self.members.remove(&keeper).and_then(|member| member.run()) {
            self.keepers.read_last_record(token);
        }
    }

    pub fn set_timeout(&mut self, timeout_ms: u64) {
        self.timeout_ms = timeout_ms;
        self.members.values().for_each(|member| member.mailbox.send(ToKeeper::TimeoutMs(timeout_ms)));
    }

    /// Only the daemon retires a keeper, so none can leave just as it is given a run.
    pub fn dismiss_idle(&mut self) {
        self.scripts.forget_unused();
        let now = clock::now();
        let old =
            self.idle().filter(|(_, since, warm)| now > *since + if warm.is_some() { WARM_LIFE } else { IDLE_LIFE });
        old.map(|(id, ..)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.dismiss(id));
    }

    /// Frees the processes and descriptors of the idle keepers that have no warm process.
    pub fn dismiss_cold(&mut self) {
        let cold: Vec<Token> = self.idle().filter(|(.., warm)| warm.is_none()).map(|(id, ..)| id).collect();
        cold.into_iter().for_each(|id| self.dismiss(id));
    }

    /// Dismisses the warm processes on a card, and says whether there were any.
    pub fn dismiss_warm_on(&mut self, card: &str) -> bool {
        let is_on_card = |shape: &Shape| shape.booking.cards.iter().any(|(uuid, _)| uuid == card);
        let warm: Vec<Token> =
            self.idle().filter(|(.., warm)| warm.is_some_and(is_on_card)).map(|(id, ..)| id).collect();
        warm.iter().for_each(|id| self.dismiss(*id));
        !warm.is_empty()
    }

    /// What the keepers without a run have of a card.
    pub fn booked_between_calls(&self, card: &str) -> u64 {
        let cards =
            self.members.values().filter(|member| member.run().is_none()).flat_map(|member| &member.booking.cards);
        cards.filter(|(uuid, _)| uuid == card).map(|(_, bytes)| bytes).sum()
    }

    pub fn dismiss_all(&mut self) {
        self.members.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.dismiss(id));
    }

    fn dismiss(&mut self, keeper: Token) {
        if let Some(member) = self.members.get_mut(&keeper) {
            member.mailbox.send(ToKeeper::Leave);
            member.state = State::Leaving;
        }
    }

    /// A warm process's keeper may need this much longer to leave.
    pub fn time_for_epilog(&self) -> Duration {
        self.setup.hooks.epilog.as_ref().map_or(Duration::ZERO, |_| self.setup.hooks.timeout)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// What the keepers' processes may be holding.
    pub fn bookings(&self) -> impl Iterator<Item = &Booking> {
        self.members.values().map(|member| &member.booking)
    }

    /// On whose behalf a keeper's processes run, and what is booked for that. An exec task's count as
    /// its host's.
    pub fn owner(&self, keeper: Token) -> Option<(Owner, &Booking)> {
        let member = self.members.get(&keeper)?;
        let Some(run) = member.run() else { return Some((Owner::Warm, &member.booking)) };
        let host = member.inside.and_then(|host| running(&self.members, host)).map(|(_, host)| host);
        Some((Owner::Allocation(member.inside.unwrap_or(run)), &host.unwrap_or(member).booking))
    }

    /// Sends each keeper what `message` makes of its [`Pool::owner`].
    pub fn tell_each(&self, message: impl Fn(Owner, &Booking) -> Option<ToKeeper>) {
        for (keeper, member) in &self.members {
            if let Some(message) = self.owner(*keeper).and_then(|(owner, booking)| message(owner, booking)) {
                member.mailbox.send(message);
            }
        }
    }

    /// The keepers, and the allocations that have not ended.
    pub fn live(&self) -> HashSet<Token> {
        let runs = self.members.values().filter_map(Member::run).chain(self.waiting.iter().map(Waiting::token));
        self.members.keys().copied().chain(runs).collect()
    }
}

impl Member {
    fn new(mailbox: Mailbox, is_inherited: bool) -> Self {
        Self {
            mailbox,
            state: State::Unknown,
            booking: Booking::default(),
            inside: None,
            is_inherited,
            is_retired: is_inherited,
            scripts: Vec::new(),
            has_hung_up: false,
        }
    }

    fn run(&self) -> Option<Token> {
        if let State::Busy(token) = self.state { Some(token) } else { None }
    }
}

impl Waiting {
    fn token(&self) -> Token {
        self.start.assignment.token
    }
}

/// The keeper that has this run.
fn running(members: &BTreeMap<Token, Member>, run: Token) -> Option<(Token, &Member)> {
    members.iter().find(|(_, member)| member.run() == Some(run)).map(|(id, member)| (*id, member))
}
