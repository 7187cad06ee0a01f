use anyhow::Result;
use fairq_common::State;
use fairq_common::api::op;
use fairq_common::view::Why;

use crate::output::{escape, local_time, print_line, with_local_times};
use crate::session::{JobName, Session};

#[derive(clap::Args)]
#[command(after_help = "Example: fairq why 17")]
pub struct Args {
    /// The job's id, or your key for it
    job: JobName,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let id = session.id_of(&args.job).await?;
    let print_why = |why: Why| match why.state {
        State::Pending if why.reasons.is_empty() => print_line(format_args!("job {id} is about to start")),
        State::Starting | State::Running if !why.reasons.is_empty() => {
            print(&format!("job {id} is {}, and its other tasks wait", why.state), &why)
        }
        state if state.is_final() => print(&format!("job {id} has ended: {state}"), &why),
        state => print(&format!("job {id} is {state}"), &why),
    };
    session.call_and_show(&op::Why { job: id.into() }, print_why).await
}

pub fn print(heading: &str, why: &Why) -> Result<()> {
    print_line(heading)?;
    why.reasons.iter().try_for_each(|reason| print_line(format_args!("  - {}", escape(&with_local_times(reason)))))?;
    let start = why.expected_start.filter(|_| !why.reasons.is_empty());
    start.into_iter().try_for_each(|start| print_line(format_args!("  expected to start at {}", local_time(start))))
}
