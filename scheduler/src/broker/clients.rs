//! A line for each client, so that one who sends much delays nobody else.
//!
//! A client is a login and a reply address. Its messages start in the order in which they came, as
//! many at once as its slots allow. So the loop, the pool of Redis connections and the outbox never
//! hold much of any one client's.

use std::collections::HashMap;
use std::sync::Arc;

use fairq_common::Refusal;
use fairq_common::amqp::{DIRECT_SUBMIT_KEY, EXPRESS_BACKLOG, EXPRESS_SUBMIT_KEY, express_weight};
use futures_util::{StreamExt, stream};
use lapin::message::Delivery;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::{JoinError, JoinSet};

use super::Senders;
use super::acks::Ack;
use super::requests::{Cost, LongPolls, Question};
use super::{Batch, Intake, Reply};
use crate::answers;
use crate::handle::Handle;

/// A submission takes its [`express_weight`] of these, and a request one of the following.
const SLOTS: u32 = 128;
const CHEAP_REQUEST: u32 = 2;
const COSTLY_REQUEST: u32 = SLOTS / 4;

pub struct Clients {
    shared: Arc<Shared>,
    lines: HashMap<(Option<String>, Option<String>), Line>,
    tasks: JoinSet<()>,
    count: u64,
}

struct Shared {
    senders: Senders,
    handle: Handle,
    intake: mpsc::UnboundedSender<Intake>,
    long_polls: LongPolls,
}

struct Line {
    number: u64,
    /// `backlog` and the queues' prefetch bound it.
    messages: mpsc::UnboundedSender<Waiting>,
    backlog: Arc<Semaphore>,
    /// Each message holds a clone until it is done with.
    busy: Arc<()>,
}

struct Waiting {
    delivery: Delivery,
    is_submission: bool,
    room: Option<OwnedSemaphorePermit>,
    busy: Arc<()>,
}

/// What a message that has started holds of its client's line.
pub(super) struct Share {
    pub slots: Option<OwnedSemaphorePermit>,
    _busy: Arc<()>,
}

enum Message {
    Submission(Box<Intake>),
    Request(Box<Question>),
}

impl Clients {
    pub fn new(senders: Senders, handle: Handle, intake: mpsc::UnboundedSender<Intake>) -> Self {
        let shared = Arc::new(Shared { senders, handle, intake, long_polls: LongPolls::default() });
        Self { shared, lines: HashMap::new(), tasks: JoinSet::new(), count: 0 }
    }

    /// Takes a message of the request queue. The rest of a flood waits in that queue.
    pub fn take_request(&mut self, delivery: Delivery) {
        self.line_of(&delivery).push(delivery, false, None);
    }

    /// Takes a submission or a request of the express queue, or refuses it at once.
    pub async fn take_express(&mut self, delivery: Delivery) {
        let is_submission = [EXPRESS_SUBMIT_KEY, DIRECT_SUBMIT_KEY].contains(&delivery.routing_key.as_str());
        let line = self.line_of(&delivery);
        let (number, room) = (line.number, line.backlog.clone().try_acquire_many_owned(express_weight(&delivery.data)));
        // A message that came back may have taken effect, so it can't be told otherwise.
        if room.is_ok() || delivery.redelivered {
            return line.push(delivery, is_submission, room.ok());
        }
        let message = format!(
            "{EXPRESS_BACKLOG} of this client's messages are waiting already; send it again once they are \
             answered, or use the routing keys submit and request, which keep any number"
        );
        let (refusal, Shared { senders, handle, intake, .. }) = (Refusal::new("busy", message), &*self.shared);
        let caller = senders.of(&delivery).0.caller;
        if is_submission && caller.is_none() {
            // Nobody can be told, so the loop lists it as rejected.
            intake.send(Intake { submission: Err(refusal), ..Intake::read(delivery, senders, Some(number)) }).ok();
        } else {
            let replies =
                Vec::from_iter(caller.map(|caller| (caller, Reply::Answer(answers::refusal(&refusal).into()))));
            handle.outbox.send(Batch { replies, acks: vec![Ack::Single(delivery.acker)], ..Batch::default() }).await;
        }
    }

    /// Ends the lines of the clients who have nothing on its way.
    pub fn prune(&mut self) -> Result<(), JoinError> {
        self.lines.retain(|_, line| Arc::strong_count(&line.busy) > 1);
        std::iter::from_fn(|| self.tasks.try_join_next()).collect()
    }

    fn line_of(&mut self, delivery: &Delivery) -> &Line {
        let properties = &delivery.properties;
        let [login, reply_to] =
            [properties.user_id(), properties.reply_to()].map(|text| text.as_ref().map(ToString::to_string));
        self.lines.entry((login, reply_to)).or_insert_with(|| {
            self.count += 1;
            let (messages, waiting) = mpsc::unbounded_channel();
            self.tasks.spawn(serve(self.shared.clone(), self.count, waiting));
            let backlog = Arc::new(Semaphore::new(EXPRESS_BACKLOG as usize));
            Line { number: self.count, messages, backlog, busy: Arc::default() }
        })
    }
}

impl Line {
    fn push(&self, delivery: Delivery, is_submission: bool, room: Option<OwnedSemaphorePermit>) {
        self.messages.send(Waiting { delivery, is_submission, room, busy: self.busy.clone() }).ok();
    }
}

async fn serve(shared: Arc<Shared>, number: u64, mut waiting: mpsc::UnboundedReceiver<Waiting>) {
    let (slots, long_polls) = (Arc::new(Semaphore::new(SLOTS as usize)), shared.long_polls.for_new_client());
    let (Shared { senders, handle, intake, .. }, slots, long_polls) = (&*shared, &slots, &long_polls);
    let started = stream::poll_fn(move |context| waiting.poll_recv(context)).then(|waiting| async move {
        let Waiting { delivery, is_submission, room, busy } = waiting;
        let (needed, message) = if is_submission {
            let needed = express_weight(&delivery.data).min(SLOTS);
            (needed, Message::Submission(Box::new(Intake::read(delivery, senders, Some(number)))))
        } else {
            let question = Box::new(Question::read(delivery, senders));
            let needed = match question.cost() {
                Cost::Small => CHEAP_REQUEST,
                Cost::Large => COSTLY_REQUEST,
                Cost::Alone => SLOTS,
            };
            (needed, Message::Request(question))
        };
        let slots = slots.clone().acquire_many_owned(needed).await.ok();
        drop(room);
        (message, Share { slots, _busy: busy })
    });
    // These futures are first polled in the order in which they were made, and so reach the loop in it.
    let done = started.for_each_concurrent(None, |(message, share)| async move {
        match message {
            Message::Submission(submission) => drop(intake.send(Intake { _share: Some(share), ..*submission })),
            Message::Request(question) => question.answer(handle, share, long_polls).await,
        }
    });
    done.await;
}
