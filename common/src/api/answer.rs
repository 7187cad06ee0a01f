//! What the operations answer, beside `"ok": true`. A type's name is that of its schema.
//!
//! Readers ignore fields that they don't know, so a release may add some.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Raw;
use super::event::Event;
use super::schema::any_object;
use crate::config::{self, Policy};
use crate::files::Digest;
use crate::json::is_default;
use crate::view::{
    Booking, Budget, Channel, Job, Rejected, Reservation, Resource, Schedule, Task, User, Worker, WorkerTimeline,
};
pub use crate::view::{Log, Summary, Why};
use crate::{JobId, Json, Timestamp, units};

macro_rules! pages {
    ($($name:ident { $field:ident: $item:ty })*) => {$(
        #[derive(Debug, Serialize, Deserialize, JsonSchema)]
        pub struct $name {
            pub $field: Vec<$item>,
            /// The `cursor` of the next page, if there is one.
            #[serde(default, skip_serializing_if = "is_default")]
            pub next: Option<String>,
        }
    )*};
}

pages! {
    Bookings { bookings: Booking }
    Files { files: Tree }
    Jobs { jobs: Job }
    Rejections { rejected: Rejected }
    Reservations { reservations: Reservation }
    Schedules { schedules: Schedule }
    Tasks { tasks: Task }
    Timeline { timeline: WorkerTimeline }
    Users { users: User }
    Workers { workers: Worker }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Done {}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct OneSchedule {
    pub schedule: Schedule,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Channels {
    pub channels: Vec<Channel>,
}

/// What one task has left in the file store.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tree {
    /// The task's index.
    pub task: u64,
    pub attempt: u32,
    /// The digest of the tree's manifest, among the blobs of the job's user.
    #[schemars(with = "String")]
    pub digest: Digest,
}

/// Sizes are in bytes.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Store {
    pub user: String,
    pub used: u64,
    pub quota: u64,
    /// The largest snapshot.
    pub max_upload: u64,
    /// What the store has received of this user's files, and has sent of them, since this leader began.
    pub received: u64,
    pub sent: u64,
    /// What an admin should mend.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Secrets {
    pub secrets: Vec<SecretInfo>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretInfo {
    pub name: String,
    pub set_at: Timestamp,
}

/// A job gets `id`, and a list gets `ids`. With `reply: finished` the answer is the `job` itself.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Accepted {
    #[serde(skip_serializing_if = "is_default")]
    pub id: Option<JobId>,
    #[serde(skip_serializing_if = "is_default")]
    pub ids: Vec<JobId>,
    /// A `key` had been used before, so its id is the first job's.
    #[serde(skip_serializing_if = "is_default")]
    pub duplicate: bool,
    /// The `ids` that are such repeats.
    #[serde(skip_serializing_if = "is_default")]
    pub duplicates: Vec<JobId>,
    #[serde(skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub job: Option<Job>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Ping {
    /// It grows whenever a scheduler begins to lead, which is when answers may have been lost.
    #[serde(default)]
    pub epoch: u64,
    /// Where the leader serves the dashboard.
    pub http: Option<String>,
    pub leader: String,
    pub require_identity: bool,
    /// The time on the cluster's clock.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time: Option<Timestamp>,
    /// Whom the cluster takes the asker for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<String>,
    pub version: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub job: Job,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Retried {
    pub job: Job,
    /// The jobs that had been cancelled because of it, and now wait again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub downstream: Vec<JobId>,
    /// Why others of those stay cancelled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Spec {
    /// A value that the asker may not see is null.
    #[schemars(schema_with = "any_object")]
    pub spec: Json,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DryRun {
    pub jobs: Vec<Why>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Execs {
    /// The job's id.
    pub id: JobId,
    pub tasks: Vec<Exec>,
}

/// A task that `exec` has added to a job.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Exec {
    pub host: String,
    pub task: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct OneWorker {
    /// Left out when the request named a queue.
    #[serde(default, skip_serializing_if = "is_default")]
    pub worker: Option<Worker>,
    /// The running jobs that may outlast a timed drain, and the reservations that a drain leaves short.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct OneReservation {
    pub reservation: Reservation,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct OneResource {
    pub resource: Resource,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub usage: Vec<Hours>,
}

/// What a user or a group has used, without decay.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Hours {
    pub core_hours: f64,
    pub gpu_hours: f64,
    /// The part of `gpu_hours` whose use could be measured.
    pub gpu_hours_measured: f64,
    /// The part of `gpu_hours_measured` in which the cards computed.
    pub gpu_hours_used: f64,
    pub jobs: u64,
    pub name: String,
    /// As it stands now, whatever days were asked for. A user's may be that of their group, if that has less left.
    #[serde(skip_serializing_if = "is_default")]
    pub budget: Option<Budget>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Queues {
    pub queues: Vec<Queue>,
}

/// A queue's settings, written as in cluster.toml, and its jobs.
// Unlike `config::Queue`, this type also reads the policies and settings of later releases.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Queue {
    pub name: String,
    pub policy: String,
    #[serde(skip_serializing_if = "is_default")]
    pub rank: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub preempts: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub min_run_time: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_gpu_idle: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_shell_idle: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    /// The patterns of the host groups among its `hosts`.
    #[serde(skip_serializing_if = "is_default")]
    pub group_hosts: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub users: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_time: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub paused: bool,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(schema_with = "any_object")]
    pub defaults: Option<Json>,
    pub pending_jobs: u64,
    pub running_jobs: u64,
}

impl Queue {
    pub fn new(
        name: String,
        settings: config::Queue,
        config: &config::Config,
        pending_jobs: u64,
        running_jobs: u64,
    ) -> Self {
        let config::Queue {
            policy,
            rank,
            preempts,
            min_run_time,
            max_gpu_idle,
            max_shell_idle,
            hosts,
            users,
            max_time,
            paused,
            mut defaults,
        } = settings;
        let policy = match policy {
            Policy::Fair => "fair",
            Policy::Priority => "priority",
            Policy::External => "external",
        };
        // Every account may list the queues, and a variable may be a secret.
        defaults.env.values_mut().for_each(|value| value.0 = "…".into());
        Self {
            name,
            policy: policy.into(),
            rank: rank.0,
            preempts: preempts.0,
            min_run_time: min_run_time.map(|time| units::exact_duration(time.0)),
            max_gpu_idle: max_gpu_idle.map(|time| units::exact_duration(time.0)),
            max_shell_idle: max_shell_idle.map(|time| units::exact_duration(time.0)),
            group_hosts: hosts
                .0
                .iter()
                .filter_map(|name| config.host_groups.get(name))
                .flat_map(|it| it.0.clone())
                .collect(),
            hosts: hosts.0,
            users: users.0,
            max_time: max_time.map(|time| units::exact_duration(time.0)),
            paused: paused.0,
            defaults: (!is_default(&defaults)).then(|| Json::of(&defaults)),
            pending_jobs,
            running_jobs,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Config {
    #[schemars(schema_with = "any_object")]
    pub config: config::Config,
}

/// One page of a snapshot. Only the first has the configuration and the resources.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    /// The `seq` of the first page. Later pages may already show later events.
    pub seq: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub config: Option<Raw<config::Config>>,
    pub resources: BTreeMap<String, Resource>,
    pub workers: Vec<Worker>,
    pub jobs: Vec<Job>,
    /// The `cursor` of the next page, if there is one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub next: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Events {
    pub events: Vec<Raw<Event>>,
    /// The `after` to ask with next.
    pub seq: u64,
    /// The `cursor` of the next page, if the log already has more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub next: Option<String>,
}
