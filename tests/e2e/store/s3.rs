//! The store in SeaweedFS. `scripts/test` runs this where there is a `weed`.

use std::net::{TcpListener, TcpStream};

use super::checkpoints::{TRAIL, is_ready};
use super::*;
use crate::surprises::assert_has;

const SECRET: &str = "s3/cret+Zq7";

/// Gives the server, and its port for S3.
fn start_server(cluster: &Cluster) -> (Daemon, u16) {
    let keys = json!([{"accessKey": "key", "secretKey": SECRET}]);
    let identities = json!({"identities": [{"name": "fairq", "credentials": keys, "actions": ["Admin"]}]});
    cluster.write("weed/s3.json", identities.to_string());
    let flags = ["s3", "master", "volume", "filer"].map(|part| [format!("-{part}.port"), format!("-{part}.port.grpc")]);
    let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
    let fixed = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64 \
        -volume.max=0 -s3 -s3.config=s3.json -s3.port.iceberg=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock";
    let server = cluster.program("weed").current_dir(cluster.path("weed")).args(fixed.split(' '));
    let server = server.args(flags.concat().iter().zip(ports).map(|(flag, port)| format!("{flag}={port}"))).spawn();
    eventually("S3 is served", || TcpStream::connect(("127.0.0.1", ports[0])).is_ok(), |is| *is);
    (server, ports[0])
}

#[test]
#[ignore = "needs SeaweedFS"]
fn s3_holds_everything_across_a_takeover_and_an_outage_of_its_own() {
    let cluster = Cluster::new();
    let (server, port) = start_server(&cluster);
    let scheduler = |secret: &str| {
        let place = format!("s3://key:{}@fairq/lab?endpoint=http://127.0.0.1:{port}", secret.replace('/', "%2F"));
        cluster.scheduler().config("files_delay = '3s'").env("FAIRQ_FILES", place).start()
    };
    let mistaken = scheduler("wrong-Zq7");
    cluster.write("app/in.bin", noise(1, 5 << 20));
    let refusal = in_app(&cluster, &["submit", "--upload", "--", "true"]).run().failure();
    assert_has(&refusal, "file store");
    let said = mistaken.stop().stderr + &refusal;
    assert!(said.contains("403") && !said.contains("Zq7"), "{said}");

    let [leader, _standby] = [(); 2].map(|()| scheduler(SECRET));
    cluster.worker("w1").args(["--max-cache", "1MiB"]).start();
    let id = submit_app(&cluster, &["--checkpoint", "ckpt", "--collect", "in.bin", "-c", TRAIL]);
    for attempt in [1, 2] {
        is_ready(&cluster, id, 0, attempt);
        if attempt == 1 {
            server.restart()
        } else {
            leader.kill()
        }
        // A requeue that crosses a takeover is refused.
        cluster.status(id);
        cluster.request(json!({"op": "requeue", "job": id}));
    }
    succeeds(&cluster, id);
    assert_eq!(cluster.stdout(id), "w1\nw1\nw1\n");
    cluster.run(&["get", &id.to_string(), "got"]).success();
    shell(&cluster, "cmp in.bin ../got/in.bin");

    let unneeded = put(&cluster, "unneeded");
    let used = || cluster.request(json!({"op": "store", "user": "ana"}))["used"].take();
    eventually("cleaning works", used, |used| *used == 0);
    let gone = ask(&cluster.endpoint(), "ana", Op::Get { digest: unneeded, tree: None }, &[]);
    assert_eq!((gone.unwrap_err().code.as_str(), cluster.store_dir().exists()), ("not_found", false));
}
