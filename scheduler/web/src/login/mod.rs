//! Who a visitor is. The broker is the only judge of a password.

mod accounts;
pub mod link;
pub mod visitor;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use fairq_common::{Client, Endpoint, Refusal};
use ring::rand::{SystemRandom, generate};
use tokio::sync::OnceCell;

use self::accounts::Accounts;
pub use self::accounts::Credentials;
pub use self::visitor::Visitor;
use crate::guard::Reach;
use crate::{errors, lock};

const SESSION_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// A further login ends the account's oldest.
const SESSIONS_PER_ACCOUNT: usize = 100;

pub struct Logins {
    /// The broker, with the scheduler's own account.
    endpoint: Endpoint,
    accounts: Accounts,
    anonymous: OnceCell<Client>,
    /// Browsers share a host's cookies among its ports, so the name has the port.
    cookie: String,
    sessions: Mutex<HashMap<String, (Credentials, Instant)>>,
}

pub fn login_needed() -> Refusal {
    Refusal::new("unauthenticated", "this needs your RabbitMQ account")
}

impl Logins {
    pub fn new(endpoint: Endpoint, port: u16) -> Self {
        Self {
            accounts: Accounts::new(endpoint.clone()),
            endpoint,
            anonymous: OnceCell::new(),
            cookie: format!("fairq-{port}"),
            sessions: Mutex::default(),
        }
    }

    /// Only a local visitor can be anonymous.
    pub async fn visitor(&self, headers: &HeaderMap, reach: Reach) -> Result<Visitor, Refusal> {
        if let Some(visitor) = self.identify(headers, reach).await? {
            return Ok(visitor);
        }
        let client = self.anonymous.get_or_try_init(|| Client::connect_anonymously(&self.endpoint)).await;
        Ok(Visitor { login: None, client: client.map_err(errors::refusal)?.clone() })
    }

    /// Gives `None` for a local visitor who gives no account.
    pub async fn identify(&self, headers: &HeaderMap, reach: Reach) -> Result<Option<Visitor>, Refusal> {
        let session = || {
            let sessions = lock(&self.sessions);
            self.tokens(headers).find_map(|token| sessions.get(token)).map(|(credentials, _)| credentials.clone())
        };
        match basic(headers)?.or_else(session) {
            Some(credentials) => {
                let client = self.accounts.client(&credentials, reach).await?;
                Ok(Some(Visitor { login: Some(credentials.login), client }))
            }
            None if reach == Reach::Local => Ok(None),
            None => Err(login_needed()),
        }
    }

    /// Gives the `Set-Cookie` of a new session.
    pub async fn log_in(&self, credentials: Credentials, reach: Reach, is_secure: bool) -> Result<String, Refusal> {
        self.accounts.client(&credentials, reach).await?;
        let random = generate::<[u8; 32]>(&SystemRandom::new());
        let random = random.map_err(|_| Refusal::new("unavailable", "the system gives no random numbers"))?;
        let token = BASE64_URL_SAFE_NO_PAD.encode(random.expose());
        let mut sessions = lock(&self.sessions);
        let own = || sessions.iter().filter(|(_, (other, _))| other.login == credentials.login);
        let oldest = own().min_by_key(|(_, (_, since))| *since).filter(|_| own().count() >= SESSIONS_PER_ACCOUNT);
        if let Some(oldest) = oldest.map(|(token, _)| token.clone()) {
            sessions.remove(&oldest);
        }
        sessions.insert(token.clone(), (credentials, Instant::now()));
        Ok(self.set_cookie(&token, SESSION_LIFE) + if is_secure { "; Secure" } else { "" })
    }

    /// Gives the `Set-Cookie` that clears the session's.
    pub fn log_out(&self, headers: &HeaderMap) -> String {
        self.tokens(headers).for_each(|token| drop(lock(&self.sessions).remove(token)));
        self.set_cookie("", Duration::ZERO)
    }

    /// The account of a link from [`link::login_link`].
    pub fn follow_link(&self, token: &str, reach: Reach) -> Result<Credentials, Refusal> {
        if reach != Reach::Local || !link::is_valid(&self.endpoint, token) {
            return Err(Refusal::new("unauthenticated", "this link has expired, or is for another cluster"));
        }
        Ok(Credentials { login: self.endpoint.login().into(), password: self.endpoint.password().into() })
    }

    pub async fn expire_periodically(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(60)).await;
            lock(&self.sessions).retain(|_, (_, since)| since.elapsed() < SESSION_LIFE);
            self.accounts.close_idle().await;
        }
    }

    fn set_cookie(&self, token: &str, life: Duration) -> String {
        format!("{}={token}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax", self.cookie, life.as_secs())
    }

    fn tokens<'a>(&'a self, headers: &'a HeaderMap) -> impl Iterator<Item = &'a str> {
        // Another program's cookie may be no text.
        let pairs = headers.get_all("cookie").into_iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        pairs.filter_map(|pair| str::from_utf8(pair).ok()?.trim().strip_prefix(&self.cookie)?.strip_prefix('='))
    }
}

fn basic(headers: &HeaderMap) -> Result<Option<Credentials>, Refusal> {
    let Some(header) = headers.get("authorization") else { return Ok(None) };
    let read = || {
        let (_, encoded) =
            header.to_str().ok()?.split_once(' ').filter(|(kind, _)| kind.eq_ignore_ascii_case("basic"))?;
        let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
        pair.split_once(':').map(|(login, password)| Credentials { login: login.into(), password: password.into() })
    };
    let unreadable = || Refusal::new("unauthenticated", "the Authorization header is not Basic, with LOGIN:PASSWORD");
    read().map(Some).ok_or_else(unreadable)
}
