//! The backlog as a projection works through it: each user's jobs of one shape, in order.

use std::cmp::Ordering;
use std::collections::{BTreeSet, btree_set};

use fairq_common::JobId;
use fairq_common::time::Millis;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{Shape, Start, Ticket};
use fairq_state::fleet::WorkerId;

use super::BLIND_MS;
use super::allowances::Allowances;
use crate::plan::order::{LONG_WAIT_MS, Tier};
use crate::{calendar, forecast};

/// Short tasks of a large array are taken together, up to this long and up to this part of the array.
const LUMP_MS: u64 = 60_000;
const LUMPS: u64 = 64;

pub(super) struct Line<'a> {
    pub user: UserId,
    /// `None` once all its jobs have started.
    pub head: Option<Head>,
    /// The workers that may have room for it. Others have none.
    pub room: BTreeSet<WorkerId>,
    tier: Tier,
    shape: &'a Shape,
    /// The shape at the projection's time, if that matters.
    timed: Option<Shape>,
    rest: btree_set::Iter<'a, Ticket>,
}

pub(super) struct Head {
    pub ticket: Ticket,
    tasks: u64,
    run_ms: Option<u64>,
    waiting_since: Millis,
    has_started: bool,
}

pub(super) struct Taken {
    pub job: JobId,
    pub is_first: bool,
    pub is_blind: bool,
}

impl<'a> Line<'a> {
    pub fn all(state: &'a ClusterState) -> Vec<Self> {
        let (mut lines, is_timed) = (Vec::new(), calendar::has_entries(state));
        for (id, waiting) in state.backlog.awake_shapes() {
            let (shape, Some(tier)) = (&*waiting.shape, Tier::of(&state.config, &waiting.shape.queue)) else {
                continue;
            };
            let open = if waiting.is_blocked && !shape.is_gang() { state.fleet.roomier() } else { state.fleet.open() };
            for (user, line) in state.backlog.awake_lines(id) {
                if lines.len() * (open.len() + super::STEPS_PER_PLACE) > super::STEPS {
                    // There would be no steps left to play it.
                    return Vec::new();
                }
                let (mut rest, timed) = (line.tickets.iter(), is_timed.then(|| shape.clone()));
                let head = rest.next().map(|ticket| Head::of(state, *ticket));
                lines.push(Self { user, head, room: open.clone(), tier, shape, timed, rest });
            }
        }
        lines
    }

    pub fn jobs(&self) -> usize {
        self.rest.len() + usize::from(self.head.is_some())
    }

    pub fn shape(&self) -> &Shape {
        self.timed.as_ref().unwrap_or(self.shape)
    }

    pub fn move_to(&mut self, now: Millis) {
        if let Some(shape) = &mut self.timed {
            shape.set_start(Start::At(now));
        }
    }

    /// How long the next placement lasts.
    pub fn run_ms(&self) -> u64 {
        self.head.as_ref().map_or(0, |head| head.run_ms.unwrap_or(BLIND_MS).max(1) * head.lump())
    }

    /// Takes the next placement out of the line.
    pub fn take(&mut self, state: &ClusterState, now: Millis) -> Option<Taken> {
        let head = self.head.as_mut()?;
        let taken = Taken { job: head.ticket.job, is_first: !head.has_started, is_blind: head.run_ms.is_none() };
        (head.tasks, head.has_started, head.waiting_since) = (head.tasks - head.lump(), true, now);
        if head.tasks == 0 {
            self.head = self.rest.next().map(|ticket| Head::of(state, *ticket));
        }
        Some(taken)
    }

    /// The line that is served first is the lesser.
    pub fn compare(&self, other: &Self, allowances: &Allowances, now: Millis) -> Ordering {
        let key = |line: &Self| {
            let head = line.head.as_ref();
            let aged = head.map(|head| head.waiting_since).filter(|since| since + LONG_WAIT_MS <= now);
            let turn = line.tier.is_fair.then(|| (aged.unwrap_or(Millis::MAX), allowances.score(line.user)));
            (line.tier, turn, head.map(|head| head.ticket))
        };
        key(self).partial_cmp(&key(other)).unwrap_or(Ordering::Equal)
    }
}

impl Head {
    fn of(state: &ClusterState, ticket: Ticket) -> Self {
        let job = &state.jobs[ticket.job];
        // The tasks beyond a `max_parallel` are left out.
        let tasks = if job.spec.is_gang() { 1 } else { job.ready_tasks().min(job.parallel_room()).max(1) };
        let run_ms = forecast::usual(state, job).into_iter().chain(job.record.time_limit_ms).min();
        Self { ticket, tasks, run_ms, waiting_since: job.waiting_since, has_started: false }
    }

    fn lump(&self) -> u64 {
        (LUMP_MS / self.run_ms.unwrap_or(BLIND_MS).max(1)).min(self.tasks / LUMPS).max(1)
    }
}
