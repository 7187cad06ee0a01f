//! Submits `pi` tasks without end, and folds their results into one live estimate. Ctrl-C cancels
//! the job.
//!
//! ```sh
//! cargo run --example endless_function
//! ```

use fairq_common::{Client, Endpoint, Error};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    result: Option<Tally>,
}

#[derive(Default, Deserialize)]
struct Tally {
    samples: u64,
    hits: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let client = Client::connect(&Endpoint::find(None, None)?).await?;
    let job = json!({"function": "pi", "input": {"samples": 2_000_000}, "array": "0-", "reply": "events"});
    let (accepted, mut events) = client.submit_with_events(&job).await?;
    let fold = async {
        let mut total = Tally::default();
        loop {
            let event: Event = events.next().await?;
            if let Some(Tally { samples, hits }) = event.result {
                total = Tally { samples: total.samples + samples, hits: total.hits + hits };
                println!("{:.6} from {} samples", 4.0 * total.hits as f64 / total.samples as f64, total.samples);
            } else if event.kind == "job.finished" {
                return Ok(());
            }
        }
    };
    let ended = tokio::select! {
        ended = fold => ended,
        _ = tokio::signal::ctrl_c() => Ok(()),
    };
    // Also after an error, or the job would run for ever.
    client.cancel(accepted.ids[0]).await?;
    ended
}
