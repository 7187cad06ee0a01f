//! Everything that can be asked of a cluster or told to it, as values.

use fairq_common::config::Config;
use fairq_common::indices::Indices;
use fairq_common::protocol::{FromWorker, Secret};
use fairq_common::request::{Drain, ScheduleChange, Update, Wish};
use fairq_common::spec::{Reply, Signal, Submission};
use fairq_common::time::Millis;
use fairq_common::{JobId, Refusal};
use fairq_policy::Sender;
use fairq_state::Facilities;
use fairq_state::jobs::task::TaskRecord;
use fairq_state::jobs::{Job, JobRecord, Recalled};

pub enum Command {
    Submit {
        submission: Submission,
        sender: Sender,
        message: Message,
    },
    /// Keeps a refused submission, for `fairq jobs --rejected`.
    Reject {
        sender: Sender,
        error: Refusal,
        body: Vec<u8>,
    },
    /// Hands over what was fetched from the store for this turn.
    Recall(Recalled),
    /// `login` is the message's broker-checked `user_id`.
    Hear {
        message: Box<FromWorker>,
        login: String,
    },
    /// A probe has come back through the queue that heartbeats take, so the scheduler has been able to hear for
    /// this many milliseconds more.
    Listened(u64),
    /// After an outage, silence starts anew, and every worker is asked how it stands.
    HearAnew,
    /// It is [`Applied::Skipped`] if the job is not unfinished, unless the change brings it from the store.
    Job {
        id: JobId,
        sender: Sender,
        change: JobChange,
    },
    Admin {
        sender: Sender,
        change: AdminChange,
    },
    /// `user` is whose schedule it is, if the request says so.
    Schedule {
        sender: Sender,
        user: Option<String>,
        name: String,
        change: ScheduleChange,
    },
    /// Without a value, the secret is removed.
    Secret {
        sender: Sender,
        user: String,
        name: String,
        sealed: Option<Secret>,
    },
    /// Says what this leader was started with.
    Equip(Facilities),
    /// A schedule is due. The cluster gives itself this command.
    Fire {
        key: String,
        due_at: Millis,
    },
    /// How sending a letter went.
    Sent {
        channel: String,
        error: Option<String>,
    },
    /// A scheduler's `--config` file. It is [`Applied::Skipped`] if it is the same as the last one applied, so
    /// that a restart doesn't undo what was changed live.
    ApplyConfigFile(Box<Config>),
    /// Charges running work up to now.
    ChargeHolders,
    /// A fresh reading of Redis's memory, and its `maxmemory`.
    MeasureStore {
        used: u64,
        most: Option<u64>,
    },
    /// The oldest entries of the index of finished jobs, with their records. It is [`Applied::Skipped`] if one of
    /// them may stay.
    Expire(Vec<(String, Option<JobRecord>)>),
    /// The bookkeeping that is due once a minute. The cluster gives itself this command.
    KeepBooks,
}

pub enum JobChange {
    /// Stores the sender with the job, to be told of its end.
    Wait,
    Cancel(Option<Indices>),
    /// It must come first in its turn, so that nothing has changed since its page was fetched.
    Retry(Option<Indices>, Box<Reopening>),
    Update(Update),
    Signal(Signal, Option<Indices>),
    Requeue {
        tasks: Option<Indices>,
        warns: bool,
    },
    /// It has the job as it was fetched for this turn, and comes first in the turn like a retry.
    UpdateFinished(Update, Option<Box<Job>>),
    /// Starts a job of an external queue on these workers, all or nothing.
    Place(Vec<String>),
    /// Starts a further task on each host, and answers the sender's caller.
    Exec(fairq_common::request::Exec),
    /// Puts a stream's opening on record.
    OpenStream {
        task: u64,
        to: fairq_common::streams::Target,
    },
}

pub enum AdminChange {
    ApplyConfig {
        config: Box<Config>,
        dry_run: bool,
    },
    /// Without a drain, the worker is resumed.
    Drain {
        worker: String,
        drain: Option<Drain>,
    },
    /// Without a wish, the reservation is removed.
    Reserve {
        name: String,
        wish: Option<Wish>,
    },
    RemoveWorker(String),
    Pause {
        queue: String,
        on: bool,
    },
    /// Sets a total of the cluster, or of one worker. Lowering it stops nothing.
    SetResource {
        name: String,
        total: u64,
        worker: Option<String>,
    },
}

/// What tells one submitted message from another.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// A digest of its `message_id`, its sender and its body.
    pub digest: String,
    /// Only a message with a `message_id` gets a receipt.
    pub has_id: bool,
    pub is_redelivered: bool,
}

/// What was fetched for one page of a retry. There may be a million records, so they come a page a turn.
pub struct Reopening {
    /// The job, unless it is in memory.
    pub stored: Option<Job>,
    /// Records from [`Job::shelves_to_retry`], with their positions.
    pub records: Vec<(u64, TaskRecord)>,
    /// Only the first page is checked against its sender.
    pub is_first: bool,
    pub is_last: bool,
    /// The first page gives the job these settings.
    pub update: Update,
}

#[derive(Debug, PartialEq)]
pub enum Applied {
    Done,
    Skipped,
    Admitted(Admission),
}

#[derive(Debug, Default, PartialEq)]
pub struct Admission {
    pub ids: Vec<JobId>,
    pub is_list: bool,
    /// The ids that repeat an earlier job.
    pub duplicates: Vec<JobId>,
    pub warnings: Vec<String>,
    /// False if every job asked only for its end.
    pub wants_acceptance: bool,
    /// Repeated jobs that are final, and whose end the caller asked for.
    pub finished: Vec<(JobId, Reply)>,
}

impl Applied {
    /// It is empty for any command but a submission.
    pub fn into_admission(self) -> Admission {
        if let Self::Admitted(admission) = self { admission } else { Admission::default() }
    }

    pub(crate) fn done_if(is_done: bool) -> Self {
        if is_done { Self::Done } else { Self::Skipped }
    }
}
