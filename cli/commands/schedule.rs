//! `schedule`.

use std::path::PathBuf;

use anyhow::Result;
use fairq_common::api::argument::{Argument, OverlapName};
use fairq_common::api::{answer, op};
use fairq_common::view::{Firing, Schedule};

use crate::job::{Flags, Submission};
use crate::output::{escape, local_time, note, print_line};
use crate::paging::show_list;
use crate::session::Session;
use crate::table::{Table, optional};

const RESULTS_SHOWN: usize = 3;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Add a schedule, or replace yours of that name
    #[command(
        after_help = "The file is read now, with the flags of `submit`, and with this shell's directory and variables.\n\n\
        Examples:\n  fairq schedule add nightly '0 2 * * *' pipeline.yaml --notify team\n  \
        fairq schedule add sync '@every 10m' -- rsync -a data/ backup/"
    )]
    Add(Box<Add>),
    /// List schedules, with their next firing and their last results
    #[command(after_help = "Example: fairq schedule list")]
    List {
        /// Only this user's
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
    /// Let a schedule submit nothing
    #[command(after_help = "Example: fairq schedule pause nightly")]
    Pause(Named),
    /// Let a paused schedule go on from now
    #[command(after_help = "Example: fairq schedule resume nightly")]
    Resume(Named),
    /// Submit a schedule's jobs now, and print their ids
    #[command(after_help = "Example: fairq schedule run nightly")]
    Run(Named),
    /// Remove a schedule; its jobs go on
    #[command(after_help = "Example: fairq schedule remove nightly")]
    Remove(Named),
}

#[derive(clap::Args)]
pub struct Add {
    #[arg(value_name = "NAME")]
    schedule: String,
    /// Minute, hour, day, month and weekday, in quotes; or a period, as in '@every 10m'
    cron: String,
    /// A job, a list of jobs or a script
    file: Option<PathBuf>,
    /// The program and its arguments, or the script's arguments
    #[arg(last = true)]
    command: Vec<String>,
    /// Such as Europe/Berlin [default: this machine's]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// What to do when it is due and its last jobs have not ended [default: skip]
    #[arg(long, value_name = "skip|allow")]
    overlap: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
pub struct Named {
    name: String,
    /// Whose it is [default: yours]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

pub async fn run(action: Action, session: &Session<'_>) -> Result<()> {
    let owner = async |user: Option<String>| if user.is_some() { Ok(user) } else { session.user().await };
    match action {
        Action::Add(add) => {
            let Add { schedule: name, cron, file, command, timezone, overlap, flags } = *add;
            let (user, overlap) =
                (owner(flags.text("user")).await?, <Option<OverlapName>>::parse("overlap", &overlap)?);
            let mut submission = Submission::build(file.as_slice(), &flags, &command)?;
            submission.upload(session, user.as_ref(), false).await?;
            let jobs = submission.into_message(None)?;
            let timezone = timezone.or_else(|| jiff::tz::TimeZone::system().iana_name().map(Into::into));
            session.call_and_show(&op::AddSchedule { name, cron, timezone, overlap, jobs, user }, print_next).await
        }
        Action::List { user } => {
            show_list(session, op::Schedules { user, ..op::Schedules::default() }, None, print).await
        }
        Action::Pause(Named { name, user }) => {
            session.call_and_show(&op::PauseSchedule { name, user: owner(user).await? }, print_next).await
        }
        Action::Resume(Named { name, user }) => {
            session.call_and_show(&op::ResumeSchedule { name, user: owner(user).await? }, print_next).await
        }
        Action::Run(Named { name, user }) => {
            let print = |answer::OneSchedule { schedule }| {
                let ids = schedule.firings.first().and_then(|firing| firing.jobs).into_iter();
                ids.flat_map(|[first, last]| first..=last).try_for_each(print_line)
            };
            session.call_and_show(&op::RunSchedule { name, user: owner(user).await? }, print).await
        }
        Action::Remove(Named { name, user }) => {
            let said = format!("removed schedule {}", escape(&name));
            session.call_and_show(&op::RemoveSchedule { name, user: owner(user).await? }, |_| print_line(said)).await
        }
    }
}

fn print_next(answer::OneSchedule { schedule }: answer::OneSchedule) -> Result<()> {
    let name = escape(&schedule.name);
    match schedule.next_at {
        Some(at) => print_line(format_args!(
            "schedule {name} follows {}, and is next due {}",
            schedule.timezone,
            local_time(at)
        )),
        None => print_line(format_args!("schedule {name} is paused")),
    }
}

fn print(schedules: Vec<Schedule>) -> Result<()> {
    if schedules.is_empty() {
        note("there is no schedule; `fairq schedule add` makes one");
        return Ok(());
    }
    let mut table = Table::new(&["SCHEDULE", "USER", "STATE", "WHEN", "ZONE", "NEXT", "LAST RESULTS"]);
    for Schedule { name, user, cron, timezone, paused, next_at, firings, .. } in schedules {
        let results = Vec::from_iter(firings.iter().take(RESULTS_SHOWN).map(result)).join("; ");
        let state = if paused { "paused" } else { "active" }.into();
        table.row([name, user, state, cron, timezone, optional(next_at.map(local_time)), results]);
    }
    table.print()
}

fn result(firing: &Firing) -> String {
    let skipped = if firing.skipped > 0 { format!(" ({} skipped for it)", firing.skipped) } else { String::new() };
    match firing.jobs {
        Some([first, last]) if first == last => format!("job {first} {}{skipped}", firing.state),
        Some([first, last]) => format!("jobs {first}-{last} {}{skipped}", firing.state),
        None => format!("refused as {}", optional(firing.refused.as_ref())),
    }
}
