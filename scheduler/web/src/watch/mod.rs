//! The picture of the cluster that all pages share, so that a hundred cost the leader no more than one.
//!
//! It is fetched with the scheduler's account, and holds only what any account may see. Whether
//! anonymous visitors may see it too is asked last, so nothing is newer than that answer.

mod cached;
mod colours;
mod history;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use fairq_common::api::op;
use fairq_common::view::{Booking, Summary, User, Worker};
use fairq_common::{Client, Endpoint, Refusal, State};
use tokio::sync::OnceCell;
use tokio::time::{MissedTickBehavior, interval, timeout};

use self::cached::Cached;
pub use self::colours::Colours;
use self::history::History;
pub use self::history::{Range, Sample};
use crate::ask;
use crate::login::{Visitor, login_needed};
use crate::{lock, text};

/// Each page is one short stop of the scheduling loop.
const WORKERS_PER_PAGE: u64 = 100;
const READY_WITHIN: Duration = Duration::from_secs(2);

pub struct Watch {
    endpoint: Endpoint,
    client: OnceCell<Client>,
    answered: Cached<()>,
    pulse: Cached<Pulse>,
    floor: Cached<Floor>,
    colours: Mutex<Colours>,
    history: Mutex<History>,
}

/// What is cheap to ask for, however large the cluster.
#[derive(Default)]
pub struct Pulse {
    pub summary: Summary,
    /// In order of who is next.
    pub users: Vec<User>,
    pub colours: Colours,
    is_private: bool,
}

/// Every worker, and who holds what on it.
pub struct Floor {
    pub workers: Vec<Worker>,
    bookings: HashMap<String, Vec<Booking>>,
    /// Drawn by the first page that shows it.
    pub map: OnceLock<String>,
    is_private: bool,
}

impl Watch {
    pub fn new(endpoint: Endpoint) -> Self {
        let (client, answered, pulse, floor, colours, history) = Default::default();
        Self { endpoint, client, answered, pulse, floor, colours, history }
    }

    pub async fn pulse(&self, visitor: &Visitor) -> Result<Arc<Pulse>, Refusal> {
        let pulse = self.pulse.get(self.fetch_pulse()).await?;
        if pulse.is_private && visitor.login.is_none() { Err(login_needed()) } else { Ok(pulse) }
    }

    pub async fn floor(&self, visitor: &Visitor) -> Result<Arc<Floor>, Refusal> {
        let floor = self.floor.get(self.fetch_floor()).await?;
        if floor.is_private && visitor.login.is_none() { Err(login_needed()) } else { Ok(floor) }
    }

    /// Call after a visitor has changed something, so that their next page shows it.
    pub fn outdate(&self) {
        self.pulse.outdate();
        self.floor.outdate();
    }

    pub fn history(&self, range: &str) -> Range {
        lock(&self.history).range(range)
    }

    /// Whether a leader answers, which it does only after a word with Redis.
    pub async fn is_answered(&self) -> bool {
        let ping = async {
            let answer = timeout(READY_WITHIN, async { requires_identity(self.client().await?).await }).await;
            answer.unwrap_or_else(|_| Err(Refusal::new("unavailable", "no answer"))).map(drop)
        };
        self.answered.get(ping).await.is_ok()
    }

    pub async fn keep_history(&self) {
        let mut ticks = interval(Duration::from_millis(history::SAMPLE_MS));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A scheduler that has just started has not yet set up the namespace.
        ticks.tick().await;
        loop {
            ticks.tick().await;
            if let Ok(pulse) = self.pulse.get(self.fetch_pulse()).await {
                lock(&self.history).add(Sample::of(&pulse, text::now()));
            }
        }
    }

    async fn client(&self) -> Result<&Client, Refusal> {
        self.client.get_or_try_init(|| Client::connect(&self.endpoint)).await.map_err(ask::refusal)
    }

    async fn fetch_pulse(&self) -> Result<Pulse, Refusal> {
        let client = self.client().await?;
        let summary = client.call(&op::Summary {}).await.map_err(ask::refusal)?;
        let users = client.all(op::Users::default()).await.map_err(ask::refusal)?;
        let is_private = requires_identity(client).await?;
        let mut colours = lock(&self.colours);
        colours.update(&users);
        Ok(Pulse { summary, users, colours: colours.clone(), is_private })
    }

    async fn fetch_floor(&self) -> Result<Floor, Refusal> {
        let client = self.client().await?;
        let limit = Some(WORKERS_PER_PAGE);
        let mut workers = client.all(op::Workers { cursor: None, limit }).await.map_err(ask::refusal)?;
        workers.sort_by_cached_key(|worker| natural(&worker.name));
        let mut bookings: HashMap<_, Vec<_>> = HashMap::new();
        for booking in client.all(op::Bookings { cursor: None, limit }).await.map_err(ask::refusal)? {
            bookings.entry(booking.worker.clone()).or_default().push(booking);
        }
        Ok(Floor { workers, bookings, map: OnceLock::new(), is_private: requires_identity(client).await? })
    }
}

async fn requires_identity(client: &Client) -> Result<bool, Refusal> {
    Ok(client.call(&op::Ping {}).await.map_err(ask::refusal)?.require_identity)
}

/// Sorts `node-2` before `node-10`.
fn natural(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}

impl Pulse {
    pub fn jobs(&self, states: &[State]) -> u64 {
        states.iter().filter_map(|state| self.summary.jobs.get(state)).sum()
    }

    /// A share of a card counts by its memory.
    pub fn gpus_booked(&self) -> f64 {
        self.users.iter().map(|user| user.gpus).sum()
    }

    pub fn all_usage(&self) -> f64 {
        self.users.iter().map(|user| user.usage).sum()
    }

    /// The most first.
    pub fn users_by_usage(&self) -> Vec<&User> {
        let mut users: Vec<&User> = self.users.iter().collect();
        users.sort_by(|a, b| b.usage.total_cmp(&a.usage));
        users
    }
}

impl Floor {
    /// In order of their users.
    pub fn bookings_on(&self, worker: &Worker) -> &[Booking] {
        self.bookings.get(&worker.name).map_or(&[], Vec::as_slice)
    }
}
