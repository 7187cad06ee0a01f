//! A keeper: a small process that executes one run at a time, and outlives the daemon.
//!
//! It is a subreaper with at most one tree of processes below it: a task's, or a warm function's.
//! So when it has no children, that tree is gone, whatever its members did to escape. It is one
//! thread, and waits only in [`Desk::wait`], which also serves the daemon.

mod answers;
mod attempt;
mod blame;
mod card_budget;
mod card_meter;
mod card_variables;
mod contained;
mod conversation;
mod desk;
mod launch;
mod line;
mod meter;
mod rendezvous;
mod run;
mod scratch;
mod tree;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::{env, io};

use anyhow::Context;
use fairq_common::protocol::{Assignment, Call, End, Leg, Outcome, Started};
use fairq_common::spec::Program;
use rustix::process;

use self::attempt::Attempt;
use self::conversation::Conversation;
use self::desk::Desk;
use self::launch::Launcher;
pub use self::launch::{TAG, inherited_variables};
pub use self::meter::{CorePeak, out_of_memory};
use self::tree::Tree;
use crate::clock::{self, Moment, ms};
use crate::functions;
use crate::state::{self, StateDir};
use crate::wire::Shape;

/// The `argv[0]` that makes the program a keeper. The state directory and the keeper's id follow,
/// and its stdin is the socket to listen on.
pub const PROGRAM: &str = "fairq-keeper";
/// A warm process between calls has nothing to save.
const WARM_GRACE_MS: u64 = 2000;

struct Keeper {
    desk: Desk,
    launcher: Launcher,
    /// The process that `desk.warm` describes.
    warm: Option<(Tree, Conversation)>,
    buffer: Vec<u8>,
}

pub fn serve() -> anyhow::Result<()> {
    let mut arguments = env::args_os().skip(1);
    let state = StateDir(PathBuf::from(arguments.next().context("a keeper is started by its worker")?));
    let id = arguments.next().and_then(|id| state::parse_token(id.to_str()?)).context("a keeper needs an id")?;
    let _ = rustix::thread::set_name(c"fairq-keeper");
    process::setsid().context("can't start a session")?;
    process::set_child_subreaper(Some(process::getpid())).context("can't become a subreaper")?;
    let mut desk = Desk::open(state.clone(), id, io::stdin().as_fd().try_clone_to_owned()?.into())?;
    if let Some(setup) = desk.wait_for_setup() {
        let launcher = Launcher::new(state.clone(), id, setup)?;
        Keeper { desk, launcher, warm: None, buffer: vec![0; 64 << 10] }.serve();
    }
    state.remove_keeper(id);
    Ok(())
}

impl Keeper {
    fn serve(mut self) {
        loop {
            if let Some(assignment) = self.desk.assignment() {
                self.execute(assignment);
            } else if self.desk.should_leave() {
                return self.stop_warm();
            } else {
                self.wait_between_tasks(None);
            }
        }
    }

    fn wait_between_tasks(&mut self, deadline: Option<Moment>) {
        if self.desk.wait(&[], deadline).child_ended
            && let Some((tree, _)) = &mut self.warm
        {
            tree.reap();
            if !tree.is_running() {
                self.stop_warm();
            }
        }
    }

    fn execute(&mut self, assignment: Rc<Assignment>) {
        self.launcher.weigh(&assignment.booking);
        self.launcher.grant = std::mem::take(&mut self.desk.run().grant);
        for (leg, call) in assignment.tasks() {
            if !self.desk.run().begin_task() {
                break;
            }
            let outcome = match &leg.spec.program {
                Program::Function(name) if name == functions::ECHO => self.echo(call),
                Program::Function(name) => self.call(&assignment, leg, call, name),
                _ => self.spawn(&assignment, leg, call),
            };
            let outcome = self.blame_cards(outcome);
            self.desk.run().end_task(outcome);
        }
        self.desk.finish_run();
    }

    fn echo(&mut self, Call(_, _, input): &Call) -> Outcome {
        let started = Some(Started { at: self.desk.run().cluster_time(clock::now()), ..Started::default() });
        match input.as_ref().map_or(Ok(()), answers::check_size) {
            Ok(()) => Outcome { started, result: input.clone(), ..Outcome::default() },
            Err(reason) => Outcome { started, end: End::Failed(reason), ..Outcome::default() },
        }
    }

    fn spawn(&mut self, assignment: &Assignment, leg: &Leg, call: &Call) -> Outcome {
        self.stop_warm();
        let mut attempt = self.launcher.attempt(assignment, leg, call);
        if let Some(image) = &leg.spec.image {
            let outcome = self.contain(assignment, attempt, call, image);
            self.launcher.clean_up();
            return outcome;
        }
        let launched = self.may_start(assignment).and_then(|()| self.launcher.command(assignment, &mut attempt, call));
        let outcome = match launched {
            Ok(mut tree) => {
                attempt.supervise(&mut self.desk, &mut tree, None, &mut self.buffer);
                attempt.outcome_of_command(&mut tree)
            }
            Err(end) => attempt.unstarted(end),
        };
        self.launcher.clean_up();
        outcome
    }

    fn call(&mut self, assignment: &Assignment, leg: &Leg, call: &Call, function: &str) -> Outcome {
        if !self.desk.warm.as_ref().is_some_and(|shape| shape.serves(assignment, leg)) {
            self.stop_warm();
        }
        let mut attempt = self.launcher.attempt(assignment, leg, call);
        loop {
            let (mut tree, mut conversation) = match self.take_or_start_warm(assignment, &mut attempt, function) {
                Ok(warm) => warm,
                Err(end) => return attempt.unstarted(end),
            };
            conversation.ask(leg.job, call);
            attempt.supervise(&mut self.desk, &mut tree, Some(&mut conversation), &mut self.buffer);
            if tree.is_running() {
                let outcome = attempt.outcome_of_call(&mut tree, &mut conversation);
                self.warm = Some((tree, conversation));
                return outcome;
            }
            self.forget_warm();
            // A process that ended after its last answer is no fault of this call.
            if attempt.was_stopped() || !conversation.ended_between_calls() {
                return attempt.outcome_of_call(&mut tree, &mut conversation);
            }
        }
    }

    fn take_or_start_warm(
        &mut self,
        assignment: &Assignment,
        attempt: &mut Attempt,
        function: &str,
    ) -> Result<(Tree, Conversation), End> {
        self.may_start(assignment)?;
        if let Some(warm) = self.warm.take() {
            return Ok(warm);
        }
        let started = self.launcher.function(assignment, attempt, function)?;
        self.desk.warm = Some(Shape::of(assignment, attempt.leg));
        Ok(started)
    }

    /// An order may have come while an earlier warm process was being stopped.
    fn may_start(&mut self, assignment: &Assignment) -> Result<(), End> {
        self.desk.run().stop.clone().map_or(Ok(()), Err)?;
        self.launcher.choose_account(assignment)
    }

    fn stop_warm(&mut self) {
        let Some((mut tree, conversation)) = self.warm.take() else { return };
        drop(conversation);
        tree.reap();
        tree.stop(ms(WARM_GRACE_MS));
        while !tree.is_gone() {
            let woken = self.desk.wait(&tree.watched(), tree.next_step());
            tree.read_output(&woken.ready, &mut self.buffer, |_, _| {});
            tree.reap();
            tree.step();
        }
        self.forget_warm();
    }

    fn forget_warm(&mut self) {
        self.desk.warm = None;
        self.launcher.clean_up();
    }
}
