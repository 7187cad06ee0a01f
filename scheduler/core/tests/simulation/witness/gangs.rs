//! A gang starts and stops as one, and an exec task lives only inside its job's allocation.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::JobId;
use fairq_common::protocol::{Assignment, Token};

use super::{Process, TaskId, Witness};

#[derive(Default)]
pub struct Gangs {
    /// For each launch, the ranks whose assignment has reached a worker, with its token and attempt.
    launches: BTreeMap<Token, BTreeMap<u32, (Token, u32)>>,
    widths: BTreeMap<Token, u32>,
    /// Each attempt of a job in which the failure, loss or preemption of a task is recorded.
    pub setbacks: BTreeSet<(JobId, u32)>,
}

impl Witness {
    /// An assignment has reached its worker.
    pub fn receive(&mut self, assignment: &Assignment) {
        if let Some(gang) = assignment.gang.as_ref().filter(|_| assignment.inside.is_none()) {
            let attempt = assignment.legs[0].calls[0].1;
            self.gangs.widths.insert(gang.id, gang.peers.len() as u32);
            self.gangs.launches.entry(gang.id).or_default().insert(gang.rank, (assignment.token, attempt));
        }
    }

    pub(super) fn check_member_start(&self, process: &Process, launch: Token) {
        let (spec, members) = (&self.jobs[&process.job].spec, &self.gangs.launches[&launch]);
        let (width, [least, most]) =
            (self.gangs.widths[&launch], spec.node_range.unwrap_or([spec.task_count() as u32; 2]));
        assert!((least..=most).contains(&width), "a gang was launched on {width} nodes: {process:?}");
        assert_eq!(members.len() as u32, width, "a member started before all were received: {process:?}");
        for (token, attempt) in members.values() {
            assert_eq!(self.booked_in[token], self.booked_in[&process.token], "a gang was booked in parts");
            assert_eq!(*attempt, process.attempt, "a gang's members are at different attempts: {process:?}");
        }
    }

    pub(super) fn is_exec(&self, (job, index): TaskId) -> bool {
        let spec = &self.jobs[&job].spec;
        !spec.is_array() && index >= spec.first_exec()
    }

    /// Another member has failed, or was lost or preempted.
    pub(super) fn has_setback(&self, job: JobId, attempt: u32) -> bool {
        self.jobs[&job].spec.is_gang() && self.gangs.setbacks.contains(&(job, attempt))
    }

    /// It is a service, and the members that are not have succeeded.
    pub(super) fn is_needless(&self, (job, index): TaskId, attempt: u32) -> bool {
        let spec = &self.jobs[&job].spec;
        let is_service = |rank| spec.member_at(rank).is_some_and(|(member, _)| member.service);
        let pid = |rank| self.attempts.get(&((job, rank), attempt));
        let has_succeeded = |rank| pid(rank).is_some_and(|pid| self.successes.contains_key(pid));
        is_service(index) && (0..spec.task_count()).all(|rank| is_service(rank) || has_succeeded(rank))
    }

    /// A gang's members have had equally many attempts, and each exec task that ran has a result.
    pub(super) fn check_gang_finished(&self, job: JobId) {
        let spec = &self.jobs[&job].spec;
        let attempts = |rank| self.ended.get(&(job, rank)).map_or(0, |(attempt, _)| *attempt);
        let is_even = !spec.is_gang() || (1..spec.task_count()).all(|rank| attempts(rank) == attempts(0));
        assert!(is_even, "gang {job} was not retried as one");
        for process in self.processes.iter().filter(|process| process.job == job && process.inside.is_some()) {
            assert!(self.results.contains_key(&(job, process.index)), "a job ended before its exec task: {process:?}");
        }
    }
}
