//! `sinfo`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use fairq_common::spec::DEFAULT_QUEUE;
use fairq_common::view::{Worker, WorkerState};

use super::columns::{self, Field, Format};
use super::squeue::ONE_CLUSTER;
use crate::output::{print_bytes, print_line};
use crate::session::Session;
use crate::slurm::getopt::Fate::Refused;
use crate::slurm::getopt::{Entry, Parser, YES};
use crate::slurm::submit::nodes::Fleet;
use crate::slurm::submit::values::MIB;
use crate::slurm::{hostlist, times};

pub const OPTIONS: &[Entry] = &[
    ("-p --partition=, -n --nodes=, -t --states=, -N --Node, -s --summarize, -l --long, -R --list-reasons", YES),
    ("-h --noheader, -o --format=, -O --Format=, -S --sort=, -a --all, -e --exact, --hide, --noconvert", YES),
    ONE_CLUSTER,
    ("--json, --yaml, -i --iterate=", Refused("use `fairq workers`")),
    ("-T --reservation", Refused("use `scontrol show reservation`")),
];

/// A partition's workers that are alike in all that is shown.
#[derive(Clone)]
pub struct Group {
    pub name: String,
    pub is_paused: bool,
    pub max_seconds: Option<u64>,
    pub workers: Vec<Arc<Worker>>,
}

pub const FIELDS: &[Field<Group>] = &[
    ('P', "Partition", "PARTITION", |it| it.name.clone() + if it.is_default() { "*" } else { "" }),
    ('R', "PartitionName", "PARTITION", |it| it.name.clone()),
    ('a', "Available", "AVAIL", |it| if it.is_paused { "down" } else { "up" }.into()),
    ('l', "Time", "TIMELIMIT", |it| it.max_seconds.map_or("infinite".into(), times::short_span)),
    ('t', "StateCompact", "STATE", |it| it.of_first(|worker| state(worker).0.into())),
    ('T', "StateLong", "STATE", |it| it.of_first(|worker| state(worker).1.into())),
    ('c', "CPUs", "CPUS", |it| it.of_first(|worker| cores(worker).0.to_string())),
    ('m', "Memory", "MEMORY", |it| it.of_first(|worker| (worker.memory / MIB).to_string())),
    ('G', "Gres", "GRES", |it| it.of_first(gres)),
    ('f', "Features", "AVAIL_FEATURES", |it| it.of_first(features)),
    ('E', "Reason", "REASON", |it| {
        it.of_first(|worker| worker.reason.as_ref().map_or("none".into(), ToString::to_string))
    }),
    ('n', "NodeHost", "HOSTNAMES", |it| it.of_first(|worker| worker.name.clone())),
    ('o', "NodeAddr", "NODE_ADDR", |it| it.of_first(|worker| worker.address.clone())),
    (' ', "AllocMem", "ALLOCMEM", |it| it.of_first(|worker| (worker.memory_allocated / MIB).to_string())),
    (' ', "GresUsed", "GRES_USED", |it| {
        it.of_first(|worker| format!("gpu:{}", worker.gpus.iter().filter(|card| card.memory_allocated > 0).count()))
    }),
    ('D', "Nodes", "NODES", |it| it.workers.len().to_string()),
    ('N', "NodeList", "NODELIST", Group::node_list),
    ('F', "NodeAIOT", "NODES(A/I/O/T)", |it| it.tally(|worker| (1, u64::from(worker.allocations > 0)))),
    ('C', "CPUsState", "CPUS(A/I/O/T)", |it| it.tally(cores)),
];
/// These are of a whole group, and so don't divide one.
const SUMS: &str = "DNFC";
const STATES: &str = "all alloc allocated comp completing down drain drained draining drng fail future idle maint mix mixed \
    no_respond planned reserved resv unk unknown";

