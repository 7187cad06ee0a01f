//! A whole cluster on virtual time, with faults drawn from a seed. See `docs/simulation.md`.
//!
//! The scheduler's core and the worker's `Reconciler` are the real ones. The store, the broker, the
//! keepers and the clients are models, and the witness checks the promises against what they do.

mod clients;
mod faults;
mod found;
mod keeper;
mod leader;
mod machine;
mod network;
mod scenes;
mod store;
mod witness;
mod world;

use std::ops::Range;
use std::sync::Mutex;
use std::{env, panic, thread};

use witness::Tally;
use world::World;

const SEEDS: Range<u64> = 0..200;

/// A long campaign in which one of these never happens has stopped testing it.
const MUST_HAPPEN: &[&str] = &[
    "a commit was fenced",
    "a leader died before its commit",
    "a leader died after its commit",
    "a submission was repeated",
    "an older epoch reached a worker",
    "a running task was adopted",
    "a stale run was stopped",
    "a worker refused a run",
    "a run was cut short",
    "a task was cancelled while it ran",
    "a task met its time limit",
    "a task ran again",
    "a gang's member ran again",
    "a member was stopped with its gang",
    "a service was stopped",
    "an exec task was stopped with its host",
    "a task was preempted",
    "a job expired",
    "an endless job's old results were deleted",
    "a card moved under a running task",
    "a leader took up a gang's retry",
    "a success outlasted a later cancel",
    "a job reached its max_failures",
    "a task started on each",
    "a task started on end",
    "a task started on failure",
    "a task started on start",
    "a task went on after its time limit",
    "a task was requeued on request",
    "a schedule fired",
    "a schedule missed a firing",
    "a task started in its reservation",
    "a task used room before its reservation",
    "a task was stopped for a reservation",
    "a task started before a timed drain",
    "a task started on a new budget",
    "a gang started in one rack",
    "a gang ran again with other nodes",
    "job.retried",
    "worker.lost",
    "worker.removed",
];

#[test]
fn the_promises_hold_under_random_faults() {
    let seeds = env::var("SIMULATION_SEEDS").map_or(SEEDS, |text| {
        let bounds = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
        bounds.filter(|seeds| !seeds.is_empty()).expect("SIMULATION_SEEDS must be a range such as 0..1000")
    });
    let is_long = seeds.end - seeds.start >= SEEDS.end;
    let (tally, failed) = run_all(seeds);
    tally.iter().for_each(|(what, count)| println!("{count:>10}  {what}"));
    if let Some(seed) = failed.iter().min() {
        panic!("seed {seed} broke a promise; see it step by step with: scripts/simulate --trace {seed}");
    }
    for what in MUST_HAPPEN.iter().filter(|_| is_long) {
        assert!(tally.contains_key(*what), "in no seed: {what}");
    }
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let digest = |seed| World::new(seed).run().digest();
    for seed in 0..4 {
        assert_eq!(digest(seed), digest(seed), "seed {seed}");
    }
    assert_ne!(digest(0), digest(1));
}

/// Runs seeds on every core, until one fails.
fn run_all(seeds: Range<u64>) -> (Tally, Vec<u64>) {
    let shared = Mutex::new((seeds, Tally::new(), Vec::new()));
    let next_seed = || {
        let (seeds, _, failed) = &mut *shared.lock().unwrap();
        seeds.next().filter(|_| failed.is_empty())
    };
    let work = || {
        while let Some(seed) = next_seed() {
            let ran = panic::catch_unwind(|| World::new(seed).run().tally);
            let (_, total, failed) = &mut *shared.lock().unwrap();
            match ran {
                Ok(tally) => tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count),
                Err(_) => failed.push(seed),
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    let (_, tally, failed) = shared.into_inner().unwrap();
    (tally, failed)
}
