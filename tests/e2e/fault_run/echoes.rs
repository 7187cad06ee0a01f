//! Bytes go through a forwarded port and come back all through a fault run. None may be lost or doubled.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::STUCK;
use crate::harness::*;
use crate::scheduling::with;
use crate::store::noise;
use crate::streams::forward;

const PIECE: usize = 200_000;
/// It keeps the streams from taking the cores.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Echoes {
    pub job: u64,
    address: String,
}

impl Echoes {
    /// Call it before the first fault. `server` is a job that sends back what it gets at its port `web`.
    pub fn start(cluster: &Cluster, server: Value) -> Self {
        let job = cluster.submit(with(server, json!({"cpus": 0.001, "max_lost": 100})));
        cluster.wait_for_state(job, "running");
        Self { job, address: forward(cluster, job, "web").1 }
    }

    /// A connection may break only with the server's attempt. It ends the server, and says what it has seen.
    pub fn run_until(&self, cluster: &Cluster, is_over: &AtomicBool) -> String {
        let (mut pieces, mut breaks) = (0, 0);
        let attempt = || {
            cluster.status(self.job)["tasks"][0]["attempts"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["state"] == "failed")
                .count()
        };
        while !is_over.load(Ordering::Relaxed) {
            let (before, first, connection) = (attempt(), pieces, TcpStream::connect(&self.address).unwrap());
            connection.set_read_timeout(Some(2 * STUCK)).unwrap();
            while !is_over.load(Ordering::Relaxed) {
                thread::sleep(PAUSE);
                let (sent, mut back) = (noise(pieces, PIECE), vec![0; PIECE]);
                if let Err(error) = (&connection).write_all(&sent).and_then(|()| (&connection).read_exact(&mut back)) {
                    // The server of a new attempt may not be listening yet.
                    if pieces > first {
                        eventually_within(STUCK, &format!("a lost attempt explains {error}"), attempt, |now| {
                            *now > before
                        });
                        breaks += 1;
                    }
                    break;
                }
                assert!(back == sent, "piece {pieces} came back changed");
                pieces += 1;
            }
        }
        assert!(pieces > 0, "nothing came back");
        cluster.cancel(self.job);
        format!(
            "{} MB came back whole through a stream, which broke {breaks} times with its task",
            pieces as usize * PIECE / 1_000_000
        )
    }
}
