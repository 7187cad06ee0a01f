//! Acknowledges submissions that are stored, after their answers have gone. A crash in between
//! makes the broker deliver them again, so that their senders are still answered.

use std::sync::Arc;
use std::time::Duration;

use fairq_common::amqp::timed;
use futures_util::future::try_join_all;
use lapin::Acker;
use lapin::options::BasicAckOptions;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};

use super::outbox::Sent;

/// How long acknowledgements wait for the answers that should go before them.
const ANSWERS_FIRST: Duration = Duration::from_secs(1);
/// The broker syncs each acknowledgement to its disk, which would delay a short job's assignment.
/// So a few that have no answers wait this long for any answer, by when such a job has run.
const ACKS_WAIT: Duration = Duration::from_millis(5);
const FEW_ACKS: usize = 8;

pub enum Ack {
    /// The messages of the submit queue are judged in order, so one of these can stand for many.
    Ordered { delivery_tag: u64, acker: Acker },
    /// The messages of the express queue overtake one another.
    Single(Acker),
}

/// The acknowledgements of one turn.
pub(super) struct Acks {
    acks: Vec<Ack>,
    are_in_order: bool,
    answers: Option<Sent>,
    stored_at: Instant,
}

impl Acks {
    pub fn new(acks: Vec<Ack>, are_in_order: bool, answers: Option<Sent>) -> Self {
        Self { acks, are_in_order, answers, stored_at: Instant::now() }
    }
}

/// `answered` is notified whenever any answers have gone.
pub(super) async fn acknowledge(mut turns: mpsc::UnboundedReceiver<Acks>, answered: Arc<Notify>) -> anyhow::Result<()> {
    while let Some(Acks { acks, are_in_order, answers, stored_at }) = turns.recv().await {
        if let Some(answers) = answers {
            timeout_at(stored_at + ANSWERS_FIRST, answers.wait()).await.ok();
        } else if acks.len() < FEW_ACKS && turns.is_empty() {
            timeout_at(stored_at + ACKS_WAIT, answered.notified()).await.ok();
        }
        let (mut single, mut ordered) = (Vec::new(), Vec::new());
        for ack in acks {
            match ack {
                Ack::Ordered { delivery_tag, acker } if are_in_order => ordered.push((delivery_tag, acker)),
                Ack::Ordered { acker, .. } | Ack::Single(acker) => single.push(acker),
            }
        }
        if let Some((_, last)) = ordered.iter().max_by_key(|(delivery_tag, _)| *delivery_tag) {
            timed(last.ack(BasicAckOptions { multiple: true })).await?;
        }
        try_join_all(single.iter().map(|acker| timed(acker.ack(BasicAckOptions::default())))).await?;
    }
    Ok(())
}
