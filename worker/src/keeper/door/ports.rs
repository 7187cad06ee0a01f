//! Books a task's ports, and connects to them.
//!
//! A booking is a name in the kernel that the keeper holds. So it counts for every worker of the host, also those of
//! other clusters, and it ends with the keeper however that ends.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{io, thread};

use fairq_common::protocol::End;
use fairq_common::reason::Code;
use fairq_common::spec::port_variable;
use fairq_common::streams::{Line, Side};
use fairq_common::{Reason, Refusal, packet, text};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::io::{AsyncWrite, Join};
use tokio::net::{TcpSocket, TcpStream};

use super::streams::PATIENCE;
use super::{Place, Task};
use crate::container::inspect::{self, Whereabouts};

/// Above those of gangs, and below those that Linux hands out by itself.
const PORTS: Range<u16> = 30_000..32_768;
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Gives each name's number, and what holds them.
pub fn book(names: &[String]) -> Result<(BTreeMap<String, u16>, Vec<UnixDatagram>), End> {
    let mut free = (fastrand::u16(PORTS)..PORTS.end).chain(PORTS).filter_map(|port| {
        let hold = UnixDatagram::bind_addr(&packet::address(&format!("@fairq-port-{port}")).ok()?).ok()?;
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).ok().map(|_unused_by_others| (port, hold))
    });
    let none =
        || End::Failed(Reason::new(Code::NoPort, format!("no port from {} to {} is free", PORTS.start, PORTS.end - 1)));
    names.iter().map(|name| free.next().map(|(port, hold)| ((name.clone(), port), hold)).ok_or_else(none)).collect()
}

pub async fn forward(task: &Task, place: &Place, port: &str, line: &mut Line) -> Result<(), Refusal> {
    let named = || place.ports.iter().find(|(name, _)| port_variable(name) == port_variable(port)).map(|(_, it)| *it);
    let unknown = || Refusal::new("not_found", format!("the task has no port named {:?}", text::excerpt(port)));
    let port = port.parse().ok().or_else(named).ok_or_else(unknown)?;
    let refused = |error| Refusal::new("refused", format!("nothing answers at the task's port {port}: {error}"));
    let mut stream = connect(place, port).await.map_err(refused)?;
    let _ = stream.set_nodelay(true);
    let (reader, writer) = stream.split();
    let local: Join<_, _> = tokio::io::join(reader, Watched { writer, task });
    let carried = line.carry(local, Side::Keeper { patience: [PATIENCE; 2], ends_with_output: false }).await;
    // A reset tells the server that the bytes were cut short.
    carried.inspect_err(|_| _ = stream.set_zero_linger())
}

/// Only ever to the task's own loopback, or to its container's address.
async fn connect(place: &Place, port: u16) -> io::Result<TcpStream> {
    let Whereabouts { network, address } = match &place.container {
        Some((settings, tokens)) => inspect::whereabouts(settings, tokens).await?,
        None => Whereabouts::default(),
    };
    let inner = network.and_then(|network| sockets_in(&network).ok());
    let (sockets, addresses) = match (inner, address) {
        (Some(sockets), _) => (sockets, &LOOPBACKS[..]),
        (None, Some(address)) => (sockets()?, &[address][..]),
        (None, None) => (sockets()?, &LOOPBACKS[..]),
    };
    let mut first_error = None;
    for (socket, address) in sockets.into_iter().zip(addresses) {
        match socket.connect(SocketAddr::new(*address, port)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::NotConnected.into()))
}

/// One for IPv4, and one for IPv6 where there is that.
fn sockets() -> io::Result<Vec<TcpSocket>> {
    Ok([TcpSocket::new_v4()?].into_iter().chain(TcpSocket::new_v6()).collect())
}

/// A socket stays in the network in which it was made. Only root may enter a container's.
fn sockets_in(network: &File) -> io::Result<Vec<TcpSocket>> {
    let make = || {
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
            .map_err(Into::into)
            .and_then(|()| sockets())
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, make)?.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
    })
}

/// What a client sends to a port counts as a use of the task.
struct Watched<'a, W> {
    writer: W,
    task: &'a Task,
}

impl<W: AsyncWrite + Unpin> AsyncWrite for Watched<'_, W> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.task.note_use();
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
