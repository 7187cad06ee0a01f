use anyhow::Result;
use fairq_common::api::op;
use fairq_common::view::{Budget, User};

use crate::output::{local_time, number, seconds};
use crate::paging::show_list;
use crate::session::Session;
use crate::table::{Table, optional};

pub async fn run(session: &Session<'_>) -> Result<()> {
    show_list(session, op::Users::default(), None, print).await
}

fn print(users: Vec<User>) -> Result<()> {
    let mut table = Table::new(&[
        "USER", "GROUP", "WEIGHT", "SHARE", "USAGE", "GPUS", "CPUS", "RUNNING", "PENDING", "TURN", "BUDGET",
    ]);
    for (user, turn) in users.into_iter().zip(1u64..) {
        let budgets = Vec::from_iter(user.budgets.iter().map(|it| budget(it, &user.name))).join("; ");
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
            budgets,
        ]);
    }
    table.print()
}

/// It names its owner if that is not the one in whose row it stands.
pub fn budget(budget: &Budget, row: &str) -> String {
    let owner = optional((budget.owner != row).then(|| format!("{}: ", budget.owner)));
    let state = if budget.gpu_hours_left > 0.0 { "low" } else { "spent" };
    let warning = (budget.is_low && budget.gpu_hours > 0.0)
        .then(|| format!(" ({state}; returns {})", local_time(budget.renews_at)));
    format!("{owner}{budget}{}", optional(warning))
}
