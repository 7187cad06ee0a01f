//! The stage that finds the task's Unix account, under `--run-as`.

use std::time::Duration;

use fairq_common::protocol::{Assignment, End};

use crate::clock::{self, ms};
use crate::keeper::workspace::Workspace;

/// An account is looked up again after this, so that a change of its groups takes effect.
const ACCOUNT_LIFE: Duration = ms(10_000);

pub fn look_up(workspace: &mut Workspace, assignment: &Assignment) -> Result<(), End> {
    let Workspace { setup, base, account, account_expires_at, .. } = workspace;
    let Some(run_as) = &setup.run_as else { return Ok(()) };
    let name = run_as.name_for(assignment, &setup.worker)?;
    if account.as_ref().is_some_and(|account| account.name == name) && clock::now() < *account_expires_at {
        return Ok(());
    }
    let found = run_as.account(name, &setup.worker)?;
    base.retain(|(name, _)| !["HOME", "USER", "LOGNAME"].contains(name));
    base.push(("HOME", found.home.clone().into()));
    base.extend(["USER", "LOGNAME"].map(|variable| (variable, found.name.clone().into())));
    (*account, *account_expires_at) = (Some(found), clock::now() + ACCOUNT_LIFE);
    Ok(())
}
