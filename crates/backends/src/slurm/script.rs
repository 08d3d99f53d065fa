//! The script that starts one agent on each node. The user's command is only a comment in it: agents read that from the record.

use std::ops::Range;

use runyard_backend::request::{Request, shell_line, text};
use runyard_core::job::{Options, Procs};
use runyard_core::plan::RolePlan;
use runyard_core::{Invalid, Plan};
use runyard_host::Environment;

use super::flags::{self, Flags};
use super::options::{ImageTool, SlurmOptions};
use super::{client, container};

/// Starts the lines by which a node says that it cannot run an agent.
pub(super) const CANNOT_START: &str = "runyard: cannot start: ";

/// Site defaults would export nothing, end all nodes soon after the first, or block a worker's own srun.
const SRUN: [&str; 8] = [
    "--ntasks-per-node=1",
    "--export=ALL",
    "--wait=0",
    "--kill-on-bad-exit=0",
    "--overlap",
    "--cpu-bind=none",
    "--mpi=none",
    "--input=none",
];

/// The last element of an array has the array's own id, which to scancel means all of its elements.
const THIS_JOB: &str = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}";

/// The allocation that the client is in.
#[derive(Debug, Clone)]
pub(super) struct Allocation {
    pub job: String,
    nodes: Option<u32>,
}

pub(super) fn allocation(environment: &Environment, options: &Options) -> Option<Allocation> {
    let job = environment
        .var("SLURM_JOB_ID")
        .filter(|job| job.parse::<u64>().is_ok() && !SlurmOptions::of(options).new_job)?;
    // Within a step, that variable may count the step's nodes only.
    let nodes =
        environment.var("SLURM_JOB_NUM_NODES").filter(|_| environment.var_os("SLURM_STEP_ID").is_none());
    Some(Allocation { job: job.to_owned(), nodes: nodes.and_then(|nodes| nodes.parse().ok()) })
}

pub(super) struct BatchScript {
    pub text: String,
    /// Those of the job's first part.
    pub flags: Flags,
}

/// Neighbouring roles that need the same of their nodes. Several parts make a heterogeneous job.
struct Component<'a> {
    role: &'a RolePlan,
    nodes: Range<u32>,
    flags: Flags,
}

impl Component<'_> {
    fn asks_for_gpus(&self) -> bool {
        self.flags.keys().any(|name| name == "gres" || name.starts_with("gpus"))
    }
}

impl BatchScript {
    pub fn new(
        request: &Request<'_>,
        allocation: Option<Allocation>,
        dry_run: bool,
    ) -> Result<Self, Invalid> {
        let plan = request.plan;
        // scancel would take a job's id to each of them.
        if let Some(list) =
            request.environment.var(client::CLUSTERS).filter(|it| it.contains(',') || *it == "all")
        {
            return Err(Invalid::new(format!(
                "{} is `{list}`, and a run goes to one cluster",
                client::CLUSTERS
            ))
            .help("set it to that cluster's name"));
        }
        let parts = parts(plan)?;
        let tool = ImageTool::choose(request, dry_run)?;
        let mut lines = vec!["#!/bin/sh".to_owned()];
        match &allocation {
            Some(allocation) => check_allocation(request, allocation, &parts[0].flags)?,
            None => lines.extend(directives(request, &parts)?),
        }
        // Newer Slurms make the log's folder where it is missing, so this node's refusal would never be read.
        let plan_file = shell_line([text(&request.record.plan_file())]);
        lines.push(format!("\n[ -r {plan_file} ] || exit 125\nsince=$(date +%s)\nsteps="));
        // A site may have one worker's lack of memory kill every agent. Older sruns lack the flag for this.
        lines.push("export SLURM_OOM_KILL_STEP=0".to_owned());
        // srun puts the step's name in its place, and the agents give workers the job's again.
        lines.push("export RUNYARD_SLURM_JOB_NAME=\"$SLURM_JOB_NAME\"".to_owned());
        if parts.len() > 1 {
            // These are the first part's, and srun would add them to what another part has asked for.
            lines.push(
                "unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_TRES_PER_TASK".to_owned(),
            );
        }
        for (number, part) in parts.iter().enumerate() {
            let place = match &allocation {
                Some(allocation) => {
                    vec![format!("--jobid={}", allocation.job), format!("--relative={}", part.nodes.start)]
                }
                None => Vec::from_iter((parts.len() > 1).then(|| format!("--het-group={number}"))),
            };
            let srun = shell_line(srun(request, part, place, allocation.is_some()));
            lines
                .push(start(request, part, tool, &srun, allocation.is_some())? + " &\nsteps=\"$steps $!\"\n");
        }
        if allocation.is_none() {
            let mut requeue = request.binary.command_for(request.record);
            let (record, launch) = (text(request.record.dir()), request.launch.number.to_string());
            requeue.extend(["requeue", "--record", &record, "--launch", &launch].map(String::from));
            let architecture = request.binary.architecture();
            lines.push("# This waits for the steps, and requeues the job if the run is to go on.".to_owned());
            lines.push(format!(
                "[ \"$(uname -m)\" != {architecture} ] || exec {} $steps",
                shell_line(requeue)
            ));
        }
        lines.push(
            "status=0\nfor step in $steps; do wait \"$step\" || status=$?; done\nexit \"$status\"\n"
                .to_owned(),
        );
        lines.push(request.workers_comment());
        Ok(Self {
            text: lines.join("\n"),
            flags: parts.into_iter().next().map(|part| part.flags).unwrap_or_default(),
        })
    }
}

