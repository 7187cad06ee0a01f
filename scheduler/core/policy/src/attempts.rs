//! What an attempt's end counts as, and the one rule by which tasks and gangs are tried again.

use fairq_common::Reason;
use fairq_common::protocol::End;
use fairq_common::reason::Code;
use fairq_common::spec::DEFAULT_MAX_REQUEUES;
use fairq_common::time::Millis;
use fairq_state::allocations::{Ending, Stop};
use fairq_state::jobs::task::{TaskRecord, Verdict};
use fairq_state::jobs::{Job, Launch};

const FIRST_BACK_OFF_MS: u64 = 1000;
const LONGEST_BACK_OFF_MS: u64 = 5 * 60_000;
/// A task that gave up idle cards waits out the other victims' grace, so that it doesn't take the room back.
const IDLE_PAUSE_MS: u64 = 60_000;
/// A task that no worker can start ends one day, whoever is at fault.
const HOST_FAULTS: u32 = 20;
const REASON_BYTES: usize = 2000;

/// How a task or a gang goes back in line.
#[derive(Clone, Copy)]
pub struct Again {
    failures: u32,
    losses: u32,
    host_faults: u32,
    requeues: u32,
    not_before: Option<Millis>,
}

/// A task that is still running when it is cancelled ends as cancelled, however it exits.
pub fn verdict(job: &Job, ending: &Ending) -> Verdict {
    let bounded = |reason: &Reason| reason.shortened(REASON_BYTES);
    match (&ending.stop, &ending.outcome.end) {
        (Some(Stop::Cancel), _) => Verdict::Cancelled(job.cancel_reason()),
        (_, End::Succeeded) => Verdict::Succeeded,
        (_, End::Failed(reason))
            if reason.is(Code::TimeLimit) && job.spec.continues && ending.outcome.started.is_some() =>
        {
            let most = job.spec.max_requeues.unwrap_or(DEFAULT_MAX_REQUEUES);
            match job.tried.get(&ending.task.position).map_or(0, |task| task.requeues) < most {
                true => Verdict::Continued(reason.reworded(format!("{}, so it was requeued", bounded(reason)))),
                false => Verdict::Failed(reason.reworded(format!("{}; max_requeues is {most}", bounded(reason)))),
            }
        }
        (_, End::Failed(reason)) => Verdict::Failed(bounded(reason)),
        (_, End::Faulted(reason)) if ending.outcome.started.is_none() => Verdict::HostFault(bounded(reason)),
        (_, End::Faulted(reason)) if has_met_before(job, ending, reason) => Verdict::Failed(bounded(reason)),
        (_, End::Faulted(reason) | End::Interrupted(reason)) => Verdict::Lost(bounded(reason)),
        (Some(Stop::Gang), End::Stopped) => {
            match job.record.launch.as_ref().and_then(|launch| launch.setback.as_ref()?.reason()) {
                Some(cause) => {
                    Verdict::Cancelled(Reason::new(Code::GangStopped, format!("stopped with its gang: {cause}")))
                }
                // It is a service, and the other members have succeeded.
                None => Verdict::Succeeded,
            }
        }
        (Some(Stop::Host), End::Stopped) => {
            Verdict::Cancelled(Reason::new(Code::JobEnded, "stopped, since its job has ended there"))
        }
        (Some(Stop::Idle(reason)), End::Stopped) => Verdict::Lost(reason.clone()),
        (Some(Stop::Preempt(reason) | Stop::Requeue(reason) | Stop::RequeueAtOnce(reason)), End::Stopped) => {
            Verdict::Preempted(reason.clone())
        }
        (None, End::Stopped) => Verdict::Lost(Reason::new(Code::WorkerStopped, "the worker stopped it unasked")),
    }
}

/// A fault that stops a running task twice in a row is taken to be its own doing. Otherwise a task that fills a disk
/// would go on to fill one worker's after another.
fn has_met_before(job: &Job, ending: &Ending, fault: &Reason) -> bool {
    let last = job.tried.get(&ending.task.position).and_then(|task| task.attempts.last());
    last.is_some_and(|last| {
        last.outcome.started.is_some() && last.reason.as_ref().is_some_and(|reason| reason.code == fault.code)
    })
}

