//! The jobs that could start, indexed so that the cost of a plan follows what has changed.
//!
//! A *line* is one user's jobs of one [`Shape`], and a plan looks at lines, not at jobs. A shape that
//! fitted nowhere is *blocked*, and is tried again only on workers that have gained room. A user with
//! very many shapes in a queue has only a window of them awake, so they cost the others little.

mod lane;
mod shape;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use fairq_common::JobId;
use fairq_common::time::Millis;

pub use self::lane::{Lane, LanePlace, Standing, Sweep, WINDOW};
pub use self::shape::{Shape, Start, Stay};
use crate::accounts::UserId;
use crate::fleet::WorkerId;
use crate::jobs::Job;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShapeId(u64);

/// It sorts jobs by priority, and then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub priority: Reverse<i32>,
    pub job: JobId,
}

/// Where a job stands in the backlog.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listing {
    pub shape: ShapeId,
    pub user: UserId,
    pub ticket: Ticket,
    pub tasks: u64,
}

/// A user and a queue.
pub type LaneId = (UserId, Arc<str>);

#[derive(Default)]
pub struct Backlog {
    listings: BTreeMap<JobId, Listing>,
    shapes: BTreeMap<ShapeId, Waiting>,
    ids: HashMap<Arc<Shape>, ShapeId>,
    last_id: u64,
    awake: BTreeSet<(ShapeId, UserId)>,
    lanes: BTreeMap<LaneId, Lane>,
    crowded: BTreeSet<LaneId>,
    /// The users whose lines have changed since they were ranked.
    changed: BTreeSet<UserId>,
    earmark: Option<Earmark>,
    swept_at: Millis,
    searched_at: Millis,
    has_news: bool,
    /// Earmarked room has come free since the crowded lanes were last reviewed.
    has_freed_earmark: bool,
    /// A lane is crowded no longer, and a plan that has already begun may not see its lines.
    has_woken: bool,
}

/// The jobs of one shape.
pub struct Waiting {
    pub shape: Arc<Shape>,
    pub weight: usize,
    pub is_blocked: bool,
    /// Whether idle workers could hold the shape, as of a version of the fleet.
    pub servable: Option<(u64, bool)>,
    lines: BTreeMap<UserId, Line>,
}

/// One user's jobs of one shape.
#[derive(Default)]
pub struct Line {
    pub tickets: BTreeSet<Ticket>,
    pub tasks: u128,
    standing: Standing,
}

/// The first blocked job's claim on the workers that will serve it soonest. It is not stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Earmark {
    pub job: JobId,
    /// Since when the job has held it.
    pub since: Millis,
    /// The job has waited so long that forecasts are not trusted to pass it.
    pub is_aged: bool,
    /// For such a job, the time by which all that passes it must have ended.
    pub promised: Option<Millis>,
    pub workers: Vec<WorkerId>,
    pub chosen_at: Option<Millis>,
}

impl Ticket {
    pub fn of(job: &Job) -> Self {
        Self { priority: Reverse(job.record.priority), job: job.id }
    }
}

impl Backlog {
    pub fn listing(&self, job: JobId) -> Option<Listing> {
        self.listings.get(&job).copied()
    }

    pub fn get(&self, shape: ShapeId) -> Option<&Waiting> {
        self.shapes.get(&shape)
    }

    pub fn line(&self, shape: ShapeId, user: UserId) -> Option<&Line> {
        self.shapes.get(&shape)?.lines.get(&user)
    }

    /// The shapes that have a line awake.
    pub fn awake_shapes(&self) -> impl Iterator<Item = (ShapeId, &Waiting)> {
        let from = |shape| self.awake.range((shape, UserId::default())..).next().map(|(shape, _)| *shape);
        std::iter::successors(from(ShapeId(0)), move |last| from(ShapeId(last.0 + 1)))
            .map(|shape| (shape, &self[shape]))
    }

    /// The lanes of all users, in the order of the users.
    pub fn lanes(&self) -> impl Iterator<Item = (UserId, &Lane)> {
        self.lanes.iter().map(|((user, _), lane)| (*user, lane))
    }

    pub fn lanes_of(&self, user: UserId) -> impl Iterator<Item = &Lane> {
        self.lanes.range((user, Arc::default())..).take_while(move |(id, _)| id.0 == user).map(|(_, lane)| lane)
    }

