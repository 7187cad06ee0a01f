//! The `fairq` binary. Results go to stdout, and everything else to stderr.

mod accounts;
mod bulk;
mod commands;
mod console;
mod dev;
mod doctor;
mod failures;
mod follow;
mod job;
mod logging;
mod output;
mod paging;
mod prefixed;
mod progress;
#[cfg(test)]
mod reference;
mod secrets;
mod selection;
mod session;
mod simulate;
mod slurm;
mod spool;
mod ssh;
mod table;
mod transfer;
mod when;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use fairq_common::{Endpoint, Error, Refusal, passwords};
use fairq_worker::Worker;
use serde_json::json;
use tokio::runtime;

use self::commands::*;
use self::output::{ClosedPipe, note, print_json};

/// Shares a group's GPU and CPU machines fairly
#[derive(Parser)]
#[command(name = "fairq", version, max_term_width = 110)]
#[command(after_help = "To try it, start `fairq dev` in another terminal.\n\nExample: fairq run -- hostname")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
struct Globals {
    /// The broker [default: $FAIRQ_AMQP, else ~/.config/fairq/config.toml, else a running `fairq dev`]
    #[arg(long, global = true, value_name = "URL")]
    amqp: Option<String>,
    /// Tells apart clusters that share a broker [default: $FAIRQ_NAMESPACE, else the config file, else fairq]
    #[arg(long, global = true, value_name = "NS")]
    namespace: Option<String>,
    /// Print the scheduler's answer as JSON
    #[arg(long, global = true)]
    json: bool,
    /// How the daemons write their log
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "FAIRQ_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: logging::Format,
}

impl Globals {
    fn endpoint(&self) -> Result<Endpoint, Error> {
        Endpoint::find(self.amqp.as_deref(), self.namespace.as_deref())
    }
}

