//! Stored jobs and results: each is there once, is true, and changes only when someone asks.

use fairq_common::reason::Code;
use fairq_common::{JobId, State};
use fairq_core::jobs::peek::{From, Peek, Window};
use fairq_core::jobs::task::{AttemptRecord, Shelf, TaskRecord};
use fairq_core::jobs::{Job, JobRecord};
use fairq_core::store::{Commit, Set, Table};

use super::{Choice, TaskId, Witness, is_chosen};
use crate::store::Store;

impl Witness {
    pub(super) fn check_records(
        &mut self,
        commit: &Commit,
        cleared: &[Vec<u8>],
        retry: Option<&Choice>,
        store: &Store,
    ) {
        let mut finished = Vec::new();
        for (field, bytes) in commit.puts.get(&Table::Jobs).into_iter().flatten() {
            let (id, record): (JobId, JobRecord) = (field.parse().unwrap(), serde_json::from_slice(bytes).unwrap());
            let first = record.schedule.is_none().then(|| *self.ids.entry(record.name.clone()).or_insert(id));
            assert!(first.is_none_or(|first| first == id), "a job was admitted twice");
            self.note_deeds(id, &record);
            if record.has_given_up && self.gave_up.insert(id) {
                let most = store.job(id).unwrap().spec.max_failures.unwrap();
                assert!(record.shelved[1] >= most, "job {id} gave up before its max_failures");
                self.note("a job reached its max_failures");
            }
            finished.extend(record.state.is_final().then_some(id));
            match self.jobs.get_mut(&id) {
                Some(job) => {
                    let is_retried = retry.is_some_and(|(job, _)| *job == id) && job.record.state != State::Succeeded;
                    assert!(!job.record.state.is_final() || is_retried, "job {id} left its final state by itself");
                    let has_new_width = job.record.width.is_some() && job.record.width != record.width;
                    *job = Job::stored(id, job.spec.to_arc(), record);
                    if has_new_width {
                        self.note("a gang ran again with other nodes");
                    }
                }
                None => _ = self.jobs.insert(id, store.job(id).unwrap()),
            }
            self.cores.insert((id, self.jobs[&id].spec.task_at(0).demand.cpus()));
        }
        for (task, record, _) in self.decode(cleared).into_iter().filter(|(_, _, is_final)| *is_final) {
            let may_repeat = record.state != State::Succeeded || self.jobs[&task.0].spec.is_gang();
            let is_retried = retry.is_some_and(|retry| is_chosen(retry, task)) && may_repeat;
            assert!(is_retried, "task {task:?} lost its final result");
            self.results.remove(&task);
        }
        let inserted = self.decode(commit.insertions.get(&Set::Tasks).map_or(&[], Vec::as_slice));
        for (task, record, _) in &inserted {
            let failure = record.attempts.last().filter(|attempt| {
                (attempt.state == State::Failed || is_preempted(attempt) || is_continued(attempt))
                    && !self.is_exec(*task)
            });
            self.gangs.setbacks.extend(failure.map(|attempt| (task.0, attempt.number)));
        }
        for (task, record, is_final) in inserted {
            self.check_attempts(task, &record);
            self.check_retries_used(task, &record);
            if is_final {
                if record.state == State::Cancelled && !self.is_exec(task) && !self.jobs[&task.0].spec.is_gang() {
                    self.check_cancelled(task);
                }
                assert!(self.results.insert(task, record.state).is_none(), "task {task:?} has two final results");
            }
        }
        finished.into_iter().for_each(|id| self.check_finished(id));
    }

    /// With whether each is a final result, which a member's end is not until its gang has ended.
    pub(super) fn decode(&self, members: &[Vec<u8>]) -> Vec<(TaskId, TaskRecord, bool)> {
        let tasks = members.iter().flat_map(|member| {
            let (job, first, bytes) = Shelf::split(member).unwrap();
            let is_final = !member.starts_with(Shelf::Tried.prefix().as_bytes());
            (first..)
                .zip(TaskRecord::decode(bytes).unwrap())
                .map(move |(position, record)| ((job, self.jobs[&job].spec.index_at(position)), record, is_final))
        });
        // A rank that a launch has done without is only kept to be shown.
        tasks.filter(|(_, record, _)| !record.reason.as_ref().is_some_and(|it| it.is(Code::NotLaunched))).collect()
    }

