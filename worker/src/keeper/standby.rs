//! Keeps the event loop running while the main thread hangs in a file system or the name service.
//!
//! No signal ends a call into a hung mount. So the main thread lets go of the event loop for each
//! such call, and if the call lasts, a standby thread runs the loop until the main thread is back.
//! A quick call costs no switch between threads, and the standby of an idle keeper never wakes.
//!
//! If the run must end while the main thread still hangs, the standby ends it and then the keeper.
//! It never gives the loop back in that case, so the main thread can start nothing afterwards.

use std::io::{self, Write};
use std::ops::{Deref, DerefMut};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

use fairq_common::protocol::End;
use fairq_common::reason::Code;
use fairq_common::{Reason, units};

use super::event_loop::EventLoop;
use super::tree::{self, Tree};
use crate::clock::{self, Moment, ms};
use crate::host_fault::HANG;
use crate::wire::FromKeeper;

/// The standby takes over from a call that lasts this long, and then checks the task this often.
const TICK: Duration = ms(100);
/// A call is given this long to return before a stop or a time limit abandons it.
const PATIENCE: Duration = ms(1000);

/// What a blocking call may hang in.
#[derive(Clone, Copy, PartialEq)]
pub enum Blocker {
    /// A path or a name that the job chose, such as "its directory". The job waits for as long as its
    /// time limit allows.
    Lookup(&'static str),
    /// The start of a process, which hangs in the child.
    Spawn,
    /// The worker's own files. A hang there is the host's fault.
    StateDir,
}

/// The main thread's hold on the event loop.
pub struct MainThread {
    shared: &'static Shared,
    /// This is `None` only during a blocking call.
    held: Option<MutexGuard<'static, Guarded>>,
    standby: Thread,
}

struct Shared {
    guarded: Mutex<Guarded>,
    /// The main thread is waiting for the standby to give the loop back.
    is_wanted: AtomicBool,
    alarm: UnixStream,
}

struct Guarded {
    event_loop: EventLoop,
    call: Option<Call>,
}

#[derive(Clone, Copy)]
struct Call {
    blocker: Blocker,
    since: Moment,
}

impl MainThread {
    pub fn start(event_loop: EventLoop) -> io::Result<Self> {
        let alarm = event_loop.alarm()?;
        let guarded = Mutex::new(Guarded { event_loop, call: None });
        let shared: &Shared = Box::leak(Box::new(Shared { guarded, is_wanted: AtomicBool::new(false), alarm }));
        let standby = thread::Builder::new().name("fairq-standby".into()).spawn(|| shared.stand_by())?;
        Ok(Self { shared, held: Some(shared.lock()), standby: standby.thread().clone() })
    }

    /// Makes a call that may hang. Orders may have come by the time it returns.
    pub fn blocking<T>(&mut self, blocker: Blocker, call: impl FnOnce() -> T) -> T {
        if let Some(mut held) = self.held.take() {
            held.call = Some(Call { blocker, since: clock::now() });
        }
        self.standby.unpark();
        let result = call();
        let held = self.shared.guarded.try_lock().unwrap_or_else(|_| self.shared.take_back());
        self.held.insert(held).call = None;
        result
    }
}

impl Deref for MainThread {
    type Target = EventLoop;

