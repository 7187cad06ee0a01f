//! The socket, and its connections.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use fairq_common::Refusal;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::api;

/// These ports are tried in turn, so that a second scheduler on one host has an address that can be guessed too.
const DEFAULT_PORTS: std::ops::Range<u16> = 7470..7480;
/// This leaves the scheduler descriptors of its own under the usual limit of 1,024.
const CONNECTIONS: usize = 500;
/// Further connections are told `busy`, this many at a time, and each is closed soon.
const REFUSALS: usize = 50;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The kernel closes a connection whose peer takes none of what was sent for this long.
const STALLED_MS: u32 = 60_000;
/// A connection that asks nothing for this long is closed.
const IDLE: Duration = Duration::from_secs(15);

/// The value of `--http`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Address {
    Off,
    At(SocketAddr),
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self::Off);
        }
        if let Ok(port) = text.parse::<u16>() {
            return Ok(Self::At((Ipv4Addr::LOCALHOST, port).into()));
        }
        let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        found.map(Self::At).ok_or_else(|| "write a port, an address such as 0.0.0.0:7470 or [::1]:7470, or off".into())
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Off => f.write_str("off"),
            Self::At(address) => address.fmt(f),
        }
    }
}

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener {
    /// Without an address it takes a port on loopback: the usual one, unless that is busy.
    pub fn bind(address: Option<Address>) -> anyhow::Result<Option<Self>> {
        let on_loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let socket = match address {
            Some(Address::Off) => return Ok(None),
            Some(Address::At(at)) => TcpListener::bind(at).with_context(|| format!("--http: can't listen on {at}"))?,
            None => TcpListener::bind(&DEFAULT_PORTS.chain([0]).map(on_loopback).collect::<Vec<_>>()[..])
                .context("can't listen on loopback; give --http another address, or off")?,
        };
        socket.set_nonblocking(true)?;
        Ok(Some(Self { address: socket.local_addr()?, socket }))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        if !self.address.ip().is_unspecified() {
            return format!("http://{}", self.address);
        }
        format!("http://{}:{}", rustix::system::uname().nodename().to_string_lossy(), self.address.port())
    }

    pub(crate) async fn serve(self, router: Router) {
        let socket = match tokio::net::TcpListener::from_std(self.socket) {
            Ok(socket) => socket,
            Err(error) => return tracing::error!(%error, "can't serve HTTP"),
        };
        let (places, refusals) = (Arc::new(Semaphore::new(CONNECTIONS)), Arc::new(Semaphore::new(REFUSALS)));
        let refuser = Router::new().fallback(async || {
            let message = format!("this scheduler has {CONNECTIONS} HTTP connections, which is the limit");
            api::refuse(&Refusal::new("busy", message))
        });
        while let Ok(refusal_place) = refusals.clone().acquire_owned().await {
            let Ok((stream, _)) = socket.accept().await else {
                // The process is out of descriptors, or the peer has already left.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            rustix::net::sockopt::set_tcp_user_timeout(&stream, STALLED_MS).ok();
            let place = places.clone().try_acquire_owned().ok();
            let service = TowerToHyperService::new(if place.is_some() { router.clone() } else { refuser.clone() });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE)
                .keep_alive(place.is_some())
                .serve_connection(TokioIo::new(stream), service);
            match place {
                Some(place) => tokio::spawn(async move {
                    connection.await.ok();
                    drop(place);
                }),
                None => tokio::spawn(async move {
                    timeout(REFUSAL_TIMEOUT, connection).await.ok();
                    drop(refusal_place);
                }),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_port_is_on_loopback() {
        let at = |text: &str| Ok(Address::At(text.parse().unwrap()));
        assert_eq!("8080".parse(), at("127.0.0.1:8080"));
        assert_eq!("localhost:1".parse(), at("127.0.0.1:1"));
        assert_eq!("[::]:1".parse(), at("[::]:1"));
        assert_eq!("OFF".parse(), Ok(Address::Off));
        assert!(["", "0.0.0.0", "70000"].iter().all(|text| text.parse::<Address>().is_err()));
    }
}
