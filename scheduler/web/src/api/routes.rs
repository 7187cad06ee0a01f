//! The routes of the API. The router and the OpenAPI document are both made from this table.

use axum::http::Method;

pub const PREFIX: &str = "/api/v1";
/// Stands for an `op` where the body is a job.
pub const SUBMIT: &str = "submit";

pub struct Route {
    pub method: Method,
    /// A parameter is named like the request's argument that it gives.
    pub path: &'static str,
    pub op: &'static str,
    pub summary: &'static str,
    /// The name of its schema.
    pub answer: &'static str,
}

const fn route(
    method: Method,
    path: &'static str,
    op: &'static str,
    answer: &'static str,
    summary: &'static str,
) -> Route {
    Route { method, path, op, summary, answer }
}

pub static ROUTES: &[Route] = &[
    route(Method::POST, "/jobs", SUBMIT, "Accepted", "Submit a job, or a list of jobs"),
    route(Method::GET, "/jobs", "jobs", "Jobs", "List jobs, newest first"),
    route(Method::GET, "/jobs/{job}", "status", "Status", "Read a job"),
    route(Method::GET, "/keys/{key}", "status", "Status", "Read the job that has a key"),
    route(Method::PATCH, "/jobs/{job}", "update", "Status", "Change a job's priority, queue, time limit or hold"),
    route(Method::GET, "/jobs/{job}/wait", "wait", "Status", "Wait for a job to end"),
    route(Method::GET, "/jobs/{job}/why", "why", "Why", "Say why a job waits"),
    route(Method::GET, "/jobs/{job}/tasks", "tasks", "Tasks", "List a job's tasks"),
    route(Method::GET, "/jobs/{job}/logs", "logs", "Log", "Read a task's output"),
    route(Method::POST, "/jobs/{job}/cancel", "cancel", "Status", "Stop a job, or some of its tasks"),
    route(Method::POST, "/jobs/{job}/retry", "retry", "Status", "Run failed and cancelled tasks again"),
    route(Method::POST, "/jobs/{job}/exec", "exec", "Execs", "Run a further command on a job's hosts"),
    route(Method::POST, "/jobs/{job}/place", "place", "Status", "Start a job of an external queue"),
    route(Method::POST, "/dry-run", "dry_run", "DryRun", "Say what would become of jobs"),
    route(Method::GET, "/rejected", "rejected", "Rejections", "List refused submissions"),
    route(Method::GET, "/summary", "summary", "Summary", "Count jobs, cards, cores and workers"),
    route(Method::GET, "/workers", "workers", "Workers", "List workers and their cards"),
    route(Method::POST, "/workers/{worker}/drain", "drain", "OneWorker", "Let a worker take no more tasks"),
    route(Method::POST, "/workers/{worker}/resume", "resume", "OneWorker", "Let a worker take tasks again"),
    route(Method::GET, "/bookings", "bookings", "Bookings", "List what each job holds on each worker"),
    route(Method::GET, "/users", "users", "Users", "List users, in order of who is next"),
    route(Method::GET, "/usage", "usage", "Usage", "Add up the hours of users or groups"),
    route(Method::GET, "/queues", "queues", "Queues", "List queues"),
    route(Method::POST, "/queues/{queue}/drain", "drain", "Done", "Pause a queue"),
    route(Method::POST, "/queues/{queue}/resume", "resume", "Done", "Resume a queue"),
    route(Method::PUT, "/resources/{name}", "set_resource", "OneResource", "Set the total of a resource"),
    route(Method::GET, "/config", "config", "Config", "Read the configuration"),
    route(Method::PUT, "/config", "apply_config", "Done", "Replace the configuration"),
    route(Method::GET, "/snapshot", "snapshot", "Snapshot", "Read the state to follow events from"),
    route(Method::GET, "/events", "events", "Events", "Read the event log"),
    route(Method::GET, "/ping", "ping", "Ping", "Name the leader"),
];

impl Route {
    /// The configuration's `vars` may be secrets.
    pub fn needs_login(&self) -> bool {
        self.method != Method::GET || self.op == "config"
    }
}
