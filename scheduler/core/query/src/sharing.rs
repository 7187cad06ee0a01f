//! Budgets, reservations, timed drains, and what is expected of the time to come.

use std::collections::BTreeMap;

use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::view::{self, Span};
use fairq_common::{JobId, Reason, Timestamp, text, units};
use fairq_policy::budgets::{self, Budget};
use fairq_policy::calendar::{self, clearing, reserving};
use fairq_policy::placement::filters;
use fairq_policy::projection;
use fairq_state::backlog::{Shape, Start};
use fairq_state::fleet::Worker;
use fairq_state::jobs::Job;
use fairq_state::reservations::{Part, Reservation};

use crate::Query;

/// The most workers, reservations or jobs that one reason or answer names.
const NAMED: usize = 5;
const SPANS_OF_A_WORKER: usize = 200;

impl<'a> Query<'a> {
    /// The budgets that bind a user. The one with the least left is first.
    pub fn budgets_of(&self, user: &str) -> Vec<view::Budget> {
        let mut all = Vec::from_iter(budgets::of_name(self.state, user).iter().map(Budget::view));
        all.sort_by(|a, b| a.gpu_hours_left.total_cmp(&b.gpu_hours_left));
        all
    }

    pub fn budget_of_group(&self, name: &str) -> Option<view::Budget> {
        let group = self.state.accounts.groups().iter().find(|group| group.name == name)?;
        budgets::of_group(self.state, group).map(|budget| budget.view())
    }

    /// By name, from the first after `after`.
    pub fn reservations(self, after: &'a str) -> impl Iterator<Item = view::Reservation> {
        let later = self.state.reservations.iter().filter(move |it| it.name.as_str() > after);
        later.map(move |reservation| self.describe_reservation(reservation))
    }

    pub fn reservation(&self, name: &str) -> Option<view::Reservation> {
        self.state.reservations.get(name).map(|reservation| self.describe_reservation(reservation))
    }

    /// The same for the admin who has just made it, and may have mistyped a name.
    pub fn new_reservation(&self, name: &str) -> Option<view::Reservation> {
        let (mut view, config) = (self.reservation(name)?, self.config());
        let is_known = |user: &&String| {
            self.state.accounts.id(user).is_some()
                || config.user_groups.contains_key(*user)
                || config.group_of(user).is_some()
        };
        let unknown = view.users.iter().filter(|user| !is_known(user)).take(NAMED);
        view.warnings.extend(unknown.map(|user| format!("{user} is no user group, and no user who has had a job")));
        Some(view)
    }

    pub fn describe_reservation(&self, reservation: &Reservation) -> view::Reservation {
        let (state, gpus) = (self.state, reserving::cards_of(self.state, reservation));
        let worker = |(name, part): (&String, &Part)| view::ReservedWorker {
            name: name.clone(),
            is_whole: *part == Part::Whole,
            gpus: self.cards_in(name, part),
        };
        let mut warnings = Vec::from_iter(
            reserving::faults(state, reservation).map(|(.., cause)| format!("it is short, since {cause}")),
        );
        warnings.dedup();
        for user in &reservation.users {
            let group = state.config.user_groups.get(user).map(|group| group.max_gpus.map(|most| most.0));
            let cap =
                group.unwrap_or_else(|| state.config.settings_of(user).max_gpus).filter(|most| *most < gpus.into());
            warnings.extend(
                cap.map(|most| format!("{user} may hold {} at once (max_gpus), here too", text::count(most, "GPU"))),
            );
        }
        warnings.truncate(NAMED);
        view::Reservation {
            name: reservation.name.clone(),
            users: reservation.users.clone(),
            from: Timestamp(reservation.from),
            until: Timestamp(reservation.until),
            is_active: reservation.from <= state.now,
            gpus,
            workers: reservation.parts.iter().map(worker).collect(),
            warnings,
        }
    }

    /// What an admin who has just drained a worker should know.
    pub fn drain_warnings(&self, name: &str) -> Vec<String> {
        let (state, Some(worker)) = (self.state, self.state.fleet.find(name)) else { return Vec::new() };
        let jobs = clearing::outlasting_drain(state, worker).into_iter().take(NAMED).map(|id| {
            format!("job {id} of {} may still run then, and the drain won't stop it", state.jobs[id].record.user)
        });
        let short =
            state.reservations.on(name).filter(|(it, _)| reserving::faults(state, it).any(|(own, ..)| own == name));
        jobs.chain(short.take(NAMED).map(|(it, _)| format!("the reservation {} is short without it", it.name)))
            .collect()
    }

    /// What holds each worker, by name from the first after `after`.
    pub fn timeline(self, after: &'a str) -> impl Iterator<Item = view::WorkerTimeline> {
        let workers = self.state.fleet.by_name().filter(move |worker| worker.record.name.as_str() > after);
        workers
            .map(move |worker| view::WorkerTimeline { worker: worker.record.name.clone(), spans: self.spans(worker) })
    }

    /// When a job's next task should start, by the estimates that were last made.
    pub(crate) fn expected_start(&self, id: JobId) -> Option<Timestamp> {
        let state = self.state;
        state.backlog.listing(id)?;
        let estimates = state.estimates.get(state.now, self.seq(), || projection::project(state));
        estimates.starts.get(&id).map(|at| Timestamp(state.now.max(*at)))
    }

    /// The same by new estimates, for a replay.
    pub fn expected_start_anew(&self, id: JobId) -> Option<Millis> {
        projection::project(self.state).starts.get(&id).copied()
    }

