//! One user's lines in one queue, in the order of their first jobs.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Bound;

use super::{ShapeId, Ticket};

/// The weight of a lane's lines that a plan looks at. A lane with more is *crowded*.
pub const WINDOW: usize = 256;

/// Whether plans look at a line. In a lane that is not crowded, every line is awake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    #[default]
    Awake,
    /// It waits for a place in the window.
    Overflow,
    /// It could not start even on idle workers, or a cap bars it.
    Parked,
}

/// A line's place in its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LanePlace {
    pub standing: Standing,
    /// The ticket of the line's first job.
    pub head: Ticket,
    pub shape: ShapeId,
}

/// How far the search has come for lines outside the window that could start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sweep {
    /// The last line that was looked at in this pass.
    pub after: Option<LanePlace>,
    /// How often it must still reach the lane's end.
    pub passes: u8,
}

#[derive(Default)]
pub struct Lane {
    pub(super) places: BTreeSet<LanePlace>,
    pub(super) weight: usize,
    pub sweep: Sweep,
}

impl Lane {
    /// The lines of one standing, in order.
    pub fn lines(&self, standing: Standing) -> impl Iterator<Item = LanePlace> {
        self.places.range(first_of(standing)..).copied().take_while(move |place| place.standing == standing)
    }

    /// The lines in the window, from this place on.
    pub fn awake_from(&self, from: Bound<LanePlace>) -> impl Iterator<Item = LanePlace> {
        self.places.range((from, Bound::Unbounded)).copied().take_while(|place| place.standing == Standing::Awake)
    }

    /// The lines outside the window, from the first after `after`.
    pub fn asleep(&self, after: Option<LanePlace>) -> impl Iterator<Item = LanePlace> {
        let from = after.map_or(Bound::Included(first_of(Standing::Overflow)), Bound::Excluded);
        self.places.range((from, Bound::Unbounded)).copied()
    }
}

fn first_of(standing: Standing) -> LanePlace {
    LanePlace { standing, head: Ticket { priority: Reverse(i32::MAX), job: 0 }, shape: ShapeId(0) }
}
