//! Who sent a delivery, and where its answer goes.

use std::sync::Arc;

use fairq_common::Refusal;
use fairq_common::amqp::{Names, correlation_of};
use fairq_core::{Caller, Sender};
use lapin::message::Delivery;

/// How a client of AMQP 1.0 writes a queue's address.
const QUEUE_ADDRESS: &str = "/queues/";

/// A task's message comes from the schedulers' own account, with this and the job's user as its `app_id`.
pub const TASK_MARK: &str = "fairq task of ";

#[derive(Clone)]
pub struct Senders {
    pub names: Arc<Names>,
    /// The scheduler's own broker account.
    pub login: String,
    /// The person whom a message with that account, or with none, is from.
    pub owner: Option<String>,
}

impl Senders {
    /// Also gives a refusal if `reply_to` names one of our own queues, which the broker allows.
    pub fn of(&self, delivery: &Delivery) -> (Sender, Result<(), Refusal>) {
        let properties = &delivery.properties;
        let reply_to = properties.reply_to().as_ref().map(|queue| queue.as_str());
        let reply_to =
            reply_to.map(|queue| queue.strip_prefix(QUEUE_ADDRESS).unwrap_or(queue)).filter(|queue| !queue.is_empty());
        let is_internal = reply_to.is_some_and(|queue| self.names.is_internal(queue));
        let login = properties.user_id().as_ref().map(ToString::to_string);
        let task_of = properties.app_id().as_ref().and_then(|mark| mark.as_str().strip_prefix(TASK_MARK));
        let is_forged = task_of.is_some() && login.as_ref() != Some(&self.login);
        let sender = Sender {
            person: self.owner.clone().filter(|_| login.as_ref().is_none_or(|login| *login == self.login)),
            login: task_of.filter(|_| !is_forged).map(Into::into).or(login),
            is_task: task_of.is_some(),
            caller: reply_to
                .filter(|_| !is_internal)
                .map(|queue| Caller { reply_to: queue.into(), correlation: correlation_of(properties) }),
        };
        let allowed = match (is_internal, is_forged) {
            (true, _) => Err(Refusal::new("forbidden", "reply_to names one of fairq's own queues").at("reply_to")),
            (_, true) => Err(Refusal::new("forbidden", "only the schedulers' account may speak for a task")),
            _ => Ok(()),
        };
        (sender, allowed)
    }
}
