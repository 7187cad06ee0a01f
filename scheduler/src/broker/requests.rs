//! One request, from its delivery to its answer.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use fairq_common::Refusal;
use fairq_common::amqp::Names;
use fairq_common::request::{self, JobOp, JobRef, Request};
use fairq_core::Sender;
use futures_util::FutureExt;
use lapin::message::Delivery;
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::Instrument;

use super::clients::Share;
use super::intake::{acknowledge, sender_of};
use crate::answers;
use crate::handle::Handle;
use crate::handle::internal_error;

/// How many requests may wait for output at once. One client can follow both streams of the largest gang.
const LONG_POLLS: usize = 16_384;
const LONG_POLLS_OF_ONE_CLIENT: usize = 4096;
/// After this a long poll has done its reads and only waits, so it gives up its slots and its place
/// in the prefetch.
const LONG_POLL_SETTLES: Duration = Duration::from_millis(20);

pub struct Question {
    delivery: Delivery,
    sender: Sender,
    request: Result<Request, Refusal>,
}

/// The room for requests that wait for output: among all clients, and for one of them.
pub struct LongPolls {
    all: Arc<Semaphore>,
    own: Semaphore,
}

impl Default for LongPolls {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(LONG_POLLS)), own: Semaphore::new(LONG_POLLS_OF_ONE_CLIENT) }
    }
}

impl LongPolls {
    pub fn for_new_client(&self) -> Self {
        Self { all: self.all.clone(), ..Self::default() }
    }

    fn enter(&self) -> Result<[SemaphorePermit<'_>; 2], Refusal> {
        let busy = |_| Refusal::new("busy", "too many requests are waiting for output; send it again later");
        Ok([self.own.try_acquire().map_err(busy)?, self.all.try_acquire().map_err(busy)?])
    }
}

impl Question {
    pub fn read(delivery: Delivery, names: &Names) -> Self {
        let ((sender, allowed), body) = (sender_of(&delivery, names), &delivery.data);
        let parse = || std::panic::catch_unwind(|| request::parse(body)).unwrap_or_else(internal_error);
        let request = allowed.and_then(|()| parse()).and_then(|request| match request {
            Request::Job(_, JobOp::Exec { .. }) if delivery.redelivered => Err(Refusal::new(
                "conflict",
                "the scheduler changed while this was on its way; the job's tasks show whether it started",
            )),
            request => Ok(request),
        });
        Self { delivery, sender, request }
    }

    /// Whether its cost is small, however large the cluster and its history are.
    pub fn is_cheap(&self) -> bool {
        match &self.request {
            Ok(Request::Job(_, op)) => {
                matches!(op, JobOp::Status | JobOp::Wait | JobOp::Logs(_) | JobOp::Cancel(_) | JobOp::Update(_))
            }
            Ok(Request::Ping) | Err(_) => true,
            Ok(_) => false,
        }
    }

    /// Holds `share` until the answer has gone.
    pub(super) async fn answer(self, handle: &Handle, mut share: Share, long_polls: &LongPolls) {
        let span = self.span();
        let Self { delivery, sender, request } = self;
        let is_long_poll = matches!(&request, Ok(Request::Job(_, JobOp::Logs(query))) if query.wait_ms > 0);
        let carry_out = async {
            let _room = if is_long_poll { Some(long_polls.enter()?) } else { None };
            let answer = AssertUnwindSafe(answers::answer(handle, &sender, request?)).catch_unwind().await;
            let answer = answer.unwrap_or_else(internal_error);
            tracing::debug!(refused = answer.as_ref().err().map(|refusal| &refusal.code), "carried out a request");
            answer
        };
        let (mut carry_out, mut is_acknowledged) = (std::pin::pin!(carry_out.instrument(span)), false);
        let answer = loop {
            tokio::select! {
                biased;
                answer = &mut carry_out => break answer,
                () = tokio::time::sleep(LONG_POLL_SETTLES), if is_long_poll && !is_acknowledged => {
                    acknowledge(&delivery).await;
                    (share.slots, is_acknowledged) = (None, true);
                }
            }
        };
        // A request that is left unacknowledged goes to the next leader.
        if answer.is_err() && handle.has_ended() && !is_acknowledged {
            return;
        }
        let body = answer.unwrap_or_else(|refusal| Some(answers::refusal(&refusal)));
        let sent = match sender.caller.clone().zip(body) {
            Some((caller, body)) => Some(handle.outbox.reply(caller, body).await),
            None => None,
        };
        if !is_acknowledged {
            acknowledge(&delivery).await;
        }
        if let Some(sent) = sent {
            sent.wait().await;
        }
        drop(share);
    }

    fn span(&self) -> tracing::Span {
        let (job, task) = match &self.request {
            Ok(Request::Job(JobRef::Id(job), JobOp::Logs(query))) => (Some(*job), query.task),
            Ok(Request::Job(JobRef::Id(job), _)) => (Some(*job), None),
            _ => (None, None),
        };
        tracing::debug_span!("request", user = self.sender.login, job, task)
    }
}
