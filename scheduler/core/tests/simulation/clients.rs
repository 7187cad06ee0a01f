//! People who submit jobs and change their minds. In the calm they only lift their holds and drains, and
//! cancel what would never end.

use std::collections::BTreeSet;

use fairq_common::JobId;
use fairq_common::config::Config;
use fairq_common::indices::Indices;
use fairq_common::request::Update;
use fairq_common::time::Millis;
use fairq_core::jobs::JobRecord;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::leader::Schedulers;
use crate::world::{Env, WORKER_TIMEOUT_MS};

const USERS: [&str; 3] = ["ann", "bob", "cy"];
const QUEUES: [&str; 2] = ["default", "urgent"];

#[derive(Clone, Debug)]
pub enum Request {
    /// The body of the message.
    Submit(String),
    Cancel(JobId, Option<Indices>),
    Retry(JobId, Option<Indices>),
    Update(JobId, Update),
    Drain(String, bool),
    /// With the hosts and the command.
    Exec(JobId, Vec<String>, String),
}

pub struct Clients {
    next: Millis,
    calm_at: Millis,
    workers: Vec<String>,
    drained: BTreeSet<String>,
    /// In the order of their ids.
    jobs: Vec<Value>,
    /// The job of the last request.
    topic: JobId,
}

/// Some clusters preempt, and some keep little history.
pub fn config(random: &mut Rng) -> Config {
    let preempts = if random.bool() { r#", preempts = ["default"]"# } else { "" };
    let history = ["", "", r#"retention = "3s""#, r#"history_size = "16KiB""#][random.usize(..4)];
    let text = format!(
        r#"{history}
worker_timeout = "{WORKER_TIMEOUT_MS}ms"
endless_results_size = "8KiB"
resources = {{ licence = 2 }}
users = {{ ann = {{ weight = 2 }}, bob = {{ max_gpus = 2 }} }}
queues = {{ default = {{ min_run_time = "200ms" }}, urgent = {{ rank = 1, policy = "priority"{preempts} }} }}
"#
    );
    Config::parse(text.as_bytes()).unwrap()
}

impl Clients {
    pub fn new(now: Millis, calm_at: Millis, workers: Vec<String>) -> Self {
        Self { next: now, calm_at, workers, drained: BTreeSet::new(), jobs: Vec::new(), topic: 1 }
    }

    pub fn submitted(&self) -> usize {
        self.jobs.len()
    }

    pub fn next_step(&self) -> Millis {
        self.next.min(self.calm_at)
    }

    pub fn step(&mut self, schedulers: &mut Schedulers, env: &mut Env) {
        if env.now >= self.calm_at {
            (self.next, self.calm_at) = (env.now + 1000, env.now + 1000);
            let resumes = std::mem::take(&mut self.drained).into_iter().map(|worker| Request::Drain(worker, false));
            let update = Update { hold: Some(false), ..Update::default() };
            let held = env.witness.jobs_where(|record| record.hold && !record.state.is_final());
            let releases = held.into_iter().map(|job| Request::Update(job, update.clone()));
            let endless = env.witness.jobs_where(|record| record.endless && !record.state.is_final());
            let cancels = endless.into_iter().map(|job| Request::Cancel(job, None));
            return resumes.chain(releases).chain(cancels).for_each(|request| schedulers.ask(request, env));
        }
        self.next = env.now + env.random.u64(..1500) / [1, 1, 10, 100][env.random.usize(..4)];
        let request = self.request(env);
        schedulers.ask(request, env);
    }

    fn request(&mut self, env: &mut Env) -> Request {
        let kind = env.random.u32(..24);
        // Requests about one job come in bursts, so that they meet each other on their way.
        if env.one_in(2) {
            let has_failures = |record: &JobRecord| record.counts().failed + record.counts().cancelled > 0;
            let is_placed = |record: &JobRecord| record.counts().running > 0;
            let jobs = match kind {
                _ if env.one_in(4) => env.witness.jobs_where(|_| true),
                3..7 => env.witness.jobs_where(has_failures),
                _ => env.witness.jobs_where(is_placed),
            };
            self.topic = env.random.choice(jobs).unwrap_or(self.topic);
        }
        let (job, random) = (self.topic, &mut env.random);
        let first = random.u64(..12);
        let tasks = format!("{first}-{}:{}", first + random.u64(..40), random.u64(1..4));
        let tasks = random.bool().then(|| tasks.parse().unwrap());
        match kind {
            0..3 => Request::Cancel(job, tasks),
            3..7 => Request::Retry(job, tasks),
            7..11 => {
                let update = Update {
                    priority: random.bool().then(|| random.i32(-2..3)),
                    queue: random.bool().then(|| QUEUES[random.usize(..2)].into()),
                    time_limit_ms: random.bool().then(|| random.bool().then(|| random.u64(1..4000))),
                    hold: (random.u32(..4) == 0).then(|| random.bool()),
                    cpus: (random.u32(..4) == 0).then(|| random.u64(1..=2) * 500),
                    ..Update::default()
                };
                Request::Update(job, update)
            }
            11 => {
                let worker = random.choice(&self.workers).unwrap().clone();
                let on = !self.drained.remove(&worker) && self.drained.insert(worker.clone());
                Request::Drain(worker, on)
            }
            12 if self.jobs.get(job as usize - 1).is_some_and(|job| job["key"].is_string())
                && !env.witness.has_expired(job) =>
            {
                Request::Submit(self.jobs[job as usize - 1].to_string())
            }
            20.. => {
                let hosts = (0..random.usize(1..3)).map(|_| random.choice(&self.workers).unwrap().clone()).collect();
                Request::Exec(job, hosts, random.choice(["short 10", "long 10", "endless 0"]).unwrap().into())
            }
            13 => Request::Submit(json!([self.new_job(env), self.new_job(env)]).to_string()),
            _ => Request::Submit(self.new_job(env).to_string()),
        }
    }

    /// Its command says how its tasks behave: see `keeper.rs`. It fits the first machine.
    fn new_job(&mut self, env: &mut Env) -> Value {
        let (name, user) = (format!("job-{}", self.jobs.len() + 1), USERS[env.random.usize(..3)]);
        let is_endless = env.one_in(30);
        let (command, array) = match env.random.u32(..8) {
            _ if is_endless => ("mixed", Some("0-".into())),
            0 => ("short", None),
            1..4 => ("long", None),
            4 => ("long", Some(format!("3-{}:3", env.random.u64(3..12)))),
            5 => ("mixed", Some(format!("0-{}", env.random.u64(..30)))),
            _ => ("short", Some(format!("0-{}", env.random.u64(..60)))),
        };
        let failures = [0, 0, 0, 10, 50][env.random.usize(..5)];
        let mut job = json!({"name": name, "user": user, "command": format!("{command} {failures}"), "grace": "400ms"});
        array.into_iter().for_each(|array| job["array"] = array.into());
        let random = &mut env.random;
        let stored = (1..).zip(&self.jobs).filter(|(id, _)| !env.witness.has_expired(*id)).map(|(_, job)| job);
        let earlier = stored.filter(|job| job["user"] == user && job["key"].is_string()).last();
        let options = [
            ("key", 75, json!(name)),
            ("after", 20, json!(earlier.map(|job| [&job["key"]]))),
            ("cpus", 30, json!(f64::from(random.u32(1..5)) / 2.0)),
            ("memory", 30, json!(format!("{}GiB", random.u32(1..7)))),
            ("gpus", 15, json!(random.u32(1..3))),
            ("gpu_memory", 15, json!(format!("{}GiB", random.u32(4..12)))),
            ("resources", 10, json!({"licence": 1})),
            ("resources", 10, json!({"disk": 1})),
            ("queue", 20, json!(QUEUES[1])),
            ("max_parallel", 15, json!(random.u32(1..3))),
            ("max_failures", 15, json!(random.u32(1..3))),
            ("retries", 40, json!(random.u32(1..3))),
            ("max_lost", 20, json!(random.u32(..2))),
            ("time_limit", 10, json!(format!("{}ms", random.u32(100..3000)))),
            ("not_before", 10, json!(format!("{}ms", random.u32(..3000)))),
        ];
        for (field, percent, value) in options {
            if random.u32(..100) < percent && !value.is_null() {
                job[field] = value;
            }
        }
        if is_endless {
            job["max_parallel"] = random.u32(1..3).into();
        }
        if job["array"].is_null() && random.u32(..3) == 0 {
            self.make_gang(&mut job, random);
        }
        self.jobs.push(job.clone());
        job
    }

    /// Like tasks fit every machine, and unlike members fit the first one together.
    fn make_gang(&self, job: &mut Value, random: &mut Rng) {
        let fields = job.as_object_mut().unwrap();
        fields.retain(|field, _| {
            !["gpus", "gpu_memory", "resources", "max_parallel", "max_failures"].contains(&field.as_str())
        });
        if random.bool() {
            job["nodes"] = random.usize(1..=self.workers.len()).into();
            return;
        }
        job["cpus"] = json!(0.125);
        job["memory"] = json!("512MiB");
        job["gang"] = json!([
            {"name": "ps", "service": true, "command": "endless 0", "resources": {"licence": 1}},
            {"name": "trainer", "replicas": random.u32(1..3), "gpus": random.u32(..2)},
            {"name": "judge", "command": "mixed 10", "hosts": [random.choice(&self.workers)]},
            {"name": "helper", "command": "short 5", "replicas": random.u32(1..9)},
        ]);
    }
}
