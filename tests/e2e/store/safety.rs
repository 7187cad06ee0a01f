//! Manifests, links and digests that lead where they must not, and blobs that are damaged.

use super::*;
use crate::identity::Site;
use crate::surprises::assert_has;

#[test]
fn a_manifest_writes_nothing_outside_the_tasks_folder() {
    let cluster = Cluster::start();
    let outside = cluster.write("outside/own", "untouched").with_file_name("");
    let (blob, file) = (put(&cluster, "x"), |path: &str| json!({"path": path, "size": 1}));
    for (entries, cause) in [
        (json!([file("../x")]), "`..`"),
        (json!([file(outside.join("x").to_str().unwrap())]), "is absolute"),
        (json!([{"path": "link", "link": outside}, file("link/x")]), "link/x"),
        (json!([{"path": "link", "link": outside.join("own")}, file("link")]), "twice"),
        (json!([{"path": "a", "size": 2}]), "has files of 2 bytes"),
    ] {
        let tree = put(&cluster, json!({"entries": entries, "blobs": [[blob, 1]]}).to_string());
        let id = cluster.submit(json!({"command": "true", "user": "ana", "files": tree}));
        assert_has(&fails(&cluster, id, "fetch_failed"), cause);
    }
    let tree = put(&cluster, json!({"entries": [{"path": "ckpt", "link": outside}]}).to_string());
    fails(
        &cluster,
        cluster.submit(json!({"command": "true", "user": "ana", "files": tree, "checkpoint": "ckpt"})),
        "fetch_failed",
    );
    assert_eq!((files_in(&outside).len(), cluster.read("outside/own").as_str()), (1, "untouched"));
}

#[test]
fn collecting_follows_no_link_out_and_neither_does_bringing_back() {
    let cluster = Cluster::start();
    let outside = cluster.write("outside/own", "untouched").with_file_name("");
    let line = format!(
        "mkdir out sub .git; ln -s {0}own out/file; ln -s {0} folder; ln -s ../.. out/up; ln -s real out/inner
        echo real > out/real; echo job > sub/own; echo hook > .git/hook; mkfifo out/pipe",
        outside.display()
    );
    let patterns = ["out", "folder/*", "sub", ".git"].map(|pattern| ["--collect", pattern]).concat();
    let id = submit_app(&cluster, &[&patterns[..], &["-c", &line]].concat());
    let hints = succeeds(&cluster, id)["tasks"][0]["hints"].to_string();
    ["folder/*", "out/pipe"].iter().for_each(|words| assert_has(&hints, words));
    let stored = files_in(&cluster.store_dir()).into_iter().flat_map(|path| fs::read(path).unwrap());
    assert!(!String::from_utf8_lossy(&Vec::from_iter(stored)).contains("untouched"));

    let said = in_app(&cluster, &["get", "1"]).run().stderr;
    assert_has(&said, "out/up is left out");
    assert_eq!(
        shell(&cluster, "find . ! -type d | sort | xargs; cat out/inner"),
        "./out/inner ./out/real ./sub/own\nreal\n"
    );
    shell(&cluster, &format!("rm -r sub; ln -s {} sub", outside.display()));
    assert_has(&in_app(&cluster, &["get", "1", "--force"]).run().failure(), "sub is a link");
    assert_eq!(cluster.read("outside/own"), "untouched");
}

