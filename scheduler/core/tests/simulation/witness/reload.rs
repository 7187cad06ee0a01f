//! Memory is only a cache: a cluster that is loaded from the store shows what the live one does.

use fairq_common::view::{Summary, User};
use fairq_core::jobs::peek::Window;
use fairq_core::{Cluster, Query};

use crate::store::Store;

pub fn check_reload(live: &Cluster, store: &Store) {
    const DIFFERS: &str = "the live cluster (left) differs from the stored one (right)";
    let loaded = store.load(store.epoch, 0, live.query().now());
    let (live, loaded) = (live.query(), loaded.query());
    let (ours, theirs) = (live.snapshot(None, usize::MAX).unwrap(), loaded.snapshot(None, usize::MAX).unwrap());
    assert_eq!((ours.seq, &ours.config, &ours.workers), (theirs.seq, &theirs.config, &theirs.workers), "{DIFFERS}");
    assert_eq!(ours.jobs, theirs.jobs, "{DIFFERS}");
    assert_eq!(Summary { ignored_reports: 0, ..live.summary() }, loaded.summary(), "{DIFFERS}");
    assert!(live.schedules(None, "").eq(loaded.schedules(None, "")), "{DIFFERS}, in its schedules");
    assert!(live.reservations("").eq(loaded.reservations("")), "{DIFFERS}, in its reservations");
    assert_eq!(busy_users(live), busy_users(loaded), "{DIFFERS}");
    for user in busy_users(live) {
        let left = |cluster: Query<'_>| cluster.budgets_of(&user.name).iter().map(|it| it.gpu_hours_left).sum::<f64>();
        assert!((left(live) - left(loaded)).abs() < 1e-9, "{DIFFERS}, in the budget of {}", user.name);
    }
    for job in &ours.jobs {
        let tasks = |cluster: Query<'_>| cluster.peek(job.id, Window::STATUS).unwrap().tasks;
        assert_eq!(tasks(live), tasks(loaded), "{DIFFERS}, in job {}", job.id);
    }
}

/// Without usage, which the model of the store doesn't keep, and budgets, which are rounded differently.
fn busy_users(cluster: Query<'_>) -> Vec<User> {
    let users = cluster.users().into_iter().filter(|user| user.pending_jobs + user.running_jobs > 0 || user.cpus > 0.0);
    let mut users: Vec<User> = users.map(|user| User { usage: 0.0, share: 0.0, budgets: Vec::new(), ..user }).collect();
    users.sort_by(|a, b| a.name.cmp(&b.name));
    users
}
