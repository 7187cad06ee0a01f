//! Schedules, channels and secrets.

use fairq_common::api::answer::SecretInfo;
use fairq_common::files::Digest;
use fairq_common::{Timestamp, view};
use fairq_state::stored::key_field;

use crate::Query;

impl Query<'_> {
    pub fn schedule(&self, user: &str, name: &str) -> Option<view::Schedule> {
        self.state.schedules.get(&key_field(user, name)).map(|schedule| schedule.record.view())
    }

    /// Those whose user and name, joined by a line break, come after `after`.
    pub fn schedules(&self, user: Option<&str>, after: &str) -> impl Iterator<Item = view::Schedule> {
        self.state.schedules.list(user, after).map(|(_, schedule)| schedule.record.view())
    }

    /// The snapshots that a user's schedules name.
    pub fn scheduled_snapshots(&self, user: &str) -> Vec<Digest> {
        let schedules = self.state.schedules.list(Some(user), "");
        schedules.flat_map(|(_, schedule)| schedule.record.snapshots.iter().copied()).collect()
    }

    pub fn secrets(&self, user: &str) -> Vec<SecretInfo> {
        self.state
            .secrets
            .of(user)
            .map(|it| SecretInfo { name: it.name.clone(), set_at: Timestamp(it.set_at) })
            .collect()
    }

    pub fn channels(&self) -> Vec<view::Channel> {
        let view = |(name, settings): (&String, &fairq_common::config::Channel)| {
            let mut shown = view::Channel::default();
            (shown.name, shown.kind) =
                (name.clone(), if settings.webhook.is_some() { "webhook" } else { "mail" }.into());
            if let Some(line) = self.state.channels.get(name) {
                shown.waiting = line.waiting.count + line.sending.as_ref().map_or(0, |digest| digest.count);
                (shown.sent, shown.dropped, shown.error) = (line.sent, line.dropped, line.error.clone());
            }
            shown
        };
        self.config().channels.iter().map(view).collect()
    }
}
