//! The only layer that changes the state. It asks the policy what to do, tells the state's owners, and tells the
//! journal what must be stored and sent.
//!
//! Each module uses only those above it in this list:
//!
//! 1. `notify`, `pairs`, `secret`, which take only the state, and `context`: what the others work on
//! 2. `attempt`: what becomes of a task when an attempt ends
//! 3. `allocation`: booking, steering and releasing
//! 4. `calendar`, `cancel`, `card_use`, `exec`, `health`, `history`, `update`, `waiting`
//! 5. `gang`, `reports`, `admit`, `retry`
//! 6. `membership`, `schedule`, `settle`, `start`
//! 7. `configure`, `control`

mod admit;
pub(crate) mod allocation;
mod attempt;
mod calendar;
mod cancel;
mod card_use;
pub(crate) mod configure;
mod context;
mod control;
mod exec;
mod gang;
mod health;
mod history;
pub(crate) mod membership;
mod notify;
mod pairs;
mod reports;
mod retry;
pub(crate) mod schedule;
mod secret;
mod settle;
mod start;
mod update;
pub(crate) mod waiting;

use fairq_common::protocol::Order;
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{Reason, Refusal};
use fairq_state::timers::Timer;

pub(crate) use self::context::Context;
use self::context::{MINUTE_MS, STEPS_PER_TURN};
pub(crate) use self::settle::settle;
pub(crate) use self::start::plan;
use crate::command::{Applied, Command};

pub(crate) fn apply(context: &mut Context, command: Command) -> Result<Applied, Refusal> {
    match command {
        Command::Submit { submission, sender, message } => {
            return admit::submit(context, submission, &sender, message, None).map(Applied::Admitted);
        }
        Command::Job { id, sender, change } => return control::change_job(context, id, &sender, change),
        Command::ApplyConfigFile(config) => return configure::apply_file(context, *config).map(Applied::done_if),
        Command::Expire(oldest) => return Ok(Applied::done_if(history::expire(context, oldest))),
        Command::Admin { sender, change } => configure::administer(context, &sender, change)?,
        Command::Schedule { sender, user, name, change } => {
            schedule::change(context, &sender, user.as_deref(), name, change)?
        }
        Command::Secret { sender, user, name, sealed } => {
            sender.user(&context.state.config, Some(&user))?;
            secret::change(&mut context.state, user, name, sealed)?
        }
        Command::Equip(facilities) => context.state.facilities = facilities,
        Command::Fire { key, due_at } => schedule::fire(context, &key, due_at),
        Command::Sent { channel, error } => notify::note_try(&mut context.state, &channel, error),
        Command::Reject { sender, error, body } => admit::reject(context, sender, error, &body),
        Command::Recall(recalled) => {
            context.recalled.keys.extend(recalled.keys);
            context.recalled.jobs.extend(recalled.jobs);
        }
        Command::Hear { message, login } => membership::hear(context, *message, &login),
        Command::Listened(ms) => membership::listened(context, ms),
        Command::HearAnew => membership::hear_anew(context),
        Command::ChargeHolders => history::charge_holders(context),
        Command::MeasureStore { used, most } => history::measure_store(context, used, most),
        Command::KeepBooks => keep_books(context),
    }
    Ok(Applied::Done)
}

/// Answers a command that has made several leaders fail.
pub(crate) fn refuse(context: &mut Context, command: &Command) -> Refusal {
    if let Command::Hear { message, .. } = command {
        let reason = Reason::new(
            Code::SetAside,
            "its messages made the scheduler fail several times; the scheduler's log has the details",
        );
        context.journal.order(message.incarnation.id, Order::Refuse(reason));
    }
    Refusal::new(
        "internal",
        "this message made the scheduler fail several times, so it is set aside; the scheduler's log has the details",
    )
}

/// Sets the time, and follows the timers that are due. True if the books should be kept.
pub(crate) fn advance(context: &mut Context, now: Millis) -> bool {
    let now = context.state.now.max(now);
    context.state.now = now;
    context.journal.set_time(now);
    let mut is_minute = false;
    for _ in 0..STEPS_PER_TURN {
        match context.state.timers.take_due(now) {
            Some(Timer::Job(id)) => context.state.jobs.touch(id),
            Some(Timer::BackedOff(id, position)) => context.state.jobs.end_back_off(id, position, now),
            Some(Timer::Worker(id)) => context.change_fleet(|fleet| fleet.end_rests(id, now)),
            Some(Timer::Plan) => context.state.backlog.request_plan(),
            Some(Timer::Calendar) => calendar::follow(context),
            Some(Timer::Channels) => notify::send_due(&mut context.state, &mut context.journal),
            Some(Timer::Minute) => {
                is_minute = true;
                context.state.timers.set(now + MINUTE_MS, Timer::Minute);
                context.suspects.forgive_old(now, context.journal.commit());
            }
            None => break,
        }
    }
    is_minute
}

fn keep_books(context: &mut Context) {
    history::charge_holders(context);
    card_use::enter(context, None);
    calendar::keep_books(context);
    membership::forget_long_lost(context);
    history::forget_dormant_users(context);
    context.receipts.prune(context.state.now, &mut context.journal);
    context.journal.note_time();
}
