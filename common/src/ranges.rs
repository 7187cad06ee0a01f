//! Sets of integers, stored as ranges.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Fewer ranges than this are added or removed in place, and more by building the set anew.
const FEW: usize = 64;

/// Half-open ranges in order, none empty and no two touching. A change near either end takes
/// constant time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges {
    pieces: VecDeque<(u64, u64)>,
    count: u64,
}

impl Ranges {
    pub const fn new() -> Self {
        Self { pieces: VecDeque::new(), count: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn pieces(&self) -> usize {
        self.pieces.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + '_ {
        self.pieces.iter().map(|(start, end)| *start..*end)
    }

    pub fn first(&self) -> Option<u64> {
        self.pieces.front().map(|(start, _)| *start)
    }

    /// The members from `start` on, in order.
    pub fn from(&self, start: u64) -> impl Iterator<Item = u64> + '_ {
        let at = self.pieces.partition_point(|(_, end)| *end <= start);
        self.pieces.range(at..).flat_map(move |(first, end)| start.max(*first)..*end)
    }

    pub fn contains(&self, value: u64) -> bool {
        self.from(value).next() == Some(value)
    }

    pub fn insert(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let low = self.pieces.partition_point(|(_, end)| *end < range.start);
        let high = self.pieces.partition_point(|(start, _)| *start <= range.end);
        let mut merged = (range.start, range.end);
        for (start, end) in self.pieces.drain(low..high) {
            self.count -= end - start;
            merged = (merged.0.min(start), merged.1.max(end));
        }
        self.count += merged.1 - merged.0;
        // Most sets have one piece for life.
        self.pieces.reserve_exact(usize::from(self.pieces.capacity() == 0));
        self.pieces.insert(low, merged);
    }

    /// Removes `range`, and returns the parts of it that were members.
    pub fn remove(&mut self, range: Range<u64>) -> Vec<Range<u64>> {
        let low = self.pieces.partition_point(|(_, end)| *end <= range.start);
        let high = self.pieces.partition_point(|(start, _)| *start < range.end);
        if range.is_empty() || low >= high {
            return Vec::new();
        }
        let rest = [(range.end, self.pieces[high - 1].1), (self.pieces[low].0, range.start)];
        let removed: Vec<_> =
            self.pieces.drain(low..high).map(|(start, end)| start.max(range.start)..end.min(range.end)).collect();
        for piece in rest.into_iter().filter(|(start, end)| start < end) {
            self.pieces.insert(low, piece);
        }
        self.count -= removed.iter().map(|range| range.end - range.start).sum::<u64>();
        removed
    }

    pub fn insert_all(&mut self, other: &Self) {
        if other.pieces() < FEW {
            return other.iter().for_each(|range| self.insert(range));
        }
        let mut all: Vec<_> = self.iter().chain(other.iter()).collect();
        all.sort_by_key(|range| range.start);
        *self = all.into_iter().collect();
    }

    /// Removes the members of `other`, and returns those of them that were members here.
    pub fn remove_all(&mut self, other: &Self) -> Self {
        if other.pieces() < FEW {
            return other.iter().flat_map(|range| self.remove(range)).collect();
        }
        let (mut rest, mut removed) = (std::mem::take(self), Self::default());
        for range in other.iter() {
            self.extend(rest.remove(0..range.start));
            removed.extend(rest.remove(range));
        }
        self.extend(rest.iter());
        removed
    }

    /// Removes and returns up to `most` consecutive members, from the lowest.
    pub fn take_first(&mut self, most: u64) -> Option<Range<u64>> {
        let (start, end) = *self.pieces.front()?;
        self.remove(start..end.min(start.saturating_add(most))).pop()
    }
}

impl Extend<Range<u64>> for Ranges {
    fn extend<I: IntoIterator<Item = Range<u64>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut set = Self::default();
        set.extend(ranges);
        set
    }
}

impl Serialize for Ranges {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.pieces.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Ranges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::<(u64, u64)>::deserialize(deserializer)?.into_iter().map(|(start, end)| start..end).collect())
    }
}

#[test]
fn many_ranges_at_once_give_what_one_at_a_time_gives() {
    let every = |step: u64, width: u64| -> Ranges { (0..200).map(|at| at * step..at * step + width).collect() };
    let (mut one_by_one, mut at_once, other) = (every(7, 4), every(7, 4), every(5, 2));
    let removed: Ranges = other.iter().flat_map(|range| one_by_one.remove(range)).collect();
    assert_eq!((at_once.remove_all(&other), &at_once), (removed.clone(), &one_by_one));
    assert_eq!(at_once.count() + removed.count(), 800);
    at_once.insert_all(&removed);
    assert_eq!(at_once, every(7, 4));
}
