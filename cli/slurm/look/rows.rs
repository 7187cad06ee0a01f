//! fairq's jobs as Slurm's: a row for each job or element of an array, and one for an array's elements that wait.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use fairq_common::api::op;
use fairq_common::indices::Indices;
use fairq_common::{Job, JobId, Reason, State, Task, Timestamp};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::select::{self, ASKED_AT_ONCE};
use crate::selection::UNFINISHED;
use crate::session::Session;
use crate::slurm::ids::{self, Name};
use crate::slurm::launch::Exit;
use crate::slurm::submit::values;
use crate::slurm::{hostlist, times};

/// A code and a name.
pub type SlurmState = (&'static str, &'static str);

pub const STATES: [SlurmState; 9] = [
    ("PD", "PENDING"),
    ("R", "RUNNING"),
    ("CG", "COMPLETING"),
    ("CD", "COMPLETED"),
    ("CA", "CANCELLED"),
    ("F", "FAILED"),
    ("TO", "TIMEOUT"),
    ("NF", "NODE_FAIL"),
    ("OOM", "OUT_OF_MEMORY"),
];
/// Slurm has these too, so they may be asked for.
const OTHER_STATES: &str = "BF BOOT_FAIL CF CONFIGURING DL DEADLINE PR PREEMPTED RD RESV_DEL_HOLD RF REQUEUE_FED RH REQUEUE_HOLD \
    RQ REQUEUED RS RESIZING RV REVOKED SI SIGNALING SE SPECIAL_EXIT SO STAGE_OUT ST STOPPED S SUSPENDED";
const REASONS: [(&str, &str); 20] = [
    ("budget", "AssocGrpGRESMinutes"),
    ("reservation", "Reservation"),
    ("drain", "ReqNodeNotAvail"),
    ("resources", "Resources"),
    ("reserved", "Priority"),
    ("over_share", "Priority"),
    ("resource", "Licenses"),
    ("dependency", "Dependency"),
    ("not_before", "BeginTime"),
    ("back_off", "BeginTime"),
    ("held", "JobHeldUser"),
    ("set_aside", "JobHeldAdmin"),
    ("max_parallel", "JobArrayTaskLimit"),
    ("queue_paused", "PartitionDown"),
    ("no_fit", "PartitionConfig"),
    ("no_workers", "ReqNodeNotAvail"),
    ("max_gpus", "QOSMaxGRESPerUser"),
    ("time_limit", "TimeLimit"),
    ("exit_code", "NonZeroExitCode"),
    ("out_of_memory", "OutOfMemory"),
];
/// An array's waiting elements beyond these are taken to be all that follow.
const PENDING_READ: u64 = 1000;

#[derive(Default)]
pub struct Wanted<'a> {
    /// The elements of arrays that have ended.
    pub ended: bool,
    /// A row for each waiting element.
    pub unfolds: bool,
    /// Says which of the listed jobs need their tasks.
    pub needs_task: Option<&'a (dyn Fn(&Job) -> bool + Sync)>,
    /// Only the elements that these name, if there are any.
    pub names: &'a [Name],
}

