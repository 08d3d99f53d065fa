//! Gives ranks to the nodes that work, and says what each worker is told.

use std::net::SocketAddr;
use std::ops::Range;

use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::job::{Command, Env, Procs, RestartScope, Signal};
use runyard_core::plan::RolePlan;
use runyard_core::runtime::{PROBE_VARIABLE, Position, STACKS_VARIABLE, env};
use runyard_core::state::Progress;
use runyard_core::units::Amount;
use runyard_core::{Plan, limits};
use runyard_proto::bootstrap::BootstrapSpec;
use runyard_proto::control::{
    Assignment, EarlierAttempts, Guard, Join, Layout, Monitor, NodeFacts, RunnerConfig, Start, StartKind,
};

use crate::membership::Membership;

/// A node that has ranks.
#[derive(Debug, Clone)]
pub(super) struct RankedNode {
    pub node: u32,
    pub join: Join,
    pub role: usize,
    pub ranks: Range<u32>,
}

#[derive(Debug)]
struct RoleRanks {
    /// Set aside for the role, so that no other role's ranks move when it shrinks.
    room: Range<u32>,
    /// The most workers on one node.
    widest: u32,
    places: Vec<RankedNode>,
    /// As in a [`Layout`].
    counts: Vec<(u32, u32)>,
    hosts: Option<String>,
}

/// Ranks follow the backend's node order, whatever the nodes' names or the order that they joined in.
#[derive(Debug)]
pub(super) struct Ranks {
    roles: Vec<RoleRanks>,
    /// A role, and a place in it.
    by_node: Vec<Option<(usize, usize)>>,
    by_rank: Vec<(usize, usize)>,
}

impl Ranks {
    /// Sizes each role by the nodes that have joined. None has a place yet.
    pub fn new(plan: &Plan, membership: &Membership) -> Result<Self, Box<Cause>> {
        let mut ranks =
            Self { roles: Vec::new(), by_node: vec![None; plan.nodes() as usize], by_rank: Vec::new() };
        let refusal = |message| Cause::new(CauseKind::Start, message).exit_code(exit::BAD_INPUT);
        for (number, (role, nodes)) in plan.node_ranges().enumerate() {
            let mut widest = if let Procs::Count(count) = role.workers_per_node() { count } else { 1 };
            for node in nodes.filter_map(|node| membership.entry(node)).map(|entry| &entry.join.node) {
                widest =
                    widest.max(workers_on(node, role).map_err(|message| refusal(message).on(&node.name))?);
            }
            let room = ranks.room()..ranks.room() + widest * role.working_nodes();
            if room.end > limits::WORKERS {
                let message =
                    format!("these nodes would have more than the limit of {} workers", limits::WORKERS);
                return Err(refusal(message).into());
            }
            ranks.by_rank.resize(room.end as usize, (number, 0));
            ranks.roles.push(RoleRanks { room, widest, places: Vec::new(), counts: Vec::new(), hosts: None });
        }
        Ok(ranks)
    }

    /// Gives a role's ranks to these nodes, in order. The role must have no workers.
    pub fn line_up(&mut self, plan: &Plan, role: usize, nodes: &[u32], membership: &Membership) {
        let layout = &mut self.roles[role];
        layout.places.drain(..).for_each(|place| self.by_node[place.node as usize] = None);
        let mut first = layout.room.start;
        for (node, join) in nodes.iter().filter_map(|node| Some((*node, membership.join(*node)?))) {
            let procs = workers_on(&join.node, &plan.roles[role]).unwrap_or(1).min(layout.widest);
            let (at, ranks) = ((role, layout.places.len()), first..first + procs);
            first = ranks.end;
            self.by_node[node as usize] = Some(at);
            self.by_rank[ranks.start as usize..ranks.end as usize].fill(at);
            layout.places.push(RankedNode { node, join, role, ranks });
        }
        let alike = layout.places.chunk_by(|a, b| a.ranks.len() == b.ranks.len());
        layout.counts = alike.map(|nodes| (nodes[0].ranks.len() as u32, nodes.len() as u32)).collect();
        let are_all = layout.places.iter().map(|place| place.node).eq(0..plan.nodes());
        let names: Option<Vec<_>> =
            layout.places.iter().map(|place| place.join.node.slurm_name.as_deref()).collect();
        layout.hosts = names.filter(|_| !are_all).map(|names| names.join(","));
    }

