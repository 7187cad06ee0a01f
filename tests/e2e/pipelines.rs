//! The conditions of `after`, and lists of jobs that name one another.

use crate::harness::*;
use crate::scheduling::{all_end, assert_waits, column, noted, noting, with, without_workers};
use crate::surprises::assert_has;
use crate::tasks::until;

fn after(job: u64, on: &str) -> Value {
    json!({"after": [{"job": job, "on": on}]})
}

#[test]
fn each_condition_starts_its_job_or_cancels_it_and_says_why_also_across_a_takeover() {
    let (cluster, scheduler) = without_workers("");
    let line = |code| json!({"command": format!("{}; exit {code}", until(&cluster, "go")), "cpus": 0.1});
    let (good, bad, never) =
        (cluster.submit(line(0)), cluster.submit(line(3)), cluster.submit(json!({"command": "true", "gpus": 9})));
    let waiter = |job, on| cluster.submit(with(json!({"command": "true", "cpus": 0.1}), after(job, on)));
    let ids = [good, bad, never].map(|job| ["success", "failure", "end", "start"].map(|on| waiter(job, on)));
    assert_waits(&cluster, ids[1][1], "dependency", "waiting for job 2 to fail");
    assert_eq!(cluster.status(ids[0][2])["after"], json!([{"job": good, "on": "end"}]));
    scheduler.kill();
    scheduler.restart();
    cluster.worker("w1").start();
    all_end(&cluster, &[ids[0][3], ids[1][3]], "succeeded");
    assert_eq!(cluster.status(ids[0][2])["state"], "pending");
    cluster.write("go", "");
    cluster.cancel(never);
    let late = |job, on| (cluster.wait(job), cluster.wait(waiter(job, on))).1;
    let outcome = |job: Value| job["reason"]["code"].as_str().unwrap_or("ran").to_owned();
    for (job, waiters, wanted) in [
        (good, ids[0], ["ran", "not_needed", "ran", "ran"]),
        (bad, ids[1], ["dependency_failed", "ran", "ran", "ran"]),
        (never, ids[2], ["dependency_failed", "ran", "ran", "dependency_failed"]),
    ] {
        assert_eq!(waiters.map(|id| outcome(cluster.wait(id))), wanted);
        assert_eq!(["success", "failure", "end", "start"].map(|on| outcome(late(job, on))), wanted);
    }
    assert_eq!(cluster.status(ids[2][3])["reason"]["message"], "job 3, which had to start first, was cancelled");
    assert_has(&cluster.run(&["retry", &ids[0][1].to_string()]).failure(), "is not needed");
}

#[test]
fn each_lets_a_task_go_with_its_own_index_and_a_retry_brings_the_rest_back() {
    let (cluster, scheduler) = without_workers("");
    cluster.worker("w1").start();
    let line = format!("case $FAIRQ_TASK_INDEX in 2) test -e mended;; 3) {};; esac", until(&cluster, "go"));
    let first = cluster.submit(json!({"command": line, "array": "1-4", "cwd": cluster.path("")}));
    cluster.wait_until(first, "has failed once", |job| job["counts"]["failed"] == 1);
    let follower = |word| noting(&cluster, &format!("{word}$FAIRQ_TASK_INDEX"), json!({"array": "1,2,3,4"}));
    let second = cluster.submit(with(follower("b"), after(first, "each")));
    let both = json!({"after": [{"job": first, "on": "each"}, {"job": second, "on": "each"}]});
    let third = cluster.submit(with(follower("c"), both));
    let job =
        cluster.wait_until(third, "is two ahead", |job| job["counts"]["succeeded"] == 2 && job["state"] == "pending");
    assert_eq!(
        column(job["tasks"].as_array().unwrap(), "state"),
        json!(["succeeded", "cancelled", "pending", "succeeded"])
    );
    assert_has(&job["reason"].to_string(), "the same tasks of jobs 1, 2");
    scheduler.kill();
    scheduler.restart();
    cluster.write("go", "");
    assert_eq!(
        cluster.wait(second)["reason"]["message"],
        "1 of 4 tasks were cancelled, since those of job 1 did not succeed"
    );
    all_end(&cluster, &[third], "cancelled");
    cluster.wait(first);
    assert_has(&cluster.run(&["retry", "2"]).failure(), "retry that first");
    cluster.write("mended", "");
    cluster.run(&["retry", "1", "--downstream"]).success();
    all_end(&cluster, &[first, second, third], "succeeded");
    assert!(noted(&cluster).ends_with("b3 c3 b2 c2") && noted(&cluster).len() == 23, "{}", noted(&cluster));
}

