//! What `update` and `retry` have changed of a job's demand. It is kept in the record, so the stored spec, which
//! may be large, is never written again.

use fairq_common::json::is_default;
use fairq_common::request::Update;
use fairq_common::spec::{Demand, JobSpec};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resize {
    cpus: Option<u64>,
    memory: Option<u64>,
    /// What the spec says of cards no longer holds.
    #[serde(skip_serializing_if = "is_default")]
    drops_cards: bool,
    gpus: Option<u32>,
    gpu_memory: Option<u64>,
    gpu_model: Option<String>,
}

impl Resize {
    #[must_use]
    pub fn with(self, update: &Update) -> Self {
        let (cpus, memory) = (update.cpus.or(self.cpus), update.memory.or(self.memory));
        if update.gpus == Some(0) {
            return Self { cpus, memory, drops_cards: true, ..Self::default() };
        }
        let (gpus, gpu_memory) = (update.gpus.or(self.gpus), update.gpu_memory.or(self.gpu_memory));
        Self { cpus, memory, gpus, gpu_memory, gpu_model: update.gpu_model.clone().or(self.gpu_model), ..self }
    }

    /// Changes every task, also of each member.
    pub(super) fn apply_to(&self, spec: &mut JobSpec) {
        spec.change_tasks(|task| self.change(&mut task.demand));
        let is_set =
            |field: &str| (field == "cpus" && self.cpus.is_some()) || (field == "memory" && self.memory.is_some());
        spec.defaulted.fields = spec.defaulted.fields.iter().filter(|field| !is_set(field)).cloned().collect();
    }

    fn change(&self, demand: &mut Demand) {
        if self.drops_cards {
            (demand.gpus, demand.gpu_memory, demand.gpu_model) = (0, None, None);
        }
        (demand.cpus, demand.memory) = (self.cpus.or(demand.cpus), self.memory.or(demand.memory));
        demand.gpu_memory = self.gpu_memory.or(demand.gpu_memory);
        demand.gpu_model = self.gpu_model.clone().or(demand.gpu_model.take());
        let implied = u32::from(demand.gpu_memory.is_some() || demand.gpu_model.is_some());
        demand.gpus = self.gpus.unwrap_or(demand.gpus).max(implied);
    }
}
