//! Keeps a follower that reads slowly from filling the broker.
//!
//! The broker doesn't say how much waits for a reply address, and for direct reply-to it holds any
//! amount in memory. So the scheduler counts what each address may not have read yet. That falls
//! when the follower confirms a `seq`, and otherwise only at a rate that any reader should keep up.
//! Past its allowance a follower's task events are thinned to that rate. If it then still confirms
//! nothing, they are left out altogether. It is told of both, and always gets a job's end.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairq_common::json::to_bytes;
use fairq_common::{JobId, Refusal};
use fairq_core::Caller;
use serde::Deserialize;
use serde_json::json;

use crate::answers;

/// What a message is taken to cost besides its body.
pub const MESSAGE_OVERHEAD: usize = 512;
const ALLOWANCE: usize = 128 << 20;
/// All followers share this. One that finds it used up still gets the least allowance.
const SHARED_ALLOWANCE: usize = 384 << 20;
const LEAST_ALLOWANCE: usize = 8 << 20;
const ASSUMED_BYTES_PER_SECOND: f64 = 65_536.0;
/// A follower is dropped after this much of thinned events without a confirmation.
const THINNED_BYTES: usize = 64 << 20;
/// A confirmation counts to within this much.
const MARK_EVERY: usize = 256 << 10;
const PRUNE_EVERY: Duration = Duration::from_secs(1);
/// A follower that has read everything, and has had no event for this long, is forgotten.
const IDLE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Followers {
    by_address: HashMap<String, Follower>,
    /// What all of them may not have read. It is counted anew at each pruning.
    unread: usize,
    pruned_at: Option<Instant>,
}

/// Amounts are bytes, with the overhead of each message.
struct Follower {
    sent: usize,
    /// How much of `sent` is confirmed, or taken to be read by now.
    read: usize,
    read_at: Instant,
    last_event_at: Instant,
    /// The `seq` of some of the unread events, each with what `sent` was after it.
    marks: VecDeque<(u64, usize)>,
    /// What it has been sent since its events began to be thinned.
    thinned: Option<usize>,
    /// By job and correlation id.
    gaps: HashMap<(JobId, Option<Vec<u8>>), Gap>,
}

/// The events of one job that were left out.
#[derive(Default)]
struct Gap {
    skipped: u64,
    is_told_of_thinning: bool,
    is_told_of_dropping: bool,
}

#[derive(Deserialize)]
struct Head<'a> {
    seq: u64,
    #[serde(rename = "type")]
    kind: &'a str,
    job: JobId,
}

impl Followers {
    /// Gives the messages to send in place of this event: itself, word of a gap, both or nothing.
    pub fn pass(&mut self, caller: &Caller, event: Arc<Vec<u8>>, now: Instant) -> Vec<Arc<Vec<u8>>> {
        self.prune(now);
        let follower = self.by_address.entry(caller.reply_to.clone()).or_insert_with(|| Follower::new(now));
        follower.assume_read(now);
        follower.last_event_at = now;
        let of_others = self.unread.saturating_sub(follower.unread());
        let allowance = SHARED_ALLOWANCE.saturating_sub(of_others).clamp(LEAST_ALLOWANCE, ALLOWANCE);
        let bodies = follower.thin(caller, event, allowance);
        for body in &bodies {
            self.unread += follower.note_sent(body);
        }
        bodies
    }

    pub fn confirm(&mut self, reply_to: &str, seq: u64) {
        let Some(follower) = self.by_address.get_mut(reply_to) else { return };
        if let Some(&(_, sent)) = follower.marks.iter().take_while(|(marked, _)| *marked <= seq).last() {
            self.unread = self.unread.saturating_sub(sent.saturating_sub(follower.read));
            follower.set_read(sent);
        }
        follower.thinned = None;
        for gap in follower.gaps.values_mut() {
            (gap.is_told_of_thinning, gap.is_told_of_dropping) = (false, false);
        }
    }

    fn prune(&mut self, now: Instant) {
        if self.pruned_at.is_some_and(|at| now < at + PRUNE_EVERY) {
            return;
        }
        self.by_address.retain(|_, follower| {
            follower.assume_read(now);
            follower.unread() > 0 || now < follower.last_event_at + IDLE
        });
        (self.unread, self.pruned_at) = (self.by_address.values().map(Follower::unread).sum(), Some(now));
    }
}

impl Follower {
    fn new(now: Instant) -> Self {
        let (marks, gaps) = Default::default();
        Self { sent: 0, read: 0, read_at: now, last_event_at: now, marks, thinned: None, gaps }
    }

    fn unread(&self) -> usize {
        self.sent - self.read
    }

    fn assume_read(&mut self, now: Instant) {
        let bytes = (now.saturating_duration_since(self.read_at).as_secs_f64() * ASSUMED_BYTES_PER_SECOND) as usize;
        if bytes > 0 {
            self.read_at = now;
            self.set_read(self.read + bytes);
        }
    }

    fn set_read(&mut self, read: usize) {
        self.read = read.clamp(self.read, self.sent);
        while self.marks.front().is_some_and(|(_, sent)| *sent <= self.read) {
            self.marks.pop_front();
        }
    }

