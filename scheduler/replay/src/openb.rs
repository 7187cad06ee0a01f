//! Alibaba's openb traces, by the method of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).
//!
//! The pods are shuffled, and random ones are added or removed until they ask for 130% of the
//! cards. Each is offered once, and nothing leaves, waits or moves.

use std::collections::HashMap;
use std::sync::Arc;

use fairq_common::config::Config;
use fairq_common::protocol::{Card, Offer};
use fairq_common::spec::{Demand, JobSpec, Program, TaskSpec};
use fairq_common::units::MIB;
use fairq_common::{limits, text};
use serde::Serialize;

use crate::{Stage, input};

/// The traces count a card in thousandths, so each is given 1000 MiB.
const MILLI: u64 = 1000;
const MOST_PODS: usize = 10_000_000;

#[derive(Debug, PartialEq)]
pub struct Nodes(Vec<(String, Offer)>);

#[derive(Debug, PartialEq)]
pub struct Pods(Vec<Demand>);

/// Shares of all GPU capacity, in percent, when that much of it has been asked for.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Packing {
    pub allocated_at_100: f64,
    pub allocated_at_130: f64,
    pub nodes: usize,
    pub cards: u64,
    pub pods: usize,
    pub placed: usize,
}

impl Nodes {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let node = |row: &Row| {
            let name = row.text("sn").to_owned();
            text::check_name(&name).map_err(|cause| format!("sn {cause}"))?;
            if name.eq_ignore_ascii_case("total") {
                return Err("it looks like a row of totals, and would count as a node; remove it".into());
            }
            let card = |index: u64| Card {
                uuid: format!("{name}/{index}"),
                index: index as u32,
                model: row.text("model").into(),
                memory: MILLI * MIB,
                fake: true,
                ..Card::default()
            };
            let cards = (0..row.number("gpu", limits::GPUS)?).map(card).collect();
            let (cpus, memory) =
                (row.number("cpu_milli", limits::CPUS * MILLI)?, row.number("memory_mib", limits::SIZE / MIB)? * MIB);
            Ok((name, Offer { cpus, memory, cards, ..Offer::default() }))
        };
        rows(bytes, &["sn", "cpu_milli", "memory_mib", "gpu"], node).map(Self)
    }
}

impl Pods {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let pod = |row: &Row| {
            let part = row.number("gpu_milli", MILLI)?;
            let gpus = if part == 0 { 0 } else { row.number("num_gpu", limits::GPUS)? as u32 };
            Ok(Demand {
                cpus: Some(row.number("cpu_milli", limits::CPUS * MILLI)?.max(1)),
                memory: Some(row.number("memory_mib", limits::SIZE / MIB)? * MIB).filter(|bytes| *bytes > 0),
                gpus,
                gpu_memory: Some(part * MIB).filter(|_| gpus > 0 && part < MILLI),
                gpu_model: Some(row.text("gpu_spec").to_owned()).filter(|models| gpus > 0 && !models.is_empty()),
                ..Demand::default()
            })
        };
        rows(bytes, &["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"], pod).map(Self)
    }
}

/// What a pod asks for, in thousandths of a card.
fn asked(pod: &Demand) -> u64 {
    u64::from(pod.gpus) * pod.gpu_memory.map_or(MILLI, |bytes| bytes / MIB)
}

