//! The flags of `fairq worker`, checked by its own rules and kept as typed, to be passed on.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use fairq_worker::Options;

#[derive(Clone)]
pub struct WorkerFlags(BTreeMap<String, Vec<OsString>>);

impl WorkerFlags {
    /// The name and the arguments of worker `number`, counted from 1.
    pub fn for_worker(&self, number: u16, count: u16, dir: &Path) -> (String, Vec<OsString>) {
        let mut flags = self.0.clone();
        let mut take = |flag: &str| flags.remove(flag).and_then(|mut values| values.pop());
        let name = match take("name").map(|name| name.to_string_lossy().into_owned()) {
            Some(name) if count == 1 => name,
            name => format!("{}-{number}", name.as_deref().unwrap_or("dev")),
        };
        let state_dir =
            take("state-dir").map_or_else(|| dir.join("workers"), PathBuf::from).join(name.replace('/', "_"));
        flags.insert("name".into(), vec![name.clone().into()]);
        flags.insert("state-dir".into(), vec![state_dir.into()]);
        // A card has one owner in the cluster.
        if number > 1 && !flags.contains_key("fake-gpus") {
            flags.insert("gpu-ids".into(), vec!["none".into()]);
        }
        let arguments = |(flag, values): (&String, &Vec<OsString>)| match &values[..] {
            [] => vec![format!("--{flag}").into()],
            values => Vec::from_iter(
                values.iter().map(|value| OsString::from_iter([format!("--{flag}=").into(), value.clone()])),
            ),
        };
        (name, flags.iter().flat_map(arguments).collect())
    }
}

impl Args for WorkerFlags {
    fn augment_args(command: Command) -> Command {
        Options::augment_args(command)
            .mut_arg("name", |flag| flag.help("Numbered when there are several [default: dev-1, dev-2, …]"))
            .mut_arg("share", |flag| flag.hide(true))
            .mut_arg("state_dir", |flag| flag.help("Holds a folder for each worker [default: DIR/workers]"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for WorkerFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let worker = Options::augment_args(Command::new("worker"));
        let given = worker.get_arguments().filter_map(|flag| {
            let id = flag.get_id().as_str();
            let values = matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?;
            Some((
                flag.get_long()?.to_owned(),
                values.filter(|_| flag.get_action().takes_values()).map(Into::into).collect(),
            ))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