#[test]
fn a_digest_tells_one_user_nothing_of_anothers_files() {
    let site = Site::start();
    let (cluster, [ana, bo]) = (&site.cluster, ["ana", "bo"].map(|name| site.login(name)));
    cluster.write("app/private", "ana's own");
    site.cli("ana", &["run", "--upload", "app", "--collect", "private", "--", "true"]).success();
    let tree = cluster.request(json!({"op": "spec", "job": 1}))["spec"]["files"].take();
    let [held, unknown] = [&b"ana's own"[..], b"nobody's"].map(Digest::of);
    assert!(blob_path(cluster, &ana, b"ana's own").exists());

    let as_bo = |user: &str, op| ask(&site.endpoint("bo"), user, op, &[]);
    assert_eq!(as_bo(&bo, Op::Missing { blobs: vec![held, unknown] }).unwrap().missing, Some(vec![held, unknown]));
    for digest in [held, unknown] {
        assert_eq!(as_bo(&bo, Op::Get { digest, tree: None }).unwrap_err().code, "not_found");
        assert_eq!(as_bo(&ana, Op::Get { digest, tree: None }).unwrap_err().code, "forbidden");
    }
    assert_eq!(as_bo(&bo, Op::Plan).unwrap_err().code, "forbidden");
    // The worker has the tree in its cache.
    assert_has(
        &site.cli("bo", &["run", "--upload", tree.as_str().unwrap(), "--", "cat", "private"]).failure(),
        "has no blob",
    );
    for command in [&["get", "1"][..], &["files", "1"], &["files", "1", "--remove"], &["files", "--user", &ana]] {
        assert_eq!(
            site.cli("bo", &[&["--json"], command].concat()).json()["error"]["code"],
            "forbidden",
            "{command:?}"
        );
    }
    assert_has(&site.cli("bo", &["run", "--inputs", "x=1", "--", "true"]).failure(), "only admins");

    let grant = Some(fairq_common::files::Grant { token: Default::default(), job: 1, task: 0 });
    let request = Request { op: Op::Get { digest: held, tree: None }, user: Some(ana), grant };
    let idle_worker =
        block_on(async { FileChannel::of_worker(&site.endpoint("w2"), DEADLINE, |_| ()).ask(&request, &[]).await });
    assert_eq!(idle_worker.unwrap_err().code, "forbidden");
    site.cli("ops", &["get", "1", "admins"]).success();
    assert_eq!(cluster.read("admins/private"), "ana's own");
}

#[test]
fn a_damaged_blob_fails_only_the_job_that_needs_it_and_the_next_upload_mends_it() {
    let cluster = Cluster::start();
    let bytes = noise(1, 500_000);
    cluster.write("app/data.bin", &bytes);
    let held = submit_app(&cluster, &["--user", "ana", LATER, "--", "true"]);
    fs::write(blob_path(&cluster, "ana", &bytes), noise(2, 500_000)).unwrap();
    succeeds(&cluster, submit_app(&cluster, &["--user", "bo", "--", "true"]));
    let_start(&cluster, held);
    let message = fails(&cluster, held, "fetch_failed");
    ["data.bin", "is damaged"].iter().for_each(|words| assert_has(&message, words));
    let id = submit_app(&cluster, &["--user", "ana", "--collect", "data.bin", "--", "true"]);
    succeeds(&cluster, id);

    fs::write(blob_path(&cluster, "ana", &bytes), "short").unwrap();
    assert_has(&cluster.run(&["get", &id.to_string(), "got"]).failure(), "is damaged");
    assert_eq!(files_in(&cluster.path("got")), [] as [PathBuf; 0]);
}

#[test]
fn a_bad_request_to_the_store_is_refused_with_its_cause() {
    let cluster = Cluster::start();
    put(&cluster, "it is served");
    let mut inbox = cluster.inbox();
    let claim = format!("{}\nother", json!({"op": "put", "digest": Digest::of(b"claimed")}));
    for (message, code) in [
        (b"\xff".to_vec(), "invalid_request"),
        (br#"{"op": "delete"}"#.into(), "invalid_request"),
        (br#"{"op": "get", "digest": "../x"}"#.into(), "invalid_request"),
        (br#"{"op": "put"}"#.into(), "invalid_request"),
        (b"{\"op\": \"put\", \"user\": \"\"}\nx".into(), "invalid_job"),
        (claim.into(), "damaged"),
        ([&b"{\"op\": \"put\"}\n"[..], &noise(1, (1 << 20) + 1)].concat(), "too_large"),
    ] {
        inbox.send("files", message);
        let answer = inbox.receive();
        assert_eq!(answer["error"]["code"], code, "{answer}");
    }
    assert_eq!(files_in(&cluster.store_dir()).len(), 2);
}
