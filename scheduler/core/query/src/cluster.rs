//! The cluster as a whole: its summary, workers, users, queues and snapshots.

use std::collections::BTreeMap;

use fairq_common::config::{Config, Queue};
use fairq_common::json::to_bytes;
use fairq_common::protocol::{Owner, Reading};
use fairq_common::request::Page;
use fairq_common::view::{self, WorkerState};
use fairq_common::{Refusal, State, limits, units};
use fairq_policy::fair_share::Standings;
use fairq_state::accounts::{Account, CARD};
use fairq_state::fleet::Worker;
use serde::Serialize;

use crate::Query;

/// Programs for release 1, which served this many, look for workers only on a snapshot's first page.
const FIRST_WORKERS: usize = 1000;

#[derive(Debug, Serialize)]
pub struct QueueView {
    pub name: String,
    #[serde(flatten)]
    pub config: Queue,
    pub pending_jobs: u64,
    pub running_jobs: u64,
}

/// One page of a snapshot. Only the first has the configuration and the resources.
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

/// The configuration without the values of variables, which events and snapshots leave out like every
/// other environment.
pub fn public_config(config: &Config) -> Config {
    let mut config = config.clone();
    let defaults = config.queues.values_mut().flat_map(|queue| queue.defaults.env.values_mut());
    config.vars.values_mut().chain(defaults).for_each(|value| value.0 = "…".into());
    // Readers of release 1 know none of these, and a channel's addresses are secret.
    (config.channels, config.dashboard_url) = Default::default();
    config.user_groups.values_mut().for_each(|group| group.gpu_hours = None);
    for user in config.users.values_mut() {
        (user.gpu_hours, user.max_gpus) = (None, user.max_gpus.filter(|limit| limit.0.is_some()));
    }
    config
}

