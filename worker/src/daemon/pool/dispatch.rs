//! Which keeper gets each assignment.
//!
//! The scheduler may book an idle warm process's cards and memory for other work.
//! Such an assignment waits here until the warm process in its way is gone.

use std::time::Duration;

use fairq_common::Reason;
use fairq_common::protocol::{Assignment, Booking, End, Offer, Outcome, Report, Steer, Token, Trouble};
use fairq_common::reason::Code;

use super::{Pool, State, Waiting, running};
use crate::clock::{self, ms};
use crate::wire::{Start, ToKeeper};

/// After this, an assignment that waits for a process that won't die is handed back.
const LONGEST_WAIT: Duration = ms(30_000);

impl Pool {
    /// It starts at a later [`Pool::dispatch`].
    pub fn queue(&mut self, start: Start) {
        self.waiting.push(Waiting { start, steer: None });
    }

    pub fn steer(&mut self, steer: Steer) {
        let token = steer.token;
        if let Some((_, member)) = running(&self.members, token) {
            member.mailbox.send(ToKeeper::Steer(steer));
        } else if !steer.stop.is_empty() {
            self.stop(|run| run == token, &End::Stopped);
        } else if let Some(waiting) = self.waiting.iter_mut().find(|waiting| waiting.token() == token) {
            waiting.steer = Some(steer);
        }
    }

    /// Stops the chosen allocations. Those that have not started are handed back whole.
    pub fn stop(&mut self, is_chosen: impl Fn(Token) -> bool, end: &End) {
        for member in self.members.values().filter(|member| member.run().is_some_and(&is_chosen)) {
            member.mailbox.send(ToKeeper::Stop(end.clone()));
        }
        let dropped = self.waiting.extract_if(.., |waiting| is_chosen(waiting.token()));
        self.unstarted.extend(dropped.map(|waiting| handed_back(waiting.token())));
    }

    /// Refuses the assignments that have reached no keeper yet, but for exec tasks.
    pub fn refuse_waiting(&mut self, reason: &Reason) {
        let refused = self.waiting.extract_if(.., |waiting| waiting.start.assignment.inside.is_none());
        self.unstarted.extend(refused.map(|waiting| refusal(waiting.token(), reason.clone())));
    }

    /// The final reports of the assignments that will never start.
    pub fn take_unstarted(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.unstarted)
    }

    /// Starts what can start.
    pub fn dispatch(&mut self) {
        // Those with a warm process go first, so that no other assignment evicts it.
        let mut cold = Vec::new();
        for waiting in std::mem::take(&mut self.waiting) {
            match self.find_warm(&waiting.start.assignment) {
                Some(keeper) => self.start(keeper, waiting),
                None => cold.push(waiting),
            }
        }
        for waiting in cold {
            if self.make_room(&waiting.start.assignment.booking) {
                let keeper = self.latest_idle(|warm| warm.is_none()).unwrap_or_else(|| self.spawn());
                self.start(keeper, waiting);
            } else if clock::now() > waiting.start.received_at + LONGEST_WAIT + self.time_for_epilog() {
                let reason =
                    Reason::new(Code::Overbooked, "a function's process that holds what was booked doesn't die");
                self.unstarted.push(refusal(waiting.token(), reason));
            } else {
                self.waiting.push(waiting);
            }
        }
        self.pin();
    }

    fn find_warm(&self, assignment: &Assignment) -> Option<Token> {
        let leg = assignment.legs.first()?;
        self.latest_idle(|warm| warm.is_some_and(|shape| shape.serves(assignment, leg)))
    }

    /// Dismisses the warm processes that are in the way, oldest first. True once they are gone.
    fn make_room(&mut self, wanted: &Booking) -> bool {
        let mut warm: Vec<_> =
            self.idle().filter(|(.., warm)| warm.is_some()).map(|(id, since, _)| (since, id)).collect();
        warm.sort_unstable();
        for (_, id) in warm {
            let staying = self.members.values().filter(|member| !matches!(member.state, State::Leaving));
            let promised = self.waiting.iter().map(|waiting| &waiting.start.assignment.booking);
            let held: Vec<&Booking> = staying.map(|member| &member.booking).chain(promised).collect();
            if is_in_the_way(&self.members[&id].booking, wanted, &held, &self.offer) {
                self.dismiss(id);
            }
        }
        let held: Vec<&Booking> = self.members.values().map(|member| &member.booking).collect();
        let mut leaving = self.members.values().filter(|member| matches!(member.state, State::Leaving));
        !leaving.any(|member| is_in_the_way(&member.booking, wanted, &held, &self.offer))
    }

    fn start(&mut self, keeper: Token, Waiting { mut start, steer }: Waiting) {
        self.mark_busy(keeper, start.assignment.token, start.assignment.booking.clone(), start.assignment.inside);
        self.pin();
        let Some(member) = self.members.get_mut(&keeper) else { return };
        member.scripts = self.scripts.take_from(&mut start);
        member.mailbox.start(start, &member.scripts);
        if let Some(steer) = steer {
            member.mailbox.send(ToKeeper::Steer(steer));
        }
    }

    /// Forgets a keeper that never ran, and gives the final report of the run that it was to execute.
    pub fn fail_start(&mut self, keeper: Token, reason: Reason) -> Option<Report> {
        let token = self.members.remove(&keeper)?.run()?;
        let outcome = Outcome { end: End::Faulted(reason), ..Outcome::default() };
        Some(Report { keep: 1, outcomes: vec![outcome], ..handed_back(token) })
    }
}

fn handed_back(token: Token) -> Report {
    Report { token, revision: 1, ..Report::default() }
}

fn refusal(token: Token, reason: Reason) -> Report {
    Report { trouble: Some(Trouble::Refused(reason)), ..handed_back(token) }
}

/// Whether `holder` has some of a thing that `wanted` needs, and that `held` leaves too little of.
/// Cores don't count, since an idle process uses none.
fn is_in_the_way(holder: &Booking, wanted: &Booking, held: &[&Booking], offer: &Offer) -> bool {
    let contests = |capacity: u64, amount: &dyn Fn(&Booking) -> u64| {
        amount(holder) > 0
            && amount(wanted) > 0
            && held.iter().map(|booking| amount(booking)).sum::<u64>() + amount(wanted) > capacity
    };
    let on_card = |booking: &Booking, uuid: &str| {
        booking.cards.iter().filter(|(card, _)| card == uuid).map(|(_, bytes)| bytes).sum()
    };
    contests(offer.memory, &|booking| booking.memory.unwrap_or(0))
        || offer.cards.iter().any(|card| contests(card.memory, &|booking| on_card(booking, &card.uuid)))
        || (offer.resources.iter())
            .any(|(name, total)| contests(*total, &|booking| booking.resources.get(name).copied().unwrap_or(0)))
}