    /// What is recorded of an attempt is what that attempt's own process did.
    fn check_attempts(&mut self, task: TaskId, record: &TaskRecord) {
        for (number, attempt) in (1..).zip(&record.attempts) {
            assert_eq!(attempt.number, number, "task {task:?} skips an attempt");
            if attempt.reason.as_ref().is_some_and(|reason| reason.is(Code::NotLaunched)) {
                assert!(self.jobs[&task.0].spec.node_range.is_some(), "task {task:?} was left out of a launch");
                let last = self.ended.entry(task).or_default();
                *last = (*last).max((number, State::Cancelled));
                continue;
            }
            let pid = attempt.outcome.started.as_ref().and_then(|started| started.pid);
            if let Some(pid) = pid {
                let process = &self.processes[pid as usize];
                let is_own = ((process.job, process.index), process.attempt, process.token)
                    == (task, number, attempt.site.token);
                assert!(is_own, "a stale attempt's report was taken for task {task:?}: {process:?}");
            }
            let succeeded_at = pid.and_then(|pid| self.successes.get(&pid).copied());
            let has_succeeded = succeeded_at.is_some();
            let cancels = self.cancels.iter().filter(|(commit, _, cancel)| {
                *commit > self.booked_in.get(&attempt.site.token).copied().unwrap_or(0) && is_chosen(cancel, task)
            });
            let precedes_cancel = succeeded_at
                .zip(cancels.map(|(_, at, _)| *at).min())
                .is_some_and(|(succeeded, cancelled)| succeeded <= cancelled);
            if precedes_cancel && !self.gave_up.contains(&task.0) && !attempt.is_lost && !self.is_exec(task) {
                assert_eq!(attempt.state, State::Succeeded, "a cancel discarded the earlier success of task {task:?}");
                self.note("a success outlasted a later cancel");
            }
            match attempt.state {
                State::Succeeded if self.is_needless(task, number) => {}
                State::Cancelled if is_preempted(attempt) => {
                    assert!(
                        self.preempted.contains(&attempt.site.token),
                        "task {task:?} is recorded as preempted, and was not"
                    )
                }
                State::Cancelled if is_continued(attempt) => {
                    let most = self.jobs[&task.0].spec.max_requeues;
                    assert!(most.is_some_and(|most| record.requeues <= most), "task {task:?} went on too often");
                    self.note("a task went on after its time limit");
                }
                State::Cancelled if self.has_setback(task.0, number) || self.is_exec(task) => {}
                State::Succeeded => assert!(has_succeeded, "task {task:?} is recorded as a success, and was none"),
                State::Cancelled => self.check_cancelled(task),
                _ => {
                    assert!(attempt.is_lost || !has_succeeded, "the success of task {task:?} is recorded as a failure")
                }
            }
        }
    }

    fn check_cancelled(&self, task: TaskId) {
        let is_asked = self.cancels.iter().any(|(.., cancel)| is_chosen(cancel, task));
        let depends = !self.jobs[&task.0].spec.after.is_empty();
        assert!(is_asked || depends || self.gave_up.contains(&task.0), "task {task:?} is cancelled, and nobody asked");
    }

    /// Every index has exactly one final result, and the job's counts and state follow from them.
    fn check_finished(&self, id: JobId) {
        self.check_gang_finished(id);
        let job = &self.jobs[&id];
        let count = job.endless_tail(&job.record.dropped).map_or(job.spec.task_count(), |tail| tail.start);
        let unshelved = Peek::of(job, Window { from: From::Index(0), limit: count as usize, state: None }).tasks;
        let mut counts = [0; 5];
        for position in 0..count {
            let task = (id, job.spec.index_at(position));
            let state = match (self.results.get(&task), unshelved.get(&position).map(|record| record.state)) {
                (Some(state), None) => *state,
                (None, Some(State::Cancelled)) => {
                    self.check_cancelled(task);
                    assert!(!self.attempts.contains_key(&(task, 1)), "task {task:?} ran, and has no attempt on record");
                    State::Cancelled
                }
                states => panic!("task {task:?} of a finished job has not exactly one final result: {states:?}"),
            };
            counts[state as usize - 1] += 1;
        }
        assert_eq!(job.record.counts, counts, "the counts of job {id} are not those of its results");
        let is_whole = job.record.counts().succeeded == job.spec.task_count();
        assert_eq!(job.record.state == State::Succeeded, is_whole, "the state of job {id} is not that of its results");
    }
}

fn is_preempted(attempt: &AttemptRecord) -> bool {
    attempt.reason.as_ref().is_some_and(|reason| reason.is(Code::Preempted) || reason.is(Code::Requeued))
}

fn is_continued(attempt: &AttemptRecord) -> bool {
    attempt.state == State::Cancelled && attempt.reason.as_ref().is_some_and(|reason| reason.is(Code::TimeLimit))
}
