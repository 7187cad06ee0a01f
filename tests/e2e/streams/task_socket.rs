//! `FAIRQ_SOCKET`.

use super::*;
use crate::identity::Site;
use crate::tasks::until;

/// A job whose shell line finds `fairq`.
fn job(cluster: &Cluster, command: &str) -> Value {
    json!({"command": command, "env": {"PATH": path_with_fairq(cluster)}, "cwd": cluster.path("")})
}

#[test]
fn a_task_acts_as_its_user_and_never_as_an_admin() {
    let site = Site::start();
    let (cluster, ops) = (&site.cluster, site.login("ops"));
    cluster.write("app/in", "uploaded\n");
    let others = site.cli("ana", &["submit", "--", "sleep", "600"]).success();
    let run =
        |command: &str| site.cli("ops", &["run", "-e", &format!("PATH={}", path_with_fairq(cluster)), "-c", command]);
    let commands =
        "set -e; fairq run --key inner -- echo inner; cd app; fairq run --upload --collect out -- cp in out; cat out
        echo piped | fairq run --stdin -- cat; fairq exec -- echo beside; fairq jobs --mine --ids | wc -l";
    assert_eq!(run(commands).success(), "inner\nuploaded\npiped\n[w1] beside\n4\n");
    assert_eq!(site.cli("ops", &["status", "inner", "--json"]).json()["job"]["user"], ops);
    for command in [
        "drain w1",
        &format!("cancel {others}"),
        &format!("exec {} --pty", others.trim()),
        "submit --user bo -- true",
        "config show",
    ] {
        assert_has(&run(&format!("fairq {command}")).failure(), "only admins");
    }
    assert_has(&run("fairq worker").failure(), "needs an account at the broker");
    assert_eq!(cluster.worker_view("w1")["state"], "ready");
}

#[test]
fn it_is_no_admin_without_identity_either_and_outlasts_the_daemon() {
    let (cluster, worker) = crate::tasks::with_worker(&[]);
    let child = format!("touch begun; {}; echo child", until(&cluster, "go"));
    let command = format!("fairq run -c \"{child}\"; fairq drain w1 2>&1");
    let id = cluster.submit(crate::scheduling::with(job(&cluster, &command), json!({"user": "ana"})));
    eventually("the child runs", || cluster.path("begun").exists(), |does| *does);
    worker.restart();
    cluster.write("go", "");
    cluster.wait(id);
    assert_has(&cluster.stdout(id), "child\nfairq: only admins may");
    assert_eq!(cluster.status(id + 1)["user"], "ana");
}

#[test]
fn it_serves_no_other_process_and_nobody_after_the_task() {
    let cluster = Cluster::start();
    let id = cluster
        .submit(job(&cluster, &format!("fairq jobs > /dev/null && echo $FAIRQ_SOCKET; {}", until(&cluster, "go"))));
    let socket = eventually("it has said where", || cluster.stdout(id), |said| said.ends_with('\n')).trim().to_owned();
    let stranger = || cluster.cli(&["jobs"]).without_env("FAIRQ_AMQP").env("FAIRQ_SOCKET", &socket).run().failure();
    assert_has(&stranger(), "serves only the processes of its own task");
    let neighbour = job(&cluster, &format!("FAIRQ_SOCKET={socket} fairq jobs"));
    let neighbour = cluster.wait(cluster.submit(neighbour));
    assert_has(&neighbour["tasks"][0]["stderr_tail"].to_string(), "serves only the processes of its own task");
    cluster.write("go", "");
    cluster.wait(id);
    assert_has(&stranger(), "FAIRQ_SOCKET");
}

#[test]
#[ignore = "needs root"]
fn it_is_of_no_use_to_another_account() {
    let (cluster, _worker) = crate::tasks::with_worker(&["--run-as", "daemon"]);
    let fairq = cluster.path("fairq");
    std::fs::copy(cluster.fairq(), &fairq).unwrap();
    let id = cluster
        .submit(json!({"command": format!("{} jobs > /dev/null && echo $FAIRQ_SOCKET; sleep 600", fairq.display())}));
    let socket = eventually("it has said where", || cluster.stdout(id), |said| said.ends_with('\n'));
    for account in ["nobody", "daemon"] {
        let other = cluster.program("setpriv").args(["--reuid", account]).args([&fairq]).args(["jobs"]);
        assert_has(&other.without_env("FAIRQ_AMQP").env("FAIRQ_SOCKET", socket.trim()).run().failure(), "serves only");
    }
}
