//! Where Redis is: at one address, or wherever its Sentinels say.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ErrorKind, RedisResult, TlsCertificates};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A call that timed out may still have run, so every call is safe to repeat.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const SENTINEL_TIMEOUT: Duration = Duration::from_millis(700);
const SENTINEL_PORT: u16 = 26379;
/// Sentinels ping their primary every second.
const HEARD_WITHIN_MS: u64 = 2500;

/// Printing it never shows a password.
#[derive(Clone)]
pub struct Address {
    /// `redis` or `rediss`.
    scheme: String,
    /// Empty, or `USER:PASSWORD@`.
    login: String,
    /// The server, or the Sentinels.
    hosts: Vec<String>,
    /// The primary's name among the Sentinels.
    service: Option<String>,
    database: String,
    authority: Option<Vec<u8>>,
}

/// What one Sentinel thinks.
struct Opinion {
    /// Grows with each failover.
    epoch: u64,
    primary: String,
    /// It has begun a failover.
    is_replacing: bool,
    /// It hears the primary, and sees nothing wrong with it.
    is_content: bool,
}

/// What the Sentinels think of a server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    /// A majority is content with it, so no replica is about to take its place.
    Primary,
    InDoubt,
    Replaced,
}

impl Address {
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        // No error quotes the URL.
        let malformed = || {
            anyhow!(
                "the Redis URL is not of the form redis://:PASSWORD@HOST:PORT/DB or \
                 redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME; percent-encode any of / ? # @ in the password"
            )
        };
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(malformed)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (place, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = place.split_at(place.rfind('@').map_or(0, |at| at + 1));
        let mut address = Self {
            scheme: scheme.to_ascii_lowercase(),
            login: login.into(),
            hosts: hosts.split(',').map(|host| host.trim().into()).collect(),
            service: None,
            database: path.into(),
            authority: None,
        };
        if let Some(scheme) = address.scheme.strip_suffix("+sentinel") {
            let (service, database) = path.split_once('/').unwrap_or((path, ""));
            (address.scheme, address.service, address.database) =
                (scheme.into(), Some(service.into()), database.into());
            for host in address.hosts.iter_mut().filter(|host| host.ends_with(']') || !host.contains(':')) {
                *host = format!("{host}:{SENTINEL_PORT}");
            }
        }
        let is_whole = address.service.as_ref().map_or(address.hosts.len() == 1, |service| !service.is_empty());
        let is_known =
            ["redis", "rediss"].contains(&address.scheme.as_str()) && !path.contains('@') && !query.contains('@');
        if !is_whole || !is_known || address.hosts.iter().any(|host| address.server(host).is_err()) {
            return Err(malformed());
        }
        for setting in query.split('&').filter(|setting| !setting.is_empty()) {
            let Some(file) = setting.strip_prefix("cacertfile=").filter(|_| address.scheme == "rediss") else {
                bail!("the only setting of a Redis URL is ?cacertfile=PATH, which needs rediss://");
            };
            let pem = std::fs::read(file).with_context(|| format!("the Redis URL's cacertfile {file}"))?;
            let has_certificate = String::from_utf8_lossy(&pem).contains("-----BEGIN CERTIFICATE-----");
            address.authority = Some(pem);
            if !has_certificate || address.server(&address.hosts[0]).is_err() {
                bail!("the Redis URL's cacertfile {file} holds no certificate in PEM form");
            }
        }
        Ok(address)
    }

    pub(super) fn has_sentinels(&self) -> bool {
        self.service.is_some()
    }

    fn client(&self, login: &str, host: &str, database: &str) -> RedisResult<Client> {
        let url = format!("{}://{login}{host}/{database}", self.scheme);
        match &self.authority {
            Some(pem) => {
                Client::build_with_tls(url, TlsCertificates { client_tls: None, root_cert: Some(pem.clone()) })
            }
            None => Client::open(url),
        }
    }

    fn server(&self, host: &str) -> RedisResult<Client> {
        self.client(&self.login, host, &self.database)
    }

    /// Gives the server's host and port too.
    pub(super) async fn connect(&self) -> RedisResult<(String, MultiplexedConnection)> {
        let host = match &self.service {
            Some(service) => newest(&self.opinions(service).await?).primary.clone(),
            None => self.hosts[0].clone(),
        };
        let connection = open(&self.server(&host)?).await?;
        Ok((host, connection))
    }

    pub(super) async fn standing(&self, host: &str) -> Standing {
        let Some(service) = &self.service else { return Standing::Primary };
        self.opinions(service).await.map_or(Standing::InDoubt, |opinions| standing(host, &opinions, self.hosts.len()))
    }

