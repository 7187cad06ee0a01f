//! A submission on its way to the loop. It is parsed here, off the loop.

use fairq_common::spec::{self, Submission};
use fairq_common::{Refusal, text};
use fairq_core::{Message, Sender};
use lapin::message::Delivery;

use super::Senders;
use super::acks::Ack;
use super::clients::Share;
use crate::handle::internal_error;

pub struct Intake {
    pub submission: Result<Submission, Refusal>,
    pub sender: Sender,
    pub message: Message,
    pub body: Vec<u8>,
    /// What its jobs probably don't mean.
    pub warnings: Vec<String>,
    pub ack: Ack,
    /// Its client's number in the express queue. All messages of the submit queue share `None`.
    pub client: Option<u64>,
    /// Dropping it lets the client's next messages go ahead.
    pub(super) _share: Option<Share>,
}

impl Intake {
    pub(super) fn read(mut delivery: Delivery, senders: &Senders, client: Option<u64>) -> Self {
        super::bodies::unwrap(&mut delivery);
        let (sender, allowed) = senders.of(&delivery);
        let id = delivery.properties.message_id().as_ref().map(|id| id.as_str());
        let parts =
            [id.unwrap_or_default(), sender.login.as_deref().unwrap_or_default(), &text::fingerprint(&delivery.data)];
        let message = Message {
            digest: text::fingerprint(parts.join("\n").as_bytes()),
            has_id: id.is_some(),
            is_redelivered: delivery.redelivered,
        };
        let Delivery { delivery_tag, acker, data: body, .. } = delivery;
        let parse = || std::panic::catch_unwind(|| spec::parse(&body)).unwrap_or_else(internal_error);
        let submission = allowed.and_then(|()| parse());
        let ack = if client.is_some() { Ack::Single(acker) } else { Ack::Ordered { delivery_tag, acker } };
        let warnings = submission.as_ref().ok().filter(|_| sender.caller.is_some()).map(Submission::warnings);
        Self { warnings: warnings.unwrap_or_default(), submission, sender, message, body, ack, client, _share: None }
    }
}
