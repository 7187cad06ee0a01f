//! The exchanges and queues of one namespace.

/// Routing keys of the exchange `NS`.
pub const SUBMIT_KEY: &str = "submit";
pub const REQUEST_KEY: &str = "request";
/// Routing key of `NS.orders` for every worker. Each also binds its incarnation's id.
pub const ALL_WORKERS_KEY: &str = "all";
/// Routing keys of `NS.reports`: for `FromWorker`, and for `LogChunk`.
pub const REPORT_KEY: &str = "report";
pub const LOG_KEY: &str = "log";

#[derive(Clone, Debug)]
pub struct Names {
    /// The direct exchange that clients publish to.
    pub intake: String,
    pub submit_queue: String,
    pub request_queue: String,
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
