//! Which addresses of RabbitMQ's direct reply-to are safe to answer.
//!
//! RabbitMQ 3.10 closes the connection of whoever answers one that is malformed, or whose node is
//! down, and all that was sent after it is lost.

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const PREFIX: &str = "amq.rabbitmq.reply-to.";
/// A client can make up any number of them.
const MOST_NODES: usize = 64;

/// The broker's nodes to which an answer has gone without harm.
#[derive(Default)]
pub struct Proven(HashSet<Vec<u8>>);

impl Proven {
    pub fn covers(&self, reply_to: &str) -> bool {
        !reply_to.starts_with(PREFIX) || node(reply_to).is_some_and(|node| self.0.contains(&node))
    }

    pub fn add(&mut self, reply_to: &str) {
        if self.0.len() == MOST_NODES {
            self.0.clear();
        }
        self.0.extend(node(reply_to));
    }
}

/// An address starts with a process id in Erlang's external format: a node's name, and three numbers.
fn node(reply_to: &str) -> Option<Vec<u8>> {
    let (process, _) = reply_to.strip_prefix(PREFIX)?.split_once('.')?;
    let mut term = BASE64_STANDARD.decode(process).ok()?;
    term.truncate(term.len().checked_sub(12)?);
    Some(term)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_proves_its_node_and_no_other() {
        let direct = |node: &str, process| {
            let term = [b"\x83Xv\0\x07", node.as_bytes(), &[process; 12]].concat();
            format!("{PREFIX}{}.YQ==", BASE64_STANDARD.encode(term))
        };
        let mut proven = Proven::default();
        assert!(proven.covers("amq.gen-a.b") && !proven.covers(&direct("reply@1", 1)));
        proven.add(&direct("reply@1", 1));
        proven.add(&format!("{PREFIX}a.b"));
        assert!(proven.covers(&direct("reply@1", 2)));
        assert!(!proven.covers(&direct("reply@2", 1)) && !proven.covers(&format!("{PREFIX}a.b")));
    }
}
