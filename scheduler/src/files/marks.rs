//! Which tree each task has left. A mark is an empty object whose name says it all, so one listing reads them, and a
//! later one never overwrites an earlier one.

use std::collections::BTreeMap;

use fairq_common::JobId;
use fairq_common::files::{Digest, Kind};
use fairq_common::time::Millis;

const KINDS: [(Kind, &str); 3] =
    [(Kind::Collected, "collected"), (Kind::Checkpoint, "checkpoint"), (Kind::Removed, "removed")];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mark {
    pub job: JobId,
    /// It tells the job from one of a cluster that had the same store before.
    pub submitted_at: Millis,
    pub kind: Kind,
    pub task: u64,
    pub is_one_of_many: bool,
    pub attempt: u32,
    pub serial: u64,
    pub tree: Digest,
}

/// The latest mark of each task and kind.
#[derive(Default)]
pub struct Marks(BTreeMap<(JobId, Kind, u64), Mark>);

impl Mark {
    pub fn name(&self) -> String {
        let Self { job, submitted_at, task, attempt, serial, tree, .. } = self;
        let kind = KINDS.iter().find(|(kind, _)| *kind == self.kind).map_or("", |(_, name)| name);
        let tasks = if self.is_one_of_many { "many" } else { "one" };
        format!("{job}.{submitted_at}.{kind}.{tasks}.{task}.{attempt}.{serial}.{tree}")
    }

    pub fn named(name: &str) -> Option<Self> {
        let [job, submitted_at, kind, tasks, task, attempt, serial, tree] = Vec::from_iter(name.split('.'))[..] else {
            return None;
        };
        let mark = Self {
            job: job.parse().ok()?,
            submitted_at: submitted_at.parse().ok()?,
            kind: KINDS.iter().find(|(_, name)| *name == kind)?.0,
            task: task.parse().ok()?,
            is_one_of_many: tasks == "many",
            attempt: attempt.parse().ok()?,
            serial: serial.parse().ok()?,
            tree: tree.parse().ok()?,
        };
        (mark.name() == name).then_some(mark)
    }

    fn key(&self) -> (JobId, Kind, u64) {
        (self.job, self.kind, self.task)
    }
}

impl Marks {
    /// Gives the mark that has lost: the one that was there, or this one if that is later.
    pub fn add(&mut self, mark: Mark) -> Option<Mark> {
        let age = |mark: &Mark| (mark.submitted_at, mark.attempt, mark.serial);
        match self.0.get(&mark.key()) {
            Some(known) if *known == mark => None,
            Some(known) if age(known) > age(&mark) => Some(mark),
            _ => self.0.insert(mark.key(), mark),
        }
    }

    pub fn remove(&mut self, mark: &Mark) {
        if self.0.get(&mark.key()) == Some(mark) {
            self.0.remove(&mark.key());
        }
    }

    /// A job's marks, from this task on. Without its `submitted_at`, the id alone decides.
    pub fn of(&self, job: JobId, submitted_at: Option<Millis>, kind: Kind, from: u64) -> impl Iterator<Item = Mark> {
        let marks = self.0.range((job, kind, from)..=(job, kind, u64::MAX)).map(|(_, mark)| *mark);
        marks.filter(move |mark| submitted_at.is_none_or(|at| at == mark.submitted_at))
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Mark> {
        self.0.values()
    }
}

#[test]
fn a_late_mark_of_an_earlier_attempt_replaces_nothing() {
    let (kind, tree) = (Kind::Checkpoint, Digest::of(b""));
    let first = Mark { job: 7, submitted_at: 5, kind, task: 2, is_one_of_many: true, attempt: 1, serial: 9, tree };
    let (second, mut marks) = (Mark { attempt: 2, serial: 1, ..first }, Marks::default());
    assert_eq!(
        [second, first, second].map(|mark| marks.add(Mark::named(&mark.name()).unwrap())),
        [None, Some(first), None]
    );
    assert_eq!(Vec::from_iter(marks.of(7, Some(5), kind, 0)), [second]);
    assert_eq!(marks.of(7, Some(6), kind, 0).count(), 0);
}
