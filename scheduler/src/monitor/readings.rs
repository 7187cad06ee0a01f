//! The metrics that describe the cluster.
//!
//! No label names a job, a worker or a card. Queues, resources and channels come from the configuration, and
//! users are capped, so the number of series doesn't grow with the cluster or its work.

use std::sync::atomic::AtomicU64;

use fairq_common::view::{Channel, Summary, User};
use fairq_core::{Query, QueueView};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::store::Memory;

/// How many users get a label, by their usage. The rest are added up under [`OTHERS`].
const NAMED_USERS: usize = 50;
/// No user's name starts with a space.
const OTHERS: &str = " others";

pub struct Readings {
    pub require_identity: bool,
    summary: Summary,
    queues: Vec<QueueView>,
    users: Vec<User>,
    channels: Vec<Channel>,
    rejected: u64,
    redis: Memory,
}

impl Readings {
    /// Runs on the loop, so it only copies.
    pub fn of(cluster: Query<'_>, redis: Memory) -> Self {
        Self {
            require_identity: cluster.config().require_identity.0,
            summary: cluster.summary(),
            queues: cluster.queues(),
            users: cluster.users(),
            channels: cluster.channels(),
            rejected: cluster.rejected_count(),
            redis,
        }
    }

    pub fn write(&self, sheet: &mut Sheet) {
        self.write_jobs(sheet);
        self.write_capacity(sheet);
        self.write_users(sheet);
        self.write_channels(sheet);
        sheet.gauge("redis_used_bytes", "Memory that Redis counts against its maxmemory", self.redis.used as f64);
        if let Some(most) = self.redis.most {
            sheet.gauge("redis_max_bytes", "The maxmemory of Redis, if it has one", most.get() as f64);
        }
    }

    fn write_jobs(&self, sheet: &mut Sheet) {
        let depths = self.queues.iter().flat_map(|queue| {
            [("pending", queue.pending_jobs), ("running", queue.running_jobs)]
                .map(|(state, jobs)| ([("queue", queue.name.as_str()), ("state", state)], jobs as f64))
        });
        sheet.gauges("jobs", "Unfinished jobs", depths);
        let ends = fairq_common::State::NAMED.iter().filter(|(_, state)| state.is_final());
        let ended = |state| self.summary.jobs.get(state).copied().unwrap_or(0);
        // A retry takes a job out of these, so they are not counters.
        let finished = ends.map(|(name, state)| ([("state", *name)], ended(state) as f64));
        sheet.gauges("finished_jobs", "Jobs that have ended, also past their retention", finished);
        sheet.counter("rejected_messages", "Submissions that were refused", self.rejected);
        sheet.counter("ignored_reports", "Worker messages about an unknown attempt", self.summary.ignored_reports);
    }

    fn write_capacity(&self, sheet: &mut Sheet) {
        let Summary { gpus, cpus, workers, resources, .. } = &self.summary;
        let states = [("ready", workers.ready), ("draining", workers.draining), ("lost", workers.lost)];
        sheet.gauges("workers", "Workers", states.map(|(state, count)| ([("state", state)], count as f64)));
        sheet.gauge("gpus", "Cards of workers that are not lost", gpus.total as f64);
        sheet.gauge("gpus_free", "Cards that could be booked whole", gpus.free as f64);
        let booked = self.users.iter().map(|user| user.gpus).sum();
        sheet.gauge("gpus_booked", "Cards that are booked, with a share counted by its memory", booked);
        if let Some(busy) = gpus.busy {
            sheet.gauge("gpus_used", "Their utilisation added up, in cards", busy);
        }
        sheet.gauge("gpus_withdrawn", "Cards that have a fault", gpus.withdrawn as f64);
        sheet.gauge("gpus_outside", "Cards on which processes outside fairq hold memory", gpus.outside as f64);
        sheet.gauge("cpus", "Cores of workers that are not lost", cpus.total);
        sheet.gauge("cpus_booked", "Cores that are booked", cpus.in_use);
        let named = || resources.iter().map(|(name, resource)| ([("resource", name.as_str())], resource));
        sheet.gauges("resources", "Cluster-wide resources", named().map(|(name, of)| (name, of.total as f64)));
        sheet.gauges("resources_booked", "Those booked", named().map(|(name, of)| (name, of.allocated as f64)));
    }

    fn write_channels(&self, sheet: &mut Sheet) {
        let mut each = |name, help, value: fn(&Channel) -> u64| {
            sheet.gauges(
                name,
                help,
                self.channels.iter().map(|it| ([("channel", it.name.as_str())], value(it) as f64)),
            );
        };
        each("channel_failing", "1 if the last try to send to a channel failed", |it| it.error.is_some().into());
        each("channel_waiting", "Notifications that a channel has yet to be told", |it| it.waiting);
        each("channel_sent", "Messages that a channel has taken", |it| it.sent);
        each("channel_dropped", "Messages to a channel that were given up", |it| it.dropped);
    }

    fn write_users(&self, sheet: &mut Sheet) {
        let mut users: Vec<&User> = self.users.iter().collect();
        users.sort_by(|a, b| b.usage.total_cmp(&a.usage));
        let all_usage = users.iter().map(|user| user.usage).sum::<f64>().max(f64::MIN_POSITIVE);
        let mut each = |name, help, value: &dyn Fn(&User) -> f64| {
            let label = |at, user| [("user", if at < NAMED_USERS { user } else { OTHERS })];
            let series = users.iter().enumerate().map(|(at, user)| (label(at, user.name.as_str()), value(user)));
            sheet.gauges(name, help, series);
        };
        each("user_share_ratio", "The part of the cluster that is due to a user", &|user| user.share);
        each("user_usage_ratio", "A user's part of all decayed usage", &|user| user.usage / all_usage);
        each("user_gpus_booked", "Cards that a user holds", &|user| user.gpus);
        each("user_pending_jobs", "A user's jobs that wait", &|user| user.pending_jobs as f64);
    }
}

/// Adds values that were read just now to the registry of one scrape.
pub struct Sheet<'a>(pub &'a mut Registry);

impl Sheet<'_> {
    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.inc_by(value);
        self.0.register(name, help, gauge);
    }

    /// Values with the same labels add up.
    pub fn gauges<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = ([(&'static str, &'a str); N], f64)>,
    ) {
        let family = Family::<Vec<(&str, String)>, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in series {
            // prometheus-client writes label values as they are.
            let labels = labels.map(|(label, text)| (label, text.replace('\\', r"\\").replace('"', "\\\"")));
            family.get_or_create(&labels.to_vec()).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        let counter = Counter::<u64>::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }
}
