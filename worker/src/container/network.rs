//! A gang's network. Every member works out the same one from the gang alone.
//!
//! Nobody owns it: the first member to start makes it, and each tries to remove it at its end,
//! which the engine allows only when nobody is on it.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::NetworkCreateRequest;
use bollard::query_parameters::ListNetworksOptionsBuilder;
use fairq_common::Reason;
use fairq_common::protocol::{End, Gang, Peer};
use fairq_common::reason::Code;
use serde::{Deserialize, Serialize};

use super::{Order, engine};
use crate::clock::{self, ms};

const MOST_TRIES: u32 = 30;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    /// The engine's default, outside a gang.
    #[default]
    Usual,
    /// The first of `names` is also the container's host name.
    Own { name: String, is_overlay: bool, names: Vec<String> },
    /// Each member's names, with its worker's address.
    Host(Vec<(Vec<String>, String)>),
}

impl Network {
    pub fn of(gang: &Gang) -> Self {
        let engines: Option<Vec<_>> = gang.peers.iter().map(|peer| peer.engine.as_ref()).collect();
        let taken: HashSet<&str> = gang.peers.iter().map(|peer| peer.name.as_str()).collect();
        let own = |is_overlay| Self::Own {
            name: format!("fairq-{}", gang.id),
            is_overlay,
            names: names(&gang.peers[gang.rank as usize], &taken),
        };
        match engines.as_deref() {
            Some([first, rest @ ..]) if rest.iter().all(|engine| engine.id == first.id) => own(false),
            Some([first, rest @ ..])
                if first.swarm.is_some() && rest.iter().all(|engine| engine.swarm == first.swarm) =>
            {
                own(true)
            }
            _ => Self::Host(gang.peers.iter().map(|peer| (names(peer, &taken), peer.address.clone())).collect()),
        }
    }

    /// The id of the gang's own network, which is made if need be.
    pub(super) async fn acquire(&self, docker: &Docker, order: &Order) -> Result<Option<String>, End> {
        let Self::Own { name, is_overlay, .. } = self else { return Ok(None) };
        let action = format!("make the network {name}");
        let refused = |error| engine::refusal(Code::ContainerNetwork, &action, &error);
        let _turn = take_turn(name).await;
        let mut made = None;
        for tries in 1..=MOST_TRIES {
            match (&ids(docker, name).await.map_err(refused)?[..], made.take()) {
                ([id], _) => return Ok(Some(id.clone())),
                ([], _) => match docker.create_network(request(name, *is_overlay, order)).await {
                    Ok(network) => {
                        made = Some(network.id);
                        continue;
                    }
                    Err(error) if engine::status(&error) == Some(409) => {}
                    Err(error) => return Err(refused(error)),
                },
                // Engines before 25 allow two of one name. The later maker sees both, and gives way.
                (_, Some(own)) => drop(docker.remove_network(&own).await),
                (_, None) => {}
            }
            tokio::time::sleep(ms(fastrand::u64(..50 * u64::from(tries)))).await;
        }
        Err(End::Faulted(Reason::new(
            Code::ContainerNetwork,
            format!("can't {action}: the engine has several of that name"),
        )))
    }

    /// Whether a start failed because another member was making or removing the network.
    pub(super) async fn has_caused(&self, docker: &Docker, error: &Error, id: Option<&str>) -> bool {
        let (Self::Own { name, .. }, Some(id)) = (self, id) else { return false };
        let message = engine::message(error);
        message.contains(name.as_str()) || message.contains(id) || docker.inspect_network(id, None).await.is_err()
    }

    /// What this leaves, the worker that made it sweeps up later.
    pub(super) async fn release(&self, docker: &Docker) {
        let Self::Own { name, .. } = self else { return };
        for id in ids(docker, name).await.unwrap_or_default() {
            let _ = docker.remove_network(&id).await;
        }
    }

    /// `NAME:IP` lines for the container's `/etc/hosts`.
    pub(super) async fn hosts(&self) -> Result<Vec<String>, End> {
        let mut lines = Vec::new();
        let Self::Host(members) = self else { return Ok(lines) };
        for (names, address) in members {
            let ip = resolve(address).await.map_err(|error| {
                let message = format!(
                    "can't resolve {address}, the address of {}: {error}; check its worker's --address",
                    names[0]
                );
                End::Faulted(Reason::new(Code::ContainerNetwork, message))
            })?;
            // The host may know the address only from its own /etc/hosts.
            let address = Some(address).filter(|address| address.parse::<IpAddr>().is_err());
            for line in names.iter().chain(address).map(|name| format!("{name}:{ip}")) {
                if !lines.contains(&line) {
                    lines.push(line);
                }
            }
        }
        Ok(lines)
    }
}