#[derive(Clone)]
pub struct Row {
    pub job: Arc<Job>,
    pub element: Element,
    /// The element, or the job's first task, if that has been read.
    pub task: Option<Box<Task>>,
    /// Empty unless they are known.
    pub workers: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub enum Element {
    None,
    One(u64),
    Waiting(String),
}

pub async fn of(jobs: Vec<Job>, wanted: &Wanted<'_>, session: &Session<'_>) -> Result<Vec<Row>> {
    let is_plain = |job: &Job| count(job) == 1 && !job.tags.contains_key("array") && !job.endless;
    let (plain, others): (Vec<_>, _) =
        jobs.into_iter().partition(|job| is_plain(job) && !wanted.needs_task.is_some_and(|needs| needs(job)));
    let mut rows: Vec<Row> = stream::iter(others)
        .map(|job| of_one(job, wanted, session))
        .buffer_unordered(ASKED_AT_ONCE)
        .try_concat()
        .await?;
    rows.extend(plain.into_iter().map(Row::whole));
    rows.sort_by_key(|row| (row.job.id, row.index().unwrap_or(u64::MAX)));
    Ok(rows)
}

async fn of_one(mut job: Job, wanted: &Wanted<'_>, session: &Session<'_>) -> Result<Vec<Row>> {
    let is_array = job.tags.contains_key("array") && select::index_of(&job).is_none();
    let is_known = job.tags.contains_key("slurm") && (is_array || !wanted.needs_task.is_some_and(|needs| needs(&job)));
    if job.tasks.is_empty() && !is_known {
        job = select::status(job.id, session).await?.unwrap_or(job);
    }
    if !is_array && (job.nodes.is_some() || job.tags.contains_key("slurm") || (count(&job) == 1 && !job.endless)) {
        return Ok(vec![Row::whole(job)]);
    }
    let chosen =
        Vec::from_iter(wanted.names.iter().filter(|name| name.job == job.id).map(|name| name.elements.as_ref()));
    let is_chosen =
        |index: u64| chosen.is_empty() || chosen.iter().any(|it| it.is_none_or(|it| it.position_of(index).is_some()));
    let unfolds = wanted.unfolds || (!chosen.is_empty() && chosen.iter().all(Option::is_some));
    let (tasks, waiting) = elements(&job, wanted.ended && !job.endless, session).await?;
    job.tasks.clear();
    let job = Arc::new(job);
    let row = |element, task: Option<Task>| {
        let workers =
            task.iter().filter(|task| task.state != State::Pending).filter_map(|task| task.worker.clone()).collect();
        Row { job: job.clone(), element, task: task.map(Box::new), workers }
    };
    let mut rows = Vec::from_iter(
        tasks.into_iter().filter(|task| is_chosen(task.index)).map(|task| row(Element::One(task.index), Some(task))),
    );
    let waiting = Vec::from_iter(waiting.into_iter().filter(|index| is_chosen(*index)));
    if unfolds {
        rows.extend(waiting.into_iter().map(|index| row(Element::One(index), None)));
    } else if !waiting.is_empty() {
        let most = job.tags.get("array").and_then(|it| it.find('%').map(|at| &it[at..])).unwrap_or_default();
        rows.push(row(Element::Waiting(hostlist::ranges(&waiting) + most), None));
    }
    Ok(rows)
}

/// An array's tasks that have been tried or have ended, and the indices of the others.
async fn elements(job: &Job, wants_ended: bool, session: &Session<'_>) -> Result<(Vec<Task>, Vec<u64>)> {
    let indices: Option<Indices> =
        job.tags.get("array").and_then(|it| values::array(it).ok()).map(|(indices, _)| indices);
    let from = |position| indices.iter().flat_map(move |it| (position..it.count()).map(|at| it.index_at(at)));
    if job.started_at.is_none() && indices.as_ref().is_some_and(|it| it.count() == job.counts.pending) {
        return Ok((Vec::new(), from(0).collect()));
    }
    let (client, counts, mut tasks) = (session.client().await?, job.counts, BTreeMap::new());
    let ended =
        [(State::Succeeded, counts.succeeded), (State::Failed, counts.failed), (State::Cancelled, counts.cancelled)];
    // In this order, a task that moves on meanwhile is seen at least once.
    let open = UNFINISHED.iter().copied().filter(|_| !job.state.is_final());
    let ended = ended
        .into_iter()
        .filter(|(_, count)| wants_ended && (*count > 0 || !job.state.is_final()))
        .map(|(state, _)| state);
    let mut rest = None;
    for state in open.chain(ended) {
        let request = op::Tasks { job: job.id.into(), state: Some(state), cursor: None, limit: None };
        let list = client.list(request, (state == State::Pending).then_some(PENDING_READ)).await?;
        rest = rest.or(list.next.as_ref().and_then(|next| next.parse::<u64>().ok()));
        tasks.extend(list.read()?.into_iter().filter(|task| !task.exec).map(|task| (task.index, task)));
    }
    let later = rest.zip(indices.as_ref()).into_iter().flat_map(|(index, all)| from(all.position_from(index)));
    let later = Vec::from_iter(later.filter(|index| !tasks.contains_key(index)));
    let (fresh, tried): (Vec<_>, _) =
        tasks.into_values().partition(|task| task.state == State::Pending && task.attempt == 0);
    Ok((tried, fresh.iter().map(|task| task.index).chain(later).collect()))
}

pub fn is_native_array(job: &Job) -> bool {
    job.nodes.is_none() && (count(job) > 1 || job.endless)
}

fn count(job: &Job) -> u64 {
    job.counts.pending + job.counts.running + crate::output::ended(&job.counts)
}

/// Gives running jobs whose tasks have not been read their workers.
pub async fn add_workers(rows: &mut [Row], session: &Session<'_>) -> Result<()> {
    let lacks = |row: &Row| row.workers.is_empty() && row.native_state() == State::Running;
    if rows.iter().any(lacks) {
        let mut workers = BTreeMap::<JobId, Vec<String>>::new();
        for booking in session.client().await?.all(op::Bookings::default()).await? {
            workers.entry(booking.job.unwrap_or(0)).or_default().push(booking.worker);
        }
        rows.iter_mut()
            .filter(|row| lacks(row))
            .for_each(|row| row.workers = workers.remove(&row.job.id).unwrap_or_default());
    }
    Ok(())
}

/// Reads the states that an option lists, by code or by name.
pub fn read_states(words: &[String]) -> Result<Vec<SlurmState>> {
    let mut states = Vec::new();
    for word in words.iter().map(|word| word.to_uppercase()) {
        let found =
            Vec::from_iter(STATES.into_iter().filter(|(code, name)| ["ALL", code, name].contains(&word.as_str())));
        anyhow::ensure!(
            !found.is_empty() || OTHER_STATES.split_whitespace().any(|it| it == word),
            "Invalid job state specified: {word}"
        );
        states.extend(found);
    }
    Ok(states)
}

impl Row {
    fn whole(mut job: Job) -> Self {
        let mut tasks = std::mem::take(&mut job.tasks);
        tasks.retain(|task| !task.exec);
        let workers =
            tasks.iter().filter(|task| task.state != State::Pending).filter_map(|task| task.worker.clone()).collect();
        let element = select::index_of(&job).map_or(Element::None, Element::One);
        Self { job: Arc::new(job), element, task: tasks.into_iter().next().map(Box::new), workers }
    }

