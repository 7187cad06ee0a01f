//! Allocations: booking them, steering them, and releasing them exactly once.

use std::collections::BTreeMap;

use fairq_common::json::is_default;
use fairq_common::protocol::{
    Assignment, Booking, Call, CardUse, End, Gang, Leg, Order, Outcome, Serial, Started, Steer, Token,
};
use fairq_common::reason::Code;
use fairq_common::spec::DEFAULT_GRACE_MS;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason};
use serde::{Deserialize, Serialize};

use super::WorkerId;
use crate::Cluster;
use crate::jobs::exec::Exec;
use crate::jobs::outcome::Ending;
use crate::jobs::task::Site;
use crate::policy::fair_share;
use crate::store::{Entry, Held};

/// Names of the ledger's slots.
pub mod slot {
    pub fn cpus(worker: &str) -> String {
        format!("cpus:{worker}")
    }

    pub fn memory(worker: &str) -> String {
        format!("memory:{worker}")
    }

    /// By UUID alone, so that a card can't be booked twice even under two workers.
    pub fn card(uuid: &str) -> String {
        format!("card:{uuid}")
    }

    pub fn local(worker: &str, resource: &str) -> String {
        format!("local:{worker}\n{resource}")
    }

    pub fn port(port: u16) -> String {
        format!("port:{port}")
    }

    pub fn shared(resource: &str) -> String {
        format!("shared:{resource}")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Allocation {
    pub token: Token,
    pub serial: Serial,
    pub worker: String,
    pub user: String,
    pub booking: Booking,
    /// Of cluster-wide resources.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared: BTreeMap<String, u64>,
    pub held: Held,
    pub assigned_at: Millis,
    /// The run: jobs, each with a range of positions.
    pub legs: Vec<(JobId, u64, u64)>,
    /// How many of its tasks have been accounted for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub done: u32,
    /// The task after those, once it has started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub current: Option<Started>,
    /// By place in the run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stops: BTreeMap<u32, Stop>,
    /// A time limit has changed since the assignment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retimed: bool,
    /// It stays booked after its own tasks, until this job's gang and exec tasks have ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kept_for: Option<JobId>,
    /// A gang's, on its rank 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub port: Option<u16>,
    /// It books nothing, and runs inside another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exec: Option<Exec>,
    /// How long its task was expected to run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forecast_ms: Option<u64>,
    /// It took reserved room, since it was expected to be gone in time.
    #[serde(skip)]
    pub has_passed: bool,
    /// See [`kind_of`](crate::policy::runs::kind_of).
    pub kind: u64,
    /// Of the last report that this leader applied.
    #[serde(skip)]
    pub revision: u64,
    #[serde(skip)]
    pub sent_at: Millis,
    /// This leader has heard that its worker holds it.
    #[serde(skip)]
    pub is_acknowledged: bool,
    /// The ledger lost it, so there is nothing to release there.
    #[serde(skip)]
    pub is_unbooked: bool,
    /// The last that this leader has heard of the current task's cards.
    #[serde(skip)]
    pub card_use: Option<Box<CardUse>>,
    /// An earlier leader has counted an unknown part of the current task's use of its cards.
    #[serde(skip)]
    pub is_partly_counted: bool,
}

/// Why the scheduler stops a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stop {
    Cancel,
    /// The rest of its gang has ended.
    Gang,
    /// What this exec task ran inside has ended.
    Host,
    /// Says who displaced it.
    Preempt(Reason),
    /// Its cards were idle while other work waited.
    Idle(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RunTask {
    pub place: u32,
    pub job: JobId,
    pub position: u64,
}

impl Allocation {
    /// The tasks that have not been accounted for.
    pub fn open_tasks(&self) -> impl Iterator<Item = RunTask> + '_ {
        let tasks = self.legs.iter().flat_map(|(job, start, end)| (*start..*end).map(|position| (*job, position)));
        (0..).zip(tasks).skip(self.done as usize).map(|(place, (job, position))| RunTask { place, job, position })
    }

    /// The job that it is working for.
    pub fn job(&self) -> Option<JobId> {
        self.open_legs().next().map(|(job, _)| job).or(self.kept_for)
    }

    pub fn current_task(&self) -> Option<RunTask> {
        self.current.as_ref().and_then(|_| self.open_tasks().next())
    }

    pub fn len(&self) -> u32 {
        self.legs.iter().map(|(_, start, end)| end - start).sum::<u64>() as u32
    }

    /// Each leg's job, with the number of its tasks there that are open, if any are.
    fn open_legs(&self) -> impl Iterator<Item = (JobId, u64)> + '_ {
        let mut passed = 0;
        self.legs.iter().filter_map(move |(job, start, end)| {
            passed += end - start;
            let open = passed.saturating_sub(u64::from(self.done)).min(end - start);
            (open > 0).then_some((*job, open))
        })
    }

    /// The jobs of its open tasks, in order and without repeats.
    pub fn open_jobs(&self) -> Vec<JobId> {
        let mut jobs: Vec<JobId> = self.open_legs().map(|(job, _)| job).collect();
        jobs.sort_unstable();
        jobs.dedup();
        jobs
    }

    pub fn site(&self) -> Site {
        Site {
            worker: self.worker.clone(),
            token: self.token,
            gpus: self.booking.cards.iter().map(|(uuid, _)| uuid.clone()).collect(),
        }
    }

    pub fn is_steered(&self) -> bool {
        self.retimed || !self.stops.is_empty()
    }

    fn amounts(&self) -> Vec<(String, u64)> {
        let (worker, booking) = (&self.worker, &self.booking);
        let mut amounts = vec![(slot::cpus(worker), booking.cpus)];
        amounts.extend(booking.memory.map(|bytes| (slot::memory(worker), bytes)));
        amounts.extend(booking.cards.iter().map(|(uuid, bytes)| (slot::card(uuid), *bytes)));
        amounts.extend(booking.resources.iter().map(|(name, amount)| (slot::local(worker, name), *amount)));
        amounts.extend(self.shared.iter().map(|(name, amount)| (slot::shared(name), *amount)));
        amounts.extend(self.port.map(|port| (slot::port(port), 1)));
        amounts.retain(|(_, amount)| *amount > 0);
        amounts
    }
}

impl Cluster {
    /// Books an allocation, of which the caller has filled in the user, the amounts and the run,
    /// and sends it to its worker.
    pub(crate) fn book(&mut self, worker: WorkerId, mut allocation: Allocation) -> Token {
        let record = &self.workers[worker].record;
        allocation.held = fair_share::held(&allocation.booking, &record.offer);
        allocation.worker = record.name.clone();
        allocation.serial = Serial { epoch: self.epoch, number: self.workers.next_serial(&allocation.worker) };
        (allocation.token, allocation.assigned_at) = (self.new_token(), self.now);
        if let Some(job) = allocation.job().and_then(|id| self.jobs.get_mut(&id)) {
            (allocation.forecast_ms, job.waiting_since) = (self.history.run_time(job), self.now);
        }
        let (token, user) = (allocation.token, allocation.user.clone());
        self.changes.allocations.insert(token);
        self.changes.resources.extend(allocation.shared.keys().cloned());
        self.charge_for(&allocation);
        self.attach(&allocation);
        if allocation.exec.is_none() {
            self.changes.commit.ledger.push(Entry::Book {
                token,
                user,
                amounts: allocation.amounts(),
                held: allocation.held,
            });
        }
        self.announce_allocation("allocation.booked", &allocation);
        allocation.open_jobs().into_iter().for_each(|job| self.touch(job));
        self.allocations.insert(token, allocation);
        self.send_assignment(token);
        token
    }

