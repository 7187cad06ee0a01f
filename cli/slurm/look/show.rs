//! `scontrol show`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use fairq_common::api::op;
use fairq_common::text;
use fairq_common::view::Reservation;

use super::rows::{self, Element, Row, Wanted};
use super::select::Selection;
use super::sinfo::{self, Group};
use super::squeue::{MIN_JOB_AGE, end, tag};
use crate::output::{escape, print_bytes, print_line};
use crate::selection::UNFINISHED;
use crate::session::Session;
use crate::slurm::launch::{Names, Variables};
use crate::slurm::submit::nodes::Fleet;
use crate::slurm::submit::plan::Plan;
use crate::slurm::submit::values::{MIB, written_memory};
use crate::slurm::times::{self, span};
use crate::slurm::{CLUSTER, VERSION, hostlist, ids, variable};

pub async fn run(words: &[String], is_on_one_line: bool, session: &Session<'_>) -> Result<()> {
    let first = words.first().context("too few arguments for keyword:show")?;
    let (kind, name) = first
        .split_once('=')
        .map_or((first.as_str(), words.get(1).map(String::as_str)), |(kind, name)| (kind, Some(name)));
    let hosts = || {
        let list = name
            .map(String::from)
            .or(variable("SLURM_JOB_NODELIST"))
            .or(variable("SLURM_NODELIST"))
            .context("host list is empty")?;
        hostlist::expand(&list).map_err(|cause| anyhow!("Invalid hostlist: {:?} {cause}", text::excerpt(&list)))
    };
    let records = match kind.to_lowercase().trim_end_matches('s') {
        "hostname" => return print_bytes(String::from_iter(hosts()?.into_iter().map(|host| host + "\n")).as_bytes()),
        "hostlist" => return print_line(hostlist::compress(&hosts()?)),
        "hostlistsorted" => return print_line(sinfo::node_list(hosts()?)),
        "config" | "conf" => return print_line(config()),
        "job" | "jobid" => jobs(name, session).await?,
        "node" | "nodename" => nodes(name, &Fleet::read(session).await?)?,
        "partition" | "part" | "partitionname" => partitions(name, &Fleet::read(session).await?)?,
        "reservation" | "re" => match reservations(name, session).await? {
            records if records.is_empty() => return print_line("No reservations in the system"),
            records => records,
        },
        _ => bail!("invalid entity: {kind} for keyword: show"),
    };
    let write = |lines: &Vec<String>| {
        let lines = Vec::from_iter(lines.iter().map(|line| escape(line)));
        if is_on_one_line { lines.join(" ") + "\n" } else { lines.join("\n   ") + "\n\n" }
    };
    print_bytes(String::from_iter(records.iter().map(write)).as_bytes())
}

async fn reservations(name: Option<&str>, session: &Session<'_>) -> Result<Vec<Vec<String>>> {
    let mut all = session.client().await?.all(op::Reservations::default()).await?;
    all.retain(|it| name.is_none_or(|name| name == it.name));
    if let (Some(name), []) = (name, &all[..]) {
        bail!("Reservation {name} not found");
    }
    let record = |it: Reservation| {
        let (start, end, length) =
            (times::written(it.from), times::written(it.until), times::span((it.until.0 - it.from.0) / 1000));
        let (count, state) = (it.workers.len(), if it.is_active { "ACTIVE" } else { "INACTIVE" });
        let nodes = sinfo::node_list(it.workers.into_iter().map(|worker| worker.name).collect());
        vec![
            format!("ReservationName={} StartTime={start} EndTime={end} Duration={length}", it.name),
            format!("Nodes={nodes} NodeCnt={count} TRES=gres/gpu={}", it.gpus),
            format!("Users={} State={state}", it.users.join(",")),
        ]
    };
    Ok(all.into_iter().map(record).collect())
}

