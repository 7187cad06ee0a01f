//! The jobs of a fault run.
//!
//! Each attempt appends `start JOB INDEX ATTEMPT WORKER CARD` to the witness, and a like `end` line
//! when it has done its work.

use std::path::Path;

use fastrand::Rng;

use crate::harness::{Value, json};

/// What every worker has.
pub const CORES: f64 = 4.0;
pub const CARDS: usize = 2;
pub const CARD_GIB: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Single,
    /// Of this many tasks, which are short enough to travel in runs.
    Array(u64),
    /// Its first attempt fails, and it has a retry.
    Flaky,
    Broken,
    /// With `max_lost: 0`.
    AtMostOnce,
    /// Of this many nodes.
    Gang(u64),
}

#[derive(Clone, Debug)]
pub struct Job {
    pub key: String,
    pub kind: Kind,
    pub cpus: f64,
    /// Of one card, or 0.
    pub card_gib: u64,
    pub user: u8,
    pub sleep_ms: u64,
}

impl Job {
    pub fn draw(number: usize, rng: &mut Rng) -> Self {
        let kind = match rng.u8(..100) {
            0..2 => Kind::Array(rng.u64(10..=60)),
            2..4 => Kind::Flaky,
            4..5 => Kind::Broken,
            5..10 => Kind::AtMostOnce,
            10..14 => Kind::Gang(2),
            _ => Kind::Single,
        };
        let sleep_ms = match rng.u8(..100) {
            _ if matches!(kind, Kind::Array(_)) => 0,
            0..20 if matches!(kind, Kind::Gang(_)) => rng.u64(500..3000),
            0..1 => rng.u64(2000..8000),
            1..12 => rng.u64(20..300),
            _ => 0,
        };
        Self {
            key: format!("job-{number}"),
            kind,
            cpus: rng.choice([0.5, 0.5, 1.0, 1.0, 2.0]).unwrap(),
            card_gib: rng.choice([0, 0, 0, 0, 4, CARD_GIB]).unwrap(),
            user: rng.u8(..3),
            sleep_ms,
        }
    }

    pub fn tasks(&self) -> u64 {
        if let Kind::Array(tasks) | Kind::Gang(tasks) = self.kind { tasks } else { 1 }
    }

    pub fn spec(&self, witness: &Path) -> Value {
        let facts = "$FAIRQ_JOB_ID $FAIRQ_TASK_INDEX $FAIRQ_ATTEMPT $FAIRQ_WORKER ${FAIRQ_GPU_UUIDS:--}";
        let note = |word| format!("echo {word} {facts} >> '{}'", witness.display());
        let work = if self.sleep_ms > 0 { format!("sleep {}", self.sleep_ms as f64 / 1000.0) } else { ":".into() };
        let (exit, mut spec) = match self.kind {
            Kind::Single => ("true", json!({"max_lost": 100})),
            Kind::Array(tasks) => ("true", json!({"max_lost": 100, "array": format!("0-{}", tasks - 1)})),
            Kind::Flaky => ("[ $FAIRQ_ATTEMPT != 1 ]", json!({"max_lost": 100, "retries": 1})),
            Kind::Gang(nodes) => ("true", json!({"max_lost": 100, "nodes": nodes})),
            Kind::Broken => ("false", json!({"max_lost": 100})),
            Kind::AtMostOnce => ("true", json!({"max_lost": 0})),
        };
        spec["command"] = json!([&note("start"), &work, &note("end"), exit].join(" && "));
        (spec["key"], spec["user"]) = (json!(self.key), json!(format!("user-{}", self.user)));
        spec["cpus"] = json!(self.cpus);
        if self.card_gib > 0 {
            spec["gpu_memory"] = json!(format!("{}GiB", self.card_gib));
        }
        spec
    }
}
