//! The cluster of a fault run, and what is done to it.

use std::time::Duration;
use std::{fmt, fs, thread};

use fastrand::Rng;
use rustix::process::{Pid, kill_process};

use super::workload::{CARD_GIB, CARDS, CORES};
use crate::harness::*;

const WORKERS: usize = 3;
/// Half of the faults end before a lease or a worker times out, and half may outlast both.
const CONFIG: &str = "worker_timeout = '3s'\nevent_log_size = '1GiB'";
const HOLDS_MS: [std::ops::Range<u64>; 2] = [50..1000, 2000..7000];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Leader,
    Standby,
    Worker(usize),
    Broker,
    Redis,
}

#[derive(Clone, Copy, Debug)]
enum Harm {
    Kill,
    /// As when its machine fails.
    KillWithKeepers,
    Terminate,
    Pause,
    /// Connections to or from it are closed and refused.
    CutOff,
    /// Its packets are held up.
    Silence,
    /// Its commands take effect, and the answers are lost.
    LoseAnswers,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault(Harm, Part);

impl Fault {
    pub fn kind(self) -> String {
        match self {
            Self(harm, Part::Worker(_)) => format!("{harm:?} Worker"),
            Self(harm, part) => format!("{harm:?} {part:?}"),
        }
    }
}

/// Faults of different parts, which begin and end together.
pub struct Round {
    pub faults: Vec<Fault>,
    delay: Duration,
    hold: Duration,
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} for {:?}", self.faults, self.hold)
    }
}

/// Parts are dealt like cards, so that even a short run harms each of them.
pub fn draw(count: usize, rng: &mut Rng) -> Vec<Round> {
    use Harm::*;
    let (mut rounds, mut deck) = (Vec::<Round>::new(), Vec::new());
    for _ in 0..count {
        if deck.is_empty() {
            deck.extend([Part::Leader, Part::Leader, Part::Standby, Part::Broker, Part::Redis]);
            deck.extend((0..WORKERS).map(Part::Worker));
            rng.shuffle(&mut deck);
        }
        let part = deck.pop().unwrap();
        let harms: &[Harm] = match part {
            Part::Leader | Part::Standby => &[Kill, Kill, Terminate, Pause, CutOff, Silence, LoseAnswers],
            Part::Worker(_) => &[Kill, KillWithKeepers, Pause, CutOff, Silence],
            Part::Broker | Part::Redis => &[Kill, Kill, Pause, CutOff, LoseAnswers],
        };
        let fault = Fault(*rng.choice(harms).unwrap(), part);
        match rounds.last_mut() {
            Some(round) if rng.u8(..3) == 0 && round.faults.iter().all(|other| other.1 != part) => {
                round.faults.push(fault);
            }
            _ => {
                let hold = rng.choice(HOLDS_MS).unwrap();
                let [delay, hold] = [rng.u64(..200), rng.u64(hold)].map(Duration::from_millis);
                rounds.push(Round { faults: vec![fault], delay, hold });
            }
        }
    }
    rounds
}

/// A daemon, with ways of its own to the servers.
struct Node {
    daemon: Daemon,
    broker: Proxy,
    redis: Option<Proxy>,
}

pub struct Rig<'a> {
    cluster: &'a Cluster,
    schedulers: [Node; 2],
    workers: [Node; WORKERS],
}

impl<'a> Rig<'a> {
    pub fn start(cluster: &'a Cluster) -> Self {
        let config = cluster.write("faults.toml", CONFIG);
        let schedulers = std::array::from_fn(|_| {
            let (broker, redis) = (cluster.broker().proxy(), cluster.redis_server().proxy());
            let daemon = cluster.scheduler().args(["--config"]).args([&config]).via(&broker).via(&redis).start();
            Node { daemon, broker, redis: Some(redis) }
        });
        let flags = ["--cpus", &CORES.to_string(), "--fake-gpus", &format!("{CARDS}x{CARD_GIB}GiB")];
        let workers = std::array::from_fn(|number| {
            let broker = cluster.broker().proxy();
            let daemon = cluster.worker(&format!("w{number}")).args(flags).via(&broker).start();
            Node { daemon, broker, redis: None }
        });
        Self { cluster, schedulers, workers }
    }

    pub fn suffer(&self, round: &Round) {
        let leader = self.cluster.request(json!({"op": "summary"}))["leader"].take();
        let leads = |node: &Node| leader.as_str().unwrap().ends_with(&format!(":{}", node.daemon.pid()));
        let leader = usize::from(leads(&self.schedulers[1]));
        thread::sleep(round.delay);
        round.faults.iter().for_each(|fault| self.strike(*fault, leader));
        thread::sleep(round.hold);
        round.faults.iter().for_each(|fault| self.heal(*fault, leader));
        for node in self.nodes() {
            assert!(node.daemon.is_running(), "a daemon exited by itself:\n{}", node.daemon.log());
        }
    }

    fn strike(&self, Fault(harm, part): Fault, leader: usize) {
        let links = self.links(part, leader);
        match (harm, self.node(part, leader)) {
            (Harm::CutOff, _) => links.iter().for_each(|link| link.refuse()),
            (Harm::Silence, _) => links.iter().for_each(|link| link.stall()),
            (Harm::LoseAnswers, _) => links.iter().for_each(|link| link.stall_answers()),
            (Harm::Pause, Some(node)) => node.daemon.signal(Signal::STOP),
            (Harm::Pause, None) => self.server(part).pause(),
            (Harm::Terminate, Some(node)) => node.daemon.signal(Signal::TERM),
            (Harm::KillWithKeepers, Some(node)) => kill_with_children(&node.daemon),
            (_, Some(node)) => node.daemon.kill(),
            (_, None) => self.server(part).kill(),
        }
    }

    fn heal(&self, Fault(harm, part): Fault, leader: usize) {
        let links = self.links(part, leader);
        match (harm, self.node(part, leader)) {
            (Harm::CutOff | Harm::Silence, _) => links.iter().for_each(|link| link.heal()),
            (Harm::LoseAnswers, _) => links.iter().for_each(|link| {
                link.cut();
                link.heal();
            }),
            (Harm::Pause, Some(node)) => node.daemon.signal(Signal::CONT),
            (Harm::Pause, None) => self.server(part).resume(),
            (_, Some(node)) => node.daemon.restart(),
            (_, None) => self.server(part).restart(),
        }
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.schedulers.iter().chain(&self.workers)
    }

    fn node(&self, part: Part, leader: usize) -> Option<&Node> {
        match part {
            Part::Leader => Some(&self.schedulers[leader]),
            Part::Standby => Some(&self.schedulers[1 - leader]),
            Part::Worker(number) => Some(&self.workers[number]),
            Part::Broker | Part::Redis => None,
        }
    }

    fn server(&self, part: Part) -> &Service {
        if part == Part::Broker { self.cluster.broker() } else { self.cluster.redis_server() }
    }

    fn links(&self, part: Part, leader: usize) -> Vec<&Proxy> {
        match self.node(part, leader) {
            Some(node) => node.redis.iter().chain([&node.broker]).collect(),
            None if part == Part::Broker => self.nodes().map(|node| &node.broker).collect(),
            None => self.nodes().filter_map(|node| node.redis.as_ref()).collect(),
        }
    }
}

pub fn kill_with_children(daemon: &Daemon) {
    // Stopped, it reaps no child, so their ids stay theirs.
    daemon.signal(Signal::STOP);
    for thread in fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten() {
        for child in fs::read_to_string(thread.path().join("children")).unwrap_or_default().split_whitespace() {
            kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), Signal::KILL).ok();
        }
    }
    daemon.kill();
}
