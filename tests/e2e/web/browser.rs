//! The dashboard in headless Chromium, which `scripts/install-tools` installs.

use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;

use crate::harness::*;

/// Its processes end with the cluster's.
struct Browser(Client);

impl Browser {
    fn start(cluster: &Cluster) -> Self {
        let driver = cluster.program("chromedriver").args(["--port=0"]).spawn();
        let said = driver.wait_for_stdout("successfully on port ");
        let port: String = said.rsplit("on port ").next().unwrap().chars().take_while(char::is_ascii_digit).collect();
        let profile = format!("--user-data-dir={}", cluster.path("chromium").display());
        // It can find no host by name, so it reaches nothing but the address that it is given.
        let offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
        let arguments = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", offline, &profile];
        let wishes = json!({"goog:chromeOptions": {"args": arguments}, "timeouts": {"implicit": DEADLINE.as_millis()}});
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities(wishes.as_object().unwrap().clone());
        Self(block_on(builder.connect(&format!("http://127.0.0.1:{port}"))).unwrap())
    }

    #[track_caller]
    fn type_in(&self, selector: &str, keys: &str) {
        block_on(async { self.0.find(Locator::Css(selector)).await?.send_keys(keys).await }).unwrap();
    }

    /// Waits until a JavaScript expression is `wanted`.
    #[track_caller]
    fn expect(&self, expression: &str, wanted: impl Into<Value>) {
        let (script, wanted) =
            (format!("const $ = (s) => document.querySelector(s); return {expression}"), wanted.into());
        let look = || block_on(self.0.execute(&script, Vec::new())).map_err(|error| error.to_string());
        eventually(expression, look, |seen| seen.as_ref() == Ok(&wanted)).ok();
    }
}

#[test]
fn a_visitor_submits_watches_the_log_grow_cancels_and_is_told_of_an_outage() {
    const ENTER: &str = "\u{e007}";
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().args(["--http", "0"]).start();
    let (browser, endpoint) = (Browser::start(&cluster), cluster.endpoint());
    block_on(browser.0.goto(&format!("{}/submit", scheduler.http().url))).unwrap();
    browser.type_in("[name=login]", endpoint.login());
    browser.type_in("[name=password]", &format!("{}{ENTER}", endpoint.password()));

    let go = cluster.path("go");
    let odd = r"printf '<b>\033[31mred\033[0m \033]0;title\007\n10%%\r99%%\n'";
    let command = format!("echo one; until [ -e {} ]; do sleep 0.05; done; {odd}; sleep 600", go.display());
    browser.type_in("[name=command]", &command);
    browser.type_in("[name=name]", &format!("<img src=x>{ENTER}"));
    browser.expect("$('h1').textContent", "<img src=x> pending");
    browser.expect("$('#why').textContent.includes('worker')", true);
    browser.type_in("[name=priority]", "5");
    let typed = block_on(browser.0.execute("return document.activeElement.value", Vec::new())).unwrap();

    cluster.worker("w1").start();
    browser.expect("$('[data-stream=stdout]').textContent", "one\n");
    cluster.write("go", "");
    browser.expect("$('[data-stream=stdout]').textContent", "one\n<b>red ␛]0;title␇\n99%\n");
    browser.expect("[$('h1 .state').textContent, $('#pulse').textContent]", json!(["running", "Live"]));
    browser.expect("document.activeElement.value", typed);

    browser.type_in("#cancel button", ENTER);
    block_on(browser.0.accept_alert()).unwrap();
    browser.expect("$('h1 .state').textContent", "cancelled");
    assert_eq!(cluster.status(1)["state"], "cancelled");

    scheduler.kill();
    browser.expect("!$('#offline').hidden && $('#offline').textContent.startsWith('Disconnected')", true);
    block_on(browser.0.close()).unwrap();
}

