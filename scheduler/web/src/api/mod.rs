//! The HTTP API. A call becomes the message that an AMQP client would send, and the leader's answer
//! is the body, byte for byte. Only the status is ours.

mod openapi;
mod routes;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Query, RawPathParams, Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, any, get, on};
use fairq_common::amqp::{REQUEST_KEY, SUBMIT_KEY};
use fairq_common::spec::{self, Reply};
use fairq_common::{Client, JobId, Refusal, limits, text, units};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use self::routes::{PREFIX, ROUTES, Route, SUBMIT};
use crate::App;
use crate::ask::{self, LONG_PATIENCE, PATIENCE};
use crate::guard::Reach;

/// The longest that `logs` waits for output, and for its worker.
const LOG_WAIT: Duration = Duration::from_secs(13);
const DEFAULT_WAIT_MS: u64 = 30_000;

type Arguments = Vec<(String, String)>;

pub fn routes() -> Router<Arc<App>> {
    let mut api = Router::new()
        .route("/openapi.json", get(async || json_body(openapi::document().to_string())))
        .route("/job.schema.json", get(async || json_body(spec::SCHEMA)));
    for route in ROUTES {
        let method = MethodFilter::try_from(route.method.clone()).expect("the table has common methods");
        let handler = move |State(app): State<Arc<App>>, request| async move {
            call(&app, route, request).await.unwrap_or_else(|refusal| refuse(&refusal))
        };
        api = api.route(route.path, on(method, handler));
    }
    let unknown = |status, what: &str| {
        let refusal = Refusal::new("unknown_op", format!("there is no such {what}; {PREFIX}/openapi.json lists them"));
        async move || (status, refuse(&refusal))
    };
    let api = api.method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED, "method"));
    Router::new().nest(PREFIX, api).route("/api/{*rest}", any(unknown(StatusCode::NOT_FOUND, "route")))
}

async fn call(app: &App, route: &Route, request: Request) -> Result<Response, Refusal> {
    let (mut parts, body) = request.into_parts();
    let reach = parts.extensions.get().copied().unwrap_or(Reach::Remote);
    let visitor = app.logins.visitor(&parts.headers, reach).await?;
    let client = if route.needs_login() { visitor.account()? } else { &visitor.client };

    let in_path =
        RawPathParams::from_request_parts(&mut parts, &()).await.map_err(|fault| invalid(fault.body_text()))?;
    let mut arguments: Arguments = in_path.iter().map(|(name, value)| (name.into(), value.into())).collect();
    arguments.extend(Query::<Arguments>::try_from_uri(&parts.uri).map_err(|fault| invalid(fault.body_text()))?.0);
    let body = read_body(Request::from_parts(parts, body)).await?;

    let answer = match route.op {
        SUBMIT if !arguments.is_empty() => return Err(invalid("a job's fields go in the body, not in the URL")),
        SUBMIT => return submit(client, &body).await,
        "wait" => return wait(client, arguments).await,
        "exec" => client.relay_once(REQUEST_KEY, &message(route.op, &arguments, &body)?, LONG_PATIENCE).await,
        "logs" => client.relay_request(&message(route.op, &arguments, &body)?, PATIENCE + LOG_WAIT).await,
        op => client.relay_request(&message(op, &arguments, &body)?, PATIENCE).await,
    };
    Ok(respond(answer.map_err(ask::refusal)?, |_| StatusCode::OK))
}

async fn read_body(request: Request) -> Result<Bytes, Refusal> {
    match timeout(LONG_PATIENCE, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(fault)) if fault.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            let limit = units::size(limits::MESSAGE_BYTES as u64);
            Err(Refusal::new("too_large", format!("the message is over the limit of {limit}")))
        }
        Ok(Err(fault)) => Err(invalid(fault.body_text())),
        Err(_) => Err(invalid("the body did not arrive within a minute")),
    }
}

