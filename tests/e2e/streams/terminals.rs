//! `shell`, `run --pty`, `exec --pty` and `attach`.

use super::*;
use crate::scheduling::without_workers;
use crate::tasks::{until, with_worker};

/// What any terminal must do, whose shell has `stty`, `sleep` and job control.
#[track_caller]
pub fn acts_as_a_terminal(screen: &mut Screen) {
    screen.press("until [ \"$(stty size)\" = '30 100' ]; do sleep 0.05; done; echo $TERM-$((1+1))\r").expect("xterm-2");
    screen
        .resize(132, 43)
        .press("until [ \"$(stty size)\" = '43 132' ]; do sleep 0.05; done; echo wide-$((1+1))\r")
        .expect("wide-2");
    screen.press("sh -c 'echo begun-$((1+1)); exec sleep 600'\r").expect("begun-2").press("\x1a").expect("Stopped");
    screen
        .press("kill -9 %1; sh -c 'echo again-$((1+1)); exec sleep 600'\r")
        .expect("again-2")
        .press("\x03")
        .expect("^C");
    screen.press("echo code-$?\r").expect("code-130");
    // Docker's own keys, and bytes that its library would take for a header.
    screen
        .press("stty raw -echo; echo raw-$((1+1)); head -c 3; stty sane\r")
        .expect("raw-2")
        .press("\x01\x10\x11")
        .expect("\x01\x10\x11");
}

#[test]
fn a_shell_says_why_it_waits_and_then_feels_like_ssh() {
    let (cluster, _scheduler) = without_workers("");
    let mut screen = Screen::open(&cluster, "exec fairq shell --gpus 1");
    screen.expect("job 1 waits: ");
    cluster.worker("w1").args(["--fake-gpus", "1x24GiB"]).start();
    screen.press("echo card-${FAIRQ_GPU_UUIDS:+booked} $(tty | cut -c1-8)\r").expect("card-booked /dev/pts");
    acts_as_a_terminal(&mut screen);
    cluster.write("full.py", "import curses\n@curses.wrapper\ndef main(screen):\n  while screen.addstr(5, 5, f'size{screen.getmaxyx()}') or screen.getkey() != 'q': screen.clear()");
    screen
        .press("python3 full.py\r")
        .expect("size(43, 132)")
        .resize(90, 20)
        .expect("size(20, 90)")
        .press("q")
        .expect("\x1b[?1049l");
    assert_eq!(screen.press("exit 7\r").finish(), 7);
    assert_eq!(cluster.status(1)["name"], "shell");
    assert_has(&cluster.stdout(1), "card-booked");
}

#[test]
fn a_short_command_loses_no_output_and_a_pipe_serves_as_the_keyboard() {
    let cluster = Cluster::start();
    let output = cluster.run(&["run", "--pty", "-c", "test -t 0 && seq 100000; exit 3"]);
    assert_eq!((output.code, output.stdout.lines().count(), output.stdout.ends_with("100000\r\n")), (3, 100_000, true));
    assert_has(&cluster.cli(&["shell"]).stdin("sleep 0.2; echo $((6*7))\n").run().success(), "42");
    assert_has(&cluster.run(&["run", "--pty", "--", "no-such-program"]).failure(), "no such program");
    assert_has(&cluster.run(&["shell", "--array", "0-1"]).failure(), "is for a job of one task");
    let plain = running(&cluster, json!({}));
    assert_has(&cluster.run(&["attach", &plain.to_string()]).failure(), "fairq exec --pty");
}

#[test]
fn leaving_ends_nothing_and_attach_returns_with_the_recent_output() {
    let cluster = Cluster::start();
    let mut first = Screen::open(&cluster, "exec fairq shell");
    first.press("kept=$((6*7)); echo before-$kept\r").expect("before-42");
    assert_eq!(first.press("~.").expect("`fairq attach 1` returns").finish(), 0);

    let mut second = Screen::open(&cluster, "exec fairq attach 1");
    second
        .expect("before-42")
        .press(&format!("{}; seq 300000; echo after-$kept\r", until(&cluster, "go")))
        .expect("after-$kept");
    second.signal(Signal::TERM);
    assert_eq!(second.finish(), 143);
    cluster.write("go", "");
    eventually("it goes on without a client", || cluster.stdout(1).contains("after-42"), |has| *has);

    let mut third = Screen::open(&cluster, "exec fairq attach 1");
    third.expect("299999").expect("after-42");
    let mut fourth = Screen::open(&cluster, "exec fairq attach 1");
    assert_eq!(third.finish(), 1);
    fourth.press("echo mine-$kept\r").expect("mine-42");
    cluster.cancel(1);
    assert_ne!(fourth.expect("cancelled").finish(), 0);
    assert!(cluster.status(1)["tasks"][0]["exit_code"] != 137, "the shell had to be killed");
}

#[test]
fn a_terminal_gives_up_a_client_that_hangs_and_takes_it_back() {
    let cluster = Cluster::start();
    let mut screen = Screen::open(&cluster, "exec fairq shell");
    screen.press(&format!("{}; seq 600000; touch done\r", until(&cluster, "go"))).expect("touch done");
    screen.signal(Signal::STOP);
    cluster.write("go", "");
    eventually("the task goes on", || cluster.path("done").exists(), |has| *has);
    screen.signal(Signal::CONT);
    screen.expect("are only in the task's log").expect("600000\r\n");
    assert_eq!(screen.press("exit 0\r").finish(), 0);
}

