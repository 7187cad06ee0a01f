//! Finds the words of a command that its program reads as code, such as the one after `python -c`.

const SHELLS: &[&str] = &["sh", "ash", "bash", "dash", "ksh", "zsh"];
const INTERPRETERS: &[&str] = &["python", "ipython", "perl", "ruby", "node", "R", "Rscript", "julia", "lua", "octave"];
/// Any argument of these may be code.
const EVALUATORS: &[&str] = &["ssh", "awk", "gawk", "mawk"];
/// An interpreter's options that take the next word as their value.
const WITH_VALUE: &[&str] = &["-o", "+o", "-O", "-W", "-X", "-I", "-r"];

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
    AllCode,
}

impl CodeFinder {
    /// The language of the next word, if that is code.
    pub fn language(self) -> Option<Language> {
        match self {
            Self::Code(language) => Some(language),
            Self::AllCode => Some(Language::Other),
            _ => None,
        }
    }

    pub fn pass(&mut self, word: &str) {
        let program = program_name(word);
        *self = match *self {
            state if word.is_empty() || state == Self::AllCode => state,
            Self::Start if ["if", "then", "else", "do", "{"].contains(&word) => Self::Start,
            Self::Start if word == "eval" => Self::AllCode,
            Self::Code(language) if word.starts_with('-') => Self::Code(language),
            Self::OptionValue(language) => Self::Options(language),
            Self::Options(language) if announces_code(language, word) => Self::Code(language),
            Self::Options(language) if WITH_VALUE.contains(&word) || word.ends_with("uo") => {
                Self::OptionValue(language)
            }
            Self::Options(language) if word.starts_with('-') => Self::Options(language),
            _ if SHELLS.contains(&program) => Self::Options(Language::Shell),
            _ if INTERPRETERS.contains(&program) => Self::Options(Language::Other),
            _ if EVALUATORS.contains(&program) => Self::AllCode,
            _ => Self::Data,
        };
    }
}

/// `python` for `/usr/bin/python3.12`.
pub fn program_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

pub fn is_shell(path: &str) -> bool {
    SHELLS.contains(&program_name(path))
}

fn announces_code(language: Language, word: &str) -> bool {
    match word.strip_prefix('-').filter(|letters| !letters.starts_with('-')) {
        Some(letters) if language == Language::Shell => letters.contains('c'),
        Some(letters) => letters.ends_with(['c', 'e', 'E']),
        None => word == "--eval",
    }
}
