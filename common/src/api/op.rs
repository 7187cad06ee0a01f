//! The table of operations. An entry gives, in this order:
//!
//! - a summary, which the OpenAPI document shows;
//! - the type that clients fill in, and the value of `op`;
//! - `on job`, if a request names a job by `job`, or by `key` and `user`;
//! - the type of its [`answer`], and its [`Timing`];
//! - its arguments, each of a kind from [`argument`](super::argument);
//! - the checked [`Request`] that the scheduler carries out.

use serde::ser::{Serialize, SerializeMap, Serializer};

use super::argument::{
    Amount, Argument, AttemptNumber, ByGroup, Cards, Command, Cores, Day, Duration, Flag, IdRange, Label, Limit,
    ManyCards, Name, Names, Number, OverlapName, Parameter, Priority, SecretName, SecretValue, SignalName, Size,
    StateName, StateNames, StreamName, Submission, TaskIndices, Text, Time, TimeLimit, TimeOrDelay,
};
use super::event::Event;
use super::{AnswerSchema, Description, Operation, Paged, Timing, answer};
use crate::fields::Fields;
use crate::request::{self, CODE, JobFilter, JobOp, JobRef, LogQuery, Page, Request, ScheduleChange};
use crate::{Json, Refusal, spec, view};

/// The longest that `logs` waits for output.
pub const LONGEST_LOG_WAIT_MS: u64 = 10_000;

