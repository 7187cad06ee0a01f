//! The examples, run as their comments say, on a cluster that requires identity and with no more than a client's
//! role. `scripts/test-examples` installs what the ignored ones need, and runs them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::harness::*;
use crate::identity::Site;
use crate::scheduling::all_end;

/// The Python in which scripts/install-tools puts pika, or else the usual one.
pub fn python(cluster: &Cluster) -> Launch<'_> {
    let own = std::env::home_dir().unwrap_or_default().join(".local/share/fairq/tools/bin/python");
    let python = if own.exists() { own } else { PathBuf::from("python3") };
    cluster.program(python).env("PYTHONDONTWRITEBYTECODE", "1")
}

/// Each example, with the test that runs it.
const TESTS: [(&str, fn()); 12] = [
    ("Client.java", the_java_client_gets_a_gpu_jobs_output_and_exit_code),
    ("allreduce.py", torchrun_starts_on_two_workers_without_flags),
    ("amqp_publish.sh", the_clients_functions_and_the_external_scheduler_work),
    ("checkpoint.py", training_that_is_requeued_at_its_limit_ends_with_the_same_weights),
    ("client.rs", the_clients_functions_and_the_external_scheduler_work),
    ("external_scheduler.py", the_clients_functions_and_the_external_scheduler_work),
    ("live_pi.py", the_clients_functions_and_the_external_scheduler_work),
    ("mpi_hello.sh", mpirun_starts_its_remote_ranks_through_exec),
    ("pika_client.py", the_clients_functions_and_the_external_scheduler_work),
    ("pika_files.py", a_plain_client_uploads_and_downloads),
    ("warm_function.py", the_clients_functions_and_the_external_scheduler_work),
    ("worker.rs", the_clients_functions_and_the_external_scheduler_work),
];

#[test]
fn no_example_lacks_a_test() {
    let files = std::fs::read_dir(source("examples")).unwrap().flatten().filter(|entry| entry.path().is_file());
    let names = BTreeSet::from_iter(files.map(|entry| entry.file_name().into_string().unwrap()));
    assert_eq!(names, BTreeSet::from(TESTS.map(|(name, _)| name.to_owned())));
}

#[test]
fn the_clients_functions_and_the_external_scheduler_work() {
    let site = Site::start();
    let (cluster, ana) = (&site.cluster, site.url("ana"));
    let function = format!("sentiment=python3 {}", source("examples/warm_function.py").display());
    let flags = ["--fake-gpus", "3x24GiB", "--function", &function];
    cluster.worker("w2").binary(&example("worker")).args(flags).env("FAIRQ_AMQP", site.url("w2")).start();
    three_kinds_of_client_each_get_a_gpu_jobs_output_and_exit_code(&site);

    let output =
        python(cluster).args([source("examples/live_pi.py")]).args(["0.001"]).env("FAIRQ_AMQP", &ana).run().success();
    let last: Vec<&str> = output.trim_end().lines().last().unwrap().split(' ').collect();
    let (pi, error): (f64, f64) = (last[2].parse().unwrap(), last[4].parse().unwrap());
    assert!(output.lines().count() > 10 && error <= 0.001 && (pi - std::f64::consts::PI).abs() < 0.01, "{output}");
    all_end(cluster, &[4], "cancelled");

    assert_eq!(site.cli("ana", &["run", "--function", "sentiment", "--input", "happy"]).success(), "2\n");
    assert!(
        site.cli("ana", &["run", "--function", "count_primes", "--grid", "below=100"]).success().ends_with("\n25\n")
    );
    python(cluster)
        .args([source("examples/external_scheduler.py")])
        .args(["outside"])
        .env("FAIRQ_AMQP", site.url("ops"))
        .spawn();
    site.cli("ana", &["run", "--queue", "outside", "--", "true"]).success();

    let robust = python(cluster).args([source("tests/e2e/stand_ins/robust_client.py")]).env("FAIRQ_AMQP", &ana).run();
    assert_eq!(robust.json()["job"]["user"], site.login("ana"));
}

#[test]
fn a_plain_client_uploads_and_downloads() {
    let site = Site::start();
    let (cluster, bytes) = (&site.cluster, crate::store::noise(1, 2_500_000));
    let files = [cluster.write("large", &bytes), cluster.write("small", "text")];
    let client = python(cluster).args([source("examples/pika_files.py")]).args(["mkdir out; cp large small out"]);
    assert_eq!(client.args(files).env("FAIRQ_AMQP", site.url("ana")).run().success(), "out/large\nout/small\n");
    assert!(std::fs::read(cluster.path("out/large")).unwrap() == bytes && cluster.read("out/small") == "text");
}

