//! Requests for output that wait for a worker's answer.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use fairq_common::protocol::{LogChunk, Token};
use tokio::sync::oneshot;

#[derive(Default)]
pub struct LogReads {
    /// Each read that waits, with the broker account of the worker that was asked.
    waiting: HashMap<Token, (String, oneshot::Sender<LogChunk>)>,
    /// A secret, so that no id tells the next.
    key: RandomState,
    count: u64,
}

impl LogReads {
    /// Gives an id for a request, and its answer.
    pub fn expect(&mut self, login: String) -> (Token, oneshot::Receiver<LogChunk>) {
        self.count += 1;
        let (id, (sender, answer)) = (Token(self.key.hash_one(self.count)), oneshot::channel());
        self.waiting.insert(id, (login, sender));
        (id, answer)
    }

    /// A chunk counts only from the worker that was asked.
    pub fn deliver(&mut self, chunk: LogChunk, login: &str) {
        if self.waiting.get(&chunk.id).is_some_and(|(asked, _)| asked == login)
            && let Some((_, reader)) = self.waiting.remove(&chunk.id)
        {
            reader.send(chunk).ok();
        }
    }

    /// Forgets the readers that have stopped waiting.
    pub fn prune(&mut self) {
        self.waiting.retain(|_, (_, reader)| !reader.is_closed());
    }
}

#[test]
fn another_workers_chunk_neither_answers_a_read_nor_ends_it() {
    let mut reads = LogReads::default();
    let (id, mut answer) = reads.expect("w1".into());
    for login in ["w2", "w1"] {
        reads.deliver(LogChunk { id, bytes: login.into(), ..LogChunk::default() }, login);
    }
    assert_eq!(answer.try_recv().unwrap().bytes, b"w1");
}