// Only the chosen command's flags are built, which saves each start a millisecond. So a doc comment on a struct of
// flags would replace the command's description here.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Submit a job, show its output, and exit with its code
    Run(run::Args),
    /// Submit jobs, and print their ids
    Submit(submit::Args),
    /// Open a shell in a new job
    Shell(shell::Shell),
    /// Return to the terminal of a running job
    Attach(shell::Attach),
    /// Show a job, with its attempts
    Status(status::Args),
    /// Print a job as it was submitted, as a file that `submit` takes
    Show(show::Show),
    /// Submit a new job like an earlier one, with changes
    Rerun(show::Rerun),
    /// List jobs, newest first
    Jobs(jobs::Args),
    /// List a job's tasks and their results
    Tasks(tasks::Args),
    /// Print each task's input beside its result, as a table, CSV or JSON
    Results(results::Args),
    /// Print a task's output
    Logs(logs::Args),
    /// Download the files that a job has collected
    Get(files::Get),
    /// List or remove a job's files, or show your use of the file store
    Files(files::Files),
    /// Store, list and remove secrets, which tasks get as variables
    Secret(secret::Args),
    /// Wait for jobs to end; exits 0 only if all succeed
    Wait(wait::Args),
    /// Stop jobs, or some of their tasks
    Cancel(cancel::Args),
    /// Run the failed and cancelled tasks of jobs again, with other resources if you like
    Retry(update::Retry),
    /// Change the priority, queue, time limit or resources of jobs, or hold them
    Update(update::Update),
    /// Send a signal to the program of a running job
    Signal(interrupt::Signal),
    /// Stop a running job, and put it back in line without using a retry
    Requeue(interrupt::Requeue),
    /// Submit jobs again and again, at set times
    #[command(subcommand)]
    #[command(after_help = "Example: fairq schedule add nightly '0 2 * * *' pipeline.yaml")]
    Schedule(schedule::Action),
    /// Say why a job waits, and what would start now
    Why(why::Args),
    /// Run a further command on the hosts of a running job, inside what it has booked
    Exec(exec::Args),
    /// Reach a port of a running job from this machine
    Forward(forward::Args),
    /// Copy files to or from a running job
    Cp(cp::Args),
    /// Print the lines for ~/.ssh/config with which `ssh 17.fairq` lands inside job 17
    #[command(after_help = "Example: fairq ssh-config >> ~/.ssh/config")]
    SshConfig,
    /// Stand between ssh and a running job
    SshProxy(ssh::Proxy),
    /// Show the cluster at a glance
    #[command(after_help = "Example: fairq summary --json")]
    Summary,
    /// List workers, and what is booked on them
    Workers(workers::Args),
    /// List users, in order of who is served next
    #[command(after_help = "Example: fairq users")]
    Users,
    /// Show the GPU hours, core hours and jobs of users or groups
    Usage(usage::Args),
    /// List, pause and resume queues
    Queues(queues::Args),
    /// List and set counted resources, such as licences
    Resources(resources::Args),
    /// Print what happens in the cluster
    Events(events::Args),
    /// Apply, check or show the cluster's configuration
    #[command(subcommand)]
    #[command(after_help = "Example: fairq config apply cluster.toml")]
    Config(config::Action),
    /// List, add and remove the broker accounts of people and hosts
    Accounts(accounts::Args),
    /// Check the cluster and this host, and say how to fix what is wrong
    Doctor(doctor::Args),
    /// Make a new cluster's passwords and certificates, or renew its certificate
    Setup(setup::Args),
    /// Print the rabbitmqctl lines that give broker accounts a role
    Permissions(permissions::Args),
    /// Keep cards or hosts for someone, for a time
    #[command(subcommand)]
    #[command(after_help = "Example: fairq reserve add deadline --gpus 2 --for 12h --user ana")]
    Reserve(reserve::Action),
    /// Let workers finish their tasks and take no more, now or from some time on
    Drain(drain::Args),
    /// Let drained workers take tasks again, or call off a timed drain
    #[command(after_help = "Example: fairq resume gpu-1")]
    Resume(drain::Workers),
    /// Run a job for each file that is put in a folder
    Spool(spool::Args),
    /// Run sbatch, srun, squeue and Slurm's other commands, or install links to them
    Slurm(slurm::Args),
    /// Replay a workload on virtual time, to try a configuration or more cards first
    Simulate(simulate::Args),
    /// Run a whole cluster on this machine
    Dev(dev::Args),
    /// Run a scheduler; one leads, and others stand by
    Scheduler(scheduler::Args),
    /// Offer this machine to the cluster
    #[command(after_help = "Example: fairq worker --name gpu-1 --gpu-ids 0,1 --label rack=a")]
    Worker(Box<fairq_worker::Options>),
    /// Print the JSON Schema of a job, for editors
    #[command(after_help = "Example: fairq schema > job.schema.json")]
    Schema,
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Write the man pages into a folder, for packages
    #[command(hide = true)]
    ManPages(man_pages::Args),
}

fn main() -> ExitCode {
    let worker = Worker::new();
    worker.serve_if_helper();
    let Cli { command, globals } =
        Cli::try_parse_from(slurm::own_arguments()).unwrap_or_else(|error| refuse_flags(&error));
    let is_daemon = matches!(command, Command::Scheduler(_) | Command::Worker(_) | Command::Dev(_) | Command::Spool(_));
    logging::start(globals.log_format, is_daemon);
    let result = match command {
        Command::Worker(options) => {
            globals.endpoint().map_err(Into::into).and_then(|at| done(worker.run(*options, at)))
        }
        command => on_runtime(command, &globals),
    };
    result.unwrap_or_else(|error| report(&error, &globals, is_daemon))
}

/// clap quotes the argument at fault, which may be a URL with a password.
fn refuse_flags(error: &clap::Error) -> ! {
    let message = error.to_string();
    let blanked = passwords::blanked(&message);
    if blanked == message {
        error.exit();
    }
    output::eprint_bytes(blanked.as_bytes());
    std::process::exit(error.exit_code())
}

