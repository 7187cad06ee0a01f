//! Rebuilds a cluster from the store.
//!
//! A record that can't be read is copied to [`Table::Damaged`] and named, and the rest loads. A job that lost part
//! of its state fails with the reason `damaged`, since it can't be run faithfully.

mod format_1;
mod repair;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use fairq_common::config::LONGEST_PERIOD_DAYS;
use fairq_common::json::to_bytes;
use fairq_common::protocol::Token;
use fairq_common::spec::JobSpec;
use fairq_common::time::{DAY_MS, Millis};
use fairq_common::{JobId, State};
use fairq_journal::store::{Meta, Set, StoredAccount, Table, names, split_number};
use fairq_policy::health::FIRST_REST_MS;
use fairq_state::allocations::Allocation;
use fairq_state::backlog::Shape;
use fairq_state::fleet::WorkerRecord;
use fairq_state::jobs::task::{Shelf, TaskRecord};
use fairq_state::jobs::{Fate, Job, JobRecord, Lists, RECORD_BYTES};
use fairq_state::schedules::Schedule;
use fairq_state::timers::Timer;
use serde::de::DeserializeOwned;

use self::repair::{Broken, Repairs};
use crate::Cluster;
use crate::lifecycle::{Context, allocation, configure, waiting};
use crate::suspects::{Crash, Suspect, Suspects};

/// Takes the stored records, in the order of its methods.
pub struct Loader {
    cluster: Cluster,
    repairs: Repairs,
    bookings: BTreeSet<Token>,
    /// The members of each job's long lists, until the job comes.
    lists: BTreeMap<JobId, Vec<Vec<u8>>>,
}

impl Loader {
    /// The fields of [`Table::State`] that [`Loader::new`] takes.
    pub const STATE: [&str; 5] = [names::META, names::CONFIG, names::RESTORED, names::SUSPECTS, names::ALERTS];

    /// Without its counters and its configuration a cluster can't be run safely, so damage to those is an error.
    /// `lineage` names the primary of a replicated store.
    pub fn new(
        epoch: u64,
        seed: u64,
        now: Millis,
        lineage: &str,
        [meta, config, restored, suspects, alerts]: [Option<&[u8]>; 5],
    ) -> Result<Self, String> {
        fn read<T: DeserializeOwned + Default>(name: &str, bytes: Option<&[u8]>) -> Result<T, String> {
            let record = bytes.map(serde_json::from_slice).transpose();
            record
                .map(Option::unwrap_or_default)
                .map_err(|error| format!("the stored {name} record is damaged: {error}"))
        }
        let mut meta: Meta = read(names::META, meta)?;
        let now = now.max(meta.now);
        if meta.follow(lineage, restored.is_some(), now) {
            tracing::warn!("Redis has a new primary or was restored, so job ids and event numbers skip forward");
        }
        let mut context = Context::new(epoch, seed, now, meta);
        configure::install(&mut context, read(names::CONFIG, config)?);
        context.state.accounts.set_alerts(read(names::ALERTS, alerts).unwrap_or_default());
        context.suspects = Suspects::read(suspects);
        context.suspects.forgive_old(now, context.journal.commit());
        // This also makes the first turn wait for a replica, so that no worker hears of an epoch that only a
        // replaced primary knows.
        context.journal.commit().delete(Table::State, names::RESTORED.into());
        Ok(Self {
            cluster: Cluster::around(context),
            repairs: Repairs::default(),
            bookings: BTreeSet::new(),
            lists: BTreeMap::new(),
        })
    }

    pub fn account(&mut self, user: &str, stored: StoredAccount) {
        let state = &mut self.cluster.context.state;
        state.accounts.restore(user, stored, &state.config);
    }

    /// The UTC days since 1970 whose totals a budget may count.
    pub fn budget_days(&self) -> RangeInclusive<u64> {
        let today = self.cluster.context.state.now / DAY_MS;
        today.saturating_sub(LONGEST_PERIOD_DAYS)..=today
    }

    /// Takes a user's total of one of those days.
    pub fn gpu_seconds(&mut self, user: &str, day: u64, seconds: f64) {
        let state = &mut self.cluster.context.state;
        if seconds > 0.0 {
            state.accounts.restore_gpu_hours(user, day, seconds / 3600.0, &state.config);
        }
    }

    /// Takes a token that the ledger holds.
    pub fn booking(&mut self, token: &str) {
        self.bookings.extend(u64::from_str_radix(token, 16).map(Token));
    }

