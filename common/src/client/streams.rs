//! A client's streams. They share a connection of their own, which is made anew for as long as one is open.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};

use super::wire::{Answers, Wire};
use crate::amqp::{Backoff, STREAMS_KEY};
use crate::streams::{Frame, Lines, Open, Side};
use crate::{Endpoint, Error, Refusal};

type Outgoing = mpsc::Receiver<(String, Vec<u8>)>;

/// It is cheap to clone.
#[derive(Clone)]
pub struct Streams {
    lines: Lines,
    report: fn(bool),
    closing: watch::Sender<bool>,
}

impl Streams {
    /// `report` is told when a stream's keeper has been silent for long, and when it is back.
    pub async fn connect(endpoint: &Endpoint, report: fn(bool)) -> Result<Self, Error> {
        let (endpoint, (lines, mut outgoing), (closing, mut is_closing)) =
            (endpoint.clone(), Lines::new(), watch::channel(false));
        let (mut connection, own) = (Ok(Wire::open(&endpoint, "streams", endpoint.namespace()).await?), lines.clone());
        tokio::spawn(async move {
            let mut backoff = Backoff::default();
            loop {
                if let Ok((wire, answers)) = connection {
                    backoff.reset();
                    exchange(&wire, answers, &own, &mut outgoing, &mut is_closing).await;
                }
                if is_closing.has_changed().is_err() || *is_closing.borrow() {
                    return;
                }
                backoff.wait().await;
                connection = Wire::open(&endpoint, "streams", endpoint.namespace()).await;
            }
        });
        Ok(Self { lines, report, closing })
    }

    /// Joins `local` to a new stream, until that is over.
    pub async fn carry(&self, open: Open, local: impl AsyncRead + AsyncWrite) -> Result<(), Refusal> {
        let mut line = self.lines.add(format!("{:032x}", fastrand::u128(..)));
        line.carry(local, Side::Client { open, report: self.report }).await
    }

    /// Sends the last words of the streams that have been dropped.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        let _ = tokio::time::timeout(Duration::from_secs(1), self.closing.closed()).await;
    }
}

/// Returns when the connection has failed, or is closed.
async fn exchange(
    wire: &Wire,
    mut answers: Answers,
    lines: &Lines,
    outgoing: &mut Outgoing,
    is_closing: &mut watch::Receiver<bool>,
) {
    let send = async {
        loop {
            let next = tokio::select! {
                biased;
                next = outgoing.recv() => next,
                // A last word may have come since the look above.
                _ = is_closing.wait_for(|is| *is) => outgoing.try_recv().ok(),
            };
            match next {
                Some((id, frame)) if wire.send_bytes(STREAMS_KEY, &id, &frame).await.is_ok() => {}
                _ => return,
            }
        }
    };
    let receive = async {
        while let Some((id, message)) = answers.next().await {
            Frame::read(message).ok().map(|frame| lines.deliver(&id, frame));
        }
    };
    tokio::select! { () = send => wire.close().await, () = receive => {} }
}
