//! Messages that nobody is waiting for. They are gathered for a moment, so that the broker doesn't
//! spend its time on them while an assignment or an answer is on its way.

use std::collections::BTreeMap;
use std::time::Duration;

use fairq_common::protocol::{Order, Orders, Token};
use tokio::time::Instant;

const LONGEST_WAIT: Duration = Duration::from_millis(20);
const MOST_EVENT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Delayed {
    /// One event on each line.
    events: Vec<u8>,
    /// The orders that say that results are stored, by the worker's incarnation.
    releases: BTreeMap<Option<Token>, Orders>,
    pub due: Option<Instant>,
}

impl Delayed {
    /// Keeps what can wait of one turn, and gives the orders that can't. A worker still gets all of
    /// its own in their order.
    pub fn split_off_urgent(&mut self, orders: Vec<Orders>, events: &[u8], now: Instant) -> Vec<Orders> {
        let mut urgent = Vec::new();
        for mut envelope in orders {
            if let Some(earlier) = self.releases.remove(&envelope.to) {
                envelope.orders.splice(..0, earlier.orders);
            }
            if envelope.orders.iter().all(|order| matches!(order, Order::Release(_))) {
                self.releases.insert(envelope.to, envelope);
            } else {
                urgent.push(envelope);
            }
        }
        self.events.extend_from_slice(events);
        if self.events.len() > MOST_EVENT_BYTES {
            self.due = Some(now);
        } else if !(self.events.is_empty() && self.releases.is_empty()) {
            self.due.get_or_insert(now + LONGEST_WAIT);
        }
        urgent
    }

    pub fn take(&mut self) -> (Vec<Orders>, Vec<u8>) {
        let Self { events, releases, .. } = std::mem::take(self);
        (releases.into_values().collect(), events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_ride_with_a_workers_next_order_or_go_when_they_are_due() {
        let to = |worker, orders| Orders::new(1, Some(Token(worker)), 0, orders);
        let (release, now) = (|token| Order::Release(Token(token)), Instant::now());
        let mut delayed = Delayed::default();
        assert_eq!(delayed.split_off_urgent(vec![to(1, vec![release(7)]), to(2, vec![release(8)])], b"a\n", now), []);
        let urgent = delayed.split_off_urgent(vec![to(1, vec![Order::Hello])], b"b\n", now + LONGEST_WAIT / 2);
        assert_eq!(urgent, [to(1, vec![release(7), Order::Hello])]);
        assert_eq!(delayed.due, Some(now + LONGEST_WAIT));
        assert_eq!(delayed.take(), (vec![to(2, vec![release(8)])], b"a\nb\n".to_vec()));
        assert_eq!(delayed.due, None);
    }
}
