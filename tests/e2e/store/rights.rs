//! Transfers have the task's rights, and not the worker's.

use super::*;
use crate::surprises::assert_has;

#[test]
#[ignore = "needs root"]
fn the_copy_is_the_tasks_own_and_it_collects_only_what_it_may_read() {
    let (cluster, _worker) = crate::tasks::with_worker(&["--run-as", "daemon"]);
    shell(&cluster, "mkdir sub; echo open > sub/open; echo closed > sub/closed; chmod 600 sub/closed");
    let line = "stat -c %U . sub sub/closed | uniq; echo more >> sub/closed; ls ../../cache";
    let output = in_app(&cluster, &["run", "--upload", "-c", line]).run();
    assert_eq!(output.stdout, "daemon\n");
    assert_has(&output.stderr, "Permission denied");

    let id = cluster.submit(json!({"command": "true", "cwd": cluster.path("app"), "collect": "sub"}));
    assert_has(&fails(&cluster, id, "collect_failed"), "sub/closed: Permission denied");
    cluster.run(&["get", &id.to_string(), "got"]).success();
    assert_eq!(files_in(&cluster.path("got")), [cluster.path("got/sub/open")]);
}
