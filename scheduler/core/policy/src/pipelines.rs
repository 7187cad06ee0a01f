//! The rules for how the jobs of one submission may wait for one another, and for earlier ones.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fairq_common::spec::Submission;
use fairq_common::view::Condition;
use fairq_common::{JobId, Refusal, limits, text};
use fairq_state::ClusterState;
use fairq_state::jobs::{JobRecord, Recalled, SPOILED_RANGES};

use crate::admission::{Candidate, invalid};

/// The place in the list of each job that has a `name`, or `None` if several have it.
pub struct Names(HashMap<String, Option<usize>>);

impl Names {
    pub fn of(submission: &Submission) -> Self {
        let mut names = HashMap::new();
        if submission.jobs.iter().any(|(spec, _)| spec.dependencies().next().is_some()) {
            for (at, name) in
                submission.jobs.iter().enumerate().filter_map(|(at, (spec, _))| Some((at, spec.name.clone()?)))
            {
                names.entry(name).and_modify(|place| *place = None).or_insert(Some(at));
            }
        }
        Self(names)
    }

    pub fn find(&self, name: &str) -> Result<usize, Refusal> {
        let cause = match self.0.get(name) {
            Some(Some(at)) => return Ok(*at),
            Some(None) => "and several jobs of this list have that name".into(),
            None => {
                let hint = text::suggestion(name, self.0.keys().map(String::as_str)).unwrap_or_default();
                format!("and no job of this list has that name{hint}")
            }
        };
        Err(invalid("after", format!("after names {name:?}, {cause}")))
    }
}

/// The first and the last of the new jobs, if one of them waits for another.
pub fn span(candidates: &[Candidate]) -> Option<[JobId; 2]> {
    let mut new = candidates.iter().filter(|candidate| candidate.spec.is_some()).map(|candidate| candidate.id);
    let (first, last) = new.next().zip(new.next_back())?;
    candidates.iter().any(|candidate| candidate.after.range(first..).next().is_some()).then_some([first, last])
}

/// `each` joins arrays with the same indices, and only so many.
pub fn check_pairs(
    state: &ClusterState,
    recalled: &Recalled,
    candidates: &[Candidate],
) -> Result<(), (usize, Refusal)> {
    let mut links: BTreeMap<JobId, Vec<JobId>> = BTreeMap::new();
    let pairs = || {
        candidates.iter().enumerate().flat_map(|(at, candidate)| {
            candidate
                .after
                .iter()
                .filter(|(_, on)| **on == Condition::Each)
                .map(move |(other, _)| (at, candidate.id, *other))
        })
    };
    if pairs().next().is_none() {
        return Ok(());
    }
    let new = candidates.iter().filter_map(|it| Some((it.id, JobRecord::numbering_of(it.spec.as_ref()?))));
    let new: BTreeMap<JobId, Option<String>> = new.collect();
    for (at, id, other) in pairs() {
        let earlier = recalled.record(&state.jobs, other);
        let name = if earlier.is_some() { format!("job {other}") } else { "the other job".into() };
        let cause = match (&new[&id], earlier.map_or_else(|| &new[&other], |record| &record.numbering)) {
            (None, _) => "this job is not an array with an end".into(),
            (_, None) => format!("{name} is not an array with an end"),
            (own, theirs) if own != theirs => format!("{name} has other indices; give both the same array"),
            _ if earlier.is_some_and(|record| record.unsuccessful().is_none()) => {
                format!("{name} has already failed in over {SPOILED_RANGES} separate places; retry it first")
            }
            _ => {
                links.entry(id).or_default().push(other);
                links.entry(other).or_default().push(id);
                continue;
            }
        };
        return Err((at, invalid("after", format!("after has on: each, but {cause}"))));
    }
    let mut seen = BTreeSet::new();
    for (at, id, _) in pairs() {
        let (before, mut unread) = (seen.len(), vec![id]);
        while let Some(next) = unread.pop() {
            if seen.insert(next) {
                unread
                    .extend(links.get(&next).into_iter().flatten().copied().chain(state.jobs.paired_dependents(next)));
                unread.extend(state.jobs.get(next).into_iter().flat_map(|job| job.record.paired()));
            }
            if seen.len() - before > limits::PAIRED_JOBS {
                let message = format!("after would join over {} jobs to one another by each", limits::PAIRED_JOBS);
                return Err((at, invalid("after", message)));
            }
        }
    }
    Ok(())
}

/// Older jobs can't wait for these, so a cycle lies wholly within the list.
pub fn check_cycles(candidates: &[Candidate]) -> Result<(), Refusal> {
    let waiting: BTreeMap<JobId, &Candidate> = candidates
        .iter()
        .filter(|candidate| !candidate.after.is_empty())
        .map(|candidate| (candidate.id, candidate))
        .collect();
    let mut cleared = BTreeSet::new();
    for start in waiting.values() {
        let mut path = vec![(start.id, start.after.keys())];
        let mut on_path = BTreeSet::from([start.id]);
        while let Some((id, rest)) = path.last_mut() {
            match rest.find(|next| waiting.contains_key(next) && !cleared.contains(*next)) {
                Some(next) if on_path.insert(*next) => path.push((*next, waiting[next].after.keys())),
                Some(next) => {
                    let cycle = path.iter().map(|(id, _)| *id).skip_while(|id| id != next).chain([*next]);
                    let key = |id| {
                        waiting[&id]
                            .spec
                            .as_ref()
                            .and_then(|spec| spec.name.as_deref().or(spec.key.as_deref()))
                            .unwrap_or_default()
                    };
                    let names: Vec<String> = cycle.map(|id| format!("{:?}", key(id))).collect();
                    return Err(invalid(
                        "after",
                        format!("after makes a cycle: {}", text::shorten(&names.join(" after "), 1000)),
                    ));
                }
                None => {
                    cleared.insert(*id);
                    on_path.remove(id);
                    path.pop();
                }
            }
        }
    }
    Ok(())
}
