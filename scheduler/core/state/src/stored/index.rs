//! The entries of the index, which lists jobs by state, by state and user,
//! and by the time at which they finished. Each entry ends with the job's id.

use fairq_common::time::Millis;
use fairq_common::{JobId, State};

use super::{NUMBER_WIDTH, numbered, split_number};
use crate::jobs::JobRecord;

/// `starting` is listed with `running`, which saves a move for every job.
pub const LISTED_STATES: [State; 5] =
    [State::Pending, State::Running, State::Succeeded, State::Failed, State::Cancelled];

/// Where the index lists a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filing {
    pub state: State,
    pub finished_at: Option<Millis>,
}

impl Filing {
    pub fn of(record: &JobRecord) -> Self {
        let state = if record.state == State::Starting { State::Running } else { record.state };
        Self { state, finished_at: record.finished_at }
    }

    pub fn entries(self, id: JobId, user: &str) -> impl Iterator<Item = String> + use<> {
        let lists = [Some(list(self.state, None)), Some(list(self.state, Some(user))), self.finished_at.map(finished)];
        let id = numbered(id);
        lists.into_iter().flatten().map(move |list| list + &id)
    }
}

/// The prefix of a list's entries.
pub fn list(state: State, user: Option<&str>) -> String {
    let letter = ["p", "r", "r", "s", "f", "c"][state as usize];
    format!("{letter}{}\n", user.unwrap_or_default())
}

/// The prefix of the jobs that finished at this time.
pub fn finished(at: Millis) -> String {
    format!("x{}", numbered(at))
}

/// The time in an entry that starts with [`finished`].
pub fn finish_time(entry: &[u8]) -> Option<Millis> {
    Some(split_number(entry.strip_prefix(b"x")?)?.0)
}

pub fn job_of(entry: &[u8]) -> Option<JobId> {
    Some(split_number(entry.get(entry.len().checked_sub(NUMBER_WIDTH)?..)?)?.0)
}
