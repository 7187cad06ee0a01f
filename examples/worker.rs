//! A worker with Rust functions of its own. It takes the flags of `fairq worker`:
//!
//! ```sh
//! cargo run --example worker -- --name primes
//! fairq run --function count_primes --input '{"below": 1000000}'
//! ```

use std::process::ExitCode;

use fairq_worker::{Context, Error, Worker};
use serde::Deserialize;

fn main() -> ExitCode {
    Worker::new()
        .function("count_primes", count_primes)
        // Dividing by zero panics, which fails that task and no other.
        .function("divide", |(dividend, divisor): (i64, i64), _| Ok(dividend / divisor))
        .main()
}

#[derive(Deserialize)]
struct Range {
    below: u64,
}

fn count_primes(Range { below }: Range, context: &Context) -> Result<u64, Error> {
    if below < 2 {
        return Err(format!("there are no primes below {below}").into());
    }
    println!("task {} counts the primes below {below}", context.task_index());
    let mut count = 0;
    for number in 2..below {
        count += u64::from((2..=number.isqrt()).all(|divisor| number % divisor != 0));
        if number % 10_000 == 0 {
            context.progress(serde_json::json!({"reached": number, "primes": count}));
        }
    }
    Ok(count)
}
