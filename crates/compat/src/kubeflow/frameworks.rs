//! What a runtime's `mlPolicy` does to the trainer: its nodes, workers, variables and command.

use itertools::Itertools;
use runyard_core::Invalid;
use runyard_core::job::{Env, Nodes, Procs, Restarts};

use super::api::{MlPolicy, Mpi, Trainer};
use super::rules::{self, JAX_VARIABLES, TORCH_VARIABLES, XGBOOST_VARIABLES};
use super::step::{NODE, Step, TRAINER};
use crate::process::Process;
use crate::text::Text;
use crate::torchrun;

/// Where Trainer mounts the hostfile. Kubeflow's SDK names it in each MPI command.
const HOSTFILE: &str = "/etc/mpi/hostfile";
const HOSTFILE_VARIABLE: &str = "RUNYARD_HOSTFILE";
/// torchrun starts its workers with this Python in place of its own.
const PYTHON_VARIABLE: &str = "PYTHON_EXEC";
/// torchrun's flags that are for its own agents, beside those of the rendezvous.
const AGENT_FLAGS: [&str; 2] = ["rdzv-id", "monitor-interval"];
const TRANSLATED_FLAGS: [&str; 6] =
    ["nnodes", "nproc-per-node", "max-restarts", "module", "no-python", "run-path"];

/// How a step's workers are set up.
pub struct Framework {
    /// One of runyard's runtimes.
    pub runtime: &'static str,
    /// The variables that Trainer would set, and to which a manifest may refer.
    pub provided: &'static [&'static str],
    /// Those of them that the runtime lacks, with its placeholders.
    pub env: Env,
    pub procs: Procs,
    pub restarts: Option<Restarts>,
}

impl Framework {
    pub fn plain() -> Self {
        Self { runtime: "plain", provided: &[], env: Env::new(), procs: Procs::Count(1), restarts: None }
    }

