use anyhow::{Result, ensure};
use fairq_common::api::answer::{Hours, Usage};
use fairq_common::api::argument::{Argument, Day};
use fairq_common::api::op;

use crate::output::{number, print_line};
use crate::session::Session;
use crate::table::{Table, optional};

#[derive(clap::Args)]
#[command(after_help = "Example: fairq usage --from 2026-12-01 --by group --csv")]
pub struct Args {
    /// The first day, in UTC, such as 2026-12-01 [default: the first on record]
    #[arg(long, value_name = "DATE")]
    from: Option<String>,
    /// The last day, which counts in full [default: today]
    #[arg(long, value_name = "DATE")]
    to: Option<String>,
    /// What a row stands for; a user outside any group keeps a row
    #[arg(long, default_value = "user", value_parser = ["user", "group"])]
    by: String,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub async fn run(Args { from, to, by, csv }: Args, session: &Session<'_>) -> Result<()> {
    ensure!(!(csv && session.wants_json()), "give --csv or --json, not both");
    let (from, to) = (<Option<Day>>::parse("from", &from)?, <Option<Day>>::parse("to", &to)?);
    let print = |Usage { usage }| if csv { print_csv(&by, &usage) } else { print_table(&by, usage) };
    session.call_and_show(&op::Usage { from, to, by: Some(by == "group") }, print).await
}

fn print_table(by: &str, rows: Vec<Hours>) -> Result<()> {
    let mut table = Table::new(match by {
        "group" => &["GROUP", "GPU HOURS", "MEASURED", "USED", "CORE HOURS", "JOBS", "BUDGET"],
        _ => &["USER", "GPU HOURS", "MEASURED", "USED", "CORE HOURS", "JOBS", "BUDGET"],
    });
    for Hours { name, gpu_hours, gpu_hours_measured: measured, gpu_hours_used: used, core_hours, jobs, budget } in rows
    {
        let budget = optional(budget.map(|it| super::users::budget(&it, &name)));
        let shown =
            (measured > 0.0).then(|| (number(measured), format!("{} ({:.0}%)", number(used), used / measured * 100.0)));
        let (measured, used) = shown.unwrap_or_default();
        table.row([name, number(gpu_hours), measured, used, number(core_hours), jobs.to_string(), budget]);
    }
    table.print()
}

fn print_csv(by: &str, rows: &[Hours]) -> Result<()> {
    print_line(format_args!("{by},gpu_hours,core_hours,jobs,gpu_hours_measured,gpu_hours_used"))?;
    rows.iter().try_for_each(
        |Hours { name, gpu_hours, gpu_hours_measured: measured, gpu_hours_used: used, core_hours, jobs, .. }| {
            print_line(format_args!(
                "{},{gpu_hours:.6},{core_hours:.6},{jobs},{measured:.6},{used:.6}",
                text_cell(name)
            ))
        },
    )
}

/// A spreadsheet runs `=…` and `@…`, and turns `007` into 7, even in quotes. It leaves alone what
/// starts with an apostrophe.
fn text_cell(name: &str) -> String {
    let guard = if name.starts_with(|c: char| c.is_alphabetic() || c == '_') { "" } else { "'" };
    match name.contains(['"', ',', ';']) {
        true => format!("\"{guard}{}\"", name.replace('"', "\"\"")),
        false => format!("{guard}{name}"),
    }
}

#[test]
fn names_stay_text_in_a_spreadsheet() {
    let cells = ["ana", "Åsa", "=1+1", "@x", "-2", "007", "a,b", "a;=b", "+\"a\""].map(text_cell);
    assert_eq!(cells, ["ana", "Åsa", "'=1+1", "'@x", "'-2", "'007", "\"a,b\"", "\"a;=b\"", "\"'+\"\"a\"\"\""]);
}
