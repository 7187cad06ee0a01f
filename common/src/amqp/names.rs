//! The exchanges and queues of one namespace.

/// Routing keys of the exchange `NS`.
pub const SUBMIT_KEY: &str = "submit";
pub const REQUEST_KEY: &str = "request";
/// Routing keys of `NS` for the express queue, where no client waits behind another. A scheduler of
/// release 1 doesn't bind them.
pub const EXPRESS_SUBMIT_KEY: &str = "express.submit";
pub const EXPRESS_REQUEST_KEY: &str = "express.request";
/// Like `express.submit`, but the broker stores nothing: what no leader takes is lost. It is for a client that gives
/// each job a `key`, and sends it again until it is answered.
pub const DIRECT_SUBMIT_KEY: &str = "direct.submit";
/// With this key a follower sends `{"seq": N}`, to say that it has read its events up to that one.
pub const EXPRESS_READ_KEY: &str = "express.read";
/// The file store's routing key: of `NS` for clients, and of `NS.reports` for workers.
pub const FILES_KEY: &str = "files";
/// Likewise for the frames of streams.
pub const STREAMS_KEY: &str = "streams";
/// With this key of `NS.reports` a worker passes on what a task has sent to `FAIRQ_SOCKET`. The message's `type` is the
/// task's routing key, and its `app_id` the task's grant.
pub const TASKS_KEY: &str = "tasks";
/// Routing key of `NS.orders` for every worker. Each also binds its incarnation's id.
pub const ALL_WORKERS_KEY: &str = "all";
/// Routing keys of `NS.reports`: for `FromWorker`, and for `LogChunk`.
pub const REPORT_KEY: &str = "report";
pub const LOG_KEY: &str = "log";

/// Routing key of `NS.orders` for the frames of one worker's streams. Each has its allocation's token as `message_id`.
pub fn streams_key(home: crate::protocol::Token) -> String {
    format!("{STREAMS_KEY}.{home}")
}

/// How many of one client's messages may wait in the express queue, by [`express_weight`].
pub const EXPRESS_BACKLOG: u32 = 1024;

/// A message counts once, and once more for each 64 KiB of its body.
pub fn express_weight(body: &[u8]) -> u32 {
    1 + (body.len() >> 16) as u32
}

#[derive(Clone, Debug)]
pub struct Names {
    /// The direct exchange that clients publish to.
    pub intake: String,
    pub submit_queue: String,
    pub request_queue: String,
    /// Its name starts like the leader's exclusive queues, which a scheduler's account of release 1
    /// may already declare.
    pub express_queue: String,
    /// A fanout exchange, and the queue behind it, for what the broker gave up delivering.
    pub dead: String,
    /// A fanout exchange.
    pub events: String,
    /// A direct exchange that only schedulers write to.
    pub orders: String,
    /// A direct exchange that only workers and schedulers write to.
    pub reports: String,
    /// Prefixes of exclusive queues.
    pub worker_queues: String,
    pub leader_queues: String,
    pub client_queues: String,
}

impl Names {
    pub fn new(namespace: &str) -> Self {
        let name = |suffix: &str| format!("{namespace}.{suffix}");
        Self {
            intake: namespace.into(),
            submit_queue: name("submit"),
            request_queue: name("request"),
            express_queue: name("leader.express"),
            dead: name("dead"),
            events: name("events"),
            orders: name("orders"),
            reports: name("reports"),
            worker_queues: name("worker."),
            leader_queues: name("leader."),
            client_queues: name("reply."),
        }
    }

    /// Whether `queue` is one of ours, to which no reply may go.
    pub fn is_internal(&self, queue: &str) -> bool {
        [&self.submit_queue, &self.request_queue, &self.dead].iter().any(|name| *name == queue)
            || [&self.worker_queues, &self.leader_queues].iter().any(|prefix| queue.starts_with(*prefix))
    }
}
