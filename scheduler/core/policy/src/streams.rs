//! Who gets a stream to a task, and for whom a task may speak.

use fairq_common::config::Config;
use fairq_common::files::Grant;
use fairq_common::protocol::{Capability, Incarnation, Token};
use fairq_common::streams::{GONE, Open, Target};
use fairq_common::{Refusal, limits};
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::fleet::Worker;
use fairq_state::jobs::Job;

use crate::Sender;

const MAX_SHELL_IDLE_MS: u64 = 2 * 3_600_000;

/// Where a stream's frames go.
#[derive(Clone, Debug)]
pub struct Route {
    pub token: Token,
    pub worker: Incarnation,
    /// The worker's broker account.
    pub login: String,
    /// The job's user.
    pub owner: String,
}

/// Gives `None` while the task has yet to get a worker.
pub fn route(state: &ClusterState, sender: &Sender, open: &Open) -> Result<Option<Route>, Refusal> {
    let not_running = || Refusal::new(GONE, format!("task {} of job {} is not running", open.task, open.job));
    let job = sender.own_job(state, open.job)?.ok_or_else(not_running)?;
    let Some(allocation) = allocation_of(state, job, open.task) else {
        let is_new = !open.resumes && !matches!(&open.to, Target::Console(greeting) if greeting.rejoins.is_some());
        let may_start = is_new && job.spec.task_count() == 1 && job.spec.position_of(open.task) == Some(0);
        return if may_start { Ok(None) } else { Err(not_running()) };
    };
    let worker = state.fleet.find(&allocation.worker).ok_or_else(not_running)?;
    check_worker(worker)?;
    let (login, owner) = (worker.record.login.clone(), job.record.user.clone());
    Ok(Some(Route { token: allocation.token, worker: worker.record.incarnation, login, owner }))
}

/// The allocation in which the task of this index, or the exec task, has yet to end.
pub fn allocation_of<'a>(state: &'a ClusterState, job: &Job, index: u64) -> Option<&'a Allocation> {
    let position = job.spec.position_of(index)?;
    let mut allocations =
        job.execs.get(&position).into_iter().chain(&job.allocations).map(|it| &state.allocations[*it]);
    allocations.find(|allocation| allocation.open_tasks().any(|task| (task.job, task.position) == (job.id, position)))
}

pub(crate) fn check_worker(worker: &Worker) -> Result<(), Refusal> {
    let message = || format!("{} runs a fairq that is too old for terminals, stdin and ports", worker.record.name);
    worker
        .record
        .offer
        .capabilities
        .contains(&Capability::Streams)
        .then_some(())
        .ok_or_else(|| Refusal::new("conflict", message()))
}

/// Whether one more stream may be opened, beside so many of the same job and of its user's jobs.
pub fn check_room(of_job: usize, of_user: usize) -> Result<(), Refusal> {
    let (whose, most) = match (of_job, of_user) {
        (limits::STREAMS_OF_A_JOB.., _) => ("a job", limits::STREAMS_OF_A_JOB),
        (_, limits::STREAMS_OF_A_USER..) => ("one user's jobs", limits::STREAMS_OF_A_USER),
        _ => return Ok(()),
    };
    Err(Refusal::new("busy", format!("{whose} may have {most} streams open at once")))
}

pub fn max_idle_ms(config: &Config, queue: &str) -> u64 {
    config.queues.get(queue).and_then(|queue| queue.max_shell_idle).map_or(MAX_SHELL_IDLE_MS, |time| time.0)
}

/// The user for whom a worker may speak, for as long as it holds this task.
pub fn user_of_task(state: &ClusterState, login: &str, grant: Grant) -> Result<String, Refusal> {
    let user = crate::files::for_worker(state, login, grant)?.user;
    // Anyone could have named any user then.
    if state.config.require_identity.0 && !state.jobs[grant.job].record.is_verified {
        return Err(Refusal::new(
            "forbidden",
            "this job was submitted before require_identity, so it speaks for nobody",
        ));
    }
    Ok(user)
}
