//! Schedules: what their owners do to them, and their firings. A firing's jobs and the schedule's next time are
//! stored in one commit, so no takeover repeats or loses one.

use fairq_common::Refusal;
use fairq_common::request::ScheduleChange;
use fairq_common::time::Millis;
use fairq_journal::store::{Table, key_field};
use fairq_policy::{Sender, notifications, scheduling};
use fairq_state::schedules::{Firing, ScheduleRecord};

use super::context::Context;
use super::{admit, notify};
use crate::command::Message;

/// Others' work shares the turn.
const FIRINGS_PER_TURN: usize = 32;
const BYTES_PER_TURN: usize = 64 << 10;

pub(super) fn change(
    context: &mut Context,
    sender: &Sender,
    user: Option<&str>,
    name: String,
    change: ScheduleChange,
) -> Result<(), Refusal> {
    let state = &mut context.state;
    let user = sender.user(&state.config, user)?.to_owned();
    let key = key_field(&user, &name);
    if let ScheduleChange::Add { cron, timezone, overlap, jobs } = change {
        let record = ScheduleRecord { user, name, cron, timezone, overlap, ..ScheduleRecord::default() };
        let schedule = scheduling::accept(state, record, jobs)?;
        context.journal.commit().put(Table::ScheduledJobs, key, schedule.jobs.text().into());
        state.schedules.put(schedule);
        return Ok(());
    }
    let missing = || Refusal::new("not_found", format!("{user} has no schedule named {name:?}")).at("name");
    let (record, now) = (&state.schedules.get(&key).ok_or_else(missing)?.record, state.now);
    match change {
        ScheduleChange::Pause(true) => state.schedules.set_next(&key, None),
        ScheduleChange::Pause(false) if record.next_at.is_none() => {
            let next = scheduling::next_after(record, now, now)?;
            state.schedules.set_next(&key, Some(next));
        }
        ScheduleChange::Remove => state.schedules.remove(&key),
        ScheduleChange::Run => match scheduling::overlapped(state, record) {
            Some(id) => {
                return Err(Refusal::new(
                    "conflict",
                    format!("job {id} of its last firing has not ended, and its overlap is skip"),
                ));
            }
            None => submit(context, &key, now)?,
        },
        ScheduleChange::Pause(false) | ScheduleChange::Add { .. } => {}
    }
    Ok(())
}

/// Moves the first schedules that are due on to their next times, and gives them with the times that they had.
pub(crate) fn take_due(Context { state, .. }: &mut Context) -> Vec<(String, Millis)> {
    let (mut due, mut bytes) = (Vec::new(), 0);
    while due.len() < FIRINGS_PER_TURN
        && bytes < BYTES_PER_TURN
        && let Some((at, key)) = state.schedules.first_due().filter(|(at, _)| *at <= state.now)
        && let Some(schedule) = state.schedules.get(key)
    {
        let (key, next) = (key.to_owned(), scheduling::next_after(&schedule.record, at, state.now).ok());
        bytes += schedule.jobs.text().len();
        state.schedules.set_next(&key, next);
        due.push((key, at));
    }
    due
}

pub(super) fn fire(context: &mut Context, key: &str, at: Millis) {
    let Some(schedule) = context.state.schedules.get(key) else { return };
    if scheduling::overlapped(&context.state, &schedule.record).is_some() {
        return context.state.schedules.note_skip(key);
    }
    let Err(refusal) = submit(context, key, at) else { return };
    let state = &mut context.state;
    if let Some(schedule) = state.schedules.get(key)
        && let Ok((submission, _)) = scheduling::submission(schedule)
        && let Some((channel, note)) = submission
            .jobs
            .iter()
            .find_map(|(spec, _)| notifications::of_refused_firing(&state.config, spec, &schedule.record, &refusal))
    {
        notify::add(state, channel, note);
    }
    state.schedules.note_firing(key, Firing { at, refused: Some(refusal.code), ..Firing::default() });
}

fn submit(context: &mut Context, key: &str, at: Millis) -> Result<(), Refusal> {
    let Some(schedule) = context.state.schedules.get(key) else { return Ok(()) };
    scheduling::check_owner(&context.state, &schedule.record)?;
    let ((submission, sender), name) = (scheduling::submission(schedule)?, schedule.record.name.clone());
    let ids = admit::submit(context, submission, &sender, Message::default(), Some(&name))?.ids;
    let (first, last) = (ids[0], ids[ids.len() - 1]);
    let open = std::iter::once(first..last + 1).collect();
    context.state.schedules.note_firing(key, Firing { at, jobs: Some([first, last]), open, ..Firing::default() });
    Ok(())
}
