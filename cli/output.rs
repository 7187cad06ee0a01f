//! Writing to a terminal or a pipe. `println!` would panic when a pipe closes.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::Mutex;

use anyhow::{Context, Result};
use fairq_common::reason::Code;
use fairq_common::{Counts, Job, Reason, Task, Timestamp, units};
use serde::Serialize;

/// Whoever read our stdout has gone, as `head` does.
#[derive(Debug)]
pub struct ClosedPipe;

impl ClosedPipe {
    /// The code that a shell shows for a process that SIGPIPE has ended.
    pub const EXIT_CODE: u8 = 141;
}

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stdout was closed")
    }
}

impl std::error::Error for ClosedPipe {}

pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        other => other.context("can't write to stdout"),
    }
}

pub fn print_line(line: impl Display) -> Result<()> {
    print_bytes(format!("{line}\n").as_bytes())
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(serde_json::to_string(value)?)
}

pub fn eprint_bytes(bytes: &[u8]) {
    io::stderr().write_all(bytes).ok();
}

/// A message of our own, on stderr. It may quote other people's text.
pub fn note(message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(escape).collect();
    eprint_bytes(format!("fairq: {}\n", lines.join("\n  ")).as_bytes());
}

/// For what each job of a list would say again.
pub fn note_once(message: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().is_ok_and(|mut said| said.insert(message.to_string())) {
        note(message);
    }
}

/// Each kind of hint of a job's first tasks, once. Those that the worker also wrote to stderr are left out
/// if that `was_shown`.
pub fn note_hints(job: &Job, was_shown: bool) {
    let is_in_stderr =
        |task: &Task, hint: &Reason| task.stderr_tail.as_ref().is_some_and(|tail| tail.contains(&hint.message));
    let is_of_the_worker =
        |hint: &Reason| [Code::CwdMissing, Code::Replaced, Code::ScriptCopy].iter().any(|code| hint.is(*code));
    let is_of_size =
        |hint: &Reason| [Code::Cpus, Code::Memory, Code::Gpus, Code::GpuMemory].iter().any(|code| hint.is(*code));
    for (task, hint) in first_hints(job) {
        if !(is_of_size(hint) || was_shown && (is_of_the_worker(hint) || is_in_stderr(task, hint))) {
            let place = if task_count(job) == Some(1) { String::new() } else { format!(", task {}", task.index) };
            note(format_args!("job {}{place}: {hint}", job.id));
        }
    }
}

/// The first hint of each kind among the job's first tasks.
pub fn first_hints(job: &Job) -> impl Iterator<Item = (&Task, &Reason)> {
    let mut seen = BTreeSet::new();
    job.tasks
        .iter()
        .flat_map(|task| task.hints.iter().map(move |hint| (task, hint)))
        .filter(move |(_, hint)| seen.insert(&hint.code))
}

/// Spells out the characters that would move the cursor or reorder a line.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => escaped.extend(c.escape_unicode()),
            _ if c.is_control() => escaped.extend(c.escape_default()),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// `job 17 failed: it exited with code 3`.
pub fn job_line(job: &Job) -> String {
    let verb = if job.state.is_final() && job.state != fairq_common::State::Cancelled { "" } else { "is " };
    let reason = job.reason.as_ref().map(|reason| escape(&reason.message));
    let reason = reason.map_or(String::new(), |reason| match reason.strip_prefix(&format!("{} ", job.state)) {
        // "is cancelled on request", and not "is cancelled: cancelled on request".
        Some(rest) => format!(" {rest}"),
        None => format!(": {reason}"),
    });
    format!("job {} {verb}{}{reason}", job.id, job.state)
}

pub fn ended(counts: &Counts) -> u64 {
    counts.succeeded + counts.failed + counts.cancelled
}

/// How many tasks a job has, unless they are without end.
pub fn task_count(job: &Job) -> Option<u64> {
    (!job.endless).then(|| job.counts.pending + job.counts.running + ended(&job.counts))
}

/// Writes a time in this machine's time zone.
pub fn local_time(Timestamp(ms): Timestamp) -> String {
    let time = jiff::Timestamp::from_millisecond(ms.cast_signed()).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// A message of the scheduler's, with its times in this machine's time zone like those beside it.
pub fn with_local_times(message: impl ToString) -> String {
    const LENGTH: usize = "1970-01-01T00:00:00.000Z".len();
    let local = |word: &str| Some(local_time(word.get(..LENGTH)?.parse().ok()?) + &word[LENGTH..]);
    Vec::from_iter(message.to_string().split(' ').map(|word| local(word).unwrap_or_else(|| word.into()))).join(" ")
}

/// Writes the time from a start until its end, or until now.
pub fn elapsed(start: Option<Timestamp>, end: Option<Timestamp>) -> Option<String> {
    let end = end.map_or_else(|| jiff::Timestamp::now().as_millisecond().cast_unsigned(), |end| end.0);
    start.map(|start| units::duration(end.saturating_sub(start.0)))
}

pub fn seconds(seconds: f64) -> String {
    units::duration((seconds * 1000.0).round() as u64)
}

/// Writes a number with two decimals at most, or three if it is less than a tenth.
pub fn number(value: f64) -> String {
    let scale = if value.abs() < 0.1 { 1000.0 } else { 100.0 };
    // Adding zero turns -0 into 0.
    ((value * scale).round() / scale + 0.0).to_string()
}

/// `3 running, 1 failed`, leaving out what there is none of.
pub fn tally(counts: impl IntoIterator<Item = (u64, impl Display)>) -> String {
    let parts: Vec<_> = counts.into_iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("{n} {what}")).collect();
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

#[test]
fn terminal_escapes_become_text() {
    assert_eq!(escape("é\x1b[2J\n\u{202e}\u{9b}"), r"é\u{1b}[2J\n\u{202e}\u{9b}");
}