fn three_kinds_of_client_each_get_a_gpu_jobs_output_and_exit_code(site: &Site) {
    let cluster = &site.cluster;
    // Each holds its card until all three run.
    let go = cluster.path("go");
    let command = format!("echo card=$FAIRQ_GPU_UUIDS; until [ -e {} ]; do sleep 0.05; done; exit 3", go.display());
    let job = json!({"command": command, "gpus": 1, "reply": "finished"}).to_string();
    let clients = [
        cluster.program(source("examples/amqp_publish.sh")).args([job]),
        python(cluster).args([source("examples/pika_client.py")]).args([&command]),
        cluster.program(example("client")).args([&command]),
    ];
    let clients = clients.map(|client| client.env("FAIRQ_AMQP", site.url("ana")).spawn());
    let running = || cluster.list(json!({"op": "jobs", "state": "running", "user": site.login("ana")})).len();
    eventually("all three run", running, |count| *count == 3);
    cluster.write("go", "");

    let [shell, pika, rust] = clients.map(|client| client.finish());
    assert_eq!([shell.code, pika.code, rust.code], [3, 3, 3]);
    let shell = shell.json()["job"]["tasks"][0]["stdout_tail"].as_str().unwrap().to_owned();
    let cards = cluster.worker_view("w2")["gpus"].take();
    let cards = cards.as_array().unwrap().iter().map(|card| format!("card={}\n", card["uuid"].as_str().unwrap()));
    assert_eq!(BTreeSet::from([shell, pika.stdout, rust.stdout]), cards.collect());
}

#[test]
fn the_shell_client_needs_no_http_where_no_identity_is_required() {
    let cluster = Cluster::start();
    let shell = cluster
        .program(source("examples/amqp_publish.sh"))
        .args([r#"{"command": "exit 3", "reply": "finished"}"#])
        .run();
    assert_eq!((shell.code, &shell.json()["job"]["user"]), (3, &json!("anonymous")));
}

/// Its second worker has a card.
fn site_of_two() -> Site {
    let site = Site::start();
    site.cluster
        .worker("w2")
        .args(["--fake-gpus", "1x24GiB", "--address", "127.0.0.2"])
        .env("FAIRQ_AMQP", site.url("w2"))
        .start();
    site
}

#[test]
#[ignore = "needs a JDK, and Debian's librabbitmq-client-java and libgoogle-gson-java"]
fn the_java_client_gets_a_gpu_jobs_output_and_exit_code() {
    let site = site_of_two();
    let jars = ["amqp-client", "gson", "slf4j-api", "slf4j-nop"].map(|name| format!("/usr/share/java/{name}.jar"));
    let java = site.cluster.program("java").args(["-cp", &jars.join(":")]).args([source("examples/Client.java")]);
    let output = java
        .args(["echo \"$FAIRQ_GPU_UUIDS\"; echo 'a <warning>' >&2; exit 3"])
        .env("FAIRQ_AMQP", site.url("ana"))
        .run();
    let card = format!("{}\n", site.cluster.worker_view("w2")["gpus"][0]["uuid"].as_str().unwrap());
    assert_eq!((output.code, output.stdout, output.stderr.as_str()), (3, card, "a <warning>\n"));
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn mpirun_starts_its_remote_ranks_through_exec() {
    let (site, script) = (site_of_two(), source("examples/mpi_hello.sh"));
    let path = format!("PATH={}:{}", site.cluster.fairq().parent().unwrap().display(), std::env::var("PATH").unwrap());
    let variables = [&path, "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"];
    let mut arguments = vec!["run", "--nodes", "2", "--cpus", "2", "--script", script.to_str().unwrap()];
    arguments.extend(variables.into_iter().flat_map(|variable| ["-e", variable]));
    let text = site.cli("ana", &arguments).success();
    let on = |worker: &str| text.lines().filter(|line| line.ends_with(&format!("of 4 on {worker}"))).count();
    assert_eq!((on("w1"), on("w2")), (2, 2), "{text}");
    assert_eq!(site.cluster.status(1)["tasks"][2]["exec"], true);
}

#[test]
#[ignore = "needs PyTorch's torchrun"]
fn torchrun_starts_on_two_workers_without_flags() {
    let script = source("examples/allreduce.py");
    let text = site_of_two().cli("ana", &["run", "--nodes", "2", "--", "torchrun", script.to_str().unwrap()]).success();
    for rank in 0..2 {
        assert!(text.contains(&format!("[{rank}] rank {rank} of 2: the sum is 3\n")), "{text}");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn training_that_is_requeued_at_its_limit_ends_with_the_same_weights() {
    let (site, script) = (Site::start(), source("examples/checkpoint.py"));
    let torchrun = site.cluster.program("sh").args(["-c", "command -v torchrun"]).run().success();
    let python = PathBuf::from(torchrun.trim()).with_file_name("python");
    let train = |state: &str, flags: &[&str]| {
        let command = ["--", python.to_str().unwrap(), script.to_str().unwrap(), state, "20000"];
        let id = site.cli("ana", &[&["submit"], flags, &command].concat()).success().trim().parse().unwrap();
        let status = || site.cluster.status(id);
        let job = eventually_within(10 * DEADLINE, "it ends", status, |job| !job["finished_at"].is_null());
        assert_eq!(job["state"], "succeeded", "{job}");
        (site.cluster.stdout(id), job)
    };
    let (whole, job) = train("whole.pt", &[]);
    let time = |field: &str| job[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_millisecond();
    // The warning comes after a third of the time that the whole run took.
    let third = (time("finished_at") - time("started_at")) / 3;
    let (limit, warning) = (format!("{}ms", 2 * third), format!("USR1@{third}ms"));
    let (in_parts, job) =
        train("parts.pt", &["--time-limit", &limit, "--signal", &warning, "--on-time-limit", "requeue"]);
    assert!(whole.len() == 65 && in_parts == whole && job["tasks"][0]["attempt"].as_u64() >= Some(3), "{whole} {job}");
    let first = site.cluster.logs(json!({"job": job["id"], "attempt": 1, "stream": "stderr"}));
    assert!(String::from_utf8_lossy(&first).contains("saved at step"));
}
