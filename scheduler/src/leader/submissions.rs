//! The submissions of one turn.

use std::collections::HashMap;

use fairq_common::Refusal;
use fairq_common::spec::Submission;
use fairq_core::{Applied, Command, Sender};

use super::Leader;
use crate::answers::{self, Repeat};
use crate::broker::{Batch, Intake, Reply};

/// Bounds on one turn, which keep it short for everyone else during a flood. A single larger
/// message still goes whole.
const JOBS: usize = 256;
const BYTES: usize = 2 << 20;
/// While several clients are at work, a turn ends when one of them has had this many. Each command of theirs takes
/// several turns, so that is worth some of a flood's speed.
const JOBS_WHEN_SHARED: usize = 32;
const SHARED_FOR_MS: u64 = 1000;
/// Roughly what a job costs Redis besides its own text.
const JOB_OVERHEAD: usize = 1000;

impl Leader {
    pub(super) fn queue_submission(&mut self, intake: Intake) {
        if self.last_submitter.replace(intake.client).is_some_and(|last| last != intake.client) {
            self.keep_turns_short();
        }
        self.submissions.push(intake.client, intake);
    }

    /// Somebody is at work who may be waiting behind another's flood.
    pub(super) fn keep_turns_short(&mut self) {
        self.shared_until = self.clock.now() + SHARED_FOR_MS;
    }

    /// Takes the submissions that this turn will judge, from each client in turn. While Redis is
    /// nearly full, their senders are told so, or they wait.
    pub(super) fn next_submissions(&mut self, batch: &mut Batch) -> Vec<Intake> {
        let (mut taken, mut jobs, mut bytes) = (Vec::new(), 0, 0);
        let share = if self.clock.now() < self.shared_until { JOBS_WHEN_SHARED } else { JOBS };
        let (mut by_client, mut most) = (HashMap::<_, usize>::new(), 0);
        while jobs < JOBS && bytes < BYTES && most < share {
            let is_full = self.handle.vitals.memory().is_nearly_full();
            let query = self.cluster.query();
            let must_wait = |intake: &Intake| {
                is_full || intake.submission.as_ref().is_ok_and(|jobs| query.must_wait_for_room(jobs, &intake.sender))
            };
            let parked = self.parked.pop_front_if(|first| !must_wait(first));
            let is_new = parked.is_none();
            let Some(mut intake) = parked.or_else(|| self.submissions.pop()) else { break };
            // One that waited in the express queue would take room there from other clients.
            let can_wait = is_new && intake.sender.caller.is_none() && intake.client.is_none();
            match &intake.submission {
                Ok(_) if can_wait && (!self.parked.is_empty() || must_wait(&intake)) => {
                    self.parked.push_back(intake);
                    continue;
                }
                // A message that came back may have been admitted, so it can't be told otherwise.
                Ok(_) if is_full && !intake.message.is_redelivered => {
                    intake.submission =
                        Err(Refusal::new("busy", "Redis is nearly full, so no new job is taken; send it again later"));
                }
                Ok(submission) => {
                    let own = by_client.entry(intake.client).or_default();
                    *own += submission.jobs.len();
                    (jobs, most) = (jobs + submission.jobs.len(), most.max(*own));
                    self.handle.vitals.expect(intake.body.len() + submission.jobs.len() * JOB_OVERHEAD);
                }
                Err(_) => jobs += 1,
            }
            bytes += intake.body.len();
            taken.push(intake);
        }
        batch.acks_are_in_order = self.parked.is_empty();
        taken
    }

    /// Gives the repeated jobs that are already final, and whose end a caller wants.
    pub(super) fn admit(&mut self, submissions: Vec<Intake>, batch: &mut Batch) -> Vec<Repeat> {
        let mut repeats = Vec::new();
        for Intake { submission, sender, message, body, ack, warnings, .. } in submissions {
            let span =
                tracing::debug_span!("submission", user = user_of(&submission, &sender), job = tracing::field::Empty)
                    .entered();
            let admitted = submission
                .and_then(|submission| {
                    self.cluster.apply(Command::Submit { submission, sender: sender.clone(), message })
                })
                .map(Applied::into_admission);
            if let Ok(admission) = &admitted
                && !span.is_disabled()
            {
                span.record("job", admission.ids.first());
                for job in &admission.ids {
                    tracing::debug!(job, "accepted a job");
                }
            }
            if let Err(refusal) = &admitted
                && !(refusal.is_temporary() && sender.caller.is_some())
            {
                tracing::info!(user = sender.login, code = refusal.code, field = refusal.field, "refused a submission");
                self.cluster.apply(Command::Reject { sender: sender.clone(), error: refusal.clone(), body }).ok();
            }
            batch.acks.push(ack);
            let Some(caller) = sender.caller else { continue };
            match admitted {
                Ok(mut admission) => {
                    admission.warnings.extend(warnings);
                    repeats.extend(admission.finished.iter().map(|(job, reply)| Repeat {
                        caller: caller.clone(),
                        job: *job,
                        reply: *reply,
                    }));
                    if admission.wants_acceptance {
                        batch.replies.push((caller, Reply::Answer(answers::acceptance(&admission).into())));
                    }
                }
                Err(refusal) => batch.replies.push((caller, Reply::Answer(answers::refusal(&refusal).into()))),
            }
        }
        repeats
    }
}

/// The user that a message's first job names, or else the sender's login.
fn user_of<'a>(submission: &'a Result<Submission, Refusal>, sender: &'a Sender) -> Option<&'a str> {
    let named = submission.as_ref().ok().and_then(|submission| submission.jobs.first()?.0.user.as_deref());
    named.or(sender.login.as_deref())
}
