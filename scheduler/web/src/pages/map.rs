//! Workers and their cards, filled in the colours of those who hold them.

use askama::Template;
use fairq_common::view::{Booking, Card, PlannedDrain, Worker, WorkerState};

use crate::cache::{Colours, Fleet};
use crate::text::{Amount, Moment, percent};

/// The most workers that are drawn with their figures, and with their names.
const ROOMY: usize = 48;
const NAMED: usize = 160;

#[derive(Template)]
#[template(path = "map.html")]
pub struct Map<'a> {
    tiles: Vec<Tile<'a>>,
    scale: &'static str,
}

/// One worker.
pub struct Tile<'a> {
    pub worker: &'a Worker,
    pub bookings: &'a [Booking],
    pub colours: &'a Colours,
}

/// A user's part of a card or of the cores.
pub struct Fill {
    pub class: &'static str,
    pub percent: f64,
}

impl<'a> Map<'a> {
    pub fn new(fleet: &'a Fleet, colours: &'a Colours) -> Self {
        let mut tiles: Vec<_> = fleet.workers.iter().map(|worker| Tile::new(fleet, worker, colours)).collect();
        tiles.sort_by_key(|tile| std::cmp::Reverse(tile.worker.gpus.len()));
        let scale = match tiles.len() {
            ..=ROOMY => "roomy",
            count if count <= NAMED => "compact",
            _ => "dense",
        };
        Self { tiles, scale }
    }
}

impl<'a> Tile<'a> {
    pub fn new(fleet: &'a Fleet, worker: &'a Worker, colours: &'a Colours) -> Self {
        Self { worker, bookings: fleet.bookings_on(worker), colours }
    }

    pub fn state(&self) -> &'static str {
        match self.worker.state {
            WorkerState::Ready => "ready",
            WorkerState::Draining if self.worker.allocations == 0 => "drained",
            WorkerState::Draining => "draining",
            WorkerState::Lost => "lost",
        }
    }

    pub fn cores(&self) -> Vec<Fill> {
        let mut fills: Vec<Fill> = Vec::new();
        for own in self.bookings.chunk_by(|a, b| self.colours.slot(&a.user) == self.colours.slot(&b.user)) {
            let percent = percent(own.iter().map(|booking| booking.cpus).sum(), self.worker.cpus);
            fills.push(Fill { class: self.colours.class(&own[0].user), percent });
        }
        fills
    }

    pub fn fills(&self, card: &Card) -> Vec<Fill> {
        let held = self.holders(card).into_iter().map(|(booking, bytes)| (self.colours.class(&booking.user), bytes));
        let all = held.chain([("outside", card.memory_outside)]).filter(|(_, bytes)| *bytes > 0);
        all.map(|(class, bytes)| Fill { class, percent: percent(bytes as f64, card.memory as f64) }).collect()
    }

    pub fn holders(&self, card: &Card) -> Vec<(&'a Booking, u64)> {
        self.bookings.iter().filter_map(|booking| Some((booking, *booking.gpus.get(&card.uuid)?))).collect()
    }

    pub fn utilization(&self, card: &Card) -> Option<u32> {
        card.reading.as_ref()?.utilization
    }

    /// `3`, or `3.1` for a MIG instance.
    pub fn number(&self, card: &Card) -> String {
        card.instance.map_or(card.index.to_string(), |instance| format!("{}.{instance}", card.index))
    }

    /// `8 × A100`.
    pub fn models(&self) -> String {
        let like = self.worker.gpus.chunk_by(|a, b| a.model == b.model);
        like.map(|cards| format!("{} × {}", cards.len(), cards[0].shown_model())).collect::<Vec<_>>().join(", ")
    }

    pub fn describe_card(&self, card: &Card) -> String {
        let mut lines = vec![format!("Card {}: {}, {}", self.number(card), card.shown_model(), card.memory.size())];
        lines.extend(self.holders(card).into_iter().map(|(booking, bytes)| {
            let job = booking.job.map(|id| format!(", job {id}")).unwrap_or_default();
            format!("{}{job}: {}", booking.user, bytes.size())
        }));
        lines.extend((card.memory_outside > 0).then(|| format!("Outside fairq: {}", card.memory_outside.size())));
        lines.extend(card.fault.as_ref().map(|fault| format!("Withdrawn: {fault}")));
        lines.join("\n")
    }

    pub fn describe(&self) -> String {
        let Worker { name, cpus, cpus_allocated, gpus, .. } = self.worker;
        let mut line = format!("{name}, {}: {} of {}", self.state(), cpus_allocated.number(), cpus.of("core"));
        if !gpus.is_empty() {
            let held = gpus.iter().filter(|card| card.memory_allocated > 0).count();
            line += &format!(", {held} of {}", gpus.len().of("card"));
        }
        line
    }

    /// `will be drained in 2h: new disks`.
    pub fn planned_drain(&self) -> Option<String> {
        let PlannedDrain { at, reason } = self.worker.drain.as_ref()?;
        Some(format!(
            "will be drained {}{}",
            at.relative(),
            reason.as_ref().map(|text| format!(": {text}")).unwrap_or_default()
        ))
    }

    /// What an administrator should look at.
    pub fn troubles(&self) -> Vec<(&'static str, String)> {
        let mut troubles = Vec::from_iter(self.planned_drain().map(|text| ("draining", text)));
        if let Some(reason) = self.worker.reason.as_ref().filter(|reason| reason.code != "drained") {
            let class = if reason.code == "stopping" { "draining" } else { "lost" };
            troubles.push((class, format!("is {}: {reason}", self.state())));
        }
        for card in self.worker.gpus.iter().filter(|_| self.worker.state != WorkerState::Lost) {
            let number = || self.number(card);
            troubles
                .extend(card.fault.as_ref().map(|fault| ("lost", format!("card {} is withdrawn: {fault}", number()))));
            let outsider = || format!("card {} has {} taken outside fairq", number(), card.memory_outside.size());
            troubles.extend((card.memory_outside > 0).then(|| ("draining", outsider())));
        }
        troubles
    }
}
