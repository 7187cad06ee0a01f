//! The cluster's configuration: cluster.toml, and the `config` of answers.
//!
//! It serialises in the file's own names and units, so what `config show` prints can be applied.

mod budget;
mod channel;
mod check;
mod values;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::budget::{Allowance, LONGEST_PERIOD_DAYS, Period};
pub use self::channel::{BUDGET, Channel, GPU_WITHDRAWN, WORKER_LOST};
pub use self::values::{Budget, Cores, Count, Delay, Duration, Flag, Limit, Names, Policy, Rank, Size, Text, Weight};
use crate::json::is_default;
use crate::spec::DEFAULT_QUEUE;
use crate::time::DAY_MS;

/// The name under `users` whose settings are those of everyone.
pub const EVERY_USER: &str = "*";
/// Half of the `maxmemory` that fairq ships with.
const HISTORY_SIZE: Size = Size(1 << 30);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<Text>,
    pub half_life: Duration,
    pub worker_timeout: Duration,
    /// How long finished jobs, their results and their keys are kept.
    pub retention: Duration,
    /// The cap on finished jobs and their results. The oldest leave before their `retention` ends.
    #[serde(skip_serializing_if = "is_usual_history_size")]
    pub history_size: Size,
    /// The cap on the event log, compressed.
    pub event_log_size: Size,
    /// The cap on the task records of each endless job.
    pub endless_results_size: Size,
    pub require_identity: Flag,
    #[serde(skip_serializing_if = "is_default")]
    pub admins: Names,
    /// The cap on the pending jobs of a user who has none of their own.
    #[serde(skip_serializing_if = "is_default")]
    pub max_pending: Option<Count>,
    /// What a user who has no quota of their own may keep in the file store.
    #[serde(skip_serializing_if = "is_default")]
    pub files_quota: Option<Size>,
    /// The largest snapshot.
    #[serde(skip_serializing_if = "is_default")]
    pub max_upload: Option<Size>,
    /// How long an upload that no job names is kept.
    #[serde(skip_serializing_if = "is_default")]
    pub files_delay: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub vars: BTreeMap<String, Text>,
    #[serde(skip_serializing_if = "is_default")]
    pub users: BTreeMap<String, User>,
    #[serde(skip_serializing_if = "is_default")]
    pub user_groups: BTreeMap<String, UserGroup>,
    /// Patterns of worker names.
    #[serde(skip_serializing_if = "is_default")]
    pub host_groups: BTreeMap<String, Names>,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, Count>,
    #[serde(skip_serializing_if = "is_default")]
    pub channels: BTreeMap<String, Channel>,
    /// Where people reach the dashboard, for the links in notifications.
    #[serde(skip_serializing_if = "is_default")]
    pub dashboard_url: Option<Text>,
    /// Always has `default`.
    pub queues: BTreeMap<String, Queue>,
}

