//! Every job field, declared once. The parser, the flags, the JSON Schema and the table in
//! `docs/reference.md` are made from this, in this order.
//!
//! A declaration names the field, its kind of value, and where the value is stored. The field's
//! default is applied by the code that acts on it, and is only described here.

use std::sync::LazyLock;

use serde_json::json;

use super::field::{Field, Kind, Level, Parsed};
use super::streams;
use super::types::{Program, Reply, Tasks};
use super::{files, kinds};
use crate::limits;
use crate::protocol::Capability;
use crate::streams::console;

pub static FIELDS: LazyLock<Vec<Field>> = LazyLock::new(|| {
    let sections = [
        ("What to run", what_to_run()),
        ("Files and secrets", files_and_secrets()),
        ("Needs", needs()),
        ("Many tasks", many_tasks()),
        ("When", when()),
        ("Names", names()),
        ("Members", members()),
    ];
    let fields = sections.into_iter().flat_map(|(heading, fields)| fields.into_iter().map(|it| it.under(heading)));
    fields.collect()
});

/// A task needs one of these fields.
pub const PROGRAMS: [&str; 4] = ["command", "script", "function", "serve"];

/// These fields belong to one submission, so a job that is made from another doesn't take them.
pub const NOT_FOR_A_RERUN: [&str; 5] = ["key", "user", "not_before", "hold", "reservation"];

/// The fields that a job, or a member of a gang, may give.
pub fn fields_of(level: Level) -> impl Iterator<Item = &'static Field> {
    FIELDS.iter().filter(move |field| field.level == level || field.level == Level::Task)
}

pub(super) fn is_private(name: &str) -> bool {
    FIELDS.iter().any(|field| field.name == name && field.is_private)
}

