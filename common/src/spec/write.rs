//! A checked job, written again as the fields that a submission gives.

use std::collections::BTreeMap;

use serde::ser::{Serialize, SerializeMap, Serializer};

use super::types::{Demand, JobSpec, Member, Program, TaskSpec, Tasks};
use super::{After, Input};
use crate::streams::console::Kind;
use crate::{Json, units};

/// An object whose fields keep their order.
#[derive(Default)]
struct Object(Vec<(&'static str, Json)>);

impl JobSpec {
    /// The job without what its queue filled in. Unless `shows_values`, each variable's value is `null`,
    /// which the parser refuses, so the job can't be run again without it by mistake.
    pub fn as_submitted(&self, shows_values: bool) -> Json {
        let Self {
            task,
            tasks,
            node_range,
            same,
            near,
            reservation,
            input,
            name,
            key,
            user,
            queue,
            priority,
            max_parallel,
            max_failures,
            batch,
            tags,
            hold,
            keep,
            after,
            inputs,
            not_before,
            time_limit_ms,
            grace_ms,
            retries,
            max_lost,
            continues,
            max_requeues,
            notify,
            defaulted,
        } = self;
        let mut job = Object::default();
        job.add("name", name.as_ref());
        let of_the_queue =
            defaulted.variables.iter().filter_map(|name| Some((name.clone(), task.env.get(name)?.clone())));
        let inherited = TaskSpec { env: of_the_queue.collect(), ..TaskSpec::default() };
        job.add_task(task, &inherited, shows_values);
        job.add("batch", *batch);
        job.add("keep", Some(keep).filter(|trees| !trees.is_empty()));
        job.add("input", input.as_ref());
        match tasks {
            Tasks::One => {}
            Tasks::Array(indices) => job.add("array", Some(indices.to_string())),
            Tasks::Each(values) => job.add("each", Some(Vec::from_iter((0..values.count()).map(|at| values.get(at))))),
            Tasks::Nodes(_) if let Some([least, most]) = node_range => {
                job.add("nodes", Some(format!("{least}-{most}")))
            }
            Tasks::Nodes(nodes) => job.add("nodes", Some(nodes)),
            Tasks::Gang(members) => {
                let members = members.iter().map(|member| Object::of_member(member, task, shows_values));
                job.add("gang", Some(Vec::from_iter(members)));
            }
        }
        job.add("same", same.as_ref());
        job.add("near", near.as_ref());
        job.add("max_parallel", *max_parallel);
        job.add("max_failures", *max_failures);
        job.add("after", (!after.is_empty()).then(|| Vec::from_iter(after.iter().map(After::written))));
        job.add_map("inputs", inputs.iter().map(Input::written));
        job.add("queue", queue.as_ref());
        job.add("reservation", reservation.as_ref());
        job.add("priority", *priority);
        job.add("not_before", not_before.map(|time| time.to_string()));
        job.add("time_limit", time_limit_ms.map(units::exact_duration));
        job.add("on_time_limit", continues.then_some("requeue"));
        job.add("max_requeues", *max_requeues);
        job.add("grace", grace_ms.map(units::exact_duration));
        job.add("retries", *retries);
        job.add("max_lost", *max_lost);
        job.add("notify", notify.as_ref());
        job.add("hold", hold.then_some(true));
        job.add_map("tags", tags.iter());
        job.add("key", key.as_ref());
        job.add("user", user.as_ref());
        job.0.retain(|(name, _)| !defaulted.fields.iter().any(|field| field == name));
        Json::of(&job)
    }
}

impl Object {
    fn of_member(Member { name, replicas, service, task, input }: &Member, of_job: &TaskSpec, shows: bool) -> Self {
        let mut member = Self::default();
        member.add("name", Some(name));
        member.add("replicas", (*replicas != 1).then_some(replicas));
        member.add("service", service.then_some(true));
        member.add_task(task, of_job, shows);
        member.add("input", input.as_ref());
        member
    }

    fn add(&mut self, name: &'static str, value: Option<impl Serialize>) {
        self.0.extend(value.map(|value| (name, Json::of(&value))));
    }

    /// Adds what a task has that it doesn't inherit.
    fn add_task(&mut self, task: &TaskSpec, inherited: &TaskSpec, shows_values: bool) {
        fn own<'a, T: PartialEq>(value: &'a T, inherited: &T) -> Option<&'a T> {
            (value != inherited).then_some(value)
        }
        let TaskSpec {
            program,
            is_served,
            args,
            script_path,
            expand,
            image,
            demand,
            env,
            cwd,
            cwd_optional,
            umask,
            stack_size,
            stdout,
            stderr,
            signal,
            files,
            collect,
            checkpoint,
            checkpoint_every_ms: every,
            secrets,
            console,
            ports,
            needs: _,
        } = task;
        let Demand { cpus, memory, gpus, gpu_memory, gpu_model, resources, hosts, labels } = demand;
        let (asked, nothing) = (&inherited.demand, TaskSpec::default());
        // A task with a program of its own inherits nothing that belongs to the other's.
        let (of_program, has_own_cwd) =
            (if *program == inherited.program { inherited } else { &nothing }, *cwd != inherited.cwd);
        let command = if *is_served { "serve" } else { "command" };
        match own(program, &inherited.program) {
            Some(Program::Shell(line)) => self.add(command, Some(line.as_str())),
            Some(Program::Argv(argv)) => self.add(command, Some(argv.as_slice())),
            Some(Program::Script(text)) => self.add("script", Some(text.as_str())),
            Some(Program::Function(name)) => self.add("function", Some(name)),
            None => {}
        }
        self.add("args", own(args, &of_program.args).map(|args| args.as_slice()));
        self.add(
            "script_path",
            own(script_path, &of_program.script_path).filter(|path| !path.is_empty()).map(|path| path.as_str()),
        );
        self.add("expand", own(expand, &inherited.expand));
        let variables = env.differences_from(&inherited.env).into_iter();
        self.add_map("env", variables.map(|(name, value)| (name, value.filter(|_| shows_values))));
        self.add("cwd", cwd.as_ref().filter(|_| has_own_cwd).map(|path| path.as_str()));
        self.add("cwd_optional", own(cwd_optional, &(inherited.cwd_optional && !has_own_cwd)));
        self.add("umask", umask.filter(|_| *umask != inherited.umask).map(|mask| format!("{mask:03o}")));
        let stack = |bytes| if bytes == u64::MAX { "unlimited".into() } else { units::exact_size(bytes) };
        self.add("stack_size", stack_size.filter(|_| *stack_size != inherited.stack_size).map(stack));
        self.add("stdout", own(stdout, &inherited.stdout).map(|path| path.as_str()));
        self.add("stderr", own(stderr, &inherited.stderr).map(|path| path.as_str()));
        self.add("signal", signal.filter(|_| *signal != inherited.signal).map(|warning| warning.to_string()));
        self.add("files", files.filter(|_| *files != inherited.files));
        self.add("collect", own(collect, &inherited.collect).map(|patterns| patterns.as_slice()));
        self.add("checkpoint", own(checkpoint, &inherited.checkpoint).map(|folder| folder.as_str()));
        self.add(
            "checkpoint_every",
            every.filter(|_| *every != inherited.checkpoint_every_ms).map(units::exact_duration),
        );
        self.add("secrets", own(secrets, &inherited.secrets).map(|names| names.as_slice()));
        self.add("pty", (*console == Some(Kind::Terminal)).then_some(true));
        self.add("stdin", (*console == Some(Kind::Stdin)).then_some(true));
        self.add("ports", own(ports, &inherited.ports).map(|names| names.as_slice()));
        self.add("image", image.as_ref().filter(|_| *image != inherited.image).map(|image| image.as_str()));
        let cores = |cpus: u64| serde_json::from_str::<Json>(&units::cores(cpus).to_string()).ok();
        self.add("cpus", cpus.filter(|_| *cpus != asked.cpus).and_then(cores));
        self.add("memory", memory.filter(|_| *memory != asked.memory).map(units::exact_size));
        self.add("gpus", own(gpus, &asked.gpus));
        self.add("gpu_memory", gpu_memory.filter(|_| *gpu_memory != asked.gpu_memory).map(units::exact_size));
        self.add("gpu_model", gpu_model.as_ref().filter(|_| *gpu_model != asked.gpu_model));
        let amounts = resources.differences_from(&asked.resources).into_iter();
        self.add_map("resources", amounts.map(|(name, amount)| (name, amount.copied().unwrap_or(0))));
        self.add("hosts", own(hosts, &asked.hosts).map(|hosts| hosts.as_slice()));
        self.add_map("labels", labels.differences_from(&asked.labels).into_iter());
    }

    fn add_map<'a, V: Serialize>(&mut self, name: &'static str, entries: impl Iterator<Item = (&'a String, V)>) {
        self.add(name, Some(BTreeMap::from_iter(entries)).filter(|map| !map.is_empty()));
    }
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        self.0.iter().try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        map.end()
    }
}

