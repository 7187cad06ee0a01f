//! `ports` and `forward`.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use super::*;
use crate::store::noise;

pub fn serving(cluster: &Cluster) -> u64 {
    let id = running(cluster, echo_server());
    eventually("it listens", || cluster.stdout(id), |said| said == "listening\n");
    id
}

/// Sends the bytes and their end, and gives all that comes back.
pub fn exchange(address: &str, bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let (connection, mut back) = (TcpStream::connect(address)?, Vec::new());
    connection.set_read_timeout(Some(DEADLINE))?;
    thread::scope(|scope| {
        scope.spawn(|| (&connection).write_all(bytes).and_then(|()| connection.shutdown(Shutdown::Write)));
        (&connection).read_to_end(&mut back)
    })?;
    Ok(back)
}

#[test]
fn no_two_tasks_on_a_host_get_the_same_port_even_on_two_workers() {
    let cluster = Cluster::start();
    cluster.worker("w2").start();
    let names = Vec::from_iter((0..16).map(|number| format!("p-{number}")));
    let command = "echo $FAIRQ_PORT_P_15; exec sleep 600";
    let id = cluster.submit(json!({"command": command, "ports": names, "array": "1-16", "cpus": 0.5}));
    let job = cluster.wait_until(id, "runs all", |job| {
        job["counts"]["running"] == 16 && job["tasks"].as_array().unwrap().iter().all(|task| task["ports"].is_object())
    });
    let tasks = job["tasks"].as_array().unwrap();
    let ports = BTreeSet::from_iter(
        tasks.iter().flat_map(|task| task["ports"].as_object().unwrap().values()).map(Value::as_u64),
    );
    assert_eq!(ports.len(), 256);
    let first = format!("{}\n", tasks[0]["ports"]["p-15"]);
    eventually("it knows its port", || cluster.stdout(id), |said| *said == first);
    assert_eq!(cluster.run(&["exec", "1", "--task", "1", "--", "printenv", "FAIRQ_PORT_P_15"]).success(), first);
    assert_has(&cluster.run(&["run", "--port", "8888", "--", "true"]).failure(), "fairq chooses the number");
    assert_has(&cluster.run(&["run", "--port", "a-b,A_b", "--", "true"]).failure(), "the same variable");
}

#[test]
fn forward_carries_more_connections_than_may_be_open_and_ends_with_the_job() {
    let cluster = Cluster::start();
    let id = serving(&cluster);
    assert_has(&cluster.run(&["status", "1"]).success(), "web 3");
    let (forward, address) = forward(&cluster, id, "web");
    thread::scope(|scope| {
        for seed in 0..400 {
            let (address, bytes) = (&address, noise(seed, if seed == 0 { 10 << 20 } else { 5000 }));
            scope.spawn(move || assert!(exchange(address, &bytes).unwrap() == bytes, "{seed}"));
        }
    });
    assert_has(&cluster.run(&["forward", "1", "other"]).failure(), "it has web");
    assert_has(&cluster.run(&["forward", "1", "0:example.org:80"]).failure(), "has no port");
    let unused = running(&cluster, json!({"ports": "web"}));
    let (refused, nowhere) = super::forward(&cluster, unused, "web");
    assert_eq!(exchange(&nowhere, b"").unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    refused.wait_for_log("nothing answers at the task's port");
    cluster.cancel(id);
    assert_has(&forward.finish().stderr, "cancelled");
}

#[test]
fn a_reader_that_stalls_holds_back_only_its_own_stream_and_no_queue_grows() {
    let cluster = Cluster::start();
    let (_forward, address) = forward(&cluster, serving(&cluster), "web");
    let stalled = [(); 8].map(|()| TcpStream::connect(&address).unwrap());
    for mut connection in &stalled {
        connection.write_all(b"flood").and_then(|()| connection.read_exact(&mut [0])).unwrap();
    }
    let bytes = noise(1, 20 << 20);
    assert!(exchange(&address, &bytes).unwrap() == bytes);
    let queues = cluster.broker().rabbitmqctl(&["list_queues", "--silent", "name", "message_bytes"]);
    let own = queues.lines().filter(|line| line.starts_with(&cluster.namespace));
    let held = Vec::from_iter(own.filter_map(|line| line.split('\t').nth(1)?.parse::<u64>().ok()));
    assert!(held.len() > 5 && held.iter().sum::<u64>() < 1 << 20, "{queues}");
    (&stalled[0]).read_exact(&mut vec![0; 30 << 20]).unwrap();
}
