//! How a run moves on: its tasks start, end, or are handed back.

use std::ops::Range;

use fairq_common::JobId;
use fairq_common::protocol::{CardUse, End, Outcome, Report, SignalOrder, Started, Token};
use fairq_common::spec::Signal;
use fairq_common::time::Millis;

use super::{Allocations, Ending, RunTask, Stop};
use crate::accounts::CardTime;
use crate::jobs::task::finish_time;

/// Each steer repeats them, in case an earlier one was lost.
const SIGNALS_KEPT: usize = 8;

/// Consecutive tasks of one job that a run never started.
pub struct Returned {
    pub job: JobId,
    pub positions: Range<u64>,
    /// Those of them that were cancelled meanwhile.
    pub cancelled: Vec<u64>,
}

impl Allocations {
    /// Notes a report's revision and progress. True if it says more than that.
    pub fn note_report(&mut self, token: Token, report: &Report) -> bool {
        let allocation = self.edit_unstored(token);
        let is_behind = report.revision <= allocation.revision || report.outcomes.len() < allocation.done as usize;
        if is_behind && report.trouble.is_none() {
            return false;
        }
        allocation.revision = report.revision;
        let is_same_task = report.outcomes.len() == allocation.done as usize && report.keep >= allocation.task_count();
        if is_same_task && report.trouble.is_none() && (allocation.current.is_some() || report.current.is_none()) {
            if let Some((known, reported)) = allocation.current.as_mut().zip(report.current.as_ref()) {
                known.progress.clone_from(&reported.progress);
            }
            return false;
        }
        true
    }

    /// Takes the outcomes of a report, and gives those that are new. Their times are kept between the
    /// assignment and now.
    pub fn end_tasks(&mut self, token: Token, outcomes: Vec<Outcome>, now: Millis) -> Vec<Ending> {
        let allocation = self.edit(token);
        let mut current = allocation.current.take();
        let ending = |(task, mut outcome): (RunTask, Outcome)| {
            let running = current.take();
            if let Some(started) = &mut outcome.started {
                started.at = running
                    .as_ref()
                    .map_or(started.at.clamp(allocation.assigned_at.min(now), now), |running| running.at);
                outcome.micros = outcome.micros.min((now.saturating_sub(started.at) + 1) * 1000 - 1);
            }
            // A cancel doesn't reach back to a success that was only not reported yet.
            let ended_before_cancel =
                finish_time(&outcome).zip(allocation.cancelled_at).is_some_and(|(ended, cancelled)| ended <= cancelled);
            let stop = allocation
                .stops
                .get(&task.place)
                .filter(|_| !(outcome.end == End::Succeeded && ended_before_cancel))
                .cloned();
            Ending { task, outcome, stop, is_lost: false, was_running: running.is_some() }
        };
        let endings: Vec<Ending> =
            allocation.open_tasks().zip(outcomes.into_iter().skip(allocation.done as usize)).map(ending).collect();
        allocation.current = current;
        allocation.done += endings.len() as u32;
        endings
    }

    /// Ends every open task in the same way, without word from the worker.
    pub fn abandon_tasks(&mut self, token: Token, end: &End) -> Vec<Ending> {
        let allocation = self.edit(token);
        let (mut current, mut cards) = (allocation.current.take(), allocation.card_use.take());
        let ending = |task: RunTask| {
            let outcome =
                Outcome { end: end.clone(), started: current.take(), cards: cards.take(), ..Outcome::default() };
            Ending { task, outcome, stop: allocation.stops.get(&task.place).cloned(), is_lost: true, was_running: true }
        };
        let endings = allocation.open_tasks().map(ending).collect();
        allocation.done = allocation.task_count();
        endings
    }

    /// Notes that the next task has started, and gives it with its start, unless that was known.
    pub fn start_task(&mut self, token: Token, mut started: Started, now: Millis) -> Option<(RunTask, Started)> {
        let task = self[token].open_tasks().next().filter(|_| self[token].current.is_none())?;
        let allocation = self.edit(token);
        started.at = started.at.clamp(allocation.assigned_at.min(now), now);
        allocation.current = Some(started.clone());
        Some((task, started))
    }

    /// Asks for a signal to the current task.
    pub fn signal(&mut self, token: Token, signal: Signal) {
        let allocation = self.edit(token);
        let (signals, place) = (&mut allocation.signals, allocation.done);
        signals.push(SignalOrder { number: signals.last().map_or(1, |last| last.number + 1), place, signal });
        signals.drain(..signals.len().saturating_sub(SIGNALS_KEPT));
    }

    /// Cuts the run after its first `keep` tasks.
    pub fn cut(&mut self, token: Token, keep: u32) -> Vec<Returned> {
        let allocation = self.edit(token);
        let (mut length, keep, mut returned) = (allocation.task_count(), keep.max(allocation.done), Vec::new());
        while length > keep
            && let Some((job, start, end)) = allocation.legs.pop()
        {
            let first = end - (end - start).min(u64::from(length - keep));
            length -= (end - first) as u32;
            allocation.legs.extend((first > start).then_some((job, start, first)));
            let cancels = allocation.stops.split_off(&length).into_iter().filter(|(_, stop)| *stop == Stop::Cancel);
            let cancelled = cancels.map(|(place, _)| first + u64::from(place - length)).collect();
            returned.push(Returned { job, positions: first..end, cancelled });
        }
        returned
    }

    /// Takes the current task's running totals of card use, and gives what they add. A new leader can't
    /// know how much of them was entered, so it counts from the first that it hears.
    pub fn advance_card_use(&mut self, token: Token, new: CardUse) -> CardTime {
        let allocation = self.edit_unstored(token);
        let old = allocation.card_use.replace(Box::new(new)).map(|old| *old).unwrap_or_default();
        if std::mem::take(&mut allocation.is_partly_counted) {
            return CardTime::default();
        }
        let measured_ms = new.measured_ms.saturating_sub(old.measured_ms);
        CardTime { measured_ms, used_ms: new.used_ms.saturating_sub(old.used_ms).min(measured_ms) }
    }

    /// A task has ended, so the next one's use of the cards counts from nothing.
    pub fn end_card_use(&mut self, token: Token) {
        let allocation = self.edit_unstored(token);
        (allocation.card_use, allocation.is_partly_counted) = (None, false);
        self.idlers.remove(&token);
    }
}
