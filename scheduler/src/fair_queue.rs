//! A queue in which senders take turns.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// The items of one key leave in the order in which they came, and the keys take turns.
pub struct FairQueue<K, T> {
    /// None of these is empty.
    lines: HashMap<K, VecDeque<T>>,
    turns: VecDeque<K>,
}

impl<K, T> Default for FairQueue<K, T> {
    fn default() -> Self {
        Self { lines: HashMap::new(), turns: VecDeque::new() }
    }
}

impl<K: Clone + Eq + Hash, T> FairQueue<K, T> {
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub fn push(&mut self, key: K, item: T) {
        match self.lines.entry(key) {
            Entry::Occupied(line) => line.into_mut().push_back(item),
            Entry::Vacant(line) => {
                self.turns.push_back(line.key().clone());
                line.insert(VecDeque::from([item]));
            }
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let key = self.turns.pop_front()?;
        let line = self.lines.get_mut(&key)?;
        let item = line.pop_front();
        if line.is_empty() {
            self.lines.remove(&key);
        } else {
            self.turns.push_back(key);
        }
        item
    }
}

#[test]
fn a_latecomer_waits_for_one_item_of_each_other_key() {
    let mut queue = FairQueue::default();
    for (key, item) in [('a', 1), ('a', 2), ('a', 3), ('b', 4), ('b', 5), ('c', 6)] {
        queue.push(key, item);
    }
    assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), [1, 4, 6, 2, 5, 3]);
    assert!(queue.is_empty() && queue.lines.is_empty());
}
