//! Bounds on what visitors may hold at once, so that one of them can't use up what all share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use fairq_common::{Refusal, limits, units};
use futures_util::{Stream, StreamExt};
use tokio::time::timeout;

use crate::lock;

/// Every connection may hold a body of this size.
const SMALL_BODY_BYTES: u64 = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Bounds {
    /// Live streams, downloads and waits. They leave a fifth of the connections to other calls.
    pub long_calls: Quota,
    /// Each holds a few blobs, and a manifest.
    pub downloads: Quota,
    large_bodies: Quota,
}

/// A number of places, of which one account may hold only some. Visitors without a login count as one.
pub struct Quota {
    what: &'static str,
    for_one: usize,
    for_all: usize,
    held: Arc<Mutex<HashMap<Option<String>, usize>>>,
}

/// One place of a quota, which is given back when it is dropped.
pub struct Place {
    holder: Option<String>,
    held: Arc<Mutex<HashMap<Option<String>, usize>>>,
}

impl Bounds {
    pub fn new() -> Self {
        Self {
            long_calls: Quota::new("live streams and waits", 200, 400),
            downloads: Quota::new("downloads of files", 16, 48),
            large_bodies: Quota::new("calls with a body above 64KiB", 8, 32),
        }
    }

    /// Reads a request's whole body. Keep the place for as long as the bytes.
    pub async fn read_body(&self, login: Option<&str>, request: Request) -> Result<(Bytes, Option<Place>), Refusal> {
        let may_be_large = request.body().size_hint().upper().is_none_or(|bytes| bytes > SMALL_BODY_BYTES);
        let place = may_be_large.then(|| self.large_bodies.take(login)).transpose()?;
        let body = match timeout(BODY_TIMEOUT, Bytes::from_request(request, &())).await {
            Ok(Ok(body)) => body,
            Ok(Err(fault)) if fault.status() == StatusCode::PAYLOAD_TOO_LARGE => {
                let limit = units::size(limits::MESSAGE_BYTES as u64);
                return Err(Refusal::new("too_large", format!("the message is over the limit of {limit}")));
            }
            Ok(Err(fault)) => return Err(Refusal::new("invalid_request", fault.body_text())),
            Err(_) => return Err(Refusal::new("invalid_request", "the body did not arrive within a minute")),
        };
        let place = place.filter(|_| body.len() as u64 > SMALL_BODY_BYTES);
        Ok((body, place))
    }

    /// Gives back the request with its body already read, for a handler that takes a form.
    pub async fn buffer(&self, login: Option<&str>, request: Request) -> Result<(Request, Option<Place>), Refusal> {
        let (parts, body) = request.into_parts();
        let (body, place) = self.read_body(login, Request::from_parts(parts.clone(), body)).await?;
        Ok((Request::from_parts(parts, body.into()), place))
    }
}

impl Quota {
    fn new(what: &'static str, for_one: usize, for_all: usize) -> Self {
        Self { what, for_one, for_all, held: Arc::default() }
    }

    pub fn take(&self, login: Option<&str>) -> Result<Place, Refusal> {
        let busy = |whose: &str, most: usize| {
            Refusal::new("busy", format!("{whose} {most} {} open, which is the limit; send it again later", self.what))
        };
        let (holder, mut held) = (login.map(String::from), lock(&self.held));
        if held.get(&holder).is_some_and(|own| *own >= self.for_one) {
            let whose = if login.is_some() { "your account has" } else { "visitors without a login have" };
            return Err(busy(whose, self.for_one));
        }
        if held.values().sum::<usize>() >= self.for_all {
            return Err(busy("this scheduler has", self.for_all));
        }
        *held.entry(holder.clone()).or_default() += 1;
        Ok(Place { holder, held: self.held.clone() })
    }
}

impl Place {
    /// Holds the place until the stream is dropped.
    pub fn held_by<S: Stream>(self, stream: S) -> impl Stream<Item = S::Item> {
        stream.inspect(move |_| _ = &self)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut held = lock(&self.held);
        match held.get_mut(&self.holder) {
            Some(own) if *own > 1 => *own -= 1,
            _ => _ = held.remove(&self.holder),
        }
    }
}

#[test]
fn a_quota_bounds_each_account_and_all_together_and_forgets_those_who_left() {
    let quota = Quota::new("things", 2, 3);
    let refusal = |login| quota.take(login).err().unwrap().message;
    let mut places = vec![quota.take(Some("ana")).unwrap(), quota.take(Some("ana")).unwrap()];
    assert!(refusal(Some("ana")).starts_with("your account has 2 things"));
    places.push(quota.take(None).unwrap());
    assert!(refusal(Some("bo")).starts_with("this scheduler has 3 things"));
    places.clear();
    assert!(lock(&quota.held).is_empty());
}