/// Joins `op`, the URL's arguments and the body's fields. Nothing is replaced, so the leader refuses
/// a field that is there twice, such as a second `op`.
fn message(op: &str, arguments: &Arguments, body: &[u8]) -> Result<Vec<u8>, Refusal> {
    let mut fields = vec![format!(r#""op":{}"#, json!(op))];
    fields.extend(arguments.iter().map(|(name, value)| format!("{}:{}", json!(name), json!(value))));
    let body = text::decode(body).map_err(|cause| invalid(format!("the body is not text: {cause}")))?;
    if !body.trim().is_empty() {
        let raw: &RawValue =
            serde_json::from_str(&body).map_err(|error| invalid(format!("the body is not JSON: {error}")))?;
        let inner = raw.get().strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
        let inner =
            inner.ok_or_else(|| invalid(format!("expected a JSON object, and got {}", text::excerpt(raw.get()))))?;
        fields.extend(Some(inner.to_owned()).filter(|inner| !inner.trim().is_empty()));
    }
    Ok(format!("{{{}}}", fields.join(",")).into_bytes())
}

async fn submit(client: &Client, body: &[u8]) -> Result<Response, Refusal> {
    // One that can't be read goes to the leader too, which keeps it with the reason.
    let jobs = spec::parse(body).map(|submission| submission.jobs).unwrap_or_default();
    let patience = match jobs.iter().position(|(_, reply)| *reply == Reply::Finished) {
        None => LONG_PATIENCE,
        Some(_) if jobs.len() == 1 => Duration::from_millis(limits::DURATION_MS),
        at => {
            let message = "reply is \"finished\", which a list can't have over HTTP; wait for each job instead";
            return Err(Refusal::new("invalid_job", message).at("reply").in_list(at));
        }
    };
    let answer = client.relay_once(SUBMIT_KEY, body, patience).await.map_err(ask::refusal)?;
    let id = serde_json::from_slice(&answer).ok().and_then(|outline: Outline| outline.id);
    let is_new = |outline: &Outline| outline.job.is_none() && !outline.duplicate;
    let mut response = respond(answer, |outline| if is_new(outline) { StatusCode::CREATED } else { StatusCode::OK });
    let location = id.and_then(|id| HeaderValue::try_from(format!("{PREFIX}/jobs/{id}")).ok());
    response.headers_mut().extend(location.map(|location| (axum::http::header::LOCATION, location)));
    Ok(response)
}

/// It polls, since the request `wait` is stored with the job, and a read must change nothing.
async fn wait(client: &Client, mut arguments: Arguments) -> Result<Response, Refusal> {
    let ms = match arguments.iter().position(|(name, _)| name == "timeout").map(|at| arguments.remove(at).1) {
        Some(given) => units::parse_duration(&given)
            .map_err(|cause| invalid(format!("timeout is {:?}, which {cause}", text::excerpt(&given))).at("timeout"))?,
        None => DEFAULT_WAIT_MS,
    };
    let (message, began, limit) = (message("status", &arguments, b"")?, Instant::now(), Duration::from_millis(ms));
    let is_open = |outline: &Outline| outline.job.as_ref().is_some_and(|job| !job.state.is_final());
    loop {
        let answer = client.relay_request(&message, PATIENCE).await.map_err(ask::refusal)?;
        let response = respond(answer, |outline| if is_open(outline) { StatusCode::ACCEPTED } else { StatusCode::OK });
        let left = limit.saturating_sub(began.elapsed());
        if response.status() != StatusCode::ACCEPTED || left.is_zero() {
            return Ok(response);
        }
        sleep((began.elapsed() / 4).clamp(Duration::from_millis(10), Duration::from_secs(1)).min(left)).await;
    }
}

/// What the status of an answer depends on.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    error: Option<Refusal>,
    id: Option<JobId>,
    duplicate: bool,
    job: Option<JobState>,
}

#[derive(Deserialize)]
struct JobState {
    state: fairq_common::State,
}

fn respond(answer: Vec<u8>, if_ok: impl FnOnce(&Outline) -> StatusCode) -> Response {
    let outline: Outline = serde_json::from_slice(&answer).unwrap_or_default();
    match &outline.error {
        Some(refusal) => refuse(refusal),
        None => (if_ok(&outline), json_body(answer)).into_response(),
    }
}

pub fn refuse(refusal: &Refusal) -> Response {
    let body = format!(r#"{{"ok":false,"error":{}}}"#, serde_json::to_string(refusal).unwrap_or_default());
    let advice = match ask::status_of(refusal) {
        StatusCode::UNAUTHORIZED => Some([("www-authenticate", r#"Basic realm="fairq", charset="UTF-8""#)]),
        _ => refusal.is_temporary().then_some([("retry-after", "2")]),
    };
    (ask::status_of(refusal), advice, json_body(body)).into_response()
}

fn json_body(body: impl Into<Bytes>) -> Response {
    ([("content-type", "application/json")], body.into()).into_response()
}

fn invalid(message: impl Into<String>) -> Refusal {
    Refusal::new("invalid_request", message)
}

#[test]
fn neither_the_url_nor_the_body_can_replace_the_op_or_the_job() {
    let parse = |arguments: &[(&str, &str)], body: &str| {
        let arguments = arguments.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        fairq_common::request::parse(&message("status", &arguments, body.as_bytes())?)
    };
    assert!(parse(&[("job", "1")], "\u{feff} { } ").is_ok());
    assert_eq!(parse(&[("job", "1"), ("op", "cancel")], "").unwrap_err().message, "op is given twice");
    assert_eq!(parse(&[("job", "1")], r#"{"op": "cancel"}"#).unwrap_err().message, "op is given twice");
    assert_eq!(parse(&[("job", "1")], r#"{"job": 2}"#).unwrap_err().message, "job is given twice");
    assert_eq!(parse(&[("job", r#"1","op":"cancel"#)], "").unwrap_err().field.as_deref(), Some("job"));
    assert_eq!(parse(&[("job", "1")], "[]").unwrap_err().code, "invalid_request");
}
