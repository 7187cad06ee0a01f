//! Makes what was loaded agree with itself, and sets aside what is damaged or has made leaders fail.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use fairq_common::{JobId, Reason, State};
use fairq_journal::store::{Entry, Set, Table, index};
use fairq_state::ClusterState;
use fairq_state::jobs::task::Shelf;
use fairq_state::jobs::{Job, JobRecord, Lists};
use fairq_state::timers::Timer;
use serde::de::DeserializeOwned;

use crate::lifecycle::{Context, allocation, membership, waiting};
use crate::suspects::Suspect;

const SEE_THE_LOG: &str = "the scheduler's log has the details";

#[derive(Default)]
pub(super) struct Repairs {
    /// These jobs stay out of memory until their allocations are gone.
    pub broken: BTreeMap<JobId, Broken>,
    /// What was set aside, for the log.
    report: Vec<String>,
}

/// What is left of a job that can't be run.
pub(super) struct Broken {
    pub record: JobRecord,
    pub lists: Option<Lists>,
    /// It has made leaders fail.
    pub is_out: bool,
}

impl Repairs {
    pub fn read<T: DeserializeOwned>(&mut self, context: &mut Context, name: &str, bytes: Option<&[u8]>) -> Option<T> {
        let bytes = bytes.unwrap_or_default();
        serde_json::from_slice(bytes).map_err(|error| self.set_aside(context, name, bytes, &error.to_string())).ok()
    }

    pub fn set_aside(&mut self, context: &mut Context, name: &str, bytes: &[u8], cause: &str) {
        context.journal.commit().put(Table::Damaged, name.into(), bytes.to_vec());
        self.report.push(format!("{name}: {cause}; the damaged record is kept in the hash `damaged`"));
    }

    /// `bookings` are the tokens that the ledger holds.
    pub fn finish(mut self, context: &mut Context, bookings: &BTreeSet<Token>) -> Vec<String> {
        let ids: Vec<JobId> = context.state.jobs.after(0).map(|job| job.id).collect();
        let incomplete: BTreeSet<JobId> =
            ids.iter().copied().filter(|id| !restore_waiting_tasks(&mut context.state, *id)).collect();
        self.report
            .extend(incomplete.iter().map(|id| format!("job {id}: the records of some of its tasks are missing")));
        drop_unsound_allocations(context, bookings, &incomplete);
        let damaged =
            Reason::new(Code::Damaged, "its stored record was damaged, and has been set aside; submit it again");
        for id in incomplete {
            fail(context, id, damaged.clone());
        }
        for (id, Broken { record, lists, is_out }) in std::mem::take(&mut self.broken) {
            context.state.jobs.restore(Box::new(Job::stored(id, Default::default(), record.remains())), lists);
            let set_aside = Reason::new(
                Code::SetAside,
                format!("it made the scheduler fail several times, so it is set aside; {SEE_THE_LOG}"),
            );
            self.report.extend(is_out.then(|| format!("job {id}: it made the scheduler fail several times")));
            fail(context, id, if is_out { set_aside } else { damaged.clone() });
        }
        self.hold_suspects(context);
        for id in ids {
            context.state.examine(Some(id));
            context.state.jobs.spread_start(id);
            waiting::relist(&mut context.state, id);
        }
        context.receipts.prune(context.state.now, &mut context.journal);
        membership::hear_anew(context);
        self.report
    }

    /// Holds the jobs and drains the workers whose placements have failed too often.
    fn hold_suspects(&mut self, context: &mut Context) {
        for suspect in context.suspects.all_out() {
            let reason = |remedy: &str| {
                Reason::new(
                    Code::SetAside,
                    format!(
                        "{suspect} made the scheduler fail several times, and {SEE_THE_LOG}; `{remedy}` tries it again"
                    ),
                )
            };
            match &suspect {
                Suspect::Placement(id) | Suspect::Booking(id) if context.state.jobs.get(*id).is_some() => {
                    context.state.jobs.hold_for(*id, reason(&format!("fairq update {id} --release")));
                }
                Suspect::Host(name) => {
                    let Some(id) = context.state.fleet.id(name) else { continue };
                    context.change_fleet(|fleet| fleet.drain(id, Some(reason(&format!("fairq resume {name}")))));
                }
                _ => continue,
            }
            self.report.push(format!("{suspect}: it made the scheduler fail several times"));
            context.suspects.grant_one_try(&suspect, context.journal.commit());
        }
    }
}

/// False if some of the job's tasks are nowhere.
fn restore_waiting_tasks(state: &mut ClusterState, id: JobId) -> bool {
    state.examine(Some(id));
    let job = &state.jobs[id];
    if !job.tried.is_empty() {
        let open = job.allocations.iter().flat_map(|token| state.allocations[*token].open_tasks());
        let placed = open.filter(|task| task.job == id).map(|task| task.position).collect();
        for (at, position) in state.jobs.restore_waiting(id, &placed, state.now) {
            state.timers.set(at, Timer::BackedOff(id, position));
        }
    }
    let job = &state.jobs[id];
    if !job.record.cancelling.is_empty() || job.record.launch.is_some() || job.is_over() {
        state.jobs.touch(id);
    }
    state.jobs[id].accounts_for_every_task()
}

/// Makes the ledger and the allocations agree.
fn drop_unsound_allocations(context: &mut Context, bookings: &BTreeSet<Token>, incomplete: &BTreeSet<JobId>) {
    for token in bookings.iter().filter(|token| context.state.allocations.get(**token).is_none()) {
        context.journal.enter(Entry::Release { token: *token });
    }
    let mut tokens = context.state.allocations.tokens().into_iter();
    while let Some(token) = allocation::next_held(context, &mut tokens) {
        let state = &mut context.state;
        let held = &state.allocations[token];
        state.examine(held.job());
        let is_known = |id| state.jobs.get(id).is_some() && !incomplete.contains(&id);
        let is_whole = state.fleet.id(&held.worker).is_some()
            && held.job().is_some()
            && held.open_jobs().into_iter().chain(held.kept_for()).all(is_known);
        let is_unbooked = held.host().is_none() && !bookings.contains(&token);
        if is_unbooked {
            state.allocations.mark_unbooked(token);
        }
        if is_unbooked || !is_whole {
            allocation::lose(context, token, &Reason::new(Code::Damaged, "its stored state was damaged"));
        }
    }
}

fn fail(Context { state, journal, .. }: &mut Context, id: JobId, reason: Reason) {
    let commit = journal.commit();
    for listed in [State::Pending, State::Running] {
        for entry in (index::Filing { state: listed, finished_at: None }).entries(id, &state.jobs[id].record.user) {
            commit.remove(Set::Index, entry);
        }
    }
    let (from, to) = Lists::range(id);
    commit.clearings.push((Set::Lists, from, to));
    commit.sweeps.push(Shelf::Tried.range(id));
    state.jobs.abandon(id, reason);
}
