use anyhow::Result;
use fairq_common::api::op;
use fairq_common::view::User;

use crate::output::{number, seconds};
use crate::paging::show_list;
use crate::session::Session;
use crate::table::{Table, optional};

pub async fn run(session: &Session<'_>) -> Result<()> {
    show_list(session, op::Users::default(), None, print).await
}

fn print(users: Vec<User>) -> Result<()> {
    let mut table =
        Table::new(&["USER", "GROUP", "WEIGHT", "SHARE", "USAGE", "GPUS", "CPUS", "RUNNING", "PENDING", "TURN"]);
    for (user, turn) in users.into_iter().zip(1u64..) {
        table.row([
            user.name,
            optional(user.group),
            user.weight.to_string(),
            format!("{:.0}%", user.share * 100.0),
            seconds(user.usage),
            number(user.gpus),
            number(user.cpus),
            user.running_jobs.to_string(),
            user.pending_jobs.to_string(),
            turn.to_string(),
        ]);
    }
    table.print()
}