    fn charge_for(&mut self, allocation: &Allocation) {
        if allocation.exec.is_none() {
            self.charge(&allocation.user);
        }
    }

    pub(crate) fn restore_allocation(&mut self, mut allocation: Allocation) {
        allocation.is_partly_counted = allocation.current.is_some();
        self.attach(&allocation);
        self.allocations.insert(allocation.token, allocation);
    }

    fn attach(&mut self, allocation: &Allocation) {
        self.count_booking(allocation, true);
        for (id, open) in allocation.open_legs().chain(allocation.kept_for.map(|id| (id, 0))) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            if allocation.exec.is_some() {
                job.execs.insert(allocation.token);
            } else {
                job.out += open;
                job.allocations.insert(allocation.token);
            }
        }
    }

    /// Adds an allocation to what its worker, its user and the cluster hold, or takes it away.
    fn count_booking(&mut self, allocation: &Allocation, add: bool) {
        let user = self.accounts.id(&allocation.user, &self.config);
        self.accounts[user].hold(allocation.held, add);
        for (name, amount) in &allocation.shared {
            let used = self.shared.entry(name.clone()).or_default();
            *used = if add { *used + amount } else { used.saturating_sub(*amount) };
        }
        let Some(id) = self.workers.id(&allocation.worker) else { return };
        let worker = &mut self.workers[id];
        worker.used.apply(&worker.record.offer, &allocation.booking, add);
        if add {
            worker.allocations.insert(allocation.token);
        } else {
            worker.allocations.remove(&allocation.token);
            self.backlog.stir();
        }
        self.reconsider(id, !add);
    }

