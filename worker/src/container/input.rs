//! What goes into a container's process: its stdin, the size of its terminal, and signals.

use std::io;
use std::pin::Pin;

use bollard::container::LogOutput;
use bollard::errors::Error;
use fairq_common::spec::Signal;
use fairq_common::streams::console::Size;
use futures_util::stream;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, Lines, Stdin};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::Order;
use super::helper::RESIZE;
use super::relay::Output;

/// The engine's own are Ctrl-P and Ctrl-Q, and it would hold back every Ctrl-P.
pub const DETACH_KEYS: &str = "ctrl-^,ctrl-_,ctrl-^,ctrl-_,ctrl-^,ctrl-_";
const BUFFER_BYTES: usize = 64 << 10;

pub type Input = Pin<Box<dyn AsyncWrite + Send>>;

/// A line from the keeper.
pub enum Word {
    Signal(Signal),
    Resize(Size),
}

pub struct Words(Lines<BufReader<Stdin>>);

impl Words {
    pub fn new() -> Self {
        Self(BufReader::new(tokio::io::stdin()).lines())
    }

    /// It waits for ever once the keeper is gone.
    pub async fn next(&mut self) -> Word {
        while let Ok(Some(line)) = self.0.next_line().await {
            let word = match Vec::from_iter(line.split(' '))[..] {
                [RESIZE, columns, rows] => columns.parse().ok().zip(rows.parse().ok()).map(Word::Resize),
                _ => line.parse().ok().map(Word::Signal),
            };
            if let Some(word) = word {
                return word;
            }
        }
        std::future::pending().await
    }
}

/// Copies the task's stdin and its end, if it has any. This never returns.
pub async fn feed<T>(order: &Order, mut input: Input) -> T {
    let copy = async |path| {
        let mut source = BufReader::with_capacity(BUFFER_BYTES, pipe::OpenOptions::new().open_receiver(path)?);
        // A pipe that is opened after its last writer has gone never wakes its reader, so the first read doesn't wait.
        let mut first = vec![0; BUFFER_BYTES];
        match rustix::io::read(source.get_ref(), &mut first) {
            Ok(0) => return input.shutdown().await,
            Ok(length) => input.write_all(&first[..length]).await?,
            Err(_not_yet) => {}
        }
        tokio::io::copy_buf(&mut source, &mut input).await?;
        input.shutdown().await
    };
    if let Some(path) = &order.input {
        let mut copy = copy;
        let _ = copy(path).await;
    }
    std::future::pending().await
}

/// Attaches to a terminal. The library would take a byte below 3 in its output for the start of a header.
pub async fn attach_terminal(order: &Order, path: &str, body: &str) -> Result<(Output, Input), Error> {
    let (reader, mut writer) = UnixStream::connect(&order.settings.socket).await?.into_split();
    let headers = "Host: engine\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Type: application/json";
    writer
        .write_all(
            format!("POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )
        .await?;
    let (mut reader, mut head) = (BufReader::new(reader), String::new());
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head).await? > 0 {}
    match head.split(' ').nth(1).and_then(|status| status.parse().ok()) {
        Some(101) => Ok((Box::pin(stream::try_unfold(reader, read_chunk)), Box::pin(writer))),
        Some(status_code) => {
            Err(Error::DockerResponseServerError { status_code, message: head.lines().take(1).collect() })
        }
        None => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
    }
}

async fn read_chunk<R: AsyncRead + Unpin>(mut reader: R) -> Result<Option<(LogOutput, R)>, Error> {
    let mut bytes = Vec::with_capacity(BUFFER_BYTES);
    Ok((reader.read_buf(&mut bytes).await? > 0).then(|| (LogOutput::Console { message: bytes.into() }, reader)))
}
