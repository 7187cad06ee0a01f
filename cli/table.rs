//! Tables for people. Every cell is escaped, since most hold other people's text.

use std::fmt::Display;

use anyhow::Result;
use comfy_table::{Attribute, Cell, Color, presets};
use fairq_common::text;

use crate::output::{escape, print_line};

const CELL_BYTES: usize = 100;

pub struct Table {
    headings: &'static [&'static str],
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(headings: &'static [&'static str]) -> Self {
        Self { headings, rows: Vec::new() }
    }

    pub fn row<const N: usize>(&mut self, cells: [String; N]) {
        debug_assert_eq!(N, self.headings.len());
        self.rows.push(cells.iter().map(|cell| escape(cell)).collect());
    }

    /// Leaves out the columns that are empty in every row.
    pub fn print(&self) -> Result<()> {
        let is_used = |at: &usize| self.rows.is_empty() || self.rows.iter().any(|row| !row[*at].is_empty());
        let columns: Vec<usize> = (0..self.headings.len()).filter(is_used).collect();
        let mut table = plain();
        table.set_header(columns.iter().map(|at| Cell::new(self.headings[*at]).add_attribute(Attribute::Bold)));
        for row in &self.rows {
            table.add_row(columns.iter().map(|at| cell(self.headings[*at], &row[*at])));
        }
        print(table)
    }
}

/// Prints names beside values, leaving out the empty ones.
pub fn print_facts(facts: &[(&str, String)]) -> Result<()> {
    let mut table = plain();
    for (name, value) in facts.iter().filter(|(_, value)| !value.is_empty()) {
        table.add_row([Cell::new(name).add_attribute(Attribute::Bold), cell(name, &escape(value))]);
    }
    print(table)
}

/// The value as text, or nothing.
pub fn optional(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Like [`optional`], for a value that may be too long for a column.
pub fn brief(value: Option<impl Display>) -> String {
    text::shorten(&optional(value), CELL_BYTES)
}

fn plain() -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_preset(presets::NOTHING);
    if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        table.force_no_tty();
    }
    table
}

fn cell(heading: &str, text: &str) -> Cell {
    let colour = match text {
        _ if !heading.eq_ignore_ascii_case("state") => None,
        "succeeded" | "ready" | "active" => Some(Color::Green),
        "starting" | "running" => Some(Color::Cyan),
        "pending" | "draining" | "drained" | "paused" => Some(Color::Yellow),
        "failed" | "lost" => Some(Color::Red),
        _ => None,
    };
    colour.into_iter().fold(Cell::new(if text.is_empty() { "-" } else { text }), Cell::fg)
}

fn print(mut table: comfy_table::Table) -> Result<()> {
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    print_line(table.trim_fmt())
}
