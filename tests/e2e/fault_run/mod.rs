//! Runs keyed jobs on real processes while every part of the cluster is killed, paused and cut off
//! at random, and then judges by the event log and by a witness file that the tasks write.
//!
//! The seed fixes the jobs and the faults, but not how they interleave. `scripts/fault-run` runs it
//! at any size.

mod compose;
mod echoes;
mod faults;
mod judge;
mod transfers;
mod workload;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;

pub use self::compose::admin_url;
use self::echoes::Echoes;
use self::faults::Rig;
pub use self::faults::kill_with_children;
use self::judge::Evidence;
pub use self::transfers::SetOnDrop;
use self::workload::Job;
use crate::harness::*;

const WITNESS: &str = "witness";
/// How long the cluster may take to catch up, once it has been healed.
const STUCK: Duration = Duration::from_secs(120);

#[test]
fn random_faults_lose_nothing() {
    let (seed, job_count) = (setting("FAULT_RUN_SEED", 1), setting("FAULT_RUN_JOBS", 400));
    let fault_count = setting("FAULT_RUN_FAULTS", 8);
    println!("to repeat: scripts/fault-run {job_count} {fault_count} {seed}");
    let mut rng = Rng::with_seed(seed as u64);
    let jobs: Vec<Job> = (0..job_count).map(|number| Job::draw(number, &mut rng)).collect();
    let rounds = faults::draw(fault_count, &mut rng);

    let cluster = Cluster::private();
    let rig = Rig::start(&cluster);
    let echoes = Echoes::start(&cluster, crate::streams::echo_server());
    let (began, released, is_over) = (Instant::now(), AtomicUsize::new(0), AtomicBool::new(false));
    let trips = AtomicUsize::new(0);
    let witnessed = || fs::metadata(cluster.path(WITNESS)).map_or(0, |file| file.len());
    let (ids, moved) = thread::scope(|scope| {
        let submitter = scope.spawn(|| submit(&cluster, &cluster.path(WITNESS), &jobs, &released, rng));
        let mover = scope.spawn(|| {
            let seeds = (0..)
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .inspect(|seed| trips.store(*seed as usize, Ordering::Relaxed));
            Vec::from_iter(seeds.map(|seed| transfers::round_trip(&cluster, seed)))
        });
        scope.spawn(|| println!("{}", echoes.run_until(&cluster, &is_over)));
        // A failed round must end the transfers too.
        let end = transfers::SetOnDrop(&is_over);
        for (number, round) in rounds.iter().enumerate() {
            // Each round has its share of the jobs. It waits until most of the last share are done, so
            // that the faults don't outrun the work, and strikes once tasks are running.
            let done = || count(&cluster, ["succeeded", "failed"]).saturating_sub(trips.load(Ordering::Relaxed));
            let backlog = || released.load(Ordering::Relaxed).saturating_sub(done());
            eventually_within(STUCK, "the backlog shrinks", backlog, |jobs| *jobs <= job_count / rounds.len() / 2);
            let before = witnessed();
            released.store(job_count * (number + 1) / rounds.len(), Ordering::Relaxed);
            eventually_within(STUCK, "tasks run", witnessed, |now| *now > before || submitter.is_finished());
            println!("{:6.1} s  {round}", began.elapsed().as_secs_f64());
            rig.suffer(round);
        }
        released.store(job_count, Ordering::Relaxed);
        drop(end);
        (submitter.join().unwrap(), mover.join().unwrap())
    });
    wait_for_the_end(&cluster);
    let took = began.elapsed();

    let leftovers = leftovers(&cluster, &cluster.namespace, &mut cluster.redis(), || cluster.processes());
    let evidence = Evidence {
        accepted: ids.into_iter().zip(jobs).collect(),
        events: cluster.list(json!({"op": "events", "limit": 5000})),
        stored: cluster.list(json!({"op": "jobs", "limit": 2000})),
        witness: cluster.read(WITNESS),
        judged_apart: [&moved[..], &[echoes.job]].concat(),
        leftovers,
    };
    println!("{job_count} jobs and {} transfers through {fault_count} faults in {} s", moved.len(), took.as_secs());
    tally("faults", rounds.iter().flat_map(|round| &round.faults).map(|fault| fault.kind()));
    pass_verdict(&evidence, seed);
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Sends the jobs in small lists as they are released, each until it is answered. Gives their ids.
fn submit(cluster: &Cluster, witness: &Path, jobs: &[Job], released: &AtomicUsize, mut rng: Rng) -> Vec<u64> {
    let (client, mut ids) = (cluster.client(), Vec::new());
    while ids.len() < jobs.len() {
        let look = || released.load(Ordering::Relaxed);
        let end = eventually_within(2 * STUCK, "more jobs are released", look, |end| *end > ids.len());
        let some = &jobs[ids.len()..end.min(ids.len() + rng.usize(1..=12))];
        let list: Value = some.iter().map(|job| job.spec(witness)).collect();
        let send = || block_on(async { tokio::time::timeout(Duration::from_secs(4), client.submit(&list)).await });
        let answer = eventually_within(STUCK, "a list is answered", send, |answer| {
            answer.as_ref().is_ok_and(|answer| answer.as_ref().err().is_none_or(|error| !error.is_temporary()))
        });
        ids.extend(answer.unwrap().unwrap().ids);
    }
    ids
}

fn wait_for_the_end(cluster: &Cluster) {
    let unfinished = || count(cluster, ["pending", "starting", "running"]);
    eventually_within(STUCK, "every job is final", unfinished, |jobs| *jobs == 0);
}

/// The number of jobs in these states.
fn count(cluster: &Cluster, states: impl IntoIterator<Item = &'static str>) -> usize {
    let jobs = cluster.request(json!({"op": "summary"}))["jobs"].take();
    states.into_iter().filter_map(|state| jobs[state].as_u64()).sum::<u64>() as usize
}

/// What is still booked or running. A worker may need a moment to stop an attempt that was given up.
fn leftovers(
    cluster: &Cluster,
    namespace: &str,
    redis: &mut redis::Connection,
    processes: impl Fn() -> Vec<u32>,
) -> Vec<String> {
    let deadline = Instant::now() + DEADLINE;
    let look = || {
        let mut found = Vec::new();
        for name in ["booked", "bookings", "allocations"] {
            let key = format!("{namespace}:{name}");
            let fields: Vec<String> = redis::cmd("HKEYS").arg(key).query(redis).unwrap();
            found.extend(fields.into_iter().map(|field| format!("{field} in Redis's {name}")));
        }
        for worker in cluster.list(json!({"op": "workers"})) {
            if worker["state"] != "ready" || worker["allocations"] != 0 {
                found.push(format!("worker {worker}"));
            }
        }
        for pid in processes() {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            if environment.split(|byte| *byte == 0).any(|variable| variable.starts_with(b"FAIRQ_JOB_ID=")) {
                found.push(format!("process {pid}"));
            }
        }
        found
    };
    eventually_within(2 * DEADLINE, "all is quiet", look, |found| found.is_empty() || Instant::now() > deadline)
}

fn tally(title: &str, names: impl Iterator<Item = String>) {
    let mut counts = BTreeMap::<String, u64>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    println!("{title}: {counts:?}");
}

/// Prints the figures, and fails on any breach.
fn pass_verdict(evidence: &Evidence, seed: usize) {
    let of_type = |kind: &'static str| evidence.events.iter().filter(move |event| event["type"] == kind);
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    tally("events", evidence.events.iter().map(|event| text(&event["type"])));
    tally("jobs", evidence.stored.iter().map(|job| text(&job["state"])));
    tally("requeued attempts", of_type("task.failed").map(|event| text(&event["reason"]["code"])));
    tally("witness", evidence.witness.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned));
    let breaches = judge::judge(evidence);
    println!("breaches: {}", breaches.len());
    assert!(breaches.is_empty(), "seed {seed}:\n{}", breaches[..breaches.len().min(30)].join("\n"));
}
