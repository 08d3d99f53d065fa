//! A worker's part: it starts what its node must have, gets its variables, and becomes the program.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, exit};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getppid};
use runyard_core::runtime::Bootstrap;
use runyard_host::ports;

use super::context::{BootstrapContext, block_on, report};
use super::link::{Arrival, BootstrapLink, Verdict, WorkerInfo};
use super::{daemon_launcher, mpi, server};
use crate::supervise::watchdog::use_built_in_name_lookups;
use crate::worker::postmortem;

/// Returns only if this worker does not become the program at `path`. `arguments` start with that program's name.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn join(path: &OsString, arguments: &[OsString]) -> u8 {
    use_built_in_name_lookups();
    let work = || {
        let context = BootstrapContext::from_env()?;
        let spec = &context.spec;
        tracing::debug!(kind = ?spec.kind, rank = spec.rank, world_size = spec.world_size, "the bootstrap begins");
        if spec.rank == 0 {
            // With mpirun, the server's end is what tells the other workers that the command has ended.
            let is_tied = spec.kind == Bootstrap::Mpirun;
            let listener = server::listen(spec.server)?;
            // SAFETY: the caller promises one thread.
            unsafe { in_background(is_tied, || block_on(server::host(&context, listener, path))) }?;
        } else if spec.is_first_on_node && spec.is_for_mpi() {
            // SAFETY: the same.
            unsafe { in_background(false, || block_on(daemon_launcher::serve(&context))) }?;
        }
        block_on(meet(&context, path, arguments))
    };
    report(work())
}

async fn meet(context: &BootstrapContext, path: &OsString, arguments: &[OsString]) -> io::Result<u8> {
    let spec = &context.spec;
    let reserve =
        || ports::reserve().map_err(io::Error::other).and_then(ports::Reservation::keep_across_exec);
    let port = (spec.kind == Bootstrap::Tensorflow).then(reserve).transpose()?;
    let (mut link, mpi_host) = BootstrapLink::to_server(context, spec.kind == Bootstrap::Mpi).await;
    link.send(&Arrival::Worker(WorkerInfo { rank: spec.rank, mpi_host, port, procs: spec.procs })).await?;
    let env = link.receive::<Verdict>().await?.map_err(io::Error::other)?;

    tracing::debug!(variables = ?Vec::from_iter(env.keys()), "the server has released this worker");
    if spec.kind == Bootstrap::Mpirun && spec.rank > 0 {
        // mpirun passes these on, and this node's daemon must outlast the checkpoint.
        SigSet::from_iter([Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2]).thread_block()?;
        link.closed().await;
        return Ok(0);
    }
    let mut command = Command::new(path);
    if spec.kind == Bootstrap::Mpi {
        command.envs(mpi::segment_settings(context));
    }
    command.arg0(arguments.first().unwrap_or(path)).args(arguments.iter().skip(1)).envs(env);
    let error = command.exec();
    let cause = postmortem::cannot_run(command.get_program().display(), &error);
    report(Err(io::Error::other(cause.message)));
    Ok(cause.exit_code)
}

/// Runs `work` in a process of this worker's session, which the agent ends with the worker's attempt.
///
/// Unless it `is_tied` to this process's life, it is no child of it, so the program cannot wait for it or kill it.
///
/// # Safety
///
/// The process must have one thread.
unsafe fn in_background(is_tied: bool, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let worker = Pid::this();
    // SAFETY: the caller promises that.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(if is_tied { Ok(()) } else { waitpid(child, None).map(drop) }?);
    }
    let detach = || match is_tied {
        true => set_pdeathsig(Signal::SIGKILL).map(|()| getppid() == worker),
        // SAFETY: a forked process has one thread.
        false => unsafe { fork() }.map(ForkResult::is_child),
    };
    let ended = detach().map_err(io::Error::from).and_then(|goes_on| if goes_on { work() } else { Ok(()) });
    exit(report(ended.map(|()| 0)).into())
}