fn what_to_run() -> Vec<Field> {
    vec![
        task("command", kinds::command(), store_program)
            .means("a string for `sh -c`, or a list of arguments; this, `script`, `function` or `serve` is needed")
            .examples(json!(["python train.py", ["sleep", 1]]))
            .private()
            .flag("LINE", "A line for `sh -c`, in place of a command after --")
            .short('c'),
        task("script", kinds::script(), store_program)
            .means("the text of a script, run by its `#!` line")
            .examples(json!(["#!/bin/sh\nhostname\n"]))
            .excludes(&["command"])
            .private()
            .flag("FILE", "A script, sent as it is now and run by its #! line"),
        task("args", kinds::arguments(), |it, args| it.task.args = args.into())
            .means("a script's arguments")
            .examples(json!([["--lr", 0.1]]))
            .excludes(&["command"])
            .needs(Capability::Arguments)
            .private(),
        task("script_path", kinds::script_path(), |it, path| it.task.script_path = path.into())
            .means("where the script is, so that it [finds the files beside it](shell.md#scripts); with `files` it may be relative")
            .examples(json!(["/data/train.sh"]))
            .excludes(&["command"]),
        task("function", kinds::name(), |it, name| it.task.program = Program::Function(name))
            .means("a [function](functions.md) that workers offer")
            .examples(json!(["echo"]))
            .excludes(&["command", "script", "args", "script_path", "expand", "stdout", "stderr"])
            .flag("NAME", "A function that workers offer"),
        task("serve", kinds::command(), |it, program| {
            it.task.set_program(program);
            it.task.is_served = true;
        })
        .means("a [function that the job brings](functions.md): a command that stays warm, and answers calls")
        .examples(json!(["python embed.py", ["./model", "--small"]]))
        .excludes(&["command", "script", "function", "args", "script_path", "expand", "stdout", "stderr", "signal"])
        .needs(Capability::Serve)
        .private()
        .flag("LINE", "A command that stays warm, and answers each task as a line of JSON"),
        job("batch", kinds::count(1..=limits::BATCH), |it, most| it.job.batch = Some(most as u32))
            .means("the most calls that the process of `serve` gets [at once](functions.md#batches)")
            .by_default("1")
            .examples(json!([64]))
            .flag("N", "The most calls that --serve gets at once [default: 1]"),
        task("input", kinds::any_json(), |it, input| it.input = Some(input))
            .means("any JSON, for the function or in `FAIRQ_INPUT`")
            .examples(json!([{"seed": 7}]))
            .excludes(&["each"])
            .private()
            .flag("VALUE", "The function's input, or a command's $FAIRQ_INPUT: JSON, or else a string"),
        task("expand", kinds::boolean(), |it, expands| it.task.expand = expands)
            .means("[replace](sweeps.md#placeholders) `{input}`, `{index}` and the input's fields in the arguments")
            .by_default("false")
            .examples(json!([true]))
            .needs(Capability::Arguments)
            .flag("", "Put each task's {input}, {index} and input fields into the arguments, always as data"),
        task("env", kinds::variables(), |it, changes| it.task.env = it.task.env.with(changes))
            .means("variables, as an object")
            .examples(json!([{"SEED": 7}]))
            .private()
            .flag("NAME[=VALUE]", "Set a variable; without a value, pass on your own")
            .short('e'),
        // A member that has a directory of its own doesn't inherit `cwd_optional`.
        task("cwd", kinds::absolute_path(), |it, path| {
            (it.task.cwd, it.task.cwd_optional) = (Some(path.into()), false)
        })
        .means("an absolute path on the worker; no file is copied")
        .by_default("a scratch directory")
        .examples(json!(["/data"]))
        .flag("DIR", "Where to run [default: the current directory, or scratch on a worker that lacks it]"),
        task("cwd_optional", kinds::boolean(), |it, is_optional| it.task.cwd_optional = is_optional)
            .means("use scratch where `cwd` is missing")
            .by_default("false")
            .examples(json!([true]))
            .flag("", "Run in scratch on a worker that lacks --cwd")
            .requires("--cwd"),
        task("umask", kinds::umask(), |it, mask| it.task.umask = Some(mask))
            .means("the permissions that its new files lack, in octal")
            .by_default("`022`")
            .examples(json!(["077"]))
            .needs(Capability::ProcessSettings)
            .flag("MASK", "The permissions that new files lack [default: yours]"),
        task("stack_size", kinds::size_or_unlimited(), |it, bytes| it.task.stack_size = Some(bytes))
            .means("as `ulimit -s` sets it: a size, or `unlimited`")
            .by_default("8MiB")
            .examples(json!(["64MiB", "unlimited"]))
            .needs(Capability::ProcessSettings)
            .flag("SIZE", "As `ulimit -s` sets it: a size, or unlimited [default: 8MiB, or yours if that is more]"),
        task("stdout", kinds::output_path(), |it, path| it.task.stdout = path.into())
            .means("also write that stream to [this file](sweeps.md#output-files) on the worker")
            .examples(json!(["logs/{name}.{job}.{index}.out"]))
            .needs(Capability::OutputFiles)
            .flag("FILE", "Also write stdout to this file; {job}, {index}, {name} and {attempt} are replaced"),
        task("stderr", kinds::output_path(), |it, path| it.task.stderr = path.into())
            .means("likewise; it may be the same file")
            .examples(json!(["/data/{index}.err"]))
            .needs(Capability::OutputFiles)
            .flag("FILE", "Also write stderr to this file, which may be that of --stdout"),
        task("image", kinds::label(), |it, image| it.task.image = Some(image.into()))
            .means("run the command or script in this [container image](containers.md)")
            .examples(json!(["python:3.13"]))
            .flag("IMAGE", "Run the command in this container image"),
    ]
}

