//! Starts what can start.
//!
//! Jobs start in order until one is blocked. That one gets the reservation, and the rest start only
//! where they won't delay it: first those that will be gone in time, shortest first, and then, in
//! order again, those that leave it its room.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::JobId;

use super::backlog::{Shape, ShapeId, Ticket, Waiting};
use super::fair_share::{self, UserId};
use super::fit;

use super::order::{Lineup, Tier};
use super::placement::{Draft, Place};
use crate::Cluster;
use crate::cluster::STEPS_PER_TURN;
use crate::workers::allocation::Allocation;
use crate::workers::{Worker, WorkerId};

/// How far into one user's jobs of one shape backfill looks for a short one.
const BACKFILL_DEPTH: usize = 16;

/// A job that may be started.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    pub user: UserId,
    pub shape: ShapeId,
    pub ticket: Ticket,
}

#[derive(PartialEq)]
enum Try {
    Started,
    /// Not for this user in this round.
    Barred,
    NoRoom,
}

struct Round {
    budget: usize,
    /// The shapes that fit somewhere, as far as is known.
    open: BTreeSet<ShapeId>,
    has_reserved: bool,
}

impl Cluster {
    pub(crate) fn plan(&mut self) {
        if !self.backlog.is_stirred() {
            return;
        }
        let mut round = Round { budget: STEPS_PER_TURN, open: BTreeSet::new(), has_reserved: false };
        let tiers = self.survey_shapes(&mut round.open);
        let tried = round.open.clone();
        for (tier, shapes) in &tiers {
            if !round.has_reserved {
                self.serve_in_order(*tier, shapes, &mut round);
            }
            if round.has_reserved {
                self.backfill(*tier, shapes, &mut round);
            }
        }
        // What still fits was held back by something else, and must look everywhere next time.
        for id in tried {
            let is_blocked = !round.open.contains(&id) || self.workers.open.is_empty();
            self.backlog.shapes.entry(id).and_modify(|waiting| waiting.is_blocked = is_blocked);
        }
        if round.budget > 0 {
            self.backlog.calm();
        }
        self.preempt();
    }

    /// The shapes that the planner serves, by tier. Those that fit somewhere are added to `open`,
    /// and the others are marked as blocked.
    fn survey_shapes(&mut self, open: &mut BTreeSet<ShapeId>) -> BTreeMap<Tier, Vec<ShapeId>> {
        let mut tiers: BTreeMap<Tier, Vec<ShapeId>> = BTreeMap::new();
        let mut verdicts = Vec::new();
        for (id, waiting) in &self.backlog.shapes {
            let shape = &waiting.shape;
            let Some(tier) =
                self.tier_of(&shape.queue).filter(|_| self.lacking_resource(&shape.demand.resources).is_none())
            else {
                // It misses the news of free room, so it must look everywhere next time.
                verdicts.extend(waiting.is_blocked.then_some((*id, false)));
                continue;
            };
            tiers.entry(tier).or_default().push(*id);
            if self.candidates(shape, waiting.is_blocked).next().is_some() {
                open.insert(*id);
            } else {
                verdicts.extend((!waiting.is_blocked).then_some((*id, true)));
            }
        }
        for (id, is_blocked) in verdicts {
            self.backlog.shapes.entry(id).and_modify(|waiting| waiting.is_blocked = is_blocked);
        }
        tiers
    }

