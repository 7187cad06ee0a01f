//! Holds what the scheduler recorded against what the tasks themselves wrote down.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::workload::{CARD_GIB, CORES, Job, Kind};
use crate::harness::{Value, json};

/// The reasons for which an attempt counts as lost.
const LOSSES: [&str; 3] = ["worker_lost", "worker_stopped", "keeper_lost"];

/// After a failover of Redis, events go on from a multiple of this.
pub const GENERATION_STEP: u64 = 1_000_000;

pub struct Evidence {
    /// With the ids that their submitter was told.
    pub accepted: Vec<(u64, Job)>,
    /// The jobs of the transfers and the stream, which write nothing to the witness.
    pub judged_apart: Vec<u64>,
    pub events: Vec<Value>,
    /// The answer to `jobs`, at the end.
    pub stored: Vec<Value>,
    pub witness: String,
    pub leftovers: Vec<String>,
}

/// A job's id and a task's index.
type Task = (u64, u64);

/// One line of the witness.
struct Note<'a> {
    is_start: bool,
    task: Task,
    attempt: u64,
    worker: &'a str,
    card: &'a str,
}

/// Gives a line for each broken promise.
pub fn judge(evidence: &Evidence) -> Vec<String> {
    let notes: Vec<Note> = evidence.witness.lines().map(Note::read).collect();
    let mut breaches: Vec<String> = evidence.leftovers.iter().map(|what| format!("left behind: {what}")).collect();
    check_log(&evidence.events, &mut breaches);
    check_jobs(evidence, &mut breaches);
    check_tasks(evidence, &notes, &mut breaches);
    check_real_use(evidence, &notes, &mut breaches);
    breaches
}

fn check_log(events: &[Value], breaches: &mut Vec<String>) {
    let seqs_before = [0].into_iter().chain(events.iter().map(|event| number(&event["seq"])));
    let follows = |before: u64, seq: u64| seq == before + 1 || (seq > before && seq % GENERATION_STEP == 1);
    if let Some((_, event)) = seqs_before.zip(events).find(|(before, event)| !follows(*before, number(&event["seq"]))) {
        breaches.push(format!("the event log has a gap before {event}"));
    }
    for event in events.iter().filter(|event| event["type"] == "allocation.booked") {
        let is_overfull = |card: &Value| number(&card["memory_allocated"]) > CARD_GIB << 30;
        if event["cpus_allocated"].as_f64().unwrap() > CORES
            || event["gpus"].as_array().unwrap().iter().any(is_overfull)
        {
            breaches.push(format!("overbooked: {event}"));
        }
    }
}

fn check_jobs(evidence: &Evidence, breaches: &mut Vec<String>) {
    let submitted = group(&evidence.events, "job.submitted", |event| event["key"].as_str());
    let finished = group(&evidence.events, "job.finished", |event| number(&event["job"]));
    let stored: HashMap<u64, &Value> = evidence.stored.iter().map(|job| (number(&job["id"]), job)).collect();
    for (id, job) in &evidence.accepted {
        let ids: Vec<u64> = of(&submitted, &Some(&job.key)).iter().map(|event| number(&event["job"])).collect();
        if ids != [*id] {
            breaches.push(format!("{} was accepted as job {id}, and admitted as {ids:?}", job.key));
        }
        let (ends, Some(stored)) = (of(&finished, id), stored.get(id)) else {
            breaches.push(format!("job {id} is not stored"));
            continue;
        };
        let [end] = ends else {
            breaches.push(format!("job {id} finished {} times", ends.len()));
            continue;
        };
        let is_excused = job.kind == Kind::AtMostOnce && is_loss(end);
        let due = if job.kind == Kind::Broken || is_excused { "failed" } else { "succeeded" };
        if end["state"] != due || stored["state"] != due || stored["counts"][due] != job.tasks() {
            breaches.push(format!("job {id} should have {due}: {end}, stored as {stored}"));
        }
    }
}

