//! Changes to the configuration of a running cluster.

use std::collections::BTreeSet;

use fairq_common::config::{Config, Count};
use fairq_common::json::to_bytes;
use fairq_common::{Refusal, text, view};
use serde_json::json;

use crate::store::{Entry, Table, names};
use crate::workers::allocation::slot;
use crate::{Cluster, Sender};

impl Cluster {
    /// Replaces the whole configuration, or none of it.
    pub fn apply_config(&mut self, config: Config, dry_run: bool, sender: &Sender) -> Result<(), Refusal> {
        sender.check_admin(&self.config, "change the configuration")?;
        self.check_config(&config)?;
        if !dry_run {
            self.set_config(config);
        }
        Ok(())
    }

    /// Applies a scheduler's `--config` file if it differs from the last one applied, so that a
    /// restart doesn't undo what was changed live.
    pub fn apply_config_file(&mut self, config: Config) -> Result<bool, Refusal> {
        let fingerprint = Some(text::fingerprint(&to_bytes(&config)));
        if self.meta.config_file == fingerprint {
            return Ok(false);
        }
        self.check_config(&config)?;
        self.meta.config_file = fingerprint;
        self.set_config(config);
        Ok(true)
    }

    fn check_config(&self, config: &Config) -> Result<(), Refusal> {
        let jobs = self.tallies.iter().map(|(queue, tally)| (queue, tally.iter().sum::<u64>()));
        match jobs.into_iter().find(|(queue, jobs)| *jobs > 0 && !config.queues.contains_key(*queue)) {
            Some((queue, jobs)) => {
                let message = format!(
                    "queue {queue:?} still has {}; move or cancel them before removing it",
                    text::count(jobs, "unfinished job")
                );
                Err(Refusal::new("conflict", message).at(&format!("queues.{queue}")))
            }
            None => Ok(()),
        }
    }

    fn set_config(&mut self, config: Config) {
        self.changes.commit.put(Table::State, names::CONFIG.into(), to_bytes(&config));
        let old = std::mem::replace(&mut self.config, config);
        if old == self.config {
            return;
        }
        self.announce("config.updated", &json!({"config": self.public_config()}));
        let queues: BTreeSet<String> = old.queues.keys().chain(self.config.queues.keys()).cloned().collect();
        for name in
            queues.into_iter().filter(|name| old.queues.get(name) != self.config.queues.get(name)).collect::<Vec<_>>()
        {
            match self.public_config().queues.remove(&name) {
                Some(queue) => self.announce("queue.updated", &json!({"queue": name, "config": queue})),
                None => self.announce("queue.removed", &json!({"queue": name})),
            }
        }
        let resources = old.resources.keys().chain(self.config.resources.keys());
        self.changes
            .resources
            .extend(resources.filter(|name| old.resources.get(*name) != self.config.resources.get(*name)).cloned());
        self.enter_resource_totals(&old);
        self.accounts.reconfigure(&self.config);
        self.workers.roster += 1;
        self.backlog.shapes.values_mut().for_each(|waiting| waiting.is_blocked = false);
        self.backlog.stir();
        if old.worker_timeout != self.config.worker_timeout {
            self.hear_anew();
        }
    }

    /// The configuration without the values of variables, which events and snapshots leave out
    /// like every other environment.
    pub fn public_config(&self) -> Config {
        let mut config = self.config.clone();
        let defaults = config.queues.values_mut().flat_map(|queue| queue.defaults.env.values_mut());
        config.vars.values_mut().chain(defaults).for_each(|value| value.0 = "…".into());
        config
    }

    pub(crate) fn enter_resource_totals(&mut self, old: &Config) {
        let gone = old.resources.keys().filter(|name| !self.config.resources.contains_key(*name)).map(|name| (name, 0));
        let totals = gone.chain(self.config.resources.iter().map(|(name, total)| (name, total.0)));
        self.changes
            .commit
            .ledger
            .extend(totals.map(|(name, total)| Entry::Capacity { slot: slot::shared(name), total }));
    }

    /// A cluster-wide resource.
    pub(crate) fn resource(&self, name: &str) -> Option<view::Resource> {
        let total = self.config.resources.get(name)?.0;
        Some(view::Resource { total, allocated: self.shared.get(name).copied().unwrap_or(0) })
    }

    /// Sets a total of the cluster, or of one worker. Lowering it stops nothing.
    pub fn set_resource(
        &mut self,
        name: &str,
        total: u64,
        worker: Option<&str>,
        sender: &Sender,
    ) -> Result<view::Resource, Refusal> {
        sender.check_admin(&self.config, "change resources")?;
        match worker {
            Some(_) if self.config.resources.contains_key(name) => {
                Err(Refusal::new("conflict", format!("{name} is counted across the cluster; leave out worker"))
                    .at("worker"))
            }
            Some(worker) => self.set_worker_resource(worker, name, total),
            None => {
                let owner = self.workers.iter().find(|(_, worker)| worker.total_of(name).is_some());
                if let Some((_, owner)) = owner.filter(|_| !self.config.resources.contains_key(name)) {
                    let message =
                        format!("{name} is counted on each worker, such as {}; say on which", owner.record.name);
                    return Err(Refusal::new("conflict", message).at("worker"));
                }
                let mut config = self.config.clone();
                config.resources.insert(name.into(), Count(total));
                self.set_config(config);
                Ok(self.resource(name).unwrap_or_default())
            }
        }
    }

    pub fn pause_queue(&mut self, name: &str, on: bool, sender: &Sender) -> Result<(), Refusal> {
        sender.check_admin(&self.config, "pause and resume queues")?;
        self.queue(name)?;
        let mut config = self.config.clone();
        config.queues.entry(name.into()).and_modify(|queue| queue.paused.0 = on);
        self.set_config(config);
        Ok(())
    }
}
