//! What really runs: when it may start, where, and why it may be stopped.

use fairq_common::JobId;
use fairq_common::protocol::{Booking, Offer, Token};
use fairq_common::time::Millis;

use super::{Witness, is_chosen};
use crate::store::Store;

#[derive(Debug)]
pub struct Process {
    pub job: JobId,
    pub index: u64,
    pub attempt: u32,
    pub token: Token,
    pub worker: String,
    pub booking: Booking,
    /// The id of its gang's launch.
    pub launch: Option<Token>,
    /// For an exec task, the allocation whose booking it shares.
    pub inside: Option<Token>,
}

impl Witness {
    /// Gives its pid.
    pub fn spawn(&mut self, process: Process, offer: &Offer, store: &Store) -> u32 {
        let (pid, task) = (self.processes.len() as u32, (process.job, process.index));
        let earlier = self.attempts.insert((task, process.attempt), pid);
        assert!(earlier.is_none(), "an attempt started twice: {process:?}");
        let booked = process.inside.unwrap_or(process.token);
        assert!(self.booked_in.contains_key(&booked), "a task started that was never booked: {process:?}");
        if process.attempt > 1 {
            self.note("a task ran again");
            let is_recorded = self.ended.get(&task).is_some_and(|(last, _)| last + 1 >= process.attempt);
            assert!(is_recorded, "a task ran again with no failure or loss on record: {process:?}");
        }
        match (process.inside, process.launch) {
            (Some(_), _) => self.note("an exec task ran"),
            (None, Some(launch)) => {
                self.note(if process.attempt > 1 { "a gang's member ran again" } else { "a gang's member ran" });
                self.check_member_start(&process, launch);
            }
            (None, None) => {}
        }
        if process.inside.is_none() {
            self.check_conditions(process.job, process.index);
        }
        self.running.insert(process.token, pid);
        self.processes.push(process);
        let process = &self.processes[pid as usize];
        self.check_room(&process.worker, offer);
        if process.inside.is_none() {
            self.check_terms(process, store);
        }
        pid
    }

    pub fn exit(&mut self, pid: u32, succeeded_at: Option<Millis>) {
        self.running.remove(&self.processes[pid as usize].token);
        self.successes.extend(succeeded_at.map(|at| (pid, at)));
    }

    /// The scheduler stops one task.
    pub fn stop(&mut self, pid: u32, store: &Store) {
        let process = &self.processes[pid as usize];
        let (task, booked) = ((process.job, process.index), process.inside.unwrap_or(process.token));
        if self.preempted.contains(&process.token) {
            return self.note("a task was preempted");
        } else if self.has_setback(process.job, process.attempt) && process.inside.is_none() {
            return self.note("a member was stopped with its gang");
        } else if self.is_needless(task, process.attempt) {
            return self.note("a service was stopped");
        } else if process.inside.is_some()
            && !self.live().any(|host| (host.token, host.job) == (booked, process.job) && store.has_allocation(booked))
        {
            return self.note("an exec task was stopped with its host");
        }
        let mut cancels = self.cancels.iter().filter(|(commit, ..)| *commit > self.booked_in[&booked]);
        let is_cancelled = cancels.any(|(.., cancel)| is_chosen(cancel, task)) || self.gave_up.contains(&task.0);
        assert!(is_cancelled, "a task was stopped that nobody has cancelled: {process:?}");
        self.note("a task was cancelled while it ran");
    }

    /// The scheduler stops a whole run.
    pub fn abort(&mut self, token: Token, store: &Store) {
        assert!(!store.has_allocation(token), "a run was stopped that is still booked: {token}");
        self.note("a stale run was stopped");
    }

    pub(super) fn check_release(&self, token: Token, lost_workers: &[&str]) {
        for process in self.live().filter(|process| process.inside.unwrap_or(process.token) == token) {
            assert!(lost_workers.contains(&&*process.worker), "resources were released under a live task: {process:?}");
        }
    }

    fn live(&self) -> impl Iterator<Item = &Process> {
        self.running.values().map(|pid| &self.processes[*pid as usize])
    }

    /// Stale processes count too.
    fn check_room(&self, worker: &str, offer: &Offer) {
        let bookings = || {
            self.live()
                .filter(|process| process.worker == worker && process.inside.is_none())
                .map(|process| &process.booking)
        };
        let cpus: u64 = bookings().map(|booking| booking.cpus).sum();
        let memory: u64 = bookings().filter_map(|booking| booking.memory).sum();
        assert!(cpus <= offer.cpus && memory <= offer.memory, "the cores or memory of {worker} are overbooked");
        for card in &offer.cards {
            let parts = bookings().flat_map(|booking| &booking.cards).filter(|(uuid, _)| *uuid == card.uuid);
            assert!(parts.map(|(_, bytes)| bytes).sum::<u64>() <= card.memory, "{} is overbooked", card.uuid);
        }
    }

    /// The job is within `max_parallel`, and the ledger has booked
    /// what it asked for.
    fn check_terms(&self, process: &Process, store: &Store) {
        let spec = &self.jobs[&process.job].spec;
        let Some(amounts) = store.ledger.bookings.get(&process.token) else { return };
        let fellows =
            self.live().filter(|other| other.job == process.job && store.ledger.bookings.contains_key(&other.token));
        assert!(fellows.count() as u64 <= spec.max_parallel.unwrap_or(u64::MAX), "max_parallel is passed: {process:?}");
        let (demand, worker) = (&spec.task_at(spec.indices().position_from(process.index)).demand, &process.worker);
        let cpus = process.booking.cpus;
        let is_asked = cpus == demand.cpus() || self.cores.contains(&(process.job, cpus));
        assert!(is_asked, "it has cores that nobody asked for: {process:?}");
        let mut wanted = vec![(format!("cpus:{worker}"), cpus)];
        wanted.extend(demand.memory.map(|bytes| (format!("memory:{worker}"), bytes)));
        wanted.extend(process.booking.cards.iter().map(|(uuid, bytes)| (format!("card:{uuid}"), *bytes)));
        wanted.extend(demand.resources.iter().map(
            |(name, amount)| match process.booking.resources.contains_key(name) {
                true => (format!("local:{worker}\n{name}"), *amount),
                false => (format!("shared:{name}"), *amount),
            },
        ));
        let is_booked = wanted.iter().all(|part| amounts.contains(part));
        assert!(
            is_booked && process.booking.cards.len() == demand.gpus as usize,
            "the ledger holds too little for {process:?}"
        );
    }
}
