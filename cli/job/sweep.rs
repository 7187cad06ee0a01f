//! The inputs of `--grid` and `--rows`: an object for each combination.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fairq_common::{Json, limits, text, units};

use super::{rows, source};

/// The values that vary together: a file's columns, or one `--grid`.
pub struct Axis {
    pub names: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

/// The rows vary slowest, and the last `--grid` fastest.
pub fn inputs(rows: Option<&Path>, grid: &[String]) -> Result<Vec<Json>> {
    let rows = rows.map(|path| rows::read(path).with_context(|| source::label(path)));
    let grid = grid.iter().map(|flag| axis(flag).with_context(|| format!("--grid {}", text::excerpt(flag))));
    let axes: Vec<Axis> = rows.into_iter().chain(grid).collect::<Result<_>>()?;
    let mut names = BTreeSet::new();
    for name in axes.iter().flat_map(|axis| &axis.names) {
        ensure!(
            names.insert(name),
            "{name} is given twice; give all its values in one --grid, or in one column of --rows"
        );
    }
    let parts: Vec<Vec<String>> = axes.iter().map(Axis::as_fields).collect();
    let count: f64 = parts.iter().map(|rows| rows.len() as f64).product();
    let mean_bytes =
        |rows: &Vec<String>| rows.iter().map(|row| row.len() + 1).sum::<usize>() as f64 / rows.len() as f64;
    ensure!(
        count * (2.0 + parts.iter().map(mean_bytes).sum::<f64>()) <= limits::MESSAGE_BYTES as f64,
        "the inputs of {count} tasks would be over the limit of {} for a job; split the sweep, or use --array",
        units::size(limits::MESSAGE_BYTES as u64)
    );
    let combined = parts.iter().fold(vec![String::new()], |earlier, rows| {
        earlier.iter().flat_map(|start| rows.iter().map(move |row| format!("{start},{row}"))).collect()
    });
    Ok(combined
        .iter()
        .map(|fields| serde_json::from_str(&format!("{{{}}}", &fields[1..])))
        .collect::<Result<_, _>>()?)
}

fn axis(flag: &str) -> Result<Axis> {
    let (name, values) = flag.split_once('=').context("it has no =; write it like lr=0.1,0.01")?;
    ensure!(!name.trim().is_empty() && !values.is_empty(), "it needs a name and values, like lr=0.1,0.01");
    // No argument can hold a NUL, so it can stand for a comma that is meant as one.
    let rows = values.replace(r"\,", "\0").split(',').map(|value| vec![value.replace('\0', ",")]).collect();
    Ok(Axis { names: vec![name.trim().into()], rows })
}

impl Axis {
    /// Each row as the inside of a JSON object, which keeps the order of the names.
    fn as_fields(&self) -> Vec<String> {
        let field = |(name, text): (&String, &String)| format!("{}:{}", Json::of(name).text(), value(text).text());
        self.rows.iter().map(|row| Vec::from_iter(self.names.iter().zip(row).map(field)).join(",")).collect()
    }
}

/// A number keeps its spelling, and whatever JSON would not write so, such as `007`, is text.
fn value(text: &str) -> Json {
    let is_scalar = text.starts_with(|c: char| c == '-' || c.is_ascii_digit()) || text == "true" || text == "false";
    serde_json::from_str(text)
        .ok()
        .filter(|json: &Json| is_scalar && json.text() == text)
        .unwrap_or_else(|| Json::of(&text))
}

#[test]
fn every_combination_comes_once_with_its_values_as_written() {
    let inputs = |grid: &[&str]| inputs(None, &Vec::from_iter(grid.iter().map(|flag| flag.to_string())));
    assert_eq!(
        Json::of(&inputs(&["z=1e-4,007", r#"a=true,"x\, y""#]).unwrap()).text(),
        r#"[{"z":1e-4,"a":true},{"z":1e-4,"a":"\"x, y\""},{"z":"007","a":true},{"z":"007","a":"\"x, y\""}]"#
    );
    let wide = Vec::from_iter((0..30).map(|axis| format!("a{axis}=1,2,3,4,5,6,7,8,9,10")));
    assert!(
        inputs(&Vec::from_iter(wide.iter().map(String::as_str))).unwrap_err().to_string().contains("over the limit")
    );
    assert!(inputs(&["a=1", "a=2"]).unwrap_err().to_string().starts_with("a is given twice"));
}
