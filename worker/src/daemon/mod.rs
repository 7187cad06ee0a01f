//! The worker's daemon: one loop that joins the scheduler's orders, the keepers' news and signals
//! to [`Reconciler`].
//!
//! The loop itself never waits for the broker, a keeper or the state directory. It may be killed at any moment:
//! all that matters is in the keepers and the state directory.

mod adoption;
mod broker;
mod cache;
mod cards;
mod checks;
mod commands;
mod containers;
mod files;
mod health;
mod invocation;
mod keepers;
mod leaving;
mod listening;
mod log_requests;
mod mailbox;
mod pinning;
mod pool;
mod probe;
mod retention;
mod shared_memory;
mod shared_scripts;
mod spans;
mod startup;
mod store_relay;
mod stream_relay;
mod sweep;
mod task_relay;

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use fairq_common::protocol::{End, Orders, Report, Token};
use fairq_common::{Reason, units};
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, watch};

use self::broker::Broker;
use self::cards::Cards;
use self::checks::Checks;
use self::files::Deleter;
use self::health::Health;
use self::invocation::Invocation;
use self::listening::Listening;
use self::log_requests::LogRequests;
use self::pool::Pool;
use self::probe::Finding;
use self::spans::Spans;
pub use self::startup::run;
use self::stream_relay::StreamRelay;
pub use self::sweep::sweep;
use crate::account::RunAs;
use crate::cards::sampler::Round;
use crate::clock::{self, Moment, ms};
use crate::network;
use crate::reconciler::{Action, Reconciler};
use crate::share::Share;
use crate::state::StateDir;
use crate::wire::{FromKeeper, Start};

/// How long a drained worker waits for the scheduler to confirm its last results.
const CONFIRMATION_WAIT: Duration = ms(3000);

enum Event {
    /// The consumer is live, or no longer is.
    Connected(bool),
    /// The broker task can take another message.
    Sent,
    Orders(Vec<Orders>),
    Heard(Token, Box<FromKeeper>),
    /// A keeper has ended. Its processes may not have.
    HungUp(Token),
    /// A keeper and all its processes are gone.
    Gone(Token),
    /// A new keeper never came to read its orders.
    NotStarted(Token, Reason),
    /// The keeper of this allocation is gone, and had stored this report.
    Orphaned(Token, Option<Box<Report>>),
    Cards(Round),
    Probed(Option<Finding>),
    /// The health check has ended, perhaps with this failure.
    Checked(Option<String>),
    /// Asks for the keeper of an allocation, and whether an earlier daemon started it.
    FindKeeper(Token, tokio::sync::oneshot::Sender<(Token, bool)>),
}

type Events = mpsc::Sender<Event>;
/// The allocations that run and the keepers that live. Their files must not be deleted.
type Live = watch::Receiver<HashSet<Token>>;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Serve,
    Restart {
        at: Moment,
    },
    /// `give_up_at` is set once nothing runs.
    Drain {
        give_up_at: Option<Moment>,
    },
}

struct Daemon {
    state: StateDir,
    reconciler: Reconciler,
    pool: Pool,
    cards: Cards,
    broker: Broker,
    health: Health,
    checks: Checks,
    started_at: SystemTime,
    /// It clears `/dev/shm`.
    clearing: Option<tokio::task::JoinHandle<()>>,
    run_as: Option<RunAs>,
    log_requests: LogRequests,
    store_relay: Listening,
    task_relay: Listening,
    stream_relay: StreamRelay,
    deleter: Deleter,
    spans: Spans,
    events: Events,
    invocation: Invocation,
    share: Option<Share>,
    live: watch::Sender<HashSet<Token>>,
    mode: Mode,
    is_connected: bool,
    heartbeat_interval: Duration,
    last_beat: Moment,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
    child: Signal,
}