    pub(super) fn send_assignment(&mut self, token: Token) {
        let allocation = &self.allocations[&token];
        let exec = allocation.exec.as_ref();
        let host = exec.and_then(|exec| self.allocations.get(&exec.host)).unwrap_or(allocation);
        let rank = exec.map_or(allocation.legs[0].1, |exec| exec.rank);
        let leg = |(id, start, end): &(JobId, u64, u64)| {
            let job = &self.jobs[id];
            let call =
                |position| Call(job.spec.index_at(position), job.attempt_at(position), job.spec.input_at(position));
            Leg {
                job: *id,
                spec: exec.map_or(job.spec.task_at(*start), |exec| &exec.spec).clone(),
                // An exec task ends with its job, whose limit may yet be raised.
                time_limit_ms: job.record.time_limit_ms.filter(|_| exec.is_none()),
                grace_ms: job.spec.grace_ms.unwrap_or(DEFAULT_GRACE_MS),
                calls: (*start..*end).map(call).collect(),
            }
        };
        let total = |name: &String| Some((name.clone(), self.workers.find(&allocation.worker)?.total_of(name)?));
        let assignment = Assignment {
            token,
            totals: allocation.booking.resources.keys().filter_map(total).collect(),
            serial: allocation.serial,
            user: allocation.user.clone(),
            is_verified: self.config.require_identity.0
                && allocation.legs.iter().all(|(id, ..)| self.jobs[id].record.is_verified),
            booking: host.booking.clone(),
            gang: self.launch_of(host).map(|launch| Gang { rank: rank as u32, ..launch.gang.clone() }),
            inside: exec.map(|exec| exec.host),
            vars: self.config.vars.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect(),
            legs: allocation.legs.iter().map(leg).collect(),
        };
        self.order_for(token, Order::Assign(Box::new(assignment)));
    }

    pub(crate) fn send_steer(&mut self, token: Token) {
        let allocation = &self.allocations[&token];
        let retimed = if allocation.retimed { allocation.open_jobs() } else { Vec::new() };
        let steer = Steer {
            number: 0,
            token,
            serial: allocation.serial,
            stop: allocation.stops.keys().copied().collect(),
            start: self.awaits_start(allocation),
            time_limits_ms: retimed
                .into_iter()
                .filter_map(|id| Some((id, self.jobs.get(&id)?.record.time_limit_ms)))
                .collect(),
        };
        self.order_for(token, Order::Steer(steer));
    }

    /// A member of a gang that has been told to start, and has not said that it has.
    pub(super) fn awaits_start(&self, allocation: &Allocation) -> bool {
        allocation.done == 0
            && allocation.current.is_none()
            && self.launch_of(allocation).is_some_and(|launch| launch.is_started)
    }

    fn order_for(&mut self, token: Token, order: Order) {
        let Some(allocation) = self.allocations.get_mut(&token) else { return };
        allocation.sent_at = self.now;
        if let Some(worker) = self.workers.find(&allocation.worker) {
            self.order(worker.record.incarnation.id, order);
        }
    }

    /// Tells the worker to stop the chosen tasks. They stay booked until it says that they are gone.
    pub(crate) fn stop_tasks(&mut self, token: Token, stop: &Stop, is_chosen: impl Fn(&RunTask) -> bool) {
        let Some(allocation) = self.allocations.get_mut(&token) else { return };
        let is_new = |task: &RunTask| {
            allocation.stops.get(&task.place).is_none_or(|old| *old != Stop::Cancel && *stop == Stop::Cancel)
        };
        let places: Vec<u32> =
            allocation.open_tasks().filter(|task| is_chosen(task) && is_new(task)).map(|task| task.place).collect();
        if !places.is_empty() {
            allocation.stops.extend(places.into_iter().map(|place| (place, stop.clone())));
            self.changes.allocations.insert(token);
            self.send_steer(token);
        }
    }

    pub(crate) fn retime(&mut self, token: Token) {
        if let Some(allocation) = self.allocations.get_mut(&token) {
            allocation.retimed = true;
            self.changes.allocations.insert(token);
            self.send_steer(token);
        }
    }

