//! Runs a GPU job with the Rust client, prints its output, and exits with its code.
//!
//!     cargo run --example client -- [COMMAND]

use std::process::ExitCode;

use fairq_common::{Client, Endpoint, Error, State};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct Log {
    text: String,
    next_offset: u64,
}

#[tokio::main]
async fn main() -> Result<ExitCode, Error> {
    let command = std::env::args().nth(1).unwrap_or("echo $FAIRQ_WORKER has card $FAIRQ_GPU_UUIDS".into());
    let client = Client::connect(&Endpoint::find(None, None)?).await?;

    let accepted = client.submit(&json!({"command": command, "gpus": 1})).await?;
    let job = client.wait(accepted.ids[0]).await?;

    let mut offset = 0;
    loop {
        let log: Log = client.request(&json!({"op": "logs", "job": job.id, "offset": offset})).await?;
        if log.text.is_empty() {
            break;
        }
        print!("{}", log.text);
        offset = log.next_offset;
    }
    client.close().await;
    Ok(match (job.state, job.tasks[0].exit_code) {
        (State::Succeeded, _) => ExitCode::SUCCESS,
        (_, Some(code @ 1..=255)) => ExitCode::from(code as u8),
        _ => ExitCode::FAILURE,
    })
}
