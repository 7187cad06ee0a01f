//! Workers, as Slurm's options and `sinfo` see them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use fairq_common::api::{answer, op};
use fairq_common::text;
use fairq_common::view::Worker;

use crate::session::Session;
use crate::slurm::getopt::Options;
use crate::slurm::hostlist;

pub struct Fleet {
    pub workers: Vec<Worker>,
    pub queues: BTreeMap<String, answer::Queue>,
}

impl Fleet {
    pub async fn read(session: &Session<'_>) -> Result<Self> {
        let client = session.client().await?;
        let (workers, listed) = tokio::try_join!(client.all(op::Workers::default()), client.call(&op::Queues {}))?;
        Ok(Self { workers, queues: listed.queues.into_iter().map(|queue| (queue.name.clone(), queue)).collect() })
    }

    pub fn is_in(&self, queue: &str, worker: &Worker) -> bool {
        self.queues.get(queue).is_none_or(|queue| {
            queue.hosts.is_empty()
                || queue.hosts.iter().chain(&queue.group_hosts).any(|it| text::matches(it, &worker.name))
        })
    }

    /// A job's `SLURM_JOB_NODELIST` may have addresses in place of names.
    pub fn named(&self, list: &str) -> Result<Vec<&Worker>, String> {
        let find = |name: String| {
            let by_address = || self.workers.iter().find(|worker| worker.address == name);
            self.workers
                .iter()
                .find(|worker| worker.name == name)
                .or_else(by_address)
                .ok_or(format!("has {name}, which is no worker"))
        };
        hostlist::expand(list)?.into_iter().map(find).collect()
    }

    /// The workers that the options leave, whatever their size.
    pub fn allowed(&self, options: &Options, queue: &str) -> Result<Vec<&Worker>> {
        let named = options.read("nodelist", |list| self.named(list))?.filter(|named| !named.is_empty());
        // A script may exclude a host that has gone since.
        let excluded = options.read("exclude", hostlist::expand)?.unwrap_or_default();
        let constraint = options.text("constraint").filter(|constraint| !constraint.is_empty());
        options.read("constraint", |text| match text.contains(['*', '[', '(']) {
            true => Err("has counts or brackets, and only & and | are taken".into()),
            false => Ok(()),
        })?;
        let has = |worker: &Worker| {
            let own = features(worker);
            let has_all =
                |all: &str| all.split(['&', ',']).all(|one| own.contains(&one.to_lowercase().replace('=', ":")));
            constraint.is_none_or(|constraint| constraint.split('|').any(has_all))
        };
        ensure!(constraint.is_none() || self.workers.iter().any(has), "Invalid feature specification");
        let is_allowed = |worker: &&Worker| {
            named.as_ref().is_none_or(|named| named.contains(worker))
                && !excluded.iter().any(|name| [&worker.name, &worker.address].contains(&name))
                && self.is_in(queue, worker)
                && has(worker)
        };
        Ok(self.workers.iter().filter(is_allowed).collect())
    }
}

fn features(worker: &Worker) -> BTreeSet<String> {
    let labels =
        worker.labels.iter().flat_map(|(name, value)| [name.clone(), value.clone(), format!("{name}:{value}")]);
    let words = worker.gpus.iter().flat_map(|card| card.model.split(|c: char| !c.is_alphanumeric())).map(Into::into);
    labels.chain(words).map(|feature| feature.to_lowercase()).collect()
}
