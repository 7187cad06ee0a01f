//! The daemon's part in containers: what it allows, and the sweep for what no keeper knows of.

use std::time::Duration;

use fairq_common::protocol::Offer;
use fairq_common::text;

use super::Live;
use crate::Options;
use crate::clock::ms;
use crate::container::{Settings, engine};
use crate::state::StateDir;

/// The engine may finish making something after the helper that asked for it was killed.
const SWEEP_INTERVAL: Duration = ms(60_000);

/// `None` unless containers are enabled. Otherwise it adds the engine to the offer.
pub async fn enable(
    options: &Options,
    namespace: &str,
    worker: &str,
    state: &StateDir,
    offer: &mut Offer,
) -> anyhow::Result<Option<Settings>> {
    let Some(socket) = options.containers.clone() else { return Ok(None) };
    offer.engine = Some(engine::identify(&socket).await?);
    let labels = [("namespace", namespace), ("worker", worker), ("state-dir", &state.0.to_string_lossy())];
    Ok(Some(Settings {
        socket,
        labels: labels.iter().map(|(name, value)| (format!("fairq.{name}"), value.to_string())).collect(),
        mounts: options.mount.clone(),
        pulls: options.pull == crate::options::Pull::Missing,
        real_cards: offer.cards.iter().filter(|card| !card.fake).map(|card| card.uuid.clone()).collect(),
        memory: offer.memory,
    }))
}

/// Returns after the first sweep, since a leftover may hold cards.
pub async fn start_sweeping(settings: Settings, live: Live) {
    sweep(&settings, &live).await;
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            sweep(&settings, &live).await;
        }
    });
}

async fn sweep(settings: &Settings, live: &Live) {
    match engine::sweep(settings, |token| live.borrow().contains(&token)).await {
        Ok(0) => {}
        Ok(count) => {
            tracing::info!("removed {} that tasks left behind in the container engine", text::count(count, "item"))
        }
        Err(error) => tracing::warn!("can't sweep the container engine: {}", engine::message(&error)),
    }
}
