//! The byte stream under a lapin connection.
//!
//! It sits above TLS, so that [`frames`] can rewrite what passes, and it can be cut from outside,
//! since lapin keeps a connection to a broker that has stopped reading open for ever.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use async_rs::traits::{Executor, Reactor, RuntimeKit};
use async_rs::util::Task;
use async_rs::{Runtime, Tokio};
use futures_util::task::AtomicWaker;
use futures_util::{AsyncRead, AsyncWrite, Stream};
use lapin::tcp::{AMQPUriTcpExt, AsyncTcpStream, RustlsConnector, RustlsConnectorConfig};
use lapin::{Connection, ConnectionProperties};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::Exposure;
use super::frames::{self, Direction};
use crate::endpoint::{Authority, Broker};

pub(super) async fn connect(
    broker: Broker,
    properties: ConnectionProperties,
    exposure: Exposure,
    cutter: Arc<Cutter>,
) -> lapin::Result<Connection> {
    let (runtime, at) = (Runtime::tokio_current(), &broker.uri.authority);
    let inner = match &broker.authority {
        None => broker.uri.connect_async(&runtime).await?,
        Some(authority) => {
            let connector = trusting(authority)?;
            let plain = AsyncTcpStream::connect(&runtime, runtime.to_socket_addrs((at.host.clone(), at.port))).await?;
            plain.into_rustls(&connector, &at.host).await?
        }
    };
    let stream = std::sync::Mutex::new(Some(Transport::new(inner, exposure, cutter)));
    let take = async move |_, _| {
        let stream = stream.lock().ok().and_then(|mut stream| stream.take());
        Ok(AsyncTcpStream::Plain(stream.ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected))?))
    };
    Connection::connector(broker.uri, Runtime::new(Kit(Tokio::current())), take, properties).await
}

/// lapin's own setting for a private authority would trust the system's as well.
fn trusting(authority: &Authority) -> io::Result<RustlsConnector> {
    let (source, certificates) = match authority {
        Authority::Inline(der) => ("the URL's cacert".into(), Ok(vec![CertificateDer::from(der.clone())])),
        Authority::File(path) => {
            (path.display().to_string(), CertificateDer::pem_file_iter(path).and_then(Iterator::collect))
        }
    };
    let fault = |cause: &dyn std::fmt::Display| io::Error::other(format!("{source}: {cause}"));
    let certificates = certificates.map_err(|error| fault(&error))?;
    if RootCertStore::empty().add_parsable_certificates(certificates.clone()).0 == 0 {
        return Err(fault(&"it holds no certificate that can be read"));
    }
    RustlsConnectorConfig::default().with_parsable_certificates(certificates).connector_with_no_client_auth()
}

#[derive(Default)]
pub(super) struct Cutter {
    is_cut: AtomicBool,
    reader: AtomicWaker,
    writer: AtomicWaker,
}

impl Cutter {
    pub fn cut(&self) {
        self.is_cut.store(true, Ordering::SeqCst);
        self.reader.wake();
        self.writer.wake();
    }

    fn check(&self, waker: &AtomicWaker, cx: &Context<'_>) -> io::Result<()> {
        waker.register(cx.waker());
        if self.is_cut.load(Ordering::SeqCst) { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }
}

type Socket = AsyncTcpStream<<Tokio as Reactor>::TcpStream>;

struct Transport {
    socket: Socket,
    cutter: Arc<Cutter>,
    rewrites: bool,
    inbound: Pipe,
    outbound: Pipe,
}

/// Takes any bytes, and gives whole rewritten frames.
#[derive(Default)]
struct Pipe {
    partial: Vec<u8>,
    ready: Vec<u8>,
    taken: usize,
}

impl Pipe {
    /// This may be called only when no bytes are ready to be handed on.
    fn feed(&mut self, direction: Direction, bytes: &[u8]) {
        self.ready.clear();
        self.taken = 0;
        self.partial.extend_from_slice(bytes);
        let used = frames::rewrite(direction, &self.partial, &mut self.ready);
        self.partial.drain(..used);
    }

    fn ready(&self) -> &[u8] {
        &self.ready[self.taken..]
    }
}

impl Transport {
    fn new(socket: Socket, exposure: Exposure, cutter: Arc<Cutter>) -> Self {
        Self {
            socket,
            cutter,
            rewrites: exposure == Exposure::Clients,
            inbound: Pipe::default(),
            outbound: Pipe::default(),
        }
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.cutter.check(&self.cutter.writer, cx)?;
        while !self.outbound.ready().is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, self.outbound.ready()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.outbound.taken += written,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Transport {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.cutter.check(&this.cutter.reader, cx)?;
        while this.inbound.ready().is_empty() {
            match ready!(Pin::new(&mut this.socket).poll_read(cx, buffer))? {
                read if read == 0 || !this.rewrites => return Poll::Ready(Ok(read)),
                read => this.inbound.feed(Direction::Inbound, &buffer[..read]),
            }
        }
        let length = buffer.len().min(this.inbound.ready().len());
        buffer[..length].copy_from_slice(&this.inbound.ready()[..length]);
        this.inbound.taken += length;
        Poll::Ready(Ok(length))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_drain(cx))?;
        if !this.rewrites {
            return Pin::new(&mut this.socket).poll_write(cx, bytes);
        }
        this.outbound.feed(Direction::Outbound, bytes);
        // What the socket doesn't take now goes with lapin's next write or flush.
        match this.poll_drain(cx) {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error)),
            _ => Poll::Ready(Ok(bytes.len())),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_drain(cx))?;
        Pin::new(&mut this.socket).poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().socket).poll_close(cx)
    }
}

/// lapin takes its stream's type from its runtime, so this is tokio under another name.
#[derive(Clone, Debug)]
struct Kit(Tokio);

impl RuntimeKit for Kit {}

impl Executor for Kit {
    type Task<T: Send + 'static> = <Tokio as Executor>::Task<T>;

    fn block_on<T, F: Future<Output = T>>(&self, future: F) -> T {
        self.0.block_on(future)
    }

    fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(&self, future: F) -> Task<Self::Task<T>> {
        self.0.spawn(future)
    }

    fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(&self, work: F) -> Task<Self::Task<T>> {
        self.0.spawn_blocking(work)
    }
}

impl Reactor for Kit {
    type TcpStream = Transport;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, duration: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(duration)
    }

    /// [`connect`] opens the socket, so lapin never calls this.
    fn tcp_connect_addr(&self, _: SocketAddr) -> impl Future<Output = io::Result<Transport>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}
