//! Answers that come from memory.

use std::collections::BTreeMap;

use fairq_common::config::{Config, Queue};
use fairq_common::json::to_bytes;
use fairq_common::view::{self, WorkerState};
use fairq_common::{JobId, State, limits, units};
use serde::Serialize;

use crate::Cluster;
use crate::policy::fair_share::{Account, CARD, Standings};
use crate::workers::Worker;

#[derive(Debug, Serialize)]
pub struct QueueView {
    pub name: String,
    #[serde(flatten)]
    pub config: Queue,
    pub pending_jobs: u64,
    pub running_jobs: u64,
}

/// One page of a snapshot. Only the first has the configuration, the resources and the workers.
#[derive(Debug, Default, Serialize)]
pub struct Snapshot {
    /// The first page's, on every page. Later pages may already show later events.
    pub seq: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<Config>,
    pub resources: BTreeMap<String, view::Resource>,
    pub workers: Vec<view::Worker>,
    pub jobs: Vec<view::Job>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

impl Cluster {
    pub fn summary(&self) -> view::Summary {
        let mut summary = view::Summary {
            name: self.config.name.as_ref().map(|name| name.0.clone()),
            resources: self.resources(),
            ignored_reports: self.ignored_reports,
            ..view::Summary::default()
        };
        let unfinished = (0..3).map(|slot| self.tallies.values().map(|tally| tally[slot]).sum());
        summary.jobs = State::NAMED.iter().map(|(_, state)| *state).zip(unfinished.chain(self.meta.finished)).collect();
        let (mut total, mut free, mut in_use) = (0, 0, 0);
        for (_, worker) in self.workers.iter() {
            *match worker.state().0 {
                WorkerState::Ready => &mut summary.workers.ready,
                WorkerState::Draining => &mut summary.workers.draining,
                WorkerState::Lost => &mut summary.workers.lost,
            } += 1;
            if worker.is_lost() {
                continue;
            }
            let (offer, used, is_ready) = (&worker.record.offer, &worker.used, worker.is_ready());
            (total, in_use) = (total + offer.cpus, in_use + used.cpus);
            free += if is_ready { offer.cpus.saturating_sub(used.cpus) } else { 0 };
            for percent in worker.readings.iter().flatten().filter_map(|reading| reading.utilization) {
                *summary.gpus.busy.get_or_insert(0.0) += f64::from(percent) / 100.0;
            }
            for (at, card) in offer.cards.iter().enumerate() {
                summary.gpus.total += 1;
                summary.gpus.fake += u64::from(card.fake);
                let (is_booked, is_withdrawn, has_outsider) =
                    (used.booked(at) > 0, worker.fault(card).is_some(), worker.outside(card) > 0);
                summary.gpus.in_use += u64::from(is_booked);
                summary.gpus.withdrawn += u64::from(is_withdrawn);
                summary.gpus.outside += u64::from(has_outsider);
                // A brief pause is not stored, so it doesn't show.
                summary.gpus.free += u64::from(is_ready && !is_booked && !is_withdrawn && !has_outsider);
            }
        }
        summary.cpus =
            view::CoreCounts { total: units::cores(total), free: units::cores(free), in_use: units::cores(in_use) };
        summary
    }

    fn resources(&self) -> BTreeMap<String, view::Resource> {
        self.config.resources.keys().filter_map(|name| Some((name.clone(), self.resource(name)?))).collect()
    }

    /// With their cards' readings. By name, from the first after `after`.
    pub fn workers<'a>(&'a self, after: Option<&'a str>) -> impl Iterator<Item = view::Worker> + 'a {
        self.workers
            .by_name()
            .filter(move |worker| after.is_none_or(|after| worker.record.name.as_str() > after))
            .map(|worker| self.with_readings(worker))
    }

    /// Everyone who has usage, work or a place in the configuration, in order of who is next.
    pub fn users(&mut self) -> Vec<view::User> {
        let config = &self.config;
        let named = config.users.keys().chain(config.user_groups.values().flat_map(|group| &group.members.0));
        named.for_each(|name| _ = self.accounts.id(name, config));
        let (accounts, mut standings) = (&self.accounts, Standings::new(self));
        let mut ranked: Vec<_> =
            accounts.iter().map(|(id, account)| (standings.score(accounts, id), account)).collect();
        ranked.sort_by(|(a, x), (b, y)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)).then(x.name.cmp(&y.name)));
        let loners = accounts.iter().filter(|(_, account)| account.group.is_none()).map(|(_, account)| account.weight);
        let all: f64 = loners.chain(accounts.groups.iter().map(|group| group.weight)).sum();
        let members: Vec<f64> =
            accounts.groups.iter().map(|group| group.members.iter().map(|id| accounts[*id].weight).sum()).collect();
        let user = |account: &Account| view::User {
            name: account.name.clone(),
            group: account.group.map(|at| accounts.groups[at].name.clone()),
            usage: account.usage(self.now, config.half_life.0),
            weight: account.weight,
            share: account.weight / all * account.group.map_or(1.0, |at| accounts.groups[at].weight / members[at]),
            gpus: account.held.gpus as f64 / CARD as f64,
            cpus: units::cores(account.held.cpus),
            pending_jobs: account.jobs[0],
            running_jobs: account.jobs[1],
        };
        ranked.into_iter().map(|(_, account)| user(account)).collect()
    }

    pub fn queues(&self) -> Vec<QueueView> {
        let view = |(name, config): (String, Queue)| {
            let [pending_jobs, starting, running] = self.tallies.get(&name).copied().unwrap_or_default();
            QueueView { name, config, pending_jobs, running_jobs: starting + running }
        };
        self.public_config().queues.into_iter().map(view).collect()
    }

    /// Fills in why the pending ones among these jobs wait.
    pub fn explain(&self, jobs: &mut [view::Job]) {
        let mut surveys = Default::default();
        for view in jobs.iter_mut().filter(|view| view.state == State::Pending) {
            if let Some(job) = self.job(view.id).filter(|job| job.record.state == State::Pending) {
                *view = self.explained(job, &mut surveys);
            }
        }
    }

    /// `after` is the `seq` of the first page and the last job of the page before.
    pub fn snapshot(&self, after: Option<(u64, JobId)>, limit: usize) -> Snapshot {
        let mut page = match after {
            Some((seq, _)) => Snapshot { seq, ..Snapshot::default() },
            None => Snapshot {
                seq: self.meta.seq,
                config: Some(self.public_config()),
                resources: self.resources(),
                workers: self.workers.by_name().map(Worker::view).collect(),
                ..Snapshot::default()
            },
        };
        let (mut last, mut bytes) = (after.map_or(0, |(_, job)| job), to_bytes(&page).len());
        for (id, job) in self.jobs.range(last + 1..) {
            if page.jobs.len() == limit || bytes > limits::PAGE_BYTES {
                page.next = Some(format!("{}:{last}", page.seq));
                break;
            }
            let record = &job.record;
            bytes += 500 + record.name.len() + record.user.len() + record.key.as_ref().map_or(0, String::len);
            page.jobs.push(record.view(*id));
            last = *id;
        }
        page
    }
}
