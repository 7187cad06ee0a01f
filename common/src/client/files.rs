//! The way to the file store. It has a connection of its own, so that no request waits behind a blob.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::wire::Wire;
use crate::amqp::{Backoff, FILES_KEY, Names};
use crate::files::{Digest, Manifest, Op, Reply, Request};
use crate::{Endpoint, Error, Refusal, units};

/// On a slow link an answer may take minutes. So a call doesn't time out, but checks this often whether it was lost.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Shorter trouble is not reported.
const NOTABLE: Duration = Duration::from_secs(3);

/// It connects when it is first used, and again after a failure.
pub struct FileChannel {
    endpoint: Endpoint,
    exchange: String,
    patience: Duration,
    report: fn(&str),
    is_troubled: AtomicBool,
    line: tokio::sync::Mutex<Option<Arc<Line>>>,
}

struct Line {
    wire: Wire,
    waiting: Arc<Waiting>,
}

/// By correlation id.
#[derive(Default)]
struct Waiting(Mutex<HashMap<String, oneshot::Sender<Vec<u8>>>>);

struct Call<'a> {
    id: String,
    waiting: &'a Waiting,
    answer: oneshot::Receiver<Vec<u8>>,
}

impl FileChannel {
    /// A request is repeated for as long as `patience` lasts, and `report` is told of trouble meanwhile.
    pub fn of_client(endpoint: &Endpoint, patience: Duration, report: fn(&str)) -> Self {
        let (endpoint, exchange) = (endpoint.clone(), endpoint.namespace().into());
        Self { endpoint, exchange, patience, report, is_troubled: false.into(), line: Default::default() }
    }

    pub fn of_worker(endpoint: &Endpoint, patience: Duration, report: fn(&str)) -> Self {
        Self { exchange: Names::new(endpoint.namespace()).reports, ..Self::of_client(endpoint, patience, report) }
    }

    /// Outlasts outages and takeovers. A blob that it gives has the digest that was asked for.
    pub async fn ask(&self, request: &Request, bytes: &[u8]) -> Result<Reply, Refusal> {
        let reply = self.relay(&request.write(bytes)).await?;
        match request.op {
            Op::Get { digest, .. } if Digest::of(&reply.bytes) != digest => {
                Err(Refusal::new("damaged", format!("the blob {digest} was damaged on its way")))
            }
            _ => Ok(reply),
        }
    }

    pub(super) async fn relay(&self, message: &[u8]) -> Result<Reply, Refusal> {
        let began = Instant::now();
        let (mut backoff, mut trouble) = (Backoff::default(), String::from("no scheduler answers for it"));
        let repeat = async {
            loop {
                match self.exchange(message).await.and_then(|answer| Ok(Reply::read(answer)?)) {
                    Ok(reply) => return Ok(reply),
                    Err(Error::Refused(refusal)) if refusal.code == "busy" => trouble = refusal.message,
                    Err(Error::Refused(refusal)) if !refusal.is_temporary() => return Err(refusal),
                    Err(Error::Settings(cause)) => return Err(Refusal::new("forbidden", cause)),
                    Err(error) => {
                        trouble = error.to_string();
                        if began.elapsed() > NOTABLE && !self.is_troubled.swap(true, Ordering::Relaxed) {
                            (self.report)(&format!("files have to wait: {trouble}; still trying"));
                        }
                    }
                }
                backoff.wait().await;
            }
        };
        let reply = timeout(self.patience, repeat).await.unwrap_or_else(|_| {
            let waited = units::duration(self.patience.as_millis() as u64);
            Err(Refusal::new("unavailable", format!("the file store was out of reach for {waited}: {trouble}")))
        })?;
        self.is_troubled.store(false, Ordering::Relaxed);
        Ok(reply)
    }

    pub async fn get(&self, user: Option<&str>, digest: Digest) -> Result<Vec<u8>, Refusal> {
        Ok(self.ask(&Request::new(Op::Get { digest, tree: None }, user.map(Into::into)), &[]).await?.bytes)
    }

    pub async fn manifest(&self, user: Option<&str>, tree: Digest) -> Result<Manifest, Refusal> {
        Manifest::load(tree, |digest| self.get(user, digest)).await
    }

    /// Closes the connection in good order, if there is one.
    pub async fn close(&self) {
        if let Some(line) = self.line.lock().await.take() {
            line.wire.close().await;
        }
    }

    async fn exchange(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let line = self.line().await?;
        let mut call = line.send(message).await?;
        let check = Request::new(Op::Check { of: call.id.clone() }, None).write(&[]);
        // A check travels behind its request, and its answer behind the request's.
        let until_lost = async {
            loop {
                sleep(CHECK_EVERY).await;
                let mut check = line.send(&check).await?;
                if let Ok(answer) = timeout(CHECK_EVERY, check.answer()).await
                    && !Reply::read(answer?)?.in_hand
                {
                    return Err(Error::NoScheduler("the leader has changed".into()));
                }
            }
        };
        tokio::select! {
            biased;
            answer = call.answer() => answer,
            lost = until_lost => lost,
        }
    }

    async fn line(&self) -> Result<Arc<Line>, Error> {
        let mut line = self.line.lock().await;
        if let Some(open) = line.as_ref().filter(|line| line.wire.is_open()) {
            return Ok(open.clone());
        }
        let (wire, mut answers) = Wire::open(&self.endpoint, "files", &self.exchange).await?;
        let waiting = Arc::new(Waiting::default());
        let calls = waiting.clone();
        tokio::spawn(async move {
            while let Some((id, answer)) = answers.next().await {
                calls.lock().remove(&id).map(|call| call.send(answer));
            }
            calls.lock().clear();
        });
        Ok(line.insert(Arc::new(Line { wire, waiting })).clone())
    }
}

impl Line {
    async fn send(&self, message: &[u8]) -> Result<Call<'_>, Error> {
        let (id, (sender, answer)) = (format!("{:016x}", fastrand::u64(..)), oneshot::channel());
        self.waiting.lock().insert(id.clone(), sender);
        let call = Call { id, waiting: &self.waiting, answer };
        self.wire.send_bytes(FILES_KEY, &call.id, message).await.map(|()| call)
    }
}

impl Waiting {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, oneshot::Sender<Vec<u8>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Call<'_> {
    async fn answer(&mut self) -> Result<Vec<u8>, Error> {
        (&mut self.answer).await.map_err(|_| Error::Broker("the connection to the broker was lost".into()))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.waiting.lock().remove(&self.id);
    }
}
