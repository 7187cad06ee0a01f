//! Carries out the file store's requests, within what the core allows their senders.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fairq_common::files::{Digest, Grant, Kind, Op, Reply};
use fairq_common::view::Condition;
use fairq_common::{Refusal, limits, request, units};
use fairq_core::Sender;
use fairq_core::files::{self, Access, TaskAccess};

use super::marks::Mark;
use super::{Holdings, cleaning, lease_of};
use crate::answers::{self, unreadable};
use crate::handle::{Handle, lock};

/// The loop is asked this often what a sender may do, and not for each blob.
const ACCESS_LIFE: Duration = Duration::from_secs(1);
const TREES_REMEMBERED: usize = 32;

/// Who sent a request.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Asker {
    Client { login: Option<String>, person: Option<String>, is_task: bool, user: Option<String> },
    Worker { login: String, grant: Grant },
}

pub struct Requests {
    handle: Handle,
    accesses: Mutex<HashMap<Asker, (Instant, Arc<Permit>)>>,
    /// The trees that workers have lately read.
    trees: Mutex<VecDeque<Arc<TreeBlobs>>>,
}

struct Permit {
    access: Access,
    /// The trees that a worker may read, once it has asked for one that is not its task's snapshot.
    planned: tokio::sync::OnceCell<HashSet<Digest>>,
}

struct TreeBlobs {
    user: String,
    tree: Digest,
    bytes: u64,
    blobs: HashSet<Digest>,
}

impl Requests {
    pub fn new(handle: Handle) -> Self {
        Self { handle, accesses: Mutex::default(), trees: Mutex::default() }
    }

    pub fn prune(&self) {
        lock(&self.accesses).retain(|_, (at, _)| at.elapsed() < ACCESS_LIFE);
    }

    pub async fn carry_out(&self, asker: &Asker, op: Op, bytes: Vec<u8>) -> Result<Reply, Refusal> {
        if let (Op::SetSecret, Asker::Client { login, person, is_task, .. }) = (&op, asker) {
            let sender = Sender { login: login.clone(), person: person.clone(), is_task: *is_task, caller: None };
            return answers::answer(&self.handle, &sender, request::parse(&bytes)?).await.map(|_| Reply::default());
        }
        // A task that has just been lost must not replace its checkpoint, and the next attempt must get the latest.
        let permit = self.permit(asker, matches!(op, Op::Keep { .. } | Op::Plan)).await?;
        let (access, holdings) = (&permit.access, self.handle.files.holdings(&permit.access).await?);
        let (lease, reply) = (lease_of(access), Reply::default());
        let kept_for = Some(lease.as_secs_f64());
        match (op, &access.task) {
            (Op::Missing { blobs }, _) if blobs.len() > limits::DIGESTS_ASKED => {
                Err(Refusal::new("too_large", format!("blobs has more than {} digests", limits::DIGESTS_ASKED))
                    .at("blobs"))
            }
            (Op::Missing { blobs }, _) => {
                Ok(Reply { missing: Some(holdings.renew(blobs, lease)), kept_for, quota: Some(access.quota), ..reply })
            }
            (Op::Put { digest }, _) => {
                Ok(Reply { digest: Some(self.put(access, &holdings, digest, bytes).await?), kept_for, ..reply })
            }
            (Op::Get { digest, tree }, task) => {
                if let Some(task) = task {
                    self.check_read(&permit, task, &holdings, tree.unwrap_or(digest), digest).await?;
                }
                holdings.renew([digest], lease.min(super::WORKERS_LEASE));
                let bytes = holdings.get(digest).await?;
                holdings.index().sent += bytes.len() as u64;
                Ok(Reply { bytes, ..reply })
            }
            (Op::Plan, Some(task)) => self.plan(task, &holdings).await,
            (Op::Keep { kind, tree, serial }, Some(task)) => {
                holdings.check_count()?;
                holdings.renew([tree], lease);
                if !holdings.renew(holdings.manifest(tree).await?.digests(), lease).is_empty() {
                    return Err(Refusal::new("not_found", "some of the tree's blobs are no longer in the file store"));
                }
                let TaskAccess { job, submitted_at, index, attempt, is_one_of_many, .. } = *task;
                holdings
                    .mark(Mark { job, submitted_at, kind, task: index, is_one_of_many, attempt, serial, tree })
                    .await?;
                Ok(reply)
            }
            _ => Err(Refusal::new("forbidden", "only a worker may send this op").at("op")),
        }
    }

    async fn permit(&self, asker: &Asker, must_be_fresh: bool) -> Result<Arc<Permit>, Refusal> {
        let known =
            lock(&self.accesses).get(asker).filter(|(at, _)| at.elapsed() < ACCESS_LIFE && !must_be_fresh).cloned();
        if let Some((_, permit)) = known {
            return Ok(permit);
        }
        let who = asker.clone();
        let access = self.handle.inspect(move |cluster| match who {
            Asker::Client { login, person, is_task, user } => {
                files::for_client(cluster.config(), &Sender { login, person, is_task, caller: None }, user.as_deref())
            }
            Asker::Worker { login, grant } => files::for_worker(cluster.state, &login, grant),
        });
        let permit = Arc::new(Permit { access: access.await?, planned: Default::default() });
        lock(&self.accesses).insert(asker.clone(), (Instant::now(), permit.clone()));
        Ok(permit)
    }

