//! The process that stands in for a container: it starts it, relays its output and a TERM, removes
//! it, and tells its keeper how it ended.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, ContainerState};
use bollard::query_parameters::{
    AttachContainerOptionsBuilder, ContainerArchiveInfoOptionsBuilder, CreateContainerOptionsBuilder,
    CreateImageOptionsBuilder, ResizeContainerTTYOptionsBuilder, StatsOptionsBuilder,
};
use fairq_common::Reason;
use fairq_common::protocol::End;
use fairq_common::reason::Code;
use futures_util::{StreamExt, TryStreamExt};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::engine::{self, refusal};
use super::input::{self, DETACH_KEYS, Input, Word, Words};
use super::relay::{self, Output, note};
use super::{Ending, Order, exec, request};
use crate::clock::{self, ms};
use crate::keeper::{CorePeak, out_of_memory};
use crate::wire;

/// The `argv[0]` that makes the program a helper. The order's file follows, and then perhaps
/// [`CLEAR`]. Its stdin is the socket for its [`Ending`], and brings the names of signals for the program.
pub const PROGRAM: &str = "fairq-container";
/// Only remove what an earlier helper left.
pub const CLEAR: &str = "clear";
/// Starts a line that has a terminal's columns and rows.
pub const RESIZE: &str = "resize";
/// Sent in place of KILL. The engine would finish making a container after its helper had died, and
/// too late for it to be removed.
pub const KILL_CONTAINER: rustix::process::Signal = rustix::process::Signal::USR1;
/// A member that ends may remove the gang's network just as another joins it.
const MOST_JOINS: u32 = 10;

pub(super) struct Signals {
    pub terminate: Signal,
    pub kill: Signal,
}

struct Helper<'a> {
    docker: Docker,
    order: &'a Order,
}

pub fn serve() -> anyhow::Result<()> {
    let path = PathBuf::from(env::args_os().nth(1).context("a container's helper is started by its keeper")?);
    let mut order = Order::read(&path).with_context(|| format!("can't read {}", path.display()))?;
    order.variables.extend(env::vars_os().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(super::SECRET_PREFIX)?.to_owned(), value.into_string().ok()?))
    }));
    let _ = rustix::thread::set_name(c"fairq-container");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ending = runtime.block_on(async {
        let kill = signal(SignalKind::from_raw(KILL_CONTAINER.as_raw()))?;
        let mut signals = Signals { terminate: signal(SignalKind::terminate())?, kill };
        let ending = match env::args_os().nth(2).is_some_and(|mode| mode == CLEAR) {
            true => Ending::default(),
            false => match engine::connect(&order.settings.socket).await {
                Ok(docker) => {
                    Helper { docker, order: &order }.run(&path, &mut signals).await.unwrap_or_else(Ending::from)
                }
                // Nothing was made.
                Err(error) => return Ok(refusal(Code::ContainerEngine, "reach the container engine", &error).into()),
            },
        };
        engine::clear(&order, note).await;
        io::Result::Ok(ending)
    })?;
    runtime.shutdown_background();
    Ok(File::from(io::stdin().as_fd().try_clone_to_owned()?).write_all(&wire::line(&ending))?)
}

