//! The parts of a job's record that can be long.
//!
//! A record is written whole whenever one of its tasks ends. So once these lists are long, they are stored
//! apart from it, one item to a member of a set, and a turn writes only the items that changed. They
//! return to the record when the job is final.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::swap;
use std::sync::Arc;

use fairq_common::JobId;
use fairq_common::protocol::Peer;
use fairq_common::ranges::Ranges;
use fairq_common::spec::Program;
use fairq_common::view::Condition;
use serde::Serialize;
use serde_json::from_slice;

use super::{Caller, Callers, JobRecord};
use crate::stored::{numbered, past, split_number};

/// Lists with this many items between them are long.
const LONG: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Lists {
    fresh: Ranges,
    gated: Ranges,
    spoiled: Ranges,
    dropped: Ranges,
    cancelling: Ranges,
    after: BTreeSet<JobId>,
    sources: Vec<(JobId, Condition)>,
    waiting: Callers,
    following: Callers,
    exec_callers: BTreeMap<u64, Caller>,
    exec_commands: BTreeMap<u64, (u64, Program)>,
    peers: Arc<[Peer]>,
    /// The ids that have left `after` since it was stored. Nothing else changes that list.
    freed: Vec<JobId>,
}

/// Each member is the job's id, the list's letter, the item's number and the item.
#[derive(Default)]
pub struct ListChanges {
    /// Every member of the job goes.
    pub clears_all: bool,
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

impl Lists {
    /// The keys of a job's members: from the first, up to the second.
    pub fn range(job: JobId) -> (String, String) {
        (numbered(job), past(&numbered(job)))
    }

    /// Reads one job's members, in their stored order and without the job's id. `None` if one is damaged.
    pub fn read(members: &[Vec<u8>]) -> Option<Self> {
        let (mut lists, mut peers) = (Self::default(), Vec::new());
        for member in members {
            let (letter, rest) = member.split_first()?;
            let (number, item) = split_number(rest)?;
            match letter {
                b'f' => lists.fresh.insert(number..from_slice(item).ok()?),
                b'g' => lists.gated.insert(number..from_slice(item).ok()?),
                b's' => lists.spoiled.insert(number..from_slice(item).ok()?),
                b'd' => lists.dropped.insert(number..from_slice(item).ok()?),
                b'c' => lists.cancelling.insert(number..from_slice(item).ok()?),
                b'a' => _ = lists.after.insert(number),
                b'r' => lists.sources.push(from_slice(item).ok()?),
                b'w' => lists.waiting.0.push((number, from_slice(item).ok()?)),
                b'o' => lists.following.0.push((number, from_slice(item).ok()?)),
                b'e' => _ = lists.exec_callers.insert(number, from_slice(item).ok()?),
                b'x' => _ = lists.exec_commands.insert(number, from_slice(item).ok()?),
                b'p' => peers.push(from_slice::<Peer>(item).ok()?),
                _ => return None,
            }
        }
        Some(Self { peers: peers.into(), ..lists })
    }

    pub(super) fn are_long(record: &JobRecord) -> bool {
        let ranges =
            [&record.fresh, &record.gated, &record.spoiled, &record.dropped, &record.cancelling].map(Ranges::pieces);
        let callers = record.waiting.0.len() + record.following.0.len() + record.exec_callers.len();
        let peers = record.launch.as_ref().map_or(0, |launch| launch.gang.peers.len());
        ranges.iter().sum::<usize>() + callers + peers + record.after.len().max(record.sources.len()) >= LONG
            || !record.exec_commands.is_empty()
    }

    /// Notes that a job has left `after`, so that the list need not be compared.
    pub(super) fn free(&mut self, dependency: JobId) {
        self.freed.extend(self.after.take(&dependency));
    }

    pub(super) fn swap_with(&mut self, record: &mut JobRecord) {
        swap(&mut self.fresh, &mut record.fresh);
        swap(&mut self.gated, &mut record.gated);
        swap(&mut self.spoiled, &mut record.spoiled);
        swap(&mut self.dropped, &mut record.dropped);
        swap(&mut self.cancelling, &mut record.cancelling);
        swap(&mut self.after, &mut record.after);
        swap(&mut self.sources, &mut record.sources);
        swap(&mut self.waiting, &mut record.waiting);
        swap(&mut self.following, &mut record.following);
        swap(&mut self.exec_callers, &mut record.exec_callers);
        swap(&mut self.exec_commands, &mut record.exec_commands);
        if let Some(launch) = &mut record.launch {
            swap(&mut self.peers, &mut launch.gang.peers);
        }
    }

    /// Becomes equal to `new`, and gives the members that differ.
    pub(super) fn catch_up(&mut self, job: JobId, new: &Self) -> ListChanges {
        let mut changes = ListChanges::default();
        macro_rules! compare {
            ($letter:literal, $list:ident, $items:expr) => {
                if self.$list != new.$list {
                    changes.compare(&format!("{}{}", numbered(job), $letter), $items(&self.$list), $items(&new.$list));
                    self.$list.clone_from(&new.$list);
                }
            };
        }
        compare!('f', fresh, pieces);
        compare!('g', gated, pieces);
        compare!('s', spoiled, pieces);
        compare!('d', dropped, pieces);
        compare!('c', cancelling, pieces);
        changes.compare(&format!("{}a", numbered(job)), self.freed.drain(..).map(|id| (id, ())), std::iter::empty());
        if self.after.len() != new.after.len() {
            compare!('a', after, ids);
        }
        compare!('r', sources, ranks);
        compare!('w', waiting, callers);
        compare!('o', following, callers);
        compare!('e', exec_callers, entries);
        compare!('x', exec_commands, entries);
        compare!('p', peers, ranks);
        changes
    }
}

impl ListChanges {
    /// Both lists are in the order of their items' numbers.
    fn compare<T: PartialEq + Serialize>(
        &mut self,
        prefix: &str,
        old: impl Iterator<Item = (u64, T)>,
        new: impl Iterator<Item = (u64, T)>,
    ) {
        let member = |(number, item): (u64, T)| {
            format!("{prefix}{}{}", numbered(number), serde_json::to_string(&item).expect("items have string keys"))
        };
        let mut old = old.peekable();
        for item in new {
            while let Some(gone) = old.next_if(|old| old.0 <= item.0 && *old != item) {
                self.removed.push(member(gone));
            }
            if old.next_if_eq(&item).is_none() {
                self.added.push(member(item));
            }
        }
        self.removed.extend(old.map(member));
    }
}

fn pieces(ranges: &Ranges) -> impl Iterator<Item = (u64, u64)> {
    ranges.iter().map(|range| (range.start, range.end))
}

fn ids(ids: &BTreeSet<JobId>) -> impl Iterator<Item = (u64, ())> {
    ids.iter().map(|id| (*id, ()))
}

fn callers(callers: &Callers) -> impl Iterator<Item = (u64, &Caller)> {
    callers.0.iter().map(|(number, caller)| (*number, caller))
}

fn entries<T>(map: &BTreeMap<u64, T>) -> impl Iterator<Item = (u64, &T)> {
    map.iter().map(|(number, item)| (*number, item))
}

fn ranks<T>(items: &[T]) -> impl Iterator<Item = (u64, &T)> {
    (0..).zip(items)
}
