//! The timeline of the cards: running work, reservations and drains.

use askama::Template;
use axum::Extension;
use fairq_common::Timestamp;
use fairq_common::api::argument::Label;
use fairq_common::api::{answer, op};
use fairq_common::view::{Card, Reservation, Span, WorkerTimeline};

use super::{Page, PageResult, Visit, argument};
use crate::text::{self, Amount, Moment, percent};

const WORKERS: u64 = 25;
const HOUR_MS: u64 = 3_600_000;
const RANGES: [(&str, u64); 5] =
    [("1h", HOUR_MS), ("6h", 6 * HOUR_MS), ("1d", 24 * HOUR_MS), ("1w", 168 * HOUR_MS), ("4w", 672 * HOUR_MS)];
const TICKS: u64 = 4;

#[derive(Template)]
#[template(path = "calendar.html")]
struct Calendar<'a> {
    visit: &'a Visit,
    range: (&'static str, u64),
    hosts: Vec<(String, Vec<Row>)>,
    reservations: Vec<Reservation>,
    has_more_reservations: bool,
    next: Option<String>,
}

/// A card, or a worker that has none.
struct Row {
    label: String,
    bars: Vec<Bar>,
}

struct Bar {
    class: String,
    text: String,
    title: String,
    link: Option<String>,
    /// In percent of the range.
    left: f64,
    width: f64,
    /// Tasks that share a row lie one above another: its lane, and how many there are.
    lane: (usize, usize),
}

pub(super) async fn show(Extension(visit): Extension<Visit>) -> PageResult {
    let fleet = visit.app.cache.fleet(&visit.visitor).await?;
    let request = op::Timeline { cursor: argument::<Label>("cursor", &visit.params.cursor)?, limit: Some(WORKERS) };
    let answer::Timeline { timeline, next } = visit.visitor.call(request).await?;
    let answer::Reservations { mut reservations, next: more } = visit.visitor.call(op::Reservations::default()).await?;
    reservations.sort_by_key(|reservation| reservation.from);
    let range = RANGES.into_iter().find(|(name, _)| *name == visit.params.range).unwrap_or_else(|| fitting(&timeline));
    let has_more_reservations = more.is_some();
    let mut page = Calendar { visit: &visit, range, hosts: Vec::new(), reservations, has_more_reservations, next };
    for WorkerTimeline { worker, spans } in timeline {
        let cards = fleet.workers.iter().find(|known| known.name == worker).map_or(&[][..], |known| &known.gpus);
        let of_card = |card: &Card| {
            let number = card.instance.map_or(card.index.to_string(), |instance| format!("{}.{instance}", card.index));
            page.row(format!("card {number}"), spans.iter().filter(|span| span.gpus.contains(&card.uuid)))
        };
        let rows = if cards.is_empty() {
            vec![page.row("cores".into(), spans.iter())]
        } else {
            cards.iter().map(of_card).collect()
        };
        page.hosts.push((worker, rows));
    }
    Ok(Page::new("Timeline", &page))
}

/// The shortest range that shows each expected end, and the beginning of all that is planned.
fn fitting(timeline: &[WorkerTimeline]) -> (&'static str, u64) {
    let time = |span: &Span| if span.kind == "drain" { Some(span.from) } else { span.until };
    let last = timeline.iter().flat_map(|worker| &worker.spans).filter_map(time).max().unwrap_or_default();
    RANGES.into_iter().find(|(_, ms)| last.0 < text::now() + ms).unwrap_or(RANGES[RANGES.len() - 1])
}

impl Calendar<'_> {
    fn row<'s>(&self, label: String, spans: impl Iterator<Item = &'s Span> + Clone) -> Row {
        let (now, lanes) = (text::now(), spans.clone().filter(|span| span.kind == "running").count());
        let place = |at: Timestamp| percent(at.0.saturating_sub(now) as f64, self.range.1 as f64);
        let mut running = 0..;
        let bar = |span: &Span| {
            let (users, label) = (span.users.join(", "), span.label.as_deref().unwrap_or_default());
            let (class, text, title) = match span.kind.as_str() {
                "running" => {
                    let text = span.job.map_or(users.clone(), |id| format!("{users} · {id}"));
                    let end = span
                        .until
                        .map_or("nothing says when it ends".into(), |at| format!("expected to end {}", at.relative()));
                    let class =
                        format!("{}{}", self.visit.colour(&users), if span.until.is_none() { " open" } else { "" });
                    (class, text.clone(), format!("{text}: {end}"))
                }
                "drain" if label.is_empty() => ("drain".into(), "drain".into(), format!("drained from {}", span.from)),
                "drain" => ("drain".into(), label.into(), format!("drained from {}: {label}", span.from)),
                _ => {
                    let until = span.until.unwrap_or_default();
                    (
                        "kept".into(),
                        format!("{label} · {users}"),
                        format!("{label}, kept for {users} from {} until {until}", span.from),
                    )
                }
            };
            let (left, right) = (place(span.from), span.until.map_or(100.0, place));
            let lane = if span.kind == "running" { (running.next().unwrap_or(0), lanes) } else { (0, 1) };
            Bar { class, text, title, link: span.job.map(|id| format!("/jobs/{id}")), left, width: right - left, lane }
        };
        Row { label, bars: spans.filter(|span| place(span.from) < 100.0).map(bar).collect() }
    }

    fn ticks(&self) -> Vec<String> {
        let later = (1..=TICKS).map(|tick| format!("+{}", text::span(self.range.1 * tick / TICKS)));
        ["now".into()].into_iter().chain(later).collect()
    }

    fn contents(&self, reservation: &Reservation) -> String {
        let names = Vec::from_iter(reservation.workers.iter().map(|worker| worker.name.as_str())).join(", ");
        match reservation.workers.iter().any(|worker| worker.is_whole) {
            true => format!("all of {names}"),
            false => format!("{} on {names}", u64::from(reservation.gpus).of("card")),
        }
    }
}
