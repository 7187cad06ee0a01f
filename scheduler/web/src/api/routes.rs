//! The routes of the API. The router and the OpenAPI document are both made from this table.

use axum::http::Method;
use fairq_common::api::{AnswerSchema, Description, Operation, answer, op};

pub const PREFIX: &str = "/api/v1";

pub struct Route {
    pub method: Method,
    /// A parameter is named like the request's argument that it gives.
    pub path: &'static str,
    /// `None` for a submission, whose body is a job and not a request.
    pub operation: Option<&'static Description>,
    pub summary: &'static str,
    pub answer: AnswerSchema,
}

const fn route<O: Operation>(method: Method, path: &'static str) -> Route {
    let operation = O::DESCRIPTION;
    Route { method, path, operation: Some(operation), summary: operation.summary, answer: operation.answer }
}

pub static ROUTES: &[Route] = &[
    Route {
        method: Method::POST,
        path: "/jobs",
        operation: None,
        summary: "Submit a job, or a list of jobs",
        answer: AnswerSchema::of::<answer::Accepted>("Accepted"),
    },
    route::<op::Jobs>(Method::GET, "/jobs"),
    route::<op::Status>(Method::GET, "/jobs/{job}"),
    route::<op::Status>(Method::GET, "/keys/{key}").summarised("Read the job that has a key"),
    route::<op::Update>(Method::PATCH, "/jobs/{job}"),
    route::<op::Wait>(Method::GET, "/jobs/{job}/wait"),
    route::<op::Why>(Method::GET, "/jobs/{job}/why"),
    route::<op::Spec>(Method::GET, "/jobs/{job}/spec"),
    route::<op::Tasks>(Method::GET, "/jobs/{job}/tasks"),
    route::<op::Logs>(Method::GET, "/jobs/{job}/logs"),
    route::<op::Files>(Method::GET, "/jobs/{job}/files"),
    route::<op::RemoveFiles>(Method::DELETE, "/jobs/{job}/files"),
    route::<op::Cancel>(Method::POST, "/jobs/{job}/cancel"),
    route::<op::Retry>(Method::POST, "/jobs/{job}/retry"),
    route::<op::Exec>(Method::POST, "/jobs/{job}/exec"),
    route::<op::Place>(Method::POST, "/jobs/{job}/place"),
    route::<op::Signal>(Method::POST, "/jobs/{job}/signal"),
    route::<op::Requeue>(Method::POST, "/jobs/{job}/requeue"),
    route::<op::Schedules>(Method::GET, "/schedules"),
    route::<op::AddSchedule>(Method::PUT, "/schedules/{name}"),
    route::<op::RemoveSchedule>(Method::DELETE, "/schedules/{name}"),
    route::<op::PauseSchedule>(Method::POST, "/schedules/{name}/pause"),
    route::<op::ResumeSchedule>(Method::POST, "/schedules/{name}/resume"),
    route::<op::RunSchedule>(Method::POST, "/schedules/{name}/run"),
    route::<op::Store>(Method::GET, "/store"),
    route::<op::Secrets>(Method::GET, "/secrets"),
    route::<op::SetSecret>(Method::PUT, "/secrets/{name}"),
    route::<op::RemoveSecret>(Method::DELETE, "/secrets/{name}"),
    route::<op::Channels>(Method::GET, "/channels"),
    route::<op::DryRun>(Method::POST, "/dry-run"),
    route::<op::Rejected>(Method::GET, "/rejected"),
    route::<op::Summary>(Method::GET, "/summary"),
    route::<op::Workers>(Method::GET, "/workers"),
    route::<op::Drain>(Method::POST, "/workers/{worker}/drain"),
    route::<op::Resume>(Method::POST, "/workers/{worker}/resume"),
    route::<op::RemoveWorker>(Method::DELETE, "/workers/{worker}"),
    route::<op::Reservations>(Method::GET, "/reservations"),
    route::<op::AddReservation>(Method::PUT, "/reservations/{name}"),
    route::<op::RemoveReservation>(Method::DELETE, "/reservations/{name}"),
    route::<op::Timeline>(Method::GET, "/timeline"),
    route::<op::Bookings>(Method::GET, "/bookings"),
    route::<op::Users>(Method::GET, "/users"),
    route::<op::Usage>(Method::GET, "/usage"),
    route::<op::Queues>(Method::GET, "/queues"),
    route::<op::Drain>(Method::POST, "/queues/{queue}/drain").summarised("Pause a queue"),
    route::<op::Resume>(Method::POST, "/queues/{queue}/resume").summarised("Resume a queue"),
    route::<op::SetResource>(Method::PUT, "/resources/{name}"),
    route::<op::Config>(Method::GET, "/config"),
    route::<op::ApplyConfig>(Method::PUT, "/config"),
    route::<op::Snapshot>(Method::GET, "/snapshot"),
    route::<op::Events>(Method::GET, "/events"),
    route::<op::Ping>(Method::GET, "/ping"),
];

impl Route {
    /// Replaces the summary of a route that does only part of what its operation can.
    const fn summarised(mut self, summary: &'static str) -> Self {
        self.summary = summary;
        self
    }

    /// The operation's name.
    pub fn name(&self) -> &'static str {
        self.operation.map_or("submit", |operation| operation.name)
    }

    /// Changes need a login, and so do files, secrets and the configuration, whose `vars` may be secrets.
    pub fn needs_login(&self) -> bool {
        let private =
            [op::Config::DESCRIPTION, op::Files::DESCRIPTION, op::Store::DESCRIPTION, op::Secrets::DESCRIPTION];
        self.method != Method::GET || private.iter().any(|operation| operation.name == self.name())
    }
}
