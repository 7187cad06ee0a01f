//! Which secrets are accepted, and which jobs may name them.

use fairq_common::spec::JobSpec;
use fairq_common::{Refusal, limits, text, units};
use fairq_state::ClusterState;
use fairq_state::secrets::SecretRecord;

use crate::admission::invalid;

/// What sealing adds to a value, before base64.
const SEAL_BYTES: usize = 28;

pub fn no_key() -> Refusal {
    let message =
        "this cluster keeps no secrets; an admin gives the schedulers a key with `fairq scheduler --secret-key FILE`";
    Refusal::new("no_store", message)
}

pub fn check_new(state: &ClusterState, new: &SecretRecord) -> Result<(), Refusal> {
    let all = || state.secrets.of(&new.user).filter(|old| old.name != new.name).chain([new]);
    let bytes: usize = all().map(|record| (record.sealed.0.len() * 3 / 4).saturating_sub(SEAL_BYTES)).sum();
    if all().count() > limits::SECRETS || bytes > limits::ALL_SECRETS_BYTES {
        let size = units::size(limits::ALL_SECRETS_BYTES as u64);
        return Err(Refusal::new(
            "too_large",
            format!("a user may have {} secrets, of {size} in all", limits::SECRETS),
        ));
    }
    Ok(())
}

pub(crate) fn check_job(state: &ClusterState, spec: &JobSpec, user: &str) -> Result<(), Refusal> {
    for name in spec.all_tasks().flat_map(|task| task.secrets.iter()) {
        if !state.facilities.has_secret_key {
            return Err(no_key().at("secrets"));
        } else if state.secrets.get(user, name).is_none() {
            // The name is not quoted, since it may be a value that was put in its place.
            let hint = text::suggestion(name, state.secrets.of(user).map(|record| record.name.as_str()));
            let hint =
                hint.unwrap_or_else(|| "; `fairq secret list` shows them, and `fairq secret set NAME` adds one".into());
            return Err(invalid("secrets", format!("secrets names one that {user} doesn't have{hint}")));
        }
    }
    Ok(())
}
