//! A command's talk with the scheduler.

use std::cell::Cell;
use std::convert::Infallible;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::Result;
use fairq_common::amqp::Backoff;
use fairq_common::{Client, Error, Job, JobId, Json};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::Globals;
use crate::job::login_name;
use crate::output::{note, print_line};

/// A shorter outage isn't worth a message.
const NOTABLE_OUTAGE: Duration = Duration::from_secs(2);

/// It connects when it is first used, so that a bad job file is refused without a broker.
pub struct Session<'a> {
    globals: &'a Globals,
    client: OnceCell<Client>,
    outage_noted: Cell<bool>,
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

#[derive(Deserialize)]
pub struct JobAnswer {
    pub job: Job,
}

impl<'a> Session<'a> {
    pub fn new(globals: &'a Globals) -> Self {
        Self { globals, client: OnceCell::new(), outage_noted: Cell::new(false) }
    }

    pub fn wants_json(&self) -> bool {
        self.globals.json
    }

    pub async fn client(&self) -> Result<&Client, Error> {
        self.client.get_or_try_init(async || Client::connect(&self.globals.endpoint()?).await).await
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Value) -> Result<T, Error> {
        self.client().await?.request(request).await
    }

    /// Prints an answer as it came with `--json`, and else through `for_people`.
    pub fn show<T: DeserializeOwned>(&self, answer: &Json, for_people: impl FnOnce(T) -> Result<()>) -> Result<()> {
        if self.wants_json() { print_line(answer.text()) } else { for_people(answer.parse()?) }
    }

    /// The `user` to send: none where the cluster goes by the broker's login.
    pub async fn user(&self) -> Result<Option<String>, Error> {
        let ping: Value = self.ask(&json!({"op": "ping"})).await?;
        Ok(if ping["require_identity"] == true { None } else { login_name() })
    }

    pub async fn id_of(&self, job: &JobName) -> Result<JobId, Error> {
        match job {
            JobName::Id(id) => Ok(*id),
            JobName::Key(key) => {
                let request = json!({"op": "status", "key": key, "user": self.user().await?});
                self.ask(&request).await.map(|JobAnswer { job }| job.id)
            }
        }
    }

    /// The job's state now, after any outage.
    pub async fn status(&self, id: JobId) -> Result<Job, Error> {
        self.persist(async |client| client.status(id).await).await
    }

    /// The answer to `wait`, after any outage.
    pub async fn wait(&self, id: JobId) -> Result<Json, Error> {
        self.persist(async |client| client.wait_for(id).await).await
    }

    /// Repeats a call that is safe to repeat for as long as the broker or the scheduler is away.
    pub async fn persist<T>(&self, call: impl AsyncFn(&Client) -> Result<T, Error>) -> Result<T, Error> {
        let client = self.client().await?;
        let (mut backoff, mut failing_since) = (Backoff::default(), None);
        loop {
            match call(client).await {
                Err(error) if error.is_temporary() => {
                    let outage = failing_since.get_or_insert_with(Instant::now).elapsed();
                    if outage > NOTABLE_OUTAGE && !self.outage_noted.replace(true) {
                        note(format_args!("{error}; still trying"));
                    }
                    backoff.wait().await;
                }
                result => {
                    if failing_since.is_some() && self.outage_noted.replace(false) {
                        note("the cluster answers again");
                    }
                    return result;
                }
            }
        }
    }

    pub async fn close(self) {
        if let Some(client) = self.client.into_inner() {
            client.close().await;
        }
    }
}
