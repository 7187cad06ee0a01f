//! Fills a task's directory. Each attempt gets copies, so nothing that it writes reaches the cache or another task.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use fairq_common::Refusal;
use fairq_common::files::{Digest, Entry, Op, Reply};
use fairq_common::protocol::Token;
use fairq_files::{Control, Listing, Reading, Remembered, Store, Unpacking, Upload};

use super::{Site, site};

pub struct Wanted {
    pub snapshot: Option<Digest>,
    /// It has inputs, or may have a checkpoint.
    pub asks_for_plan: bool,
    pub checkpoint: Option<String>,
    pub token: Token,
}

pub struct Fetched {
    /// What the checkpoint's folder holds now.
    pub checkpoint: Option<Digest>,
    /// What the snapshot's ignore files kept out.
    pub left_out: Vec<String>,
    pub notes: Vec<String>,
}

pub fn fetch(site: &Arc<Site>, control: &Arc<Control>, wanted: &Wanted) -> Result<Fetched, Refusal> {
    let store = site.store(control)?;
    let Reply { inputs, input_folders, checkpoint, .. } =
        if wanted.asks_for_plan { store.ask(Op::Plan)? } else { Reply::default() };
    let saved = wanted.checkpoint.as_deref().zip(checkpoint);
    let unpack = |tree, folder: &str, wants: &dyn Fn(&Entry) -> bool| {
        let manifest = store.manifest(tree)?;
        Unpacking { wants, keep: None }.run(&store, tree, &manifest, &mut site.folder(folder, true, control)?)?;
        Ok(manifest.left_out)
    };
    let within = |what: String| move |fault: Refusal| Refusal::new(&fault.code, format!("{what}: {fault}"));
    site.as_task(|| {
        // An input or a saved checkpoint takes the place of the snapshot's folder, so that no stale file is among them.
        let replaced = RefCell::new(BTreeSet::new());
        let is_wanted = |entry: &Entry| {
            let input = input_folders.iter().find(|folder| entry.path.0.starts_with(folder));
            replaced.borrow_mut().extend(input.filter(|_| entry.size.is_some()));
            input.is_none() && saved.is_none_or(|(folder, _)| !entry.path.0.starts_with(folder))
        };
        let left_out = wanted.snapshot.map(|tree| unpack(tree, ".", &is_wanted)).transpose()?.unwrap_or_default();
        let say = |folder| format!("the input {folder} takes the place of the upload's folder of that name");
        let mut notes = Vec::from_iter(replaced.take().into_iter().map(say));
        for (folder, tree) in &inputs {
            unpack(*tree, folder, &|_| true).map_err(within(format!("the input {folder}")))?;
        }
        let Some(folder) = &wanted.checkpoint else { return Ok(Fetched { checkpoint: None, left_out, notes }) };
        let found = tree_in(site, &store, control, folder)?;
        if let Some(tree) = checkpoint.filter(|tree| found != Some(*tree)) {
            // On shared storage, a lost attempt has left files that may be newer, or half written.
            if found.is_some() {
                notes.push(set_aside(site, control, folder, wanted.token)?);
            }
            unpack(tree, folder, &|_| true).map_err(within("the checkpoint".into()))?;
        }
        Ok(Fetched { checkpoint: checkpoint.or(found), left_out, notes })
    })
}

/// Makes the folder if it is missing. Gives `None` if it has no file.
fn tree_in(site: &Site, store: &Store, control: &Arc<Control>, path: &str) -> Result<Option<Digest>, Refusal> {
    let mut folder = site.folder(path, true, control)?;
    let listing = Listing::of_all(&mut folder)?;
    let read = || {
        Upload::prepare(store, &mut folder, &listing, &mut Remembered::default(), Reading::Forgets).map(|it| it.tree)
    };
    (listing.files() > 0).then(read).transpose()
}

/// Gives the words for the task's owner.
fn set_aside(site: &Site, control: &Arc<Control>, folder: &str, token: Token) -> Result<String, Refusal> {
    let (path, aside) = (Path::new(folder), format!("{folder}.unsaved-{token}"));
    let renamed = site.folder(".", false, control)?.rename(path, Path::new(&aside).file_name().unwrap_or_default());
    renamed.map_err(|error| site::fault(path, &error))?;
    Ok(format!("{folder} is the last checkpoint that was saved; what it held before is in {aside}"))
}
