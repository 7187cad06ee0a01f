//! Accepts or refuses submissions. A list is checked whole before any of it is admitted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use fairq_common::config::{JobDefaults, Queue};
use fairq_common::json::to_bytes;
use fairq_common::spec::{DEFAULT_QUEUE, Dependency, JobSpec, Reply, Submission};
use fairq_common::{JobId, Refusal, State, Timestamp, text, units, view};

use super::receipts::Delivery;
use super::{Job, JobRecord, dependencies};
use crate::store::{KeyRecord, Set, Table, key_field};
use crate::{Cluster, Sender};

const REJECTED_KEPT: u64 = 1000;
const WARNINGS: usize = 10;

/// What must be fetched from the store before submissions can be judged.
#[derive(Clone, Debug, Default)]
pub struct Lookups {
    /// Fields of [`Table::Keys`]. The jobs that they name are needed too.
    pub keys: BTreeSet<String>,
    pub jobs: BTreeSet<JobId>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Admission {
    pub ids: Vec<JobId>,
    pub is_list: bool,
    /// The ids that repeat an earlier job.
    pub duplicates: Vec<JobId>,
    pub warnings: Vec<String>,
    /// False if every job asked only for its end.
    pub wants_acceptance: bool,
    /// Repeated jobs that are final, and whose end the caller asked for.
    pub finished: Vec<(JobId, Reply)>,
}

/// A job that has passed its checks.
pub(crate) struct Candidate {
    pub id: JobId,
    /// `None` if it repeats an earlier job.
    pub spec: Option<JobSpec>,
    fingerprint: Option<String>,
    pub after: BTreeSet<JobId>,
    reply: Reply,
}

fn invalid(field: &str, message: String) -> Refusal {
    Refusal::new("invalid_job", message).at(field)
}

impl Cluster {
    pub fn note_lookups(&self, submission: &Submission, sender: &Sender, lookups: &mut Lookups) {
        for (spec, _) in submission.jobs.iter().filter(|(spec, _)| spec.key.is_some() || !spec.after.is_empty()) {
            // A config that is applied in this turn can change who may be named, but not the name.
            let Ok(user) = sender.user(&Default::default(), spec.user.as_deref()) else { continue };
            lookups.keys.extend(spec.key.iter().map(|key| key_field(user, key)));
            for dependency in &spec.after {
                match dependency {
                    Dependency::Key(key) => lookups.keys.insert(key_field(user, key)),
                    Dependency::Id(id) => !self.jobs.contains_key(id) && lookups.jobs.insert(*id),
                };
            }
        }
    }

    /// Hands over a key that was fetched for this turn.
    pub fn recall_key(&mut self, field: String, record: KeyRecord) {
        self.changes.keys.insert(field, record);
    }

    /// Hands over a finished job that was fetched for this turn.
    pub fn recall_job(&mut self, id: JobId, record: &JobRecord) {
        self.changes.finished.insert(id, (record.user.clone(), record.state));
    }

    pub fn submit(
        &mut self,
        submission: Submission,
        sender: &Sender,
        delivery: Option<&Delivery>,
    ) -> Result<Admission, Refusal> {
        let mut admission = Admission { is_list: submission.is_list, ..Admission::default() };
        let candidates = match delivery.and_then(|delivery| self.receipts.find(delivery)) {
            Some(ids) => {
                ids.iter().zip(&submission.jobs).map(|(id, (_, reply))| Candidate::repeat(*id, *reply)).collect()
            }
            None => self.check_submission(submission, sender)?,
        };
        let mut warned = Default::default();
        let mut doomed = Vec::new();
        for Candidate { id, spec, fingerprint, after, reply } in candidates {
            admission.ids.push(id);
            admission.wants_acceptance |= reply != Reply::Finished;
            match spec {
                Some(spec) => {
                    doomed.extend(self.admit(id, spec, fingerprint, after).map(|cause| (id, cause)));
                    if sender.caller.is_some() && admission.warnings.len() < WARNINGS {
                        admission.warnings.extend(self.warning(&self.jobs[&id], &mut warned));
                    }
                }
                None => admission.duplicates.push(id),
            }
            if let Some(caller) = sender.caller.as_ref().filter(|_| reply != Reply::Accepted)
                && !self.subscribe(id, caller, reply)
            {
                admission.finished.push((id, reply));
            }
        }
        for (id, (dependency, state)) in doomed {
            self.cancel_job(id, dependencies::failure(dependency, state));
        }
        if let Some(delivery) = delivery.filter(|_| admission.duplicates.len() < admission.ids.len()) {
            self.keep_receipt(delivery, &admission.ids);
        }
        Ok(admission)
    }

