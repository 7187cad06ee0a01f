//! `--share`: workers on one machine, such as the replicas of a compose service, divide it.
//!
//! ```text
//! shares.json   by seat: what that worker has taken. Changed only under its own lock
//! N.lock        locked by the worker in seat N
//! N/            its state directory
//! ```
//!
//! A worker has taken what it offers, or what its tasks hold if that is more, and offers only what
//! the others have not taken. It refuses work beyond its offer. So no core is booked twice while
//! workers come and go, and a newcomer's part grows as the others' tasks end. The cards stay
//! together, with one worker.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{array, process, thread};

use anyhow::Context;
use fairq_common::units::CORE;
use serde::{Deserialize, Serialize};

use crate::clock::{self, Moment, ms};
use crate::options::{GpuIds, Options};
use crate::reconciler::Reconciler;

const REVIEW_EVERY: Duration = ms(1000);
/// A worker lets go of its lock for a moment when it restarts itself.
const SEAT_KEPT: Duration = ms(4000);

/// Cores, and memory.
type Amounts = [u64; 2];
/// What each is divided in.
const UNITS: Amounts = [CORE, 1];
type Seats = BTreeMap<u32, Seat>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Seat {
    holder: String,
    seen_at: Moment,
    taken: Amounts,
    is_leaving: bool,
    has_cards: bool,
}

pub struct Share {
    dir: PathBuf,
    number: u32,
    _lock: File,
    /// The first offer that it sees, before it has changed any.
    whole: Option<Amounts>,
    offers_cards: bool,
    pub due_at: Moment,
}

impl Share {
    /// Takes the lowest free seat, and changes the worker's name, state directory and cards to suit.
    pub fn join(options: &mut Options) -> anyhow::Result<Option<Self>> {
        let Some(dir) = options.share.clone() else { return Ok(None) };
        let share = Self::sit_down(&dir).with_context(|| format!("--share: can't use {}", dir.display()))?;
        options.name =
            Some(format!("{}-{}", options.name.take().unwrap_or_else(crate::offer::host_name), share.number));
        options.state_dir = Some(dir.join(share.number.to_string()));
        if !share.offers_cards && options.fake_gpus.is_empty() {
            options.gpu_ids = GpuIds::Only(Vec::new());
        }
        Ok(Some(share))
    }

    fn sit_down(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let holder = format!("{}:{}", crate::offer::host_name(), process::id());
        loop {
            let file = open(&dir.join("shares.json"))?;
            file.lock()?;
            let mut seats = read(dir, &file)?;
            let own = seats.iter().find(|(_, seat)| seat.holder == holder).map(|(number, _)| *number);
            let number = own.or_else(|| (1..).find(|number| !is_locked(dir, *number))).unwrap_or_default();
            // The seat of a worker that has just ended is worth waiting for: it has the logs.
            if own.is_some() || !seats.contains_key(&number) {
                let lock = open(&lock_file(dir, number))?;
                lock.try_lock()?;
                let are_cards_free = seats.values().all(|seat| !seat.has_cards);
                let seat = seats.entry(number).or_default();
                (seat.holder, seat.seen_at, seat.has_cards) = (holder, clock::now(), seat.has_cards || are_cards_free);
                let offers_cards = seat.has_cards;
                write(&file, &seats)?;
                return Ok(Self {
                    dir: dir.into(),
                    number,
                    _lock: lock,
                    whole: None,
                    offers_cards,
                    due_at: clock::now(),
                });
            }
            drop(file);
            thread::sleep(ms(100));
        }
    }

