//! The Rust client.

mod calls;
mod files;
mod lists;
pub mod logs;
mod outage;
mod relay;
mod session;
mod streams;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::timeout;

pub use self::files::FileChannel;
pub use self::lists::List;
pub use self::outage::Outage;
use self::outage::Reporter;
use self::session::{Call, Session};
pub use self::streams::Streams;
use crate::amqp::SUBMIT_KEY;
use crate::api::{self, answer, op};
use crate::{Endpoint, Job, JobId, Json, Refusal};

/// This is long enough for a standby to take over.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(6);
/// How long to wait for a scheduler that has just been heard from, and so is merely slow.
const SLOW_TIMEOUT: Duration = Duration::from_secs(60);
const FILES_TIMEOUT: Duration = Duration::from_secs(20);

/// A connection to a cluster. It is cheap to clone, and reconnects when it is next used.
#[derive(Clone)]
pub struct Client {
    endpoint: Endpoint,
    is_anonymous: bool,
    session: Arc<Mutex<Arc<Session>>>,
    outages: Option<Arc<Reporter>>,
    files: Arc<FileChannel>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The address, the account or the message is unusable. Trying again won't help.
    #[error("{0}")]
    Settings(String),
    /// The broker can't be reached.
    #[error("{0}")]
    Broker(String),
    /// The broker is there, but no scheduler answers.
    #[error("{0}")]
    NoScheduler(String),
    /// The message was sent, and may or may not have been acted on.
    #[error("{0}")]
    Unanswered(String),
    /// The scheduler answered `ok: false`.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Error {
    /// Whether the same call may succeed later.
    pub fn is_temporary(&self) -> bool {
        match self {
            Self::Settings(_) => false,
            Self::Refused(refusal) => refusal.is_temporary(),
            _ => true,
        }
    }
}

/// The answer to a submission.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Accepted {
    /// One for each job, in order.
    pub ids: Vec<JobId>,
    /// A `key` had been used before, so its id is the first job's.
    pub duplicate: bool,
    pub warnings: Vec<String>,
    /// The answer as it came.
    pub answer: Json,
}

/// The further answers to one message.
pub struct Events(Call);

impl Events {
    /// The next event. After an error, events were missed: catch up with `tasks` and `wait`.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        read(&self.0.answer().await?)
    }
}

impl Client {
    pub async fn connect(endpoint: &Endpoint) -> Result<Self, Error> {
        Self::open(endpoint, false).await
    }

    async fn open(endpoint: &Endpoint, is_anonymous: bool) -> Result<Self, Error> {
        let session = Arc::new(Session::open(endpoint, is_anonymous).await?);
        let files = Arc::new(FileChannel::of_client(endpoint, FILES_TIMEOUT, |_| {}));
        Ok(Self {
            endpoint: endpoint.clone(),
            is_anonymous,
            session: Arc::new(Mutex::new(session)),
            outages: None,
            files,
        })
    }

    /// Submits a job or a list of jobs, whose `reply` is `accepted` or left out.
    ///
    /// Nothing is sent unless a scheduler is there. After [`Error::Unanswered`], only a job with a
    /// `key` is safe to send again.
    pub async fn submit(&self, jobs: &impl Serialize) -> Result<Accepted, Error> {
        Ok(self.submit_with_events(jobs).await?.0)
    }

    /// Like [`Client::submit`], for jobs with `"reply": "events"`.
    pub async fn submit_with_events(&self, jobs: &impl Serialize) -> Result<(Accepted, Events), Error> {
        let (answer, events) = self.send_once(SUBMIT_KEY, &encode(jobs)?, SLOW_TIMEOUT).await?;
        let answer::Accepted { id, mut ids, duplicate, warnings, job, .. } = read(&answer)?;
        ids.extend(id.or(job.map(|job| job.id)));
        Ok((Accepted { ids, duplicate, warnings, answer: read(&answer)? }, events))
    }

    /// Sends any `{"op": …}` that is answered at once, and reads the answer.
    pub async fn request<T: DeserializeOwned>(&self, request: &impl Serialize) -> Result<T, Error> {
        self.request_within(request, ANSWER_TIMEOUT).await
    }

    pub async fn status(&self, job: JobId) -> Result<Job, Error> {
        Ok(self.call(&op::Status { job: job.into() }).await?.job)
    }

    /// Asks for the job to stop. Its running tasks end after their grace at the latest.
    pub async fn cancel(&self, job: JobId) -> Result<Job, Error> {
        Ok(self.call(&op::Cancel { job: job.into(), tasks: None }).await?.job)
    }

    /// Waits until the job is final. Once it has begun, it outlasts any outage, and asks again when
    /// the scheduler is `busy`.
    pub async fn wait(&self, job: JobId) -> Result<Job, Error> {
        Ok(self.call(&op::Wait { job: job.into() }).await?.job)
    }

    /// [`Client::request`], for an operation that may take up to `patience`.
    #[doc(hidden)]
    pub async fn request_within<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        patience: Duration,
    ) -> Result<T, Error> {
        read(&self.relay_request(&encode(request)?, patience).await?)
    }

    #[doc(hidden)]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    #[doc(hidden)]
    pub fn files(&self) -> &Arc<FileChannel> {
        &self.files
    }

    /// Sends a message that is not safe to repeat, and waits for its first answer.
    async fn send_once(&self, key: &str, body: &[u8], patience: Duration) -> Result<(Vec<u8>, Events), Error> {
        self.find_scheduler().await?;
        let mut call = self.session().await?.call();
        let exchange = async {
            call.send(key, body, None).await?;
            call.answer().await
        };
        let cause = match timeout(patience, exchange).await {
            Ok(Ok(answer)) => return Ok((answer, Events(call))),
            Ok(Err(Error::Broker(cause))) => cause,
            Ok(Err(error)) => return Err(error),
            Err(_) => format!("no answer came in {} s", patience.as_secs()),
        };
        Err(Error::Unanswered(format!(
            "the message was sent and may still take effect, but {cause}; look for it with `fairq jobs`"
        )))
    }

    async fn find_scheduler(&self) -> Result<(), Error> {
        if !self.session().await?.has_heard_lately() {
            self.request::<serde::de::IgnoredAny>(&op::Ping {}).await?;
        }
        Ok(())
    }

    async fn session(&self) -> Result<Arc<Session>, Error> {
        let mut session = self.session.lock().await;
        if !session.is_open() {
            *session = Arc::new(Session::open(&self.endpoint, self.is_anonymous).await?);
        }
        Ok(session.clone())
    }

    /// Closes the connection in good order. Dropping every clone closes it too.
    pub async fn close(self) {
        self.files.close().await;
        self.session.lock().await.close().await;
    }
}

fn encode(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let body =
        serde_json::to_vec(message).map_err(|error| Error::Settings(format!("the message is not JSON: {error}")))?;
    crate::fields::check_size(&body)?;
    Ok(body)
}

fn read<T: DeserializeOwned>(answer: &[u8]) -> Result<T, Error> {
    check(answer)?;
    serde_json::from_slice(answer).map_err(unreadable)
}

/// Turns an answer that is a refusal into an error.
fn check(answer: &[u8]) -> Result<(), Error> {
    api::refusal_in(answer).map_err(unreadable)?.map_or(Ok(()), |refusal| Err(refusal.into()))
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::Settings(format!("the answer is not what this client expects: {cause}"))
}