    /// Keeps a refused submission, for `fairq jobs --rejected`.
    pub fn reject(&mut self, sender: &Sender, error: &Refusal, body: &[u8]) {
        let rejected = view::Rejected {
            time: Timestamp(self.now),
            user: sender.login.clone(),
            error: error.clone(),
            size: body.len() as u64,
            body: fairq_common::spec::redacted(body),
        };
        self.meta.rejected += 1;
        self.changes.commit.append(Set::Rejected, self.meta.rejected, REJECTED_KEPT, &to_bytes(&rejected));
    }

    /// How many submissions the cluster has ever refused.
    pub fn rejected_count(&self) -> u64 {
        self.meta.rejected
    }

    pub(crate) fn check_submission(&self, submission: Submission, sender: &Sender) -> Result<Vec<Candidate>, Refusal> {
        let place = |at: usize| submission.is_list.then_some(at);
        let mut candidates = Vec::with_capacity(submission.jobs.len());
        let mut keys = HashMap::new();
        let mut added: BTreeMap<String, u64> = BTreeMap::new();
        let mut next_id = self.meta.last_job + 1;
        for (at, (spec, reply)) in submission.jobs.into_iter().enumerate() {
            let candidate = self
                .check_job(next_id, spec, reply, sender, &mut keys)
                .map_err(|refusal| refusal.in_list(place(at)))?;
            if let Some(user) = candidate.spec.as_ref().and_then(|spec| spec.user.as_ref()) {
                next_id += 1;
                *added.entry(user.clone()).or_default() += 1;
            }
            candidates.push(candidate);
        }
        for (at, candidate) in candidates.iter_mut().enumerate() {
            let Some(spec) = &candidate.spec else { continue };
            let after = spec.after.iter().map(|dependency| self.resolve(dependency, spec, sender, &keys));
            candidate.after = after.collect::<Result<_, _>>().map_err(|refusal| refusal.in_list(place(at)))?;
        }
        check_cycles(&candidates)?;
        added.iter().try_for_each(|(user, jobs)| self.check_pending_cap(user, *jobs))?;
        Ok(candidates)
    }

    fn check_job(
        &self,
        id: JobId,
        mut spec: JobSpec,
        reply: Reply,
        sender: &Sender,
        keys: &mut HashMap<String, KeyRecord>,
    ) -> Result<Candidate, Refusal> {
        let user = sender.user(&self.config, spec.user.as_deref())?.to_owned();
        spec.user = Some(user.clone());
        let mut fingerprint = None;
        if let Some(key) = &spec.key {
            let (field, own) = (key_field(&user, key), spec.fingerprint());
            match keys.get(&field).or_else(|| self.changes.keys.get(&field)) {
                Some(first) if spec.has_fingerprint(&first.fingerprint) => {
                    return Ok(Candidate::repeat(first.job, reply));
                }
                Some(first) => {
                    let owner = if first.job > self.meta.last_job {
                        "an earlier job of this list".into()
                    } else {
                        format!("job {}", first.job)
                    };
                    let message = format!("key {key:?} belongs to {owner}, which differs from this one");
                    return Err(Refusal::new("key_conflict", message).at("key"));
                }
                None => keys.insert(field, KeyRecord { job: id, fingerprint: own.clone() }),
            };
            fingerprint = Some(own);
        }
        let name = spec.queue.clone().unwrap_or_else(|| DEFAULT_QUEUE.into());
        let queue = self
            .queue(&name)
            .map_err(|refusal| invalid("queue", refusal.message))
            .and(self.open_queue(&name, &user))?;
        apply_defaults(&mut spec, &queue.defaults);
        spec.time_limit_ms =
            limit_in(&name, queue, spec.time_limit_ms).map_err(|message| invalid("time_limit", message))?;
        Ok(Candidate { id, spec: Some(spec), fingerprint, after: BTreeSet::new(), reply })
    }

