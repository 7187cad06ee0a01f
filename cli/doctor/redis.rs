//! Whether Redis would keep the jobs.

use fairq_common::endpoint::{DEFAULT_NAMESPACE, Settings};
use fairq_scheduler::store::{Address, Finding, Store};

use super::{Check, Topic};
use crate::Globals;

const REDIS: Topic = Topic("redis");

pub async fn check(globals: &Globals) -> Vec<Check> {
    let Some(url) = Settings::find(globals.amqp.as_deref()).ok().and_then(|settings| settings.redis) else {
        return vec![REDIS.skipped("only schedulers reach it; run this with their FAIRQ_REDIS or config file")];
    };
    let address = match Address::parse(&url) {
        Ok(address) => address,
        Err(error) => {
            return vec![REDIS.failed(format!("{error:#}"), "mend FAIRQ_REDIS, or `redis` in the config file")];
        }
    };
    let check = |Finding { is_fatal, problem, remedy }| match is_fatal {
        true => REDIS.failed(format!("{address} {problem}"), remedy),
        false => REDIS.warning(format!("{address} {problem}"), remedy),
    };
    // The findings are about the server, whatever the namespace.
    match Store::new(&address, DEFAULT_NAMESPACE).findings().await {
        Ok(findings) if findings.is_empty() => vec![REDIS.ok(format!("{address} logs its writes, and evicts nothing"))],
        Ok(findings) => findings.into_iter().map(check).collect(),
        Err(error) => {
            vec![REDIS.failed(format!("{address}: {error}"), "check that it runs, and its address and password")]
        }
    }
}
