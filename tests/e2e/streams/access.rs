//! Who gets a stream, and how many.

use fairq_common::amqp::{Exposure, Link, Names, short};
use fairq_common::streams::{Frame, Head};
use futures_util::StreamExt;
use lapin::{BasicProperties, Consumer};

use super::*;
use crate::identity::Site;
use crate::scheduling::{column, events};

/// A plain AMQP client.
struct Peer {
    link: Link,
    answers: Consumer,
    exchange: String,
}

impl Peer {
    fn new(site: &Site, name: &str) -> Self {
        block_on(async {
            let link = Link::open(&site.endpoint(name), "test", Exposure::Internal).await.unwrap();
            let options = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
            let answers = link.consume("amq.rabbitmq.reply-to", options).await.unwrap();
            Self { link, answers, exchange: site.cluster.namespace.clone() }
        })
    }

    fn send_with(&self, key: &str, id: &str, body: String, adjust: impl FnOnce(BasicProperties) -> BasicProperties) {
        let properties =
            self.link.properties().with_reply_to(short("amq.rabbitmq.reply-to")).with_correlation_id(short(id));
        block_on(self.link.send(&self.exchange, key, body.as_bytes(), adjust(properties))).unwrap();
    }

    fn send(&self, id: &str, head: Value, bytes: &str) {
        self.send_with("streams", id, format!("{head}\n{bytes}"), |same| same);
    }

    fn receive(&mut self) -> Frame {
        let answer = block_on(async { tokio::time::timeout(DEADLINE, self.answers.next()).await });
        Frame::read(answer.unwrap().unwrap().unwrap().data).unwrap()
    }

    fn refusal(&mut self) -> String {
        self.receive().head.error.expect("it was let in").code
    }
}

fn serve_as_ana(site: &Site) -> Value {
    let id = site.cluster.submit(crate::scheduling::with(echo_server(), json!({"user": site.login("ana")})));
    eventually("it listens", || site.cluster.stdout(id), |said| said == "listening\n");
    json!({"open": {"job": id, "task": 0, "to": {"port": "web"}}, "is_ping": true})
}

#[test]
fn another_user_can_neither_open_nor_read_nor_write_a_stream_and_each_opening_is_recorded() {
    let site = Site::start();
    let (cluster, open) = (&site.cluster, serve_as_ana(&site));
    let ([mut ana, mut bo], mut resume) = (["ana", "bo"].map(|name| Peer::new(&site, name)), open.clone());
    ana.send("known", open.clone(), "");
    assert!(!ana.receive().head.is_final());

    resume["open"]["resumes"] = json!(true);
    bo.send("known", json!({"at": 0, "is_ping": true}), "from bo");
    bo.send("known", json!({"is_closed": true}), "");
    for head in [open.clone(), resume] {
        bo.send("known", head, "");
        assert_eq!(bo.refusal(), "forbidden");
    }
    bo.send_with("streams", "known", open.to_string(), |it| {
        it.with_app_id(short(&format!("fairq task of {}", site.login("ana"))))
    });
    assert_eq!(bo.refusal(), "forbidden");
    let anonymous =
        BasicProperties::default().with_reply_to(short("amq.rabbitmq.reply-to")).with_correlation_id(short("known"));
    bo.send_with("streams", "known", open.to_string(), |_| anonymous);
    assert_eq!(bo.refusal(), "unauthenticated");
    for command in [
        &["attach", "1"][..],
        &["exec", "1", "--pty"],
        &["forward", "1", "web"],
        &["cp", "1:a", "."],
        &["ssh-proxy", "1"],
    ] {
        assert_has(&site.cli("bo", command).failure(), "only admins");
    }

    ana.send("known", json!({"at": 0}), "her own");
    assert_eq!(std::iter::repeat_with(|| ana.receive().bytes).find(|bytes| !bytes.is_empty()).unwrap(), b"her own");
    site.cli("ops", &["exec", "1", "--stdin", "--", "true"]).success();
    let opened = events(cluster, "stream.opened");
    assert_eq!(
        (column(&opened, "user"), column(&opened, "port")),
        (json!([site.login("ana"), site.login("ops")]), json!(["web", null]))
    );
}

