//! `logs --failed`: why a job's tasks failed, with equal failures shown once.

use std::collections::HashMap;

use anyhow::Result;
use fairq_common::logs::{Reader, Stream};
use fairq_common::ranges::Ranges;
use fairq_common::reason::Code;
use fairq_common::{Job, Reason, State, Task, limits, text};
use serde_json::json;

use crate::follow::last_lines;
use crate::output::{job_line, note, note_hints, print_bytes, print_json, print_line};
use crate::paging::each_task;
use crate::session::Session;
use crate::table::optional;

/// Failures of further kinds are only counted.
const KINDS_KEPT: usize = 1000;
const KINDS_SHOWN: usize = 20;
const RANGES_SHOWN: usize = 10;

/// Tasks that failed for one reason, and whose output ends alike.
struct Group {
    first: Task,
    stream: Stream,
    indices: Ranges,
    count: u64,
}

/// Without a `stream` it shows stderr, or stdout for a task that wrote nothing there.
pub async fn print(job: &Job, stream: Option<Stream>, lines: usize, session: &Session<'_>) -> Result<()> {
    let (mut groups, mut total) = (HashMap::<_, Group>::new(), 0);
    let add = |task: Task| {
        let stream = stream.unwrap_or(if task.stderr_tail.is_some() { Stream::Stderr } else { Stream::Stdout });
        // These reasons have each task's own figure.
        let is_of_memory = |reason: &&Reason| reason.is(Code::OutOfMemory) || reason.is(Code::GpuOutOfMemory);
        let kind = task
            .reason
            .as_ref()
            .filter(is_of_memory)
            .map_or_else(|| optional(task.reason.as_ref()), |it| it.code.clone());
        let key = (kind, end_of(stored_tail(&task, stream), lines).to_owned());
        total += 1;
        if groups.len() < KINDS_KEPT || groups.contains_key(&key) {
            let index = task.index;
            let group =
                groups.entry(key).or_insert(Group { first: task, stream, indices: Ranges::default(), count: 0 });
            group.count += 1;
            if group.indices.pieces() <= RANGES_SHOWN {
                group.indices.insert(index..index + 1);
            }
        }
        Ok(())
    };
    each_task(session, job, Some(State::Failed), add).await?;
    if total == 0 {
        note(format_args!("no task has failed; {}", job_line(job)));
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| (std::cmp::Reverse(group.count), group.first.index));
    for (at, group) in groups.iter().take(KINDS_SHOWN).enumerate() {
        let (Group { first, count, .. }, end) = (group, group.end(job, lines, session).await?);
        total -= count;
        if session.wants_json() {
            let text = String::from_utf8_lossy(&end);
            print_json(
                &json!({"count": count, "tasks": group.tasks(), "reason": first.reason, "input": first.input, "text": text}),
            )?;
            continue;
        }
        let tasks =
            if *count == 1 { format!("task {}", first.index) } else { format!("{count} tasks ({})", group.tasks()) };
        let heading = format!("==> {tasks}: {}", optional(first.reason.as_ref()));
        print_line(format_args!("{}{}", if at > 0 { "\n" } else { "" }, crate::output::escape(&heading)))?;
        if let Some(input) = &first.input {
            print_line(format_args!("==> input of task {}: {}", first.index, text::shorten(input.text(), 200)))?;
        }
        print_bytes(&end)?;
        print_bytes(if end.last().is_some_and(|last| *last != b'\n') { b"\n" } else { b"" })?;
    }
    if total > 0 {
        note(format_args!(
            "{} failed in other ways; `fairq tasks {} --state failed` lists all",
            text::count(total, "task"),
            job.id
        ));
    }
    note_hints(job, true);
    Ok(())
}

impl Group {
    fn tasks(&self) -> String {
        let range = |range: std::ops::Range<u64>| match range.end - range.start {
            1 => range.start.to_string(),
            _ => format!("{}-{}", range.start, range.end - 1),
        };
        let more = if self.indices.pieces() > RANGES_SHOWN { ",…" } else { "" };
        Vec::from_iter(self.indices.iter().take(RANGES_SHOWN).map(range)).join(",") + more
    }

    /// The worker is asked only if the end that is stored with the result has too few lines.
    async fn end(&self, job: &Job, lines: usize, session: &Session<'_>) -> Result<Vec<u8>> {
        let stored = stored_tail(&self.first, self.stream);
        let end = end_of(stored, lines);
        if end.len() < stored.len() || stored.len() < limits::TAIL_BYTES {
            return Ok(end.into());
        }
        last_lines(&mut Reader::new(session.client().await?, job.id, Some(self.first.index), self.stream), lines).await
    }
}

fn stored_tail(task: &Task, stream: Stream) -> &str {
    if stream == Stream::Stdout { &task.stdout_tail } else { &task.stderr_tail }.as_deref().unwrap_or_default()
}

fn end_of(text: &str, lines: usize) -> &str {
    &text[crate::follow::start_of_last(text.as_bytes(), lines)..]
}
