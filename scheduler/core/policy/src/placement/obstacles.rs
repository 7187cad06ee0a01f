//! What rules a worker out for a task, in words.

use fairq_common::json::to_bytes;
use fairq_common::{text, units};
use fairq_state::ClusterState;
use fairq_state::backlog::Shape;
use fairq_state::fleet::{Used, Worker};

use super::filters::{self, Misfit};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Busy(Misfit),
    /// Outsiders or faults keep the task from the cards that it needs.
    Barred,
    Unavailable,
    Never(Misfit),
}

pub fn obstacle(state: &ClusterState, shape: &Shape, worker: &Worker, used: &Used) -> Option<Obstacle> {
    let config = &state.config;
    let lack = |used: &Used| filters::lack_of_room(config, &shape.demand, worker, used);
    let never = filters::wrong_trait(config, shape, worker).or_else(|| lack(&Used::default()));
    never
        .map(Obstacle::Never)
        .or_else(|| (!worker.takes_work()).then_some(Obstacle::Unavailable))
        .or_else(|| lack(&worker.vacant).map(|_| Obstacle::Barred))
        .or_else(|| filters::clash_with_plans(state, shape, worker, &worker.vacant).map(Obstacle::Busy))
        .or_else(|| lack(used).or_else(|| filters::clash_with_plans(state, shape, worker, used)).map(Obstacle::Busy))
}

/// Like [`obstacle`], but with every lasting one, since mending only the first would not help.
pub fn obstacles(state: &ClusterState, shape: &Shape, worker: &Worker) -> Vec<Obstacle> {
    match obstacle(state, shape, worker, &worker.used) {
        Some(Obstacle::Never(_)) => {
            filters::lasting_misfits(state, shape, worker).into_iter().map(Obstacle::Never).collect()
        }
        passing => Vec::from_iter(passing),
    }
}

/// Continues a sentence that starts with `count` workers.
pub fn describe(shape: &Shape, obstacle: Obstacle, count: u64) -> String {
    let demand = &shape.demand;
    let (is, has, lacks) = if count == 1 { ("is", "has", "lacks") } else { ("are", "have", "lack") };
    let (misfit, free) = match obstacle {
        Obstacle::Unavailable => return format!("{is} draining or not answering"),
        Obstacle::Barred => {
            return format!(
                "{} beside outsiders and withdrawn cards",
                describe(shape, Obstacle::Busy(Misfit::Cards), count)
            );
        }
        Obstacle::Busy(misfit) => (misfit, " free"),
        Obstacle::Never(misfit) => (misfit, ""),
    };
    match misfit {
        Misfit::Host => format!("{is} not among its hosts ({})", text::excerpt(&demand.hosts.join(", "))),
        Misfit::QueueHost => format!("{is} not among the hosts of queue {}", shape.queue),
        Misfit::Labels => {
            let labels: Vec<String> = demand.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            format!("{lacks} the labels {}", text::excerpt(&labels.join(", ")))
        }
        Misfit::Same => format!("{lacks} the label {}", shape.same.as_deref().unwrap_or_default()),
        Misfit::OwnReservation => format!("{is} not in its reservation now"),
        Misfit::Drain => "will be drained before it would have to end".into(),
        Misfit::Reserved if shape.stay.reservation.is_some() => format!("{has} too little free in its reservation"),
        Misfit::Reserved => format!("{has} too little free beside what is reserved"),
        Misfit::Function => format!("{lacks} the function {}", shape.function.as_deref().unwrap_or_default()),
        Misfit::Containers => format!("{has} containers turned off"),
        Misfit::Capabilities => {
            let needs = String::from_utf8_lossy(&to_bytes(&shape.needs)).into_owned();
            format!("{is} of a release or a set-up without one of the capabilities {}", text::excerpt(&needs))
        }
        Misfit::Cards => {
            let model = demand.gpu_model.as_ref().map(|model| format!("{model} ")).unwrap_or_default();
            let cards = match demand.gpus {
                1 => format!("no {model}GPU"),
                gpus => format!("fewer than {gpus} {model}GPUs"),
            };
            let memory = demand.gpu_memory.map(|bytes| format!(" with {}", units::size(bytes))).unwrap_or_default();
            format!("{has} {cards}{memory}{free}")
        }
        Misfit::Cores if demand.cpus() == units::CORE => format!("{has} no core{free}"),
        Misfit::Cores => format!("{has} fewer than {} cores{free}", units::cores(demand.cpus())),
        Misfit::Memory => format!("{has} less than {} of memory{free}", units::size(demand.memory.unwrap_or(0))),
        Misfit::Resource(at) => {
            let wanted = demand.resources.iter().nth(at).map(|(name, amount)| format!("{amount} of {name}"));
            format!("{has} less than {}{free}", wanted.unwrap_or_default())
        }
    }
}
