//! Starts one worker's process.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid, setsid};
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::job::Env;
use runyard_core::secret::Secret;
use runyard_core::site;
use runyard_core::terminal::Terminals;
use runyard_host::program::{self, Program};
use runyard_proto::control::{Assignment, RunnerConfig, Start};

use crate::bootstrap::context::wrap_program;
use crate::output::channel;
use crate::tasks::handover::{self, Handover};
use crate::worker::postmortem::cannot_run;
use crate::worker::slurm_task::SlurmTasks;
use crate::{network, objects};

/// Variables with their new values, or None for one that was unset.
pub(crate) type Changes = BTreeMap<OsString, Option<OsString>>;

/// A node with more workers gives them pipes, since a machine has only a few thousand pseudo-terminals.
const MOST_WITH_TERMINALS: usize = 64;

/// What this node adds to the leader's orders.
pub(crate) struct Spawner {
    pub env: Env,
    pub scratch: Option<PathBuf>,
    pub stdin: Option<OwnedFd>,
    /// Every worker gets it, and not only a run's one worker.
    pub shares_stdin: bool,
    pub terminals: Terminals,
    /// As in the agent's `Config`.
    pub slurm_name: Option<String>,
    pub secret: Secret,
    /// Where this agent listens.
    pub port: u16,
    /// The backend's signal to stop may reach workers before it reaches this agent.
    pub are_signalled: bool,
}

/// What the workers of one order have in common.
pub(crate) struct ProcessSpec {
    program: Result<Program, Cause>,
    work_dir: PathBuf,
    changes: Changes,
    pub env: Env,
    scratch_files: Vec<String>,
    alone: bool,
    pub terminals: Terminals,
    slurm_tasks: Option<SlurmTasks>,
    runner_config: Option<RunnerConfig>,
    /// The CPUs of each rank that is bound to some.
    pub cpus: HashMap<u32, CpuSet>,
}

/// A worker's folder and variables, for another program to run in.
#[derive(PartialEq)]
pub(crate) struct Surroundings {
    pub work_dir: PathBuf,
    changes: Changes,
    withheld: Vec<String>,
}

impl Surroundings {
    pub fn withhold(&mut self, name: &str) {
        self.withheld.push(name.to_owned());
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let value = self.changes.get(OsStr::new(name)).cloned().unwrap_or_else(|| std::env::var_os(name));
        value?.into_string().ok()
    }

    pub fn apply_to(&self, command: &mut Command, own: &Env) {
        change(command, &self.changes);
        command.current_dir(&self.work_dir).envs(own);
        self.withheld.iter().for_each(|name| _ = command.env_remove(name));
    }
}

