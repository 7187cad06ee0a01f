//! `update` and `retry`, which can change the same settings.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use fairq_common::api::argument::{Argument, Cards, Cores, Priority, Size, TaskIndices, TimeLimit};
use fairq_common::api::{answer, op};
use fairq_common::{State, text};

use super::status::needs;
use crate::bulk;
use crate::output::{escape, job_line, note, print_line, seconds};
use crate::selection::{Chosen, Selection, UNFINISHED};
use crate::session::Session;

/// For each, the scheduler reads all that its user has had cancelled since.
const DOWNSTREAM_ROOTS: usize = 100;

#[derive(clap::Args)]
#[command(after_help = "After a JOB, --queue moves it, like --move-to.\n\n\
    Examples:\n  fairq update 17 --time-limit 12h\n  fairq update --mine --state pending --hold")]
pub struct Update {
    #[command(flatten)]
    settings: Settings,
    /// Start no further task
    #[arg(long)]
    hold: bool,
    /// Undo --hold
    #[arg(long, conflicts_with = "hold")]
    release: bool,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
#[command(
    after_help = "Without a JOB or --state, a filter takes the jobs that have failed. After a JOB, --queue moves it, \
    like --move-to.\n\nExamples:\n  fairq retry 17 --memory 32GiB --downstream\n  fairq retry --name 'sweep-*'"
)]
pub struct Retry {
    /// Only these tasks, such as 3 or 10-19
    #[arg(long, value_name = "INDICES")]
    tasks: Option<String>,
    /// Also the jobs that were cancelled because of it
    #[arg(long)]
    downstream: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args, Default, PartialEq)]
struct Settings {
    /// Higher starts first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<String>,
    /// Move it to this queue
    #[arg(long, value_name = "QUEUE")]
    move_to: Option<String>,
    /// For each attempt, such as 12h; or none
    #[arg(long, value_name = "DURATION")]
    time_limit: Option<String>,
    /// Cores for each task that has yet to start
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Memory for each, such as 32GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Cards for each
    #[arg(long, value_name = "N")]
    gpus: Option<String>,
    /// This much of each card
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<String>,
    /// The kind of card, such as A100
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
}

pub async fn update(
    Update { mut settings, hold, release, mut selection }: Update,
    session: &Session<'_>,
) -> Result<ExitCode> {
    settings.take_queue(&mut selection);
    if settings == Settings::default() && !hold && !release {
        let hint = if selection.queue.is_some() {
            "without a JOB, --queue chooses jobs, and --move-to moves them"
        } else {
            "give --priority, --time-limit, --hold or another of its flags"
        };
        note(format_args!("there is nothing to change; {hint}"));
        return Ok(2.into());
    }
    let request = op::Update { hold: (hold || release).then_some(hold), ..settings.parse()? };
    let resizes = settings.cpus.or(settings.memory).or(settings.gpus).or(settings.gpu_memory).is_some();
    let print = |answer::Status { job }| {
        let (limit, queue) = (job.time_limit.map_or("none".into(), seconds), escape(&job.queue));
        let needs = if resizes { format!(", {}", needs(&job)) } else { String::new() };
        let rest = match job.hold {
            _ if job.state.is_final() => format!("; `fairq retry {}` runs it so", job.id),
            true => ", held".into(),
            false => String::new(),
        };
        print_line(format_args!(
            "job {}: queue {queue}, priority {}, time limit {limit}{needs}{rest}",
            job.id, job.priority
        ))
    };
    let chosen = selection.choose(session, UNFINISHED).await?;
    bulk::change(chosen, session, "updated", |job| op::Update { job, ..request.clone() }, print).await
}

pub async fn retry(
    Retry { tasks, downstream, mut settings, mut selection }: Retry,
    session: &Session<'_>,
) -> Result<ExitCode> {
    settings.take_queue(&mut selection);
    let op::Update { job, priority, queue, time_limit, cpus, memory, gpus, gpu_memory, gpu_model, hold: _ } =
        settings.parse()?;
    let (tasks, downstream) = (<Option<TaskIndices>>::parse("tasks", &tasks)?, downstream.then_some(true));
    let request =
        op::Retry { job, tasks, downstream, priority, queue, time_limit, cpus, memory, gpus, gpu_memory, gpu_model };
    let print = |answer::Retried { job, downstream, warnings }| {
        warnings.iter().for_each(note);
        print_line(job_line(&job))?;
        match request.downstream {
            Some(_) => print_line(format_args!("retried {} downstream", text::count(downstream.len() as u64, "job"))),
            None => Ok(()),
        }
    };
    // Jobs that somebody has cancelled come back only where they are named.
    let usual: &[State] = if selection.jobs.is_empty() { &[State::Failed] } else { &[State::Failed, State::Cancelled] };
    let chosen = selection.choose(session, usual).await?;
    if let Chosen::Named(jobs) = &chosen
        && let [job] = &jobs[..]
    {
        super::show::note_changed_script(job, session).await;
    }
    let is_few = !matches!(&chosen, Chosen::Listed(jobs) if jobs.len() > DOWNSTREAM_ROOTS);
    ensure!(
        is_few || request.downstream.is_none(),
        "--downstream takes at most {DOWNSTREAM_ROOTS} jobs at once; add `--state failed,cancelled` in its place"
    );
    bulk::change(chosen, session, "retried", |job| op::Retry { job, ..request.clone() }, print).await
}

impl Settings {
    fn take_queue(&mut self, selection: &mut Selection) {
        if !selection.jobs.is_empty() && self.move_to.is_none() {
            self.move_to = selection.queue.take();
        }
    }

    fn parse(&self) -> Result<op::Update> {
        Ok(op::Update {
            priority: <Option<Priority>>::parse("priority", &self.priority)?,
            queue: self.move_to.clone(),
            time_limit: <Option<TimeLimit>>::parse("time_limit", &self.time_limit)?,
            cpus: <Option<Cores>>::parse("cpus", &self.cpus)?,
            memory: <Option<Size>>::parse("memory", &self.memory)?,
            gpus: <Option<Cards>>::parse("gpus", &self.gpus)?,
            gpu_memory: <Option<Size>>::parse("gpu_memory", &self.gpu_memory)?,
            gpu_model: self.gpu_model.clone(),
            ..op::Update::default()
        })
    }
}
