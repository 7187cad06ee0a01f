//! Orders as messages.
//!
//! A message is [`Orders`] as JSON. For a worker that offers [`Capability::SharedParts`] it may also
//! have [`parts`](crate::shared::parts), so that what its tasks share is in it once. A large part is
//! also [remembered](super::remembered) between messages.
//!
//! [`Capability::SharedParts`]: super::Capability::SharedParts

use serde::Deserialize;
use serde_json::value::RawValue;

use super::remembered::{self, Received, Remembered, Sent};
use super::{Assignment, Order, Orders, Serial, Token};
use crate::json::to_bytes;
use crate::shared::parts;
use crate::time::Millis;

/// What a message may hold beyond its first order. The first doesn't count, so that orders which
/// share a part of any size still travel together.
const FURTHER_BYTES: usize = 4 << 20;

/// Makes the leader's messages, which must be published in the order in which they are made.
pub struct Encoder(Sent);

/// Reads one worker's messages.
#[derive(Default)]
pub struct Decoder(Received);

impl Encoder {
    /// The `random` number keeps workers from taking an earlier encoder's parts for this one's.
    pub fn new(random: u64) -> Self {
        Self(Sent::new(random))
    }

    /// The bodies of as many messages as the orders need. Each is made when it is asked for.
    pub fn encode<'a>(&'a mut self, orders: &'a Orders) -> impl Iterator<Item = Vec<u8>> + 'a {
        let mut rest = &orders.orders[..];
        std::iter::from_fn(move || (!rest.is_empty()).then(|| self.take_message(orders, &mut rest)))
    }

    fn take_message(&mut self, orders: &Orders, rest: &mut &[Order]) -> Vec<u8> {
        let (to, untaken) = (orders.to.map_or("null".into(), |to| to.0.to_string()), *rest);
        let mut body = Vec::with_capacity(512);
        body.extend(format!(r#"{{"epoch":{},"to":{to},"sent_at":{},"orders":["#, orders.epoch, orders.sent_at).bytes());
        let mut parts = (orders.reads_parts && may_share(rest)).then(parts::Writer::default);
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
        if let Some(mut parts) = parts.filter(|_| parts_used > 0).map(parts::Writer::finish) {
            parts.truncate(parts_used);
            let serials = assignments(&untaken[..untaken.len() - rest.len()]).map(|assignment| assignment.serial);
            if let Some(remembered) = orders.to.and_then(|worker| self.0.leave_out(worker, serials, &mut parts)) {
                body.extend_from_slice(br#","remembered":"#);
                body.extend(to_bytes(&remembered));
            }
            parts::append(&mut body, &parts);
        }
        body.push(b'}');
        body
    }
}

impl Decoder {
    /// Reads one message. An order that this release can't read becomes [`Order::Unreadable`], and
    /// the others stand. A message that names a part from a lost one becomes [`Order::Hello`], so that
    /// the worker's heartbeat soon shows what is missing.
    pub fn decode(&mut self, body: &[u8]) -> serde_json::Result<Orders> {
        #[derive(Deserialize)]
        struct Message<'a> {
            epoch: u64,
            to: Option<Token>,
            sent_at: Millis,
            #[serde(borrow)]
            orders: Vec<&'a RawValue>,
            remembered: Option<Remembered>,
            #[serde(default)]
            parts: Vec<Box<RawValue>>,
        }

        let Message { epoch, to, sent_at, orders, remembered, mut parts } = serde_json::from_slice(body)?;
        if remembered.is_some_and(|remembered| !self.0.fill_in(&remembered, &mut parts)) {
            return Ok(Orders::new(epoch, to, sent_at, vec![Order::Hello]));
        }
        let mut parts = parts::Reader::new(parts);
        let orders = orders.into_iter().map(|order| parts.read(order).unwrap_or_else(|_| unreadable(order)));
        Ok(Orders::new(epoch, to, sent_at, orders.collect()))
    }
}

fn assignments(orders: &[Order]) -> impl Iterator<Item = &Assignment> {
    orders.iter().filter_map(|order| if let Order::Assign(assignment) = order { Some(&**assignment) } else { None })
}

/// One small task shares nothing with the others of its message, or with a later message.
fn may_share(orders: &[Order]) -> bool {
    let mut weights = assignments(orders).flat_map(|assignment| {
        assignment.tasks().map(|(leg, call)| {
            assignment.vars.weight() + leg.spec.weight() + call.2.as_ref().map_or(0, |input| input.text().len())
        })
    });
    weights.next().is_some_and(|first| first >= remembered::PART_BYTES) || weights.next().is_some()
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
