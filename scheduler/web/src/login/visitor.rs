//! A visitor's way to the leader. Every answer that a page or the API shows comes through here.

use fairq_common::api::{self, Description, Operation, Paged, answer, op};
use fairq_common::json::to_bytes;
use fairq_common::logs::{Reader, Stream};
use fairq_common::{Client, Error, JobId, Refusal, spec};
use serde::de::DeserializeOwned;

use super::login_needed;
use crate::errors;
use crate::privacy::hide_private_text;

#[derive(Clone)]
pub struct Visitor {
    pub login: Option<String>,
    pub(super) client: Client,
}

/// The part of a list that one page shows.
pub struct Rows<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
    /// How many requests it took.
    pub requests: usize,
}

impl Visitor {
    /// The client of a visitor who is logged in.
    pub fn account(&self) -> Result<&Client, Refusal> {
        self.login.as_ref().map(|_| &self.client).ok_or_else(login_needed)
    }

    pub async fn call<O: Operation>(&self, request: O) -> Result<O::Answer, Refusal> {
        read(&self.relay(O::DESCRIPTION, &to_bytes(&request)).await?)
    }

    /// Sends a request as it is, and gives the text of its answer.
    pub async fn relay(&self, operation: &Description, request: &[u8]) -> Result<Vec<u8>, Refusal> {
        let answer = unless_refused(self.client.relay(operation, request).await)?;
        if self.login.is_none() && operation.name == op::Spec::DESCRIPTION.name {
            let redacted = spec::outline(read::<answer::Spec>(&answer)?.spec.text().as_bytes());
            return Ok(op::Spec::reply(&answer::Spec { spec: read(redacted.as_bytes())? }));
        }
        self.fit_to_show(answer)
    }

    /// The first `most` items of a list, or as many as come while `goes_on`.
    pub async fn list_while<O: Paged>(
        &self,
        request: O,
        most: u64,
        goes_on: impl Fn() -> bool,
    ) -> Result<Rows<O::Item>, Refusal> {
        let list = self.client.list_while(request, Some(most), goes_on).await.map_err(errors::refusal)?;
        let items = list.items.iter().map(|item| read(&self.fit_to_show(item.text().into())?));
        Ok(Rows { items: items.collect::<Result<_, _>>()?, next: list.next, requests: list.pages })
    }

    /// A task's output is shown as it is, to whoever may read the job.
    pub fn output(&self, job: JobId, task: Option<u64>, stream: Stream) -> Reader {
        Reader::new(&self.client, job, task, stream)
    }

    fn fit_to_show(&self, answer: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        if self.login.is_some() {
            return Ok(answer);
        }
        let hidden = hide_private_text(serde_json::from_slice(&answer).map_err(unreadable)?);
        Ok(hidden.map_or(answer, |json| json.text().into()))
    }
}

/// The leader's answer as it came, unless that is a refusal.
pub fn unless_refused(answer: Result<Vec<u8>, Error>) -> Result<Vec<u8>, Refusal> {
    let answer = answer.map_err(errors::refusal)?;
    api::refusal_in(&answer).map_err(unreadable)?.map_or(Ok(answer), Err)
}

pub fn read<T: DeserializeOwned>(answer: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(answer).map_err(unreadable)
}

fn unreadable(error: serde_json::Error) -> Refusal {
    Refusal::new("unavailable", format!("the leader's answer is not what this scheduler expects: {error}"))
}