#[test]
fn exec_gives_a_terminal_beside_a_task_of_an_array_and_ends_with_that_task() {
    let (cluster, _worker) = with_worker(&["--fake-gpus", "2x24GiB"]);
    let command = format!(
        "echo $FAIRQ_GPU_UUIDS > card-$FAIRQ_TASK_INDEX; until [ -e {}$FAIRQ_TASK_INDEX ]; do sleep 0.02; done",
        cluster.path("end-").display()
    );
    let id = running(&cluster, json!({"command": command, "array": "10-30:10", "gpus": 1, "cwd": cluster.path("")}));
    eventually("two run", || cluster.read("card-20"), |card| !card.is_empty());
    assert_has(&cluster.run(&["exec", "1", "--pty"]).failure(), "choose a task");
    assert_has(&cluster.run(&["exec", "1", "--task", "30", "--", "true"]).failure(), "task 30 of job 1 is not running");
    assert_eq!(
        cluster.run(&["exec", "1", "--task", "10", "--", "printenv", "FAIRQ_GPU_UUIDS"]).success(),
        cluster.read("card-10")
    );

    let mut screen = Screen::open(&cluster, "exec fairq exec 1 --task 20 --pty");
    screen.press("echo is-$FAIRQ_GPU_UUIDS\r").expect(&format!("is-{}", cluster.read("card-20").trim()));
    acts_as_a_terminal(&mut screen);
    screen.press("\r~.").expect("`fairq attach 1 --task 50`").finish();
    let mut screen = Screen::open(&cluster, "exec fairq attach 1 --task 50");
    screen.press("echo back-$((1+1))\r").expect("back-2");
    cluster.write("end-20", "");
    assert_ne!(screen.finish(), 0);
    eventually("its card goes to the next task", || cluster.read("card-30"), |card| *card == cluster.read("card-20"));
    ["end-10", "end-30"].iter().for_each(|name| drop(cluster.write(name, "")));
    assert_eq!(cluster.wait(id)["counts"]["succeeded"], 3);
    crate::scheduling::assert_nothing_is_booked(&cluster);
}

#[test]
fn a_worker_may_be_lost_while_exec_tasks_outlast_the_tasks_of_an_array() {
    let (cluster, _scheduler) = without_workers("worker_timeout = '5s'");
    let worker = cluster.worker("w1").start();
    let command = crate::tasks::until(&cluster, "end");
    let id = running(&cluster, json!({"command": command, "array": "1-8", "cpus": 0.1, "grace": "1m"}));
    eventually("all run", || cluster.status(id)["counts"]["running"].take(), |count| *count == 8);
    let stubborn = format!("trap '' TERM; echo there; {}", crate::tasks::until(&cluster, "over"));
    for task in 1..=8 {
        cluster.cli(&["exec", "1", "--task", &task.to_string(), "--", &stubborn]).spawn().wait_for_stdout("there");
    }
    cluster.write("end", "");
    eventually("all end", || cluster.status(id)["counts"]["succeeded"].take(), |count| *count == 8);
    worker.kill();
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    crate::scheduling::assert_nothing_is_booked(&cluster);
    cluster.write("over", "");
}

#[test]
fn a_forgotten_shell_is_warned_and_ended_but_not_one_that_works() {
    let (cluster, _scheduler) = without_workers("worker_timeout = '5s'\n[queues.default]\nmax_shell_idle = '2s'");
    cluster.worker("w1").start();
    let busy = running(&cluster, json!({"command": "while :; do :; done", "pty": true}));
    let visited = running(&cluster, json!({"pty": true}));
    cluster.cli(&["exec", &visited.to_string(), "--", "sleep", "600"]).spawn();
    let mut screen = Screen::open(&cluster, "exec fairq shell");
    screen.expect("this terminal is idle, and ends in 1s").press("\r").expect("this terminal is idle");
    assert_ne!(screen.expect("max_shell_idle").finish(), 0);
    assert_eq!(cluster.status(3)["reason"]["code"], "shell_idle");
    assert_eq!([busy, visited].map(|id| cluster.status(id)["state"].take()), ["running"; 2]);
}

#[test]
fn ctrl_c_cancels_a_shell_that_waits_and_a_requeued_one_says_so() {
    let cluster = Cluster::start();
    let mut screen = Screen::open(&cluster, "exec fairq shell --gpus 1");
    assert_eq!(screen.expect("job 1 waits").press_here("\x03").finish(), 130);
    assert_eq!(cluster.status(1)["state"], "cancelled");

    let mut screen = Screen::open(&cluster, "exec fairq shell");
    screen.press("echo up-$FAIRQ_ATTEMPT\r").expect("up-1");
    cluster.run(&["requeue", "2"]).success();
    assert_eq!(screen.expect("is back in line").finish(), 1);
    let mut screen = Screen::open(&cluster, "exec fairq attach 2");
    assert_eq!(screen.press("echo up-$FAIRQ_ATTEMPT; exit\r").expect("up-2").finish(), 0);
}
