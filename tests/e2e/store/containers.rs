//! Files and secrets for tasks in containers.

use super::checkpoints::is_ready;
use super::secrets::{VALUE, assert_no_trace};
use super::*;
use crate::containers_engine::Rig;

#[test]
#[ignore = "needs a Docker engine"]
fn a_container_gets_its_snapshot_its_secret_and_its_checkpoint_and_its_files_come_back() {
    let rig = Rig::new();
    rig.worker("w1").start();
    rig.cli(&["secret", "set", "TOKEN"]).stdin(VALUE).run().success();
    let outside = rig.write("outside", "of the host");
    rig.write("app/word", "uploaded");
    let line = r#"cat ckpt/a > before; mkdir out; printf %s "$TOKEN" > token
        case $FAIRQ_ATTEMPT in
        1) cat word > ckpt/a;;
        2) exec 3> ckpt/a;;
        3) cat before token > out/a; exit;;
        esac
        : > token; echo ready $FAIRQ_ATTEMPT; sleep 600"#;
    let flags = ["--image", &rig.engine.image, "--secret", "TOKEN", "--checkpoint", "ckpt", "--collect", "out"];
    let id = submit_app(&rig, &[&flags[..], &["-c", line]].concat());
    for attempt in [1, 2] {
        is_ready(&rig, id, 0, attempt);
        files_in(&rig.state_dir("w1"))
            .iter()
            .for_each(|path| assert_no_trace(path, fs::read(path).unwrap_or_default()));
        rig.run(&["requeue", &id.to_string()]).success();
    }
    succeeds(&rig, id);
    rig.run(&["get", &id.to_string(), "got"]).success();
    assert_eq!(rig.read("got/out/a"), format!("uploaded{VALUE}"));

    // Without an upload, it collects from the mount that holds its directory.
    let id = rig.submit(rig.job(json!({"command": "cat outside > copy", "collect": "copy"})));
    succeeds(&rig, id);
    rig.run(&["get", &id.to_string(), "got"]).success();
    assert_eq!(rig.read("got/copy"), fs::read_to_string(outside).unwrap());
    rig.assert_nothing_is_left();
}
