//! The examples of the README and the manual.

mod page;
mod recipes;

use std::fs;

use crate::harness::*;

/// These start a daemon, never end, or need other hosts or a person, so only their flags are checked here.
const NOT_RUN: [&str; 12] = [
    "dev",
    "worker",
    "spool",
    "setup",
    "accounts",
    "doctor",
    "events -f",
    "exec 17",
    "run --image",
    "shell",
    "cp",
    "forward",
];

/// Each page's name and text.
fn pages() -> Vec<(String, String)> {
    let within = |folder| {
        fs::read_dir(source(folder)).unwrap().map(move |it| format!("{folder}/{}", it.unwrap().file_name().display()))
    };
    let mut names =
        Vec::from_iter(["docs", "docs/recipes"].into_iter().flat_map(within).filter(|name| name.ends_with(".md")));
    names.sort();
    names.insert(0, "README.md".into());
    names.into_iter().map(|name| (name.clone(), fs::read_to_string(source(&name)).unwrap())).collect()
}

fn blocks(language: &str) -> Vec<String> {
    let own = |(_, text): (String, String)| -> Vec<String> {
        let fenced = text.split("```").skip(1).step_by(2);
        fenced.filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.to_owned())).collect()
    };
    let has_own_test = |name: &str| name.contains("/recipes/") || name.ends_with("/tutorial.md");
    let blocks: Vec<String> = pages().into_iter().filter(|(name, _)| !has_own_test(name)).flat_map(own).collect();
    assert!(!blocks.is_empty(), "{language}");
    blocks
}

fn commands() -> Vec<String> {
    let shell = blocks("sh").concat();
    let tables = fs::read_to_string(source("docs/migrating.md")).unwrap();
    let cells = tables.lines().filter(|line| line.starts_with('|')).flat_map(|line| line.split('`').skip(1).step_by(2));
    let is_ours = |line: &&str| line.starts_with("fairq ") || line.starts_with("amqp-publish ");
    shell.lines().chain(cells).filter(is_ours).map(|line| line.split("  #").next().unwrap().trim().into()).collect()
}

/// The example, with the real Python.
fn warm_function() -> String {
    let (path, example) = (std::env::var("PATH").unwrap(), source("examples/warm_function.py"));
    format!("/usr/bin/env PATH={path} python3 {}", example.display())
}

/// Has the files, programs and workers that the examples speak of. The programs do nothing.
fn lab() -> (Cluster, String) {
    let cluster = Cluster::new();
    fs::create_dir(cluster.path("bin")).unwrap();
    for program in ["python", "python3", "nvidia-smi", "torchrun", "jupyter", "vllm", "curl", "rsync", "rabbitmqctl"] {
        std::os::unix::fs::symlink("/bin/true", cluster.path("bin").join(program)).unwrap();
    }
    let path =
        format!("{}:{}:/usr/bin:/bin", cluster.path("bin").display(), cluster.fairq().parent().unwrap().display());
    for (name, text) in [
        ("sweep.sh train.sh report.sh cleanup.sh", "true"),
        ("pipeline.yaml", "- {name: a, command: python a.py}\n- {command: python b.py, after: {name: a}}"),
        ("urls.txt texts.jsonl token.txt", "\"one\"\n\"two\""),
        ("runs.csv", "model\nsmall"),
        ("new.toml", "[resources]\nmatlab = 4"),
        ("LOG.swf.gz", "; MaxProcs: 4\n1 0 -1 100 4 -1 -1 4 200 -1 1 7"),
        ("NODES.csv", "sn,cpu_milli,memory_mib,gpu,model\nn0,8000,1000,2,T4"),
        ("PODS.csv", "cpu_milli,memory_mib,num_gpu,gpu_milli\n1000,10,1,500"),
    ] {
        name.split(' ').for_each(|name| drop(cluster.write(name, text)));
    }
    let endpoints = crate::examples::python(&cluster).args([source("tests/e2e/stand_ins/endpoints.py")]).spawn();
    let port = serde_json::from_str::<Value>(&endpoints.wait_for_stdout("}\n")).unwrap()["http"].take();
    let config = format!("[resources]\nmatlab = 4\n[channels.team]\nwebhook = 'http://127.0.0.1:{port}/team'");
    cluster.scheduler().config(&config).start();
    let [embed, sentiment] = ["embed", "sentiment"].map(|name| format!("--function={name}={}", warm_function()));
    for name in ["gpu-1", "gpu-2"] {
        let flags = ["--cpus", "16", "--memory", "128GiB", "--fake-gpus", "4x80GiB", &embed, &sentiment];
        cluster.worker(name).args(flags).args(["--label", "rack=a"]).env("PATH", &path).start();
    }
    (cluster, path)
}

