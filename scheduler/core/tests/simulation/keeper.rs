//! A keeper, which executes one run, and the processes of its tasks.
//!
//! A job's command is how long its tasks take (`short`, `mixed`, `long` or `endless`), and how many in
//! a hundred fail.

use std::collections::BTreeMap;

use fairq_common::protocol::{Assignment, End, Leg, Offer, Outcome, Report, Started, Steer};
use fairq_common::reason::Code;
use fairq_common::spec::Program;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason};

use crate::witness::Process;
use crate::world::{Env, NEVER};

const REPORT_DELAY_MS: u64 = 20;
/// After this, the tasks that have not started are handed back.
const LONGEST_STAY_MS: u64 = 250;

pub struct Keeper {
    pub assignment: Assignment,
    /// Its last report, which is also in the state directory.
    pub stored: Report,
    pub is_alive: bool,
    worker: String,
    report: Report,
    report_at: Millis,
    begins_at: Millis,
    current: Option<Current>,
    time_limits_ms: BTreeMap<JobId, Option<u64>>,
    retimed_at: Millis,
}

struct Current {
    pid: u32,
    job: JobId,
    began_at: Millis,
    ends_at: Millis,
    end: End,
    grace_ms: u64,
    is_stopping: bool,
}

impl Keeper {
    pub fn new(worker: &str, assignment: Assignment, env: &mut Env) -> Self {
        let report = Report { token: assignment.token, keep: assignment.tasks().count() as u32, ..Report::default() };
        Self {
            time_limits_ms: assignment.legs.iter().map(|leg| (leg.job, leg.time_limit_ms)).collect(),
            assignment,
            stored: report.clone(),
            is_alive: true,
            worker: worker.into(),
            report,
            report_at: NEVER,
            begins_at: env.now + env.random.u64(..3),
            current: None,
            retimed_at: 0,
        }
    }

    pub fn next_step(&self) -> Millis {
        match &self.current {
            _ if !self.is_alive => NEVER,
            Some(current) => current.ends_at.min(self.report_at).min(self.overstays_at()).min(self.times_out_at()),
            None => self.begins_at,
        }
    }

    /// Gives a report if one is due.
    pub fn step(&mut self, offer: &Offer, env: &mut Env) -> Option<Report> {
        if env.now < self.next_step() {
            return None;
        }
        if self.times_out_at() <= env.now {
            env.witness.note("a task met its time limit");
            self.signal(&End::Failed(Reason::new(Code::TimeLimit, "it took too long")), env);
        }
        if let Some(Current { pid, began_at, end, .. }) = self.current.take_if(|current| current.ends_at <= env.now) {
            env.witness.exit(pid, (end == End::Succeeded).then_some(env.now));
            let (started, micros) = (self.report.current.take(), (env.now - began_at) * 1000);
            self.report.outcomes.push(Outcome { end, started, micros, ..Outcome::default() });
        }
        if self.overstays_at() <= env.now {
            self.hand_back(env);
        }
        if self.current.is_none() && !self.report.is_final() {
            self.begin_task(offer, env);
        }
        self.is_alive = !self.report.is_final();
        (!self.is_alive || self.report_at <= env.now).then(|| {
            (self.report.revision, self.report_at) = (self.report.revision + 1, NEVER);
            self.stored = self.report.clone();
            self.report.clone()
        })
    }

    fn begin_task(&mut self, offer: &Offer, env: &mut Env) {
        let (leg, call) = self.assignment.tasks().nth(self.report.outcomes.len()).unwrap();
        let (token, booking) = (self.assignment.token, self.assignment.booking.clone());
        let (launch, inside) = (self.assignment.gang.as_ref().map(|gang| gang.id), self.assignment.inside);
        let worker = self.worker.clone();
        let process = Process { job: leg.job, index: call.0, attempt: call.1, token, worker, booking, launch, inside };
        env.trace(format_args!("{} runs {process:?}", self.worker));
        let pid = env.witness.spawn(process, offer, &env.store);
        let (lasts, end) = fate(leg, env);
        let (job, grace_ms, began_at) = (leg.job, leg.grace_ms, env.now);
        self.current =
            Some(Current { pid, job, began_at, ends_at: began_at + lasts, end, grace_ms, is_stopping: false });
        self.report.current = Some(Started { at: began_at, pid: Some(pid), ..Started::default() });
        self.report_at = self.report_at.min(env.now + REPORT_DELAY_MS);
    }

    pub fn steer(&mut self, steer: Steer, sent_at: Millis, env: &mut Env) {
        for (job, limit) in steer.time_limits_ms {
            let is_changed = self.time_limits_ms.insert(job, limit) != Some(limit);
            assert!(!is_changed || sent_at >= self.retimed_at, "a late order brought back an old time limit");
            self.retimed_at = self.retimed_at.max(sent_at);
        }
        if let Some(current) = self.current.as_ref().filter(|_| steer.stop.contains(&(self.begun() - 1))) {
            env.witness.stop(current.pid, &env.store);
            self.signal(&End::Stopped, env);
        }
        if !steer.stop.is_empty() {
            self.hand_back(env);
        }
    }

    /// Stops the whole run.
    pub fn stop(&mut self, end: &End, env: &mut Env) {
        self.signal(end, env);
        self.hand_back(env);
    }

    /// SIGKILL, for the keeper and its task.
    pub fn kill(&mut self, env: &mut Env) {
        self.current.take().into_iter().for_each(|current| env.witness.exit(current.pid, None));
        self.is_alive = false;
    }

    /// TERM, and KILL after the grace. The first cause stands.
    fn signal(&mut self, end: &End, env: &mut Env) {
        if let Some(current) = self.current.as_mut().filter(|current| !current.is_stopping) {
            let lingers = if env.one_in(2) { current.grace_ms } else { 1 };
            (current.ends_at, current.end, current.is_stopping) =
                (current.ends_at.min(env.now + lingers), end.clone(), true);
        }
    }

    fn hand_back(&mut self, env: &mut Env) {
        if self.is_alive && self.begun() < self.report.keep {
            env.witness.note("a run was cut short");
            (self.report.keep, self.report_at) = (self.begun(), env.now);
        }
    }

    fn begun(&self) -> u32 {
        self.report.outcomes.len() as u32 + u32::from(self.current.is_some())
    }

    fn overstays_at(&self) -> Millis {
        if (1..self.report.keep).contains(&self.begun()) { self.begins_at + LONGEST_STAY_MS } else { NEVER }
    }

    fn times_out_at(&self) -> Millis {
        let current = self.current.as_ref().filter(|current| !current.is_stopping);
        current.and_then(|current| Some(current.began_at + self.time_limits_ms[&current.job]?)).unwrap_or(NEVER)
    }
}

/// How long a task takes if nothing stops it, and how it ends.
fn fate(leg: &Leg, env: &mut Env) -> (u64, End) {
    let Program::Shell(command) = &leg.spec.program else { unreachable!("clients submit commands") };
    let (length, failures) = command.split_once(' ').unwrap();
    let lasts = match length {
        "endless" => NEVER / 2,
        "long" => env.random.u64(100..15_000) / env.random.u64(1..4),
        "mixed" if env.one_in(8) => env.random.u64(100..1000),
        _ => env.random.u64(1..8),
    };
    let end = match env.random.u32(..100) < failures.parse().unwrap() {
        true if env.one_in(10) => End::Faulted(Reason::new(Code::LogFailed, "the disk is full")),
        true => End::Failed(Reason::new(Code::ExitCode, "exit code 1")),
        false => End::Succeeded,
    };
    (lasts, end)
}
