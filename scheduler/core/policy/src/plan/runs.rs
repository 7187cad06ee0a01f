//! Short tasks travel in runs: one allocation, one message and one commit for many.
//!
//! A run starts at one task, and grows only while tasks of its kind have lately been short.

use std::hash::{DefaultHasher, Hash, Hasher};

use fairq_common::JobId;
use fairq_common::spec::{Demand, Program, TaskSpec};
use fairq_state::ClusterState;
use fairq_state::allocations::{Allocation, Ending};
use fairq_state::fleet::{Worker, WorkerId};
use fairq_state::jobs::Job;

use super::order::Pick;

const RUN_MICROS: u64 = 100_000;
const RUN_TASKS: u64 = 1000;
/// Each event of a followed job is a message of its own, and a turn waits for them.
const FOLLOWED_RUN_TASKS: u64 = 16;
const RUN_BYTES: usize = 1 << 20;
const GROWTH: u64 = 4;

/// The tasks of one allocation.
pub struct Run {
    pub kind: u64,
    /// Jobs, each with a range of positions.
    pub legs: Vec<(JobId, u64, u64)>,
}

impl Run {
    /// The next task of a job, alone.
    pub fn of_one(job: &Job) -> Self {
        let legs = job.ready_ranges(1).take(1).map(|range| (job.id, range.start, range.start + 1)).collect();
        Self { kind: kind_of(&job.record.user, &job.spec.task), legs }
    }
}

/// The next run from a line, starting with the picked job.
pub(super) fn next(state: &ClusterState, pick: Pick, worker: WorkerId) -> Run {
    let line = state.backlog.line(pick.shape, pick.user).expect("a picked job is in its line");
    let account = &state.accounts[pick.user];
    let kind = kind_of(&account.name, &state.jobs[pick.ticket.job].spec.task);
    let left = match account.paces.length(kind, state.now) {
        length if length == 1 || state.fleet[worker].is_in_doubt() => 1,
        length => {
            let places = places_for(state, &state.backlog[pick.shape].shape.demand);
            length.min(line.tasks.div_ceil(places.into()).min(RUN_TASKS.into()) as u64)
        }
    };
    // A function that takes batches gets whole ones, however long they take.
    let batch = state.jobs[pick.ticket.job].spec.batch.map_or(1, u64::from);
    let mut left = (left / batch).max(1) * batch;
    let (mut legs, mut bytes, mut previous) = (Vec::new(), 0, None::<&TaskSpec>);
    for ticket in line.tickets.range(pick.ticket..).take_while(|ticket| ticket.priority == pick.ticket.priority) {
        if left == 0 || bytes > RUN_BYTES {
            break;
        }
        let job = &state.jobs[ticket.job];
        let task = &*job.spec.task;
        let is_repeat = |other: &TaskSpec| !(other.is_served || task.is_served) && other.program == task.program;
        let is_like = || previous.is_none_or(is_repeat) || kind_of(&account.name, task) == kind;
        // If its worker is lost, any task of a run may have started.
        let is_loner = job.max_lost() == 0;
        if (is_loner && !legs.is_empty()) || !is_like() {
            break;
        }
        if is_loner || !job.record.following.is_empty() {
            left = left.min(if is_loner { 1 } else { FOLLOWED_RUN_TASKS.max(batch) });
        }
        for ready in job.ready_ranges(left) {
            let mut taken = ready.start..ready.end.min(ready.start + left);
            while taken.end - taken.start > 1 && bytes + job.spec.weight_of(taken.clone()) > RUN_BYTES {
                taken.end = taken.start.midpoint(taken.end);
                left = taken.end - taken.start;
            }
            left -= taken.end - taken.start;
            bytes += task.weight() + job.spec.weight_of(taken.clone());
            legs.push((job.id, taken.start, taken.end));
            if left == 0 || bytes > RUN_BYTES {
                break;
            }
        }
        previous = Some(task);
    }
    Run { kind, legs }
}

/// How long the next run of an allocation's kind may be, after these ends. `known` is how long it could be
/// so far, and `was_cut` is true if the worker has just handed back part of this one.
pub fn next_length(allocation: &Allocation, endings: &[Ending], known: u64, was_cut: bool) -> u64 {
    let micros: u64 = endings.iter().map(|ending| ending.outcome.micros).sum();
    let length = match (RUN_MICROS * endings.len() as u64).checked_div(micros) {
        _ if was_cut => u64::from(allocation.done).min(known / 2),
        _ if endings.is_empty() => known,
        by_time => by_time.unwrap_or(RUN_TASKS).min(known.max(u64::from(allocation.task_count()) * GROWTH)),
    };
    length.clamp(1, RUN_TASKS)
}

/// Tasks of one kind have the same user, program and request, so they tend to behave alike. Those of a served
/// function can also share a process.
pub(super) fn kind_of(user: &str, task: &TaskSpec) -> u64 {
    let mut hasher = DefaultHasher::new();
    match &task.program {
        whole if task.is_served => (whole, task.files, &task.env, &task.cwd, &task.secrets).hash(&mut hasher),
        Program::Shell(command) => command.split_whitespace().next().hash(&mut hasher),
        Program::Argv(argv) => argv.first().hash(&mut hasher),
        whole => whole.hash(&mut hasher),
    }
    (user, &task.image, &task.demand).hash(&mut hasher);
    hasher.finish()
}

/// Roughly how many tasks of a demand the cluster could run at once. Waiting tasks are split
/// among that many runs, so that no worker takes tasks that an idle one could start.
fn places_for(state: &ClusterState, demand: &Demand) -> u64 {
    let places = |worker: &Worker| {
        let (offer, by_cores) = (&worker.record.offer, worker.record.offer.cpus / demand.cpus());
        let per_card = |memory: u64| demand.gpu_memory.map_or(1, |part| memory / part);
        let by_cards =
            offer.cards.iter().map(|card| per_card(card.memory)).sum::<u64>().checked_div(demand.gpus.into());
        by_cards.map_or(by_cores, |by_cards| by_cards.min(by_cores))
    };
    state.fleet.iter().filter(|(_, worker)| worker.takes_work()).map(|(_, worker)| places(worker)).sum::<u64>().max(1)
}
