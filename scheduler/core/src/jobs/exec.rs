//! `exec`: further tasks on named hosts, inside a running job's allocations.
//!
//! They take the indices after the job's own, book nothing, are never retried, and don't count
//! towards the job's result. The job's allocations are released only when they are gone too.

use std::sync::Arc;

use fairq_common::indices::Indices;
use fairq_common::json::to_bytes;
use fairq_common::protocol::Token;
use fairq_common::spec::{Program, TaskSpec};
use fairq_common::{JobId, Refusal};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Job;
use super::task::{Shelf, TaskRecord};
use crate::turn::TaskWrite;
use crate::workers::WorkerId;
use crate::workers::allocation::{Allocation, Stop};
use crate::{Cluster, Notice, Sender};

const RUNNING_AT_MOST: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Exec {
    /// The allocation that it runs inside, and the position of that one's task.
    pub host: Token,
    pub rank: u64,
    pub spec: Arc<TaskSpec>,
}

impl Cluster {
    /// Checks every host, then starts a task on each, and answers the sender's caller. False if the
    /// job is not unfinished.
    pub fn exec(&mut self, id: JobId, hosts: &[String], command: &Program, sender: &Sender) -> Result<bool, Refusal> {
        let Some(job) = self.own_job(id, sender)? else { return Ok(false) };
        let conflict = |message: String| Err(Refusal::new("conflict", message).at("job"));
        if job.spec.is_array() || matches!(job.spec.task_at(0).program, Program::Function(_)) {
            return conflict(format!("job {id} is an array or a function; exec needs a single command or a gang"));
        }
        let has_started =
            job.record.launch.as_ref().map_or(job.out > 0, |launch| launch.is_started && launch.setback.is_none());
        if !has_started || job.out == 0 || job.record.verdict.is_some() {
            return conflict(format!("job {id} is not running"));
        }
        if job.execs.len() + hosts.len() > RUNNING_AT_MOST {
            return Err(Refusal::new(
                "busy",
                format!("job {id} would have more than {RUNNING_AT_MOST} exec tasks at once"),
            ));
        }
        let places = hosts.iter().map(|host| self.held_host(job, host)).collect::<Result<Vec<_>, _>>()?;
        let mut started = Vec::new();
        for (host, (worker, parent, rank)) in hosts.iter().zip(places) {
            let job = self.job_mut(id);
            let position = job.spec.task_count() + job.record.execs;
            job.record.execs += 1;
            job.record.exec_callers.extend(sender.caller.clone().map(|caller| (position, caller)));
            let spec = Arc::new(TaskSpec { program: command.clone(), ..TaskSpec::clone(job.spec.task_at(rank)) });
            let (user, legs) = (job.record.user.clone(), vec![(id, position, position + 1)]);
            self.allocations.entry(parent).and_modify(|parent| parent.kept_for = Some(id));
            self.changes.allocations.insert(parent);
            self.book(
                worker,
                Allocation { user, legs, exec: Some(Exec { host: parent, rank, spec }), ..Allocation::default() },
            );
            started.push(json!({"host": host, "task": position}));
        }
        // Sent with this turn, so that it comes before the first event.
        let answer = to_bytes(&json!({"ok": true, "id": id, "tasks": started}));
        self.changes.notices.extend(sender.caller.clone().map(|caller| Notice::Event(caller, answer)));
        Ok(true)
    }

    /// The job's allocation on a host, which is a worker's name or address, or a member's name.
    fn held_host(&self, job: &Job, host: &str) -> Result<(WorkerId, Token, u64), Refusal> {
        let refuse = |code, cause: &str| Refusal::new(code, format!("host {host:?} {cause}")).at("hosts");
        let peers = job.record.launch.as_ref().map_or(&[][..], |launch| &launch.gang.peers);
        let named = self.workers.id(host);
        let rank = peers.iter().position(|peer| named.is_none() && (peer.name == host || peer.address == host));
        let by_address =
            || self.workers.iter().find(|(_, worker)| worker.record.offer.address == host).map(|(id, _)| id);
        let id = named.or_else(|| self.workers.id(&peers[rank?].worker)).or_else(by_address);
        let id = id.ok_or_else(|| refuse("unknown_host", "is not a worker of this cluster"))?;
        let worker = &self.workers[id];
        if !worker.is_reachable() {
            return Err(refuse("host_unavailable", "is lost, not answering or shutting down"));
        }
        let rank_of =
            |token: &Token| Some((*token, self.allocations[token].legs.iter().find(|leg| leg.0 == job.id)?.1));
        // A run can be kept for one of its jobs at a time.
        let is_own = |token: &&Token| self.allocations[*token].kept_for.is_none_or(|kept| kept == job.id);
        let held = job.allocations.intersection(&worker.allocations).filter(is_own).filter_map(rank_of);
        let found = held.filter(|(_, own)| rank.is_none_or(|rank| rank as u64 == *own)).min_by_key(|(_, rank)| *rank);
        found
            .map(|(token, rank)| (id, token, rank))
            .ok_or_else(|| refuse("host_not_held", &format!("is not held by job {}", job.id)))
    }

    /// Cancels the exec tasks among `tasks`. False if `tasks` names one of the job's own.
    pub(crate) fn cancel_execs(&mut self, id: JobId, tasks: &Indices) -> bool {
        let job = &self.jobs[&id];
        let own = job.spec.task_count();
        if job.spec.is_array() || !(own..own + job.record.execs).contains(&tasks.index_at(0)) {
            return false;
        }
        for token in job.execs.clone() {
            self.stop_tasks(token, &Stop::Cancel, |task| tasks.position_of(task.position).is_some());
        }
        true
    }

    pub(crate) fn end_exec(&mut self, id: JobId, position: u64, task: TaskRecord) {
        self.announce_end(id, position, &task);
        self.job_mut(id).record.exec_callers.remove(&position);
        self.changes.tasks.insert((Shelf::Exec, id, position), TaskWrite { replaces: false, record: Some(task) });
    }

    /// Stops the job's exec tasks that run inside the chosen allocations.
    pub(crate) fn stop_execs(&mut self, id: JobId, is_chosen: impl Fn(Token) -> bool) {
        for token in self.jobs.get(&id).map(|job| job.execs.clone()).unwrap_or_default() {
            if self.allocations.get(&token).and_then(|own| own.exec.as_ref()).is_some_and(|exec| is_chosen(exec.host)) {
                self.stop_tasks(token, &Stop::Host, |_| true);
            }
        }
    }

    /// Once a job's own tasks have ended, stops its exec tasks, and then releases what was kept.
    pub(crate) fn wind_down(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if job.out > 0 {
            return;
        }
        if !job.execs.is_empty() {
            return self.stop_execs(id, |_| true);
        }
        for token in job.allocations.clone() {
            if let Some(allocation) = self.allocations.remove(&token) {
                self.put_down(Allocation { kept_for: None, ..allocation }, &[id]);
            }
        }
    }
}
