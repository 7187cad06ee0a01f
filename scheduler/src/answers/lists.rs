//! Lists that are read from the store.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::api::{Operation, answer, op};
use fairq_common::request::{JobFilter, Page};
use fairq_common::{Refusal, limits, text, view};
use fairq_core::jobs::JobRecord;
use fairq_core::store::{Set, index, split_number};
use fairq_core::{Command, Sender};

use super::cluster::cut_page;
use super::{scope, unreadable};
use crate::handle::Handle;
use crate::store::Totals;

/// A filter that the index can't serve looks at this many jobs for one page, which may so be short.
const SCANNED_JOBS: usize = 5000;

/// Newest first.
pub async fn jobs(handle: &Handle, sender: &Sender, mut filter: JobFilter, asked: &Page) -> Result<Vec<u8>, Refusal> {
    if let Some(user) = scope(handle, sender).await?
        && *filter.user.get_or_insert_with(|| user.clone()) != user
    {
        return Err(Refusal::new("forbidden", "only admins may list other people's jobs").at("user"));
    }
    let search = filter.search.as_deref().map(str::to_lowercase);
    let is_wanted = |record: &JobRecord| {
        let mentions = |text: &String| search.as_ref().is_none_or(|search| text.to_lowercase().contains(search));
        (filter.states.is_empty() || filter.states.contains(&record.state))
            && filter.name.as_ref().is_none_or(|pattern| text::matches(pattern, &record.name))
            && filter.since.zip(record.finished_at).is_none_or(|(since, at)| at >= since.0)
            && filter.user.as_ref().is_none_or(|user| *user == record.user)
            && filter.queue.as_ref().is_none_or(|queue| *queue == record.queue)
            && (mentions(&record.name) || record.key.iter().any(mentions))
    };
    let wanted = BTreeSet::from_iter(filter.states.iter().copied());
    let mut states = if wanted.is_empty() { index::LISTED_STATES.to_vec() } else { Vec::from_iter(wanted) };
    // The few jobs that have ended lately are found by their times, and not among all that have ended.
    let recent = match filter.since.filter(|_| states.iter().any(|state| state.is_final())) {
        Some(since) => handle.store.ended_since(since.0, SCANNED_JOBS).await.map_err(unreadable)?,
        None => None,
    };
    states.retain(|state| recent.is_none() || !state.is_final());
    let (first, last) = filter.ids.clone().map_or((0, limits::INDEX), |ids| ids.into_inner());
    let limit = asked.limit_or(100).min(2000);
    let mut before = asked.number()?.unwrap_or(limits::INDEX).min(last.saturating_add(1)).min(limits::INDEX);
    let (mut jobs, mut scanned, mut has_more) = (Vec::new(), 0, true);
    while has_more && jobs.len() <= limit && scanned < SCANNED_JOBS {
        let most = if scanned == 0 { limit + 1 } else { 1000 };
        let mut ids = handle.store.job_ids(&states, filter.user.as_deref(), before, most).await.map_err(unreadable)?;
        if let Some(recent) = &recent {
            let all = BTreeSet::from_iter(recent.range(..before).rev().take(most).copied().chain(ids));
            ids = all.into_iter().rev().take(most).collect();
        }
        ids.retain(|id| *id >= first);
        let records = handle.store.job_records(&ids).await.map_err(unreadable)?;
        jobs.extend(ids.iter().zip(records).filter_map(|(id, record)| Some(record.filter(is_wanted)?.view(*id))));
        (scanned, has_more, before) = (scanned + ids.len(), ids.len() == most, ids.last().copied().unwrap_or(0));
    }
    let next = if jobs.len() > limit { Some(jobs[limit - 1].id) } else { has_more.then_some(before) };
    jobs.truncate(limit);
    let explained = handle.inspect(move |cluster| {
        cluster.explain(&mut jobs);
        Ok(jobs)
    });
    Ok(op::Jobs::reply(&answer::Jobs { jobs: explained.await?, next: next.map(|id| id.to_string()) }))
}