/// The script's file and the steps carry the launch's tag, by which they are found even if their ids were lost.
pub(super) fn step_name(tag: &str) -> String {
    format!("runyard-{tag}")
}

fn parts(plan: &Plan) -> Result<Vec<Component<'_>>, Invalid> {
    let mut groups: Vec<(&RolePlan, Range<u32>)> = Vec::new();
    for (role, nodes) in plan.node_ranges() {
        match groups.last_mut() {
            Some((first, range)) if (&first.resources, &first.image) == (&role.resources, &role.image) => {
                range.end = nodes.end
            }
            _ => groups.push((role, nodes)),
        }
    }
    groups
        .into_iter()
        .map(|(role, nodes)| {
            Ok(Component { flags: flags::for_nodes(plan, nodes.len() as u32, &role.resources)?, role, nodes })
        })
        .collect()
}

fn directives(request: &Request<'_>, parts: &[Component<'_>]) -> Result<Vec<String>, Invalid> {
    let log = text(&request.record.backend_log(request.launch.number));
    if log.contains('\\') {
        return Err(Invalid::new(format!("Slurm cannot write to {log}, which has a backslash"))
            .help("set RUNYARD_HOME to another folder"));
    }
    let limits = SlurmOptions::of(&request.plan.options).time.zip(request.plan.recovery.allocation_time);
    if let Some((slurms, ours)) = limits.filter(|(slurms, ours)| slurms < ours) {
        request.reporter.warn(&format!(
            "Slurm will stop the job after {slurms}, before --allocation-time ({ours}) asks for a checkpoint; leave out `-o time`"
        ));
    }
    let mut lines = Vec::new();
    for part in parts {
        lines.extend((!lines.is_empty()).then(|| "#SBATCH hetjob".to_owned()));
        let own = [
            ("output", log.replace('%', "%%")),
            ("open-mode", "append".into()),
            ("chdir", "/".into()),
            ("export", "ALL".into()),
        ];
        for (name, value) in own
            .iter()
            .map(|(name, value)| (*name, Some(&**value)))
            .chain(part.flags.iter().map(|(name, value)| (&**name, value.as_deref())))
        {
            lines.push(flags::directive(name, value)?);
        }
        if part.role.procs == Procs::Gpu && !part.asks_for_gpus() {
            request
                .reporter
                .warn("there is one worker per GPU, but Slurm is asked for none; most clusters need --gpus");
        }
    }
    Ok(lines)
}