pub fn replay(nodes: &Nodes, pods: &Pods, seed: u64, config: Config) -> Result<Packing, String> {
    let cards: u64 = nodes.0.iter().map(|(_, offer)| offer.cards.len() as u64).sum();
    let capacity = cards * MILLI;
    if cards == 0 || pods.0.iter().all(|pod| asked(pod) == 0) {
        return Err("the nodes have no GPU, or no pod asks for one".into());
    }
    let mut stage = Stage::new(config, 0);
    nodes.0.iter().try_for_each(|(name, offer)| stage.add_worker(name, offer.clone()))?;
    let arrivals = inflate(&pods.0, capacity * 13 / 10, seed)?;
    let mut packing = Packing { nodes: nodes.0.len(), cards, pods: arrivals.len(), ..Packing::default() };
    let (mut arrived, mut allocated) = (0, 0);
    for pod in arrivals {
        let task =
            Arc::new(TaskSpec { program: Program::Shell("pod".into()), demand: pod.clone(), ..TaskSpec::default() });
        if stage.offer(JobSpec { task, ..JobSpec::default() }).map_err(|refusal| refusal.message)? {
            (allocated, packing.placed) = (allocated + asked(pod), packing.placed + 1);
        }
        arrived += asked(pod);
        packing.allocated_at_130 = 100.0 * allocated as f64 / capacity as f64;
        if arrived <= capacity {
            packing.allocated_at_100 = packing.allocated_at_130;
        }
    }
    Ok(packing)
}

fn inflate(pods: &[Demand], target: u64, seed: u64) -> Result<Vec<&Demand>, String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut arrivals: Vec<&Demand> = pods.iter().collect();
    random.shuffle(&mut arrivals);
    let mut total: u64 = pods.iter().map(asked).sum();
    // The order is random, so the last is as good as any.
    while total > target {
        total -= arrivals.pop().map_or(total, asked);
    }
    while arrivals.len() < MOST_PODS {
        let pod = &pods[random.usize(..pods.len())];
        total += asked(pod);
        if total > target {
            return Ok(arrivals);
        }
        arrivals.push(pod);
    }
    Err(format!("the pods are so small that the replay would take more than {MOST_PODS}"))
}

struct Row<'a> {
    columns: &'a HashMap<String, usize>,
    record: &'a csv::StringRecord,
}

impl Row<'_> {
    fn text(&self, column: &str) -> &str {
        self.columns.get(column).and_then(|at| self.record.get(*at)).unwrap_or_default().trim_matches('"')
    }

    fn number(&self, column: &str, most: u64) -> Result<u64, String> {
        let text = self.text(column);
        let with_exponent = || {
            let number = text.parse::<f64>().ok().filter(|_| text.contains(['e', 'E']))?;
            (number >= 0.0 && number.fract() == 0.0).then_some(number as u64)
        };
        // `1.000` is a thousand where `1,000` is one, so only `1.0` and `1.00` count as one.
        let number = text
            .strip_suffix(".0")
            .or(text.strip_suffix(".00"))
            .unwrap_or(text)
            .parse()
            .ok()
            .or_else(with_exponent)
            .filter(|number| *number <= most);
        number.ok_or_else(|| {
            format!("{column} is {:?}, which is not a whole number from 0 to {most}", text::excerpt(text))
        })
    }
}

/// Reads the rows under the first line that has the `required` columns, whatever separates them.
fn rows<T>(bytes: &[u8], required: &[&str], read: impl Fn(&Row) -> Result<T, String>) -> Result<Vec<T>, String> {
    let text = input::text_of(bytes)?;
    for delimiter in *b",;\t|" {
        let mut builder = csv::ReaderBuilder::new();
        let reader = builder
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .delimiter(delimiter)
            .from_reader(text.as_bytes());
        let mut records = reader.into_records().flatten().filter(|record| record.iter().any(|field| !field.is_empty()));
        let name = |(at, name): (usize, &str)| (name.trim_matches('"').to_lowercase().replace([' ', '-'], "_"), at);
        let mut headers =
            records.by_ref().take(20).map(|record| record.iter().enumerate().map(name).collect::<HashMap<_, _>>());
        let Some(columns) = headers.find(|columns| required.iter().all(|name| columns.contains_key(*name))) else {
            continue;
        };
        let row = |record: csv::StringRecord| {
            let line = record.position().map_or(0, csv::Position::line);
            read(&Row { columns: &columns, record: &record }).map_err(|cause| format!("line {line}: {cause}"))
        };
        let rows: Vec<T> = records.map(row).collect::<Result<_, _>>()?;
        return if rows.is_empty() { Err("it has a header and no rows".into()) } else { Ok(rows) };
    }
    Err(format!("it has no header with the columns {}", required.join(", ")))
}
