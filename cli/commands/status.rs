use anyhow::Result;
use fairq_common::api::op;
use fairq_common::{Job, State, Task, text, units};

use super::tasks;
use crate::output::{elapsed, first_hints, local_time, note, number, print_line, seconds, tally, task_count};
use crate::session::{JobName, Session};
use crate::table::{Table, brief, optional, print_facts};

const TASKS_SHOWN: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq status 17")]
pub struct Args {
    /// Its id, or its key
    job: JobName,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    session.show(&session.ask(&args.job, |job| op::Status { job }).await?, |status| print(&status.job))
}

fn print(job: &Job) -> Result<()> {
    let mut facts = job_facts(job);
    if let (Some(1), [task, execs @ ..]) = (task_count(job), &job.tasks[..]) {
        facts.extend(task_facts(task));
        facts.extend(use_facts(job, task));
        print_facts(&facts)?;
        print_attempts([task].into_iter())?;
        return if execs.is_empty() { Ok(()) } else { print_line("").and_then(|()| tasks::print(execs)) };
    }
    let counts = job.counts;
    let counts = [counts.pending, 0, counts.running, counts.succeeded, counts.failed, counts.cancelled];
    let endless = if job.endless { ", and more without end" } else { "" };
    facts.push(("Tasks", tally(counts.into_iter().zip(State::NAMED.map(|(name, _)| name))) + endless));
    facts.extend(first_hints(job).map(|(task, hint)| ("Hint", format!("task {}: {hint}", task.index))));
    print_facts(&facts)?;
    print_line("")?;
    let shown = &job.tasks[..job.tasks.len().min(TASKS_SHOWN)];
    tasks::print(shown)?;
    print_attempts(shown.iter().filter(|task| task.attempts.len() > 1))?;
    if task_count(job).is_none_or(|count| count > shown.len() as u64) || job.tasks.len() > shown.len() {
        note(format_args!("`fairq tasks {}` lists the other tasks", job.id));
    }
    Ok(())
}

/// `4 of 2-8, same rack`. A gang with neither a range nor a label shows its size by its tasks.
fn nodes(job: &Job) -> Option<String> {
    let range = job.node_range.map(|[least, most]| match job.nodes.filter(|_| job.started_at.is_some()) {
        Some(nodes) => format!("{nodes} of {least}-{most}"),
        None => format!("{least}-{most}"),
    });
    let labels =
        [("same", &job.same), ("near", &job.near)].map(|(word, label)| Some(format!("{word} {}", label.as_ref()?)));
    [range].into_iter().chain(labels).flatten().reduce(|all, next| format!("{all}, {next}"))
}

fn job_facts(job: &Job) -> Vec<(&'static str, String)> {
    let key = optional(job.key.as_ref());
    vec![
        ("Job", job.id.to_string()),
        ("Name", job.name.clone()),
        ("Key", key),
        ("State", job.state.to_string()),
        ("Reason", optional(job.reason.as_ref().map(crate::output::with_local_times))),
        ("Held", optional(job.hold.then(|| format!("until `fairq update {} --release`", job.id)))),
        (
            "After",
            Vec::from_iter(job.after.iter().map(|after| format!("{} of job {}", after.on, after.job))).join(", "),
        ),
        ("Schedule", optional(job.schedule.as_ref())),
        ("User", job.user.clone()),
        ("Queue", format!("{}, priority {}", job.queue, job.priority)),
        ("Reservation", optional(job.reservation.as_ref())),
        // Each member has its own.
        ("Needs", optional(job.tasks.iter().all(|task| task.member.is_none()).then(|| needs(job)))),
        ("Nodes", optional(nodes(job))),
        ("Time limit", optional(job.time_limit.map(seconds))),
        ("Submitted", local_time(job.submitted_at)),
        ("Expected start", optional(job.expected_start.map(local_time))),
        ("Started", optional(job.started_at.map(local_time))),
        ("Finished", optional(job.finished_at.map(local_time))),
        ("Elapsed", optional(elapsed(job.started_at, job.finished_at))),
    ]
}

fn task_facts(task: &Task) -> [(&'static str, String); 9] {
    [
        ("Worker", optional(task.worker.as_ref())),
        ("Pid", optional(task.pid)),
        ("GPUs", task.gpus.join(", ")),
        ("Directory", optional(task.cwd.as_ref())),
        ("Ports", Vec::from_iter(task.ports.iter().map(|(name, port)| format!("{name} {port}"))).join(", ")),
        ("Input", brief(task.input.as_ref().map(|input| input.text()))),
        ("Progress", brief(task.progress.as_ref().map(|progress| progress.text()))),
        ("Result", brief(task.result.as_ref().map(|result| result.text()))),
        ("Exit code", optional(task.exit_code)),
    ]
}

/// What the task used, beside what it asked for.
fn use_facts(job: &Job, task: &Task) -> Vec<(&'static str, String)> {
    let of = |peak: Option<String>, asked: Option<String>| {
        optional(peak.map(|peak| peak + &optional(asked.map(|asked| format!(" of {asked}")))))
    };
    let whole = || Some("a whole card".into());
    let mut facts = vec![
        ("Peak GPU memory", of(task.peak_gpu_memory.map(units::size), job.gpu_memory.map(units::size).or_else(whole))),
        ("Peak memory", of(task.peak_memory.map(units::size), job.memory.map(units::size))),
        ("Peak cores", of(task.peak_cpus.map(number), Some(number(job.cpus)))),
        ("CPU time", optional(task.cpu_time.map(seconds))),
        ("GPU time", tasks::gpu_time(task)),
        ("GPUs idle for", optional(task.gpu_idle.map(seconds))),
    ];
    facts.extend(task.hints.iter().map(|hint| ("Hint", hint.to_string())));
    facts
}

fn print_attempts<'a>(tasks: impl Iterator<Item = &'a Task>) -> Result<()> {
    let attempts: Vec<_> = tasks.flat_map(|task| task.attempts.iter().map(|attempt| (task.index, attempt))).collect();
    if attempts.is_empty() {
        return Ok(());
    }
    let mut table = Table::new(&["TASK", "ATTEMPT", "STATE", "WORKER", "STARTED", "ELAPSED", "EXIT", "REASON"]);
    for (index, attempt) in attempts {
        table.row([
            index.to_string(),
            attempt.attempt.to_string(),
            attempt.state.to_string(),
            attempt.worker.clone(),
            optional(attempt.started_at.map(local_time)),
            optional(elapsed(attempt.started_at, attempt.finished_at)),
            optional(attempt.exit_code),
            optional(attempt.reason.as_ref()),
        ]);
    }
    print_line("")?;
    table.print()
}

/// What each task books: `4 CPUs, 16GiB, 1 GPU (12GiB)`.
pub fn needs(job: &Job) -> String {
    let cpus = format!("{} CPU{}", number(job.cpus), if job.cpus == 1.0 { "" } else { "s" });
    let share = optional(job.gpu_memory.map(|bytes| format!(" ({})", units::size(bytes))));
    let gpus = (job.gpus > 0).then(|| text::count(job.gpus.into(), "GPU") + &share);
    [Some(cpus), job.memory.map(units::size), gpus].into_iter().flatten().collect::<Vec<_>>().join(", ")
}
