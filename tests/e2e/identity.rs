//! `require_identity` and the broker's roles, with real broker accounts.

use std::fmt::Debug;

use fairq_common::amqp::{Exposure, Link, Names, short};
use fairq_common::{Client, Endpoint, Error};
use futures_util::StreamExt;
use lapin::BasicProperties;
use lapin::options::{BasicConsumeOptions, ConfirmSelectOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use redis::Commands;

use crate::harness::*;
use crate::scheduling::{column, sleeper, with};

/// A cluster whose scheduler and worker have no more than their roles. `ops` is its admin.
pub struct Site {
    pub cluster: Cluster,
    names: Names,
}

impl Site {
    pub fn start() -> Self {
        let cluster = Cluster::new();
        let site = Self { names: Names::new(&cluster.namespace), cluster };
        let cluster = &site.cluster;
        let roles = [
            ("ana", "client"),
            ("bo", "client"),
            ("ops", "client"),
            ("watcher", "observer"),
            ("w1", "worker"),
            ("w2", "worker"),
            ("leader", "scheduler"),
        ];
        let users = roles.map(|(name, _)| json!({"name": site.login(name), "password": "secret", "tags": ""}));
        let entry = |(name, role): &(&str, &str)| {
            cluster.run(&["--json", "permissions", role, &site.login(name)]).json()["permissions"][0].take()
        };
        // All but the first go in at once, since each run of rabbitmqctl is slow.
        let definitions = json!({"users": users, "permissions": roles[1..].iter().map(entry).collect::<Value>()});
        let file = cluster.write("definitions.json", definitions.to_string());
        cluster.broker().rabbitmqctl(&["import_definitions", file.to_str().unwrap()]);
        let line =
            cluster.cli(&["permissions", "client", &site.login("ana")]).without_env("FAIRQ_AMQP").run().success();
        let script = format!("rabbitmqctl() {{ printf '%s\\n' \"$@\"; }}; {line}");
        let arguments = cluster.program("sh").args(["-c", &script]).run().success();
        cluster.broker().rabbitmqctl(&arguments.lines().collect::<Vec<_>>());

        let admins = json!([cluster.endpoint().login(), site.login("ops")]);
        let config = format!("require_identity = true\nadmins = {admins}\n[queues.outside]\npolicy = 'external'");
        cluster.scheduler().config(&config).env("FAIRQ_AMQP", site.url("leader")).start();
        cluster.worker("w1").env("FAIRQ_AMQP", site.url("w1")).start();
        site
    }

    pub fn login(&self, name: &str) -> String {
        format!("{}-{name}", self.cluster.namespace)
    }

    pub fn url(&self, name: &str) -> String {
        format!("amqp://{}:secret@127.0.0.1:{}", self.login(name), self.cluster.broker().port())
    }

    pub fn endpoint(&self, name: &str) -> Endpoint {
        Endpoint::new(&self.url(name), &self.cluster.namespace).unwrap()
    }

    pub fn cli(&self, name: &str, arguments: &[&str]) -> Output {
        self.cluster.cli(arguments).env("FAIRQ_AMQP", self.url(name)).run()
    }

    fn link(&self, name: &str) -> Link {
        block_on(async {
            let link = Link::open(&self.endpoint(name), "test", Exposure::Clients).await.unwrap();
            link.channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
            link
        })
    }

    /// Sends a message, and waits until the broker has taken it or refused it.
    fn publish(
        &self,
        name: &str,
        (exchange, key): (&str, &str),
        body: &Value,
        adjust: impl FnOnce(BasicProperties) -> BasicProperties,
    ) -> Result<(), lapin::Error> {
        let link = self.link(name);
        let (body, properties) = (body.to_string(), adjust(link.properties()));
        block_on(async {
            let options = Default::default();
            link.channel
                .basic_publish(short(exchange), short(key), options, body.as_bytes(), properties)
                .await?
                .await?;
            link.close().await;
            Ok(())
        })
    }

    fn bind(&self, name: &str, prefix: &str, exchange: &str) -> Result<(), Error> {
        let link = self.link(name);
        block_on(link.listen(prefix, exchange, &["all"])).map(drop)
    }

    fn consume(&self, name: &str, queue: &str) -> Result<(), Error> {
        let link = self.link(name);
        block_on(link.consume(queue, BasicConsumeOptions::default())).map(drop)
    }

    /// Declares a queue whose expired messages the broker would publish to `exchange`.
    fn dead_letter(&self, name: &str, prefix: &str, exchange: &str) -> Result<(), lapin::Error> {
        let mut arguments = FieldTable::default();
        arguments.insert(short("x-dead-letter-exchange"), AMQPValue::LongString(exchange.into()));
        let (link, options) = (self.link(name), QueueDeclareOptions { exclusive: true, ..Default::default() });
        block_on(link.channel.queue_declare(short(&format!("{prefix}x")), options, arguments)).map(drop)
    }
}

#[track_caller]
fn assert_denied(result: Result<(), impl Debug>, words: &str) {
    let error = format!("{:?}", result.expect_err("the broker allowed it"));
    assert!(error.contains(words), "{error}");
}

#[test]
fn each_role_does_its_own_work_and_nothing_else() {
    let site = Site::start();
    let watcher = site.link("watcher");
    let mut feed = block_on(watcher.listen(&site.names.client_queues, &site.names.events, &[""])).unwrap();
    assert_eq!(site.cli("ana", &["run", "--", "echo", "hello"]).success(), "hello\n");
    let heard = block_on(async { tokio::time::timeout(DEADLINE, feed.next()).await }).unwrap().unwrap().unwrap();
    assert!(heard.data.starts_with(br#"{"events":["#));
    let mut unnamed = site.cluster.inbox();
    unnamed.send("submit", r#"{"command": "true"}"#);
    assert_eq!(unnamed.receive()["error"]["code"], "unauthenticated");

    let job = site.cli("ana", &["submit", "--key", "k", "--", "sleep", "600"]).success().trim().parse().unwrap();
    assert_eq!(site.cluster.wait_for_state(job, "running")["user"], site.login("ana"));
    the_scheduler_keeps_users_apart(&site, job);
    the_broker_keeps_roles_apart(&site);
    no_reply_goes_to_an_internal_queue(&site);
    only_a_workers_own_account_reports_for_it(&site, job);
}

fn the_scheduler_keeps_users_apart(site: &Site, job: u64) {
    let (cluster, ana) = (&site.cluster, site.login("ana"));
    let bo = block_on(Client::connect(&site.endpoint("bo"))).unwrap();
    let is_forbidden = |error: &Error| matches!(error, Error::Refused(refusal) if refusal.code == "forbidden");
    let mut requests = vec![
        json!({"op": "status", "key": "k", "user": ana}),
        json!({"op": "jobs", "user": ana}),
        json!({"op": "update", "job": job, "hold": true}),
        json!({"op": "exec", "job": job, "hosts": ["w1"], "command": "id"}),
        json!({"op": "place", "job": job, "workers": ["w1"]}),
        json!({"op": "apply_config", "text": ""}),
        json!({"op": "drain", "worker": "w1"}),
        json!({"op": "drain", "queue": "default"}),
        json!({"op": "set_resource", "name": "x", "total": 1}),
    ];
    requests.extend(["config", "snapshot", "events"].map(|op| json!({"op": op})));
    // The job before it has ended, and is read from the store.
    for id in [job, job - 1] {
        requests.extend(["status", "wait", "tasks", "logs", "cancel", "retry"].map(|op| json!({"op": op, "job": id})));
    }
    for request in requests {
        let answer = block_on(bo.request_within::<Value>(&request, DEADLINE));
        assert!(answer.as_ref().is_err_and(is_forbidden), "{request} got {answer:?}");
    }
    for fields in [json!({"user": ana}), json!({"after": [job]})] {
        let answer = block_on(bo.submit(&sleeper(fields.clone())));
        assert!(answer.as_ref().is_err_and(is_forbidden), "{fields} got {answer:?}");
    }
    let pose = |properties: BasicProperties| properties.with_user_id(short(&ana));
    assert_denied(site.publish("bo", (&site.names.intake, "submit"), &sleeper(json!({})), pose), "user_id");
    let mut unnamed = cluster.inbox();
    unnamed.send("request", json!({"op": "cancel", "job": job}).to_string());
    assert_eq!(unnamed.receive()["error"]["code"], "unauthenticated");

    let listed =
        |name, arguments: &[&str], list: &str| site.cli(name, arguments).json()[list].as_array().unwrap().len();
    assert_eq!(["bo", "ana", "ops"].map(|name| listed(name, &["--json", "jobs"], "jobs")), [0, 2, 2]);
    assert_eq!(["bo", "ana"].map(|name| listed(name, &["--json", "jobs", "--rejected"], "rejected")), [2, 0]);
    assert!(site.cli("bo", &["events"]).failure().contains("only admins"));
    assert!(site.cli("ops", &["events"]).success().contains("job.submitted"));
    assert_eq!(site.cli("ops", &["logs", &(job - 1).to_string()]).success(), "hello\n");
    assert!(site.cli("bo", &["config", "check", "cluster.toml"]).stderr.contains("only the file was checked"));
    assert_eq!(cluster.status(job)["state"], "running");
}

fn the_broker_keeps_roles_apart(site: &Site) {
    let names = &site.names;
    let (inbox, own) = (&names.client_queues, &names.worker_queues);
    let denied = |result: Result<(), lapin::Error>| assert_denied(result, "ACCESS_REFUSED");
    let refused = |result: Result<(), Error>| assert_denied(result, "ACCESS_REFUSED");
    for (name, prefix, closed) in
        [("bo", inbox, &names.reports), ("watcher", inbox, &names.reports), ("w2", own, &names.intake)]
    {
        for exchange in ["", "amq.direct", names.orders.as_str(), &names.events, &names.dead, closed] {
            denied(site.publish(name, (exchange, &names.submit_queue), &json!({}), |properties| properties));
            denied(site.dead_letter(name, prefix, exchange));
        }
        for exchange in [&names.intake, &names.reports, &names.dead] {
            refused(site.bind(name, prefix, exchange));
        }
        for queue in [&names.submit_queue, &names.request_queue, &names.dead] {
            refused(site.consume(name, queue));
        }
        refused(site.bind(name, &names.leader_queues, &names.orders));
    }
    for (name, prefix, exchange) in [
        ("bo", inbox, &names.orders),
        ("bo", own, &names.orders),
        ("bo", inbox, &names.events),
        ("watcher", inbox, &names.orders),
        ("w2", own, &names.events),
    ] {
        refused(site.bind(name, prefix, exchange));
    }
    // A worker's queue is closed to clients by their role, and to other workers by being exclusive.
    let first = site.link("w1");
    let orders = block_on(first.listen(own, &names.orders, &["x"])).unwrap();
    refused(site.consume("bo", orders.queue().as_str()));
    assert_denied(site.consume("w2", orders.queue().as_str()), "RESOURCE_LOCKED");
    denied(site.publish("leader", ("amq.direct", "x"), &json!({}), |properties| properties));
}

fn no_reply_goes_to_an_internal_queue(site: &Site) {
    let names = &site.names;
    let worker = site.link("w2");
    let mut orders = block_on(worker.listen(&names.worker_queues, &names.orders, &["last"])).unwrap();
    let aims =
        [orders.queue().to_string(), names.submit_queue.clone(), names.request_queue.clone(), names.dead.clone()];
    for queue in &aims {
        for (key, body) in [("request", json!({"op": "summary"})), ("submit", sleeper(json!({})))] {
            site.publish("ana", (&names.intake, key), &body, |properties| properties.with_reply_to(short(queue)))
                .unwrap();
        }
    }
    let rejected = || site.cluster.list(json!({"op": "rejected"}));
    let aimed = |all: &Vec<Value>| all.iter().filter(|message| message["error"]["field"] == "reply_to").count();
    let all = eventually("all four are refused", rejected, |all| aimed(all) == 4);
    // An answer in the submit queue or among the dead letters would be refused in its turn.
    assert!(all.iter().all(|message| !message["body"].as_str().unwrap().contains("\"ok\"")), "{all:?}");
    site.publish("leader", (&names.orders, "last"), &json!("last"), |properties| properties).unwrap();
    assert_eq!(block_on(orders.next()).unwrap().unwrap().data, b"\"last\"");
}

fn only_a_workers_own_account_reports_for_it(site: &Site, job: u64) {
    let (cluster, namespace) = (&site.cluster, &site.cluster.namespace);
    let record: String = cluster.redis().hget(format!("{namespace}:workers"), "w1").unwrap();
    let incarnation = serde_json::from_str::<Value>(&record).unwrap()["incarnation"].take();
    let tokens: Vec<String> = cluster.redis().hkeys(format!("{namespace}:allocations")).unwrap();
    let token = u64::from_str_radix(&tokens[0], 16).unwrap();
    let report = json!({"token": token, "revision": 99, "keep": 1, "outcomes": [{"micros": 1, "exit_code": 0}]});
    let message = json!({"worker": "w1", "incarnation": incarnation, "reports": [report]});
    let send = |name, body: &Value| site.publish(name, (&site.names.reports, "report"), body, |same| same).unwrap();
    let ignored = || cluster.request(json!({"op": "summary"}))["ignored_reports"].as_u64().unwrap();

    let before = ignored();
    let offer = json!({"cpus": 1000, "memory": 1 << 30});
    let heartbeat = json!({"number": 1, "offer": offer, "phase": "serving", "held": []});
    let as_itself = json!({"worker": "w2", "incarnation": {"home": 1, "count": 1, "id": 1}, "heartbeat": heartbeat});
    // An offer is repeated in events and snapshots, which one worker must not be able to swell.
    let mut swollen = with(as_itself.clone(), json!({"worker": "swollen"}));
    swollen["heartbeat"]["offer"]["labels"] = json!({"x": "y".repeat(1 << 20)});
    for body in [swollen, json!("nonsense"), message.clone(), with(message.clone(), as_itself)] {
        send("w2", &body);
    }
    eventually("both forged reports are ignored", ignored, |count| *count >= before + 2);
    assert_eq!(column(&cluster.list(json!({"op": "workers"})), "name"), json!(["w1", "w2"]));
    assert_eq!(cluster.status(job)["state"], "running");
    // The same message counts from the worker's own account.
    send("w1", &message);
    assert_eq!(cluster.wait(job)["state"], "succeeded");
}

#[test]
fn not_even_an_admin_sees_anothers_variables_and_a_bulk_change_stays_with_ones_own_jobs() {
    let site = Site::start();
    for name in ["ana", "bo", "ops"] {
        site.cli(name, &["submit", "--cpus", "99", "-e", "TOKEN=hunter2", "--", "true"]).success();
    }
    assert!(site.cli("ana", &["show", "1"]).success().contains("hunter2"));
    assert!(!site.cli("ops", &["show", "1", "--user", &site.login("ana")]).success().contains("hunter2"));
    assert!(site.cli("bo", &["show", "1"]).failure().contains("another user's"));
    assert!(site.cli("bo", &["cancel", "--user", &site.login("ana")]).failure().contains("only admins"));
    for name in ["bo", "ops"] {
        assert_eq!(site.cli(name, &["cancel", "1-3"]).success(), "cancelled 1 job\n");
    }
    assert_eq!(site.cli("ops", &["cancel", "--user", &site.login("ana")]).success(), "cancelled 1 job\n");
    assert_eq!(site.cluster.status(1)["reason"]["message"], format!("cancelled by {}", site.login("ops")));
    assert!(site.cli("bo", &["update", "1", "--cpus", "1"]).failure().contains("only admins"));
}

#[test]
fn slurms_commands_need_no_admin() {
    let site = Site::start();
    let (admins, ana) = (json!([site.cluster.endpoint().login()]), site.login("ana"));
    let rest =
        "host_groups.first = ['w1*']\nqueues.near = { hosts = ['first'], max_time = '90m' }\nqueues.far.hosts = ['w2']";
    let text = format!("require_identity = true\nadmins = {admins}\nuser_groups.vision.members = ['{ana}']\n{rest}");
    site.cluster.request(json!({"op": "apply_config", "text": text}));
    let slurm = |line: &str| site.cli("ana", &Vec::from_iter(["slurm"].into_iter().chain(line.split(' ')))).success();
    assert_eq!(slurm("sinfo --noheader --partition near --format %P,%l,%N"), "near,1:30:00,w1\n");
    assert!(slurm("scontrol show node w1").contains("Partitions=default,near"));
    assert!(slurm("sshare").contains("vision"));
    for line in
        ["scontrol show partition", "sacctmgr show user", "sbatch --exclusive --wait --wrap true", "squeue", "sacct"]
    {
        slurm(line);
    }
}
