//! `expand`: puts a task's values in the place of `{lr}`, `{input}` and `{index}`, always as data.
//!
//! An argument gets the value's text. A shell line gets a quoted variable, so no value is ever read as
//! code. Where neither is possible, as in `python -c` or a here-document, only a plain value may stand.

use std::collections::{BTreeMap, BTreeSet};

use super::code::{CodeFinder, Language};
use super::types::{Program, TaskSpec};
use crate::{Json, fields, limits, text};

/// More than Linux lets a program's arguments take.
const EXPANDED_BYTES: usize = 8 << 20;
const NAME_BYTES: usize = 256;

/// A command's words, or a script's arguments, with their placeholders found.
pub struct Template<'a> {
    words: Vec<Vec<Piece<'a>>>,
    /// Each placeholder's name, and whether it stands anywhere as code.
    names: BTreeMap<&'a str, bool>,
    /// The names that can't be meant as other braces, so that each task must have them.
    required: BTreeSet<&'a str>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Expanded {
    pub words: Vec<String>,
    /// The variables that the shell lines among the words read.
    pub variables: Vec<(String, String)>,
}

enum Piece<'a> {
    Text(&'a str),
    Placeholder(&'a str, Place),
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Argument,
    Unquoted,
    DoubleQuoted,
    SingleQuoted,
    Code,
}

impl<'a> Template<'a> {
    pub fn of(task: &'a TaskSpec) -> Self {
        let mut finder = CodeFinder::default();
        let words: Vec<_> = match &task.program {
            Program::Shell(line) => vec![shell_pieces(line)],
            Program::Argv(argv) => Vec::from_iter(argv.iter().map(|word| {
                let language = finder.language(word);
                finder.pass(word);
                match language {
                    Some(Language::Shell) => shell_pieces(word),
                    Some(Language::Other) => pieces(word, Place::Code),
                    None => pieces(word, Place::Argument),
                }
            })),
            Program::Script(_) | Program::Function(_) => {
                task.args.iter().map(|word| pieces(word, Place::Argument)).collect()
            }
        };
        let mut names = BTreeMap::new();
        for piece in words.iter().flatten() {
            if let Piece::Placeholder(name, place) = piece {
                *names.entry(*name).or_default() |= *place == Place::Code;
            }
        }
        let is_required = |name: &&str| is_identifier(name) && *name != "index";
        Self { required: names.keys().copied().filter(is_required).collect(), words, names }
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    /// What a task with this input gives the placeholders. The error continues "the task".
    pub fn values(&self, index: u64, input: Option<&Json>) -> Result<BTreeMap<&'a str, String>, String> {
        let text = |raw| fields::string(raw).unwrap_or_else(|_| raw.get().to_owned());
        let entries = input.and_then(|input| fields::entries(input.raw()).ok()).unwrap_or_default();
        let mut values = BTreeMap::new();
        values.extend(self.has("index").then(|| ("index", index.to_string())));
        values.extend(input.filter(|_| self.has("input")).map(|input| ("input", text(input.raw()))));
        let named = entries.iter().filter_map(|(name, raw)| Some((*self.names.get_key_value(&**name)?.0, text(raw))));
        values.extend(named);
        if let Some(name) = self.required.iter().find(|name| !values.contains_key(*name)) {
            let hint = text::suggestion(name, entries.iter().map(|(name, _)| &**name))
                .unwrap_or_else(|| format!("; if the braces are meant as they stand, write {{{{{name}}}}}"));
            return Err(format!("has no value for {{{name}}}{hint}"));
        }
        for (name, value) in &values {
            if value.contains('\0') {
                return Err(format!("has a NUL character in the value of {{{name}}}"));
            } else if self.names[name] && !is_plain(value) {
                return Err(format!(
                    "has a value for {{{name}}} that would be read as code where that stands; \
                     pass it as an argument of its own, or read it from $FAIRQ_INPUT"
                ));
            }
        }
        Ok(values)
    }

    /// The error continues "the task".
    pub fn expand(&self, index: u64, input: Option<&Json>) -> Result<Expanded, String> {
        let values = self.values(index, input)?;
        let (mut expanded, mut variables, mut bytes) = (Expanded::default(), BTreeMap::new(), 0);
        for pieces in &self.words {
            let mut word = String::new();
            for piece in pieces {
                match *piece {
                    Piece::Text(text) => word += text,
                    Piece::Placeholder(name, _) if !values.contains_key(name) => word += &format!("{{{name}}}"),
                    Piece::Placeholder(name, Place::Argument | Place::Code) => word += &values[name],
                    Piece::Placeholder(name, place) => {
                        let count = variables.len();
                        let variable = variables.entry(name).or_insert_with(|| format!("FAIRQ_VALUE_{count}"));
                        word += &match place {
                            Place::DoubleQuoted => format!("${{{variable}}}"),
                            Place::SingleQuoted => format!("'\"${{{variable}}}\"'"),
                            _ => format!("\"${{{variable}}}\""),
                        };
                    }
                }
                if word.len() > limits::ARGUMENT_BYTES || bytes + word.len() > EXPANDED_BYTES {
                    return Err("has values that make its arguments longer than Linux allows".into());
                }
            }
            bytes += word.len();
            expanded.words.push(word);
        }
        expanded.variables = variables.into_iter().map(|(name, variable)| (variable, values[name].clone())).collect();
        Ok(expanded)
    }
}

pub(super) fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
        && !name.contains("..")
}

