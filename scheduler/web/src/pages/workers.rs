//! The list of workers, and one worker with its cards.

use askama::Template;
use axum::Extension;
use axum::extract::Path;
use fairq_common::view::{Card, Worker, WorkerState};
use fairq_common::{Refusal, text};

use super::map::Tile;
use super::{Page, PageResult, Visit, slice};
use crate::text::{Amount, percent};

#[derive(Template)]
#[template(path = "workers.html")]
struct Workers<'a> {
    visit: &'a Visit,
    tiles: Vec<Tile<'a>>,
    next: Option<String>,
    all: usize,
    matching: usize,
}

#[derive(Template)]
#[template(path = "worker.html")]
struct WorkerPage<'a> {
    visit: &'a Visit,
    tile: Tile<'a>,
    is_measured: bool,
}

pub(super) async fn list(Extension(visit): Extension<Visit>) -> PageResult {
    let fleet = visit.app.cache.fleet(&visit.visitor).await?;
    let (search, state) = (visit.params.search.trim().to_lowercase(), visit.params.state.as_str());
    let is_wanted = |tile: &Tile| {
        let Worker { name, gpus, labels, .. } = tile.worker;
        let mut words = [name].into_iter().chain(gpus.iter().map(|card| &card.model)).chain(labels.values());
        words.any(|word| word.to_lowercase().contains(&search))
            && match state {
                "" => true,
                "troubled" => !tile.troubles().is_empty(),
                _ => tile.worker.state.to_string() == state,
            }
    };
    let tiles = fleet.workers.iter().map(|worker| Tile::new(&fleet, worker, &visit.totals.colours));
    let tiles: Vec<_> = tiles.filter(is_wanted).collect();
    let matching = tiles.len();
    let (tiles, next) = slice(tiles, &visit.params.cursor);
    Ok(Page::new("Workers", &Workers { visit: &visit, tiles, next, all: fleet.workers.len(), matching }))
}

pub(super) async fn show(Extension(visit): Extension<Visit>, Path(name): Path<String>) -> PageResult {
    let fleet = visit.app.cache.fleet(&visit.visitor).await?;
    let missing = || Refusal::new("not_found", format!("there is no worker {:?}", text::excerpt(&name)));
    let worker = fleet.workers.iter().find(|worker| worker.name == name).ok_or_else(missing)?;
    let is_measured = worker.gpus.iter().any(|card| card.reading.is_some());
    Ok(Page::new(
        &name,
        &WorkerPage { visit: &visit, is_measured, tile: Tile::new(&fleet, worker, &visit.totals.colours) },
    ))
}

impl Tile<'_> {
    fn memory_percent(&self) -> f64 {
        percent(self.worker.memory_allocated as f64, self.worker.memory as f64)
    }

    /// The `op` of its button, and the button's label.
    fn action(&self) -> Option<(&'static str, &'static str)> {
        match self.worker.state {
            WorkerState::Ready if self.worker.drain.is_some() => Some(("resume", "Call off the drain")),
            WorkerState::Ready => Some(("drain", "Drain")),
            WorkerState::Draining if self.worker.reason.as_ref().is_some_and(|why| why.code == "stopping") => None,
            WorkerState::Draining if self.worker.reason.as_ref().is_some_and(|why| why.code == "sick") => {
                Some(("drain", "Drain"))
            }
            WorkerState::Draining => Some(("resume", "Resume")),
            WorkerState::Lost => Some(("remove_worker", "Remove")),
        }
    }

    /// `87% · 31GiB · 64 °C · 280 W`.
    fn reading(&self, card: &Card) -> String {
        let Some(reading) = &card.reading else { return String::new() };
        let parts = [
            reading.utilization.map(|percent| format!("{percent}%")),
            reading.memory_used.map(|bytes| bytes.size()),
            reading.temperature.map(|degrees| format!("{degrees} °C")),
            reading.power.map(|watts| format!("{watts:.0} W")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
    }
}
