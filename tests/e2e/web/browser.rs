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
