//! The buttons. A button's form has the fields of a request.

use axum::response::Redirect;
use axum::{Extension, Form};
use fairq_common::Refusal;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::{Problem, Visit};
use crate::ask::ask;

const OPS: [&str; 6] = ["cancel", "retry", "update", "drain", "resume", "set_resource"];

pub(super) async fn carry_out(
    Extension(visit): Extension<Visit>,
    Form(request): Form<Map<String, Value>>,
) -> Result<Redirect, Problem> {
    let client = visit.visitor.account()?;
    if !OPS.iter().any(|op| request.get("op").is_some_and(|asked| asked == op)) {
        return Err(Refusal::new("unknown_op", format!("op is not one of {}", OPS.join(", "))).into());
    }
    let changes_job = request.contains_key("job");
    ask::<IgnoredAny>(client, &request.into()).await?;
    if !changes_job {
        visit.app.watch.outdate();
    }
    Ok(Redirect::to(&visit.here))
}