macro_rules! operations {
    ($(
        #[doc = $summary:literal]
        $(#[derive($extra:ident)])?
        $op:ident = $name:literal $(on $job:ident)? -> $answer:ident, $timing:ident {
            $($(#[doc = $about:literal])? $field:ident: $kind:ty,)*
        } => $request:expr;
    )*) => {
        /// Every operation.
        pub const OPERATIONS: &[&Description] = &[$($op::DESCRIPTION,)*];

        $(
            #[doc = $summary]
            #[derive(Clone, Debug, $($extra)?)]
            pub struct $op {
                $(pub $job: JobRef,)?
                $($(#[doc = $about])? pub $field: <$kind as Argument>::Value,)*
            }

            impl Operation for $op {
                type Answer = answer::$answer;
                const DESCRIPTION: &'static Description = &Description {
                    name: $name,
                    summary: $summary.trim_ascii(),
                    parameters: &[
                        $(
                            Parameter::of::<Option<Number>>(stringify!($job), ""),
                            Parameter::of::<Option<Label>>("key", ""),
                            Parameter::of::<Option<Name>>("user", "Whose key it is, and who asks"),
                        )?
                        $(Parameter::of::<$kind>(stringify!($field), concat!($($about)?)),)*
                    ],
                    answer: AnswerSchema::of::<answer::$answer>(stringify!($answer)),
                    timing: Timing::$timing,
                    parse: |_fields| {
                        $(let $field = <$kind>::read(_fields, stringify!($field))?;)*
                        $(let $job = read_job(_fields)?;)?
                        Ok($request)
                    },
                };
            }

            impl Serialize for $op {
                fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    let mut map = serializer.serialize_map(None)?;
                    map.serialize_entry("op", $name)?;
                    $(write_job(&self.$job, &mut map)?;)?
                    $(if let Some(value) = <$kind>::write(&self.$field) {
                        map.serialize_entry(stringify!($field), &value)?;
                    })*
                    map.end()
                }
            }
        )*
    };
}

operations! {
    /// Name the leader
    Ping = "ping" -> Ping, AtOnce {} => Request::Ping;

    /// Read a job
    Status = "status" on job -> Status, AtOnce {} => Request::Job(job, JobOp::Status);

    /// Wait for a job to end
    Wait = "wait" on job -> Status, AtTheEnd {} => Request::Job(job, JobOp::Wait);

    /// Say why a job waits
    Why = "why" on job -> Why, AtOnce {} => Request::Job(job, JobOp::Why);

    /// Read a job as it was submitted; only its owner, with a user_id, gets the values of env
    Spec = "spec" on job -> Spec, AtOnce {} => Request::Job(job, JobOp::Spec);

    /// List a job's tasks
    Tasks = "tasks" on job -> Tasks, AtOnce {
        /// The next of the page before, or the index to start at
        cursor: Option<Label>,
        limit: Option<Limit>,
        state: Option<StateName>,
    } => Request::Job(job, JobOp::Tasks { state, page: Page { cursor, limit } });

    /// Read a task's output
    Logs = "logs" on job -> Log, LongPoll {
        /// The job's first by default
        task: Option<Number>,
        /// The latest by default
        attempt: Option<AttemptNumber>,
        /// stdout or stderr
        stream: Option<StreamName>,
        offset: Option<Number>,
        /// How long to wait for output, up to 10s
        wait: Option<Duration>,
    } => Request::Job(job, JobOp::Logs(LogQuery {
        task,
        attempt,
        stream: stream.unwrap_or_default(),
        offset: offset.unwrap_or(0),
        wait_ms: wait.unwrap_or(0).min(LONGEST_LOG_WAIT_MS),
    }));

    /// List the trees that a job's tasks have left in the file store
    #[derive(Default)]
    Files = "files" on job -> Files, AtOnce {
        /// The next of the page before, or the index to start at
        cursor: Option<Label>,
        limit: Option<Limit>,
        /// List checkpoints, and not collected files
        checkpoint: Option<Flag>,
    } => Request::Job(job, JobOp::Files { is_checkpoint: checkpoint.unwrap_or(false), page: Page { cursor, limit } });

    /// Delete the snapshot, the collected files and the checkpoints of a job that has ended
    RemoveFiles = "remove_files" on job -> Done, AtOnce {} => Request::Job(job, JobOp::RemoveFiles);

    /// Stop a job, or some of its tasks
    Cancel = "cancel" on job -> Status, AtOnce {
        /// All by default
        tasks: Option<TaskIndices>,
    } => Request::Job(job, JobOp::Cancel(tasks));

    /// Run failed and cancelled tasks again, with other resources or limits if you like
    #[derive(Default)]
    Retry = "retry" on job -> Retried, AtOnce {
        /// All by default
        tasks: Option<TaskIndices>,
        /// Also retry the jobs that were cancelled because of it
        downstream: Option<Flag>,
        priority: Option<Priority>,
        queue: Option<Name>,
        /// Or none
        time_limit: Option<TimeLimit>,
        cpus: Option<Cores>,
        memory: Option<Size>,
        gpus: Option<Cards>,
        gpu_memory: Option<Size>,
        gpu_model: Option<Name>,
    } => Request::Job(job, JobOp::Retry {
        tasks,
        downstream: downstream.unwrap_or(false),
        update: check_cards(request::Update {
            priority, queue, time_limit_ms: time_limit, hold: None, cpus, memory, gpus, gpu_memory, gpu_model,
        })?,
    });

    /// Change a job's priority, queue, time limit, resources or hold
    #[derive(Default)]
    Update = "update" on job -> Status, AtOnce {
        priority: Option<Priority>,
        queue: Option<Name>,
        /// Or none
        time_limit: Option<TimeLimit>,
        hold: Option<Flag>,
        cpus: Option<Cores>,
        memory: Option<Size>,
        gpus: Option<Cards>,
        gpu_memory: Option<Size>,
        gpu_model: Option<Name>,
    } => Request::Job(job, update(request::Update {
        priority, queue, time_limit_ms: time_limit, hold, cpus, memory, gpus, gpu_memory, gpu_model,
    })?);

    /// Send a signal to the programs of a job's running tasks
    Signal = "signal" on job -> Status, Unrepeatable {
        signal: SignalName,
        /// All by default
        tasks: Option<TaskIndices>,
    } => Request::Job(job, JobOp::Signal(signal, tasks));

    /// Stop a job's running tasks, and put them back in line without using a retry
    Requeue = "requeue" on job -> Status, Unrepeatable {
        /// All by default
        tasks: Option<TaskIndices>,
        /// Whether a task that has a signal gets that first, which it does by default
        warn: Option<Flag>,
    } => Request::Job(job, JobOp::Requeue { tasks, warns: warn.unwrap_or(true) });

    /// Run a further command on a job's hosts
    Exec = "exec" on job -> Execs, Unrepeatable {
        /// It needs either these or a task
        hosts: Option<Names>,
        /// The index of a running task, beside which it runs
        task: Option<Number>,
        command: Command,
        /// Give it a terminal
        pty: Option<Flag>,
        /// Take its stdin from a stream, which also gets its output
        stdin: Option<Flag>,
    } => Request::Job(job, JobOp::Exec(request::Exec::new(hosts, task, command, [pty, stdin])?));

    /// Start a job of an external queue
    Place = "place" on job -> Status, AtOnce {
        workers: Names,
    } => Request::Job(job, JobOp::Place { workers });

    /// List jobs, newest first
    #[derive(Default)]
    Jobs = "jobs" -> Jobs, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        limit: Option<Limit>,
        user: Option<Name>,
        /// One, or several with commas
        state: Option<StateNames>,
        queue: Option<Name>,
        /// The whole name, where * is any text and ? any character
        name: Option<Label>,
        /// A range, such as 100-120
        ids: Option<IdRange>,
        /// Part of a name or key
        search: Option<Label>,
        /// Leave out the jobs that had ended before this time
        since: Option<Time>,
    } => Request::Jobs(JobFilter { user, states: state.unwrap_or_default(), queue, name, ids, search, since }, Page { cursor, limit });

    /// List refused submissions
    #[derive(Default)]
    Rejected = "rejected" -> Rejections, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        limit: Option<Limit>,
    } => Request::Rejected(Page { cursor, limit });

    /// Count jobs, cards, cores and workers
    Summary = "summary" -> Summary, AtOnce {} => Request::Summary;

    /// List workers and their cards
    #[derive(Default)]
    Workers = "workers" -> Workers, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        limit: Option<Limit>,
    } => Request::Workers(Page { cursor, limit });

    /// List what each job holds on each worker
    #[derive(Default)]
    Bookings = "bookings" -> Bookings, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        /// It counts workers
        limit: Option<Limit>,
    } => Request::Bookings(Page { cursor, limit });

    /// List users, in order of who is next
    #[derive(Default)]
    Users = "users" -> Users, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        limit: Option<Limit>,
    } => Request::Users(Page { cursor, limit });

    /// List queues
    Queues = "queues" -> Queues, AtOnce {} => Request::Queues;

    /// Add up the hours of users or groups
    Usage = "usage" -> Usage, AtOnce {
        /// A UTC date
        from: Option<Day>,
        to: Option<Day>,
        /// user or group
        by: Option<ByGroup>,
    } => usage(from, to, by.unwrap_or(false))?;

    /// Let a worker take no more tasks, now or from some time on
    #[derive(Default)]
    Drain = "drain" -> OneWorker, AtOnce {
        worker: Option<Name>,
        /// In place of a worker
        queue: Option<Name>,
        /// Until then the worker takes only what ends in time
        at: Option<TimeOrDelay>,
        /// Everyone is shown it
        reason: Option<Label>,
    } => drain(worker, queue, Some(request::Drain { at, reason }))?;

    /// Let a worker take tasks again
    Resume = "resume" -> OneWorker, AtOnce {
        worker: Option<Name>,
        /// In place of a worker
        queue: Option<Name>,
    } => drain(worker, queue, None)?;

    /// List reservations, by name
    #[derive(Default)]
    Reservations = "reservations" -> Reservations, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        limit: Option<Limit>,
    } => Request::Reservations(Page { cursor, limit });

    /// Keep cards or hosts for someone, or change the reservation of that name
    #[derive(Default)]
    AddReservation = "add_reservation" -> OneReservation, AtOnce {
        name: Name,
        /// The users and user groups whose jobs may name it
        users: Names,
        /// Now by default
        from: Option<TimeOrDelay>,
        /// It needs either this or until
        duration: Option<Duration>,
        until: Option<TimeOrDelay>,
        /// Without it, the whole hosts are kept
        gpus: Option<ManyCards>,
        gpu_model: Option<Name>,
        /// Workers, patterns or host groups
        hosts: Option<Names>,
    } => Request::Reserve {
        name,
        wish: Some(request::Wish::new(users, from, duration, until, gpus, gpu_model, hosts)?),
    };

    /// Remove a reservation, and leave its jobs
    RemoveReservation = "remove_reservation" -> Done, AtOnce {
        name: Name,
    } => Request::Reserve { name, wish: None };

    /// List what holds each worker and until when: running work, reservations and drains
    #[derive(Default)]
    Timeline = "timeline" -> Timeline, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        /// It counts workers
        limit: Option<Limit>,
    } => Request::Timeline(Page { cursor, limit });

    /// Forget a worker that is gone
    RemoveWorker = "remove_worker" -> Done, AtOnce {
        worker: Name,
    } => Request::RemoveWorker(worker);

    /// Read the state to follow events from
    Snapshot = "snapshot" -> Snapshot, AtOnce {
        /// The next of the page before
        cursor: Option<Label>,
        limit: Option<Limit>,
    } => Request::Snapshot(Page { cursor, limit });

    /// Read the event log
    Events = "events" -> Events, AtOnce {
        /// A seq
        after: Option<Number>,
        /// The next of the page before
        cursor: Option<Label>,
        limit: Option<Limit>,
    } => Request::Events { after: Page { cursor, limit }.number()?.or(after).unwrap_or(0), limit };

    /// Set the total of a resource
    SetResource = "set_resource" -> OneResource, AtOnce {
        name: Name,
        total: Amount,
        /// Count it on this worker, and not across the cluster
        worker: Option<Name>,
    } => Request::SetResource { name, total, worker };

    /// Read the configuration
    Config = "config" -> Config, AtOnce {} => Request::Config;

    /// Replace the configuration
    ApplyConfig = "apply_config" -> Done, AtOnce {
        /// The text of a cluster.toml
        text: Text,
        dry_run: Option<Flag>,
    } => Request::ApplyConfig { text, dry_run: dry_run.unwrap_or(false) };

    /// Say what would become of the first 20 of these jobs, and submit none
    DryRun = "dry_run" -> DryRun, AtOnce {
        jobs: Submission,
    } => Request::DryRun(spec::parse(jobs.get().as_bytes())?);

    /// List schedules, by user and name
    #[derive(Default)]
    Schedules = "schedules" -> Schedules, AtOnce {
        /// The next of the page before
        cursor: Option<Text>,
        limit: Option<Limit>,
        user: Option<Name>,
    } => Request::Schedules { user, page: Page { cursor, limit } };

    /// Add a schedule, or replace the one of that name
    AddSchedule = "add_schedule" -> OneSchedule, AtOnce {
        name: Name,
        /// Five fields, or a period such as @every 10m
        cron: Label,
        /// UTC by default
        timezone: Option<Name>,
        /// skip or allow
        overlap: Option<OverlapName>,
        jobs: Submission,
        /// Whose it is
        user: Option<Name>,
    } => Request::Schedule { name, user, change: ScheduleChange::Add {
        cron,
        timezone: timezone.unwrap_or_else(|| "UTC".into()),
        overlap: overlap.unwrap_or_default(),
        jobs: Json::of(&jobs),
    }};

    /// Let a schedule submit nothing
    PauseSchedule = "pause_schedule" -> OneSchedule, AtOnce {
        name: Name,
        /// Whose it is
        user: Option<Name>,
    } => Request::Schedule { name, user, change: ScheduleChange::Pause(true) };

    /// Let a paused schedule go on from now
    ResumeSchedule = "resume_schedule" -> OneSchedule, AtOnce {
        name: Name,
        /// Whose it is
        user: Option<Name>,
    } => Request::Schedule { name, user, change: ScheduleChange::Pause(false) };

    /// Submit a schedule's jobs now
    RunSchedule = "run_schedule" -> OneSchedule, Unrepeatable {
        name: Name,
        /// Whose it is
        user: Option<Name>,
    } => Request::Schedule { name, user, change: ScheduleChange::Run };

    /// Remove a schedule, and leave its jobs
    RemoveSchedule = "remove_schedule" -> Done, AtOnce {
        name: Name,
        /// Whose it is
        user: Option<Name>,
    } => Request::Schedule { name, user, change: ScheduleChange::Remove };

    /// Say what a user has in the file store, and may have
    Store = "store" -> Store, AtOnce {
        user: Option<Name>,
    } => Request::Store { user };

    /// List the names of a user's secrets
    Secrets = "secrets" -> Secrets, AtOnce {
        user: Option<Name>,
    } => Request::Secrets { user };

    /// Store a secret, or replace the one of that name
    SetSecret = "set_secret" -> Done, AtOnce {
        name: SecretName,
        value: SecretValue,
        /// Whose it is
        user: Option<Name>,
    } => Request::Secret { name, user, value: Some(value) };

    /// Remove a secret
    RemoveSecret = "remove_secret" -> Done, AtOnce {
        name: SecretName,
        /// Whose it is
        user: Option<Name>,
    } => Request::Secret { name, user, value: None };

    /// List the channels for notifications, and how they fare
    Channels = "channels" -> Channels, AtOnce {} => Request::Channels;
}

