use std::fmt;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Json;

/// A `T` that is still the JSON text it came as, so it can be passed on with the fields that only a
/// newer scheduler knows.
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub struct Raw<T> {
    json: Json,
    #[serde(skip)]
    kind: PhantomData<fn() -> T>,
}

impl<T> Raw<T> {
    pub fn of(value: &T) -> Self
    where
        T: Serialize,
    {
        Self { json: Json::of(value), kind: PhantomData }
    }

    pub fn text(&self) -> &str {
        self.json.text()
    }

    pub fn parse(&self) -> serde_json::Result<T>
    where
        T: DeserializeOwned,
    {
        self.json.parse()
    }
}

impl<T> fmt::Debug for Raw<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.json.fmt(f)
    }
}
