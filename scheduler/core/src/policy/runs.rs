//! Short tasks travel in runs: one allocation, one message and one commit for many.
//!
//! A run starts at one task, and grows only while tasks of its kind have lately been short.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use fairq_common::JobId;
use fairq_common::protocol::End;
use fairq_common::spec::{Program, TaskSpec};
use fairq_common::time::Millis;

use super::backlog::ShapeId;
use super::plan::Pick;
use crate::Cluster;
use crate::jobs::outcome::Ending;
use crate::workers::allocation::Allocation;
use crate::workers::{Worker, WorkerId};

const RUN_MICROS: u64 = 100_000;
const RUN_TASKS: u64 = 1000;
/// Each event of a followed job is a message of its own, and a turn waits for them.
const FOLLOWED_RUN_TASKS: u64 = 16;
const RUN_BYTES: usize = 1 << 20;
const GROWTH: u64 = 4;
/// What was learned of a kind is dropped after this long without news.
const PACE_MS: u64 = 10_000;

/// What one user's kinds of task have lately been like.
#[derive(Default)]
pub(crate) struct Paces(BTreeMap<u64, Pace>);

#[derive(Default)]
struct Pace {
    length: u64,
    at: Millis,
    /// Where and when one last succeeded.
    success: Option<(String, Millis)>,
}

/// Tasks of one kind have the same user, program and request, so they tend to behave alike.
pub(crate) fn kind_of(user: &str, task: &TaskSpec) -> u64 {
    let mut hasher = DefaultHasher::new();
    match &task.program {
        Program::Shell(command) => command.split_whitespace().next().hash(&mut hasher),
        Program::Argv(argv) => argv.first().hash(&mut hasher),
        whole => whole.hash(&mut hasher),
    }
    (user, &task.image, &task.demand).hash(&mut hasher);
    hasher.finish()
}

impl Cluster {
    /// Takes the next run from a line, starting with the picked job, and gives its kind and its legs.
    pub(super) fn take_run(&mut self, pick: Pick, worker: WorkerId) -> (u64, Vec<(JobId, u64, u64)>) {
        let Pick { user, shape, ticket: (priority, head) } = pick;
        let line = &self.backlog.shapes[&shape].lines[&user];

        let account = &self.accounts[user];
        let kind = kind_of(&account.name, &self.jobs[&head].spec.task);
        let pace = account
            .paces
            .0
            .get(&kind)
            .filter(|pace| pace.at + PACE_MS > self.now && !self.workers[worker].is_in_doubt());
        let mut left = match pace.map_or(1, |pace| pace.length) {
            1 => 1,
            length => length.min(line.tasks.div_ceil(self.places_for(shape).into()).min(RUN_TASKS.into()) as u64),
        };
        let (mut legs, mut bytes) = (Vec::new(), 0);
        let mut previous: Option<Arc<TaskSpec>> = None;
        for (_, id) in line.tickets.range(pick.ticket..).take_while(|ticket| ticket.0 == priority) {
            let Some(job) = self.jobs.get_mut(id).filter(|_| left > 0 && bytes <= RUN_BYTES) else { break };
            let task = job.spec.task.clone();
            let is_like = previous
                .is_none_or(|previous| previous.program == task.program || kind_of(&account.name, &task) == kind);
            // If its worker is lost, any task of a run may have started.
            let is_loner = job.max_lost() == 0;
            if !is_like || (is_loner && !legs.is_empty()) {
                break;
            }
            if is_loner || !job.record.following.is_empty() {
                left = left.min(if is_loner { 1 } else { FOLLOWED_RUN_TASKS });
            }
            while left > 0
                && bytes <= RUN_BYTES
                && let Some(mut taken) = job.take(left)
            {
                while taken.end - taken.start > 1 && bytes + job.spec.weight_of(taken.clone()) > RUN_BYTES {
                    let half = taken.start.midpoint(taken.end);
                    job.put_back(half..taken.end);
                    (taken.end, left) = (half, half - taken.start);
                }
                left -= taken.end - taken.start;
                bytes += task.weight() + job.spec.weight_of(taken.clone());
                legs.push((*id, taken.start, taken.end));
            }
            previous = Some(task);
        }
        (kind, legs)
    }

    /// Roughly how many tasks of a shape the cluster could run at once. Waiting tasks are split
    /// among that many runs, so that no worker takes tasks that an idle one could start.
    fn places_for(&self, shape: ShapeId) -> u64 {
        let demand = &self.backlog.shapes[&shape].shape.demand;
        let places = |worker: &Worker| {
            let (offer, by_cores) = (&worker.record.offer, worker.record.offer.cpus / demand.cpus());
            let per_card = |memory: u64| demand.gpu_memory.map_or(1, |part| memory / part);
            let by_cards =
                offer.cards.iter().map(|card| per_card(card.memory)).sum::<u64>().checked_div(demand.gpus.into());
            by_cards.map_or(by_cores, |by_cards| by_cards.min(by_cores))
        };
        self.workers
            .iter()
            .filter(|(_, worker)| worker.takes_work())
            .map(|(_, worker)| places(worker))
            .sum::<u64>()
            .max(1)
    }

    /// `was_cut` if the worker has just handed back part of the run.
    pub(crate) fn learn_pace(&mut self, allocation: &Allocation, endings: &[Ending], was_cut: bool) {
        let (now, user) = (self.now, self.accounts.id(&allocation.user, &self.config));
        let paces = &mut self.accounts[user].paces.0;
        if paces.len() > 64 {
            paces.retain(|_, pace| pace.at + PACE_MS > now);
        }
        let pace = paces.entry(allocation.kind).or_default();
        let micros: u64 = endings.iter().map(|ending| ending.outcome.micros).sum();
        let known = if pace.at + PACE_MS > now { pace.length } else { 1 };
        pace.length = match (RUN_MICROS * endings.len() as u64).checked_div(micros) {
            _ if was_cut => u64::from(allocation.done).min(known / 2),
            _ if endings.is_empty() => known,
            by_time => by_time.unwrap_or(RUN_TASKS).min(known.max(u64::from(allocation.len()) * GROWTH)),
        }
        .clamp(1, RUN_TASKS);
        pace.at = now;
        if endings.iter().any(|ending| ending.outcome.end == End::Succeeded) {
            pace.success = Some((allocation.worker.clone(), now));
        }
    }

    /// Where and when a task like this allocation's last succeeded.
    pub(crate) fn last_success(&self, like: &Allocation) -> Option<(&str, Millis)> {
        let (worker, at) = self.accounts.find(&like.user)?.paces.0.get(&like.kind)?.success.as_ref()?;
        Some((worker, *at))
    }
}
