//! People who submit jobs and change their minds. In the calm they only lift their holds, drains and budgets,
//! and cancel what would never end.

use std::collections::BTreeSet;

use fairq_common::config::Config;
use fairq_common::indices::Indices;
use fairq_common::request::{Drain, Length, ScheduleChange, Update, Wish};
use fairq_common::time::{Millis, When};
use fairq_common::view::Overlap;
use fairq_common::{JobId, Json};
use fairq_core::jobs::JobRecord;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::leader::Schedulers;
use crate::world::{Env, WORKER_TIMEOUT_MS};

const USERS: [&str; 3] = ["ann", "bob", "cy"];
pub const PERIOD_MS: u64 = 1000;
const CONDITIONS: [&str; 5] = ["success", "success", "failure", "end", "start"];
const QUEUES: [&str; 2] = ["default", "urgent"];

#[derive(Clone, Debug)]
pub enum Request {
    /// The body of the message.
    Submit(String),
    Cancel(JobId, Option<Indices>),
    Retry(JobId, Option<Indices>),
    Update(JobId, Update),
    Drain(String, Option<Drain>),
    Reserve(String, Option<Wish>),
    /// Applies the configuration as it now is.
    Configure,
    Requeue(JobId),
    /// A change to the one schedule.
    Schedule(ScheduleChange),
    /// With the hosts and the command.
    Exec(JobId, Vec<String>, String),
}

pub struct Clients {
    next: Millis,
    calm_at: Millis,
    workers: Vec<String>,
    drained: BTreeSet<String>,
    /// In the order of their submission, which their names tell.
    jobs: Vec<Value>,
    /// The job of the last request.
    topic: JobId,
    has_schedule: bool,
}

