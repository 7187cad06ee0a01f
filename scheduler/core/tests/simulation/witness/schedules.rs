//! Each time at which the schedule is due fires at most once, and an outage brings no burst.

use fairq_core::store::{Commit, Table};
use serde_json::Value;

use super::Witness;
use crate::clients::PERIOD_MS;

impl Witness {
    pub(super) fn check_firings(&mut self, commit: &Commit) {
        for (_, bytes) in commit.puts.get(&Table::Schedules).into_iter().flatten() {
            let record: Value = serde_json::from_slice(bytes).unwrap();
            let latest = &record["firings"][0];
            let Some((first, due_at)) = latest["jobs"][0].as_u64().zip(latest["at"].as_u64()) else { continue };
            let before = self.firings.last_key_value().map_or(0, |(_, at)| *at);
            if self.firings.insert(first, due_at).is_none() {
                assert!(
                    before + PERIOD_MS <= due_at && due_at <= commit.now,
                    "a firing came twice, or early: {record}"
                );
                assert!(record["next_at"].as_u64().unwrap() > commit.now, "missed firings are made up for: {record}");
                self.note(if commit.now >= due_at + PERIOD_MS {
                    "a schedule missed a firing"
                } else {
                    "a schedule fired"
                });
            }
        }
    }
}
