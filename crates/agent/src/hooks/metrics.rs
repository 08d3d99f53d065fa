//! Has a worker's metrics go to the record: those that it prints, and those that it appends to a path.
//!
//! That path is a named pipe. The log forwarder then sleeps until there is a line, and the node's scratch folder does not grow.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use runyard_core::printed_metrics::Extractor;
use runyard_core::runtime::METRICS_VARIABLE;
use runyard_core::streams::Stream;
use runyard_proto::control::AgentMessage;

use super::hook::{Ending, Hook, NewWorker, Node, StartOrder};
use crate::output::worker_metrics::WorkerMetrics;
use crate::worker::spawn::ProcessSpec;

#[derive(Default)]
pub(super) struct Metrics {
    extractor: Option<Arc<Extractor>>,
}

impl Hook for Metrics {
    fn prepare(&mut self, _: &Node, StartOrder { start, .. }: &StartOrder, _: &mut ProcessSpec) {
        if self.extractor.is_none() && !start.monitor.metrics.is_empty() {
            // Planning has checked the patterns.
            self.extractor = Extractor::new(&start.monitor.metrics).ok().map(Arc::new);
        }
    }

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

        let (rank, attempt, to_leader) = (assignment.rank, assignment.attempt, node.to_leader.clone());
        let mut metrics = WorkerMetrics::default();
        metrics.extractor = self.extractor.clone();
        metrics.on_divergence =
            Some(Box::new(move |what| to_leader.send(AgentMessage::Diverged { attempt, what })));
        node.log_forwarder.queue(move |pipes| _ = pipes.metrics.insert(rank, (attempt, metrics)));
    }

    fn on_worker_exit(&mut self, node: &Node, rank: u32, _: &mut Ending) {
        node.log_forwarder.queue(move |pipes| {
            pipes.drain(rank);
            pipes.add_metrics(rank, &[], true);
        });
    }
}

fn make_pipe(path: &Path) -> io::Result<File> {
    // A start that clashed over a port is repeated under the same attempt.
    let _ = std::fs::remove_file(path);
    mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    // Held open for writing too, it does not end each time that the worker closes it.
    File::options().read(true).write(true).open(path)
}
