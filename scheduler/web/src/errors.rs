//! What the client's errors and the leader's refusals mean in HTTP.

use axum::http::StatusCode;
use fairq_common::{Error, Refusal};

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
        "no_store" => StatusCode::CONFLICT,
        "store_full" => StatusCode::INSUFFICIENT_STORAGE,
        "gone" => StatusCode::GONE,
        "too_large" => StatusCode::PAYLOAD_TOO_LARGE,
        "busy" => StatusCode::TOO_MANY_REQUESTS,
        "damaged" | "store_failed" | "undeliverable" | "internal" => StatusCode::INTERNAL_SERVER_ERROR,
        "unavailable" => StatusCode::SERVICE_UNAVAILABLE,
        "unanswered" => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::BAD_REQUEST,
    }
}
