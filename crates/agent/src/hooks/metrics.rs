//! The path to which a worker appends its metrics.
//!
//! It is a named pipe. The log forwarder then sleeps until there is a line, and the node's scratch folder does not grow.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use runyard_core::runtime::METRICS_VARIABLE;
use runyard_proto::control::Assignment;

/// Makes the pipe, names it in the worker's variables, and returns the end to read.
pub(crate) fn connect(worker: &mut Assignment, scratch: Option<&Path>) -> Option<OwnedFd> {
    let made = scratch.and_then(|scratch| {
        let path = scratch.join(format!("{}.{}.metrics", worker.rank, worker.attempt));
        // A start that clashed over a port is repeated under the same attempt.
        let _ = std::fs::remove_file(&path);
        mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)
            .inspect_err(|error| tracing::debug!(%error, "cannot make the pipe for metrics"))
            .ok()?;
        // Held open for writing too, it does not end each time that the worker closes it.
        let pipe = File::options().read(true).write(true).open(&path).ok()?;
        Some((path.into_os_string().into_string().ok()?, pipe.into()))
    });
    let (path, pipe) = made.unzip();
    worker.env.insert(METRICS_VARIABLE.to_owned(), path.unwrap_or_else(|| "/dev/null".to_owned()));
    pipe
}
