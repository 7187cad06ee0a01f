//! `[channels.NAME]`: where notifications go.

use serde::{Deserialize, Serialize};

use super::{Duration, Names, Text};
use crate::json::is_default;

/// What a channel's `on` may name.
pub const WORKER_LOST: &str = "worker_lost";
pub const GPU_WITHDRAWN: &str = "gpu_withdrawn";
pub const BUDGET: &str = "budget";

/// Both kinds of URL are secrets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Channel {
    #[serde(skip_serializing_if = "is_default")]
    pub webhook: Option<Text>,
    #[serde(skip_serializing_if = "is_default")]
    pub smtp: Option<Text>,
    #[serde(skip_serializing_if = "is_default")]
    pub from: Option<Text>,
    #[serde(skip_serializing_if = "is_default")]
    pub to: Names,
    /// The users and user groups whose jobs may name it. Anyone, if empty.
    #[serde(skip_serializing_if = "is_default")]
    pub users: Names,
    /// What it is told of the cluster itself.
    #[serde(skip_serializing_if = "is_default")]
    pub on: Names,
    /// The least time between two messages.
    #[serde(skip_serializing_if = "is_default")]
    pub interval: Option<Duration>,
}

impl Channel {
    pub fn interval_ms(&self) -> u64 {
        self.interval.map_or(60_000, |time| time.0)
    }

    /// Gives the field at fault and the cause, which quotes no URL.
    pub(super) fn check(&self) -> Result<(), (&'static str, String)> {
        let has_scheme = |Text(url): &Text, schemes: [&str; 2]| {
            url.split_once("://").is_some_and(|(scheme, rest)| schemes.contains(&scheme) && !rest.is_empty())
                && url.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let is_address = |text: &String| {
            text.split_once('@').is_some_and(|(own, host)| !own.is_empty() && !host.is_empty() && !host.contains('@'))
        };
        let (field, cause) = match (&self.webhook, &self.smtp) {
            (None, None) => ("webhook", "is missing; give it, or smtp with from and to"),
            (Some(_), Some(_)) => ("smtp", "and webhook exclude one another; make a channel for each"),
            (Some(url), _) if !has_scheme(url, ["http", "https"]) => {
                ("webhook", "is not a URL such as https://chat.example/hooks/x")
            }
            (Some(_), _) if self.from.is_some() || !self.to.0.is_empty() => ("webhook", "takes neither from nor to"),
            (_, Some(url)) if !has_scheme(url, ["smtp", "smtps"]) => {
                ("smtp", "is not a URL such as smtps://login:password@mail.example")
            }
            (_, Some(_)) if !self.from.as_ref().is_some_and(|from| is_address(&from.0)) => {
                ("from", "must be a mail address")
            }
            (_, Some(_)) if self.to.0.is_empty() || !self.to.0.iter().all(is_address) => {
                ("to", "must be mail addresses, each in quotes of its own")
            }
            _ if self.interval_ms() < 1000 => ("interval", "must be at least 1s"),
            _ => match self.on.0.iter().find(|word| ![WORKER_LOST, GPU_WITHDRAWN, BUDGET].contains(&word.as_str())) {
                Some(word) => {
                    return Err(("on", format!("{word:?} is not {WORKER_LOST}, {GPU_WITHDRAWN} or {BUDGET}")));
                }
                None => return Ok(()),
            },
        };
        Err((field, cause.into()))
    }
}
