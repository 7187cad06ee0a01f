//! Who is told what, in which words, and when.
//!
//! A message holds only what anyone may read in the event log.

use fairq_common::config::{BUDGET, Channel, Config, GPU_WITHDRAWN, WORKER_LOST};
use fairq_common::reason::{Code, Privacy};
use fairq_common::spec::{JobSpec, Occasion};
use fairq_common::time::Millis;
use fairq_common::{Reason, Refusal, State, text};
use fairq_state::channels::{Digest, Note};
use fairq_state::fleet::FleetChange;
use fairq_state::jobs::Job;
use fairq_state::schedules::ScheduleRecord;

use crate::admission::invalid;
use crate::budgets::Budget;

/// A quiet channel's first note waits this long for others with the same cause.
pub const GATHER_MS: u64 = 1000;
const TRIES: u32 = 10;
const FIRST_PAUSE_MS: u64 = 5000;
const LONGEST_PAUSE_MS: u64 = 10 * 60_000;
const REASON_BYTES: usize = 300;

/// One message for one channel.
#[derive(Clone, Debug)]
pub struct Letter {
    pub channel: String,
    pub settings: Channel,
    pub subject: String,
    pub body: String,
}

pub(crate) fn check(config: &Config, spec: &JobSpec, user: &str) -> Result<(), Refusal> {
    let Some(name) = spec.notify.as_ref().map(|notify| &notify.channel) else { return Ok(()) };
    let is_open = |channel: &Channel| channel.users.0.is_empty() || config.lists_user(&channel.users.0, user);
    match config.channels.get(name) {
        Some(channel) if is_open(channel) => Ok(()),
        Some(_) => Err(Refusal::new("forbidden", format!("channel {name} is not open to {user}")).at("notify")),
        None => {
            let open =
                Vec::from_iter(config.channels.iter().filter(|(_, it)| is_open(it)).map(|(name, _)| name.as_str()));
            let hint = if open.is_empty() {
                "an administrator defines those in cluster.toml".into()
            } else {
                format!("use {}", open.join(", "))
            };
            Err(invalid(
                "notify",
                format!("notify names {name:?}, which is not a channel; {}", text::shorten(&hint, 500)),
            ))
        }
    }
}

/// The channel and the note for a job that has just started or ended, if it has asked for that.
pub fn of_job(job: &Job) -> Option<(&str, Note)> {
    let (notify, record, id) = (job.spec.notify.as_ref()?, &job.record, job.id);
    let is_failure =
        record.state == State::Failed || record.shown_reason().is_some_and(|it| it.is(Code::DependencyFailed));
    let applies = |occasion: &Occasion| match occasion {
        Occasion::Start => !record.state.is_final(),
        Occasion::Success => record.state == State::Succeeded,
        Occasion::Failure => record.state.is_final() && is_failure,
        Occasion::End => record.state.is_final(),
    };
    notify.on.iter().any(applies).then_some(())?;
    let (what, command) = match record.state {
        State::Succeeded => ("succeeded", format!("fairq status {id}")),
        State::Failed => ("failed", format!("fairq logs {id} --failed")),
        State::Cancelled => ("was cancelled", format!("fairq status {id}")),
        _ => ("started", format!("fairq logs {id} -f")),
    };
    let why =
        record.shown_reason().filter(|_| record.state.is_final()).map(|reason| match reason.is(Code::TasksFailed) {
            true => format!("{} of {} failed", record.counts().failed, text::count(record.counts.iter().sum(), "task")),
            false => public(reason),
        });
    let what = format!("job {id} {} of {} {what}", quoted(&record.name), quoted(&record.user));
    Some((&notify.channel, Note { user: record.user.clone(), job: Some(id), what, why, command }))
}

/// Likewise for a schedule that could not submit this job.
pub fn of_refused_firing<'a>(
    config: &Config,
    spec: &'a JobSpec,
    record: &ScheduleRecord,
    refusal: &Refusal,
) -> Option<(&'a str, Note)> {
    let ScheduleRecord { user, name, is_verified, .. } = record;
    check(config, spec, user).ok().filter(|()| *is_verified || !config.require_identity.0)?;
    let notify =
        spec.notify.as_ref().filter(|it| it.on.iter().any(|on| [Occasion::Failure, Occasion::End].contains(on)))?;
    let what = format!("schedule {} of {} submitted nothing", quoted(name), quoted(user));
    let why = Some(format!("its jobs were refused as {}", refusal.code));
    Some((&notify.channel, Note { user: user.into(), job: None, what, why, command: "fairq schedule list".into() }))
}

