//! One attempt of a task, from its start until its answer has come or its whole tree is gone.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use fairq_common::protocol::{End, Leg, Outcome, Started, Stream};
use fairq_common::reason::Code;
use fairq_common::{Reason, units};

use super::answers::Answer;
use super::card_budget::{CardBudget, Finding};
use super::card_meter::CardMeter;
use super::conversation::Conversation;
use super::desk::Desk;
use super::tree::Tree;
use crate::clock::{self, Moment, ms};
use crate::container::Ending;
use crate::logs::Writer;
use crate::wire::FromKeeper;

/// The logs of a longer task are touched at its end, since retention counts from then.
const LONG_TASK: Duration = ms(500);

pub struct Attempt<'a> {
    pub leg: &'a Leg,
    /// The name of its scratch directory.
    pub name: String,
    stdout: Writer,
    stderr: Writer,
    began_at: Moment,
    started: Option<Started>,
    /// Why the keeper stopped it. This stands, whatever the process does next.
    verdict: Option<End>,
    cards: Option<CardMeter>,
}

impl<'a> Attempt<'a> {
    pub fn new(leg: &'a Leg, name: String, [stdout, stderr]: [Writer; 2], cards: Option<CardMeter>) -> Self {
        Self { leg, name, stdout, stderr, began_at: clock::now(), started: None, verdict: None, cards }
    }

    /// Tells the task's owner something, in its stderr.
    pub fn note(&mut self, note: &str) {
        self.stderr.write(format!("fairq: {note}\n").as_bytes());
    }

    pub fn was_stopped(&self) -> bool {
        self.verdict.is_some()
    }

    /// Returns when the tree is gone, or when a function has answered and can be called again.
    pub fn supervise(
        &mut self,
        desk: &mut Desk,
        tree: &mut Tree,
        mut call: Option<&mut Conversation>,
        buffer: &mut [u8],
    ) {
        let at = desk.run().cluster_time(self.began_at);
        let started = Started { at, pid: Some(tree.pid), cwd: Some(tree.cwd.clone()), progress: None };
        desk.run().task_started(self.started.insert(started).clone());
        tree.meter.begin_task(self.began_at);
        if let (Some(meter), Some(bytes)) = (&self.cards, self.leg.spec.demand.gpu_memory) {
            tree.budget.get_or_insert_with(|| CardBudget::new(bytes, meter.interval, self.began_at));
        }
        let grace = ms(self.leg.grace_ms);
        loop {
            let time_limit = desk.run().time_limit_ms(self.leg).filter(|_| tree.is_running());
            let ends_at = time_limit.map(|limit| self.began_at + ms(limit));
            let deadline = clock::earliest([ends_at, tree.next_step(), Some(tree.meter.next_sample())]);
            let mut watched = tree.watched();
            watched.extend(call.as_ref().and_then(|call| call.watched()));
            let woken = desk.wait(&watched, deadline);

            let was_running = tree.is_running();
            if woken.child_ended {
                tree.reap();
            }
            // What was written before an exit or an answer belongs to this task.
            let ready = if tree.status.is_some() { &[true; 3][..] } else { &woken.ready };
            self.read(tree, call.as_deref_mut(), ready, buffer);
            let answered = call.as_deref().is_some_and(Conversation::has_answer);
            if answered && tree.is_running() {
                self.read(tree, call.as_deref_mut(), &[true; 2], buffer);
            }
            if let Some(progress) = call.as_deref_mut().and_then(Conversation::take_progress) {
                desk.run().progress(progress);
            }

            if was_running && let Some(end) = self.cause_to_stop(desk, tree, answered) {
                self.verdict = Some(end);
                tree.stop(grace);
            }
            let excess = self.check_cards(desk, tree).filter(|_| tree.is_running());
            if let Some(reason) = tree.meter.check(clock::now()).or(excess) {
                self.verdict.get_or_insert(End::Failed(reason));
                tree.kill();
            }
            if call.as_deref().is_some_and(Conversation::is_broken) {
                tree.kill();
            }
            if tree.is_gone() || (answered && tree.is_running()) {
                return call.into_iter().for_each(|call| call.end_call(&mut self.stdout, tree.is_gone()));
            }
            if tree.status.is_some() {
                tree.stop_leftovers(grace);
            }
            tree.step();
        }
    }

    pub fn read(&mut self, tree: &Tree, mut call: Option<&mut Conversation>, ready: &[bool], buffer: &mut [u8]) {
        tree.read_output(ready, buffer, |stream, bytes| match (stream, &mut call) {
            (Stream::Stdout, Some(call)) => call.hear_stdout(bytes, &mut self.stdout),
            (Stream::Stdout, None) => self.stdout.write(bytes),
            (Stream::Stderr, _) => self.stderr.write(bytes),
        });
        if let Some(call) = call {
            if ready.get(2) == Some(&true) {
                call.exchange(buffer, &mut self.stdout);
            }
            if let Some(note) = call.take_note() {
                self.note(&note);
            }
        }
    }