/// A lock among this host's helpers, which ends with its holder. It spares them nearly all doubles.
async fn take_turn(name: &str) -> Option<UnixDatagram> {
    let (address, give_up_at) = (SocketAddr::from_abstract_name(name).ok()?, clock::now() + ms(60_000));
    loop {
        match UnixDatagram::bind_addr(&address) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && clock::now() < give_up_at => {
                tokio::time::sleep(ms(20)).await;
            }
            bound => return bound.ok(),
        }
    }
}

/// `ps-0`, and also `ps` if it is the only replica.
fn names(peer: &Peer, taken: &HashSet<&str>) -> Vec<String> {
    let is_taken = |name: &str| taken.contains(name);
    let bare = peer.name.strip_suffix("-0").filter(|bare| !is_taken(&format!("{bare}-1")) && !is_taken(bare));
    [peer.name.as_str()].into_iter().chain(bare).map(Into::into).collect()
}

fn request(name: &str, is_overlay: bool, order: &Order) -> NetworkCreateRequest {
    NetworkCreateRequest {
        name: name.into(),
        driver: Some(if is_overlay { "overlay" } else { "bridge" }.into()),
        attachable: Some(is_overlay),
        labels: Some(order.labels()),
        ..NetworkCreateRequest::default()
    }
}

async fn ids(docker: &Docker, name: &str) -> Result<Vec<String>, Error> {
    let options = ListNetworksOptionsBuilder::new().filters(&[("name", vec![name])].into()).build();
    let found = docker.list_networks(Some(options)).await?;
    Ok(found
        .into_iter()
        .filter(|network| network.name.as_deref() == Some(name))
        .filter_map(|network| network.id)
        .collect())
}

/// IPv4 first, since that is where most programs listen.
async fn resolve(address: &str) -> std::io::Result<IpAddr> {
    let found = tokio::net::lookup_host((address, 0)).await?.map(|found| found.ip());
    found.min_by_key(IpAddr::is_ipv6).ok_or_else(|| std::io::ErrorKind::NotFound.into())
}

#[cfg(test)]
mod tests {
    use fairq_common::protocol::{Engine, Token};

    use super::*;

    /// As `ps-0` sees it. Each engine is `ID` or `ID/SWARM`, and none is a process.
    fn network(engines: [&str; 3]) -> Network {
        let peer = |(name, engine): (&str, &str)| {
            let (id, swarm) = engine.split_once('/').map_or((engine, None), |(id, swarm)| (id, Some(swarm.into())));
            let engine = (!id.is_empty()).then(|| Engine { id: id.into(), swarm });
            Peer { name: name.into(), worker: "w".into(), address: format!("{name}.lab"), slots: 1, engine }
        };
        let peers = ["ps-0", "trainer-0", "trainer-1"].into_iter().zip(engines).map(peer).collect();
        Network::of(&Gang { id: Token(1), rank: 0, port: 20_000, peers })
    }

    #[test]
    fn the_engines_decide_the_kind_of_network() {
        let own = |is_overlay| Network::Own {
            name: "fairq-0000000000000001".into(),
            is_overlay,
            names: vec!["ps-0".into(), "ps".into()],
        };
        assert_eq!(network(["a", "a", "a"]), own(false));
        assert_eq!(network(["a/s", "a/s", "a/s"]), own(false));
        assert_eq!(network(["a/s", "b/s", "c/s"]), own(true));
        for engines in [["a", "b", "a"], ["a/s", "b/s", "c/t"], ["a/s", "b/s", "c"], ["a", "a", ""]] {
            let Network::Host(members) = network(engines) else { panic!("{engines:?} share a network") };
            assert_eq!(members[1], (vec!["trainer-0".into()], "trainer-0.lab".into()));
        }
    }

    #[test]
    fn an_overlay_is_attachable() {
        let request = request("n", true, &Order::default());
        assert_eq!((request.driver.as_deref(), request.attachable), (Some("overlay"), Some(true)));
    }
}
