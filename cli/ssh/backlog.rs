//! What ssh has sent on a channel, and the task has yet to take.
//!
//! russh can't withhold a channel's window, and stops the whole connection, output too, while one channel is not read.
//! So a channel is always read, slowly once its task falls behind, and what waits goes to a file without a name.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use russh::{ChannelMsg, ChannelReadHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::timeout;

const IN_MEMORY: usize = 4 << 20;
const IN_FILE: u64 = 1 << 30;
/// The longest packet of ssh. The file is used as a ring, and this much of it stays free.
const PACKET: u64 = 256 << 10;
/// How long one packet holds up the connection: for room in memory, and for room in the file.
const PATIENCE: [Duration; 2] = [Duration::from_millis(2), Duration::from_secs(120)];

enum Entry {
    Held(ChannelMsg),
    Filed { file: Arc<File>, at: u64, length: usize },
}

type Waiting = Result<(Entry, OwnedSemaphorePermit)>;

pub struct Backlog {
    entries: mpsc::UnboundedReceiver<Waiting>,
    is_open: watch::Receiver<()>,
}

impl Backlog {
    pub fn of(requests: ChannelReadHalf) -> Self {
        let ((queue, entries), (open, is_open)) = (mpsc::unbounded_channel(), watch::channel(()));
        tokio::spawn(async move {
            let _ = fill(requests, &queue).await.map_err(|error| queue.send(Err(error)));
            drop(open);
        });
        Self { entries, is_open }
    }

    /// Gives `None` once the channel is closed, and all of it has been taken.
    pub async fn next(&mut self) -> Result<Option<ChannelMsg>> {
        let Some((entry, _place)) = self.entries.recv().await.transpose()? else { return Ok(None) };
        match entry {
            Entry::Held(request) => Ok(Some(request)),
            Entry::Filed { file, at, length } => {
                let mut data = vec![0; length];
                file.read_exact_at(&mut data, at)?;
                Ok(Some(ChannelMsg::Data { data: data.into() }))
            }
        }
    }

    /// Returns when nothing more will come, whatever still waits.
    pub fn closing(&self) -> impl Future<Output = ()> + use<> {
        let mut is_open = self.is_open.clone();
        async move { _ = is_open.changed().await }
    }

    /// Says why nothing more came, if that was not ssh's wish.
    pub fn failure(&mut self) -> Result<()> {
        std::iter::from_fn(|| self.entries.try_recv().ok()).try_for_each(|entry| entry.map(drop))
    }
}

async fn fill(mut requests: ChannelReadHalf, queue: &mpsc::UnboundedSender<Waiting>) -> Result<()> {
    let [memory, disk] = [IN_MEMORY, (IN_FILE - PACKET) as usize].map(|bytes| Arc::new(Semaphore::new(bytes)));
    let (mut spill, mut at) = (None, 0);
    while let Some(request) = requests.wait().await {
        let data = match &request {
            ChannelMsg::Close => break,
            ChannelMsg::Data { data } => &data[..],
            _ => &[],
        };
        let length = data.len();
        let waiting = match timeout(PATIENCE[0], memory.clone().acquire_many_owned(length as u32)).await {
            Ok(place) => (Entry::Held(request), place?),
            Err(_) => {
                let place = timeout(PATIENCE[1], disk.clone().acquire_many_owned(length as u32)).await;
                let place = place.ok().context("1 GiB of input waits, and the task has taken none for 2 minutes")??;
                if disk.available_permits() + length == (IN_FILE - PACKET) as usize || at >= IN_FILE {
                    at = 0;
                }
                let file = spill.take().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok);
                let file = file.and_then(|file| file.write_all_at(data, at).map(|()| file));
                let file = spill.insert(file.context("can't keep input in a temporary file")?).clone();
                at += length as u64;
                (Entry::Filed { file, at: at - length as u64, length }, place)
            }
        };
        if queue.send(Ok(waiting)).is_err() {
            break;
        }
    }
    Ok(())
}