#[test]
fn every_example_of_every_field_is_written_as_it_was_read() {
    use serde_json::json;

    use super::{Level, PROGRAMS, fields_of, parse};

    for field in fields_of(Level::Job).filter(|field| field.name != "reply") {
        for example in field.examples.as_array().unwrap() {
            let mut jobs = vec![json!({field.name: example})];
            if !PROGRAMS.contains(&field.name) {
                jobs[0][if field.name == "batch" { "serve" } else { "script" }] = json!("true");
            }
            if !PROGRAMS.contains(&field.name) && field.name != "stdin" {
                jobs[0]["on_time_limit"] = json!("requeue");
            }
            if field.level == Level::Task && !["function", "serve"].contains(&field.name) {
                let gang = json!([{"name": "a", field.name: example}, {"name": "b", "gpus": 0, "resources": {"r": 0}}]);
                jobs.push(json!({"script": ":", "args": [1], "gpus": 1, "env": {"A": 1}, "resources": {"r": 1}, "gang": gang}));
            }
            jobs.retain(|job| job["gang"].is_null() || !["pty", "stdin"].contains(&field.name));
            for mut job in jobs {
                if ["same", "near"].contains(&field.name) {
                    job["nodes"] = json!(2);
                }
                if field.name == "checkpoint_every" {
                    job["checkpoint"] = json!("ckpt");
                }
                let first = parse(job.to_string().as_bytes()).unwrap();
                assert_eq!(parse(first.jobs[0].0.as_submitted(true).text().as_bytes()).unwrap(), first, "{job}");
            }
        }
    }
}
