//! A sweep's results: a table that sorts by any column, and a plot of one against another.

use std::cmp::Ordering;
use std::sync::atomic::{self, AtomicUsize};

use askama::Template;
use axum::Extension;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use fairq_common::api::argument::{Argument, Number};
use fairq_common::api::op;
use fairq_common::results::{Cell, Columns, Row, Side, csv_line};
use fairq_common::{Job, Refusal, State, text as words};

use super::plot::Plot;
use super::{Page, PageResult, Params, Problem, Visit, slice};
use crate::text::Amount;

/// The page reads no more than this. `fairq results` has no limit.
const MOST_TASKS: u64 = 10_000;
const MOST_REQUESTS: usize = 10;
const MOST_CELLS: usize = 500_000;
const CELL_BYTES: usize = 80;

struct Table {
    job: Job,
    columns: Columns,
    headings: Vec<String>,
    rows: Vec<Vec<Cell>>,
    is_whole: bool,
    requests: usize,
}

#[derive(Template)]
#[template(path = "results.html")]
struct Results<'a> {
    visit: &'a Visit,
    table: &'a Table,
    count: usize,
    rows: Vec<Vec<Cell>>,
    next: Option<String>,
    plot: Option<Plot>,
    /// The parameter, the label and the column of each of the plot's choices.
    axes: [(&'static str, &'static str, Option<usize>); 3],
}

pub(super) async fn show(Extension(visit): Extension<Visit>, Path(id): Path<String>) -> PageResult {
    let mut table = Table::read(&visit, &id).await?;
    let Params { sort, x, y, by, cursor, .. } = &visit.params;
    let varying = |side| table.on(side).filter(|at| table.rows.iter().any(|row| row[*at] != table.rows[0][*at]));
    let x = table.column(x).or(varying(Side::Input).next()).unwrap_or(0);
    let y = table.column(y).or(table.on(Side::Result).find(|at| table.rows.iter().any(|row| row[*at].is_number)));
    let by = table.column(by);
    let plot = y.and_then(|y| Plot::new(&table.headings, &table.rows, x, y, by));
    let mut rows = std::mem::take(&mut table.rows);
    // The first sign of `sort` gives the order, since a heading can start with any.
    if let Some((order, column)) = sort.split_at_checked(1).and_then(|(order, name)| Some((order, table.column(name)?)))
    {
        rows.sort_by(|a, b| compare(&a[column], &b[column], order == "-"));
    }
    let (count, (rows, next)) = (rows.len(), slice(rows, cursor));
    let axes = [("y", "Plot", y), ("x", "against", Some(x)), ("by", "coloured by", by)];
    let body = Results { visit: &visit, table: &table, count, rows, next, plot, axes };
    let mut page = Page::new(format!("Results of job {}", table.job.id), &body);
    page.is_live = !table.job.state.is_final() && table.requests == 1;
    Ok(page)
}

pub(super) async fn download(Extension(visit): Extension<Visit>, Path(id): Path<String>) -> Result<Response, Problem> {
    let Table { job, headings, rows, is_whole, .. } = Table::read(&visit, &id).await?;
    if !is_whole {
        return Err(Refusal::new(
            "too_large",
            format!("these are too many for a page; use `fairq results {} --csv`", job.id),
        )
        .into());
    }
    let lines =
        [headings.into_iter().map(Cell::from).collect()].into_iter().chain(rows).map(|cells: Vec<_>| csv_line(&cells));
    let name = format!("attachment; filename=\"job-{}.csv\"", job.id);
    Ok(([("content-type", "text/csv; charset=utf-8".into()), ("content-disposition", name)], String::from_iter(lines))
        .into_response())
}

impl Table {
    async fn read(visit: &Visit, id: &str) -> Result<Self, Refusal> {
        let job = visit.visitor.call(op::Status { job: Number::parse("job", id)?.into() }).await?.job;
        let (requests, state) = (AtomicUsize::new(1), job.endless.then_some(State::Succeeded));
        let goes_on = || requests.fetch_add(1, atomic::Ordering::Relaxed) < MOST_REQUESTS;
        let tasks = visit.visitor.list_while(op::Tasks { state, ..op::Tasks::of(job.id) }, MOST_TASKS, goes_on).await?;
        let (rows, mut columns) =
            (Vec::from_iter(tasks.items.into_iter().filter(|task| !task.exec).map(Row::from)), Columns::default());
        let too_wide = |cause| Refusal::new("too_large", format!("{cause}; use `fairq results {} --json`", job.id));
        rows.iter().try_for_each(|row| columns.learn(row)).map_err(too_wide)?;
        let headings = columns.headings();
        let kept = MOST_CELLS / headings.len();
        let is_whole = tasks.next.is_none() && rows.len() <= kept;
        let rows = rows.iter().take(kept).map(|row| columns.cells(row)).collect();
        Ok(Self { job, columns, headings, rows, is_whole, requests: tasks.requests })
    }

    fn column(&self, heading: &str) -> Option<usize> {
        self.headings.iter().position(|known| known == heading)
    }

    fn on(&self, side: Side) -> impl Iterator<Item = usize> {
        (2..).zip(self.columns.sides()).filter(move |(_, own)| *own == side).map(|(at, _)| at)
    }
}

impl Results<'_> {
    /// The link that sorts by a column, or turns its order round, and the present order.
    fn sorting(&self, heading: &str) -> (String, &'static str) {
        let (next, order) = match self.visit.params.sort.split_at_checked(1).filter(|(_, name)| *name == heading) {
            Some(("-", _)) => ('+', "descending"),
            Some(_) => ('-', "ascending"),
            None => ('+', "none"),
        };
        (self.visit.with("sort", format_args!("{next}{heading}")), order)
    }

    fn is_column(&self, column: &Option<usize>, heading: &str) -> bool {
        column.is_some_and(|at| self.table.headings[at] == heading)
    }

    fn brief(&self, cell: &Cell) -> String {
        words::shorten(&cell.text, CELL_BYTES)
    }
}

/// Numbers come before text, and empty cells last in either order.
fn compare(a: &Cell, b: &Cell, is_descending: bool) -> Ordering {
    let order = match (a.number(), b.number()) {
        (Some(a), Some(b)) => a.total_cmp(&b),
        (None, None) => a.text.cmp(&b.text),
        (a, b) => b.is_some().cmp(&a.is_some()),
    };
    a.text.is_empty().cmp(&b.text.is_empty()).then(if is_descending { order.reverse() } else { order })
}