#[test]
fn a_visitor_sorts_and_plots_a_sweep_reruns_it_and_cancels_the_ticked_jobs() {
    const ENTER: &str = "\u{e007}";
    let cluster = Cluster::new();
    let url = cluster.scheduler().args(["--http", "0"]).start().http().url;
    cluster.worker("w1").start();
    let script = "#!/bin/sh\n[ $1 = 1 ] && exit 1\necho \"{\\\"loss\\\": $2, \\\"<b>\\\": \\\"<img src=x>$A\\\"}\" > $FAIRQ_RESULT_FILE\n";
    let each = [(0.001, 9), (0.01, 10), (0.1, -2), (1.0, 0)]
        .map(|(lr, loss)| json!({"lr": lr.to_string().parse::<Value>().unwrap(), "n": loss}));
    cluster.wait(cluster.submit(
        json!({"script": script, "args": ["{lr}", "{n}"], "expand": true, "each": each, "env": {"A": "\u{202e}"}}),
    ));
    let (browser, endpoint) = (Browser::start(&cluster), cluster.endpoint());
    block_on(browser.0.goto(&format!("{url}/login?next=/jobs/1"))).unwrap();
    browser.type_in("[name=login]", endpoint.login());
    browser.type_in("[name=password]", &format!("{}{ENTER}", endpoint.password()));

    browser.type_in("#results", ENTER);
    let column = |at: usize| {
        format!("[...document.querySelectorAll('.results tr')].map((row) => row.cells[{at}].textContent).join()")
    };
    browser.expect(&column(5), "<b>,<img src=x>\\u{202e},<img src=x>\\u{202e},<img src=x>\\u{202e},");
    for order in ["loss,-2,9,10,", "loss,10,9,-2,"] {
        browser.type_in("th:nth-child(5) a", ENTER);
        browser.expect(&column(4), order);
    }
    let tasks_by = |side: &str| {
        let place = format!("(dot) => dot.getBoundingClientRect().{side}");
        format!(
            "((at) => [...document.querySelectorAll('#plot circle')].sort((a, b) => at(a) - at(b)))({place}).map((dot) => dot.dataset.task).join()"
        )
    };
    browser.expect(
        &format!("[{}, {}, $('#plot figcaption').textContent]", tasks_by("left"), tasks_by("top")),
        json!(["0,1,2", "1,0,2", "loss against lr (log)"]),
    );
    browser.type_in("[name=x]", "n");
    browser.expect(&format!("[{}, {}]", tasks_by("left"), column(4)), json!(["2,0,1", "loss,10,9,-2,"]));

    browser.type_in("h1 a", ENTER);
    browser.type_in("#spec", ENTER);
    browser.expect("$('#script').textContent", script);
    browser.type_in("#rerun", ENTER);
    browser.type_in("[name=cpus]", &format!("99{ENTER}"));
    browser.expect("location.pathname", "/jobs/2");
    let spec = |id: u64| cluster.request(json!({"op": "spec", "job": id}))["spec"].take();
    assert_eq!(spec(2), crate::scheduling::with(spec(1), json!({"cpus": 99, "script": script.trim()})));

    let waiting = |user: &str| cluster.submit(json!({"command": "true", "cpus": 99, "user": user}));
    let (own, others) = (waiting(endpoint.login()), waiting("bo"));
    block_on(browser.0.goto(&format!("{url}/jobs?state=pending"))).unwrap();
    browser.type_in("#tick-all", " ");
    browser.type_in("#chosen [value=cancel]", ENTER);
    block_on(browser.0.accept_alert()).unwrap();
    browser.expect("[$('#outcome').textContent, $('tbody').rows.length]", json!(["Changed 2 jobs.", 1]));
    assert_eq!([2, own, others].map(|id| cluster.status(id)["state"].take()), ["cancelled", "cancelled", "pending"]);
    block_on(browser.0.close()).unwrap();
}

#[test]
fn a_visitor_runs_a_schedule_and_watches_its_pipeline_change_in_the_graph() {
    const ENTER: &str = "\u{e007}";
    let cluster = Cluster::new();
    let http = cluster.scheduler().args(["--http", "0"]).start().http();
    let jobs = json!([
        {"name": "<b>prepare", "command": crate::tasks::until(&cluster, "go")},
        {"name": "alert", "command": "true", "after": {"name": "train", "on": "failure"}},
        {"name": "train", "command": "true", "array": "0-2", "after": {"name": "<b>prepare"}},
    ]);
    let body = json!({"cron": "0 0 29 2 *", "jobs": jobs});
    http.as_owner(&cluster).send("PUT", "/api/v1/schedules/%3Ci%3Eleap", body).expect(200);
    let (browser, endpoint) = (Browser::start(&cluster), cluster.endpoint());
    block_on(browser.0.goto(&format!("{}/login?next=/schedules", http.url))).unwrap();
    browser.type_in("[name=login]", endpoint.login());
    browser.type_in("[name=password]", &format!("{}{ENTER}", endpoint.password()));
    browser.expect(
        "[$('td.main bdi').textContent, $('td time').dateTime.slice(4)]",
        json!(["<i>leap", "-02-29T00:00:00.000Z"]),
    );
    browser.type_in("[value=run_schedule]", ENTER);
    browser.type_in(".firings a.running", ENTER);

    let states = "[...document.querySelectorAll('.pipeline a')].sort((a, b) => a.offsetLeft - b.offsetLeft).map((a) => a.firstChild.textContent + ' ' + a.className)";
    browser.expect(states, json!(["<b>prepare pending", "train pending", "alert pending"]));
    browser.expect(
        "[document.querySelectorAll('.pipeline path').length, $('.pipeline text').textContent]",
        json!([2, "failure"]),
    );
    cluster.worker("w1").start();
    browser.expect(states, json!(["<b>prepare running", "train pending", "alert pending"]));
    cluster.write("go", "");
    browser.expect(states, json!(["<b>prepare succeeded", "train succeeded", "alert cancelled"]));

    block_on(browser.0.goto(&format!("{}/schedules", http.url))).unwrap();
    browser.expect("$('.firings a').className", "succeeded");
    browser.type_in("[value=pause_schedule]", ENTER);
    browser.expect("$('td .state').textContent", "paused");
    http.as_owner(&cluster).send("DELETE", "/api/v1/schedules/%3Ci%3Eleap", "").expect(200);
    browser.expect("$('.empty') !== null", true);
    block_on(browser.0.close()).unwrap();
}

