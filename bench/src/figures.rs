//! What has been measured, by name.

use comfy_table::{Table, presets};

/// Each name ends with its unit, and has one value for each run.
#[derive(Default)]
pub struct Figures(Vec<(String, Vec<f64>)>);

impl Figures {
    pub fn add(&mut self, name: impl Into<String>, value: f64) {
        let name = name.into();
        eprintln!("{name}: {}", rounded(value));
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, values)) => values.push(value),
            None => self.0.push((name, vec![value])),
        }
    }

    pub fn add_latencies(&mut self, name: &str, ms: &[f64]) {
        for percent in [50, 99] {
            self.add(format!("{name}, p{percent} ms"), percentile(ms, percent));
        }
    }

    /// The figure must have been added.
    pub fn last(&self, name: &str) -> f64 {
        self.0
            .iter()
            .find(|(known, _)| known == name)
            .and_then(|(_, values)| values.last().copied())
            .expect("it was measured")
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, values)| percentile(values, 50))
    }

    pub fn table(&self) -> Table {
        let mut table = markdown(["Figure", "Median", "Each run"]);
        for (name, values) in &self.0 {
            let each: Vec<String> = values.iter().copied().map(rounded).collect();
            table.add_row([name.clone(), rounded(percentile(values, 50)), each.join(", ")]);
        }
        table
    }

    /// The medians of the figures that both have.
    pub fn table_against(&self, other: &Self) -> Table {
        let mut table = markdown(["Figure", "This fairq", "The other", "This ÷ the other"]);
        for (name, values) in &other.0 {
            if let (Some(ours), theirs) = (self.median(name), percentile(values, 50)) {
                table.add_row([name.clone(), rounded(ours), rounded(theirs), rounded(ours / theirs)]);
            }
        }
        table
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub fn markdown<const COLUMNS: usize>(header: [&str; COLUMNS]) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(header);
    table
}

/// By nearest rank.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

pub fn rounded(value: f64) -> String {
    let decimals = [10.0, 100.0].iter().filter(|bound| value < **bound).count();
    format!("{value:.decimals$}")
}
