//! The one parser of options. It follows `getopt_long`: letters cluster, and a long name may be cut short.

use std::fmt::{self, Display};

use anyhow::{Error, Result, anyhow};
use fairq_common::text;

use super::{VERSION, say};
use crate::output::print_line;

/// What becomes of an option. Each has words for the manual.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Honoured(&'static str),
    /// It is kept in the job's tags, and changes nothing. The words, if there are any, are also a warning.
    Stored(&'static str),
    Refused(&'static str),
}

pub const YES: Fate = Fate::Honoured("");

/// Options that share a fate, with commas between them. Each has its spellings, and `=` after them if it takes a value,
/// or `[=]` if it may: `-J --job-name=, -H --hold`. The first long spelling is its name.
pub type Entry = (&'static str, Fate);

const OF_EVERY_COMMAND: Entry = ("--help --usage, -V --version", YES);

#[derive(Clone, Copy)]
struct Declared {
    spellings: &'static str,
    takes: Takes,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value,
    Perhaps,
}

#[derive(Clone)]
pub struct Given {
    pub name: &'static str,
    pub value: String,
    pub fate: Fate,
    /// Where it was written, unless that is the command line.
    pub place: Option<String>,
}

/// Later ones win.
#[derive(Clone, Default)]
pub struct Options(pub Vec<Given>);

/// A command's options, by the tables that it has them from.
pub struct Parser(Vec<Declared>);

#[derive(Debug)]
pub struct BadOption(String);

/// `--help` or `--version` has been printed.
#[derive(Debug)]
pub struct Answered;

impl Parser {
    pub fn new(tables: &[&[Entry]]) -> Self {
        let entries = tables.iter().copied().flatten().chain([&OF_EVERY_COMMAND]);
        let declare = |text: &'static str, fate| match (text.strip_suffix("[=]"), text.strip_suffix('=')) {
            (Some(spellings), _) => Declared { spellings, takes: Takes::Perhaps, fate },
            (_, Some(spellings)) => Declared { spellings, takes: Takes::Value, fate },
            _ => Declared { spellings: text, takes: Takes::Nothing, fate },
        };
        Self(entries.flat_map(|(all, fate)| all.split(", ").map(move |text| declare(text, *fate))).collect())
    }

    /// Reads a command line whose options may stand among its other words, and gives those too.
    pub fn all(&self, words: &[String]) -> Result<(Options, Vec<String>)> {
        self.read(words, None, false)
    }

    /// Stops at the first word that is no option.
    pub fn leading(&self, words: &[String], place: Option<&str>) -> Result<(Options, Vec<String>)> {
        self.read(words, place, true)
    }

    /// Takes options from the variables that are set. Each pair has what follows the prefix, and the option's name.
    pub fn of_variables(&self, prefix: &str, names: &[(&str, &str)]) -> Result<Options> {
        let mut options = Options::default();
        for (variable, name) in names {
            let variable = format!("{prefix}{variable}");
            if let Some(value) = super::variable(&variable) {
                let declared = self.long(name).map_err(|cause| bad(Some(&variable), cause))?;
                let value = if declared.takes == Takes::Value { value } else { String::new() };
                self.add(&mut options, declared, value, Some(&variable))?;
            }
        }
        Ok(options)
    }

    fn read(&self, words: &[String], place: Option<&str>, stops: bool) -> Result<(Options, Vec<String>)> {
        let (mut options, mut others, mut words) = (Options::default(), Vec::new(), words.iter());
        while let Some(word) = words.next() {
            let mut value_of = |declared: Declared, attached: Option<&str>| match (declared.takes, attached) {
                (Takes::Nothing, Some(_)) => {
                    Err(bad(place, format!("option '--{}' doesn't allow an argument", declared.name())))
                }
                (Takes::Value, None) => words
                    .next()
                    .cloned()
                    .ok_or_else(|| bad(place, format!("option '--{}' requires an argument", declared.name()))),
                _ => Ok(attached.unwrap_or_default().to_owned()),
            };
            if word == "--" {
                break;
            } else if let Some(long) = word.strip_prefix("--") {
                let (name, attached) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                let declared = self.long(name).map_err(|cause| bad(place, cause))?;
                self.add(&mut options, declared, value_of(declared, attached)?, place)?;
            } else if let Some(letters) = word.strip_prefix('-').filter(|letters| !letters.is_empty()) {
                for (at, letter) in letters.char_indices() {
                    let declared =
                        self.short(letter).ok_or_else(|| bad(place, format!("invalid option -- '{letter}'")))?;
                    let rest = Some(&letters[at + letter.len_utf8()..])
                        .filter(|rest| declared.takes != Takes::Nothing && !rest.is_empty());
                    self.add(&mut options, declared, value_of(declared, rest)?, place)?;
                    if rest.is_some() {
                        break;
                    }
                }
            } else {
                others.push(word.clone());
                if stops {
                    break;
                }
            }
        }
        others.extend(words.cloned());
        Ok((options, others))
    }

    fn short(&self, letter: char) -> Option<Declared> {
        self.0.iter().copied().find(|it| it.spellings.split(' ').any(|spelling| spelling.chars().eq(['-', letter])))
    }

    fn long(&self, name: &str) -> Result<Declared, String> {
        if let Some(exact) = self.0.iter().find(|it| it.longs().any(|long| long == name)) {
            return Ok(*exact);
        }
        match Vec::from_iter(self.0.iter().filter(|it| it.longs().any(|long| long.starts_with(name))))[..] {
            [only] => Ok(*only),
            [] => {
                let hint = text::suggestion(name, self.0.iter().flat_map(Declared::longs));
                Err(format!(
                    "unrecognized option '--{}'{}",
                    text::excerpt(name),
                    hint.map(|it| format!("; {it}")).unwrap_or_default()
                ))
            }
            ref several => {
                let names = Vec::from_iter(several.iter().map(|it| format!("--{}", it.name())));
                Err(format!("option '--{name}' is ambiguous; possibilities: {}", names.join(" ")))
            }
        }
    }

    fn add(&self, options: &mut Options, declared: Declared, value: String, place: Option<&str>) -> Result<()> {
        let (name, fate) = (declared.name(), declared.fate);
        match (name, fate) {
            (_, Fate::Refused(reason)) => return Err(bad(place, format!("--{name} is refused: {reason}"))),
            ("version", _) if place.is_none() => print_line(format_args!("slurm {VERSION}"))?,
            ("help", _) if place.is_none() => print_line(self.help())?,
            ("version" | "help", _) => return Err(bad(place, format!("--{name} belongs on the command line"))),
            _ => {
                options.0.push(Given { name, value, fate, place: place.map(Into::into) });
                return Ok(());
            }
        }
        Err(Answered.into())
    }

    fn help(&self) -> String {
        let line = |it: &Declared| {
            let value = ["", "=VALUE", "[=VALUE]"][it.takes as usize];
            format!("  {:38} {}", format!("{}{value}", it.spellings.replace(' ', ", ")), it.fate).trim_end().to_owned()
        };
        let head = "This is fairq's form of Slurm's command, whose manual says what each option means.\n";
        let example = super::example().map(|example| format!("\nExample: {example}"));
        Vec::from_iter([head.into()].into_iter().chain(self.0.iter().map(line)).chain(example)).join("\n")
    }
}

impl Declared {
    fn longs(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.spellings.split(' ').filter_map(|spelling| spelling.strip_prefix("--"))
    }

    fn name(&self) -> &'static str {
        self.longs().next().unwrap_or(self.spellings)
    }
}

