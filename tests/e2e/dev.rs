//! `fairq dev`. The cluster of the harness only lends it a home and cleans up after it.

use std::fs;
use std::time::Duration;

use crate::harness::*;

/// RabbitMQ alone can take a minute to start on a crowded machine.
const BROKER_START: Duration = Duration::from_secs(240);

/// A command that knows of no broker but what it finds.
fn fairq<'a>(cluster: &'a Cluster, arguments: &[&str]) -> Launch<'a> {
    cluster.cli(arguments).without_env("FAIRQ_AMQP").without_env("FAIRQ_NAMESPACE")
}

fn start(cluster: &Cluster, flags: &[&str]) -> Daemon {
    once_ready(fairq(cluster, &["dev", "--dir", "dev"]).args(flags).spawn())
}

pub fn once_ready(dev: Daemon) -> Daemon {
    let is_settled = || !dev.is_running() || dev.stdout().contains("Ctrl-C");
    eventually_within(BROKER_START, "it is ready or has failed", is_settled, |done| *done);
    assert!(dev.is_running());
    dev
}

/// The process of this cluster whose command line holds `text`.
fn part(cluster: &Cluster, text: &str) -> u32 {
    let line = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default().replace('\0', " ");
    let find = || cluster.processes().into_iter().find(|pid| line(pid).contains(text));
    eventually(&format!("{text} runs"), find, Option::is_some).unwrap()
}

#[test]
fn dev_is_found_runs_jobs_stops_everything_and_keeps_its_data() {
    let cluster = Cluster::new();
    let dev = start(&cluster, &["--workers", "2", "--fake-gpus", "1x8GiB,1x16GiB", "--label", "a=b c"]);
    let summary = fairq(&cluster, &["summary", "--json"]).run().json();
    assert_eq!((&summary["workers"]["ready"], &summary["gpus"]["fake"]), (&json!(2), &json!(4)));
    let first = ["run", "--key", "first", "--gpus", "2", "--label", "a=b c", "echo", "hello"];
    assert_eq!(fairq(&cluster, &first).run().success(), "hello\n");
    assert!(fairq(&cluster, &["dev", "--dir", "dev"]).run().failure().contains("another fairq dev"));

    let password = cluster.read("dev/rabbitmq/password");
    assert!(cluster.read("dev/env").contains(&password) && !(dev.stdout() + &dev.log()).contains(&password));

    let printed = dev.stdout().split_whitespace().find(|word| word.contains("/login?")).unwrap().to_owned();
    for link in [printed, cluster.read("dev/dashboard")] {
        let (url, path) = link.trim().split_at(link.find("/login").unwrap());
        let http = crate::web::Http::at(url);
        http.with("cookie", http.get(path).expect(303).cookie()).get("/submit").expect(200);
        http.get(&path.replace("token=", "token=1")).expect(401);
    }

    let long = "echo $FAIRQ_ATTEMPT >> attempts; [ $FAIRQ_ATTEMPT = 2 ] || { setsid sleep 600 & sleep 600; }";
    fairq(&cluster, &["submit", "--key", "long", "-c", long]).run().success();
    eventually("the task runs", || cluster.read("attempts"), |attempts| attempts == "1\n");
    dev.signal(Signal::INT);
    dev.finish().success();
    assert_eq!(cluster.processes(), [0u32; 0]);
    assert!(fairq(&cluster, &["jobs"]).run().failure().contains("no broker is set"));

    start(&cluster, &["--workers", "2"]);
    assert_eq!(fairq(&cluster, &["logs", "first"]).run().success(), "hello\n");
    fairq(&cluster, &["wait", "long"]).run().success();
    assert_eq!(cluster.read("attempts"), "1\n2\n");
}

