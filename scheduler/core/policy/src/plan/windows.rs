//! Which lines of a crowded lane a plan looks at.
//!
//! The window holds a user's first lines that have any hope of starting. Hopeless lines are parked, and
//! the rest overflow. After room has come free, a sweep goes through both, a slice at a time, and wakes
//! those that could now start. So a user's backlog costs each plan a bounded amount, however large it is.

use std::collections::BTreeMap;

use fairq_common::time::Millis;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{Lane, LaneId, LanePlace, ShapeId, Standing, Sweep, WINDOW};

use super::order::Tier;
use crate::eligibility;
use crate::placement::{self, filters};

/// Every plan looks at this many parked lines, so that a capped user's jobs start in order.
const FIRST_PARKED: usize = 32;
const SWEEP_EVERY_MS: u64 = 20;
/// What one slice of a sweep may cost, in tries of a task on a worker.
const SWEEP_TRIES: usize = 32_000;
/// What looking at a line costs in that unit, before any worker is tried.
const TRIES_PER_LINE: usize = 16;

/// How the crowded lanes should change.
#[derive(Default)]
pub struct Review {
    pub moves: Vec<(ShapeId, UserId, Standing)>,
    pub sweeps: Vec<(LaneId, Sweep)>,
    pub has_swept: bool,
    /// When the next slice of a sweep is due.
    pub next_at: Option<Millis>,
}

/// What a round has found out about which shapes idle workers could hold.
#[derive(Default)]
pub struct Servable(pub BTreeMap<ShapeId, bool>);

impl Servable {
    fn known(&self, state: &ClusterState, id: ShapeId) -> Option<bool> {
        let stored = state.backlog[id].servable.filter(|(version, _)| *version == state.fleet.version());
        stored.map(|(_, is_servable)| is_servable).or_else(|| self.0.get(&id).copied())
    }

    pub(super) fn contains(&mut self, state: &ClusterState, id: ShapeId) -> bool {
        self.known(state, id)
            .unwrap_or_else(|| *self.0.entry(id).or_insert(placement::is_servable(state, &state.backlog[id].shape)))
    }
}

/// `None` if no lane is crowded.
pub(super) fn review(state: &ClusterState, servable: &mut Servable) -> Option<Review> {
    _ = state.backlog.crowded_lanes().next()?;
    let has_swept = state.now >= state.backlog.swept_at() + SWEEP_EVERY_MS;
    let mut review = Review { has_swept, ..Review::default() };
    for (id, lane) in state.backlog.crowded_lanes() {
        let mut reviewer = Reviewer { state, lane, user: id.0, servable, moves: &mut review.moves };
        reviewer.fill_window();
        let mut sweep = lane.sweep;
        if state.fleet.has_news() || state.backlog.has_freed_earmark() {
            sweep.passes = if sweep.after.is_some() { 2 } else { 1 };
        }
        if has_swept && sweep.passes > 0 {
            sweep = reviewer.sweep(sweep);
        }
        if sweep.passes > 0 {
            review.next_at = Some(if has_swept { state.now } else { state.backlog.swept_at() } + SWEEP_EVERY_MS);
        }
        review.sweeps.push((id.clone(), sweep));
    }
    Some(review)
}

struct Reviewer<'a> {
    state: &'a ClusterState,
    lane: &'a Lane,
    user: UserId,
    servable: &'a mut Servable,
    moves: &'a mut Vec<(ShapeId, UserId, Standing)>,
}

impl Reviewer<'_> {
    fn fill_window(&mut self) {
        let (lane, mut weight, mut last) = (self.lane, 0, None);
        for line in lane.lines(Standing::Awake).chain(lane.lines(Standing::Parked).take(FIRST_PARKED)) {
            if self.wake_or_park(line) {
                (weight, last) = (weight + self.state.backlog[line.shape].weight, last.max(Some(line.head)));
            }
        }
        for line in lane.lines(Standing::Overflow).take(WINDOW) {
            if weight >= WINDOW && Some(line.head) > last {
                break;
            }
            weight += if self.wake_or_park(line) { self.state.backlog[line.shape].weight } else { 0 };
        }
    }

    fn sweep(&mut self, sweep: Sweep) -> Sweep {
        let (state, mut tries, mut woken) = (self.state, 0, 0);
        for line in self.lane.asleep(sweep.after) {
            let waiting = &state.backlog[line.shape];
            let is_parked = line.standing == Standing::Parked;
            let workers =
                if is_parked && self.servable.known(state, line.shape).is_some() { 0 } else { state.fleet.count() };
            let has_room =
                || state.fleet.open().iter().any(|id| filters::has_room(state, &waiting.shape, &state.fleet[*id]));
            if (is_parked || has_room()) && self.wake_or_park(line) {
                woken += waiting.weight;
            }
            tries += TRIES_PER_LINE + workers * waiting.weight;
            if tries >= SWEEP_TRIES || woken >= WINDOW {
                return Sweep { after: Some(line), ..sweep };
            }
        }
        Sweep { after: None, passes: sweep.passes - 1 }
    }

    /// True if the line has any hope of starting, and so is awake now.
    fn wake_or_park(&mut self, line: LanePlace) -> bool {
        let (state, shape) = (self.state, &self.state.backlog[line.shape].shape);
        state.examine(Some(line.head.job));
        let has_hope = Tier::of(&state.config, &shape.queue).is_some()
            && !eligibility::is_barred(state, shape, self.user)
            && self.servable.contains(state, line.shape);
        let standing = if has_hope { Standing::Awake } else { Standing::Parked };
        self.moves.extend((standing != line.standing).then_some((line.shape, self.user, standing)));
        has_hope
    }
}
