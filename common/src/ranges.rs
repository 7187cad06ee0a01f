//! Sets of integers, stored as ranges.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Half-open ranges in order, none empty and no two touching.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.iter().map(|range| range.end - range.start).sum()
    }

    pub fn pieces(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + '_ {
        self.0.iter().map(|(start, end)| *start..*end)
    }

    pub fn first(&self) -> Option<u64> {
        self.0.first().map(|(start, _)| *start)
    }

    /// The members from `start` on, in order.
    pub fn from(&self, start: u64) -> impl Iterator<Item = u64> + '_ {
        let at = self.0.partition_point(|(_, end)| *end <= start);
        self.0[at..].iter().flat_map(move |(first, end)| start.max(*first)..*end)
    }

    pub fn contains(&self, value: u64) -> bool {
        self.from(value).next() == Some(value)
    }

    pub fn insert(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let low = self.0.partition_point(|(_, end)| *end < range.start);
        let high = self.0.partition_point(|(start, _)| *start <= range.end);
        let merged = self.0[low..high]
            .iter()
            .fold((range.start, range.end), |(start, end), old| (start.min(old.0), end.max(old.1)));
        self.0.splice(low..high, [merged]);
    }

    /// Removes `range`, and returns the parts of it that were members.
    pub fn remove(&mut self, range: Range<u64>) -> Vec<Range<u64>> {
        let low = self.0.partition_point(|(_, end)| *end <= range.start);
        let high = self.0.partition_point(|(start, _)| *start < range.end);
        if range.is_empty() || low >= high {
            return Vec::new();
        }
        let rest = [(self.0[low].0, range.start), (range.end, self.0[high - 1].1)];
        self.0
            .splice(low..high, rest.into_iter().filter(|(start, end)| start < end))
            .map(|(start, end)| start.max(range.start)..end.min(range.end))
            .collect()
    }

    /// Removes and returns up to `most` consecutive members, from the lowest.
    pub fn take_first(&mut self, most: u64) -> Option<Range<u64>> {
        let (start, end) = *self.0.first()?;
        self.remove(start..end.min(start.saturating_add(most))).pop()
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|range| set.insert(range));
        set
    }
}
