//! Joins the pages of a list.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use super::{Client, unreadable};
use crate::api::{Paged, Raw};
use crate::{Error, Json, limits};

/// The pages of a list, joined into one answer.
pub struct List<T> {
    pub items: Vec<Raw<T>>,
    /// The cursor at which the list goes on, if it does.
    pub next: Option<String>,
    /// How many requests it took.
    pub pages: usize,
    /// The field that holds the items.
    name: &'static str,
    /// The other fields of the last page, which may include some that only a newer scheduler knows.
    rest: BTreeMap<String, Json>,
}

#[doc(hidden)]
impl Client {
    /// Every item of a list.
    pub async fn all<O: Paged>(&self, request: O) -> Result<Vec<O::Item>, Error> {
        self.list(request, None).await?.read()
    }

    /// The first `most` items from the request's `cursor` on. Its `limit` bounds each page.
    pub async fn list<O: Paged>(&self, request: O, most: Option<u64>) -> Result<List<O::Item>, Error> {
        self.list_while(request, most, || true).await
    }

    /// Like [`Client::list`], but it asks for a further page only while `goes_on`.
    pub async fn list_while<O: Paged>(
        &self,
        mut request: O,
        most: Option<u64>,
        goes_on: impl Fn() -> bool,
    ) -> Result<List<O::Item>, Error> {
        let (name, page_size) = (O::DESCRIPTION.name, request.page().1.unwrap_or(limits::PAGE_ITEMS));
        let mut list = List { items: Vec::new(), next: None, pages: 0, name, rest: BTreeMap::new() };
        let room = |list: &List<O::Item>| most.unwrap_or(u64::MAX).saturating_sub(list.items.len() as u64);
        loop {
            *request.page().1 = Some(room(&list).min(page_size));
            list.add(self.request(&request).await?)?;
            if list.next.is_none() || room(&list) == 0 || !goes_on() {
                return Ok(list);
            }
            request.page().0.clone_from(&list.next);
        }
    }
}

impl<T: DeserializeOwned> List<T> {
    pub fn read(&self) -> Result<Vec<T>, Error> {
        self.items.iter().map(Raw::read).collect()
    }

    /// The answer that one page with all the items would have been.
    pub fn to_json(&self) -> Json {
        let mut answer = self.rest.clone();
        answer.insert(self.name.into(), Json::of(&self.items));
        Json::of(&answer)
    }

    fn add(&mut self, mut page: BTreeMap<String, Json>) -> Result<(), Error> {
        page.retain(|_, value| value.text() != "null");
        let items = page.remove(self.name).ok_or_else(|| unreadable(format_args!("it has no {}", self.name)))?;
        self.items.extend(items.parse::<Vec<_>>().map_err(unreadable)?);
        self.next = page.get("next").map(Json::parse).transpose().map_err(unreadable)?;
        self.rest = page;
        self.pages += 1;
        Ok(())
    }
}
