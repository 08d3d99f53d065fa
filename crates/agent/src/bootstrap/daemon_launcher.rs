//! Does on one node what sshd would do for mpirun.

use std::io::{self, Write};
use std::process::Stdio;

use runyard_core::runtime::Bootstrap;
use runyard_host::processes;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Command;

use super::context::BootstrapContext;
use super::link::{Arrival, BootstrapLink, DaemonCommand};

/// As ssh has for its own failures.
const CANNOT_START: u8 = 255;

pub(super) async fn serve(context: &BootstrapContext) -> io::Result<()> {
    let (mut server, mpi_host) = BootstrapLink::to_server(context, false).await;
    server.send(&Arrival::DaemonLauncher(mpi_host)).await?;
    while let Ok(DaemonCommand { line, .. }) = server.receive().await {
        let status = run(Command::new("/bin/sh").args(["-c", &line]), context).await;
        tracing::debug!(?status, "a daemon has ended");
        if server.send(&status.unwrap_or(CANNOT_START)).await.is_err() {
            break;
        }
    }
    Ok(())
}

/// Runs mpirun or a daemon, and returns its exit status.
///
/// Its output reaches the worker's stderr through this process. So what it says of being stopped, once the agent has
/// ended this process, reaches nobody.
pub(super) async fn run(command: &mut Command, context: &BootstrapContext) -> io::Result<u8> {
    if context.spec.kind == Bootstrap::Mpi {
        // Its session folder then goes with the agent's, however it ends.
        command.env("TMPDIR", &context.folder);
    } else {
        // Ranks keep the job's TMPDIR. Open MPI 5 names the folder by pid alone, which nodes that share one may repeat.
        command.env("PRTE_MCA_prte_tmpdir_base", &context.folder);
    }
    // Its arguments and variables may hold Open MPI's keys.
    tracing::debug!(program = ?command.as_std().get_program(), "starting mpirun or a daemon");
    let (reader, writer) = io::pipe()?;
    let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // The command holds copies of the pipe.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut output = pipe::Receiver::from_owned_fd(reader.into())?;
    let mut block = [0; 8 << 10];
    loop {
        tokio::select! {
            biased;
            Ok(count @ 1..) = output.read(&mut block) => io::stderr().write_all(&block[..count])?,
            status = child.wait() => return Ok(processes::shell_status(status?) as u8),
        }
    }
}
