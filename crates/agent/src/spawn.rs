//! Starts one worker's process.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid, setsid};
use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::job::Env;
use runyard_core::site;
use runyard_wire::control::{Assignment, Start};

use crate::node::program::{self, Program};
use crate::setup::Changes;
use crate::{network, node, python};

/// What this node adds to the lead's orders.
pub(crate) struct Spawner {
    pub env: Env,
    pub scratch: Option<PathBuf>,
    pub stdin: Option<OwnedFd>,
}

/// What the workers of one order have in common.
pub(crate) struct Recipe {
    program: Result<Program, Cause>,
    work_dir: PathBuf,
    changes: Changes,
    env: Env,
    scratch_files: Vec<String>,
    alone: bool,
}

impl Recipe {
    /// For workers that cannot start.
    pub fn failing(cause: Cause) -> Self {
        let (work_dir, changes, env, scratch_files) = Default::default();
        Self { program: Err(cause), work_dir, changes, env, scratch_files, alone: false }
    }
}

impl Spawner {
    /// `changes` are what the setup lines did to the variables.
    pub fn prepare(&self, start: &Start, changes: &Changes) -> Recipe {
        let variable = |name: &str| match changes.get(OsStr::new(name)) {
            Some(changed) if !self.env.contains_key(name) => changed.clone()?.into_string().ok(),
            _ => node::variable(&[&self.env, &start.env], name),
        };
        let mut env = start.defaults.clone();
        if let Some(interface) = start.shared_address.and_then(network::interface_that_name_misses) {
            // gloo listens where the host's name leads, and other nodes could not reach it there.
            env.insert("GLOO_SOCKET_IFNAME".into(), interface);
        }
        env.retain(|name, _| variable(name).is_none());
        let declared = start.env.iter().filter(|(name, _)| !changes.contains_key(OsStr::new(name)));
        env.extend(declared.chain(&self.env).map(|(name, value)| (name.clone(), value.clone())));
        if let Some(Ok(site)) = start.site.as_ref().map(serde_json::to_string) {
            env.insert(site::VARIABLE.into(), site);
        }
        if let Some(binary) = self.scratch.as_deref().and_then(|scratch| node::binary::offer(scratch).ok()) {
            let path = variable("PATH").unwrap_or_else(|| program::DEFAULT_PATH.to_owned());
            env.insert("PATH".into(), format!("{path}:{}", binary.display()));
        }
        let carried = self.scratch.as_deref().and_then(|scratch| python::install(scratch).ok());
        let theirs = variable("PYTHONPATH").filter(|paths| !paths.is_empty());
        let ours = carried.map(|folder| folder.to_string_lossy().into_owned());
        let paths: Vec<String> = start.import_paths.iter().cloned().chain(theirs).chain(ours).collect();
        if !paths.is_empty() {
            env.insert("PYTHONPATH".into(), paths.join(":"));
        }
        if start.work_dir != "." && std::env::current_dir().is_ok_and(|dir| dir != Path::new(&start.work_dir))
        {
            env.insert("PWD".into(), start.work_dir.clone());
        }

        let work_dir = PathBuf::from(&start.work_dir);
        let search_path = env.get("PATH").cloned().or_else(|| variable("PATH"));
        let program = if work_dir.is_dir() {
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
        let (changes, scratch_files) = (changes.clone(), start.scratch_files.clone());
        Recipe { program, work_dir, changes, env, scratch_files, alone: start.alone }
    }

    /// Call it on the main thread: the parent-death signal fires when the spawning *thread* ends.
    pub fn spawn(&self, recipe: &Recipe, worker: &Assignment) -> Result<Child, Box<Cause>> {
        let program = recipe.program.as_ref().map_err(Cause::clone)?;
        let mut command = Command::new(&program.path);
        command.arg0(&program.arguments[0]).args(&program.arguments[1..]).current_dir(&recipe.work_dir);
        for (name, value) in &recipe.changes {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.envs(&recipe.env).envs(&worker.env);
        for variable in &recipe.scratch_files {
            let name = format!("{}.{}.{}", worker.rank, worker.attempt, variable.to_lowercase());
            command.env(
                variable,
                self.scratch.as_ref().map_or("/dev/null".into(), |scratch| scratch.join(name)),
            );
        }
        let stdin = self.stdin.as_ref().filter(|_| recipe.alone).and_then(|stdin| stdin.try_clone().ok());
        command.stdin(stdin.map_or_else(Stdio::null, Stdio::from));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        tie_to_agent(&mut command);
        command.spawn().map_err(|error| {
            let (advice, code) = match error.kind() {
                io::ErrorKind::NotFound => (
                    "; the interpreter on its #! line is missing, or that line ends in CRLF",
                    exit::NOT_FOUND,
                ),
                _ => ("", exit::CANNOT_EXECUTE),
            };
            Cause::new(CauseKind::Start, format!("cannot run {}: {error}{advice}", program.path.display()))
                .exit_code(code)
                .into()
        })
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