fn change(command: &mut Command, changes: &Changes) {
    for (name, value) in changes {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// A process that has started, with its stdout and stderr.
pub(crate) struct Spawned {
    pub pid: i32,
    pub output: [Option<OwnedFd>; 2],
}

impl From<Child> for Spawned {
    fn from(child: Child) -> Self {
        Self {
            pid: child.id() as i32,
            output: [child.stdout.map(OwnedFd::from), child.stderr.map(OwnedFd::from)],
        }
    }
}

impl ProcessSpec {
    /// With the program's own name first. None if it cannot start.
    pub fn arguments(&self) -> Option<&[OsString]> {
        Some(&self.program.as_ref().ok()?.arguments)
    }

    pub fn search_path(&self) -> Option<String> {
        runyard_host::variable(&[&self.env], "PATH")
    }

    /// The program, with its own arguments or these.
    ///
    /// Spawn it on the main thread: the parent-death signal fires when the spawning *thread* ends.
    pub fn command(&self, arguments: Option<&[&str]>) -> Result<Command, Box<Cause>> {
        let program = self.program.as_ref().map_err(Cause::clone)?;
        let mut command = Command::new(&program.path);
        command.arg0(&program.arguments[0]).current_dir(&self.work_dir);
        match arguments {
            Some(arguments) => command.args(arguments),
            None => command.args(&program.arguments[1..]),
        };
        change(&mut command, &self.changes);
        tie_to_agent(command.envs(&self.env));
        Ok(command)
    }

    /// Without the variables that name a worker's scratch files.
    pub fn surroundings(&self) -> Surroundings {
        let mut changes = self.changes.clone();
        changes.extend(self.env.iter().map(|(name, value)| (name.into(), Some(value.into()))));
        Surroundings { work_dir: self.work_dir.clone(), changes, withheld: self.scratch_files.clone() }
    }

    /// For workers that cannot start.
    pub fn failing(cause: Cause) -> Self {
        let (work_dir, changes, env, scratch_files, cpus) = Default::default();
        Self {
            program: Err(cause),
            work_dir,
            changes,
            env,
            scratch_files,
            alone: false,
            terminals: [None; 2],
            slurm_tasks: None,
            runner_config: None,
            cpus,
        }
    }
}

impl Spawner {
    /// A variable as the node, the job and the setup lines' `changes` have set it.
    pub fn variable(&self, start: &Start, changes: &Changes, name: &str) -> Option<String> {
        match changes.get(OsStr::new(name)) {
            Some(changed) if !self.env.contains_key(name) => changed.clone()?.into_string().ok(),
            _ => runyard_host::variable(&[&self.env, &start.env], name),
        }
    }

    pub fn prepare(&self, start: &Start, changes: &Changes) -> ProcessSpec {
        let variable = |name: &str| self.variable(start, changes, name);
        let mut env = start.defaults.clone();
        if let Some(interface) = start.shared_address.and_then(network::interface_that_name_misses) {
            // gloo listens where the host's name leads, and other nodes could not reach it there.
            env.insert("GLOO_SOCKET_IFNAME".into(), interface);
        }
        let is_few = start.layout.as_ref().is_some_and(|layout| layout.ranks.len() <= MOST_WITH_TERMINALS);
        let terminals = if is_few { self.terminals } else { [None; 2] };
        let has_terminal = terminals.iter().any(Option::is_some);
        env.extend(has_terminal.then(|| ("TERM".into(), "xterm".into())));
        env.retain(|name, _| variable(name).is_none());
        // No key would reach a pager.
        if has_terminal {
            env.extend(["PAGER", "GIT_PAGER"].map(|name| (name.into(), "cat".into())));
        }
        let declared = start.env.iter().filter(|(name, _)| !changes.contains_key(OsStr::new(name)));
        env.extend(declared.chain(&self.env).map(|(name, value)| (name.clone(), value.clone())));
        if let Some(Ok(site)) = start.site.as_ref().map(serde_json::to_string) {
            env.insert(site::VARIABLE.into(), site);
        }
        if let Some(binary) = self.scratch.as_deref().and_then(|scratch| {
            runyard_host::binary::offer(scratch)
                .inspect_err(|error| tracing::debug!(%error, "cannot put runyard on PATH"))
                .ok()
        }) {
            let path = variable("PATH").unwrap_or_else(|| program::DEFAULT_PATH.to_owned());
            env.insert("PATH".into(), format!("{path}:{}", binary.display()));
        }
        if start.work_dir != "." && std::env::current_dir().is_ok_and(|dir| dir != Path::new(&start.work_dir))
        {
            env.insert("PWD".into(), start.work_dir.clone());
        }

        let work_dir = PathBuf::from(&start.work_dir);
        let search_path = env.get("PATH").cloned().or_else(|| variable("PATH"));
        let program = if work_dir.is_dir() && start.runner_config.is_some() {
            handover::program().map_err(|error| {
                Cause::new(CauseKind::Start, format!("the agent cannot find its own binary: {error}"))
            })
        } else if work_dir.is_dir() {
            program::resolve(&start.command, &work_dir, search_path).map_err(|missing| {
                let help = missing.invalid.help.unwrap_or_default();
                Cause::new(CauseKind::Start, format!("{}; {help}", missing.invalid.message))
                    .exit_code(missing.exit_code)
            })
        } else {
            Err(Cause::new(
                CauseKind::Start,
                format!("this node has no folder {} to work in", start.work_dir),
            ))
        };
        let program = match program {
            Ok(program) if start.bootstrap.is_some() => {
                wrap_program(program, self.scratch.as_deref(), &self.secret, &mut env).map_err(|error| {
                    Cause::new(CauseKind::Start, format!("the runtime cannot start its workers: {error}"))
                })
            }
            other => other,
        };
        let (mut changes, slurm_tasks) =
            (changes.clone(), SlurmTasks::new(start, self.slurm_name.as_deref()));
        let agents_pid = slurm_tasks.is_some().then_some("SLURM_TASK_PID");
        for name in start.hidden.iter().map(String::as_str).chain(agents_pid) {
            changes.entry(name.into()).or_default();
        }
        ProcessSpec {
            program,
            work_dir,
            changes,
            env,
            scratch_files: start.scratch_files.clone(),
            alone: start.alone,
            terminals,
            slurm_tasks,
            runner_config: start.runner_config.clone(),
            cpus: HashMap::new(),
        }
    }

    /// The file that one of a worker's variables names.
    pub fn scratch_file(&self, rank: u32, attempt: u32, variable: &str) -> Option<PathBuf> {
        Some(self.scratch.as_ref()?.join(format!("{rank}.{attempt}.{}", variable.to_lowercase())))
    }

    /// The variables that are this worker's alone. They win over all others.
    pub fn variables(&self, spec: &ProcessSpec, worker: &Assignment) -> Env {
        let file = |variable: &String| {
            let path = self
                .scratch_file(worker.rank, worker.attempt, variable)
                .unwrap_or_else(|| "/dev/null".into());
            (variable.clone(), path.to_string_lossy().into_owned())
        };
        let as_a_task = spec.slurm_tasks.iter().flat_map(|tasks| tasks.variables(worker.rank));
        let is_left = |name: &String| {
            !spec.env.contains_key(name) && spec.changes.get(OsStr::new(name)).is_none_or(Option::is_none)
        };
        let own = worker.env.clone().into_iter().chain(spec.scratch_files.iter().map(file));
        as_a_task.filter(|(name, _)| is_left(name)).chain(own).collect()
    }

    pub fn stdin(&self, spec: &ProcessSpec) -> Stdio {
        let stdin = self.stdin.as_ref().filter(|_| spec.alone || self.shares_stdin);
        let stdin = stdin.and_then(|stdin| stdin.try_clone().ok());
        stdin.map_or_else(super::stdin::empty::new, Stdio::from)
    }

    pub fn spawn(&self, spec: &ProcessSpec, worker: &Assignment) -> Result<Spawned, Box<Cause>> {
        let mut command = spec.command(None)?;
        if let Some(&cpus) = spec.cpus.get(&worker.rank) {
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)) };
        }
        command.envs(self.variables(spec, worker)).stdin(self.stdin(spec));
        let spawned = spec.runner_config.iter().try_for_each(|runner_config| {
            let handover = Handover {
                runner_config: runner_config.clone(),
                secret: self.secret.expose().to_owned(),
                values_dir: objects::folder(self.scratch.as_deref()),
                port: self.port,
                are_signalled: self.are_signalled,
            };
            handover.as_stdin().map(|stdin| _ = command.stdin(stdin))
        });
        let spawned = spawned.and_then(|()| {
            let (output, [stdout, stderr]) = channel::open(spec.terminals)?;
            Ok(Spawned { pid: command.stdout(stdout).stderr(stderr).spawn()?.id() as i32, output })
        });
        spawned.map_err(|error| cannot_run(command.get_program().display(), &error).into())
    }
}

/// Gives the process a session of its own, and an end with the agent's.
pub(crate) fn tie_to_agent(command: &mut Command) {
    let agent = Pid::this();
    // SAFETY: the closure makes three system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            setsid()?;
            set_pdeathsig(Signal::SIGKILL)?;
            if getppid() == agent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        });
    }
}