#[test]
fn an_opening_is_recorded_whatever_came_before_it() {
    let site = Site::start();
    let (open, mut ops) = (serve_as_ana(&site), Peer::new(&site, "ops"));
    let mut unanswered = crate::scheduling::with(open.clone(), json!({"is_closed": true}));
    unanswered["open"]["resumes"] = json!(true);
    ops.send("quiet", unanswered, "");
    let is_answered = || {
        ops.send("quiet", open.clone(), "");
        block_on(async {
            tokio::time::timeout(std::time::Duration::from_millis(250), ops.answers.next()).await.is_ok()
        })
    };
    eventually("it is open", is_answered, |is| *is);
    assert_eq!(column(&events(&site.cluster, "stream.opened"), "user"), json!([site.login("ops")]));
}

#[test]
fn an_opening_that_is_repeated_after_the_end_makes_no_second_connection() {
    let site = Site::start();
    let (open, mut ana) = (serve_as_ana(&site), Peer::new(&site, "ana"));
    ana.send("once", open.clone(), "");
    assert!(!ana.receive().head.is_final());
    ana.send("once", json!({"error": {"code": "cut", "message": "the other end has left"}}), "");
    // The keeper's own last word may answer the first of these.
    for _ in 0..3 {
        ana.send("once", open.clone(), "");
        let refusal = std::iter::repeat_with(|| ana.receive().head.error).flatten().next().unwrap();
        assert_eq!(refusal.code, "cut");
    }
}

#[test]
fn a_client_that_comes_back_enters_no_other_attempt_and_replaces_nobody() {
    let site = Site::start();
    let (cluster, mut ana) = (&site.cluster, Peer::new(&site, "ana"));
    let shell = json!({"command": "sh", "pty": true, "user": site.login("ana")});
    let (id, waiting) =
        (running(cluster, shell.clone()), cluster.submit(crate::scheduling::with(shell, json!({"gpus": 9}))));
    let open = |job, rejoins: Option<u32>| json!({"open": {"job": job, "task": 0, "to": {"console": {"rejoins": rejoins}}}, "is_ping": true});
    for job in [id, waiting] {
        ana.send("back", open(job, Some(7)), "");
        assert_eq!(ana.refusal(), "gone");
    }
    for (mut peer, rejoins, note) in [(Peer::new(&site, "ops"), None, "begins"), (ana, Some(1), "replaced")] {
        peer.send("console", open(id, rejoins), "");
        let first = std::iter::repeat_with(|| peer.receive().bytes).find(|bytes| bytes.len() > 5).unwrap();
        assert_has(&String::from_utf8_lossy(&first), note);
    }
}

#[test]
fn a_worker_speaks_only_for_the_tasks_that_it_holds() {
    let site = Site::start();
    serve_as_ana(&site);
    let allocations: Vec<String> = redis::cmd("HVALS")
        .arg(format!("{}:allocations", site.cluster.namespace))
        .query(&mut site.cluster.redis())
        .unwrap();
    let token = serde_json::from_str::<Value>(&allocations[0]).unwrap()["token"].take();
    for (worker, job, refusal) in [("w1", 1, None), ("w2", 1, Some("forbidden")), ("w1", 2, Some("forbidden"))] {
        let mut peer = Peer { exchange: Names::new(&site.cluster.namespace).reports, ..Peer::new(&site, worker) };
        let grant = json!({"token": token, "job": job, "task": 0}).to_string();
        let as_task = |it: BasicProperties| it.with_app_id(short(&grant)).with_type(short("express.request"));
        peer.send_with("tasks", "a", json!({"op": "status", "job": 1}).to_string(), as_task);
        assert_eq!(peer.receive().head.error.map(|it| it.code).as_deref(), refusal, "{worker} {job}");
    }
}

#[test]
fn a_job_has_a_limit_of_streams_and_a_bad_frame_is_refused() {
    let site = Site::start();
    let (open, mut ana) = (serve_as_ana(&site), Peer::new(&site, "ana"));
    (0..257).for_each(|number| ana.send(&number.to_string(), open.clone(), ""));
    let Head { error, .. } = std::iter::repeat_with(|| ana.receive().head).find(Head::is_final).unwrap();
    assert_eq!(error.unwrap().message, "a job may have 256 streams open at once");
    assert_eq!(
        site.cluster.cli(&["run", "--stdin", "--", "cat"]).stdin("another job's").run().success(),
        "another job's"
    );

    let mut ana = Peer::new(&site, "ana");
    for (head, bytes, code) in [
        (json!("text"), 0, "invalid_request"),
        (json!({"at": -1}), 0, "invalid_request"),
        (json!({}), 300_000, "too_large"),
    ] {
        ana.send("bad", head, &"x".repeat(bytes));
        assert_eq!(ana.refusal(), code);
    }
}
