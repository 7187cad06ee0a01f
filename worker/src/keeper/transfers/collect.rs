//! Stores the files that `collect` names.

use std::sync::Arc;

use fairq_common::files::Kind;
use fairq_common::reason::Code;
use fairq_common::{Reason, Refusal, text};
use fairq_files::{CHANGED, Control, Patterns, Reading, Remembered, Upload, quoted};

use super::Site;

/// In a directory that others use too, a file may change although the task has ended.
const TRIES: usize = 3;

/// Gives what the task's owner should know, and why a file is missing although the others are stored.
pub fn collect(
    site: &Arc<Site>,
    control: &Arc<Control>,
    patterns: Vec<String>,
) -> Result<(Option<Reason>, Option<Refusal>), Refusal> {
    let (store, mut patterns) = (site.store(control)?, Patterns::new(patterns.into_iter())?);
    let mut send = || {
        let mut folder = site.folder(".", false, control)?;
        let listing = patterns.list(&mut folder)?;
        let upload = Upload::prepare(&store, &mut folder, &listing, &mut Remembered::default(), Reading::Sends);
        upload.and_then(|mut upload| upload.keep(&store, Kind::Collected, 0)).map_err(|fault| {
            match fault.code.as_str() {
                "store_full" => {
                    Refusal::new(&fault.code, format!("{fault}; the largest here are {}", listing.largest()))
                }
                _ => fault,
            }
        })?;
        Ok(listing)
    };
    let listing = site.as_task(|| {
        let mut tries = (1..TRIES).map(|_| send());
        tries.find(|sent| !matches!(sent, Err(Refusal { code, .. }) if code == CHANGED)).unwrap_or_else(send)
    });
    let listing = listing
        .map_err(|fault| Refusal::new(&fault.code, format!("{fault}; they are still in {}", quoted(&site.path))))?;
    let unmatched = patterns.unmatched().map(|pattern| format!("the pattern {pattern:?} of collect matched no file"));
    let special =
        listing.special.iter().map(|path| format!("{} is not a plain file, so it was not collected", quoted(path)));
    let notes = text::shorten(&Vec::from_iter(unmatched.chain(special)).join("; "), 1000);
    Ok(((!notes.is_empty()).then(|| Reason::new(Code::NotCollected, notes)), listing.faults.into_iter().next()))
}
