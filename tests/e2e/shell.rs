//! A task behaves as the same command does in the user's shell.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::harness::*;
use crate::tasks::{output, pids, with_worker};

/// Runs a line in bash, as a user whose settings are none of the usual ones.
pub fn in_shell(cluster: &Cluster, line: &str) -> Output {
    let path = format!("{}:{}", cluster.fairq().parent().unwrap().display(), std::env::var("PATH").unwrap());
    let settings =
        "umask 077; ulimit -Ss 16384; export TZ=XYZ-3 LANG=C.UTF-8 CONDA_SHLVL=2 CONDA_EXE=/opt/conda/bin/conda";
    cluster.program("bash").args(["-c", &format!("{settings}; {line}")]).env("PATH", path).run()
}

fn executable(cluster: &Cluster, name: &str, text: impl AsRef<[u8]>) {
    fs::set_permissions(cluster.write(name, text), fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn the_same_probes_print_the_same_in_a_shell_and_as_a_task_however_the_worker_was_started() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    // Only root can raise its priority again.
    let slowed = if rustix::process::geteuid().is_root() { "nice -n 5 chrt --batch 0" } else { "" };
    let start = format!(
        "#!/bin/bash\nexec 7</etc/passwd; umask 000; trap '' INT QUIT USR1; ulimit -Ss 1024 -Sn 200 -Sf 900000 -St 9000\n\
         echo 500 > /proc/self/oom_score_adj; export LC_ALL=POSIX TZ=ABC+9 OF_THE_WORKER=1\n\
         exec {slowed} env --block-signal=USR2 {} worker \"$@\"",
        cluster.fairq().display()
    );
    executable(&cluster, "start-worker", start);
    cluster.worker("w1").binary(&cluster.path("start-worker")).start();

    let probe = fs::read_to_string(source("tests/e2e/stand_ins/probe.py")).unwrap();
    cluster.write("my code/neighbour.py", "");
    executable(&cluster, "my code/probe.py", format!("#!/usr/bin/env python3\n{probe}"));
    let place = r#"printf '<%s>' "$@" "$(realpath "$0")" $#; cd "$(dirname "$0")" && ls neighbour.py; (return 0 2>/dev/null) || echo run"#;
    executable(&cluster, "my code/probe.sh", format!("#!/bin/bash -e\n{place}; echo $LINENO; false; echo on"));
    executable(
        &cluster,
        "my code/source.sh",
        "#!/bin/bash\n[[ $0 = \"$BASH_SOURCE\" ]] && ls \"${BASH_SOURCE%/*}\"; ./none 2>&-",
    );
    executable(&cluster, "my code/probe.pl", "#!/usr/bin/env perl\nuse FindBin; print \"$FindBin::Bin @ARGV\\n\";");
    let arguments = r#"'a  b' '' "it's" '$(x)' --json"#;
    for (name, code) in [("probe.py", 0), ("probe.sh", 1), ("source.sh", 127), ("probe.pl", 0)] {
        let local = in_shell(&cluster, &format!("'my code/{name}' {arguments}"));
        assert!(local.code == code && !local.stdout.is_empty(), "{name}: {local:?}");
        for way in [format!("-- 'my code/{name}'"), format!("--script 'my code/{name}' --")] {
            let task = in_shell(&cluster, &format!("fairq run {way} {arguments}"));
            assert_eq!((task.code, &task.stdout), (code, &local.stdout), "{way}: {}", task.stderr);
        }
    }
    let left = fs::read_dir(cluster.path("my code")).unwrap().flatten().map(|entry| entry.file_name());
    assert!(!Vec::from_iter(left).iter().any(|name| name.to_string_lossy().starts_with('.')));
}

#[test]
fn a_script_runs_as_it_was_submitted_beside_its_files_or_says_that_they_are_out_of_reach() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.write("code/neighbour.py", "WORD = 'beside'");
    for (name, text) in [
        ("code/a.sh", "cd \"$(dirname \"$0\")\"; echo first > written; ls neighbour.py"),
        ("code/b.py", "#!/usr/bin/env python3\nimport neighbour; print(neighbour.WORD)"),
        ("gone/c.sh", "echo alone"),
    ] {
        cluster.write(name, text);
        cluster.run(&["submit", name]).success();
        cluster.write(name, "exit 9");
    }
    fs::remove_dir_all(cluster.path("gone")).unwrap();
    cluster.worker("w1").start();
    let waited = cluster.run(&["wait", "1-3"]);
    assert!(waited.code == 0 && waited.stderr.contains("job 3: can't run as /"), "{waited:?}");
    assert_eq!([1, 2, 3].map(|id| cluster.stdout(id)), ["neighbour.py\n", "beside\n", "alone\n"]);
    assert_eq!(cluster.read("code/written"), "first\n");
}

