//! Runs a node's health command.

use std::fs::File;
use std::io;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use runyard_core::units::Span;
use runyard_host::processes;
use runyard_proto::control::{AgentMessage, StartKind};

use super::hook::{Hook, Node, StartOrder};
use crate::worker::postmortem;
use crate::worker::spawn::ProcessSpec;

/// On a node with a broken GPU, `nvidia-smi` often never returns.
const TIME_LIMIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct HealthChecker(Option<Check>);

impl Hook for HealthChecker {
    fn prepare(&mut self, node: &Node, StartOrder { start, changes }: &StartOrder, spec: &mut ProcessSpec) {
        let StartKind::Check { request_id } = start.kind else { return };
        let started = spec.command(None).map_err(|cause| cause.message).and_then(|mut command| {
            command.envs(&start.workers[0].env);
            Check::start(request_id, command).map_err(|error| error.to_string())
        });
        match started {
            Ok(check) => self.0 = Some(check),
            // A setup line that has failed is better reported by the workers.
            Err(error) => node
                .to_leader
                .send(AgentMessage::Checked { request_id, error: changes.is_ok().then_some(error) }),
        }
    }

    fn on_exit(&mut self, node: &Node, pid: i32, status: ExitStatus) {
        if let Some(check) = self.0.take_if(|check| check.pid == pid) {
            node.to_leader.send(check.finish(Some(status)));
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.0.as_ref().map(|check| check.deadline)
    }

    fn on_deadline(&mut self, node: &Node) {
        if let Some(check) = self.0.take() {
            node.to_leader.send(check.finish(None));
        }
    }
}

struct Check {
    request_id: u64,
    /// Also its session and process group.
    pid: i32,
    output: File,
    deadline: Instant,
}

impl Check {
    fn start(request_id: u64, mut command: Command) -> io::Result<Self> {
        let output = File::from(memfd_create("health", MFdFlags::MFD_CLOEXEC)?);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        Ok(Self {
            request_id,
            pid: command.spawn()?.id() as i32,
            output,
            deadline: Instant::now() + TIME_LIMIT,
        })
    }

    /// Without a status, it has passed its deadline.
    fn finish(self, status: Option<ExitStatus>) -> AgentMessage {
        let error = match status {
            Some(status) => postmortem::examine_output(status, &self.output).map(|cause| cause.message),
            None => Some(format!("it did not finish within {}", Span(TIME_LIMIT))),
        };
        AgentMessage::Checked { request_id: self.request_id, error }
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        processes::signal(-self.pid, Signal::SIGKILL);
    }
}
