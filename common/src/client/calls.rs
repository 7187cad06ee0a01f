//! Typed calls: the operation decides the type of the answer.

use serde::de::DeserializeOwned;

use super::{Client, encode, read, unreadable};
use crate::Error;
use crate::api::{Operation, Raw};

#[doc(hidden)]
impl Client {
    pub async fn call<O: Operation>(&self, request: &O) -> Result<O::Answer, Error> {
        read(&self.relay(O::DESCRIPTION, &encode(request)?).await?)
    }

    /// Like [`Client::call`], for a caller who passes the answer on as it came.
    pub async fn call_raw<O: Operation>(&self, request: &O) -> Result<Raw<O::Answer>, Error> {
        read(&self.relay(O::DESCRIPTION, &encode(request)?).await?)
    }
}

impl<T: DeserializeOwned> Raw<T> {
    /// Like [`Raw::parse`], with the client's error.
    pub fn read(&self) -> Result<T, Error> {
        self.parse().map_err(unreadable)
    }
}
