//! The file store, and the secrets. Most tests have a project in the folder `app`.

mod checkpoints;
mod cleaning;
mod collecting;
mod containers;
mod outages;
mod rights;
mod s3;
mod safety;
mod secrets;
mod snapshots;

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use fairq_common::files::{Digest, Op, Reply, Request};
use fairq_common::{Endpoint, FileChannel, Refusal};

use crate::harness::*;

/// A job with this flag waits for [`let_start`].
const LATER: &str = "--cpus=99";

fn let_start(cluster: &Cluster, id: u64) {
    cluster.request(json!({"op": "update", "job": id, "cpus": 1}));
}

/// Runs a shell line in `app`, which it makes if need be.
#[track_caller]
pub fn shell(cluster: &Cluster, line: &str) -> String {
    fs::create_dir_all(cluster.path("app")).unwrap();
    cluster.program("sh").args(["-ec", line]).current_dir(cluster.path("app")).run().success()
}

/// `fairq`, in `app`.
pub fn in_app<'a>(cluster: &'a Cluster, arguments: &[&str]) -> Launch<'a> {
    fs::create_dir_all(cluster.path("app")).unwrap();
    cluster.cli(arguments).current_dir(cluster.path("app"))
}

/// Submits a job with a snapshot of `app`.
#[track_caller]
pub fn submit_app(cluster: &Cluster, arguments: &[&str]) -> u64 {
    in_app(cluster, &["submit", "--upload", "."]).args(arguments).run().success().trim().parse().unwrap()
}

/// Bytes that no two blobs share.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// What `store` says of the user as whom the CLI runs.
fn usage(cluster: &Cluster, field: &str) -> u64 {
    cluster.run(&["files", "--json"]).json()[field].as_u64().unwrap()
}

#[track_caller]
fn succeeds(cluster: &Cluster, id: u64) -> Value {
    let job = cluster.wait(id);
    assert_eq!(job["state"], "succeeded", "{job}");
    job
}

/// The message of a job that must fail with this code.
#[track_caller]
fn fails(cluster: &Cluster, id: u64, code: &str) -> String {
    let job = cluster.wait(id);
    assert!(job["state"] == "failed" && job["tasks"][0]["reason"]["code"] == code, "wanted {code}: {job}");
    job["tasks"][0]["reason"]["message"].as_str().unwrap().into()
}

fn ask(endpoint: &Endpoint, user: &str, op: Op, bytes: &[u8]) -> Result<Reply, Refusal> {
    block_on(async {
        let channel = FileChannel::of_client(endpoint, DEADLINE, |_| ());
        let answer = channel.ask(&Request::new(op, Some(user.into())), bytes).await;
        channel.close().await;
        answer
    })
}

/// Stores a blob of `ana`'s.
fn put(cluster: &Cluster, bytes: impl AsRef<[u8]>) -> Digest {
    ask(&cluster.endpoint(), "ana", Op::Put { digest: None }, bytes.as_ref()).unwrap().digest.unwrap()
}

fn blob_path(cluster: &Cluster, user: &str, bytes: &[u8]) -> PathBuf {
    let folder = cluster.store_dir().join(&cluster.namespace).join(BASE64_URL_SAFE_NO_PAD.encode(user));
    folder.join("blobs").join(Digest::of(bytes).to_string())
}

/// The files below a folder.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let below = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_in(&entry.path()),
        Ok(kind) if kind.is_file() => vec![entry.path()],
        _ => Vec::new(),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().flat_map(below).collect()
}
