//! How the daemon drains, restarts and leaves.

use std::time::Duration;

use fairq_common::protocol::{End, Phase};
use fairq_common::reason::Code;
use fairq_common::{Reason, text};
use tokio::sync::mpsc;

use super::{Daemon, Event, Mode, adoption};
use crate::clock::{self, ms};

/// Lets the assignments that are on their way be handed back, so that none is lost in a restart.
const RESTART_NOTICE: Duration = ms(300);

impl Daemon {
    pub(super) fn terminate(&mut self) {
        if let Mode::Drain { .. } = self.mode {
            tracing::info!("stopping the running tasks, which will be requeued");
            let reason = Reason::new(Code::WorkerStopped, "the worker was stopped while the task ran");
            return self.pool.stop(|_| true, &End::Interrupted(reason));
        }
        match self.reconciler.running().count() {
            0 => tracing::info!("stopping"),
            count => {
                tracing::info!("draining: waiting for {}; signal again to stop now", text::count(count as u64, "task"))
            }
        }
        self.mode = Mode::Drain { give_up_at: None };
        self.pool.warn_all();
        self.reconciler.set_phase(Phase::Draining);
    }

    pub(super) fn prepare_restart(&mut self) {
        match self.mode {
            Mode::Serve => {
                self.mode = Mode::Restart { at: clock::now() + RESTART_NOTICE };
                self.reconciler.set_phase(Phase::Draining);
            }
            Mode::Restart { .. } => {}
            Mode::Drain { .. } => tracing::warn!("ignoring SIGHUP, since the worker is shutting down"),
        }
    }

    pub(super) fn restart(&mut self) {
        tracing::info!("restarting; running tasks carry on");
        let error = self.invocation.execute_again();
        tracing::error!("can't restart, so carrying on as before: {error:#}");
        self.mode = Mode::Serve;
        self.reconciler.set_phase(Phase::Serving);
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.mode, Mode::Drain { give_up_at: Some(at) } if self.reconciler.is_empty() || clock::now() >= at)
    }

    pub(super) async fn leave(mut self, mut inbox: mpsc::Receiver<Event>) {
        // Warm processes go first, since a successor may be given their cards.
        self.pool.dismiss_all();
        let patience = ms(5000) + self.pool.time_for_epilog();
        let keepers_gone = async {
            while !self.pool.is_empty()
                && let Some(event) = inbox.recv().await
            {
                adoption::handle_keeper_event(event, &mut self.pool, &mut self.reconciler);
            }
        };
        if tokio::time::timeout(patience, keepers_gone).await.is_err() {
            tracing::warn!("some keepers have not ended yet");
        }
        drop(inbox);
        self.deleter.flush().await;
        if self.reconciler.is_empty() {
            self.reconciler.set_phase(Phase::Leaving);
        } else {
            tracing::warn!("no scheduler has confirmed the last results; they are sent at the next start");
        }
        if self.is_connected {
            self.broker.close(self.reconciler.next_message()).await;
        }
    }
}