    /// One more than the highest rank that there can be.
    pub fn room(&self) -> u32 {
        self.by_rank.len() as u32
    }

    pub fn room_of(&self, role: usize) -> Range<u32> {
        self.roles[role].room.clone()
    }

    pub fn places(&self, role: usize) -> &[RankedNode] {
        &self.roles[role].places
    }

    pub fn all_places(&self) -> impl Iterator<Item = &RankedNode> {
        self.roles.iter().flat_map(|layout| &layout.places)
    }

    pub fn on_node(&self, node: u32) -> Range<u32> {
        self.place(node).map(|place| place.ranks.clone()).unwrap_or_default()
    }

    pub fn place(&self, node: u32) -> Option<&RankedNode> {
        self.by_node[node as usize].map(|(role, place)| &self.roles[role].places[place])
    }

    /// For a rank that is in use.
    pub fn place_of(&self, rank: u32) -> &RankedNode {
        let (role, place) = self.by_rank[rank as usize];
        &self.roles[role].places[place]
    }

    pub fn role_of(&self, rank: u32) -> usize {
        self.by_rank[rank as usize].0
    }

    pub fn master(&self, role: usize, port: u16) -> SocketAddr {
        SocketAddr::new(self.places(role)[0].join.address, port)
    }

    pub fn of_role(&self, role: usize) -> Range<u32> {
        let RoleRanks { room, places, .. } = &self.roles[role];
        room.start..places.last().map_or(room.start, |place| place.ranks.end)
    }

