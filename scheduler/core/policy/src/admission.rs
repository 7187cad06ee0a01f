//! Which submissions are accepted. A list is checked whole before any of it is admitted.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fairq_common::spec::{After, DEFAULT_QUEUE, Dependency, JobSpec, Reply, Submission};
use fairq_common::view::Condition;
use fairq_common::{JobId, Refusal, limits, text, units};
use fairq_state::ClusterState;
use fairq_state::backlog::Shape;
use fairq_state::jobs::{JobRecord, KeyRecord, Recalled};
use fairq_state::stored::key_field;

use crate::{Sender, calendar, files, notifications, pipelines, queues, secrets, store_room};

/// What must be fetched from the store before submissions can be judged.
#[derive(Clone, Debug, Default)]
pub struct Lookups {
    /// By [`key_field`]. The jobs that they name are needed too.
    pub keys: BTreeSet<String>,
    pub jobs: BTreeSet<JobId>,
}

/// A job that has passed its checks.
pub struct Candidate {
    pub id: JobId,
    /// `None` if it repeats an earlier job.
    pub spec: Option<JobSpec>,
    /// It has one if it has a key.
    pub fingerprint: Option<String>,
    pub after: BTreeMap<JobId, Condition>,
    pub pipeline: Option<[JobId; 2]>,
    pub reply: Reply,
}

struct Checker<'a> {
    state: &'a ClusterState,
    recalled: &'a Recalled,
    sender: &'a Sender,
    /// The keys of the list's earlier jobs.
    keys: HashMap<String, KeyRecord>,
}

impl Lookups {
    pub fn add(&mut self, state: &ClusterState, submission: &Submission, sender: &Sender) {
        for (spec, _) in
            submission.jobs.iter().filter(|(spec, _)| spec.key.is_some() || spec.dependencies().next().is_some())
        {
            // A configuration that is applied in this turn can change which of the names counts.
            for user in BTreeSet::from([false, true].map(|is_checked| sender.name(is_checked, spec.user.as_deref()))) {
                self.keys.extend(spec.key.iter().map(|key| key_field(user, key)));
                for dependency in spec.dependencies() {
                    match dependency {
                        Dependency::Key(key) => _ = self.keys.insert(key_field(user, key)),
                        Dependency::Id(id) if state.jobs.get(*id).is_none() => {
                            self.jobs.insert(*id);
                            self.keys.insert(key_field(user, &id.to_string()));
                        }
                        Dependency::Id(_) | Dependency::Name(_) => {}
                    }
                }
            }
        }
    }
}

impl Candidate {
    pub fn repeat(id: JobId, reply: Reply) -> Self {
        Self { id, spec: None, fingerprint: None, after: BTreeMap::new(), pipeline: None, reply }
    }
}

pub fn check(
    state: &ClusterState,
    recalled: &Recalled,
    submission: Submission,
    sender: &Sender,
) -> Result<Vec<Candidate>, Refusal> {
    check_copies(state, &submission)?;
    let (names, place) = (pipelines::Names::of(&submission), |at: usize| submission.is_list.then_some(at));
    let mut checker = Checker { state, recalled, sender, keys: HashMap::new() };
    let mut candidates = Vec::with_capacity(submission.jobs.len());
    let mut added: BTreeMap<String, u64> = BTreeMap::new();
    let mut next_id = state.jobs.totals().last_id + 1;
    for (at, (spec, reply)) in submission.jobs.into_iter().enumerate() {
        let candidate = checker.check_job(next_id, spec, reply).map_err(|refusal| refusal.in_list(place(at)))?;
        if let Some(user) = candidate.spec.as_ref().and_then(|spec| spec.user.as_ref()) {
            next_id += 1;
            *added.entry(user.clone()).or_default() += 1;
        }
        candidates.push(candidate);
    }
    let ids = Vec::from_iter(candidates.iter().map(|candidate| candidate.id));
    for (at, candidate) in candidates.iter_mut().enumerate() {
        let Some(spec) = &mut candidate.spec else { continue };
        let after = checker.resolve_all(spec, |name| Ok(ids[names.find(name)?]));
        candidate.after = after.map_err(|refusal| refusal.in_list(place(at)))?;
    }
    pipelines::check_cycles(&candidates)?;
    files::check_inputs(state, recalled, &candidates).map_err(|(at, refusal)| refusal.in_list(place(at)))?;
    pipelines::check_pairs(state, recalled, &candidates).map_err(|(at, refusal)| refusal.in_list(place(at)))?;
    let pipeline = pipelines::span(&candidates);
    candidates.iter_mut().for_each(|candidate| candidate.pipeline = pipeline);
    for (user, jobs) in &added {
        check_pending_cap(state, user, *jobs)?;
        // A sender who can't be told has been made to wait instead, before the message came here.
        if sender.caller.is_some() {
            store_room::check_user(state, user)?;
        }
    }
    Ok(candidates)
}