    /// The workers that could take a task of the shape, among those that are worth a look.
    fn candidates<'a>(&'a self, shape: &'a Shape, is_blocked: bool) -> impl Iterator<Item = WorkerId> {
        let fits = |worker: &Worker| shape.parts().any(|part| fit::fits(&self.config, part, worker, &worker.used));
        self.worth_a_look(is_blocked).filter(move |id| fits(&self.workers[*id]))
    }

    fn worth_a_look(&self, is_blocked: bool) -> impl Iterator<Item = WorkerId> {
        let ids = if is_blocked { &self.backlog.roomier } else { &self.workers.open };
        ids.iter().copied().filter(move |id| !is_blocked || self.workers.open.contains(id))
    }

    /// A cluster-wide resource of which too little is free: its name, and how much is.
    pub(super) fn lacking_resource<'a>(
        &self,
        wanted: impl IntoIterator<Item = (&'a String, &'a u64)>,
    ) -> Option<(&'a str, u64)> {
        wanted.into_iter().find_map(|(name, amount)| {
            let free = self.resource(name).map(|resource| resource.total.saturating_sub(resource.allocated))?;
            (free < *amount).then_some((name.as_str(), free))
        })
    }

    fn is_spent(&self, round: &Round) -> bool {
        round.budget == 0 || round.open.is_empty() || self.workers.open.is_empty()
    }

    /// Starts jobs up to the first that is blocked, but could fit one day.
    fn serve_in_order(&mut self, tier: Tier, shapes: &[ShapeId], round: &mut Round) {
        if self.is_spent(round) {
            return;
        }
        let mut lineup = Lineup::new(self, tier, shapes);
        while !self.is_spent(round)
            && let Some((pick, is_aged)) = lineup.first()
        {
            match self.try_start(pick, &Draft::default(), false, round) {
                Try::Started => lineup.started(self, pick.user),
                Try::Barred => lineup.drop_line(self, pick),
                Try::NoRoom if self.is_servable(pick.shape) => {
                    round.has_reserved = true;
                    return self.reserve_for(pick.ticket.1, is_aged);
                }
                Try::NoRoom => lineup.drop_shape(self, pick.shape),
            }
        }
    }

    fn backfill(&mut self, tier: Tier, shapes: &[ShapeId], round: &mut Round) {
        // What has started in this round may have taken the room that a shape had.
        let still_fits = |id: &ShapeId| {
            self.backlog
                .shapes
                .get(id)
                .is_some_and(|waiting| self.candidates(&waiting.shape, waiting.is_blocked).next().is_some())
        };
        round.open.retain(still_fits);
        let shapes: Vec<ShapeId> = shapes.iter().copied().filter(|id| round.open.contains(id)).collect();
        if self.is_spent(round) || shapes.is_empty() {
            return;
        }
        let (mut outlook, budget) = (self.outlook(), round.budget);
        if let Some(outlook) = &outlook {
            self.start_short_jobs(&shapes, outlook.start.at.saturating_sub(self.now), round);
        }
        if round.budget < budget {
            outlook = self.outlook();
        }
        let mut guarded = outlook.map(|outlook| outlook.guarded).unwrap_or_default();
        // Most rounds end here, without ranking anyone.
        let has_room = |id: &ShapeId| {
            let Some(Waiting { shape, is_blocked, .. }) = self.backlog.shapes.get(id) else { return false };
            let fits = |worker| fit::fits(&self.config, shape, &self.workers[worker], guarded.used(self, worker));
            !shape.members.is_empty() || self.candidates(shape, *is_blocked).any(fits)
        };
        let shapes: Vec<ShapeId> = shapes.into_iter().filter(has_room).collect();
        let mut lineup = Lineup::new(self, tier, &shapes);
        lineup.drop_while(self, self.gives_way());
        while !self.is_spent(round)
            && let Some((pick, _)) = lineup.first()
        {
            match self.try_start(pick, &guarded, false, round) {
                Try::Started => {
                    lineup.started(self, pick.user);
                    guarded = self.outlook().map(|outlook| outlook.guarded).unwrap_or_default();
                }
                Try::Barred => lineup.drop_line(self, pick),
                Try::NoRoom => lineup.drop_shape(self, pick.shape),
            }
            lineup.drop_while(self, self.gives_way());
        }
    }

    /// Fills the reserved workers with work that is expected to be gone within `gap` ms.
    fn start_short_jobs(&mut self, shapes: &[ShapeId], gap: u64, round: &mut Round) {
        let reserved = self.reservation.as_ref().map_or(&[][..], |held| &held.workers);
        let fits_there = |shape: &Shape| {
            let mut workers = reserved.iter().map(|id| &self.workers[*id]);
            !shape.members.is_empty() || workers.any(|worker| fit::fits(&self.config, shape, worker, &worker.used))
        };
        let mut short = Vec::new();
        for (shape, waiting) in shapes
            .iter()
            .filter_map(|id| self.backlog.shapes.get_key_value(id))
            .filter(|(_, waiting)| fits_there(&waiting.shape))
        {
            for (user, line) in &waiting.lines {
                for ticket in line.tickets.iter().take(BACKFILL_DEPTH) {
                    let ms = self.time_to_pass(&self.jobs[&ticket.1]);
                    short.extend(
                        ms.filter(|ms| *ms < gap).map(|ms| (ms, Pick { user: *user, shape: *shape, ticket: *ticket })),
                    );
                }
            }
        }
        short.sort_by_key(|(ms, pick)| (*ms, pick.ticket));
        for (_, pick) in short {
            let is_listed = |cluster: &Self| cluster.jobs[&pick.ticket.1].listing.is_some();
            while !self.is_spent(round)
                && is_listed(self)
                && self.try_start(pick, &Draft::default(), true, round) == Try::Started
            {}
        }
    }

    /// `guarded` stands in for what some workers hold. A job that `passes` goes only on the
    /// reserved ones.
    fn try_start(&mut self, pick: Pick, guarded: &Draft, passes: bool, round: &mut Round) -> Try {
        let waiting = &self.backlog.shapes[&pick.shape];
        let shape = waiting.shape.clone();
        if self.is_barred(&shape, pick.user) {
            return Try::Barred;
        }
        if !round.open.contains(&pick.shape) {
            return Try::NoRoom;
        }
        let is_blocked = waiting.is_blocked && shape.members.is_empty();
        if self.candidates(&shape, is_blocked).next().is_none() {
            round.open.remove(&pick.shape);
            return Try::NoRoom;
        }
        let mut workers: Vec<WorkerId> = self.worth_a_look(is_blocked).collect();
        let reserved =
            self.reservation.as_ref().filter(|_| passes && shape.members.is_empty()).map(|held| &held.workers);
        workers.retain(|id| {
            reserved.is_none_or(|reserved| reserved.contains(id)) && !self.is_being_cleared(*id, &shape.queue)
        });
        let Some(mut places) = self.find_places(&shape, &workers, guarded) else { return Try::NoRoom };
        if self.cap_against(pick.user, &places).is_some() {
            return Try::Barred;
        }
        let jobs: Vec<JobId> = match places.pop_if(|_| shape.members.is_empty()) {
            Some(Place { worker, booking, shared }) => {
                let (kind, legs) = self.take_run(pick, worker);
                let (jobs, user) = (legs.iter().map(|leg| leg.0).collect(), self.accounts[pick.user].name.clone());
                self.book(
                    worker,
                    Allocation { user, booking, shared, legs, kind, has_passed: passes, ..Allocation::default() },
                );
                jobs
            }
            None => {
                self.launch(pick.ticket.1, places, passes);
                vec![pick.ticket.1]
            }
        };
        self.reservation.take_if(|held| jobs.contains(&held.job));
        jobs.into_iter().for_each(|job| self.relist(job));
        round.budget -= 1;
        Try::Started
    }

    /// By a cluster-wide resource or by `max_gpus`, wherever it would go.
    pub(super) fn is_barred(&self, shape: &Shape, user: UserId) -> bool {
        let least_gpus =
            if shape.demand.gpu_memory.is_some() { 1 } else { u64::from(shape.demand.gpus) * fair_share::CARD };
        self.lacking_resource(&shape.demand.resources).is_some() || self.accounts.broken_cap(user, least_gpus).is_some()
    }

    /// Whether the workers that take work could hold the shape if they were idle.
    fn is_servable(&mut self, id: ShapeId) -> bool {
        let (waiting, roster) = (&self.backlog.shapes[&id], self.workers.roster);
        let known = waiting.servable.filter(|(checked, _)| *checked == roster).map(|(_, is_servable)| is_servable);
        let is_servable = known.unwrap_or_else(|| self.could_fit(&waiting.shape, Worker::is_ready));
        self.backlog.shapes.entry(id).and_modify(|waiting| waiting.servable = Some((roster, is_servable)));
        is_servable
    }
}
