//! Only the work of a queue that may be preempted is, and that costs it no retry.

use fairq_common::State;
use fairq_common::config::Config;
use fairq_common::protocol::Token;
use fairq_core::jobs::task::TaskRecord;
use fairq_core::store::{Commit, Table};
use serde_json::Value;

use super::{TaskId, Witness};

impl Witness {
    pub(super) fn check_preemptions(&mut self, commit: &Commit, config: &Config) {
        for (token, bytes) in commit.puts.get(&Table::Allocations).into_iter().flatten() {
            let (token, record) =
                (Token(u64::from_str_radix(token, 16).unwrap()), serde_json::from_slice::<Value>(bytes).unwrap());
            let is_stopped = |why| {
                record["stops"].as_object().is_some_and(|stops| stops.values().any(|stop| stop.get(why).is_some()))
            };
            if (is_stopped("requeue") || is_stopped("requeue_at_once")) && self.preempted.insert(token) {
                self.note("a task was requeued on request");
            } else if record["stops"].to_string().contains("for the reservation") && self.preempted.insert(token) {
                let job = |leg: &Value| &self.jobs[&leg[0].as_u64().unwrap()];
                let may_rerun = record["legs"].as_array().unwrap().iter().all(|leg| job(leg).max_lost() > 0);
                assert!(may_rerun, "work that must not run twice was stopped for a reservation: {record}");
                self.note("a task was stopped for a reservation");
            } else if is_stopped("preempt") && self.preempted.insert(token) {
                let queue = |leg: &Value| &self.jobs[&leg[0].as_u64().unwrap()].record.queue;
                let is_prey = record["legs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|leg| config.queues["urgent"].preempts.0.contains(queue(leg)));
                assert!(is_prey, "work was preempted that no queue may preempt: {record}");
            }
        }
    }

    /// A gang's members share their counts, so only other tasks are checked.
    pub(super) fn check_retries_used(&self, task: TaskId, record: &TaskRecord) {
        let failed = record.attempts.iter().filter(|attempt| attempt.state == State::Failed).count();
        let is_fair = (record.failures + record.losses) as usize <= failed || self.jobs[&task.0].spec.is_gang();
        assert!(is_fair, "task {task:?} used up a retry without failing");
    }
}
