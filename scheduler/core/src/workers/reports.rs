//! What workers say about their allocations.

use std::collections::BTreeMap;

use fairq_common::Reason;
use fairq_common::protocol::{FromWorker, Order, Outcome, Report, Started, Token, Trouble};
use fairq_common::reason::Code;

use super::WorkerId;
use super::allocation::{Allocation, RunTask};
use crate::Cluster;
use crate::jobs::outcome::Ending;

/// An order that is younger than this may simply be on its way.
const IN_FLIGHT_MS: u64 = 500;

impl Cluster {
    /// Takes a message from a worker. `login` is its broker-checked `user_id`.
    pub fn hear(&mut self, message: FromWorker, login: &str) {
        let FromWorker { worker: name, incarnation, reports, heartbeat } = message;
        let id = match &heartbeat {
            Some(heartbeat) => self.recognise(&name, incarnation, login, heartbeat),
            None => self
                .workers
                .id(&name)
                .filter(|id| self.workers[*id].is(incarnation, login) && !self.workers[*id].is_lost()),
        };
        let Some(id) = id else {
            self.ignored_reports += reports.len() as u64;
            return;
        };
        for report in reports {
            self.take_report(id, report);
        }
        if let Some(heartbeat) = heartbeat {
            self.take_heartbeat(id, heartbeat);
        }
    }

    fn take_report(&mut self, worker: WorkerId, report: Report) {
        let Some(token) = self.workers[worker].allocations.get(&report.token).copied() else {
            self.ignored_reports += 1;
            return self.order(self.workers[worker].record.incarnation.id, Order::Release(report.token));
        };
        if !report.is_final() {
            self.acknowledge(token);
        }
        let Some(allocation) = self.allocations.get_mut(&token) else { return };
        let is_behind = report.revision <= allocation.revision || report.outcomes.len() < allocation.done as usize;
        if is_behind && report.trouble.is_none() {
            return;
        }
        allocation.revision = report.revision;
        let is_same_task = report.outcomes.len() == allocation.done as usize && report.keep >= allocation.len();
        if is_same_task && report.trouble.is_none() && (allocation.current.is_some() || report.current.is_none()) {
            // Progress is shown from memory, and is not worth a write.
            if let Some((known, reported)) = allocation.current.as_mut().zip(report.current) {
                known.progress = reported.progress;
            }
            return;
        }
        if let Some(allocation) = self.allocations.remove(&token) {
            self.apply_report(worker, allocation, report);
        }
    }

    fn apply_report(&mut self, worker: WorkerId, mut allocation: Allocation, report: Report) {
        let (jobs, length, now) = (allocation.open_jobs(), allocation.len(), self.now);
        let earliest = allocation.assigned_at.min(now);
        let clamp = |started: &mut Started| started.at = started.at.clamp(earliest, now);
        let mut current = allocation.current.clone();
        let ending = |(task, mut outcome): (RunTask, Outcome)| {
            let running = current.take();
            if let Some(started) = &mut outcome.started {
                clamp(started);
                started.at = running.as_ref().map_or(started.at, |running| running.at);
                outcome.micros = outcome.micros.min((now.saturating_sub(started.at) + 1) * 1000 - 1);
            }
            Ending {
                task,
                outcome,
                stop: allocation.stops.get(&task.place).cloned(),
                is_lost: false,
                was_running: running.is_some(),
            }
        };
        let outcomes = report.outcomes.into_iter().skip(allocation.done as usize);
        let endings: Vec<Ending> = allocation.open_tasks().zip(outcomes).map(ending).collect();
        allocation.current = current;
        allocation.done += endings.len() as u32;
        self.count_ended_card_use(&mut allocation, &endings);
        // A gang's member often fails through another's fault.
        if allocation.kept_for.is_none() && allocation.exec.is_none() {
            self.learn_pace(&allocation, &endings, report.keep < length);
            self.judge_health(worker, &allocation, &endings);
        }
        self.end_attempts(&allocation.site(), endings);
        match &report.trouble {
            // This one knows nothing of the run, so its `keep` means nothing.
            Some(Trouble::Lost(_)) if report.keep == 0 => {}
            Some(Trouble::Refused(_)) => {
                self.doubt(worker);
                self.hand_back(&mut allocation, 0);
            }
            _ => self.hand_back(&mut allocation, report.keep),
        }
        let next = allocation.open_tasks().next().filter(|_| allocation.current.is_none());
        if let Some((task, mut started)) = next.zip(report.current) {
            clamp(&mut started);
            self.announce_start(task.job, task.position, &allocation.worker, &started);
            allocation.current = Some(started);
        }
        if let Some(Trouble::Lost(reason)) = &report.trouble {
            self.lose_tasks(&mut allocation, reason);
        }
        self.put_down(allocation, &jobs);
    }

    /// Closes the difference between what a worker holds and what it should. True if it holds
    /// nothing that the scheduler has let go of.
    pub(super) fn reconcile(&mut self, id: WorkerId, held: &[(Token, u64)]) -> bool {
        let held: BTreeMap<Token, u64> = held.iter().copied().collect();
        let (incarnation, tokens) = (self.workers[id].record.incarnation.id, self.workers[id].allocations.clone());
        let stale: Vec<Token> = held.keys().filter(|token| !tokens.contains(token)).copied().collect();
        stale.iter().for_each(|token| self.order(incarnation, Order::Release(*token)));
        for token in tokens {
            if held.get(&token) == Some(&0) {
                self.acknowledge(token);
            }
            let Some(allocation) = self.allocations.get(&token) else { continue };
            let (is_steered, is_untouched) = (
                allocation.is_steered() || self.awaits_start(allocation),
                allocation.done == 0 && allocation.current.is_none(),
            );
            let is_overdue = self.now >= allocation.sent_at + IN_FLIGHT_MS;
            match held.get(&token) {
                Some(revision) if *revision > allocation.revision => self.order(incarnation, Order::Ask(token)),
                // It is only kept for its job, and has nothing left to run.
                None if allocation.open_tasks().next().is_none() => {}
                None if is_overdue && is_untouched && !is_steered => self.send_assignment(token),
                // A worker answers a steer for something that it doesn't hold with a final report.
                None if is_overdue && !is_steered => self.send_steer(token),
                _ => {}
            }
            if is_steered && is_overdue {
                self.send_steer(token);
            }
        }
        stale.is_empty()
    }

    /// Whether one of `held` is an exec task inside this allocation.
    fn hosts_any(&self, token: Token, held: &[(Token, u64)]) -> bool {
        held.iter().filter_map(|(other, _)| self.allocations.get(other)?.exec.as_ref()).any(|exec| exec.host == token)
    }

    /// A new incarnation has adopted `held`. The rest of the old one's allocations are lost.
    pub(super) fn lose_unadopted(&mut self, id: WorkerId, held: &[(Token, u64)]) {
        let worker = &self.workers[id];
        let reason = Reason::new(Code::WorkerLost, format!("worker {} restarted without it", worker.record.name));
        for token in worker.allocations.clone() {
            let hosts_exec = self.hosts_any(token, held);
            match self.allocations.get_mut(&token).filter(|_| held.iter().any(|(adopted, _)| *adopted == token)) {
                Some(allocation) => allocation.revision = 0,
                None if hosts_exec => self.lose_run(token, &reason),
                None => self.lose_allocation(token, &reason),
            }
        }
    }
}
