//! No task starts before the conditions in its job's `after` are met.

use fairq_common::spec::Dependency;
use fairq_common::view::Condition;
use fairq_common::{JobId, State};
use fairq_core::jobs::JobRecord;

use super::Witness;

impl Witness {
    /// A retry doesn't take back what a job has done.
    pub(super) fn note_deeds(&mut self, id: JobId, record: &JobRecord) {
        let (has_ended, has_succeeded) = (record.state.is_final(), record.state == State::Succeeded);
        let deeds = [
            (Condition::Start, record.started_at.is_some() || has_succeeded),
            (Condition::End, has_ended),
            (Condition::Success, has_succeeded),
            (Condition::Failure, has_ended && !has_succeeded),
        ];
        self.met.extend(deeds.into_iter().filter(|(_, is_done)| *is_done).map(|(on, _)| (id, on)));
    }

    pub(super) fn check_conditions(&mut self, id: JobId, index: u64) {
        for after in self.jobs[&id].spec.after.clone() {
            let other = match &after.job {
                Dependency::Id(id) => *id,
                Dependency::Key(name) | Dependency::Name(name) => self.ids[name],
            };
            let is_met = match after.on {
                Condition::Each => self.ended.get(&(other, index)).is_some_and(|(_, state)| *state == State::Succeeded),
                on => self.met.contains(&(other, on)),
            };
            assert!(is_met, "task {index} of job {id} started before the {} of job {other}", after.on);
            self.note(&format!("a task started on {}", after.on));
        }
    }
}
