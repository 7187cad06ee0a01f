//! Plain HTTP to a scheduler.

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::http::{HeaderMap, Request};

use crate::harness::{Cluster, DEADLINE, Daemon, Value};

#[derive(Clone)]
pub struct Http {
    pub url: String,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct HttpAnswer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Daemon {
    /// Where this scheduler last said that it serves, by way of loopback.
    pub fn http(&self) -> Http {
        let log = self.wait_for_log("serving the dashboard");
        let url = log.rsplit("http://").next().unwrap().split(['"', '\n']).next().unwrap();
        Http::at(&format!("http://127.0.0.1:{}", url.rsplit(':').next().unwrap()))
    }
}

impl Http {
    pub fn at(url: &str) -> Self {
        Self { url: url.into(), headers: Vec::new() }
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        Self { url: self.url.clone(), headers: [&self.headers[..], &[(name.into(), value.into())]].concat() }
    }

    pub fn as_user(&self, login: &str, password: &str) -> Self {
        self.with("authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{login}:{password}"))))
    }

    /// With the account that the cluster's daemons use.
    pub fn as_owner(&self, cluster: &Cluster) -> Self {
        self.as_user(cluster.endpoint().login(), cluster.endpoint().password())
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> HttpAnswer {
        self.send("GET", path, "")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: impl ToString) -> HttpAnswer {
        self.send("POST", path, body)
    }

    /// It follows no redirect, and calls the body a form, as curl does.
    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: impl ToString) -> HttpAnswer {
        let config = ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(None);
        let agent = config.timeout_global(Some(DEADLINE)).build().new_agent();
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let answer = match method {
            "GET" => agent.run(request.body(()).unwrap()),
            _ => agent.run(
                request.header("content-type", "application/x-www-form-urlencoded").body(body.to_string()).unwrap(),
            ),
        };
        let (head, mut body) = answer.unwrap().into_parts();
        HttpAnswer { status: head.status.as_u16(), headers: head.headers, text: body.read_to_string().unwrap() }
    }
}

impl HttpAnswer {
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{:.3000}", self.text);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    /// The cookie that it sets, as a browser would send it back.
    #[track_caller]
    pub fn cookie(&self) -> &str {
        self.header("set-cookie").split(';').next().unwrap()
    }
}
