//! Orders as messages.
//!
//! A message is [`Orders`] as JSON. For a worker that offers [`Capability::SharedParts`] it may also
//! have [`parts`](crate::shared::parts), so that what its tasks share is in it once.
//!
//! [`Capability::SharedParts`]: super::Capability::SharedParts

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Order, Orders, Serial, Token};
use crate::shared::parts;
use crate::time::Millis;

/// What a message may hold beyond its first order. The first doesn't count, so that orders which
/// share a part of any size still travel together.
const FURTHER_BYTES: usize = 4 << 20;

impl Orders {
    /// The bodies of as many messages as the orders need. Each is made when it is asked for.
    pub fn encode(&self) -> impl Iterator<Item = Vec<u8>> {
        let mut rest = &self.orders[..];
        std::iter::from_fn(move || (!rest.is_empty()).then(|| self.take_message(&mut rest)))
    }

    fn take_message(&self, rest: &mut &[Order]) -> Vec<u8> {
        let to = self.to.map_or("null".into(), |to| to.0.to_string());
        let mut body = Vec::with_capacity(512);
        body.extend(format!(r#"{{"epoch":{},"to":{to},"sent_at":{},"orders":["#, self.epoch, self.sent_at).bytes());
        let mut parts = (self.reads_parts && has_several_tasks(rest)).then(parts::Writer::default);
        let (mut limit, mut parts_used) = (None, 0);
        while let Some((order, later)) = rest.split_first() {
            let end = body.len();
            body.extend(limit.map(|_| b','));
            match &mut parts {
                Some(parts) => parts.write(&mut body, order),
                None => serde_json::to_writer(&mut body, order).expect("fairq's types have string keys"),
            }
            let bytes = body.len() + parts.as_ref().map_or(0, parts::Writer::bytes);
            if bytes > *limit.get_or_insert(bytes + FURTHER_BYTES) {
                body.truncate(end);
                break;
            }
            (*rest, parts_used) = (later, parts.as_ref().map_or(0, parts::Writer::count));
        }
        body.push(b']');
        if let Some(parts) = parts.filter(|_| parts_used > 0) {
            body.extend_from_slice(br#","parts":"#);
            parts.finish(&mut body, parts_used);
        }
        body.push(b'}');
        body
    }

    /// Reads one message. An order that this release can't read becomes [`Order::Unreadable`], and
    /// the others stand.
    pub fn decode(body: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Message<'a> {
            epoch: u64,
            to: Option<Token>,
            sent_at: Millis,
            #[serde(borrow)]
            orders: Vec<&'a RawValue>,
            #[serde(default)]
            parts: Vec<Box<RawValue>>,
        }

        let Message { epoch, to, sent_at, orders, parts } = serde_json::from_slice(body)?;
        let mut parts = parts::Reader::new(parts);
        let orders = orders.into_iter().map(|order| parts.read(order).unwrap_or_else(|_| unreadable(order)));
        Ok(Self::new(epoch, to, sent_at, orders.collect()))
    }
}

fn has_several_tasks(orders: &[Order]) -> bool {
    let assignments = orders.iter().filter_map(|order| if let Order::Assign(it) = order { Some(it) } else { None });
    assignments.flat_map(|assignment| assignment.tasks()).nth(1).is_some()
}

/// The parser's error is left out, since it may quote a command or a variable.
fn unreadable(order: &RawValue) -> Order {
    #[derive(Deserialize)]
    struct Assign {
        assign: Head,
    }

    #[derive(Deserialize)]
    struct Head {
        token: Token,
        serial: Serial,
    }

    let head = serde_json::from_str(order.get()).ok();
    Order::Unreadable { assignment: head.map(|Assign { assign }| (assign.token, assign.serial)) }
}
