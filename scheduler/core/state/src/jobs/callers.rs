//! The callers that are stored with a job, to be told of its end or of its events.

use fairq_common::JobId;
use fairq_common::spec::Reply;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Jobs;

const WAITERS_KEPT: usize = 4096;
/// Each follower gets a copy of every event.
const FOLLOWERS_KEPT: usize = 256;

/// Where answers go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    pub reply_to: String,
    pub correlation: Option<Vec<u8>>,
}

/// Callers in the order of their arrival, each with a number that grows in that order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Callers(pub(super) Vec<(u64, Caller)>);

impl Callers {
    pub fn iter(&self) -> impl Iterator<Item = &Caller> {
        self.0.iter().map(|(_, caller)| caller)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for Callers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Callers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self((0..).zip(Vec::<Caller>::deserialize(deserializer)?).collect()))
    }
}

impl Jobs {
    /// Stores a caller with a job. Callers that went away can't be told from patient ones, so when there
    /// are too many an old one makes room, and is given back.
    pub fn subscribe(&mut self, id: JobId, caller: &Caller, reply: Reply) -> Option<Caller> {
        let record = &mut self.edit_quietly(id).record;
        let (callers, most) = if reply == Reply::Events {
            (&mut record.following, FOLLOWERS_KEPT)
        } else {
            (&mut record.waiting, WAITERS_KEPT)
        };
        if callers.iter().any(|known| known == caller) {
            return None;
        }
        let number = callers.0.last().map_or(0, |(number, _)| number + 1);
        // The first is usually the submitter, who has no reason to ask again.
        let displaced = (callers.0.len() >= most).then(|| callers.0.remove(1).1);
        callers.0.push((number, caller.clone()));
        self.changed.insert(id);
        displaced
    }
}