impl Daemon {
    async fn serve(mut self, mut inbox: mpsc::Receiver<Event>, mut signals: Signals) -> anyhow::Result<()> {
        self.reap();
        while !self.is_done() {
            tokio::select! {
                Some(event) = inbox.recv() => self.handle(event)?,
                _ = signals.terminate.recv() => self.terminate(),
                _ = signals.interrupt.recv() => self.terminate(),
                _ = signals.hang_up.recv() => self.prepare_restart(),
                _ = signals.child.recv() => self.reap(),
                () = tokio::time::sleep(self.next_step().saturating_sub(clock::now())) => {}
            }
            // An order that is already here may stop what would otherwise start.
            while let Ok(event) = inbox.try_recv() {
                self.handle(event)?;
            }
            self.step()?;
        }
        self.leave(inbox).await;
        Ok(())
    }

    fn handle(&mut self, event: Event) -> anyhow::Result<()> {
        let mut actions = Vec::new();
        match event {
            Event::Connected(is_connected) => {
                self.is_connected = is_connected;
                self.reconciler.beat();
            }
            Event::Sent => {}
            Event::FindKeeper(run, answer) => _ = self.pool.keeper_of(run).map(|found| answer.send(found)),
            Event::Cards(round) => self.cards.take(round, &mut self.pool, &mut self.reconciler),
            Event::Checked(failure) => self.checks.note_answer(failure),
            Event::Heard(_, message) if matches!(*message, FromKeeper::SampleNow) => self.cards.prompt(),
            Event::Orders(all) => {
                for orders in all {
                    self.spans.note_orders(&orders.orders);
                    actions.extend(self.reconciler.obey(orders));
                }
            }
            Event::Probed(finding) => {
                if let Some(Finding::Processes(_)) = finding {
                    self.pool.dismiss_cold();
                }
                self.health.note_probe(finding.as_ref(), clock::now());
                self.reap();
            }
            event => {
                self.note_host_fault(&event);
                actions.extend(adoption::handle_keeper_event(event, &mut self.pool, &mut self.reconciler));
            }
        }
        actions.into_iter().try_for_each(|action| self.act(action))
    }

    fn note_host_fault(&mut self, event: &Event) {
        match event {
            Event::NotStarted(_, reason) => self.health.note_failed_start(reason, clock::now()),
            Event::Heard(keeper, message) => {
                if let FromKeeper::HookFailed(failure) = &**message {
                    self.checks.note_failure(failure.clone());
                } else if let FromKeeper::Report { report, .. } = &**message
                    && report.is_final()
                    && let Some(outcome) = report.outcomes.last()
                    && let End::Faulted(reason) = &outcome.end
                {
                    match outcome.started {
                        Some(_) => self.health.note_fault(clock::now()),
                        None => {
                            self.health.note_failed_start(reason, clock::now());
                            // The limit that the keeper met may be its own, and no probe would find that.
                            self.pool.retire(*keeper);
                        }
                    }
                }
            }
            _ => {}
        }
    }

    fn act(&mut self, action: Action) -> anyhow::Result<()> {
        match action {
            Action::Start { assignment, sent_at } => {
                self.live.send_modify(|live| live.extend([assignment.token]));
                if assignment.legs.iter().any(|leg| leg.spec.uses_files() || leg.spec.is_served) {
                    self.store_relay.expect_keepers();
                }
                if assignment.legs.iter().any(|leg| leg.spec.console.is_some()) {
                    self.stream_relay.expect_streams();
                }
                let booked_cards = self.cards.booked_cards(&assignment.booking);
                self.pool.queue(Start::new(assignment, sent_at, booked_cards));
            }
            Action::Steer(steer) => self.pool.steer(steer),
            Action::Abort(token) => {
                tracing::info!(%token, "stopping an allocation that the scheduler no longer holds");
                self.pool.stop(|run| run == token, &End::Stopped);
            }
            Action::Forget(token) => self.deleter.delete(self.state.record_file(token)),
            Action::NewTerms(terms) => {
                if !self.cards.note_drain(terms.is_drained) {
                    tracing::info!(worker_timeout = %units::duration(terms.timeout_ms), "joined the cluster");
                }
                self.heartbeat_interval = ms(terms.heartbeat_ms);
                self.pool.set_timeout(terms.timeout_ms);
            }
            Action::ReadLog(request) => self.log_requests.take(request),
            Action::ExpectStreams => self.stream_relay.expect_streams(),
            Action::Exit(reason) => bail!("the scheduler refused this worker: {reason}"),
        }
        Ok(())
    }

