//! Whether the host can start tasks. No I/O and no clock: the daemon runs each [`probe`](super::probe)
//! that this asks for.
//!
//! A quick probe runs every few seconds. A task's fault brings a thorough one, and no task starts
//! until that has answered. A sick host is back when a thorough probe passes.

use std::time::Duration;

use fairq_common::reason::Code;
use fairq_common::{Reason, units};

use super::probe::{Depth, Finding};
use crate::clock::{Moment, ms};
use crate::host_fault::HANG;

/// This is well within the time for which tokio keeps an idle thread. So there is always one for
/// blocking calls, also when the host has none to give.
const INTERVAL: Duration = ms(2000);
const INTERVAL_WHILE_SICK: Duration = ms(1000);
/// A task that could not start costs its job nothing. So the worker stays out for a while even if the
/// probe finds no cause, and twice as long each time, or the task could come back without end.
const FIRST_PAUSE: Duration = ms(1000);
const LONGEST_PAUSE: Duration = ms(30_000);
/// After this long without such a task, the pause is the first again.
const FORGOTTEN_AFTER: Duration = ms(120_000);

#[derive(Default)]
pub struct Health {
    sickness: Option<Reason>,
    /// When a task last had a fault that no probe has looked into.
    doubted_at: Option<Moment>,
    out_until: Moment,
    pause: Duration,
    /// The probe that has not answered yet, and when it began.
    probe: Option<(Depth, Moment)>,
    due_at: Moment,
}

impl Health {
    pub fn sickness(&self) -> Option<&Reason> {
        self.sickness.as_ref()
    }

    /// Whether assignments should wait for a probe's answer.
    pub fn is_in_doubt(&self) -> bool {
        self.doubted_at.is_some() && self.sickness.is_none()
    }

    pub fn is_probing_thoroughly(&self) -> bool {
        matches!(self.probe, Some((Depth::Thorough, _)))
    }

    /// A task that had started has ended by what may be the host's fault.
    pub fn note_fault(&mut self, now: Moment) {
        (self.doubted_at, self.due_at) = (Some(now), now);
    }

    pub fn note_failed_start(&mut self, reason: &Reason, now: Moment) {
        if self.sickness.is_some() {
            return;
        }
        tracing::warn!("a task could not be started: {reason}");
        let is_repeat = now < self.out_until + FORGOTTEN_AFTER;
        self.pause = if is_repeat { (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE) } else { FIRST_PAUSE };
        (self.out_until, self.due_at) = (now + self.pause, now);
        // The fault's own message may quote the job, so the public reason has only its code.
        self.set_sickness(format!("it could not start a task ({})", reason.code));
    }

    /// Gives the probe to start now, if one is due.
    pub fn step(&mut self, now: Moment) -> Option<Depth> {
        if let Some((_, began_at)) = self.probe {
            if now >= began_at + HANG {
                let limit = units::duration(HANG.as_millis() as u64);
                self.set_sickness(format!("its state directory or its name service has not answered for {limit}"));
            }
            return None;
        }
        let depth = if self.sickness.is_some() || self.doubted_at.is_some() { Depth::Thorough } else { Depth::Quick };
        self.probe = (now >= self.due_at).then_some((depth, now));
        self.probe.map(|_| depth)
    }

    pub fn next_step(&self, now: Moment) -> Option<Moment> {
        match self.probe {
            Some((_, began_at)) => Some(began_at + HANG).filter(|at| *at > now),
            None => Some(self.due_at),
        }
    }

    /// Takes the answer of the probe that [`Self::step`] gave.
    pub fn note_probe(&mut self, finding: Option<&Finding>, now: Moment) {
        let Some((depth, began_at)) = self.probe.take() else { return };
        let is_thorough = depth == Depth::Thorough;
        self.doubted_at.take_if(|at| is_thorough && began_at >= *at);
        if let Some(Finding::Disk(message) | Finding::Processes(message)) = finding {
            self.set_sickness(message.clone());
        } else if is_thorough && began_at >= self.out_until && self.sickness.take().is_some() {
            tracing::info!("the host has recovered, and takes tasks again");
        }
        self.due_at = match &self.sickness {
            Some(_) if is_thorough => now + INTERVAL_WHILE_SICK,
            None if self.doubted_at.is_none() => now + INTERVAL,
            _ => now,
        };
    }

    fn set_sickness(&mut self, message: String) {
        if self.sickness.as_ref().is_none_or(|known| known.message != message) {
            tracing::warn!("taking no tasks until the host recovers: {message}");
            self.sickness = Some(Reason::new(Code::Sick, message));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Answers each probe with no finding until the host is well, and gives the time by then.
    fn recover(health: &mut Health, mut now: Moment) -> Moment {
        while health.sickness().is_some() {
            now = health.next_step(now).unwrap();
            assert_eq!(health.step(now), Some(Depth::Thorough));
            health.note_probe(None, now);
        }
        now
    }

    #[test]
    fn starts_that_fail_without_a_cause_take_the_worker_out_for_ever_longer() {
        let mut health = Health::default();
        let mut seconds_out = |now: &mut Moment| {
            health.note_failed_start(&Reason::new(Code::SpawnFailed, "can't start /secret"), *now);
            assert_eq!(health.sickness().unwrap().message, "it could not start a task (spawn_failed)");
            let began_at = *now;
            *now = recover(&mut health, began_at);
            (*now - began_at).as_secs()
        };
        let mut now = ms(5000);
        assert_eq!([(); 7].map(|()| seconds_out(&mut now)), [1, 2, 4, 8, 16, 30, 30]);
        assert_eq!(seconds_out(&mut (now + FORGOTTEN_AFTER)), 1);
    }

    #[test]
    fn a_fault_of_a_running_task_holds_starts_until_a_later_probe_has_passed() {
        let mut health = Health::default();
        assert_eq!(health.step(ms(1)), Some(Depth::Quick));
        health.note_fault(ms(2));
        health.note_probe(None, ms(3));
        assert!(health.is_in_doubt());
        assert_eq!(health.step(ms(3)), Some(Depth::Thorough));
        health.note_probe(None, ms(4));
        assert!(!health.is_in_doubt() && health.sickness().is_none());
    }

    #[test]
    fn a_probe_that_hangs_is_a_sickness_and_gets_no_second() {
        let mut health = Health::default();
        health.step(ms(0));
        assert_eq!((health.step(HANG), health.next_step(HANG)), (None, None));
        assert!(health.sickness().unwrap().message.contains("has not answered for 10s"));
        health.note_probe(None, HANG * 2);
        assert_eq!(recover(&mut health, HANG * 2), HANG * 2);
    }
}
