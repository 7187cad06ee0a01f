//! A command's connection to the cluster.

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use fairq_common::api::{Operation, Raw, answer, op};
use fairq_common::request::JobRef;
use fairq_common::{Client, Error, FileChannel, Job, JobId, Outage, Streams, limits, text};
use futures_util::future::OptionFuture;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;

use crate::Globals;
use crate::job::login_name;
use crate::output::{note, print_line};

/// How long a transfer waits for a cluster that is away.
const FILES_PATIENCE: Duration = Duration::from_secs(600);

/// A session connects when it is first used, so that a bad job file is refused without a broker.
pub struct Session<'a> {
    globals: &'a Globals,
    client: OnceCell<Client>,
    files: OnceLock<Arc<FileChannel>>,
    streams: OnceCell<Streams>,
    login_name: OnceLock<Option<String>>,
}

/// A job as people name it: by its id, or by one's own key.
#[derive(Clone)]
pub struct JobName(pub String);

impl FromStr for JobName {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl<'a> Session<'a> {
    pub fn new(globals: &'a Globals) -> Self {
        Self {
            globals,
            client: OnceCell::new(),
            files: OnceLock::new(),
            streams: OnceCell::new(),
            login_name: OnceLock::new(),
        }
    }

    pub fn wants_json(&self) -> bool {
        self.globals.json
    }

    pub async fn client(&self) -> Result<&Client, Error> {
        let connect = async || Ok(Client::connect(&self.globals.endpoint()?).await?.reporting_outages(note_outage));
        self.client.get_or_try_init(connect).await
    }

    pub fn files(&self) -> Result<&Arc<FileChannel>, Error> {
        let endpoint = self.globals.endpoint()?;
        Ok(self
            .files
            .get_or_init(|| Arc::new(FileChannel::of_client(&endpoint, FILES_PATIENCE, |trouble| note(trouble)))))
    }

    pub async fn streams(&self) -> Result<&Streams, Error> {
        self.streams.get_or_try_init(async || Streams::connect(&self.globals.endpoint()?, note_silence).await).await
    }

    pub async fn call<O: Operation>(&self, request: &O) -> Result<O::Answer, Error> {
        self.client().await?.call(request).await
    }

    /// Like [`Session::call`], but it outlasts an outage. The request must be safe to repeat.
    pub async fn call_patiently<O: Operation>(&self, request: &O) -> Result<O::Answer, Error> {
        let client = self.client().await?;
        client.outlast(|| client.call(request)).await
    }

    /// Sends a request, and prints its answer as [`Session::show`] does.
    pub async fn call_and_show<O: Operation>(
        &self,
        request: &O,
        for_people: impl FnOnce(O::Answer) -> Result<()>,
    ) -> Result<()> {
        self.show(&self.client().await?.call_raw(request).await?, for_people)
    }

    /// Prints an answer as it came with `--json`, and else through `for_people`.
    pub fn show<T: DeserializeOwned>(&self, answer: &Raw<T>, for_people: impl FnOnce(T) -> Result<()>) -> Result<()> {
        self.print(answer.text(), || for_people(answer.read()?))
    }

    /// Prints `json` with `--json`, and else calls `for_people`.
    pub fn print(&self, json: &str, for_people: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.wants_json() { print_line(json) } else { for_people() }
    }

    /// The `user` to send: none where the cluster goes by the broker's login, or by the task that this is in.
    pub async fn user(&self) -> Result<Option<String>, Error> {
        let is_known = self.client().await?.endpoint().is_of_a_task();
        Ok(if is_known || self.call(&op::Ping {}).await?.require_identity { None } else { login_name() })
    }

    /// Asks about a job. A number is an id, unless the asker has no such job and has it as a key.
    pub async fn ask<O: Operation>(
        &self,
        JobName(name): &JobName,
        request: impl Fn(JobRef) -> O,
    ) -> Result<Raw<O::Answer>, Error> {
        let client = self.client().await?;
        let by_id = async |id| client.call_raw(&request(self.reference(id))).await;
        let id = name.parse::<JobId>().ok().filter(|id| *id <= limits::INDEX);
        let mut refusal = None;
        if let Some(id) = id.filter(|id| id.to_string() == *name) {
            match by_id(id).await {
                Err(Error::Refused(it))
                    if it.code == "forbidden" || (it.code == "not_found" && it.field.as_deref() == Some("job")) =>
                {
                    refusal = Some(it);
                }
                answer => return answer,
            }
        }
        match (self.id_of_key(name).await, refusal, id) {
            (Ok(id), ..) => by_id(id).await,
            (Err(Error::Refused(_)), Some(refusal), _) => Err(refusal.into()),
            (Err(Error::Refused(_)), None, Some(id)) => by_id(id).await,
            (Err(error), ..) => Err(error),
        }
    }

    pub async fn id_of_key(&self, key: &str) -> Result<JobId, Error> {
        let job = JobRef::Key { key: key.into(), user: self.user().await? };
        Ok(self.call(&op::Status { job }).await?.job.id)
    }

    pub async fn id_of(&self, job: &JobName) -> Result<JobId, Error> {
        Ok(self.ask(job, |job| op::Status { job }).await?.read()?.job.id)
    }

    /// Names a job, and who asks about it.
    pub fn reference(&self, id: JobId) -> JobRef {
        let user = self.login_name.get_or_init(|| login_name().filter(|name| text::check_name(name).is_ok()));
        user.clone().map_or(JobRef::Id(id), |user| JobRef::AskedBy { id, user })
    }

    /// The user that this command's jobs would have.
    pub async fn own_name(&self) -> Result<String, Error> {
        let endpoint = self.client().await?.endpoint();
        if endpoint.is_of_a_task() {
            return Ok(self.call(&op::Ping {}).await?.user.unwrap_or_default());
        }
        let login = endpoint.login();
        Ok(self.user().await?.unwrap_or_else(|| login.into()))
    }

    /// The job's state now, after any outage.
    pub async fn status(&self, id: JobId) -> Result<Job, Error> {
        Ok(self.call_patiently(&op::Status { job: id.into() }).await?.job)
    }

    /// The answer to `wait`, after any outage.
    pub async fn wait(&self, id: JobId) -> Result<Raw<answer::Status>, Error> {
        let (client, request) = (self.client().await?, op::Wait { job: id.into() });
        client.outlast(|| client.call_raw(&request)).await
    }

    pub async fn close(self) {
        let files = OptionFuture::from(self.files.get().map(|files| files.close()));
        let streams = OptionFuture::from(self.streams.get().map(Streams::close));
        tokio::join!(files, streams, OptionFuture::from(self.client.into_inner().map(Client::close)));
    }
}

fn note_outage(outage: Outage<'_>) {
    match outage {
        Outage::Began(error) => note(format_args!("{error}; still trying")),
        Outage::Ended => note("the cluster answers again"),
    }
}

/// The terminal may be raw. Many streams fall silent together, and that is said once.
fn note_silence(is_silent: bool) {
    static WAS_SILENT: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    if WAS_SILENT.swap(is_silent, std::sync::atomic::Ordering::Relaxed) != is_silent {
        let words = if is_silent { "the task doesn't answer; still trying" } else { "the task answers again" };
        crate::output::eprint_bytes(format!("\r\nfairq: {words}\r\n").as_bytes());
    }
}
