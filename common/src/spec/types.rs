//! A job, after its message has been checked. What its tasks have in common is
//! [shared](crate::shared), so a `TaskSpec` is cheap to clone.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{After, Input, Notify, Warning};
use crate::files::Digest;
use crate::indices::Indices;
use crate::json::{Json, Values, is_default};
use crate::protocol::{Capabilities, Capability};
use crate::shared::{Shared, SharedMap};
use crate::streams::console;
use crate::time::When;
use crate::units::CORE;

pub const DEFAULT_QUEUE: &str = "default";
pub const DEFAULT_GRACE_MS: u64 = 30_000;
pub const DEFAULT_MAX_LOST: u32 = 10;
pub const DEFAULT_MAX_REQUEUES: u32 = 100;
pub const DEFAULT_UMASK: u32 = 0o022;
pub const DEFAULT_STACK_BYTES: u64 = 8 << 20;

/// One message on the submit queue.
#[derive(Clone, Debug, PartialEq)]
pub struct Submission {
    pub jobs: Vec<(JobSpec, Reply)>,
    /// A list is answered with `ids`, even a list of one.
    pub is_list: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reply {
    #[default]
    Accepted,
    Finished,
    /// The acceptance, and later what `Finished` gives.
    Both,
    Events,
}

/// A field that is `None` was not given, so a queue's default may fill it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, remote = "Self")]
pub struct JobSpec {
    pub task: Arc<TaskSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub tasks: Tasks,
    /// The least and the most `nodes`, if they differ. `tasks` has the most until a launch has chosen.
    #[serde(skip_serializing_if = "is_default")]
    pub node_range: Option<[u32; 2]>,
    #[serde(skip_serializing_if = "is_default")]
    pub same: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub near: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub reservation: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<Json>,
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_parallel: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_failures: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub batch: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub tags: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub hold: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub keep: Vec<Digest>,
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<After>,
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Vec<Input>,
    #[serde(skip_serializing_if = "is_default")]
    pub not_before: Option<When>,
    #[serde(skip_serializing_if = "is_default")]
    pub time_limit_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub grace_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub retries: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_lost: Option<u32>,
    /// `on_time_limit` is `requeue`.
    #[serde(skip_serializing_if = "is_default")]
    pub continues: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub max_requeues: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub notify: Option<Box<Notify>>,
    #[serde(skip_serializing_if = "is_default")]
    pub defaulted: Defaulted,
}

/// The names of what a job has only because its queue filled it in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaulted {
    #[serde(skip_serializing_if = "is_default")]
    pub fields: Shared<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub variables: Shared<Vec<String>>,
}

/// What a task runs, and what it needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskSpec {
    pub program: Program,
    /// The program is the job's `serve`: a command that stays warm, and answers calls.
    #[serde(skip_serializing_if = "is_default")]
    pub is_served: bool,
    /// A script's arguments.
    #[serde(skip_serializing_if = "is_default")]
    pub args: Shared<Vec<String>>,
    /// Where the script was when it was submitted. Like `stdout` and `stderr`, it is empty unless given.
    #[serde(skip_serializing_if = "is_default")]
    pub script_path: Shared<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub expand: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub image: Option<Shared<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub demand: Demand,
    #[serde(skip_serializing_if = "is_default")]
    pub env: SharedMap<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: Option<Shared<String>>,
    /// A missing `cwd` means scratch and a line on stderr, not a failure.
    #[serde(skip_serializing_if = "is_default")]
    pub cwd_optional: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub umask: Option<u32>,
    /// In bytes, or `u64::MAX` for no limit.
    #[serde(skip_serializing_if = "is_default")]
    pub stack_size: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub stdout: Shared<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub stderr: Shared<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub signal: Option<Warning>,
    #[serde(skip_serializing_if = "is_default")]
    pub files: Option<Digest>,
    #[serde(skip_serializing_if = "is_default")]
    pub collect: Shared<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoint: Shared<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoint_every_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: Shared<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub console: Option<console::Kind>,
    #[serde(skip_serializing_if = "is_default")]
    pub ports: Shared<Vec<String>>,
    /// What the fields that the job gave need of a worker.
    #[serde(skip_serializing_if = "is_default")]
    pub needs: Capabilities,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// A line for `sh -c`.
    Shell(Shared<String>),
    Argv(Shared<Vec<String>>),
    /// Run by its `#!` line, or by `sh` without one.
    Script(Shared<String>),
    Function(String),
}

impl TaskSpec {
    /// What a worker must offer to run it.
    pub fn needs(&self) -> Capabilities {
        self.needs.clone()
    }

    /// Whether its job gave one of the fields that need the file store.
    pub fn uses_files(&self) -> bool {
        self.needs.contains(&Capability::Files)
    }

    /// Whether its tasks are calls of a warm process: the worker's, or the job's own.
    pub fn is_function(&self) -> bool {
        self.is_served || matches!(self.program, Program::Function(_))
    }

    /// What belongs to the program before it, such as a script's arguments, goes with that.
    pub fn set_program(&mut self, program: Program) {
        (self.program, self.args, self.script_path) = (program, Shared::default(), Shared::default());
        self.is_served = false;
    }

    /// Roughly its size in a message that shares nothing, in bytes.
    pub fn weight(&self) -> usize {
        let program = match &self.program {
            Program::Shell(text) | Program::Script(text) => text.weight(),
            Program::Argv(argv) => argv.weight(),
            Program::Function(name) => name.len(),
        };
        let Demand { resources, hosts, labels, .. } = &self.demand;
        let demand = resources.weight() + hosts.weight() + labels.weight();
        let paths = self.script_path.weight() + self.stdout.weight() + self.stderr.weight();
        100 + program
            + self.args.weight()
            + paths
            + (self.collect.weight() + self.checkpoint.weight() + self.secrets.weight() + self.ports.weight())
            + demand
            + self.env.weight()
            + self.cwd.as_ref().map_or(0, Shared::weight)
    }
}

