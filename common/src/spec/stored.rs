//! How a spec is stored, and how it is told from another under the same `key`.
//!
//! A gang is stored as `{"packed": spec, "parts": […]}`, with what its members share in the
//! [parts](crate::shared::parts). Any other job is stored plainly, as release 1 stored every job.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;
use twox_hash::XxHash3_128;

use super::types::{JobSpec, TaskSpec, Tasks};
use super::variables;
use crate::shared::parts;
use crate::{json, text};

const PACKED: &str = r#"{"packed":"#;
/// Release 1's fingerprints have no mark.
const FINGERPRINT_MARK: char = '+';
/// Redis takes no longer value, so release 1 stored no longer spec.
const LONGEST_PLAIN_SPEC: usize = 512 << 20;

impl JobSpec {
    /// What to keep with the job's `key`. Compare it by [`Self::has_fingerprint`].
    pub fn fingerprint(&self) -> String {
        format!("{FINGERPRINT_MARK}{}", text::fingerprint(&json::to_bytes(self)))
    }

    /// Whether this is a repeat of the job that had the fingerprint `stored`, in this release or in
    /// release 1. Only a key of release 1 makes a gang's members be written out, and then to a hasher.
    pub fn has_fingerprint(&self, stored: &str) -> bool {
        if stored.starts_with(FINGERPRINT_MARK) {
            return self.fingerprint() == stored;
        }
        if self.members().iter().map(|member| member.task.weight()).sum::<usize>() > LONGEST_PLAIN_SPEC {
            return false;
        }
        self.hashes_as(stored) || self.as_release_1_sent_it().hashes_as(stored)
    }

    /// The CLI of release 1 took less from the submitter's shell.
    fn as_release_1_sent_it(&self) -> Self {
        let mut job = self.clone();
        job.change_tasks(|task| {
            let later = task.env.keys().filter(|name| variables::is_usual_since_release_1(name));
            task.env = task.env.with(later.map(|name| (name.clone(), None)));
            (task.umask, task.stack_size, task.script_path, task.needs) = Default::default();
        });
        job
    }

    fn hashes_as(&self, stored: &str) -> bool {
        let mut hasher = io::BufWriter::new(Hasher(XxHash3_128::new()));
        let written = serde_json::to_writer(&mut hasher, &Plain(self));
        written.is_ok() && hasher.into_inner().is_ok_and(|hasher| format!("{:032x}", hasher.0.finish_128()) == stored)
    }

    /// Release 1 stored a copy of the job's task fields with each member.
    fn share_again(mut self) -> Self {
        if let Tasks::Gang(members) = &mut self.tasks {
            for member in members {
                share(Arc::make_mut(&mut member.task), &self.task);
            }
        }
        self
    }
}

fn share(member: &mut TaskSpec, job: &TaskSpec) {
    fn take_if_equal<T: Clone + PartialEq>(own: &mut T, inherited: &T) {
        if own == inherited {
            *own = inherited.clone();
        }
    }
    take_if_equal(&mut member.program, &job.program);
    take_if_equal(&mut member.image, &job.image);
    take_if_equal(&mut member.cwd, &job.cwd);
    take_if_equal(&mut member.demand.hosts, &job.demand.hosts);
    member.env = member.env.as_changes_to(&job.env);
    member.demand.labels = member.demand.labels.as_changes_to(&job.demand.labels);
    member.demand.resources = member.demand.resources.as_changes_to(&job.demand.resources);
}

/// The derived form of a spec.
struct Plain<T>(T);

impl Serialize for Plain<&JobSpec> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        JobSpec::serialize(self.0, serializer)
    }
}

impl<'de> Deserialize<'de> for Plain<JobSpec> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        JobSpec::deserialize(deserializer).map(Self)
    }
}

impl Serialize for JobSpec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.members().is_empty() {
            return Plain(self).serialize(serializer);
        }
        let (mut out, mut parts) = (Vec::from(PACKED), parts::Writer::default());
        parts.write(&mut out, &Plain(self));
        parts::append(&mut out, &parts.finish());
        out.push(b'}');
        serde_json::from_slice::<&RawValue>(&out).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for JobSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Packed<'a> {
            #[serde(borrow)]
            packed: &'a RawValue,
            parts: Vec<Box<RawValue>>,
        }

        let stored = Box::<RawValue>::deserialize(deserializer)?;
        let spec = if stored.get().starts_with(PACKED) {
            serde_json::from_str(stored.get())
                .and_then(|Packed { packed, parts }| parts::Reader::new(parts).read(packed))
                .map(|Plain(spec)| spec)
        } else {
            serde_json::from_str(stored.get()).map(|Plain::<Self>(spec)| spec.share_again())
        };
        spec.map_err(de::Error::custom)
    }
}

struct Hasher(XxHash3_128);

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
