//! Writes the records that have changed in a turn.

use fairq_common::JobId;
use fairq_common::json::to_bytes;
use fairq_query::peek::Peek;
use fairq_state::ClusterState;
use fairq_state::allocations::Allocations;
use fairq_state::fleet::Fleet;
use fairq_state::jobs::{JobWrite, Jobs, Lists};
use fairq_state::stored::index::Filing;

use crate::store::{Commit, Set, Table};
use crate::{Journal, Notice};

impl Journal {
    /// Stores a job that changed, and lets go of it if it is final.
    pub(crate) fn write_job(&mut self, state: &mut ClusterState, id: JobId) {
        if state.jobs.take_news(id) {
            self.announce_job(&state.jobs[id]);
        }
        let JobWrite { record, was_filed, lists, waiting } = state.jobs.write(id);
        let (commit, job) = (&mut self.turn.commit, &state.jobs[id]);
        let filing = Filing::of(&job.record);
        if was_filed != Some(filing) {
            let entries = |filing: Filing| filing.entries(id, &job.record.user);
            for entry in was_filed.into_iter().flat_map(entries) {
                commit.remove(Set::Index, entry);
            }
            for entry in entries(filing) {
                commit.insert(Set::Index, entry.into_bytes());
            }
        }
        commit.put(Table::Jobs, id.to_string(), record);
        if lists.clears_all {
            let (from, to) = Lists::range(id);
            commit.clearings.push((Set::Lists, from, to));
        }
        for member in lists.removed {
            commit.remove(Set::Lists, member);
        }
        for member in lists.added {
            commit.insert(Set::Lists, member.into_bytes());
        }
        if !waiting.is_empty() {
            self.notify(Notice::Finished(waiting, Box::new(Peek::of_finished(&state.jobs, id))));
        }
        state.pack_if_crowded(id);
        state.jobs.drop_if_final(id);
    }
}

pub(crate) fn write_tasks(commit: &mut Commit, jobs: &mut Jobs) {
    for ((shelf, job, position), write) in jobs.take_task_writes() {
        let key = shelf.key(job, position);
        if write.replaces {
            commit.clear(Set::Tasks, &key);
        }
        if let Some(record) = write.record {
            commit.insert(Set::Tasks, [key.into_bytes(), record.encode()].concat());
        }
    }
}

pub(crate) fn write_allocations(commit: &mut Commit, allocations: &mut Allocations) {
    for token in allocations.take_changed() {
        match allocations.get(token) {
            Some(allocation) => commit.put(Table::Allocations, token.to_string(), to_bytes(allocation)),
            None => commit.delete(Table::Allocations, token.to_string()),
        }
    }
}

pub(crate) fn write_workers(commit: &mut Commit, fleet: &mut Fleet) {
    for id in fleet.take_changed() {
        let record = &fleet[id].record;
        commit.put(Table::Workers, record.name.clone(), to_bytes(record));
    }
}

pub(crate) fn write_schedules_and_channels(
    commit: &mut Commit,
    ClusterState { schedules, channels, .. }: &mut ClusterState,
) {
    for key in schedules.take_changed() {
        match schedules.get(&key) {
            Some(schedule) => commit.put(Table::Schedules, key, to_bytes(&schedule.record)),
            None => {
                commit.puts.entry(Table::ScheduledJobs).or_default().retain(|(field, _)| *field != key);
                [Table::Schedules, Table::ScheduledJobs]
                    .into_iter()
                    .for_each(|table| commit.delete(table, key.clone()));
            }
        }
    }
    for name in channels.take_changed() {
        match channels.get(&name) {
            Some(line) => commit.put(Table::Channels, name, to_bytes(line)),
            None => commit.delete(Table::Channels, name),
        }
    }
}

pub(crate) fn write_secrets(commit: &mut Commit, ClusterState { secrets, .. }: &mut ClusterState) {
    for (user, name) in secrets.take_changed() {
        let field = crate::store::key_field(&user, &name);
        match secrets.get(&user, &name) {
            Some(record) => commit.put(Table::Secrets, field, to_bytes(record)),
            None => commit.delete(Table::Secrets, field),
        }
    }
}

pub(crate) fn write_reservations(commit: &mut Commit, ClusterState { reservations, .. }: &mut ClusterState) {
    for name in reservations.take_changed() {
        match reservations.get(&name) {
            Some(reservation) => commit.put(Table::Reservations, name, to_bytes(reservation)),
            None => commit.delete(Table::Reservations, name),
        }
    }
}