    pub fn worker(&mut self, name: &str, bytes: &[u8]) {
        self.take_record(Table::Workers, name, format!("worker {name}"), bytes, |context, record: WorkerRecord| {
            let is_resting = record.failing.is_some() || !record.failing_cards.is_empty();
            let id = context.change_fleet(|fleet| fleet.restore(record));
            if is_resting {
                context.state.timers.set(context.state.now + FIRST_REST_MS, Timer::Worker(id));
            }
            Ok(())
        });
    }

    /// Takes a member of [`Set::Lists`].
    pub fn list_item(&mut self, member: &[u8]) {
        if let Some((id, item)) = split_number(member) {
            self.lists.entry(id).or_default().push(item.to_vec());
        }
    }

    /// Does the slow part of loading an unfinished job, which needs no cluster. `None` if its spec can't be read.
    /// Jobs that are prepared with the same `shapes` take less room.
    pub fn prepare(
        id: JobId,
        record: JobRecord,
        stored_spec: &[u8],
        shapes: &mut HashSet<Arc<Shape>>,
    ) -> Option<Box<Job>> {
        let mut job = Box::new(assemble(id, serde_json::from_slice(stored_spec).ok()?, record, stored_spec));
        if job.record.state == State::Pending {
            job.pack(shapes);
        }
        Some(job)
    }

    /// Takes a job of [`Loader::prepare`], or gives its id if it must come through [`Loader::job`].
    pub fn prepared_job(&mut self, job: Box<Job>) -> Result<(), JobId> {
        let id = job.id;
        if self.lists.contains_key(&id) || self.cluster.context.suspects.is_out(&Suspect::Job(id)) {
            return Err(id);
        }
        self.cluster.guard(Some(&Suspect::Job(id)), Suspect::Job, |Context { state, .. }| {
            state.jobs.restore(job, None);
            waiting::welcome(state, id);
        });
        Ok(())
    }

    /// Takes a job that the index lists as pending or running.
    pub fn job(&mut self, id: JobId, record: Option<&[u8]>, stored_spec: Option<&[u8]>) {
        let (repairs, members) = (&mut self.repairs, self.lists.remove(&id));
        self.cluster.guard(Some(&Suspect::Job(id)), Suspect::Job, |context| {
            let spec: Option<JobSpec> = repairs.read(context, &format!("the spec of job {id}"), stored_spec);
            let record: Option<JobRecord> = repairs.read(context, &format!("job {id}"), record);
            let lists = members.as_deref().map(Lists::read);
            if let Some((members, None)) = members.as_ref().zip(lists.as_ref()) {
                repairs.set_aside(
                    context,
                    &format!("the lists of job {id}"),
                    &members.join(&b'\n'),
                    "an item can't be read",
                );
            }
            if spec.is_none() {
                context.journal.commit().put(Table::Specs, id.to_string(), to_bytes(&JobSpec::default()));
            }
            let is_out = context.suspects.is_out(&Suspect::Job(id));
            match (spec, record) {
                (Some(spec), Some(record)) if !record.state.is_final() && !is_out && !matches!(lists, Some(None)) => {
                    let job = assemble(id, spec, record, stored_spec.unwrap_or_default());
                    context.state.jobs.restore(Box::new(job), lists.flatten());
                    waiting::welcome(&mut context.state, id);
                }
                (spec, record) => {
                    let record = record.unwrap_or_else(|| {
                        JobRecord::new(&spec.filter(|_| !is_out).unwrap_or_default(), context.state.now)
                    });
                    repairs.broken.insert(id, Broken { record, lists: lists.flatten(), is_out });
                }
            }
        });
    }

    /// Takes a member of [`Set::Tasks`] on [`Shelf::Tried`].
    pub fn tried_task(&mut self, member: &[u8]) {
        let Some((id, position, bytes)) = Shelf::split(member).filter(|(id, ..)| !self.repairs.broken.contains_key(id))
        else {
            return;
        };
        let context = &mut self.cluster.context;
        let record = TaskRecord::decode(bytes).and_then(|mut records| records.pop());
        if !record.is_some_and(|record| context.state.jobs.restore_tried(id, position, record)) {
            self.repairs.set_aside(
                context,
                &format!("task {position} of job {id}"),
                bytes,
                "it is not a task of an unfinished job",
            );
            context.journal.commit().clear(Set::Tasks, &Shelf::Tried.key(id, position));
        }
    }

    pub fn allocation(&mut self, token: &str, bytes: &[u8]) {
        self.take_record(
            Table::Allocations,
            token,
            format!("allocation {token}"),
            bytes,
            |Context { state, .. }, mut held: Allocation| {
                if !held.is_well_formed() || held.token.to_string() != token {
                    return Err("its token or its tasks make no sense");
                }
                let is_migrated = format_1::migrate(&mut held, bytes, &mut state.jobs);
                allocation::attach(state, &held);
                state.allocations.restore(held, is_migrated);
                Ok(())
            },
        );
    }

