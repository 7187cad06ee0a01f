//! The event log has no gaps, and tells each task's attempts in order.

use fairq_common::{JobId, State};
use fairq_core::store::Commit;
use serde::Deserialize;

use super::Witness;

#[derive(Deserialize)]
struct Event<'a> {
    seq: u64,
    #[serde(rename = "type")]
    kind: &'a str,
    worker: Option<&'a str>,
    job: Option<JobId>,
    task: Option<u64>,
    attempt: Option<u32>,
    state: Option<&'a str>,
}

impl Witness {
    /// Gives the workers that this commit declares lost.
    pub(super) fn check_events<'a>(&mut self, commit: &'a Commit) -> Vec<&'a str> {
        let mut lost = Vec::new();
        for line in str::from_utf8(&commit.events).unwrap().lines() {
            let event: Event<'_> = serde_json::from_str(line).unwrap();
            self.seq += 1;
            assert_eq!(event.seq, self.seq, "the events have a gap");
            self.note(event.kind);
            match event.kind {
                "worker.lost" => lost.extend(event.worker),
                "task.started" | "task.failed" | "task.preempted" | "task.requeued" | "task.finished" => {
                    self.check_task_event(&event)
                }
                _ => {}
            }
        }
        assert_eq!(commit.seq, self.seq, "the commit misnumbers its events");
        lost
    }

    fn check_task_event(&mut self, event: &Event<'_>) {
        let (task, attempt) = (event.job.zip(event.task).unwrap(), event.attempt.unwrap());
        let (_, state) = State::NAMED.into_iter().find(|(name, _)| Some(*name) == event.state).unwrap();
        let (last, last_state) = self.ended.get(&task).copied().unwrap_or_default();
        let is_gang = self.jobs[&task.0].spec.is_gang();
        assert!(last_state != State::Succeeded || is_gang, "task {task:?} goes on after it has succeeded");
        // A task that waits for its next attempt is cancelled without one.
        let is_in_order = attempt == last + 1 || (attempt == last && state == State::Cancelled);
        assert!(is_in_order, "attempt {attempt} of task {task:?} is recorded after attempt {last}");
        if state == State::Running {
            assert!(
                self.attempts.contains_key(&(task, attempt)),
                "a stale attempt's report was taken for task {task:?}"
            );
        } else {
            self.ended.insert(task, (attempt, state));
        }
    }
}
