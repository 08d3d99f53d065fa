//! Runs Slurm's commands.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder};
use runyard_backend::{Error, Result};
use runyard_host::Environment;

/// How a client finds and proves itself to the cluster. Other variables describe a job, or filter and format.
const KEPT: [&str; 5] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET", CLUSTERS];
pub(super) const CLUSTERS: &str = "SLURM_CLUSTERS";
const DROPPED: [&str; 9] =
    ["SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SCANCEL_", "SACCT_", "SINFO_"];

/// What the commands say when the controller is busy or being restarted.
const BUSY: [&str; 7] = [
    "Socket timed out",
    "Unable to contact slurm controller",
    "temporarily",
    "Zero Bytes were transmitted",
    "Connection refused",
    "standby mode",
    "Communication connection failure",
];

#[derive(Debug, Clone)]
pub(super) struct CommandError {
    /// The command's own.
    pub words: String,
}

impl CommandError {
    pub fn is_busy(&self) -> bool {
        BUSY.iter().any(|words| self.words.contains(words)) && !is_queue_full(&self.words)
    }
}

/// The controller holds as many jobs as it may. An older one gives only EAGAIN, on which sbatch has tried for minutes.
pub(super) fn is_queue_full(words: &str) -> bool {
    words.contains("MaxJobCount") || words.ends_with("Resource temporarily unavailable")
}

impl From<CommandError> for Error {
    fn from(failure: CommandError) -> Self {
        Error::backend(failure.words)
    }
}

/// A command that nothing of an enclosing job, and no setting for interactive use, can steer.
pub(super) fn command(environment: &Environment, program: &str) -> Command {
    let mut command = environment.command(program);
    for (name, _) in environment.vars() {
        let text = name.to_string_lossy();
        if DROPPED.iter().any(|prefix| text.starts_with(prefix)) && !KEPT.contains(&&*text) {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// Returns stdout. Ctrl-C does not reach the command: a submission that is cut short may or may not have happened.
pub(super) fn output(command: &mut Command) -> Result<String, CommandError> {
    let program = command.get_program().to_string_lossy().into_owned();
    // The command's own Debug would show its variables.
    tracing::debug!(arguments = ?Vec::from_iter(command.get_args()), "running {program}");
    let began = Instant::now();
    let output = command.process_group(0).output().map_err(|error| {
        tracing::debug!(%error, "cannot run {program}");
        CommandError { words: format!("cannot run {program}: {error}") }
    })?;
    let words = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    tracing::debug!(status = %output.status, took = ?began.elapsed(), stderr = words, "{program} has ended");
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    Err(CommandError {
        words: if words.is_empty() { format!("{program} failed with {}", output.status) } else { words },
    })
}

pub(super) fn run(
    environment: &Environment,
    program: &str,
    arguments: &[impl AsRef<OsStr>],
) -> Result<String, CommandError> {
    // sacct would cut a long list of an array's elements short.
    output(
        command(environment, program)
            .args(arguments)
            .env("SLURM_TIME_FORMAT", "%s")
            .env("SLURM_BITSTR_LEN", "0"),
    )
}

/// For what must get through, and may be repeated.
pub(super) fn with_retry<T>(ask: impl FnMut() -> Result<T, CommandError>) -> Result<T, CommandError> {
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_secs(1)).with_max_times(4);
    ask.retry(pauses).when(CommandError::is_busy).call()
}

/// Cancels jobs or steps, or only signals them. One that has just ended is no error.
pub(super) fn cancel(environment: &Environment, ids: &[String], signal: Option<&str>) -> Result<()> {
    if !ids.is_empty() {
        let arguments: Vec<&str> =
            ["--quiet"].into_iter().chain(signal).chain(ids.iter().map(String::as_str)).collect();
        match with_retry(|| run(environment, "scancel", &arguments)) {
            // For an array's element that has ended, --quiet holds back the words and not the status.
            Err(failure) if failure.words.starts_with("scancel failed with exit") => {}
            other => drop(other?),
        }
    }
    Ok(())
}

pub(super) fn user() -> u32 {
    nix::unistd::getuid().as_raw()
}

/// Empty if the controller does not say.
pub(super) fn config(environment: &Environment) -> String {
    run(environment, "scontrol", &["show", "config"]).unwrap_or_default()
}

pub(super) fn setting<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    settings.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

pub(super) fn cluster(environment: &Environment) -> Option<String> {
    setting(&config(environment), "ClusterName").map(str::to_owned)
}
