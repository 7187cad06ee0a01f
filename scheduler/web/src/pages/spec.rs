//! A job as it was submitted.

use askama::Template;
use axum::Extension;
use axum::extract::Path;
use fairq_common::api::argument::{Argument, Number};
use fairq_common::api::op;
use fairq_common::{JobId, Json, fields, text};

use super::{Page, PageResult, Visit};

/// The API has all of it.
const SHOWN_BYTES: usize = 256 << 10;

#[derive(Template)]
#[template(path = "spec.html")]
struct SpecPage<'a> {
    visit: &'a Visit,
    id: JobId,
    fields: String,
    script: Option<String>,
}

pub(super) async fn show(Extension(visit): Extension<Visit>, Path(id): Path<String>) -> PageResult {
    #[derive(serde::Deserialize)]
    struct WithScript {
        script: String,
    }
    let id = Number::parse("job", &id)?;
    let spec: Json = visit.visitor.call(op::Spec { job: id.into() }).await?.spec;
    let script =
        spec.parse().ok().filter(|_| visit.may_act()).map(|WithScript { script }| text::shorten(&script, SHOWN_BYTES));
    let page =
        SpecPage { visit: &visit, id, fields: text::shorten(&fields::indented(spec.raw()), SHOWN_BYTES), script };
    let mut page = Page::new(format!("Job {id} as submitted"), &page);
    page.is_live = false;
    Ok(page)
}
