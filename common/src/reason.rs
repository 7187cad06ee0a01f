//! Why something waits or how it ended, and who may read that.
//!
//! A reason is made from a [`Code`], and each code is declared with its [`Privacy`]. The message of a
//! public code holds only names, numbers and fairq's own words. A message that may quote a command,
//! a variable, a path, a program's output or another reason needs a private code.

use std::borrow::Cow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text;

/// Why something waits, or how it ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Reason {
    /// For programs to branch on.
    pub code: String,
    /// For people to read.
    pub message: String,
}

/// Who may read a reason's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privacy {
    /// Anyone who sees events or lists of jobs.
    Public,
    /// Only those who may read the job's status.
    Private,
}

macro_rules! codes {
    ($($variant:ident = $name:literal, $privacy:ident;)*) => {
        /// The `code` of a [`Reason`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Code {
            $($variant,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The code that has this name, unless it is one of a later release.
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn privacy(self) -> Privacy {
                match self {
                    $(Self::$variant => Privacy::$privacy,)*
                }
            }
        }
    };
}

codes! {
    // Why a job waits.
    Ahead = "ahead", Public;
    BackOff = "back_off", Private;
    Budget = "budget", Public;
    Dependency = "dependency", Public;
    Drain = "drain", Public;
    External = "external", Public;
    Held = "held", Public;
    MaxGpus = "max_gpus", Public;
    MaxParallel = "max_parallel", Public;
    NoFit = "no_fit", Public;
    NoWorkers = "no_workers", Public;
    NotBefore = "not_before", Public;
    Outsider = "outsider", Public;
    OverShare = "over_share", Public;
    QueuePaused = "queue_paused", Public;
    Reservation = "reservation", Public;
    Reserved = "reserved", Public;
    Preempts = "preempts", Public;
    Resource = "resource", Public;
    Resources = "resources", Public;
    ShorterFits = "shorter_fits", Public;
    SmallerFits = "smaller_fits", Public;
    StoreFull = "store_full", Public;
    // How the scheduler ended a task or a job.
    Cancelled = "cancelled", Public;
    Damaged = "damaged", Public;
    DependencyFailed = "dependency_failed", Public;
    GangStopped = "gang_stopped", Private;
    GpuIdle = "gpu_idle", Public;
    JobEnded = "job_ended", Public;
    MaxFailures = "max_failures", Public;
    NotLaunched = "not_launched", Public;
    NotNeeded = "not_needed", Public;
    Preempted = "preempted", Public;
    Requeued = "requeued", Public;
    ResultLost = "result_lost", Public;
    ServiceEnded = "service_ended", Public;
    SetAside = "set_aside", Public;
    Stopped = "stopped", Public;
    TasksFailed = "tasks_failed", Private;
    WorkerLost = "worker_lost", Public;
    // How an attempt ended on its worker.
    CheckpointFailed = "checkpoint_failed", Private;
    CollectFailed = "collect_failed", Private;
    ContainerEngine = "container_engine", Private;
    ContainerImage = "container_image", Private;
    ContainerLost = "container_lost", Private;
    ContainerNetwork = "container_network", Private;
    ContainerStart = "container_start", Private;
    CwdMissing = "cwd_missing", Private;
    ExitCode = "exit_code", Public;
    FetchFailed = "fetch_failed", Private;
    FunctionCrashed = "function_crashed", Private;
    FunctionError = "function_error", Private;
    FunctionProtocol = "function_protocol", Private;
    GpuOutOfMemory = "gpu_out_of_memory", Public;
    KeeperLost = "keeper_lost", Public;
    LogFailed = "log_failed", Private;
    OutOfMemory = "out_of_memory", Public;
    OutputFile = "output_file", Private;
    ResultInvalid = "result_invalid", Private;
    ResultTooLarge = "result_too_large", Public;
    RunAsFailed = "run_as_failed", Private;
    RunAsRefused = "run_as_refused", Public;
    ScratchFailed = "scratch_failed", Private;
    SecretMissing = "secret_missing", Private;
    StdinLost = "stdin_lost", Public;
    ShellIdle = "shell_idle", Public;
    NoPort = "no_port", Public;
    Signal = "signal", Public;
    SpawnFailed = "spawn_failed", Private;
    TimeLimit = "time_limit", Public;
    WorkerStopped = "worker_stopped", Public;
    // Why a worker or a card takes no work.
    CardTaken = "card_taken", Public;
    Drained = "drained", Public;
    Duplicate = "duplicate", Public;
    Failing = "failing", Public;
    GpuEcc = "gpu_ecc", Public;
    GpuFailing = "gpu_failing", Public;
    GpuLost = "gpu_lost", Public;
    GpuUnresponsive = "gpu_unresponsive", Public;
    GpuWithdrawn = "gpu_withdrawn", Public;
    GpuXid = "gpu_xid", Public;
    InvalidWorker = "invalid_worker", Public;
    NameTaken = "name_taken", Public;
    Overbooked = "overbooked", Public;
    Sick = "sick", Public;
    Silent = "silent", Public;
    Stopping = "stopping", Public;
    Unreadable = "unreadable", Public;
    WorkerStopping = "worker_stopping", Public;
    // What a task's owner should know.
    Buffered = "buffered", Public;
    LeftOut = "left_out", Private;
    Leftovers = "leftovers", Private;
    NotBash = "not_bash", Public;
    NotCollected = "not_collected", Private;
    Replaced = "replaced", Private;
    Retry = "retry", Public;
    ScriptCopy = "script_copy", Private;
    Warned = "warned", Public;
    WrongGpu = "wrong_gpu", Public;
    // The field that a task asked too much of.
    Cpus = "cpus", Public;
    GpuMemory = "gpu_memory", Public;
    Gpus = "gpus", Public;
    Memory = "memory", Public;
}

#[doc(hidden)]
impl Reason {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code: code.name().into(), message: message.into() }
    }

    pub fn is(&self, code: Code) -> bool {
        self.code == code.name()
    }

    /// A code that this release doesn't know counts as private.
    pub fn privacy(&self) -> Privacy {
        Code::named(&self.code).map_or(Privacy::Private, Code::privacy)
    }

    /// The reason as anyone may read it.
    pub fn public(&self) -> Cow<'_, Self> {
        match self.privacy() {
            Privacy::Public => Cow::Borrowed(self),
            Privacy::Private => Cow::Owned(self.reworded("the job's status has the details")),
        }
    }

    /// The same code, and so the same privacy, with another message.
    pub fn reworded(&self, message: impl Into<String>) -> Self {
        Self { code: self.code.clone(), message: message.into() }
    }

    /// A worker's reason, cut to a size that is safe to store.
    pub fn shortened(&self, message_bytes: usize) -> Self {
        Self { code: text::excerpt(&self.code), message: text::shorten(&self.message, message_bytes) }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
