//! RabbitMQ's HTTP API. AMQP has no way to manage accounts.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::endpoint::split_urls;
use fairq_common::text;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request};

const TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Management {
    agent: Agent,
    nodes: Vec<Node>,
}

struct Node {
    address: String,
    authorization: String,
}

impl Management {
    /// `urls` name nodes of one cluster.
    pub fn new(urls: &str) -> Result<Self> {
        let node = |url: &str| {
            let (account, address) = url.strip_prefix("http://")?.rsplit_once('@')?;
            let account: Vec<u8> = percent_decode_str(account).collect();
            let authorization = format!("Basic {}", BASE64_STANDARD.encode(account));
            Some(Node { address: address.trim_end_matches('/').into(), authorization })
        };
        let nodes = split_urls(urls, "http").into_iter().map(node).collect::<Option<_>>();
        let nodes = nodes.context("`management` is not of the form http://USER:PASSWORD@HOST:15672")?;
        // A proxy that the environment names would see the password.
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(Some(TIMEOUT)).timeout_connect(Some(CONNECT_TIMEOUT)).build().into();
        Ok(Self { agent, nodes })
    }

    /// `None` if there is no such thing.
    pub fn get(&self, path: &[&str]) -> Result<Option<Value>> {
        let body = self.call(&Method::GET, path, "")?;
        body.map(|body| serde_json::from_str(&body).context("`management` doesn't name RabbitMQ's HTTP API"))
            .transpose()
    }

    pub fn put(&self, path: &[&str], body: &Value) -> Result<()> {
        ensure!(self.call(&Method::PUT, path, &body.to_string())?.is_some(), "the broker has no {}", path.join(" "));
        Ok(())
    }

    pub fn delete(&self, path: &[&str]) -> Result<()> {
        self.call(&Method::DELETE, path, "").map(drop)
    }

    /// Every call is safe to repeat, so the next node is tried whenever one doesn't answer.
    fn call(&self, method: &Method, path: &[&str], body: &str) -> Result<Option<String>> {
        let path: Vec<String> =
            path.iter().map(|part| utf8_percent_encode(part, NON_ALPHANUMERIC).to_string()).collect();
        let mut causes = Vec::new();
        for Node { address, authorization } in &self.nodes {
            let request = Request::builder()
                .method(method)
                .uri(format!("http://{address}/api/{}", path.join("/")))
                .header("authorization", authorization)
                .header("content-type", "application/json");
            let answer = match body {
                "" => request.body(()).map(|request| self.agent.run(request)),
                body => request.body(body).map(|request| self.agent.run(request)),
            };
            let answer = answer.map_err(ureq::Error::from).flatten();
            match answer.and_then(|mut answer| Ok((answer.status().as_u16(), answer.body_mut().read_to_string()?))) {
                Ok((200..300, body)) => return Ok(Some(body)),
                Ok((404, _)) => return Ok(None),
                Ok((401 | 403, _)) => bail!(
                    "the broker at {address} refused the account in `management`; \
                     check its password, and that it has the tag administrator"
                ),
                Ok((status, body)) => causes.push(format!("{address} (status {status}: {})", text::excerpt(&body))),
                Err(error) => causes.push(format!("{address} ({error})")),
            }
        }
        bail!("can't use RabbitMQ's HTTP API at {}; is the plugin rabbitmq_management enabled?", causes.join(" or "))
    }
}
