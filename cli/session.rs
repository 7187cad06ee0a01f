//! A command's connection to the cluster.

use std::convert::Infallible;
use std::str::FromStr;

use anyhow::Result;
use fairq_common::api::{Operation, Raw, answer, op};
use fairq_common::request::JobRef;
use fairq_common::{Client, Error, Job, JobId, Outage};
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;

use crate::Globals;
use crate::job::login_name;
use crate::output::{note, print_line};

/// A session connects when it is first used, so that a bad job file is refused without a broker.
pub struct Session<'a> {
    globals: &'a Globals,
    client: OnceCell<Client>,
}

/// A job as people name it: by its id, or by one's own key.
#[derive(Clone)]
pub enum JobName {
    Id(JobId),
    Key(String),
}

impl FromStr for JobName {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(text.parse().map_or_else(|_| Self::Key(text.into()), Self::Id))
    }
}

impl<'a> Session<'a> {
    pub fn new(globals: &'a Globals) -> Self {
        Self { globals, client: OnceCell::new() }
    }

    pub fn wants_json(&self) -> bool {
        self.globals.json
    }

    pub async fn client(&self) -> Result<&Client, Error> {
        let connect = async || Ok(Client::connect(&self.globals.endpoint()?).await?.reporting_outages(note_outage));
        self.client.get_or_try_init(connect).await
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

    /// The `user` to send: none where the cluster goes by the broker's login.
    pub async fn user(&self) -> Result<Option<String>, Error> {
        Ok(if self.call(&op::Ping {}).await?.require_identity { None } else { login_name() })
    }

    pub async fn id_of(&self, job: &JobName) -> Result<JobId, Error> {
        match job {
            JobName::Id(id) => Ok(*id),
            JobName::Key(key) => {
                let job = JobRef::Key { key: key.clone(), user: self.user().await? };
                Ok(self.call(&op::Status { job }).await?.job.id)
            }
        }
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
        if let Some(client) = self.client.into_inner() {
            client.close().await;
        }
    }
}

fn note_outage(outage: Outage<'_>) {
    match outage {
        Outage::Began(error) => note(format_args!("{error}; still trying")),
        Outage::Ended => note("the cluster answers again"),
    }
}