    /// Gives at least one opinion. Having none counts as an outage, since the Sentinels may only be starting.
    async fn opinions(&self, service: &str) -> RedisResult<Vec<Opinion>> {
        let ask = async |host: &String| {
            let answer = tokio::time::timeout(SENTINEL_TIMEOUT, self.ask(host, service)).await;
            answer.map_err(|_| "no answer".to_string())?.map_err(|error| error.to_string())
        };
        let answers = join_all(self.hosts.iter().map(ask)).await;
        if let Some(Err(cause)) = answers.first().filter(|_| answers.iter().all(Result::is_err)) {
            let first = &self.hosts[0];
            return Err(
                std::io::Error::other(format!("no Sentinel names a primary for {service} ({first}: {cause})")).into()
            );
        }
        Ok(answers.into_iter().flatten().collect())
    }

    async fn ask(&self, host: &str, service: &str) -> RedisResult<Opinion> {
        // Sentinels have the servers' password, or none.
        let mut connection = match open(&self.client(&self.login, host, "")?).await {
            Err(error) if error.kind() == ErrorKind::AuthenticationFailed => open(&self.client("", host, "")?).await,
            opened => opened,
        }?;
        let mut questions = redis::pipe();
        questions.cmd("SENTINEL").arg("MASTER").arg(service);
        // During a failover, this one is the first to change.
        questions.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service);
        let (facts, (ip, port)): (HashMap<String, String>, (String, u16)) =
            questions.query_async(&mut connection).await?;
        let number = |name: &str| facts.get(name).and_then(|value| value.parse::<u64>().ok());
        let flags = facts.get("flags").map_or("", String::as_str);
        Ok(Opinion {
            epoch: number("config-epoch").unwrap_or(0),
            primary: if ip.contains(':') { format!("[{ip}]:{port}") } else { format!("{ip}:{port}") },
            is_replacing: flags.contains("failover_in_progress"),
            is_content: flags == "master" && number("last-ok-ping-reply").is_some_and(|ms| ms < HEARD_WITHIN_MS),
        })
    }
}

async fn open(client: &Client) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(Some(ANSWER_TIMEOUT));
    client.get_multiplexed_async_connection_with_config(&config).await
}

fn newest(opinions: &[Opinion]) -> &Opinion {
    opinions.iter().fold(&opinions[0], |newest, opinion| if opinion.epoch > newest.epoch { opinion } else { newest })
}

fn standing(host: &str, opinions: &[Opinion], sentinels: usize) -> Standing {
    let content = opinions.iter().filter(|opinion| opinion.is_content && opinion.primary == host).count();
    if newest(opinions).primary != host {
        Standing::Replaced
    } else if content > sentinels / 2 && !opinions.iter().any(|opinion| opinion.is_replacing) {
        Standing::Primary
    } else {
        Standing::InDoubt
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.hosts.join(","))?;
        self.service.iter().try_for_each(|service| write!(f, "/{service}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sentinels_get_their_usual_port_and_the_password_stays_hidden() {
        let address = Address::parse(" REDIS+Sentinel://u:p%40,ss@one, two:5,[::1]/main/3\n").unwrap();
        assert_eq!(address.to_string(), "one:26379,two:5,[::1]:26379/main");
        let server = address.server("three:7").unwrap();
        let settings = server.get_connection_info().redis_settings();
        assert_eq!((settings.username(), settings.password(), settings.db()), (Some("u"), Some("p@,ss"), 3));
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        for (url, cause) in [
            ("secret", "not of the form"),
            ("http://:secret@host", "not of the form"),
            ("redis://:secret@one,two", "not of the form"),
            ("redis://:secret/x@host", "not of the form"),
            ("redis://secret:1?x@host", "not of the form"),
            ("redis://:secret@host/main", "not of the form"),
            ("redis+sentinel://:secret@one,two", "not of the form"),
            ("redis+sentinel://:secret@one,/main", "not of the form"),
            ("redis://:secret@host?cacertfile=/dev/null", "needs rediss://"),
            ("rediss://:secret@host?cacertfile=/dev/null", "holds no certificate"),
            ("rediss://:secret@host?cacertfile=/no/such.pem", "/no/such.pem"),
        ] {
            let error = format!("{:#}", Address::parse(url).err().unwrap());
            assert!(error.contains(cause) && !error.contains("secret"), "{url}: {error}");
        }
    }

    #[test]
    fn a_primary_stands_only_while_a_majority_is_content_and_none_is_replacing_it() {
        let content = || Opinion { epoch: 1, primary: "a".into(), is_replacing: false, is_content: true };
        let beside_two = |third| standing("a", &[content(), content(), third], 3);
        assert_eq!(standing("a", &[content(), content()], 3), Standing::Primary);
        assert_eq!(standing("a", &[content()], 3), Standing::InDoubt);
        assert_eq!(beside_two(Opinion { is_content: false, ..content() }), Standing::Primary);
        assert_eq!(beside_two(Opinion { is_replacing: true, ..content() }), Standing::InDoubt);
        assert_eq!(beside_two(Opinion { epoch: 2, primary: "b".into(), ..content() }), Standing::Replaced);
        assert_eq!(beside_two(Opinion { epoch: 0, primary: "b".into(), ..content() }), Standing::Primary);
    }
}
