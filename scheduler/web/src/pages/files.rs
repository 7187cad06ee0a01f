//! The files that one task has collected, with previews.

use askama::Template;
use axum::Extension;
use axum::extract::Path;
use fairq_common::api::argument::{Argument, Number};
use fairq_common::api::op;
use fairq_common::files::Entry;
use fairq_common::{JobId, text as words};
use futures_util::{StreamExt, stream};

use super::{Page, PageResult, Visit, argument, slice};
use crate::stored_file::{StoredTree, encode_path, picture_type};
use crate::text::Amount;

const PREVIEW_BYTES: usize = 2000;
const LARGEST_PICTURE: u64 = 20 << 20;
const PREVIEWS_AT_ONCE: usize = 4;
/// The tasks that the page links to.
const TASKS_SHOWN: u64 = 24;

#[derive(Template)]
#[template(path = "files.html")]
struct FilesPage<'a> {
    visit: &'a Visit,
    id: JobId,
    task: u64,
    tasks: Vec<u64>,
    /// It has none if the task has stored nothing.
    attempt: Option<u32>,
    files: Vec<File>,
    next: Option<String>,
}

struct File {
    path: String,
    url: String,
    size: Option<String>,
    link: Option<String>,
    is_picture: bool,
    text: Option<String>,
}

pub(super) async fn show(Extension(visit): Extension<Visit>, Path(id): Path<String>) -> PageResult {
    let (id, chosen) = (Number::parse("job", &id)?, argument::<Number>("task", &visit.params.task)?);
    visit.visitor.account()?;
    let _place = visit.app.bounds.downloads.take(visit.visitor.login.as_deref())?;
    let cursor = chosen.map(|task| task.saturating_sub(TASKS_SHOWN / 2).to_string());
    let trees =
        visit.visitor.call(op::Files { job: id.into(), cursor, limit: Some(TASKS_SHOWN), checkpoint: None }).await?;
    let tasks = Vec::from_iter(trees.files.iter().map(|tree| tree.task));
    let task = chosen.or(tasks.first().copied()).unwrap_or(0);
    let (mut files, mut next, mut attempt) = (Vec::new(), None, None);
    if let Some(tree) = StoredTree::of(&visit.visitor, id, task).await? {
        let listed = tree.manifest.entries.iter().filter(|entry| entry.size.is_some() || entry.link.is_some());
        let (entries, cursor) = slice(listed.collect(), &visit.params.cursor);
        let shown = Vec::from_iter(entries.into_iter().map(|entry| describe(&tree, entry, id, task)));
        (files, next, attempt) =
            (stream::iter(shown).buffered(PREVIEWS_AT_ONCE).collect().await, cursor, Some(tree.attempt));
    }
    let mut page =
        Page::new(format!("Files of job {id}"), &FilesPage { visit: &visit, id, task, tasks, attempt, files, next });
    page.is_live = false;
    Ok(page)
}

async fn describe(tree: &StoredTree, entry: &Entry, job: JobId, task: u64) -> File {
    let path = &entry.path.0;
    let is_picture = picture_type(path).is_some() && entry.size.is_some_and(|size| size <= LARGEST_PICTURE);
    File {
        path: path.display().to_string(),
        url: format!("/api/v1/jobs/{job}/files/{task}/{}", encode_path(path)),
        size: entry.size.map(|size| size.size()),
        link: entry.link.as_ref().map(|target| target.0.display().to_string()),
        is_picture,
        text: if is_picture { None } else { start_of_text(tree, entry).await },
    }
}

/// The start of a file that is text, as far as that can be told from its start.
async fn start_of_text(tree: &StoredTree, entry: &Entry) -> Option<String> {
    let (size, pieces) = tree.read(&entry.path.0).ok()?;
    let first = Box::pin(pieces).next().await?.ok()?;
    let start = &first[..first.len().min(PREVIEW_BYTES)];
    // The cut may fall within a character.
    let cuts = if size == start.len() as u64 { 0..1 } else { 0..4 };
    let text = cuts.into_iter().find_map(|cut| words::decode(&start[..start.len().saturating_sub(cut)]).ok())?;
    let more = if size > start.len() as u64 { "…" } else { "" };
    (!text.contains('\0')).then(|| format!("{text}{more}"))
}
