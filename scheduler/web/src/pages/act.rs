//! The buttons. A button's form has the fields of a request.

use axum::response::Redirect;
use axum::{Extension, Form};
use fairq_common::Refusal;
use fairq_common::api::{Description, Operation, op};

use super::{Problem, Visit};
use crate::api;

const ALLOWED: [&Description; 6] = [
    op::Cancel::DESCRIPTION,
    op::Retry::DESCRIPTION,
    op::Update::DESCRIPTION,
    op::Drain::DESCRIPTION,
    op::Resume::DESCRIPTION,
    op::SetResource::DESCRIPTION,
];

pub(super) async fn press(
    Extension(visit): Extension<Visit>,
    Form(mut arguments): Form<api::Arguments>,
) -> Result<Redirect, Problem> {
    visit.visitor.account()?;
    let name = api::take_argument(&mut arguments, "op").unwrap_or_default();
    let Some(operation) = ALLOWED.into_iter().find(|operation| operation.name == name) else {
        let names = ALLOWED.map(|operation| operation.name).join(", ");
        return Err(Refusal::new("unknown_op", format!("op is not one of {names}")).into());
    };
    visit.visitor.relay(operation, &api::message(operation, &arguments, b"")?).await?;
    if arguments.iter().all(|(name, _)| name != "job") {
        visit.app.cache.invalidate();
    }
    Ok(Redirect::to(&visit.here))
}
