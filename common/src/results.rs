//! A job's tasks as a table, with the fields of each input beside those of its result.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Json, State, Task, fields};

/// A spreadsheet or a terminal can't show more.
const COLUMNS: usize = 1000;
/// An object with a longer name stays one cell, so that nesting can't multiply a name.
const NAME_BYTES: usize = 256;

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub index: u64,
    pub state: State,
    pub input: Option<Json>,
    pub result: Option<Json>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cell {
    /// A string's own text, and any other value as JSON. It is empty for `null`.
    pub text: String,
    pub is_number: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    Input,
    Result,
}

/// The fields of all rows, each side's in the order in which they first came. A field of a nested object is
/// named like `loss.train`, and a value that is no object has the empty name.
#[derive(Default)]
pub struct Columns {
    names: [Vec<String>; 2],
    places: [HashMap<String, usize>; 2],
}

impl From<Task> for Row {
    fn from(Task { index, state, input, result, .. }: Task) -> Self {
        Self { index, state, input, result }
    }
}

impl Row {
    fn visit(&self, mut take: impl FnMut(Side, &str, &RawValue)) {
        fn walk(name: &str, value: &RawValue, take: &mut impl FnMut(&str, &RawValue)) {
            let is_split = value.get().starts_with('{') && name.len() <= NAME_BYTES;
            match is_split.then(|| fields::entries(value).ok()).flatten() {
                Some(entries) if name.is_empty() => entries.iter().for_each(|(key, value)| walk(key, value, take)),
                Some(entries) => entries.iter().for_each(|(key, value)| walk(&format!("{name}.{key}"), value, take)),
                None => take(name, value),
            }
        }
        for (side, value) in [(Side::Input, &self.input), (Side::Result, &self.result)] {
            if let Some(value) = value {
                walk("", value.raw(), &mut |name, value| take(side, name, value));
            }
        }
    }
}

impl Columns {
    pub fn learn(&mut self, row: &Row) -> Result<(), String> {
        row.visit(|side, name, _| {
            let (names, places) = (&mut self.names[side as usize], &mut self.places[side as usize]);
            if names.len() <= COLUMNS && !places.contains_key(name) {
                places.insert(name.into(), names.len());
                names.push(name.into());
            }
        });
        match self.names[0].len() + self.names[1].len() > COLUMNS {
            true => Err(format!("the inputs and results have more than {COLUMNS} fields, which no table can show")),
            false => Ok(()),
        }
    }

    /// The side of each column after `index` and `state`.
    pub fn sides(&self) -> impl Iterator<Item = Side> {
        [Side::Input, Side::Result].into_iter().flat_map(|side| self.names[side as usize].iter().map(move |_| side))
    }

    /// No two are the same: a result's `lr` beside an input's is `result.lr`.
    pub fn headings(&self) -> Vec<String> {
        let mut headings = vec!["index".to_owned(), "state".to_owned()];
        let mut taken: HashSet<String> = headings.iter().cloned().collect();
        for (side, names) in ["input", "result"].into_iter().zip(&self.names) {
            for name in names {
                let mut heading = if name.is_empty() { side.to_owned() } else { name.clone() };
                while !taken.insert(heading.clone()) {
                    heading = format!("{side}.{heading}");
                }
                headings.push(heading);
            }
        }
        headings
    }

    /// One cell for each heading.
    pub fn cells(&self, row: &Row) -> Vec<Cell> {
        let mut cells = vec![Cell::default(); 2 + self.names[0].len() + self.names[1].len()];
        cells[0] = Cell { text: row.index.to_string(), is_number: true };
        cells[1].text = row.state.to_string();
        row.visit(|side, name, value| {
            let first = 2 + if side == Side::Result { self.names[0].len() } else { 0 };
            if let Some(place) = self.places[side as usize].get(name).filter(|_| value.get() != "null") {
                let text = fields::string(value).unwrap_or_else(|_| value.get().into());
                cells[first + place] =
                    Cell { text, is_number: value.get().starts_with(|c: char| c == '-' || c.is_ascii_digit()) };
            }
        });
        cells
    }
}

impl Cell {
    pub fn number(&self) -> Option<f64> {
        self.text.parse().ok().filter(|number: &f64| self.is_number && number.is_finite())
    }

    /// A spreadsheet runs `=…` and `@…`, even in quotes. It leaves alone what starts with an apostrophe.
    fn for_spreadsheet(&self) -> Cow<'_, str> {
        let is_formula = !self.is_number && self.text.trim_start().starts_with(['=', '+', '-', '@']);
        if is_formula { format!("'{}", self.text).into() } else { self.text.as_str().into() }
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self { text, is_number: false }
    }
}

/// One line of CSV. A cell is also quoted for a semicolon or a tab, at which some spreadsheets split.
pub fn csv_line(cells: &[Cell]) -> String {
    let quoted = cells.iter().map(|cell| match cell.for_spreadsheet() {
        text if text.contains(['"', ',', ';', '\t', '\r', '\n']) => format!("\"{}\"", text.replace('"', "\"\"")).into(),
        text => text,
    });
    quoted.collect::<Vec<_>>().join(",") + "\n"
}

#[test]
fn every_field_gets_a_column_of_its_own_and_no_text_becomes_a_formula() {
    let rows = [
        r#"{"index": 0, "state": "failed", "input": {"lr": 1e-4, "state": "=1+1"}}"#,
        r#"{"index": 1, "state": "succeeded", "input": "a;b", "result": {"lr": -2, "@x": {"y": " -2", "z": [1, 2]}}}"#,
    ];
    let (rows, mut columns) = (rows.map(|row| serde_json::from_str::<Row>(row).unwrap()), Columns::default());
    rows.iter().for_each(|row| columns.learn(row).unwrap());
    let headings = Vec::from_iter(columns.headings().into_iter().map(Cell::from));
    assert_eq!(
        [headings, columns.cells(&rows[0]), columns.cells(&rows[1])].map(|cells| csv_line(&cells)),
        [
            "index,state,lr,input.state,input,result.lr,'@x.y,'@x.z\n",
            "0,failed,1e-4,'=1+1,,,,\n",
            "1,succeeded,,,\"a;b\",-2,' -2,\"[1, 2]\"\n"
        ]
    );
}

#[test]
fn a_long_name_is_not_repeated_for_each_field_below_it() {
    let inner = Vec::from_iter((0..2000).map(|at| format!(r#""{at}": 1"#))).join(",");
    let row = format!(r#"{{"index": 0, "state": "failed", "result": {{"{}": {{{inner}}}}}}}"#, "k".repeat(1000));
    let mut columns = Columns::default();
    columns.learn(&serde_json::from_str(&row).unwrap()).unwrap();
    assert_eq!(columns.headings().len(), 3);
}
