//! The buttons. A button's form has the fields of a request.

use axum::response::Redirect;
use axum::{Extension, Form};
use fairq_common::Refusal;
use fairq_common::api::argument::{Argument, Number};
use fairq_common::api::{Description, Operation, op};

use super::{Problem, ROWS, Visit};
use crate::api;

const ALLOWED: [&Description; 13] = [
    op::Cancel::DESCRIPTION,
    op::Retry::DESCRIPTION,
    op::Update::DESCRIPTION,
    op::Requeue::DESCRIPTION,
    op::PauseSchedule::DESCRIPTION,
    op::ResumeSchedule::DESCRIPTION,
    op::RunSchedule::DESCRIPTION,
    op::RemoveSchedule::DESCRIPTION,
    op::Drain::DESCRIPTION,
    op::Resume::DESCRIPTION,
    op::RemoveWorker::DESCRIPTION,
    op::RemoveReservation::DESCRIPTION,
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
    Ok(Redirect::to(if name == op::RemoveWorker::DESCRIPTION.name { "/workers" } else { &visit.here }))
}

/// The buttons under the list of jobs, for each job that is ticked. The list then says how many were changed.
pub(super) async fn press_for_each(
    Extension(visit): Extension<Visit>,
    Form(mut arguments): Form<api::Arguments>,
) -> Result<Redirect, Problem> {
    visit.visitor.account()?;
    let action = api::take_argument(&mut arguments, "action").unwrap_or_default();
    let ids = arguments.iter().map(|(_, id)| Number::parse("job", id)).collect::<Result<Vec<_>, _>>()?;
    if ids.len() > ROWS {
        return Err(Refusal::new("invalid_request", format!("at most {ROWS} jobs can be changed at once here")).into());
    }
    let (visitor, mut changed, mut refused) = (&visit.visitor, 0, 0);
    // The newest is first, so a job is cancelled before what it waits for, and must be retried after it.
    for id in if action == "retry" { ids.into_iter().rev().collect() } else { ids } {
        let job = id.into();
        let result = match action.as_str() {
            "cancel" => match visitor.call(op::Status { job: id.into() }).await {
                Ok(status) if status.job.state.is_final() => Err(Refusal::new("conflict", "it has ended")),
                _ => visitor.call(op::Cancel { job, tasks: None }).await.map(drop),
            },
            "retry" => visitor.call(op::Retry { job, ..op::Retry::default() }).await.map(drop),
            "hold" | "release" => {
                visitor.call(op::Update { job, hold: Some(action == "hold"), ..op::Update::default() }).await.map(drop)
            }
            _ => return Err(Refusal::new("unknown_op", "action is not one of cancel, retry, hold, release").into()),
        };
        match result {
            Ok(()) => changed += 1,
            Err(refusal) if refusal.is_temporary() => return Err(refusal.into()),
            Err(_) => refused += 1,
        }
    }
    let query = visit.here.split_once('?').map_or("", |(_, query)| query).split('&');
    let kept = query.filter(|pair| !pair.is_empty() && !pair.starts_with("changed=") && !pair.starts_with("refused="));
    Ok(Redirect::to(&format!(
        "/jobs?changed={changed}&refused={refused}{}",
        String::from_iter(kept.flat_map(|pair| ["&", pair]))
    )))
}
