use askama::Template;
use axum::Extension;
use fairq_common::State;
use fairq_common::view::{Summary, User};

use super::chart::{Chart, Series};
use super::map::{Map, Tile};
use super::{Page, PageResult, Visit};
use crate::cache::Range;
use crate::text::{Amount, percent};

const NEXT_USERS: usize = 6;
const TROUBLES: usize = 5;
const SMALL_CLUSTER: usize = 16;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    visit: &'a Visit,
    summary: &'a Summary,
    pending: u64,
    running: u64,
    /// Succeeded, failed and cancelled.
    finished: [u64; 3],
    workers: usize,
    map: &'a str,
    /// The users who hold something and have a colour, and how many more do.
    holders: Vec<&'a User>,
    other_holders: usize,
    next: Vec<&'a User>,
    /// Each trouble's worker, CSS class and text.
    troubles: Vec<(&'a str, &'static str, String)>,
    range: Range,
}

pub(super) async fn show(Extension(visit): Extension<Visit>) -> PageResult {
    let (totals, fleet) = (&visit.totals, visit.app.cache.fleet(&visit.visitor).await?);
    let (mut holders, others): (Vec<_>, Vec<_>) =
        totals.users.iter().filter(|user| user.cpus > 0.0).partition(|user| totals.colours.slot(&user.name).is_some());
    holders.sort_by_key(|user| &user.name);
    let troubles_of = |worker| {
        let tile = Tile::new(&fleet, worker, &totals.colours);
        tile.troubles().into_iter().map(move |(class, text)| (tile.worker.name.as_str(), class, text))
    };
    let mut troubles: Vec<_> = fleet.workers.iter().flat_map(troubles_of).collect();
    troubles.sort_by_key(|(_, class, _)| *class != "lost");
    let overview = Overview {
        visit: &visit,
        summary: &totals.summary,
        pending: totals.jobs(&[State::Pending]),
        running: totals.jobs(&[State::Starting, State::Running]),
        finished: [State::Succeeded, State::Failed, State::Cancelled].map(|state| totals.jobs(&[state])),
        workers: fleet.workers.len(),
        map: fleet.map.get_or_init(|| Map::new(&fleet, &totals.colours).to_string()),
        holders,
        other_holders: others.len(),
        next: totals.users.iter().filter(|user| user.pending_jobs + user.running_jobs > 0).take(NEXT_USERS).collect(),
        troubles,
        range: visit.app.cache.history(&visit.params.range),
    };
    Ok(Page::new("Overview", &overview))
}

impl Overview<'_> {
    /// In a small cluster the charts fill the room under the map.
    fn is_small(&self) -> bool {
        self.workers <= SMALL_CLUSTER
    }

    fn all_finished(&self) -> u64 {
        self.finished.iter().sum()
    }

    fn booked_percent(&self) -> [f64; 2] {
        let Summary { gpus, cpus, .. } = self.summary;
        [percent(gpus.in_use as f64, gpus.total as f64), percent(cpus.in_use, cpus.total)]
    }

    fn utilisation(&self) -> Chart {
        let has_cards = self.summary.gpus.total > 0;
        let series = [
            Series { label: "cards booked", class: "first", value: &|at| has_cards.then_some(at.gpus_booked) },
            Series { label: "computing", class: "second", value: &|at| at.gpus_used },
            Series { label: "cores booked", class: "third", value: &|at| Some(at.cpus_booked) },
        ];
        Chart::new(&self.range, &series, 100.0, "%")
    }

    fn queue_length(&self) -> Chart {
        let series = [
            Series { label: "pending", class: "pending", value: &|at| Some(at.pending) },
            Series { label: "running", class: "running", value: &|at| Some(at.running) },
        ];
        Chart::new(&self.range, &series, 4.0, "")
    }
}