/// Whether one of a submission's users would be refused for filling Redis.
pub fn must_wait_for_room(state: &ClusterState, submission: &Submission, sender: &Sender) -> bool {
    let mut users =
        submission.jobs.iter().filter_map(|(spec, _)| sender.user(&state.config, spec.user.as_deref()).ok());
    state.store.result_cap.is_some() && users.any(|user| store_room::check_user(state, user).is_err())
}

impl Checker<'_> {
    fn key(&self, field: &str) -> Option<&KeyRecord> {
        self.keys.get(field).or_else(|| self.recalled.keys.get(field))
    }

    fn check_job(&mut self, id: JobId, mut spec: JobSpec, reply: Reply) -> Result<Candidate, Refusal> {
        let config = &self.state.config;
        let user = self.sender.user(config, spec.user.as_deref())?.to_owned();
        spec.user = Some(user.clone());
        let mut fingerprint = None;
        if let Some(key) = &spec.key {
            let field = key_field(&user, key);
            match self.key(&field) {
                Some(first) if spec.has_fingerprint(&first.fingerprint) => {
                    return Ok(Candidate::repeat(first.job, reply));
                }
                Some(first) => {
                    let is_new = first.job > self.state.jobs.totals().last_id;
                    let owner =
                        if is_new { "an earlier job of this list".into() } else { format!("job {}", first.job) };
                    let message = format!("key {key:?} belongs to {owner}, which differs from this one");
                    return Err(Refusal::new("key_conflict", message).at("key"));
                }
                None => {
                    let own = fingerprint.insert(spec.fingerprint()).clone();
                    self.keys.insert(field, KeyRecord { job: id, fingerprint: own });
                }
            }
        }
        let name = spec.queue.clone().unwrap_or_else(|| DEFAULT_QUEUE.into());
        queues::named(config, &name).map_err(|refusal| invalid("queue", refusal.message))?;
        let queue = queues::open_to(config, &name, &user)?;
        check_constraints(&name, &spec)?;
        notifications::check(config, &spec, &user)?;
        files::check_job(self.state, &spec)?;
        calendar::reserving::check_job(self.state, &spec, &user)?;
        secrets::check_job(self.state, &spec, &user)?;
        queues::fill_in(&mut spec, &name, queue).map_err(|message| invalid("time_limit", message))?;
        Ok(Candidate { id, spec: Some(spec), fingerprint, after: BTreeMap::new(), pipeline: None, reply })
    }

    /// Puts ids into the spec where only they can say later what was meant.
    fn resolve_all(
        &self,
        spec: &mut JobSpec,
        named: impl Fn(&str) -> Result<JobId, Refusal>,
    ) -> Result<BTreeMap<JobId, Condition>, Refusal> {
        let (user, mut all) = (spec.user.as_deref().unwrap_or_default(), BTreeMap::new());
        for after in &mut spec.after {
            let id = self.resolve(&after.job, user, &named)?;
            if after.on != Condition::Success || matches!(after.job, Dependency::Name(_)) {
                after.job = Dependency::Id(id);
            }
            if let Some(other) = all.insert(id, after.on).filter(|other| *other != after.on) {
                return Err(invalid("after", format!("after names one job with both {other} and {}", after.on)));
            }
        }
        for input in &mut spec.inputs {
            let id = self.resolve(&input.job, user, &named).map_err(|refusal| {
                match refusal.message.strip_prefix("after") {
                    Some(rest) => invalid("inputs", format!("inputs{rest}")),
                    None => refusal.at("inputs"),
                }
            })?;
            input.job = Dependency::Id(id);
            if all.get(&id) == Some(&Condition::Start) {
                return Err(invalid("inputs", "inputs names a job that after waits for only to start".into()));
            }
            all.entry(id)
                .or_insert_with(|| spec.after.push_mut(After { job: Dependency::Id(id), on: Condition::Success }).on);
        }
        Ok(all)
    }

    fn resolve(
        &self,
        dependency: &Dependency,
        user: &str,
        named: impl Fn(&str) -> Result<JobId, Refusal>,
    ) -> Result<JobId, Refusal> {
        match dependency {
            Dependency::Name(name) => named(name),
            Dependency::Key(key) => self.key(&key_field(user, key)).map(|record| record.job).ok_or_else(|| {
                let hint = if named(key).is_ok() {
                    format!("; for the job of this list, write {{\"name\": {key:?}}}")
                } else {
                    String::new()
                };
                invalid("after", format!("after names the key {key:?}, and {user} has no job with it{hint}"))
            }),
            Dependency::Id(id) => {
                let Some(JobRecord { user: owner, .. }) = self.recalled.record(&self.state.jobs, *id) else {
                    // A key such as a date looks like an id.
                    let keyed = self.key(&key_field(user, &id.to_string())).map(|record| record.job);
                    return keyed.ok_or_else(|| invalid("after", format!("after names job {id}, which doesn't exist")));
                };
                self.sender.check_owner(&self.state.config, owner).map(|()| *id).map_err(|refusal| refusal.at("after"))
            }
        }
    }
}

