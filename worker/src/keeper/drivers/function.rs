//! The driver of a function: a process that stays warm, and answers one call after another.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use fairq_common::Reason;
use fairq_common::protocol::{Assignment, Call, End, Leg, Outcome, Started};
use fairq_common::reason::Code;

use super::answers::{self, Answer};
use super::conversation::Conversation;
use super::process::{describe, exit_code, set_environment};
use crate::clock::{self, ms};
use crate::keeper::Keeper;
use crate::keeper::attempt::Attempt;
use crate::keeper::collection::Ended;
use crate::keeper::stages::{Launch, SHELL};
use crate::keeper::standby::Blocker;
use crate::keeper::tree::Output;
use crate::keeper::workspace::LIBRARIES;
use crate::wire::Shape;
use crate::{functions, host_fault};

/// A warm process gets little time to end, since between calls it has nothing to save.
const WARM_GRACE: Duration = ms(2000);

/// The main thread's ends of a function's process. The event loop has its tree.
pub struct WarmFunction {
    output: Output,
    conversation: Conversation,
}

impl Keeper {
    pub(super) fn echo(&mut self, Call(_, _, input): &Call) -> Ended {
        let started = Some(Started { at: self.main.run().cluster_time(clock::now()), ..Started::default() });
        let outcome = match input.as_ref().map_or(Ok(()), answers::check_size) {
            Ok(()) => Outcome { started, result: input.clone(), ..Outcome::default() },
            Err(reason) => Outcome { started, end: End::Failed(reason), ..Outcome::default() },
        };
        Ended { outcome, old_logs: Vec::new() }
    }

    pub(super) fn call_function(&mut self, assignment: &Assignment, leg: &Leg, call: &Call, name: &str) -> Ended {
        let is_suitable = self.main.warm.as_ref().is_some_and(|shape| shape.serves(assignment, leg));
        // The requests of a process that answers without reading them would pile up.
        if !is_suitable || self.warm.as_ref().is_some_and(|warm| !warm.conversation.is_flushed()) {
            self.stop_warm();
        }
        let mut attempt = self.begin_attempt(assignment, leg, call);
        loop {
            let mut warm = match self.take_or_start_warm(assignment, leg, &mut attempt, name) {
                Ok(warm) => warm,
                Err(end) => return attempt.unstarted(end),
            };
            warm.conversation.ask(leg.job, call);
            self.supervise(&mut attempt, &warm.output, Some(&mut warm.conversation));
            let is_running = self.main.tree().is_running();
            if is_running || self.main.run().verdict.is_some() || !warm.conversation.ended_between_calls() {
                let ended = self.end_call(attempt, &mut warm.conversation);
                if is_running {
                    self.warm = Some(warm);
                } else {
                    (self.main.tree, self.main.warm) = (None, None);
                }
                return ended;
            }
            // A process that ended after its last answer is no fault of this call, which gets another.
            self.main.run().task_not_started();
            self.forget_warm();
        }
    }

    fn take_or_start_warm(
        &mut self,
        assignment: &Assignment,
        leg: &Leg,
        attempt: &mut Attempt,
        name: &str,
    ) -> Result<WarmFunction, End> {
        self.stage_account(assignment)?;
        if let Some(warm) = self.warm.take() {
            return Ok(warm);
        }
        // The scratch directory is named for the keeper, since the process outlasts this allocation.
        let scratch = format!("function.{}.{}.{}", leg.job, fastrand::u32(..), self.workspace.id);
        let mut launch = Launch::new(assignment, leg, None, self.workspace.state.scratch().join(scratch));
        self.stage(&mut launch, attempt)?;
        let line = self.workspace.setup.commands.get(name);
        let mut command = Command::new(if line.is_some() { SHELL } else { "/proc/self/exe" });
        set_environment(&mut command, &self.workspace, &mut launch);
        match line {
            // An answer that stays in Python's buffer would leave the call waiting.
            Some(line) => command.args(["-c", line]).env("PYTHONUNBUFFERED", "1"),
            None => {
                command.arg0(functions::PROGRAM).arg(name).envs(env::var_os(LIBRARIES).map(|dirs| (LIBRARIES, dirs)))
            }
        };
        let (conversation, stdin) =
            Conversation::open(line.is_none(), self.workspace.account.as_ref()).map_err(host_fault::process)?;
        command.stdin(stdin);
        let output = self.spawn(command, &launch)?;
        self.main.warm = Some(Shape::of(assignment, leg));
        Ok(WarmFunction { output, conversation })
    }

    fn end_call(&mut self, attempt: Attempt, conversation: &mut Conversation) -> Ended {
        let tree = self.main.tree();
        let (end, result, exit_code) = match conversation.take_answer() {
            Some(Answer::Result(result)) => (End::Succeeded, Some(result), None),
            Some(Answer::Error(reason) | Answer::Broken(reason)) => (End::Failed(reason), None, None),
            None => {
                let message = format!("the function's process {} before it answered", describe(tree.status));
                let reason = tree.meter.killed_by_cgroup().unwrap_or(Reason::new(Code::FunctionCrashed, message));
                (End::Failed(reason), None, tree.status.and_then(exit_code))
            }
        };
        let mut ended = attempt.measured(end, &mut self.main);
        ended.outcome.result = result.filter(|_| ended.outcome.end == End::Succeeded);
        ended.outcome.exit_code = exit_code;
        ended
    }

    /// Returns when the warm process, if there is one, is gone.
    pub(in crate::keeper) fn stop_warm(&mut self) {
        let Some(WarmFunction { output, conversation }) = self.warm.take() else { return };
        drop(conversation);
        self.main.tree().reap();
        self.main.tree().stop(WARM_GRACE);
        while !self.main.tree().is_gone() {
            let deadline = self.main.tree().next_step();
            let woken = self.wait(&output.watched(), deadline);
            output.read(&woken.ready, &mut self.buffer, |_, _| {});
            self.main.tree().reap();
            self.main.tree().step();
        }
        self.forget_warm();
    }

    fn forget_warm(&mut self) {
        (self.main.tree, self.main.warm) = (None, None);
        self.remove_task_files();
        self.main.blocking(Blocker::StateDir, || self.workspace.release());
    }
}
