//! Which broker and namespace a program talks to.

use std::fs::{File, TryLockError};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use lapin::uri::{AMQPScheme, AMQPUri};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::{Error, passwords, text};

pub const DEFAULT_NAMESPACE: &str = "fairq";
pub const SOCKET_VARIABLE: &str = "FAIRQ_SOCKET";
/// Names a file to read in place of the user's config file.
const CONFIG_VARIABLE: &str = "FAIRQ_CONFIG";

/// The address of a cluster. Printing it never shows a password.
#[derive(Clone)]
pub struct Endpoint {
    pub(crate) brokers: Vec<Broker>,
    namespace: String,
    /// Inside a task, clients go through this socket. The brokers are then those of a running `fairq dev`, or none.
    pub(crate) socket: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Broker {
    pub uri: AMQPUri,
    /// The only authority to trust for TLS. Without one, the system's are.
    pub authority: Option<Authority>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Authority {
    /// The URL's `cacertfile`: PEM, which is read for each connection, so that it can be renewed.
    File(PathBuf),
    /// The URL's `cacert`: DER.
    Inline(Vec<u8>),
}

/// The user's config file, and the file by which `fairq dev` is found.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub amqp: Option<String>,
    pub namespace: Option<String>,
    /// The URL of Redis, which only a scheduler and `fairq doctor` use.
    pub redis: Option<String>,
    /// RabbitMQ's HTTP API, for `fairq accounts`.
    pub management: Option<String>,
    /// The brokers as other hosts reach them, for `fairq accounts`.
    pub public_amqp: Option<String>,
    /// A scheduler's `--files` and `--secret-key`. A relative path starts at the config file's folder.
    pub files: Option<String>,
    pub secret_key: Option<String>,
}

impl Endpoint {
    /// `amqp` is a URL, or several with commas between them.
    pub fn new(amqp: &str, namespace: &str) -> Result<Self, Error> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if namespace.is_empty()
            || namespace.len() > 64
            || !namespace.chars().all(allowed)
            || namespace.starts_with("amq.")
        {
            return Err(Error::Settings(format!(
                "the namespace {:?} is not 1 to 64 letters, digits, dots, hyphens and underscores",
                text::excerpt(&passwords::blanked(namespace))
            )));
        }
        let mut brokers: Vec<_> = split_urls(amqp, "amqp").into_iter().map(broker).collect::<Result<_, _>>()?;
        let shared = brokers.iter().find_map(|broker| broker.authority.clone());
        for broker in brokers.iter_mut().filter(|broker| broker.is_encrypted() && broker.authority.is_none()) {
            broker.authority.clone_from(&shared);
        }
        Ok(Self { brokers, namespace: namespace.into(), socket: None })
    }

    /// Takes what is not given from `FAIRQ_AMQP` and `FAIRQ_NAMESPACE`, else from the user's config
    /// file, else inside a task from `FAIRQ_SOCKET`, else from a running `fairq dev`.
    pub fn find(amqp: Option<&str>, namespace: Option<&str>) -> Result<Self, Error> {
        let mut found = Settings::given(amqp, namespace);
        if found.amqp.is_none() || found.namespace.is_none() {
            found.fill_from(Settings::of_user()?);
        }
        let socket = variable(SOCKET_VARIABLE).filter(|_| found.amqp.is_none());
        if found.amqp.is_none() {
            found.fill_from(Settings::of_dev()?);
        }
        let namespace = found.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
        if found.amqp.is_none() && socket.is_some() {
            return Ok(Self { brokers: Vec::new(), namespace: namespace.into(), socket });
        }
        let amqp = found.amqp.ok_or_else(|| {
            Error::Settings(format!(
                "no broker is set: start one with `fairq dev`, or name yours with --amqp, FAIRQ_AMQP or `amqp` in {}",
                config_file().display()
            ))
        })?;
        Ok(Self { socket, ..Self::new(&amqp, namespace)? })
    }

    /// Whether its clients speak for the task that they are in.
    #[doc(hidden)]
    pub fn is_of_a_task(&self) -> bool {
        self.socket.is_some()
    }

