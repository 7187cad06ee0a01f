//! What `collect` takes of a folder. A pattern is matched one step at a time, so no folder is read that it can't reach.

use std::collections::BTreeSet;
use std::path::Path;

use fairq_common::Refusal;
use globset::{Glob, GlobMatcher};

use crate::listing::{Choice, Chooser};
use crate::{Folder, Listing};

pub struct Patterns(Vec<Pattern>);

struct Pattern {
    text: String,
    /// `None` is `**`, which stands for any number of folders.
    steps: Vec<Option<GlobMatcher>>,
    has_matched: bool,
}

/// Each pattern that is still in the running, with how many of its steps have matched.
type Places = BTreeSet<(usize, usize)>;

impl Patterns {
    pub fn new(patterns: impl Iterator<Item = String>) -> Result<Self, Refusal> {
        let pattern = |text: String| {
            let step = |step| (step != "**").then(|| Glob::new(step).map(|glob| glob.compile_matcher())).transpose();
            match text.split('/').map(step).collect() {
                Ok(steps) => Ok(Pattern { text, steps, has_matched: false }),
                Err(error) => Err(Refusal::new("invalid_job", format!("collect has {text:?}: {}", error.kind()))),
            }
        };
        patterns.map(pattern).collect::<Result<_, _>>().map(Self)
    }

    /// A folder that matches is taken with all that it holds.
    pub fn list(&mut self, folder: &mut Folder) -> Result<Listing, Refusal> {
        let places = (0..self.0.len()).map(|pattern| (pattern, 0)).collect();
        Listing::of(folder, self, places)
    }

    /// The patterns that have matched no file and no link.
    pub fn unmatched(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|pattern| !pattern.has_matched).map(|pattern| pattern.text.as_str())
    }
}

impl Chooser for Patterns {
    type State = Places;
    const CHECKS_ACCESS: bool = true;

    fn choose(&mut self, places: &Places, path: &Path, is_folder: bool) -> Choice<Places> {
        let (name, mut next) = (path.file_name().unwrap_or_default(), Places::new());
        for &(pattern, from) in places {
            let steps = &self.0[pattern].steps;
            next.extend((from == steps.len()).then_some((pattern, from)));
            for (at, step) in steps.iter().enumerate().skip(from) {
                match step {
                    None => _ = next.insert((pattern, if at + 1 == steps.len() { at + 1 } else { at })),
                    Some(glob) => {
                        next.extend(glob.is_match(name).then_some((pattern, at + 1)));
                        break;
                    }
                }
            }
        }
        let mut is_taken = false;
        for &(pattern, at) in &next {
            let pattern = &mut self.0[pattern];
            is_taken |= at == pattern.steps.len();
            pattern.has_matched |= at == pattern.steps.len() && !is_folder;
        }
        match (is_taken, next.is_empty()) {
            (true, _) => Choice::Take(next),
            (false, false) => Choice::Search(next),
            (false, true) => Choice::Skip,
        }
    }
}
