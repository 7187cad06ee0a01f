//! `squeue`.

use std::cmp::Reverse;
use std::time::Duration;

use anyhow::{Result, ensure};
use fairq_common::{Job, Timestamp};

use super::columns::{self, Field, Format};
use super::rows::{self, Element, Row, STATES, Wanted};
use super::select::Selection;
use crate::output::{print_bytes, print_line};
use crate::selection::UNFINISHED;
use crate::session::Session;
use crate::slurm::getopt::Fate::{Honoured, Refused};
use crate::slurm::getopt::{Entry, Options, Parser, YES};
use crate::slurm::submit::values::written_memory;
use crate::slurm::times::{self, short_span};
use crate::slurm::{CLUSTER, hostlist, ids};

/// It forgets a job so many seconds after its end.
pub const MIN_JOB_AGE: u64 = 300;
/// With no more running jobs than this, their times are those of their present attempts.
const FEW: usize = 200;

pub const ONE_CLUSTER: Entry = ("-M --clusters --cluster=, --local, --federation", Honoured("there is one cluster"));
pub const OPTIONS: &[Entry] = &[
    (
        "-j --jobs[=], -u --user --users=, --me, -p --partition=, -n --name=, -t --states=, -A --account=, -q --qos=",
        YES,
    ),
    (
        "-w --nodelist=, -h --noheader, -o --format=, -O --Format=, -l --long, -r --array, -S --sort=, -i --iterate=",
        YES,
    ),
    ("-a --all, --hide, --only-job-state, --noconvert", YES),
    ONE_CLUSTER,
    ("--start", Refused("`fairq why` gives a job's expected start")),
    ("-s --steps[=]", Refused("steps are known once their job has ended; use sacct -j")),
    ("--json, --yaml", Refused("use `fairq jobs --json`")),
];

pub const FIELDS: &[Field<Row>] = &[
    ('i', "JobArrayID", "JOBID", Row::name),
    ('A', "JobID", "JOBID", |row| row.number().to_string()),
    ('F', "ArrayJobID", "ARRAY_JOB_ID", |row| row.array_id().to_string()),
    ('K', "ArrayTaskID", "ARRAY_TASK_ID", |row| match &row.element {
        Element::None => "N/A".into(),
        Element::One(index) => index.to_string(),
        Element::Waiting(indices) => indices.clone(),
    }),
    ('j', "Name", "NAME", |row| row.job.name.clone()),
    ('u', "UserName", "USER", |row| row.job.user.clone()),
    ('U', "UserID", "UID", |row| row.account().map_or("N/A".into(), |it| it.uid.to_string())),
    ('P', "Partition", "PARTITION", |row| row.job.queue.clone()),
    ('t', "StateCompact", "ST", |row| row.state().0.into()),
    ('T', "State", "STATE", |row| row.state().1.into()),
    ('r', "Reason", "REASON", |row| row.reason().into()),
    ('R', "ReasonList", "NODELIST(REASON)", |row| match row.state().0 {
        "PD" | "F" | "TO" | "OOM" => format!("({})", row.reason()),
        _ => row.node_list(),
    }),
    ('N', "NodeList", "NODELIST", Row::node_list),
    ('B', "BatchHost", "EXEC_HOST", |row| row.workers.first().map_or("n/a".into(), Clone::clone)),
    ('D', "NumNodes", "NODES", |row| row.nodes().to_string()),
    ('C', "NumCPUs", "CPUS", |row| row.cpus().to_string()),
    ('c', "MinCpus", "MIN_CPUS", |row| row.job.cpus.ceil().to_string()),
    ('m', "MinMemory", "MIN_MEMORY", |row| row.memory().map_or("0".into(), written_memory)),
    ('b', "tres-per-node Gres", "TRES_PER_NODE", |row| {
        if row.job.gpus > 0 { format!("gres:gpu:{}", row.job.gpus) } else { "N/A".into() }
    }),
    ('M', "TimeUsed", "TIME", |row| short_span(row.elapsed())),
    ('l', "TimeLimit", "TIME_LIMIT", |row| row.limit().map_or("UNLIMITED".into(), short_span)),
    ('L', "TimeLeft", "TIME_LEFT", |row| {
        row.limit().map_or("UNLIMITED".into(), |it| short_span(it.saturating_sub(row.elapsed())))
    }),
    ('V', "SubmitTime", "SUBMIT_TIME", |row| times::written(row.job.submitted_at)),
    ('S', "StartTime", "START_TIME", |row| row.started_at().map_or("N/A".into(), times::written)),
    ('e', "EndTime", "END_TIME", |row| end(row).map_or("N/A".into(), times::written)),
    ('Q', "PriorityLong", "PRIORITY", |row| row.job.priority.to_string()),
    ('p', "Priority", "PRIORITY", |row| row.job.priority.to_string()),
    ('y', "Nice", "NICE", |row| row.job.priority.saturating_neg().to_string()),
    ('a', "Account", "ACCOUNT", |row| tag(row, "account")),
    ('q', "QOS", "QOS", |row| tag(row, "qos")),
    ('k', "Comment", "COMMENT", |row| tag(row, "comment")),
    ('w', "WCKey", "WCKEY", |row| tag(row, "wckey")),
    ('Z', "WorkDir", "WORK_DIR", |row| tag(row, "workdir")),
    ('E', "Dependency", "DEPENDENCY", |row| tag(row, "dependency")),
    ('f', "Feature", "FEATURES", |row| tag(row, "constraint")),
    ('W', "Licenses", "LICENSES", |row| tag(row, "licenses")),
    ('v', "Reservation", "RESERVATION", |row| tag(row, "reservation")),
    ('n', "ReqNodes", "REQ_NODES", |row| row.tag("nodelist").unwrap_or_default().into()),
    ('x', "ExcNodes", "EXC_NODES", |row| row.tag("exclude").unwrap_or_default().into()),
    (' ', "NumTasks", "TASKS", |row| row.tag("ntasks").unwrap_or("1").into()),
    (' ', "tres-alloc tres", "TRES_ALLOC", Row::resources),
    (' ', "RestartCnt", "RESTART_COUNT", |row| row.restarts().to_string()),
    (' ', "Cluster", "CLUSTER", |_| CLUSTER.into()),
];

