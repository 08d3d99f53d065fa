//! The path to which a worker appends its metrics.
//!
//! It is a named pipe. The log forwarder then sleeps until there is a line, and the node's scratch folder does not grow.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use runyard_core::runtime::METRICS_VARIABLE;
use runyard_core::streams::Stream;

use super::hook::{Hook, NewWorker, Node};
use crate::worker::spawn::ProcessSpec;

pub(super) struct MetricsPipe;

impl Hook for MetricsPipe {
    fn before_spawn(
        &mut self,
        node: &Node,
        _: &ProcessSpec,
        NewWorker { assignment, pipes, .. }: &mut NewWorker,
    ) {
        let path =
            node.spawner.scratch_file(assignment.rank, assignment.attempt, "metrics").and_then(|path| {
                let pipe = make_pipe(&path)
                    .inspect_err(|error| tracing::debug!(%error, "cannot make the pipe for metrics"))
                    .ok()?;
                let path = path.into_os_string().into_string().ok()?;
                pipes.push((Stream::Metrics, pipe.into()));
                Some(path)
            });
        assignment.env.insert(METRICS_VARIABLE.to_owned(), path.unwrap_or_else(|| "/dev/null".to_owned()));
    }
}

fn make_pipe(path: &Path) -> io::Result<File> {
    // A start that clashed over a port is repeated under the same attempt.
    let _ = std::fs::remove_file(path);
    mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    // Held open for writing too, it does not end each time that the worker closes it.
    File::options().read(true).write(true).open(path)
}
