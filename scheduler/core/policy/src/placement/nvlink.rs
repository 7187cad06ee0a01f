//! Chooses the cards of a task that needs several by the NVLinks between them.

use fairq_common::protocol::Card;

/// The search grows with the cube of this.
const CONSIDERED: usize = 32;

pub(super) fn has_links(cards: &[Card]) -> bool {
    cards.iter().any(|card| !card.nvlink.is_empty())
}

/// How many pairs of the cards at these places are joined.
pub(super) fn links(cards: &[Card], chosen: &[usize]) -> usize {
    chosen.iter().enumerate().map(|(nth, at)| links_to(cards, *at, &chosen[..nth])).sum()
}

fn links_to(cards: &[Card], at: usize, others: &[usize]) -> usize {
    others.iter().filter(|other| cards[at].nvlink.contains(&cards[**other].index)).count()
}

/// `count` of the `usable` places. Between equally linked choices, earlier places win.
pub(crate) fn best_linked(cards: &[Card], mut usable: Vec<usize>, count: usize) -> Vec<usize> {
    if count < 2 || count >= usable.len().min(CONSIDERED) || !has_links(cards) {
        usable.truncate(count);
        return usable;
    }
    usable.truncate(CONSIDERED);
    let mut best = usable[..count].to_vec();
    let mut most = links(cards, &best);
    for seed in &usable {
        if most == count * (count - 1) / 2 {
            break;
        }
        let mut chosen = vec![*seed];
        while chosen.len() < count {
            // Reversed, since the last of equals is the maximum.
            let rest = usable.iter().rev().filter(|at| !chosen.contains(at));
            let to_rest = |at: usize| links_to(cards, at, &usable).min(1);
            let next = rest.max_by_key(|at| (links_to(cards, **at, &chosen), to_rest(**at))).copied();
            chosen.extend(next);
        }
        if links(cards, &chosen) > most {
            (most, best) = (links(cards, &chosen), chosen);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(is_joined: impl Fn(u32, u32) -> bool, usable: &[usize], count: usize) -> Vec<usize> {
        let card = |index| {
            let nvlink = (0..8).filter(|other| *other != index && is_joined(index, *other)).collect();
            Card { index, nvlink, ..Card::default() }
        };
        let mut chosen = best_linked(&(0..8).map(card).collect::<Vec<_>>(), usable.into(), count);
        chosen.sort_unstable();
        chosen
    }

    #[test]
    fn bridged_pairs_stay_together() {
        let pairs = |a, b| a / 2 == b / 2;
        assert_eq!(chosen(pairs, &[1, 2, 4, 5, 6], 2), [4, 5]);
        assert_eq!(chosen(pairs, &[1, 2, 3, 4, 6, 7], 4), [2, 3, 6, 7]);
        assert_eq!(chosen(pairs, &[1, 2, 4], 2), [1, 2]);
    }

    #[test]
    fn in_a_cube_mesh_a_task_gets_one_face() {
        let mesh = |a, b| a / 4 == b / 4 || a % 4 == b % 4;
        assert_eq!(chosen(mesh, &[1, 2, 3, 4, 5, 6, 7], 4), [4, 5, 6, 7]);
    }

    #[test]
    fn with_all_links_or_none_the_first_cards_are_taken() {
        assert_eq!(chosen(|_, _| true, &[5, 3, 0, 1], 2), [3, 5]);
        assert_eq!(chosen(|_, _| false, &[5, 3, 0, 1], 2), [3, 5]);
    }
}