pub fn tag(row: &Row, name: &str) -> String {
    row.tag(name).unwrap_or("(null)").into()
}

/// When it has ended, or must.
pub fn end(row: &Row) -> Option<Timestamp> {
    row.finished_at().or(row.started_at().zip(row.limit()).map(|(at, limit)| Timestamp(at.0 + 1000 * limit)))
}

pub async fn run(words: &[String], session: &Session<'_>) -> Result<()> {
    let parser = Parser::new(&[OPTIONS]);
    let (given, others) = parser.all(words)?;
    let of_variables =
        [("FORMAT", "format"), ("FORMAT2", "Format"), ("SORT", "sort"), ("STATES", "states"), ("USERS", "user")];
    let mut usual = parser.of_variables("SQUEUE_", &of_variables)?;
    usual.0.retain(|option| !(given.has(option.name) || given.has("long") && option.name.ends_with("ormat")));
    let options = usual.below(given);
    // The list of `-j` may be a word of its own.
    ensure!(others.is_empty() || options.has("jobs"), "Unrecognized option: {}", others.join(" "));
    let named = options.0.iter().filter(|given| given.name == "jobs").map(|given| &given.value).chain(&others);
    let ids = ids::list(named.map(String::as_str))?;
    let pause = options.count("iterate")?;
    loop {
        if (options.has("long") || pause.is_some()) && !options.has("noheader") {
            print_line(times::heading())?;
        }
        print_bytes(table(&options, &ids, session).await?.as_bytes())?;
        let Some(seconds) = pause else { return Ok(()) };
        print_line("")?;
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    }
}

/// The options that `scancel` has too.
pub async fn selection(options: &Options, session: &Session<'_>) -> Result<Selection> {
    let own = if options.has("me") { Some(session.own_name().await?) } else { None };
    let name_of = |user: String| {
        let account =
            user.parse().ok().and_then(|uid| nix::unistd::User::from_uid(nix::unistd::Uid::from_raw(uid)).ok()?);
        account.map_or(user, |account| account.name)
    };
    Ok(Selection {
        users: options.list("user").into_iter().map(name_of).chain(own).collect(),
        names: options.list("name"),
        queues: options.list("partition"),
        tags: ["account", "qos"].map(|name| (name, options.list(name))).into(),
        ..Selection::default()
    })
}

async fn table(options: &Options, ids: &[ids::Name], session: &Session<'_>) -> Result<String> {
    let usual = match options.has("long") {
        true => "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
        false => "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R",
    };
    let format = Format::of(FIELDS, options, usual)?;
    let states = if options.has("states") { rows::read_states(&options.list("states"))? } else { STATES[..3].into() };
    let (ended, since) =
        (states.iter().any(|state| !STATES[..3].contains(state)), Timestamp(times::now().0 - 1000 * MIN_JOB_AGE));
    let native = if ended { Vec::new() } else { UNFINISHED.to_vec() };
    let selection =
        Selection { ids: ids.into(), states: native, since: Some(since), ..selection(options, session).await? };
    let jobs = selection.jobs(session).await?;
    if let ([only], []) = (ids, &jobs[..]) {
        let is_known = super::select::status(only.job, session)
            .await?
            .is_some_and(|job| job.finished_at.is_none_or(|at| at >= since));
        ensure!(is_known, "Invalid job id specified");
    }
    let nodes = options.read("nodelist", hostlist::expand)?;
    let (is_detailed, has_started) = (format.has("RNBMLSe "), |job: &Job| job.started_at.is_some());
    let are_few = jobs.iter().filter(|job| has_started(job)).count() <= FEW;
    let needs_task = |job: &Job| is_detailed && are_few && has_started(job);
    let wanted = Wanted { ended, unfolds: options.has("array"), needs_task: Some(&needs_task), names: ids };
    let mut rows = rows::of(jobs, &wanted, session).await?;
    rows.retain(|row| states.contains(&row.state()) && row.finished_at().is_none_or(|at| at >= since));
    if is_detailed || nodes.is_some() {
        rows::add_workers(&mut rows, session).await?;
    }
    rows.retain(|row| nodes.as_ref().is_none_or(|nodes| row.is_on_any(nodes)));
    rows.sort_by(|a, b| {
        let key = |row: &Row| (row.native_state(), Reverse(row.job.priority));
        a.job.queue.cmp(&b.job.queue).then(key(a).cmp(&key(b)))
    });
    options.read("sort", |keys| columns::sort(&mut rows, FIELDS, keys))?;
    Ok(format.table(&rows, !options.has("noheader")))
}
