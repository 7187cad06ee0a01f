//! The fault run against compose.ha.yaml, which `scripts/fault-run-ha` starts.
//!
//! Jobs arrive at a steady rate, so the longest time in which none finished shows what a fault cost.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fairq_common::Endpoint;
use fairq_common::endpoint::{DEFAULT_NAMESPACE, Settings};
use fairq_scheduler::store::{Address, Store};
use fastrand::Rng;
use jiff::Timestamp;

use super::judge::{Evidence, GENERATION_STEP};
use super::workload::{Job, Kind};
use super::{STUCK, WITNESS, leftovers, pass_verdict, setting, submit, transfers, wait_for_the_end};
use crate::harness::*;

const JOBS_A_SECOND: usize = 10;
/// One job in so many is a long gang, so that every fault finds a task on every worker.
const GANG_EVERY: usize = 100;
/// Lets Sentinels and quorum queues take note of a container that is back.
const SETTLING: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
enum Part {
    Broker(usize),
    Primary,
    Replica,
    Sentinel(usize),
    Leader,
    Standby,
    Worker(usize),
    S3,
}

#[derive(Clone, Copy, Debug)]
enum Harm {
    Kill,
    /// Its packets are dropped, in both directions.
    CutOff,
}

/// With the seconds for which each stays down: long enough for its work to pass to another, and for
/// the first worker to be lost. Daemons move on to the next broker, so that one fails next.
const PARTS: [(Part, u64); 14] = [
    (Part::Broker(1), 25),
    (Part::Primary, 15),
    (Part::Sentinel(1), 4),
    (Part::Leader, 12),
    (Part::Worker(1), 35),
    (Part::Broker(2), 25),
    (Part::Replica, 10),
    (Part::Sentinel(2), 4),
    (Part::Standby, 4),
    (Part::Worker(2), 4),
    (Part::Broker(3), 25),
    (Part::Sentinel(3), 4),
    (Part::Worker(3), 4),
    (Part::S3, 10),
];

#[test]
#[ignore = "scripts/fault-run-ha runs it"]
fn any_one_container_may_fail() {
    let (seed, rounds) = (setting("FAULT_RUN_SEED", 1), setting("FAULT_RUN_ROUNDS", 1));
    println!("to repeat: scripts/fault-run-ha {rounds} {seed}");
    let mut rng = Rng::with_seed(seed as u64);

    let work = PathBuf::from(env::var("FAIRQ_WORK").unwrap());
    let stack = Stack::find(&work.join("admin.toml"));
    let cluster = &stack.cluster;

    let (began, mut faults, mut accepted) = (Instant::now(), Vec::new(), Vec::new());
    let is_over = AtomicBool::new(false);
    let moved = thread::scope(|scope| {
        let mover = scope.spawn(|| {
            let seeds = (0..).take_while(|_| !is_over.load(Ordering::Relaxed));
            Vec::from_iter(seeds.map(|seed| (transfers::round_trip(cluster, seed), thread::sleep(SETTLING)).0))
        });
        let striker = scope.spawn(|| {
            let _end = transfers::SetOnDrop(&is_over);
            for harm in [Harm::Kill, Harm::CutOff].repeat(rounds) {
                for (part, seconds) in PARTS {
                    stack.wait_until_whole();
                    println!("{:6.1} s  {harm:?} {part:?}", began.elapsed().as_secs_f64());
                    faults.push((Timestamp::now(), format!("{harm:?} {part:?}")));
                    stack.suffer(harm, part, Duration::from_secs(seconds));
                }
            }
            stack.wait_until_whole();
            faults.push((Timestamp::now(), String::new()));
        });
        while !striker.is_finished() {
            let due = began.elapsed().as_millis() as usize * JOBS_A_SECOND / 1000;
            let jobs: Vec<Job> = (accepted.len()..due).map(|number| draw(number, &mut rng)).collect();
            let ids = submit(cluster, &Path::new("/work").join(WITNESS), &jobs, &jobs.len().into(), rng.fork());
            accepted.extend(ids.into_iter().zip(jobs));
            thread::sleep(Duration::from_millis(50));
        }
        mover.join().unwrap()
    });
    wait_for_the_end(cluster);
    let (jobs, transfers, seconds) = (accepted.len(), moved.len(), began.elapsed().as_secs());
    println!("{jobs} jobs and {transfers} transfers through {} faults in {seconds} s", faults.len() - 1);

    let evidence = Evidence {
        leftovers: leftovers(cluster, DEFAULT_NAMESPACE, &mut stack.redis(Part::Primary).1, worker_processes),
        accepted,
        judged_apart: moved,
        events: stack.events(),
        stored: cluster.list(json!({"op": "jobs", "limit": 2000})),
        witness: fs::read_to_string(work.join(WITNESS)).unwrap(),
    };
    print_costs(&faults, &evidence.events);
    pass_verdict(&evidence, seed);
}