    /// Brings the offer up to date. True if the cards have fallen to this worker, which must restart
    /// to offer them.
    pub fn review(&mut self, reconciler: &mut Reconciler, is_leaving: bool) -> bool {
        if clock::now() < self.due_at {
            return false;
        }
        self.due_at = clock::now() + REVIEW_EVERY;
        let before = [reconciler.offer().cpus, reconciler.offer().memory];
        let is_first = self.whole.is_none();
        let whole = *self.whole.get_or_insert(before);
        let booked = reconciler
            .running()
            .fold([0, 0], |sum, (_, booking)| [sum[0] + booking.cpus, sum[1] + booking.memory.unwrap_or(0)]);
        let (offer, has_cards) = self.settle(whole, booked, is_leaving).unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::WouldBlock {
                tracing::warn!("--share: can't use {}: {error}", self.dir.display());
            }
            self.due_at = clock::now() + REVIEW_EVERY / 2 + ms(self.number.into());
            (if is_first { [0, 0] } else { before }, false)
        });
        // The scheduler takes no offer of nothing.
        let offer = offer.map(|amount| amount.max(1));
        if offer != before {
            reconciler.resize(offer[0], offer[1]);
        }
        has_cards && !std::mem::replace(&mut self.offers_cards, true)
    }

    /// It never waits for the lock, which a frozen worker could hold.
    fn settle(&self, whole: Amounts, booked: Amounts, is_leaving: bool) -> io::Result<(Amounts, bool)> {
        let file = open(&self.dir.join("shares.json"))?;
        file.try_lock()?;
        let mut seats = read(&self.dir, &file)?;
        let offer = divide(&mut seats, self.number, whole, booked, is_leaving);
        let are_cards_free = !is_leaving && seats.values().all(|seat| !seat.has_cards);
        let seat = seats.entry(self.number).or_default();
        (seat.seen_at, seat.has_cards) = (clock::now(), seat.has_cards || are_cards_free);
        write(&file, &seats).map(|()| (offer, seats[&self.number].has_cards))
    }
}

/// What seat `own` may offer now, which it takes.
fn divide(seats: &mut Seats, own: u32, whole: Amounts, booked: Amounts, is_leaving: bool) -> Amounts {
    seats.entry(own).or_default().is_leaving = is_leaving;
    let staying: Vec<u32> = seats.iter().filter(|(_, seat)| !seat.is_leaving).map(|(number, _)| *number).collect();
    let offer: Amounts = array::from_fn(|at| {
        let Some(rank) = staying.iter().position(|number| *number == own) else { return 0 };
        let (units, count) = (whole[at] / UNITS[at], staying.len() as u64);
        let odd = if rank == 0 { whole[at] % UNITS[at] } else { 0 };
        let due = (units / count + u64::from((rank as u64) < units % count)) * UNITS[at] + odd;
        let others: u64 = seats.iter().filter(|(number, _)| **number != own).map(|(_, seat)| seat.taken[at]).sum();
        due.min(whole[at].saturating_sub(others))
    });
    seats.entry(own).or_default().taken = array::from_fn(|at| offer[at].max(booked[at]));
    offer
}

/// The seats that are in use. A file that a power cut has damaged counts as empty.
fn read(dir: &Path, mut file: &File) -> io::Result<Seats> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let mut seats: Seats =
        serde_json::Deserializer::from_slice(&bytes).into_iter().flatten().next().unwrap_or_default();
    let is_recent = |seat: &Seat| clock::now().checked_sub(seat.seen_at).is_some_and(|age| age < SEAT_KEPT);
    seats.retain(|number, seat| is_recent(seat) || is_locked(dir, *number));
    Ok(seats)
}

/// In one write, so that being killed leaves it whole. [`read`] ignores what is left of a longer one.
fn write(file: &File, seats: &Seats) -> io::Result<()> {
    file.write_all_at(&serde_json::to_vec(seats)?, 0)
}

fn is_locked(dir: &Path, number: u32) -> bool {
    File::open(lock_file(dir, number)).is_ok_and(|file| file.try_lock().is_err())
}

fn lock_file(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("{number}.lock"))
}

/// A task that could open one could lock it.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: Amounts = [5 * CORE, 900];

    #[test]
    fn a_newcomer_gets_cores_only_as_the_tasks_of_others_end() {
        let mut seats = Seats::new();
        let mut offer = |seat, cores| divide(&mut seats, seat, WHOLE, [cores * CORE, 0], false);
        assert_eq!(offer(1, 0), WHOLE);
        assert_eq!([offer(2, 0), offer(1, 5), offer(2, 0)], [[0, 0], [3 * CORE, 450], [0, 450]]);
        assert_eq!([offer(1, 4), offer(2, 0)], [[3 * CORE, 450], [CORE, 450]]);
        assert_eq!([offer(1, 1), offer(2, 1)], [[3 * CORE, 450], [2 * CORE, 450]]);
    }

    #[test]
    fn a_draining_worker_keeps_only_what_its_tasks_hold() {
        let mut seats = Seats::new();
        divide(&mut seats, 2, WHOLE, [0, 0], false);
        assert_eq!(divide(&mut seats, 2, WHOLE, [CORE, 100], true), [0, 0]);
        assert_eq!(divide(&mut seats, 1, WHOLE, [0, 0], false), [4 * CORE, 800]);
    }
}
