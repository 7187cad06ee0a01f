//! Submissions and requests through the Rust client. Requests outlast an outage.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::{Client, Error};

use super::{Cluster, Value, block_on, eventually, json};

impl Cluster {
    pub fn client(&self) -> &Client {
        self.client.get_or_init(|| {
            let connect = || block_on(Client::connect(&self.endpoint())).map_err(|error| error.to_string());
            let mut client = None;
            eventually("the broker takes a connection", || connect().map(|new| client = Some(new)), Result::is_ok).ok();
            client.unwrap()
        })
    }

    /// Submits one job that must be accepted, and gives its id.
    #[track_caller]
    pub fn submit(&self, job: Value) -> u64 {
        let answer = self.try_submit(job);
        answer["id"].as_u64().unwrap_or_else(|| panic!("not accepted: {answer}"))
    }

    /// Submits a list that must be accepted, and gives its ids.
    #[track_caller]
    pub fn submit_all(&self, jobs: impl IntoIterator<Item = Value>) -> Vec<u64> {
        let answer = self.try_submit(jobs.into_iter().collect());
        serde_json::from_value(answer["ids"].clone()).unwrap_or_else(|_| panic!("not accepted: {answer}"))
    }

    /// The answer to a submission, whether `ok` or not.
    #[track_caller]
    pub fn try_submit(&self, jobs: Value) -> Value {
        answered(&jobs, || block_on(self.client().submit(&jobs)).map(|accepted| accepted.answer.parse().unwrap()))
    }

    /// The answer to a request, which must be `ok`.
    #[track_caller]
    pub fn request(&self, request: Value) -> Value {
        let look = || self.try_request(request.clone());
        let answer = eventually("the scheduler is available", look, |answer| answer["error"]["code"] != "unavailable");
        assert_eq!(answer["ok"], true, "{request} got {answer}");
        answer
    }

    /// The answer to a request, whether `ok` or not.
    #[track_caller]
    pub fn try_request(&self, request: Value) -> Value {
        let patience = Duration::from_secs_f64(5.0 + request["wait"].as_f64().unwrap_or(0.0));
        answered(&request, || block_on(self.client().request_within(&request, patience)))
    }

    pub(super) fn ask_briefly(&self, op: &str) -> Result<Value, Error> {
        block_on(self.client().request_within(&json!({"op": op}), Duration::from_secs(2)))
    }

    /// The job as it is now.
    #[track_caller]
    pub fn status(&self, id: u64) -> Value {
        self.request(json!({"op": "status", "job": id}))["job"].take()
    }

    /// The job, once it is final.
    #[track_caller]
    pub fn wait(&self, id: u64) -> Value {
        self.wait_until(id, "is final", |job| {
            ["succeeded", "failed", "cancelled"].iter().any(|end| job["state"] == *end)
        })
    }

    /// The job, once it is in `state`.
    #[track_caller]
    pub fn wait_for_state(&self, id: u64, state: &str) -> Value {
        self.wait_until(id, &format!("is {state}"), |job| job["state"] == state)
    }

    #[track_caller]
    pub fn wait_until(&self, id: u64, what: &str, wanted: impl FnMut(&Value) -> bool) -> Value {
        eventually(&format!("job {id} {what}"), || self.status(id), wanted)
    }

    #[track_caller]
    pub fn cancel(&self, id: u64) -> Value {
        self.request(json!({"op": "cancel", "job": id}))["job"].take()
    }

    /// Every item of a paged list, such as `{"op": "tasks", "job": 1}`.
    #[track_caller]
    pub fn list(&self, mut request: Value) -> Vec<Value> {
        let mut items = Vec::new();
        loop {
            let mut page = self.request(request.clone());
            items.append(page[request["op"].as_str().unwrap()].as_array_mut().unwrap());
            request["cursor"] = page["next"].take();
            if request["cursor"].is_null() {
                return items;
            }
        }
    }

    /// What `workers` says of one worker, or null.
    #[track_caller]
    pub fn worker_view(&self, name: &str) -> Value {
        self.list(json!({"op": "workers"})).into_iter().find(|worker| worker["name"] == name).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_worker(&self, name: &str, state: &str) -> Value {
        eventually(&format!("worker {name} is {state}"), || self.worker_view(name), |worker| worker["state"] == state)
    }

    /// The output so far of the job's first task.
    #[track_caller]
    pub fn stdout(&self, id: u64) -> String {
        String::from_utf8_lossy(&self.logs(json!({"job": id}))).into_owned()
    }

    #[track_caller]
    pub fn stderr(&self, id: u64) -> String {
        String::from_utf8_lossy(&self.logs(json!({"job": id, "stream": "stderr"}))).into_owned()
    }

    /// All the bytes so far that `logs` gives for these arguments.
    #[track_caller]
    pub fn logs(&self, mut arguments: Value) -> Vec<u8> {
        arguments["op"] = json!("logs");
        let mut bytes = Vec::new();
        loop {
            let mut log = self.request(arguments.clone());
            let chunk = BASE64_STANDARD.decode(log["base64"].as_str().unwrap()).unwrap();
            bytes.extend(&chunk);
            if chunk.is_empty() || log["eof"] == true {
                return bytes;
            }
            arguments["offset"] = log["next_offset"].take();
        }
    }
}

#[track_caller]
fn answered(message: &Value, send: impl FnMut() -> Result<Value, Error>) -> Value {
    let is_outage = |result: &Result<_, _>| matches!(result, Err(Error::Broker(_) | Error::NoScheduler(_)));
    match eventually("a scheduler answers", send, |result| !is_outage(result)) {
        Ok(answer) => answer,
        Err(Error::Refused(refusal)) => json!({"ok": false, "error": refusal}),
        Err(error) => panic!("{error}; the message was {message:.200}"),
    }
}
