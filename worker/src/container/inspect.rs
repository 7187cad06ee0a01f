//! What a keeper asks the engine about its task's container.

use std::fs::{self, File};
use std::io;
use std::net::IpAddr;

use bollard::Docker;
use bollard::query_parameters::StatsOptionsBuilder;
use fairq_common::protocol::Token;
use futures_util::StreamExt;

use super::{Settings, engine};

/// It has neither if the container is on the host's network.
#[derive(Default)]
pub struct Whereabouts {
    /// Its namespace, if this process can see that.
    pub network: Option<File>,
    pub address: Option<IpAddr>,
}

/// `tokens` are the allocations whose container it may be.
pub async fn whereabouts(settings: &Settings, tokens: &[Token]) -> io::Result<Whereabouts> {
    let (docker, id) = find(settings, tokens).await?;
    let container = docker.inspect_container(&id, None).await.map_err(io::Error::other)?;
    if container.host_config.and_then(|config| config.network_mode).is_some_and(|mode| mode == "host") {
        return Ok(Whereabouts::default());
    }
    // Where the worker is in a container itself, that number may be another process's.
    let is_its_own =
        |pid: &i64| fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|groups| groups.contains(&id));
    let pid = container.state.and_then(|state| state.pid).filter(is_its_own);
    let networks = container.network_settings.and_then(|it| it.networks).unwrap_or_default();
    let address = networks.into_values().find_map(|network| network.ip_address?.parse().ok());
    let network = pid.and_then(|pid| File::open(format!("/proc/{pid}/ns/net")).ok());
    Ok(Whereabouts { network, address: Some(address.ok_or_else(|| io::Error::other("its container has no address"))?) })
}

pub async fn cpu_ms(settings: &Settings, tokens: &[Token]) -> Option<u64> {
    let (docker, id) = find(settings, tokens).await.ok()?;
    let sample = docker.stats(&id, Some(StatsOptionsBuilder::new().stream(false).one_shot(true).build())).next().await;
    Some(sample?.ok()?.cpu_stats?.cpu_usage?.total_usage? / 1_000_000)
}

async fn find(settings: &Settings, tokens: &[Token]) -> io::Result<(Docker, String)> {
    let docker = engine::connect(&settings.socket).await.map_err(io::Error::other)?;
    for token in tokens {
        let found = engine::containers(&docker, settings, Some(*token)).await.map_err(io::Error::other)?;
        if let Some(id) = found.into_iter().find_map(|container| container.id) {
            return Ok((docker, id));
        }
    }
    Err(io::Error::other("its container has not started"))
}