    /// Splits ranks, given in order, by their nodes.
    pub fn by_node<'a>(&self, ranks: &'a [u32]) -> impl Iterator<Item = (&RankedNode, &'a [u32])> {
        ranks
            .chunk_by(|a, b| self.by_rank[*a as usize] == self.by_rank[*b as usize])
            .map(|ranks| (self.place_of(ranks[0]), ranks))
    }

    /// The order to start some of one node's ranks. Their starts have been counted already.
    pub fn start(
        &self,
        plan: &Plan,
        progress: &Progress,
        place: &RankedNode,
        ranks: &[u32],
        port: u16,
    ) -> Start {
        let (role, all) = (&plan.roles[place.role], self.of_role(place.role));
        let nodes = self.places(place.role).len() as u32;
        let runtime = &role.runtime;
        let asked = runtime.starts_processes.then(|| procs_on(&place.join.node, role).ok()).flatten();
        let procs = asked.unwrap_or(place.ranks.len() as u32);
        let assign = |rank: &u32| {
            let attempt = progress.starts[*rank as usize] - 1;
            let position = Position {
                run_id: &plan.run_id,
                output_dir: &plan.placement.output_dir,
                role: &role.name,
                rank: rank - all.start,
                world_size: all.len() as u32,
                local_rank: rank - place.ranks.start,
                procs,
                node_rank: self.by_rank[*rank as usize].1 as u32,
                nodes,
                master: self.master(place.role, port),
                first: self.all_places().next().unwrap_or(place).join.address,
                restarts: progress.restarts,
                max_restarts: plan.restarts,
            };
            let mut variables = runtime.variables(&position, &role.env);
            variables.extend(
                runtime.bootstrap.map(|bootstrap| BootstrapSpec::new(bootstrap, &position).variable()),
            );
            variables.extend(shared_variables(plan, role));
            variables.extend(env([("RUNYARD_RANK", rank), ("RUNYARD_ATTEMPT", &attempt)]));
            Assignment {
                rank: *rank,
                attempt,
                listens_on: (*rank == all.start).then_some(port),
                env: variables,
            }
        };
        let mut start = Start {
            shared_address: (nodes > 1).then_some(place.join.address),
            alone: self.room() == 1,
            has_kept: progress.kept.as_ref().is_some_and(|kept| kept.role == place.role),
            first_rank: all.start,
            layout: Some(Layout {
                node_rank: self.by_node[place.node as usize].map_or(0, |(_, place)| place as u32),
                ranks: place.ranks.start - all.start..place.ranks.end - all.start,
                counts: self.roles[place.role].counts.clone(),
                hosts: self.roles[place.role].hosts.clone(),
            }),
            movable: progress.may_lose_a_node(plan),
            numa_binding: plan.numa_binding.map(|binding| (binding, place.ranks.clone())),
            ..order(plan, role, procs, ranks.iter().map(assign).collect())
        };
        let earlier = progress.steps.as_ref().filter(|steps| steps.role == role.name);
        start.monitor.earlier = earlier.map(|steps| EarlierAttempts {
            folders: steps.folders.clone(),
            since: steps.since,
            first_step: steps.latest.counted.or(steps.latest.reported).map_or(steps.since, |series| {
                let step = std::time::Duration::try_from_secs_f64(series.seconds.unwrap_or(0.0));
                series.began.checked_add(step.unwrap_or_default()).unwrap_or(series.at)
            }),
            last_step: steps.latest.counted.or(steps.latest.reported).map_or(steps.since, |series| series.at),
            parameters: steps.latest.counted.map_or(0, |series| series.parameters),
            may_keep_nothing: steps.fruitless.seeming > 0,
            were_counted: steps.latest.counted.is_some(),
            first_reported: steps.first_reported,
            guard: self.guard(role, place, ranks),
        });
        if let Some(own) = &place.join.node.command_override {
            (start.command, start.work_dir) = (own.command.clone(), own.work_dir.clone());
        }
        start
    }

    fn guard(&self, role: &RolePlan, place: &RankedNode, ranks: &[u32]) -> Guard {
        let is_neighbour = |other: &&RankedNode| other.join.node.boot == place.join.node.boot;
        if ranks.contains(&self.of_role(place.role).start) {
            Guard::All
        } else if role.restart_scope == RestartScope::Worker {
            Guard::Nothing
        } else if self.places(place.role).iter().find(is_neighbour).is_some_and(|it| it.node == place.node) {
            Guard::OwnDisks
        } else {
            Guard::OwnWrites
        }
    }

    /// The order to run a node's health command, before the next attempt of its ranks.
    pub fn check(
        &self,
        plan: &Plan,
        progress: &Progress,
        place: &RankedNode,
        health: &Command,
        request_id: u64,
    ) -> Start {
        let (rank, env) = (place.ranks.start, shared_variables(plan, &plan.roles[place.role]));
        let workers =
            vec![Assignment { rank, attempt: progress.starts[rank as usize], listens_on: None, env }];
        Start {
            command: health.clone(),
            kind: StartKind::Check { request_id },
            bootstrap: None,
            workers,
            layout: None,
            ..self.start(plan, progress, place, &[], 0)
        }
    }

    /// The order for a node to get ready for the ranks of any node of its role.
    pub fn warm_up(&self, plan: &Plan, progress: &Progress, role: usize, spare: Join) -> Start {
        let model = RankedNode { join: spare, ..self.places(role)[0].clone() };
        Start { kind: StartKind::WarmUp, ..self.start(plan, progress, &model, &[model.ranks.start], 0) }
    }
}

/// The order to start a node's runner of tasks.
pub(super) fn start_runner(plan: &Plan, runner_config: RunnerConfig) -> Start {
    let (role, rank, attempt) = (&plan.roles[0], runner_config.node, runner_config.attempt);
    let mut variables = shared_variables(plan, role);
    variables.extend(env([("RUNYARD_RANK", &rank)]));
    let runner = Assignment { rank, attempt, listens_on: None, env: variables };
    Start { runner_config: Some(runner_config), ..order(plan, role, 1, vec![runner]) }
}

