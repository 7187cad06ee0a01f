//! Sends letters to webhooks and mail servers, beside the loop. No error here quotes a URL, since those are secrets.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fairq_common::config::Text;
use fairq_common::text;
use fairq_core::{Command, Letter};
use lettre::message::header::ContentType;
use lettre::message::{Mailbox, Message};
use lettre::{AsyncSmtpTransport, AsyncTransport, Tokio1Executor};
use serde_json::json;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::handle::WeakHandle;

const TIMEOUT: Duration = Duration::from_secs(10);
const ERROR_BYTES: usize = 200;

static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = RootCerts::from(roots.iter().map(|root| Certificate::from_der(root).to_owned()));
    #[allow(deprecated, reason = "the connections to RabbitMQ and Redis use ring too, and one provider is enough")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider).build();
    let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(TIMEOUT));
    config.max_redirects(0).max_idle_connections(0).http_status_as_error(false).build().into()
});

/// If the term has ended meanwhile, the next leader sends the letter again.
pub async fn deliver(handle: WeakHandle, letter: Letter) {
    let channel = letter.channel.clone();
    let sent = match letter.settings.webhook.clone() {
        Some(Text(url)) => tokio::task::spawn_blocking(move || post(&url, &letter.body)).await.ok(),
        None => tokio::time::timeout(TIMEOUT, mail(letter)).await.ok(),
    };
    let error =
        sent.unwrap_or_else(|| Err("it did not answer in time".into())).err().map(|it| text::shorten(&it, ERROR_BYTES));
    if let Some(error) = &error {
        tracing::warn!(channel, "a notification was not delivered: {error}");
    }
    if let Some(handle) = handle.upgrade() {
        handle.change(Command::Sent { channel, error }).await.ok();
    }
}

fn post(url: &str, body: &str) -> Result<(), String> {
    let body = json!({"text": body, "unfurl_links": false}).to_string();
    match AGENT.post(url).content_type("application/json").send(body) {
        Ok(answer) if answer.status().is_success() => Ok(()),
        Ok(answer) => Err(format!("it answered {}", answer.status())),
        Err(ureq::Error::Timeout(_)) => Err("it did not answer in time".into()),
        Err(ureq::Error::Io(error)) => Err(error.to_string()),
        Err(error @ (ureq::Error::HostNotFound | ureq::Error::ConnectionFailed | ureq::Error::Rustls(_))) => {
            Err(error.to_string())
        }
        Err(_) => Err("its URL or its answer is not valid HTTP".into()),
    }
}

async fn mail(Letter { settings, subject, body, .. }: Letter) -> Result<(), String> {
    let mailbox = |text: &str| {
        text.parse::<Mailbox>().map_err(|error| format!("its from or its to has no mail address: {error}"))
    };
    let mut message = Message::builder().from(mailbox(&settings.from.unwrap_or_default().0)?);
    for to in &settings.to.0 {
        message = message.to(mailbox(to)?);
    }
    let message = message.message_id(None).subject(subject).header(ContentType::TEXT_PLAIN).body(body);
    let server = AsyncSmtpTransport::<Tokio1Executor>::from_url(&settings.smtp.unwrap_or_default().0);
    let server = server.map_err(|_| "its smtp is not a valid URL")?.build::<Tokio1Executor>();
    server.send(message.map_err(|error| error.to_string())?).await.map(drop).map_err(|error| {
        // A server's own words may quote an address.
        error.status().map_or_else(|| error.to_string(), |code| format!("it answered {code}"))
    })
}