/// Programs of release 1 refuse a configuration with a field that they don't know.
fn is_usual_history_size(size: &Size) -> bool {
    *size == HISTORY_SIZE
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: None,
            half_life: Duration(DAY_MS),
            worker_timeout: Duration(30_000),
            retention: Duration(7 * DAY_MS),
            history_size: HISTORY_SIZE,
            event_log_size: Size(64 << 20),
            endless_results_size: Size(32 << 20),
            require_identity: Flag(false),
            admins: Names::default(),
            max_pending: None,
            files_quota: None,
            max_upload: None,
            files_delay: None,
            vars: BTreeMap::new(),
            users: BTreeMap::new(),
            user_groups: BTreeMap::new(),
            host_groups: BTreeMap::new(),
            resources: BTreeMap::new(),
            channels: BTreeMap::new(),
            dashboard_url: None,
            queues: BTreeMap::from([(DEFAULT_QUEUE.into(), Queue::default())]),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct User {
    #[serde(skip_serializing_if = "is_default")]
    pub weight: Option<Weight>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_gpus: Option<Limit<Count>>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_hours: Option<Limit<Budget>>,
    /// Most jobs that may wait to start.
    #[serde(skip_serializing_if = "is_default")]
    pub max_pending: Option<Count>,
    #[serde(skip_serializing_if = "is_default")]
    pub files_quota: Option<Size>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UserGroup {
    pub members: Names,
    pub weight: Weight,
    #[serde(skip_serializing_if = "is_default")]
    pub max_gpus: Option<Count>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_hours: Option<Budget>,
}

/// What holds for one user, wherever the configuration says it.
pub struct UserSettings {
    pub weight: f64,
    pub max_gpus: Option<u64>,
    pub gpu_hours: Option<Allowance>,
    pub max_pending: Option<u64>,
    pub files_quota: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    pub policy: Policy,
    /// Served before queues of lower rank.
    #[serde(skip_serializing_if = "is_default")]
    pub rank: Rank,
    /// Queues whose running work may be stopped for this one's.
    #[serde(skip_serializing_if = "is_default")]
    pub preempts: Names,
    /// How long a task of this queue runs before it may be preempted.
    #[serde(skip_serializing_if = "is_default")]
    pub min_run_time: Option<Delay>,
    /// How long all the cards of a task of this queue may be idle before waiting work takes them.
    #[serde(skip_serializing_if = "is_default")]
    pub max_gpu_idle: Option<Duration>,
    /// How long a terminal of this queue may go without input and without work before it is ended.
    #[serde(skip_serializing_if = "is_default")]
    pub max_shell_idle: Option<Duration>,
    /// Workers, patterns or host groups. Any, if empty.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Names,
    /// Users or user groups. Anyone, if empty.
    #[serde(skip_serializing_if = "is_default")]
    pub users: Names,
    #[serde(skip_serializing_if = "is_default")]
    pub max_time: Option<Duration>,
    /// It takes jobs, and starts none.
    #[serde(skip_serializing_if = "is_default")]
    pub paused: Flag,
    #[serde(skip_serializing_if = "is_default")]
    pub defaults: JobDefaults,
}

/// A queue's values for the fields that a job leaves out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobDefaults {
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: Option<Cores>,
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<Size>,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: Option<Rank>,
    #[serde(skip_serializing_if = "is_default")]
    pub time_limit: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub grace: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub retries: Option<Count>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_lost: Option<Count>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, Text>,
}

impl Queue {
    pub fn min_run_time_ms(&self) -> u64 {
        self.min_run_time.map_or(30_000, |time| time.0)
    }
}

impl Config {
    /// Each setting comes from the user's own table, else from that of every user, else from the top of the file.
    pub fn settings_of(&self, user: &str) -> UserSettings {
        let tables = [self.users.get(user), self.users.get(EVERY_USER)];
        let tables = || tables.into_iter().flatten();
        UserSettings {
            weight: tables().find_map(|user| user.weight).unwrap_or_default().0,
            max_gpus: tables().find_map(|user| user.max_gpus).and_then(|limit| Some(limit.0?.0)),
            gpu_hours: tables().find_map(|user| user.gpu_hours).and_then(|limit| Some(limit.0?.0)),
            max_pending: tables().find_map(|user| user.max_pending).or(self.max_pending).map(|count| count.0),
            files_quota: tables().find_map(|user| user.files_quota).or(self.files_quota).map(|size| size.0),
        }
    }

    pub fn has_budgets(&self) -> bool {
        self.users.values().any(|user| user.gpu_hours.is_some())
            || self.user_groups.values().any(|group| group.gpu_hours.is_some())
    }

    pub fn group_of(&self, user: &str) -> Option<(&String, &UserGroup)> {
        self.user_groups.iter().find(|(_, group)| group.members.contains(user))
    }

    /// Whether `user` is among `names`, which may also name user groups.
    pub fn lists_user(&self, names: &[String], user: &str) -> bool {
        let in_group = |name: &String| self.user_groups.get(name).is_some_and(|group| group.members.contains(user));
        names.iter().any(|name| name == user || in_group(name))
    }

    /// Whether `worker` is among `hosts`: workers, patterns and host groups. None means any.
    pub fn allows_host(&self, hosts: &[String], worker: &str) -> bool {
        let matches = |pattern: &String| crate::text::matches(pattern, worker);
        let in_group = |name| self.host_groups.get(name).is_some_and(|patterns: &Names| patterns.0.iter().any(matches));
        hosts.is_empty() || hosts.iter().any(|host| matches(host) || in_group(host))
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a config is tables of plain values")
    }
}
