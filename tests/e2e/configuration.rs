//! cluster.toml: `fairq config`, and a scheduler's `--config`.

use crate::harness::*;
use crate::scheduling::{events, sleeper, without_workers};

fn config(cluster: &Cluster) -> Value {
    cluster.request(json!({"op": "config"}))["config"].take()
}

/// The example of the administrator's guide.
fn documented() -> String {
    let page = std::fs::read_to_string(source("docs/administration.md")).unwrap();
    page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap().into()
}

#[test]
fn check_needs_no_cluster_and_names_the_file_line_and_field() {
    let cluster = Cluster::new();
    let check = |bytes: &[u8]| {
        cluster.write("c.toml", bytes);
        cluster.cli(&["--json", "config", "check", "c.toml"]).without_env("FAIRQ_AMQP").run()
    };
    let clean = check(documented().as_bytes());
    assert!(clean.code == 0 && clean.stderr.contains("only the file was checked"), "{}", clean.stderr);
    assert_eq!(clean.json()["config"]["queues"]["urgent"]["max_time"], "4h");
    let windows = format!("\u{feff}{}", documented().replace('\n', "\r\n"));
    assert_eq!(check(windows.as_bytes()).stdout, clean.stdout);
    assert_eq!(check(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).stdout, clean.stdout);
    assert!(check(b"").stderr.contains("c.toml sets nothing") && !clean.stderr.contains("sets nothing"));
    for (text, place) in [
        ("name = 'a'\n\n[queues.x]\npolicy = 'fast'", "c.toml: line 4: queues.x.policy: "),
        ("[users.ci]\nwieght = 2", "c.toml: line 2: users.ci.wieght: "),
        ("[users.ci]\nweight = 0", "c.toml: line 2: users.ci.weight: "),
        ("\n[queues.x.defaults]\nmemory = 16", "c.toml: line 3: queues.x.defaults.memory: "),
        ("[user_groups.a]\nmembers = ['x']\n[user_groups.b]\nmembers = ['x']", "line 4: user_groups.b.members: "),
        ("\nrequire_identity = true", "c.toml: line 2: require_identity: "),
        ("name = 'a'\nname = 'b'", "c.toml: line 2: "),
    ] {
        let error = check(text.as_bytes()).failure();
        assert!(error.contains(place), "{text:?} got {error}");
    }
}

#[test]
fn a_change_is_live_and_whole_or_not_made_at_all() {
    let cluster = Cluster::start();
    let act = |action: &str, text: &str| {
        cluster.write("new.toml", text);
        cluster.run(&["config", action, "new.toml"])
    };
    let first = "name = 'lab'\n[vars]\nDATA = '/data'\n[queues.slow]\npaused = true";
    act("check", first).success();
    assert!(config(&cluster)["name"].is_null());
    act("apply", first).success();
    assert_eq!(cluster.run(&["run", "-c", "echo $DATA"]).success(), "/data\n");

    let (job, before) = (cluster.submit(sleeper(json!({"queue": "slow"}))), config(&cluster));
    for action in ["check", "apply"] {
        let error = act(action, "name = 'other'").failure();
        assert!(error.contains("new.toml: queue \"slow\" still has 1 unfinished job"), "{error}");
    }
    let bad = cluster.try_request(json!({"op": "apply_config", "text": "name = 'other'\nretention = 'soon'"}));
    assert!(bad["error"]["code"] == "invalid_config" && bad["error"]["field"] == "retention", "{bad}");
    assert_eq!((config(&cluster), events(&cluster, "config.updated").len()), (before, 1));

    cluster.cancel(job);
    act("apply", "name = 'other'").success();
    assert_eq!(cluster.request(json!({"op": "summary"}))["name"], "other");
    let retried = cluster.try_request(json!({"op": "retry", "job": job}));
    assert!(retried["error"]["message"].as_str().is_some_and(|message| message.contains("slow")), "{retried}");

    // What `show` prints is a file that changes nothing.
    act("apply", &documented()).success();
    let whole = config(&cluster);
    act("apply", &cluster.run(&["config", "show"]).success()).success();
    assert_eq!((config(&cluster), events(&cluster, "config.updated").len()), (whole, 3));
}

#[test]
fn the_schedulers_file_is_applied_when_it_has_changed_and_only_then() {
    let (cluster, scheduler) = without_workers("name = 'one'");
    let becomes = |name: &str| eventually("the name changes", || config(&cluster), |config| config["name"] == name);
    cluster.write("cluster.toml", "name = 'two'");
    becomes("two");
    cluster.write("cluster.toml", "name = 'three'\nhalf_life = 'x'");
    scheduler.wait_for_log("cluster.toml: line 2: half_life");
    assert_eq!(config(&cluster)["name"], "two");

    cluster.request(json!({"op": "apply_config", "text": "name = 'live'"}));
    scheduler.stop();
    cluster.write("cluster.toml", "name = 'two'");
    scheduler.restart();
    assert_eq!(config(&cluster)["name"], "live");
    scheduler.stop();
    cluster.write("cluster.toml", "name = 'four'");
    scheduler.restart();
    becomes("four");
}
