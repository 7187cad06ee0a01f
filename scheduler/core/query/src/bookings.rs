//! Who holds what on each worker.

use std::collections::BTreeMap;

use fairq_common::{units, view};
use fairq_state::fleet::Worker;

use crate::Query;

/// A page ends with the worker that passes this.
const PAGE_BOOKINGS: usize = 2000;

impl Query<'_> {
    /// The bookings on up to `limit` workers, by name from the first after `after`, and the name
    /// to go on from.
    pub fn bookings(&self, after: Option<&str>, limit: usize) -> (Vec<view::Booking>, Option<String>) {
        let mut workers =
            self.state.fleet.by_name().filter(|worker| after.is_none_or(|after| worker.record.name.as_str() > after));
        let (mut bookings, mut last) = (Vec::new(), None);
        for worker in workers.by_ref().take(limit) {
            bookings.extend(self.bookings_on(worker));
            last = Some(&worker.record.name);
            if bookings.len() >= PAGE_BOOKINGS {
                break;
            }
        }
        (bookings, last.filter(|_| workers.next().is_some()).cloned())
    }

    fn bookings_on(&self, worker: &Worker) -> impl Iterator<Item = view::Booking> {
        let name = &worker.record.name;
        let mut by_job = BTreeMap::new();
        for allocation in worker.allocations.iter().map(|token| &self.state.allocations[*token]) {
            let (job, user, booked) = (allocation.job(), &allocation.user, &allocation.booking);
            let (cpus, booking) = by_job.entry((user, job)).or_insert_with(|| {
                (0, view::Booking { worker: name.clone(), user: user.clone(), job, ..view::Booking::default() })
            });
            *cpus += booked.cpus;
            booking.memory += booked.memory.unwrap_or(0);
            for (uuid, bytes) in &booked.cards {
                *booking.gpus.entry(uuid.clone()).or_default() += bytes;
            }
        }
        by_job.into_values().map(|(cpus, booking)| view::Booking { cpus: units::cores(cpus), ..booking })
    }
}
