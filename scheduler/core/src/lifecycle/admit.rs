//! Takes the submissions that the policy accepts, and keeps a note of those that it refuses.

use std::collections::HashSet;
use std::sync::Arc;

use fairq_common::json::to_bytes;
use fairq_common::spec::{self, JobSpec, Reply, Submission};
use fairq_common::{JobId, Refusal, Timestamp, view};
use fairq_journal::store::{KeyRecord, Table, key_field};
use fairq_policy::admission::{self, Candidate};
use fairq_policy::{Sender, conditions};
use fairq_state::jobs::{Job, JobRecord, RECORD_BYTES};

use super::context::Context;
use super::{cancel, pairs, waiting};
use crate::command::{Admission, Message};

const WARNINGS: usize = 10;

pub(super) fn submit(
    context: &mut Context,
    submission: Submission,
    sender: &Sender,
    message: Message,
    schedule: Option<&str>,
) -> Result<Admission, Refusal> {
    let mut admission = Admission { is_list: submission.is_list, ..Admission::default() };
    let candidates = match context.receipts.find(&message.digest).filter(|_| message.has_id && message.is_redelivered) {
        Some(ids) => ids.zip(&submission.jobs).map(|(id, (_, reply))| Candidate::repeat(id, *reply)).collect(),
        None => admission::check(&context.state, &context.recalled, submission, sender)?,
    };
    let (mut warned, mut dependents) = (HashSet::new(), Vec::new());
    for Candidate { id, spec, fingerprint, after, pipeline, reply } in candidates {
        admission.ids.push(id);
        admission.wants_acceptance |= reply != Reply::Finished;
        if let Some(spec) = spec {
            let mut record =
                JobRecord { pipeline, schedule: schedule.map(Into::into), ..JobRecord::new(&spec, context.state.now) };
            if !after.is_empty() {
                dependents.push((id, conditions::enter(&mut record, &after, &context.state, &context.recalled)));
            }
            admit(context, id, spec, fingerprint, record);
            if sender.caller.is_some() && admission.warnings.len() < WARNINGS {
                admission.warnings.extend(context.query().warning(&context.state.jobs[id], &mut warned));
            }
        } else {
            admission.duplicates.push(id);
        }
        match sender.caller.as_ref().filter(|_| reply != Reply::Accepted) {
            Some(caller) if context.state.jobs.get(id).is_some() => waiting::subscribe(context, id, caller, reply),
            Some(_) => admission.finished.push((id, reply)),
            None => {}
        }
    }
    for (id, doom) in dependents {
        let untried = context.state.jobs[id].record.fresh.clone();
        pairs::gate(&mut context.state, &context.recalled, id, untried);
        doom.into_iter().for_each(|reason| cancel::job(context, id, reason));
    }
    if message.has_id && admission.duplicates.len() < admission.ids.len() {
        context.receipts.keep(message.digest, &admission.ids, &mut context.journal);
    }
    Ok(admission)
}

pub(super) fn reject(context: &mut Context, sender: Sender, error: Refusal, body: &[u8]) {
    let time = Timestamp(context.state.now);
    context.journal.keep_rejected(&view::Rejected {
        time,
        user: sender.known_as(context.state.config.require_identity.0).map(Into::into),
        error,
        size: body.len() as u64,
        body: spec::redacted(body),
    });
}

fn admit(context: &mut Context, id: JobId, spec: JobSpec, fingerprint: Option<String>, record: JobRecord) {
    let Context { state, journal, recalled, .. } = context;
    let stored_spec = to_bytes(&spec);
    let (is_verified, own_bytes) = (state.config.require_identity.0, stored_spec.len() as u64 + RECORD_BYTES);
    let record = JobRecord { is_verified, own_bytes, ..record };
    journal.commit().put(Table::Specs, id.to_string(), stored_spec);
    if let Some((key, fingerprint)) = spec.key.as_ref().zip(fingerprint) {
        let (field, key_record) = (key_field(&record.user, key), KeyRecord { job: id, fingerprint });
        journal.commit().put(Table::Keys, field.clone(), to_bytes(&key_record));
        recalled.keys.insert(field, key_record);
    }
    state.jobs.admit(Job::stored(id, Arc::new(spec), record));
    waiting::welcome(state, id);
    journal.announce_arrival("job.submitted", &state.jobs[id]);
}