impl Helper<'_> {
    async fn run(&self, path: &Path, signals: &mut Signals) -> Result<Ending, End> {
        if let Some(ending) = exec::run_inside(&self.docker, self.order, path, signals).await? {
            return Ok(ending);
        }
        let Signals { terminate, kill } = signals;
        tokio::select! {
            found = self.find_image() => found?,
            _ = terminate.recv() => return Err(terminated()),
        }
        self.check_directory().await?;
        let (output, input) = self.start().await?;
        let mut ending = Ending::default();
        let state = tokio::select! {
            state = self.follow(output) => state?,
            never = self.measure(&mut ending) => never,
            never = self.pass_on(terminate) => never,
            never = self.pass_on_words() => never,
            never = input::feed(self.order, input) => never,
            never = self.kill_on(kill) => never,
        };
        let code = state.exit_code.unwrap_or(-1) as i32;
        let exceeded = self.order.memory.filter(|_| code != 0 && state.oom_killed == Some(true));
        let end = exceeded.map_or_else(|| exited(code), |limit| End::Failed(out_of_memory("needed", limit)));
        Ok(Ending { end, exit_code: Some(code), ..ending })
    }

    /// If it is missing and may not be pulled, the engine says so when the container is made.
    async fn find_image(&self) -> Result<(), End> {
        let image = &self.order.image;
        if !is_reference(image) {
            let message = format!("{image:?} is not the name of an image, such as pytorch/pytorch:latest");
            return Err(End::Failed(Reason::new(Code::ContainerImage, message)));
        }
        if !self.order.settings.pulls
            || !self.docker.inspect_image(image).await.is_err_and(|error| engine::is_missing(&error))
        {
            return Ok(());
        }
        note(format!("pulling {image}"));
        let options = CreateImageOptionsBuilder::new().from_image(&with_tag(image)).build();
        let pulled = self.docker.create_image(Some(options), None, None).try_for_each(async |_| Ok(())).await;
        pulled.map_err(|error| refusal(Code::ContainerImage, &format!("pull {image}"), &error))
    }

    /// The engine would make a missing directory, so it is looked for in a container without one.
    async fn check_directory(&self) -> Result<(), End> {
        let Order { name, cwd, image, is_cwd_in_image: true, .. } = self.order else { return Ok(()) };
        self.create(ContainerCreateBody { working_dir: None, ..request::container(self.order, None, &[]) }).await?;
        let options = ContainerArchiveInfoOptionsBuilder::new().path(&format!("{cwd}/.")).build();
        if self
            .docker
            .get_container_archive_info(name, Some(options))
            .await
            .is_err_and(|error| engine::is_missing(&error))
        {
            let message = format!(
                "can't enter {cwd}: it is neither in the image {image} nor in a directory that the worker mounts"
            );
            return Err(End::Failed(Reason::new(Code::CwdMissing, message)));
        }
        self.remove().await
    }

    async fn start(&self) -> Result<(Output, Input), End> {
        let Order { name, network, .. } = self.order;
        let (hosts, mut joins) = (network.hosts().await?, 0);
        loop {
            let network_id = network.acquire(&self.docker, self.order).await?;
            self.create(request::container(self.order, network_id.as_deref(), &hosts)).await?;
            let output = self
                .attach()
                .await
                .map_err(|error| refusal(Code::ContainerStart, "attach to the container", &error))?;
            let Err(error) = self.docker.start_container(name, None).await else { return Ok(output) };
            joins += 1;
            if joins == MOST_JOINS || !network.has_caused(&self.docker, &error, network_id.as_deref()).await {
                return Err(refusal(Code::ContainerStart, "start the container", &error));
            }
            self.remove().await?;
        }
    }

    async fn create(&self, body: ContainerCreateBody) -> Result<(), End> {
        let options = CreateContainerOptionsBuilder::new().name(&self.order.name).build();
        let created = self.docker.create_container(Some(options), body).await.map_err(|error| {
            let is_about_image = engine::is_missing(&error) || engine::message(&error).contains("reference format");
            refusal(
                if is_about_image { Code::ContainerImage } else { Code::ContainerStart },
                "make the container",
                &error,
            )
        })?;
        // Nearly every host warns that it can't limit swap.
        created.warnings.into_iter().filter(|warning| !warning.contains("swap")).for_each(note);
        Ok(())
    }

    async fn remove(&self) -> Result<(), End> {
        let removed = engine::remove_container(&self.docker, &self.order.name).await;
        removed.map_err(|error| refusal(Code::ContainerStart, "replace the container", &error))
    }

    async fn attach(&self) -> Result<(Output, Input), Error> {
        let Order { name, input, terminal, .. } = self.order;
        if terminal.is_some() {
            let path = format!(
                "/containers/{name}/attach?stream=1&stdin=1&stdout=1&stderr=1&detachKeys={}",
                DETACH_KEYS.replace('^', "%5E")
            );
            return input::attach_terminal(self.order, &path, "").await;
        }
        let options =
            AttachContainerOptionsBuilder::new().stream(true).stdin(input.is_some()).stdout(true).stderr(true);
        let attached = self.docker.attach_container(name, Some(options.build())).await?;
        Ok((attached.output, attached.input))
    }

    /// Relays the output until the container has ended, also across a restart of the engine.
    async fn follow(&self, output: Output) -> Result<ContainerState, End> {
        relay::copy(output).await;
        loop {
            // The output ends a moment before the engine knows that the container has.
            let mut exit = self.docker.wait_container(&self.order.name, None);
            let _ = tokio::time::timeout(ms(1000), exit.next()).await;
            let state = self.state().await.ok_or_else(|| lost("the task's container was removed while it ran"))?;
            if state.running != Some(true) {
                return Ok(state);
            }
            if let Ok((output, _input)) = self.attach().await {
                // Attaching to a container that has just ended waits for its next start.
                let ended = async {
                    self.docker.wait_container(&self.order.name, None).next().await;
                    tokio::time::sleep(ms(1000)).await;
                };
                relay::copy(output.take_until(ended)).await;
            }
            tokio::time::sleep(ms(100)).await;
        }
    }

    /// `None` if the container is gone.
    async fn state(&self) -> Option<ContainerState> {
        let inspect = || async {
            match self.docker.inspect_container(&self.order.name, None).await {
                Err(error) if engine::is_missing(&error) => Ok(None),
                found => found.map(|container| container.state),
            }
        };
        engine::persist(inspect, |cause| note(format!("waiting for the container engine: {cause}"))).await
    }

    /// The engine samples once a second. This never returns.
    async fn measure<T>(&self, ending: &mut Ending) -> T {
        let mut samples = self.docker.stats(&self.order.name, Some(StatsOptionsBuilder::new().stream(true).build()));
        let mut cores = CorePeak::default();
        while let Some(Ok(sample)) = samples.next().await {
            let used = sample.memory_stats.and_then(|memory| {
                let stats = memory.stats.unwrap_or_default();
                let cache: u64 = ["active_file", "inactive_file"].iter().filter_map(|name| stats.get(*name)).sum();
                Some(memory.usage?.saturating_sub(cache))
            });
            let cpu_ns = sample.cpu_stats.and_then(|cpu| cpu.cpu_usage?.total_usage).filter(|ns| *ns > 0);
            ending.peak_memory = ending.peak_memory.max(used);
            ending.cpu_ms = ending.cpu_ms.max(cpu_ns.map(|ns| ns / 1_000_000));
            ending.cpu_ms.into_iter().for_each(|cpu_ms| cores.note(clock::now(), cpu_ms));
            ending.peak_cpus = cores.most;
        }
        std::future::pending().await
    }

    /// The keeper repeats the signal until the helper has ended. This never returns.
    async fn kill_on<T>(&self, kill: &mut Signal) -> T {
        while kill.recv().await.is_some() {
            let _ = self.docker.kill_container(&self.order.name, None).await;
        }
        std::future::pending().await
    }

    /// This never returns.
    async fn pass_on_words<T>(&self) -> T {
        // An engine before 23 takes no size when the container is made.
        let (mut words, mut first) = (Words::new(), self.order.terminal.map(Word::Resize));
        loop {
            match if let Some(first) = first.take() { first } else { words.next().await } {
                Word::Signal(signal) => {
                    let init = self.state().await.and_then(|state| state.pid).unwrap_or(0);
                    relay::signal_program(&self.docker, self.order, init as i32, signal).await;
                }
                Word::Resize((columns, rows)) => {
                    let size = ResizeContainerTTYOptionsBuilder::new().w(columns.into()).h(rows.into()).build();
                    let _ = self.docker.resize_container_tty(&self.order.name, size).await;
                }
            }
        }
    }

    /// This never returns.
    async fn pass_on<T>(&self, terminate: &mut Signal) -> T {
        terminate.recv().await;
        let init = self.state().await.and_then(|state| state.pid).unwrap_or(0);
        relay::terminate_container(&self.docker, self.order, init as i32).await;
        std::future::pending().await
    }
}