/// Whether a task, or a gang whose members all have this record's counts, is tried again after `verdict`.
pub fn again(job: &Job, task: &TaskRecord, verdict: &Verdict, now: Millis) -> Option<Again> {
    let TaskRecord { failures, losses, host_faults, requeues, .. } = *task;
    let same = Again { failures, losses, host_faults, requeues, not_before: None };
    match verdict {
        Verdict::Failed(_) if failures < job.spec.retries.unwrap_or(0) => {
            let pause = (FIRST_BACK_OFF_MS << failures.min(20)).min(LONGEST_BACK_OFF_MS);
            Some(Again { failures: failures + 1, not_before: Some(now + pause), ..same })
        }
        Verdict::Lost(reason) if losses < job.max_lost() => Some(Again {
            losses: losses + 1,
            not_before: reason.is(Code::GpuIdle).then_some(now + IDLE_PAUSE_MS),
            ..same
        }),
        Verdict::HostFault(_) if host_faults < HOST_FAULTS => Some(Again { host_faults: host_faults + 1, ..same }),
        Verdict::Continued(_) => Some(Again { requeues: requeues + 1, ..same }),
        Verdict::Preempted(_) => Some(same),
        _ => None,
    }
}

impl Again {
    /// The record with which a task waits for its next attempt.
    pub fn applied_to(self, task: TaskRecord) -> TaskRecord {
        let Self { failures, losses, host_faults, requeues, not_before } = self;
        TaskRecord { state: fairq_common::State::Pending, failures, losses, host_faults, requeues, not_before, ..task }
    }
}

/// The reason of a task that is not tried again after `verdict`.
pub fn final_reason(job: &Job, verdict: &Verdict) -> Option<Reason> {
    match verdict {
        Verdict::Lost(reason) => {
            Some(reason.reworded(format!("{reason}; max_lost is {}, so it is not run again", job.max_lost())))
        }
        Verdict::HostFault(reason) => Some(reason.reworded(format!(
            "{reason}; workers could not start it {} times, so it is not tried again",
            HOST_FAULTS + 1
        ))),
        _ => verdict.reason().cloned(),
    }
}

/// Whether so many tasks have failed that the others must be cancelled now.
pub fn must_give_up(job: &Job) -> bool {
    let (record, failures) = (&job.record, job.record.shelved[1].saturating_sub(job.record.earlier_failures));
    failures > 0
        && job.spec.max_failures.is_some_and(|most| failures >= most)
        && !record.has_given_up
        && record.verdict.is_none()
}

/// The gang's new setback, if this member's verdict is one.
pub fn setback(launch: &Launch, rank: u64, verdict: Verdict) -> Option<Verdict> {
    let peer = &launch.gang.peers[rank as usize];
    let named = |reason: Reason| reason.reworded(format!("{} (rank {rank}) on {}: {reason}", peer.name, peer.worker));
    match (&launch.setback, verdict) {
        (None, Verdict::Failed(reason)) => Some(Verdict::Failed(named(reason))),
        // The others often fail over a broken connection before the true cause is known.
        (None | Some(Verdict::Failed(_)), Verdict::Preempted(reason)) => Some(Verdict::Preempted(reason)),
        (None | Some(Verdict::Failed(_)), Verdict::Continued(reason)) => Some(Verdict::Continued(reason)),
        (None | Some(Verdict::Failed(_)), Verdict::Lost(reason)) => Some(Verdict::Lost(named(reason))),
        (None | Some(Verdict::Failed(_)), Verdict::HostFault(reason)) => Some(Verdict::HostFault(named(reason))),
        _ => None,
    }
}

/// What a gang's attempt counts as once every member has ended, unless it has succeeded or was cancelled.
pub fn gang_verdict(job: &Job) -> Option<Verdict> {
    let has_run = |task: &TaskRecord| {
        task.attempts.last().is_some_and(|attempt| attempt.is_lost || attempt.outcome.started.is_some())
    };
    match job.record.launch.as_ref()?.setback.clone().filter(|_| job.record.verdict.is_none())? {
        // The other members would run twice, which `max_lost` is there to bound.
        Verdict::HostFault(reason) if job.tried.values().any(has_run) => Some(Verdict::Lost(reason)),
        verdict => Some(verdict),
    }
}

/// Whether the members of a started gang that still run should be stopped: one has failed, or only services are left.
pub fn is_gang_over(job: &Job, launch: &Launch) -> bool {
    let mut next = 0;
    let is_done = |member: &fairq_common::spec::Member| {
        let mut ranks = next..next + u64::from(member.replicas);
        next = ranks.end;
        member.service || ranks.all(|rank| job.ended.contains(&rank))
    };
    launch.setback.is_some()
        || match job.spec.members() {
            [] => job.ended.len() as u64 == job.spec.task_count(),
            members => members.iter().all(is_done),
        }
}
