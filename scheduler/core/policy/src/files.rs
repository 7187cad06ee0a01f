//! Who may use the file store, for what, and within which limits.

use std::collections::BTreeMap;

use fairq_common::config::Config;
use fairq_common::files::{Digest, Grant};
use fairq_common::spec::{Dependency, JobSpec};
use fairq_common::time::Millis;
use fairq_common::units::GIB;
use fairq_common::view::Condition;
use fairq_common::{JobId, Refusal, State};
use fairq_state::ClusterState;
use fairq_state::jobs::{JobRecord, Recalled};

use crate::Sender;
use crate::admission::{Candidate, invalid};

const QUOTA: u64 = 100 * GIB;
const MAX_UPLOAD: u64 = 10 * GIB;
const DELAY_MS: u64 = 3_600_000;

/// What a sender may do in the file store.
#[derive(Clone, Debug)]
pub struct Access {
    /// Whose files it reaches.
    pub user: String,
    pub quota: u64,
    pub max_upload: u64,
    pub delay_ms: u64,
    /// A worker's access is that of one task.
    pub task: Option<TaskAccess>,
}

#[derive(Clone, Debug)]
pub struct TaskAccess {
    pub job: JobId,
    /// With the id, this tells the job from one of a cluster that had the same store before.
    pub submitted_at: Millis,
    pub index: u64,
    pub attempt: u32,
    pub is_one_of_many: bool,
    /// A member that has no checkpoint of its own gets that of rank 0, if both name the same folder.
    pub may_take_rank_0s: bool,
    pub has_checkpoint: bool,
    pub snapshot: Option<Digest>,
    pub inputs: Vec<InputAccess>,
}

#[derive(Clone, Debug)]
pub struct InputAccess {
    pub folder: String,
    pub job: JobId,
    pub on: Condition,
}

pub fn no_store() -> Refusal {
    let message =
        "this cluster has no file store; an admin gives the schedulers one with `fairq scheduler --files DIR`";
    Refusal::new("no_store", message)
}

pub fn delay_ms(config: &Config) -> u64 {
    config.files_delay.map_or(DELAY_MS, |delay| delay.0)
}

pub fn access_of(config: &Config, user: &str) -> Access {
    let (quota, max_upload) =
        (config.settings_of(user).files_quota.unwrap_or(QUOTA), config.max_upload.map_or(MAX_UPLOAD, |size| size.0));
    Access { user: user.into(), quota, max_upload, delay_ms: delay_ms(config), task: None }
}

/// `named` is the request's `user`.
pub fn for_client(config: &Config, sender: &Sender, named: Option<&str>) -> Result<Access, Refusal> {
    Ok(access_of(config, sender.user(config, named)?))
}

/// A worker has a task's access only while it holds that task.
pub fn for_worker(state: &ClusterState, login: &str, grant: Grant) -> Result<Access, Refusal> {
    let access = || {
        let (allocation, job) = (state.allocations.get(grant.token)?, state.jobs.get(grant.job)?);
        state.fleet.find(&allocation.worker).filter(|worker| worker.record.login == login)?;
        let mut tasks = allocation.open_tasks().filter(|task| task.job == grant.job);
        let (position, spec) = (tasks.find(|task| job.spec.index_at(task.position) == grant.task)?.position, &job.spec);
        let condition = |id| spec.after.iter().find(|after| after.job == Dependency::Id(id)).map(|after| after.on);
        let inputs = spec.inputs.iter().filter_map(|input| match input.job {
            Dependency::Id(job) => {
                Some(InputAccess { folder: input.folder.clone(), job, on: condition(job).unwrap_or_default() })
            }
            Dependency::Key(_) | Dependency::Name(_) => None,
        });
        let task = TaskAccess {
            job: job.id,
            submitted_at: job.record.submitted_at,
            index: grant.task,
            attempt: job.attempt_at(position),
            is_one_of_many: spec.is_array() || spec.is_gang(),
            may_take_rank_0s: spec.is_gang()
                && spec.task_at(position).checkpoint_of(grant.task) == spec.task_at(0).checkpoint_of(0),
            has_checkpoint: !spec.task_at(position).checkpoint.is_empty(),
            snapshot: spec.task.files,
            inputs: inputs.collect(),
        };
        Some(Access { task: Some(task), ..access_of(&state.config, &job.record.user) })
    };
    access().ok_or_else(|| Refusal::new("forbidden", "the scheduler no longer has this task on this worker"))
}

/// Whether a retained job still needs its tasks' checkpoints. One that has succeeded can't be retried.
pub fn keeps_checkpoints(record: &JobRecord) -> bool {
    record.state != State::Succeeded
}

pub(crate) fn check_job(state: &ClusterState, spec: &JobSpec) -> Result<(), Refusal> {
    if spec.uses_store() && !state.facilities.has_file_store { Err(no_store()) } else { Ok(()) }
}

/// Each job in `inputs` must collect files, and be the same user's.
pub(crate) fn check_inputs(
    state: &ClusterState,
    recalled: &Recalled,
    candidates: &[Candidate],
) -> Result<(), (usize, Refusal)> {
    let specs = || candidates.iter().enumerate().filter_map(|(at, it)| Some((at, it.id, it.spec.as_ref()?)));
    if specs().all(|(.., spec)| spec.inputs.is_empty()) {
        return Ok(());
    }
    let collects = |spec: &JobSpec| spec.all_tasks().any(|task| !task.collect.is_empty());
    let new: BTreeMap<_, _> = specs().map(|(_, id, spec)| (id, (spec.user.as_deref(), collects(spec)))).collect();
    for (at, _, spec) in specs() {
        for input in &spec.inputs {
            let Dependency::Id(id) = input.job else { continue };
            let earlier =
                recalled.record(&state.jobs, id).map(|record| (Some(record.user.as_str()), record.collects()));
            let cause = match earlier.or(new.get(&id).copied()) {
                Some((Some(owner), _)) if spec.user.as_deref() != Some(owner) => {
                    format!("is {owner}'s, and files stay with their user")
                }
                Some((_, false)) => "has no `collect`, so it leaves no files".into(),
                _ => continue,
            };
            return Err((at, invalid("inputs", format!("inputs has {:?}, whose job {cause}", input.folder))));
        }
    }
    Ok(())
}
