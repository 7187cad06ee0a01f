//! `sacct`.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use fairq_common::{Job, State, Timestamp, text};

use super::rows::{self, Row, Wanted};
use super::select::Selection;
use super::squeue::{self, ONE_CLUSTER};
use crate::output::{escape, print_bytes, print_line};
use crate::session::Session;
use crate::slurm::getopt::Fate::{Honoured, Refused};
use crate::slurm::getopt::{Entry, Options, Parser, YES};
use crate::slurm::launch::{Exit, Record, Records};
use crate::slurm::submit::values::written_memory;
use crate::slurm::times::{self, span};
use crate::slurm::{CLUSTER, hostlist, ids, variable};

pub const OPTIONS: &[Entry] = &[
    (
        "-u --user --uid=, -a --allusers, --name=, -r --partition=, -A --account --accounts=, -q --qos=, -s --state=",
        YES,
    ),
    (
        "-S --starttime=, -E --endtime=, -N --nodelist=, -X --allocations, --array, -o --format --fields=, -b --brief",
        YES,
    ),
    ("-n --noheader, -p --parsable, -P --parsable2, --delimiter=, -e --helpformat, --noconvert, -L --allclusters", YES),
    ("-j --jobs=", Honoured("only with this are a job's steps listed, once it has ended")),
    ("--units=", Honoured("for `MaxRSS` and `ReqMem`")),
    ONE_CLUSTER,
    ("-D --duplicates", Refused("`fairq status` has a job's earlier attempts")),
    ("-l --long, --json, --yaml", Refused("name the fields with --format, or use `fairq jobs --json`")),
];

/// A job, its batch script or one of its steps.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    row: &'a Row,
    part: Part<'a>,
    /// The letter of `--units`.
    unit: Option<char>,
}

#[derive(Clone, Copy)]
enum Part<'a> {
    Job,
    Batch,
    Step(&'a Record),
}

