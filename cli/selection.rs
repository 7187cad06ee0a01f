//! The flags and arguments that choose jobs. A command that acts on jobs takes other people's only where they are
//! named, by `--user` or by a single id.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use fairq_common::api::argument::{Argument, IdRange, StateNames};
use fairq_common::api::op;
use fairq_common::{Error, Job, JobId, State, text};

use crate::output::note;
use crate::session::{JobName, Session};

pub const UNFINISHED: &[State] = &[State::Pending, State::Starting, State::Running];

#[derive(clap::Args)]
#[command(next_help_heading = "Choosing jobs")]
pub struct Selection {
    /// Ids, ranges such as 100-120, or keys
    #[arg(value_name = "JOB", help_heading = None)]
    pub jobs: Vec<JobName>,
    /// Your own
    #[arg(long, conflicts_with = "user")]
    mine: bool,
    /// This user's
    #[arg(long, short, value_name = "NAME")]
    user: Option<String>,
    /// Those in these states, such as failed,cancelled
    #[arg(long, short, value_name = "STATES", value_delimiter = ',', value_parser = states(), ignore_case = true)]
    state: Vec<String>,
    /// Those with this name, where * is any text and ? any character
    #[arg(long, value_name = "GLOB")]
    pub name: Option<String>,
    /// Those in this queue
    #[arg(long, short, value_name = "NAME")]
    pub queue: Option<String>,
}

pub enum Chosen {
    /// Each was named by itself, and gets an answer of its own.
    Named(Vec<JobName>),
    /// The oldest is first.
    Listed(Vec<Job>),
}

pub fn states() -> clap::builder::PossibleValuesParser {
    State::NAMED.map(|(name, _)| name).into()
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && !self.has_filters()
    }

    fn has_filters(&self) -> bool {
        self.mine || self.user.is_some() || !self.state.is_empty() || self.name.is_some() || self.queue.is_some()
    }

    /// The request for anyone's jobs that pass the flags.
    pub async fn filter(&self, session: &Session<'_>) -> Result<op::Jobs> {
        Ok(op::Jobs {
            user: if self.mine { Some(session.own_name().await?) } else { self.user.clone() },
            state: <Option<StateNames>>::parse("state", &(!self.state.is_empty()).then(|| self.state.join(",")))?,
            name: self.name.clone(),
            queue: self.queue.clone(),
            ..op::Jobs::default()
        })
    }

    /// The jobs to act on. Unless `--state` is given, a filter or a range takes those in the `usual` states.
    pub async fn choose(&self, session: &Session<'_>, usual: &[State]) -> Result<Chosen> {
        if self.is_empty() {
            bail!(
                "name a job, or choose some with --mine, --user, --state, --name, --queue or a range such as 100-120"
            );
        }
        let mut has_range = false;
        for job in &self.jobs {
            has_range |= range(job, session).await?.is_some();
        }
        if !has_range && !self.has_filters() {
            return Ok(Chosen::Named(self.jobs.clone()));
        }
        let mut request = self.filter(session).await?;
        let states = request.state.get_or_insert_with(|| usual.into());
        states.extend(states.contains(&State::Running).then_some(State::Starting));
        request.state.take_if(|states| states.is_empty());
        let own = if request.user.is_none() { Some(session.own_name().await?) } else { None };
        let (mut chosen, mut others) = (BTreeMap::new(), 0);
        if self.jobs.is_empty() {
            request.user = request.user.or(own);
            return Ok(Chosen::Listed(session.client().await?.all(request).await?.into_iter().rev().collect()));
        }
        for (ids, is_range) in self.ids(session).await? {
            for job in session.client().await?.all(op::Jobs { ids: Some(ids), ..request.clone() }).await? {
                match is_range && own.as_ref().is_some_and(|own| *own != job.user) {
                    true => others += 1,
                    false => _ = chosen.insert(job.id, job),
                }
            }
        }
        if others > 0 {
            note(format_args!("left out {} of other people; name their user with --user", text::count(others, "job")));
        }
        Ok(Chosen::Listed(chosen.into_values().collect()))
    }

    /// The ids of each argument, and whether it is a range.
    pub async fn ids(&self, session: &Session<'_>) -> Result<Vec<(RangeInclusive<JobId>, bool)>> {
        let mut all = Vec::new();
        for job in &self.jobs {
            all.push(match range(job, session).await? {
                Some(ids) => (ids, true),
                None => session.id_of(job).await.map(|id| (id..=id, false))?,
            });
        }
        Ok(all)
    }
}

/// A key such as `2026-12` is no range.
async fn range(JobName(name): &JobName, session: &Session<'_>) -> Result<Option<RangeInclusive<JobId>>> {
    let Ok(ids) = IdRange::parse("job", name) else { return Ok(None) };
    match session.id_of_key(name).await {
        Ok(_) => Ok(None),
        Err(Error::Refused(_)) => Ok(Some(ids).filter(|ids| !ids.is_empty())),
        Err(error) => Err(error.into()),
    }
}
