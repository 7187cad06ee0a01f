//! A connection to the broker for each account that is in use.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fairq_common::api::op;
use fairq_common::json::to_bytes;
use fairq_common::{Client, Endpoint, Error, Refusal, text};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use tokio::sync::Semaphore;

use crate::guard::Reach;
use crate::{errors, lock};

/// The broker leaves connections open when a password changes, so it is asked again.
const CHECK_EVERY: Duration = Duration::from_secs(60);
const IDLE: Duration = Duration::from_secs(600);
const CONNECTIONS: usize = 200;
const CHECKS_AT_ONCE: usize = 8;
const PASSWORD_BYTES: usize = 1024;

#[derive(Clone, Deserialize)]
pub struct Credentials {
    pub login: String,
    pub password: String,
}

pub struct Accounts {
    endpoint: Endpoint,
    /// The key is a digest of the credentials, so that the time of a lookup says nothing of a password.
    open: Mutex<HashMap<Vec<u8>, Connection>>,
    checks: Semaphore,
}

struct Connection {
    client: Client,
    checked_at: Instant,
}

impl Accounts {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, open: Mutex::default(), checks: Semaphore::new(CHECKS_AT_ONCE) }
    }

    pub async fn client(&self, credentials: &Credentials, reach: Reach) -> Result<Client, Refusal> {
        let Credentials { login, password } = credentials;
        if text::check_line(login, 255).is_err() || password.len() > PASSWORD_BYTES || password.contains('\0') {
            return Err(wrong());
        }
        // RabbitMQ admits `guest` only from its own host, but can't see past this scheduler, which may be there.
        if login == "guest" && reach == Reach::Remote {
            return Err(Refusal::new("unauthenticated", "the account guest works only on loopback"));
        }
        let key = digest(&SHA256, format!("{login}\0{password}").as_bytes()).as_ref().to_vec();
        // Others go on with the old connection while one caller checks.
        let known = lock(&self.open).get_mut(&key).map(|known| {
            let is_due = known.checked_at.elapsed() > CHECK_EVERY;
            known.checked_at = if is_due { Instant::now() } else { known.checked_at };
            (known.client.clone(), is_due)
        });
        if let Some((client, false)) = known {
            return Ok(client);
        }
        match (self.connect(credentials).await, known) {
            (Ok(client), _) => Ok(self.keep(key, client)),
            // A known account stays logged in while the broker is away, which is when metrics matter most.
            (Err(refusal), Some((client, _))) if refusal.is_temporary() => Ok(client),
            (Err(refusal), _) => {
                lock(&self.open).remove(&key);
                Err(refusal)
            }
        }
    }

    async fn connect(&self, Credentials { login, password }: &Credentials) -> Result<Client, Refusal> {
        let _turn = self.checks.acquire().await;
        let client = match Client::connect(&self.endpoint.clone().with_login(login, password)).await {
            Err(error) if ["ACCESS_REFUSED", "NOT_ALLOWED"].iter().any(|word| error.to_string().contains(word)) => {
                tracing::info!("the broker refused a login over HTTP");
                return Err(wrong());
            }
            other => other.map_err(errors::refusal)?,
        };
        // A worker's account, or another namespace's, can connect too. No scheduler need answer.
        match client.relay_request(&to_bytes(&op::Ping {}), Duration::from_secs(2)).await {
            Ok(_) | Err(Error::NoScheduler(_)) => Ok(client),
            Err(error) => Err(errors::refusal(error)),
        }
    }

    fn keep(&self, key: Vec<u8>, client: Client) -> Client {
        let mut open = lock(&self.open);
        if open.len() >= CONNECTIONS {
            let oldest = open.values().map(|connection| connection.checked_at).min();
            open.retain(|_, connection| Some(connection.checked_at) != oldest);
        }
        if let Some(old) = open.insert(key, Connection { client: client.clone(), checked_at: Instant::now() }) {
            tokio::spawn(old.client.release());
        }
        client
    }

    pub async fn close_idle(&self) {
        let idle: Vec<_> = lock(&self.open).extract_if(|_, known| known.checked_at.elapsed() > IDLE).collect();
        for (_, connection) in idle {
            connection.client.release().await;
        }
    }
}

fn wrong() -> Refusal {
    Refusal::new("unauthenticated", "RabbitMQ doesn't take this login and password")
}
