//! Keeps the store bounded and its usage current: finished jobs and dormant users leave, and holders are charged.

use fairq_journal::store::{Entry, Set, Table, index, key_field};
use fairq_policy::{fair_share, store_room};
use fairq_state::jobs::JobRecord;
use fairq_state::jobs::task::Shelf;

use super::context::Context;

pub(super) fn measure_store(Context { state, .. }: &mut Context, used: u64, most: Option<u64>) {
    let old = state.store;
    state.store = store_room::after_reading(state, used, most);
    if state.store.result_cap != old.result_cap {
        state.jobs.touch_large();
    }
}

/// Deletes the oldest finished jobs, up to the first that may stay. True if none may.
pub(super) fn expire(Context { state, journal, .. }: &mut Context, oldest: Vec<(String, Option<JobRecord>)>) -> bool {
    for (entry, record) in oldest {
        let finished_at = index::finish_time(entry.as_bytes()).unwrap_or(0);
        let Some(bytes) = store_room::must_expire(state, finished_at, record.as_ref()) else { return false };
        let id = index::job_of(entry.as_bytes()).unwrap_or(0);
        // It has just been retried.
        if state.jobs.get(id).is_some() {
            continue;
        }
        state.store.to_free = state.store.to_free.saturating_sub(bytes);
        let commit = journal.commit();
        commit.remove(Set::Index, entry);
        commit.delete(Table::Jobs, id.to_string());
        commit.delete(Table::Specs, id.to_string());
        let shelves =
            Shelf::ALL.into_iter().filter(|shelf| record.as_ref().is_none_or(|record| record.may_use(*shelf)));
        commit.sweeps.extend(shelves.map(|shelf| shelf.range(id)));
        let Some(record) = record else { continue };
        state.jobs.expire(&record);
        for entry in index::Filing::of(&record).entries(id, &record.user) {
            commit.remove(Set::Index, entry);
        }
        if let Some(key) = &record.key {
            commit.delete(Table::Keys, key_field(&record.user, key));
        }
    }
    true
}

/// Charges running work as it runs, so that stored usage is never far behind.
pub(super) fn charge_holders(Context { state, journal, .. }: &mut Context) {
    for user in state.accounts.charge_holders(state.now, &state.config) {
        journal.enter(Entry::Charge { user, jobs: 0 });
    }
}

pub(super) fn forget_dormant_users(Context { state, journal, .. }: &mut Context) {
    for user in fair_share::dormant_users(state) {
        state.accounts.close(&user);
        journal.enter(Entry::Forget { user });
    }
}