    /// For a daemon, which never speaks for a task that it was started in.
    #[doc(hidden)]
    pub fn without_socket(self) -> Result<Self, Error> {
        let none = || Error::Settings("this needs an account at the broker: give --amqp or FAIRQ_AMQP".into());
        if self.brokers.is_empty() { Err(none()) } else { Ok(Self { socket: None, ..self }) }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The broker account's name.
    #[doc(hidden)]
    pub fn login(&self) -> &str {
        self.brokers.first().map_or("", |broker| &broker.uri.authority.userinfo.username)
    }

    #[doc(hidden)]
    pub fn vhost(&self) -> &str {
        &self.brokers[0].uri.vhost
    }

    /// An endpoint for each broker alone.
    #[doc(hidden)]
    pub fn each_broker(&self) -> impl Iterator<Item = Self> {
        self.brokers.iter().map(|broker| Self {
            brokers: vec![broker.clone()],
            namespace: self.namespace.clone(),
            socket: None,
        })
    }

    #[doc(hidden)]
    pub fn is_encrypted(&self) -> bool {
        self.brokers.iter().all(Broker::is_encrypted)
    }

    #[doc(hidden)]
    pub fn password(&self) -> &str {
        &self.brokers[0].uri.authority.userinfo.password
    }

    /// This host's address on its route to a broker. It may look up names, and sends the broker nothing.
    #[doc(hidden)]
    pub fn local_address(&self) -> Option<IpAddr> {
        let authorities = self.brokers.iter().map(|broker| &broker.uri.authority);
        let mut brokers =
            authorities.flat_map(|at| (at.host.trim_matches(['[', ']']), at.port).to_socket_addrs()).flatten();
        brokers.find_map(|broker| {
            let any: IpAddr =
                if broker.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind((any, 0)).ok()?;
            socket.connect(broker).ok()?;
            Some(socket.local_addr().ok()?.ip())
        })
    }

    /// The same brokers under another account.
    #[doc(hidden)]
    #[must_use]
    pub fn with_login(mut self, login: &str, password: &str) -> Self {
        for broker in &mut self.brokers {
            broker.uri.authority.userinfo.username = login.into();
            broker.uri.authority.userinfo.password = password.into();
            // Another mechanism might not look at the password.
            broker.uri.query.auth_mechanism = None;
        }
        self
    }
}

impl Broker {
    pub fn is_encrypted(&self) -> bool {
        self.uri.scheme == AMQPScheme::AMQPS
    }
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.socket.is_some() {
            return f.write_str(SOCKET_VARIABLE);
        }
        f.write_str(&self.brokers.iter().map(Broker::to_string).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {self}", self.namespace)
    }
}

impl Settings {
    /// All the settings for the cluster that [`Endpoint::find`] finds.
    pub fn find(amqp: Option<&str>) -> Result<Self, Error> {
        let mut found = Self { redis: variable("FAIRQ_REDIS"), ..Self::given(amqp, None) };
        found.fill_from(Self::of_user()?);
        let dev = Self::of_dev()?;
        if found.amqp.is_none() || found.amqp == dev.amqp {
            found.fill_from(dev);
        }
        Ok(found)
    }

    fn given(amqp: Option<&str>, namespace: Option<&str>) -> Self {
        Self {
            amqp: amqp.map(Into::into).or_else(|| variable("FAIRQ_AMQP")),
            namespace: namespace.map(Into::into).or_else(|| variable("FAIRQ_NAMESPACE")),
            ..Self::default()
        }
    }

    fn of_user() -> Result<Self, Error> {
        Self::read(&config_file(), variable(CONFIG_VARIABLE).is_some())
    }

    fn of_dev() -> Result<Self, Error> {
        if is_locked(&dev_file()) { Self::read(&dev_file(), false) } else { Ok(Self::default()) }
    }

    fn fill_from(&mut self, other: Self) {
        self.amqp = self.amqp.take().or(other.amqp);
        self.namespace = self.namespace.take().or(other.namespace);
        self.redis = self.redis.take().or(other.redis);
        self.management = self.management.take().or(other.management);
        self.public_amqp = self.public_amqp.take().or(other.public_amqp);
        self.files = self.files.take().or(other.files);
        self.secret_key = self.secret_key.take().or(other.secret_key);
    }

    fn read(path: &Path, must_exist: bool) -> Result<Self, Error> {
        let fault = |cause: String| Error::Settings(format!("{}: {cause}", path.display()));
        let bytes = match fs::read(path) {
            Err(error) if !must_exist && is_absent(&error) => return Ok(Self::default()),
            other => other.map_err(|error| fault(error.to_string()))?,
        };
        let text = text::unix_lines(&text::decode(&bytes).map_err(fault)?);
        // The parser's own display quotes the line, which may hold the password.
        toml::from_str(&text).map_err(|error| {
            let line = text::line_at(&text, error.span().map_or(0, |span| span.start));
            fault(format!("line {line}: {}", passwords::blanked(error.message())))
        })
    }
}

/// A task's `HOME` may be closed to it.
fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
        || (error.kind() == io::ErrorKind::PermissionDenied && variable(SOCKET_VARIABLE).is_some())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Splits at each comma that another URL follows, since a password may hold commas.
pub fn split_urls<'a>(urls: &'a str, scheme: &str) -> Vec<&'a str> {
    let starts_url = |rest: &str| {
        rest.trim_start()
            .split_once("://")
            .is_some_and(|(start, _)| start.starts_with(scheme) && !start.contains([',', '@']))
    };
    let mut start = 0;
    let mut found = Vec::new();
    for (at, _) in urls.match_indices(',').filter(|(at, _)| starts_url(&urls[at + 1..])) {
        found.push(urls[start..at].trim());
        start = at + 1;
    }
    found.push(urls[start..].trim());
    found
}