macro_rules! paged {
    ($($op:ident of $item:ty,)*) => {$(
        impl Paged for $op {
            type Item = $item;

            fn page(&mut self) -> (&mut Option<String>, &mut Option<u64>) {
                (&mut self.cursor, &mut self.limit)
            }
        }
    )*};
}

paged! {
    Bookings of view::Booking,
    Events of Event,
    Files of answer::Tree,
    Jobs of view::Job,
    Rejected of view::Rejected,
    Reservations of view::Reservation,
    Timeline of view::WorkerTimeline,
    Schedules of view::Schedule,
    Tasks of view::Task,
    Users of view::User,
    Workers of view::Worker,
}

impl Tasks {
    /// Asks for a job's tasks in any state, from the first.
    pub fn of(job: crate::JobId) -> Self {
        Self { job: job.into(), cursor: None, limit: None, state: None }
    }
}

fn read_job(fields: &Fields) -> Result<JobRef, Refusal> {
    fields.one_of(&["job", "key"])?;
    Ok(match (Label::find(fields, "key")?, Name::find(fields, "user")?) {
        (Some(key), user) => JobRef::Key { key, user },
        (None, Some(user)) => JobRef::AskedBy { id: Number::read(fields, "job")?, user },
        (None, None) => JobRef::Id(Number::read(fields, "job")?),
    })
}

