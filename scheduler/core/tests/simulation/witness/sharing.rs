//! Reservations and timed drains are kept, and a budget that is spent starts nothing.

use fairq_common::Timestamp;
use fairq_common::config::Config;
use fairq_common::time::{DAY_MS, Millis};
use fairq_core::jobs::Job;
use fairq_core::store::{Commit, Entry, Table};
use serde_json::Value;

use super::Witness;
use crate::store::Store;

/// A task may begin this much later than it was placed, and still counts as ending in time.
const LAG_MS: u64 = 30_000;

impl Witness {
    pub(super) fn check_sharing(&mut self, commit: &Commit, store: &Store, config: &Config) {
        let records =
            |table| Vec::from_iter(store.table(table).map(|(_, bytes)| serde_json::from_slice(bytes).unwrap()));
        let reservations: Vec<Value> = records(Table::Reservations);
        for (one, other) in reservations.iter().flat_map(|one| reservations.iter().map(move |other| (one, other))) {
            let meet = |(worker, part): (&String, &Value)| {
                let theirs = &other["parts"][worker];
                !theirs.is_null() && (*part == "whole" || cards(part).any(|card| cards(theirs).any(|it| it == card)))
            };
            let overlap = time(one, "from") < time(other, "until") && time(other, "from") < time(one, "until");
            assert!(
                one == other || !overlap || !one["parts"].as_object().unwrap().iter().any(meet),
                "{one} meets {other}"
            );
        }
        for entry in &commit.ledger {
            let Entry::Book { token, user, held, .. } = entry else { continue };
            if let Some(budget) = config.settings_of(user).gpu_hours.filter(|_| held.gpus > 0) {
                let spent = store.ledger.gpu_seconds[&(user.clone(), commit.now / DAY_MS)] / 3600.0;
                assert!(spent < budget.hours + 1e-9, "{user} got a card after {spent} hours of {}", budget.hours);
                self.note(if commit.now < DAY_MS {
                    "a task started within a budget"
                } else {
                    "a task started on a new budget"
                });
            }
            if let Some(allocation) = store.record(Table::Allocations, &token.to_string()) {
                self.check_placement(&allocation, &reservations, commit.now, store, config);
            }
        }
        for allocation in if reservations.is_empty() { Vec::new() } else { records(Table::Allocations) } {
            let Some(job) =
                self.job_of(&allocation).filter(|_| allocation["stops"].is_null() && allocation["done"].is_null())
            else {
                continue;
            };
            let ends_by =
                |at| job.record.time_limit_ms.is_some_and(|ms| time(&allocation, "assigned_at") + ms <= at + LAG_MS);
            for it in reservations.iter().filter(|it| time(it, "from") <= commit.now && is_on(&allocation, it)) {
                let may_stay = is_in(job, it) || ends_by(commit.now) || allocation["role"]["exec"].is_object();
                assert!(may_stay, "a reservation has begun, and its room is not being cleared: {it} {allocation}");
            }
        }
    }

    fn check_placement(
        &mut self,
        allocation: &Value,
        reservations: &[Value],
        now: Millis,
        store: &Store,
        config: &Config,
    ) {
        let (job, worker) = (self.job_of(allocation).unwrap(), allocation["worker"].as_str().unwrap());
        let ends_by = |at| job.record.time_limit_ms.is_some_and(|ms| now + ms <= at);
        let (own, mut notes) = (reservations.iter().find(|it| is_in(job, it)), Vec::new());
        if let Some(own) = own {
            let part = &own["parts"][worker];
            let is_inside = *part == "whole"
                || (!part.is_null() && booked(allocation).all(|card| cards(part).any(|it| it == card)));
            assert!(
                is_inside && time(own, "from") <= now,
                "a task started outside its reservation: {own} {allocation}"
            );
            notes.push("a task started in its reservation");
        }
        for other in reservations.iter().filter(|it| !is_in(job, it) && is_on(allocation, it)) {
            let is_prey =
                config.queues["urgent"].preempts.contains(&job.record.queue) || job.spec.reservation.is_some();
            let may_be_stopped = is_prey && job.max_lost() > 0 && now < time(other, "from");
            assert!(ends_by(time(other, "from")) || may_be_stopped, "a task took reserved room: {other} {allocation}");
            notes.push("a task used room before its reservation");
        }
        let record: Value = store.record(Table::Workers, worker).unwrap();
        if let Some(Timestamp(at)) = record["planned_drain"]["at"].as_str().map(|at| at.parse().unwrap()) {
            assert!(
                ends_by(at) || own.is_some_and(|own| time(own, "until") <= at),
                "a task outlasts a drain: {allocation}"
            );
            notes.push("a task started before a timed drain");
        }
        if let Some(launch) = job.record.launch.as_ref().filter(|_| job.spec.same.is_some()) {
            let rack =
                |name: &str| store.record::<Value>(Table::Workers, name).unwrap()["offer"]["labels"]["rack"].take();
            assert!(launch.gang.peers.iter().all(|peer| rack(&peer.worker) == rack(worker)), "a gang spans racks");
            notes.push("a gang started in one rack");
        }
        notes.into_iter().for_each(|note| self.note(note));
    }

    fn job_of(&self, allocation: &Value) -> Option<&Job> {
        self.jobs.get(&allocation["legs"][0][0].as_u64()?)
    }
}

fn time(record: &Value, field: &str) -> Millis {
    record[field].as_u64().unwrap()
}

fn cards(part: &Value) -> impl Iterator<Item = &Value> {
    part["cards"].as_array().into_iter().flatten()
}

fn booked(allocation: &Value) -> impl Iterator<Item = &Value> {
    cards(&allocation["booking"]).map(|card| &card[0])
}

fn is_in(job: &Job, reservation: &Value) -> bool {
    job.spec.reservation.as_deref() == reservation["name"].as_str()
}

fn is_on(allocation: &Value, reservation: &Value) -> bool {
    let part = &reservation["parts"][allocation["worker"].as_str().unwrap()];
    *part == "whole" || booked(allocation).any(|card| cards(part).any(|it| it == card))
}
