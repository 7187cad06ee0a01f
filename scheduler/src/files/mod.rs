//! The file store. The leader serves it on a thread of its own, so no blob passes through a turn or through Redis.
//!
//! The objects are the truth, and what is in memory is read from their names at the start of a term:
//!
//! ```text
//! NAMESPACE/store.json                 the format, and a random name
//! NAMESPACE/USER/blobs/DIGEST          the user's name is in URL-safe base64
//! NAMESPACE/USER/tasks/JOB.….DIGEST    an empty object, which says that a task has left this tree
//! ```

mod cleaning;
mod holdings;
mod marks;
mod objects;
mod requests;
mod serve;
mod standbys;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fairq_common::Refusal;
use fairq_core::files::{Access, no_store};

pub use self::holdings::Holdings;
pub use self::marks::Mark;
pub use self::objects::Objects;
pub use self::serve::serve;
pub use self::standbys::{Standbys, announce};
use crate::handle::lock;

/// A worker renews what it sends. The sooner the rest expires, the less of a quota old checkpoints take.
const WORKERS_LEASE: Duration = Duration::from_secs(60);

/// The store as one term sees it.
pub struct Files {
    objects: Option<Objects>,
    began_at: Instant,
    users: Mutex<HashMap<String, Arc<tokio::sync::OnceCell<Arc<Holdings>>>>>,
    pub standbys: Standbys,
}

impl Files {
    pub fn new(objects: Option<Objects>) -> Self {
        Self { objects, began_at: Instant::now(), users: Mutex::default(), standbys: Standbys::default() }
    }

    pub fn objects(&self) -> Result<&Objects, Refusal> {
        self.objects.as_ref().ok_or_else(no_store)
    }

    pub async fn holdings(&self, access: &Access) -> Result<Arc<Holdings>, Refusal> {
        let (objects, cell) = (self.objects()?, lock(&self.users).entry(access.user.clone()).or_default().clone());
        // The last leader may have promised to keep any blob for the whole delay.
        let kept_until = self.began_at + Duration::from_millis(access.delay_ms);
        let load = async || Holdings::load(objects.clone(), &access.user, kept_until).await.map(Arc::new);
        cell.get_or_try_init(load).await.cloned()
    }

    /// Forgets the users who have nothing, and for whom nothing is being done.
    fn forget_empty(&self) {
        let is_needed = |holdings: &Arc<Holdings>| Arc::strong_count(holdings) > 1 || !holdings.is_empty();
        lock(&self.users).retain(|_, cell| Arc::strong_count(cell) > 1 || cell.get().is_some_and(is_needed));
    }
}

/// How long a blob is kept after a request has named it.
fn lease_of(access: &Access) -> Duration {
    let delay = Duration::from_millis(access.delay_ms);
    if access.task.is_some() { delay.min(WORKERS_LEASE) } else { delay }
}
