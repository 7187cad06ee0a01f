//! Requests to the leader, and what their failures mean in HTTP.

use std::time::Duration;

use axum::http::StatusCode;
use fairq_common::{Client, Error, Refusal};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Long enough for a standby to take over.
pub const PATIENCE: Duration = Duration::from_secs(6);
/// For a message that is sent only when a scheduler is known to be there.
pub const LONG_PATIENCE: Duration = Duration::from_secs(60);

pub async fn ask<T: DeserializeOwned>(client: &Client, request: &Value) -> Result<T, Refusal> {
    client.request_within(request, PATIENCE).await.map_err(refusal)
}

/// One page of any list.
#[derive(Deserialize)]
pub struct List<T> {
    #[serde(alias = "jobs", alias = "tasks", alias = "workers", alias = "bookings", alias = "users")]
    #[serde(alias = "queues", alias = "rejected", alias = "usage")]
    pub items: Vec<T>,
    pub next: Option<String>,
}

/// Every page of a list.
pub async fn ask_all<T: DeserializeOwned>(client: &Client, mut request: Value) -> Result<Vec<T>, Refusal> {
    let mut all = Vec::new();
    loop {
        let List { items, next } = ask(client, &request).await?;
        all.extend(items);
        let Some(next) = next else { return Ok(all) };
        request["cursor"] = next.into();
    }
}

pub fn refusal(error: Error) -> Refusal {
    match error {
        Error::Refused(refusal) => refusal,
        Error::Settings(cause) if cause.contains("lacks a permission") => Refusal::new("forbidden", cause),
        Error::Unanswered(cause) => Refusal::new("unanswered", cause),
        other => Refusal::new("unavailable", other.to_string()),
    }
}

pub fn status_of(refusal: &Refusal) -> StatusCode {
    match refusal.code.as_str() {
        "unauthenticated" => StatusCode::UNAUTHORIZED,
        "forbidden" => StatusCode::FORBIDDEN,
        "not_found" | "unknown_host" => StatusCode::NOT_FOUND,
        "conflict" | "key_conflict" | "no_room" | "host_unavailable" | "host_not_held" => StatusCode::CONFLICT,
        "gone" => StatusCode::GONE,
        "too_large" => StatusCode::PAYLOAD_TOO_LARGE,
        "busy" => StatusCode::TOO_MANY_REQUESTS,
        "damaged" | "undeliverable" => StatusCode::INTERNAL_SERVER_ERROR,
        "unavailable" => StatusCode::SERVICE_UNAVAILABLE,
        "unanswered" => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::BAD_REQUEST,
    }
}
