//! What may be kept of a refused message, which others can read.
//!
//! The message may be wrong in any way, so a value is shown only where it is known to be public: under
//! a field that the table has and doesn't mark as private. Everything else becomes `…`.

use std::fmt::Write;

use serde_json::value::RawValue;

use super::field::Level;
use super::table::{fields_of, is_private};
use crate::{Json, fields, limits, text};

const HIDDEN: &str = "\"…\"";
/// A longer value is hidden too.
const VALUE_BYTES: usize = 300;
/// Leaves room for the entries that are open at the limit, and for their closing brackets.
const FULL_BYTES: usize = limits::REJECTED_BYTES - 2048;
/// Text that is not JSON shows its first word if that is too short to be a job in some encoding.
const WORD_BYTES: usize = 16;

/// What a value is taken to be, from where it stands.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    /// A job or a member, or a list of them, and whether their programs are shown.
    Objects(Level, bool),
    Object(Level, bool),
    /// A scalar, or a list or an object of scalars.
    Public,
    PublicScalar,
    /// The program is shown, as in a job's default name, but not its arguments.
    Command,
    /// The names are shown, but not their values.
    Variables,
    Private,
}

/// The start of a message, without its commands' arguments, scripts, inputs and variables' values.
/// Redacting the result again changes nothing.
pub fn redacted(body: &[u8]) -> String {
    redact(body, Expected::Objects(Level::Job, true))
}

/// Like [`redacted`], and without its programs either.
pub fn outline(body: &[u8]) -> String {
    redact(body, Expected::Objects(Level::Job, false))
}

fn redact(body: &[u8], expected: Expected) -> String {
    let Some(text) = fields::check_size(body).ok().and_then(|()| text::decode(body).ok()) else { return "…".into() };
    let Ok(raw) = serde_json::from_str::<&RawValue>(&text) else { return first_word(&text, WORD_BYTES) };
    let mut out = String::new();
    write(&mut out, raw, expected);
    out
}

fn write(out: &mut String, raw: &RawValue, expected: Expected) {
    match (raw.get().as_bytes()[0], expected) {
        (b'[', Expected::Objects(level, shows)) => write_list(out, raw, Expected::Object(level, shows)),
        (b'[', Expected::Public) => write_list(out, raw, Expected::PublicScalar),
        (b'{', Expected::Objects(level, shows) | Expected::Object(level, shows)) => {
            write_object(out, raw, |name| under(level, shows, name))
        }
        (b'{', Expected::Public) => {
            write_object(out, raw, |name| if is_private(name) { Expected::Private } else { Expected::PublicScalar });
        }
        (b'{', Expected::Variables) => write_object(out, raw, |_| Expected::Private),
        (_, Expected::Command) => write_command(out, raw),
        (b'[' | b'{', _) => out.push_str(HIDDEN),
        (_, Expected::Public | Expected::PublicScalar) if raw.get().len() <= VALUE_BYTES => out.push_str(raw.get()),
        _ => out.push_str(HIDDEN),
    }
}

fn under(level: Level, shows_programs: bool, name: &str) -> Expected {
    match fields_of(level).find(|field| field.name == name) {
        Some(field) if !field.is_private => Expected::Public,
        Some(_) if name == "command" && shows_programs => Expected::Command,
        Some(_) if name == "env" => Expected::Variables,
        Some(_) if name == "gang" => Expected::Objects(Level::Member, shows_programs),
        _ => Expected::Private,
    }
}

fn write_list(out: &mut String, raw: &RawValue, expected: Expected) {
    out.push('[');
    for (at, item) in fields::items(raw).unwrap_or_default().into_iter().enumerate() {
        out.extend((at > 0).then_some(','));
        if out.len() > FULL_BYTES {
            out.push_str(HIDDEN);
            break;
        }
        write(out, item, expected);
    }
    out.push(']');
}

fn write_object(out: &mut String, raw: &RawValue, expected_under: impl Fn(&str) -> Expected) {
    out.push('{');
    for (at, (name, value)) in fields::entries(raw).unwrap_or_default().into_iter().enumerate() {
        out.extend((at > 0).then_some(','));
        if out.len() > FULL_BYTES {
            let _ = write!(out, "{HIDDEN}:{HIDDEN}");
            break;
        }
        let _ = write!(out, "{}:", Json::of(&text::key_excerpt(&name)).text());
        write(out, value, expected_under(&name));
    }
    out.push('}');
}

fn write_command(out: &mut String, raw: &RawValue) {
    let program = |raw: &RawValue| fields::string(raw).map_or_else(|_| "…".into(), |line| first_word(&line, 60));
    let shown = match fields::items(raw).as_deref() {
        Ok([]) => "[]".into(),
        Ok([only]) => Json::of(&[program(only)]).text().to_owned(),
        Ok([first, ..]) => Json::of(&[program(first), "…".into()]).text().to_owned(),
        Err(_) => Json::of(&program(raw)).text().to_owned(),
    };
    out.push_str(&shown);
}

/// `text` up to the first sign after which a value could start, unless that is more than `bytes`.
fn first_word(text: &str, bytes: usize) -> String {
    let text = text.trim();
    let end = text.find(|c: char| c.is_whitespace() || "=:\"'<>(,;…".contains(c)).unwrap_or(text.len());
    match text.split_at(end) {
        _ if end > bytes => "…".into(),
        (word, "") => word.into(),
        (word, _) => format!("{word}…"),
    }
}
