//! Gangs: tasks that start together, stop together and are retried as one.
//!
//! All members are booked in one commit. Their workers only hold the assignments until every one
//! has acknowledged, so until then the gang can be rolled back without a trace. After that, a
//! member that has ended keeps its allocation until the rest have, and what becomes of each task is
//! decided only then.

use std::collections::BTreeSet;

use fairq_common::protocol::{self, Peer, Token};
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason, State};
use serde::{Deserialize, Serialize};

use super::outcome::{Verdict, back_off_ms};
use super::task::{Shelf, TaskRecord};
use crate::Cluster;
use crate::cluster::Timer;
use crate::policy::placement::Place;
use crate::policy::reclaim;
use crate::store::Entry;
use crate::turn::TaskWrite;
use crate::workers::allocation::{Allocation, Stop, slot};

/// Below the ports that Linux hands out by itself.
const PORTS: std::ops::Range<u16> = 20_000..30_000;
const ACKNOWLEDGE_MS: u64 = 10_000;

/// One attempt of a whole gang.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub gang: protocol::Gang,
    /// Every worker has acknowledged, and has been told to start.
    pub is_started: bool,
    /// What went wrong first.
    pub setback: Option<Verdict>,
    /// Set anew by each leader.
    #[serde(skip)]
    pub deadline: Option<Millis>,
}

impl Cluster {
    /// Books every member, in rank order.
    pub(crate) fn launch(&mut self, id: JobId, places: Vec<Place>, has_passed: bool) {
        let taken: BTreeSet<u16> = self.allocations.values().filter_map(|allocation| allocation.port).collect();
        let first = self.random.u16(PORTS);
        let port = (first..PORTS.end).chain(PORTS).find(|port| !taken.contains(port)).unwrap_or(first);
        let job = &self.jobs[&id];
        let peer = |(rank, place): (u64, &Place)| {
            let (record, booking) = (&self.workers[place.worker].record, &place.booking);
            Peer {
                name: job
                    .spec
                    .member_at(rank)
                    .map_or(format!("task-{rank}"), |(member, replica)| format!("{}-{replica}", member.name)),
                worker: record.name.clone(),
                address: record.offer.address.clone(),
                slots: if booking.cards.is_empty() {
                    (booking.cpus / 1000).max(1) as u32
                } else {
                    booking.cards.len() as u32
                },
                engine: record.offer.engine.clone().filter(|_| job.spec.task_at(rank).image.is_some()),
            }
        };
        let peers = (0..).zip(&places).map(peer).collect();
        let gang = protocol::Gang { id: self.new_token(), rank: 0, port, peers };
        let job = self.job_mut(id);
        while job.take(u64::MAX).is_some() {}
        job.record.launch = Some(Box::new(Launch { gang, is_started: false, setback: None, deadline: None }));
        let user = job.record.user.clone();
        self.changes.commit.ledger.push(Entry::Capacity { slot: slot::port(port), total: 1 });
        for (rank, Place { worker, booking, shared }) in (0..).zip(places) {
            let (legs, port) = (vec![(id, rank, rank + 1)], (rank == 0).then_some(port));
            self.book(
                worker,
                Allocation {
                    user: user.clone(),
                    booking,
                    shared,
                    legs,
                    port,
                    has_passed,
                    kept_for: Some(id),
                    ..Allocation::default()
                },
            );
        }
    }

    /// The launch that this allocation is a member of.
    pub(crate) fn launch_of(&self, allocation: &Allocation) -> Option<&Launch> {
        self.jobs.get(&allocation.kept_for?)?.record.launch.as_deref()
    }

    /// Its worker holds the allocation.
    pub(crate) fn acknowledge(&mut self, token: Token) {
        let Some(allocation) = self.allocations.get_mut(&token).filter(|allocation| !allocation.is_acknowledged) else {
            return;
        };
        allocation.is_acknowledged = true;
        if let Some(id) = allocation.kept_for {
            self.touch(id);
        }
    }

    /// Starts a gang that is ready, rolls back one that never will be, and concludes one that is over.
    pub(crate) fn advance_gang(&mut self, id: JobId) {
        let (now, patience) = (self.now, ACKNOWLEDGE_MS.min(self.config.worker_timeout.0));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let is_broken = job.out < job.spec.task_count() || job.record.verdict.is_some();
        let Some(launch) = job.record.launch.as_mut() else { return };
        if launch.is_started {
            return if job.allocations.is_empty() { self.conclude(id) } else { self.stop_needless_members(id) };
        }
        let deadline = *launch.deadline.get_or_insert(now + patience);
        let members = job.allocations.clone();
        let late: Vec<Token> =
            members.iter().copied().filter(|token| !self.allocations[token].is_acknowledged).collect();
        if is_broken {
            self.roll_back(id);
        } else if late.is_empty() {
            launch.is_started = true;
            members.into_iter().for_each(|token| self.send_steer(token));
        } else if now < deadline {
            self.timers.insert((deadline, Timer::Job(id)));
        } else {
            for worker in
                late.iter().filter_map(|token| self.workers.id(&self.allocations[token].worker)).collect::<Vec<_>>()
            {
                self.doubt(worker);
            }
            self.roll_back(id);
        }
    }