/// Such a value can't end a string or start a command, in any language.
fn is_plain(value: &str) -> bool {
    value.chars().all(|c| c.is_alphanumeric() || "_-+./:,".contains(c))
}

/// The placeholder that starts at `at`, and where it ends. `{{name}}` stands for the text `{name}`.
fn placeholder(text: &str, at: usize, place: Place) -> Option<(Piece<'_>, usize)> {
    fn name_in(text: &str) -> Option<&str> {
        let rest = text.strip_prefix('{')?;
        let end = rest[..rest.floor_char_boundary(NAME_BYTES)].find(|c| "{}'\"`$\\;|&<>\n".contains(c))?;
        rest[end..].starts_with('}').then(|| &rest[..end]).filter(|name| !name.is_empty() && !name.starts_with(' '))
    }
    let rest = text.get(at..).filter(|rest| rest.starts_with('{') && !text[..at].ends_with('$'))?;
    if let Some(name) =
        name_in(&rest[1..]).filter(|name| is_identifier(name) && rest[name.len() + 3..].starts_with('}'))
    {
        return Some((Piece::Text(&rest[1..name.len() + 3]), at + name.len() + 4));
    }
    name_in(rest).map(|name| (Piece::Placeholder(name, place), at + name.len() + 2))
}

fn pieces(word: &str, place: Place) -> Vec<Piece<'_>> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (at, _) in word.match_indices('{') {
        if let Some((piece, end)) = placeholder(word, at, place).filter(|_| at >= done) {
            pieces.extend([Piece::Text(&word[done..at]), piece]);
            done = end;
        }
    }
    pieces.push(Piece::Text(&word[done..]));
    pieces
}

/// A shell line, or what stands between its brackets or backquotes.
#[derive(Default)]
struct Level {
    closer: u8,
    quote: Option<u8>,
    is_code: bool,
    /// How many `${` and `name[` are open. bash may work out what stands in them as a sum.
    open: usize,
    finder: CodeFinder,
    word_start: usize,
}

