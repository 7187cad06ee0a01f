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
use crate::errors;
use crate::login::{Visitor, login_needed};
use crate::{lock, text};

/// A small page keeps each request to one short stop of the scheduling loop.
const WORKERS_PER_PAGE: u64 = 100;
const READY_WITHIN: Duration = Duration::from_secs(2);

pub struct ClusterCache {
    endpoint: Endpoint,
    client: OnceCell<Client>,
    leader_check: Cached<()>,
    totals: Cached<Totals>,
    fleet: Cached<Fleet>,
    colours: Mutex<Colours>,
    history: Mutex<History>,
}

/// The summary and the users, which are cheap to ask for however large the cluster is.
#[derive(Default)]
pub struct Totals {
    pub summary: Summary,
    /// The users, in order of who is next.
    pub users: Vec<User>,
    pub colours: Colours,
    is_private: bool,
}

/// Every worker, and who holds what on it.
pub struct Fleet {
    pub workers: Vec<Worker>,
    bookings: HashMap<String, Vec<Booking>>,
    /// The map's HTML, drawn by the first page that shows it.
    pub map: OnceLock<String>,
    is_private: bool,
}

impl ClusterCache {
    pub fn new(endpoint: Endpoint) -> Self {
        let (client, leader_check, totals, fleet, colours, history) = Default::default();
        Self { endpoint, client, leader_check, totals, fleet, colours, history }
    }

    pub async fn totals(&self, visitor: &Visitor) -> Result<Arc<Totals>, Refusal> {
        let totals = self.totals.get(self.fetch_totals()).await?;
        if totals.is_private && visitor.login.is_none() { Err(login_needed()) } else { Ok(totals) }
    }

    pub async fn fleet(&self, visitor: &Visitor) -> Result<Arc<Fleet>, Refusal> {
        let fleet = self.fleet.get(self.fetch_fleet()).await?;
        if fleet.is_private && visitor.login.is_none() { Err(login_needed()) } else { Ok(fleet) }
    }

    /// Call after a visitor has changed something, so that their next page shows it.
    pub fn invalidate(&self) {
        self.totals.invalidate();
        self.fleet.invalidate();
    }

    pub fn history(&self, range: &str) -> Range {
        lock(&self.history).range(range)
    }

    /// Whether a leader answers, which it does only after a word with Redis.
    pub async fn has_leader(&self) -> bool {
        let ping = async {
            let answer = timeout(READY_WITHIN, async { requires_identity(self.client().await?).await }).await;
            answer.unwrap_or_else(|_| Err(Refusal::new("unavailable", "no answer"))).map(drop)
        };
        self.leader_check.get(ping).await.is_ok()
    }

    pub async fn keep_history(&self) {
        let mut ticks = interval(Duration::from_millis(history::SAMPLE_MS));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A scheduler that has just started has not yet set up the namespace.
        ticks.tick().await;
        loop {
            ticks.tick().await;
            if let Ok(totals) = self.totals.get(self.fetch_totals()).await {
                lock(&self.history).add(Sample::of(&totals, text::now()));
            }
        }
    }

    async fn client(&self) -> Result<&Client, Refusal> {
        self.client.get_or_try_init(|| Client::connect(&self.endpoint)).await.map_err(errors::refusal)
    }

    async fn fetch_totals(&self) -> Result<Totals, Refusal> {
        let client = self.client().await?;
        let summary = client.call(&op::Summary {}).await.map_err(errors::refusal)?;
        let users = client.all(op::Users::default()).await.map_err(errors::refusal)?;
        let is_private = requires_identity(client).await?;
        let mut colours = lock(&self.colours);
        colours.update(&users);
        Ok(Totals { summary, users, colours: colours.clone(), is_private })
    }

    async fn fetch_fleet(&self) -> Result<Fleet, Refusal> {
        let client = self.client().await?;
        let limit = Some(WORKERS_PER_PAGE);
        let mut workers = client.all(op::Workers { cursor: None, limit }).await.map_err(errors::refusal)?;
        workers.sort_by_cached_key(|worker| natural(&worker.name));
        let mut bookings: HashMap<_, Vec<_>> = HashMap::new();
        for booking in client.all(op::Bookings { cursor: None, limit }).await.map_err(errors::refusal)? {
            bookings.entry(booking.worker.clone()).or_default().push(booking);
        }
        Ok(Fleet { workers, bookings, map: OnceLock::new(), is_private: requires_identity(client).await? })
    }
}

async fn requires_identity(client: &Client) -> Result<bool, Refusal> {
    Ok(client.call(&op::Ping {}).await.map_err(errors::refusal)?.require_identity)
}

/// Sorts `node-2` before `node-10`.
fn natural(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}

impl Totals {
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

    /// The user with the most usage comes first.
    pub fn users_by_usage(&self) -> Vec<&User> {
        let mut users: Vec<&User> = self.users.iter().collect();
        users.sort_by(|a, b| b.usage.total_cmp(&a.usage));
        users
    }
}

impl Fleet {
    /// A worker's bookings, in order of their users.
    pub fn bookings_on(&self, worker: &Worker) -> &[Booking] {
        self.bookings.get(&worker.name).map_or(&[], Vec::as_slice)
    }
}
