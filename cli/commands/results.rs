//! `results`: a row for each task. Memory doesn't grow with their number.

use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::{Context, Result, anyhow, ensure};
use fairq_common::api::argument::{Argument, StateName};
use fairq_common::api::op;
use fairq_common::results::{Cell, Columns, Row, csv_line};
use fairq_common::{Job, State, text};

use crate::output::{escape, note, print_bytes};
use crate::paging::each_task;
use crate::selection::states;
use crate::session::{JobName, Session};

const CELL_BYTES: usize = 60;
const PRINT_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
#[command(after_help = "A command's result is the JSON that it writes to $FAIRQ_RESULT_FILE.\n\n\
    Example: fairq results 17 --csv > sweep.csv")]
pub struct Args {
    /// Its id, or its key
    job: JobName,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Only the tasks in this state
    #[arg(long, short, value_parser = states(), ignore_case = true)]
    state: Option<String>,
}

pub async fn run(Args { job, csv, state }: Args, session: &Session<'_>) -> Result<()> {
    ensure!(!(csv && session.wants_json()), "give --csv or --json, not both");
    let state = <Option<StateName>>::parse("state", &state)?;
    let job = session.ask(&job, |job| op::Status { job }).await?.read()?.job;
    match session.wants_json() {
        true => print_json(&job, state, session).await?,
        false => print_table(&job, state, csv, session).await?,
    }
    if !job.state.is_final() {
        note(format_args!("job {} is still {}, so more results may come", job.id, job.state));
    }
    Ok(())
}

async fn print_json(job: &Job, state: Option<State>, session: &Session<'_>) -> Result<()> {
    let (mut out, mut separator) = (String::from(r#"{"ok":true,"results":["#), "");
    let take = |task| {
        out += std::mem::replace(&mut separator, ",");
        print_soon(&mut out, &serde_json::to_string(&Row::from(task))?)
    };
    each_task(session, job, state, take).await?;
    print_bytes((out + "]}\n").as_bytes())
}

/// The last row may bring a further column, so the rows wait in a temporary file.
async fn print_table(job: &Job, state: Option<State>, is_csv: bool, session: &Session<'_>) -> Result<()> {
    const NO_ROOM: &str = "can't keep the rows in a temporary file; set TMPDIR, or use --json";
    let (mut file, mut columns) = (BufWriter::new(tempfile::tempfile().context(NO_ROOM)?), Columns::default());
    let keep = |task| {
        let row = Row::from(task);
        columns.learn(&row).map_err(|cause| anyhow!("{cause}; use --json"))?;
        writeln!(file, "{}", serde_json::to_string(&row)?).context(NO_ROOM)
    };
    each_task(session, job, state, keep).await?;
    let mut file = file.into_inner().context(NO_ROOM)?;
    let mut each_line = |take: &mut dyn FnMut(&[Cell]) -> Result<()>| {
        take(&Vec::from_iter(columns.headings().into_iter().map(Cell::from)))?;
        file.rewind()?;
        BufReader::new(&file).lines().try_for_each(|line| take(&columns.cells(&serde_json::from_str(&line?)?)))
    };
    let mut out = String::new();
    if is_csv {
        each_line(&mut |cells| print_soon(&mut out, &csv_line(cells)))?;
        return print_bytes(out.as_bytes());
    }
    let shown =
        |cell: &Cell| if cell.text.is_empty() { "-".into() } else { text::shorten(&escape(&cell.text), CELL_BYTES) };
    let mut widths = vec![0; columns.headings().len()];
    each_line(&mut |cells| {
        widths.iter_mut().zip(cells).for_each(|(width, cell)| *width = shown(cell).chars().count().max(*width));
        Ok(())
    })?;
    each_line(&mut |cells| {
        let padded = Vec::from_iter(cells.iter().zip(&widths).map(|(cell, width)| format!("{:width$}", shown(cell))));
        print_soon(&mut out, &format!("{}\n", padded.join("  ").trim_end()))
    })?;
    print_bytes(out.as_bytes())
}

/// Adds text to what waits to be printed, and prints that once it is much.
fn print_soon(waiting: &mut String, text: &str) -> Result<()> {
    *waiting += text;
    if waiting.len() < PRINT_BYTES { Ok(()) } else { print_bytes(std::mem::take(waiting).as_bytes()) }
}
