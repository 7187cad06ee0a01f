//! Sets and removes users' secrets.

use fairq_common::Refusal;
use fairq_common::protocol::Secret;
use fairq_policy::secrets;
use fairq_state::ClusterState;
use fairq_state::secrets::SecretRecord;

pub(super) fn change(
    state: &mut ClusterState,
    user: String,
    name: String,
    sealed: Option<Secret>,
) -> Result<(), Refusal> {
    match sealed {
        Some(sealed) => {
            let record = SecretRecord { user, name, sealed, set_at: state.now };
            secrets::check_new(state, &record)?;
            state.secrets.put(record);
        }
        None if state.secrets.get(&user, &name).is_some() => state.secrets.remove(&user, &name),
        None => return Err(Refusal::new("not_found", format!("{user} has no secret named {name}")).at("name")),
    }
    Ok(())
}
