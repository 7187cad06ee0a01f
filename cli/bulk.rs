//! Sends one change to each of the chosen jobs, and says what became of them.

use std::process::ExitCode;

use anyhow::Result;
use fairq_common::api::Operation;
use fairq_common::request::JobRef;
use fairq_common::{Error, JobId, Refusal, text};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::output::{note, print_json, print_line};
use crate::selection::Chosen;
use crate::session::Session;

const AT_ONCE: usize = 64;
const REFUSALS_SHOWN: usize = 10;

/// One job's refusal doesn't keep the others from their turn. `done` is the past tense, as in `cancelled`.
pub async fn change<O: Operation>(
    chosen: Chosen,
    session: &Session<'_>,
    done: &str,
    request: impl Fn(JobRef) -> O,
    print: impl Fn(O::Answer) -> Result<()>,
) -> Result<ExitCode> {
    let mut refused = 0;
    match chosen {
        Chosen::Named(jobs) => {
            // A key takes two requests, so among keys the order of the changes would be lost.
            let at_once = if jobs.iter().all(|job| job.0.parse::<JobId>().is_ok()) { AT_ONCE } else { 1 };
            let mut answers = stream::iter(&jobs).map(|job| session.ask(job, &request)).buffered(at_once);
            while let Some(answer) = answers.next().await {
                match answer {
                    Err(Error::Refused(refusal)) => {
                        if session.wants_json() {
                            print_json(&json!({"ok": false, "error": refusal}))?;
                        }
                        note(refusal);
                        refused += 1;
                    }
                    answer => session.show(&answer?, &print)?,
                }
            }
        }
        Chosen::Listed(jobs) => {
            let (changed, refusals) = change_all(jobs.iter().map(|job| job.id), session, request).await?;
            refused = refusals.len();
            refusals.iter().take(REFUSALS_SHOWN).for_each(|(id, refusal)| note(format_args!("job {id}: {refusal}")));
            let errors = Vec::from_iter(refusals.iter().map(|(id, error)| json!({"job": id, "error": error})));
            let rest = if refused > 0 { format!("; {refused} refused") } else { String::new() };
            session.print(&json!({"ok": refused == 0, "ids": changed, "refused": errors}).to_string(), || {
                print_line(format_args!("{done} {}{rest}", text::count(changed.len() as u64, "job")))
            })?;
        }
    }
    Ok(if refused > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn change_all<O: Operation>(
    ids: impl Iterator<Item = JobId>,
    session: &Session<'_>,
    request: impl Fn(JobRef) -> O,
) -> Result<(Vec<JobId>, Vec<(JobId, Refusal)>)> {
    let one = async |id| (id, session.call_patiently(&request(session.reference(id))).await);
    let (mut answers, mut changed, mut refusals) =
        (stream::iter(ids).map(one).buffered(AT_ONCE), Vec::new(), Vec::new());
    while let Some((id, answer)) = answers.next().await {
        match answer {
            Ok(_) => changed.push(id),
            Err(Error::Refused(refusal)) => refusals.push((id, refusal)),
            Err(error) => return Err(error.into()),
        }
    }
    Ok((changed, refusals))
}