#[test]
fn the_commands_work() {
    let (cluster, path) = lab();
    let running = cluster.submit(json!({"command": "sleep 600"}));
    cluster.wait_for_state(running, "running");
    let commands = commands();
    assert!(commands.len() > 50, "{commands:?}");
    for mut line in commands {
        if NOT_RUN.iter().any(|start| format!("{line} ").starts_with(&format!("fairq {start} "))) {
            let end = [" -- ", " | ", " > "].iter().filter_map(|mark| line.find(mark)).min();
            line = format!("{} --help", &line[..end.unwrap_or(line.len())]);
        }
        if line.starts_with("fairq reserve add") {
            eventually(
                "no card is held",
                || cluster.request(json!({"op": "summary"})),
                |it| it["gpus"]["in_use"] == 0.0,
            );
        }
        let line = line.replace("-e fairq ", "-e $FAIRQ_NAMESPACE ").replace("--mount /data", "--mount $PWD");
        let line = line.replace("python3 examples/warm_function.py", &warm_function());
        let output = cluster.program("bash").args(["-o", "pipefail", "-c", &line]).env("PATH", &path).run();
        assert_eq!(output.code, 0, "{line}\n{}", output.stderr);
    }
    for job in cluster.list(json!({"op": "jobs"})) {
        let job = cluster.wait(job["id"].as_u64().unwrap());
        let is_cancelled_as_told = job["id"] == running || job["reason"]["code"] == "dependency_failed";
        assert!(job["state"] == "succeeded" || is_cancelled_as_told, "{job}");
    }
    assert_eq!(cluster.list(json!({"op": "rejected"})), [] as [Value; 0]);
}

#[test]
fn the_jobs_and_settings_are_accepted() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let json = blocks("json").concat();
    let values = serde_json::Deserializer::from_str(&json).into_iter::<Value>().map(Result::unwrap);
    let is_job =
        |value: &Value| value.is_array() || ["command", "function"].iter().any(|field| value.get(field).is_some());
    let answers: Vec<Value> = values.filter(is_job).map(|job| cluster.try_submit(job)).collect();
    assert!(answers.len() > 5 && answers.iter().all(|answer| answer["ok"] == true), "{answers:?}");
    for job in blocks("yaml").iter().filter(|text| text.contains("command:")) {
        cluster.write("job.yaml", job);
        cluster.run(&["submit", "job.yaml"]).success();
    }
    for settings in blocks("toml").iter().filter(|text| !text.contains("amqp")) {
        cluster.write("cluster.toml", settings);
        cluster.run(&["config", "check", "cluster.toml"]).success();
    }
}

#[test]
fn links_lead_to_files_and_headings_that_exist() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|sign: char| !sign.is_alphanumeric() && !"-_".contains(sign), "")
    };
    for (page, text) in pages() {
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, heading) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { source(&page) } else { source(&page).with_file_name(file) };
            assert!(file.exists(), "{page}: {target}");
            let has_heading = || {
                fs::read_to_string(&file).unwrap().lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(heading.is_empty() || has_heading(), "{page}: {target}");
        }
    }
}

#[test]
fn the_table_of_contents_has_every_page() {
    let contents = fs::read_to_string(source("docs/SUMMARY.md")).unwrap();
    for page in pages().iter().filter_map(|(name, _)| name.strip_prefix("docs/")) {
        assert!(page == "SUMMARY.md" || contents.contains(&format!("]({page})")), "{page}");
    }
}