fn check_tasks(evidence: &Evidence, notes: &[Note], breaches: &mut Vec<String>) {
    let task_of = |event: &Value| (number(&event["job"]), number(&event["task"]));
    let mut finished = group(&evidence.events, "task.finished", task_of);
    let requeued = group(&evidence.events, "task.failed", task_of);
    let mut witnessed = BTreeMap::<Task, Vec<&Note>>::new();
    notes.iter().for_each(|note| witnessed.entry(note.task).or_default().push(note));
    for (id, job) in &evidence.accepted {
        if let Kind::Gang(nodes) = job.kind {
            let ends: Vec<&Value> = (0..nodes).flat_map(|rank| of(&finished, &(*id, rank))).copied().collect();
            let kinds = |field: &str| ends.iter().map(|end| end[field].to_string()).collect::<HashSet<_>>().len();
            if kinds("attempt") > 1 || kinds("worker") < ends.len() {
                breaches.push(format!("gang {id} did not end in one attempt, on a worker each: {}", json!(ends)));
            }
        }
        for task in (0..job.tasks()).map(|index| (*id, index)) {
            let (ends, notes) = (finished.remove(&task).unwrap_or_default(), witnessed.remove(&task));
            let found = match ends[..] {
                [end] => check_task(job, of(&requeued, &task), end, &notes.unwrap_or_default()),
                _ => Err(format!("has {} final results", ends.len())),
            };
            breaches.extend(found.err().map(|breach| format!("task {} of job {id} {breach}", task.1)));
        }
    }
    finished.retain(|(id, _), _| !evidence.judged_apart.contains(id));
    breaches.extend(finished.keys().chain(witnessed.keys()).map(|task| format!("nobody submitted task {task:?}")));
}

/// `requeues` and `end` are the events that ended its attempts.
fn check_task(job: &Job, requeues: &[&Value], end: &Value, notes: &[&Note]) -> Result<(), String> {
    let attempts: Vec<&Value> = requeues.iter().copied().chain([end]).collect();
    if !attempts.iter().map(|event| number(&event["attempt"])).eq(1..=attempts.len() as u64) {
        return Err(format!("has attempts that don't count up from 1: {}", json!(attempts)));
    }
    let may_repeat = |event: &Value| match job.kind {
        Kind::AtMostOnce => false,
        Kind::Flaky if event["attempt"] == 1 && event["reason"]["code"] == "exit_code" => true,
        _ => is_loss(event),
    };
    if let Some(event) = requeues.iter().find(|event| !may_repeat(event)) {
        return Err(format!("was requeued without cause: {event}"));
    }
    let mut seen = HashSet::new();
    for Note { is_start, attempt, worker, .. } in notes {
        if !seen.insert((is_start, attempt)) {
            return Err(format!("ran attempt {attempt} twice"));
        }
        if !attempts.iter().any(|event| event["attempt"] == *attempt && event["worker"] == *worker) {
            return Err(format!("ran an unrecorded attempt {attempt} on {worker}: {}", json!(attempts)));
        }
    }
    match attempts.iter().find(|event| !is_loss(event) && !seen.contains(&(&false, &number(&event["attempt"])))) {
        Some(event) => Err(format!("has a result of an attempt that never ran to its end: {event}")),
        None => Ok(()),
    }
}

/// The witness is appended to in real order, so an attempt was running between its two lines.
fn check_real_use(evidence: &Evidence, notes: &[Note], breaches: &mut Vec<String>) {
    let jobs: HashMap<u64, &Job> = evidence.accepted.iter().map(|(id, job)| (*id, job)).collect();
    let ended: HashSet<_> = notes.iter().filter(|note| !note.is_start).map(|note| (note.task, note.attempt)).collect();
    let mut used = HashMap::<&str, f64>::new();
    for note in notes.iter().filter(|note| ended.contains(&(note.task, note.attempt))) {
        let Some(job) = jobs.get(&note.task.0) else { continue };
        for (slot, amount, total) in [(note.worker, job.cpus, CORES), (note.card, job.card_gib as f64, CARD_GIB as f64)]
        {
            let used = used.entry(slot).or_default();
            *used += if note.is_start { amount } else { -amount };
            if note.is_start && *used > total {
                breaches.push(format!("{slot} was overused when job {} started: {used} of {total}", note.task.0));
            }
        }
    }
}

impl<'a> Note<'a> {
    fn read(line: &'a str) -> Self {
        let [word, job, index, attempt, worker, card] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("the witness has the line {line:?}")
        };
        let [job, index, attempt] = [job, index, attempt].map(|number| number.parse().unwrap());
        Self { is_start: word == "start", task: (job, index), attempt, worker, card }
    }
}