impl Options {
    /// These win over `self`.
    pub fn below(mut self, others: Self) -> Self {
        self.0.extend(others.0);
        self
    }

    /// The last of those that override one another.
    pub fn last_of(&self, names: &[&str]) -> Option<&Given> {
        self.0.iter().rev().find(|given| names.contains(&given.name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.last_of(&[name]).is_some()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.last_of(&[name]).map(|given| given.value.as_str())
    }

    /// The items of an option that may be repeated, and may have commas.
    pub fn list(&self, name: &str) -> Vec<String> {
        let values = self.0.iter().filter(|given| given.name == name).flat_map(|given| given.value.split(','));
        values.map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    pub fn read<T>(&self, name: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        self.last_of(&[name]).map(|given| given.read(read)).transpose()
    }

    /// A number from 1 on.
    pub fn count(&self, name: &str) -> Result<Option<u32>> {
        self.read(name, count)
    }

    pub fn warn_of_stored(&self) {
        for given in self.0.iter().filter(|_| !self.has("quiet")) {
            if let Fate::Stored(warning) = given.fate
                && !warning.is_empty()
            {
                say(format_args!("warning: --{} has no effect: {warning}", given.name));
            }
        }
    }
}

impl Given {
    pub fn read<T>(&self, read: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
        read(&self.value).map_err(|cause| self.refuse(&cause))
    }

    pub fn refuse(&self, cause: &str) -> Error {
        bad(
            self.place.as_deref(),
            format!("Invalid --{} specification: {:?} {cause}", self.name, text::excerpt(&self.value)),
        )
    }
}

pub fn count(text: &str) -> Result<u32, String> {
    text.parse()
        .ok()
        .filter(|count| (1..=1_000_000).contains(count))
        .ok_or_else(|| "is no number from 1 to 1000000".into())
}

pub fn bad(place: Option<&str>, cause: impl Display) -> Error {
    anyhow!(BadOption(place.map_or_else(|| cause.to_string(), |place| format!("{place}: {cause}"))))
}

impl Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Honoured(words) => f.write_str(words),
            Self::Stored("") => f.write_str("stored"),
            Self::Stored(words) => write!(f, "stored, with a warning: {words}"),
            Self::Refused(words) => write!(f, "refused: {words}"),
        }
    }
}

impl Display for BadOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Display for Answered {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

impl std::error::Error for BadOption {}
impl std::error::Error for Answered {}
