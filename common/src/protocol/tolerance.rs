//! Reads the variants that a worker of a later release may send. Each stands for the safest variant
//! that this release knows, so that it costs the scheduler neither the message nor the allocation.

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::{End, Owner, Phase, Trouble};
use crate::Reason;
use crate::reason::Code;

pub(super) trait Unknown {
    /// What stands for a value that can't be read.
    fn unknown() -> Self;
}

/// Reads a field, and takes a variant of a later release as the safest known one.
pub(super) fn or_unknown<'de, T: Deserialize<'de> + Unknown, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Read<T> {
        Known(T),
        Unknown(IgnoredAny),
    }

    Ok(match Read::deserialize(from)? {
        Read::Known(value) => value,
        Read::Unknown(_) => T::unknown(),
    })
}

fn unreadable() -> Reason {
    Reason::new(Code::Unreadable, "the worker reported an end that the scheduler's release doesn't know")
}

/// The task has run, so it must neither count as a success nor run again unless it has retries.
impl Unknown for End {
    fn unknown() -> Self {
        Self::Failed(unreadable())
    }
}

/// Any trouble ends the allocation, and its tasks may have started.
impl Unknown for Option<Trouble> {
    fn unknown() -> Self {
        Some(Trouble::Lost(unreadable()))
    }
}

/// The worker keeps its tasks, and gets no more.
impl Unknown for Phase {
    fn unknown() -> Self {
        Self::Draining
    }
}

/// A card's processes are only shown.
impl Unknown for Option<Vec<(u32, u64, Owner)>> {
    fn unknown() -> Self {
        None
    }
}

#[test]
fn unknown_variants_cost_nothing_else_of_a_workers_message() {
    let message = r#"{"worker": "w", "incarnation": {"home": 1, "count": 1, "id": 1},
        "reports": [
            {"token": 1, "keep": 3, "outcomes": [{"result": 7}, {"end": {"frozen": {"at": 3}}, "exit_code": 9}, {"end": "stopped"}]},
            {"token": 2, "trouble": "migrated"},
            {"token": 3, "trouble": {"refused": {"code": "sick", "message": ""}}}],
        "heartbeat": {"number": 5, "offer": {"capabilities": ["later"]}, "phase": "asleep", "terms": null, "held": [[1, 2]],
            "cards": [{"reading": {"celsius": 40, "processes": [[1, 2, "guest"]]}},
                      {"reading": {"processes": [[1, 2, {"allocation": 18446744073709551615}]]}}]}}"#;
    let super::FromWorker { reports, heartbeat, .. } = serde_json::from_str(message).unwrap();
    let ends: Vec<_> = reports[0].outcomes.iter().map(|outcome| (outcome.end.clone(), outcome.exit_code)).collect();
    assert_eq!(ends, [(End::Succeeded, None), (End::Failed(unreadable()), Some(9)), (End::Stopped, None)]);
    assert_eq!((&reports[0].trouble, &reports[1].trouble), (&None, &Some(Trouble::Lost(unreadable()))));
    assert!(matches!(reports[2].trouble, Some(Trouble::Refused(_))));
    let heartbeat = heartbeat.unwrap();
    assert_eq!((heartbeat.phase, heartbeat.held.len()), (Phase::Draining, 1));
    let [odd, known] = [0, 1].map(|at| heartbeat.cards[at].reading.clone().unwrap());
    assert_eq!((odd.celsius, odd.processes), (Some(40), None));
    assert_eq!(known.processes, Some(vec![(1, 2, Owner::Allocation(super::Token(u64::MAX)))]));
}
