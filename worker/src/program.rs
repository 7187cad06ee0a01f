//! Finds a task's program among its processes, so that a signal reaches neither the shell around it nor its helpers.

use std::collections::HashMap;

use fairq_common::spec::{self, Signal};

use crate::procs::{self, Stat};

/// bash catches every signal that would end it once it has an EXIT trap. Nobody traps this one on purpose.
const UNWANTED: i32 = libc::SIGVTALRM;

/// These catch USR1 for their own use, and pass on nothing.
const WRAPPERS: [&str; 3] = ["make", "gmake", "xargs"];

#[derive(PartialEq)]
enum Kind {
    Shell,
    Wrapper,
    Program,
}

/// An interactive shell ignores TERM, so those at and below `root` get HUP, as when their terminal closes.
pub fn hang_up_on_shell(root: i32) {
    let family = Stat::read(root).into_iter().chain(procs::descendants(root));
    let has_job_control = |process: &Stat| process.ignores(libc::SIGTSTP) || process.ignores(libc::SIGTTOU);
    let shells = family.filter(|process| process.program().is_some_and(|path| spec::is_shell(&path)));
    shells.filter(has_job_control).for_each(|shell| shell.signal(rustix::process::Signal::HUP));
}

/// Sends a signal to the program among the processes below `root`.
pub fn signal(root: i32, signal: Signal) {
    let mut children: HashMap<i32, Vec<Stat>> = HashMap::new();
    for process in procs::descendants(root).into_iter().filter(|process| !process.is_dead) {
        children.entry(process.parent).or_default().push(process);
    }
    let targets = match signal.is_for_all() {
        true => children.values().flatten().collect(),
        false => find(&children, root, signal.0),
    };
    let Some(signal) = rustix::process::Signal::from_named_raw(signal.0) else { return };
    targets.into_iter().for_each(|process| process.signal(signal));
}

/// The outermost processes that handle the signal. If there is none, a shell that may have a trap for it, or else
/// the outermost that are not shells around others.
fn find(children: &HashMap<i32, Vec<Stat>>, root: i32, number: i32) -> Vec<&Stat> {
    let kind = |process: &Stat| match process.program().unwrap_or_default() {
        path if spec::is_shell(&path) => Kind::Shell,
        path if WRAPPERS.contains(&spec::program_name(&path)) => Kind::Wrapper,
        _ => Kind::Program,
    };
    let may_trap = |process: &Stat| kind(process) == Kind::Shell && process.catches(number) && number != libc::SIGINT;
    let handles = |process: &Stat| match kind(process) {
        Kind::Program => process.catches(number) || process.blocks(number),
        _ => may_trap(process) && !process.catches(UNWANTED),
    };
    let is_program = |process: &Stat| kind(process) == Kind::Program || !children.contains_key(&process.pid);
    let rules: [&dyn Fn(&Stat) -> bool; 3] = [&handles, &may_trap, &is_program];
    let outermost = |rule: &dyn Fn(&Stat) -> bool| {
        let (mut found, mut unread) = (Vec::new(), vec![root]);
        while let Some(parent) = unread.pop() {
            for process in children.get(&parent).into_iter().flatten() {
                if rule(process) { found.push(process) } else { unread.push(process.pid) }
            }
        }
        found
    };
    rules.into_iter().map(outermost).find(|found| !found.is_empty()).unwrap_or_default()
}
