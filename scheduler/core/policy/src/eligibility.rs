//! What keeps a job from starting, wherever it would go.

use fairq_common::config::Policy;
use fairq_common::reason::Code;
use fairq_common::view::Condition;
use fairq_common::{JobId, Reason, Timestamp, text, units};
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::Shape;
use fairq_state::jobs::Job;

use crate::{budgets, conditions, fair_share, store_room};

const DEPENDENCIES_NAMED: usize = 10;

/// Whether nothing about the job itself keeps a further task from starting.
pub fn may_start(state: &ClusterState, job: &Job) -> bool {
    let record = &job.record;
    job.ready_tasks() > 0
        && (job.spec.is_array()
            || (job.ready_tasks() == job.spec.task_count() && job.allocations.is_empty() && job.execs.is_empty()))
        && !record.hold
        && record.after.is_empty()
        && record.cancelling.is_empty()
        && record.verdict.is_none()
        && record.not_before.is_none_or(|at| at <= state.now)
        && job.parallel_room() > 0
        && !store_room::holds_back(state, job)
}

/// The reasons for a wait that lie in the job and its queue.
pub fn own_reasons(state: &ClusterState, job: &Job) -> Vec<Reason> {
    let record = &job.record;
    let mut reasons: Vec<Reason> = record.held_for.as_deref().into_iter().cloned().collect();
    let mut add = |code, message: String| reasons.push(Reason::new(code, message));
    if record.hold && record.held_for.is_none() {
        add(Code::Held, "it is on hold".into());
    }
    if store_room::holds_back(state, job) && job.ready_tasks() > 0 {
        let size = units::size(record.result_bytes);
        add(
            Code::StoreFull,
            format!(
                "Redis is nearly full, and its results take {size}; it goes on when there is room, as after a rise of maxmemory"
            ),
        );
    }
    for (_, on) in Condition::NAMED.into_iter().filter(|_| !record.after.is_empty()) {
        let mut awaited = record.after.iter().copied().filter(|id| job.condition_on(*id) == on).peekable();
        if awaited.peek().is_some() {
            add(Code::Dependency, format!("waiting for {} to {}", list_of_jobs(awaited), conditions::verb(on)));
        }
    }
    if !record.gated.is_empty() && job.ready_tasks() == 0 {
        add(Code::Dependency, format!("waiting for the same tasks of {} to succeed", list_of_jobs(record.paired())));
    }
    if let Some(at) = record.not_before.filter(|at| *at > state.now) {
        add(Code::NotBefore, format!("it may not start before {}", Timestamp(at)));
    }
    if let Some(task) = job.backing_off.first().map(|position| &job.tried[position]).filter(|_| job.ready_tasks() == 0)
    {
        let cause = task.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let wait = units::duration(task.not_before.unwrap_or(0).saturating_sub(state.now));
        add(Code::BackOff, format!("it is tried again in {wait}; attempt {} failed{cause}", task.attempts_made()));
    }
    if let Some(most) = job.spec.most_parallel().filter(|_| job.parallel_room() == 0 && job.ready_tasks() > 0) {
        add(Code::MaxParallel, format!("it already runs {}, which is its max_parallel", text::count(most, "task")));
    }
    if let Some(queue) = state.config.queues.get(&record.queue) {
        if queue.paused.0 {
            add(Code::QueuePaused, format!("queue {} is paused", record.queue));
        }
        if queue.policy == Policy::External {
            add(Code::External, format!("queue {} is external, and no program has placed the job", record.queue));
        }
    }
    reasons
}

fn list_of_jobs(mut ids: impl Iterator<Item = JobId>) -> String {
    let named = Vec::from_iter(ids.by_ref().take(DEPENDENCIES_NAMED).map(|id| id.to_string()));
    let more = Some(ids.count()).filter(|rest| *rest > 0).map(|rest| format!(" and {rest} more")).unwrap_or_default();
    format!("job{} {}{more}", if named.len() > 1 { "s" } else { "" }, named.join(", "))
}

/// Whether a cluster-wide resource, `max_gpus`, a spent budget or the lack of a port keeps this user's shape from starting.
pub fn is_barred(state: &ClusterState, shape: &Shape, user: UserId) -> bool {
    lacking_resource(state, &shape.demand.resources).is_some()
        || fair_share::broken_cap(&state.accounts, user, fair_share::least_gpus(state, shape)).is_some()
        || (shape.wants_cards() && budgets::of_user(state, user).any(|budget| budget.is_spent()))
        || (shape.is_gang() && !state.allocations.has_free_port())
}

/// A cluster-wide resource of which too little is free: its name, and how much is.
pub fn lacking_resource<'a>(
    state: &ClusterState,
    wanted: impl IntoIterator<Item = (&'a String, &'a u64)>,
) -> Option<(&'a str, u64)> {
    wanted.into_iter().find_map(|(name, amount)| {
        let free = state.resource(name).map(|resource| resource.total.saturating_sub(resource.allocated))?;
        (free < *amount).then_some((name.as_str(), free))
    })
}