    /// No member was told to start, so nothing runs, whatever its worker knows.
    fn roll_back(&mut self, id: JobId) {
        for token in self.jobs[&id].allocations.clone() {
            if let Some(mut allocation) = self.allocations.remove(&token) {
                self.hand_back(&mut allocation, 0);
                allocation.kept_for = None;
                self.put_down(allocation, &[id]);
            }
        }
        let job = self.job_mut(id);
        job.record.launch = None;
        if job.record.verdict.is_some() {
            let reason = job.cancel_reason();
            self.cancel_job(id, reason);
        }
    }

    fn stop_needless_members(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let is_service = |rank: u64| job.spec.member_at(rank).is_some_and(|(member, _)| member.service);
        let has_failed = job.record.launch.as_ref().is_some_and(|launch| launch.setback.is_some());
        if has_failed || (0..job.spec.task_count()).all(|rank| job.ended.contains(&rank) || is_service(rank)) {
            job.allocations.clone().into_iter().for_each(|token| self.stop_tasks(token, &Stop::Gang, |_| true));
        }
    }

    /// What a member's end counts as when the gang stopped it.
    pub(crate) fn stopped_member(&self, id: JobId) -> Verdict {
        match self.jobs[&id].record.launch.as_ref().and_then(|launch| launch.setback.as_ref()?.reason()) {
            Some(cause) => {
                Verdict::Cancelled(Reason::new(Code::GangStopped, format!("stopped with its gang: {cause}")))
            }
            None => Verdict::Succeeded,
        }
    }

    /// Keeps a member's ended attempt until the gang concludes.
    pub(crate) fn end_member(&mut self, id: JobId, rank: u64, task: TaskRecord, verdict: Verdict) {
        let job = self.job_mut(id);
        let Some(launch) = job.record.launch.as_mut() else { return };
        let peer = &launch.gang.peers[rank as usize];
        let named =
            |reason: &Reason| reason.reworded(format!("{} (rank {rank}) on {}: {reason}", peer.name, peer.worker));
        match (&launch.setback, verdict) {
            (None, Verdict::Failed(reason)) => launch.setback = Some(Verdict::Failed(named(&reason))),
            (None | Some(Verdict::Failed(_)), Verdict::Preempted(reason)) => {
                launch.setback = Some(Verdict::Preempted(reason))
            }
            // The others often fail over a broken connection before the loss of a host is known.
            (None | Some(Verdict::Failed(_)), Verdict::Lost(reason)) => {
                launch.setback = Some(Verdict::Lost(named(&reason)))
            }
            _ => {}
        }
        job.ended.insert(rank);
        let replaces = job.tried.insert(rank, task.clone()).is_some();
        self.changes.tasks.insert((Shelf::Tried, id, rank), TaskWrite { replaces, record: Some(task) });
        self.touch(id);
    }

    fn conclude(&mut self, id: JobId) {
        let now = self.now;
        let job = self.job_mut(id);
        let setback =
            job.record.launch.take().and_then(|launch| launch.setback).filter(|_| job.record.verdict.is_none());
        let (mut failures, mut losses) = job.tried.values().next().map_or((0, 0), |task| (task.failures, task.losses));
        let mut not_before = None;
        let goes_again = match &setback {
            Some(Verdict::Failed(_)) => {
                failures += 1;
                not_before = Some(now + back_off_ms(failures));
                failures <= job.spec.retries.unwrap_or(0)
            }
            Some(Verdict::Lost(reason)) => {
                losses += 1;
                not_before = reclaim::pause_ms(reason).map(|pause| now + pause);
                losses <= job.max_lost()
            }
            Some(Verdict::Preempted(_)) => true,
            _ => false,
        };
        let cause = setback.as_ref().and_then(Verdict::reason).cloned();
        if !goes_again && cause.is_some() {
            job.record.reason.clone_from(&cause);
        }
        for rank in std::mem::take(&mut job.ended) {
            let task = self.jobs[&id].tried[&rank].clone();
            if goes_again {
                self.requeue(id, rank, TaskRecord { failures, losses, not_before, reason: cause.clone(), ..task });
            } else if task.state == State::Succeeded
                && self.jobs[&id].spec.member_at(rank).is_some_and(|(member, _)| member.service)
            {
                let reason = Some(Reason::new(Code::ServiceEnded, "a service, which ends with the other members"));
                self.shelve(id, rank, TaskRecord { reason, ..task });
            } else {
                self.shelve(id, rank, task);
            }
        }
    }
}