#[test]
fn dev_restarts_its_parts_and_leaves_no_server_when_it_is_killed() {
    let cluster = Cluster::new();
    let dev = start(&cluster, &[]);
    let run = fairq(&cluster, &["run", "-c", "echo up; until [ -e go ]; do sleep 0.05; done; echo down"]).spawn();
    run.wait_for_stdout("up");
    wait_until_queues_are_stored(&cluster.path("dev/rabbitmq"));
    let names = ["beam.smp", "-server 127.0.0.1:", "fairq scheduler", "fairq worker"];
    for pid in names.map(|name| part(&cluster, name)) {
        cluster.program("sh").args(["-c", &format!("kill -s KILL {pid}")]).run().success();
    }
    cluster.write("go", "");
    eventually_within(BROKER_START, "run ends", || run.is_running(), |runs| !*runs);
    assert_eq!(run.finish().success(), "up\ndown\n");

    let parts = names.map(|name| part(&cluster, name));
    let epmd = part(&cluster, "epmd");
    dev.kill();
    eventually("its parts are gone", || (parts.map(is_alive), is_alive(epmd)), |alive| *alive == ([false; 4], false));
}

#[test]
fn a_second_ctrl_c_kills_a_task_that_ignores_the_first() {
    let cluster = Cluster::new();
    let dev = start(&cluster, &[]);
    fairq(&cluster, &["submit", "--grace", "1h", "-c", "trap '' TERM; echo up > up; sleep 600"]).run().success();
    eventually("the task runs", || cluster.read("up"), |text| !text.is_empty());

    dev.signal(Signal::INT);
    dev.wait_for_log("stopping");
    dev.signal(Signal::INT);

    dev.finish().success();
    assert_eq!(cluster.processes(), [0u32; 0]);
}

#[test]
fn dev_says_what_keeps_it_from_starting() {
    let cluster = Cluster::new();
    let bare = fairq(&cluster, &["dev"]).env("FAIRQ_SERVICES_PATH", cluster.path("")).run().failure();
    assert!(bare.contains("rabbitmq-server is not installed"), "{bare}");
    assert!(fairq(&cluster, &["dev", "--fake-gpus", "2x24"]).run().failure().contains("has no unit"));

    cluster.write("bad.toml", "half_life = '0s'\n");
    let bad = fairq(&cluster, &["dev", "--config", "bad.toml"]).run().failure();
    assert!(bad.starts_with("fairq: bad.toml: line 1: half_life"), "{bad}");
    assert_eq!(cluster.processes(), [0u32; 0]);
}

#[test]
fn one_person_is_one_user_and_opening_the_cluster_keeps_what_was_applied() {
    let cluster = Cluster::new();
    let dev = start(&cluster, &["--no-thread-limits"]);
    assert_eq!(fairq(&cluster, &["run", "-c", "echo ${OMP_NUM_THREADS-none}"]).run().success(), "none\n");
    let publish = r#". dev/env; amqp-publish --url "$FAIRQ_AMQP" -e fairq -r submit -b '{"command": "true"}'"#;
    cluster.program("sh").args(["-c", publish]).run().success();
    let link = cluster.read("dev/dashboard");
    let http = crate::web::Http::at(&link[..link.find("/login").unwrap()])
        .as_user("fairq", &cluster.read("dev/rabbitmq/password"));
    http.post("/api/v1/jobs", json!({"command": "true"})).expect(201);
    eventually(
        "all three are mine",
        || fairq(&cluster, &["jobs", "--mine", "--ids"]).run().success(),
        |ids| ids == "3\n2\n1\n",
    );

    cluster.write("applied.toml", "users.bo.max_gpus = 2\n[queues.fast]\nrank = 1");
    fairq(&cluster, &["config", "apply", "applied.toml"]).run().success();
    dev.signal(Signal::INT);
    dev.finish().success();
    start(&cluster, &["--listen", &format!("127.0.0.1:{}", crate::accounts::free_port())]);
    let config = fairq(&cluster, &["config", "show", "--json"]).run().json()["config"].take();
    assert_eq!(
        [&config["require_identity"], &config["users"]["bo"]["max_gpus"], &config["queues"]["fast"]["rank"]],
        [&json!(true), &json!(2), &json!(1)]
    );
}
