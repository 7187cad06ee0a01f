//! A standby with another store, or another key, would fail jobs after a takeover. So each says what it has, and the
//! leader passes on the differences to `fairq doctor`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fairq_common::amqp::{FILES_KEY, Link, Names};
use fairq_common::files::{Digest, Op, Request, Standby};
use fairq_common::text;

use crate::handle::lock;
use crate::term::Site;

const ANNOUNCE_EVERY: Duration = Duration::from_secs(2);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(7);
const MOST: usize = 16;

#[derive(Default)]
pub struct Standbys(Mutex<BTreeMap<String, (Instant, Standby)>>);

/// Never returns.
pub async fn announce(site: &Site, link: &Link) {
    let exchange = Names::new(site.endpoint.namespace()).reports;
    loop {
        tokio::time::sleep(ANNOUNCE_EVERY).await;
        let store = match &site.objects {
            Some(objects) => objects.name_now().await.ok().flatten(),
            None => None,
        };
        let standby =
            Standby { name: site.name.clone(), store, key: site.secret_key.as_ref().map(|key| key.fingerprint) };
        let _ = link
            .send(&exchange, FILES_KEY, &Request::new(Op::Standby(standby), None).write(&[]), link.properties())
            .await;
    }
}

impl Standbys {
    pub(super) fn note(&self, standby: Standby) {
        let mut all = lock(&self.0);
        all.retain(|_, (at, _)| at.elapsed() < FORGOTTEN_AFTER);
        if all.len() < MOST {
            all.insert(text::excerpt(&standby.name), (Instant::now(), standby));
        }
    }

    /// A sentence for each way in which a standby differs from this leader.
    pub fn differences(&self, store: &str, key: Option<Digest>) -> Vec<String> {
        let mut differences = Vec::new();
        for (name, (_, standby)) in lock(&self.0).iter().filter(|(_, (at, _))| at.elapsed() < FORGOTTEN_AFTER) {
            if standby.store.as_deref() != Some(store) {
                differences.push(format!(
                    "the standby {name} doesn't have the leader's files; give all schedulers one shared folder, or S3"
                ));
            }
            if standby.key != key {
                differences
                    .push(format!("the standby {name} doesn't have the leader's secret key; copy that file to it"));
            }
        }
        differences
    }
}
