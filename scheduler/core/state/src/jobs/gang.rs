//! A gang's current attempt.

use std::collections::BTreeSet;

use fairq_common::reason::Code;
use fairq_common::spec::Tasks;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason, State, protocol};
use serde::{Deserialize, Serialize};

use super::task::{AttemptRecord, Shelf, TaskRecord, Verdict};
use super::{Jobs, TaskWrite};

/// One attempt of a whole gang.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub gang: protocol::Gang,
    /// Every worker has acknowledged, and has been told to start.
    pub is_started: bool,
    /// What went wrong first.
    pub setback: Option<Verdict>,
    /// When every worker must have acknowledged. Each leader sets it anew.
    #[serde(skip)]
    deadline: Option<Millis>,
}

impl Jobs {
    /// Takes all of a gang's tasks for a new attempt.
    pub fn launch(&mut self, id: JobId, gang: protocol::Gang) {
        if self[id].spec.node_range.is_some() {
            self.set_width(id, gang.peers.len() as u64);
        }
        let job = self.edit(id);
        (job.due, job.record.fresh) = Default::default();
        job.record.launch = Some(Box::new(Launch { gang, is_started: false, setback: None, deadline: None }));
    }

    /// The records of ranks that leave lie with those of exec tasks, which don't count either. Ranks that join take the
    /// gang's counts, and a note for each earlier attempt, since all members must be at the same one.
    fn set_width(&mut self, id: JobId, width: u64) {
        let job = self.edit(id);
        let joining = job.spec.task_count()..width;
        (job.record.width, job.spec.edit().tasks) = (Some(width as u32), Tasks::Nodes(width as u32));
        let missed = |attempt: &AttemptRecord| AttemptRecord {
            number: attempt.number,
            state: State::Cancelled,
            reason: Some(Reason::new(Code::NotLaunched, "this rank has no part on record in that launch")),
            finished_at: attempt.finished_at,
            ..AttemptRecord::default()
        };
        let newcomer = job
            .tried
            .get(&0)
            .map(|first| TaskRecord { attempts: first.attempts.iter().map(missed).collect(), ..first.clone() });
        for (rank, task) in job.tried.split_off(&width) {
            let reason = Some(Reason::new(Code::NotLaunched, "the gang has gone on with fewer nodes"));
            let record = Some(TaskRecord { state: State::Cancelled, reason, ..task });
            self.task_writes.insert((Shelf::Tried, id, rank), TaskWrite { replaces: true, record: None });
            self.task_writes.insert((Shelf::Exec, id, rank), TaskWrite { replaces: true, record });
        }
        for rank in joining {
            self.task_writes.insert((Shelf::Exec, id, rank), TaskWrite { replaces: true, record: None });
            newcomer.iter().for_each(|task| self.keep_tried(id, rank, task.clone()));
        }
    }

    /// The launch's deadline, which is `otherwise` if it has none yet.
    pub fn launch_deadline(&mut self, id: JobId, otherwise: Millis) -> Millis {
        self.edit_quietly(id)
            .record
            .launch
            .as_mut()
            .map_or(otherwise, |launch| *launch.deadline.get_or_insert(otherwise))
    }

    pub fn start_launch(&mut self, id: JobId) {
        if let Some(launch) = &mut self.edit(id).record.launch {
            launch.is_started = true;
        }
    }

    /// Keeps a member's ended attempt until the gang concludes. `setback` replaces the gang's, if it is given.
    pub fn end_member(&mut self, id: JobId, rank: u64, task: TaskRecord, setback: Option<Verdict>) {
        let job = self.edit(id);
        let Some(launch) = &mut job.record.launch else { return };
        launch.setback = setback.or(launch.setback.take());
        job.ended.insert(rank);
        self.keep_tried(id, rank, task);
    }

    /// Ends the attempt, and gives the members whose tasks must now be requeued or shelved. `failure` becomes
    /// the job's reason.
    pub fn end_launch(&mut self, id: JobId, failure: Option<Reason>) -> BTreeSet<u64> {
        let job = self.edit(id);
        job.record.launch = None;
        job.record.reason = failure.or(job.record.reason.take());
        std::mem::take(&mut job.ended)
    }
}
