//! Which broker and namespace a program talks to.

use std::fs::{File, TryLockError};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io};

use lapin::uri::AMQPUri;
use serde::{Deserialize, Serialize};

use crate::{Error, text};

pub const DEFAULT_NAMESPACE: &str = "fairq";

/// The address of a cluster. Printing it never shows a password.
#[derive(Clone)]
pub struct Endpoint {
    pub(crate) brokers: Vec<Broker>,
    namespace: String,
}

#[derive(Clone)]
pub(crate) struct Broker {
    pub uri: AMQPUri,
    /// The `cacertfile` of the URL's query.
    pub ca_file: Option<PathBuf>,
}

/// The user's config file, and the file by which `fairq dev` is found.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub amqp: Option<String>,
    pub namespace: Option<String>,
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
                text::excerpt(namespace)
            )));
        }
        let brokers = split_urls(amqp, "amqp").into_iter().map(broker).collect::<Result<_, _>>()?;
        Ok(Self { brokers, namespace: namespace.into() })
    }

    /// Takes what is not given from `FAIRQ_AMQP` and `FAIRQ_NAMESPACE`, else from the user's config
    /// file, else from a running `fairq dev`.
    pub fn find(amqp: Option<&str>, namespace: Option<&str>) -> Result<Self, Error> {
        let variable = |name| env::var(name).ok().filter(|value: &String| !value.is_empty());
        let mut found = Settings {
            amqp: amqp.map(Into::into).or_else(|| variable("FAIRQ_AMQP")),
            namespace: namespace.map(Into::into).or_else(|| variable("FAIRQ_NAMESPACE")),
        };
        if found.amqp.is_none() || found.namespace.is_none() {
            found.fill_from(&config_file())?;
        }
        if found.amqp.is_none() && is_locked(&dev_file()) {
            found.fill_from(&dev_file())?;
        }
        let amqp = found.amqp.ok_or_else(|| {
            Error::Settings(format!(
                "no broker is set: start one with `fairq dev`, or name yours with --amqp, FAIRQ_AMQP or `amqp` in {}",
                config_file().display()
            ))
        })?;
        Self::new(&amqp, found.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE))
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The broker account's name.
    #[doc(hidden)]
    pub fn login(&self) -> &str {
        &self.brokers[0].uri.authority.userinfo.username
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
        }
        self
    }
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.brokers.iter().map(Broker::to_string).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {self}", self.namespace)
    }
}

impl Settings {
    fn fill_from(&mut self, path: &Path) -> Result<(), Error> {
        let fault = |cause: String| Error::Settings(format!("{}: {cause}", path.display()));
        let bytes = match fs::read(path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(());
            }
            other => other.map_err(|error| fault(error.to_string()))?,
        };
        let text = text::unix_lines(&text::decode(&bytes).map_err(fault)?);
        // The parser's own display quotes the line, which may hold the password.
        let file: Self = toml::from_str(&text).map_err(|error| {
            let line = text::line_at(&text, error.span().map_or(0, |span| span.start));
            fault(format!("line {line}: {}", error.message()))
        })?;
        self.amqp = self.amqp.take().or(file.amqp);
        self.namespace = self.namespace.take().or(file.namespace);
        Ok(())
    }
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
    let query = url.rsplit_once('?').map_or("", |(_, query)| query);
    let ca_file = query.split('&').find_map(|pair| pair.strip_prefix("cacertfile="));
    Ok(Broker { uri, ca_file: ca_file.map(|path| path.replace("%2F", "/").replace("%20", " ").into()) })
}

pub fn config_file() -> PathBuf {
    base_dir("XDG_CONFIG_HOME", ".config").join("config.toml")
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
        assert_eq!(endpoint.brokers[1].ca_file, Some("/ca.pem".into()));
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
