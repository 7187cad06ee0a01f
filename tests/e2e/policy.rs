//! `why`, dry runs, reservations, preemption and `simulate`, on real processes.

use crate::harness::*;

fn codes(why: &Value) -> Vec<&str> {
    why["reasons"].as_array().unwrap().iter().map(|reason| reason["code"].as_str().unwrap()).collect()
}

fn two_cards(config: &str) -> Cluster {
    let cluster = Cluster::new();
    cluster.scheduler().config(config).start();
    cluster.worker("w1").args(["--fake-gpus", "2x10GiB"]).start();
    cluster
}

#[test]
fn why_names_the_room_the_reservation_who_is_ahead_and_what_would_start_now() {
    let cluster = two_cards("");
    let running = cluster.submit(json!({"command": "sleep 600", "gpus": 1, "time_limit": "1h", "user": "a"}));
    let started = cluster.wait_for_state(running, "running")["started_at"].clone();
    let large = cluster.submit(json!({"command": "true", "gpus": 2, "user": "b"}));
    let long = cluster.submit(json!({"command": "true", "gpus": 1, "time_limit": "2h", "user": "c"}));
    let why = |job: u64| cluster.request(json!({"op": "why", "job": job}));

    let first = why(large);
    assert_eq!((codes(&first), &first["ahead"]), (vec!["resources", "smaller_fits"], &json!(0)), "{first}");
    assert_eq!(first["reasons"][0]["message"], "waiting for room: 1 worker has fewer than 2 GPUs free");
    assert_eq!(first["reasons"][1]["message"], "it would start now with gpus 1");
    let ms = |time: &Value| time.as_str().unwrap().parse::<fairq_common::Timestamp>().unwrap().0;
    assert_eq!(ms(&first["expected_start"]), ms(&started) + 3_600_000);

    let second = why(long);
    assert_eq!(
        (codes(&second), &second["ahead_by_user"]),
        (vec!["reserved", "ahead", "shorter_fits"], &json!({"b": 1})),
        "{second}"
    );
    assert_eq!(cluster.status(long)["reason"]["code"], "reserved");
    assert!(cluster.run(&["why", &long.to_string()]).success().contains(&format!("reserved for job {large} of b")));

    let short = cluster.submit(json!({"command": "true", "gpus": 1, "time_limit": "10m", "user": "d"}));
    assert_eq!(cluster.wait(short)["state"], "succeeded");
    let held = cluster.submit(json!({"command": "true", "gpus": 3, "after": [long], "not_before": "1h"}));
    assert_eq!(codes(&why(held)), ["dependency", "not_before", "no_fit"]);
    cluster.cancel(running);
    assert!(ms(&cluster.wait(large)["started_at"]) <= ms(&cluster.wait(long)["started_at"]));
    assert_eq!(why(running)["state"], "cancelled");
}

#[test]
fn a_dry_run_answers_and_submits_nothing() {
    let cluster = two_cards("");
    assert!(cluster.run(&["submit", "--dry-run", "--gpus", "2", "--", "true"]).success().contains("would start now"));
    let refused = cluster.run(&["submit", "--dry-run", "--gpus", "3", "--", "true"]).success();
    assert!(
        refused.contains("1 worker has fewer than 3 GPUs") && refused.contains("start now with gpus 2"),
        "{refused}"
    );
    assert!(cluster.run(&["submit", "--dry-run", "--queue", "nowhere", "--", "true"]).failure().contains("nowhere"));
    assert_eq!(cluster.submit(json!({"command": "true"})), 1);
}

#[test]
fn a_preempted_task_checkpoints_is_told_by_whom_and_runs_again_without_a_retry() {
    let cluster = two_cards("[queues.default]\nmin_run_time = 0\n[queues.urgent]\nrank = 1\npreempts = ['default']");
    let (saved, ready) = (cluster.path("saved"), cluster.path("ready"));
    let script = format!(
        "[ -e {0} ] && exit; trap 'touch {0}; exit 0' TERM; touch {1}; sleep 600 & wait",
        saved.display(),
        ready.display()
    );
    let victim = cluster.submit(json!({"command": script, "gpus": 2, "retries": 0}));
    eventually("the trap is set", || ready.exists(), |exists| *exists);
    let urgent = cluster.submit(
        json!({"command": format!("test -e {}", saved.display()), "gpus": 1, "queue": "urgent", "user": "ops"}),
    );
    assert_eq!(cluster.wait(urgent)["state"], "succeeded");
    let task = cluster.wait(victim)["tasks"][0].clone();
    assert_eq!((&task["state"], &task["attempt"]), (&json!("succeeded"), &json!(2)), "{task}");
    assert_eq!(task["attempts"][0]["reason"]["message"], format!("preempted by job {urgent} of ops, in queue urgent"));
}

#[test]
fn history_is_replayed_with_more_cards_and_traces_give_their_figures() {
    let cluster = two_cards("");
    let ids = cluster.submit_all((0..3).map(|_| json!({"command": "sleep 0.3", "gpus": 2, "user": "a"})));
    ids.into_iter().for_each(|id| drop(cluster.wait(id)));
    let same = cluster.run(&["simulate", "history", "--json"]).json();
    assert_eq!(same["users"]["a"]["simulated"]["jobs"], 3);
    let longest = |side: &str| same[side]["longest_wait"].as_f64().unwrap();
    assert!(longest("simulated") >= 0.59 && longest("real") >= 0.59, "{same}");
    let larger = cluster.run(&["simulate", "history", "--add-gpus", "w1=4", "--json"]).json();
    assert_eq!(larger["simulated"]["longest_wait"], 0.0);

    let swf = cluster.write(
        "log.swf",
        "; MaxProcs: 2\n1 0 0 100 2 0 0 2 100 0 1 5\n2 1 0 10 2 0 0 2 10 0 1 6\n3 2 0 10 2 0 0 2 10 0 1 7\n",
    );
    let (swf, out) = (swf.to_str().unwrap(), cluster.path("out.csv"));
    cluster.run(&["simulate", "swf", swf, "--schedule", out.to_str().unwrap()]).success();
    assert_eq!(
        cluster.read("out.csv"),
        "job,user,submit,start,end,cpus\n1,5,0,0,100,2\n2,6,1,100,110,2\n3,7,2,110,120,2\n"
    );
    let kept = "kept --hosts machine --from 105s --for 95s --user ana";
    let figures =
        cluster.run(&["--json", "simulate", "swf", swf, "--load", "2", "--estimates", "--reserve", kept]).json();
    assert_eq!((&figures["longest_wait"], &figures["estimates"]["p90_error"]), (&json!(206.0), &json!(0.0)));
    let config = cluster.write("try.toml", "[queues.default]\nmax_time = '1m'");
    assert_eq!(
        cluster.run(&["simulate", "swf", swf, "--config", config.to_str().unwrap(), "--json"]).json()["never_ran"],
        1
    );

    let nodes = cluster.write("nodes.csv", "sn,cpu_milli,memory_mib,gpu,model\nn,9000,900,10,T4\n");
    let pods = cluster.write("pods.csv", "name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1000,1,1,1000\n");
    let packing = cluster
        .run(&[
            "simulate",
            "openb",
            "--nodes",
            nodes.to_str().unwrap(),
            "--pods",
            pods.to_str().unwrap(),
            "--seed",
            "3",
            "--json",
        ])
        .json();
    assert_eq!((&packing["allocated_at_100"], &packing["allocated_at_130"]), (&json!(90.0), &json!(90.0)));
}
