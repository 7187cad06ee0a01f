//! Requests about schedules.

use fairq_common::Refusal;
use fairq_common::api::{Operation, answer, op};
use fairq_common::request::{Page, ScheduleChange};
use fairq_core::store::key_field;
use fairq_core::{Command, Sender};

use crate::handle::{Handle, internal_error};

/// They are copied on the loop.
const PAGE_SCHEDULES: usize = 1000;

pub async fn list(handle: &Handle, sender: Sender, user: Option<String>, page: Page) -> Result<Vec<u8>, Refusal> {
    let limit = page.limit_or(PAGE_SCHEDULES as u64).min(PAGE_SCHEDULES);
    let listed = handle.inspect(move |cluster| {
        user.iter().try_for_each(|user| sender.check_owner(cluster.config(), user))?;
        let user = sender.scope(cluster.config())?.or(user.as_deref());
        Ok(Vec::from_iter(cluster.schedules(user, page.cursor.as_deref().unwrap_or_default()).take(limit + 1)))
    });
    let mut schedules = listed.await?;
    let next = super::cluster::cut_page(&mut schedules, limit, |last| key_field(&last.user, &last.name));
    Ok(op::Schedules::reply(&answer::Schedules { schedules, next }))
}

pub async fn change(
    handle: &Handle,
    sender: Sender,
    user: Option<String>,
    name: String,
    change: ScheduleChange,
) -> Result<Vec<u8>, Refusal> {
    if let ScheduleChange::Add { cron, timezone, .. } = &change {
        let (cron, timezone, now) =
            (cron.clone(), timezone.clone(), handle.inspect(|cluster| Ok(cluster.now())).await?);
        tokio::task::spawn_blocking(move || fairq_core::check_timing(cron, timezone, now))
            .await
            .unwrap_or_else(internal_error)?;
    }
    let command = Command::Schedule { sender: sender.clone(), user: user.clone(), name: name.clone(), change };
    let changed = handle.change_and_look(command, move |_, cluster| {
        Ok(cluster.schedule(sender.user(cluster.config(), user.as_deref())?, &name))
    });
    Ok(match changed.await? {
        Some(schedule) => op::AddSchedule::reply(&answer::OneSchedule { schedule }),
        None => op::RemoveSchedule::reply(&answer::Done {}),
    })
}
