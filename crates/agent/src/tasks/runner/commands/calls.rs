//! Tasks that are calls. While a Python makes one it is that task's process, so a time-out, a lack of memory or a crash
//! ends both, as with a command.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::runtime::HEARTBEAT_VARIABLE;
use runyard_host::processes;
use runyard_tasks::calls::{CallEnd, CallFailure, CallWork, TOO_MUCH_WORK};
use runyard_tasks::protocol::{AttemptResult, Ended, TaskAssignment};
use runyard_tasks::{Grant, StageId, TaskId};

use super::Commands;
use crate::tasks::runner::process_spec::TaskAttempt;
use crate::tasks::runner::pythons::{Answer, CallSpec, Pythons};

/// Labels what a Python prints before its first call.
const NO_TASK: &str = "worker";

/// The caller knows this start of a message, as `python/runyard/executor/_worker.py` writes it too.
const INITIALIZER_FAILED: &str = "the initializer failed";

/// A Python that exits has not answered its call, whatever its status.
pub(super) fn cause_of_exit(pid: i32, cause: Option<Cause>) -> Cause {
    let mut cause = cause.unwrap_or_else(|| {
        Cause::new(CauseKind::Exit, "its worker exited with status 0 and gave no value, as after os._exit(0)")
    });
    let mark = std::env::var(HEARTBEAT_VARIABLE).map(|path| format!("{path}.initializing.{pid}"));
    if mark.is_ok_and(|mark| std::fs::remove_file(mark).is_ok()) {
        cause.message = format!("{INITIALIZER_FAILED}: {}", cause.message);
    }
    cause
}

impl Commands {
    /// Has a Python ready for a first call of the usual size.
    pub fn serve_calls(&mut self, pythons: Pythons, usual: &Grant) {
        self.pythons = Some(pythons);
        // The first call meets the same fault, and reports it.
        if let (Ok(pid), Some(pythons)) = (self.start_python(usual), &mut self.pythons) {
            pythons.rest(pid);
        }
    }

    /// Returns the task's name, and the process and pipes that it has.
    pub(super) fn start_call(
        &mut self,
        assignment: &TaskAssignment,
        grant: &Grant,
    ) -> (String, Result<(i32, TaskId), String>) {
        let Ok(work) = postcard::from_bytes::<CallWork>(&assignment.payload) else {
            return (NO_TASK.to_owned(), Err(TOO_MUCH_WORK.to_owned()));
        };
        let name = work.name.clone();
        let started =
            self.pythons().take_idle(grant).map_or_else(|| self.start_python(grant), Ok).map(|pid| {
                let call = CallSpec { work, attempt: assignment.attempt, memory: grant.memory };
                let pipes = self.pythons().call(pid, call);
                self.output.rename(pipes, &name, assignment.attempt);
                (pid, pipes)
            });
        (name, started)
    }

    fn start_python(&mut self, grant: &Grant) -> Result<i32, String> {
        self.pythons()
            .take_surplus(grant)
            .into_iter()
            .for_each(|pid| processes::signal(-pid, Signal::SIGKILL));
        let connect = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            std::io::Result::Ok((tokio::net::UnixStream::from_std(ours)?, theirs))
        };
        let (ours, theirs) = connect().map_err(|error| format!("cannot start a Python: {error}"))?;
        let (pipes, task) = (
            self.pythons().next_pipes(),
            TaskAttempt { name: NO_TASK, attempt: 0, items: Vec::new(), grant },
        );
        let pid = self.spawn(pipes, StageId(0), &task, Some(theirs.as_fd()))?;
        self.pythons().adopt(pid, pipes, grant, ours);
        Ok(pid)
    }

    pub fn on_answer(&mut self, (pid, ending): Answer) {
        // One that is being ended has no say.
        let is_sound = |process: &super::TaskProcess| process.termination.is_none() && process.exit.is_none();
        if self.stop.is_some() || !self.processes.get(&pid).is_some_and(is_sound) {
            return;
        }
        let Some(process) = self.processes.remove(&pid) else { return };
        self.output.drain(process.pipes);
        self.pythons().rest(pid);
        let verdict = match ending {
            CallEnd::Returned(_) => AttemptResult::Succeeded,
            CallEnd::InputLost(..) => AttemptResult::Interrupted,
            _ => AttemptResult::Failed,
        };
        let payload = self.call_payload(ending);
        self.ended.push_back(Ended { task: process.task, verdict, took: process.started.elapsed(), payload });
    }

    pub(super) fn failed_call(&mut self, message: String) -> Vec<u8> {
        self.call_payload(CallEnd::Failed(CallFailure::Other(message)))
    }

    fn call_payload(&mut self, ending: CallEnd) -> Vec<u8> {
        postcard::to_stdvec(&(ending, self.pythons().store.own)).unwrap_or_default()
    }

    fn pythons(&mut self) -> &mut Pythons {
        self.pythons.as_mut().expect("only a runner of calls gets here")
    }
}
