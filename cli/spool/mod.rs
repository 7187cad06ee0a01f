//! `fairq spool`: a job for each file in a folder.
//!
//! The folder holds all the state. A file is *new* while it has neither a ticket nor a `.out`,
//! *submitted* while it has a ticket, and *done* while it has only a `.out`. A ticket is written
//! before its job is sent, and removed after its results are written, so a crash anywhere repeats a
//! step and never a job. The folder is polled, since NFS sends no change notices.

mod results;
mod scan;
mod template;
mod tickets;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result};
use fairq_common::api::{Operation, answer, op};
use fairq_common::request::JobRef;
use fairq_common::{Error, Job, State, units};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use self::scan::Stamp;
use self::template::Template;
use self::tickets::{Ticket, Tickets};
use crate::job::Flags;
use crate::session::Session;

const PERIOD: Duration = Duration::from_secs(1);
/// The most files of one user that a round submits, so that a flood doesn't hold up the others.
const SUBMISSIONS: usize = 200;
/// One user's jobs start in order, so after this many waiting ones the rest are asked about only
/// in every `THOROUGH_ROUND`th round.
const WAITING_ASKED: usize = 16;
const THOROUGH_ROUND: u64 = 30;

#[derive(clap::Args)]
#[command(after_help = "Results appear beside each file, in NAME.out/. Deleting a file cancels its job, and deleting \
    its .out runs it again.\n\nExample: fairq spool /shared/sims --pattern '*.mx3' --gpus 1 -- mumax3 {}")]
pub struct Args {
    /// Has a folder for each user. The workers must see it at the same path
    dir: PathBuf,
    /// The names of the files to run, with * and ?; may be repeated
    #[arg(long, required = true)]
    pattern: Vec<String>,
    /// How long a file must stay unchanged before it is submitted
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration)]
    settle: Duration,
    /// The program and its arguments, where {} is the file's path
    #[arg(last = true)]
    command: Vec<String>,
    #[command(flatten)]
    flags: Flags,
}

fn duration(text: &str) -> Result<Duration, String> {
    units::parse_duration(text).map(Duration::from_millis).map_err(|cause| format!("it {cause}"))
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let template = Template::new(&args.flags, &args.command)?;
    let root = std::path::absolute(&args.dir)?.components().collect::<PathBuf>();
    let tickets = Tickets::open(&root).with_context(|| format!("can't spool {}", root.display()))?;
    if let Err(error @ Error::Settings(_)) = session.client().await {
        return Err(error.into());
    }
    let (mut hangup, mut interrupt) = (signal(SignalKind::hangup())?, signal(SignalKind::interrupt())?);
    let mut terminate = signal(SignalKind::terminate())?;
    info!("watching {}", root.display());
    let mut spool = Spool { args, root, template, tickets, session, memory: Memory::default() };
    let watch = async {
        for round in 0u64.. {
            let pause = spool.round(round.is_multiple_of(THOROUGH_ROUND)).await;
            if tokio::time::timeout(pause, hangup.recv()).await.is_ok() {
                info!("scanning again");
                spool.memory.reported.clear();
                spool.memory.refused.clear();
            }
        }
    };
    tokio::select! {
        () = watch => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}

struct Spool<'a> {
    args: Args,
    root: PathBuf,
    template: Template,
    tickets: Tickets,
    session: &'a Session<'a>,
    memory: Memory,
}

/// State that a restart can lose without harm. Files go by their paths below the root.
#[derive(Default)]
struct Memory {
    unchanged_since: HashMap<String, (Stamp, Instant)>,
    missing_since: HashMap<String, Instant>,
    /// Refused files are not submitted again until they change.
    refused: HashMap<String, Stamp>,
    /// This round's problems. `reported` has those of the round before, which have been logged.
    problems: BTreeSet<String>,
    reported: BTreeSet<String>,
}

