//! Reservations and drains for a replay, written as for `fairq reserve add` and `fairq drain`.

use anyhow::{Context, Result};
use clap::{Command, FromArgMatches};
use fairq_replay::Stage;

use crate::commands::drain::Drains;
use crate::commands::reserve::Add;

#[derive(clap::Args)]
pub struct Plans {
    /// Try a reservation, as in 'course --gpus 4 --from 2d --for 3h --user ana'; a delay counts from the first job
    #[arg(long, value_name = "ARGUMENTS", value_parser = words::<Add>)]
    reserve: Vec<Add>,
    /// Try a drain, as in 'gpu-1 --at 2d'; it lasts to the end
    #[arg(long, value_name = "ARGUMENTS", value_parser = words::<Drains>)]
    drain: Vec<Drains>,
}

impl Plans {
    pub fn lay_out(&self, stage: &mut Stage) -> Result<()> {
        self.drain.iter().flat_map(Drains::requests).try_for_each(|drain| stage.plan(&drain)).context("--drain")?;
        self.reserve.iter().try_for_each(|add| stage.plan(&add.clone().request())).context("--reserve")
    }
}

fn words<T: clap::Args + FromArgMatches>(line: &str) -> Result<T, String> {
    let words = shlex::split(line).ok_or("it has an unclosed quote")?;
    let matches = T::augment_args(Command::new("").no_binary_name(true)).try_get_matches_from(words);
    let cause = |error: clap::Error| error.to_string().split("\n\n").next().unwrap_or_default().replace("error: ", "");
    matches.and_then(|matches| T::from_arg_matches(&matches)).map_err(cause)
}