    pub fn index(&self) -> Option<u64> {
        if let Element::One(index) = self.element { Some(index) } else { None }
    }

    /// Its task, if the job is one of fairq's arrays.
    pub fn task_index(&self) -> Option<u64> {
        self.index().filter(|_| select::place_in_array(&self.job).is_none())
    }

    pub fn array_id(&self) -> JobId {
        self.job.id - select::place_in_array(&self.job).map_or(0, |(place, _)| place)
    }

    pub fn name(&self) -> String {
        match &self.element {
            Element::None => self.job.id.to_string(),
            Element::One(index) => format!("{}_{index}", self.array_id()),
            Element::Waiting(indices) => format!("{}_[{indices}]", self.job.id),
        }
    }

    /// Its `SLURM_JOB_ID`.
    pub fn number(&self) -> u64 {
        self.task_index().map_or(self.job.id, |index| ids::of_element(self.job.id, index))
    }

    fn is_of_an_array(&self) -> bool {
        self.element != Element::None && select::place_in_array(&self.job).is_none()
    }

    pub fn native_state(&self) -> State {
        let of_task = || self.task.as_ref().map_or(State::Pending, |task| task.state);
        match if self.is_of_an_array() { of_task() } else { self.job.state } {
            State::Starting => State::Running,
            state => state,
        }
    }

    fn native_reason(&self) -> Option<&Reason> {
        // A gang's own reason says only that one of its tasks has failed.
        let of_task = self.task.as_ref().and_then(|task| task.reason.as_ref());
        let of_task = of_task.filter(|reason| {
            self.native_state().is_final() && (self.is_of_an_array() || reason.code != "gang_stopped")
        });
        of_task.or(self.job.reason.as_ref())
    }

    pub fn state(&self) -> SlurmState {
        let code = self.native_reason().map_or("", |reason| reason.code.as_str());
        // fairq blames the limit also for a failure that follows its warning.
        let has_run_out = || self.limit().is_some_and(|limit| self.elapsed() + 1 >= limit);
        let wanted = match self.native_state() {
            State::Pending => "PD",
            State::Starting | State::Running if code == "cancelled" => "CG",
            State::Starting | State::Running => "R",
            State::Succeeded => "CD",
            State::Cancelled => "CA",
            State::Failed if code == "time_limit" && has_run_out() => "TO",
            State::Failed if code.ends_with("out_of_memory") => "OOM",
            State::Failed if code.ends_with("_lost") || code == "worker_stopped" => "NF",
            State::Failed => "F",
        };
        STATES.into_iter().find(|(code, _)| *code == wanted).unwrap_or(STATES[0])
    }

