//! The Rust client of fairq, a job scheduler for shared GPU and CPU machines.
//!
//! ```no_run
//! # async fn example() -> Result<(), fairq_common::Error> {
//! use fairq_common::{Client, Endpoint};
//!
//! let client = Client::connect(&Endpoint::find(None, None)?).await?;
//! let accepted = client.submit(&serde_json::json!({"command": "nvidia-smi", "gpus": 1})).await?;
//! let job = client.wait(accepted.ids[0]).await?;
//! println!("{}: exit code {:?}", job.state, job.tasks[0].exit_code);
//! # Ok(())
//! # }
//! ```
//!
//! What this page shows is stable. The hidden modules are shared by fairq's own crates, and may
//! change in any release.

#[cfg(feature = "client")]
#[doc(hidden)]
pub mod amqp;
#[doc(hidden)]
pub mod api;
#[cfg(feature = "client")]
mod client;
#[doc(hidden)]
pub mod config;
#[cfg(feature = "client")]
#[doc(hidden)]
pub mod endpoint;
#[doc(hidden)]
pub mod fields;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod indices;
#[doc(hidden)]
pub mod json;
#[doc(hidden)]
pub mod limits;
#[cfg(feature = "client")]
#[doc(hidden)]
pub mod packet;
#[cfg(feature = "client")]
#[doc(hidden)]
pub mod passwords;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod ranges;
#[doc(hidden)]
pub mod reason;
mod refusal;
#[doc(hidden)]
pub mod request;
#[doc(hidden)]
pub mod results;
#[doc(hidden)]
pub mod shared;
#[doc(hidden)]
pub mod spec;
#[doc(hidden)]
pub mod streams;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod time;
#[doc(hidden)]
pub mod units;
#[doc(hidden)]
pub mod view;

#[cfg(feature = "client")]
pub use client::{Accepted, Client, Error, Events};
#[cfg(feature = "client")]
#[doc(hidden)]
pub use client::{FileChannel, List, Outage, Streams, logs};
#[cfg(feature = "client")]
pub use endpoint::Endpoint;
pub use json::Json;
pub use reason::Reason;
pub use refusal::Refusal;
pub use time::Timestamp;
pub use view::{Attempt, Counts, Job, State, Task};

/// A job's number. Ids are never reused.
pub type JobId = u64;