/// Newest first.
pub async fn rejected(handle: &Handle, sender: &Sender, asked: &Page) -> Result<Vec<u8>, Refusal> {
    let (scope, limit) = (scope(handle, sender).await?, asked.limit_or(100));
    let members = handle.store.latest(Set::Rejected, asked.number()?, limit + 1).await.map_err(unreadable)?;
    let read = |member: &Vec<u8>| {
        split_number(member).and_then(|(number, bytes)| Some((number, serde_json::from_slice(bytes).ok()?)))
    };
    let mut numbered: Vec<(u64, view::Rejected)> = members.iter().filter_map(read).collect();
    let next = cut_page(&mut numbered, limit, |(number, _)| number.to_string());
    // Release 1 stored the messages as they came.
    let redact = |it: view::Rejected| view::Rejected { body: fairq_common::spec::redacted(it.body.as_bytes()), ..it };
    let all = numbered.into_iter().map(|(_, rejected)| redact(rejected));
    let rejected = all.filter(|rejected| scope.is_none() || rejected.user == scope).collect();
    Ok(op::Rejected::reply(&answer::Rejections { rejected, next }))
}

pub async fn events(handle: &Handle, sender: &Sender, after: u64, limit: Option<u64>) -> Result<Vec<u8>, Refusal> {
    let sender = sender.clone();
    let latest = handle
        .inspect(move |cluster| sender.check_admin(cluster.config(), "read the event log").map(|()| cluster.seq()))
        .await?;
    let gone = |cause: &str| {
        Refusal::new("gone", format!("the event log {cause} seq {after}; take a new snapshot")).at("after")
    };
    if after > latest {
        return Err(gone("has not reached"));
    }
    let last = latest.min(after + limit.unwrap_or(1000));
    let (mut events, mut bytes, mut seq) = (Vec::new(), 0, after);
    let mut entries_wanted = 4;
    while seq < last && bytes < limits::PAGE_BYTES {
        let entries = handle.store.events_after(seq, entries_wanted).await.map_err(unreadable)?;
        entries_wanted = (entries_wanted * 2).min(64);
        if entries.is_empty() {
            return Err(gone("no longer reaches back to"));
        }
        for (end, lines) in entries {
            let lines: Vec<&[u8]> = lines.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).collect();
            if seq == last || bytes >= limits::PAGE_BYTES {
                break;
            }
            let skipped =
                (seq + lines.len() as u64).checked_sub(end).ok_or_else(|| gone("no longer reaches back to"))?;
            for line in lines.into_iter().skip(skipped as usize).take((last - seq) as usize) {
                if bytes < limits::PAGE_BYTES {
                    events.push(serde_json::from_slice(line).map_err(|_| gone("is damaged after"))?);
                    bytes += line.len() + 1;
                    seq += 1;
                }
            }
        }
    }
    Ok(op::Events::reply(&answer::Events { events, seq, next: (seq < latest).then(|| seq.to_string()) }))
}

pub async fn usage(
    handle: &Handle,
    sender: &Sender,
    from_day: Option<u64>,
    to_day: Option<u64>,
    by_group: bool,
) -> Result<Vec<u8>, Refusal> {
    scope(handle, sender).await?;
    let config = handle.change_and_look(Command::ChargeHolders, |_, cluster| Ok(cluster.config().clone())).await?;
    let mut rows: BTreeMap<String, Totals> = BTreeMap::new();
    for (user, totals) in
        handle.store.usage(from_day.unwrap_or(0), to_day.unwrap_or(limits::INDEX)).await.map_err(unreadable)?
    {
        let group = config.group_of(&user).filter(|_| by_group).map(|(group, _)| group.clone());
        rows.entry(group.unwrap_or(user)).or_default().add(totals);
    }
    let row = |(name, totals): (String, Totals)| answer::Hours {
        name,
        budget: None,
        gpu_hours: totals.gpu_seconds / 3600.0,
        gpu_hours_measured: totals.gpu_measured_seconds / 3600.0,
        gpu_hours_used: totals.gpu_used_seconds / 3600.0,
        core_hours: totals.cpu_seconds / 3600.0,
        jobs: totals.jobs,
    };
    let mut usage = Vec::from_iter(rows.into_iter().map(row));
    let with_budgets = handle.inspect(move |cluster| {
        for row in usage.iter_mut().filter(|_| config.has_budgets()) {
            row.budget = match by_group && config.user_groups.contains_key(&row.name) {
                true => cluster.budget_of_group(&row.name),
                false => cluster.budgets_of(&row.name).into_iter().next(),
            };
        }
        Ok(usage)
    });
    Ok(op::Usage::reply(&answer::Usage { usage: with_budgets.await? }))
}
