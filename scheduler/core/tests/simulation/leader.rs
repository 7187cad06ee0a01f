//! The scheduler daemons: the lease, and turns that drive the core as `fairq_scheduler` does.

use std::collections::VecDeque;
use std::mem;

use fairq_common::indices::Indices;
use fairq_common::protocol::FromWorker;
use fairq_common::spec::Program;
use fairq_common::time::Millis;
use fairq_common::{JobId, Refusal};
use fairq_core::jobs::task::{Shelf, TaskRecord};
use fairq_core::jobs::{JobRecord, Lookups, Recalled};
use fairq_core::store::{KeyRecord, Set, Table, index};
use fairq_core::{AdminChange, Applied, Cluster, Command, JobChange, Reopening, Sender};

use crate::clients::Request;
use crate::machine::Machine;
use crate::network::Message;
use crate::store::{Outcome, Store};
use crate::witness::{self, Causes};
use crate::world::{Env, NEVER};

const LEASE_MS: u64 = 1000;
const PROBE_MS: u64 = 200;
/// Far fewer than the daemon's, so that small arrays take several pages.
const RETRY_RECORDS: usize = 4;
/// Loading costs as much as dozens of turns, so it follows one commit in this many.
const COMMITS_PER_RELOAD: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Death {
    BeforeCommit,
    AfterCommit,
}

pub struct Schedulers {
    /// The last may hold the lease. The others have yet to find out that they don't.
    leaders: Vec<Leader>,
    takeover_at: Millis,
    /// Each stays in the broker until it is acknowledged, with whether it was delivered before.
    requests: Vec<(Request, bool)>,
}

struct Leader {
    cluster: Cluster,
    epoch: u64,
    last_commit: u64,
    inbox: Vec<FromWorker>,
    /// With the position at which the next page starts.
    retries: VecDeque<(JobId, Option<Indices>, Option<u64>)>,
    woken_at: Millis,
    probe_at: Millis,
    was_deaf: bool,
    paused_until: Millis,
    death: Option<Death>,
}

impl Schedulers {
    pub fn new(now: Millis) -> Self {
        Self { leaders: Vec::new(), takeover_at: now, requests: Vec::new() }
    }

    pub fn hear(&mut self, message: &FromWorker, env: &mut Env) {
        self.leaders.iter_mut().for_each(|leader| leader.inbox.push(message.clone()));
        self.wake(env);
    }

    pub fn ask(&mut self, request: Request, env: &mut Env) {
        env.trace(format_args!("client: {request:?}"));
        self.requests.push((request, false));
        self.wake(env);
    }

    /// A slow wake-up gathers a batch, as load does.
    fn wake(&mut self, env: &mut Env) {
        let at = env.now + if env.one_in(8) { env.random.u64(..100) } else { 0 };
        self.leaders.iter_mut().filter(|leader| leader.woken_at == NEVER).for_each(|leader| leader.woken_at = at);
    }

    /// The leader dies at its next commit.
    pub fn doom(&mut self, death: Death) {
        self.leaders.last_mut().into_iter().for_each(|leader| leader.death = Some(death));
    }

    pub fn pause(&mut self, until: Millis, env: &Env) {
        let Some(leader) = self.leaders.last_mut() else { return };
        leader.paused_until = until;
        if until > env.now + LEASE_MS {
            self.takeover_at = self.takeover_at.min(env.now + LEASE_MS);
        }
    }

    pub fn is_idle(&self) -> bool {
        let is_alone = self.takeover_at == NEVER && self.leaders.len() == 1;
        is_alone && self.requests.is_empty() && self.leaders[0].retries.is_empty()
    }

    pub fn has_ready_workers(&self, count: usize) -> bool {
        self.leaders.iter().all(|leader| leader.cluster.query().summary().workers.ready == count as u64)
    }

    pub fn next_step(&self) -> Millis {
        self.leaders.iter().map(Leader::next_step).fold(self.takeover_at, Millis::min)
    }

    pub fn step(&mut self, machines: &[Machine], env: &mut Env) {
        let Some(at) = self.leaders.iter().position(|leader| leader.next_step() <= env.now) else {
            self.takeover_at = NEVER;
            return self.leaders.push(Leader::take_over(env));
        };
        if !self.leaders[at].turn(&mut self.requests, machines, env) && self.leaders.remove(at).epoch == env.store.epoch
        {
            self.takeover_at =
                self.takeover_at.min(env.now + env.random.u64(..LEASE_MS) * env.random.choice([1, 1, 1, 4]).unwrap());
        }
    }
}

impl Leader {
    fn take_over(env: &mut Env) -> Self {
        env.store.epoch += 1;
        let (epoch, now) = (env.store.epoch, env.now);
        env.trace(format_args!("leader {epoch} takes over"));
        let mut cluster = env.store.load(epoch, env.random.u64(..), now);
        cluster.apply(Command::ApplyConfigFile(Box::new(env.config.clone()))).unwrap();
        let retries: VecDeque<_> =
            cluster.query().half_retried_gangs().into_iter().map(|job| (job, None, Some(0))).collect();
        retries.iter().for_each(|_| env.witness.note("a leader took up a gang's retry"));
        Self {
            cluster,
            epoch,
            last_commit: env.store.last_commit,
            inbox: Vec::new(),
            retries,
            woken_at: now,
            probe_at: now + PROBE_MS,
            was_deaf: false,
            paused_until: 0,
            death: None,
        }
    }

