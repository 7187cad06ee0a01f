//! How long tasks have taken, for each group of tasks that tend to be alike.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use fairq_common::spec::JobSpec;

use crate::hashing::{Unhashed, scramble};

const GROUPS_KEPT: usize = 100_000;

#[derive(Default)]
pub struct RunTimes(HashMap<u64, Times, Unhashed>);

/// One group's run times, in milliseconds.
#[derive(Clone, Copy)]
pub struct Times {
    /// The last run counts for half, the one before it for a quarter, and so on.
    pub mean: u64,
    /// The geometric mean, with the same weights. Run times are skewed, so most runs are nearer to this.
    pub typical: u64,
    /// It shrinks by a fifth with each shorter run.
    pub longest: u64,
}

/// What a job's groups are made from.
#[derive(Clone, Copy, Debug)]
pub struct Likeness {
    user: u64,
    /// A digest of the user, the program and the request.
    program: u64,
}

impl Likeness {
    pub fn of(user: &str, spec: &JobSpec) -> Self {
        let mut hasher = DefaultHasher::new();
        user.hash(&mut hasher);
        let (user, task) = (hasher.finish(), spec.task_at(0));
        (&task.program, &task.demand).hash(&mut hasher);
        Self { user, program: hasher.finish() }
    }

    /// From the closest group to the widest: the same program, request and limit; the same limit; and
    /// the user's other jobs with a limit, or without one.
    fn groups(self, limit_ms: Option<u64>) -> [u64; 3] {
        [
            scramble(self.program, limit_ms.unwrap_or(0)),
            scramble(self.user, limit_ms.unwrap_or(0)),
            scramble(self.user, limit_ms.map_or(0, |_| u64::MAX)),
        ]
    }
}

impl RunTimes {
    /// The times of the closest group that has any.
    pub fn of(&self, likeness: Likeness, limit_ms: Option<u64>) -> Option<&Times> {
        likeness.groups(limit_ms).iter().find_map(|group| self.0.get(group))
    }

    /// Whether the user has run anything with this very limit.
    pub fn knows_limit(&self, likeness: Likeness, limit_ms: u64) -> bool {
        self.0.contains_key(&likeness.groups(Some(limit_ms))[1])
    }

    /// True if other users' groups were forgotten to make room.
    pub fn learn(&mut self, likeness: Likeness, limit_ms: Option<u64>, ms: u64) -> bool {
        let is_full = self.0.len() > GROUPS_KEPT;
        if is_full {
            // Half of the groups go. Which half depends on the size, so that no group stays for good.
            let salt = ms ^ self.0.len() as u64;
            self.0.retain(|key, _| scramble(*key, salt).is_multiple_of(2));
        }
        for group in likeness.groups(limit_ms) {
            let times = self.0.entry(group).or_insert(Times { mean: ms, typical: ms, longest: ms });
            *times = Times {
                mean: times.mean.midpoint(ms),
                typical: times.typical.max(1).saturating_mul(ms).isqrt(),
                longest: ms.max(times.longest - times.longest / 5),
            };
        }
        is_full
    }
}