/// A name, a width that is negative for a column that is flush left, and the value.
type Field = (&'static str, i32, fn(Line) -> String);

pub const FIELDS: &[Field] = &[
    ("JobID", -12, |it| it.row.name() + &it.suffix()),
    ("JobIDRaw", -12, |it| it.row.number().to_string() + &it.suffix()),
    ("JobName", 10, |it| it.by_part(|row| row.job.name.clone(), |_| "batch".into(), |step| step.name.clone())),
    ("Partition", 10, |it| it.of_job(|row| row.job.queue.clone())),
    ("Account", 10, |it| it.row.tag("account").unwrap_or_default().into()),
    ("User", 9, |it| it.of_job(|row| row.job.user.clone())),
    ("UID", 6, |it| it.of_job(|row| row.account().map(|account| account.uid.to_string()).unwrap_or_default())),
    ("State", 10, |it| it.state().into()),
    ("ExitCode", 8, |it| format!("{}:{}", it.exit().0, it.exit().1)),
    ("Reason", 22, |it| {
        it.of_job(|row| if row.native_state() == State::Pending { row.reason() } else { "None" }.into())
    }),
    ("Submit", 19, |it| {
        times::written(it.started_at().filter(|_| !matches!(it.part, Part::Job)).unwrap_or(it.row.job.submitted_at))
    }),
    ("Start", 19, |it| it.started_at().map_or("Unknown".into(), times::written)),
    ("End", 19, |it| it.finished_at().map_or("Unknown".into(), times::written)),
    ("Elapsed", 10, |it| span(it.elapsed())),
    ("ElapsedRaw", 10, |it| it.elapsed().to_string()),
    ("Timelimit", 10, |it| it.of_job(|row| row.limit().map_or("UNLIMITED".into(), span))),
    ("TimelimitRaw", 10, |it| {
        it.of_job(|row| row.limit().map_or("UNLIMITED".into(), |it| it.div_ceil(60).to_string()))
    }),
    ("NodeList", 15, |it| Some(it.node_list()).filter(|list| !list.is_empty()).unwrap_or("None assigned".into())),
    ("NNodes", 8, |it| it.nodes().to_string()),
    ("AllocNodes", 10, |it| it.nodes().to_string()),
    ("NCPUS", 10, |it| it.cpus().to_string()),
    ("AllocCPUS", 10, |it| it.cpus().to_string()),
    ("ReqCPUS", 8, |it| it.cpus().to_string()),
    ("NTasks", 8, |it| it.by_part(|_| String::new(), |_| "1".into(), |step| step.tasks.to_string())),
    ("CPUTime", 10, |it| span(it.elapsed() * it.cpus())),
    ("CPUTimeRAW", 10, |it| (it.elapsed() * it.cpus()).to_string()),
    ("TotalCPU", 10, |it| it.measured(|task| Some(span(task.cpu_time? as u64)))),
    ("MaxRSS", 10, |it| {
        if let Part::Batch = it.part {
            it.measured(|task| Some(it.size(task.peak_memory? >> 10, 'K')))
        } else {
            String::new()
        }
    }),
    ("ReqMem", 10, |it| {
        it.of_job(|row| {
            row.memory()
                .map(|mib| mib * row.nodes())
                .map(|mib| it.unit.map_or(written_memory(mib), |_| it.size(mib << 10, 'M')))
                .unwrap_or_default()
        })
    }),
    ("AllocTRES", 10, |it| it.of_job(|row| row.started_at().map(|_| row.resources()).unwrap_or_default())),
    ("ReqTRES", 10, |it| it.of_job(Row::resources)),
    ("Priority", 10, |it| it.of_job(|row| row.job.priority.to_string())),
    ("QOS", 10, |it| it.tag("qos")),
    ("Comment", 14, |it| it.tag("comment")),
    ("WCKey", 10, |it| it.tag("wckey")),
    ("WorkDir", 20, |it| it.tag("workdir")),
    ("Constraints", 19, |it| it.tag("constraint")),
    ("Cluster", 10, |_| CLUSTER.into()),
];

pub async fn run(words: &[String], session: &Session<'_>) -> Result<()> {
    let (options, others) = Parser::new(&[OPTIONS]).all(words)?;
    ensure!(others.is_empty(), "Unknown arguments: {}", others.join(" "));
    if options.has("helpformat") {
        return print_line(Vec::from_iter(FIELDS.iter().map(|field| field.0)).join("\n"));
    }
    let (columns, ids) =
        (columns(&options)?, ids::list(options.0.iter().filter(|it| it.name == "jobs").map(|it| it.value.as_str()))?);
    let unit = options.read("units", |text| {
        text.to_uppercase().parse().ok().filter(|it| "KMGTP".contains(*it)).ok_or("is not K, M, G, T or P".into())
    })?;
    let has = |name: &str| columns.iter().any(|((own, ..), _)| *own == name);
    let rows = rows(&options, &ids, &has, session).await?;
    let shows_steps = !ids.is_empty() && !options.has("allocations");
    let records = Vec::from_iter(
        rows.iter().map(|row| row.task.as_ref().filter(|_| shows_steps)?.result.as_ref()?.parse::<Records>().ok()),
    );
    let mut lines = Vec::new();
    for (row, records) in rows.iter().zip(&records) {
        let has_script = !options.has("allocations") && row.tag("slurm") == Some("batch") && row.started_at().is_some();
        let steps = records.iter().flat_map(|records| &records.steps).map(Part::Step);
        let parts = [Part::Job].into_iter().chain(has_script.then_some(Part::Batch)).chain(steps);
        let named = Vec::from_iter(ids.iter().filter(|name| name.job == row.array_id()).map(|name| name.step.as_ref()));
        let is_named = |line: &Line| {
            named.is_empty() || named.iter().any(|step| step.is_none_or(|step| line.suffix() == format!(".{step}")))
        };
        lines.extend(parts.map(|part| Line { row, part, unit }).filter(is_named));
    }
    let cells = lines.iter().map(|line| columns.iter().map(|((.., value), _)| value(*line)));
    print_bytes(
        table(&Vec::from_iter(columns.iter().map(|((name, ..), width)| (*name, *width))), cells, &options).as_bytes(),
    )
}

async fn rows(
    options: &Options,
    ids: &[ids::Name],
    has: &(dyn Fn(&str) -> bool + Sync),
    session: &Session<'_>,
) -> Result<Vec<Row>> {
    let today = times::moment("today", false).ok().filter(|_| ids.is_empty());
    let since = options.read("starttime", |text| times::moment(text, false))?.or(today);
    let until = options.read("endtime", |text| times::moment(text, false))?;
    let mut selection = Selection { ids: ids.into(), since, ..squeue::selection(options, session).await? };
    if selection.users.is_empty() && ids.is_empty() && !options.has("allusers") {
        selection.users.push(session.own_name().await?);
    }
    let mut jobs = selection.jobs(session).await?;
    // The cluster's clock may be ahead of this host's.
    let is_now = options.text("endtime").is_some_and(|text| text.eq_ignore_ascii_case("now"));
    jobs.retain(|job| is_now || until.is_none_or(|until| job.submitted_at.0 / 1000 <= until.0 / 1000));
    let nodes = options.read("nodelist", hostlist::expand)?;
    let is_detailed = nodes.is_some() || ["NodeList", "TotalCPU", "MaxRSS"].into_iter().any(has);
    let needs_task =
        |job: &Job| job.started_at.is_some() && (is_detailed || (has("ExitCode") && job.state > State::Succeeded));
    let wanted = Wanted { ended: true, unfolds: options.has("array"), needs_task: Some(&needs_task), names: ids };
    let (mut rows, states) = (rows::of(jobs, &wanted, session).await?, rows::read_states(&options.list("state"))?);
    rows.retain(|row| {
        !options.has("state")
            || states.iter().any(|(_, name)| *name == Line { row, part: Part::Job, unit: None }.state())
    });
    rows.retain(|row| nodes.as_ref().is_none_or(|nodes| row.is_on_any(nodes)));
    Ok(rows)
}

fn columns(options: &Options) -> Result<Vec<(&'static Field, i32)>> {
    let usual = match options.has("brief") {
        true => "JobID,State,ExitCode".into(),
        false => variable("SACCT_FORMAT").unwrap_or("JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode".into()),
    };
    let names = if options.has("format") { options.list("format") } else { usual.split(',').map(Into::into).collect() };
    let column = |item: &String| {
        let (name, width) = item.split_once('%').unwrap_or((item, ""));
        let begins = |field: &&Field| field.0.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
        let field = FIELDS.iter().filter(begins).min_by_key(|field| field.0.len() != name.len());
        let field = field.with_context(|| {
            format!("Invalid field requested: {:?}; --helpformat lists fairq's", text::excerpt(name))
        })?;
        Ok((field, width.parse::<i16>().ok().filter(|width| *width != 0).map_or(field.1, Into::into)))
    };
    let all = FIELDS.iter().map(|field| Ok((field, field.1)));
    if names.iter().any(|name| name.eq_ignore_ascii_case("all")) {
        all.collect()
    } else {
        names.iter().map(column).collect()
    }
}

/// Lays out a table as Slurm's accounting commands do, by `--parsable`, `--parsable2` and `--noheader`.
pub fn table(
    columns: &[(&str, i32)],
    lines: impl Iterator<Item = impl Iterator<Item = String>>,
    options: &Options,
) -> String {
    let (mut table, between) = (String::new(), options.text("delimiter").unwrap_or("|"));
    let parsable = options.last_of(&["parsable", "parsable2"]).map(|given| given.name);
    let mut add = |cells: &mut dyn Iterator<Item = String>, marks_cuts: bool| {
        for (at, (cell, (_, width))) in cells.map(|cell| escape(&cell)).zip(columns).enumerate() {
            let size = width.unsigned_abs() as usize;
            let _ = match parsable {
                Some(kind) => {
                    write!(table, "{cell}{}", if kind == "parsable" || at + 1 < columns.len() { between } else { "" })
                }
                None if marks_cuts && cell.chars().count() > size => write!(table, "{cell:.0$}+ ", size - 1),
                None if *width < 0 => write!(table, "{cell:size$.size$} "),
                None => write!(table, "{cell:>size$.size$} "),
            };
        }
        table.push('\n');
    };
    if !options.has("noheader") {
        add(&mut columns.iter().map(|(name, _)| (*name).into()), false);
        if parsable.is_none() {
            add(&mut columns.iter().map(|(_, width)| "-".repeat(width.unsigned_abs() as usize)), false);
        }
    }
    lines.for_each(|mut cells| add(&mut cells, true));
    table
}

impl Line<'_> {
    fn by_part<T>(
        self,
        job: impl FnOnce(&Row) -> T,
        batch: impl FnOnce(&Row) -> T,
        step: impl FnOnce(&Record) -> T,
    ) -> T {
        match self.part {
            Part::Job => job(self.row),
            Part::Batch => batch(self.row),
            Part::Step(record) => step(record),
        }
    }

    fn of_job(self, value: impl FnOnce(&Row) -> String) -> String {
        self.by_part(value, |_| String::new(), |_| String::new())
    }

    fn tag(self, name: &str) -> String {
        self.of_job(|row| row.tag(name).unwrap_or_default().into())
    }

    /// Only the first node is measured, and its steps count with the script.
    fn measured(self, value: impl FnOnce(&fairq_common::Task) -> Option<String>) -> String {
        self.row.task.as_deref().filter(|_| !matches!(self.part, Part::Step(_))).and_then(value).unwrap_or_default()
    }

    fn size(self, kib: u64, usual: char) -> String {
        let unit = self.unit.unwrap_or(usual);
        let value = format!("{:.2}", kib as f64 / 1024_f64.powi("KMGTP".find(unit).unwrap_or(0) as i32));
        format!("{}{unit}", value.trim_end_matches(".00"))
    }

    fn suffix(self) -> String {
        self.by_part(|_| String::new(), |_| ".batch".into(), |step| format!(".{}", step.step))
    }

    fn state(self) -> &'static str {
        let of_job = |row: &Row| if row.state().0 == "CG" { "CANCELLED" } else { row.state().1 };
        let by_exit =
            |exit: Exit| ["COMPLETED", "FAILED", "CANCELLED"][if exit.1 > 0 { 2 } else { usize::from(exit.0 > 0) }];
        let of_script = |row: &Row| {
            if ["TO", "NF"].contains(&row.state().0) || row.exit().1 > 0 { "CANCELLED" } else { of_job(row) }
        };
        self.by_part(of_job, of_script, |step| step.finished_at.map_or("CANCELLED", |_| by_exit(step.exit)))
    }

    fn exit(self) -> Exit {
        self.by_part(
            |row| if ["CA", "TO"].contains(&row.state().0) { (0, 0) } else { row.exit() },
            Row::exit,
            |step| step.exit,
        )
    }

    fn started_at(self) -> Option<Timestamp> {
        self.by_part(Row::started_at, Row::started_at, |step| Some(step.started_at))
    }

    fn finished_at(self) -> Option<Timestamp> {
        self.by_part(|_| None, |_| None, |step| step.finished_at).or(self.row.finished_at())
    }

    fn elapsed(self) -> u64 {
        times::elapsed(self.started_at(), self.finished_at())
    }

    fn node_list(self) -> String {
        self.by_part(
            Row::node_list,
            |row| row.workers.first().cloned().unwrap_or_default(),
            |step| step.workers.clone(),
        )
    }

    fn nodes(self) -> u64 {
        self.by_part(Row::nodes, |_| 1, |step| step.nodes.into())
    }

    fn cpus(self) -> u64 {
        self.by_part(Row::cpus, |row| row.job.cpus.ceil() as u64, |step| step.cpus.into())
    }
}