pub(super) fn exited(code: i32) -> End {
    if code == 0 {
        End::Succeeded
    } else {
        End::Failed(Reason::new(Code::ExitCode, format!("exited with code {code}")))
    }
}

/// If the keeper sent the TERM, its own cause replaces this.
pub(super) fn terminated() -> End {
    lost("the container's helper got SIGTERM before the task started")
}

pub fn lost(message: &str) -> End {
    End::Interrupted(Reason::new(Code::ContainerLost, message))
}

/// It becomes part of a request's path, so it must not be able to leave that.
fn is_reference(image: &str) -> bool {
    image.split('/').all(|part| part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '['))
        && image.chars().all(|c| c.is_ascii_alphanumeric() || "/.-_:@[]".contains(c))
}

/// Without a tag, the engine pulls every tag.
fn with_tag(image: &str) -> String {
    let has_tag = image.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if has_tag { image.into() } else { format!("{image}:latest") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_tag_is_pulled() {
        assert_eq!(with_tag("registry:5000/team/app"), "registry:5000/team/app:latest");
        assert_eq!(["app:1", "app@sha256:ab"].map(with_tag), ["app:1", "app@sha256:ab"]);
    }

    #[test]
    fn an_image_is_a_name_and_not_a_path() {
        assert!(["debian", "[::1]:5000/a/b_c:1.2-x", "app@sha256:ab"].into_iter().all(is_reference));
        assert!(!["../info", "a/../b", "/a", "a?b", "a b", "a%2Fb", ""].into_iter().any(is_reference));
    }
}
