//! OpenSSH's own `ssh` and `scp`, and `rsync`.

use super::*;
use crate::store::noise;
use crate::tasks::with_worker;

pub const SSH: &str = "ssh -F ssh_config";

pub fn configure(cluster: &Cluster) {
    cluster.write("ssh_config", cluster.run(&["ssh-config"]).success());
}

#[test]
fn ssh_lands_inside_the_job_and_ends_with_it() {
    let (cluster, _worker) = with_worker(&["--fake-gpus", "2x24GiB"]);
    configure(&cluster);
    let there = cluster.write("there/a", "").with_file_name("");
    let id = running(
        &cluster,
        json!({"gpus": 1, "cwd": there, "env": {"OWN": "value"}, "key": "Train", "user": cluster.login_name(), "memory": "200MiB"}),
    );
    let card = cluster.status(id)["tasks"][0]["gpus"][0].as_str().unwrap().to_owned();
    let output =
        line(&cluster, &format!("{SSH} Train.fairq 'echo $FAIRQ_GPU_UUIDS $OWN *; cat; echo oops >&2; exit 5'"))
            .stdin("in")
            .run();
    assert_eq!((output.code, output.stdout, output.stderr.as_str()), (5, format!("{card} value a\nin"), "oops\n"));
    assert_eq!(line(&cluster, &format!("echo 'echo $((6*7))' | {SSH} -T 1.fairq")).run().success(), "42\n");
    let greedy = format!("{SSH} 1.fairq \"python3 -c 'import time; held = b\\\"x\\\" * 10**9; time.sleep(600)'\"");
    assert_has(&line(&cluster, &greedy).run().failure(), "the session was stopped");
    assert_has(&line(&cluster, &format!("{SSH} 9.fairq true")).run().failure(), "no job 9");

    let left = line(&cluster, &format!("exec {SSH} 1.fairq 'echo $$; exec sleep 600'")).spawn();
    let pid: u32 = left.wait_for_stdout("\n").trim().parse().unwrap();
    left.kill();
    eventually("a session ends with its connection", || is_alive(pid), |is| !is);

    let mut screen = Screen::open(&cluster, &format!("exec {SSH} 1.fairq"));
    super::terminals::acts_as_a_terminal(&mut screen);
    cluster.cancel(id);
    assert_eq!(screen.finish(), 255);
}

#[test]
fn a_session_that_falls_behind_holds_up_neither_its_own_output_nor_another_session() {
    let cluster = Cluster::start();
    configure(&cluster);
    running(&cluster, json!({}));
    cluster.write("large", noise(1, 40 << 20));
    line(&cluster, &format!("{SSH} 1.fairq base64 < large | base64 -d | cmp - large")).run().success();

    let go = crate::tasks::until(&cluster, "go");
    let stalled = format!("{SSH} -MS shared 1.fairq \"{go}; cat\" < <(tee sent < large) | cmp - large");
    let stalled = line(&cluster, &stalled).spawn();
    eventually("all is sent", || cluster.path("sent").metadata().map_or(0, |it| it.len()), |sent| *sent == 40 << 20);
    assert_eq!(line(&cluster, &format!("{SSH} -S shared 1.fairq echo heard")).run().success(), "heard\n");
    cluster.write("go", "");
    stalled.finish().success();
}

#[test]
fn a_forwarded_connection_that_is_cut_is_reset_and_one_that_fails_says_why() {
    let cluster = Cluster::start();
    configure(&cluster);
    running(&cluster, json!({}));
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let forward = format!("exec {SSH} -W localhost:{} 1.fairq", listener.local_addr().unwrap().port());
    let mut screen = Screen::open(&cluster, &forward);
    listener.set_nonblocking(true).unwrap();
    let (mut server, _) = eventually("it connects", || listener.accept(), Result::is_ok).unwrap();
    server.set_read_timeout(Some(DEADLINE)).unwrap();
    screen.signal(Signal::KILL);
    let read = std::io::Read::read(&mut server, &mut [0]);
    assert_eq!(read.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    drop(listener);
    screen = Screen::open(&cluster, &forward);
    screen.expect("nothing answers at the task's port");
}

#[test]
fn scp_rsync_and_forwarded_ports_work_as_editors_need_them() {
    let cluster = Cluster::start();
    configure(&cluster);
    let there = cluster.write("there/a", "").with_file_name("");
    running(&cluster, json!({"cwd": there, "array": "3-4"}));
    cluster.write("tree/sub/large", noise(1, 8 << 20));
    let commands = format!(
        "set -e; scp -F ssh_config -qr tree 3@1.fairq:by-sftp; scp -F ssh_config -qO 3@1.fairq:by-sftp/sub/large back
        rsync -ae '{SSH}' tree/ 3@1.fairq:by-rsync; rsync -ae '{SSH}' 3@1.fairq:by-rsync/ again
        cmp back tree/sub/large; diff -r tree again"
    );
    line(&cluster, &commands).run().success();
    assert_has(&line(&cluster, &format!("{SSH} 1.fairq true")).run().failure(), "choose a task");

    let id = super::ports::serving(&cluster);
    let port = cluster.status(id)["tasks"][0]["ports"]["web"].take();
    let through =
        |host: &str| line(&cluster, &format!("{SSH} -W {host}:{port} {id}.fairq")).stdin(noise(2, 3 << 20)).run();
    assert!(through("localhost").stdout_bytes == noise(2, 3 << 20));
    assert_has(&through("127.0.0.2").failure(), "stdio forwarding failed");
    let idle = line(&cluster, &format!("exec {SSH} -v -N {id}.fairq")).spawn();
    idle.wait_for_log("Authenticated");
    cluster.cancel(id);
    assert_has(&idle.finish().stderr, "cancelled");
}
