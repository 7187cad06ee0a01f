//! Schedules, with their next firing and their last results.

use askama::Template;
use axum::Extension;
use fairq_common::api::argument::Name;
use fairq_common::api::{answer, op};
use fairq_common::view::{Firing, Schedule};

use super::{Page, PageResult, ROWS, Visit, argument};
use crate::text::{Amount, Moment};

#[derive(Template)]
#[template(path = "schedules.html")]
struct Schedules<'a> {
    visit: &'a Visit,
    schedules: Vec<Schedule>,
    next: Option<String>,
}

pub(super) async fn list(Extension(visit): Extension<Visit>) -> PageResult {
    let (cursor, user) = (Some(visit.params.cursor.clone()), argument::<Name>("user", &visit.params.user)?);
    let answer::Schedules { schedules, next } =
        visit.visitor.call(op::Schedules { cursor, limit: Some(ROWS as u64), user }).await?;
    Ok(Page::new("Schedules", &Schedules { visit: &visit, schedules, next }))
}

impl Schedules<'_> {
    fn link(&self, firing: &Firing) -> Option<String> {
        firing.jobs.map(|[first, last]| format!("/jobs/{first}{}", if first == last { "" } else { "/graph" }))
    }

    fn describe(&self, firing: &Firing) -> String {
        let outcome = firing.refused.as_ref().map_or(firing.state.to_string(), |code| format!("refused as {code}"));
        let skipped = if firing.skipped > 0 {
            format!("; {} skipped for it", firing.skipped.of("firing"))
        } else {
            String::new()
        };
        format!("{}: {outcome}{skipped}", firing.at)
    }
}