fn files_and_secrets() -> Vec<Field> {
    vec![
        job("files", files::snapshot(), |it, tree| it.task.files = Some(tree))
            .means("the digest of a [snapshot](files.md); each attempt starts in a copy of it")
            .examples(json!(["af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"]))
            .needs(Capability::Files)
            .flag("DIR", "Send this folder as it is now, and run in a copy of it [default without a value: .]")
            .called("--upload"),
        job("keep", files::trees(), |it, trees| it.job.keep = trees)
            .means("digests of [trees](file-protocol.md) that stay in the store for as long as the job is retained")
            .examples(json!([["af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"]])),
        task("collect", files::patterns(), |it, patterns| it.task.collect = patterns.into())
            .means("patterns of the files to [store](files.md#collecting) when an attempt ends")
            .examples(json!([["out/**", "*.png"], "model.pt"]))
            .needs(Capability::Files)
            .flag("GLOB", "Store these files when the task ends, as in 'out/**'; `run` and `get` bring them back"),
        job("inputs", files::inputs(), |it, inputs| it.job.inputs = inputs)
            .means(
                r#"folders, each with the job whose collected files [appear there](files.md#inputs): `{"data": 17}`"#,
            )
            .examples(json!([{"data": 17, "model": "prepare"}]))
            .needs(Capability::Files)
            .flag("DIR=JOB", "Wait for that job, and put its collected files in this folder"),
        task("checkpoint", files::folder(), |it, folder| it.task.checkpoint = folder.into())
            .means("a folder that [follows the task](files.md#checkpoints) to its next attempt, on any worker")
            .examples(json!(["ckpt"]))
            .needs(Capability::Files)
            .flag("DIR", "Save this folder when an attempt is stopped, and restore it before the next"),
        task("checkpoint_every", kinds::positive_duration(), |it, ms| it.task.checkpoint_every_ms = Some(ms))
            .means("also save it this often, in case the worker is lost")
            .by_default("never")
            .examples(json!(["10m"]))
            .flag("DURATION", "Also save the checkpoint this often, in case the worker is lost"),
        task("secrets", files::secrets(), |it, names| it.task.secrets = names.into())
            .means("names of the user's [secrets](secrets.md), which become variables")
            .examples(json!([["HF_TOKEN"]]))
            .private()
            .needs(Capability::Secrets)
            .flag("NAME", "Give the task this secret of yours as a variable")
            .called("--secret"),
        task("pty", kinds::boolean(), |it, has| {
            it.task.console = has.then_some(console::Kind::Terminal).or(it.task.console)
        })
        .means("it has a [terminal](terminals.md), to which its owner can attach")
        .by_default("false")
        .examples(json!([true]))
        .excludes(&["stdin"])
        .needs(Capability::Streams)
        .flag("", "Give the task a terminal, which `run` and `attach` join"),
        task("stdin", kinds::boolean(), |it, has| {
            it.task.console = has.then_some(console::Kind::Stdin).or(it.task.console)
        })
        .means("it reads [what a client sends it](terminals.md#stdin)")
        .by_default("false")
        .examples(json!([true]))
        .excludes(&["pty"])
        .needs(Capability::Streams)
        .flag("", "Pass on the stdin of `run` or `attach`; without this the task's is empty"),
        task("ports", streams::ports(), |it, names| it.task.ports = names.into())
            .means("names for free [ports](ports.md), whose numbers are in `FAIRQ_PORT_NAME`")
            .examples(json!([["web"]]))
            .needs(Capability::Streams)
            .flag("NAME", "Book a free port, whose number is in $FAIRQ_PORT_NAME")
            .called("--port"),
    ]
}

