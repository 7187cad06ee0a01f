//! Files to and from the store, with a bar for a transfer that takes a while.

mod download;
mod upload;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use fairq_common::Refusal;
use fairq_common::files::Request;
use fairq_files::{Control, Store};
use indicatif::{ProgressBar, ProgressStyle};

pub use self::download::{Download, trees_of};
pub use self::upload::upload;
use crate::session::Session;

const BAR_PERIOD: Duration = Duration::from_millis(150);

/// Runs blocking work on a user's files. `verb` is what the bar says of the bytes that move.
async fn with_store<T: Send + 'static>(
    session: &Session<'_>,
    user: &str,
    verb: &str,
    work: impl FnOnce(&Store, &Control) -> Result<T, Refusal> + Send + 'static,
) -> Result<T> {
    let (channel, user, runtime) = (session.files()?.clone(), user.to_owned(), tokio::runtime::Handle::current());
    let control = Arc::new(Control::default());
    let store = Store::start(control.clone(), move |op, bytes| {
        runtime.block_on(channel.ask(&Request::new(op, Some(user.clone())), bytes))
    })?;
    let own = control.clone();
    tokio::select! {
        done = tokio::task::spawn_blocking(move || work(&store, &own)) => Ok(done??),
        never = draw(&control, verb) => never,
    }
}

/// The bar is drawn only on a terminal, and goes when this is dropped.
async fn draw<T>(control: &Control, verb: &str) -> T {
    let bar = ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear);
    let style = |template: &str| ProgressStyle::with_template(template).expect("the templates are ours");
    loop {
        tokio::time::sleep(BAR_PERIOD).await;
        let [read, moved, to_move] =
            [&control.read, &control.moved, &control.to_move].map(|bytes| bytes.load(Ordering::Relaxed));
        if to_move == 0 {
            bar.set_style(style("{spinner} {msg}"));
            bar.set_message(format!("{} read", fairq_common::units::size(read)));
            bar.tick();
        } else {
            bar.set_style(style(&format!(
                "{{bar:16.cyan}} {{bytes}} of {{total_bytes}} {verb}, {{bytes_per_sec}}, {{eta}} left"
            )));
            bar.set_length(to_move);
            bar.set_position(moved);
        }
    }
}
