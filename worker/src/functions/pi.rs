//! The built-in example: estimates π from the share of random points that fall in a circle.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::{Context, Error};
use crate::state::random_token;

const DEFAULT_SAMPLES: u64 = 1_000_000;
const SAMPLES_BETWEEN_PROGRESS: u64 = 250_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"samples": 1000000}"#)]
pub struct Input {
    samples: Option<NonZeroU64>,
}

#[derive(Default, Serialize)]
pub struct Estimate {
    samples: u64,
    hits: u64,
    pi: f64,
}

pub fn pi(input: Option<Input>, context: &Context) -> Result<Estimate, Error> {
    let wanted = input.and_then(|input| input.samples).map_or(DEFAULT_SAMPLES, NonZeroU64::get);
    let mut rng = fastrand::Rng::with_seed(random_token().0);
    let mut estimate = Estimate::default();
    loop {
        let batch = (wanted - estimate.samples).min(SAMPLES_BETWEEN_PROGRESS);
        estimate.hits += (0..batch).filter(|_| rng.f64().powi(2) + rng.f64().powi(2) <= 1.0).count() as u64;
        estimate.samples += batch;
        estimate.pi = 4.0 * estimate.hits as f64 / estimate.samples as f64;
        if estimate.samples == wanted {
            return Ok(estimate);
        }
        context.progress(&estimate);
    }
}
