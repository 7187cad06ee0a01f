//! `why` and dry runs: every reason for a wait, who is ahead, and what would start now.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairq_common::reason::Code;
use fairq_common::spec::{Demand, Submission};
use fairq_common::{JobId, Reason, Refusal, Timestamp, text, units, view};

use super::backlog::{Shape, ShapeId};
use super::order::Lineup;

use crate::jobs::{Job, JobRecord};
use crate::workers::{Worker, WorkerId};
use crate::{Cluster, Sender};

/// A dry run explains this many jobs of a list. All of them are checked.
const DRY_RUN_JOBS: usize = 20;

impl Cluster {
    /// `None` if the job is not unfinished.
    pub fn why(&mut self, id: JobId, sender: &Sender) -> Result<Option<view::Why>, Refusal> {
        if self.own_job(id, sender)?.is_none() {
            return Ok(None);
        }
        let outlook = self.outlook();
        Ok(Some(self.account_for(&self.jobs[&id], outlook.as_ref())))
    }

    /// What would become of each job. Nothing is changed, and keys and jobs that were recalled for
    /// it are forgotten.
    pub fn dry_run(&mut self, submission: Submission, sender: &Sender) -> Result<Vec<view::Why>, Refusal> {
        let candidates = self.check_submission(submission, sender);
        let outlook = self.outlook();
        let answer = |candidate: crate::jobs::Candidate| {
            let Some(spec) = candidate.spec else {
                let reason = Reason::new(Code::Duplicate, format!("its key makes it a repeat of job {}", candidate.id));
                return view::Why { reasons: vec![reason], ..view::Why::default() };
            };
            let is_unmet =
                |id: &JobId| self.owner_and_state(*id).is_none_or(|(_, state)| state != fairq_common::State::Succeeded);
            let record = JobRecord {
                after: candidate.after.into_iter().filter(is_unmet).collect(),
                ..JobRecord::new(&spec, self.now)
            };
            self.account_for(&Job::stored(candidate.id, Arc::new(spec), record), outlook.as_ref())
        };
        let answers = candidates.map(|candidates| candidates.into_iter().take(DRY_RUN_JOBS).map(answer).collect());
        (self.changes.keys, self.changes.finished) = Default::default();
        answers
    }

    fn account_for(&self, job: &Job, outlook: Option<&super::reservation::Outlook>) -> view::Why {
        let mut why = view::Why {
            state: job.record.state,
            reasons: self.reasons(job, &mut Default::default()),
            ..view::Why::default()
        };
        let shape = Shape::of(&job.record.queue, &job.spec);
        let is_only =
            |why: &view::Why, codes: &[&str]| why.reasons.iter().all(|reason| codes.contains(&reason.code.as_str()));
        if job.ready_tasks() == 0 {
            return why;
        }
        let outlook = outlook.filter(|_| self.reservation.as_ref().is_some_and(|held| held.job != job.id));
        let gap = outlook.map(|outlook| outlook.start.at.saturating_sub(self.now));
        let would_pass = gap.is_none_or(|gap| self.time_to_pass(job).is_some_and(|ms| ms < gap));
        let guarded = outlook.filter(|_| !would_pass).map(|outlook| outlook.guarded.clone()).unwrap_or_default();
        let open: Vec<WorkerId> = self.workers.open.iter().copied().collect();
        let starts = |shape: &Shape| self.find_places(shape, &open, &guarded).is_some();
        if starts(&shape) && self.gives_way()(job) {
            let message = "it leaves the last free room to the larger jobs of a user who has had less than their share";
            why.reasons.push(Reason::new(Code::OverShare, message));
            return why;
        } else if starts(&shape) {
            why.reasons.retain(|reason| reason.code != "reserved");
            let start = Timestamp(job.record.not_before.unwrap_or(0).max(self.now));
            why.expected_start = is_only(&why, &["not_before"]).then_some(start);
            return why;
        }
        let is_a_matter_of_room = is_only(&why, &["resources", "reserved", "outsider", "gpu_withdrawn"]);
        if is_a_matter_of_room {
            why.reasons.extend(self.find_ahead(job, &shape, &mut why.ahead, &mut why.ahead_by_user));
            let soonest = self.soonest_anywhere(&shape, None).map(|(start, ..)| start).filter(|start| !start.is_guess);
            why.expected_start = soonest.filter(|_| why.ahead == 0).map(|start| Timestamp(start.at));
        }
        if is_a_matter_of_room || is_only(&why, &["no_fit"]) {
            why.reasons.extend(
                smaller(&shape, starts)
                    .map(|change| Reason::new(Code::SmallerFits, format!("it would start now with {change}"))),
            );
        }
        if let Some(gap) = gap.filter(|gap| *gap > 2000 && why.reasons.iter().any(|reason| reason.code == "reserved")) {
            let message = format!("it would start now with a time_limit under {}", units::duration(gap - 1000));
            why.reasons.push(Reason::new(Code::ShorterFits, message));
        }
        why
    }

