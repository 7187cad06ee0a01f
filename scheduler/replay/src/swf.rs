//! The Standard Workload Format of the Parallel Workloads Archive.
//!
//! The machine is one worker with `MaxProcs` cores. A job without a positive run time, requested
//! time or size, or larger than the machine, is dropped, and a run is cut at its requested time.

use std::str::FromStr;
use std::sync::Arc;

use fairq_common::config::Config;
use fairq_common::protocol::Offer;
use fairq_common::spec::{Demand, JobSpec, Program, TaskSpec};
use fairq_common::units::{CORE, GIB};
use fairq_common::{limits, text};

use crate::{Arrival, Stage, Visit, input};

#[derive(Debug, PartialEq)]
pub struct Trace {
    pub processors: u64,
    pub jobs: Vec<Job>,
    pub dropped: u64,
}

#[derive(Debug, PartialEq)]
pub struct Job {
    pub number: i64,
    pub user: String,
    pub submit_ms: u64,
    pub run_ms: u64,
    pub limit_ms: u64,
    pub cpus: u64,
}

/// What the submit times of a trace are multiplied by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoadFactor(f64);

impl FromStr for LoadFactor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let factor = text.trim().parse().ok().filter(|factor| (0.01..=10.0).contains(factor));
        factor.map(Self).ok_or_else(|| {
            "it multiplies the submit times, and must be a number from 0.01 to 10; 0.85 makes the machine busier".into()
        })
    }
}

impl Trace {
    /// `processors` overrides the header's.
    pub fn parse(bytes: &[u8], processors: Option<u64>) -> Result<Self, String> {
        let text = input::text_of(bytes)?;
        let header = |name: &str| {
            let fields = text.lines().filter_map(|line| line.trim().strip_prefix(';')?.split_once(':'));
            fields
                .filter(|(key, _)| key.trim().eq_ignore_ascii_case(name))
                .find_map(|(_, value)| value.split_whitespace().next()?.parse().ok())
        };
        let processors = processors.or_else(|| header("MaxProcs")).or_else(|| header("MaxNodes"));
        let processors = processors.filter(|count| (1..=limits::CPUS).contains(count)).ok_or_else(|| {
            format!(
                "it has no header line such as `; MaxProcs: 128` with 1 to {}; add one, or give --cpus",
                limits::CPUS
            )
        })?;
        let mut trace = Self { processors, jobs: Vec::new(), dropped: 0 };
        for (number, line) in (1..).zip(text.lines()) {
            let fields: Vec<&str> = line.split(';').next().unwrap_or_default().split_whitespace().collect();
            if !fields.is_empty() {
                match job(&fields)
                    .map_err(|cause| format!("line {number}: {cause}"))?
                    .filter(|job| job.cpus <= processors)
                {
                    Some(job) => trace.jobs.push(job),
                    None => trace.dropped += 1,
                }
            }
        }
        if trace.jobs.is_empty() {
            return Err(format!(
                "it has no job to replay ({} dropped for lack of a run time, requested time or size that fits)",
                trace.dropped
            ));
        }
        Ok(trace)
    }

    /// Multiplies the submit times by `factor`, and rounds them down to whole seconds. Below 1, the same jobs arrive
    /// in less time.
    pub fn scale_arrivals(&mut self, factor: LoadFactor) {
        for job in &mut self.jobs {
            job.submit_ms = (job.submit_ms as f64 / 1000.0 * factor.0).floor() as u64 * 1000;
        }
    }

    /// The trace's one worker, which is named `machine`.
    pub fn stage(&self, config: Config) -> Result<Stage, String> {
        let mut stage = Stage::new(config, 0);
        stage.add_worker("machine", Offer { cpus: self.processors * CORE, memory: GIB, ..Offer::default() })?;
        Ok(stage)
    }

    /// What became of each job. Without `limits`, the scheduler is not told the requested times.
    pub fn replay(&self, mut stage: Stage, limits: bool) -> Vec<Visit> {
        let arrival = |job: &Job| {
            let demand = Demand { cpus: Some(job.cpus * CORE), ..Demand::default() };
            let task = Arc::new(TaskSpec { program: Program::Shell("job".into()), demand, ..TaskSpec::default() });
            let spec = JobSpec {
                task,
                user: Some(job.user.clone()),
                time_limit_ms: limits.then_some(job.limit_ms),
                ..JobSpec::default()
            };
            Arrival { at: job.submit_ms, spec, run_ms: vec![job.run_ms] }
        };
        stage.play(&self.jobs.iter().map(arrival).collect::<Vec<_>>())
    }
}

fn job(fields: &[&str]) -> Result<Option<Job>, String> {
    if fields.len() < 12 {
        return Err(format!("it has {}, and a job needs at least 12", text::count(fields.len() as u64, "field")));
    }
    let field = |number: usize, name: &str| {
        let value = fields[number - 1].trim_matches('"').parse::<f64>().ok().filter(|value| value.abs() < 1e11);
        value.ok_or_else(|| {
            format!("field {number}, the {name}, is {:?}, which is not a number", text::excerpt(fields[number - 1]))
        })
    };
    let ms = |seconds: f64| (seconds * 1000.0).round() as u64;
    let (submit, run, limit) = (field(2, "submit time")?, ms(field(4, "run time")?), ms(field(9, "requested time")?));
    let (allocated, requested) = (field(5, "allocated processors")?, field(8, "requested processors")?);
    let cpus = if requested > 0.0 { requested } else { allocated }.ceil() as u64;
    let (number, user) = (field(1, "job number")? as i64, field(12, "user")?.to_string());
    let job = Job { number, user, submit_ms: ms(submit), run_ms: run.min(limit), limit_ms: limit, cpus };
    Ok(Some(job).filter(|job| job.run_ms > 0 && job.cpus > 0 && submit >= 0.0))
}
