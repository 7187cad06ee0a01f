//! `Indices` and `Ranges`, against plain sets.

use std::collections::BTreeSet;

use fairq_common::indices::Indices;
use fairq_common::limits;
use fairq_common::ranges::Ranges;
use proptest::collection::vec;
use proptest::prelude::*;

/// Ranges that may overlap and interleave, with their members in order.
fn indices() -> impl Strategy<Value = (Indices, Vec<u64>)> {
    vec((0..150u64, 0..40u64, 1..6usize), 1..5).prop_map(|parts| {
        let text = parts.iter().map(|(first, span, step)| match (span, step) {
            (0, _) => format!("{first}"),
            (_, 1) => format!(" {first}-{}", first + span),
            _ => format!("{first}-{}:{step}", first + span),
        });
        let members = parts.iter().flat_map(|(first, span, step)| (*first..=first + span).step_by(*step));
        (Vec::from_iter(text).join(",").parse().unwrap(), BTreeSet::from_iter(members).into_iter().collect())
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn positions_number_the_indices_in_order((indices, members) in indices()) {
        prop_assert_eq!(&Vec::from_iter((0..indices.count()).map(|at| indices.index_at(at))), &members);
        for index in 0..200 {
            prop_assert_eq!(indices.position_from(index), members.partition_point(|member| *member < index) as u64);
            prop_assert_eq!(indices.position_of(index), members.binary_search(&index).ok().map(|at| at as u64));
        }
        prop_assert!(!indices.is_endless());
        prop_assert_eq!(indices.to_string().parse(), Ok(indices));
    }

    #[test]
    fn select_gives_the_positions_of_the_common_indices((indices, members) in indices(), (chosen, wanted) in indices()) {
        let common = (0..).zip(&members).filter(|(_, index)| wanted.contains(index)).map(|(at, _)| at..at + 1);
        prop_assert_eq!(indices.select(&chosen), Ok(common.collect()));
    }

    #[test]
    fn endless_ranges_select_and_are_selected_from(first in 0..100u64, step in 1..6u64, (finite, members) in indices()) {
        let endless: Indices = format!("{first}-:{step}").parse().unwrap();
        let has = |index: &u64| *index >= first && (index - first).is_multiple_of(step);
        let in_endless = members.iter().copied().filter(has).map(|index| (index - first) / step);
        let in_finite = (0..).zip(&members).filter(|(_, index)| has(index)).map(|(at, _)| at);
        prop_assert_eq!(endless.select(&finite), Ok(in_endless.map(|at| at..at + 1).collect()));
        prop_assert_eq!(finite.select(&endless), Ok(in_finite.map(|at| at..at + 1).collect()));
        prop_assert!(endless.is_endless());
        prop_assert_eq!(endless.to_string().parse(), Ok(endless));
    }

    #[test]
    fn a_reversed_range_is_refused_with_the_right_one(low in 0..1000u64, span in 1..1000u64) {
        let refusal = format!("{}-{low}", low + span).parse::<Indices>().unwrap_err();
        let advice = format!("write {low}-{}", low + span);
        prop_assert!(refusal.ends_with(&advice), "{}", refusal);
    }

    #[test]
    fn any_text_is_refused_or_reads_back(text in r"([0-9]{0,17}[-:, ]){0,4}[0-9]{0,17}") {
        if let Ok(indices) = text.parse::<Indices>() {
            prop_assert!(indices.index_at(indices.count() - 1) <= limits::INDEX);
            prop_assert_eq!(indices.to_string().parse(), Ok(indices));
        }
    }

    #[test]
    fn ranges_behave_as_a_set(steps in vec((0..4u8, 0..60u64, 0..12u64), 1..30)) {
        let (mut ranges, mut set) = (Ranges::default(), BTreeSet::new());
        for (operation, start, length) in steps {
            let range = start..start + length;
            match operation {
                0 => {
                    let removed = Vec::from_iter(ranges.remove(range.clone()).into_iter().flatten());
                    prop_assert_eq!(removed, Vec::from_iter(range.filter(|value| set.remove(value))));
                }
                1 => {
                    let first = set.first().copied().unwrap_or(0);
                    let lowest = Vec::from_iter((first..first + length).take_while(|value| set.remove(value)));
                    prop_assert_eq!(Vec::from_iter(ranges.take_first(length).into_iter().flatten()), lowest);
                }
                _ => {
                    ranges.insert(range.clone());
                    set.extend(range);
                }
            }
            prop_assert!(ranges.iter().flatten().eq(set.iter().copied()));
            prop_assert!(ranges.from(start).eq(set.range(start..).copied()));
            prop_assert_eq!((ranges.count(), ranges.contains(start)), (set.len() as u64, set.contains(&start)));
            prop_assert_eq!(ranges.pieces(), set.iter().filter(|value| !set.contains(&(*value + 1))).count());
        }
    }
}
