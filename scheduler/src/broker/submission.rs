//! A submission on its way to the loop. It is parsed here, off the loop.

use fairq_common::amqp::Names;
use fairq_common::spec::{self, Submission};
use fairq_common::{Refusal, text};
use fairq_core::Sender;
use fairq_core::jobs::receipts;
use lapin::message::Delivery;

use super::acks::Ack;
use super::clients::Share;
use super::intake::{internal_error, sender_of};

pub struct Intake {
    pub submission: Result<Submission, Refusal>,
    pub sender: Sender,
    /// What its receipt is kept under, if it has a `message_id`.
    pub delivery: Option<receipts::Delivery>,
    pub is_redelivered: bool,
    pub body: Vec<u8>,
    pub ack: Ack,
    /// Its client's number in the express queue. All messages of the submit queue share `None`.
    pub client: Option<u64>,
    /// Dropping it lets the client's next messages go ahead.
    pub(super) _share: Option<Share>,
}

impl Intake {
    pub(super) fn read(delivery: Delivery, names: &Names, client: Option<u64>) -> Self {
        let (sender, allowed) = sender_of(&delivery, names);
        let receipt = delivery.properties.message_id().as_ref().map(|id| {
            let parts = [id.as_str(), sender.login.as_deref().unwrap_or_default(), &text::fingerprint(&delivery.data)];
            receipts::Delivery {
                fingerprint: text::fingerprint(parts.join("\n").as_bytes()),
                is_redelivered: delivery.redelivered,
            }
        });
        let Delivery { delivery_tag, acker, data: body, redelivered: is_redelivered, .. } = delivery;
        let parse = || std::panic::catch_unwind(|| spec::parse(&body)).unwrap_or_else(internal_error);
        let submission = allowed.and_then(|()| parse());
        let ack = if client.is_some() { Ack::Single(acker) } else { Ack::Ordered { delivery_tag, acker } };
        Self { submission, sender, delivery: receipt, is_redelivered, body, ack, client, _share: None }
    }
}
