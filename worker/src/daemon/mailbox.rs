//! The messages that wait for one keeper.
//!
//! Each states how things stand, so a newer one replaces an older one of its kind. A keeper that
//! doesn't read therefore costs a few messages, however long that lasts.

use std::mem::discriminant;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fairq_common::protocol::Assignment;
use fairq_common::spec::Program;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Notify, Semaphore};

use super::shared_scripts::SharedScript;
use crate::clock::ms;
use crate::wire::{Start, ToKeeper};

/// Only a few large starts are turned into bytes at a time, since each is a copy of what the daemon
/// holds once.
static LARGE_STARTS: Semaphore = Semaphore::const_new(4);
const LARGE_BYTES: usize = 64 << 10;
/// A keeper that takes longer to read a large start no longer holds up the others.
const LONGEST_TURN: Duration = ms(1000);

/// Sends to one keeper, in order, without waiting.
#[derive(Clone, Default)]
pub struct Mailbox(Arc<Inner>);

#[derive(Default)]
struct Inner {
    waiting: Mutex<Waiting>,
    arrived: Notify,
}

#[derive(Default)]
struct Waiting {
    messages: Vec<ToKeeper>,
    /// These must be on disk before the start among the messages is sent.
    scripts: Vec<Arc<SharedScript>>,
}

impl Mailbox {
    /// If the keeper has died, that is reported as an event.
    pub fn send(&self, message: ToKeeper) {
        let messages = &mut self.lock().messages;
        // Messages from before a start are about another run.
        let run = messages.iter().rposition(|older| matches!(older, ToKeeper::Start(_))).map_or(0, |at| at + 1);
        match messages[run..].iter_mut().find(|older| discriminant(&**older) == discriminant(&message)) {
            // The first cause to stop stands.
            Some(ToKeeper::Stop(_)) => {}
            Some(older) => *older = message,
            None => messages.push(message),
        }
        self.0.arrived.notify_one();
    }

    pub fn start(&self, start: Start, scripts: &[Arc<SharedScript>]) {
        self.lock().scripts.extend_from_slice(scripts);
        self.send(ToKeeper::Start(start));
    }

    /// Writes the messages as they come. It returns only when the keeper has gone.
    pub async fn deliver(&self, to: &mut OwnedWriteHalf) {
        loop {
            self.0.arrived.notified().await;
            let Waiting { mut messages, scripts } = std::mem::take(&mut *self.lock());
            for script in scripts {
                script.ensure_written().await;
            }
            let is_large =
                |message: &ToKeeper| matches!(message, ToKeeper::Start(start) if is_large(&start.assignment));
            let turn = if messages.iter().any(is_large) { LARGE_STARTS.acquire().await.ok() } else { None };
            // All go in one write, so that a keeper sees a stop before it starts what is stopped.
            messages.append(&mut self.lock().messages);
            let mut bytes = Vec::new();
            messages.into_iter().for_each(|message| message.write_line(&mut bytes));
            let end_turn = async {
                if turn.is_some() {
                    tokio::time::sleep(LONGEST_TURN).await;
                }
                drop(turn);
                std::future::pending().await
            };
            let written = tokio::select! {
                biased;
                written = to.write_all(&bytes) => written,
                never = end_turn => never,
            };
            if written.is_err() {
                return;
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.0.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether what it may share with other assignments is large.
fn is_large(assignment: &Assignment) -> bool {
    let first = assignment.tasks().next().map_or(0, |(leg, call)| {
        let program = match &leg.spec.program {
            Program::Shell(text) | Program::Script(text) => text.weight(),
            Program::Argv(words) => words.weight(),
            Program::Function(_) => 0,
        };
        program + leg.spec.env.weight() + call.2.as_ref().map_or(0, |input| input.text().len())
    });
    let peers = assignment.gang.as_ref().map_or(0, |gang| 100 * gang.peers.len());
    first + peers + assignment.vars.weight() >= LARGE_BYTES
}

#[test]
fn a_keeper_that_does_not_read_is_owed_only_the_latest_of_each_kind() {
    use fairq_common::protocol::{End, Steer};

    let mailbox = Mailbox::default();
    mailbox.send(ToKeeper::Stop(End::Succeeded));
    mailbox.start(Start::new(Box::default(), 0, Default::default()), &[]);
    for number in 1..=1000 {
        mailbox.send(ToKeeper::Steer(Steer { number, ..Steer::default() }));
        mailbox.send(ToKeeper::Cards(Default::default()));
        mailbox.send(ToKeeper::Stop(if number == 1 { End::Stopped } else { End::Succeeded }));
    }
    let messages = &mailbox.lock().messages;
    assert!(
        matches!(
            messages[..],
            [_, ToKeeper::Start(_), ToKeeper::Steer(Steer { number: 1000, .. }), _, ToKeeper::Stop(End::Stopped)]
        ),
        "{messages:?}"
    );
}