impl Spool<'_> {
    /// Returns how long to rest: a large tree is scanned half of the time at most.
    async fn round(&mut self, is_thorough: bool) -> Duration {
        let start = Instant::now();
        let scan = scan::scan(&self.root, &self.args.pattern);
        let pause = PERIOD.max(start.elapsed());
        self.memory.problems = scan.problems;
        let settled = self.settled(scan.without_results);
        let work = async {
            self.tickets.check_present()?;
            self.tend_submitted(is_thorough).await?;
            self.submit_new(settled).await
        };
        if let Err(error) = work.await {
            self.memory.problems.insert(format!("{error:#}; still trying"));
        }
        let Memory { problems, reported, .. } = &mut self.memory;
        problems.difference(reported).for_each(|problem| warn!("{problem}"));
        *reported = std::mem::take(problems);
        pause
    }

    /// The new files that have stopped changing, in order.
    fn settled(&mut self, files: Vec<String>) -> Vec<String> {
        let before = std::mem::take(&mut self.memory.unchanged_since);
        let now = Instant::now();
        let mut settled = Vec::new();
        for file in files.into_iter().filter(|file| !self.tickets.has(file)) {
            let stamp = match Stamp::of(&self.root.join(&file)) {
                Ok(stamp) => stamp,
                Err(error) => {
                    self.memory.problems.insert(format!("{:?} is skipped: {error}", file));
                    continue;
                }
            };
            let since = before.get(&file).filter(|(old, _)| *old == stamp).map_or(now, |(_, since)| *since);
            self.memory.unchanged_since.insert(file.clone(), (stamp, since));
            if now - since >= self.args.settle && self.memory.refused.get(&file) != Some(&stamp) {
                settled.push(file);
            }
        }
        settled
    }

    async fn submit_new(&mut self, files: Vec<String>) -> Result<()> {
        for files in files.chunk_by(|a, b| scan::user_of(a) == scan::user_of(b)) {
            for file in files.iter().take(SUBMISSIONS) {
                let ticket = self.tickets.add(file)?;
                self.submit(ticket).await?;
            }
        }
        Ok(())
    }

    async fn submit(&mut self, ticket: Ticket) -> Result<()> {
        let job = self.template.job(&self.root, &ticket);
        match self.session.client().await?.submit(&job).await {
            Ok(accepted) => {
                info!(job_id = accepted.ids[0], "submitted {:?}", ticket.path);
                accepted.warnings.iter().for_each(|warning| warn!(job_id = accepted.ids[0], "{warning}"));
                self.tickets.mark_accepted(&ticket, accepted.ids[0])
            }
            // An earlier try has arrived after all, from a spool with other flags. The next round finds it.
            Err(Error::Refused(refusal)) if refusal.code == "key_conflict" => Ok(()),
            Err(Error::Refused(refusal)) if !refusal.is_temporary() => {
                warn!("{:?} was refused: {refusal}", ticket.path);
                self.memory
                    .refused
                    .extend(Stamp::of(&self.root.join(&ticket.path)).map(|stamp| (ticket.path.clone(), stamp)));
                self.tickets.remove(&ticket)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Cancels the jobs of deleted files, and writes the results of those that have ended.
    async fn tend_submitted(&mut self, is_thorough: bool) -> Result<()> {
        let mut waiting: HashMap<String, usize> = HashMap::new();
        let mut missing = HashSet::new();
        for ticket in self.tickets.in_order() {
            let waiting = waiting.entry(scan::user_of(&ticket.path).into()).or_default();
            let step = if is_absent(&self.root.join(&ticket.path)) {
                missing.insert(ticket.path.clone());
                self.cancel_if_deleted(&ticket).await
            } else if is_thorough || *waiting < WAITING_ASKED || ticket.id.is_none() {
                self.advance(&ticket).await.map(|state| *waiting += usize::from(state == State::Pending))
            } else {
                Ok(())
            };
            match step {
                Err(error) if matches!(error.downcast_ref(), Some(Error::Broker(_) | Error::NoScheduler(_))) => {
                    return Err(error);
                }
                Err(error) => drop(self.memory.problems.insert(format!("{:?}: {error:#}", ticket.path))),
                Ok(()) => {}
            }
        }
        self.memory.missing_since.retain(|path, _| missing.contains(path));
        Ok(())
    }

    async fn cancel_if_deleted(&mut self, ticket: &Ticket) -> Result<()> {
        // An editor may remove a file for a moment while it saves.
        let since = *self.memory.missing_since.entry(ticket.path.clone()).or_insert_with(Instant::now);
        if since.elapsed() < self.args.settle.max(PERIOD) {
            return Ok(());
        }
        self.tickets.check_present()?;
        if let Some(job) = self.ask(ticket, |job| op::Cancel { job, tasks: None }).await? {
            info!(job_id = job.id, "cancelled, since {:?} was deleted", ticket.path);
        }
        self.tickets.remove(ticket)
    }

    async fn advance(&mut self, ticket: &Ticket) -> Result<State> {
        let Some(job) = self.ask(ticket, |job| op::Status { job }).await? else {
            let has_results = !is_absent(&self.root.join(scan::results_of(&ticket.path)));
            match ticket.id {
                None if !has_results => self.submit(ticket.clone()).await?,
                None => self.tickets.remove(ticket)?,
                Some(id) => {
                    warn!(job_id = id, "the cluster has forgotten the job of {:?}", ticket.path);
                    results::write_forgotten(&self.root, &ticket.path, id)?;
                    self.tickets.remove(ticket)?;
                }
            }
            return Ok(State::Pending);
        };
        if job.state.is_final() {
            results::write(self.session.client().await?, &self.root, &ticket.path, &job).await?;
            info!(job_id = job.id, "{:?} {}", ticket.path, job.state);
            self.tickets.remove(ticket)?;
        } else if ticket.id.is_none() {
            self.tickets.mark_accepted(ticket, job.id)?;
        }
        Ok(job.state)
    }

    /// Names the job by its key, since in a cluster that was set up anew the id would be someone else's.
    async fn ask<O>(&self, ticket: &Ticket, request: impl FnOnce(JobRef) -> O) -> Result<Option<Job>, Error>
    where
        O: Operation<Answer = answer::Status>,
    {
        let job = JobRef::Key { key: ticket.key.clone(), user: Some(scan::user_of(&ticket.path).into()) };
        match self.session.call(&request(job)).await {
            Err(Error::Refused(refusal)) if refusal.code == "not_found" => Ok(None),
            answer => answer.map(|status| Some(status.job)),
        }
    }
}

/// Only a clear "no such file" counts. A folder that can't be read says nothing of its files.
fn is_absent(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}
