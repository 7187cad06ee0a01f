//! Starts what can start: queue by rank, user by fair share, job by priority and arrival.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fairq_common::JobId;
use fairq_common::config::Policy;

use super::backlog::{Shape, ShapeId, Ticket};
use super::fair_share::{self, Standings, UserId};
use super::fit;
use super::placement::{Draft, Place};
use crate::Cluster;
use crate::cluster::STEPS_PER_TURN;
use crate::workers::allocation::Allocation;
use crate::workers::{Worker, WorkerId};

/// Queues are served by rank. At one rank, `priority` queues come before `fair` ones.
pub(super) type Tier = (Reverse<i32>, bool);

/// A user with the shapes that may still fit in this round.
struct Contender {
    user: UserId,
    shapes: Vec<ShapeId>,
    score: (f64, f64),
    head: (Ticket, ShapeId),
}

enum Try {
    Started,
    /// Not for this user in this round.
    Barred,
    NoRoom,
}

impl Cluster {
    pub(crate) fn plan(&mut self) {
        if !self.backlog.is_stirred() {
            return;
        }
        let mut budget = STEPS_PER_TURN;
        for (tier, shapes) in &self.open_shapes() {
            self.serve(tier.1, shapes, &mut budget);
        }
        if budget > 0 {
            self.backlog.calm();
        }
    }

    pub(super) fn tier_of(&self, queue: &str) -> Tier {
        self.config
            .queues
            .get(queue)
            .map_or((Reverse(0), true), |queue| (Reverse(queue.rank.0), queue.policy != Policy::Priority))
    }

    /// The shapes that fit somewhere. The others are marked as blocked.
    fn open_shapes(&mut self) -> BTreeMap<Tier, Vec<ShapeId>> {
        let mut tiers: BTreeMap<Tier, Vec<ShapeId>> = BTreeMap::new();
        let mut verdicts = Vec::new();
        for (id, waiting) in &self.backlog.shapes {
            let shape = &waiting.shape;
            if !self.is_planned(&shape.queue) || self.lacking_resource(&shape.demand.resources).is_some() {
                // It misses the news of free room, so it must look everywhere next time.
                verdicts.extend(waiting.is_blocked.then_some((*id, false)));
            } else if self.candidates(shape, waiting.is_blocked).next().is_some() {
                tiers.entry(self.tier_of(&shape.queue)).or_default().push(*id);
            } else {
                verdicts.extend((!waiting.is_blocked).then_some((*id, true)));
            }
        }
        verdicts.into_iter().for_each(|(id, is_blocked)| self.mark(id, is_blocked));
        tiers
    }

    fn mark(&mut self, id: ShapeId, is_blocked: bool) {
        self.backlog.shapes.entry(id).and_modify(|waiting| waiting.is_blocked = is_blocked);
    }