/// The word by which a channel's `on` asks for this change, and the note.
pub fn of_fleet(change: &FleetChange) -> Option<(&'static str, Note)> {
    let (word, what, reason) = match change {
        FleetChange::Lost(worker) => {
            (WORKER_LOST, format!("worker {} is lost", quoted(&worker.name)), worker.reason.as_ref())
        }
        FleetChange::Card { worker, index, fault: Some(fault), .. } => {
            (GPU_WITHDRAWN, format!("card {index} of worker {} is withdrawn", quoted(worker)), Some(fault))
        }
        _ => return None,
    };
    Some((word, Note { what, why: reason.map(public), command: "fairq workers".into(), ..Note::default() }))
}

/// The channels that are told of a budget which is low or spent, and the note. One with `users` hears only of theirs.
pub fn of_budget(config: &Config, budget: &Budget<'_>) -> (Vec<String>, Note) {
    let hears = |Channel { on, users, .. }: &Channel| {
        let is_theirs =
            if budget.is_of_a_group { users.contains(budget.owner) } else { config.lists_user(&users.0, budget.owner) };
        on.contains(BUDGET) && (users.0.is_empty() || is_theirs)
    };
    let channels = config.channels.iter().filter(|(_, channel)| hears(channel)).map(|(name, _)| name.clone());
    let what = format!("the budget of {} is {}", quoted(budget.owner), if budget.is_spent() { "spent" } else { "low" });
    let (user, why) = (budget.owner.into(), Some(public(&budget.reason())));
    (channels.collect(), Note { user, job: None, what, why, command: "fairq users".into() })
}

pub fn letter(config: &Config, channel: &str, digest: &Digest) -> Letter {
    let line = |note: &Note| {
        let link = config
            .dashboard_url
            .as_ref()
            .zip(note.job)
            .map(|(url, id)| format!(" or {}/jobs/{id}", url.0.trim_end_matches('/')));
        let why = note.why.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        format!("{}{why}. See `{}`{}", note.what, note.command, link.unwrap_or_default())
    };
    let mut lines = Vec::from_iter(digest.notes.iter().map(line));
    let whose = |user: &String| if user.is_empty() { "the cluster".into() } else { quoted(user) };
    lines.extend(digest.unlisted.iter().map(|(user, count)| format!("{count} more of {}", whose(user))));
    let others = digest.count - digest.notes.len() as u64 - digest.unlisted.values().sum::<u64>();
    lines.extend((others > 0).then(|| format!("{others} more of other users")));
    let cluster = config.name.as_ref().map_or("fairq", |name| &name.0);
    let subject = match &digest.notes[..] {
        [only] if digest.count == 1 => format!("{cluster}: {}", only.what),
        _ => format!("{cluster}: {} notifications", digest.count),
    };
    let body = if digest.count == 1 {
        format!("{cluster}: {}", lines[0])
    } else {
        format!("{subject}\n• {}", lines.join("\n• "))
    };
    Letter { channel: channel.into(), settings: config.channels[channel].clone(), subject, body }
}

/// After a try that was preceded by this many failed ones: whether the message is given up, and the pause.
pub fn after_try(channel: &Channel, failures: u32, has_failed: bool) -> (bool, Millis) {
    match has_failed && failures + 1 < TRIES {
        true => (false, (channel.interval_ms().min(FIRST_PAUSE_MS) << failures).min(LONGEST_PAUSE_MS)),
        false => (has_failed, channel.interval_ms()),
    }
}

/// Even a public reason may name a user or a worker.
fn public(reason: &Reason) -> String {
    quoted(&if reason.privacy() == Privacy::Public {
        text::shorten(&reason.message, REASON_BYTES)
    } else {
        reason.code.clone()
    })
}

/// Chat servers find no mention, link or markup in a code span, but for Slack's `<…>`.
fn quoted(text: &str) -> String {
    let safe = |c: char| match c {
        '`' => '\'',
        '<' => '‹',
        '>' => '›',
        c if c.is_control() => ' ',
        c => c,
    };
    format!("`{}`", String::from_iter(text.chars().map(safe)))
}