    async fn put(
        &self,
        access: &Access,
        holdings: &Holdings,
        claimed: Option<Digest>,
        bytes: Vec<u8>,
    ) -> Result<Digest, Refusal> {
        let (digest, size) = (Digest::of(&bytes), bytes.len() as u64);
        if bytes.is_empty() {
            return Err(Refusal::new("invalid_request", "no bytes follow the request's line"));
        } else if claimed.is_some_and(|claimed| claimed != digest) {
            return Err(Refusal::new("damaged", format!("the bytes that came have the digest {digest}")).at("digest"));
        } else if holdings.renew([digest], lease_of(access)).is_empty() {
            return Ok(digest);
        }
        if holdings.check_room(size, access.quota).await.is_err() {
            cleaning::clean(&self.handle, holdings, access.delay_ms).await?;
            holdings.check_room(size, access.quota).await?;
        }
        holdings.put(digest, bytes, lease_of(access)).await.map(|()| digest)
    }

    /// A worker may read only the blobs of its task's snapshot, inputs and checkpoint.
    async fn check_read(
        &self,
        permit: &Permit,
        task: &TaskAccess,
        holdings: &Holdings,
        tree: Digest,
        blob: Digest,
    ) -> Result<(), Refusal> {
        let forbidden = || Refusal::new("forbidden", format!("the task has no need of the blob {blob}"));
        let planned = async || {
            let Reply { inputs, checkpoint, .. } = self.plan(task, holdings).await?;
            Ok::<_, Refusal>(inputs.into_iter().map(|(_, tree)| tree).chain(checkpoint).collect())
        };
        let is_snapshot = task.snapshot == Some(tree);
        if !is_snapshot && !permit.planned.get_or_try_init(planned).await?.contains(&tree) {
            return Err(forbidden());
        }
        let known = lock(&self.trees).iter().find(|it| it.tree == tree && it.user == holdings.user).cloned();
        let known = match known {
            Some(known) => known,
            None => {
                let (manifest, user) = (holdings.manifest(tree).await?, holdings.user.clone());
                let read =
                    Arc::new(TreeBlobs { user, tree, bytes: manifest.bytes(), blobs: manifest.digests().collect() });
                let mut trees = lock(&self.trees);
                trees.truncate(TREES_REMEMBERED - 1);
                trees.push_front(read.clone());
                read
            }
        };
        if is_snapshot && known.bytes > permit.access.max_upload {
            let [size, most] = [known.bytes, permit.access.max_upload].map(units::size);
            return Err(Refusal::new("too_large", format!("the snapshot is {size}, and max_upload is {most}")));
        }
        if blob == tree || known.blobs.contains(&blob) { Ok(()) } else { Err(forbidden()) }
    }

    async fn plan(&self, task: &TaskAccess, holdings: &Holdings) -> Result<Reply, Refusal> {
        let ids = Vec::from_iter(task.inputs.iter().map(|input| input.job));
        let records = self.handle.store.job_records(&ids).await.map_err(unreadable)?;
        let (index, mut inputs) = (holdings.index(), Vec::new());
        for (input, record) in task.inputs.iter().zip(records) {
            let (before, is_paired) = (inputs.len(), input.on == Condition::Each);
            let from = if is_paired { task.index } else { 0 };
            let marks = index.marks.of(input.job, record.map(|record| record.submitted_at), Kind::Collected, from);
            for mark in marks.take_while(|mark| !is_paired || mark.task == from).take(limits::INPUT_TREES + 1 - before)
            {
                let below = if mark.is_one_of_many && !is_paired { format!("/{}", mark.task) } else { String::new() };
                inputs.push((format!("{}{below}", input.folder), mark.tree));
            }
            if inputs.len() > limits::INPUT_TREES {
                let message = format!("inputs would bring the files of more than {} tasks", limits::INPUT_TREES);
                return Err(Refusal::new("too_large", message));
            } else if inputs.len() == before && matches!(input.on, Condition::Success | Condition::Each) {
                return Err(Refusal::new(
                    "not_found",
                    format!("the files of job {} are no longer in the file store", input.job),
                ));
            }
        }
        let saved_by = |rank| {
            index
                .marks
                .of(task.job, Some(task.submitted_at), Kind::Checkpoint, rank)
                .next()
                .filter(|mark| mark.task == rank)
        };
        let checkpoint = saved_by(task.index)
            .or_else(|| saved_by(0).filter(|_| task.may_take_rank_0s))
            .filter(|_| task.has_checkpoint);
        let input_folders = task.inputs.iter().map(|input| input.folder.clone()).collect();
        Ok(Reply { inputs, input_folders, checkpoint: checkpoint.map(|mark| mark.tree), ..Reply::default() })
    }
}
