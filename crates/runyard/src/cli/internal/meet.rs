use std::ffi::OsString;

use runyard_agent::bootstrap;

/// Take part in the workers' bootstrap. Agents and mpirun start this
#[derive(clap::Subcommand)]
pub enum MeetCommand {
    /// Get a worker's variables, and become its program
    Worker { path: OsString, arguments: Vec<OsString> },
    /// Run a shell line on another node, for mpirun
    Ssh {
        host: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// Hand the rank that mpirun gave this process to a worker
    Rank,
}

/// # Safety
///
/// The process must have one thread.
pub unsafe fn run(part: MeetCommand) -> u8 {
    match part {
        // SAFETY: the caller promises that.
        MeetCommand::Worker { path, arguments } => unsafe { bootstrap::join(&path, &arguments) },
        MeetCommand::Ssh { host, words } => bootstrap::launch_daemon(host, &words),
        MeetCommand::Rank => bootstrap::act_as_rank(),
    }
}