fn write_job<M: SerializeMap>(job: &JobRef, map: &mut M) -> Result<(), M::Error> {
    match job {
        JobRef::Id(id) => map.serialize_entry("job", id),
        JobRef::AskedBy { id, user } => map.serialize_entry("job", id).and_then(|()| map.serialize_entry("user", user)),
        JobRef::Key { key, user } => map.serialize_entry("key", key).and_then(|()| map.serialize_entry("user", user)),
    }
}

fn update(update: request::Update) -> Result<JobOp, Refusal> {
    if update == request::Update::default() {
        return Err(Refusal::new(
            CODE,
            "nothing to update; give priority, queue, time_limit, hold or a resource such as memory",
        ));
    }
    check_cards(update).map(JobOp::Update)
}

fn check_cards(update: request::Update) -> Result<request::Update, Refusal> {
    if update.gpus == Some(0) && (update.gpu_memory.is_some() || update.gpu_model.is_some()) {
        return Err(Refusal::new(CODE, "gpus is 0, but gpu_memory or gpu_model asks for a card").at("gpus"));
    }
    Ok(update)
}

fn usage(from_day: Option<u64>, to_day: Option<u64>, by_group: bool) -> Result<Request, Refusal> {
    if from_day.zip(to_day).is_some_and(|(from, to)| from > to) {
        return Err(Refusal::new(CODE, "to is before from").at("to"));
    }
    Ok(Request::Usage { from_day, to_day, by_group })
}

