//! `why` and dry runs: every reason for a wait, who is ahead, and what would start now.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairq_common::reason::Code;
use fairq_common::spec::{Demand, Submission};
use fairq_common::{JobId, Reason, Refusal, Timestamp, text, units, view};
use fairq_policy::admission::{self, Candidate};
use fairq_policy::conditions;
use fairq_policy::placement::{self, Draft, filters};
use fairq_policy::plan::earmark::{self, Outlook};
use fairq_policy::plan::order::{Lineup, Tier};
use fairq_policy::plan::{giving_way, preemption};
use fairq_policy::{Sender, eligibility};
use fairq_state::backlog::{Shape, ShapeId, Ticket};
use fairq_state::fleet::WorkerId;
use fairq_state::jobs::{Job, JobRecord, Recalled};

use crate::Query;

/// A dry run explains this many jobs of a list. All of them are checked.
const DRY_RUN_JOBS: usize = 20;
const USERS_NAMED: usize = 5;
const OF_ROOM: [Code; 6] =
    [Code::Resources, Code::Reserved, Code::Outsider, Code::GpuWithdrawn, Code::Reservation, Code::Drain];

impl Query<'_> {
    /// `None` if the job is not unfinished.
    pub fn why(&self, id: JobId, sender: &Sender) -> Result<Option<view::Why>, Refusal> {
        let Some(job) = sender.own_job(self.state, id)? else { return Ok(None) };
        let why = self.account_for(job, earmark::outlook(self.state).as_ref());
        let estimate = self.expected_start(id).filter(|_| !why.reasons.is_empty());
        Ok(Some(view::Why { expected_start: estimate.or(why.expected_start), ..why }))
    }

    /// What would become of each job.
    pub fn dry_run(
        &self,
        submission: Submission,
        sender: &Sender,
        recalled: &Recalled,
    ) -> Result<Vec<view::Why>, Refusal> {
        let state = self.state;
        let (candidates, outlook) = (admission::check(state, recalled, submission, sender)?, earmark::outlook(state));
        let answer = |candidate: Candidate| {
            let Some(spec) = candidate.spec else {
                let reason = Reason::new(Code::Duplicate, format!("its key makes it a repeat of job {}", candidate.id));
                return view::Why { reasons: vec![reason], ..view::Why::default() };
            };
            let mut record = JobRecord::new(&spec, state.now);
            if let Some(reason) = conditions::enter(&mut record, &candidate.after, state, recalled) {
                return view::Why { reasons: vec![reason], ..view::Why::default() };
            }
            if record
                .paired()
                .any(|id| recalled.record(&state.jobs, id).is_none_or(|other| other.counts().succeeded == 0))
            {
                *record.gated = std::mem::take(&mut record.fresh);
            }
            let job = Job::stored(candidate.id, Arc::new(spec), record);
            let why = self.account_for(&job, outlook.as_ref());
            self.preemption_for(&job, &why)
                .map_or(why, |reason| view::Why { reasons: vec![reason], ..view::Why::default() })
        };
        Ok(candidates.into_iter().take(DRY_RUN_JOBS).map(answer).collect())
    }

    /// Whom a job would displace, if only a lack of room holds it back.
    fn preemption_for(&self, job: &Job, why: &view::Why) -> Option<Reason> {
        why.reasons.first().filter(|reason| reason.is(Code::Resources))?;
        let victims = preemption::displaced_by(self.state, job, &Shape::of(job));
        let names = Vec::from_iter(
            victims.iter().take(USERS_NAMED).map(|job| format!("job {} of {}", job.id, job.record.user)),
        );
        let more = if victims.len() > names.len() { ", …" } else { "" };
        (!names.is_empty())
            .then(|| Reason::new(Code::Preempts, format!("it would displace {}{more}", names.join(", "))))
    }

    fn account_for(&self, job: &Job, outlook: Option<&Outlook>) -> view::Why {
        let state = self.state;
        let mut why = view::Why {
            state: job.record.state,
            reasons: self.reasons(job, &mut Default::default()),
            ..view::Why::default()
        };
        if job.ready_tasks() == 0 || job.record.held_for.is_some() {
            return why;
        }
        let shape = Shape::of(job);
        let is_only = |why: &view::Why, codes: &[Code]| {
            why.reasons.iter().all(|reason| codes.iter().any(|code| reason.is(*code)))
        };
        let outlook = outlook.filter(|outlook| outlook.earmark.job != job.id);
        let gap = outlook.map(|outlook| outlook.latest.saturating_sub(state.now));
        let way = |passes| giving_way::reason(state, job, &shape, outlook, passes);
        let kept_from_passing = outlook.and_then(|_| way(true));
        let would_pass = outlook.is_none_or(|it| it.lets_pass(state, job).is_some() && kept_from_passing.is_none());
        let (nothing, open): (_, Vec<WorkerId>) = (Draft::default(), state.fleet.open().iter().copied().collect());
        let guarded = outlook.filter(|_| !would_pass).map_or(&nothing, |outlook| &outlook.guarded);
        let starts = |shape: &Shape| placement::find_places(state, shape, &open, guarded).is_some();
        let is_reserved = why.reasons.iter().any(|reason| reason.is(Code::Reserved));
        let fits_earmarked = |it: &Outlook| {
            shape.is_gang() || placement::find_places(state, &shape, &it.earmark.workers, &nothing).is_some()
        };
        let giving_way = match starts(&shape) {
            true => way(false).filter(|_| !(would_pass && outlook.is_some_and(fits_earmarked))),
            false => kept_from_passing.filter(|_| is_reserved),
        };
        if let Some(reason) = giving_way {
            why.reasons.push(reason);
            return why;
        } else if starts(&shape) {
            why.reasons.retain(|reason| !reason.is(Code::Reserved));
            let start = Timestamp(job.record.not_before.unwrap_or(0).max(state.now));
            why.expected_start = is_only(&why, &[Code::NotBefore]).then_some(start);
            return why;
        }
        let is_a_matter_of_room = is_only(&why, &OF_ROOM);
        if is_a_matter_of_room {
            why.ahead_by_user = self.jobs_ahead(job, &shape);
            why.ahead = why.ahead_by_user.values().sum();
            why.reasons.extend(
                (why.ahead > 0).then(|| ahead_reason(why.ahead, &why.ahead_by_user, state.backlog.has_overflow())),
            );
            let soonest = earmark::earliest_start(state, &shape).filter(|start| !start.is_guess && why.ahead == 0);
            why.expected_start = soonest.map(|start| Timestamp(start.at));
        }
        if is_a_matter_of_room || is_only(&why, &[Code::NoFit]) {
            why.reasons.extend(
                smaller(&shape, starts)
                    .map(|change| Reason::new(Code::SmallerFits, format!("it would start now with {change}"))),
            );
        }
        if let Some(gap) = gap.filter(|gap| *gap > 2000 && is_reserved) {
            let message = format!("it would start now with a time_limit under {}", units::duration(gap - 1000));
            why.reasons.push(Reason::new(Code::ShorterFits, message));
        }
        why
    }

    /// By user, the waiting jobs that want the same workers and would be served first as things stand.
    fn jobs_ahead(&self, job: &Job, shape: &Shape) -> BTreeMap<String, u64> {
        let (state, config, mut by_user) = (self.state, self.config(), BTreeMap::new());
        let Some(tier) = Tier::of(config, &shape.queue) else { return by_user };
        let wanted = state.fleet.ids_where(|worker| worker.is_ready() && filters::could_hold(state, shape, worker));
        let competes = |other: &Shape| {
            (other.demand.gpus > 0 || shape.demand.gpus == 0)
                && wanted.iter().any(|id| filters::could_hold(state, other, &state.fleet[*id]))
        };
        let rivals = state
            .backlog
            .awake_shapes()
            .filter_map(|(id, waiting)| Some((id, Tier::of(config, &waiting.shape.queue)?, &waiting.shape)));
        let rivals: Vec<_> = rivals.filter(|(_, other, shape)| *other <= tier && competes(shape)).collect();
        let peers: Vec<ShapeId> = rivals.iter().filter(|(_, other, _)| *other == tier).map(|(id, ..)| *id).collect();
        let user = state.accounts.id(&job.record.user);
        let before = Lineup::new(state, tier, &peers).users_before(state, user);
        for (id, other_tier, shape) in rivals {
            for (other, line) in
                state.backlog.awake_lines(id).filter(|(other, _)| !eligibility::is_barred(state, shape, *other))
            {
                let jobs = match other_tier < tier {
                    false if !tier.is_fair || Some(other) == user => line.tickets.range(..Ticket::of(job)).count(),
                    is_above => line.tickets.len() * usize::from(is_above || before.contains(&other)),
                };
                if jobs > 0 {
                    *by_user.entry(state.accounts[other].name.clone()).or_default() += jobs as u64;
                }
            }
        }
        by_user
    }
}

/// The jobs outside a crowded lane's window are not counted, so then `is_partial`.
fn ahead_reason(ahead: u64, by_user: &BTreeMap<String, u64>, is_partial: bool) -> Reason {
    let names: Vec<String> = by_user.iter().take(USERS_NAMED).map(|(user, jobs)| format!("{jobs} of {user}")).collect();
    let more = if by_user.len() > names.len() { ", …" } else { "" };
    Reason::new(
        Code::Ahead,
        format!(
            "{}{} ahead of it by rank, fair share and priority: {}{more}",
            if is_partial { "at least " } else { "" },
            text::count(ahead, "job"),
            names.join(", ")
        ),
    )
}

/// The largest request that starts now and differs from the shape in one amount.
fn smaller(shape: &Shape, starts: impl Fn(&Shape) -> bool) -> Option<String> {
    if let [(_, nodes)] = shape.members[..]
        && shape.is_spread
    {
        let with = |nodes| shape.with_nodes(nodes as u32);
        return largest(nodes.into(), 1, |nodes| starts(&with(nodes))).map(|nodes| format!("nodes {nodes}"));
    }
    let demand = &shape.demand;
    let with = |demand: Demand| !shape.is_gang() && starts(&Shape { demand, ..shape.clone() });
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