fn draw(number: usize, rng: &mut Rng) -> Job {
    let job = Job::draw(number, rng);
    match number % GANG_EVERY {
        0 => Job { kind: Kind::Gang(3), cpus: 0.5, card_gib: 0, sleep_ms: 12_000, ..job },
        _ => job,
    }
}

fn read_settings(file: &Path) -> Settings {
    toml::from_str(&fs::read_to_string(file).unwrap()).unwrap()
}

fn password(url: &str) -> String {
    url.split_once('@').unwrap().0.rsplit_once(':').unwrap().1.into()
}

/// The brokers of a stack as this machine reaches them, from a copy of its `admin.toml`.
pub fn admin_url(admin_settings: &Path) -> String {
    let settings = read_settings(admin_settings);
    settings.public_amqp.unwrap().replace("://", &format!("://admin:{}@", password(&settings.amqp.unwrap())))
}

struct Stack {
    cluster: Cluster,
    brokers: Endpoint,
    store: Store,
    redis_password: String,
}

impl Stack {
    fn find(admin_settings: &Path) -> Self {
        let settings = read_settings(admin_settings);
        let url = admin_url(admin_settings);
        let (brokers, redis) = (Endpoint::new(&url, DEFAULT_NAMESPACE).unwrap(), settings.redis.unwrap());
        let store = Store::new(&Address::parse(&redis).unwrap(), DEFAULT_NAMESPACE);
        Self { cluster: Cluster::reaching(&url), brokers, store, redis_password: password(&redis) }
    }

    fn suffer(&self, harm: Harm, part: Part, hold: Duration) {
        let container = self.container(part);
        let pid = inspect(&container, "{{.State.Pid}}");
        let filter = |verb| {
            for [chain, side] in [["INPUT", "-i"], ["OUTPUT", "-o"]] {
                run(&["nsenter", "--target", &pid, "--net", "iptables", verb, chain, "!", side, "lo", "-j", "DROP"]);
            }
        };
        match harm {
            Harm::Kill => drop(run(&["docker", "kill", &container])),
            Harm::CutOff => filter("-I"),
        }
        thread::sleep(hold);
        match harm {
            Harm::Kill => drop(run(&["docker", "start", &container])),
            Harm::CutOff => filter("-D"),
        }
    }

    /// Only one thing may be wrong at a time.
    fn wait_until_whole(&self) {
        let is_good = |problem: &Option<String>| problem.is_none();
        for broker in self.brokers.each_broker() {
            let connect = || block_on(async { fairq_common::Client::connect(&broker).await.err() });
            eventually_within(STUCK, "each broker serves", || connect().map(|error| error.to_string()), is_good);
        }
        let links = || [1, 2].map(|number| self.redis_info(&named(&format!("redis-{number}"), 1)).unwrap_or_default());
        eventually_within(STUCK, "Redis has a replica", links, |both| both.concat().contains("master_link_status:up"));
        let ready = || self.cluster.request(json!({"op": "summary"}))["workers"]["ready"].take();
        eventually_within(STUCK, "the workers are ready", ready, |count| *count == 3);
        thread::sleep(SETTLING);
    }

