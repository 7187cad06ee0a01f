//! `--dependency`, as the conditions of `after`.

use anyhow::Result;
use fairq_common::JobId;
use serde_json::{Value, json};

use crate::selection::UNFINISHED;
use crate::session::Session;
use crate::slurm::getopt::Options;
use crate::slurm::ids::Name;
use crate::slurm::look::select::{self, Selection};

const CONDITIONS: [(&str, &str); 5] =
    [("afterok", "success"), ("afternotok", "failure"), ("afterany", "end"), ("after", "start"), ("aftercorr", "each")];

pub async fn after(options: &Options, own_name: &str, session: &Session<'_>) -> Result<Vec<Value>> {
    let Some(given) = options.last_of(&["dependency"]) else { return Ok(Vec::new()) };
    let (named, is_singleton) = given.read(read)?;
    let mut after: Vec<(JobId, &str)> = Vec::new();
    for (name, on) in named {
        let jobs = select::named(std::slice::from_ref(&name), session).await?;
        // An array whose elements have several nodes is a job for each.
        let is_spread = jobs.iter().any(|job| select::place_in_array(job).is_some());
        if jobs.is_empty() {
            return Err(given.refuse(&format!("has {}, which is no job of yours", name.job)));
        } else if (name.elements.is_some() && !is_spread) || (is_spread && matches!(on, "each" | "failure")) {
            return Err(given.refuse("waits for part of an array, which fairq can't; name the array, or use aftercorr"));
        }
        after.extend(jobs.iter().map(|job| (job.id, on)));
    }
    if is_singleton {
        let (users, states) = (vec![session.own_name().await?], UNFINISHED.to_vec());
        let selection = Selection { users, states, names: vec![own_name.into()], ..Selection::default() };
        after.extend(selection.jobs(session).await?.iter().map(|job| (job.id, "end")));
    }
    Ok(after.into_iter().map(|(job, on)| json!({"job": job, "on": on})).collect())
}

/// A job, and the `on` with which fairq waits for it.
type Awaited = (Name, &'static str);

/// It also says whether `singleton` is among them.
fn read(text: &str) -> Result<(Vec<Awaited>, bool), String> {
    if text.contains(['?', '+']) {
        return Err("has ? or +TIME, and fairq waits for all of its jobs, with no delay".into());
    }
    let (mut named, mut is_singleton, mut on) = (Vec::new(), false, "end");
    for word in text.split([',', ':']).filter(|word| !word.is_empty() && text != "0") {
        match CONDITIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
            Some((_, condition)) => on = condition,
            None if word.eq_ignore_ascii_case("singleton") => is_singleton = true,
            None => named.push((
                word.parse().map_err(|_| format!("has {word:?}, which is no job id and no kind of dependency"))?,
                on,
            )),
        }
    }
    // A variable that should hold an id may be empty.
    let is_dangling =
        |part: &str| part.contains("::") || part.ends_with(':') || CONDITIONS.iter().any(|(name, _)| *name == part);
    if text.split(',').any(is_dangling) { Err("lacks a job id".into()) } else { Ok((named, is_singleton)) }
}
