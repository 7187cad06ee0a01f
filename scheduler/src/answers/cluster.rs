//! Requests about the cluster as a whole, which the loop's memory can answer.

use fairq_common::api::{Operation, Raw, answer, op};
use fairq_common::config::Config;
use fairq_common::json::to_bytes;
use fairq_common::request::Request;
use fairq_common::spec::Submission;
use fairq_common::{Refusal, Timestamp, limits, view};
use fairq_core::jobs::Lookups;
use fairq_core::{AdminChange, Command, Query, Sender};
use serde::Serialize;

use super::unreadable;
use crate::handle::Handle;

pub async fn answer(handle: &Handle, sender: Sender, request: Request) -> Result<Vec<u8>, Refusal> {
    let leader = handle.leader.clone();
    match request {
        Request::Ping => {
            let look = |cluster: Query<'_>| Ok((cluster.config().require_identity.0, Timestamp(cluster.now())));
            let (require_identity, time) = handle.inspect(look).await?;
            let (http, version) = (handle.monitor.dashboard().map(Into::into), env!("CARGO_PKG_VERSION").into());
            let user = sender.known_as(require_identity).map(Into::into);
            Ok(op::Ping::reply(&answer::Ping {
                epoch: handle.epoch,
                user,
                http,
                leader,
                require_identity,
                time: Some(time),
                version,
            }))
        }
        Request::Summary => Ok(op::Summary::reply(&view::Summary {
            leader,
            ..look(handle, sender, |cluster| cluster.summary()).await?
        })),
        Request::Workers(asked) => {
            let (limit, after) = (asked.limit_or(limits::PAGE_ITEMS), asked.cursor);
            let mut workers: Vec<view::Worker> =
                look(handle, sender, move |cluster| cluster.workers(after.as_deref()).take(limit + 1).collect())
                    .await?;
            // Every account may list the workers.
            workers.iter_mut().for_each(view::Worker::hide_private_text);
            let next = cut_page(&mut workers, limit, |worker| worker.name.clone());
            Ok(op::Workers::reply(&answer::Workers { workers, next }))
        }
        Request::Bookings(asked) => {
            let (limit, after) = (asked.limit_or(limits::PAGE_ITEMS), asked.cursor);
            let (bookings, next) =
                look(handle, sender, move |cluster| cluster.bookings(after.as_deref(), limit)).await?;
            Ok(op::Bookings::reply(&answer::Bookings { bookings, next }))
        }
        Request::Users(asked) => {
            let skipped = asked.number()?.unwrap_or(0) as usize;
            let mut users: Vec<_> =
                look(handle, sender, |cluster| cluster.users()).await?.into_iter().skip(skipped).collect();
            let has_more = keep_one_page(&mut users, asked.limit_or(limits::PAGE_ITEMS));
            let next = has_more.then(|| (skipped + users.len()).to_string());
            Ok(op::Users::reply(&answer::Users { users, next }))
        }
        Request::Queues => {
            let queues = look(handle, sender, |cluster| {
                let queues = cluster.queues().into_iter();
                queues
                    .map(|it| {
                        answer::Queue::new(it.name, it.config, cluster.config(), it.pending_jobs, it.running_jobs)
                    })
                    .collect()
            });
            Ok(op::Queues::reply(&answer::Queues { queues: queues.await? }))
        }
        Request::Snapshot(asked) => {
            let snapshot = handle.inspect(move |cluster| {
                sender.check_admin(cluster.config(), "take a snapshot")?;
                cluster.snapshot(asked.cursor.as_deref(), asked.limit_or(2000))
            });
            let page = snapshot.await?;
            Ok(op::Snapshot::reply(&answer::Snapshot {
                seq: page.seq,
                config: page.config.as_ref().map(Raw::of),
                resources: page.resources,
                workers: page.workers,
                jobs: page.jobs,
                next: page.next,
            }))
        }
        Request::Config => {
            let config = handle.inspect(move |cluster| {
                sender.check_admin(cluster.config(), "read the configuration").map(|()| cluster.config().clone())
            });
            Ok(op::Config::reply(&answer::Config { config: config.await? }))
        }
        Request::ApplyConfig { text, dry_run } => {
            let config = Config::parse(text.as_bytes())?;
            handle
                .change(Command::Admin {
                    sender,
                    change: AdminChange::ApplyConfig { config: Box::new(config), dry_run },
                })
                .await?;
            Ok(op::ApplyConfig::reply(&answer::Done {}))
        }
        Request::RemoveWorker(worker) => {
            handle.change(Command::Admin { sender, change: AdminChange::RemoveWorker(worker) }).await?;
            Ok(op::RemoveWorker::reply(&answer::Done {}))
        }
        Request::Pause { queue, on } => {
            handle.change(Command::Admin { sender, change: AdminChange::Pause { queue, on } }).await?;
            Ok(op::Drain::reply(&answer::OneWorker { worker: None, warnings: Vec::new() }))
        }
        Request::SetResource { name, total, worker } => {
            let change = AdminChange::SetResource { name: name.clone(), total, worker: worker.clone() };
            let resource = handle.change_and_look(Command::Admin { sender, change }, move |_, cluster| {
                Ok(cluster.resource(&name, worker.as_deref()).unwrap_or_default())
            });
            Ok(op::SetResource::reply(&answer::OneResource { resource: resource.await? }))
        }
        Request::Channels => Ok(op::Channels::reply(&answer::Channels {
            channels: look(handle, sender, |cluster| cluster.channels()).await?,
        })),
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
    let jobs = handle.inspect(move |cluster| cluster.dry_run(submission, &sender, &recalled));
    Ok(op::DryRun::reply(&answer::DryRun { jobs: jobs.await? }))
}

/// Reads something of the cluster that every known sender may see.
pub async fn look<T: Send + 'static>(
    handle: &Handle,
    sender: Sender,
    look: impl FnOnce(Query<'_>) -> T + Send + 'static,
) -> Result<T, Refusal> {
    handle.inspect(move |cluster| sender.scope(cluster.config()).map(drop).map(|()| look(cluster))).await
}

/// Keeps one page. If more follows, it gives the cursor that the page's last item makes.
pub fn cut_page<T: Serialize>(items: &mut Vec<T>, limit: usize, cursor: impl FnOnce(&T) -> String) -> Option<String> {
    let has_more = keep_one_page(items, limit);
    items.last().filter(|_| has_more).map(cursor)
}

/// Keeps the first items that fit a page, and at least one. It tells whether any were left out.
fn keep_one_page<T: Serialize>(items: &mut Vec<T>, limit: usize) -> bool {
    let mut bytes = 0;
    let has_room = |item: &&T| {
        let before = bytes;
        bytes += to_bytes(item).len();
        before < limits::PAGE_BYTES
    };
    let kept = items.iter().take(limit).take_while(has_room).count();
    !items.split_off(kept).is_empty()
}
