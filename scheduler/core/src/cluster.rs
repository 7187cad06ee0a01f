//! The way in: commands change a cluster, queries read it, and a turn ends with a commit.

use std::hash::RandomState;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fairq_common::protocol::Orders;
use fairq_common::time::Millis;
use fairq_common::{JobId, Refusal, text};
use fairq_journal::Turn;
use fairq_journal::store::{Commit, Entry, Meta};
use fairq_query::Query;
use fairq_state::stored::slot;
use fairq_state::timers::Timer;

use crate::command::{AdminChange, Applied, Command, JobChange};
use crate::lifecycle::{self, Context};
use crate::suspects::{Crash, Suspect};

pub struct Cluster {
    pub(crate) context: Context,
    /// Once there is one, nothing more is done.
    crash: Option<Crash>,
    /// This turn's commands that have added or changed jobs. Those are not stored yet, so a failure over one of them
    /// counts against its command.
    unstored: Vec<(RangeInclusive<JobId>, Suspect)>,
    /// How many of those belong to the turn that has just ended.
    sealed: usize,
    /// What a suspect has changed is stored before anything is placed, so that each failure has one cause.
    pub(crate) skips_plan: bool,
}

impl Cluster {
    /// An empty cluster. `seed` makes the tokens, so it must differ between leaders.
    pub fn new(epoch: u64, seed: u64, now: Millis) -> Self {
        Self::around(Context::new(epoch, seed, now, Meta::default()))
    }

    pub(crate) fn around(context: Context) -> Self {
        Self { context, crash: None, unstored: Vec::new(), sealed: 0, skips_plan: false }
    }

    /// Passes further tokens through SipHash with this secret key, so that a worker can't work out others from
    /// those that it has seen. Simulations leave it out, and repeat by their seed.
    pub fn key_tokens(&mut self, key: RandomState) {
        self.context.token_key = Some(key);
    }

    /// A replay has no reader for events.
    pub fn keep_no_events(&mut self) {
        self.context.journal.keep_no_events();
    }

    pub fn query(&self) -> Query<'_> {
        self.context.query()
    }

    /// When the next turn is due if nothing arrives.
    pub fn next_turn(&self) -> Millis {
        self.next_decision().min(self.context.state.timers.next(|_| true))
    }

    /// Like [`Cluster::next_turn`], less the turns that only keep the books.
    pub fn next_decision(&self) -> Millis {
        let state = &self.context.state;
        if state.needs_plan() || state.jobs.has_chores() {
            state.now
        } else {
            let firing = state.schedules.first_due().map_or(Millis::MAX, |(at, _)| at);
            state.timers.next(|timer| timer != Timer::Minute).min(firing)
        }
    }

    /// Starts a turn.
    pub fn advance(&mut self, now: Millis) {
        self.unstored.drain(..std::mem::take(&mut self.sealed));
        if self.guard(None, Suspect::Job, |context| lifecycle::advance(context, now)) == Some(true) {
            self.apply(Command::KeepBooks).ok();
        }
    }

    fn fire_schedules(&mut self) {
        for (key, due_at) in self.guard(None, Suspect::Job, lifecycle::schedule::take_due).unwrap_or_default() {
            self.apply(Command::Fire { key, due_at }).ok();
        }
    }

    /// A refused command has changed nothing.
    pub fn apply(&mut self, command: Command) -> Result<Applied, Refusal> {
        let suspect = suspect_behind(&command);
        if self.context.suspects.is_out(&suspect) {
            return Err(lifecycle::refuse(&mut self.context, &command));
        }
        let first_id = self.context.state.jobs.totals().last_id + 1;
        let named = if let Command::Job { id, .. } = command { Some(id..=id) } else { None };
        let applied = self.guard(Some(&suspect), Suspect::Job, |context| lifecycle::apply(context, command));
        let jobs = named.unwrap_or(first_id..=self.context.state.jobs.totals().last_id);
        if !jobs.is_empty() && matches!(applied, Some(Ok(_))) {
            self.skips_plan |= self.context.suspects.has_strikes(&suspect);
            self.unstored.push((jobs, suspect));
        }
        applied.unwrap_or_else(|| Err(Refusal::new("unavailable", "the scheduler is starting afresh; send it again")))
    }

    /// Starts what can start, and gathers all that has changed into one commit.
    pub fn finish_turn(&mut self) -> Result<Turn, Box<Crash>> {
        self.end_turn(|context| context.journal.seal(&mut context.state))
    }

    /// Ends a turn that nobody will store, as in a replay, and gives only its orders.
    pub fn finish_turn_unstored(&mut self) -> Result<Vec<Orders>, Box<Crash>> {
        self.end_turn(|context| context.journal.discard(&mut context.state))
    }

    /// The store has refused this turn's commit. Only an overbooked slot has suspects, since loading the cluster
    /// anew mends the rest.
    pub fn refused(&mut self, commit: &Commit, code: &str, detail: &str) -> Crash {
        let books_slot = |entry: &Entry| match entry {
            Entry::Book { token, amounts, .. } if amounts.iter().any(|(slot, _)| slot == detail) => {
                self.context.state.allocations.get(*token)
            }
            _ => None,
        };
        let mut suspects = Vec::new();
        if let Some(allocation) = commit.ledger.iter().rev().find_map(books_slot) {
            suspects.extend(slot::is_of_a_worker(detail).then(|| Suspect::Host(allocation.worker.clone())));
            suspects.extend(allocation.job().map(|id| self.blame(id, Suspect::Booking)));
        }
        self.context.suspects.strike(
            suspects,
            &format!("Redis refused a commit ({code}: {detail})"),
            self.context.state.now,
        )
    }

    /// Does some work, unless this or earlier work panics. A panic counts against `suspect`, and against the job
    /// that was being examined.
    pub(crate) fn guard<T>(
        &mut self,
        suspect: Option<&Suspect>,
        of_job: fn(JobId) -> Suspect,
        work: impl FnOnce(&mut Context) -> T,
    ) -> Option<T> {
        if self.crash.is_some() {
            return None;
        }
        self.context.state.examine(None);
        let result = catch_unwind(AssertUnwindSafe(|| work(&mut self.context))).ok();
        if result.is_none() {
            let examined = self.context.state.examined().map(|id| self.blame(id, of_job));
            let suspects = examined.into_iter().chain(suspect.cloned()).collect();
            self.crash = Some(self.context.suspects.strike(suspects, "the scheduler panicked", self.context.state.now));
        }
        result
    }

    pub(crate) fn take_crash(&mut self) -> Option<Box<Crash>> {
        self.crash.take().map(Box::new)
    }

    fn end_turn<T>(&mut self, close: impl FnOnce(&mut Context) -> T) -> Result<T, Box<Crash>> {
        self.guard(None, Suspect::Job, lifecycle::settle);
        // A firing comes after the ends of this turn's jobs, so that those don't count as overlaps.
        if self.context.state.schedules.first_due().is_some_and(|(at, _)| at <= self.context.state.now) {
            self.fire_schedules();
            self.guard(None, Suspect::Job, lifecycle::settle);
        }
        if !std::mem::take(&mut self.skips_plan) {
            self.guard(None, Suspect::Placement, lifecycle::plan);
            self.guard(None, Suspect::Job, lifecycle::settle);
        }
        (self.context.recalled, self.sealed) = (Default::default(), self.unstored.len());
        let closed = self.guard(None, Suspect::Job, close);
        closed.ok_or_else(|| self.take_crash().expect("a guard gives nothing only after a crash"))
    }

    fn blame(&self, id: JobId, of_job: fn(JobId) -> Suspect) -> Suspect {
        let command = self.unstored.iter().find(|(jobs, _)| jobs.contains(&id));
        command.map_or_else(|| of_job(id), |(_, suspect)| suspect.clone())
    }
}