#[test]
fn a_list_that_cannot_work_is_refused_whole_with_the_place_and_the_cause() {
    let cluster = Cluster::start();
    let job = |name: &str, fields| with(json!({"name": name, "command": "true"}), fields);
    let named = |name: &str, on: &str| json!({"after": [{"name": name, "on": on}]});
    let paired = |name: &str, array: &str| with(named(name, "each"), json!({"array": array}));
    let chain = (0..51).map(|at| {
        job(&at.to_string(), if at == 0 { json!({"array": "0-1"}) } else { paired(&(at - 1).to_string(), "0-1") })
    });
    for (list, words) in [
        (json!([job("a", named("b", "end")), job("b", named("a", "start"))]), r#"a cycle: "a" after "b" after "a""#),
        (json!([job("train", json!({})), job("b", named("trian", "end"))]), r#"did you mean "train""#),
        (json!([job("a", json!({})), job("a", json!({})), job("b", named("a", "end"))]), "several jobs"),
        (json!([job("a", json!({})), job("b", json!({"after": "a"}))]), r#"write {"name": "a"}"#),
        (json!([job("a", json!({})), job("b", named("a", "done"))]), "success, failure"),
        (json!([job("a", json!({})), job("b", paired("a", "0-1"))]), "the other job is not an array"),
        (json!([job("a", json!({"array": "1-2"})), job("b", paired("a", "0-1"))]), "has other indices"),
        (
            json!([job("a", json!({})), job("b", json!({"after": [{"name": "a"}, {"name": "a", "on": "end"}]}))]),
            "both success and end",
        ),
        (chain.collect(), "over 50 jobs"),
    ] {
        assert_has(cluster.try_submit(list)["error"]["message"].as_str().unwrap(), words);
    }
    assert!(cluster.list(json!({"op": "jobs"})).is_empty());
}

#[test]
fn run_follows_the_same_pipeline_file_again_and_again_and_ctrl_c_starts_no_handler() {
    let cluster = Cluster::start();
    cluster.write(
        "pipeline.yaml",
        "- name: prepare\n  command: echo ready; . ./step\n\
         - name: train\n  command: echo trained\n  after: {name: prepare}\n\
         - name: alert\n  command: echo sorry\n  after: [{name: train, on: failure}]\n",
    );
    for (step, code, said) in [("true", 0, "[train] trained\n"), ("exit 3", 3, "[alert] sorry\n")] {
        cluster.write("step", step);
        let run = cluster.run(&["run", "pipeline.yaml"]);
        let mut lines = Vec::from_iter(run.stdout.split_inclusive('\n'));
        lines.retain(|line| *line != "[prepare] ready\n");
        assert!(run.code == code && lines == [said] && run.stderr.contains("train: job "), "{run:?}");
    }
    assert_eq!(
        (&cluster.status(5)["pipeline"], cluster.run(&["--json", "show", "5"]).json()["spec"]["after"].take()),
        (&json!([4, 6]), json!([4]))
    );
    cluster.write("step", "sleep 600");
    let run = cluster.cli(&["run", "pipeline.yaml"]).spawn();
    run.wait_for_stdout("ready");
    run.signal(Signal::INT);
    assert_eq!(run.finish().code, 130);
    all_end(&cluster, &[7, 8, 9], "cancelled");
    assert!(cluster.status(9)["started_at"].is_null());
    cluster.run(&["run", "--after", "7:end", "--", "true"]).success();
}

#[test]
fn what_is_not_needed_stays_so_through_each_and_one_bad_shard_blocks_no_other() {
    let cluster = Cluster::start();
    let array = |line: &str, fields| {
        cluster.submit(with(json!({"command": line, "array": "0-2", "cwd": cluster.path("")}), fields))
    };
    let main = array(&until(&cluster, "start"), json!({"cpus": 0.1}));
    let rescue = array("true", after(main, "failure"));
    let early = array("true", after(rescue, "each"));
    let alarm = array("true", after(early, "failure"));
    cluster.write("start", "");
    cluster.wait(rescue);
    for id in [early, alarm, array("true", after(rescue, "each"))] {
        assert_eq!(cluster.wait(id)["reason"]["code"], "not_needed", "job {id}");
    }

    let train = array("test $FAIRQ_TASK_INDEX = 2 -o -e mended$FAIRQ_TASK_INDEX", json!({}));
    let judge = array(&format!("[ $FAIRQ_TASK_INDEX != 2 ] || {}", until(&cluster, "go")), after(train, "each"));
    cluster.wait(train);
    cluster.write("mended0", "");
    assert_eq!(cluster.request(json!({"op": "retry", "job": train, "downstream": true}))["downstream"], json!([judge]));
    cluster.write("go", "");
    assert_eq!(
        (cluster.wait(train)["counts"]["failed"].take(), cluster.wait(judge)["counts"]["succeeded"].take()),
        (json!(1), json!(2))
    );
    cluster.write("mended1", "");
    cluster.request(json!({"op": "retry", "job": train, "tasks": "1"}));
    cluster.request(json!({"op": "retry", "job": judge, "tasks": "1"}));
    all_end(&cluster, &[judge], "succeeded");
}

#[test]
fn a_retry_frees_no_task_whose_pair_is_forgotten_while_another_pair_is_still_open() {
    let cluster = Cluster::new();
    cluster.scheduler().config("retention = '1s'").start();
    cluster.worker("w1").start();
    let [slow, gone] = [(); 2].map(|()| cluster.submit(json!({"command": "true", "array": "0-1", "hold": true})));
    let both = cluster.submit(
        json!({"command": "true", "array": "0-1", "after": [{"job": slow, "on": "each"}, {"job": gone, "on": "each"}]}),
    );
    cluster.request(json!({"op": "cancel", "job": gone, "tasks": "1"}));
    cluster.request(json!({"op": "update", "job": gone, "hold": false}));
    eventually("it is forgotten", || cluster.try_request(json!({"op": "status", "job": gone})), |it| it["ok"] == false);
    cluster.request(json!({"op": "retry", "job": both}));
    cluster.request(json!({"op": "update", "job": slow, "hold": false}));
    let counts = cluster.wait(both)["counts"].take();
    assert_eq!((&counts["succeeded"], &counts["cancelled"]), (&json!(1), &json!(1)));
}