    fn next_step(&self) -> Millis {
        self.woken_at.min(self.probe_at).min(self.cluster.next_turn()).max(self.paused_until)
    }

    /// False if this leader is no more.
    fn turn(&mut self, requests: &mut Vec<(Request, bool)>, machines: &[Machine], env: &mut Env) -> bool {
        let causes = self.decide(requests, env);
        let turn = self.cluster.finish_turn().unwrap();
        let number = (!turn.commit.is_empty()).then_some(self.last_commit + 1);
        let death = self.death.filter(|_| number.is_some());
        if death == Some(Death::BeforeCommit) {
            return self.end("a leader died before its commit", env);
        }
        let is_deposed = self.epoch != env.store.epoch;
        match env.store.commit(self.epoch, number, &turn.commit) {
            Outcome::Stored(removed) if number.is_some() => {
                assert!(!is_deposed, "the store confirmed a commit of a deposed leader");
                self.last_commit += 1;
                env.trace(format_args!(
                    "commit {}\n{}",
                    self.last_commit,
                    String::from_utf8_lossy(&turn.commit.events)
                ));
                env.witness.commit(&turn.commit, &removed, causes, &env.store, &env.config);
                if env.one_in(COMMITS_PER_RELOAD) {
                    witness::check_reload(&self.cluster, &env.store);
                }
            }
            Outcome::Stored(_) => {}
            Outcome::Fenced => return self.end("a commit was fenced", env),
            Outcome::Refused(refusal) => {
                assert!(is_deposed, "the store refused the live leader's commit: {refusal}");
                return self.end("a deposed leader's commit was refused", env);
            }
        }
        if death == Some(Death::AfterCommit) {
            return self.end("a leader died after its commit", env);
        }
        requests.clear();
        for orders in turn.orders {
            for machine in machines.iter().filter(|machine| machine.is_bound_to(orders.to)) {
                env.send(Message::Orders(machine.at, orders.clone()));
            }
        }
        self.woken_at = if self.retries.is_empty() { NEVER } else { env.now + env.random.u64(..20) };
        true
    }

    fn end(&self, how: &str, env: &mut Env) -> bool {
        env.trace(format_args!("leader {} ends: {how}", self.epoch));
        env.witness.note(how);
        false
    }

    /// Applies all that waits to the core.
    fn decide(&mut self, requests: &mut [(Request, bool)], env: &mut Env) -> Causes {
        let mut causes = Causes::default();
        self.fetch_lookups(requests, &env.store);
        self.cluster.advance(env.now);
        causes.retry = self.retry_a_page(env);
        for message in mem::take(&mut self.inbox) {
            self.cluster.apply(Command::Hear { message: Box::new(message), login: "worker".into() }).unwrap();
        }
        self.probe(env);
        // A client names only jobs that are still stored, and this keeps that true until it is heard.
        if requests.is_empty() {
            self.expire(&env.store);
        }
        for (request, was_delivered) in requests {
            let is_redelivered = mem::replace(was_delivered, true);
            match request.clone() {
                Request::Submit(body) => self.submit(body, is_redelivered, env),
                Request::Cancel(job, tasks) => {
                    if self.change(job, JobChange::Cancel(tasks.clone())).is_ok() {
                        causes.cancels.push((job, tasks));
                    }
                }
                Request::Retry(job, tasks) => self.retries.push_back((job, tasks, None)),
                Request::Update(job, update) => _ = self.change(job, JobChange::Update(update)),
                Request::Exec(..) | Request::Requeue(_) if is_redelivered => {}
                Request::Requeue(job) => _ = self.change(job, JobChange::Requeue { tasks: None, warns: job % 2 == 0 }),
                Request::Schedule(change) => {
                    let (sender, user, name) = (Sender::default(), Some("ann".into()), "ticks".into());
                    _ = self.cluster.apply(Command::Schedule { sender, user, name, change });
                }
                Request::Exec(job, hosts, command) => {
                    _ = self.change(
                        job,
                        JobChange::Exec(fairq_common::request::Exec {
                            hosts,
                            command: Program::Shell(command.into()),
                            ..Default::default()
                        }),
                    )
                }
                Request::Drain(worker, drain) => self.administer(AdminChange::Drain { worker, drain }),
                Request::Reserve(name, wish) => self.administer(AdminChange::Reserve { name, wish }),
                Request::Configure => _ = self.cluster.apply(Command::ApplyConfigFile(Box::new(env.config.clone()))),
            }
        }
        causes
    }

    fn administer(&mut self, change: AdminChange) {
        self.cluster.apply(Command::Admin { sender: Sender::default(), change }).ok();
    }

