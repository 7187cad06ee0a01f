//! What follows a task's end: its files are stored, the epilog runs, its outcome is noted, and its folders are cleared.

use fairq_common::json;
use fairq_common::protocol::Outcome;

use super::Keeper;
use super::standby::Blocker;
use crate::logs::Writer;

/// What a driver leaves of a task.
pub struct Ended {
    pub outcome: Outcome,
    /// Logs that were written long before the task's end, from which their retention counts.
    pub old_logs: Vec<Writer>,
}

impl Keeper {
    pub(super) fn collect(&mut self, Ended { outcome, old_logs }: Ended) {
        self.close_to_streams();
        let mut outcome = self.check_for_card_fault(outcome);
        self.store_files(&mut outcome);
        // A new daemon would take a run whose last outcome is noted for over, and free its cards.
        if self.warm.is_none() {
            self.run_epilog();
        }
        // The outcome is noted first, so that it stands if the disk hangs.
        self.main.run().end_task(outcome);
        let is_warm = self.warm.is_some();
        if !is_warm {
            self.remove_task_files();
        }
        self.main.blocking(Blocker::StateDir, || {
            old_logs.iter().for_each(Writer::touch);
            if !is_warm {
                self.workspace.release();
            }
        });
    }

    /// However long a task's own files take to delete, that is no fault of the host.
    pub(super) fn remove_task_files(&mut self) {
        if self.workspace.temporary.is_some() || !self.workspace.task_files.is_empty() {
            self.main.blocking(Blocker::Lookup("its temporary files"), || self.workspace.remove_task_files());
        }
    }

    /// Stores the final report before it is sent, so that it survives the daemon that receives it.
    pub(super) fn finish_run(&mut self) {
        let Some(record) = self.main.end_run() else { return };
        let (token, record) = (record.report.token, json::to_bytes(record));
        let Self { main, workspace, spare_record, .. } = self;
        let is_stored = main.blocking(Blocker::StateDir, || {
            workspace.remove_script();
            let state = &workspace.state;
            // A rename over an earlier record would make ext4 write to the disk at once.
            let spare = spare_record.take_if(|_| !state.has_record(token));
            spare.is_some_and(|spare| state.store_in(spare, workspace.id, token, &record).is_ok())
                || state.append(token, &record).is_ok()
        });
        main.send_final_report(is_stored);
        if spare_record.is_none() {
            *spare_record = main.blocking(Blocker::StateDir, || workspace.state.make_spare_record(workspace.id));
        }
    }
}
