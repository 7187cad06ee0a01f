//! The Python package, where it needs more than `fairq dev`. Its other tests are in `python/tests`.

use std::collections::BTreeSet;

use crate::containers_engine::Rig;
use crate::examples::python;
use crate::harness::*;
use crate::identity::Site;

pub fn script<'a>(cluster: &'a Cluster, text: &str) -> Launch<'a> {
    let path = cluster.write("main.py", text);
    python(cluster).env("PYTHONPATH", source("python/src")).env("PYTHONUNBUFFERED", "1").args([path])
}

#[test]
fn no_call_is_lost_or_admitted_twice_in_any_outage() {
    let cluster = Cluster::private();
    let schedulers = [(); 2].map(|()| cluster.scheduler().start());
    let (worker, proxy) = (cluster.worker("w1").start(), cluster.broker().proxy());
    let text = std::fs::read_to_string(source("tests/e2e/stand_ins/steady_caller.py")).unwrap();
    let caller = script(&cluster, &text).args(["5"]).via(&proxy).spawn();
    let notes = || cluster.list(json!({"op": "jobs", "name": "note"}));
    let reach = |round: u32| caller.wait_for_stdout(&format!("round {round} has"));
    let release = |round: u32| cluster.write(format!("broken.{round}"), "");

    // The submissions arrive, and their acceptance is lost.
    reach(1);
    proxy.stall_answers();
    release(1);
    eventually("a further call is admitted", || notes().len(), |count| *count > 30);
    proxy.cut();
    proxy.heal();

    // A laptop sleeps while its calls end, and wakes without its connection.
    reach(2);
    caller.signal(Signal::STOP);
    proxy.cut();
    release(2);
    eventually("the calls have ended", notes, |jobs| jobs.iter().all(|job| job["state"] == "succeeded"));
    caller.signal(Signal::CONT);

    reach(3);
    release(3);
    schedulers[0].restart();

    reach(4);
    release(4);
    worker.restart();

    reach(5);
    cluster.broker().kill();
    release(5);
    cluster.broker().restart();

    caller.finish().success();
    let ran = cluster.read("ran");
    assert_eq!([notes().len(), ran.lines().count(), BTreeSet::from_iter(ran.lines()).len()], [300; 3]);
}

#[test]
fn with_identity_a_call_and_the_calls_that_it_submits_are_the_logins() {
    let site = Site::start();
    let text = "
import fairq
pool = fairq.Executor(cpus=0.1)
outer = pool.submit(lambda large: fairq.Executor().submit(len, large), pool.submit(bytes, 1 << 20))
print(outer.id, outer.result().result(), outer.result().job.status()['user'])";
    let printed = script(&site.cluster, text).env("FAIRQ_AMQP", site.url("ana")).run().success();
    assert_eq!(printed, format!("2 1048576 {}\n", site.login("ana")));
    let refusal = script(&site.cluster, "import fairq\nfairq.attach(2)").env("FAIRQ_AMQP", site.url("bo")).run();
    assert!(refusal.failure().contains("fairq.Refused: job 2 is another user's"));
}

#[test]
#[ignore = "needs a Docker engine"]
fn containers_give_calls_and_held_instances_their_python() {
    let rig = Rig::new();
    // The image has this machine's Python through mounts.
    let prefix = python(&rig).args(["-c", "import sys; print(sys.base_prefix, end='')"]).run().success();
    let mounts =
        BTreeSet::from([&prefix, "/usr", "/lib"]).into_iter().flat_map(|path| ["--mount".into(), format!("{path}:ro")]);
    rig.worker("w1").args(mounts).start();
    let text = format!(
        r#"
import os, fairq
options = dict(image="{}", env=dict(PATH="{prefix}/bin:/bin"), cpus=0.5)

@fairq.warm(**options)
class Place:
    def where(self, large=b""):
        return os.path.exists("/.dockerenv"), os.uname().nodename, large

remote = Place.remote()
first = remote.where()
assert first[0] and remote.where(bytes(1 << 20)) == (True, first[1], bytes(1 << 20))
assert remote.where(fairq.Executor().submit(bytes, 3))[1:] == (first[1], bytes(3))
with Place.hold() as held:
    assert held.where()[0] and held.where() != first
"#,
        rig.engine.image
    );
    script(&rig, &text).run().success();
}