    pub fn awake_lines(&self, shape: ShapeId) -> impl Iterator<Item = (UserId, &Line)> {
        let lines = self.shapes.get(&shape).into_iter().flat_map(|waiting| &waiting.lines);
        lines.filter(|(_, line)| line.standing == Standing::Awake).map(|(user, line)| (*user, line))
    }

    pub fn changed(&self) -> &BTreeSet<UserId> {
        &self.changed
    }

    pub fn take_changed(&mut self) -> BTreeSet<UserId> {
        std::mem::take(&mut self.changed)
    }

    pub fn crowded_lanes(&self) -> impl Iterator<Item = (&LaneId, &Lane)> {
        self.crowded.iter().map(|id| (id, &self.lanes[id]))
    }

    /// Whether some line waits for a place in its window.
    pub fn has_overflow(&self) -> bool {
        self.crowded_lanes().any(|(_, lane)| lane.lines(Standing::Overflow).next().is_some())
    }

    pub fn has_freed_earmark(&self) -> bool {
        self.has_freed_earmark
    }

    /// The crowded lanes have been reviewed, and perhaps a slice of them swept.
    pub fn note_review(&mut self, swept_at: Option<Millis>) {
        (self.swept_at, self.has_freed_earmark) = (swept_at.unwrap_or(self.swept_at), false);
    }

    pub fn earmark(&self) -> Option<&Earmark> {
        self.earmark.as_ref()
    }

    /// When lines outside the windows were last looked at.
    pub fn swept_at(&self) -> Millis {
        self.swept_at
    }

    /// When victims for preemption were last looked for.
    pub fn searched_at(&self) -> Millis {
        self.searched_at
    }

    pub(crate) fn has_news(&self) -> bool {
        self.has_news
    }

    pub(crate) fn clear_news(&mut self) {
        self.has_news = false;
    }

    pub fn request_plan(&mut self) {
        self.has_news = true;
    }

    /// Puts a job that could start where it now belongs.
    pub fn list(&mut self, job: &Job, user: UserId) {
        let old = self.listing(job.id);
        let known = old.map(|old| old.shape).filter(|shape| self[*shape].shape.has_settings_of(job));
        let shape = known.unwrap_or_else(|| self.intern(Shape::of(job)));
        let new = Listing { shape, user, ticket: Ticket::of(job), tasks: job.ready_tasks() };
        match old {
            Some(old) if old == new => return,
            Some(old) if (old.shape, old.ticket) == (new.shape, new.ticket) => {
                self.edit_line(shape, user, |line| {
                    line.tasks = line.tasks - u128::from(old.tasks) + u128::from(new.tasks)
                });
            }
            _ => {
                self.edit_line(shape, user, |line| {
                    line.tickets.insert(new.ticket);
                    line.tasks += u128::from(new.tasks);
                    line.standing = Standing::Awake;
                });
                self.has_news = true;
                if let Some(old) = old {
                    self.leave_line(old);
                }
            }
        }
        self.listings.insert(job.id, new);
    }

    /// Takes out a job that can't start, and ends its earmark.
    pub fn unlist(&mut self, job: JobId) {
        if let Some(old) = self.listings.remove(&job) {
            self.leave_line(old);
            self.has_news |= self.end_earmark(job);
        }
    }

    pub fn set_earmark(&mut self, new: Earmark) {
        self.has_freed_earmark |= self
            .earmark
            .as_ref()
            .is_some_and(|old| (old.job, &old.workers) != (new.job, &new.workers) && !old.workers.is_empty());
        self.earmark = Some(new);
    }

    /// Ends the job's earmark. False if it had none.
    pub fn end_earmark(&mut self, job: JobId) -> bool {
        let had_it = self.earmark.take_if(|held| held.job == job).is_some();
        self.has_freed_earmark |= had_it;
        had_it
    }

    pub fn set_blocked(&mut self, shape: ShapeId, is_blocked: bool) {
        self.shapes.entry(shape).and_modify(|waiting| waiting.is_blocked = is_blocked);
    }

    pub fn set_servable(&mut self, shape: ShapeId, fleet_version: u64, is_servable: bool) {
        self.shapes.entry(shape).and_modify(|waiting| waiting.servable = Some((fleet_version, is_servable)));
    }

    /// The rules of placement have changed, so every shape must look everywhere.
    pub fn unblock_all(&mut self) {
        self.shapes.values_mut().for_each(|waiting| waiting.is_blocked = false);
        self.has_news = true;
    }

