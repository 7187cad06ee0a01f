//! Terminals, stdin, ports, `cp`, ssh and `FAIRQ_SOCKET`.

mod access;
mod containers;
mod copying;
mod outages;
mod ports;
mod screen;
mod ssh;
mod stdin;
mod task_socket;
mod terminals;

pub use self::screen::Screen;
use crate::harness::*;
use crate::surprises::assert_has;

/// Runs a line for bash, in which `fairq` is this cluster's.
fn line<'a>(cluster: &'a Cluster, line: &str) -> Launch<'a> {
    cluster.program("bash").args(["-o", "pipefail", "-c", line]).env("PATH", path_with_fairq(cluster))
}

fn path_with_fairq(cluster: &Cluster) -> String {
    format!("{}:/usr/bin:/bin", cluster.fairq().parent().unwrap().display())
}

/// Submits a job that runs until it is stopped, and waits for its start.
fn running(cluster: &Cluster, fields: Value) -> u64 {
    let id = cluster.submit(crate::scheduling::with(json!({"command": "exec sleep 600"}), fields));
    cluster.wait_for_state(id, "running");
    id
}

/// A server that sends back what it gets, at the port `web`.
pub fn echo_server() -> Value {
    json!({"command": ["python3", source("tests/e2e/stand_ins/echo_server.py")], "ports": "web"})
}

/// Starts `fairq forward`, and gives it with its address.
pub fn forward(cluster: &Cluster, id: u64, port: &str) -> (Daemon, String) {
    let forward = cluster.cli(&["forward", &id.to_string(), &format!("0:{port}")]).spawn();
    let address = forward.wait_for_stdout("\n").trim().replace("http://", "");
    (forward, address)
}
