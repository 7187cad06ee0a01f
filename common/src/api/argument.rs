//! The kinds of argument that operations take. Each says how it is read, written and described.

use std::ops::RangeInclusive;

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::fields::{self, Fields};
use crate::indices::Indices;
use crate::protocol::{Secret, Stream};
use crate::request::CODE;
use crate::spec::{self, Program};
use crate::time::{DAY_MS, When};
use crate::view::Overlap;
use crate::{JobId, Json, Refusal, State, Timestamp, limits, units};

/// A kind of argument. As it stands it is required, and `Option<Kind>` may be left out.
pub trait Argument {
    type Value;
    const IS_REQUIRED: bool = true;

    /// Gives `None` if the request leaves the argument out.
    fn find(fields: &Fields, name: &str) -> Result<Option<Self::Value>, Refusal>;
    /// Gives `None` to leave the argument out.
    fn write(value: &Self::Value) -> Option<Json>;
    fn schema(generator: &mut SchemaGenerator) -> Schema;

    fn read(fields: &Fields, name: &str) -> Result<Self::Value, Refusal> {
        fields.required(name, Self::find(fields, name)?)
    }

    /// Reads what a person typed for the argument `name`, and refuses it as the scheduler would.
    fn parse(name: &str, typed: &(impl Serialize + ?Sized)) -> Result<Self::Value, Refusal> {
        let object = Json::of(&std::collections::BTreeMap::from([(name, typed)]));
        Self::read(&Fields::new(object.raw(), CODE, String::new())?, name)
    }
}

impl<A: Argument> Argument for Option<A> {
    type Value = Option<A::Value>;
    const IS_REQUIRED: bool = false;

    fn find(fields: &Fields, name: &str) -> Result<Option<Self::Value>, Refusal> {
        A::find(fields, name).map(Some)
    }

    fn write(value: &Self::Value) -> Option<Json> {
        A::write(value.as_ref()?)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        A::schema(generator)
    }
}

/// One argument of one operation.
#[derive(Debug)]
pub struct Parameter {
    pub name: &'static str,
    pub about: &'static str,
    pub is_required: bool,
    pub schema: fn(&mut SchemaGenerator) -> Schema,
}

impl Parameter {
    pub const fn of<A: Argument>(name: &'static str, about: &'static str) -> Self {
        Self { name, about: about.trim_ascii(), is_required: A::IS_REQUIRED, schema: A::schema }
    }
}

/// A kind without `write` is sent as its value serialises.
macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident($value:ty) { find: $find:expr, $(write: $write:expr,)? schema: $schema:expr, })*) => {$(
        $(#[$doc])*
        pub enum $kind {}

        impl Argument for $kind {
            type Value = $value;

            fn find(fields: &Fields, name: &str) -> Result<Option<$value>, Refusal> {
                let find: fn(&Fields, &str) -> Result<Option<$value>, Refusal> = $find;
                find(fields, name)
            }

            fn write(value: &$value) -> Option<Json> {
                $(let value = &$write(value);)?
                Some(Json::of(value))
            }

            fn schema(generator: &mut SchemaGenerator) -> Schema {
                let schema: fn(&mut SchemaGenerator) -> Schema = $schema;
                schema(generator)
            }
        }
    )*};
}

