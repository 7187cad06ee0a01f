//! Task indices as users write them: `0-99`, `1,5,10-20:2`, `0-`.
//!
//! Inside the scheduler a task is known by its *position*: its place among its job's indices,
//! from 0. Positions have no gaps or steps, so a job's state is a few plain ranges.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits;
use crate::ranges::Ranges;
use crate::text::excerpt;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Indices {
    /// The ranges are in order, and each lies wholly before the next.
    strides: Vec<Stride>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Stride {
    first: u64,
    last: u64,
    step: u64,
    /// The position of `first`.
    position: u64,
}

impl Stride {
    fn count(&self) -> u64 {
        (self.last - self.first) / self.step + 1
    }

    fn members(&self) -> impl Iterator<Item = u64> + use<> {
        (self.first..=self.last).step_by(self.step as usize)
    }

    fn is_endless(&self) -> bool {
        self.last + self.step > limits::INDEX
    }
}

impl Indices {
    /// `0` to `count - 1`.
    pub fn up_to(count: u64) -> Self {
        Self { strides: vec![Stride { first: 0, last: count.saturating_sub(1), step: 1, position: 0 }] }
    }

    pub fn count(&self) -> u64 {
        self.strides.last().map_or(0, |stride| stride.position + stride.count())
    }

    pub fn is_endless(&self) -> bool {
        self.strides.last().is_some_and(Stride::is_endless)
    }

    pub fn index_at(&self, position: u64) -> u64 {
        let stride = &self.strides[self.strides.partition_point(|s| s.position <= position) - 1];
        stride.first + (position - stride.position) * stride.step
    }

    /// The position of the first index that is at least `index`.
    pub fn position_from(&self, index: u64) -> u64 {
        match self.strides.get(self.strides.partition_point(|s| s.last < index)) {
            Some(stride) => stride.position + index.saturating_sub(stride.first).div_ceil(stride.step),
            None => self.count(),
        }
    }

    pub fn position_of(&self, index: u64) -> Option<u64> {
        Some(self.position_from(index)).filter(|at| *at < self.count() && self.index_at(*at) == index)
    }

    /// The positions of those of these indices that are in `chosen`.
    pub fn select(&self, chosen: &Indices) -> Result<Ranges, String> {
        let mut positions = Ranges::default();
        let mut budget = 10 * limits::RANGES;
        for stride in &chosen.strides {
            let within = self.position_from(stride.first)..self.position_from(stride.last + 1);
            if stride.step == 1 {
                positions.insert(within);
                continue;
            }
            let mut position = within.start;
            while position < within.end {
                budget = budget.checked_sub(1).ok_or_else(too_many)?;
                let index = self.index_at(position);
                let past = (index - stride.first) % stride.step;
                if past == 0 {
                    positions.insert(position..position + 1);
                }
                position = self.position_from(index - past + stride.step);
            }
        }
        if positions.pieces() > limits::RANGES { Err(too_many()) } else { Ok(positions) }
    }
}

fn too_many() -> String {
    format!("names more than {} separate ranges", limits::RANGES)
}

impl FromStr for Indices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut strides = Vec::new();
        for part in text.split(',') {
            if strides.len() == limits::RANGES {
                return Err(too_many());
            }
            strides.push(parse_stride(part.trim())?);
        }
        strides.sort_unstable();
        if strides.windows(2).any(|pair| pair[0].last >= pair[1].first) {
            strides = untangle(&strides)?;
        }
        let mut position = 0;
        for stride in &mut strides {
            stride.position = position;
            position += stride.count();
        }
        Ok(Self { strides })
    }
}

fn parse_stride(part: &str) -> Result<Stride, String> {
    let number = |digits: &str| match digits.trim().parse::<u64>() {
        Ok(number) if number < limits::INDEX / 2 => Ok(number),
        Ok(_) => Err(format!("has a number above the limit of {}", limits::INDEX / 2 - 1)),
        Err(_) if part.contains('%') => Err("has a %; give the most tasks at a time as max_parallel".into()),
        Err(_) => Err(format!("has {:?} where a range such as 5, 0-99, 10-20:2 or 0- belongs", excerpt(part))),
    };
    let (span, step) = match part.split_once(':') {
        Some((span, step)) => (span, number(step)?),
        None => (part, 1),
    };
    let (first, last) = match span.split_once('-') {
        Some((first, "")) => (number(first)?, limits::INDEX),
        Some((first, last)) => (number(first)?, number(last)?),
        None => (number(part)?, number(part)?),
    };
    if step == 0 {
        return Err(format!("has a step of 0 in {part}"));
    }
    if last < first {
        return Err(format!("has the reversed range {span}; write {last}-{first}"));
    }
    let last = last - (last - first) % step;
    Ok(Stride { first, last, step: if first == last { 1 } else { step }, position: 0 })
}

/// Rewrites ranges that overlap or interleave as plain ones. An index named twice is one task.
fn untangle(strides: &[Stride]) -> Result<Vec<Stride>, String> {
    let mut all = Ranges::default();
    let mut budget = limits::RANGES as u64;
    for stride in strides {
        if stride.step == 1 {
            all.insert(stride.first..stride.last + 1);
        } else {
            budget = budget.checked_sub(stride.count()).ok_or_else(too_many)?;
            stride.members().for_each(|index| all.insert(index..index + 1));
        }
    }
    if all.pieces() > limits::RANGES {
        return Err(too_many());
    }
    Ok(all.iter().map(|range| Stride { first: range.start, last: range.end - 1, step: 1, position: 0 }).collect())
}

impl fmt::Display for Indices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (n, stride) in self.strides.iter().enumerate() {
            write!(f, "{}{}", if n == 0 { "" } else { "," }, stride.first)?;
            if stride.is_endless() {
                f.write_str("-")?;
            } else if stride.last > stride.first {
                write!(f, "-{}", stride.last)?;
            }
            if stride.step > 1 {
                write!(f, ":{}", stride.step)?;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for Indices {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Indices> for String {
    fn from(indices: Indices) -> Self {
        indices.to_string()
    }
}
