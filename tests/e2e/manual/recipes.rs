//! The tutorial and the recipes, as they are written. `scripts/test-examples` installs what the ignored ones need, and
//! runs them. `scripts/test-systemd` follows the recipe for a lab.

use std::env;

use super::page::Page;
use crate::accounts::free_port;
use crate::examples::python;
use crate::harness::*;
use crate::streams::Screen;
use crate::surprises::assert_has;

fn lab(config: &str) -> Cluster {
    let cluster = Cluster::new();
    cluster.scheduler().config(config).start();
    for name in ["gpu-1", "gpu-2"] {
        cluster.worker(name).args(["--fake-gpus", "2x24GiB", "--address", "127.0.0.1"]).start();
    }
    cluster
}

fn last_job(cluster: &Cluster) -> u64 {
    cluster.list(json!({"op": "jobs"}))[0]["id"].as_u64().unwrap()
}

#[test]
fn the_tutorial() {
    let (cluster, address) = (Cluster::new(), format!("127.0.0.1:{}", free_port()));
    let mut page = Page::open(&cluster, "tutorial.md", &[("10.0.0.5", &address)]);
    let forget_the_harness = "unset FAIRQ_AMQP FAIRQ_NAMESPACE";
    cluster.write(cluster.home().join("forget"), forget_the_harness);
    page.variables.push(("BASH_ENV", cluster.home().join("forget").into()));
    let start_dev = |page: &mut Page| {
        let line = page.next("sh");
        crate::dev::once_ready(page.start(&format!("exec {line}")))
    };

    let dev = start_dev(&mut page);
    assert_has(&page.run(), "dev-1 lends me GPU-");
    assert_has(&page.run(), "train.py");
    page.run();
    assert_has(&page.run(), "2.965");
    let mut screen = Screen::open(&cluster, &format!("{forget_the_harness}; {}", page.next("sh")));
    assert_eq!(screen.press("echo $CUDA_VISIBLE_DEVICES\r").expect("GPU-").press("exit\r").finish(), 0);

    dev.signal(Signal::INT);
    dev.finish().success();
    start_dev(&mut page);
    let line = page.run();
    page.start(&line).wait_for_log("joined the cluster");
    let output = page.run();
    assert!(output.contains("second") && output.contains("2.9999"), "{output}");
}

#[test]
fn a_sweep() {
    let cluster = lab("");
    let mut page = Page::open(&cluster, "recipes/sweep.md", &[]);
    assert_eq!(page.run().matches("has diverged").count(), 1);
    page.run();
    assert_eq!(cluster.read("results.csv").matches("succeeded").count(), 6);
    assert!(cluster.read("weights/4/weights.txt").starts_with("2.7"));
}

#[test]
fn a_nightly_pipeline() {
    let cluster = lab("");
    let endpoints = python(&cluster).args([source("tests/e2e/stand_ins/endpoints.py")]).spawn();
    let port = serde_json::from_str::<Value>(&endpoints.wait_for_stdout("}\n")).unwrap()["http"].take();
    let mut page =
        Page::open(&cluster, "recipes/nightly.md", &[("https://chat.example", &format!("http://127.0.0.1:{port}"))]);
    page.run();
    page.run();
    assert_has(&endpoints.wait_for_stdout("failed"), "job 6 `check`");
    assert_has(&page.run(), "nightly");
    let check = cluster.wait(9);
    assert!(check["state"] == "succeeded" && check["schedule"] == "nightly", "{check}");
}

#[test]
fn moving_from_slurm() {
    let cluster = lab("");
    let mut page = Page::open(&cluster, "recipes/from-slurm.md", &[]);
    cluster.request(json!({"op": "apply_config", "text": page.next("toml")}));
    page.run();
    let output = page.run();
    assert!(output.matches("COMPLETED").count() >= 3 && output.ends_with("fold 2 of job 1\n"), "{output}");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_weeks_training() {
    let cluster = lab("");
    let mut page = Page::open(&cluster, "recipes/long-training.md", &[]);
    page.run();
    eventually("it trains", || cluster.stdout(last_job(&cluster)), |text| text == "starting at step 0\n");
    page.run();
    let output = page.run();
    assert!(output.contains("starting at step") && !output.contains("step 0\n"), "{output}");
    assert!(cluster.path("model.pt").exists());
}

#[test]
#[ignore = "needs PyTorch"]
fn several_nodes() {
    let cluster = lab("vars.GLOO_SOCKET_IFNAME = 'lo'");
    let output = Page::open(&cluster, "recipes/nodes.md", &[]).run();
    (0..4).for_each(|rank| assert_has(&output, &format!("process {rank} of 4 is done")));
    assert!(cluster.path("0/model.pt").exists());
}

#[test]
#[ignore = "needs JupyterLab"]
fn jupyter() {
    let (cluster, port) = (lab(""), free_port().to_string());
    cluster.write(cluster.home().join(".jupyter/jupyter_server_config.py"), "c.ServerApp.allow_root = True");
    let mut page = Page::open(&cluster, "recipes/jupyter.md", &[("8888", &port)]);
    let link = page.run();
    page.run();
    let fetch = |link: &str| cluster.program("curl").args(["--silent", "--noproxy", "*", link.trim()]).run().stdout;
    eventually("it serves", || fetch(&link.replace("/lab?", "/api/status?")), |page| page.contains("\"kernels\""));
    page.run();
    assert_eq!(cluster.wait(last_job(&cluster))["state"], "cancelled");
}

#[test]
#[ignore = "needs sentence-transformers, and downloads a model"]
fn embedding() {
    let hub = env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("SSL_"));
    let cluster = lab(&hub.map(|(name, value)| format!("vars.{name} = {value:?}\n")).collect::<String>());
    let mut page = Page::open(&cluster, "recipes/embedding.md", &[]);
    page.variables.push(("PYTHONPATH", source("python/src").into()));
    page.run();
    assert!(std::fs::metadata(cluster.path("vectors.npy")).unwrap().len() > 1000 * 384 * 4);
}