    /// `flagged` is the number of workers from `-j`.
    pub fn of(
        policy: &MlPolicy,
        trainer: &Trainer,
        step: &Step,
        flagged: Option<Procs>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Invalid> {
        let amounts = step.role.resources.or(&step.main.resources.least());
        let gpus = amounts.gpus.map(|gpus| gpus.rounded_up()).filter(|gpus| *gpus > 0);
        let asked = flagged.or(trainer.num_proc_per_node.as_ref().map(rules::procs).transpose()?);
        let or_policys =
            |theirs: &Option<_>| Ok::<_, Invalid>(asked.or(theirs.as_ref().map(rules::procs).transpose()?));
        if let Some(torch) = &policy.torch {
            if !torch.env_injection.targets.is_empty() {
                return Err(Invalid::new("envInjection cannot be honoured: the master's address is chosen at each attempt, after containers start")
                    .help("remove it, and run what needs the PET_ variables in the trainer's command"));
            }
            let procs = match (or_policys(&torch.num_proc_per_node)?.unwrap_or(Procs::Auto), gpus) {
                (procs, _) if flagged.is_some() => procs,
                // Only the site knows what they are.
                (Procs::Auto, _) if amounts.name.is_some() => Procs::Auto,
                (Procs::Auto | Procs::Gpu, Some(gpus)) => count(gpus)?,
                (Procs::Auto | Procs::Cpu, _) => {
                    count(amounts.cpus.map_or(1, |cpus| cpus.rounded_up().max(1)))?
                }
                (procs, _) => procs,
            };
            return Ok(Self { runtime: "torchrun", provided: &TORCH_VARIABLES, procs, ..Self::plain() });
        }
        if let Some(mpi) = &policy.mpi {
            let procs = match or_policys(&mpi.num_proc_per_node)? {
                None | Some(Procs::Count(1)) if asked.is_none() => count(gpus.unwrap_or(1))?,
                procs => procs.unwrap_or(Procs::Count(1)),
            };
            let env = Env::from([("OMPI_MCA_orte_set_default_slots".to_owned(), "{procs}".to_owned())]);
            return Ok(Self {
                runtime: "mpirun",
                provided: &[HOSTFILE_VARIABLE, "OMPI_MCA_orte_set_default_slots"],
                env,
                procs,
                restarts: None,
            });
        }
        if policy.flux.is_some() {
            return Err(Invalid::new("runyard has no runtime for Flux")
                .help("use a runtime with `mlPolicy.mpi`, and start the command with mpirun"));
        }
        if trainer.num_proc_per_node.is_some() && flagged.is_none() {
            warnings.push(
                "numProcPerNode is not used: as in Trainer, this runtime starts one process on each node"
                    .to_owned(),
            );
        }
        let mut framework = Self { procs: flagged.unwrap_or(Procs::Count(1)), ..Self::plain() };
        if policy.jax.is_some() {
            (framework.runtime, framework.provided) = ("jax", &JAX_VARIABLES);
        } else if policy.xgboost.is_some() {
            (framework.runtime, framework.provided) = ("dmlc", &XGBOOST_VARIABLES);
            // The one process of a node is expected to start a worker for each GPU.
            let workers =
                gpus.filter(|_| flagged.is_none()).map(|gpus| gpus * step.role.nodes.map_or(1, Nodes::get));
            framework.env.extend(workers.map(|workers| ("DMLC_NUM_WORKER".to_owned(), workers.to_string())));
        }
        Ok(framework)
    }

    /// Where the command is torchrun and nothing would be lost, runyard starts the workers in its place. Each rank then
    /// has its own log and cause. Returns whether it does.
    pub fn replace_torchrun(
        &mut self,
        process: &mut Process,
        step: &Step,
        is_flagged: bool,
        warnings: &mut Vec<String>,
    ) -> bool {
        let words: Vec<String> = process.words.iter().take(3).map(Text::to_string).collect();
        let Some((python, skipped)) = torchrun::called_by(&words) else { return false };
        // The real one may know a flag that is newer, and otherwise says best what is wrong.
        let Ok(arguments) = torchrun::Arguments::parse(&process.words[skipped..]) else { return false };
        let flag = |name: &str, variable: &str| {
            arguments.flags.get(name).filter(|value| **value != format!("$({variable})"))
        };
        let nodes = step.role.nodes.map_or(1, Nodes::get);
        let procs = flag("nproc-per-node", "PET_NPROC_PER_NODE")
            .filter(|_| !is_flagged)
            .map(|procs| procs.parse())
            .transpose();
        let restarts = arguments.flags.get("max-restarts").map(|restarts| restarts.parse()).transpose();
        let is_one_group = is_flagged
            || flag("nnodes", "PET_NNODES").is_none_or(|theirs| {
                theirs.parse::<Nodes>().is_ok_and(|theirs| (theirs.fewest()..=theirs.get()).contains(&nodes))
            });
        let is_unused = |name: &&str| torchrun::RENDEZVOUS_FLAGS.contains(name) || AGENT_FLAGS.contains(name);
        let is_translated = |name: &&str| TRANSLATED_FLAGS.contains(name) || is_unused(name);
        let has_own_settings =
            step.main.env.iter().any(|variable| {
                variable.name.starts_with("PET_") && !TORCH_VARIABLES.contains(&&*variable.name)
            });
        let (Ok(procs), Ok(restarts)) = (procs, restarts) else { return false };
        if !is_one_group
            || (nodes > 1 && arguments.flags.contains_key("standalone"))
            || has_own_settings
            || !arguments.flags.keys().all(is_translated)
        {
            return false;
        }

        let unused =
            arguments.flags.keys().filter(|name| is_unused(name)).map(|name| format!("--{name}")).join(", ");
        if !unused.is_empty() {
            warnings.push(format!(
                "runyard starts the workers in torchrun's place, so these are not used: {unused}"
            ));
        }
        (self.runtime, self.procs, self.restarts) = ("torch", procs.unwrap_or(self.procs), restarts);
        self.set_torch_variables();
        let chosen = match step.main.env.iter().rfind(|variable| variable.name == PYTHON_VARIABLE) {
            _ if arguments.flags.contains_key("run-path") => None,
            Some(variable) if variable.value_from.is_some() => Some(Text::variable(PYTHON_VARIABLE)),
            _ => process.env.get(PYTHON_VARIABLE).filter(|python| python.bytes() > 0).cloned(),
        };
        let mut words = Vec::from_iter(arguments.interpreter(python).into_iter().map(Text::literal));
        if let Some((first, chosen)) = words.first_mut().zip(chosen) {
            *first = chosen;
        }
        words.extend(
            arguments.script.iter().map(|word| word.replace("${local_rank}", &Text::variable("LOCAL_RANK"))),
        );
        process.words = words;
        true
    }

    /// For workers that torchrun would have passed them on to.
    pub fn set_torch_variables(&mut self) {
        let values = ["{nodes}", "{procs}", "{node_rank}", "{master_addr}", "{master_port}"];
        self.env.extend(TORCH_VARIABLES.into_iter().map(String::from).zip(values.map(String::from)));
    }
}

fn count(workers: u32) -> Result<Procs, Invalid> {
    rules::procs(&workers.into())
}

/// Trainer gives `trainer.image` to the launcher alone, and the nodes keep the runtime's.
pub fn ensure_one_mpi_image(steps: &[Step], trainer: &Trainer) -> Result<(), Invalid> {
    let nodes = steps.iter().find(|step| step.name == NODE && !step.is(TRAINER));
    let Some((nodes, launcher)) = nodes.zip(steps.iter().find(|step| step.is(TRAINER))) else {
        return Ok(());
    };
    match nodes.main.image.as_ref().zip(trainer.image.as_ref().or(launcher.main.image.as_ref())) {
        Some((theirs, own)) if theirs != own => Err(Invalid::new(format!(
            "{NODE} has the image {theirs} and {} has {own}, but they run in the same containers",
            launcher.name
        ))
        .help("give both one image that has mpirun and the program: in the runtime, or with --image")),
        _ => Ok(()),
    }
}

/// mpirun starts its daemons through the agents, so the launcher and the nodes that only ran sshd become one step.
pub fn join_mpi_steps(mpi: &Mpi, steps: &mut Vec<Step>, warnings: &mut Vec<String>) {
    let Some(place) = steps.iter().position(|step| step.name == NODE && !step.is(TRAINER)) else { return };
    let mut nodes = steps.remove(place);
    let Some(launcher) = steps.iter_mut().find(|step| step.is(TRAINER)) else { return };
    let line = nodes.main.command.iter().chain(&nodes.main.args).join(" ").replace(">&", ">");
    if let Some(other) = line.split([';', '&', '|', '\n']).find(|part| !only_hosts_daemons(part)) {
        warnings.push(format!(
            "the command of {NODE} is not run, nor is its `{}`: its pods only host mpirun's daemons",
            other.trim()
        ));
    }
    // They wait for sshd.
    nodes.main.rest.retain(|key, _| !key.ends_with("Probe"));
    let (name, command, args) =
        (launcher.name.clone(), launcher.main.command.clone(), launcher.main.args.clone());
    if mpi.run_launcher_as_node {
        launcher.absorb(nodes);
    } else {
        // The ranks ran on the nodes alone, and it is their settings that count.
        (nodes.name, nodes.ancestor) = (name.clone(), launcher.ancestor.clone());
        std::mem::swap(launcher, &mut nodes);
        launcher.absorb(nodes);
    }
    (launcher.main.command, launcher.main.args) = (command, args);
    launcher.depends_on.retain(|dependency| dependency.name != NODE && dependency.name != name);
    let dependencies = steps.iter_mut().flat_map(|step| &mut step.depends_on);
    dependencies
        .filter(|dependency| dependency.name == NODE)
        .for_each(|dependency| dependency.name.clone_from(&name));
}

/// Whether this part of a shell line does nothing but prepare or start sshd, or wait.
fn only_hosts_daemons(part: &str) -> bool {
    let is_shell = |word: &&str| word.starts_with('-') || ["sh", "bash", "exec"].contains(word);
    let mut words =
        part.split_whitespace().map(|word| word.rsplit('/').next().unwrap_or(word)).skip_while(is_shell);
    part.contains("ssh")
        || words.next().is_none_or(|program| ["sleep", "tail", "set", "wait"].contains(&program))
}

/// Points what names Trainer's hostfile at runyard's.
pub fn redirect_hostfile(step: &mut Step) {
    let main = &mut step.main;
    let values = main.env.iter_mut().filter_map(|variable| variable.value.as_mut());
    for text in main.command.iter_mut().chain(&mut main.args).chain(values) {
        *text = text.replace(HOSTFILE, &format!("$({HOSTFILE_VARIABLE})"));
    }
}
