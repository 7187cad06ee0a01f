//! What the owner of a task that has ended should know.

use fairq_common::protocol::Outcome;
use fairq_common::reason::Code;
use fairq_common::spec::TaskSpec;
use fairq_common::{Reason, State, units, view};

use crate::sizing;

/// What dash says of a line that is meant for bash.
const NOT_BASH: [&str; 7] = [
    ": source: not found",
    ": [[: not found",
    ": declare: not found",
    ": Bad substitution",
    ": Illegal option -o pipefail",
    ": Syntax error: \"(\" unexpected",
    ": Syntax error: redirection unexpected",
];

pub(super) fn of(job: &view::Job, spec: &TaskSpec, task: &view::Task, outcome: &Outcome) -> Vec<Reason> {
    let mut hints = outcome.notes.clone();
    if task.stderr_tail.as_ref().is_some_and(|tail| NOT_BASH.iter().any(|complaint| tail.contains(complaint))) {
        let message = "sh failed at a line that is meant for bash; use `bash -c`, or start the script with #!/bin/bash";
        hints.push(Reason::new(Code::NotBash, message));
    }
    let reason = task.reason.as_ref().filter(|_| task.state == State::Failed && !task.exec);
    if reason.is_some_and(|reason| reason.is(Code::TimeLimit)) && outcome.started.is_some() && outcome.stdout.size == 0
    {
        let message =
            "if it had printed anything, that was still in its buffer; `stdbuf -oL PROGRAM` passes on each line";
        hints.push(Reason::new(Code::Buffered, message));
    }
    let flag = reason.and_then(|reason| larger_limit(job, spec, reason, outcome));
    hints.extend(
        flag.map(|flag| Reason::new(Code::Retry, format!("to run it again with more: fairq retry {} {flag}", job.id))),
    );
    if task.state == State::Succeeded && !task.exec {
        hints.extend(sizing::hints(&spec.demand, outcome));
    }
    hints
}

/// The flag that doubles the limit at which a task failed.
fn larger_limit(job: &view::Job, spec: &TaskSpec, reason: &Reason, outcome: &Outcome) -> Option<String> {
    let more = |limit: u64, peak: Option<u64>| {
        let bytes = (2 * limit).max(peak.unwrap_or(0) / 4 * 5);
        units::exact_size(bytes.next_multiple_of(if bytes > 2 * units::GIB { units::GIB } else { 1 << 20 }))
    };
    match Code::named(&reason.code)? {
        Code::OutOfMemory => Some(format!("--memory {}", more(spec.demand.memory?, outcome.peak_memory))),
        Code::GpuOutOfMemory => Some(format!(
            "--gpu-memory {}",
            more(spec.demand.gpu_memory?, outcome.cards.as_ref().and_then(|cards| cards.peak))
        )),
        Code::TimeLimit => {
            Some(format!("--time-limit {}", units::exact_duration((job.time_limit? * 2000.0) as u64).replace(' ', "")))
        }
        _ => None,
    }
}
