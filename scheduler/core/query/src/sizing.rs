//! Hints for a task that asked for far more than it used.

use fairq_common::protocol::Outcome;
use fairq_common::reason::Code;
use fairq_common::spec::Demand;
use fairq_common::units::{self, CORE, GIB};
use fairq_common::{Reason, text};

/// A shorter task has had too few samples to judge by.
const SHORTEST_MICROS: u64 = 3_000_000;
/// It asked for far too much if it used at most one part in this many.
const FAR: u64 = 4;

pub(super) fn hints(demand: &Demand, outcome: &Outcome) -> Vec<Reason> {
    let mut hints = Vec::new();
    if outcome.micros < SHORTEST_MICROS {
        return hints;
    }
    if let Some(cards) = &outcome.cards {
        if cards.unused_cards > 0 {
            let gpus = text::count(demand.gpus.into(), "GPU");
            hints.push(Reason::new(
                Code::Gpus,
                format!("it was never seen computing on {} of its {gpus}", cards.unused_cards),
            ));
        }
        // A task that keeps its cards busy gains nothing from sharing them.
        let could_share = demand.gpu_memory.is_some() || cards.used_ms <= cards.measured_ms / 2;
        let peak = cards.peak.filter(|peak| *peak > 0 && could_share);
        hints.extend(hint(Code::GpuMemory, Some(cards.booked), peak, GIB, units::size));
    }
    hints.extend(hint(Code::Memory, demand.memory, outcome.peak_memory, GIB, units::size));
    let cores = |cpus| ((units::cores(cpus) * 10.0).round() / 10.0).to_string();
    hints.extend(hint(Code::Cpus, Some(demand.cpus()), outcome.peak_cpus.map(u64::from), CORE, cores));
    hints
}

/// Suggests the peak with a quarter to spare, in whole steps.
fn hint(field: Code, asked: Option<u64>, peak: Option<u64>, step: u64, show: fn(u64) -> String) -> Option<Reason> {
    let (asked, peak) = asked.zip(peak).filter(|(asked, peak)| *peak <= asked / FAR)?;
    let enough = (peak + peak / 4).div_ceil(step).max(1) * step;
    let message = || {
        format!("it booked {} {} and peaked at {}; {} would do", field.name(), show(asked), show(peak), show(enough))
    };
    (enough < asked / 2).then(|| Reason::new(field, message()))
}

#[cfg(test)]
mod tests {
    use fairq_common::protocol::CardUse;

    use super::*;

    fn messages(demand: &Demand, outcome: &Outcome) -> Vec<String> {
        hints(demand, outcome).into_iter().map(|hint| hint.message).collect()
    }

    #[test]
    fn only_what_is_far_too_much_gets_a_hint() {
        let demand = Demand { cpus: Some(16 * CORE), memory: Some(64 * GIB), gpus: 8, ..Demand::default() };
        let cards = CardUse {
            measured_ms: 80,
            used_ms: 9,
            unused_cards: 7,
            booked: 80 * GIB,
            peak: Some(8 * GIB),
            ..CardUse::default()
        };
        let wasteful = Outcome {
            micros: 10_000_000,
            peak_memory: Some(3 * GIB),
            peak_cpus: Some(1040),
            cards: Some(Box::new(cards)),
            ..Outcome::default()
        };
        let wanted = [
            "it was never seen computing on 7 of its 8 GPUs",
            "it booked gpu_memory 80GiB and peaked at 8GiB; 10GiB would do",
            "it booked memory 64GiB and peaked at 3GiB; 4GiB would do",
            "it booked cpus 16 and peaked at 1; 2 would do",
        ];
        assert_eq!(messages(&demand, &wasteful), wanted);
        assert_eq!(hints(&demand, &Outcome { micros: 1_000_000, ..wasteful.clone() }), []);

        let cards = Some(Box::new(CardUse { used_ms: 70, unused_cards: 0, ..cards }));
        let busy = Outcome { peak_memory: Some(17 * GIB), peak_cpus: Some(4100), cards, ..wasteful };
        assert_eq!(hints(&demand, &busy), []);
    }

    #[test]
    fn a_small_request_is_left_alone() {
        let demand = Demand { cpus: Some(2 * CORE), memory: Some(2 * GIB), ..Demand::default() };
        let outcome = Outcome { micros: 10_000_000, peak_memory: Some(1), peak_cpus: Some(0), ..Outcome::default() };
        assert_eq!(hints(&demand, &outcome), []);
    }
}
