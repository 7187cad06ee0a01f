//! What administrators change: the configuration, resources, drains and reservations.

use std::collections::BTreeSet;

use fairq_common::config::{Config, Count};
use fairq_common::json::to_bytes;
use fairq_common::{Refusal, text};
use fairq_journal::store::{Entry, Table, names};
use fairq_policy::{Sender, queues};
use fairq_query::public_config;
use fairq_state::stored::slot;
use fairq_state::timers::Timer;
use serde_json::json;

use super::context::Context;
use super::{calendar, membership};
use crate::command::AdminChange;

pub(super) fn administer(context: &mut Context, sender: &Sender, change: AdminChange) -> Result<(), Refusal> {
    let state = &context.state;
    match change {
        AdminChange::ApplyConfig { config, dry_run } => {
            sender.check_admin(&state.config, "change the configuration")?;
            queues::check_config(state, &config)?;
            if !dry_run {
                replace(context, *config);
            }
        }
        AdminChange::Drain { worker, drain } => {
            sender.check_admin(&state.config, "drain and resume workers")?;
            let id = fairq_policy::membership::named(&state.fleet, &worker)?;
            match drain {
                Some(drain) => calendar::drain(context, id, drain)?,
                None => context.change_fleet(|fleet| fleet.resume(id)),
            }
        }
        AdminChange::Reserve { name, wish } => {
            sender.check_admin(&state.config, "add and remove reservations")?;
            calendar::reserve(context, name, wish)?;
        }
        AdminChange::RemoveWorker(worker) => {
            sender.check_admin(&state.config, "remove workers")?;
            let id = fairq_policy::membership::removable(&state.fleet, &worker)?;
            context.change_fleet(|fleet| fleet.remove(id));
        }
        AdminChange::Pause { queue, on } => {
            sender.check_admin(&state.config, "pause and resume queues")?;
            queues::named(&state.config, &queue)?;
            let mut config = state.config.clone();
            config.queues.entry(queue).and_modify(|queue| queue.paused.0 = on);
            replace(context, config);
        }
        AdminChange::SetResource { name, total, worker } => {
            sender.check_admin(&state.config, "change resources")?;
            if let Some(id) = fairq_policy::membership::counter_of(state, &name, worker.as_deref())? {
                context.change_fleet(|fleet| fleet.set_total(id, &name, total));
            } else {
                let mut config = state.config.clone();
                config.resources.insert(name, Count(total));
                replace(context, config);
            }
        }
    }
    Ok(())
}

/// False if this file is the last one that was applied.
pub(super) fn apply_file(context: &mut Context, config: Config) -> Result<bool, Refusal> {
    let fingerprint = text::fingerprint(&to_bytes(&config));
    if context.journal.meta().config_file.as_ref() == Some(&fingerprint) {
        return Ok(false);
    }
    queues::check_config(&context.state, &config)?;
    context.journal.note_config_file(fingerprint);
    replace(context, config);
    Ok(true)
}

/// Puts a configuration in force without announcing it, and gives the old one.
pub(crate) fn install(Context { state, journal, vars, .. }: &mut Context, config: Config) -> Config {
    let old = std::mem::replace(&mut state.config, config);
    let config = &state.config;
    *vars = config.vars.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect();
    let gone = old.resources.keys().filter(|name| !config.resources.contains_key(*name)).map(|name| (name, 0));
    for (name, total) in gone.chain(config.resources.iter().map(|(name, total)| (name, total.0))) {
        journal.enter(Entry::Capacity { slot: slot::shared(name), total });
    }
    state.accounts.reconfigure(config);
    state.fleet.invalidate();
    state.backlog.unblock_all();
    state.timers.set(state.now, Timer::Calendar);
    old
}

fn replace(context: &mut Context, config: Config) {
    context.journal.commit().put(Table::State, names::CONFIG.into(), to_bytes(&config));
    if config == context.state.config {
        return;
    }
    let old = install(context, config);
    let state = &mut context.state;
    for (name, _) in
        state.config.channels.iter().filter(|(name, new)| old.channels.get(*name).is_some_and(|old| old != *new))
    {
        state.channels.hasten(name);
    }
    if !old.channels.is_empty() {
        state.timers.set(state.now, Timer::Channels);
    }
    let (new, journal) = (&context.state.config, &mut context.journal);
    let public = public_config(new);
    journal.announce("config.updated", &json!({"config": public}));
    let queues: BTreeSet<&String> = old.queues.keys().chain(new.queues.keys()).collect();
    for name in queues.into_iter().filter(|name| old.queues.get(*name) != new.queues.get(*name)) {
        match public.queues.get(name) {
            Some(queue) => journal.announce("queue.updated", &json!({"queue": name, "config": queue})),
            None => journal.announce("queue.removed", &json!({"queue": name})),
        }
    }
    for name in old
        .resources
        .keys()
        .chain(new.resources.keys())
        .filter(|name| old.resources.get(*name) != new.resources.get(*name))
    {
        journal.note_resource(name);
    }
    if old.worker_timeout != new.worker_timeout {
        membership::hear_anew(context);
    }
}