    /// Gives what the message costs.
    fn note_sent(&mut self, body: &[u8]) -> usize {
        let bytes = body.len() + MESSAGE_OVERHEAD;
        self.sent += bytes;
        self.thinned = self.thinned.map(|thinned| thinned + bytes);
        if self.sent >= MARK_EVERY + self.marks.back().map_or(self.read, |(_, sent)| *sent)
            && let Ok(Head { seq, .. }) = serde_json::from_slice(body)
        {
            self.marks.push_back((seq, self.sent));
        }
        bytes
    }

    fn thin(&mut self, caller: &Caller, event: Arc<Vec<u8>>, allowance: usize) -> Vec<Arc<Vec<u8>>> {
        let is_dropped = self.thinned.is_some_and(|thinned| thinned >= THINNED_BYTES);
        let has_room = !is_dropped && self.unread() < allowance;
        if has_room && self.unread() < allowance / 2 {
            self.thinned = None;
        }
        if has_room && self.gaps.is_empty() {
            return vec![event];
        }
        // The first answer to an `exec` comes this way too, and is no event.
        let Ok(Head { seq, kind, job }) = serde_json::from_slice(&event) else { return vec![event] };
        let notice = |skipped: u64| {
            let message = "events are left out, since they come faster than this client confirms them; \
                           `tasks` has every result";
            let notice = json!({"ok": true, "seq": seq, "type": "events.skipped", "job": job, "skipped": skipped, "message": message});
            Arc::new(to_bytes(&notice))
        };
        let stream = (job, caller.correlation.clone());
        if kind == "job.finished" {
            return self.gaps.remove(&stream).map(|gap| notice(gap.skipped)).into_iter().chain([event]).collect();
        } else if has_room {
            return vec![event];
        }
        if self.thinned.is_none() {
            tracing::info!(job, "a follower is too far behind, so its events are thinned");
            self.thinned = Some(0);
        }
        let (gap, mut bodies) = (self.gaps.entry(stream).or_default(), Vec::new());
        gap.skipped += 1;
        if !std::mem::replace(&mut gap.is_told_of_thinning, true) {
            bodies.push(notice(gap.skipped));
        }
        if is_dropped && !std::mem::replace(&mut gap.is_told_of_dropping, true) {
            let message = format!(
                "only the end of job {job} will be sent, since this client is too far behind or confirms no \
                 events; `tasks` has every result"
            );
            bodies.push(answers::refusal(&Refusal::new("too_slow", message)).into());
        }
        bodies
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// With its overhead, an event takes about a thousandth of the allowance.
    const EVENT_BYTES: usize = 128 << 10;

    struct Rig {
        followers: Followers,
        now: Instant,
        seq: u64,
    }

    impl Rig {
        fn new() -> Self {
            Self { followers: Followers::default(), now: Instant::now(), seq: 0 }
        }

        /// Gives the type or the error code of each message that goes out.
        fn send(&mut self, address: &str, kind: &str, count: usize) -> Vec<String> {
            let (caller, padding) = (Caller { reply_to: address.into(), correlation: None }, " ".repeat(EVENT_BYTES));
            let mut kinds = Vec::new();
            for _ in 0..count {
                self.seq += 1;
                let event = format!(r#"{{"seq":{},"type":"{kind}","job":1}}{padding}"#, self.seq);
                for body in self.followers.pass(&caller, event.into_bytes().into(), self.now) {
                    let body: Value = serde_json::from_slice(body.trim_ascii_end()).unwrap();
                    let name = body["type"].as_str().or(body["error"]["code"].as_str()).unwrap();
                    kinds.push(body["skipped"].as_u64().map_or(name.into(), |skipped| format!("{skipped} skipped")));
                }
            }
            kinds
        }
    }

    #[test]
    fn a_follower_that_confirms_nothing_is_thinned_and_then_dropped_and_is_told_of_both() {
        let mut rig = Rig::new();
        let burst = rig.send("a", "task.finished", 1030);
        assert_eq!((burst.len(), burst[1020].as_str()), (1021, "1 skipped"));
        let mut later = Vec::new();
        for _ in 0..12 {
            rig.now += Duration::from_secs(100);
            later.extend(rig.send("a", "task.finished", 60));
        }
        assert_eq!((later.len(), later[510].as_str()), (511, "too_slow"));
        assert_eq!(rig.send("a", "job.finished", 1), ["220 skipped", "job.finished"]);
    }

    #[test]
    fn a_follower_that_confirms_loses_nothing() {
        let mut rig = Rig::new();
        for _ in 0..3 {
            assert_eq!(rig.send("a", "task.finished", 500), ["task.finished"; 500]);
            rig.followers.confirm("a", rig.seq);
        }
    }

    #[test]
    fn many_slow_followers_share_one_allowance() {
        let mut rig = Rig::new();
        let sent = ["a", "b", "c"].map(|address| rig.send(address, "task.finished", 1020).len());
        assert_eq!(sent, [1020; 3]);
        assert_eq!(rig.send("d", "task.finished", 100)[64], "1 skipped");
    }
}