fn order(plan: &Plan, role: &RolePlan, procs: u32, workers: Vec<Assignment>) -> Start {
    let recovery = &plan.recovery;
    let probe = plan.tasks.is_none().then_some(PROBE_VARIABLE);
    let is_wanted = |name: &&str| !recovery.no_probe || ![PROBE_VARIABLE, STACKS_VARIABLE].contains(name);
    let mut variables = role.env.clone();
    if recovery.signal != Signal::Term || recovery.allocation_time.is_some() {
        variables.insert("RUNYARD_SIGNAL".into(), recovery.signal.to_string());
    }
    Start {
        command: role.command.clone(),
        work_dir: plan.placement.work_dir.clone(),
        defaults: role.runtime.defaults_for(procs),
        env: variables,
        hidden: role.runtime.hidden.clone(),
        bootstrap: role.runtime.bootstrap,
        scratch_files: role
            .runtime
            .all_scratch_files()
            .chain(probe)
            .filter(is_wanted)
            .map(str::to_owned)
            .collect(),
        shared_address: None,
        import_paths: plan.placement.import_paths.clone(),
        setup: plan.setup_of(role),
        site: plan.site.clone(),
        alone: false,
        movable: plan.may_lose_a_node(),
        preload: plan.recovery.preload.clone(),
        auto_preload: false,
        monitor: Monitor {
            no_probe: recovery.no_probe,
            ignores_hangs: recovery.ignores_hangs,
            hang_timeout: recovery.hang_timeout.map(|time| time.0),
            grace: plan.grace.0,
            output_dir: plan.placement.output_dir.clone(),
            metrics: recovery.metrics.clone(),
            earlier: None,
        },
        keep_state: recovery.keep_state,
        has_kept: false,
        first_rank: 0,
        layout: None,
        numa_binding: None,
        kind: StartKind::Work,
        workers,
        runner_config: None,
    }
}

fn shared_variables(plan: &Plan, role: &RolePlan) -> Env {
    let mut variables = env([
        ("RUNYARD_RUN_ID", &plan.run_id),
        ("RUNYARD_ROLE", &role.name),
        ("RUNYARD_OUTPUT_DIR", &plan.placement.output_dir),
    ]);
    // The probe then ends a training that cannot see any.
    let gpus = role
        .resources
        .gpus
        .filter(|gpus| gpus.thousandths() > 0 && plan.placement.reserves_resources && plan.tasks.is_none());
    variables.extend(gpus.map(|gpus| ("RUNYARD_GPUS".to_owned(), gpus.to_string())));
    variables
}

/// Names a node that has fewer CPUs or GPUs than were asked for, which would slow a job in silence.
pub(super) fn shortfall(plan: &Plan, membership: &Membership) -> Option<String> {
    membership.entries().find_map(|(node, entry)| {
        let (NodeFacts { name, cpus, gpus, .. }, asked) =
            (&entry.join.node, &plan.roles[membership.role_of(node)].resources);
        let kinds = [
            ("GPUs", *gpus, asked.gpus),
            ("CPUs", *cpus, asked.cpus.filter(|_| plan.placement.reserves_resources)),
        ];
        kinds.into_iter().find_map(|(kind, usable, asked)| {
            let asked = asked.filter(|asked| usable < asked.thousandths() / 1000)?;
            Some(format!("{name} may use only {usable} of the {asked} {kind} that were asked for"))
        })
    })
}

pub(super) fn workers_on(node: &NodeFacts, role: &RolePlan) -> Result<u32, String> {
    procs_on(node, role).map(|procs| if role.runtime.starts_processes { 1 } else { procs })
}

fn procs_on(node: &NodeFacts, role: &RolePlan) -> Result<u32, String> {
    // A node may show more than the job asked for: a container sees all of its host's CPUs.
    let granted =
        |usable: u32, asked: Option<Amount>| asked.map_or(usable, |asked| usable.min(asked.rounded_up()));
    let (cpus, gpus) = (granted(node.cpus, role.resources.cpus), granted(node.gpus, role.resources.gpus));
    let procs = match node.command_override.as_ref().map_or(role.procs, |own| own.procs) {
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
