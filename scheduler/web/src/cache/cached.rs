//! One value that all visitors share, fetched when it is wanted and stale.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fairq_common::Refusal;
use tokio::sync::Mutex;

const SHORTEST_LIFE: Duration = Duration::from_millis(1500);
const LONGEST_LIFE: Duration = Duration::from_secs(10);
/// A value lasts this many times as long as it took to fetch, so a large or busy cluster is asked
/// less often.
const LIFE_PER_FETCH: u32 = 10;

type Fetched<T> = Result<Arc<T>, Refusal>;

pub struct Cached<T> {
    /// The last value, with the time until which it holds.
    latest: Mutex<Option<(Fetched<T>, Instant)>>,
    is_invalidated: AtomicBool,
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self { latest: Mutex::new(None), is_invalidated: AtomicBool::new(false) }
    }
}

impl<T> Cached<T> {
    /// Those who come during a fetch wait for it. A failure is shared too.
    pub async fn get(&self, fetch: impl Future<Output = Result<T, Refusal>>) -> Fetched<T> {
        let mut latest = self.latest.lock().await;
        if self.is_invalidated.swap(false, Ordering::Relaxed) {
            *latest = None;
        }
        if let Some((value, _)) = latest.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return value.clone();
        }
        let began = Instant::now();
        let value = fetch.await.map(Arc::new);
        let earned = if value.is_ok() { began.elapsed() * LIFE_PER_FETCH } else { Duration::ZERO };
        *latest = Some((value.clone(), Instant::now() + earned.clamp(SHORTEST_LIFE, LONGEST_LIFE)));
        value
    }

    pub fn invalidate(&self) {
        self.is_invalidated.store(true, Ordering::Relaxed);
    }
}

#[tokio::test]
async fn many_visitors_cause_one_fetch_until_it_is_invalidated() {
    let (cached, fetches) = (Cached::default(), std::sync::atomic::AtomicU32::new(0));
    let fetch = async || {
        tokio::task::yield_now().await;
        Ok(fetches.fetch_add(1, Ordering::Relaxed))
    };
    let seen = futures_util::future::join_all((0..50).map(|_| cached.get(fetch()))).await;
    assert!(seen.into_iter().all(|value| *value.unwrap() == 0));
    cached.invalidate();
    assert_eq!(*cached.get(fetch()).await.unwrap(), 1);
}
