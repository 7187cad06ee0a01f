//! What `--upload` takes of a folder: all that its ignore files let through, less repositories and environments.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use fairq_common::{Refusal, text};
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::listing::{Choice, Chooser};
use crate::{Folder, Listing, fault};

/// Of one folder's, the later file has the last word.
const IGNORE_FILES: [&str; 2] = [".gitignore", ".fairqignore"];
const NEVER: [&str; 2] = [".git", "__pycache__"];
/// A folder that has one of these is a virtualenv or a conda environment.
const ENVIRONMENTS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];

/// The rules of the folders above, innermost last.
type Rules = Vec<Rc<Gitignore>>;

struct Snapshot<'a> {
    root: &'a Path,
}

/// `root` is the folder's canonical path. As in git, the ignore files above it count, up to its repository's top.
pub fn snapshot(folder: &mut Folder, root: &Path) -> Result<Listing, Refusal> {
    let top = root.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
    let above = Vec::from_iter(root.ancestors().skip(1).take(top));
    let rules = above.into_iter().rev().map(read_rules).collect::<Result<_, _>>()?;
    Listing::of(folder, &mut Snapshot { root }, rules)
}

impl Chooser for Snapshot<'_> {
    type State = Rules;
    const CHECKS_ACCESS: bool = false;

    fn enter(
        &mut self,
        _: BorrowedFd,
        path: &Path,
        names: &[OsString],
        mut rules: Rules,
    ) -> Result<Option<Rules>, Refusal> {
        let has_any = |wanted: [&str; 2]| names.iter().any(|name| wanted.iter().any(|wanted| name == wanted));
        if has_any(ENVIRONMENTS) && path != Path::new("") {
            return Ok(None);
        }
        if has_any(IGNORE_FILES) {
            rules.push(read_rules(&self.root.join(path))?);
        }
        Ok(Some(rules))
    }

    fn choose(&mut self, rules: &Rules, path: &Path, is_folder: bool) -> Choice<Rules> {
        let verdict = |rules: &Rc<Gitignore>| {
            Some(rules.matched(self.root.join(path), is_folder).map(drop)).filter(|it| !it.is_none())
        };
        match rules.iter().rev().find_map(verdict) {
            _ if NEVER.iter().any(|name| path.ends_with(name)) => Choice::Skip,
            Some(Match::Ignore(())) => Choice::LeaveOut,
            _ => Choice::Take(if is_folder { rules.clone() } else { Rules::new() }),
        }
    }
}

fn read_rules(folder: &Path) -> Result<Rc<Gitignore>, Refusal> {
    let mut rules = GitignoreBuilder::new(folder);
    let wrong = |place: String, cause: String| Refusal::new("file_error", format!("{place}: {cause}"));
    for path in IGNORE_FILES.map(|name| folder.join(name)) {
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            read => read.map_err(|error| fault("read", &path, error))?,
        };
        // Git takes any bytes, so a comment in another encoding must not stop an upload.
        let text = text::decode(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes));
        for (number, line) in (1..).zip(text::unix_lines(&text).lines()) {
            // Git lets a pattern that makes no sense match nothing.
            if let (Err(error), true) = (rules.add_line(None::<PathBuf>, line), path.ends_with(IGNORE_FILES[1])) {
                return Err(wrong(format!("{}, line {number}", path.display()), error.to_string()));
            }
        }
    }
    rules
        .build()
        .map(Rc::new)
        .map_err(|error| wrong(format!("the ignore files of {}", folder.display()), error.to_string()))
}