    fn container(&self, part: Part) -> String {
        match part {
            Part::Broker(number) => named(&format!("rabbitmq-{number}"), 1),
            Part::Sentinel(number) => named(&format!("sentinel-{number}"), 1),
            Part::Worker(number) => named("worker", number),
            Part::S3 => named("s3", 1),
            Part::Primary | Part::Replica => self.redis(part).0,
            Part::Leader | Part::Standby => {
                let leader = self.cluster.request(json!({"op": "summary"}))["leader"].take();
                let leads =
                    |name: &String| leader.as_str().unwrap().starts_with(&inspect(name, "{{.Config.Hostname}}"));
                let mut both = ["scheduler", "scheduler-2"].map(|service| named(service, 1)).into_iter();
                both.find(|name| leads(name) == matches!(part, Part::Leader)).unwrap()
            }
        }
    }

    fn redis(&self, part: Part) -> (String, redis::Connection) {
        let role = if matches!(part, Part::Primary) { "role:master" } else { "role:slave" };
        let mut both = [1, 2].map(|number| named(&format!("redis-{number}"), 1)).into_iter();
        let container = both.find(|name| self.redis_info(name).unwrap().contains(role)).unwrap();
        let connection = self.connect_to_redis(&container).unwrap();
        (container, connection)
    }

    fn redis_info(&self, container: &str) -> redis::RedisResult<String> {
        redis::cmd("INFO").arg("replication").query(&mut self.connect_to_redis(container)?)
    }

    fn connect_to_redis(&self, container: &str) -> redis::RedisResult<redis::Connection> {
        let ip = inspect(container, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}");
        redis::Client::open(format!("redis://:{}@{ip}", self.redis_password))?.get_connection_with_timeout(SETTLING)
    }

    /// From Redis itself, since the request doesn't read across a failover.
    fn events(&self) -> Vec<Value> {
        let entries = block_on(self.store.events_after(0, 10_000_000)).unwrap();
        let lines = entries.iter().flat_map(|(_, lines)| lines.split(|byte| *byte == b'\n'));
        lines.filter(|line| !line.is_empty()).map(|line| serde_json::from_slice(line).unwrap()).collect()
    }
}

/// Each fault answers for the time until the next.
fn print_costs(faults: &[(Timestamp, String)], events: &[Value]) {
    let time = |event: &Value| event["time"].as_str().unwrap().parse::<Timestamp>().unwrap();
    for [(from, name), (to, _)] in faults.array_windows() {
        let during: Vec<&Value> = events.iter().filter(|event| (*from..*to).contains(&time(event))).collect();
        let of_type = |kind: &'static str| during.iter().filter(move |event| event["type"] == kind);
        let ends: Vec<_> =
            [*from].into_iter().chain(of_type("job.finished").map(|end| time(end))).chain([*to]).collect();
        let pause = ends.array_windows().map(|[before, after]| after.duration_since(*before)).max().unwrap();
        println!(
            "{name:20} longest pause {:4.1} s, workers lost {}, attempts lost {}, new generations {}",
            pause.as_secs_f64(),
            of_type("worker.lost").count(),
            of_type("task.failed").filter(|event| event["reason"]["code"] != "exit_code").count(),
            during.iter().filter(|event| event["seq"].as_u64().unwrap() % GENERATION_STEP == 1).count(),
        );
    }
}

fn worker_processes() -> Vec<u32> {
    let table: String =
        (1..=3).map(|number| run(&["docker", "top", &named("worker", number), "-o", "pid"]) + "\n").collect();
    table.lines().filter_map(|line| line.trim().parse().ok()).collect()
}

fn named(service: &str, replica: usize) -> String {
    format!("{}-{service}-{replica}", env::var("COMPOSE_PROJECT_NAME").unwrap())
}

fn inspect(container: &str, format: &str) -> String {
    run(&["docker", "inspect", "--format", format, container])
}

#[track_caller]
fn run(words: &[&str]) -> String {
    let output = Command::new(words[0]).args(&words[1..]).output().unwrap();
    assert!(output.status.success(), "{words:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).trim().into()
}
