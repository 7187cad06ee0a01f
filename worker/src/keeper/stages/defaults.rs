//! The variables that make common programs behave well as a task. A job's or the cluster's own values stand.

use fairq_common::protocol::Assignment;
use fairq_common::units::CORE;

/// A program that writes to a pipe keeps its output back, and loses it when it is stopped.
const UNBUFFERED: [(&str, &str); 2] = [("PYTHONUNBUFFERED", "1"), ("GFORTRAN_UNBUFFERED_PRECONNECTED", "y")];
/// MKL, OpenBLAS, numexpr, PyTorch and `nproc` follow the first. Their own variables are left alone, since those would
/// override a script that sets it.
const THREAD_POOLS: [&str; 9] = [
    "OMP_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
    "JULIA_CPU_THREADS",
    "GOMAXPROCS",
];

pub fn of(assignment: &Assignment, limits_threads: bool) -> impl Iterator<Item = (&'static str, String)> {
    // A gang's launcher starts a process for each card.
    let processes = assignment.gang.as_ref().map_or(1, |_| assignment.booking.cards.len().max(1) as u64);
    let threads = (assignment.booking.cpus.div_ceil(CORE) / processes).max(1);
    let pools = THREAD_POOLS.into_iter().filter(move |_| limits_threads).map(move |name| (name, threads.to_string()));
    UNBUFFERED.into_iter().map(|(name, value)| (name, value.to_owned())).chain(pools)
}
