//! A run's workers, grouped as TorchX names them.

use std::ops::Range;

use runyard_compat::torchx::AppHandle;
use runyard_core::job::Procs;
use runyard_core::plan::RolePlan;
use runyard_core::{Invalid, Plan};

use crate::Result;

/// TorchX's word for a node.
pub struct Replica<'a> {
    pub role: &'a RolePlan,
    pub number: u32,
    pub ranks: Range<u32>,
}

pub fn of(plan: &Plan) -> Result<Vec<Replica<'_>>> {
    let (mut all, mut first) = (Vec::new(), 0);
    for role in &plan.roles {
        // Only the last role's ranks can be told without knowing the nodes, and then only as one replica's.
        let (nodes, procs) = match role.workers_per_node() {
            Procs::Count(procs) => (role.working_nodes(), procs),
            _ if Some(role) == plan.roles.last() => (1, runyard_core::limits::WORKERS),
            _ => {
                return Err(Invalid::new(format!(
                    "the workers of {} are not counted until it runs",
                    role.name
                ))
                .help("use `runyard logs` and `runyard status`")
                .into());
            }
        };
        all.extend((0..nodes).map(|number| Replica {
            role,
            number,
            ranks: first + number * procs..first + (number + 1) * procs,
        }));
        first += nodes * procs;
    }
    Ok(all)
}

pub fn select<'a>(handle: &AppHandle, plan: &'a Plan) -> Result<Vec<Replica<'a>>> {
    let mut chosen = of(plan)?;
    if let Some(name) = &handle.role {
        chosen.retain(|replica| replica.role.name == *name);
        chosen.first().ok_or_else(|| {
            Invalid::unknown("role", name, plan.roles.iter().map(|role| role.name.as_str()))
        })?;
    }
    if let Some(number) = handle.replicas.iter().find(|number| **number as usize >= chosen.len()) {
        return Err(Invalid::new(format!("there is no replica {number}"))
            .help(format!("they go from 0 to {}", chosen.len() - 1))
            .into());
    }
    chosen.retain(|replica| handle.replicas.is_empty() || handle.replicas.contains(&replica.number));
    Ok(chosen)
}

impl Replica<'_> {
    /// What starts each line of one of its workers.
    pub fn prefix(&self, local_rank: u32) -> String {
        let worker = self.role.runtime.fixed.contains_key("LOCAL_RANK").then(|| format!("[{local_rank}]:"));
        format!("{}/{} {}", self.role.name, self.number, worker.unwrap_or_default())
    }
}