    pub fn reason(&self) -> &'static str {
        let code =
            self.native_reason().filter(|_| self.native_state() != State::Running).map_or("", |reason| &reason.code);
        let code =
            if self.job.hold && self.native_state() == State::Pending && code != "set_aside" { "held" } else { code };
        // A job that runs in part has no reason of its own.
        let most = self.tag("array").and_then(|it| it.split_once('%')?.1.parse().ok());
        let code = match most.is_some_and(|most: u64| self.job.counts.running >= most) {
            _ if !code.is_empty() || self.native_state() != State::Pending || self.job.counts.running == 0 => code,
            true => "max_parallel",
            false => "resources",
        };
        REASONS.iter().find(|(own, _)| *own == code).map_or("None", |(_, name)| name)
    }

    /// That of the script, which is known only with its task.
    pub fn exit(&self) -> Exit {
        let Some(task) = self.task.as_ref().filter(|_| self.native_state().is_final()) else { return (0, 0) };
        let is_own_code = task.reason.as_ref().is_some_and(|reason| reason.code == "exit_code");
        match task.exit_code.unwrap_or(i32::from(self.state().0 == "F")) {
            code @ 129..=192 if !is_own_code => (0, code as u8 - 128),
            code => (code as u8, 0),
        }
    }

    pub fn started_at(&self) -> Option<Timestamp> {
        let of_job = self.job.started_at.filter(|_| !self.is_of_an_array());
        self.task.as_ref().and_then(|task| task.started_at).or(of_job).filter(|_| self.native_state() != State::Pending)
    }

    pub fn finished_at(&self) -> Option<Timestamp> {
        let of_task = self.task.as_ref().and_then(|task| task.finished_at).filter(|_| self.is_of_an_array());
        of_task.or(self.job.finished_at).filter(|_| self.native_state().is_final())
    }

    /// In seconds.
    pub fn elapsed(&self) -> u64 {
        times::elapsed(self.started_at(), self.finished_at())
    }

    pub fn limit(&self) -> Option<u64> {
        self.job.time_limit.map(|seconds| seconds.ceil() as u64)
    }

    pub fn nodes(&self) -> u64 {
        if self.is_of_an_array() { 1 } else { count(&self.job) }
    }

    pub fn cpus(&self) -> u64 {
        self.tag("ncpus").and_then(|it| it.parse().ok()).unwrap_or(self.job.cpus.ceil() as u64 * self.nodes())
    }

    /// For each node.
    pub fn memory(&self) -> Option<u64> {
        self.job.memory.map(|bytes| bytes.div_ceil(values::MIB))
    }

    pub fn is_on_any(&self, nodes: &[String]) -> bool {
        self.workers.iter().any(|worker| nodes.contains(worker))
    }

    pub fn node_list(&self) -> String {
        hostlist::compress(&self.workers)
    }

    pub fn tag(&self, name: &str) -> Option<&str> {
        self.job.tags.get(name).map(String::as_str)
    }

    pub fn restarts(&self) -> u32 {
        self.task.as_ref().map_or(0, |task| task.attempt.saturating_sub(u32::from(task.state != State::Pending)))
    }

    /// The Unix account of the user's name on this host.
    pub fn account(&self) -> Option<nix::unistd::User> {
        nix::unistd::User::from_name(&self.job.user).ok().flatten()
    }

    /// What it has in all, as in `cpu=4,mem=8G,node=1`.
    pub fn resources(&self) -> String {
        let gpus = Some(u64::from(self.job.gpus) * self.nodes())
            .filter(|gpus| *gpus > 0)
            .map(|gpus| format!("gres/gpu={gpus}"));
        let memory = self.memory().map(|mib| format!("mem={}", values::written_memory(mib * self.nodes())));
        let parts = [Some(format!("cpu={}", self.cpus())), gpus, memory, Some(format!("node={}", self.nodes()))];
        Vec::from_iter(parts.into_iter().flatten()).join(",")
    }
}