fn check_allocation(request: &Request<'_>, allocation: &Allocation, flags: &Flags) -> Result<(), Invalid> {
    let (job, needed) = (&allocation.job, request.plan.nodes());
    if let Some(nodes) = allocation.nodes.filter(|nodes| *nodes < needed) {
        return Err(Invalid::new(format!(
            "the job needs {needed} nodes, and this allocation ({job}) has {nodes}"
        ))
        .help("use fewer, or submit a job of its own with `-o new_job=true`"));
    }
    request
        .reporter
        .note(&format!("using this allocation ({job}), with which the run ends; `-o new_job=true` would submit a job of its own"));
    let options = SlurmOptions::of(&request.plan.options);
    let mut unused = Vec::from(options.placement().map(|(name, _)| name));
    unused.retain(|name| flags.contains_key(*name));
    unused.extend((!options.flags.0.is_empty()).then_some("flags"));
    if !unused.is_empty() {
        request
            .reporter
            .warn(&format!("these options are for new jobs, and are not used: {}", unused.join(", ")));
    }
    Ok(())
}

fn srun(request: &Request<'_>, part: &Component<'_>, place: Vec<String>, borrowed: bool) -> Vec<String> {
    let count = part.nodes.len();
    let mut srun = vec!["srun".to_owned(), format!("--job-name={}", step_name(&request.launch.tag))];
    srun.extend(place);
    if borrowed || flags::flexible_role(request.plan).is_none() {
        srun.extend([format!("--nodes={count}"), format!("--ntasks={count}")]);
    }
    srun.extend(SRUN.map(String::from));
    srun.extend(request.plan.can_spare_a_node().then(|| "--no-kill".to_owned()));
    // srun has not inherited the CPU count since 22.05, and in another's allocation it inherits no request.
    let repeated: &[&str] =
        if borrowed { &["cpus-per-task", "gres", "gpus-per-node"] } else { &["cpus-per-task"] };
    srun.extend(
        repeated.iter().filter_map(|name| Some(format!("--{name}={}", part.flags.get(*name)?.as_ref()?))),
    );
    srun.extend(SlurmOptions::of(&request.plan.options).srun_flags.0);
    srun
}

/// Shell that has `srun` start this part's agents.
fn start(
    request: &Request<'_>,
    part: &Component<'_>,
    tool: Option<ImageTool>,
    srun: &str,
    borrowed: bool,
) -> Result<String, Invalid> {
    let mut agent = request.agent_command();
    agent.extend([format!("--node={}", part.nodes.start), "--node-variable=SLURM_NODEID".to_owned()]);
    // Steps in another's allocation cannot be requeued.
    let queued = |since: &str| if borrowed { String::new() } else { format!(" --queued-since=\"{since}\"") };
    let has_gpus = part.role.procs == Procs::Gpu || part.asks_for_gpus();
    let exec = match tool.zip(part.role.image.as_deref()) {
        Some((ImageTool::Pyxis, image)) => {
            let (variables, flags) = container::pyxis(request, part.role, image, has_gpus)?;
            return Ok(format!(
                "{variables}{srun} {}{}",
                shell_line([flags, agent].concat()),
                queued("$since")
            ));
        }
        Some((tool, image)) => container::apptainer_lines(tool, request, image, has_gpus, &agent)?,
        None => vec![format!("exec {}", shell_line(&agent))],
    };
    // Without scancel, the others would wait for a node that refuses until the gather time-out.
    let ours = if borrowed { "$SLURM_JOB_ID.$SLURM_STEP_ID" } else { THIS_JOB };
    let (architecture, mismatch) =
        (request.binary.architecture(), request.binary.mismatch("$(uname -m)").replace('`', ""));
    let (unshared, exec, record) =
        (unshared("$1"), exec.join("\n") + &queued("$2"), shell_line([text(request.record.dir())]));
    // No path of the user's can hold the random tag that ends the here-document.
    let tag = &request.launch.tag;
    Ok(format!(
        r#"on_node() {{ cat <<'END-{tag}'
refuse() {{ echo "{CANNOT_START}$SLURMD_NODENAME: $1" >&2; scancel "{ours}"; exit 125; }}
[ "$(uname -m)" = {architecture} ] || refuse "{mismatch}"
[ -r "$1/plan.json" ] || refuse "{unshared}"
{exec}
END-{tag}
}}
{srun} /bin/sh -c "$(on_node)" sh {record} "$since""#
    ))
}

pub(super) fn unshared(record: &str) -> String {
    format!(
        "the node cannot see {record}; set RUNYARD_HOME to a folder that all nodes share, which /tmp seldom is"
    )
}