pub(crate) fn invalid(field: &str, message: String) -> Refusal {
    Refusal::new("invalid_job", message).at(field)
}

/// Each job of a list gets its own copy of its queue's variables.
fn check_copies(state: &ClusterState, submission: &Submission) -> Result<(), Refusal> {
    let mut sizes: BTreeMap<&str, usize> = BTreeMap::new();
    let mut bytes = 0;
    for name in submission.jobs.iter().map(|(spec, _)| spec.queue.as_deref().unwrap_or(DEFAULT_QUEUE)) {
        let Some(queue) = state.config.queues.get(name).filter(|queue| !queue.defaults.env.is_empty()) else {
            continue;
        };
        bytes += *sizes
            .entry(name)
            .or_insert_with(|| queue.defaults.env.iter().map(|(name, value)| name.len() + value.0.len()).sum());
    }
    if bytes <= limits::COPIED_BYTES {
        return Ok(());
    }
    let (size, most) = (units::size(bytes as u64), units::size(limits::COPIED_BYTES as u64));
    Err(Refusal::new(
        "too_large",
        format!(
            "the queue's default variables would add {size} to these jobs, and {most} is the most; send a shorter list"
        ),
    ))
}

/// Every plan matches a waiting job's hosts and labels against workers.
fn check_constraints(queue: &str, spec: &JobSpec) -> Result<(), Refusal> {
    let count = match spec.members() {
        [] => Shape::constraints_of(&spec.task.demand),
        _ => Shape::asked_by(queue, spec, Default::default())
            .parts()
            .map(|part| Shape::constraints_of(&part.demand))
            .sum(),
    };
    if count <= limits::CONSTRAINTS {
        return Ok(());
    }
    let message = format!(
        "it has {count} hosts, labels and resources, counted for each unlike member, and {} is the most; use a pattern or a host group",
        limits::CONSTRAINTS
    );
    Err(Refusal::new("too_large", message))
}

pub(crate) fn check_pending_cap(state: &ClusterState, user: &str, added: u64) -> Result<(), Refusal> {
    let cap = state.config.settings_of(user).max_pending;
    let pending = state.jobs.tally_of(user).pending;
    match cap.filter(|cap| pending + added > *cap) {
        Some(cap) => Err(Refusal::new(
            if added > cap { "invalid_job" } else { "busy" },
            format!(
                "{user} has {} pending, and {added} more would pass max_pending, which is {cap}",
                text::count(pending, "job"),
            ),
        )),
        None => Ok(()),
    }
}
