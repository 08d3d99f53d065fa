//! The variables that a worker would have if srun had started it, where the agent's own describe the agent.

use runyard_core::job::Env;
use runyard_core::runtime::{Bootstrap, env};
use runyard_proto::control::{Layout, Start};

const TASK_ID: &str = "SLURM_PROCID";

pub(crate) struct SlurmTasks {
    /// Those that all of the node's workers have.
    shared: Env,
    /// The role's first rank, and the node's.
    first_ranks: (u32, u32),
    /// Pyxis has made RANK and the like of the agent's variables, and no runtime hides those.
    has_torch_names: bool,
}

impl SlurmTasks {
    /// `node` is None under a user's own srun, whose tasks a `plain` job still hears of.
    pub fn new(start: &Start, node: Option<&str>) -> Option<Self> {
        let is_hidden = start.hidden.iter().any(|name| name == TASK_ID);
        // Open MPI would take them for a sign that Slurm has started its ranks.
        let is_mpi = matches!(start.bootstrap, Some(Bootstrap::Mpi | Bootstrap::Mpirun));
        let task = std::env::var(TASK_ID).ok().filter(|_| (node.is_some() || is_hidden) && !is_mpi)?;
        // What a task runner starts has no peers to wait for.
        let alone = Layout { node_rank: 0, ranks: 0..1, counts: vec![(1, 1)], hosts: node.map(String::from) };
        let (layout, first) = match start.runner_config {
            Some(_) => (&alone, start.workers.first()?.rank),
            None => (start.layout.as_ref()?, start.first_rank),
        };
        let cpus = std::env::var("SLURM_CPUS_PER_TASK").ok().and_then(|cpus| cpus.parse().ok());
        let mut shared = shared(layout, cpus);
        if let Some((all, cpus)) =
            std::env::var("SLURM_TRES_PER_TASK").ok().zip(shared.get("SLURM_CPUS_PER_TASK"))
        {
            // A worker's own srun refuses to start if the two disagree.
            let own = |part: &str| match part.get(..4) {
                Some(start @ ("cpu:" | "cpu=")) => format!("{start}{cpus}"),
                _ => part.to_owned(),
            };
            let parts = Vec::from_iter(all.split(',').map(own));
            shared.insert("SLURM_TRES_PER_TASK".into(), parts.join(","));
        }
        // Lightning takes these two names for a sign that no srun has started the program.
        let job_name = std::env::var("RUNYARD_SLURM_JOB_NAME").ok();
        let job_name = job_name.filter(|name| !["", "bash", "interactive"].contains(&name.as_str()));
        shared.extend(job_name.map(|name| ("SLURM_JOB_NAME".into(), name)));
        Some(Self {
            shared,
            first_ranks: (first, first + layout.ranks.start),
            has_torch_names: !is_hidden && std::env::var("RANK") == Ok(task),
        })
    }

    pub fn variables(&self, rank: u32) -> Env {
        let (task, local) = (rank - self.first_ranks.0, rank - self.first_ranks.1);
        let mut variables = self.shared.clone();
        variables.extend(env([(TASK_ID, &task), ("SLURM_LOCALID", &local)]));
        if self.has_torch_names {
            let tasks = &self.shared["SLURM_NTASKS"];
            variables.extend(env([("RANK", &task), ("LOCAL_RANK", &local), ("WORLD_SIZE", tasks)]));
        }
        variables
    }
}

fn shared(Layout { node_rank, ranks, counts, hosts }: &Layout, cpus: Option<usize>) -> Env {
    let nodes: u32 = counts.iter().map(|(_, nodes)| nodes).sum();
    let tasks: u32 = counts.iter().map(|(workers, nodes)| workers * nodes).sum();
    let count = |(workers, nodes): &(u32, u32)| match nodes {
        1 => workers.to_string(),
        _ => format!("{workers}(x{nodes})"),
    };
    let per_node = Vec::from_iter(counts.iter().map(count)).join(",");
    let mut variables = env([
        ("SLURM_NODEID", node_rank),
        ("SLURM_GTIDS", &Vec::from_iter(ranks.clone().map(|rank| rank.to_string())).join(",")),
        ("SLURM_NTASKS", &tasks),
        ("SLURM_NPROCS", &tasks),
        ("SLURM_STEP_NUM_TASKS", &tasks),
        ("SLURM_NTASKS_PER_NODE", &ranks.len()),
        ("SLURM_TASKS_PER_NODE", &per_node),
        ("SLURM_STEP_TASKS_PER_NODE", &per_node),
        ("SLURM_NNODES", &nodes),
        ("SLURM_STEP_NUM_NODES", &nodes),
    ]);
    variables
        .extend(cpus.map(|cpus| ("SLURM_CPUS_PER_TASK".into(), (cpus / ranks.len()).max(1).to_string())));
    if let Some(hosts) = hosts {
        // Programs take the first of any of these lists for rank 0's node.
        variables.extend(env([
            ("SLURM_STEP_NODELIST", hosts),
            ("SLURM_JOB_NODELIST", hosts),
            ("SLURM_NODELIST", hosts),
            ("SLURM_JOB_NUM_NODES", &nodes),
        ]));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_nodes_of_a_second_role_are_described_as_srun_would() {
        let layout =
            Layout { node_rank: 1, ranks: 4..8, counts: vec![(4, 2), (1, 1)], hosts: Some("c,a,b".into()) };
        let tasks =
            SlurmTasks { shared: shared(&layout, Some(9)), first_ranks: (10, 14), has_torch_names: true };
        let variables = tasks.variables(15);
        for (name, value) in [
            ("SLURM_PROCID", "5"),
            ("SLURM_LOCALID", "1"),
            ("SLURM_GTIDS", "4,5,6,7"),
            ("SLURM_TASKS_PER_NODE", "4(x2),1"),
            ("SLURM_CPUS_PER_TASK", "2"),
            ("SLURM_JOB_NODELIST", "c,a,b"),
            ("SLURM_NNODES", "3"),
            ("WORLD_SIZE", "9"),
        ] {
            assert_eq!(variables[name], value, "{name}");
        }
    }
}