kinds! {
    /// A job's id, a task's index, an offset or a `seq`.
    Number(u64) {
        find: |fields, name| fields.count(name, 0..=limits::INDEX),
        schema: |_| integer(0, limits::INDEX),
    }
    /// The most items on a page. More than a page holds is no error.
    Limit(u64) {
        find: |fields, name| Ok(fields.count(name, 1..=limits::INDEX)?.map(|limit| limit.min(limits::PAGE_ITEMS))),
        schema: |_| integer(1, limits::INDEX),
    }
    AttemptNumber(u32) {
        find: |fields, name| Ok(fields.count(name, 1..=u32::MAX.into())?.map(|number| number as u32)),
        schema: |_| integer(1, u32::MAX.into()),
    }
    /// An amount of a counted resource.
    Amount(u64) {
        find: |fields, name| fields.count(name, 0..=limits::COUNT),
        schema: |_| integer(0, limits::COUNT),
    }
    Priority(i32) {
        find: |fields, _| fields.priority(),
        schema: |_| integer(i32::MIN.into(), i32::MAX as u64),
    }
    Flag(bool) {
        find: |fields, name| fields.flag(name),
        schema: |generator| generator.subschema_for::<bool>(),
    }
    Text(String) {
        find: |fields, name| fields.get(name, fields::string),
        schema: |generator| generator.subschema_for::<String>(),
    }
    /// One line of text, such as a key or a cursor.
    Label(String) {
        find: |fields, name| fields.line(name, limits::LABEL_BYTES),
        schema: |_| of_a_job("Label"),
    }
    /// The name of a user, worker, queue or resource.
    Name(String) {
        find: |fields, name| fields.name(name),
        schema: |_| of_a_job("Name"),
    }
    /// At most one name for each task of a gang.
    Names(Vec<String>) {
        find: |fields, name| match fields.list(name, fields::name)? {
            names if names.len() as u64 > limits::GANG_TASKS => {
                Err(fields.refuse(name, &format!("has more than {} names", limits::GANG_TASKS)))
            }
            names => Ok(Some(names).filter(|names| !names.is_empty())),
        },
        schema: |_| json_schema!({"type": "array", "items": of_a_job("Name"), "minItems": 1, "maxItems": limits::GANG_TASKS}),
    }
    StateName(State) {
        find: |fields, name| fields.choice(name, &State::NAMED),
        schema: |generator| generator.subschema_for::<State>(),
    }
    /// One state, or several with commas.
    StateNames(Vec<State>) {
        find: |fields, name| fields.parsed(name, |text| text.split(',').map(|word| fields::choice(word, &State::NAMED)).collect()),
        write: |states: &Vec<State>| Vec::from_iter(states.iter().map(State::to_string)).join(","),
        schema: |_| {
            let state = format!("({})", State::NAMED.map(|(name, _)| name).join("|"));
            json_schema!({"type": "string", "pattern": format!("^{state}(,{state})*$")})
        },
    }
    /// The first and the last of some jobs' ids, such as `100-120`.
    IdRange(RangeInclusive<JobId>) {
        find: |fields, name| fields.parsed(name, |text| {
            let ends = text.split_once('-').and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
            ends.ok_or_else(|| "is not a range of ids such as 100-120".to_owned())
        }),
        write: |ids: &RangeInclusive<JobId>| format!("{}-{}", ids.start(), ids.end()),
        schema: |_| json_schema!({"type": "string", "pattern": "^[0-9]{1,15}-[0-9]{1,15}$"}),
    }
    /// The value is in thousandths of a core.
    Cores(u64) {
        find: |fields, name| fields.parsed(name, units::parse_cpus),
        write: |cpus: &u64| units::cores(*cpus),
        schema: |_| json_schema!({"type": "number", "minimum": 0.001, "maximum": limits::CPUS}),
    }
    /// The value is in bytes.
    Size(u64) {
        find: |fields, name| fields.parsed(name, units::parse_size),
        write: |bytes: &u64| units::exact_size(*bytes),
        schema: |_| of_a_job("Size"),
    }
    Cards(u32) {
        find: |fields, name| Ok(fields.count(name, 0..=limits::GPUS)?.map(|cards| cards as u32)),
        schema: |_| integer(0, limits::GPUS),
    }
    StreamName(Stream) {
        find: |fields, name| fields.choice(name, &[("stdout", Stream::Stdout), ("stderr", Stream::Stderr)]),
        schema: |_| json_schema!({"enum": ["stdout", "stderr"]}),
    }
    /// The value is true for `group`, and false for `user`.
    ByGroup(bool) {
        find: |fields, name| fields.choice(name, &[("user", false), ("group", true)]),
        write: |by_group: &bool| if *by_group { "group" } else { "user" },
        schema: |_| json_schema!({"enum": ["user", "group"]}),
    }
    /// A name such as `USR1`.
    SignalName(spec::Signal) {
        find: |fields, name| fields.parsed(name, str::parse),
        write: spec::Signal::to_string,
        schema: |_| json_schema!({"type": "string", "examples": ["USR1"]}),
    }
    /// A refusal doesn't quote it, since it may be `NAME=VALUE`.
    SecretName(String) {
        find: |fields, name| fields.raw(name).map(spec::secret_name).transpose().map_err(|cause| fields.refuse(name, &cause)),
        schema: |_| json_schema!({"type": "string", "pattern": spec::SECRET_NAME}),
    }
    SecretValue(Secret) {
        find: |fields, name| match fields.raw(name).map(fields::string).transpose().map_err(|cause| fields.refuse(name, &cause))? {
            Some(value) if value.is_empty() => Err(fields.refuse(name, "is empty")),
            Some(value) if value.contains('\0') => Err(fields.refuse(name, "holds a NUL character, which no variable can")),
            Some(value) if value.len() > limits::SECRET_BYTES => {
                Err(fields.refuse(name, &format!("is over the limit of {}", units::size(limits::SECRET_BYTES as u64))))
            }
            value => Ok(value.map(Secret)),
        },
        schema: |_| json_schema!({"type": "string", "pattern": r"^[^\u0000]+$", "maxLength": limits::SECRET_BYTES}),
    }
    OverlapName(Overlap) {
        find: |fields, name| fields.choice(name, &[("skip", Overlap::Skip), ("allow", Overlap::Allow)]),
        schema: |generator| generator.subschema_for::<Overlap>(),
    }
    TaskIndices(Indices) {
        find: |fields, name| fields.parsed(name, str::parse),
        write: Indices::to_string,
        schema: |_| of_a_job("Indices"),
    }
    /// A duration, whose value is in milliseconds.
    Duration(u64) {
        find: |fields, name| fields.parsed(name, units::parse_duration),
        write: |ms: &u64| format!("{ms}ms"),
        schema: |_| of_a_job("Duration"),
    }
    /// The value is in milliseconds, and `None` for the word `none`.
    TimeLimit(Option<u64>) {
        find: |fields, name| fields.parsed(name, |text| match text.trim().eq_ignore_ascii_case("none") {
            true => Ok(None),
            false => units::parse_positive_duration(text).map(Some),
        }),
        write: |limit: &Option<u64>| limit.map_or("none".into(), |ms| format!("{ms}ms")),
        schema: |_| json_schema!({"anyOf": [of_a_job("Duration"), {"const": "none"}]}),
    }
    /// A date in UTC, whose value is in days since 1970.
    Day(u64) {
        find: |fields, name| fields.parsed(name, |text| match format!("{}T00:00:00Z", text.trim()).parse() {
            Ok(Timestamp(ms)) => Ok(ms / DAY_MS),
            Err(_) => Err("is not a date such as 2026-12-25".to_owned()),
        }),
        write: |day: &u64| Timestamp(day.saturating_mul(DAY_MS)).to_string()[.."YYYY-MM-DD".len()].to_owned(),
        schema: |_| json_schema!({"type": "string", "format": "date"}),
    }
    Time(Timestamp) {
        find: |fields, name| fields.parsed(name, str::parse),
        schema: |_| json_schema!({"type": "string", "format": "date-time"}),
    }
    TimeOrDelay(When) {
        find: |fields, name| fields.parsed(name, str::parse),
        write: When::to_string,
        schema: |_| of_a_job("JobSpec/properties/not_before"),
    }
    /// The cards of a reservation, which may be on many workers.
    ManyCards(u32) {
        find: |fields, name| Ok(fields.count(name, 1..=limits::RESERVED_CARDS)?.map(|cards| cards as u32)),
        schema: |_| integer(1, limits::RESERVED_CARDS),
    }
    /// A line for `sh -c`, or a list of arguments.
    Command(Program) {
        find: |fields, name| fields.get(name, spec::command),
        write: |program: &Program| match program {
            Program::Shell(line) => Some(Json::of(&line.as_str())),
            Program::Argv(words) => Some(Json::of(&words.as_slice())),
            Program::Script(_) | Program::Function(_) => None,
        },
        schema: |_| of_a_job("TaskSpec/properties/command"),
    }
    /// A job or a list of jobs, as it would be submitted.
    Submission(Box<RawValue>) {
        find: |fields, name| Ok(fields.raw(name).map(RawValue::to_owned)),
        schema: |_| of_a_job("Submission"),
    }
}

fn integer(least: i64, most: u64) -> Schema {
    json_schema!({"type": "integer", "minimum": least, "maximum": most})
}

/// Refers to a part of the job's schema, where the OpenAPI document has it.
fn of_a_job(part: &str) -> Schema {
    Schema::new_ref(format!("#/components/schemas/{part}"))
}
