use std::io::{Read, Write};
use std::net::TcpStream;

use super::Http;
use crate::harness::*;

fn start() -> (Cluster, Http) {
    let cluster = Cluster::new();
    let http = cluster.scheduler().args(["--http", "0"]).start().http();
    (cluster, http)
}

/// A connection that has sent these bytes, and stays open.
fn connect(http: &Http, sent: &str) -> TcpStream {
    let mut stream = TcpStream::connect(http.url.trim_start_matches("http://")).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(sent.as_bytes()).unwrap();
    stream
}

fn status_of(stream: &mut TcpStream) -> u16 {
    let mut start = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut start).unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

#[test]
fn one_visitors_live_streams_leave_room_for_others_and_for_short_calls() {
    let (cluster, http) = start();
    cluster.submit(json!({"command": "true"}));
    let paths = ["/live", "/jobs/1/follow"].into_iter().cycle().take(200);
    let open = |path: &str| connect(&http, &format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n"));
    let mut streams: Vec<_> = paths.map(open).collect();
    assert!(streams.iter_mut().all(|stream| status_of(stream) == 200));

    let wait = "/api/v1/jobs/1/wait?timeout=0";
    for path in ["/live", "/jobs/1/follow", "/jobs/1/output", "/api/v1/jobs/1/logs", wait] {
        assert!(http.get(path).expect(429).text.contains("200 live streams and waits"), "{path}");
    }
    http.get("/jobs/1").expect(200);
    http.as_owner(&cluster).get(wait).expect(202);
    streams.pop();
    eventually("a place is free", || http.get(wait).status, |status| *status == 202);
}

#[test]
fn a_connection_past_the_limit_is_refused_at_once() {
    let (_cluster, http) = start();
    let mut idle: Vec<_> = (0..500).map(|_| connect(&http, "")).collect();
    let refused = http.get("/api/v1/ping").expect(429);
    assert_eq!((refused.json()["error"]["code"].take(), refused.header("retry-after")), (json!("busy"), "2"));
    idle.pop();
    eventually("a place is free", || http.get("/api/v1/ping").status, |status| *status == 200);
}

#[test]
fn large_bodies_that_never_arrive_hold_up_only_their_sender() {
    let (cluster, http) = start();
    let head = "POST /login HTTP/1.1\r\nhost: localhost\r\ncontent-length: 4000000\r\nexpect: 100-continue\r\n\r\n";
    let mut stalled: Vec<_> = (0..8).map(|_| connect(&http, head)).collect();
    assert!(stalled.iter_mut().all(|stream| status_of(stream) == 100));
    assert_eq!(status_of(&mut connect(&http, head)), 429);

    let endpoint = cluster.endpoint();
    http.post("/login", format!("login={}&password={}", endpoint.login(), endpoint.password())).expect(303);
    http.as_owner(&cluster).post("/api/v1/jobs", json!({"command": "true", "input": "x".repeat(1 << 20)})).expect(201);
    stalled.pop();
    eventually("a place is free", || status_of(&mut connect(&http, head)), |status| *status == 100);
}
