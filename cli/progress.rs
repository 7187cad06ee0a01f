//! What a person sees on stderr while waiting for a job.

use std::time::{Duration, Instant};

use anyhow::Result;
use fairq_common::api::{Raw, answer};
use fairq_common::{Job, JobId, State};
use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use crate::output::{ended, job_line, note, seconds, task_count};
use crate::session::Session;

const BAR_PERIOD: Duration = Duration::from_millis(250);
const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// A job that starts sooner isn't said to be waiting.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

/// A bar for a job of several tasks, on a terminal only, and a line whenever it waits for a new reason.
pub struct Progress {
    bar: ProgressBar,
}

impl Progress {
    pub fn new() -> Self {
        Self { bar: ProgressBar::no_length().with_style(style("")) }
    }

    /// Shows progress until the job is final, and gives the answer to `wait`.
    pub async fn wait(&self, session: &Session<'_>, id: JobId) -> Result<Raw<answer::Status>> {
        Ok(self.during(session, id, session.wait(id)).await?)
    }

    /// Shows the job's progress until `end` comes, which also tells of any error.
    pub async fn during<T>(&self, session: &Session<'_>, id: JobId, end: impl Future<Output = T>) -> T {
        let watch = async {
            self.watch(session, id).await;
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            result = end => result,
            never = watch => never,
        };
        self.bar.finish_and_clear();
        result
    }

    /// Takes the bar out of the way of other output.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }

    async fn watch(&self, session: &Session<'_>, id: JobId) {
        let (start, mut said, mut has_bar) = (Instant::now(), None, false);
        while let Ok(job) = session.status(id).await {
            let reason = Some(job.reason.as_ref().map(|reason| reason.code.clone()));
            if job.state == State::Pending && start.elapsed() >= NOTABLE_WAIT && said != reason {
                self.suspend(|| note(job_line(&job)));
                said = reason;
            }
            if task_count(&job) != Some(1) && !self.bar.is_hidden() {
                self.draw(&job, !has_bar);
                has_bar = true;
            }
            tokio::time::sleep(if has_bar { BAR_PERIOD } else { QUIET_PERIOD }).await;
        }
    }

    fn draw(&self, job: &Job, is_first: bool) {
        self.bar.set_position(ended(&job.counts));
        if is_first {
            // What ended before we looked says nothing of the rate.
            self.bar.reset_eta();
            self.bar.set_length(task_count(job).unwrap_or(u64::MAX));
            self.bar.set_style(style(match job.endless {
                true => "{spinner} {human_pos} done, {pace}{msg}",
                false => "{bar:16.cyan} {human_pos}/{human_len}, {pace}{wide_msg}",
            }));
        }
        self.bar.set_message(format!("{} running, {} failed", job.counts.running, job.counts.failed));
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are ours").with_key("pace", pace)
}

/// The rate and the time left, once a task has ended.
fn pace(state: &ProgressState, out: &mut dyn std::fmt::Write) {
    let per_second = state.per_sec();
    if per_second > 0.0 {
        let (rate, unit) = if per_second < 1.0 { (per_second * 60.0, "min") } else { (per_second, "s") };
        write!(out, "{rate:.*}/{unit}, ", usize::from(rate < 100.0)).ok();
        if state.len() != Some(u64::MAX) {
            write!(out, "{} left, ", seconds(state.eta().as_secs_f64().ceil())).ok();
        }
    }
}
