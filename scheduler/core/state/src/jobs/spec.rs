//! A job's spec in memory. That of a job which will wait long is kept as it is stored, which takes less room.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use fairq_common::json::to_bytes;
use fairq_common::spec::{Demand, JobSpec, Tasks};

use crate::backlog::Shape;

/// Reading a packed spec unpacks it. The methods here answer without that, and are all that a waiting job is asked.
#[derive(Clone, Debug)]
pub struct Spec {
    packed: Option<Packed>,
    whole: OnceLock<Arc<JobSpec>>,
}

/// A job of one task.
#[derive(Clone, Debug)]
struct Packed {
    stored: Box<[u8]>,
    shape: Arc<Shape>,
    is_served: bool,
}

impl Spec {
    pub fn new(whole: Arc<JobSpec>) -> Self {
        Self { packed: None, whole: whole.into() }
    }

    /// Any other job than one of a single task stays whole.
    pub(super) fn pack(&mut self, shape: Arc<Shape>) {
        let is_single = |whole: &Arc<JobSpec>| whole.tasks == Tasks::One && whole.max_parallel.is_none();
        if self.whole.get().is_some_and(is_single)
            && let Some(whole) = self.whole.take()
        {
            let stored = self.packed.take().map_or_else(|| to_bytes(&*whole).as_slice().into(), |old| old.stored);
            self.packed = Some(Packed { stored, shape, is_served: whole.task.is_served });
        }
    }

    pub(super) fn edit(&mut self) -> &mut JobSpec {
        (self.whole, self.packed) = (self.take_whole().into(), None);
        Arc::make_mut(self.whole.get_mut().expect("it has just been unpacked"))
    }

    fn take_whole(&mut self) -> Arc<JobSpec> {
        self.whole.take().unwrap_or_else(|| self.to_arc())
    }

    /// A packed spec stays packed.
    pub fn to_arc(&self) -> Arc<JobSpec> {
        self.whole.get().cloned().unwrap_or_else(|| {
            let packed = self.packed.as_ref().expect("a spec is whole or packed");
            serde_json::from_slice(&packed.stored).expect("a spec can be read as it was written")
        })
    }

    /// The job's shape when it was packed.
    pub(crate) fn packed_shape(&self) -> Option<&Shape> {
        self.packed.as_ref().map(|packed| &*packed.shape)
    }

    /// What its first task needs.
    pub fn demand(&self) -> &Demand {
        self.packed_shape().map_or_else(|| &self.task_at(0).demand, |shape| &shape.demand)
    }

    pub fn task_count(&self) -> u64 {
        self.unless_packed().map_or(1, JobSpec::task_count)
    }

    pub fn is_array(&self) -> bool {
        self.unless_packed().is_some_and(JobSpec::is_array)
    }

    pub fn is_gang(&self) -> bool {
        self.unless_packed().is_some_and(JobSpec::is_gang)
    }

    pub fn most_parallel(&self) -> Option<u64> {
        self.unless_packed()?.max_parallel
    }

    pub fn is_served(&self) -> bool {
        self.packed.as_ref().map_or_else(|| self.task.is_served, |packed| packed.is_served)
    }

    pub fn is_packed(&self) -> bool {
        self.whole.get().is_none()
    }

    fn unless_packed(&self) -> Option<&JobSpec> {
        self.packed.is_none().then(|| &**self)
    }
}

impl Deref for Spec {
    type Target = JobSpec;

    fn deref(&self) -> &JobSpec {
        self.whole.get_or_init(|| self.to_arc())
    }
}
