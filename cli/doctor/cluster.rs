//! The leader, its clock, its workers, its channels and its file store.

use std::time::Instant;

use fairq_common::amqp::{LOG_KEY, Names};
use fairq_common::api::answer::Ping;
use fairq_common::api::op;
use fairq_common::view::{Channel, Worker, WorkerState};
use fairq_common::{Client, Endpoint, Error, Timestamp, text, units};

use super::{Check, Topic, broker};
use crate::commands::permissions::Role;

const LEADER: Topic = Topic("leader");
const CLOCK: Topic = Topic("clock");
const WORKERS: Topic = Topic("workers");
const CHANNELS: Topic = Topic("channels");
const FILES: Topic = Topic("files");
const NO_LEADER: &str = "check the namespace, start `fairq scheduler`, or read in its log what it is waiting for";
const TOLERATED_SKEW_MS: u64 = 2000;
const WORKERS_NAMED: usize = 10;
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub async fn check(endpoint: &Endpoint, role: Role) -> Vec<Check> {
    if role == Role::Worker {
        return vec![is_heard(endpoint).await, CLOCK.skipped("a worker can't ask the time, and doesn't depend on it")];
    }
    let ask = async {
        let client = Client::connect(endpoint).await?;
        let sent_at = Instant::now();
        let ping = client.call(&op::Ping {}).await?;
        Ok::<_, Error>((clock(ping.time, sent_at), ping, client))
    };
    let (clock, Ping { leader, version, require_identity, .. }, client) = match ask.await {
        Ok(answered) => answered,
        Err(error) => return vec![LEADER.failed(error, NO_LEADER)],
    };
    let mut checks = vec![match version == VERSION {
        true => LEADER.ok(format!("{leader}, version {version}")),
        false => LEADER.warning(format!("{leader} is version {version}, and this is {VERSION}"), "upgrade the older"),
    }];
    if !require_identity && (role == Role::Client || endpoint.local_address().is_some_and(|ip| !ip.is_loopback())) {
        checks.push(Topic("identity").warning(
            "any account may act as any user, and change the configuration",
            "set require_identity = true and admins in cluster.toml",
        ));
    }
    checks.push(clock);
    checks.extend(workers(&client).await.unwrap_or_else(|error| vec![WORKERS.failed(error, NO_LEADER)]));
    // A leader of release 1 knows no channels.
    checks.extend(client.call(&op::Channels {}).await.into_iter().flat_map(|answer| answer.channels).map(channel));
    checks.extend(files(&client).await);
    client.close().await;
    checks
}

async fn files(client: &Client) -> Vec<Check> {
    match client.call(&op::Store { user: None }).await {
        Ok(store) if store.warnings.is_empty() => {
            vec![FILES.ok("the file store answers, and each standby has it and the secret key")]
        }
        Ok(store) => {
            let check = |warning: &String| warning.split_once("; ").map(|(what, fix)| FILES.warning(what, fix));
            store.warnings.iter().filter_map(check).collect()
        }
        Err(Error::Refused(refusal)) if ["no_store", "unknown_op"].contains(&refusal.code.as_str()) => {
            vec![FILES.skipped("the leader has no --files, so jobs can't upload or collect")]
        }
        Err(error) => vec![FILES.failed(error, "check the schedulers' --files, and read their log")],
    }
}

fn channel(Channel { name, waiting, sent, dropped, error, .. }: Channel) -> Check {
    let counts = format!("{sent} sent, {dropped} given up, {waiting} waiting");
    match error {
        Some(error) => CHANNELS.warning(
            format!("{name} takes no messages: {error}; {counts}"),
            format!("mend its server, or [channels.{name}] in cluster.toml"),
        ),
        None => CHANNELS.ok(format!("{name}: {counts}")),
    }
}

/// A worker may not ask. But only a leader has a queue for its logs, and ignores an empty one.
async fn is_heard(endpoint: &Endpoint) -> Check {
    match broker::publish(endpoint, &Names::new(endpoint.namespace()).reports, LOG_KEY).await {
        Ok(true) => LEADER.ok("a scheduler is listening to workers"),
        Ok(false) => LEADER.failed("no scheduler is listening to workers", NO_LEADER),
        Err(error) => LEADER.failed(error, NO_LEADER),
    }
}

fn clock(theirs: Option<Timestamp>, sent_at: Instant) -> Check {
    let Some(Timestamp(theirs)) = theirs else { return CLOCK.skipped("the leader doesn't tell its time") };
    let (ours, trip) = (jiff::Timestamp::now().as_millisecond().cast_unsigned(), sent_at.elapsed().as_millis() as u64);
    let skew = ours.abs_diff(theirs);
    if skew <= TOLERATED_SKEW_MS + trip {
        return CLOCK.ok(format!("within {} ms of the cluster's", skew.max(trip)));
    }
    let side = if ours > theirs { "ahead of" } else { "behind" };
    CLOCK.warning(
        format!(
            "this host is {} {side} the cluster, so the times that it shows and sends are off",
            units::duration(skew)
        ),
        "run `timedatectl set-ntp true` here and on the host of Redis, from which a new leader takes the time",
    )
}

async fn workers(client: &Client) -> Result<Vec<Check>, Error> {
    let all = client.all(op::Workers::default()).await?;
    let (ready, others): (Vec<_>, Vec<_>) = all.iter().partition(|worker| worker.state == WorkerState::Ready);
    let mut checks = vec![match ready.len() {
        0 => WORKERS.warning("none is ready, so no job can start", "add one with `fairq accounts add-host NAME`"),
        count => WORKERS.ok(format!("{} ready", text::count(count as u64, "worker"))),
    }];
    for Worker { name, state, reason, .. } in others.iter().take(WORKERS_NAMED) {
        let reason = reason.as_ref().map_or(String::new(), |reason| format!(": {}", reason.message));
        let fix = match state {
            WorkerState::Lost => "run `fairq doctor` there, and read the worker's log".into(),
            _ => format!("unless it is being stopped: fairq resume {name}"),
        };
        checks.push(WORKERS.warning(format!("{name} is {state}{reason}"), fix));
    }
    if others.len() > WORKERS_NAMED {
        let message = format!("{} more are not ready", others.len() - WORKERS_NAMED);
        checks.push(WORKERS.warning(message, "see `fairq workers`"));
    }
    Ok(checks)
}
