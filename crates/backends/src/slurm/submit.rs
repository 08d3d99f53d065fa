//! Hands the script to Slurm, once.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use nix::sys::signal::{SIGTERM, killpg};
use nix::unistd::Pid;
use runyard_backend::{Error, Request, Result};
use runyard_host::Environment;
use runyard_record::with_path;

use super::client::{self, CommandError};
use super::script::{BatchScript, step_name};
use super::{element, observe};

const SUBMIT_TIMEOUT: Duration = Duration::from_secs(300);
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(20))
    .without_max_times();
const TICK: Duration = Duration::from_millis(20);

/// Sites give defaults through these. Each is kept unless the run sets that flag, since it would win.
const SITE_DEFAULTS: [(&str, &str); 6] = [
    ("SBATCH_ACCOUNT", "account"),
    ("SBATCH_PARTITION", "partition"),
    ("SBATCH_QOS", "qos"),
    ("SBATCH_CONSTRAINT", "constraint"),
    ("SBATCH_RESERVATION", "reservation"),
    ("SBATCH_WCKEY", "wckey"),
];
/// They describe the submitting machine or job, and Slurm leaves them in place on nodes where it grants no GPU.
const DEVICE_LISTS: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

pub(super) fn write(request: &Request<'_>, script: &BatchScript) -> Result<PathBuf> {
    let path = request.record.batch_script(&step_name(&request.launch.tag));
    write_script(&path, &script.text)?;
    Ok(path)
}

/// Whoever could change it would run commands as this user, so no umask allows that.
pub(super) fn write_script(path: &Path, text: &str) -> Result<()> {
    let file = File::options().write(true).create(true).truncate(true).mode(0o644).open(path);
    // NFS reports a full quota only at the close, and half a script may do anything.
    let write = |mut file: File| file.write_all(text.as_bytes()).and_then(|()| Ok(nix::unistd::close(file)?));
    Ok(file.and_then(write).map_err(with_path(path))?)
}

pub(super) fn submitter(environment: &Environment, program: &str) -> Command {
    let mut command = client::command(environment, program);
    for name in DEVICE_LISTS {
        command.env_remove(name);
    }
    command
}

/// Returns the job's id.
pub(super) fn as_job(request: &Request<'_>, script: &BatchScript) -> Result<String> {
    send(request, &mut sbatch(request, &write(request, script)?, script, &[]))
}

pub(super) fn sbatch(request: &Request<'_>, path: &Path, script: &BatchScript, flags: &[String]) -> Command {
    let mut sbatch = submitter(request.environment, "sbatch");
    sbatch.arg("--parsable").args(flags).arg(path);
    for (variable, _) in SITE_DEFAULTS.iter().filter(|(_, flag)| !script.flags.contains_key(*flag)) {
        sbatch.envs(request.environment.var_os(variable).map(|value| (variable, value)));
    }
    sbatch
}

/// For an array, `request` is that of any of its elements.
pub(super) fn send(request: &Request<'_>, sbatch: &mut Command) -> Result<String> {
    match client::output(sbatch) {
        Ok(reply) => job_id(&reply),
        Err(failure) if failure.is_busy() => retry(request, sbatch, failure),
        Err(failure) => Err(refusal(failure)),
    }
}

/// A submission that timed out may have gone through, so it is repeated only once the queue, asked twice, has no
/// such job. Should the first turn up after all, the later one is withdrawn.
fn retry(request: &Request<'_>, sbatch: &mut Command, mut failure: CommandError) -> Result<String> {
    request.reporter.note(&format!("Slurm is busy, so runyard will try again: {}", failure.words));
    let ours = || {
        let jobs = observe::jobs_tagged(request.environment, &request.launch.tag)?;
        Ok(Vec::from_iter(jobs.iter().map(|job| element::whole(job).to_owned())))
    };
    let (deadline, mut misses) = (Instant::now() + SUBMIT_TIMEOUT, 0);
    for _ in PAUSES.build().take_while(|pause| Instant::now() < deadline && wait(request, *pause)) {
        match ours().map(|jobs| jobs.into_iter().next()) {
            Ok(Some(job)) => return Ok(job),
            Ok(None) => misses += 1,
            Err(latest) => (failure, misses) = (latest, 0),
        }
        if misses < 2 {
            continue;
        }
        match client::output(sbatch) {
            Ok(reply) => {
                let jobs = ours().unwrap_or_default();
                let Some((first, later)) = jobs.split_first() else { return job_id(&reply) };
                return client::cancel(request.environment, later, None).map(|()| first.clone());
            }
            Err(latest) if latest.is_busy() => (failure, misses) = (latest, 0),
            Err(latest) => return Err(refusal(latest)),
        }
    }
    // If one does turn up later, it finds no record, and ends.
    let _ = ours().map(|jobs| client::cancel(request.environment, &jobs, None));
    request.reporter.check_interrupted()?;
    Err(Error::backend_with_help(
        failure.words,
        "Slurm's controller has not answered for five minutes; try again later",
    ))
}

/// Returns false if the user interrupts.
fn wait(request: &Request<'_>, time: Duration) -> bool {
    let until = Instant::now() + time;
    while Instant::now() < until && !request.reporter.is_interrupted() {
        std::thread::sleep(TICK);
    }
    !request.reporter.is_interrupted()
}

fn refusal(failure: CommandError) -> Error {
    Error::backend_with_help(
        failure.words,
        "`runyard doctor slurm` checks the cluster, and --dry-run shows what it was sent",
    )
}

/// The reply is `ID` or `ID;CLUSTER`. A site's wrapper may print more before it.
pub(super) fn job_id(reply: &str) -> Result<String> {
    let id = reply.lines().rev().filter_map(|line| line.trim().split(';').next()?.parse::<u64>().ok()).next();
    id.map(|id| id.to_string())
        .ok_or_else(|| Error::backend(format!("sbatch printed no job id, but: {}", reply.trim())))
}

/// Runs the script here, where its sruns take nodes of the allocation. Returns once an agent has started.
pub(super) fn as_steps(request: &Request<'_>, script: &BatchScript) -> Result<()> {
    let path = request.record.backend_log(request.launch.number);
    let log = runyard_record::open_log(&path)?;
    let mut shell = submitter(request.environment, "/bin/sh");
    shell.arg(write(request, script)?).current_dir("/").stdout(log.try_clone()?).stderr(log);
    // SAFETY: one system call, which neither allocates nor locks.
    unsafe { shell.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    tracing::debug!(arguments = ?Vec::from_iter(shell.get_args()), "running the script's sruns in this allocation");
    let mut child = shell.spawn()?;

    let deadline = Instant::now() + request.plan.placement.gather_timeout.0;
    loop {
        let has_left = child.try_wait()?.is_some();
        if request.record.state()?.lease.is_some() {
            std::thread::spawn(move || child.wait());
            return Ok(());
        }
        if has_left || Instant::now() > deadline || !wait(request, TICK) {
            if !has_left {
                let _ = killpg(Pid::from_raw(child.id() as i32), SIGTERM);
                let _ = child.wait();
            }
            request.reporter.check_interrupted()?;
            let words = String::from_utf8_lossy(&std::fs::read(&path)?).trim().to_owned();
            let help = "if this allocation is too small or has ended, submit a job of its own with `-o new_job=true`";
            return Err(Error::backend_with_help(format!("srun started no agent: {words}"), help));
        }
    }
}
