//! What a worker offers: what its flags say, and what it detects for the rest.

use anyhow::{Context, bail};
use fairq_common::Endpoint;
use fairq_common::protocol::{Card, Offer, Token};
use fairq_common::units::CORE;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use crate::options::{GpuIds, Options};
use crate::{cgroup, functions};

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A host's name often resolves nowhere else, but every worker is on a network with the broker.
pub fn address(endpoint: &Endpoint) -> String {
    endpoint.local_address().filter(|ip| !ip.is_loopback()).map_or_else(host_name, |ip| ip.to_string())
}

/// `home` names the state directory, and `built_in` the Rust functions.
pub fn detect(options: &Options, name: &str, home: Token, built_in: Vec<String>) -> anyhow::Result<Offer> {
    let mut functions = built_in;
    functions.push(functions::ECHO.into());
    for (name, _) in &options.function {
        if functions.contains(name) {
            bail!("--function {name}: there is already a function of that name");
        }
        functions.push(name.clone());
    }
    functions.sort();
    Ok(Offer {
        version: env!("CARGO_PKG_VERSION").into(),
        cpus: options.cpus.unwrap_or_else(cpus),
        memory: options.memory.unwrap_or_else(memory),
        cards: cards(options, name, home)?,
        labels: options.label.iter().cloned().collect(),
        functions,
        resources: options.resource.iter().cloned().collect(),
        ..Offer::default()
    })
}

/// The standard library counts the affinity mask and a cgroup's quota.
fn cpus() -> u64 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64) * CORE
}

fn memory() -> u64 {
    let host = rustix::system::sysinfo();
    (host.totalram as u64 * u64::from(host.mem_unit)).min(cgroup::memory_limit().unwrap_or(u64::MAX))
}

fn cards(options: &Options, name: &str, home: Token) -> anyhow::Result<Vec<Card>> {
    let found = || if options.fake_gpus.is_empty() { real_cards() } else { Ok(fake_cards(options, name, home)) };
    match &options.gpu_ids {
        GpuIds::Only(ids) if ids.is_empty() => Ok(Vec::new()),
        GpuIds::Only(ids) => {
            let found = found().context("--gpu-ids names cards, but NVIDIA's driver (NVML) can't be used")?;
            let card = |id: &u32| {
                let numbers: Vec<u32> = found.iter().map(|card| card.index).collect();
                let card = found.iter().find(|card| card.index == *id).cloned();
                card.with_context(|| format!("--gpu-ids names card {id}, but the working cards are {numbers:?}"))
            };
            ids.iter().map(card).collect()
        }
        GpuIds::Auto => Ok(found().unwrap_or_else(|error| {
            if !matches!(error, NvmlError::LibloadingError(_)) {
                tracing::warn!("offering no cards: NVIDIA's driver is installed, but says: {error}");
            }
            Vec::new()
        })),
    }
}

fn real_cards() -> Result<Vec<Card>, NvmlError> {
    let nvml = Nvml::init()?;
    let card = |index| {
        let device = nvml.device_by_index(index)?;
        let (uuid, model, memory) = (device.uuid()?, device.name()?, device.memory_info()?.total);
        Ok::<_, NvmlError>(Card { uuid, index, model, memory, fake: false })
    };
    let working = |index| card(index).inspect_err(|error| tracing::warn!("not offering card {index}: {error}")).ok();
    Ok((0..nvml.device_count()?).filter_map(working).collect())
}

fn fake_cards(options: &Options, name: &str, home: Token) -> Vec<Card> {
    let kinds = options.fake_gpus.iter().flat_map(|kind| (0..kind.count).map(move |_| kind));
    let card = |(kind, index): (&crate::options::FakeGpus, u32)| {
        let hex = format!("{:032x}", twox_hash::XxHash3_128::oneshot(format!("{home} {index} {name}").as_bytes()));
        let uuid = format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
        Card { uuid, index, model: kind.model.clone(), memory: kind.memory, fake: true }
    };
    kinds.zip(0..).map(card).collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn offer(name: &str, home: u64, flags: &str) -> anyhow::Result<Offer> {
        let flags = crate::Flags::try_parse_from(["worker"].into_iter().chain(flags.split(' ')))?;
        detect(&flags.options, name, Token(home), vec!["pi".into()])
    }

    #[test]
    fn mixed_fake_cards_are_numbered_in_order_and_can_be_chosen() {
        let cards = offer("w", 1, "--fake-gpus 2x24GiB,1x80gib:A100 --fake-gpus 1x16G:T4 --gpu-ids 2,1").unwrap().cards;
        let seen: Vec<_> = cards.iter().map(|card| (card.index, &*card.model, card.memory >> 30, card.fake)).collect();
        assert_eq!(seen, [(1, "Fake GPU", 24, true), (2, "A100", 80, true)]);
    }

    #[test]
    fn fake_uuids_last_and_differ_between_workers() {
        let uuid = |name, home| offer(name, home, "--fake-gpus 1x1GiB").unwrap().cards.remove(0).uuid;
        assert_eq!(uuid("a", 1), uuid("a", 1));
        assert!(uuid("a", 1) != uuid("b", 1) && uuid("a", 1) != uuid("a", 2));
    }

    #[test]
    fn bad_flags_are_refused_with_the_cause() {
        for (flags, cause) in [
            ("--fake-gpus 2x24", "the size has no unit"),
            ("--fake-gpus 0x1GiB", "the count is not"),
            ("--fake-gpus 2x1GiB --gpu-ids 2", "names card 2, but the working cards are [0, 1]"),
            ("--gpu-ids first", "write auto, none, or card numbers"),
            ("--cpus -1", "is not a number of cores"),
            ("--resource matlab", "like matlab=2"),
            ("--function pi=true", "already a function"),
            ("--function f=", "the command is empty"),
        ] {
            let error = format!("{:#}", offer("w", 1, flags).unwrap_err());
            assert!(error.contains(cause), "{flags}: {error}");
        }
    }
}