pub async fn run(words: &[String], session: &Session<'_>) -> Result<()> {
    let (options, others) = Parser::new(&[OPTIONS]).all(words)?;
    ensure!(others.is_empty(), "Unrecognized option: {}", others.join(" "));
    let (fleet, has) = (Fleet::read(session).await?, |name| options.has(name));
    let longest =
        |names: &mut dyn Iterator<Item = &String>, least: usize| names.map(String::len).max().unwrap_or(0).max(least);
    let (queue, node) =
        (longest(&mut fleet.queues.keys(), 8) + 1, longest(&mut fleet.workers.iter().map(|it| &it.name), 8));
    let usual = match (has("list-reasons"), has("Node"), has("summarize"), has("long")) {
        (true, ..) => "%20E %N".into(),
        (_, true, _, true) => format!("%{node}N %.7D %.{queue}P %.11T %.4c %.6m %.8f %20E"),
        (_, true, ..) => format!("%{node}N %.6D %.{queue}P %6t"),
        (_, _, true, _) => format!("%{queue}P %.5a %.10l %.16F %N"),
        (.., true) => format!("%{queue}P %.5a %.10l %.6D %.11T %N"),
        _ => format!("%{queue}P %.5a %.10l %.6D %.6t %N"),
    };
    let (format, named) = (Format::of(FIELDS, &options, &usual)?, options.read("nodes", hostlist::expand)?);
    let (states, queues) = (options.list("states"), options.list("partition"));
    let is_state = |word: &String| STATES.split(' ').any(|known| word.eq_ignore_ascii_case(known));
    ensure!(states.iter().all(is_state), "Invalid node state specified; they are: {STATES}");
    let is_chosen = |worker: &Worker| {
        let (short, long) = state(worker);
        named.as_ref().is_none_or(|named| named.contains(&worker.name))
            && (states.is_empty()
                || states.iter().any(|it| {
                    [short, long, "all"].contains(&it.to_lowercase().as_str())
                        || (long == "draining" && it.eq_ignore_ascii_case("drain"))
                }))
            && (!has("list-reasons") || worker.reason.is_some())
    };
    let (mut groups, mut places) = (Vec::<Group>::new(), BTreeMap::new());
    for partition in Group::partitions(&fleet).filter(|it| queues.is_empty() || queues.contains(&it.name)) {
        let mut workers =
            Vec::from_iter(partition.workers.iter().filter(|worker| is_chosen(worker)).map(|it| vec![it.clone()]));
        workers.sort_by_key(|one| {
            ["down", "drng", "drain", "mix", "alloc", "idle"].iter().position(|it| *it == state(&one[0]).0)
        });
        if workers.is_empty() && !has("Node") && !has("list-reasons") && format.has("PR") {
            workers.push(Vec::new());
        }
        for one in workers.into_iter().map(|workers| Group { workers, ..partition.with_none() }) {
            let shown = format.columns.iter().map(|column| column.field).filter(|field| !SUMS.contains(field.0));
            let own = has("Node").then(|| one.node_list() + &one.name);
            let place = *places.entry((own, Vec::from_iter(shown.map(|field| field.3(&one))))).or_insert(groups.len());
            match groups.get_mut(place) {
                Some(group) if group.workers.iter().any(|known| one.workers.contains(known)) => {}
                Some(group) => group.workers.extend(one.workers),
                None => groups.push(one),
            }
        }
    }
    let keys = options.text("sort").unwrap_or(if has("Node") { "N" } else { "" });
    columns::sort(&mut groups, FIELDS, keys).map_err(|cause| anyhow::anyhow!("--sort {cause}"))?;
    if has("long") && !has("noheader") {
        print_line(times::heading())?;
    }
    print_bytes(format.table(&groups, !has("noheader")).as_bytes())
}

impl Group {
    /// Each with all its workers.
    pub fn partitions(fleet: &Fleet) -> impl Iterator<Item = Self> {
        let workers = Vec::from_iter(fleet.workers.iter().cloned().map(Arc::new));
        fleet.queues.iter().map(move |(name, queue)| Self {
            name: name.clone(),
            is_paused: queue.paused,
            max_seconds: queue
                .max_time
                .as_deref()
                .and_then(|time| fairq_common::units::parse_duration(time).ok())
                .map(|ms| ms / 1000),
            workers: workers.iter().filter(|worker| fleet.is_in(name, worker)).cloned().collect(),
        })
    }

    fn with_none(&self) -> Self {
        Self { name: self.name.clone(), workers: Vec::new(), ..*self }
    }

    pub fn is_default(&self) -> bool {
        self.name == DEFAULT_QUEUE
    }

    pub fn node_list(&self) -> String {
        node_list(self.workers.iter().map(|worker| worker.name.clone()).collect())
    }

    fn of_first(&self, value: impl Fn(&Worker) -> String) -> String {
        self.workers.first().map_or("n/a".into(), |worker| value(worker))
    }

    /// `amounts` gives what a worker has, and how much of that is in use.
    fn tally(&self, amounts: impl Fn(&Worker) -> (u64, u64)) -> String {
        let [mut used, mut idle, mut other] = [0; 3];
        for worker in &self.workers {
            let (all, taken) = amounts(worker);
            used += taken;
            *if worker.state == WorkerState::Ready { &mut idle } else { &mut other } += all - taken;
        }
        format!("{used}/{idle}/{other}/{}", used + idle + other)
    }
}

/// In order of their names and numbers.
pub fn node_list(mut names: Vec<String>) -> String {
    names.sort_by_cached_key(|name| {
        (name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(), name.len(), name.clone())
    });
    hostlist::compress(&names)
}

/// Its whole cores, and those in use.
pub fn cores(worker: &Worker) -> (u64, u64) {
    (worker.cpus as u64, (worker.cpus_allocated.ceil() as u64).min(worker.cpus as u64))
}

/// A short name and a long one.
pub fn state(worker: &Worker) -> (&'static str, &'static str) {
    match (worker.state, worker.allocations > 0) {
        (WorkerState::Lost, _) => ("down", "down"),
        (WorkerState::Draining, true) => ("drng", "draining"),
        (WorkerState::Draining, false) => ("drain", "drained"),
        (_, true) if worker.cpus_allocated < worker.cpus => ("mix", "mixed"),
        (_, true) => ("alloc", "allocated"),
        (_, false) => ("idle", "idle"),
    }
}

/// A card's type is its model, in a form that `--gres` takes.
pub fn gres(worker: &Worker) -> String {
    let kind = |model: &str| model.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "_");
    let cards = worker
        .gpus
        .chunk_by(|a, b| a.model == b.model)
        .map(|alike| format!("gpu:{}:{}", kind(&alike[0].model), alike.len()));
    listed(cards.chain(worker.resources.iter().map(|(name, amount)| format!("{name}:{}", amount.total))))
}

pub fn features(worker: &Worker) -> String {
    listed(worker.labels.iter().map(|(name, value)| format!("{name}:{value}")))
}

fn listed(items: impl Iterator<Item = String>) -> String {
    items.reduce(|list, item| format!("{list},{item}")).unwrap_or("(null)".into())
}
