//! Where a broker listens for TLS, and URLs with an account in them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use fairq_common::endpoint::split_urls;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::ServerName;

const TLS_PORT: u16 = 5671;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (host, port) = match (text.trim_matches(['[', ']']).parse::<IpAddr>(), text.rsplit_once(':')) {
            (Ok(ip), _) => (ip.to_string(), Some(TLS_PORT)),
            (_, Some((host, port))) => (host.trim_matches(['[', ']']).into(), port.parse().ok()),
            (_, None) => (text.into(), Some(TLS_PORT)),
        };
        if text.contains('/') || ServerName::try_from(host.as_str()).is_err() {
            return Err("write a host's name or address, such as head.example.org or 10.0.0.5:5671");
        }
        if host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
            return Err("it goes into the certificate, so give the name or address by which others reach this host");
        }
        Ok(Self { host, port: port.filter(|port| *port > 0).ok_or("the port is not a number from 1 to 65535")? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.parse() {
            Ok(ip) => SocketAddr::new(ip, self.port).fmt(f),
            Err(_) => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Puts an account into each URL of a list, in place of any that it has.
pub fn with_account(urls: &str, login: &str, password: &str) -> String {
    let [login, password] = [login, password].map(|text| utf8_percent_encode(text, RESERVED));
    let one = |url: &str| {
        let (scheme, rest) = url.split_once("://").unwrap_or(("amqp", url));
        let host_at = rest[..rest.find(['/', '?']).unwrap_or(rest.len())].rfind('@').map_or(0, |at| at + 1);
        format!("{scheme}://{login}:{password}@{}", &rest[host_at..])
    };
    split_urls(urls, "amqp").into_iter().map(one).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        let read = |text: &str| text.parse::<Address>().map(|address| address.to_string());
        for (text, address) in [
            ("head", "head:5671"),
            (" 10.0.0.5:7 ", "10.0.0.5:7"),
            ("fd00::1", "[fd00::1]:5671"),
            ("[::1]:7", "[::1]:7"),
        ] {
            assert_eq!(read(text).unwrap(), address);
        }
        for text in ["", "0.0.0.0", "[::]:7", "head:0", "head:x", "amqps://head", "a b"] {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_part_of_the_old_account_stays_in_a_url() {
        assert_eq!(
            with_account("amqps://admin:a,b@c@one/v@w, amqps://two:1?cacertfile=/a@b", "ana@lab", "pw"),
            "amqps://ana%40lab:pw@one/v@w,amqps://ana%40lab:pw@two:1?cacertfile=/a@b"
        );
    }
}
