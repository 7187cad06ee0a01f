//! The scheduling loop.
//!
//! A turn takes everything that is waiting, applies it to the core, commits in one round trip, and
//! only then sends and acknowledges. Under load the batches grow by themselves, and when idle
//! nothing waits for a tick. While Redis is away, the turn waits and its deliveries stay
//! unacknowledged, so the broker holds the rest.

mod fetch;
mod reports;
mod submissions;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use fairq_common::time::Millis;
use fairq_core::store::Commit;
use fairq_core::{Cluster, Command, JobChange, Notice, Turn};
use tokio::sync::{mpsc, watch};

use crate::answers;
use crate::broker::{Batch, Heard, Intake, Reply};
use crate::clock::Clock;
use crate::fair_queue::FairQueue;
use crate::handle::{Afterwards, Handle, RetryPage, Work};
use crate::store::{Outcome, Store, persist};

/// Bounds on one turn.
const WORK_ITEMS: usize = 5000;
const REPORT_BYTES: usize = 16 << 20;
const TIDY_EVERY_MS: u64 = 1000;
/// How often the loop looks whether postponed reports can be taken.
const POSTPONED_POLL: Duration = Duration::from_millis(5);

pub struct Leader {
    cluster: Cluster,
    store: Store,
    last_commit: u64,
    clock: Clock,
    handle: Handle,
    work: VecDeque<Work>,
    /// Reports of many results, which wait until the outbox has caught up.
    postponed: VecDeque<Heard>,
    /// By [`Intake::client`].
    submissions: FairQueue<Option<u64>, Intake>,
    /// Submissions that have no `reply_to`, and so can't be told that Redis is full.
    parked: VecDeque<Intake>,
    last_submitter: Option<Option<u64>>,
    /// Until then, each client gets only a small share of a turn.
    shared_until: Millis,
    retries: VecDeque<RetryPage>,
    tidy_at: Millis,
}

impl Leader {
    pub fn new(cluster: Cluster, store: Store, last_commit: u64, clock: Clock, handle: Handle) -> Self {
        let (work, postponed, submissions, parked, last_submitter, shared_until) = Default::default();
        let resumed = |job| RetryPage { job, from: Some(0), ..RetryPage::default() };
        let retries = cluster.query().half_retried_gangs().into_iter().map(resumed).collect();
        Self {
            cluster,
            store,
            last_commit,
            clock,
            handle,
            work,
            postponed,
            submissions,
            parked,
            last_submitter,
            shared_until,
            retries,
            tidy_at: 0,
        }
    }

