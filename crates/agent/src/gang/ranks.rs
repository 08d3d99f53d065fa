//! Gives ranks to the nodes that joined, and says what each worker is told.

use std::net::SocketAddr;
use std::ops::Range;

use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::job::Procs;
use runyard_core::plan::RolePlan;
use runyard_core::runtime::{Position, env};
use runyard_core::state::Progress;
use runyard_core::units::Amount;
use runyard_core::{Plan, limits};
use runyard_wire::control::{Assignment, Join, NodeFacts, Start};

#[derive(Debug)]
pub(super) struct Node {
    join: Join,
    pub role: usize,
    pub ranks: Range<u32>,
}

/// Ranks follow the backend's node order, whatever the nodes' names or the order that they joined in.
#[derive(Debug)]
pub(super) struct Ranks {
    nodes: Vec<Node>,
    /// Each role's nodes.
    roles: Vec<Range<u32>>,
    node_of_rank: Vec<u32>,
}

impl Ranks {
    pub fn assign(plan: &Plan, joins: Vec<Join>) -> Result<Self, Box<Cause>> {
        let mut ranks = Self { nodes: Vec::new(), roles: Vec::new(), node_of_rank: Vec::new() };
        let mut joins = joins.into_iter();
        for (role, (role_plan, nodes)) in plan.node_ranges().enumerate() {
            for (node, join) in nodes.clone().zip(&mut joins) {
                let first = ranks.workers();
                let refusal = |message| {
                    Cause::new(CauseKind::Start, message).on(&join.node.name).exit_code(exit::BAD_INPUT)
                };
                let procs = workers_on(&join.node, role_plan).map_err(refusal)?;
                if first + procs > limits::WORKERS {
                    let message =
                        format!("these nodes would have more than the limit of {} workers", limits::WORKERS);
                    return Err(refusal(message).into());
                }
                ranks.node_of_rank.resize((first + procs) as usize, node);
                ranks.nodes.push(Node { join, role, ranks: first..first + procs });
            }
            ranks.roles.push(nodes);
        }
        Ok(ranks)
    }

    /// Names a node that has fewer CPUs than were asked for. A stale CPU binding slows a job in silence.
    pub fn shortfall(&self, plan: &Plan) -> Option<String> {
        self.nodes.iter().filter(|_| plan.placement.reserves_resources).find_map(|node| {
            let (NodeFacts { name, cpus, .. }, asked) =
                (&node.join.node, plan.roles[node.role].resources.cpus?);
            (*cpus < asked.thousandths() / 1000)
                .then(|| format!("{name} may use only {cpus} of the {asked} CPUs that were asked for"))
        })
    }

    pub fn workers(&self) -> u32 {
        self.node_of_rank.len() as u32
    }

    pub fn node(&self, node: u32) -> &Node {
        &self.nodes[node as usize]
    }

    pub fn node_names(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.join.node.name.clone()).collect()
    }

    pub fn node_name(&self, node: u32) -> &str {
        &self.node(node).join.node.name
    }

    pub fn node_of(&self, rank: u32) -> u32 {
        self.node_of_rank[rank as usize]
    }

    pub fn role_of(&self, rank: u32) -> usize {
        self.node(self.node_of(rank)).role
    }

    pub fn master_node(&self, role: usize) -> u32 {
        self.roles[role].start
    }

    pub fn master(&self, role: usize, port: u16) -> SocketAddr {
        SocketAddr::new(self.node(self.master_node(role)).join.address, port)
    }

    pub fn of_role(&self, role: usize) -> Range<u32> {
        let nodes = &self.roles[role];
        self.node(nodes.start).ranks.start..self.node(nodes.end - 1).ranks.end
    }

    /// Splits ranks, given in order, by their nodes.
    pub fn by_node<'a>(&self, ranks: &'a [u32]) -> impl Iterator<Item = (u32, &'a [u32])> {
        ranks
            .chunk_by(|a, b| self.node_of(*a) == self.node_of(*b))
            .map(|ranks| (self.node_of(ranks[0]), ranks))
    }

    /// The order to start some of one node's ranks. Their starts have been counted already.
    pub fn start(&self, plan: &Plan, progress: &Progress, number: u32, ranks: &[u32], port: u16) -> Start {
        let node = self.node(number);
        let (role, all) = (&plan.roles[node.role], self.of_role(node.role));
        let assign = |rank: &u32| {
            let attempt = progress.starts[*rank as usize] - 1;
            let mut variables = plan.runtime.variables(&Position {
                run_id: &plan.run_id,
                role: &role.name,
                rank: rank - all.start,
                world_size: all.len() as u32,
                local_rank: rank - node.ranks.start,
                local_world_size: node.ranks.len() as u32,
                node_rank: number - self.master_node(node.role),
                nodes: role.nodes,
                master_address: self.master(node.role, port).ip(),
                master_port: port,
                restarts: progress.restarts,
                max_restarts: plan.restarts,
            });
            variables.extend(env([
                ("RUNYARD_RUN_ID", &plan.run_id),
                ("RUNYARD_ROLE", &role.name),
                ("RUNYARD_RANK", rank),
                ("RUNYARD_ATTEMPT", &attempt),
                ("RUNYARD_OUTPUT_DIR", &plan.placement.output_dir),
            ]));
            Assignment {
                rank: *rank,
                attempt,
                listens_on: (*rank == all.start).then_some(port),
                env: variables,
            }
        };
        Start {
            command: role.command.clone(),
            work_dir: plan.placement.work_dir.clone(),
            defaults: plan.runtime.defaults(node.ranks.len() as u32),
            env: role.env.clone(),
            scratch_files: plan.runtime.scratch_files().iter().map(ToString::to_string).collect(),
            shared_address: (role.nodes > 1).then_some(node.join.address),
            import_paths: plan.placement.import_paths.clone(),
            setup: plan.setup.clone(),
            site: plan.site.clone(),
            alone: self.workers() == 1,
            workers: ranks.iter().map(assign).collect(),
        }
    }
}

fn workers_on(node: &NodeFacts, role: &RolePlan) -> Result<u32, String> {
    // A node may show more than the job asked for: a container sees all of its host's CPUs.
    let granted =
        |usable: u32, asked: Option<Amount>| asked.map_or(usable, |asked| usable.min(asked.rounded_up()));
    let (cpus, gpus) = (granted(node.cpus, role.resources.cpus), granted(node.gpus, role.resources.gpus));
    let procs = match role.procs {
        Procs::Count(count) => count,
        Procs::Gpu if gpus == 0 => {
            return Err(format!(
                "one worker per GPU was asked for, but {} has no usable GPU; ask for some with --gpus",
                node.name
            ));
        }
        Procs::Gpu | Procs::Auto if gpus > 0 => gpus,
        _ => cpus,
    };
    Ok(procs.clamp(1, limits::WORKERS_PER_NODE))
}