fn shell_pieces(line: &str) -> Vec<Piece<'_>> {
    let (mut pieces, mut done, mut at) = (Vec::new(), 0, 0);
    let (mut level, mut outer) = (Level::default(), Vec::new());
    // A here-document follows the line that announces it, and has quoting rules of its own.
    let (mut announces_document, mut is_in_document) = (false, false);
    while let Some(&byte) = line.as_bytes().get(at) {
        let word = line.get(level.word_start..at).unwrap_or_default();
        let is_code = level.is_code || level.open > 0 || level.finder.language(word).is_some();
        let place = match level.quote {
            _ if is_code || is_in_document => Place::Code,
            Some(b'"') => Place::DoubleQuoted,
            Some(_) => Place::SingleQuoted,
            None => Place::Unquoted,
        };
        if let Some((piece, end)) = placeholder(line, at, place) {
            pieces.extend([Piece::Text(&line[done..at]), piece]);
            (done, at) = (end, end);
            continue;
        }
        let (before, rest) = line.as_bytes().split_at(at);
        match (byte, level.quote) {
            _ if is_in_document => {}
            _ if level.quote == Some(byte) => level.quote = None,
            (_, Some(b'\'')) => {}
            (b'\\', _) => at += 1,
            (b')' | b'`', None) if level.closer == byte => level = outer.pop().unwrap_or_default(),
            (b'(' | b'`', quote) if byte == b'`' || quote.is_none() || before.ends_with(b"$") => {
                let (closer, is_arithmetic) = (if byte == b'(' { b')' } else { byte }, rest.starts_with(b"(("));
                let inner = Level { closer, is_code: is_code || is_arithmetic, word_start: at + 1, ..Level::default() };
                outer.push(std::mem::replace(&mut level, inner));
            }
            (b'{' | b'[', _) if before.ends_with(b"$") => level.open += 1,
            (b'[', quote) if level.open > 0 || (quote.is_none() && word.len() < NAME_BYTES && is_identifier(word)) => {
                level.open += 1
            }
            (b'}' | b']', _) => level.open = level.open.saturating_sub(1),
            (_, Some(_)) => {}
            (b'"' | b'\'', None) => level.quote = Some(byte),
            (b'#', None) if level.word_start == at => at += rest.iter().take_while(|byte| **byte != b'\n').count() - 1,
            (b'<', None) if rest.starts_with(b"<<") && !level.is_code => announces_document = true,
            (b' ' | b'\t', None) => {
                level.finder.pass(word);
                level.word_start = at + 1;
            }
            (b'>', None) => level.finder = CodeFinder::default(),
            (b';' | b'&' | b'|' | b'\n', None) => {
                level.finder.pass(word);
                level.finder.end_command();
                level.word_start = at + 1;
                is_in_document = announces_document && byte == b'\n';
            }
            _ => {}
        }
        at += 1;
    }
    pieces.push(Piece::Text(&line[done..]));
    pieces
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const ODD: &str = "a  b' \"$(echo c)\" `echo d` * {x}\n\\";

    fn output(command: Value, value: &str) -> Result<String, String> {
        let program = super::super::command(Json::of(&command).raw()).unwrap();
        let (task, input) = (TaskSpec { program, ..TaskSpec::default() }, Json::of(&json!({"x": value, "é t": 2})));
        let Expanded { mut words, variables } = Template::of(&task).expand(7, Some(&input))?;
        if command.is_string() {
            words.splice(..0, ["sh".into(), "-c".into()]);
        }
        let output = std::process::Command::new(&words[0]).args(&words[1..]).envs(variables).output().unwrap();
        Ok(String::from_utf8(output.stdout).unwrap())
    }

    #[test]
    fn a_value_is_one_word_of_data_wherever_it_stands() {
        for command in [
            json!(["printf", "<%s>", "{x}"]),
            json!(["env", "bash", "-o", "pipefail", "-ec", "printf '<%s>' {x}"]),
            json!("printf '<%s>' {x}"),
            json!(["bash", "-eo", "pipefail", "+x", "-c", "[[ 1 ]] && A=${B:-1} printf '<%s>' {x}"]),
            json!(["python3", "-c", "import sys; print(end='<' + sys.argv[1][4:] + '>')", "--x={x}"]),
            json!(r#"printf %s "<{x}>""#),
            json!("printf %s '<{x}>'"),
            json!(r#"printf %s "$(printf '<%s>' {x})""#),
            json!(r#"printf %s "`printf '<%s>' {x}`""#),
            json!("# it's é\nV={x}; (printf '<%s>' \"$V\")"),
            json!("python3 -c 'import sys; print(end=f\"<{sys.argv[1]}>\")' {x}"),
        ] {
            assert_eq!(output(command.clone(), ODD).unwrap(), format!("<{ODD}>"), "{command}");
        }
    }

    #[test]
    fn only_a_plain_value_may_stand_in_code() {
        for command in [
            json!(["python3", "-u", "-c", "print('{x}')"]),
            json!("python3 -c 'print({x})'"),
            json!(r#"sh -c "echo {x}""#),
            json!("eval echo {x}"),
            json!("A=1 command eval echo {x}"),
            json!(["python3", "-cprint({x})"]),
            json!(["perl", "-le", "1;", "-e", "print {x}"]),
            json!(r#"P=python3; "$P" -c 'print({x})'"#),
            json!(r#"'python3' "-c" 'print({x})'"#),
            json!(["bash", "-c", "[[ 1 && {x} -eq 12 ]] && echo 12"]),
            json!(["bash", "-c", "a[{x}]=12; echo ${a[12]}"]),
            json!(["bash", "-c", "a=0123456789ab12; echo \"${a:{x}}\""]),
            json!("echo $(({x} + 0))"),
            json!("cat <<'END'\n{x}\nEND"),
        ] {
            assert_eq!(output(command.clone(), "12").unwrap(), "12\n", "{command}");
            assert!(output(command, ODD).unwrap_err().contains("would be read as code"));
        }
    }

    #[test]
    fn other_braces_stay_and_a_mistyped_name_is_refused() {
        let words = json!(["echo", "{index}{é t}", "${x} {{x}} {} {1..3} {a b}", r#"{"k":{x}}"#]);
        assert_eq!(output(words, "5").unwrap(), "72 ${x} {x} {} {1..3} {a b} {\"k\":5}\n");
        assert_eq!(output(json!("echo {xx}"), "5").unwrap_err(), "has no value for {xx}; did you mean \"x\"?");
        assert!(output(json!(["echo", "{x}".repeat(9000)]), &"v".repeat(100_000)).unwrap_err().contains("longer than"));
    }
}