    pub async fn run(
        mut self,
        mut inbox: mpsc::UnboundedReceiver<Work>,
        mut intake: mpsc::UnboundedReceiver<Intake>,
        mut stop: watch::Receiver<bool>,
    ) -> anyhow::Result<()> {
        loop {
            self.work.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
            while let Ok(submission) = intake.try_recv() {
                self.queue_submission(submission);
            }
            self.turn().await?;
            let is_behind = !(self.work.is_empty() && self.submissions.is_empty() && self.retries.is_empty());
            let pause =
                if is_behind { Duration::ZERO } else { self.clock.until(self.cluster.next_turn().min(self.tidy_at)) };
            let pause = if self.postponed.is_empty() { pause } else { pause.min(POSTPONED_POLL) };
            tokio::select! {
                biased;
                _ = stop.wait_for(|stop| *stop) => return Ok(()),
                () = std::future::ready(()), if pause.is_zero() => {}
                Some(work) = inbox.recv() => self.work.push_back(work),
                Some(submission) = intake.recv() => self.queue_submission(submission),
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    async fn turn(&mut self) -> anyhow::Result<()> {
        let mut afterwards: Vec<Afterwards> = Vec::new();
        let mut batch = Batch::default();
        let submissions = self.next_submissions(&mut batch);
        // Everything is fetched before anything changes, so that it is still true when it is used.
        let retries = self.fetch_retries().await?;
        self.fetch_lookups(&submissions).await?;
        let oldest = self.fetch_oldest(&retries).await?;

        let began = Instant::now();
        self.cluster.advance(self.clock.now());
        afterwards.extend(retries.into_iter().filter_map(|retry| self.retry(retry)));
        self.take_work(&mut afterwards);
        let repeats = self.admit(submissions, &mut batch);
        self.expire(oldest);
        if let Some(memory) = self.handle.vitals.take_reading() {
            self.cluster.apply(Command::MeasureStore { used: memory.used, most: memory.most.map(u64::from) }).ok();
        }
        let Turn { commit, mut orders, notices, jobs, tally } = match self.cluster.finish_turn() {
            Ok(turn) => turn,
            Err(crash) => return Err(self.store.record_crash(self.handle.epoch, self.last_commit, *crash).await),
        };
        let planned = Instant::now();
        self.commit(&commit).await?;
        if !commit.is_empty() {
            self.handle.monitor.note_turn(planned - began, planned.elapsed(), &tally);
        }

        crate::secret_key::open_secrets(self.handle.secret_key.as_deref(), &mut orders);
        (batch.orders, batch.events) = (orders, commit.events);
        let mut unread = Vec::new();
        for notice in notices {
            match notice {
                Notice::Event(caller, body) => batch.replies.push((caller, Reply::Event(body))),
                Notice::Refused(caller, refusal) => {
                    batch.replies.push((caller, Reply::Answer(answers::refusal(&refusal).into())))
                }
                Notice::Finished(callers, peek) if peek.shelves.is_empty() => {
                    let body = Arc::new(answers::job_answer(peek.status()));
                    batch.replies.extend(callers.into_iter().map(|caller| (caller, Reply::Answer(body.clone()))));
                }
                Notice::Finished(callers, peek) => unread.push((callers, peek)),
                Notice::Letter(letter) => _ = tokio::spawn(crate::post::deliver(self.handle.downgrade(), *letter)),
            }
        }
        self.handle.outbox.send(batch).await;
        if !unread.is_empty() || !repeats.is_empty() {
            tokio::spawn(answers::tell_finished(self.handle.clone(), unread, repeats));
        }
        self.handle.wake_watchers(&jobs);
        afterwards.into_iter().for_each(|afterwards| afterwards(self.cluster.query()));
        Ok(())
    }

    /// An empty commit only checks that this scheduler still leads.
    async fn commit(&mut self, commit: &Commit) -> anyhow::Result<()> {
        let number = (!commit.is_empty()).then_some(self.last_commit + 1);
        let encoded = self.store.encode(self.handle.epoch, number, commit);
        let (store, vitals) = (&self.store, &*self.handle.vitals);
        let commit_for_good = || async {
            let outcome = store.commit(&encoded).await?;
            if number.is_some() && outcome == Outcome::Stored {
                store.replicate(vitals).await?;
            }
            Ok(outcome)
        };
        match persist(commit_for_good).await? {
            Outcome::Stored => self.last_commit = number.unwrap_or(self.last_commit),
            Outcome::Fenced => bail!("another scheduler has taken over"),
            Outcome::Refused { code, detail } => {
                let crash = self.cluster.refused(commit, &code, &detail);
                return Err(store.record_crash(self.handle.epoch, self.last_commit, crash).await);
            }
        }
        vitals.note_written(encoded.bytes);
        Ok(())
    }

    fn take_work(&mut self, afterwards: &mut Vec<Afterwards>) {
        let mut bytes = self.take_postponed_reports();
        for _ in 0..WORK_ITEMS {
            match self.work.pop_front() {
                Some(Work::Worker(heard)) => bytes += self.take_worker_message(heard),
                Some(Work::Probe(probe)) => {
                    _ = self.cluster.apply(probe.listened_ms.map_or(Command::HearAnew, Command::Listened))
                }
                Some(Work::Change(command, take_result)) => {
                    if matches!(&command, Command::Job { change, .. } if !matches!(change, JobChange::Wait)) {
                        self.keep_turns_short();
                    }
                    afterwards.push(take_result(self.cluster.apply(command)));
                }
                Some(Work::Inspect(look)) => afterwards.push(look),
                Some(Work::Retry(page)) => self.retries.push_back(page),
                None => break,
            }
            if bytes > REPORT_BYTES {
                break;
            }
        }
    }
}