#[test]
fn pythons_output_shows_at_once_and_a_stopped_task_that_printed_nothing_is_told_why() {
    let cluster = Cluster::start();
    let run = cluster.cli(&["run", "--", "python3", "-c", "import time; print(1); time.sleep(600)"]).spawn();
    run.wait_for_stdout("1\n");
    let said = cluster.run(&["run", "--time-limit", "0.2s", "--", "sleep", "600"]).failure();
    assert!(said.contains("still in its buffer") && said.contains("fairq retry 2 --time-limit 400ms"), "{said}");
}

#[test]
fn what_a_command_leaves_running_is_named_when_it_is_stopped() {
    let cluster = Cluster::start();
    let run = cluster.run(&["run", "--", "bash", "-c", "echo data | tee >(sleep 600; cat > out)"]);
    assert!(run.code == 0 && run.stderr.matches("sleep running, so that was stopped").count() == 1, "{run:?}");
    assert_eq!(cluster.status(1)["tasks"][0]["hints"][0]["code"], "leftovers");
    assert_eq!(cluster.run(&["run", "-c", "sleep 0.2 & wait"]).stderr, "");
}

#[test]
fn thread_pools_follow_the_booking_unless_the_job_or_the_worker_says_otherwise() {
    let (cluster, _) = with_worker(&[]);
    cluster.worker("free").args(["--no-thread-limits"]).start();
    let pools = |fields: Value| {
        let job = json!({"command": "echo $(nproc) ${OMP_NUM_THREADS-none} $FAIRQ_CPUS", "hosts": ["w1"]});
        output(&cluster, crate::scheduling::with(job, fields))
    };
    assert_eq!(pools(json!({})), "1 1 1\n");
    assert_eq!(pools(json!({"cpus": 2.5})), "3 3 2.5\n");
    assert_eq!(pools(json!({"env": {"OMP_NUM_THREADS": 7}})), "7 7 1\n");
    assert!(pools(json!({"hosts": ["free"]})).ends_with(" none 1\n"));
}

#[test]
fn the_temporary_folder_is_short_and_goes_with_its_task_or_its_keeper() {
    let cluster = Cluster::start();
    let is_gone = |path: &str| eventually(&format!("{path} is gone"), || Path::new(path.trim()).exists(), |it| !it);
    let stopped = cluster.run(&["run", "--time-limit", "1s", "-c", "mktemp; mkdir -m 500 $TMPDIR/locked; sleep 600"]);
    assert!(stopped.stdout.starts_with("/tmp/fairq-") && stopped.stdout.len() < 40, "{stopped:?}");
    is_gone(stopped.stdout.rsplit_once('/').unwrap().0);
    let each = json!({"command": "ls -A $TMPDIR; touch $TMPDIR/left", "array": "0-19", "max_parallel": 1});
    let job = cluster.wait(cluster.submit(each));
    assert!(job["state"] == "succeeded" && !job.to_string().contains("left\\n"), "{job}");

    let line = "mktemp > made; echo $$ > pid; sleep 600";
    cluster.submit(json!({"command": line, "cwd": cluster.path(""), "max_lost": 0}));
    crate::containers::kill_keeper_of(pids(&cluster, "pid", 1)[0]);
    is_gone(&cluster.read("made"));
    assert_eq!(output(&cluster, json!({"command": "echo $TMPDIR", "env": {"TMPDIR": "/mine"}})), "/mine\n");
}
