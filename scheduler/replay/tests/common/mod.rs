//! Small clusters and jobs for the tests of the policy. Times are in seconds.

use fairq_common::config::Config;
use fairq_common::protocol::{Card, Offer};
use fairq_common::spec;
use fairq_common::units::GIB;
use fairq_replay::{Arrival, Stage, Visit};
use serde_json::{Value, json};

pub const HOUR: u64 = 3600;
pub const URGENT: &str = "[queues.default]\nmin_run_time = '1m'\n[queues.urgent]\nrank = 10\npreempts = ['default']";

/// Each worker is its cores and its cards, of 10 GiB. Each four in a row are in a `rack`.
pub fn stage(config: &str, workers: &[(u64, u32)]) -> Stage {
    let mut stage = Stage::new(Config::parse(config.as_bytes()).unwrap(), 0);
    for (at, (cpus, gpus)) in workers.iter().enumerate() {
        let card = |index| Card { uuid: format!("{at}/{index}"), index, memory: 10 * GIB, ..Card::default() };
        let offer =
            Offer { cpus: cpus * 1000, memory: 100 * GIB, cards: (0..*gpus).map(card).collect(), ..Offer::default() };
        let labels = [("rack".into(), (at / 4).to_string())].into();
        stage.add_worker(&format!("w{at}"), Offer { labels, ..offer }).unwrap();
    }
    stage
}

pub fn job(at: u64, runs: u64, mut fields: Value) -> Arrival {
    fields["command"] = fields.get("command").cloned().unwrap_or(json!("work"));
    let (spec, _) = spec::parse(fields.to_string().as_bytes()).unwrap().jobs.remove(0);
    Arrival { at: at * 1000, spec, run_ms: vec![runs * 1000] }
}

pub fn starts(visits: &[Visit]) -> Vec<u64> {
    visits.iter().map(|visit| visit.started_at.expect("every job starts") / 1000).collect()
}

pub fn preemptions(visits: &[Visit]) -> Vec<u32> {
    visits.iter().map(|visit| visit.preemptions).collect()
}
