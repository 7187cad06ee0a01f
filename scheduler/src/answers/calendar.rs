//! Requests about reservations, drains and the timeline.

use fairq_common::api::{Operation, answer, op};
use fairq_common::request::{Drain, Page, Wish};
use fairq_common::{Refusal, view};
use fairq_core::{AdminChange, Command, Sender};

use super::cluster::{cut_page, look};
use crate::handle::Handle;

/// They are made on the loop.
const PAGE_RESERVATIONS: usize = 100;
const PAGE_WORKERS: usize = 100;

pub async fn reservations(handle: &Handle, sender: Sender, page: Page) -> Result<Vec<u8>, Refusal> {
    let (limit, after) = (page.limit_or(u64::MAX).min(PAGE_RESERVATIONS), page.cursor.unwrap_or_default());
    let mut reservations: Vec<view::Reservation> =
        look(handle, sender, move |cluster| cluster.reservations(&after).take(limit + 1).collect()).await?;
    let next = cut_page(&mut reservations, limit, |last| last.name.clone());
    Ok(op::Reservations::reply(&answer::Reservations { reservations, next }))
}

pub async fn reserve(handle: &Handle, sender: Sender, name: String, wish: Option<Wish>) -> Result<Vec<u8>, Refusal> {
    let command = Command::Admin { sender, change: AdminChange::Reserve { name: name.clone(), wish } };
    Ok(match handle.change_and_look(command, move |_, cluster| Ok(cluster.new_reservation(&name))).await? {
        Some(reservation) => op::AddReservation::reply(&answer::OneReservation { reservation }),
        None => op::RemoveReservation::reply(&answer::Done {}),
    })
}

pub async fn drain(handle: &Handle, sender: Sender, name: String, drain: Option<Drain>) -> Result<Vec<u8>, Refusal> {
    let command = Command::Admin { sender, change: AdminChange::Drain { worker: name.clone(), drain } };
    let answer = handle.change_and_look(command, move |_, cluster| {
        Ok(answer::OneWorker { worker: cluster.worker(&name), warnings: cluster.drain_warnings(&name) })
    });
    Ok(op::Drain::reply(&answer.await?))
}

pub async fn timeline(handle: &Handle, sender: Sender, page: Page) -> Result<Vec<u8>, Refusal> {
    let (limit, after) = (page.limit_or(u64::MAX).min(PAGE_WORKERS), page.cursor.unwrap_or_default());
    let mut timeline: Vec<view::WorkerTimeline> =
        look(handle, sender, move |cluster| cluster.timeline(&after).take(limit + 1).collect()).await?;
    let next = cut_page(&mut timeline, limit, |last| last.worker.clone());
    Ok(op::Timeline::reply(&answer::Timeline { timeline, next }))
}
