//! The form that submits a job. It checks nothing: the leader does, and names the field.

use std::collections::BTreeMap;

use askama::Template;
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use fairq_common::api::answer::Queue;
use fairq_common::api::argument::Number;
use fairq_common::api::op;
use fairq_common::spec::NOT_FOR_A_RERUN;
use fairq_common::{JobId, Json, Refusal, fields, text};
use serde_json::value::{RawValue, to_raw_value};

use super::{Page, PageResult, Problem, Visit, argument, non_blank};
use crate::errors;

/// The form's field for further fields, as JSON.
const MORE: &str = "more";

/// The fields that the form has an input for.
const INPUTS: [&str; 12] = [
    "command",
    "gpus",
    "gpu_memory",
    "cpus",
    "memory",
    "time_limit",
    "image",
    "name",
    "queue",
    "priority",
    "array",
    "cwd",
];

type Values = BTreeMap<String, String>;

#[derive(Template)]
#[template(path = "submit.html")]
struct Submit<'a> {
    values: &'a Values,
    fault: Option<&'a Refusal>,
    queues: Vec<Queue>,
    login: &'a str,
}

pub(super) async fn show(Extension(visit): Extension<Visit>) -> PageResult {
    let values = match argument::<Number>("like", &visit.params.like)? {
        Some(id) => values_like(&visit, id).await?,
        None => Values::new(),
    };
    form(&visit, &values, None).await
}

/// The form as it would submit an earlier job again. What its own inputs would alter goes among the further fields.
async fn values_like(visit: &Visit, id: JobId) -> Result<Values, Refusal> {
    let has_started = visit.visitor.call(op::Status { job: id.into() }).await?.job.started_at.is_some();
    let spec = visit.visitor.call(op::Spec { job: id.into() }).await?.spec;
    let (mut values, mut more) = (Values::new(), BTreeMap::new());
    for (name, raw) in fields::entries(spec.raw()).unwrap_or_default() {
        let input = if name == "script" { "command" } else { &name };
        let is_unchanged = |text: &String| {
            (input != "command" || text.starts_with("#!") == (name == "script"))
                && text.trim() == text.strip_suffix('\n').unwrap_or(text)
                && crate::text::is_visible(text)
        };
        match fields::scalar(raw).ok().filter(|text| INPUTS.contains(&input) && is_unchanged(text)) {
            _ if NOT_FOR_A_RERUN.contains(&&*name) || (has_started && name == "after") => {}
            Some(text) => _ = values.insert(input.into(), text),
            None => _ = more.insert(name, raw),
        }
    }
    if !more.is_empty() {
        values.insert(MORE.into(), crate::text::with_json_escapes(&fields::indented(Json::of(&more).raw())));
    }
    Ok(values)
}

pub(super) async fn send(Extension(visit): Extension<Visit>, Form(values): Form<Values>) -> Result<Response, Problem> {
    let client = visit.visitor.account()?;
    match async { client.submit(&job(&values)?).await.map_err(errors::refusal) }.await {
        Ok(accepted) => Ok(Redirect::to(&format!("/jobs/{}", accepted.ids.first().unwrap_or(&0))).into_response()),
        Err(refusal) => Ok(form(&visit, &values, Some(&refusal)).await.into_response()),
    }
}

async fn form(visit: &Visit, values: &Values, fault: Option<&Refusal>) -> PageResult {
    visit.visitor.account()?;
    // What was typed must come back even when the cluster doesn't answer.
    let queues = visit.visitor.call(op::Queues {}).await.map(|answer| answer.queues).unwrap_or_default();
    let user = visit.visitor.call(op::Ping {}).await.ok().and_then(|ping| ping.user);
    let login = user.as_deref().or(visit.visitor.login.as_deref()).unwrap_or_default();
    let mut page = Page::new("Submit a job", &Submit { values, fault, queues, login });
    (page.is_live, page.status) = (false, fault.map_or(page.status, errors::status_of));
    Ok(page)
}

fn job(values: &Values) -> Result<BTreeMap<String, Box<RawValue>>, Refusal> {
    let invalid = |field, message: String| Refusal::new("invalid_job", message).at(field);
    let more = values.get(MORE).and_then(|more| non_blank(more)).unwrap_or("{}");
    let mut job: BTreeMap<String, Box<RawValue>> = serde_json::from_str(more)
        .map_err(|error| invalid(MORE, format!("the further fields are not a JSON object: {error}")))?;
    job.remove("reply");
    for (name, value) in values.iter().filter(|(name, _)| *name != MORE) {
        let Some(value) = non_blank(value) else { continue };
        let name = if name == "command" && value.starts_with("#!") { "script" } else { name };
        let value = to_raw_value(&text::unix_lines(value)).map_err(|error| invalid(name, error.to_string()))?;
        if job.insert(name.into(), value).is_some() {
            return Err(invalid(name, format!("{name} is given twice")));
        }
    }
    Ok(job)
}

impl Submit<'_> {
    fn value(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    fn is_at_fault(&self, name: &str) -> bool {
        self.fault.is_some_and(|fault| fault.field.as_deref() == Some(name))
    }
}
