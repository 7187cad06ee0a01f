//! Redis behind Sentinels and behind TLS.

use fairq_services::{Kind, Server};

use crate::harness::*;
use crate::witness::*;

const PASSWORD: &str = "a-password-for-all";

pub fn redis_server(cluster: &Cluster, name: &str, config: &str) -> Server {
    cluster.write(format!("{name}/password"), PASSWORD);
    let config = format!("masterauth {PASSWORD}\nrepl-diskless-sync-delay 0\n{config}");
    Server::new(Kind::Redis, &cluster.path(name), &config).unwrap()
}

pub fn ask<T: redis::FromRedisValue>(url: &str, words: &[&str]) -> redis::RedisResult<T> {
    redis::cmd(words[0]).arg(&words[1..]).query(&mut redis::Client::open(url)?.get_connection()?)
}

/// A primary, its replica and a Sentinel.
struct Trio {
    primary: Server,
    replica: Server,
    sentinel_url: String,
    url: String,
}

impl Trio {
    /// Only a Sentinel that is `hasty` starts a failover by itself within a test's time.
    fn start(cluster: &Cluster, is_hasty: bool) -> Self {
        let mut primary = redis_server(cluster, "primary", "");
        let mut replica = redis_server(cluster, "replica", &format!("replicaof 127.0.0.1 {}", primary.port()));
        primary.start().unwrap();
        replica.start().unwrap();
        let link = || ask::<String>(&replica.url(), &["INFO", "replication"]).unwrap();
        eventually("the replica is in step", link, |info| info.contains("master_link_status:up"));

        let port = redis_server(cluster, "sentinel", "").port();
        let config = format!(
            "bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main {PASSWORD}\n\
             sentinel down-after-milliseconds main {}\n",
            primary.port(),
            if is_hasty { 3000 } else { 600_000 }
        );
        let run = r#"exec "$(command -v redis-server || command -v valkey-server)" "$0" --sentinel"#;
        let file = cluster.write("sentinel/sentinel.conf", config);
        cluster.program("/bin/sh").args(["-c", run]).args([file]).env("PATH", fairq_services::search_path()).spawn();
        let sentinel_url = format!("redis://127.0.0.1:{port}");
        let replicas = || ask::<Vec<Vec<String>>>(&sentinel_url, &["SENTINEL", "REPLICAS", "main"]).unwrap_or_default();
        let is_usable = |facts: &Vec<String>| facts.windows(2).any(|pair| pair == ["master-link-status", "ok"]);
        eventually("the Sentinel knows the replica", replicas, |replicas| replicas.iter().any(is_usable));
        Self { primary, replica, sentinel_url, url: format!("redis+sentinel://:{PASSWORD}@127.0.0.1:{port}/main") }
    }
}

#[test]
fn a_failover_keeps_running_work_skips_ids_and_ends_old_cursors() {
    let cluster = Cluster::new();
    let mut trio = Trio::start(&cluster, true);
    let scheduler = cluster.scheduler().env("FAIRQ_REDIS", &trio.url).start();
    cluster.worker("w1").start();
    assert_eq!(start_gated(&cluster, "before"), 1);
    let seq = cluster.request(json!({"op": "snapshot"}))["seq"].take();

    trio.primary.kill();
    let id = start_gated(&cluster, "after");
    // The leader may have stored this one before it noticed. Its own memory then vouched for the id.
    scheduler.wait_for_log("skip forward");
    let later = cluster.submit(json!({"function": "echo"}));
    assert!(later > 1_000_000 && later > id, "{id}, then {later}");
    assert_eq!(cluster.try_request(json!({"op": "events", "after": seq}))["error"]["code"], "gone");
    let seq = cluster.request(json!({"op": "snapshot"}))["seq"].take();
    ["before", "after"].into_iter().for_each(|name| succeeds_once(&cluster, name));
    assert_eq!(cluster.request(json!({"op": "events", "after": seq}))["events"][0]["seq"], seq.as_u64().unwrap() + 1);

    scheduler.restart();
    assert_eq!(cluster.submit(json!({"function": "echo"})), later + 1, "the same primary is no new generation");
    assert!(!scheduler.log().contains(PASSWORD));
}

#[test]
fn nothing_that_was_accepted_is_lost_to_a_failover_while_the_old_primary_still_takes_writes() {
    let cluster = Cluster::new();
    let trio = Trio::start(&cluster, false);
    let scheduler = cluster.scheduler().env("FAIRQ_REDIS", &trio.url).start();
    let mut accepted = Vec::new();
    let mut submit_one = || {
        let key = format!("job-{}", accepted.len());
        accepted.push((cluster.submit(json!({"command": "true", "key": key})), key));
        scheduler.log().contains("skip forward")
    };
    submit_one();
    ask::<()>(&trio.sentinel_url, &["SENTINEL", "FAILOVER", "main"]).unwrap();
    eventually("the scheduler has moved", submit_one, |has_moved| *has_moved);
    for (id, key) in accepted {
        assert_eq!(cluster.status(id)["key"], key);
    }
}

#[test]
fn work_goes_on_without_a_replica_while_the_sentinels_stand_by_the_primary() {
    let cluster = Cluster::new();
    let mut trio = Trio::start(&cluster, false);
    let scheduler = cluster.scheduler().env("FAIRQ_REDIS", &trio.url).start();
    assert_eq!(cluster.submit(json!({"command": "true"})), 1);
    trio.replica.signal(Signal::STOP);
    assert_eq!(cluster.submit(json!({"command": "true"})), 2);
    assert!(scheduler.log().contains("on the primary alone"), "it was accepted without waiting for the replica");
}

/// An authority's certificate, then a server's and its key.
fn certificates(name: &str) -> [String; 3] {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, name);
    let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let server = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    [authority.pem(), server.pem(), key.serialize_pem()]
}

#[test]
fn redis_is_reached_over_tls_only_with_its_own_authority() {
    let cluster = Cluster::new();
    let [[authority, certificate, key], [other, ..]] = &["ours", "another"].map(certificates);
    let port = redis_server(&cluster, "spare", "").port();
    let config = format!(
        "tls-port {port}\ntls-auth-clients no\ntls-cert-file {}\ntls-key-file {}",
        cluster.write("server.pem", certificate).display(),
        cluster.write("server.key", key).display()
    );
    let mut server = redis_server(&cluster, "redis", &config);
    server.start().unwrap();
    let scheduler = |authority: &str| {
        let file = cluster.write("ca.pem", authority);
        cluster
            .scheduler()
            .env("FAIRQ_REDIS", format!("rediss://:{PASSWORD}@127.0.0.1:{port}?cacertfile={}", file.display()))
    };

    let doubter = scheduler(other).spawn();
    assert!(!doubter.wait_for_log("UnknownIssuer").contains(PASSWORD));
    doubter.kill();

    scheduler(authority).start();
    cluster.worker("w1").start();
    assert_eq!(cluster.wait(cluster.submit(json!({"command": "true"})))["state"], "succeeded");
    assert!(ask::<bool>(&server.url(), &["EXISTS", &format!("{}:jobs", cluster.namespace)]).unwrap());
}
