//! Fills a task's directory. Each attempt gets copies, so nothing that it writes reaches the cache or another task.

use std::sync::Arc;

use fairq_common::Refusal;
use fairq_common::files::{Digest, Entry, Op, Reply};
use fairq_files::{Control, Unpacking};

use super::Site;

pub struct Wanted {
    pub snapshot: Option<Digest>,
    /// It has inputs, or may have a checkpoint.
    pub asks_for_plan: bool,
    pub checkpoint: Option<String>,
}

pub struct Fetched {
    pub checkpoint: Option<Digest>,
    /// What the snapshot's ignore files kept out.
    pub left_out: Vec<String>,
}

pub fn fetch(site: &Arc<Site>, control: &Arc<Control>, wanted: &Wanted) -> Result<Fetched, Refusal> {
    let store = site.store(control)?;
    let Reply { inputs, checkpoint, .. } = if wanted.asks_for_plan { store.ask(Op::Plan)? } else { Reply::default() };
    let saved = wanted.checkpoint.as_deref().zip(checkpoint);
    let unpack = |tree, folder: &str, wants: &dyn Fn(&Entry) -> bool| {
        let manifest = store.manifest(tree)?;
        Unpacking { wants, keep: None }.run(&store, tree, &manifest, &mut site.folder(folder, true)?)?;
        Ok(manifest.left_out)
    };
    let within = |what: String| move |fault: Refusal| Refusal::new(&fault.code, format!("{what}: {fault}"));
    site.as_task(|| {
        // A saved checkpoint takes the place of the one that the job started from.
        let is_wanted = |entry: &Entry| saved.is_none_or(|(folder, _)| !entry.path.0.starts_with(folder));
        let left_out = wanted.snapshot.map(|tree| unpack(tree, ".", &is_wanted)).transpose()?.unwrap_or_default();
        for (folder, tree) in &inputs {
            unpack(*tree, folder, &|_| true).map_err(within(format!("the input {folder}")))?;
        }
        if let Some((folder, tree)) = saved {
            unpack(tree, folder, &|_| true).map_err(within("the checkpoint".into()))?;
        }
        wanted.checkpoint.iter().try_for_each(|folder| site.folder(folder, true).map(drop))?;
        Ok(Fetched { checkpoint, left_out })
    })
}
