//! Streams to tasks in containers.

use super::ssh::{SSH, configure};
use super::terminals::acts_as_a_terminal;
use super::*;
use crate::containers_engine::Rig;
use crate::store::noise;

const PROGRAMS: [&str; 8] = ["bash", "stty", "tar", "mktemp", "dirname", "mv", "rm", "nc"];

#[test]
#[ignore = "needs a Docker engine"]
fn a_container_has_a_terminal_and_so_has_an_exec_task_in_it() {
    let rig = Rig::with_programs(&PROGRAMS);
    rig.worker("w1").start();
    let mut screen = Screen::open(&rig, &format!("exec fairq shell --image {}", rig.engine.image));
    acts_as_a_terminal(&mut screen);
    screen.press("sleep 600 & echo $! > pid; echo noted-$((1+1))\r").expect("noted-2");
    let mut beside = Screen::open(&rig, "exec fairq exec 1 --pty");
    acts_as_a_terminal(&mut beside);
    assert_eq!(beside.press("echo is-$(cat /proc/$(cat pid)/comm); exit 6\r").expect("is-sleep").finish(), 6);
    assert_eq!(screen.press("exit 7\r").finish(), 7);

    let mut screen = Screen::open(&rig, &format!("exec fairq shell --image {}", rig.engine.image));
    screen.press("echo up-$((1+1))\r").expect("up-2");
    rig.cancel(2);
    screen.finish();
    assert!(rig.wait(2)["tasks"][0]["exit_code"] != 137, "the shell had to be killed");
    rig.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a Docker engine"]
fn stdin_ports_copies_ssh_and_the_socket_reach_into_a_container() {
    let rig = Rig::with_programs(&PROGRAMS);
    rig.worker("w1").start();
    for bytes in [noise(1, 5 << 20), b"short".into(), Vec::new()] {
        let output = rig.cli(&["run", "--image", &rig.engine.image, "--stdin", "--", "cat"]).stdin(&bytes).run();
        assert!(
            output.code == 0 && output.stdout_bytes == bytes,
            "{} of {}: {}",
            output.stdout_bytes.len(),
            bytes.len(),
            output.stderr
        );
    }
    let command = "while :; do echo inside | nc -Nl 127.0.0.1 $FAIRQ_PORT_WEB; done";
    let id = running(&rig, rig.job(json!({"command": command, "ports": "web", "cwd": "/app", "user": "ana"})));
    let (_forward, address) = forward(&rig, id, "web");
    eventually(
        "its own loopback answers",
        || super::ports::exchange(&address, b"").ok(),
        |back| back.as_deref() == Some(b"inside\n"),
    );

    configure(&rig);
    rig.write("model", noise(2, 2 << 20));
    std::fs::copy(rig.fairq(), rig.path("fairq")).unwrap();
    let inner = format!("{} submit --cpus 99 -- true", rig.path("fairq").display());
    let commands = format!(
        "set -e; fairq cp model {id}:/app; fairq cp {id}:model back; cmp model back; {SSH} {id}.fairq 'echo /app/*; {inner}'"
    );
    assert_eq!(line(&rig, &commands).run().success(), format!("/app/model\n{}\n", id + 1));
    assert_eq!(rig.status(id + 1)["user"], "ana");
}

#[test]
#[ignore = "needs a Docker engine"]
fn work_in_a_container_keeps_its_terminal() {
    let rig = Rig::new();
    rig.request(json!({"op": "apply_config", "text": "[queues.default]\nmax_shell_idle = '3s'"}));
    rig.worker("w1").start();
    let busy = running(&rig, rig.job(json!({"command": "while :; do :; done", "pty": true})));
    let idle = running(&rig, rig.job(json!({"command": "sleep 600", "pty": true})));
    assert_eq!(rig.wait(idle)["reason"]["code"], "shell_idle");
    assert_eq!(rig.status(busy)["state"], "running");
}