    /// A queue that `user` may use.
    pub(crate) fn open_queue(&self, name: &str, user: &str) -> Result<&Queue, Refusal> {
        let queue = self.queue(name)?;
        if !queue.users.0.is_empty() && !self.config.lists_user(&queue.users, user) {
            let message = format!("queue {name:?} is only for {}, and not for {user}", queue.users.0.join(", "));
            return Err(Refusal::new("forbidden", message).at("queue"));
        }
        Ok(queue)
    }

    pub(crate) fn queue(&self, name: &str) -> Result<&Queue, Refusal> {
        self.config.queues.get(name).ok_or_else(|| {
            let known: Vec<&str> = self.config.queues.keys().map(String::as_str).collect();
            Refusal::new("not_found", format!("there is no queue {name:?}; the queues are {}", known.join(", ")))
                .at("queue")
        })
    }

    fn resolve(
        &self,
        dependency: &Dependency,
        spec: &JobSpec,
        sender: &Sender,
        keys: &HashMap<String, KeyRecord>,
    ) -> Result<JobId, Refusal> {
        let user = spec.user.as_deref().unwrap_or_default();
        match dependency {
            Dependency::Key(key) => {
                let field = key_field(user, key);
                let found = keys.get(&field).or_else(|| self.changes.keys.get(&field));
                found.map(|record| record.job).ok_or_else(|| {
                    invalid("after", format!("after names the key {key:?}, and {user} has no job with it"))
                })
            }
            Dependency::Id(id) => {
                let (owner, _) = self
                    .owner_and_state(*id)
                    .ok_or_else(|| invalid("after", format!("after names job {id}, which doesn't exist")))?;
                sender.check_owner(&self.config, owner).map(|()| *id).map_err(|refusal| refusal.at("after"))
            }
        }
    }

    /// Of a job that is in memory or was fetched for this turn.
    pub(crate) fn owner_and_state(&self, id: JobId) -> Option<(&str, State)> {
        let live = self.jobs.get(&id).map(|job| (job.record.user.as_str(), job.record.state));
        live.or_else(|| self.changes.finished.get(&id).map(|(user, state)| (user.as_str(), *state)))
    }

    pub(super) fn check_pending_cap(&self, user: &str, added: u64) -> Result<(), Refusal> {
        let cap = self.config.users.get(user).and_then(|user| user.max_pending).or(self.config.max_pending);
        let pending = self.accounts.find(user).map_or(0, |account| account.jobs[0]);
        match cap.filter(|cap| pending + added > cap.0) {
            Some(cap) => Err(Refusal::new(
                if added > cap.0 { "invalid_job" } else { "busy" },
                format!(
                    "{user} has {} pending, and {added} more would pass max_pending, which is {}",
                    text::count(pending, "job"),
                    cap.0
                ),
            )),
            None => Ok(()),
        }
    }