impl Default for Program {
    fn default() -> Self {
        Self::Argv(Shared::default())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Demand {
    /// In thousandths of a core. Read it with [`Demand::cpus`].
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpus: u32,
    /// The memory to book on each card. `None` takes whole cards.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_memory: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_model: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: SharedMap<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Shared<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: SharedMap<String>,
}

impl Demand {
    pub fn cpus(&self) -> u64 {
        self.cpus.unwrap_or(CORE)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tasks {
    #[default]
    One,
    Array(Indices),
    Each(Values),
    /// Identical tasks that start together, each on another worker.
    Nodes(u32),
    /// Different tasks that start together. Ranks follow the order of the members.
    Gang(Vec<Member>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub replicas: u32,
    /// Stopped when the other members have succeeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub service: bool,
    pub task: Arc<TaskSpec>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: Option<Json>,
}

impl JobSpec {
    pub fn indices(&self) -> Cow<'_, Indices> {
        match &self.tasks {
            Tasks::Array(indices) => Cow::Borrowed(indices),
            _ => Cow::Owned(Indices::up_to(self.task_count())),
        }
    }

    pub fn index_at(&self, position: u64) -> u64 {
        match &self.tasks {
            Tasks::Array(indices) => indices.index_at(position),
            _ => position,
        }
    }

    /// The position of the first task from this index on. Exec tasks continue the last step of the indices.
    pub fn position_from(&self, index: u64) -> u64 {
        let Tasks::Array(indices) = &self.tasks else { return index };
        let (count, first_exec) = (indices.count(), indices.index_at(indices.count()));
        indices.position_from(index)
            + index.saturating_sub(first_exec).div_ceil(indices.index_at(count + 1) - first_exec)
    }

    pub fn position_of(&self, index: u64) -> Option<u64> {
        Some(self.position_from(index)).filter(|position| self.index_at(*position) == index)
    }

    pub fn task_count(&self) -> u64 {
        match &self.tasks {
            Tasks::One => 1,
            Tasks::Array(indices) => indices.count(),
            Tasks::Each(values) => values.count(),
            Tasks::Nodes(nodes) => u64::from(*nodes),
            Tasks::Gang(members) => members.iter().map(|member| u64::from(member.replicas)).sum(),
        }
    }

    /// The position of the first exec task, which no launch of a gang can give to a rank.
    pub fn first_exec(&self) -> u64 {
        self.node_range.map_or_else(|| self.task_count(), |[_, most]| most.into())
    }

    pub fn is_endless(&self) -> bool {
        matches!(&self.tasks, Tasks::Array(indices) if indices.is_endless())
    }

    pub fn is_array(&self) -> bool {
        matches!(self.tasks, Tasks::Array(_) | Tasks::Each(_))
    }

    pub fn is_gang(&self) -> bool {
        matches!(self.tasks, Tasks::Nodes(_) | Tasks::Gang(_))
    }

    /// The members of a `gang`. Any other job has none.
    pub fn members(&self) -> &[Member] {
        if let Tasks::Gang(members) = &self.tasks { members } else { &[] }
    }

    /// The member of a `gang` that has this rank, and which of its replicas that is.
    pub fn member_at(&self, position: u64) -> Option<(&Member, u64)> {
        let mut replica = position;
        for member in self.members() {
            match replica.checked_sub(u64::from(member.replicas)) {
                Some(rest) => replica = rest,
                None => return Some((member, replica)),
            }
        }
        None
    }

    pub fn task_at(&self, position: u64) -> &Arc<TaskSpec> {
        self.member_at(position).map_or(&self.task, |(member, _)| &member.task)
    }

    pub fn input_at(&self, position: u64) -> Option<Json> {
        match &self.tasks {
            Tasks::Each(values) => values.get(position),
            _ => self.member_at(position).and_then(|(member, _)| member.input.clone()).or_else(|| self.input.clone()),
        }
    }

    /// Roughly what the tasks at these positions add to a message, in bytes.
    pub fn weight_of(&self, positions: std::ops::Range<u64>) -> usize {
        let each = 20 + self.input.as_ref().map_or(0, |input| input.text().len());
        let values = if let Tasks::Each(values) = &self.tasks { values.bytes_of(positions.clone()) } else { 0 };
        (positions.end - positions.start) as usize * each + values
    }

    /// Gives every task the cores, memory and variables that it doesn't have, as from its queue.
    pub fn fill_tasks(&mut self, cpus: Option<u64>, memory: Option<u64>, variables: &SharedMap<String>) {
        let given = self.task.env.clone();
        let filled = if variables.is_empty() {
            given.clone()
        } else {
            variables.iter().chain(&given).map(|(name, value)| (name.clone(), value.clone())).collect()
        };
        self.defaulted.variables = variables.keys().filter(|name| !given.contains_key(name)).cloned().collect();
        self.change_tasks(|task| {
            task.demand.cpus = task.demand.cpus.or(cpus);
            task.demand.memory = task.demand.memory.or(memory);
            task.env = task.env.moved(&given, &filled);
        });
    }

    /// Changes the job's task, and those of its members.
    pub fn change_tasks(&mut self, change: impl Fn(&mut TaskSpec)) {
        let members = if let Tasks::Gang(members) = &mut self.tasks { &mut members[..] } else { &mut [] };
        for task in members.iter_mut().map(|member| &mut member.task).chain([&mut self.task]) {
            change(Arc::make_mut(task));
        }
    }
}