    /// Gives a reason if the tree must be killed.
    fn check_cards(&mut self, desk: &mut Desk, tree: &mut Tree) -> Option<Reason> {
        let (meter, run) = (self.cards.as_mut()?, desk.run());
        let glance = run.glance.take()?;
        meter.take(&glance);
        let news = FromKeeper::CardUse(run.assignment.token, run.place(), meter.so_far());
        desk.send(news);
        match tree.budget.as_mut()?.take(&glance)? {
            Finding::Note(note) => self.note(&note),
            Finding::Stop(reason) => return Some(reason),
        }
        None
    }

    fn cause_to_stop(&self, desk: &mut Desk, tree: &Tree, answered: bool) -> Option<End> {
        let run = desk.run();
        // When a host shuts down the task gets its own TERM, so even its exit proves nothing.
        let is_over = answered || tree.status.is_some();
        if let Some(end) = run.stop.as_ref().filter(|end| !is_over || matches!(end, End::Interrupted(_))) {
            return Some(end.clone());
        }
        if is_over {
            return None;
        }
        let time_limit = run.time_limit_ms(self.leg).filter(|limit| clock::now() >= self.began_at + ms(*limit));
        let reason =
            |limit| Reason::new(Code::TimeLimit, format!("reached its time limit of {}", units::duration(limit)));
        self.log_fault().or(time_limit.map(|limit| End::Failed(reason(limit))))
    }

    fn log_fault(&self) -> Option<End> {
        self.stdout.fault().or(self.stderr.fault()).cloned().map(End::Faulted)
    }

    pub fn unstarted(self, end: End) -> Outcome {
        self.outcome(end)
    }

    pub fn outcome_of_command(self, tree: &mut Tree) -> Outcome {
        let end = match tree.status {
            Some(status) if status.success() => End::Succeeded,
            status => {
                let code =
                    if status.is_some_and(|status| status.signal().is_some()) { Code::Signal } else { Code::ExitCode };
                End::Failed(tree.meter.killed_by_cgroup().unwrap_or_else(|| Reason::new(code, describe(status))))
            }
        };
        Outcome { exit_code: tree.status.and_then(exit_code), ..self.measured(end, tree) }
    }

    pub fn outcome_of_container(
        mut self,
        Ending { end, exit_code, peak_memory, cpu_ms, peak_cpus }: Ending,
    ) -> Outcome {
        let end = self.verdict.take().or(self.log_fault()).unwrap_or(end);
        Outcome { exit_code, peak_memory, cpu_ms, peak_cpus, ..self.outcome(end) }
    }

    pub fn outcome_of_call(self, tree: &mut Tree, call: &mut Conversation) -> Outcome {
        match call.take_answer() {
            Some(Answer::Result(result)) => {
                let outcome = self.measured(End::Succeeded, tree);
                Outcome { result: (outcome.end == End::Succeeded).then_some(result), ..outcome }
            }
            Some(Answer::Error(reason) | Answer::Broken(reason)) => self.measured(End::Failed(reason), tree),
            None => {
                let message = format!("the function's process {} before it answered", describe(tree.status));
                let reason = tree.meter.killed_by_cgroup().unwrap_or(Reason::new(Code::FunctionCrashed, message));
                Outcome { exit_code: tree.status.and_then(exit_code), ..self.measured(End::Failed(reason), tree) }
            }
        }
    }

    fn measured(mut self, end: End, tree: &mut Tree) -> Outcome {
        let end = self.verdict.take().or(self.log_fault()).unwrap_or(end);
        let outcome = self.outcome(end);
        let (peak_memory, cpu_ms) = tree.meter.usage(tree.is_gone());
        Outcome { peak_memory, cpu_ms, peak_cpus: tree.meter.peak_cpus(), ..outcome }
    }

    fn outcome(self, end: End) -> Outcome {
        let took = clock::now() - self.began_at;
        Outcome {
            end,
            cards: self
                .cards
                .filter(|_| self.started.is_some())
                .map(|meter| Box::new(meter.finish(self.began_at + took))),
            started: self.started,
            micros: took.as_micros() as u64,
            stdout: self.stdout.finish(took > LONG_TASK),
            stderr: self.stderr.finish(took > LONG_TASK),
            ..Outcome::default()
        }
    }
}

fn exit_code(status: ExitStatus) -> Option<i32> {
    status.code().or(status.signal().map(|signal| 128 + signal))
}

fn describe(status: Option<ExitStatus>) -> String {
    match (status.and_then(|status| status.code()), status.and_then(|status| status.signal())) {
        (Some(code), _) => format!("exited with code {code}"),
        (_, Some(signal)) => match signal_hook::low_level::signal_name(signal) {
            Some(name) => format!("was killed by {name}"),
            None => format!("was killed by signal {signal}"),
        },
        _ => "ended".into(),
    }
}
