//! The form that submits a job. It checks nothing: the leader does, and names the field.

use std::collections::BTreeMap;

use askama::Template;
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use fairq_common::api::answer::Queue;
use fairq_common::api::op;
use fairq_common::{Refusal, text};
use serde_json::value::{RawValue, to_raw_value};

use super::{Page, PageResult, Problem, Visit, non_blank};
use crate::errors;

/// The form's field for further fields, as JSON.
const MORE: &str = "more";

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
    form(&visit, &Values::new(), None).await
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
    let login = visit.visitor.login.as_deref().unwrap_or_default();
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
