//! How an agent starts its runner of tasks.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use nix::sys::memfd::{MFdFlags, memfd_create};
use runyard_host::program::Program;
use runyard_proto::control::RunnerConfig;
use serde::{Deserialize, Serialize};

/// The agent's own binary, whatever other runyard is on PATH.
pub(crate) fn program() -> io::Result<Program> {
    let arguments: Vec<_> = runyard_host::binary::command()?.into_iter().chain(["runner".into()]).collect();
    Ok(Program { path: arguments[0].clone().into(), arguments })
}

/// What a runner has from its agent.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handover {
    pub runner_config: RunnerConfig,
    pub secret: String,
    /// The folder of this node's large values.
    pub values_dir: PathBuf,
    /// Where the agent serves them.
    pub port: u16,
    /// The backend's signal to stop may reach tasks before it reaches the runner.
    pub are_signalled: bool,
}

impl Handover {
    /// That keeps the secret out of the runner's command line and of its tasks' variables.
    pub fn as_stdin(&self) -> io::Result<OwnedFd> {
        let mut file = File::from(memfd_create("handover", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(&serde_json::to_vec(self)?)?;
        file.rewind()?;
        Ok(file.into())
    }
}
