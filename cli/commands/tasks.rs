use anyhow::Result;
use fairq_common::api::argument::{Argument, StateName};
use fairq_common::api::op;
use fairq_common::{Json, Task, text, units};

use crate::output::{elapsed, number, seconds};
use crate::paging::{Limit, show_list};
use crate::selection::states;
use crate::session::{JobName, Session};
use crate::table::{Table, brief, optional};

const DEFAULT_LIMIT: u64 = 1000;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq tasks 17 --state failed")]
pub struct Args {
    /// Its id, or its key
    job: JobName,
    /// Only the tasks in this state
    #[arg(long, short, value_parser = states(), ignore_case = true)]
    state: Option<String>,
    #[command(flatten)]
    limit: Limit,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let state = <Option<StateName>>::parse("state", &args.state)?;
    let request = op::Tasks { state, ..op::Tasks::of(session.id_of(&args.job).await?) };
    show_list(session, request, args.limit.or(DEFAULT_LIMIT), |tasks| print(&tasks)).await
}

pub fn print(tasks: &[Task]) -> Result<()> {
    let mut table = Table::new(&[
        "TASK",
        "MEMBER",
        "STATE",
        "ATTEMPT",
        "WORKER",
        "ELAPSED",
        "CPU",
        "CORES",
        "MEMORY",
        "GPU MEMORY",
        "GPU TIME",
        "EXIT",
        "INPUT",
        "PROGRESS",
        "RESULT",
        "REASON",
    ]);
    let value = |json: &Option<Json>| optional(json.as_ref().map(|json| text::excerpt(json.text())));
    for task in tasks {
        table.row([
            task.index.to_string(),
            if task.exec { "(exec)".into() } else { optional(task.member.as_ref()) },
            task.state.to_string(),
            optional((task.attempt > 0).then_some(task.attempt)),
            optional(task.worker.as_ref()),
            optional(elapsed(task.started_at, task.finished_at)),
            optional(task.cpu_time.map(seconds)),
            optional(task.peak_cpus.map(number)),
            optional(task.peak_memory.map(units::size)),
            optional(task.peak_gpu_memory.map(units::size)),
            gpu_time(task),
            optional(task.exit_code),
            value(&task.input),
            value(&task.progress),
            value(&task.result),
            brief(task.reason.as_ref()),
        ]);
    }
    table.print()
}

/// `8h held, 1h 30m used`.
pub fn gpu_time(task: &Task) -> String {
    let used = optional(task.gpu_time_used.map(|used| format!(", {} used", seconds(used))));
    optional(task.gpu_time.map(|held| format!("{} held{used}", seconds(held))))
}