    /// A client whose reservation is refused sends the jobs again without it.
    fn submit(&mut self, body: String, is_redelivered: bool, env: &mut Env) {
        let mut submission = fairq_common::spec::parse(body.as_bytes()).unwrap();
        let message = fairq_core::Message { digest: body, has_id: true, is_redelivered };
        let mut send = |submission| {
            let command = Command::Submit { submission, sender: Sender::default(), message: message.clone() };
            self.cluster.apply(command).map(Applied::into_admission)
        };
        match send(submission.clone()).or_else(|_| {
            submission.jobs.iter_mut().for_each(|(spec, _)| spec.reservation = None);
            send(submission)
        }) {
            Ok(admission) if admission.duplicates.is_empty() => {}
            Ok(_) => env.witness.note("a submission was repeated"),
            // A deposed leader reads its successor's keys, and its answer is never sent.
            Err(refusal) => assert!(self.epoch != env.store.epoch, "a good job was refused: {refusal:?}"),
        }
    }

    fn change(&mut self, id: JobId, change: JobChange) -> Result<Applied, Refusal> {
        self.cluster.apply(Command::Job { id, sender: Sender::default(), change })
    }

    fn expire(&mut self, store: &Store) {
        let entries =
            store.range(Set::Index, &index::finished(0), &index::finished(self.cluster.query().history_horizon()));
        let with_record = |entry: &Vec<u8>| {
            (
                String::from_utf8(entry.clone()).unwrap(),
                store.record(Table::Jobs, &index::job_of(entry).unwrap().to_string()),
            )
        };
        self.cluster.apply(Command::Expire(entries.map(with_record).collect())).unwrap();
    }

    fn probe(&mut self, env: &Env) {
        if env.now < self.probe_at {
            return;
        }
        self.probe_at = env.now + PROBE_MS;
        let is_deaf = env.now < env.network.down_until;
        match (mem::replace(&mut self.was_deaf, is_deaf), is_deaf) {
            (_, true) => {}
            (true, false) => _ = self.cluster.apply(Command::HearAnew).unwrap(),
            (false, false) => _ = self.cluster.apply(Command::Listened(PROBE_MS)).unwrap(),
        }
    }

    fn fetch_lookups(&mut self, requests: &[(Request, bool)], store: &Store) {
        let mut lookups = Lookups::default();
        for (request, _) in requests {
            if let Request::Submit(body) = request {
                let submission = fairq_common::spec::parse(body.as_bytes()).unwrap();
                self.cluster.query().note_lookups(&submission, &Sender::default(), &mut lookups);
            }
        }
        self.recall(lookups, store);
    }

    fn recall(&mut self, Lookups { keys, mut jobs }: Lookups, store: &Store) {
        let mut recalled = Recalled::default();
        for field in keys {
            if let Some(record) = store.record::<KeyRecord>(Table::Keys, &field) {
                jobs.insert(record.job);
                recalled.keys.insert(field, record);
            }
        }
        for id in jobs.into_iter().filter(|id| self.cluster.query().job(*id).is_none()) {
            recalled.jobs.extend(store.record(Table::Jobs, &id.to_string()).map(|record: JobRecord| (id, record)));
        }
        self.cluster.apply(Command::Recall(recalled)).unwrap();
    }

    /// Gives the retry, if there was one and the core took it.
    fn retry_a_page(&mut self, env: &mut Env) -> Option<(JobId, Option<Indices>)> {
        let store = &env.store;
        let (id, tasks, from) = self.retries.pop_front()?;
        let job = store.job(id)?;
        let (mut records, mut next) = (Vec::new(), None::<u64>);
        for shelf in job.shelves_to_retry() {
            let members = store.range(Set::Tasks, &shelf.key(id, from.unwrap_or(0)), &shelf.range(id).1);
            let mut members = members.filter_map(|member| Shelf::split(member));
            for (_, first, bytes) in members.by_ref().take(if job.spec.is_gang() { 1 } else { RETRY_RECORDS }) {
                records.extend((first..).zip(TaskRecord::decode(bytes).unwrap()));
            }
            next = next.into_iter().chain(members.next().map(|(_, first, _)| first)).min();
        }
        records.retain(|(position, _)| next.is_none_or(|next| *position < next));
        let (is_gang, jobs) = (job.spec.is_gang(), job.record.awaited());
        let stored = Some(job).filter(|_| self.cluster.query().job(id).is_none());
        self.recall(Lookups { jobs, ..Lookups::default() }, store);
        let page = Reopening {
            stored,
            records,
            is_first: from.is_none(),
            is_last: next.is_none(),
            update: Default::default(),
        };
        self.change(id, JobChange::Retry(tasks.clone(), Box::new(page))).ok()?;
        if is_gang && from.is_some() && env.one_in(2) {
            self.death = Some(Death::BeforeCommit);
        }
        self.retries.extend(next.map(|_| (id, tasks.clone(), next)));
        Some((id, tasks))
    }
}
