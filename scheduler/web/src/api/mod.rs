//! The HTTP API. A call becomes the message that an AMQP client would send, and the leader's answer
//! is the body, byte for byte, unless private text has to be hidden. This module adds only the status.

mod files;
pub mod openapi;
mod routes;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{FromRequestParts, Query, RawPathParams, Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, any, get, on};
use fairq_common::amqp::SUBMIT_KEY;
use fairq_common::api::{self, Description, Operation, Timing, answer, op};
use fairq_common::spec::{self, Reply};
use fairq_common::{Refusal, limits, text, units};
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};

use self::routes::{PREFIX, ROUTES, Route};
use crate::App;
use crate::errors;
use crate::guard::Reach;
use crate::login::Visitor;
use crate::login::visitor::{read, unless_refused};

const SUBMIT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_WAIT_MS: u64 = 30_000;

/// The names and values of a URL or a form.
pub type Arguments = Vec<(String, String)>;

pub fn routes() -> Router<Arc<App>> {
    let mut api = files::routes()
        .route("/openapi.json", get(async || json_body(openapi::document().to_string())))
        .route("/job.schema.json", get(async || json_body(spec::SCHEMA.as_str())));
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
    if route.needs_login() {
        visitor.account()?;
    }

    let in_path =
        RawPathParams::from_request_parts(&mut parts, &()).await.map_err(|fault| invalid(fault.body_text()))?;
    let mut arguments: Arguments = in_path.iter().map(|(name, value)| (name.into(), value.into())).collect();
    arguments.extend(Query::<Arguments>::try_from_uri(&parts.uri).map_err(|fault| invalid(fault.body_text()))?.0);
    let login = visitor.login.as_deref();
    let (body, _place) = app.bounds.read_body(login, Request::from_parts(parts, body)).await?;

    let Some(operation) = route.operation else {
        if !arguments.is_empty() {
            return Err(invalid("a job's fields go in the body, not in the URL"));
        }
        return submit(app, &visitor, &body).await;
    };
    let is_long = matches!(operation.timing, Timing::LongPoll | Timing::AtTheEnd);
    let _place = is_long.then(|| app.bounds.long_calls.take(login)).transpose()?;
    match operation.timing {
        Timing::AtTheEnd => wait(&visitor, arguments).await,
        _ => Ok(json_body(visitor.relay(operation, &message(operation, &arguments, &body)?).await?)),
    }
}

/// Removes the first argument of this name, and gives its value.
pub fn take_argument(arguments: &mut Arguments, name: &str) -> Option<String> {
    arguments.iter().position(|(other, _)| other == name).map(|at| arguments.remove(at).1)
}

/// Joins `op`, the URL's arguments and the body's fields. Nothing is replaced, so the leader refuses
/// a field that is there twice, such as a second `op`.
pub fn message(operation: &Description, arguments: &Arguments, body: &[u8]) -> Result<Vec<u8>, Refusal> {
    let mut fields = vec![format!(r#""op":{}"#, json!(operation.name))];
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

async fn submit(app: &App, visitor: &Visitor, body: &[u8]) -> Result<Response, Refusal> {
    // A submission that can't be read goes to the leader too, which keeps it with the reason.
    let jobs = spec::parse(body).map(|submission| submission.jobs).unwrap_or_default();
    let (patience, _place) = match jobs.iter().position(|(_, reply)| *reply == Reply::Finished) {
        None => (SUBMIT_TIMEOUT, None),
        Some(_) if jobs.len() == 1 => {
            (Duration::from_millis(limits::DURATION_MS), Some(app.bounds.long_calls.take(visitor.login.as_deref())?))
        }
        at => {
            let message = "reply is \"finished\", which a list can't have over HTTP; wait for each job instead";
            return Err(Refusal::new("invalid_job", message).at("reply").in_list(at));
        }
    };
    let answer = unless_refused(visitor.account()?.relay_once(SUBMIT_KEY, body, patience).await)?;
    let answer::Accepted { id, duplicate, job, .. } = read(&answer)?;
    let status = if job.is_none() && !duplicate { StatusCode::CREATED } else { StatusCode::OK };
    let mut response = (status, json_body(answer)).into_response();
    let location = id.and_then(|id| HeaderValue::try_from(format!("{PREFIX}/jobs/{id}")).ok());
    response.headers_mut().extend(location.map(|location| (axum::http::header::LOCATION, location)));
    Ok(response)
}

/// This polls `status`, since the request `wait` is stored with the job, and a read must change nothing.
async fn wait(visitor: &Visitor, mut arguments: Arguments) -> Result<Response, Refusal> {
    let ms = match take_argument(&mut arguments, "timeout") {
        Some(given) => units::parse_duration(&given)
            .map_err(|cause| invalid(format!("timeout is {:?}, which {cause}", text::excerpt(&given))).at("timeout"))?,
        None => DEFAULT_WAIT_MS,
    };
    let status = op::Status::DESCRIPTION;
    let (message, began, limit) = (message(status, &arguments, b"")?, Instant::now(), Duration::from_millis(ms));
    loop {
        let answer = visitor.relay(status, &message).await?;
        let answer::Status { job } = read(&answer)?;
        let left = limit.saturating_sub(began.elapsed());
        if job.state.is_final() {
            return Ok(json_body(answer));
        } else if left.is_zero() {
            return Ok((StatusCode::ACCEPTED, json_body(answer)).into_response());
        }
        sleep((began.elapsed() / 4).clamp(Duration::from_millis(10), Duration::from_secs(1)).min(left)).await;
    }
}

pub fn refuse(refusal: &Refusal) -> Response {
    let advice = match errors::status_of(refusal) {
        StatusCode::UNAUTHORIZED => Some([("www-authenticate", r#"Basic realm="fairq", charset="UTF-8""#)]),
        _ => refusal.is_temporary().then_some([("retry-after", "2")]),
    };
    (errors::status_of(refusal), advice, json_body(api::failure(refusal))).into_response()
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
        fairq_common::request::parse(&message(op::Status::DESCRIPTION, &arguments, body.as_bytes())?)
    };
    assert!(parse(&[("job", "1")], "\u{feff} { } ").is_ok());
    assert_eq!(parse(&[("job", "1"), ("op", "cancel")], "").unwrap_err().message, "op is given twice");
    assert_eq!(parse(&[("job", "1")], r#"{"op": "cancel"}"#).unwrap_err().message, "op is given twice");
    assert_eq!(parse(&[("job", "1")], r#"{"job": 2}"#).unwrap_err().message, "job is given twice");
    assert_eq!(parse(&[("job", r#"1","op":"cancel"#)], "").unwrap_err().field.as_deref(), Some("job"));
    assert_eq!(parse(&[("job", "1")], "[]").unwrap_err().code, "invalid_request");
}
