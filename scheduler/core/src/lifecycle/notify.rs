//! Notes on their way to channels. The leader sends each letter beside its loop, and says how that went.

use fairq_common::JobId;
use fairq_journal::{Journal, Notice};
use fairq_policy::notifications::{self, GATHER_MS};
use fairq_state::ClusterState;
use fairq_state::channels::Note;
use fairq_state::timers::Timer;

/// A job has just started or ended.
pub(super) fn of_job(state: &mut ClusterState, id: JobId) {
    if let Some((channel, note)) = notifications::of_job(&state.jobs[id]) {
        let channel = channel.to_owned();
        add(state, &channel, note);
    }
}

/// Call it before the fleet's changes are taken.
pub(super) fn of_fleet(state: &mut ClusterState) {
    let mut notes = Vec::new();
    for (word, note) in state.fleet.changes().iter().filter_map(notifications::of_fleet) {
        let channels = state.config.channels.iter().filter(|(_, channel)| channel.on.contains(word));
        notes.extend(channels.map(|(name, _)| (name.clone(), note.clone())));
    }
    notes.into_iter().for_each(|(channel, note)| add(state, &channel, note));
}

pub(super) fn add(state: &mut ClusterState, channel: &str, note: Note) {
    if state.config.channels.contains_key(channel) {
        let at = state.channels.add(channel, note, state.now + GATHER_MS);
        state.timers.set(at, Timer::Channels);
    }
}

/// Also forgets the channels that have left the configuration.
pub(super) fn send_due(state: &mut ClusterState, journal: &mut Journal) {
    let lines = state.channels.iter().filter(|(_, line)| !line.is_in_flight);
    for (name, due_at) in
        Vec::from_iter(lines.map(|(name, line)| (name.clone(), line.has_work().then_some(line.next_at))))
    {
        match due_at {
            _ if !state.config.channels.contains_key(&name) => state.channels.remove(&name),
            Some(at) if at > state.now => state.timers.set(at, Timer::Channels),
            Some(_) => {
                let letter = notifications::letter(&state.config, &name, state.channels.begin_sending(&name));
                journal.notify(Notice::Letter(Box::new(letter)));
            }
            None => {}
        }
    }
}

pub(super) fn note_try(state: &mut ClusterState, name: &str, error: Option<String>) {
    let Some((settings, line)) = state.config.channels.get(name).zip(state.channels.get(name)) else {
        return state.channels.remove(name);
    };
    let (gives_up, pause) = notifications::after_try(settings, line.failures, error.is_some());
    state.channels.end_sending(name, error, gives_up, state.now + pause);
    state.timers.set(state.now + pause, Timer::Channels);
}