fn needs() -> Vec<Field> {
    vec![
        task("cpus", kinds::cores(), |it, cpus| it.task.demand.cpus = Some(cpus))
            .means("cores booked for each task, to a thousandth; not a cap")
            .by_default("1")
            .examples(json!([0.5]))
            .flag("N", "Cores to book for each task; may be fractional [default: 1]"),
        task("memory", kinds::size(), |it, bytes| it.task.demand.memory = Some(bytes))
            .means("booked for each task, and its limit")
            .by_default("none")
            .examples(json!(["16GiB", "1.5 gb"]))
            .flag("SIZE", "Memory for each task, such as 16GiB; using more fails it"),
        task("gpus", kinds::count(0..=limits::GPUS), |it, gpus| it.task.demand.gpus = gpus as u32)
            .means("cards for each task")
            .by_default("0, or 1 with `gpu_memory` or `gpu_model`")
            .examples(json!([2]))
            .flag("N", "Cards for each task"),
        task("gpu_memory", kinds::size(), |it, bytes| it.task.demand.gpu_memory = Some(bytes))
            .means("booked on each card")
            .by_default("all of it")
            .examples(json!(["12G"]))
            .flag("SIZE", "Book only this much of each card, and share the rest"),
        task("gpu_model", kinds::name(), |it, model| it.task.demand.gpu_model = Some(model))
            .means("words that the card's model must have, in any case: `A100 80GB`, `H100|A100`")
            .by_default("any")
            .examples(json!(["H100|A100"]))
            .flag("MODEL", "The kind of card, such as A100"),
        task("resources", kinds::amounts(), |it, own| it.task.demand.resources = it.task.demand.resources.with(own))
            .means(r#"named amounts: `{"matlab": 1}`"#)
            .examples(json!([{"matlab": 1}]))
            .flag("NAME=N", "A named amount, such as a licence")
            .alias("resource"),
        task("hosts", kinds::names(), |it, hosts| it.task.demand.hosts = hosts.into())
            .means("the workers, patterns or host groups that may run it")
            .by_default("any")
            .examples(json!([["gpu-*"], "dgx1"]))
            .flag("NAME", "Allowed workers or host groups"),
        task("labels", kinds::labels(), |it, own| it.task.demand.labels = it.task.demand.labels.with(own))
            .means("labels that its workers must have")
            .examples(json!([{"site": "lab"}]))
            .flag("KEY=VALUE", "A label that the worker must have")
            .alias("label"),
    ]
}

fn many_tasks() -> Vec<Field> {
    vec![
        job("array", kinds::indices(), |it, indices| it.job.tasks = Tasks::Array(indices))
            .means(r#"indices: `"0-99"`, `"1,5,10-20:2"`, or `"0-"` without end"#)
            .by_default("one task, index 0")
            .examples(json!(["0-99", "1,5,10-20:2", "0-"]))
            .flag("INDICES", "Task indices: 0-99, or 1,5,10-20:2, or 0- for no end"),
        job("each", kinds::values(), |it, values| it.job.tasks = Tasks::Each(values))
            .means("a list, with one task for each value, which is its input")
            .examples(json!([["a.txt", "b.txt"]]))
            .excludes(&["array"])
            .private()
            .flag(
                "FILE",
                "One task for each line, which is its input; a .jsonl file has JSON lines, and a .json file a list",
            ),
        job("nodes", kinds::nodes(), |it, [least, most]| {
            (it.job.tasks, it.job.node_range) = (Tasks::Nodes(most), (least < most).then_some([least, most]))
        })
        .means(r#"a [gang](gangs.md) of this many tasks, each on another worker; or `"2-8"` for as many as fit"#)
        .examples(json!([4, "2-8"]))
        .excludes(&["array", "each"])
        .flag("N", "Start this many tasks together, each on another worker; 2-8 for as many as fit"),
        job("gang", kinds::members(), |it, members| it.members = Some(members))
            .means("a list of members that start together")
            .examples(json!([[
                {"name": "store", "command": "redis-server", "service": true},
                {"name": "trainer", "replicas": 2},
            ]]))
            .excludes(&["array", "each", "nodes"])
            .private(),
        job("same", kinds::label_name(), |it, label| it.job.same = Some(label))
            .means("a label of which all of a gang's workers have [one value](gangs.md#racks)")
            .examples(json!(["rack"]))
            .flag("LABEL", "Run a gang on workers that have one value of this label, such as rack"),
        job("near", kinds::label_name(), |it, label| it.job.near = Some(label))
            .means("a label of which a gang's workers have as few values as there is room for")
            .examples(json!(["rack"]))
            .flag("LABEL", "Like --same, but spread over more values rather than wait"),
        job("max_parallel", kinds::count(1..=limits::COUNT), |it, most| it.job.max_parallel = Some(most))
            .means("most tasks at once")
            .by_default("no limit")
            .examples(json!([8]))
            .excludes(&["nodes", "gang"])
            .flag("N", "Most tasks at once"),
        job("max_failures", kinds::count(1..=limits::COUNT), |it, most| it.job.max_failures = Some(most))
            .means("after this many failed tasks, the rest are cancelled")
            .by_default("no limit")
            .examples(json!([3]))
            .excludes(&["nodes", "gang"])
            .flag("N", "Cancel the other tasks once this many have failed"),
    ]
}

fn when() -> Vec<Field> {
    vec![
        job("after", kinds::jobs(), |it, after| it.job.after = after)
            .means(r#"ids and keys of jobs that must succeed first, or [conditions](pipelines.md): `{"job": 17, "on": "end"}`"#)
            .examples(json!([[17, "prepare"], [{"job": 17, "on": "end"}, {"name": "prepare"}]]))
            .flag("JOB[:ON]", "Ids or keys of jobs that must succeed first; or as in 17:failure, with end, start or each"),
        job("queue", kinds::name(), |it, queue| it.job.queue = Some(queue))
            .means("one of the cluster's [queues](administration.md#queues), which may set other defaults")
            .by_default("`default`")
            .examples(json!(["default"]))
            .flag("NAME", "[default: default]"),
        job("reservation", kinds::name(), |it, name| it.job.reservation = Some(name))
            .means("it runs in this [reservation](sharing.md#reservations), for as long as that lasts")
            .examples(json!(["deadline"]))
            .flag("NAME", "Run on the cards or hosts of this reservation"),
        job("priority", kinds::priority(), |it, priority| it.job.priority = Some(priority))
            .means("higher goes first among the user's jobs, or among everyone's in a `priority` queue")
            .by_default("0")
            .examples(json!([5]))
            .flag("N", "Higher starts first [default: 0]"),
        job("not_before", kinds::time_or_delay(), |it, time| it.job.not_before = Some(time))
            .means("an RFC 3339 time, or a delay")
            .examples(json!(["2027-01-01T08:00:00Z", "10m"]))
            .flag("TIME", "A delay such as 2h, or a time such as 2026-12-25T10:00:00Z"),
        job("hold", kinds::boolean(), |it, is_held| it.job.hold = is_held)
            .means("it waits until `update` releases it")
            .by_default("false")
            .examples(json!([true]))
            .flag("", "Wait until `fairq update --release`"),
        job("time_limit", kinds::positive_duration(), |it, ms| it.job.time_limit_ms = Some(ms))
            .means("for each attempt")
            .by_default("none")
            .examples(json!(["1h 30m", "2-12:00:00", 90]))
            .flag("DURATION", "Stop an attempt after this long, such as 90m or 2d; a bare number is seconds"),
        task("signal", kinds::warning(), |it, warning| it.task.signal = Some(warning))
            .means("a [warning](long-runs.md) for the program, this long before its time limit, and before it is stopped for others")
            .examples(json!(["USR1@120s", "SIGUSR2"]))
            .excludes(&["function"])
            .needs(Capability::Signals)
            .flag("NAME@TIME", "Warn the program before its time limit, a preemption or a drain, as in USR1@2m"),
        job("on_time_limit", kinds::choice(&[("fail", false), ("requeue", true)]), |it, is| it.job.continues = is)
            .means("`fail`, or `requeue` to run again at once, using no retry")
            .by_default("`fail`")
            .examples(json!(["requeue"]))
            .flag("fail|requeue", "With requeue, a task that reaches its time limit runs again [default: fail]"),
        job("max_requeues", kinds::count(0..=limits::REQUEUES), |it, most| it.job.max_requeues = Some(most as u32))
            .means("how often `on_time_limit` may requeue a task")
            .by_default("100")
            .examples(json!([10]))
            .flag("N", "How often --on-time-limit may requeue a task [default: 100]"),
        job("grace", kinds::duration(), |it, ms| it.job.grace_ms = Some(ms))
            .means("between TERM and KILL")
            .by_default("30s")
            .examples(json!(["10s", 0]))
            .flag("DURATION", "Time between TERM and KILL [default: 30s]"),
        job("retries", kinds::count(0..=limits::RETRIES), |it, most| it.job.retries = Some(most as u32))
            .means("further attempts after a failure")
            .by_default("0")
            .examples(json!([2]))
            .flag("N", "Further attempts after a failure [default: 0]"),
        job("max_lost", kinds::count(0..=limits::RETRIES), |it, most| it.job.max_lost = Some(most as u32))
            .means("further attempts after losing the worker")
            .by_default("10")
            .examples(json!([0]))
            .flag("N", "Further attempts after losing the worker; 0 never runs a task twice [default: 10]"),
    ]
}

fn names() -> Vec<Field> {
    let replies = &[
        ("accepted", Reply::Accepted),
        ("finished", Reply::Finished),
        ("both", Reply::Both),
        ("events", Reply::Events),
    ];
    vec![
        job("name", kinds::label(), |it, name| it.job.name = Some(name))
            .means("a label")
            .by_default("from the program")
            .examples(json!(["train"]))
            .flag("NAME", "A label for lists [default: from the command]"),
        job("tags", kinds::tags(), |it, tags| it.job.tags = tags)
            .means("notes by name, which lists and events show, and which change nothing")
            .examples(json!([{"project": "vision"}]))
            .flag("KEY=VALUE", "A note that is shown with the job")
            .alias("tag"),
        job("key", kinds::label(), |it, key| it.job.key = Some(key))
            .means("makes the submission exactly-once")
            .examples(json!(["run-17"]))
            .flag("KEY", "Makes submission exactly-once: a repeat gives the first job"),
        job("user", kinds::name(), |it, user| it.job.user = Some(user))
            .means("whose share pays")
            .by_default("the AMQP `user_id`, else `anonymous`")
            .examples(json!(["vision"]))
            .flag("NAME", "Whose share pays [default: your login name]"),
        job("notify", kinds::notify(), |it, notify| it.job.notify = Some(notify.into()))
            .means(r#"a [channel](notifications.md) to tell: `{"channel": "team", "on": ["failure", "end"]}`"#)
            .examples(json!([{"channel": "team", "on": ["failure", "end"]}, "team", "team:start,success"]))
            .private()
            .flag("CHANNEL[:ON]", "Tell this channel of a failure; or as in team:start,end, also with success"),
        job("reply", kinds::choice(replies), |it, reply| it.reply = reply)
            .means("[what the submitter is told](jobs.md#replies): `accepted`, `finished`, `both` or `events`")
            .by_default("`accepted`")
            .examples(json!(["finished"])),
    ]
}

fn members() -> Vec<Field> {
    vec![
        member("name", kinds::host_name(), |it, name| it.member.name = Some(name))
            .means("its host name among the members, which it must have")
            .examples(json!(["trainer"])),
        member("replicas", kinds::count(1..=limits::GANG_TASKS), |it, tasks| it.member.replicas = Some(tasks))
            .means("how many tasks it has")
            .by_default("1")
            .examples(json!([2])),
        member("service", kinds::boolean(), |it, is_service| it.member.service = is_service)
            .means("it is stopped when the other members have succeeded")
            .by_default("false")
            .examples(json!([true])),
    ]
}

/// No field says that a command leaves a result, but a worker that would lose it should not get one that plainly does.
fn store_program(parsed: &mut Parsed, program: Program) {
    let words: &[String] = match &program {
        Program::Shell(text) | Program::Script(text) => std::slice::from_ref(text),
        Program::Argv(argv) => argv,
        Program::Function(_) => &[],
    };
    parsed
        .task
        .needs
        .extend(words.iter().any(|word| word.contains("FAIRQ_RESULT_FILE")).then_some(Capability::ResultFile));
    parsed.task.set_program(program);
}

fn task<T: 'static>(name: &'static str, kind: Kind<T>, store: fn(&mut Parsed, T)) -> Field {
    Field::new(Level::Task, name, kind, store)
}

fn job<T: 'static>(name: &'static str, kind: Kind<T>, store: fn(&mut Parsed, T)) -> Field {
    Field::new(Level::Job, name, kind, store)
}

fn member<T: 'static>(name: &'static str, kind: Kind<T>, store: fn(&mut Parsed, T)) -> Field {
    Field::new(Level::Member, name, kind, store)
}