    fn next_step(&self) -> Moment {
        let beat = self.last_beat + self.heartbeat_interval;
        let beat = self.share.as_ref().map_or(beat, |share| beat.min(share.due_at));
        let beat =
            [self.health.next_step(clock::now()), self.checks.next_step()].into_iter().flatten().fold(beat, Ord::min);
        match self.mode {
            Mode::Restart { at } | Mode::Drain { give_up_at: Some(at) } => at.min(beat),
            _ => beat,
        }
    }

    fn step(&mut self) -> anyhow::Result<()> {
        let is_leaving = matches!(self.mode, Mode::Drain { .. });
        if self.share.as_mut().is_some_and(|share| share.review(&mut self.reconciler, is_leaving)) {
            self.prepare_restart();
        }
        let now = clock::now();
        if now >= self.last_beat + self.heartbeat_interval {
            self.last_beat = now;
            self.reconciler.beat();
            self.pool.dismiss_idle();
            self.pool.note_hosts_in_use();
            if self.reconciler.running().next().is_some() {
                self.task_relay.expect_keepers();
            } else {
                self.tidy_while_idle()?;
            }
        }
        if self.cards.must_be_found_again() && self.mode == Mode::Serve {
            self.prepare_restart();
        }
        self.check_health(now);
        if !self.health.is_in_doubt() {
            self.pool.dispatch();
        }
        for report in self.pool.take_unstarted() {
            self.reconciler.update(report).into_iter().try_for_each(|action| self.act(action))?;
        }
        self.cards.note_bookings(&self.pool);
        let live = self.pool.live();
        self.live.send_if_modified(|known| std::mem::replace(known, live) != *known);
        if self.is_connected {
            self.broker.send_from(&mut self.reconciler, &mut self.spans);
        }
        match &mut self.mode {
            Mode::Restart { at } if now >= *at => self.restart(),
            Mode::Drain { give_up_at } if self.reconciler.running().next().is_none() => {
                give_up_at.get_or_insert(now + CONFIRMATION_WAIT);
            }
            _ => {}
        }
        Ok(())
    }

    fn tidy_while_idle(&mut self) -> anyhow::Result<()> {
        if let Some(RunAs::User(account)) = self.run_as.clone()
            && self.clearing.as_ref().is_none_or(|clearing| clearing.is_finished())
        {
            let since = self.started_at;
            self.clearing = Some(tokio::task::spawn_blocking(move || shared_memory::clear(&account, since)));
        }
        self.cards.release_if_drained(&mut self.pool, &mut self.reconciler);
        if self.cards.are_all_unreadable() && network::is_in_container() {
            bail!(
                "this container has lost its cards, as in a `systemctl daemon-reload`; starting it again brings them back"
            );
        }
        Ok(())
    }

    fn check_health(&mut self, now: Moment) {
        if let Some(depth) = self.health.step(now) {
            let (state, run_as, events) = (self.state.clone(), self.run_as.clone(), self.events.clone());
            tokio::spawn(async move {
                let finding = tokio::task::spawn_blocking(move || probe::probe(&state, run_as.as_ref(), depth)).await;
                let _ = events.send(Event::Probed(finding.ok().flatten())).await;
            });
        }
        self.checks.step(&self.events);
        let sickness =
            self.checks.sickness().or_else(|| self.health.sickness().cloned()).or_else(|| self.cards.sickness());
        sickness.iter().for_each(|sickness| self.pool.refuse_waiting(sickness));
        self.reconciler.set_sickness(sickness);
    }

    /// Reaps keepers, also those from before a restart, and every orphan when the worker is process 1.
    fn reap(&self) {
        // A thorough probe waits for children of its own, and its answer brings another call.
        while !self.health.is_probing_thoroughly() && matches!(wait(WaitOptions::NOHANG), Ok(Some(_))) {}
    }
}
