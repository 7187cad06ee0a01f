//! What the declaration of a job field holds. The declarations are in [`super::table`].

use serde_json::Value;
use serde_json::value::RawValue;

use super::types::{JobSpec, Reply, TaskSpec};
use crate::fields::Fields;
use crate::protocol::Capability;
use crate::{Json, Refusal};

pub struct Field {
    pub name: &'static str,
    pub level: Level,
    /// Markdown for the reference, which is also the schema's description.
    pub meaning: &'static str,
    /// What holds without the field, in words. It may be empty.
    pub default: &'static str,
    pub flag: Option<Flag>,
    /// Its value may hold a secret, so no refusal quotes it or keeps it.
    pub is_private: bool,
    /// The number 1 and the string "1" differ in it.
    pub is_typed: bool,
    pub excludes: &'static [&'static str],
    /// What a worker must offer to run a job that gives the field.
    pub capability: Option<Capability>,
    pub(super) examples: Value,
    pub(super) schema: Value,
    pub(super) read: Box<ReadInto>,
    syntax: Syntax,
}

type ReadInto = dyn Fn(&Fields, &mut Parsed) -> Result<(), Refusal> + Send + Sync;

/// Who may give a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// A job, or a member of its gang, which otherwise inherits the job's value.
    Task,
    Job,
    Member,
}

/// A field on the command line.
pub struct Flag {
    /// With its hyphens, as in `--gpu-memory`.
    pub name: String,
    pub heading: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    pub syntax: Syntax,
    pub short: Option<char>,
    pub alias: Option<&'static str>,
    /// The name of another flag that must be given too.
    pub requires: Option<&'static str>,
}

/// How the text after a flag becomes its field's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Text,
    /// Text that may start with a minus.
    Number,
    /// The flag takes no text, and means `true`.
    Switch,
    /// JSON, or else a string.
    Json,
    /// A list, from commas or from repeating the flag.
    Names,
    /// Like `Names`, but a number is a job's id.
    Jobs,
    /// A list, only from repeating the flag.
    Repeated,
    /// `NAME=JOB`, where a number is a job's id.
    JobsByName,
    /// A folder to upload, which is the current one unless it is named.
    Upload,
    /// `NAME=VALUE`, or a `NAME` whose value is the caller's variable.
    Variables,
    /// `NAME=N`, or a `NAME` that means one.
    Amounts,
    /// `KEY=VALUE`.
    Labels,
    /// A path, which is made absolute.
    Directory,
    /// A file whose text is the value.
    ScriptFile,
    /// A file of values, which become a list.
    ValuesFile,
}

/// A kind of value, which is read into a `T`. [`super::kinds`] has them.
pub(super) struct Kind<T> {
    read: Box<Read<T>>,
    schema: Value,
    syntax: Syntax,
    is_typed: bool,
}

type Read<T> = dyn Fn(&Fields, &str) -> Result<Option<T>, Refusal> + Send + Sync;

/// Where the fields of one job, or of one member, are put as they are read.
#[derive(Default)]
pub(super) struct Parsed {
    pub task: TaskSpec,
    pub input: Option<Json>,
    pub job: JobSpec,
    pub reply: Reply,
    /// A gang's members are read last, since they inherit the job's task.
    pub members: Option<Vec<Box<RawValue>>>,
    pub member: MemberFields,
}

#[derive(Default)]
pub(super) struct MemberFields {
    pub name: Option<String>,
    pub replicas: Option<u64>,
    pub service: bool,
}

impl<T> Kind<T> {
    /// `read` is given an object, and the name of a field that it has.
    pub fn new(
        schema: Value,
        syntax: Syntax,
        read: impl Fn(&Fields, &str) -> Result<Option<T>, Refusal> + Send + Sync + 'static,
    ) -> Self {
        Self { read: Box::new(read), schema, syntax, is_typed: false }
    }

    pub fn typed(self) -> Self {
        Self { is_typed: true, ..self }
    }
}

impl Field {
    pub(super) fn new<T: 'static>(level: Level, name: &'static str, kind: Kind<T>, store: fn(&mut Parsed, T)) -> Self {
        let Kind { read, schema, syntax, is_typed } = kind;
        let read_into = move |fields: &Fields, parsed: &mut Parsed| {
            if let Some(value) = read(fields, name)? {
                store(parsed, value);
            }
            Ok(())
        };
        Self {
            name,
            level,
            meaning: "",
            default: "",
            flag: None,
            is_private: false,
            is_typed,
            excludes: &[],
            capability: None,
            examples: Value::Null,
            schema,
            read: Box::new(read_into),
            syntax,
        }
    }

    pub fn means(self, meaning: &'static str) -> Self {
        Self { meaning, ..self }
    }

    pub fn by_default(self, default: &'static str) -> Self {
        Self { default, ..self }
    }

    /// A list of values for the schema. A test gives each to the parser.
    pub fn examples(self, examples: Value) -> Self {
        Self { examples, ..self }
    }

    pub fn private(self) -> Self {
        Self { is_private: true, ..self }
    }

    /// Of two fields that exclude one another, only the one that a refusal should name says so.
    pub fn excludes(self, excludes: &'static [&'static str]) -> Self {
        Self { excludes, ..self }
    }

    pub fn needs(self, capability: Capability) -> Self {
        Self { capability: Some(capability), ..self }
    }

    pub fn flag(self, value_name: &'static str, help: &'static str) -> Self {
        let (name, syntax) = (format!("--{}", self.name.replace('_', "-")), self.syntax);
        let flag = Flag { name, heading: "", value_name, help, syntax, short: None, alias: None, requires: None };
        Self { flag: Some(flag), ..self }
    }

    pub fn short(self, letter: char) -> Self {
        self.with_flag(|flag| flag.short = Some(letter))
    }

    pub fn alias(self, alias: &'static str) -> Self {
        self.with_flag(|flag| flag.alias = Some(alias))
    }

    /// Gives the flag another name, and keeps the field's as its alias.
    pub fn called(self, name: &str) -> Self {
        let field = self.name;
        self.with_flag(|flag| (flag.name, flag.alias) = (name.into(), Some(field)))
    }

    pub fn requires(self, other_flag: &'static str) -> Self {
        self.with_flag(|flag| flag.requires = Some(other_flag))
    }

    pub(super) fn under(self, heading: &'static str) -> Self {
        self.with_flag(|flag| flag.heading = heading)
    }

    fn with_flag(mut self, change: impl FnOnce(&mut Flag)) -> Self {
        if let Some(flag) = &mut self.flag {
            change(flag);
        }
        self
    }
}