fn drain(worker: Option<String>, queue: Option<String>, drain: Option<request::Drain>) -> Result<Request, Refusal> {
    match (worker, queue) {
        (Some(worker), None) => Ok(Request::Drain { worker, drain }),
        (None, Some(_)) if drain.as_ref().is_some_and(|drain| *drain != request::Drain::default()) => {
            Err(Refusal::new(CODE, "at and reason are for a worker, and not for a queue").at("queue"))
        }
        (None, Some(queue)) => Ok(Request::Pause { queue, on: drain.is_some() }),
        (Some(_), Some(_)) => Err(Refusal::new(CODE, "queue and worker exclude one another").at("queue")),
        (None, None) => Err(Refusal::new(CODE, "worker is missing").at("worker")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::parse;
    use crate::json::to_bytes;
    use crate::protocol::Stream;

    #[track_caller]
    fn assert_means(typed: &impl Operation, written: serde_json::Value) {
        assert_eq!(parse(&to_bytes(typed)).unwrap(), parse(&to_bytes(&written)).unwrap());
    }

    #[test]
    fn a_typed_request_means_what_its_json_does() {
        let (job, key) = (|| JobRef::Id(7), JobRef::Key { key: "k".into(), user: Some("ana".into()) });
        assert_means(&Status { job: key }, json!({"op": "status", "key": "k", "user": "ana"}));
        for indices in ["3", "10-19, 4", "0-99:3", "5-"] {
            let tasks = Some(TaskIndices::parse("tasks", indices).unwrap());
            assert_means(&Cancel { job: job(), tasks }, json!({"op": "cancel", "job": 7, "tasks": indices}));
        }
        for (time_limit, written) in [(Some(None), "none"), (Some(Some(5_400_000)), "1h 30m")] {
            let update = Update { job: job(), priority: Some(-2), time_limit, hold: Some(false), ..Update::default() };
            let written = json!({"op": "update", "job": 7, "priority": -2, "time_limit": written, "hold": false});
            assert_means(&update, written);
        }
        let stream = Some(Stream::Stderr);
        assert_means(
            &Logs { job: job(), task: Some(2), attempt: None, stream, offset: Some(9), wait: Some(0) },
            json!({"op": "logs", "job": 7, "task": 2, "stream": "stderr", "offset": 9}),
        );
        for written in [json!("echo a b"), json!(["echo", "a b"])] {
            let exec = Exec {
                job: job(),
                hosts: Some(vec!["w".into()]),
                task: None,
                command: Command::parse("command", &written).unwrap(),
                pty: None,
                stdin: None,
            };
            assert_means(&exec, json!({"op": "exec", "job": 7, "hosts": "w", "command": written}));
        }
        assert_means(
            &Usage { from: Some(0), to: Some(20_812), by: Some(true) },
            json!({"op": "usage", "from": "1970-01-01", "to": "2026-12-25", "by": "group"}),
        );
    }

    #[test]
    fn typed_text_is_refused_in_the_schedulers_words() {
        let sent = parse(br#"{"op": "update", "job": 1, "priority": "high"}"#).unwrap_err();
        assert_eq!(Priority::parse("priority", "high").unwrap_err(), sent);
        assert_eq!(<Option<Priority>>::parse("priority", &None::<String>), Ok(None));
    }
}
