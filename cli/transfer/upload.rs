//! `--upload`.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow};
use fairq_common::api::{answer, op};
use fairq_common::files::Digest;
use fairq_common::{Error, Refusal, endpoint, text, units};
use fairq_files::{CHANGED, Folder, Listing, Reading, Remembered, Store, Upload, quoted, snapshot};

use crate::output::note;
use crate::session::Session;

const TRIES: usize = 5;
const REMEDY: &str = "name what the job doesn't need in .fairqignore";

/// Stores a snapshot of a folder, whose path is canonical. A dry run only checks it.
pub async fn upload(session: &Session<'_>, root: &Path, user: Option<String>, is_dry_run: bool) -> Result<Digest> {
    let limits = session.call_patiently(&op::Store { user }).await.map_err(|error| match error {
        Error::Refused(refusal) if refusal.code == "unknown_op" => {
            anyhow!("the leading scheduler is too old for --upload")
        }
        error => error.into(),
    })?;
    let (own_root, user) = (root.to_owned(), limits.user.clone());
    let sent = super::with_store(session, &user, "sent", move |store, control| {
        let memory =
            endpoint::state_dir().join("uploads").join(Digest::of(own_root.as_os_str().as_bytes()).to_string());
        let mut remembered = Remembered::read(&memory);
        let mut send = || send(store, &own_root, &limits, &mut remembered, is_dry_run);
        let settled =
            (1..TRIES).map(|_| send()).find(|sent| !matches!(sent, Err(Refusal { code, .. }) if code == CHANGED));
        let (tree, listing) = settled.unwrap_or_else(send).map_err(|fault| match fault.code.as_str() {
            CHANGED => Refusal::new("file_error", format!("{fault}, {TRIES} times over; {REMEDY}")),
            _ => fault,
        })?;
        remembered.write(&memory);
        Ok((tree, listing, control.moved.load(Ordering::Relaxed)))
    });
    let (tree, listing, moved) = sent.await.with_context(|| format!("can't upload {}", root.display()))?;
    let whole = format!("{} of {}", text::count(listing.files(), "file"), units::size(listing.bytes()));
    note(match (is_dry_run, moved) {
        (true, _) => format!("it would upload {whole}"),
        (false, 0) => format!("uploaded {whole}, which the cluster had already"),
        (false, moved) => format!("uploaded {whole}, and sent {} for that", units::size(moved)),
    });
    note_differences(&listing, root);
    Ok(tree)
}

fn send(
    store: &Store,
    root: &Path,
    limits: &answer::Store,
    remembered: &mut Remembered,
    is_dry_run: bool,
) -> Result<(Digest, Listing), Refusal> {
    let advise = |fault: Refusal| Refusal::new(&fault.code, format!("{fault}; {REMEDY}"));
    let mut folder = Folder::open(root).map_err(|error| Refusal::new("file_error", error.to_string()))?;
    let listing =
        snapshot(&mut folder, root).map_err(|fault| if fault.code == "too_large" { advise(fault) } else { fault })?;
    listing.faults.first().map_or(Ok(()), |fault| Err(advise(fault.clone())))?;
    let with_largest = |fault: Refusal| {
        advise(Refusal::new(&fault.code, format!("{fault}\nthe largest paths are {}", listing.largest())))
    };
    let (most, name) = (limits.max_upload, "max_upload").min((limits.quota, "your files_quota"));
    if listing.bytes() > most {
        let [size, most] = [listing.bytes(), most].map(units::size);
        return Err(with_largest(Refusal::new("too_large", format!("it holds {size}, and {name} is {most}"))));
    } else if is_dry_run {
        return Ok((Digest::default(), listing));
    }
    let upload = Upload::prepare(store, &mut folder, &listing, remembered, Reading::Sends);
    let sent = upload.and_then(|mut upload| upload.send(store).map(|()| upload.tree));
    let tree = sent.map_err(|fault| if fault.code == "store_full" { with_largest(fault) } else { fault })?;
    Ok((tree, listing))
}

/// Says what will not be in the task's copy as it is here.
fn note_differences(listing: &Listing, root: &Path) {
    let say = |paths: Vec<&PathBuf>, what: &str| {
        let more = if paths.len() > 1 { format!(" (and {} more)", paths.len() - 1) } else { String::new() };
        paths.first().into_iter().for_each(|path| note(format_args!("{}{more} {what}", quoted(path))));
    };
    say(listing.special.iter().collect(), "is not a plain file, a folder or a link, so it is left out");
    let links = || listing.entries().filter_map(|entry| Some((&entry.path.0, &entry.link.as_ref()?.0)));
    let is_broken = |path, target: &Path| target.starts_with(root) || (target.is_relative() && leads_out(path, target));
    let broken = links().filter(|(path, target)| is_broken(path, target)).map(|(path, _)| path).collect();
    say(broken, "is a link that won't lead to the same file from the task's copy");
}

/// Whether a link's target lies outside the tree, by its text.
pub(super) fn leads_out(link: &Path, target: &Path) -> bool {
    let mut steps = target.components().filter(|step| *step != Component::CurDir).peekable();
    let ups = std::iter::from_fn(|| steps.next_if_eq(&Component::ParentDir)).count();
    // A `..` after a name could be one after another link.
    ups >= link.components().count() || steps.any(|step| !matches!(step, Component::Normal(_)))
}
