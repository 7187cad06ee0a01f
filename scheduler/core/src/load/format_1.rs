//! Format 1 has no [`Role`]. It says the same with three optional fields.

use fairq_common::JobId;
use fairq_common::protocol::Token;
use fairq_common::spec::TaskSpec;
use fairq_state::allocations::{Allocation, Role};
use fairq_state::jobs::Jobs;
use serde::Deserialize;

#[derive(Deserialize)]
struct Fields {
    kept_for: Option<JobId>,
    port: Option<u16>,
    exec: Option<Exec>,
}

#[derive(Deserialize)]
struct Exec {
    host: Token,
    rank: u64,
    spec: TaskSpec,
}

/// Gives an allocation the role that its stored `bytes` imply. True if it must be stored anew.
pub(super) fn migrate(allocation: &mut Allocation, bytes: &[u8], jobs: &mut Jobs) -> bool {
    allocation.role = match serde_json::from_slice(bytes) {
        Ok(Fields { exec: Some(Exec { host, rank, spec }), .. }) => {
            if let Some(&(id, start, end)) = allocation.legs.first().filter(|(id, ..)| jobs.get(*id).is_some()) {
                jobs.set_exec_command(id, start..end, spec.program);
            }
            Role::Exec { host, rank }
        }
        Ok(Fields { kept_for: Some(job), port, .. })
            if port.is_some() || jobs.get(job).is_some_and(|job| job.spec.is_gang()) =>
        {
            Role::Member { job, port }
        }
        Ok(Fields { kept_for: Some(job), .. }) => Role::Host { job },
        _ => return false,
    };
    true
}