/// Some clusters preempt, some keep little history, and some have a budget of a few seconds of a card.
pub fn config(random: &mut Rng) -> Config {
    let preempts = if random.bool() { r#", preempts = ["default"]"# } else { "" };
    let history = ["", "", r#"retention = "3s""#, r#"history_size = "16KiB""#][random.usize(..4)];
    let budget = if random.bool() { r#""*" = { gpu_hours = "0.0005/day" }, "# } else { "" };
    let text = format!(
        r#"{history}
worker_timeout = "{WORKER_TIMEOUT_MS}ms"
endless_results_size = "8KiB"
resources = {{ licence = 2 }}
users = {{ {budget}ann = {{ weight = 2 }}, bob = {{ max_gpus = 2 }} }}
queues = {{ default = {{ min_run_time = "200ms" }}, urgent = {{ rank = 1, policy = "priority"{preempts} }} }}
"#
    );
    Config::parse(text.as_bytes()).unwrap()
}

impl Clients {
    pub fn new(now: Millis, calm_at: Millis, workers: Vec<String>) -> Self {
        Self { next: now, calm_at, workers, drained: BTreeSet::new(), jobs: Vec::new(), topic: 1, has_schedule: false }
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
            let resumes = std::mem::take(&mut self.drained).into_iter().map(|worker| Request::Drain(worker, None));
            let lifting = env.config.users.remove("*").map(|_| Request::Configure);
            let update = Update { hold: Some(false), ..Update::default() };
            let held = env.witness.jobs_where(|record| record.hold && !record.state.is_final());
            let releases = held.into_iter().map(|job| Request::Update(job, update.clone()));
            let endless = env.witness.jobs_where(|record| record.endless && !record.state.is_final());
            let cancels = endless.into_iter().map(|job| Request::Cancel(job, None));
            let removal = std::mem::take(&mut self.has_schedule).then_some(Request::Schedule(ScheduleChange::Remove));
            return resumes
                .chain(lifting)
                .chain(removal)
                .chain(releases)
                .chain(cancels)
                .for_each(|request| schedulers.ask(request, env));
        }
        self.next = env.now + env.random.u64(..1500) / [1, 1, 10, 100][env.random.usize(..4)];
        let request = self.request(env);
        schedulers.ask(request, env);
    }

    fn request(&mut self, env: &mut Env) -> Request {
        let kind = env.random.u32(..31);
        // Requests about one job come in bursts, so that they meet each other on their way.
        if env.one_in(2) {
            let has_failures = |record: &JobRecord| record.counts().failed + record.counts().cancelled > 0;
            let is_placed = |record: &JobRecord| record.counts().running > 0;
            let jobs = match kind {
                _ if env.one_in(4) => env.witness.jobs_where(|_| true),
                3..5 => env.witness.jobs_where(has_failures),
                5..7 => {
                    let ended = env.witness.jobs_where(|record| has_failures(record) && record.state.is_final());
                    ended.into_iter().filter(|job| !env.witness.is_single_or_array(*job)).collect()
                }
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
                    // A gang with more cores might fit nowhere.
                    cpus: (random.u32(..4) == 0 && env.witness.is_single_or_array(job))
                        .then(|| random.u64(1..=2) * 500),
                    ..Update::default()
                };
                Request::Update(job, update)
            }
            11 => {
                let worker = random.choice(&self.workers).unwrap().clone();
                let on = !self.drained.remove(&worker) && self.drained.insert(worker.clone());
                Request::Drain(
                    worker,
                    on.then(|| Drain { at: random.bool().then(|| When::DelayMs(random.u64(..4000))), reason: None }),
                )
            }
            12 if let Some(repeat) =
                self.jobs.iter().find(|it| it["key"].is_string() && env.witness.id_of(&it["name"]) == Some(job))
                && !env.witness.has_expired(job)
                && repeat["after"][0]["name"].is_null() =>
            {
                Request::Submit(repeat.to_string())
            }
            24 => Request::Requeue(job),
            25 if self.has_schedule && random.bool() => Request::Schedule(ScheduleChange::Pause(random.bool())),
            25 => {
                self.has_schedule = true;
                let jobs = json!([{"name": "tick", "command": "mixed 20"}, {"command": "short 0", "after": {"name": "tick", "on": "end"}}]);
                let (cron, timezone) = (format!("@every {PERIOD_MS}ms"), "UTC".into());
                let overlap = if random.bool() { Overlap::Skip } else { Overlap::Allow };
                Request::Schedule(ScheduleChange::Add { cron, timezone, overlap, jobs: Json::of(&jobs) })
            }
            28..31 => {
                let user = random.choice(USERS).unwrap();
                let (from, length) = (When::DelayMs(random.u64(..2500)), Length::Ms(random.u64(300..5000)));
                let (gpus, hosts) = match random.u32(..3) {
                    0 => (None, vec![random.choice(&self.workers).unwrap().clone()]),
                    gpus => (Some(gpus), Vec::new()),
                };
                let wish = Wish { users: vec![user.into()], from, length, gpus, gpu_model: None, hosts };
                Request::Reserve(format!("for-{user}"), (random.u32(..8) > 0).then_some(wish))
            }
            26.. => Request::Submit(self.new_pipeline(env).to_string()),
            20..24 => {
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
        let stored = self
            .jobs
            .iter()
            .filter(|job| !env.witness.id_of(&job["name"]).is_some_and(|id| env.witness.has_expired(id)));
        let earlier = stored.rev().find(|job| job["user"] == user && job["key"].is_string());
        let options = [
            ("key", 75, json!(name)),
            ("after", 20, json!(earlier.map(|job| [json!({"job": job["key"], "on": random.choice(CONDITIONS)})]))),
            ("cpus", 30, json!(f64::from(random.u32(1..5)) / 2.0)),
            ("memory", 30, json!(format!("{}GiB", random.u32(1..7)))),
            ("gpus", 15, json!(random.u32(1..3))),
            ("gpu_memory", 15, json!(format!("{}GiB", random.u32(4..12)))),
            ("resources", 10, json!({"licence": 1})),
            ("resources", 10, json!({"disk": 1})),
            ("queue", 20, json!(QUEUES[1])),
            ("reservation", 40, json!(format!("for-{user}"))),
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
        if job["time_limit"].is_string() && random.bool() {
            (job["on_time_limit"], job["max_requeues"]) = (json!("requeue"), json!(random.u32(..4)));
        }
        if let Some(earlier) =
            earlier.filter(|it| it["array"].as_str().is_some_and(|array| array != "0-") && random.bool() && !is_endless)
        {
            (job["array"], job["after"]) = (earlier["array"].clone(), json!([{"job": earlier["key"], "on": "each"}]));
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

    /// Three arrays, of which the first waits task by task for the others, and the last perhaps for the second.
    fn new_pipeline(&mut self, env: &mut Env) -> Value {
        let (first, array) = (self.jobs.len() + 1, format!("0-{}", env.random.u32(..20)));
        let each = |at: usize| json!({"name": format!("job-{}", first + at), "on": "each"});
        for (at, after) in
            [vec![each(1), each(2)], vec![], Vec::from_iter(env.one_in(2).then(|| each(1)))].into_iter().enumerate()
        {
            let (name, command) = (format!("job-{}", first + at), format!("mixed {}", env.random.u32(..30)));
            self.jobs.push(json!({"name": name, "user": "cy", "command": command, "array": array, "after": after, "grace": "400ms"}));
        }
        json!(self.jobs[first - 1..])
    }

    /// Like tasks fit every machine, and unlike members fit the first one together.
    fn make_gang(&self, job: &mut Value, random: &mut Rng) {
        let fields = job.as_object_mut().unwrap();
        fields.retain(|field, _| {
            !["gpus", "gpu_memory", "resources", "max_parallel", "max_failures"].contains(&field.as_str())
        });
        if random.bool() {
            let (label, racked) = (random.choice(["same", "near"]).unwrap(), random.bool());
            let least = random.usize(1..=self.workers.len().div_ceil(if racked && label == "same" { 2 } else { 1 }));
            job["nodes"] = if random.bool() { json!(least) } else { json!(format!("{least}-4")) };
            if racked {
                job[label] = json!("rack");
            }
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