#[test]
fn a_visitor_sees_a_jobs_pictures_and_text_and_none_of_it_runs() {
    const ENTER: &str = "\u{e007}";
    let cluster = Cluster::new();
    let url = cluster.scheduler().args(["--http", "0"]).start().http().url;
    cluster.worker("w1").start();
    let markup = "<script>document.title = 'ran'</script>";
    let picture = format!("<svg xmlns='http://www.w3.org/2000/svg' width='7' height='5'>{markup}</svg>");
    cluster.write("app/<b> #1.svg", picture);
    cluster.write("app/notes.html", markup);
    cluster.write("app/weights", crate::store::noise(1, 5000));
    std::fs::copy(source("docs/dashboard.png"), cluster.path("app/plot.PNG")).unwrap();
    cluster.wait(crate::store::submit_app(&cluster, &["--collect", ".", "--", "true"]));
    let (browser, endpoint) = (Browser::start(&cluster), cluster.endpoint());
    block_on(browser.0.goto(&format!("{url}/login?next=/jobs/1"))).unwrap();
    browser.type_in("[name=login]", endpoint.login());
    browser.type_in("[name=password]", &format!("{}{ENTER}", endpoint.password()));

    browser.type_in("a[href*='/jobs/1/files']", ENTER);
    let all =
        |selector: &str, fact: &str| format!("[...document.querySelectorAll('{selector}')].map((it) => it.{fact})");
    browser.expect(&all(".file bdi", "textContent"), json!(["<b> #1.svg", "notes.html", "plot.PNG", "weights"]));
    browser.expect(&all(".file img", "naturalWidth > 0"), json!([true, true]));
    browser.expect(&all(".file pre", "textContent"), json!([markup]));
    browser.expect("document.title == 'ran'", false);
    block_on(browser.0.close()).unwrap();
}

#[test]
#[ignore = "scripts/test-examples runs it"]
fn a_notebook_runs_on_its_card_through_a_forwarded_port() {
    let (cluster, _worker) = crate::tasks::with_worker(&["--fake-gpus", "1x24GiB"]);
    let kernel = json!({"kernelspec": {"name": "python3", "display_name": "Python 3"}});
    let cell = json!({"cell_type": "code", "id": "a", "metadata": {}, "source": "%env FAIRQ_GPU_UUIDS", "outputs": [], "execution_count": null});
    cluster
        .write("a.ipynb", json!({"nbformat": 4, "nbformat_minor": 5, "metadata": kernel, "cells": [cell]}).to_string());
    cluster.cli(&["secret", "set", "JUPYTER_TOKEN"]).stdin("sesame").run().success();
    let line = "jupyter lab --allow-root --no-browser --port $FAIRQ_PORT_WEB \
        --LabApp.news_url=None --LabApp.extension_manager=readonly --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate";
    cluster.run(&["submit", "--gpus", "1", "--port", "web", "--secret", "JUPYTER_TOKEN", "-c", line]).success();
    let (_forward, address) = crate::streams::forward(&cluster, 1, "web");
    eventually("Jupyter serves", || cluster.stderr(1), |said| said.contains("is running at"));

    let browser = Browser::start(&cluster);
    block_on(browser.0.goto(&format!("http://{address}/lab/tree/a.ipynb?token=sesame"))).unwrap();
    browser.expect("$('#jp-main-statusbar').textContent.includes('(ipykernel) | Idle')", true);
    browser.expect("$('#jupyterlab-splash') === null", true);
    let run = block_on(browser.0.find(fantoccini::Locator::Css("[data-command='notebook:run-cell-and-select-next']")));
    block_on(run.unwrap().click()).unwrap();
    let card = cluster.status(1)["tasks"][0]["gpus"][0].take();
    browser.expect("$('.jp-OutputArea-output').textContent.trim()", format!("'{}'", card.as_str().unwrap()));
    block_on(browser.0.close()).unwrap();
}