    /// For a job that fits now, and is kept out of the room.
    pub(super) fn reservation_reason(&self, job: &Job) -> Option<Reason> {
        let held = self.reservation.as_ref().filter(|held| held.job != job.id)?;
        let holder = &self.job(held.job).filter(|holder| holder.listing.is_some())?.record;
        let message =
            format!("the free room is reserved for job {} of {}, which this one could delay", held.job, holder.user);
        Some(Reason::new(Code::Reserved, message))
    }

    /// Counts the waiting jobs that want the same workers and would be served first as things stand.
    fn find_ahead(
        &self,
        job: &Job,
        shape: &Shape,
        ahead: &mut u64,
        by_user: &mut BTreeMap<String, u64>,
    ) -> Option<Reason> {
        let (tier, user) = (self.tier_of(&shape.queue)?, self.accounts.find_id(&job.record.user));
        let wanted: Vec<&Worker> = self
            .workers
            .iter()
            .map(|(_, worker)| worker)
            .filter(|worker| worker.is_ready() && self.could_hold(shape, worker))
            .collect();
        let competes = |other: &Shape| {
            (other.demand.gpus > 0 || shape.demand.gpus == 0)
                && wanted.iter().any(|worker| self.could_hold(other, worker))
        };
        let rivals = self
            .backlog
            .shapes
            .iter()
            .filter_map(|(id, waiting)| Some((*id, self.tier_of(&waiting.shape.queue)?, waiting)));
        let rivals: Vec<_> = rivals.filter(|(_, other, waiting)| *other <= tier && competes(&waiting.shape)).collect();
        let peers: Vec<ShapeId> = rivals.iter().filter(|(_, other, _)| *other == tier).map(|(id, ..)| *id).collect();
        let before = Lineup::new(self, tier, &peers).users_before(self, user);
        let ticket = (std::cmp::Reverse(job.record.priority), job.id);
        for (_, other_tier, waiting) in rivals {
            for (other, line) in waiting.lines.iter().filter(|(other, _)| !self.is_barred(&waiting.shape, **other)) {
                let jobs = match other_tier < tier {
                    false if !tier.is_fair || Some(*other) == user => line.tickets.range(..ticket).count(),
                    is_above => line.tickets.len() * usize::from(is_above || before.contains(other)),
                };
                if jobs > 0 {
                    *by_user.entry(self.accounts[*other].name.clone()).or_default() += jobs as u64;
                }
            }
        }
        *ahead = by_user.values().sum();
        let names: Vec<String> = by_user.iter().take(5).map(|(user, jobs)| format!("{jobs} of {user}")).collect();
        let more = if by_user.len() > names.len() { ", …" } else { "" };
        let message = format!(
            "{} ahead of it by rank, fair share and priority: {}{more}",
            text::count(*ahead, "job"),
            names.join(", ")
        );
        (*ahead > 0).then(|| Reason::new(Code::Ahead, message))
    }
}

/// The largest request that starts now and differs from the shape in one amount.
fn smaller(shape: &Shape, starts: impl Fn(&Shape) -> bool) -> Option<String> {
    if let [(_, nodes)] = shape.members[..]
        && shape.is_spread
    {
        let with = |nodes| Shape { members: vec![(shape.members[0].0.clone(), nodes as u32)], ..shape.clone() };
        return largest(nodes.into(), 1, |nodes| starts(&with(nodes))).map(|nodes| format!("nodes {nodes}"));
    }
    let demand = &shape.demand;
    let with = |demand: Demand| shape.members.is_empty() && starts(&Shape { demand, ..shape.clone() });
    let gpus = || largest(demand.gpus.into(), 1, |gpus| with(Demand { gpus: gpus as u32, ..demand.clone() }));
    let part = |most| largest(most, units::GIB, |bytes| with(Demand { gpu_memory: Some(bytes), ..demand.clone() }));
    let cpus = || largest(demand.cpus(), units::CORE, |cpus| with(Demand { cpus: Some(cpus), ..demand.clone() }));
    let memory = |most| largest(most, units::GIB, |bytes| with(Demand { memory: Some(bytes), ..demand.clone() }));
    gpus()
        .map(|gpus| format!("gpus {gpus}"))
        .or_else(|| {
            part(demand.gpu_memory.or((demand.gpus > 0).then_some(1024 * units::GIB))?)
                .map(|bytes| format!("gpu_memory {}", units::size(bytes)))
        })
        .or_else(|| cpus().map(|cpus| format!("cpus {}", units::cores(cpus))))
        .or_else(|| memory(demand.memory?).map(|bytes| format!("memory {}", units::size(bytes))))
}

/// The largest multiple of `step` below `asked` that works, if any does.
fn largest(asked: u64, step: u64, works: impl Fn(u64) -> bool) -> Option<u64> {
    let (mut good, mut bad) = (0, asked.div_ceil(step));
    while good + 1 < bad {
        let middle = good.midpoint(bad);
        *(if works(middle * step) { &mut good } else { &mut bad }) = middle;
    }
    (good > 0).then_some(good * step)
}
