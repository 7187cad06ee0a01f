//! Line charts over time. The drawing stretches to its box, and the labels are HTML beside it.

use std::fmt::Write;

use askama::Template;

use crate::cache::{Range, Sample};
use crate::text::{self, Amount};

/// The drawing's own units.
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;
/// A longer gap between samples was an outage, and the line breaks.
const GAP_STEPS: u64 = 4;
const SHORTEST_MS: u64 = 60_000;

pub struct Series<'a> {
    pub label: &'static str,
    /// The CSS class that gives its colour and stroke.
    pub class: &'static str,
    pub value: &'a dyn Fn(&Sample) -> Option<f64>,
}

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    lines: Vec<Line>,
    top: f64,
    unit: &'static str,
    since: String,
}

struct Line {
    label: &'static str,
    class: &'static str,
    latest: f64,
    stroke: String,
    area: String,
}

impl Chart {
    /// The scale reaches at least to `least_top`.
    pub fn new(range: &Range, series: &[Series], least_top: f64, unit: &'static str) -> Self {
        let samples = &range.samples;
        let end = samples.last().map_or(0, |last| last.at);
        let length = samples.first().map_or(0, |first| end - first.at).max(SHORTEST_MS);
        let values = series.iter().flat_map(|series| samples.iter().filter_map(|sample| (series.value)(sample)));
        let top = round_up(values.fold(least_top, f64::max));
        let line = |series: &Series| {
            let points: Vec<(u64, f64)> =
                samples.iter().filter_map(|sample| Some((sample.at, (series.value)(sample)?))).collect();
            let x = |at: u64| WIDTH - (end - at) as f64 / length as f64 * WIDTH;
            let (mut stroke, mut area) = (String::new(), String::new());
            for run in points.chunk_by(|a, b| b.0 - a.0 <= GAP_STEPS * range.step_ms) {
                let mut path = String::new();
                for (at, value) in run {
                    write!(path, " {:.0},{:.1}", x(*at), HEIGHT - value / top * HEIGHT).ok();
                }
                write!(stroke, "M{path}h0").ok();
                write!(area, "M{:.0},{HEIGHT}{path}V{HEIGHT}Z", x(run[0].0)).ok();
            }
            Some(Line { label: series.label, class: series.class, latest: points.last()?.1, stroke, area })
        };
        let since = text::span((length + 30_000) / 60_000 * 60_000);
        Self { lines: series.iter().filter_map(line).collect(), top, unit, since }
    }
}

/// Rounds up to the next of 1, 2, 3, 4, 6, 8, 10, 20, 30 and so on.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 3.0, 4.0, 6.0, 8.0]
        .map(|step| step * power)
        .into_iter()
        .find(|top| *top >= value)
        .unwrap_or(10.0 * power)
}

#[test]
fn a_line_breaks_at_an_outage() {
    let sample = |(at, pending)| Sample { pending, ..Sample::of(&Default::default(), at) }.into();
    let samples = [(0, 0.0), (10_000, 5.0), (90_000, 9.0), (100_000, 1.0)].map(sample).into();
    let series = [Series { label: "", class: "", value: &|sample| Some(sample.pending) }];
    let chart = Chart::new(&Range { name: "", step_ms: 5000, samples }, &series, 4.0, "");
    assert_eq!((chart.top, chart.lines[0].stroke.as_str()), (10.0, "M 0,100.0 100,50.0h0M 900,10.0 1000,90.0h0"));
}