fn broker(url: &str) -> Result<Broker, Error> {
    // The parser's error may quote the URL, and so the password.
    let mut uri: AMQPUri = url.parse().map_err(|_| {
        Error::Settings(
            "the broker's URL is not of the form amqp://USER:PASSWORD@HOST:PORT/VHOST; \
             percent-encode any of / ? # @ in the password"
                .into(),
        )
    })?;
    // By the standard a trailing slash names the empty virtual host, which nobody means.
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    let query = url.split_once('?').map_or("", |(_, query)| query);
    let parameter = |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    let damaged = |_| Error::Settings("the cacert in the broker's URL is damaged; copy the whole URL again".into());
    let inline = parameter("cacert").map(|text| BASE64_URL_SAFE_NO_PAD.decode(text).map_err(damaged)).transpose()?;
    let file = parameter("cacertfile").map(|path| percent_decode_str(path).decode_utf8_lossy().into_owned().into());
    let broker = Broker { uri, authority: inline.map(Authority::Inline).or(file.map(Authority::File)) };
    if broker.authority.is_some() && !broker.is_encrypted() {
        return Err(Error::Settings(format!(
            "the URL of the broker at {broker} names a certificate, but amqp:// is not encrypted; write amqps://"
        )));
    }
    Ok(broker)
}

pub fn config_file() -> PathBuf {
    variable(CONFIG_VARIABLE).map_or_else(|| base_dir("XDG_CONFIG_HOME", ".config").join("config.toml"), Into::into)
}

/// `fairq dev` writes its [`Settings`] here, and keeps the file locked while it runs.
pub fn dev_file() -> PathBuf {
    state_dir().join("dev.toml")
}

/// Where fairq keeps state that was given no directory.
pub fn state_dir() -> PathBuf {
    base_dir("XDG_STATE_HOME", ".local/state")
}

fn base_dir(variable: &str, under_home: &str) -> PathBuf {
    let given = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    given.unwrap_or_else(|| env::home_dir().unwrap_or_else(|| "/".into()).join(under_home)).join("fairq")
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_brokers_are_split_but_a_password_is_not() {
        let endpoint = Endpoint::new("amqp://u:a,b@one:1/, amqps://u:a,b@two:2?cacertfile=/ca.pem", "x").unwrap();
        assert_eq!(format!("{endpoint:?}"), "x at one:1, two:2");
        assert_eq!(endpoint.brokers[0].uri.authority.userinfo.password, "a,b");
        assert_eq!(endpoint.brokers[0].uri.vhost, "/");
        assert_eq!(endpoint.brokers[1].authority, Some(Authority::File("/ca.pem".into())));
    }

    #[test]
    fn one_authority_serves_every_encrypted_broker_of_a_list() {
        let endpoint = Endpoint::new("amqp://a,amqps://b,amqps://c?heartbeat=9&cacertfile=%2Fmy%20ca%25", "x").unwrap();
        let authorities: Vec<_> = endpoint.brokers.into_iter().map(|broker| broker.authority).collect();
        let file = Some(Authority::File("/my ca%".into()));
        assert_eq!(authorities, [None, file.clone(), file]);
    }

    #[test]
    fn an_authority_that_cannot_be_used_is_refused() {
        for (url, cause) in [("amqp://a?cacertfile=/ca.pem", "write amqps://"), ("amqps://a?cacert=A", "is damaged")] {
            let error = Endpoint::new(url, "x").unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_local_address_is_our_end_of_the_route_to_the_broker() {
        let endpoint = Endpoint::new("amqp://127.0.0.2:5672", "x").unwrap();
        assert_eq!(endpoint.local_address(), Some(Ipv4Addr::LOCALHOST.into()));
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        let error = Endpoint::new("amqp://u:hunter2@host:port", "x").unwrap_err().to_string();
        assert!(error.contains("amqp://USER") && !error.contains("hunter2"), "{error}");
    }
}
