//! `retry`: reopens a job for its failed and cancelled tasks, a page at a time.

use fairq_common::indices::Indices;
use fairq_common::request::Update;
use fairq_common::{JobId, Refusal};
use fairq_policy::{Sender, queues, reopening};
use fairq_state::timers::Timer;

use super::context::Context;
use super::{pairs, update, waiting};
use crate::command::Reopening;

/// If the next page is later than this, its leader has gone and the job may finish.
const PAGE_PATIENCE_MS: u64 = 10_000;

pub(super) fn take_page(
    context: &mut Context,
    id: JobId,
    tasks: Option<&Indices>,
    page: Reopening,
    sender: &Sender,
) -> Result<(), Refusal> {
    let Context { state, journal, recalled, .. } = context;
    let Reopening { stored, mut records, is_first, is_last, update } = page;
    // A deposed leader reads pages that its successor wrote, which need not fit its memory. Its commit is fenced,
    // so it only has to get that far.
    let mut stored = stored.filter(|job| job.record.state.is_final() && state.jobs.get(id).is_none());
    let job = state.jobs.get(id).or(stored.as_ref()).ok_or_else(|| Refusal::no_job(id))?;
    let mut settings = None;
    if is_first {
        sender.check_owner(&state.config, &job.record.user)?;
        settings = (update != Update::default()).then(|| queues::updated(state, job, &update)).transpose()?;
    }
    // A finished job is judged with its new settings, since its old queue may be gone.
    if let Some((job, settings)) = stored.as_mut().and_then(|job| Some((job, settings.take()?))) {
        job.take_settings(settings);
    }
    let job = stored.as_ref().unwrap_or_else(|| &state.jobs[id]);
    let positions = reopening::select(job, tasks)?;
    records.retain(|(position, _)| positions.contains(*position) && *position >= job.record.kept.from);
    let has_work = !records.is_empty() || !job.record.dropped.clone().remove_all(&positions).is_empty();
    reopening::check(state, recalled, job, is_first, has_work || !is_first || !is_last)?;
    if let Some(job) = stored {
        if !has_work {
            return Ok(());
        }
        state.jobs.reopen(job, state.now);
        state.schedules.note_job(id, &state.jobs[id].record);
        waiting::welcome(state, id);
        journal.announce_arrival("job.retried", &state.jobs[id]);
    }
    let next_page_by = (!is_last).then_some(state.now + PAGE_PATIENCE_MS);
    if let Some(at) = next_page_by {
        state.timers.set(at, Timer::Job(id));
    }
    let untried = state.jobs.unshelve(id, &positions, records, next_page_by);
    pairs::gate(state, recalled, id, untried);
    if let Some(settings) = settings {
        update::apply(context, id, settings);
    }
    Ok(())
}
