//! Finds the words of a command that its program reads as code, such as the one after `python -c`.

use super::template::is_identifier;

const SHELLS: &[&str] = &["sh", "ash", "bash", "dash", "ksh", "zsh"];
const INTERPRETERS: &[&str] = &["python", "ipython", "perl", "ruby", "node", "R", "Rscript", "julia", "lua", "octave"];
/// Any argument of these may be code.
const EVALUATORS: &[&str] = &["ssh", "awk", "gawk", "mawk"];
/// A shell takes the word after one of these for a command.
const BEFORE_COMMAND: &[&str] =
    &["if", "then", "elif", "else", "while", "until", "do", "{", "!", "command", "builtin", "exec", "time"];
/// An interpreter's options that take the next word as their value.
const WITH_VALUE: &[&str] = &["-W", "-X", "-I", "-r", "--rcfile", "--init-file"];
/// The start of a longer word tells all that is needed.
const WORD_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    Shell,
    Other,
}

/// Takes the words of one command, in order.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum CodeFinder {
    #[default]
    Start,
    Data,
    Options(Language),
    OptionValue(Language),
    Code(Language),
    /// Perl and others join the code of several `-e`.
    AfterCode,
    /// bash's `[[` may work out its words as sums, in which a command can stand.
    Test,
    AllCode,
}

impl CodeFinder {
    /// The language of the next word, which starts as given, if that is code.
    pub fn language(self, start: &str) -> Option<Language> {
        let start = start.strip_prefix(['"', '\'']).unwrap_or(start);
        match self {
            Self::Code(language) => Some(language),
            Self::Options(_) if start.starts_with('-') => Some(Language::Other),
            Self::AfterCode if ["-e", "-E", "--eval"].iter().any(|it| start.starts_with(it)) => Some(Language::Other),
            Self::Test | Self::AllCode => Some(Language::Other),
            _ => None,
        }
    }

    pub fn pass(&mut self, word: &str) {
        if word.is_empty() {
            return;
        }
        let word = word[..word.floor_char_boundary(WORD_BYTES)].trim_matches(['"', '\'']);
        let (program, is_option) = (program_name(word), word.starts_with(['-', '+']));
        let is_assignment = word.split_once('=').is_some_and(|(name, _)| is_identifier(name));
        *self = match *self {
            Self::Test if word == "]]" => Self::Data,
            state @ (Self::Test | Self::AllCode) => state,
            Self::Start if is_assignment || is_option || BEFORE_COMMAND.contains(&word) => Self::Start,
            Self::Start if ["eval", "let", "trap"].contains(&word) => Self::AllCode,
            Self::Start if word == "[[" => Self::Test,
            Self::Start if word.starts_with('$') && !word.contains('/') => Self::Options(Language::Other),
            Self::Code(language) if is_option => Self::Code(language),
            Self::Code(Language::Other) => Self::AfterCode,
            Self::AfterCode if ["-e", "-E", "--eval"].contains(&word) => Self::Code(Language::Other),
            Self::OptionValue(language) => Self::Options(language),
            Self::Options(language) if announces_code(language, word) => Self::Code(language),
            Self::Options(language) if takes_value(language, word) => Self::OptionValue(language),
            Self::Options(language) if is_option => Self::Options(language),
            _ if SHELLS.contains(&program) => Self::Options(Language::Shell),
            _ if INTERPRETERS.contains(&program) => Self::Options(Language::Other),
            _ if EVALUATORS.contains(&program) => Self::AllCode,
            _ => Self::Data,
        };
    }

    /// At a `;`, a `&` or a `|`.
    pub fn end_command(&mut self) {
        if *self != Self::Test {
            *self = Self::Start;
        }
    }
}

/// `python` for `/usr/bin/python3.12`.
pub fn program_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

pub fn is_shell(path: &str) -> bool {
    SHELLS.contains(&program_name(path))
}

fn takes_value(language: Language, word: &str) -> bool {
    let is_letters = word.starts_with(['-', '+']) && !word.starts_with("--");
    WITH_VALUE.contains(&word) || (language == Language::Shell && is_letters && word.ends_with(['o', 'O']))
}

fn announces_code(language: Language, word: &str) -> bool {
    match word.strip_prefix('-').filter(|letters| !letters.starts_with('-')) {
        Some(letters) if language == Language::Shell => letters.contains('c'),
        Some(letters) => letters.ends_with(['c', 'e', 'E']) || letters == "p",
        None => word == "--eval",
    }
}