    /// Takes a field of [`Table::Schedules`], and that of [`Table::ScheduledJobs`].
    pub fn schedule(&mut self, key: &str, bytes: &[u8], jobs: Option<&[u8]>) {
        self.take_record(Table::Schedules, key, format!("schedule {key:?}"), bytes, |context, record| {
            let jobs = jobs.and_then(|jobs| serde_json::from_slice(jobs).ok()).ok_or("its jobs can't be read")?;
            context.state.schedules.restore(Schedule { record, jobs });
            Ok(())
        });
    }

    pub fn channel(&mut self, name: &str, bytes: &[u8]) {
        self.take_record(Table::Channels, name, format!("channel {name}"), bytes, |Context { state, .. }, line| {
            state.channels.restore(name, line);
            state.timers.set(state.now, Timer::Channels);
            Ok(())
        });
    }

    pub fn secret(&mut self, key: &str, bytes: &[u8]) {
        let name = format!("secret {}", key.replace('\n', "'s "));
        self.take_record(Table::Secrets, key, name, bytes, |Context { state, .. }, record| {
            state.secrets.restore(record);
            Ok(())
        });
    }

    pub fn reservation(&mut self, name: &str, bytes: &[u8]) {
        self.take_record(Table::Reservations, name, format!("reservation {name}"), bytes, |context, reservation| {
            context.state.reservations.restore(reservation);
            Ok(())
        });
    }

    /// Takes a member of [`Set::Receipts`].
    pub fn receipt(&mut self, member: &[u8]) {
        self.cluster.context.receipts.inherit(member);
    }

    /// The finished jobs that unfinished ones still wait for, as after a leader died between the two commits.
    pub fn finished_dependencies(&self) -> Vec<JobId> {
        let mut ids = self.cluster.context.state.jobs.finished_dependencies();
        ids.retain(|id| !self.repairs.broken.contains_key(id));
        ids
    }

    /// `record` is `None` if it is gone.
    pub fn finished_dependency(&mut self, id: JobId, record: Option<&JobRecord>) {
        self.cluster
            .context
            .state
            .jobs
            .restore_dependency(id, record.map_or(Fate { state: State::Failed, ..Fate::default() }, JobRecord::fate));
    }

    /// Gives the cluster, and a line for each thing that was set aside. Its first turn commits the repairs.
    pub fn finish(self) -> Result<(Cluster, Vec<String>), Box<Crash>> {
        let Self { mut cluster, repairs, bookings, lists } = self;
        // What is put on hold here must be stored before a plan can fail again.
        cluster.skips_plan = !cluster.context.suspects.all_out().is_empty();
        let report = cluster.guard(None, Suspect::Job, |context| {
            for (from, to) in lists.into_keys().map(Lists::range) {
                context.journal.commit().clearings.push((Set::Lists, from, to));
            }
            repairs.finish(context, &bookings)
        });
        cluster.take_crash().map_or_else(|| Ok((cluster, report.unwrap_or_default())), Err)
    }

    /// Restores a record, or else sets it aside and deletes it.
    fn take_record<T: DeserializeOwned>(
        &mut self,
        table: Table,
        field: &str,
        name: String,
        bytes: &[u8],
        restore: impl FnOnce(&mut Context, T) -> Result<(), &'static str>,
    ) {
        let (suspect, repairs) = (Suspect::Record(name.clone()), &mut self.repairs);
        self.cluster.guard(Some(&suspect), Suspect::Job, |context| {
            let restored = match serde_json::from_slice(bytes) {
                _ if context.suspects.is_out(&suspect) => Err("it made the scheduler fail several times".into()),
                Ok(record) => restore(context, record).map_err(String::from),
                Err(error) => Err(error.to_string()),
            };
            if let Err(cause) = restored {
                repairs.set_aside(context, &name, bytes, &cause);
                context.journal.commit().delete(table, field.into());
            }
        });
    }
}

/// Format 1 has neither a job's size nor its numbering.
fn assemble(id: JobId, spec: JobSpec, mut record: JobRecord, stored_spec: &[u8]) -> Job {
    if record.own_bytes == 0 {
        record.own_bytes = stored_spec.len() as u64 + RECORD_BYTES;
        record.numbering = JobRecord::numbering_of(&spec);
    }
    Job::stored(id, Arc::new(spec), record)
}
