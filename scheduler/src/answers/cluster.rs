//! Requests about the cluster as a whole, which the loop's memory can answer.

use fairq_common::config::Config;
use fairq_common::json::to_bytes;
use fairq_common::request::{Page, Request};
use fairq_common::spec::Submission;
use fairq_common::{Refusal, Timestamp, limits, view};
use fairq_core::jobs::Lookups;
use fairq_core::{Cluster, Sender};
use serde::Serialize;
use serde_json::json;

use super::{done, ok, page, unreadable};
use crate::handle::Handle;

pub async fn answer(handle: &Handle, sender: Sender, request: Request) -> Result<Vec<u8>, Refusal> {
    let leader = handle.leader.clone();
    match request {
        Request::Ping => {
            let look = |cluster: &mut Cluster| Ok((cluster.config().require_identity.0, Timestamp(cluster.now())));
            let (require_identity, time) = handle.inspect(look).await?;
            Ok(ok(&json!({
                "leader": leader,
                "require_identity": require_identity,
                "version": env!("CARGO_PKG_VERSION"),
                "time": time,
                "http": handle.monitor.dashboard(),
            })))
        }
        Request::Summary => {
            Ok(ok(&view::Summary { leader, ..look(handle, sender, |cluster| cluster.summary()).await? }))
        }
        Request::Workers(asked) => {
            let (limit, after) = (asked.limit_or(limits::PAGE_ITEMS), asked.cursor);
            let workers: Vec<_> =
                look(handle, sender, move |cluster| cluster.workers(after.as_deref()).take(limit + 1).collect())
                    .await?;
            let shown = fitting(&workers, limit);
            Ok(page("workers", &shown, shown.last().filter(|_| shown.len() < workers.len()).map(|worker| &worker.name)))
        }
        Request::Bookings(asked) => {
            let (limit, after) = (asked.limit_or(limits::PAGE_ITEMS), asked.cursor);
            let (bookings, next) =
                look(handle, sender, move |cluster| cluster.bookings(after.as_deref(), limit)).await?;
            Ok(page("bookings", &bookings, next))
        }
        Request::Users(asked) => {
            let skipped = asked.number()?.unwrap_or(0) as usize;
            let users = look(handle, sender, Cluster::users).await?;
            let rest = users.get(skipped..).unwrap_or_default();
            let shown = fitting(rest, asked.limit_or(limits::PAGE_ITEMS));
            Ok(page("users", &shown, (shown.len() < rest.len()).then_some(skipped + shown.len())))
        }
        Request::Queues => Ok(page("queues", &look(handle, sender, |cluster| cluster.queues()).await?, None::<String>)),
        Request::Snapshot(asked) => {
            let cursor = |cursor: &str| {
                cursor.split_once(':').and_then(|(seq, job)| Some((seq.parse().ok()?, job.parse().ok()?)))
            };
            let after =
                asked.cursor.as_deref().map(|text| cursor(text).ok_or_else(Page::foreign_cursor)).transpose()?;
            let snapshot = handle.inspect(move |cluster| {
                sender.check_admin(cluster.config(), "take a snapshot")?;
                Ok(cluster.snapshot(after, asked.limit_or(2000)))
            });
            Ok(ok(&snapshot.await?))
        }
        Request::Config => {
            let config = handle.inspect(move |cluster| {
                sender.check_admin(cluster.config(), "read the configuration").map(|()| cluster.config().clone())
            });
            Ok(ok(&json!({"config": config.await?})))
        }
        Request::ApplyConfig { text, dry_run } => {
            let config = Config::parse(text.as_bytes())?;
            handle.change(move |cluster| cluster.apply_config(config, dry_run, &sender)).await.map(|()| done())
        }
        Request::Drain { worker, on } => {
            Ok(ok(&json!({"worker": handle.change(move |cluster| cluster.drain(&worker, on, &sender)).await?})))
        }
        Request::Pause { queue, on } => {
            handle.change(move |cluster| cluster.pause_queue(&queue, on, &sender)).await.map(|()| done())
        }
        Request::SetResource { name, total, worker } => {
            let resource = handle.change(move |cluster| cluster.set_resource(&name, total, worker.as_deref(), &sender));
            Ok(ok(&json!({"resource": resource.await?})))
        }
        Request::DryRun(submission) => dry_run(handle, sender, submission).await,
        _ => Err(Refusal::new("unknown_op", "this is not a request about the cluster").at("op")),
    }
}

async fn dry_run(handle: &Handle, sender: Sender, submission: Submission) -> Result<Vec<u8>, Refusal> {
    let noted = handle.inspect(move |cluster| {
        let mut lookups = Lookups::default();
        cluster.note_lookups(&submission, &sender, &mut lookups);
        Ok((lookups, submission, sender))
    });
    let (lookups, submission, sender) = noted.await?;
    let recalled = handle.store.recall(lookups, |_| true).await.map_err(unreadable)?;
    let jobs = handle.inspect(move |cluster| {
        recalled.hand_to(cluster);
        cluster.dry_run(submission, &sender)
    });
    Ok(page("jobs", &jobs.await?, None::<String>))
}

/// A look that any known sender may take.
async fn look<T: Send + 'static>(
    handle: &Handle,
    sender: Sender,
    look: impl FnOnce(&mut Cluster) -> T + Send + 'static,
) -> Result<T, Refusal> {
    handle.inspect(move |cluster| sender.scope(cluster.config()).map(drop).map(|()| look(cluster))).await
}

/// The first items that fit a page, and at least one.
pub fn fitting<T: Serialize>(items: &[T], limit: usize) -> &[T] {
    let mut bytes = 0;
    let has_room = |item: &&T| {
        let before = bytes;
        bytes += to_bytes(item).len();
        before < limits::PAGE_BYTES
    };
    &items[..items.iter().take(limit).take_while(has_room).count()]
}
