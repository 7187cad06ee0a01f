//! The table of `--rows FILE.csv`, as spreadsheets save it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use fairq_common::text;

use super::source;
use super::sweep::Axis;
use crate::output::note;

const SEPARATORS: [u8; 4] = [b'|', b'\t', b';', b','];
/// It is put after the last line, where only a quote that is never closed can swallow it.
const END: &str = "\u{1}";

pub fn read(path: &Path) -> Result<Axis> {
    match source::extension(path).as_str() {
        "xlsx" | "xls" | "ods" | "numbers" => bail!("it is a workbook; save the sheet as CSV (UTF-8)"),
        "json" | "jsonl" | "ndjson" => bail!("--rows reads CSV; for JSON, use --each with --expand"),
        _ => {}
    }
    let table = parse(&text::unix_lines(&source::text(path)?))?;
    let has_decimal_comma =
        |cell: &str| cell.matches(',').count() == 1 && cell.replace(',', ".").parse::<f64>().is_ok();
    let mut cells = table.rows.iter().flat_map(|row| table.names.iter().zip(row));
    if let Some((name, cell)) = cells.find(|(_, cell)| has_decimal_comma(cell)) {
        let file = source::label(path);
        note(format_args!(
            "{file}: {name} has {cell}, which is passed on as text; for a number, save it with a decimal point"
        ));
    }
    Ok(table)
}

fn parse(text: &str) -> Result<Axis> {
    let mut records = records(text)?.into_iter();
    let Some((line, headings)) = records.next() else { bail!("it is empty") };
    // A table that was typed by hand may have a space after each separator.
    let is_spaced = headings.iter().skip(1).any(|heading| heading.starts_with(' '));
    let (headings, mut seen) = (Vec::from_iter(headings.iter().map(|heading| heading.trim())), BTreeSet::new());
    let names =
        Vec::from_iter(headings.iter().filter(|heading| !heading.is_empty()).map(|heading| heading.to_string()));
    ensure!(
        names.iter().any(|name| name.parse::<f64>().is_err()),
        "line {line} has only numbers; the first row must name the columns"
    );
    let is_remark = names.len() == 1 && ["# ", "```"].iter().any(|mark| names[0].starts_with(mark));
    ensure!(!is_remark, "line {line} is a remark; the first row must name the columns");
    if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
        bail!("line {line} has the heading {:?} twice", text::excerpt(name));
    }
    let width = headings.iter().rposition(|heading| !heading.is_empty()).map_or(0, |last| last + 1);
    let row = |(line, cells): (u64, Vec<String>)| {
        ensure!(
            cells.len() >= width,
            "line {line} has {}, and there are {width} headings",
            text::count(cells.len() as u64, "cell")
        );
        let mut row = Vec::new();
        for (column, cell) in cells.iter().enumerate() {
            match headings.get(column).filter(|heading| !heading.is_empty()) {
                Some(_) => row
                    .push(if is_spaced || cell.trim().parse::<f64>().is_ok() { cell.trim() } else { cell }.to_owned()),
                None => ensure!(
                    cell.trim().is_empty(),
                    "line {line} has a value in column {}, which has no heading",
                    column + 1
                ),
            }
        }
        Ok(row)
    };
    let rows: Vec<_> = records.map(row).collect::<Result<_>>()?;
    ensure!(!rows.is_empty(), "it has only its headings, so there would be no task");
    Ok(Axis { names, rows })
}

/// The rows that are not empty, each with its line.
fn records(text: &str) -> Result<Vec<(u64, Vec<String>)>> {
    let is_blank = |line: &str| line.bytes().all(|byte| SEPARATORS.contains(&byte) || b" \"".contains(&byte));
    let first = text.lines().find(|line| !is_blank(line)).unwrap_or_default();
    // Excel's own `sep=;` line names the separator as a row of headings would.
    let unquoted: String = first.split('"').step_by(2).collect();
    let count = |separator: &u8| unquoted.matches(char::from(*separator)).count();
    // A table of one column has no separator, so its cells may hold any.
    let separator = SEPARATORS.into_iter().filter(|it| count(it) > 0).max_by_key(count).unwrap_or(0);
    let text = format!("{text}\n{END}");
    let reader =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(separator).from_reader(text.as_bytes());
    let (mut records, mut counted) = (Vec::new(), (0, 1));
    for record in reader.into_records() {
        let record = record?;
        // The reader's position is before any empty lines.
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches('\n').len();
        counted = (start, counted.1 + text[counted.0..start].matches('\n').count() as u64);
        if record.iter().any(|cell| !cell.trim().is_empty()) {
            records.push((counted.1, Vec::from_iter(record.iter().map(String::from))));
        }
    }
    if let Some((line, _)) = records.pop().filter(|(_, cells)| *cells != [END]) {
        bail!("line {line} opens a quote that is never closed");
    }
    let names_separator = first.trim_start_matches('"').starts_with("sep=");
    Ok(records.into_iter().skip(names_separator.into()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        for saved in [
            "lr,name\n0.1,a b\n2,c",
            "\n;;\nlr;name;\n0.1;a b;\n;;\n\n2;c;\n",
            "sep=;\nlr;name\n0.1;a b\n2;c\n",
            "\"lr\"\t\"name\"\n\"0.1\"\t\"a b\"\n2\tc\n",
            ",lr,name\n,0.1,a b\n,2,c\n",
            "lr, name\n0.1, a b\n2, c\n",
        ] {
            let Axis { names, rows } = parse(saved).unwrap();
            assert!(names == ["lr", "name"] && rows == [["0.1", "a b"], ["2", "c"]], "{saved:?}: {names:?} {rows:?}");
        }
        assert_eq!(parse("text\na, b; c\n\"\"\"x\"\"\ny\"").unwrap().rows, [["a, b; c"], ["\"x\"\ny"]]);
    }

    #[test]
    fn a_broken_table_is_refused_with_its_line() {
        for (saved, message) in [
            ("a,b\n\n1,2\n\n3\n", "line 5 has 1 cell, and there are 2 headings"),
            ("a,b\n1,0,5\n", "line 2 has a value in column 3, which has no heading"),
            ("a,b\n1,\"x\n2,y\n", "line 2 opens a quote that is never closed"),
            ("a,a\n1,2\n", "line 1 has the heading \"a\" twice"),
            ("0.1,32\n0.2,64\n", "line 1 has only numbers; the first row must name the columns"),
            ("a,b\n,\n", "it has only its headings, so there would be no task"),
            (" \n", "it is empty"),
        ] {
            assert_eq!(parse(saved).err().unwrap().to_string(), message);
        }
    }
}

#[test]
fn a_remark_above_the_headings_is_not_taken_for_a_column() {
    for text in ["# Exported today\na,b\n1,2", "```csv\na,b\n1,2\n```"] {
        assert!(parse(text).is_err_and(|error| error.to_string().starts_with("line 1 is a remark")));
    }
}