    /// Gives a dependency that has already ended badly, if there is one.
    fn admit(
        &mut self,
        id: JobId,
        spec: JobSpec,
        fingerprint: Option<String>,
        mut after: BTreeSet<JobId>,
    ) -> Option<(JobId, State)> {
        let state_of = |id: &JobId| self.owner_and_state(*id).map_or(State::Pending, |(_, state)| state);
        after.retain(|dependency| state_of(dependency) != State::Succeeded);
        let failed =
            after.iter().map(|dependency| (*dependency, state_of(dependency))).find(|(_, state)| state.is_final());
        let record =
            JobRecord { after, is_verified: self.config.require_identity.0, ..JobRecord::new(&spec, self.now) };
        self.meta.last_job = id;
        self.changes.commit.put(Table::Specs, id.to_string(), to_bytes(&spec));
        if let Some((key, fingerprint)) = spec.key.as_ref().zip(fingerprint) {
            let (field, key_record) = (key_field(&record.user, key), KeyRecord { job: id, fingerprint });
            self.changes.commit.put(Table::Keys, field.clone(), to_bytes(&key_record));
            self.changes.keys.insert(field, key_record);
        }
        let mut job = Job::stored(id, Arc::new(spec), record);
        job.indexed = None;
        job.record.counts = job.count_tasks();
        self.adopt(job);
        self.announce_arrival(id, "job.submitted");
        self.touch(id);
        failed
    }
}

impl Candidate {
    fn repeat(id: JobId, reply: Reply) -> Self {
        Self { id, spec: None, fingerprint: None, after: BTreeSet::new(), reply }
    }
}

/// A job's time limit in a queue: the one it asks for, or the queue's longest.
pub(crate) fn limit_in(name: &str, queue: &Queue, asked: Option<u64>) -> Result<Option<u64>, String> {
    match (asked, queue.max_time.map(|most| most.0)) {
        (Some(asked), Some(most)) if asked > most => Err(format!(
            "time_limit is {}, and queue {name:?} allows {}",
            units::exact_duration(asked),
            units::exact_duration(most)
        )),
        (asked, most) => Ok(asked.or(most)),
    }
}

fn apply_defaults(spec: &mut JobSpec, defaults: &JobDefaults) {
    if *defaults == JobDefaults::default() {
        return;
    }
    let variables = defaults.env.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect();
    spec.fill_tasks(defaults.cpus.map(|cpus| cpus.0), defaults.memory.map(|size| size.0), &variables);
    spec.priority = spec.priority.or(defaults.priority.map(|priority| priority.0));
    spec.time_limit_ms = spec.time_limit_ms.or(defaults.time_limit.map(|limit| limit.0));
    spec.grace_ms = spec.grace_ms.or(defaults.grace.map(|grace| grace.0));
    spec.retries = spec.retries.or(defaults.retries.map(|count| count.0 as u32));
    spec.max_lost = spec.max_lost.or(defaults.max_lost.map(|count| count.0 as u32));
}

/// Older jobs can't wait for these, so a cycle lies wholly within the list.
fn check_cycles(candidates: &[Candidate]) -> Result<(), Refusal> {
    let waiting: BTreeMap<JobId, &Candidate> = candidates
        .iter()
        .filter(|candidate| !candidate.after.is_empty())
        .map(|candidate| (candidate.id, candidate))
        .collect();
    let mut cleared = BTreeSet::new();
    for start in waiting.values() {
        let mut path = vec![(start.id, start.after.iter())];
        let mut on_path = BTreeSet::from([start.id]);
        while let Some((id, rest)) = path.last_mut() {
            match rest.find(|next| waiting.contains_key(next) && !cleared.contains(*next)) {
                Some(next) if on_path.insert(*next) => path.push((*next, waiting[next].after.iter())),
                Some(next) => {
                    let cycle = path.iter().map(|(id, _)| *id).skip_while(|id| id != next).chain([*next]);
                    let key = |id| waiting[&id].spec.as_ref().and_then(|spec| spec.key.as_deref()).unwrap_or_default();
                    let names: Vec<String> = cycle.map(|id| format!("{:?}", key(id))).collect();
                    return Err(invalid(
                        "after",
                        format!("after makes a cycle: {}", text::shorten(&names.join(" after "), 1000)),
                    ));
                }
                None => {
                    cleared.insert(*id);
                    on_path.remove(id);
                    path.pop();
                }
            }
        }
    }
    Ok(())
}