    /// The budgets of a job's user that are spent, or with `warns` also low.
    pub(crate) fn budget_reasons(&self, job: &Job, shape: &Shape, warns: bool) -> Vec<Reason> {
        let budgets = if shape.wants_cards() { budgets::of_name(self.state, &job.record.user) } else { Vec::new() };
        budgets.iter().filter(|it| it.is_spent() || (warns && it.alert().is_some())).map(Budget::reason).collect()
    }

    /// The reservations and timed drains without which more workers would have room for the shape, now or once they
    /// are idle.
    pub(crate) fn calendar_reasons(&self, shape: &Shape) -> Vec<Reason> {
        let state = self.state;
        if let Some(own) = calendar::own(state, &shape.stay).filter(|own| own.from > state.now) {
            let message = format!("its reservation {} begins at {}", own.name, Timestamp(own.from));
            return vec![Reason::new(Code::Reservation, message)];
        }
        let (mut reservations, mut drains, whenever) = (BTreeMap::new(), Vec::new(), shape.starting(Start::Whenever));
        for worker in state.fleet.by_name().filter(|worker| worker.is_ready()) {
            let is_kept_out = |(part, freely): (&Shape, &Shape)| {
                let fits = |shape, used| filters::fits(state, shape, worker, used);
                [&worker.used, &worker.vacant].into_iter().any(|used| fits(freely, used) && !fits(part, used))
            };
            if !shape.parts().zip(whenever.parts()).any(is_kept_out) {
                continue;
            }
            reservations.extend(calendar::in_the_way(state, shape, worker).map(|(it, _)| (&it.name, it)));
            if let Some(drain) =
                worker.record.planned_drain.as_ref().filter(|_| calendar::outlasts_drain(state, &shape.stay, worker))
            {
                let cause = drain.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
                let message = format!(
                    "{} will be drained at {}{cause}{}",
                    worker.record.name,
                    drain.at,
                    self.remedy(shape, drain.at.0)
                );
                drains.push(Reason::new(Code::Drain, message));
            }
        }
        let reserved =
            reservations.into_values().take(NAMED).map(|Reservation { name, users, from, until, .. }| {
                let (users, remedy) = (text::excerpt(&users.join(", ")), self.remedy(shape, *from));
                let message = format!(
                    "the reservation {name} keeps room for {users} from {} until {}{remedy}",
                    Timestamp(*from),
                    Timestamp(*until)
                );
                Reason::new(Code::Reservation, message)
            });
        reserved.chain(drains.into_iter().take(NAMED)).collect()
    }

    /// A reservation that the job's user could have named.
    pub(crate) fn unnamed_reservation(&self, job: &Job) -> Option<Reason> {
        let is_open = |it: &&Reservation| self.config().lists_user(&it.users, &job.record.user);
        let name =
            &self.state.reservations.iter().find(is_open).filter(|_| job.spec.to_arc().reservation.is_none())?.name;
        let message = format!("only jobs that name {name} run in it: fairq rerun {} --reservation {name}", job.id);
        Some(Reason::new(Code::Reservation, message))
    }

    fn remedy(&self, shape: &Shape, at: Millis) -> String {
        match at.saturating_sub(self.now() + shape.stay.extra_grace_ms) / 1000 {
            0..2 => String::new(),
            seconds => format!("; a time_limit under {} would end in time", units::duration(seconds * 1000)),
        }
    }

    fn cards_in(&self, worker: &str, part: &Part) -> Vec<String> {
        let offered = || self.state.fleet.find(worker).into_iter().flat_map(|worker| &worker.record.offer.cards);
        part.cards()
            .map_or_else(|| offered().map(|card| card.uuid.clone()).collect(), |cards| Vec::from_iter(cards.clone()))
    }

    fn spans(&self, worker: &Worker) -> Vec<Span> {
        let (state, record) = (self.state, &worker.record);
        let drain = |from: Timestamp, label| Span {
            kind: "drain".into(),
            from,
            label,
            gpus: self.cards_in(&record.name, &Part::Whole),
            ..Span::default()
        };
        let drain = match &record.planned_drain {
            Some(planned) => Some(drain(planned.at, planned.reason.clone())),
            None => record
                .drained
                .then(|| drain(Timestamp(state.now), record.drained_for.as_ref().map(|it| it.public().to_string()))),
        };
        let reservations = state.reservations.on(&record.name).map(|(it, part)| Span {
            kind: "reservation".into(),
            from: Timestamp(it.from),
            until: Some(Timestamp(it.until)),
            gpus: self.cards_in(&record.name, part),
            users: it.users.clone(),
            job: None,
            label: Some(it.name.clone()),
        });
        let mut held = Vec::from_iter(worker.allocations.iter().map(|token| &state.allocations[*token]));
        held.sort_by_key(|held| (held.booking.cards.is_empty(), held.assigned_at));
        let running = held.into_iter().filter(|held| held.host().is_none()).map(|held| Span {
            kind: "running".into(),
            from: Timestamp(held.began_at()),
            until: projection::end_of(state, held).map(Timestamp),
            gpus: held.booking.cards.iter().map(|(uuid, _)| uuid.clone()).collect(),
            users: vec![held.user.clone()],
            job: held.job(),
            label: None,
        });
        drain.into_iter().chain(reservations.take(SPANS_OF_A_WORKER)).chain(running.take(SPANS_OF_A_WORKER)).collect()
    }
}
