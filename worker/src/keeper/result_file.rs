//! A command's result: the JSON that it left in `FAIRQ_RESULT_FILE`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use fairq_common::protocol::{End, Outcome};
use fairq_common::reason::Code;
use fairq_common::{Json, Reason, limits, text, units};

use super::Keeper;
use super::drivers::{check_size, too_large};
use super::standby::Blocker;

/// Leaves room for the indentation that a result of the largest size may be written with.
const FILE_BYTES: u64 = 8 * limits::RESULT_BYTES as u64;

impl Keeper {
    /// Call it when the task's processes are gone. A task whose result can't be taken has not succeeded.
    pub(super) fn take_result(&mut self, path: &Path, outcome: &mut Outcome) {
        let bytes = self.main.blocking(Blocker::Lookup("its result"), || self.workspace.as_task(|| take(path)));
        let result = match bytes {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            Err(error) => Err(invalid(&format!("can't be read: {error}"))),
            Ok(bytes) => parse(&bytes),
        };
        match result {
            Ok(result) => outcome.result = result,
            Err(reason) if outcome.end == End::Succeeded => outcome.end = End::Failed(reason),
            Err(_) => {}
        }
    }
}

/// A link is not followed, since a container could aim one at a file of the host.
fn take(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) =
        (File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?, Vec::new());
    let _ = fs::remove_file(path);
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    file.take(FILE_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
}

fn parse(bytes: &[u8]) -> Result<Option<Json>, Reason> {
    if bytes.len() as u64 > FILE_BYTES {
        return Err(too_large(&format!("over {}", units::size(FILE_BYTES))));
    }
    let text = text::decode(bytes).map_err(|cause| invalid(&format!("is not text: {cause}")))?;
    if text.trim().is_empty() {
        return Ok(None);
    }
    let raw = serde_json::from_str(&text).map_err(|error| {
        let has_no_number = text.contains("NaN") || text.contains("Infinity");
        let hint = if has_no_number { "; JSON has no NaN or Infinity, so write null" } else { "" };
        invalid(&format!("is not one JSON value ({error}){hint}; it holds: {}", text::shorten(text.trim(), 1500)))
    })?;
    let result = Json::checked(raw).map_err(|cause| invalid(&cause))?;
    check_size(&result).map(|()| Some(result))
}

fn invalid(cause: &str) -> Reason {
    Reason::new(Code::ResultInvalid, format!("FAIRQ_RESULT_FILE {cause}"))
}