fn group<'a, K: Ord>(events: &'a [Value], kind: &str, key: impl Fn(&'a Value) -> K) -> BTreeMap<K, Vec<&'a Value>> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    for event in events.iter().filter(|event| event["type"] == kind) {
        groups.entry(key(event)).or_default().push(event);
    }
    groups
}

fn of<'a, K: Ord, T>(groups: &'a BTreeMap<K, Vec<T>>, key: &K) -> &'a [T] {
    groups.get(key).map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn is_loss(event: &Value) -> bool {
    LOSSES.iter().any(|code| event["reason"]["code"] == *code)
}

/// An array of two tasks, of which the first was lost once.
fn sound_evidence() -> Evidence {
    let job = Job { key: "k".into(), kind: Kind::Array(2), cpus: 3.0, card_gib: 6, user: 0, sleep_ms: 0 };
    let end = |seq, task, attempt| json!({"seq": seq, "type": "task.finished", "job": 1, "task": task, "attempt": attempt, "worker": "w1"});
    Evidence {
        accepted: vec![(1, job)],
        judged_apart: Vec::new(),
        events: vec![
            json!({"seq": 1, "type": "job.submitted", "job": 1, "key": "k"}),
            json!({"seq": 2, "type": "allocation.booked", "cpus_allocated": 3.0, "gpus": [{"memory_allocated": 6}]}),
            json!({"seq": 3, "type": "task.failed", "job": 1, "task": 0, "attempt": 1, "worker": "w0",
                   "reason": {"code": "worker_lost"}}),
            end(4, 0, 2),
            end(5, 1, 1),
            json!({"seq": 6, "type": "job.finished", "job": 1, "state": "succeeded"}),
        ],
        stored: vec![json!({"id": 1, "state": "succeeded", "counts": {"succeeded": 2}})],
        witness: "start 1 0 1 w0 a\nstart 1 0 2 w1 b\nend 1 0 2 w1 b\nstart 1 1 1 w1 b\nend 1 1 1 w1 b\n".into(),
        leftovers: Vec::new(),
    }
}

#[test]
fn the_judge_finds_each_kind_of_breach() {
    assert_eq!(judge(&sound_evidence()), [""; 0]);
    type Tamper = fn(&mut Evidence);
    let overlap: Tamper = |e| e.witness = "start 1 0 2 w1 b\nstart 1 1 1 w1 b\nend 1 0 2 w1 b\nend 1 1 1 w1 b\n".into();
    let cases: [(&str, Tamper); 20] = [
        ("did not end in one attempt", |e| e.accepted[0].1.kind = Kind::Gang(2)),
        ("has a gap", |e| drop(e.events.remove(1))),
        ("overbooked", |e| e.events[1]["cpus_allocated"] = json!(4.5)),
        ("overbooked", |e| e.events[1]["gpus"][0]["memory_allocated"] = json!(11u64 << 30)),
        ("admitted as [1, 2]", |e| e.events.push(json!({"seq": 7, "type": "job.submitted", "job": 2, "key": "k"}))),
        ("is not stored", |e| e.stored.clear()),
        ("finished 0 times", |e| drop(e.events.pop())),
        ("finished 2 times", |e| e.events.push(e.events[5].clone())),
        ("should have succeeded", |e| e.stored[0]["state"] = json!("failed")),
        ("has 2 final results", |e| e.events.push(e.events[4].clone())),
        ("has 0 final results", |e| drop(e.events.remove(4))),
        ("don't count up", |e| drop(e.events.remove(2))),
        ("without cause", |e| e.events[2]["reason"]["code"] = json!("exit_code")),
        ("ran attempt 1 twice", |e| e.witness += "start 1 1 1 w1 b\n"),
        ("unrecorded attempt 2", |e| e.witness += "start 1 1 2 w1 b\n"),
        ("never ran to its end", |e| e.witness = e.witness.replace("end 1 1 1 w1 b\n", "")),
        ("nobody submitted", |e| e.witness += "start 9 0 1 w1 b\n"),
        ("w1 was overused", overlap),
        ("b was overused", overlap),
        ("left behind", |e| e.leftovers.push("process 7".into())),
    ];
    for (breach, tamper) in cases {
        let mut evidence = sound_evidence();
        tamper(&mut evidence);
        let found = judge(&evidence);
        assert!(found.iter().any(|line| line.contains(breach)), "{breach:?} is not among {found:?}");
    }
}