    /// Takes back the tasks of a run after its first `keep`. They cost no attempt.
    pub(crate) fn hand_back(&mut self, allocation: &mut Allocation, keep: u32) {
        let (mut length, keep) = (allocation.len(), keep.max(allocation.done));
        // These can't go back in line alone.
        if length > keep && (allocation.exec.is_some() || self.awaits_start(allocation)) {
            let unstarted = End::Interrupted(Reason::new(Code::WorkerStopped, "its worker did not start it"));
            return self
                .end_open_tasks(allocation, if allocation.stops.is_empty() { &unstarted } else { &End::Stopped });
        }
        while length > keep
            && let Some((id, start, end)) = allocation.legs.pop()
        {
            let taken = (end - start).min(u64::from(length - keep));
            length -= taken as u32;
            allocation.legs.extend((end - taken > start).then_some((id, start, end - taken)));
            let stops = allocation.stops.split_off(&length);
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.out -= taken;
            let mut from = end - taken;
            for (place, _) in stops.into_iter().filter(|(_, stop)| *stop == Stop::Cancel) {
                let cancelled = end - taken + u64::from(place - length);
                self.job_mut(id).put_back(from..cancelled);
                self.cancel_unstarted(id, cancelled);
                from = cancelled + 1;
            }
            self.job_mut(id).put_back(from..end);
        }
    }

    /// Ends an allocation whose worker can no longer say what became of it.
    pub(crate) fn lose_allocation(&mut self, token: Token, reason: &Reason) {
        let Some(mut allocation) = self.allocations.remove(&token) else { return };
        let jobs = allocation.open_jobs();
        self.lose_tasks(&mut allocation, reason);
        self.put_down_for_good(allocation, jobs);
    }

    /// Like [`Cluster::lose_allocation`], but what is kept for a job stays booked.
    pub(super) fn lose_run(&mut self, token: Token, reason: &Reason) {
        let Some(mut allocation) = self.allocations.remove(&token) else { return };
        let jobs = allocation.open_jobs();
        self.lose_tasks(&mut allocation, reason);
        self.put_down(allocation, &jobs);
    }

    /// Releases an allocation without open tasks, even one that is being kept.
    pub(super) fn put_down_for_good(&mut self, mut allocation: Allocation, mut jobs: Vec<JobId>) {
        if let Some(id) = allocation.kept_for.take() {
            self.stop_execs(id, |host| host == allocation.token);
            jobs.push(id);
        }
        self.put_down(allocation, &jobs);
    }

    /// Any task of the run that has no outcome may have started, so each counts as an attempt.
    pub(super) fn lose_tasks(&mut self, allocation: &mut Allocation, reason: &Reason) {
        match self.launch_of(allocation) {
            Some(launch) if !launch.is_started => self.hand_back(allocation, 0),
            _ => self.end_open_tasks(allocation, &End::Interrupted(reason.clone())),
        }
    }

    fn end_open_tasks(&mut self, allocation: &mut Allocation, end: &End) {
        let (mut current, mut cards) = (allocation.current.take(), allocation.card_use.take());
        let ending = |task: RunTask| {
            let outcome =
                Outcome { end: end.clone(), started: current.take(), cards: cards.take(), ..Outcome::default() };
            Ending { task, outcome, stop: allocation.stops.get(&task.place).cloned(), is_lost: true, was_running: true }
        };
        let endings = allocation.open_tasks().map(ending).collect();
        allocation.done = allocation.len();
        self.end_attempts(&allocation.site(), endings);
    }

    /// Returns an allocation that was taken out to be changed, or releases it if its run is over.
    /// `jobs` had open tasks in it before.
    pub(crate) fn put_down(&mut self, allocation: Allocation, jobs: &[JobId]) {
        let (token, open) = (allocation.token, allocation.open_jobs());
        for id in jobs {
            if let Some(job) =
                self.jobs.get_mut(id).filter(|_| open.binary_search(id).is_err() && allocation.kept_for != Some(*id))
            {
                job.allocations.remove(&token);
                job.execs.remove(&token);
            }
            self.touch(*id);
        }
        self.changes.allocations.insert(token);
        if !open.is_empty() || allocation.kept_for.is_some() {
            self.allocations.insert(token, allocation);
            return;
        }
        self.idlers.remove(&token);
        self.charge_for(&allocation);
        let ledger = &mut self.changes.commit.ledger;
        ledger.extend((!allocation.is_unbooked && allocation.exec.is_none()).then_some(Entry::Release { token }));
        ledger.extend(allocation.port.map(|port| Entry::Capacity { slot: slot::port(port), total: 0 }));
        self.changes.resources.extend(allocation.shared.keys().cloned());
        self.count_booking(&allocation, false);
        self.announce_allocation("allocation.released", &allocation);
        if let Some(incarnation) = self.incarnation_of(&allocation.worker) {
            self.order(incarnation, Order::Release(token));
        }
    }
}
