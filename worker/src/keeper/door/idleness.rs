//! Ends a terminal that has been forgotten. The main thread notes the use of cards, and the streams note input.

use std::sync::Arc;
use std::time::Duration;

use fairq_common::reason::Code;
use fairq_common::streams::console::Record;
use fairq_common::{Reason, units};
use tokio::sync::mpsc;

use super::{Task, lock};
use crate::clock::{self, ms};
use crate::container::inspect;
use crate::procs;

const NOTICE: Duration = ms(300_000);
/// Less than this part of a core is no work, so that a `top` that was left running keeps nothing alive.
const PART_OF_A_CORE: u64 = 20;

/// Never returns. Its warning goes to the terminal's `output`.
pub async fn watch(task: Arc<Task>, limit: Duration, output: mpsc::WeakSender<Record>) {
    let (pause, notice) = ((limit / 10).clamp(ms(200), ms(30_000)), NOTICE.min(limit / 2));
    let (mut cpu_before, mut is_warned, written) =
        (0, false, |time: Duration| units::duration(time.as_millis() as u64));
    task.note_use();
    loop {
        tokio::time::sleep(pause).await;
        let cpu_ms = match task.place.get().and_then(|place| place.container.as_ref()) {
            Some((settings, tokens)) => inspect::cpu_ms(settings, tokens).await,
            None => Some(procs::descendants(std::process::id() as i32).iter().map(|process| process.cpu_ms).sum()),
        };
        if cpu_ms.is_none_or(|now| {
            now.saturating_sub(std::mem::replace(&mut cpu_before, now)) * PART_OF_A_CORE > pause.as_millis() as u64
        }) {
            task.note_use();
        }
        let idle = clock::now().saturating_sub(*lock(&task.used_at));
        let was_warned = std::mem::replace(&mut is_warned, idle + notice >= limit);
        if is_warned && !was_warned {
            let warning = format!(
                "\r\n\x07fairq: this terminal is idle, and ends in {} unless you press a key\r\n",
                written(notice)
            );
            if let Some(output) = output.upgrade() {
                let _ = tokio::time::timeout(pause, output.send(Record::Bytes(warning.into()))).await;
            }
        } else if idle >= limit {
            let message =
                format!("its terminal had no input and did no work for {}, the queue's max_shell_idle", written(limit));
            let _ = task.failure.set(Reason::new(Code::ShellIdle, message));
        }
    }
}