    fn deref(&self) -> &EventLoop {
        &self.held.as_ref().expect("a blocking call can't reach the event loop").event_loop
    }
}

impl DerefMut for MainThread {
    fn deref_mut(&mut self) -> &mut EventLoop {
        &mut self.held.as_mut().expect("a blocking call can't reach the event loop").event_loop
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Guarded> {
        self.guarded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_back(&self) -> MutexGuard<'_, Guarded> {
        self.is_wanted.store(true, Ordering::SeqCst);
        let _ = (&self.alarm).write(&[0]);
        let held = self.lock();
        self.is_wanted.store(false, Ordering::SeqCst);
        // The standby may have taken the news of a child's end, so the next wait must look for itself.
        let _ = (&self.alarm).write(&[0]);
        held
    }

    fn stand_by(&self) {
        loop {
            // A call that begins during the sleep makes the next `park` return at once.
            thread::park();
            thread::sleep(TICK);
            if let Ok(mut held) = self.guarded.try_lock()
                && let Some(call) = held.call.filter(|call| clock::now() >= call.since + TICK)
            {
                self.take_over(&mut held.event_loop, call);
            }
        }
    }

    fn take_over(&self, event_loop: &mut EventLoop, call: Call) {
        // The main thread may hang with a report in its hands.
        if let Some(run) = event_loop.run.as_mut().filter(|_| call.blocker == Blocker::StateDir) {
            run.note_change();
        }
        let mut killed_at = None;
        while !self.is_wanted.load(Ordering::SeqCst) {
            // The kernel may have given a SIGCHLD to the thread that hangs, so none is waited for.
            let was_running = event_loop.tree.as_ref().is_some_and(Tree::is_running);
            event_loop.wait(&[], Some(clock::now() + TICK));
            if let Some(tree) = &mut event_loop.tree {
                tree.reap();
                event_loop.enforce_limits(was_running, false);
                event_loop.advance_stop();
            }
            if let Some(due) = event_loop.due_report() {
                event_loop.send_report(due);
            }
            if !self.is_wanted.load(Ordering::SeqCst) && must_abandon(event_loop, call, &mut killed_at) {
                abandon(event_loop);
            }
        }
    }
}

/// Whether to stop waiting for the call. If so, the current task has been given its verdict.
fn must_abandon(event_loop: &mut EventLoop, call: Call, killed_at: &mut Option<Moment>) -> bool {
    let waited = clock::now() - call.since;
    if waited < PATIENCE {
        return false;
    }
    let is_host_hung = call.blocker == Blocker::StateDir && waited >= HANG;
    let Some(run) = &mut event_loop.run else { return is_host_hung || event_loop.should_leave() };
    let has_started = run.has_task_started();
    if has_started && event_loop.tree.as_ref().is_some_and(|tree| !tree.is_gone()) {
        return false;
    }
    let overtime = run.overtime().filter(|_| !has_started).map(|reason| {
        let place = match call.blocker {
            Blocker::Lookup(place) => place,
            Blocker::Spawn => "its program or directory",
            Blocker::StateDir => "the worker's state directory",
        };
        End::Failed(reason.reworded(format!("{reason} before it could start, waiting for {place}")))
    });
    let host_fault = is_host_hung.then(|| {
        let code = if has_started { Code::LogFailed } else { Code::ScratchFailed };
        let limit = units::duration(HANG.as_millis() as u64);
        End::Faulted(Reason::new(code, format!("the worker's state directory has not answered for {limit}")))
    });
    let Some(end) = run.verdict.clone().or(run.stop.clone()).or(overtime).or(host_fault) else { return false };
    if call.blocker == Blocker::Spawn {
        // Until the child exists and is killed, the main thread could still start the task.
        if killed_at.is_none() && tree::kill_all() {
            (*killed_at, run.verdict) = (Some(clock::now()), Some(end));
        }
        return killed_at.is_some_and(|at| clock::now() >= at + PATIENCE);
    }
    run.verdict = Some(end);
    true
}

/// Ends the run, hands back any that was on its way, and exits once the daemon has heard of them.
/// The daemon removes the keeper's files.
fn abandon(event_loop: &mut EventLoop) -> ! {
    event_loop.send(FromKeeper::Stuck);
    loop {
        if let Some(run) = &mut event_loop.run {
            run.abandon();
            event_loop.end_run();
        }
        event_loop.send_final_report(false);
        if event_loop.should_leave() {
            break;
        }
        event_loop.wait(&[], Some(clock::now() + TICK));
    }
    tree::kill_all();
    event_loop.hang_up();
    std::process::exit(0)
}