impl<'a> Query<'a> {
    pub fn summary(&self) -> view::Summary {
        let state = self.state;
        let mut summary = view::Summary {
            name: state.config.name.as_ref().map(|name| name.0.clone()),
            resources: self.resources(),
            ignored_reports: self.counters.ignored_reports,
            ..view::Summary::default()
        };
        let unfinished = (0..3).map(|slot| state.jobs.by_queue().values().map(|tally| tally[slot]).sum());
        summary.jobs =
            State::NAMED.iter().map(|(_, state)| *state).zip(unfinished.chain(state.jobs.totals().finished)).collect();
        let (mut total, mut free, mut in_use) = (0, 0, 0);
        for worker in state.fleet.by_name() {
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

    /// The workers with their cards' readings, by name from the first after `after`.
    pub fn workers(self, after: Option<&'a str>) -> impl Iterator<Item = view::Worker> + 'a {
        let workers = self
            .state
            .fleet
            .by_name()
            .filter(move |worker| after.is_none_or(|after| worker.record.name.as_str() > after));
        workers.map(move |worker| {
            let mut view = worker.view();
            for (card, reading) in view.gpus.iter_mut().zip(&worker.readings) {
                card.reading = reading.as_ref().map(|reading| self.reading(reading, &card.uuid));
            }
            view
        })
    }

    /// One worker, without its cards' readings.
    pub fn worker(&self, name: &str) -> Option<view::Worker> {
        self.state.fleet.find(name).filter(|worker| !worker.has_left()).map(Worker::view)
    }

    /// A resource of the cluster, or of one worker.
    pub fn resource(&self, name: &str, worker: Option<&str>) -> Option<view::Resource> {
        match worker {
            Some(worker) => self.state.fleet.find(worker)?.resources().remove(name),
            None => self.state.resource(name),
        }
    }

    /// Everyone who has usage, work or a place in the configuration, in order of who is next.
    pub fn users(&self) -> Vec<view::User> {
        let (state, accounts) = (self.state, &self.state.accounts);
        let (groups, mut standings) = (accounts.groups(), Standings::new(state));
        let mut ranked: Vec<_> = accounts.iter().map(|(id, account)| (standings.score(state, id), account)).collect();
        ranked.sort_by(|(a, x), (b, y)| {
            a.group.total_cmp(&b.group).then(a.user.total_cmp(&b.user)).then(x.name.cmp(&y.name))
        });
        let loners = accounts.iter().filter(|(_, account)| account.group.is_none()).map(|(_, account)| account.weight);
        let all: f64 = loners.chain(groups.iter().map(|group| group.weight)).sum();
        let members: Vec<f64> =
            groups.iter().map(|group| group.members.iter().map(|id| accounts[*id].weight).sum()).collect();
        let user = |account: &Account| view::User {
            name: account.name.clone(),
            group: account.group.map(|at| groups[at].name.clone()),
            usage: account.usage(state.now, state.config.half_life.0),
            weight: account.weight,
            share: account.weight / all * account.group.map_or(1.0, |at| groups[at].weight / members[at]),
            gpus: account.held.gpus as f64 / CARD as f64,
            cpus: units::cores(account.held.cpus),
            pending_jobs: state.jobs.tally_of(&account.name).pending,
            running_jobs: state.jobs.tally_of(&account.name).running,
            budgets: self.budgets_of(&account.name),
        };
        ranked.into_iter().map(|(_, account)| user(account)).collect()
    }

    pub fn queues(&self) -> Vec<QueueView> {
        let view = |(name, config): (String, Queue)| {
            let [pending_jobs, starting, running] = self.state.jobs.by_queue().get(&name).copied().unwrap_or_default();
            QueueView { name, config, pending_jobs, running_jobs: starting + running }
        };
        public_config(self.config()).queues.into_iter().map(view).collect()
    }

    /// The workers come first, by name, and then the jobs. A cursor has the `seq` of the first page, the last job so far,
    /// and the last worker while there are more of those.
    pub fn snapshot(&self, cursor: Option<&str>, limit: usize) -> Result<Snapshot, Refusal> {
        let (mut page, mut last, mut last_worker) = (Snapshot { seq: self.seq(), ..Snapshot::default() }, 0, Some(""));
        if let Some(cursor) = cursor {
            let mut parts = cursor.splitn(3, ':');
            let mut number = || parts.next().and_then(|part| part.parse().ok()).ok_or_else(Page::foreign_cursor);
            (page.seq, last) = (number()?, number()?);
            last_worker = parts.next();
        } else {
            (page.config, page.resources) = (Some(public_config(self.config())), self.resources());
        }
        let mut bytes = to_bytes(&page).len();
        let is_left = |worker: &&Worker| last_worker.is_some_and(|last| *worker.record.name > *last);
        for view in self.state.fleet.by_name().filter(is_left).map(Worker::view) {
            let is_full = bytes > limits::PAGE_BYTES && (cursor.is_some() || page.workers.len() >= FIRST_WORKERS);
            if let Some(last) = page.workers.last().filter(|_| is_full) {
                return Ok(Snapshot { next: Some(format!("{}:0:{}", page.seq, last.name)), ..page });
            }
            bytes += to_bytes(&view).len();
            page.workers.push(view);
        }
        for job in self.state.jobs.after(last) {
            if page.jobs.len() == limit || bytes > limits::PAGE_BYTES {
                page.next = Some(format!("{}:{last}", page.seq));
                break;
            }
            let mut view = job.record.view(job.id);
            view.reason = view.reason.map(|reason| reason.public().into_owned());
            bytes += 500 + view.name.len() + view.user.len() + view.key.as_ref().map_or(0, String::len);
            page.jobs.push(view);
            last = job.id;
        }
        Ok(page)
    }

    fn resources(&self) -> BTreeMap<String, view::Resource> {
        self.config().resources.keys().filter_map(|name| Some((name.clone(), self.state.resource(name)?))).collect()
    }

    fn reading(&self, reading: &Reading, card: &str) -> view::CardReading {
        let process = |&(pid, memory, owner): &(u32, u64, Owner)| {
            let held = if let Owner::Allocation(token) = owner { self.state.allocations.get(token) } else { None };
            let task = held.and_then(|held| held.open_tasks().next());
            let index = task.and_then(|task| Some(self.job(task.job)?.spec.index_at(task.position)));
            view::CardProcess {
                pid,
                memory,
                job: task.map(|task| task.job),
                task: index,
                outside: owner == Owner::Outsider
                    || held.is_some_and(|held| held.booking.cards.iter().all(|(uuid, _)| uuid != card)),
            }
        };
        view::CardReading {
            memory_used: reading.memory,
            utilization: reading.utilization,
            temperature: reading.celsius,
            power: reading.milliwatts.map(|milliwatts| f64::from(milliwatts) / 1000.0),
            processes: reading.processes.as_ref().map(|processes| processes.iter().map(process).collect()),
        }
    }
}