/// What is set aside if this command keeps failing. Its name appears in the log, so it quotes nothing private.
fn suspect_behind(command: &Command) -> Suspect {
    let name = match command {
        Command::Hear { message, .. } => return Suspect::Worker(message.worker.clone()),
        Command::Submit { message, .. } => format!("submission {}", message.digest),
        Command::Reject { body, .. } => format!("the record of refused message {}", text::fingerprint(body)),
        Command::Job { id, change, .. } => {
            let action = match change {
                JobChange::Wait => "wait",
                JobChange::Cancel(_) => "cancel",
                JobChange::Retry(..) => "retry",
                JobChange::Update(_) | JobChange::UpdateFinished(..) => "update",
                JobChange::Signal(..) => "signal",
                JobChange::Requeue { .. } => "requeue",
                JobChange::Place(_) => "place",
                JobChange::Exec(_) => "exec",
                JobChange::OpenStream { .. } => "open a stream",
            };
            format!("`{action}` on job {id}")
        }
        Command::Admin { change: AdminChange::ApplyConfig { config, .. }, .. } | Command::ApplyConfigFile(config) => {
            format!("configuration {}", text::fingerprint(&fairq_common::json::to_bytes(config)))
        }
        Command::Admin {
            change:
                AdminChange::Drain { worker: name, .. }
                | AdminChange::Reserve { name, .. }
                | AdminChange::RemoveWorker(name)
                | AdminChange::Pause { queue: name, .. }
                | AdminChange::SetResource { name, .. },
            ..
        } => {
            format!("a change to {name}")
        }
        Command::Schedule { sender, name, .. } => format!("a change to schedule {name} by {:?}", sender.login),
        Command::Secret { user, .. } => format!("a change to a secret of {user}"),
        Command::Equip(_) => "starting to lead".into(),
        Command::Fire { key, .. } => format!("schedule {}", key.replace('\n', "'s ")),
        Command::Sent { channel, .. } => format!("a message to {channel}"),
        Command::Recall(_) => "recalling jobs".into(),
        Command::Listened(_) | Command::HearAnew => "listening for workers".into(),
        Command::ChargeHolders | Command::KeepBooks => "keeping the books".into(),
        Command::MeasureStore { .. } | Command::Expire(_) => "deleting history".into(),
    };
    Suspect::Command(name)
}
