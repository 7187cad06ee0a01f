//! The stage that gathers a task's variables: the cluster's, then the job's, then fairq's own.

use std::fs;
use std::path::Path;

use fairq_common::protocol::{Call, End};

use super::{Input, Launch, card_variables, rendezvous};
use crate::container::Settings;
use crate::keeper::TAG;
use crate::keeper::workspace::Workspace;

/// A job can't set these. One that is submitted from a task may have exported that task's.
const FACTS: [&str; 5] = ["FAIRQ_INPUT", "FAIRQ_INPUT_FILE", "FAIRQ_JOB_ID", "FAIRQ_TASK_INDEX", "FAIRQ_ATTEMPT"];

pub fn gather(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    let (assignment, leg) = (launch.assignment, launch.leg);
    let has_own = |name: &str| leg.spec.env.contains_key(name) || assignment.vars.contains_key(name);
    let mut facts = vec![(TAG, workspace.id.to_string()), ("FAIRQ_WORKER", workspace.setup.worker.clone())];
    facts.extend(card_variables::of(&workspace.cards, &assignment.booking, &leg.spec, has_own));
    if let (Some(gang), Some(host_file)) = (launch.rendezvous(), &launch.host_file) {
        facts.extend(gang.variables(host_file, has_own));
    }
    if let Some(Call(task, attempt, _)) = launch.call {
        facts.push(("FAIRQ_JOB_ID", leg.job.to_string()));
        facts.extend([("FAIRQ_TASK_INDEX", task.to_string()), ("FAIRQ_ATTEMPT", attempt.to_string())]);
    }
    facts.extend(launch.input.take().map(|input| match input {
        Input::Inline(text) => ("FAIRQ_INPUT", text),
        Input::File(path) => ("FAIRQ_INPUT_FILE", path),
    }));
    let is_fact = |name: &str| {
        FACTS.contains(&name) || rendezvous::FACTS.contains(&name) || card_variables::FACTS.contains(&name)
    };
    let given = assignment.vars.iter().chain(&leg.spec.env).filter(|(name, _)| !is_fact(name));
    let given = given.map(|(name, value)| (name.clone(), value.clone()));
    // `extend` inserts one by one, so the last value of a name stands.
    launch.variables.extend(given.chain(facts.into_iter().map(|(name, value)| (name.to_owned(), value))));

    let is_root = || workspace.account.as_ref().map_or_else(nix::unistd::getuid, |account| account.uid).is_root();
    if let Some((settings, _)) = launch.container.as_ref().filter(|_| !is_root()) {
        for (name, value) in identity_in_container(workspace, settings, &launch.scratch) {
            launch.variables.entry(name).or_insert(value);
        }
    }
    Ok(())
}

/// The image doesn't know the account, and programs need a home that they can write to.
fn identity_in_container(workspace: &Workspace, settings: &Settings, scratch: &Path) -> Vec<(String, String)> {
    let is_mounted = |home: &Path| settings.on_host(home).is_some_and(|on_host| fs::metadata(on_host).is_ok());
    let known = workspace.base.iter().filter(|(name, value)| match *name {
        "HOME" => is_mounted(value.as_ref()),
        name => ["USER", "LOGNAME"].contains(&name),
    });
    let known = known.map(|(name, value)| (*name, value.as_os_str())).chain([("HOME", scratch.as_os_str())]);
    known.map(|(name, value)| (name.into(), value.to_string_lossy().into_owned())).collect()
}