    pub fn note_search(&mut self, now: Millis) {
        self.searched_at = now;
    }

    pub fn set_sweep(&mut self, lane: &LaneId, sweep: Sweep) {
        if let Some(lane) = self.lanes.get_mut(lane) {
            lane.sweep = sweep;
        }
    }

    pub fn set_standing(&mut self, shape: ShapeId, user: UserId, standing: Standing) {
        self.edit_line(shape, user, |line| line.standing = standing);
    }

    /// Brings each crowded lane's awake lines back to the size of the window, once a plan has seen them.
    pub fn trim_windows(&mut self) {
        self.has_news |= std::mem::take(&mut self.has_woken) || (self.has_freed_earmark && self.has_overflow());
        for id in self.crowded.clone() {
            let (lane, mut weight) = (&self.lanes[&id], 0);
            let is_inside = |place: &LanePlace| {
                let before = weight;
                weight += self[place.shape].weight;
                before < WINDOW
            };
            let surplus: Vec<LanePlace> = lane.lines(Standing::Awake).skip_while(is_inside).collect();
            self.has_news |= weight < WINDOW && lane.lines(Standing::Overflow).next().is_some();
            for place in surplus {
                self.set_standing(place.shape, id.0, Standing::Overflow);
            }
        }
    }

    fn intern(&mut self, shape: Shape) -> ShapeId {
        if let Some(id) = self.ids.get(&shape) {
            return *id;
        }
        self.last_id += 1;
        let (id, weight, shape) = (ShapeId(self.last_id), shape.weight(), Arc::new(shape));
        self.ids.insert(shape.clone(), id);
        self.shapes.insert(id, Waiting { shape, weight, is_blocked: false, servable: None, lines: BTreeMap::new() });
        id
    }

    fn leave_line(&mut self, old: Listing) {
        self.edit_line(old.shape, old.user, |line| {
            line.tickets.remove(&old.ticket);
            line.tasks -= u128::from(old.tasks);
        });
    }

    /// Every change of a line passes through here, which keeps the indexes true.
    fn edit_line(&mut self, shape: ShapeId, user: UserId, change: impl FnOnce(&mut Line)) {
        let waiting = self.shapes.get_mut(&shape).expect("a shape outlives its listings");
        let line = waiting.lines.entry(user).or_default();
        let place =
            |line: &Line| line.tickets.first().map(|head| LanePlace { standing: line.standing, head: *head, shape });
        let old = place(line);
        change(line);
        let new = place(line);
        if old == new {
            return;
        }
        let is_awake = |place: Option<LanePlace>| place.is_some_and(|place| place.standing == Standing::Awake);
        if is_awake(new) && !is_awake(old) {
            // A shape that nobody looked at has missed the news of free room.
            waiting.is_blocked &=
                self.awake.range((shape, UserId::default())..).next().is_some_and(|(own, _)| *own == shape);
            self.awake.insert((shape, user));
        } else if !is_awake(new) {
            self.awake.remove(&(shape, user));
        }
        let (lane, weight) = ((user, waiting.shape.queue.clone()), waiting.weight);
        if new.is_none() {
            waiting.lines.remove(&user);
            if waiting.lines.is_empty() {
                self.ids.remove(&waiting.shape);
                self.shapes.remove(&shape);
            }
        }
        self.move_in_lane(lane, old, new, weight);
    }

    fn move_in_lane(&mut self, id: LaneId, old: Option<LanePlace>, new: Option<LanePlace>, weight: usize) {
        self.changed.insert(id.0);
        let lane = self.lanes.entry(id.clone()).or_default();
        if let Some(old) = old {
            lane.places.remove(&old);
            lane.weight -= weight;
        }
        if let Some(new) = new {
            lane.places.insert(new);
            lane.weight += weight;
        }
        if lane.weight > WINDOW {
            self.crowded.insert(id);
        } else if lane.places.is_empty() {
            self.crowded.remove(&id);
            self.lanes.remove(&id);
        } else if self.crowded.remove(&id) {
            (self.has_news, self.has_woken) = (true, true);
            for place in lane.asleep(None).collect::<Vec<_>>() {
                self.set_standing(place.shape, id.0, Standing::Awake);
            }
        }
    }
}

impl Index<ShapeId> for Backlog {
    type Output = Waiting;

    fn index(&self, shape: ShapeId) -> &Waiting {
        &self.shapes[&shape]
    }
}
