//! The flags of a worker.

use std::path::PathBuf;

use fairq_common::{limits, text, units};

use crate::account::RunAs;
use crate::container::{Mount, apptainer};

// clap would make a doc comment the description of each command that has these flags.
#[cfg_attr(doc, doc = "The flags of `fairq worker`, without those that name the cluster.")]
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Unique in the cluster [default: the host's name]
    #[arg(long, value_parser = name)]
    pub(crate) name: Option<String>,
    /// Where logs, scratch and unconfirmed results are kept; use a local disk
    /// [default: ~/.local/state/fairq/workers/NAMESPACE/NAME, and with --run-as under /var/lib/fairq]
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
    /// Divide the cores and memory with the other workers on this machine that name this directory.
    /// Each gets a number after its name, and a state directory in it
    #[arg(long, value_name = "DIR", conflicts_with = "state_dir")]
    pub(crate) share: Option<PathBuf>,
    /// Cores to offer [default: those that this process may use]
    #[arg(long, value_name = "N", value_parser = cpus, allow_negative_numbers = true)]
    pub(crate) cpus: Option<u64>,
    /// Memory to offer [default: all that this process may use]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) memory: Option<u64>,
    /// NVIDIA cards to offer, as nvidia-smi numbers them
    #[arg(long, value_name = "auto|none|0,2", default_value = "auto", value_parser = gpu_ids)]
    pub(crate) gpu_ids: GpuIds,
    /// Offer cards that don't exist instead, for trials: 2x24GiB, or 2x80GiB:A100,1x16GiB:T4
    #[arg(long, value_name = "NxSIZE[:MODEL]", value_delimiter = ',', value_parser = fake_gpus)]
    pub(crate) fake_gpus: Vec<FakeGpus>,
    /// How often to sample the cards
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = gpu_interval)]
    pub(crate) gpu_interval: u64,
    /// How long a card stays taken after an outsider has left it, or withdrawn after a fault has ended
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration)]
    pub(crate) gpu_cooldown: u64,
    /// How much of a card outsiders, such as a display server, may hold before any counts as taken
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    pub(crate) gpu_slack: u64,
    /// A label that jobs can ask for
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    pub(crate) label: Vec<(String, String)>,
    /// A counted resource of this host, such as a licence
    #[arg(long, value_name = "NAME=N", value_parser = resource)]
    pub(crate) resource: Vec<(String, u64)>,
    /// Offer a function: a command that stays running and answers JSON lines
    #[arg(long, value_name = "NAME=COMMAND", value_parser = function)]
    pub(crate) function: Vec<(String, String)>,
    /// How other workers reach this one [default: the address from which it reaches the broker, or
    /// the host's name if that is loopback]
    #[arg(long, value_name = "HOST", value_parser = line)]
    pub(crate) address: Option<String>,
    /// Run tasks as this Unix account, or each as its submitter's; needs root
    #[arg(long, value_name = "USER|submitter", value_parser = run_as)]
    pub(crate) run_as: Option<RunAs>,
    /// Keep tasks from opening the device files of cards that they haven't booked
    #[arg(long)]
    pub(crate) confine_gpus: bool,
    /// Give each task the whole cores that it has booked, near its cards
    #[arg(long, conflicts_with = "share")]
    pub(crate) pin_cpus: bool,
    /// A shell line to run before each task; a failure takes the worker out
    #[arg(long, value_name = "CMD", value_parser = command)]
    pub(crate) prolog: Option<String>,
    /// A shell line to run after each task; a failure takes the worker out
    #[arg(long, value_name = "CMD", value_parser = command)]
    pub(crate) epilog: Option<String>,
    /// A shell line that takes the worker out while it fails
    #[arg(long, value_name = "CMD", value_parser = command)]
    pub(crate) health_check: Option<String>,
    /// The time between health checks
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration)]
    pub(crate) health_interval: u64,
    /// How long a prolog, an epilog or a health check may take
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration)]
    pub(crate) hook_timeout: u64,
    /// Run jobs that have an image, through Docker or Podman at this socket, or with Apptainer [default without a
    /// value: /var/run/docker.sock]
    #[arg(long, value_name = "SOCKET|apptainer", num_args = 0..=1, default_missing_value = "/var/run/docker.sock", value_parser = socket)]
    pub(crate) containers: Option<String>,
    /// A path of this host that every container gets
    #[arg(long, value_name = "PATH[:INSIDE][:ro]", requires = "containers", value_parser = mount)]
    pub(crate) mount: Vec<Mount>,
    /// Whether to pull an image that the engine doesn't have
    #[arg(long, value_name = "WHEN", default_value = "never", requires = "containers")]
    pub(crate) pull: Pull,
    /// Don't set OMP_NUM_THREADS and its like to the cores that a task has booked
    #[arg(long)]
    pub(crate) no_thread_limits: bool,
    /// Most to keep of one task's stdout, and of its stderr: the start and the latest output
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = stream_size)]
    pub(crate) max_log: u64,
    /// Most to keep of all logs; the oldest of ended tasks go first
    #[arg(long, value_name = "SIZE", default_value = "10GiB", value_parser = size)]
    pub(crate) max_logs: u64,
    /// Most to keep of all scratch directories; the oldest of ended tasks go first
    #[arg(long, value_name = "SIZE", default_value = "50GiB", value_parser = size)]
    pub(crate) max_scratch: u64,
    /// Most to keep of the files that tasks were given, so that the next task needn't fetch them again
    #[arg(long, value_name = "SIZE", default_value = "10GiB", value_parser = size)]
    pub(crate) max_cache: u64,
    /// How long to keep the logs and scratch of an ended task
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = duration)]
    pub(crate) retention: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Pull {
    Never,
    Missing,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum GpuIds {
    Auto,
    Only(Vec<u32>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FakeGpus {
    pub count: u64,
    pub memory: u64,
    pub model: String,
}

/// Parsers' errors continue a sentence about the value.
fn it<T>(parsed: Result<T, String>) -> Result<T, String> {
    parsed.map_err(|cause| format!("it {cause}"))
}

fn name(text: &str) -> Result<String, String> {
    it(text::check_name(text)).map(|()| text.into())
}

fn line(text: &str) -> Result<String, String> {
    it(text::check_line(text, limits::LABEL_BYTES)).map(|()| text.into())
}

fn cpus(text: &str) -> Result<u64, String> {
    it(units::parse_cpus(text))
}

fn size(text: &str) -> Result<u64, String> {
    it(units::parse_size(text))
}

fn stream_size(text: &str) -> Result<u64, String> {
    size(text).and_then(|bytes| if bytes < 64 << 10 { Err("it must be at least 64KiB".into()) } else { Ok(bytes) })
}

fn duration(text: &str) -> Result<u64, String> {
    it(units::parse_positive_duration(text))
}

fn gpu_interval(text: &str) -> Result<u64, String> {
    duration(text)
        .and_then(|ms| if (100..=60_000).contains(&ms) { Ok(ms) } else { Err("it must be from 0.1s to 1m".into()) })
}

fn gpu_ids(text: &str) -> Result<GpuIds, String> {
    let mut ids: Vec<u32> = match text.trim().to_ascii_lowercase().as_str() {
        "auto" => return Ok(GpuIds::Auto),
        "none" => Vec::new(),
        list => {
            let ids: Result<_, _> = list.split(',').map(|id| id.trim().parse()).collect();
            ids.map_err(|_| "write auto, none, or card numbers such as 0,2")?
        }
    };
    ids.sort_unstable();
    ids.dedup();
    Ok(GpuIds::Only(ids))
}

fn fake_gpus(text: &str) -> Result<FakeGpus, String> {
    let (cards, model) = text.split_once(':').unwrap_or((text, "Fake GPU"));
    let (count, memory) = cards.split_once(['x', 'X']).ok_or("write a count and a size, such as 2x24GiB")?;
    let count = count.trim().parse().ok().filter(|count| (1..=limits::GPUS).contains(count));
    Ok(FakeGpus {
        count: count.ok_or(format!("the count is not a whole number from 1 to {}", limits::GPUS))?,
        memory: units::parse_size(memory).map_err(|cause| format!("the size {cause}"))?,
        model: line(model.trim())?,
    })
}

fn run_as(text: &str) -> Result<RunAs, String> {
    if text == "submitter" { Ok(RunAs::Submitter) } else { name(text).map(RunAs::User) }
}

fn socket(text: &str) -> Result<String, String> {
    let path = text.strip_prefix("unix://").unwrap_or(text);
    match path.starts_with('/') || path == apptainer::NAME {
        true => Ok(path.into()),
        false => Err("write the absolute path of a socket on this host, or apptainer".into()),
    }
}

fn command(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err("the command is empty".into()) } else { Ok(text.into()) }
}

fn mount(text: &str) -> Result<Mount, String> {
    let (paths, read_only) = match text.rsplit_once(':') {
        Some((paths, mode @ ("ro" | "rw"))) => (paths, mode == "ro"),
        _ => (text, false),
    };
    let (source, target) = paths.split_once(':').unwrap_or((paths, paths));
    if !source.starts_with('/') || !target.starts_with('/') || target.contains(':') {
        return Err("write absolute paths, like /data, /data:ro or /mnt/sets:/data:ro".into());
    }
    if target.trim_matches('/').is_empty() {
        return Err("nothing can be mounted at /; give a path inside, like /:/host".into());
    }
    std::fs::metadata(source).map_err(|error| format!("can't use {source}: {error}"))?;
    Ok(Mount { source: source.into(), target: target.into(), read_only })
}

fn pair<'a>(text: &'a str, example: &str) -> Result<(String, &'a str), String> {
    let (name, value) = text.split_once('=').ok_or(format!("it has no =; write it like {example}"))?;
    text::check_name(name).map_err(|cause| format!("the name {cause}"))?;
    Ok((name.into(), value))
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = pair(text, "rack=b4")?;
    Ok((key, line(value)?))
}

fn resource(text: &str) -> Result<(String, u64), String> {
    let (name, count) = pair(text, "matlab=2")?;
    let count = count.trim().parse().ok().filter(|count| *count <= limits::COUNT);
    Ok((name, count.ok_or(format!("the count is not a whole number from 0 to {}", limits::COUNT))?))
}

fn function(text: &str) -> Result<(String, String), String> {
    match pair(text, "'embed=python embed.py'")? {
        (_, command) if command.trim().is_empty() => Err("the command is empty".into()),
        (name, command) => Ok((name, command.into())),
    }
}
