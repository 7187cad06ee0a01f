//! Only old history is deleted, all of it goes, and an endless job's results stay bounded.

use fairq_common::JobId;
use fairq_common::config::Config;
use fairq_core::jobs::task::Shelf;
use fairq_core::store::{Commit, Set, Table, key_field};

use super::Witness;
use crate::store::Store;

impl Witness {
    pub fn has_expired(&self, job: JobId) -> bool {
        self.expired.contains(&job)
    }

    /// `swept` are the task records that the commit has deleted as old.
    pub(super) fn check_history(&mut self, commit: &Commit, swept: &[Vec<u8>], store: &Store, config: &Config) {
        let mut history: u64 =
            self.stored_jobs().filter(|job| job.record.state.is_final()).map(|job| job.record.bytes()).sum();
        for id in commit.deletions.get(&Table::Jobs).into_iter().flatten().map(|field| field.parse().unwrap()) {
            let record = &self.jobs[&id].record;
            let finished_at =
                record.finished_at.unwrap_or_else(|| panic!("job {id} was deleted before it had finished"));
            assert!(
                finished_at + config.retention.0 < commit.now || history > config.history_size.0,
                "job {id} was deleted too early"
            );
            history -= record.bytes();
            let has_key = record
                .key
                .as_ref()
                .is_some_and(|key| store.table(Table::Keys).any(|(field, _)| *field == key_field(&record.user, key)));
            assert!(
                !has_key && stored_bytes(store, id, &Shelf::ALL) == 0,
                "job {id} has expired, and left something behind"
            );
            self.expired.insert(id);
            self.note("a job expired");
        }
        for ((id, index), ..) in self.decode(swept) {
            if !self.has_expired(id) {
                assert!(index < self.jobs[&id].record.kept.from, "task {index} of job {id} lost its result to a sweep");
                self.note("an endless job's old results were deleted");
            }
        }
        for job in self.stored_jobs().filter(|job| job.record.endless) {
            let bytes = stored_bytes(store, job.id, &Shelf::FINAL);
            assert!(
                bytes <= 4 * config.endless_results_size.0,
                "endless job {} keeps {bytes} bytes of results",
                job.id
            );
        }
    }

    fn stored_jobs(&self) -> impl Iterator<Item = &fairq_core::jobs::Job> {
        self.jobs.values().filter(|job| !self.has_expired(job.id))
    }
}

fn stored_bytes(store: &Store, job: JobId, shelves: &[Shelf]) -> u64 {
    let ranges = shelves.iter().map(|shelf| shelf.range(job));
    ranges.flat_map(|(from, to)| store.range(Set::Tasks, &from, &to)).map(|member| member.len() as u64).sum()
}
