//! Finds what the worker offers, adopts its keepers, and starts the parts that the daemon's loop joins.

use std::time::{Duration, SystemTime};

use fairq_common::protocol::Offer;
use fairq_common::{Endpoint, text, units};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use super::broker::Broker;
use super::cards::Cards;
use super::checks::Checks;
use super::files::Deleter;
use super::health::Health;
use super::invocation::Invocation;
use super::log_requests::LogRequests;
use super::pinning::Pinning;
use super::pool::Pool;
use super::spans::Spans;
use super::stream_relay::StreamRelay;
use super::{Daemon, Mode, Signals, adoption, commands, containers, retention, store_relay, task_relay};
use crate::account::RunAs;
use crate::clock::{self, ms};
use crate::cores::Layout;
use crate::hooks::Hooks;
use crate::reconciler::Reconciler;
use crate::share::Share;
use crate::state::StateDir;
use crate::wire::Setup;
use crate::{Options, cgroup, network, offer};

const FIRST_HEARTBEAT_INTERVAL: Duration = ms(1000);
/// With this many events waiting, their senders wait too, and so stop reading from keepers and the broker.
const INBOX_EVENTS: usize = 256;

pub fn run(options: Options, endpoint: Endpoint, functions: Vec<String>) -> anyhow::Result<()> {
    let (invocation, endpoint) = (Invocation::take_and_hide(), endpoint.without_socket()?);
    // Each task takes a descriptor, and a container may begin with a limit of 1,024.
    crate::keeper::raise_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(start(options, endpoint, functions, invocation));
    runtime.shutdown_background();
    served
}

async fn start(
    mut options: Options,
    endpoint: Endpoint,
    functions: Vec<String>,
    invocation: Invocation,
) -> anyhow::Result<()> {
    let signals = Signals {
        terminate: signal(SignalKind::terminate())?,
        interrupt: signal(SignalKind::interrupt())?,
        hang_up: signal(SignalKind::hangup())?,
        child: signal(SignalKind::child())?,
    };
    let share = Share::join(&mut options)?;
    let name = options.name.clone().unwrap_or_else(offer::host_name);
    let is_shared = options.run_as.as_ref().map(RunAs::check).transpose()?.is_some();
    let path =
        options.state_dir.clone().unwrap_or_else(|| StateDir::default_path(endpoint.namespace(), &name, is_shared));
    let (state, _lock, incarnation) = if is_shared { StateDir::open_shared(&path) } else { StateDir::open(&path) }?;
    let address = options.address.clone().unwrap_or_else(|| offer::address(&endpoint));
    let (offer, host) = offer::detect(&options, &name, incarnation.home, functions)?;
    let network = options.address.is_none().then(|| network::bridge_of(&address)).flatten();
    let mut offer = Offer { address, network, ..offer };
    let apptainer = containers::enable_apptainer(&options, &name, &mut offer)?;
    let containers = containers::enable(&options, endpoint.namespace(), &name, &state, &mut offer).await?;
    let setup = Setup {
        worker: name.clone(),
        address: offer.address.clone(),
        commands: options.function.iter().map(|(name, line)| (name.clone(), commands::prepare(line))).collect(),
        max_log: options.max_log,
        cgroup: cgroup::claim(),
        run_as: options.run_as.clone(),
        containers: containers.clone(),
        apptainer,
        no_thread_limits: options.no_thread_limits,
        confines_gpus: options.confine_gpus,
        hooks: Hooks {
            prolog: options.prolog.clone(),
            epilog: options.epilog.clone(),
            timeout: ms(options.hook_timeout),
        },
    };
    tracing::info!(
        state_dir = %state.0.display(),
        memory_limits = %if setup.cgroup.is_some() { "cgroup" } else { "watched" },
        "worker {name} offers {} cores, {} of memory and {}",
        units::cores(offer.cpus),
        units::size(offer.memory),
        text::count(offer.cards.len() as u64, if options.fake_gpus.is_empty() { "card" } else { "fake card" }),
    );

    let (events, mut inbox) = mpsc::channel(INBOX_EVENTS);
    let (deleter, run_as) = (Deleter::start()?, options.run_as.clone());
    let cards_nodes = || host.iter().flat_map(|host| host.numa_nodes()).collect();
    let pinning = options.pin_cpus.then(|| Pinning::new(Layout::of_this_process(), cards_nodes()));
    let mut pool = Pool::new(state.clone(), setup, offer.clone(), events.clone(), deleter.clone(), pinning);
    let mut reconciler = Reconciler::new(name.clone(), incarnation, offer);
    adoption::adopt(&state, &mut pool, &mut reconciler, &mut inbox).await?;
    let live = watch::Sender::new(pool.live());
    if let Some(settings) = containers {
        containers::start_sweeping(settings, live.subscribe()).await;
    }
    retention::start(&state, &options, live.subscribe())?;
    let (mut cards, first) =
        Cards::start(&name, reconciler.offer().cards.clone(), host, &options, events.clone()).await?;
    cards.take(first, &mut pool, &mut reconciler);
    let store_relay = store_relay::start(&endpoint, state.clone(), options.max_cache);
    let task_relay = task_relay::start(&endpoint, state.clone());
    task_relay.expect_keepers();
    let stream_relay = StreamRelay::start(endpoint.clone(), incarnation.home, events.clone());
    if reconciler.running().next().is_some() {
        store_relay.expect_keepers();
    }
    let broker = Broker::start(endpoint, &name, incarnation.id, events.clone());
    let daemon = Daemon {
        log_requests: LogRequests::new(state.clone(), live.subscribe(), broker.logs()),
        health: Health::default(),
        checks: Checks::new(&options, &name),
        started_at: SystemTime::now(),
        clearing: None,
        spans: Spans::new(name),
        run_as,
        store_relay,
        task_relay,
        stream_relay,
        deleter,
        events,
        state,
        reconciler,
        pool,
        cards,
        broker,
        invocation,
        share,
        live,
        mode: Mode::Serve,
        is_connected: false,
        heartbeat_interval: FIRST_HEARTBEAT_INTERVAL,
        last_beat: clock::now(),
    };
    daemon.serve(inbox, signals).await
}
