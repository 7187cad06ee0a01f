//! A scatter plot of one column of a table against another.

use std::collections::BTreeSet;

use askama::Template;
use fairq_common::results::Cell;
use fairq_common::text;

const COLOURS: usize = 10;
const LABELS: usize = 8;
const LABEL_BYTES: usize = 20;
/// Positive values that differ by this factor get a logarithmic scale, as learning rates need.
const WIDE: f64 = 100.0;

#[derive(Template)]
#[template(path = "plot.html")]
pub struct Plot {
    x: Scale,
    y: Scale,
    points: Vec<Point>,
    /// The values that have a colour of their own.
    colours: Vec<String>,
}

struct Point {
    /// In percent, from the left and from the bottom.
    x: f64,
    y: f64,
    class: String,
    task: String,
    title: String,
}

struct Scale {
    name: String,
    /// The values of a column that is not all numbers.
    words: Vec<String>,
    is_logarithmic: bool,
    least: f64,
    most: f64,
    /// Each with its place in percent.
    labels: Vec<(f64, String)>,
}

impl Plot {
    /// There is none unless some row has both values. The first column is the task's index.
    pub fn new(headings: &[String], rows: &[Vec<Cell>], x: usize, y: usize, by: Option<usize>) -> Option<Self> {
        let rows = Vec::from_iter(rows.iter().filter(|row| !row[x].text.is_empty() && !row[y].text.is_empty()));
        let scale = |column: usize| Scale::new(&headings[column], &Vec::from_iter(rows.iter().map(|row| &row[column])));
        let (across, up, mut colours) = (scale(x)?, scale(y)?, Vec::new());
        let mut point = |row: &&Vec<Cell>| {
            let value = by.map(|by| text::shorten(&row[by].text, LABEL_BYTES));
            colours.extend(value.clone().filter(|value| colours.len() < COLOURS && !colours.contains(value)));
            let colour = value.map_or(Some(0), |value| colours.iter().position(|known| *known == value));
            let facts = [Some(x), Some(y), by]
                .into_iter()
                .flatten()
                .map(|at| format!("{} {}", headings[at], text::excerpt(&row[at].text)));
            Point {
                x: across.place(&row[x]),
                y: up.place(&row[y]),
                class: colour.map_or("ux".into(), |colour| format!("u{colour}")),
                task: row[0].text.clone(),
                title: format!("Task {}: {}", row[0].text, Vec::from_iter(facts).join(", ")),
            }
        };
        let points = rows.iter().map(&mut point).collect();
        Some(Self { x: across, y: up, points, colours })
    }
}

impl Scale {
    fn new(name: &str, cells: &[&Cell]) -> Option<Self> {
        cells.first()?;
        let numbers: Option<Vec<f64>> = cells.iter().map(|cell| cell.number()).collect();
        let words = BTreeSet::from_iter(cells.iter().filter(|_| numbers.is_none()).map(|cell| cell.text.clone()));
        let mut values = numbers.unwrap_or_else(|| (0..words.len()).map(|at| at as f64).collect());
        values.sort_by(f64::total_cmp);
        values.dedup();
        let (least, most) = (*values.first()?, *values.last()?);
        let is_logarithmic = least > 0.0 && most / least >= WIDE;
        let mut scale = Self {
            name: name.into(),
            words: words.into_iter().collect(),
            is_logarithmic,
            least,
            most,
            labels: Vec::new(),
        };
        // Values that occur are labelled, as far apart as their labels need.
        for value in values {
            let place = scale.place_of(value);
            if scale.labels.last().is_none_or(|(last, _)| place - last >= 100.0 / LABELS as f64) {
                let word = scale.words.get(value as usize).map(|word| text::shorten(word, LABEL_BYTES));
                scale.labels.push((place, word.unwrap_or_else(|| short(value))));
            }
        }
        Some(scale)
    }

    fn place(&self, cell: &Cell) -> f64 {
        let word = self.words.binary_search(&cell.text).ok().map(|at| at as f64);
        self.place_of(word.or(cell.number()).unwrap_or(self.least))
    }

    fn place_of(&self, value: f64) -> f64 {
        let [value, least, most] =
            [value, self.least, self.most].map(|it| if self.is_logarithmic { it.ln() } else { it / 2.0 });
        if least < most { ((value - least) / (most - least) * 920.0 + 40.0).round() / 10.0 } else { 50.0 }
    }
}

/// A number to four digits.
fn short(value: f64) -> String {
    let rounded = format!("{value:.3e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e6).contains(&f64::abs(rounded)) {
        rounded.to_string()
    } else {
        format!("{rounded:e}")
    }
}

#[test]
fn a_wide_range_is_logarithmic_and_words_are_spread_evenly() {
    let cell = |text: &str| Cell { text: text.into(), is_number: text.parse::<f64>().is_ok() };
    let rows =
        [["0", "1e-4", "b"], ["1", "0.01", "a"], ["2", "1", "c"], ["3", "5", ""]].map(|row| row.map(cell).into());
    let plot = Plot::new(&["index", "lr", "model"].map(Into::into), &rows, 1, 2, None).unwrap();
    assert_eq!(Vec::from_iter(plot.points.iter().map(|it| (it.x, it.y))), [(4.0, 50.0), (50.0, 4.0), (96.0, 96.0)]);
    assert_eq!(Vec::from_iter(plot.x.labels.iter().map(|(_, label)| label)), ["1e-4", "0.01", "1"]);
}