fn on_runtime(command: Command, globals: &Globals) -> Result<ExitCode> {
    // A worker does this itself, once it has kept its arguments for a restart.
    if let Err(error) = passwords::blank_in_arguments() {
        tracing::warn!("can't hide the password in this process's arguments; prefer a variable to a flag: {error}");
    }
    let threads = if matches!(command, Command::Scheduler(_)) { 2 } else { 1 };
    let runtime = runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(dispatch(command, globals));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn dispatch(command: Command, globals: &Globals) -> Result<ExitCode> {
    let session = session::Session::new(globals);
    let result = match command {
        Command::Run(args) => run::run(args, &session).await,
        Command::Submit(args) => done(submit::run(args, &session).await),
        Command::Status(args) => done(status::run(args, &session).await),
        Command::Jobs(args) => done(jobs::run(args, &session).await),
        Command::Tasks(args) => done(tasks::run(args, &session).await),
        Command::Logs(args) => done(logs::run(args, &session).await),
        Command::Get(args) => done(files::get(args, &session).await),
        Command::Files(args) => done(files::files(args, &session).await),
        Command::Secret(args) => done(secret::run(args, &session).await),
        Command::Wait(args) => wait::run(args, &session).await,
        Command::Cancel(args) => cancel::run(args, &session).await,
        Command::Retry(args) => update::retry(args, &session).await,
        Command::Update(args) => update::update(args, &session).await,
        Command::Show(args) => done(show::show(args, &session).await),
        Command::Rerun(args) => done(show::rerun(args, &session).await),
        Command::Results(args) => done(results::run(args, &session).await),
        Command::Signal(args) => done(interrupt::signal(args, &session).await),
        Command::Requeue(args) => done(interrupt::requeue(args, &session).await),
        Command::Schedule(action) => done(schedule::run(action, &session).await),
        Command::Why(args) => done(why::run(args, &session).await),
        Command::Exec(args) => exec::run(args, &session).await,
        Command::Shell(args) => shell::shell(args, &session).await,
        Command::Attach(args) => shell::attach(args, &session).await,
        Command::Forward(args) => done(forward::run(args, &session).await),
        Command::Cp(args) => done(cp::run(args, &session).await),
        Command::SshConfig => done(ssh::config(globals)),
        Command::SshProxy(args) => done(ssh::proxy(args, &session).await),
        Command::Summary => done(summary::run(&session).await),
        Command::Workers(args) => done(workers::run(args, &session).await),
        Command::Users => done(users::run(&session).await),
        Command::Usage(args) => done(usage::run(args, &session).await),
        Command::Queues(args) => done(queues::run(args, &session).await),
        Command::Resources(args) => done(resources::run(args, &session).await),
        Command::Events(args) => done(events::run(args, &session).await),
        Command::Config(action) => done(config::run(action, &session).await),
        Command::Accounts(args) => done(accounts::run(args, globals)),
        Command::Doctor(args) => doctor::run(args, globals).await,
        Command::Setup(args) => done(setup::run(args, globals)),
        Command::Permissions(args) => done(permissions::run(args, globals)),
        Command::Reserve(action) => done(reserve::run(action, &session).await),
        Command::Drain(args) => done(drain::drain(args, &session).await),
        Command::Resume(args) => done(drain::resume(args, &session).await),
        Command::Spool(args) => done(spool::run(args, &session).await),
        Command::Slurm(args) => slurm::run(args, &session).await,
        Command::Simulate(args) => done(simulate::run(args, &session).await),
        Command::Dev(args) => done(dev::run(args, globals).await),
        Command::Scheduler(args) => done(scheduler::run(args, globals).await),
        Command::Schema => done(schema::run()),
        Command::Completions(args) => done(completions::run(&args)),
        Command::ManPages(args) => done(man_pages::run(&args)),
        Command::Worker(_) => unreachable!("the worker makes its own runtime"),
    };
    session.close().await;
    result
}

fn done(result: Result<()>) -> Result<ExitCode> {
    result.map(|()| ExitCode::SUCCESS)
}

fn report(error: &anyhow::Error, globals: &Globals, is_daemon: bool) -> ExitCode {
    if error.is::<ClosedPipe>() {
        return ExitCode::from(ClosedPipe::EXIT_CODE);
    }
    let message = passwords::blanked(&format!("{error:#}"));
    if globals.json {
        let refusal = match (error.downcast_ref::<Error>(), error.downcast_ref::<Refusal>()) {
            (Some(Error::Refused(refusal)), _) | (_, Some(refusal)) => refusal.clone(),
            (Some(Error::Broker(cause) | Error::NoScheduler(cause)), _) => Refusal::new("unavailable", cause),
            _ => Refusal::new("client_error", &message),
        };
        print_json(&json!({"ok": false, "error": refusal})).ok();
    }
    if is_daemon && globals.log_format == logging::Format::Json {
        tracing::error!("{message}");
    } else {
        note(message);
    }
    ExitCode::FAILURE
}
