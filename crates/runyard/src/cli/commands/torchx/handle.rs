//! `SCHEDULER://SESSION/ID`, and the replicas that may follow it.

use std::ops::Range;
use std::str::FromStr;

use runyard_core::job::Procs;
use runyard_core::plan::RolePlan;
use runyard_core::{Invalid, Plan};

use crate::cli::Context;
use crate::{Result, Run};

#[derive(Debug, Clone)]
pub struct Handle {
    run: String,
    role: Option<String>,
    replicas: Vec<u32>,
}

impl FromStr for Handle {
    type Err = &'static str;

    /// A run's id alone will do, as will `last`.
    fn from_str(typed: &str) -> std::result::Result<Self, Self::Err> {
        const FORM: &str = "write it as SCHEDULER://SESSION/ID[/ROLE[/REPLICA,...]]";
        let path = typed
            .split_once("://")
            .map_or(Some(typed), |(_, path)| Some(path.split_once('/')?.1))
            .ok_or(FORM)?;
        let mut parts = path.splitn(3, '/').filter(|part| !part.is_empty());
        let (run, role) = (parts.next().ok_or(FORM)?.to_owned(), parts.next().map(str::to_owned));
        let replicas = parts
            .flat_map(|list| list.split_terminator(','))
            .map(|replica| replica.parse().map_err(|_| FORM));
        Ok(Self { run, role, replicas: replicas.collect::<std::result::Result<_, _>>()? })
    }
}

impl Handle {
    pub fn find(&self, context: &Context) -> Result<Run> {
        context.client()?.find(&self.run)
    }

    pub fn select<'a>(&self, plan: &'a Plan) -> Result<Vec<Replica<'a>>> {
        let mut chosen = replicas(plan)?;
        if let Some(name) = &self.role {
            chosen.retain(|replica| replica.role.name == *name);
            chosen.first().ok_or_else(|| {
                Invalid::unknown("role", name, plan.roles.iter().map(|role| role.name.as_str()))
            })?;
        }
        if let Some(number) = self.replicas.iter().find(|number| **number as usize >= chosen.len()) {
            return Err(Invalid::new(format!("there is no replica {number}"))
                .help(format!("they go from 0 to {}", chosen.len() - 1))
                .into());
        }
        chosen.retain(|replica| self.replicas.is_empty() || self.replicas.contains(&replica.number));
        Ok(chosen)
    }
}

/// TorchX's word for a node.
pub struct Replica<'a> {
    pub role: &'a RolePlan,
    pub number: u32,
    pub ranks: Range<u32>,
}

pub fn replicas(plan: &Plan) -> Result<Vec<Replica<'_>>> {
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

impl Replica<'_> {
    /// What starts each line of one of its workers.
    pub fn prefix(&self, local_rank: u32) -> String {
        let worker = self.role.runtime.fixed.contains_key("LOCAL_RANK").then(|| format!("[{local_rank}]:"));
        format!("{}/{} {}", self.role.name, self.number, worker.unwrap_or_default())
    }
}
