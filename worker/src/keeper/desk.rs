//! Where a keeper waits. While it does, it takes the daemon's orders, sends reports that are due,
//! and lets a new daemon take over.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fairq_common::protocol::{Assignment, End, Token};
use fairq_common::reason::Code;
use fairq_common::{Reason, units};
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGCHLD, SIGTERM};

use super::line::Line;
use super::run::Run;
use crate::clock::{self, Moment, ms};
use crate::state::StateDir;
use crate::wire::{DEFAULT_TIMEOUT_MS, FromKeeper, Record, Setup, Shape, ToKeeper};

/// `poll` doesn't count a suspend, so deadlines are checked at least this often.
const LONGEST_WAIT: Duration = ms(1000);

pub struct Desk {
    state: StateDir,
    id: Token,
    listener: UnixListener,
    line: Option<Line>,
    /// When the last daemon went away. Set exactly when there is no line.
    alone_since: Option<Moment>,
    timeout: Duration,
    /// Gets a byte for each signal.
    signals: UnixStream,
    terminated: Arc<AtomicBool>,
    dismissed: bool,
    setup: Option<Setup>,
    run: Option<Run>,
    /// The last run, if its final report could not be stored.
    unstored: Option<Record>,
    /// For the next final report.
    blank: Option<File>,
    pub warm: Option<Shape>,
}

pub struct Woken {
    pub child_ended: bool,
    /// For each of the watched files.
    pub ready: Vec<bool>,
}

