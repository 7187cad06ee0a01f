//! Lists that come in pages.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use fairq_common::{Json, limits};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::output::{note, print_json};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Limit {
    /// Most to list
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// List them all
    #[arg(long, short, conflicts_with = "limit")]
    all: bool,
}

impl Limit {
    pub fn or(&self, default: u64) -> Option<u64> {
        (!self.all).then(|| self.limit.unwrap_or(default))
    }
}

/// The pages of a list, joined into one answer.
pub struct List {
    op: String,
    items: Vec<Json>,
    /// The other fields of the last page.
    rest: BTreeMap<String, Json>,
}

impl List {
    pub async fn fetch(session: &Session<'_>, mut request: Value, limit: Option<u64>) -> Result<Self> {
        let op = request["op"].as_str().context("a request needs an op")?.to_owned();
        let mut items: Vec<Json> = Vec::new();
        let room = |items: &[Json]| limit.unwrap_or(u64::MAX).saturating_sub(items.len() as u64);
        loop {
            request["limit"] = json!(room(&items).min(limits::PAGE_ITEMS));
            let mut rest: BTreeMap<String, Json> = session.ask(&request).await?;
            items.extend(rest.remove(&op).with_context(|| format!("the answer has no {op}"))?.parse::<Vec<_>>()?);
            rest.retain(|_, value| value.text() != "null");
            match rest.get("next") {
                Some(next) if room(&items) > 0 => request["cursor"] = next.parse()?,
                _ => return Ok(Self { op, items, rest }),
            }
        }
    }

    pub fn items<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        Ok(self.items.iter().map(Json::parse).collect::<Result<_, _>>()?)
    }

    pub fn show<T: DeserializeOwned>(
        mut self,
        session: &Session,
        for_people: impl FnOnce(Vec<T>) -> Result<()>,
    ) -> Result<()> {
        if session.wants_json() {
            self.rest.insert(self.op.clone(), Json::of(&self.items));
            print_json(&self.rest)?;
        } else {
            for_people(self.items()?)?;
        }
        if self.rest.contains_key("next") {
            note(format_args!("the list stops at {}; use --limit or --all for more", self.items.len()));
        }
        Ok(())
    }
}