fn config() -> String {
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd".into()),
        ("ClusterName", CLUSTER.into()),
        ("DependencyParameters", "kill_invalid_depend".into()),
        ("JobRequeue", "1".into()),
        ("KillWait", "30 sec".into()),
        ("MaxArraySize", ids::ARRAY_SIZE.to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE} sec")),
        ("MpiDefault", "none".into()),
        ("SelectType", "select/cons_tres".into()),
        ("SLURM_VERSION", VERSION.to_owned()),
    ];
    let lines = settings.map(|(name, value)| format!("\n{name:23} = {value}"));
    format!("Configuration data as of {}{}", times::written(times::now()), lines.concat())
}

async fn jobs(name: Option<&str>, session: &Session<'_>) -> Result<Vec<Vec<String>>> {
    let (ids, states) = (ids::list(name)?, UNFINISHED.to_vec());
    let jobs = Selection { ids: ids.clone(), states, ..Selection::default() }.jobs(session).await?;
    let wanted = Wanted {
        ended: name.is_some(),
        names: &ids,
        needs_task: Some(&|job| job.started_at.is_some()),
        ..Wanted::default()
    };
    let rows = rows::of(jobs, &wanted, session).await?;
    ensure!(name.is_none() || !rows.is_empty(), "Invalid job id specified");
    let mut records = Vec::new();
    for alike in rows.chunk_by(|a, b| a.job.id == b.job.id) {
        let spec = session.call(&op::Spec { job: alike[0].job.id.into() }).await?.spec.parse::<serde_json::Value>()?;
        let plan = spec["script"].as_str().and_then(|script| Plan::from_script(script).ok());
        records.extend(alike.iter().map(|row| job(row, plan.as_ref())));
    }
    Ok(if records.is_empty() { vec![vec!["No jobs in the system".into()]] } else { records })
}

fn job(row: &Row, plan: Option<&Plan>) -> Vec<String> {
    let time = |at: Option<_>| at.map_or("Unknown".into(), times::written);
    let or_null = |text: String| if text.is_empty() { "(null)".into() } else { text };
    let array = match &row.element {
        Element::None => String::new(),
        Element::One(index) => format!("ArrayJobId={} ArrayTaskId={index} ", row.array_id()),
        Element::Waiting(indices) => format!("ArrayJobId={} ArrayTaskId={indices} ", row.array_id()),
    };
    let (is_batch, (code, signal)) = (row.tag("slurm") != Some("interactive"), row.exit());
    let per_task = plan.and_then(|plan| plan.variables.get("SLURM_CPUS_PER_TASK")).map_or("1", String::as_str);
    let mut lines = vec![
        format!("JobId={} {array}JobName={}", row.number(), row.job.name),
        format!("UserId={}({})", row.job.user, row.account().map(|it| it.uid.to_string()).unwrap_or_default()),
        format!("Priority={} Account={} QOS={}", row.job.priority, tag(row, "account"), tag(row, "qos")),
        format!("JobState={} Reason={} Dependency={}", row.state().1, row.reason(), tag(row, "dependency")),
        format!(
            "Requeue={} Restarts={} BatchFlag={} ExitCode={code}:{signal}",
            u8::from(is_batch && row.tag("no-requeue").is_none()),
            row.restarts(),
            u8::from(is_batch)
        ),
        format!("RunTime={} TimeLimit={}", span(row.elapsed()), row.limit().map_or("UNLIMITED".into(), span)),
        format!("SubmitTime={}", times::written(row.job.submitted_at)),
        format!("StartTime={} EndTime={}", time(row.started_at()), time(end(row))),
        format!("Partition={}", row.job.queue),
        format!("ReqNodeList={} ExcNodeList={}", tag(row, "nodelist"), tag(row, "exclude")),
        format!("NodeList={}", or_null(row.node_list())),
        format!("BatchHost={}", or_null(row.workers.first().cloned().unwrap_or_default())),
        format!(
            "NumNodes={} NumCPUs={} NumTasks={} CPUs/Task={per_task}",
            row.nodes(),
            row.cpus(),
            row.tag("ntasks").unwrap_or("1")
        ),
        format!("TRES={}", row.resources()),
        format!(
            "MinMemoryNode={} Features={}",
            row.memory().map_or("0".into(), written_memory),
            tag(row, "constraint")
        ),
        format!("WorkDir={}", tag(row, "workdir")),
    ];
    lines.extend(row.tag("comment").map(|comment| format!("Comment={comment}")));
    if let Some((plan, script)) = plan.and_then(|plan| Some((plan, plan.script.as_ref()?))) {
        let mut variables = Variables(plan.variables.clone());
        variables.set("JOB_ID", row.number());
        variables.set("ARRAY_JOB_ID", row.array_id());
        row.index().into_iter().for_each(|index| variables.set("ARRAY_TASK_ID", index));
        let names = Names {
            variables: &variables,
            step: None,
            task: 0,
            node: (0, row.workers.first().map_or("%N", String::as_str)),
        };
        let path = |pattern: &str| std::path::Path::new(row.tag("workdir").unwrap_or("")).join(names.expand(pattern));
        let ([input, _, error], output) = (&plan.files, plan.output());
        lines.push(format!("Command={}", or_null(script.path.iter().map(|path| path.to_string_lossy()).collect())));
        lines.push(format!("StdErr={}", path(error.as_deref().unwrap_or(output)).display()));
        lines.push(format!("StdIn={}", path(input.as_deref().unwrap_or("none")).display()));
        lines.push(format!("StdOut={}", path(output).display()));
    }
    lines
}

