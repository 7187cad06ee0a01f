//! `place`: an outside program chooses the workers for a job of an external queue.

use fairq_common::config::Policy;
use fairq_common::reason::Code;
use fairq_common::{Refusal, text};
use fairq_state::ClusterState;
use fairq_state::backlog::Shape;
use fairq_state::fleet::WorkerId;
use fairq_state::jobs::Job;

use super::obstacles::{describe, obstacle};
use super::{Draft, Place, best_place, cap_against, gangs, shared_by};
use crate::{budgets, eligibility, membership, queues};

/// One place on each of `workers`, in the order of ranks or indices, or a refusal of them all.
pub fn places(state: &ClusterState, job: &Job, workers: &[String]) -> Result<Vec<Place>, Refusal> {
    let (id, queue, count) = (job.id, queues::named(&state.config, &job.record.queue)?, workers.len() as u64);
    let conflict = |message: String| Refusal::new("conflict", message).at("job");
    if queue.policy != Policy::External {
        return Err(conflict(format!("job {id} is in queue {}, which is not external", job.record.queue)));
    }
    let Some(listing) = state.backlog.listing(id).filter(|_| !queue.paused.0) else {
        let reason = eligibility::own_reasons(state, job).into_iter().find(|reason| !reason.is(Code::External));
        return Err(conflict(format!(
            "job {id} can't start: {}",
            reason.map_or("no task of it waits".into(), |reason| reason.message)
        )));
    };
    let room = job.parallel_room().min(job.ready_tasks());
    let [least, room] = job.spec.node_range.map_or([room; 2], |range| range.map(u64::from));
    if count > room || (job.spec.is_gang() && count < least) {
        let message = format!(
            "workers has {}, and job {id} has {} to start",
            text::count(count, "name"),
            text::count(room, "task")
        );
        return Err(Refusal::new("invalid_request", message).at("workers"));
    }
    if job.spec.is_gang() && !state.allocations.has_free_port() {
        return Err(Refusal::new("no_room", "every port for gangs is taken"));
    }
    let shape = &*state.backlog[listing.shape].shape;
    if let Some(spent) = budgets::of_user(state, listing.user).find(|budget| budget.is_spent() && shape.wants_cards()) {
        return Err(Refusal::new("no_room", spent.reason().message));
    }
    let places = match shape.most_nodes {
        Some(_) => fit(state, &shape.with_nodes(count as u32), workers)?,
        None => fit(state, shape, workers)?,
    };
    match cap_against(state, listing.user, &places) {
        Some(cap) => {
            Err(Refusal::new("no_room", format!("{} may hold {} at once", cap.owner, text::count(cap.gpus, "GPU"))))
        }
        None => Ok(places),
    }
}

fn fit(state: &ClusterState, shape: &Shape, workers: &[String]) -> Result<Vec<Place>, Refusal> {
    let no_room = |message: String| Refusal::new("no_room", message).at("workers");
    let members = shape.members.iter().flat_map(|(member, replicas)| std::iter::repeat_n(member, *replicas as usize));
    let (mut draft, mut places) = (Draft::default(), Vec::<Place>::new());
    for (name, task) in workers.iter().zip(members.chain(std::iter::repeat(shape))) {
        let id = membership::named(&state.fleet, name).map_err(|refusal| refusal.at("workers"))?;
        if shape.is_spread && places.iter().any(|place| place.worker == id) {
            return Err(Refusal::new(
                "invalid_request",
                format!("workers has {name} twice, and nodes needs a worker each"),
            )
            .at("workers"));
        }
        let reaches =
            |id| gangs::reaches(&state.fleet[id].record.offer, shape.parts().all(|part| part.needs_containers));
        let meets = |other: &Place| reaches(other.worker).any(|theirs| reaches(id).any(|own| own == theirs));
        if shape.is_gang() && !places.first().is_none_or(meets) {
            return Err(no_room(format!(
                "workers {} and {name} can't reach each other, since one is on a container's bridge",
                workers[0]
            )));
        }
        let value = |id: WorkerId| state.fleet[id].record.offer.labels.get(shape.same.as_ref()?);
        if let Some(label) =
            shape.same.as_ref().filter(|_| places.first().is_some_and(|first| value(first.worker) != value(id)))
        {
            return Err(no_room(format!("workers {} and {name} differ in the label {label}", workers[0])));
        }
        if let Some(obstacle) = obstacle(state, task, &state.fleet[id], draft.used(state, id)) {
            return Err(no_room(format!("worker {name} {}", describe(task, obstacle, 1))));
        }
        let place = best_place(state, task, &[id], &draft).expect("a task fits where nothing is in its way");
        draft.add(state, id, &place.booking);
        places.push(place);
    }
    let shared = shared_by(&places);
    match eligibility::lacking_resource(state, &shared) {
        Some((name, free)) => Err(no_room(format!("it needs {} of {name}, and {free} are free", shared[name]))),
        None => Ok(places),
    }
}
