//! A connection to an agent through a step of its job, where a firewall keeps the login node from the nodes' ports.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use runyard_backend::staging::Binary;
use runyard_backend::{Error, Launched, Result};

use super::client;
use super::handle::Handle;

/// Without --unbuffered, Slurm holds output back until a line has ended.
const STEP: [&str; 9] = [
    "--job-name=runyard-relay",
    "--overlap",
    "--nodes=1",
    "--ntasks=1",
    "--cpus-per-task=1",
    "--mem=0",
    "--mpi=none",
    "--unbuffered",
    "--quiet",
];

pub(super) fn open(run: &Launched, addresses: &[SocketAddr]) -> Result<UnixStream> {
    let handle: Handle = run.handle().ok_or_else(|| Error::backend("its job is not known"))?;
    // srun takes no name of an array's element.
    let ids = client::run(
        &run.environment,
        "squeue",
        &["--noheader", "--format=%A", &format!("--jobs={}", handle.job)],
    )?;
    let job = ids.split_whitespace().min().ok_or_else(|| Error::backend("its job has ended"))?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut srun = client::command(&run.environment, "srun");
    srun.arg(format!("--jobid={job}")).args(STEP).args(Binary::staged_command(&run.record));
    srun.arg("relay").arg(addresses[0].port().to_string());
    srun.args(addresses.iter().map(|address| format!("--host={}", address.ip())));
    srun.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)).stderr(Stdio::null());
    let mut child = srun.process_group(0).spawn()?;
    std::thread::spawn(move || child.wait());
    Ok(ours)
}
