//! The client examples, run as their comments say.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::harness::*;

/// The Python in which scripts/install-tools puts pika, or else the usual one.
pub fn python(cluster: &Cluster) -> Launch<'_> {
    let own = std::env::home_dir().unwrap_or_default().join(".local/share/fairq/tools/bin/python");
    let python = if own.exists() { own } else { PathBuf::from("python3") };
    cluster.program(python).env("PYTHONDONTWRITEBYTECODE", "1")
}

#[test]
fn three_kinds_of_client_each_get_a_gpu_jobs_output_and_exit_code() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    for name in ["w1", "w2", "w3"] {
        cluster.worker(name).args(["--fake-gpus", "1x24GiB"]).start();
    }
    // Each holds its card until all three run.
    let go = cluster.path("go");
    let command = format!("echo card=$FAIRQ_GPU_UUIDS; until [ -e {} ]; do sleep 0.05; done; exit 3", go.display());
    let job = json!({"command": command, "gpus": 1, "reply": "finished"}).to_string();
    let clients = [
        cluster.program(source("examples/amqp_publish.sh")).args([job]).spawn(),
        python(&cluster).args([source("examples/pika_client.py")]).args([&command]).spawn(),
        cluster.program(example("client")).args([&command]).spawn(),
    ];
    let running = || cluster.list(json!({"op": "jobs", "state": "running"})).len();
    eventually("all three run", running, |count| *count == 3);
    cluster.write("go", "");

    let [shell, pika, rust] = clients.map(|client| client.finish());
    assert_eq!([shell.code, pika.code, rust.code], [3, 3, 3]);
    let shell = shell.json()["job"]["tasks"][0]["stdout_tail"].as_str().unwrap().to_owned();
    let workers = cluster.list(json!({"op": "workers"}));
    let cards = workers.iter().map(|worker| format!("card={}\n", worker["gpus"][0]["uuid"].as_str().unwrap()));
    assert_eq!(BTreeSet::from([shell, pika.stdout, rust.stdout]), cards.collect());
}

#[test]
fn an_endless_pi_job_is_folded_into_an_estimate_and_cancelled() {
    let cluster = Cluster::start();
    let output = python(&cluster).args([source("examples/live_pi.py")]).args(["0.001"]).run().success();

    let last: Vec<&str> = output.trim_end().lines().last().unwrap().split(' ').collect();
    let (pi, error): (f64, f64) = (last[2].parse().unwrap(), last[4].parse().unwrap());
    assert!(output.lines().count() > 10 && error <= 0.001 && (pi - std::f64::consts::PI).abs() < 0.01, "{output}");
    let id = cluster.list(json!({"op": "jobs"}))[0]["id"].as_u64().unwrap();
    assert_eq!(cluster.wait(id)["state"], "cancelled");
}

#[test]
#[ignore = "needs a JDK, and Debian's librabbitmq-client-java and libgoogle-gson-java"]
fn the_java_client_gets_a_gpu_jobs_output_and_exit_code() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.worker("w1").args(["--fake-gpus", "1x24GiB"]).start();
    let jars = ["amqp-client", "gson", "slf4j-api", "slf4j-nop"].map(|name| format!("/usr/share/java/{name}.jar"));
    let java = cluster.program("java").args(["-cp", &jars.join(":")]).args([source("examples/Client.java")]);
    let output = java.args(["echo \"$FAIRQ_GPU_UUIDS\"; echo 'a <warning>' >&2; exit 3"]).run();
    let card = format!("{}\n", cluster.worker_view("w1")["gpus"][0]["uuid"].as_str().unwrap());
    assert_eq!((output.code, output.stdout, output.stderr.as_str()), (3, card, "a <warning>\n"));
}