fn nodes(names: Option<&str>, fleet: &Fleet) -> Result<Vec<Vec<String>>> {
    let workers = names.map_or(Ok(fleet.workers.iter().collect()), |list| {
        fleet.named(list).map_err(|cause| anyhow!("{list:?} {cause}"))
    })?;
    let node = |worker: &fairq_common::view::Worker| {
        let queues = Vec::from_iter(fleet.queues.keys().filter(|queue| fleet.is_in(queue, worker)).map(String::as_str));
        let (features, (cpus, used)) = (sinfo::features(worker), sinfo::cores(worker));
        let mut lines = vec![
            format!("NodeName={}", worker.name),
            format!("CPUAlloc={used} CPUTot={cpus}"),
            format!("AvailableFeatures={features}"),
            format!("ActiveFeatures={features}"),
            format!("Gres={}", sinfo::gres(worker)),
            format!("NodeAddr={} NodeHostName={}", worker.address, worker.name),
            format!("RealMemory={} AllocMem={}", worker.memory / MIB, worker.memory_allocated / MIB),
            format!("State={}", sinfo::state(worker).1.to_uppercase()),
            format!("Partitions={}", queues.join(",")),
        ];
        lines.extend(worker.reason.as_ref().map(|reason| format!("Reason={reason}")));
        lines
    };
    Ok(workers.into_iter().map(node).collect())
}

fn partitions(name: Option<&str>, fleet: &Fleet) -> Result<Vec<Vec<String>>> {
    let partition = |group: Group| {
        let cpus: u64 = group.workers.iter().map(|worker| sinfo::cores(worker).0).sum();
        vec![
            format!("PartitionName={}", group.name),
            format!("AllowAccounts=ALL Default={}", if group.is_default() { "YES" } else { "NO" }),
            format!("MaxTime={}", group.max_seconds.map_or("UNLIMITED".into(), span)),
            format!("Nodes={}", group.node_list()),
            format!(
                "State={} TotalCPUs={cpus} TotalNodes={}",
                if group.is_paused { "DOWN" } else { "UP" },
                group.workers.len()
            ),
        ]
    };
    let records = Vec::from_iter(
        Group::partitions(fleet).filter(|group| name.is_none_or(|name| group.name == name)).map(partition),
    );
    ensure!(!records.is_empty(), "Partition {} not found", name.unwrap_or_default());
    Ok(records)
}
