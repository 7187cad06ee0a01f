//! Simulated workers. Each has its own queue and a real worker's [`Reconciler`], and speaks through the
//! broker. They share connections, and their tasks run until they are told to end.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use fairq_common::amqp::{ALL_WORKERS_KEY, Exposure, Link, Names, REPORT_KEY};
use fairq_common::protocol::{Card, Incarnation, Offer, Outcome, Report, Started, Token};
use fairq_common::{Endpoint, json};
use fairq_worker::reconciler::{Action, Reconciler};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::Consumer;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};

pub const CARDS: u64 = 8;
const WORKERS_PER_LINK: usize = 50;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Fleet {
    enders: Vec<mpsc::UnboundedSender<()>>,
    next: usize,
    tally: watch::Receiver<Tally>,
    tasks: JoinSet<Result<()>>,
}

/// Counts of allocations.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub started: u64,
    pub ended: u64,
    /// The scheduler took it away, as it does when it has given its worker up.
    pub stopped: u64,
}

struct Worker {
    id: Token,
    ends: mpsc::UnboundedReceiver<()>,
    reconciler: Reconciler,
    running: VecDeque<(Report, Instant)>,
    heartbeat: Duration,
    tally: watch::Sender<Tally>,
}

impl Fleet {
    pub async fn start(endpoint: &Endpoint, count: u64) -> Result<Self> {
        let (counter, tally) = watch::channel(Tally::default());
        let mut fleet = Self { enders: Vec::new(), next: 0, tally, tasks: JoinSet::new() };
        for ids in Vec::from_iter((1..=count).map(Token)).chunks(WORKERS_PER_LINK) {
            let mut workers = Vec::new();
            for id in ids {
                let (ender, ends) = mpsc::unbounded_channel();
                fleet.enders.push(ender);
                workers.push(Worker::new(*id, ends, counter.clone()));
            }
            let (link, endpoint) = (connect(endpoint).await?, endpoint.clone());
            fleet.tasks.spawn(serve_all(endpoint, link, workers));
        }
        Ok(fleet)
    }

    pub fn tally(&self) -> Tally {
        *self.tally.borrow()
    }

    pub fn slots(&self) -> u64 {
        self.enders.len() as u64 * CARDS
    }

    /// Ends tasks, on each worker in turn, and waits until as many have started.
    pub async fn turn_over(&mut self, count: u64) -> Result<()> {
        let ended = self.tally().ended + count;
        for _ in 0..count {
            self.enders[self.next].send(()).ok();
            self.next = (self.next + 1) % self.enders.len();
        }
        self.wait_for_starts(ended + self.slots()).await
    }

    pub async fn wait_for_starts(&mut self, total: u64) -> Result<()> {
        tokio::select! {
            Some(ended) = self.tasks.join_next() => ended?.and(Err(anyhow!("a simulated worker ended"))),
            seen = timeout(PATIENCE, self.tally.wait_for(|tally| tally.started >= total)) => {
                Ok(seen.context("free cards got no work")?.map(drop)?)
            }
        }
    }
}

async fn connect(endpoint: &Endpoint) -> Result<Link> {
    Ok(Link::open(endpoint, "simulated workers", Exposure::Internal).await?)
}

/// They connect again, as real workers do. RabbitMQ 4.2 now and then closes the connection of whoever publishes to
/// a queue at the moment when it vanishes, as a killed leader's does.
async fn serve_all(endpoint: Endpoint, mut link: Link, mut workers: Vec<Worker>) -> Result<()> {
    let names = Names::new(endpoint.namespace());
    loop {
        let mut consumers = Vec::new();
        for Worker { id, .. } in &workers {
            let keys = [&id.to_string(), ALL_WORKERS_KEY];
            consumers.push(link.listen(&names.worker_queues, &names.orders, &keys).await?);
        }
        let serving = workers.iter_mut().zip(consumers).map(|(it, orders)| it.serve(&link, &names.reports, orders));
        match try_join_all(serving).await {
            Err(error) if !link.is_open() => eprintln!("{} simulated workers connect again: {error}", workers.len()),
            ended => return ended.map(drop),
        }
        link = connect(&endpoint).await?;
    }
}

impl Worker {
    fn new(id: Token, ends: mpsc::UnboundedReceiver<()>, tally: watch::Sender<Tally>) -> Self {
        let name = format!("node-{}", id.0);
        let card = |index| Card {
            uuid: format!("GPU-{id}-0000-0000-0000-{index:04}"),
            index,
            model: "Simulated 80GB".into(),
            memory: 80 << 30,
            fake: true,
            ..Card::default()
        };
        let cards = (0..CARDS as u32).map(card).collect();
        let offer = Offer { address: name.clone(), cpus: 64_000, memory: 512 << 30, cards, ..Offer::default() };
        let reconciler = Reconciler::new(name, Incarnation { home: id, count: 1, id }, offer);
        Self { id, ends, reconciler, running: VecDeque::new(), heartbeat: Duration::from_secs(1), tally }
    }

    async fn serve(&mut self, link: &Link, exchange: &str, mut orders: Consumer) -> Result<()> {
        // Real workers don't beat in step.
        let mut beat_at = Instant::now() + Duration::from_millis(fastrand::u64(..3000));
        loop {
            while let Some(message) = self.reconciler.next_message() {
                link.send(exchange, REPORT_KEY, &json::to_bytes(&message), link.properties()).await?;
            }
            tokio::select! {
                delivery = orders.next() => {
                    let delivery = delivery.context("the broker ended a consumer")??;
                    for action in self.reconciler.obey(serde_json::from_slice(&delivery.data)?) {
                        self.act(action)?;
                    }
                }
                Some(()) = self.ends.recv(), if !self.running.is_empty() => self.end_oldest(),
                () = sleep_until(beat_at.into()) => {
                    self.reconciler.beat();
                    beat_at = Instant::now() + self.heartbeat;
                }
            }
        }
    }

    fn act(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Start { assignment, sent_at } => {
                // Like a real worker with long tasks, it keeps only the first of a run.
                let current = Some(Started { at: sent_at, ..Started::default() });
                let report = Report { token: assignment.token, revision: 1, keep: 1, current, ..Report::default() };
                self.reconciler.update(report.clone());
                self.running.push_back((report, Instant::now()));
                self.tally.send_modify(|tally| tally.started += 1);
            }
            Action::NewTerms(terms) => self.heartbeat = Duration::from_millis(terms.heartbeat_ms),
            Action::Abort(_) | Action::Steer(_) => self.tally.send_modify(|tally| tally.stopped += 1),
            Action::Exit(reason) => bail!("the scheduler refused a simulated worker: {reason}"),
            Action::Forget(_) | Action::ReadLog(_) | Action::ExpectStreams => {}
        }
        Ok(())
    }

    fn end_oldest(&mut self) {
        let Some((mut report, began)) = self.running.pop_front() else { return };
        // Shorter tasks would travel in runs, which cost less.
        let micros = began.elapsed().max(Duration::from_secs(1)).as_micros() as u64;
        report.outcomes.push(Outcome {
            started: report.current.take(),
            micros,
            exit_code: Some(0),
            ..Outcome::default()
        });
        report.revision += 1;
        self.tally.send_modify(|tally| tally.ended += 1);
        self.reconciler.update(report);
    }
}
