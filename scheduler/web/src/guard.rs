//! Keeps other web sites from using a visitor's browser against us.
//!
//! A site can make a browser send us requests, with the visitor's cookie, and can point a name of its
//! own at loopback to read the answers. It can't forge `Host`, `Origin` or `Sec-Fetch-Site`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use fairq_common::Refusal;

use crate::{App, api};

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];
const PROXY_HEADERS: [&str; 5] = ["forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"];

/// Where a request comes from, as far as can be told.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// The request came to a listener on loopback, and not by way of a proxy.
    Local,
    Remote,
}

pub async fn check(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let mut response = match check_origin(app.is_on_loopback, request.method(), request.headers()) {
        Ok(reach) => {
            request.extensions_mut().insert(reach);
            next.run(request).await
        }
        Err(cause) => api::refuse(&Refusal::new("forbidden", cause)),
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn check_origin(is_on_loopback: bool, method: &Method, headers: &HeaderMap) -> Result<Reach, &'static str> {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_local = is_on_loopback && !PROXY_HEADERS.iter().any(|name| headers.contains_key(*name));
    if is_local && !header("host").is_none_or(names_loopback) {
        return Err(
            "this server listens on loopback, and the Host header names another; a proxy must send X-Forwarded-For",
        );
    }
    let is_ours = match (header("sec-fetch-site"), header("origin")) {
        // Anyone may link to a page.
        (Some(_), None) if method == Method::GET && header("sec-fetch-dest") == Some("document") => true,
        (Some(site), _) => site == "same-origin" || site == "none",
        (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| Some(host) == header("host")),
        // Browsers name the origin of a form. Other programs have no need of a cookie.
        (None, None) => method.is_safe() || !headers.contains_key("cookie"),
    };
    match (is_ours, is_local) {
        (false, _) => Err("the request comes from another web site"),
        (true, true) => Ok(Reach::Local),
        (true, false) => Ok(Reach::Remote),
    }
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_loopback(method: Method, lines: &[&'static str]) -> Option<Reach> {
        let header = |line: &&'static str| line.split_once(": ").map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap()));
        check_origin(true, &method, &lines.iter().filter_map(header).collect()).ok()
    }

    #[test]
    fn only_a_loopback_name_without_a_proxy_is_local() {
        for host in ["host: localhost:1", "host: LOCALHOST", "host: 127.0.0.2:1", "host: [::1]:1"] {
            assert_eq!(on_loopback(Method::GET, &[host]), Some(Reach::Local), "{host}");
            assert_eq!(on_loopback(Method::GET, &[host, "x-forwarded-for: 192.0.2.1"]), Some(Reach::Remote));
        }
        for host in ["host: other.example", "host: localhost.example", "host: 127.0.0.1.example:1", "host: "] {
            assert_eq!(on_loopback(Method::GET, &[host]), None, "{host}");
        }
        assert_eq!(check_origin(false, &Method::GET, &HeaderMap::new()), Ok(Reach::Remote));
    }

    #[test]
    fn another_site_may_link_to_a_page_and_nothing_else() {
        let may =
            |method, lines: &[&'static str]| on_loopback(method, &[lines, &["host: localhost:1"]].concat()).is_some();
        assert!(may(Method::GET, &["sec-fetch-site: cross-site", "sec-fetch-dest: document"]));
        assert!(!may(Method::POST, &["sec-fetch-site: cross-site", "sec-fetch-dest: document"]));
        assert!(!may(Method::GET, &["sec-fetch-site: cross-site", "sec-fetch-dest: script"]));
        assert!(!may(Method::POST, &["sec-fetch-site: same-site", "origin: http://localhost:2"]));
        assert!(!may(Method::POST, &["origin: http://localhost:2"]));
        assert!(!may(Method::POST, &["origin: null"]));
        assert!(!may(Method::POST, &["cookie: a=b"]));
        assert!(may(Method::POST, &["cookie: a=b", "origin: http://localhost:1"]));
        assert!(may(Method::POST, &["cookie: a=b", "sec-fetch-site: same-origin"]));
        assert!(may(Method::POST, &[]));
    }
}
