//! Saves a task's checkpoint. A new one counts only once all of it is stored, so the last whole one stands until then.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use fairq_common::Refusal;
use fairq_common::files::{Digest, Kind};
use fairq_common::protocol::End;
use fairq_files::{CHANGED, Control, Listing, Reading, Remembered, Upload, quoted};

use super::{Site, Writers};
use crate::clock::{self, ms};

/// The code of the error for a checkpoint that may be half written.
pub const DOUBTFUL: &str = "doubtful";
const STOP_CHECK: Duration = ms(20);
/// How soon a checkpoint that is being written is looked at again, at first and at the latest.
const FIRST_PAUSE: Duration = ms(30);
const LONGEST_PAUSE: Duration = ms(5000);
/// The owner is told when it has been unfit to save for this long, and for a whole period.
const NOTABLE_WAIT: Duration = ms(5000);

pub struct Checkpoint {
    site: Arc<Site>,
    folder: String,
    pub every: Option<Duration>,
    is_in_gang: bool,
    pub writers: Arc<Writers>,
    saved: Mutex<Saved>,
}

#[derive(Clone, Copy)]
enum Moment {
    Running,
    End { exit_code: Option<i32> },
}

#[derive(Default)]
struct Saved {
    /// The one that was last saved, or that the attempt began with. A member must not make that its own.
    tree: Option<Digest>,
    /// How the folder looked then, if this attempt saved it.
    listing: Option<Listing>,
    serial: u64,
}

impl Checkpoint {
    pub fn new(
        site: Arc<Site>,
        folder: String,
        first: Option<Digest>,
        every: Option<Duration>,
        is_in_gang: bool,
    ) -> Self {
        let writers = Arc::new(Writers::new(site.path.join(&folder), site.is_in_container));
        Self { site, folder, every, is_in_gang, writers, saved: Mutex::new(Saved { tree: first, ..Saved::default() }) }
    }

    /// A member that has succeeded runs again if its gang does.
    pub fn is_wanted_after(&self, end: &End) -> bool {
        *end != End::Succeeded || self.is_in_gang
    }

    pub fn save_at_end(&self, control: &Arc<Control>, exit_code: Option<i32>) -> Result<(), Refusal> {
        self.save(control, Moment::End { exit_code })
    }

    /// Ends only when it is stopped.
    pub fn save_periodically(&self, control: &Arc<Control>, notes: &mpsc::Sender<String>) -> Result<(), Refusal> {
        let (every, mut said) = (self.every.unwrap_or(Duration::MAX), None);
        loop {
            pause(control, every)?;
            let (due_at, mut wait) = (clock::now(), FIRST_PAUSE);
            let fault = loop {
                match self.save(control, Moment::Running) {
                    Err(fault) if fault.code == CHANGED && clock::now() < due_at + every.max(NOTABLE_WAIT) => {
                        pause(control, wait)?
                    }
                    saved => break saved.err(),
                }
                wait = (wait * 3 / 2).min(LONGEST_PAUSE);
            };
            control.check()?;
            if let Some(fault) = fault.as_ref().filter(|fault| said.as_ref() != Some(&fault.code)) {
                let _ = notes.send(format!("the checkpoint is not being saved: {fault}"));
            }
            said = fault.map(|fault| fault.code);
        }
    }

    /// While the task runs, the folder is copied first. The copy counts only if nothing was open for writing
    /// and nothing changed meanwhile.
    fn save(&self, control: &Arc<Control>, moment: Moment) -> Result<(), Refusal> {
        let is_running = matches!(moment, Moment::Running);
        let (site, mut saved) = (&self.site, self.saved.lock().unwrap_or_else(PoisonError::into_inner));
        let mut folder = match site.as_task(|| site.folder(&self.folder, false, control)) {
            Err(fault) if fault.code == "not_found" => return Ok(()),
            folder => folder?,
        };
        let listing = site.as_task(|| Listing::of_all(&mut folder))?;
        listing.faults.first().map_or(Ok(()), |fault| Err(fault.clone()))?;
        if listing.files() == 0 || (is_running && saved.listing.as_ref() == Some(&listing)) {
            return Ok(());
        }
        let doubt = match moment {
            Moment::End { exit_code } => self.writers.doubt(&listing, exit_code),
            Moment::Running => None,
        };
        let check_writers = || match is_running.then(|| self.writers.open_files().pop()).flatten() {
            Some(file) => Err(Refusal::new(CHANGED, format!("{} is open for writing", quoted(&file)))),
            None => Ok(()),
        };
        check_writers()?;
        let (store, reading) =
            (site.store(control)?, if is_running { Reading::Copies(site.spare_file()?) } else { Reading::Forgets });
        let mut upload =
            site.as_task(|| Upload::prepare(&store, &mut folder, &listing, &mut Remembered::default(), reading))?;
        check_writers()?;
        if is_running && site.as_task(|| Listing::of_all(&mut site.folder(&self.folder, false, control)?))? != listing {
            return Err(Refusal::new(CHANGED, "its folder keeps changing"));
        }
        let tree = upload.tree;
        if saved.tree != Some(tree) {
            doubt.map_or(Ok(()), |cause| Err(Refusal::new(DOUBTFUL, cause)))?;
            // If this is stopped, either tree may stand.
            (saved.serial, saved.tree, saved.listing) = (saved.serial + 1, None, None);
            site.as_task(|| upload.keep(&store, Kind::Checkpoint, saved.serial))?;
        }
        (saved.tree, saved.listing) = (Some(tree), Some(listing));
        Ok(())
    }
}

fn pause(control: &Control, length: Duration) -> Result<(), Refusal> {
    let began_at = clock::now();
    while clock::now() - began_at < length {
        control.check()?;
        thread::sleep(STOP_CHECK.max(length / 100).min(ms(250)));
    }
    control.check()
}