impl Desk {
    pub fn open(state: StateDir, id: Token, listener: UnixListener) -> io::Result<Self> {
        let (signals, alarm) = UnixStream::pair()?;
        signals.set_nonblocking(true)?;
        let terminated = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGTERM, terminated.clone())?;
        signal_hook::low_level::pipe::register(SIGTERM, alarm.try_clone()?)?;
        signal_hook::low_level::pipe::register(SIGCHLD, alarm)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            state,
            id,
            listener,
            line: None,
            alone_since: Some(clock::now()),
            timeout: ms(DEFAULT_TIMEOUT_MS),
            signals,
            terminated,
            dismissed: false,
            setup: None,
            run: None,
            unstored: None,
            blank: None,
            warm: None,
        })
    }

    /// `None` if the daemon that started this keeper went away first.
    pub fn wait_for_setup(&mut self) -> Option<Setup> {
        self.accept();
        while self.setup.is_none() && !self.should_leave() {
            self.wait(&[], None);
        }
        self.setup.take()
    }

    pub fn assignment(&self) -> Option<Rc<Assignment>> {
        self.run.as_ref().map(|run| run.assignment.clone())
    }

    pub fn run(&mut self) -> &mut Run {
        self.run.as_mut().expect("tasks are executed only within a run")
    }

    /// For an idle keeper. A new daemon would dismiss it, so it waits for one only with a result.
    pub fn should_leave(&self) -> bool {
        let is_needless = self.line.is_none() && self.unstored.is_none();
        self.dismissed || is_needless || self.is_abandoned() || self.terminated.load(Ordering::Relaxed)
    }

    pub fn has_daemon(&self) -> bool {
        self.line.is_some()
    }

    fn is_abandoned(&self) -> bool {
        self.alone_since.is_some_and(|since| clock::now() >= since + self.timeout)
    }

    /// Returns when a watched file is ready, at the deadline, or sooner.
    pub fn wait(&mut self, watched: &[(BorrowedFd, PollFlags)], deadline: Option<Moment>) -> Woken {
        let can_report = self.line.as_ref().is_none_or(Line::is_flushed);
        let run_deadline = self.run.as_ref().and_then(|run| run.next_step(can_report));
        let abandoned_at = self.alone_since.filter(|_| !self.is_abandoned()).map(|since| since + self.timeout);
        let timeout = clock::earliest([deadline, run_deadline, abandoned_at])
            .and_then(|deadline| deadline.saturating_sub(clock::now()).min(LONGEST_WAIT).try_into().ok());

        let own = [(self.signals.as_fd(), PollFlags::IN), (self.listener.as_fd(), PollFlags::IN)];
        let all = watched.iter().copied().chain(own).chain(self.line.as_ref().map(Line::watched));
        let mut fds: Vec<PollFd> = all.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        let interrupted = poll(&mut fds, timeout.as_ref()).is_err();
        let mut ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let own = ready.split_off(watched.len());

        let child_ended = (own[0] || interrupted) && self.signals.read(&mut [0; 64]).is_ok();
        // The old line is read to its end first, so the greeting covers all that its daemon sent.
        if own[1] || own.get(2) == Some(&true) {
            self.exchange();
        }
        if own[1] {
            self.accept();
        }
        self.tend_run(can_report);
        Woken { child_ended, ready }
    }

    fn exchange(&mut self) {
        let Some((messages, is_open)) = self.line.as_mut().map(Line::exchange) else { return };
        for message in messages {
            match (message, &mut self.run) {
                (ToKeeper::Setup(setup), _) => self.setup = Some(setup),
                (ToKeeper::TimeoutMs(timeout), _) => self.timeout = ms(timeout),
                (ToKeeper::Start(start), None) => (self.run, self.unstored) = (Some(Run::new(start)), None),
                (ToKeeper::Steer(steer), Some(run)) => run.steer(steer),
                (ToKeeper::Stop(end), Some(run)) => run.stop_with(end),
                (ToKeeper::Cards(glance), Some(run)) => run.hear_of_cards(glance),
                (ToKeeper::Leave, _) => self.dismissed = true,
                _ => {}
            }
        }
        if !is_open {
            (self.line, self.alone_since) = (None, Some(clock::now()));
        }
    }

    fn accept(&mut self) {
        let Ok(mut line) = self.listener.accept().and_then(|(stream, _)| Line::new(stream)) else { return };
        let record = self.run.as_mut().map(|run| run.record(self.id)).or_else(|| self.unstored.clone());
        let warm = self.warm.as_ref().map(|shape| shape.booking.clone());
        line.send(&FromKeeper::Hello { pid: std::process::id() as i32, record, warm });
        (self.line, self.alone_since) = (Some(line), None);
    }

    fn tend_run(&mut self, can_report: bool) {
        let is_abandoned = self.is_abandoned();
        let Some(run) = &mut self.run else { return };
        let mut interrupt =
            |message: String| run.stop_with(End::Interrupted(Reason::new(Code::WorkerStopped, message)));
        if self.terminated.load(Ordering::Relaxed) {
            interrupt("the task's keeper got SIGTERM, as when its host shuts down".into());
        } else if is_abandoned {
            let timeout = units::duration(self.timeout.as_millis() as u64);
            interrupt(format!("the worker was not running for {timeout}, so the task was stopped"));
        }
        run.hand_back_if_overstaying();
        if can_report && run.is_report_due() {
            let is_worth_storing = run.has_changed();
            let record = run.record(self.id);
            if is_worth_storing {
                // It matters only if keeper and daemon both die, and the attempt is lost then anyway.
                let _ = self.state.store(&record);
            }
            self.send(FromKeeper::Report { report: record.report, warm: None });
        }
    }

    /// Stores the final report before it is sent, so that it survives the daemon that receives it.
    pub fn finish_run(&mut self) {
        let Some(run) = self.run.take() else { return };
        let record = run.into_final_record(self.id);
        // A rename over an earlier record would make ext4 write to the disk at once.
        let blank = self.blank.take_if(|_| !self.state.has_record(record.report.token));
        let is_stored = blank.is_some_and(|blank| self.state.store_in(blank, self.id, &record).is_ok())
            || self.state.store(&record).is_ok();
        self.unstored = (!is_stored).then(|| record.clone());
        self.send(FromKeeper::Report { report: record.report, warm: self.warm.clone() });
        self.blank = self.blank.take().or_else(|| self.state.make_blank(self.id));
    }

    pub fn send(&mut self, message: FromKeeper) {
        if let Some(line) = &mut self.line {
            line.send(&message);
        }
    }
}
