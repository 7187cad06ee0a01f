//! Samples all of a host's cards in rounds, each physical card on its own thread.

use std::sync::mpsc as blocking;
use std::time::Duration;
use std::{io, thread};

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::driver::Probe;
use super::{Host, Sample};

/// Samples, each with the place of its card among all of the host's.
pub type Round = Vec<(usize, Sample)>;

pub struct Sampler {
    threads: Vec<Thread>,
    /// With the place of the thread.
    answers: mpsc::UnboundedReceiver<(usize, Vec<Sample>)>,
}

struct Thread {
    asks: blocking::Sender<()>,
    first_card: usize,
    is_busy: bool,
}

impl Sampler {
    pub fn start(host: &Host, trusts_tags: bool) -> io::Result<Self> {
        let (answer, answers) = mpsc::unbounded_channel();
        let (mut threads, mut first_card) = (Vec::new(), 0);
        for (at, gpu) in host.gpus.iter().enumerate() {
            let (asks, asked) = blocking::channel();
            let (nvml, own, answer) = (host.nvml.clone(), gpu.clone(), answer.clone());
            thread::Builder::new().name(format!("fairq-gpu-{}", gpu.index)).spawn(move || {
                let mut probe = Probe::new(&nvml, own, trusts_tags);
                while asked.recv().is_ok() && answer.send((at, probe.sample())).is_ok() {}
            })?;
            threads.push(Thread { asks, first_card, is_busy: false });
            first_card += gpu.cards.len();
        }
        Ok(Self { threads, answers })
    }

    /// An answer that takes longer than `wait` comes with a later round.
    pub async fn round(&mut self, wait: Duration) -> Round {
        let mut round = Round::new();
        while let Ok(answer) = self.answers.try_recv() {
            self.take(answer, &mut round);
        }
        let asked: Vec<usize> = (0..self.threads.len()).filter(|at| !self.threads[*at].is_busy).collect();
        for at in &asked {
            self.threads[*at].is_busy = self.threads[*at].asks.send(()).is_ok();
        }
        let deadline = Instant::now() + wait;
        while asked.iter().any(|at| self.threads[*at].is_busy)
            && let Ok(Some(answer)) = timeout_at(deadline, self.answers.recv()).await
        {
            self.take(answer, &mut round);
        }
        round
    }

    fn take(&mut self, (at, samples): (usize, Vec<Sample>), round: &mut Round) {
        self.threads[at].is_busy = false;
        round.extend((self.threads[at].first_card..).zip(samples));
    }
}