    /// The workers that could take a task of the shape, among those that are worth a look.
    fn candidates<'a>(&'a self, shape: &'a Shape, is_blocked: bool) -> impl Iterator<Item = WorkerId> {
        let ids = if is_blocked { &self.backlog.roomier } else { &self.workers.open };
        let fits = |worker: &Worker| shape.parts().any(|part| fit::fits(&self.config, part, worker, &worker.used));
        ids.iter()
            .copied()
            .filter(move |id| (!is_blocked || self.workers.open.contains(id)) && fits(&self.workers[*id]))
    }

    /// A cluster-wide resource of which too little is free: its name, and how much is.
    pub(super) fn lacking_resource<'a>(&self, wanted: &'a BTreeMap<String, u64>) -> Option<(&'a str, u64)> {
        wanted.iter().find_map(|(name, amount)| {
            let free = self.resource(name).map(|resource| resource.total.saturating_sub(resource.allocated))?;
            (free < *amount).then_some((name.as_str(), free))
        })
    }

    fn serve(&mut self, is_fair: bool, shapes: &[ShapeId], budget: &mut usize) {
        let mut standings = Standings::new(self);
        let mut contenders = self.contenders(shapes, &mut standings);
        let mut full = Vec::new();
        let order = |a: &Contender, b: &Contender| {
            let by_share = a.score.0.total_cmp(&b.score.0).then(a.score.1.total_cmp(&b.score.1));
            if is_fair { by_share.then(a.head.0.1.cmp(&b.head.0.1)) } else { a.head.cmp(&b.head) }
        };
        while *budget > 0
            && !self.workers.open.is_empty()
            && let Some(at) = (0..contenders.len()).min_by(|a, b| order(&contenders[*a], &contenders[*b]))
        {
            let (user, ((_, head), shape)) = (contenders[at].user, contenders[at].head);
            match self.try_start(shape, user, head) {
                Try::Started => {
                    *budget -= 1;
                    standings.forget(&self.accounts[user]);
                    let group = self.accounts[user].group;
                    let is_affected = |other: &&mut Contender| {
                        other.user == user || (group.is_some() && self.accounts[other.user].group == group)
                    };
                    contenders
                        .iter_mut()
                        .filter(is_affected)
                        .for_each(|other| other.score = standings.score(&self.accounts, other.user));
                }
                Try::Barred => contenders[at].shapes.retain(|own| *own != shape),
                Try::NoRoom => {
                    full.push(shape);
                    contenders.retain_mut(|other| {
                        other.shapes.retain(|own| *own != shape);
                        other.head.1 != shape || self.find_head(other)
                    });
                    continue;
                }
            }
            if !self.find_head(&mut contenders[at]) {
                contenders.swap_remove(at);
            }
        }
        let is_all_full = self.workers.open.is_empty();
        shapes.iter().for_each(|id| self.mark(*id, is_all_full || full.contains(id)));
    }

    fn contenders(&self, shapes: &[ShapeId], standings: &mut Standings) -> Vec<Contender> {
        let mut lines: Vec<(UserId, Ticket, ShapeId)> = Vec::new();
        for (id, waiting) in shapes.iter().filter_map(|id| self.backlog.shapes.get_key_value(id)) {
            lines.extend(waiting.lines.iter().filter_map(|(user, line)| Some((*user, *line.tickets.first()?, *id))));
        }
        lines.sort();
        let contender = |own: &[(UserId, Ticket, ShapeId)]| Contender {
            user: own[0].0,
            shapes: own.iter().map(|line| line.2).collect(),
            score: standings.score(&self.accounts, own[0].0),
            head: (own[0].1, own[0].2),
        };
        lines.chunk_by(|a, b| a.0 == b.0).map(contender).collect()
    }

    /// False if the contender has nothing left to try.
    fn find_head(&self, contender: &mut Contender) -> bool {
        let first = |shape: &ShapeId| Some((*self.backlog.line(*shape, contender.user)?.tickets.first()?, *shape));
        contender.shapes.iter().filter_map(first).min().map(|head| contender.head = head).is_some()
    }

    fn try_start(&mut self, id: ShapeId, user: UserId, head: JobId) -> Try {
        let waiting = &self.backlog.shapes[&id];
        let shape = waiting.shape.clone();
        let least_gpus =
            if shape.demand.gpu_memory.is_some() { 1 } else { u64::from(shape.demand.gpus) * fair_share::CARD };
        if self.lacking_resource(&shape.demand.resources).is_some()
            || self.accounts.broken_cap(user, least_gpus).is_some()
        {
            return Try::Barred;
        }
        let workers: Vec<WorkerId> = self.candidates(&shape, waiting.is_blocked && shape.members.is_empty()).collect();
        let Some(mut places) = self.find_places(&shape, &workers, &Draft::default()) else { return Try::NoRoom };
        if self.cap_against(user, &places).is_some() {
            return Try::Barred;
        }
        let jobs: Vec<JobId> = match places.pop_if(|_| shape.members.is_empty()) {
            Some(Place { worker, booking, shared }) => {
                let (kind, legs) = self.take_run(id, user, worker);
                let (jobs, user) = (legs.iter().map(|leg| leg.0).collect(), self.accounts[user].name.clone());
                self.book(worker, Allocation { user, booking, shared, legs, kind, ..Allocation::default() });
                jobs
            }
            None => {
                self.launch(head, places);
                vec![head]
            }
        };
        jobs.into_iter().for_each(|job| self.relist(job));
        Try::Started
    }
}
