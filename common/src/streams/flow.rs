//! One end of a stream, with no I/O.
//!
//! Frames arrive in order or not at all. So a loss shows as a gap, at the latest in the frame after it, and no timer
//! ever sends bytes again. A slow or blocked broker therefore gets no more than a window of them.

use std::collections::VecDeque;

use super::{Frame, Head};
use crate::limits::{FRAME_BYTES, STREAM_WINDOW};

#[derive(Default)]
pub struct Flow {
    /// Our bytes from `acknowledged` on.
    kept: VecDeque<u8>,
    acknowledged: u64,
    sent: u64,
    round: u32,
    has_ended: bool,
    is_end_acknowledged: bool,
    /// Their bytes from `consumed` on.
    unread: VecDeque<u8>,
    consumed: u64,
    /// The `consumed` that they were last told.
    told: u64,
    have_they_ended: bool,
    is_end_consumed: bool,
    again: Option<u32>,
    is_word_due: bool,
}

impl Flow {
    /// How many more bytes [`Flow::write`] takes now.
    pub fn room(&self) -> usize {
        if self.has_ended { 0 } else { STREAM_WINDOW - self.kept.len() }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
    }

    pub fn end(&mut self) {
        (self.has_ended, self.is_word_due) = (true, true);
    }

    /// They have consumed all our bytes, and their end.
    pub fn is_delivered(&self) -> bool {
        self.is_end_acknowledged
    }

    /// The next of their bytes.
    pub fn unread(&self) -> &[u8] {
        self.unread.as_slices().0
    }

    pub fn consume(&mut self, length: usize) {
        self.unread.drain(..length);
        self.consumed += length as u64;
        self.is_word_due |= self.consumed - self.told >= FRAME_BYTES as u64;
    }

    /// Their end is next, for [`Flow::consume_end`].
    pub fn is_at_end(&self) -> bool {
        self.have_they_ended && self.unread.is_empty() && !self.is_end_consumed
    }

    pub fn consume_end(&mut self) {
        (self.is_end_consumed, self.is_word_due) = (true, true);
    }

    /// Consumes all that has come.
    pub fn discard(&mut self) {
        self.consume(self.unread.len());
        if self.is_at_end() {
            self.consume_end();
        }
    }

    pub fn is_consumed(&self) -> bool {
        self.is_end_consumed
    }

    /// Makes a frame due, even an empty one.
    pub fn prompt(&mut self) {
        self.is_word_due = true;
    }

    pub fn has_frame(&self) -> bool {
        self.is_word_due || self.sent < self.written()
    }

    pub fn next_frame(&mut self, most_bytes: usize) -> Frame {
        let (at, from) = (self.sent, (self.sent - self.acknowledged) as usize);
        let (to, (front, back)) = (self.kept.len().min(from + most_bytes), self.kept.as_slices());
        let in_back = from.saturating_sub(front.len())..to.saturating_sub(front.len());
        let bytes = [&front[from.min(front.len())..to.min(front.len())], &back[in_back]].concat();
        (self.sent, self.told, self.is_word_due) = (at + bytes.len() as u64, self.consumed, false);
        let (got, is_last) = (self.consumed + u64::from(self.is_end_consumed), self.has_ended && to == self.kept.len());
        Frame { head: Head { at, got, is_last, round: self.round, again: self.again.take(), ..Head::default() }, bytes }
    }

    /// No frame, however wrong, makes it hold more than its windows.
    pub fn take(&mut self, Frame { head, bytes }: Frame) {
        self.is_end_acknowledged |= self.has_ended && head.got > self.written();
        let acknowledged = head.got.clamp(self.acknowledged, self.written());
        self.kept.drain(..(acknowledged - self.acknowledged) as usize);
        (self.acknowledged, self.sent) = (acknowledged, self.sent.max(acknowledged));
        if head.again == Some(self.round) {
            (self.sent, self.round) = (acknowledged, self.round.wrapping_add(1));
        }
        match (self.consumed + self.unread.len() as u64).checked_sub(head.at) {
            None => self.again = Some(head.round),
            Some(known) => {
                let new = bytes.get(known.try_into().unwrap_or(usize::MAX)..).unwrap_or_default();
                if self.unread.len() + new.len() <= STREAM_WINDOW && !self.have_they_ended {
                    self.unread.extend(new);
                    self.have_they_ended = head.is_last;
                }
            }
        }
        self.is_word_due |= head.is_ping || self.again.is_some();
    }

    fn written(&self) -> u64 {
        self.acknowledged + self.kept.len() as u64
    }
}

#[cfg(all(test, feature = "client"))]
#[test]
fn every_byte_arrives_once_and_in_order_whatever_is_lost() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let sent = [(); 2].map(|()| vec![0; random.usize(..3 * STREAM_WINDOW)]).map(|mut bytes| {
            random.fill(&mut bytes);
            bytes
        });
        let (mut ends, mut written, mut read) =
            ([Flow::default(), Flow::default()], [0; 2], [Vec::<u8>::new(), Vec::new()]);
        let (mut on_their_way, loss) = ([VecDeque::new(), VecDeque::new()], random.u8(..40));
        for step in 0.. {
            assert!(step < 200_000, "seed {seed} gets nowhere");
            let side = random.usize(..2);
            let (flow, rest) = (&mut ends[side], &sent[side][written[side]..]);
            match random.u8(..21) {
                0..4 if rest.is_empty() && flow.room() > 0 => flow.end(),
                0..4 => {
                    let length = random.usize(..FRAME_BYTES).min(flow.room()).min(rest.len());
                    flow.write(&rest[..length]);
                    written[side] += length;
                }
                4..8 if flow.is_at_end() => flow.consume_end(),
                4..8 => {
                    let length = random.usize(..FRAME_BYTES).min(flow.unread().len());
                    read[side].extend(&flow.unread()[..length]);
                    flow.consume(length);
                }
                8..13 if flow.has_frame() => on_their_way[side].push_back(flow.next_frame(FRAME_BYTES)),
                8..13 => {}
                13..20 => on_their_way[1 - side]
                    .pop_front()
                    .filter(|_| random.u8(..100) >= loss)
                    .into_iter()
                    .for_each(|it| flow.take(it)),
                _ => {
                    let Frame { head, bytes } = ends[0].next_frame(0);
                    on_their_way[0].push_back(Frame { head: Head { is_ping: true, ..head }, bytes });
                }
            }
            if ends.iter().all(|flow| flow.is_delivered() && flow.is_consumed()) {
                break;
            }
        }
        assert!(read[0] == sent[1] && read[1] == sent[0], "seed {seed}");
    }
}
