//! What the end of a turn must store for the jobs that changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairq_common::JobId;
use fairq_common::json::to_bytes;

use super::task::{Shelf, TaskRecord};
use super::{Caller, JobRecord, Jobs, ListChanges, Lists};
use crate::backlog::Shape;
use crate::stored::index::Filing;

pub struct JobWrite {
    pub record: Vec<u8>,
    /// Where the index has had the job.
    pub was_filed: Option<Filing>,
    pub lists: ListChanges,
    /// The callers who waited for it, if it has finished.
    pub waiting: Vec<Caller>,
}

#[derive(Default)]
pub struct TaskWrite {
    /// An earlier record may be stored in this place.
    pub replaces: bool,
    /// `None` deletes.
    pub record: Option<TaskRecord>,
}

impl Jobs {
    pub fn take_changed(&mut self) -> BTreeSet<JobId> {
        std::mem::take(&mut self.changed)
    }

    /// Whether the job has changed in a way that events show, since this was last asked.
    pub fn take_news(&mut self, id: JobId) -> bool {
        let job = self.edit_quietly(id);
        let digest = job.record.digest();
        std::mem::replace(&mut job.announced, digest) != digest
    }

    /// Gives what must be stored for a job, and from then on takes it as stored.
    pub fn write(&mut self, id: JobId) -> JobWrite {
        let job = self.edit_quietly(id);
        let was_filed = job.filed.replace(Filing::of(&job.record));
        let record = &mut job.record;
        if record.state.is_final() {
            let waiting = std::mem::take(&mut record.waiting).0.into_iter().map(|(_, caller)| caller).collect();
            record.following = Default::default();
            let lists = ListChanges { clears_all: job.stored_lists.take().is_some(), ..ListChanges::default() };
            return JobWrite { record: to_bytes(record), was_filed, lists, waiting };
        }
        if job.stored_lists.is_none() && !Lists::are_long(record) {
            return JobWrite {
                record: to_bytes(record),
                was_filed,
                lists: ListChanges::default(),
                waiting: Vec::new(),
            };
        }
        let mut apart = Lists::default();
        apart.swap_with(record);
        let (bytes, lists) = (to_bytes(record), job.stored_lists.get_or_insert_default().catch_up(id, &apart));
        apart.swap_with(record);
        JobWrite { record: bytes, was_filed, lists, waiting: Vec::new() }
    }

    /// Lets go of a job if it is final.
    pub fn drop_if_final(&mut self, id: JobId) {
        if self[id].record.state.is_final() {
            self.table.remove(&id);
        }
    }

    pub(crate) fn pack(&mut self, id: JobId, shape: Arc<Shape>) {
        self.edit_quietly(id).spec.pack(shape);
    }

    /// The final record that this turn writes for a task.
    pub fn written_result(&self, id: JobId, position: u64) -> Option<&TaskRecord> {
        Shelf::FINAL.iter().find_map(|shelf| self.task_writes.get(&(*shelf, id, position))?.record.as_ref())
    }

    pub fn take_task_writes(&mut self) -> BTreeMap<(Shelf, JobId, u64), TaskWrite> {
        std::mem::take(&mut self.task_writes)
    }

    /// A finished job is being deleted from the store.
    pub fn expire(&mut self, record: &JobRecord) {
        self.totals.history_bytes = self.totals.history_bytes.saturating_sub(record.bytes());
    }
}
