//! Runs the `setup` lines once, in one shell, and learns what they did to the variables.
//!
//! The shell is a child like any worker, so the agent goes on with its heartbeats while it runs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::Arc;

use indexmap::IndexMap;
use nix::sys::memfd::{MFdFlags, memfd_create};
use procfs::process::Stat;
use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::job::Env;
use runyard_core::streams::{Origin, Stream};
use runyard_proto::control::{NodeCommand, Start, Stop};

use super::hook::{Hook, Node, StartOrder};
use crate::worker::postmortem;
use crate::worker::spawn::{self, Changes};

/// `module` is a shell function, which no srun or container passes on. A login shell would define it, but would also
/// reset the PATH of an active environment.
const DEFINE_MODULE: &str = r#"if ! command -v module >/dev/null; then
  for runyard_file in "${MODULESHOME:-/nowhere}/init/${0##*/}" /etc/profile.d/*mod*.sh; do
    [ ! -r "$runyard_file" ] || . "$runyard_file" 7>&-
    case $runyard_file in */init/*) ! command -v module >/dev/null || break; esac
  done
fi
"#;
/// The shell sets these for itself.
const SHELLS_OWN: [&str; 4] = ["_", "OLDPWD", "PWD", "SHLVL"];
/// The part of a worker's variables that is the same for all of a node's workers.
pub(super) const SHARED: [&str; 3] = ["RUNYARD_RUN_ID", "RUNYARD_ROLE", "RUNYARD_OUTPUT_DIR"];
const BLOCK_BYTES: usize = 64 << 10;

/// What the lines did to the variables, or why they failed.
type Outcome = Result<Changes, Cause>;

#[derive(Default)]
pub(super) struct Setup {
    /// The rank and the attempt of each worker that waits for the shell.
    waiting: IndexMap<u32, u32>,
    shell: Option<Shell>,
    /// The shell's, which what it left in the background still has.
    session: Option<i32>,
    outcome: Option<Outcome>,
}

impl Hook for Setup {
    /// The first order starts the lines.
    fn admit(&mut self, node: &Node, StartOrder { start, changes }: &mut StartOrder) -> bool {
        if self.outcome.is_none() && self.shell.is_none() {
            // Each worker reports a missing folder better than the shell would.
            if start.setup.is_empty() || !Path::new(&start.work_dir).is_dir() {
                self.outcome = Some(Ok(Changes::new()));
            } else {
                match Shell::start(start, &node.spawner.env) {
                    Ok(shell) => (self.session, self.shell) = (Some(shell.pid), Some(shell)),
                    Err(error) => {
                        let message = format!("there is no bash or sh to run the setup lines: {error}");
                        self.outcome = Some(Err(Cause::new(CauseKind::Start, message)));
                    }
                }
            }
        }
        match &self.outcome {
            Some(outcome) => changes.clone_from(outcome),
            None => {
                self.waiting.extend(start.own_workers().iter().map(|worker| (worker.rank, worker.attempt)))
            }
        }
        self.outcome.is_some()
    }

    /// When workers are not to start after all, the lines go on, for the next attempt.
    fn on_command(&mut self, node: &Node, command: &NodeCommand) {
        if let NodeCommand::Stop(Stop { ranks, .. }) = command {
            // What a line that hangs has printed is the only clue to why.
            self.log_output(node, |rank| ranks.contains(&rank), true);
            self.waiting.retain(|rank, _| !ranks.contains(rank));
        }
    }

    fn on_exit(&mut self, node: &Node, pid: i32, status: ExitStatus) {
        let Some(shell) = self.shell.as_mut().filter(|shell| shell.pid == pid) else { return };
        let unreadable =
            |error| Cause::new(CauseKind::Start, format!("cannot read what the setup did: {error}"));
        let outcome = shell.outcome(status).map_err(unreadable).flatten();
        self.log_output(node, |_| true, outcome.is_err());
        (self.shell, self.outcome) = (None, Some(outcome));
    }

    fn owns(&self, child: &Stat) -> bool {
        self.session == Some(child.session)
    }
}

impl Setup {
    /// Puts what is new of the lines' output in the stderr of the first waiting worker that `is_chosen`.
    fn log_output(&mut self, node: &Node, is_chosen: impl Fn(u32) -> bool, is_last: bool) {
        let first = self.waiting.iter().find(|(rank, _)| is_chosen(**rank));
        let Some((shell, (&rank, &attempt))) = self.shell.as_mut().zip(first) else { return };
        let origin = Origin { attempt, rank, stream: Stream::Stderr };
        let (output, end) = (shell.output.clone(), shell.output.metadata().map_or(0, |file| file.len()));
        let start = std::mem::replace(&mut shell.logged, end);
        node.log_forwarder.queue(move |pipes| {
            for offset in (start..end).step_by(BLOCK_BYTES) {
                let mut block = vec![0; BLOCK_BYTES.min((end - offset) as usize)];
                if output.read_exact_at(&mut block, offset).is_ok() {
                    pipes.sink.output(origin, &block);
                }
            }
            if is_last {
                pipes.sink.close(origin);
            }
            pipes.sink.flush();
        });
    }
}

struct Shell {
    pid: i32,
    lines: Vec<String>,
    /// Files, not pipes: what a line leaves in the background may hold them for good.
    output: Arc<File>,
    logged: u64,
    /// The variables before, a mark for each line that was begun, one more at the end, and the variables after.
    report: File,
}

impl Shell {
    fn start(start: &Start, env: &Env) -> io::Result<Self> {
        let [output, report] =
            ["setup-output", "setup-report"].map(|name| memfd_create(name, MFdFlags::MFD_CLOEXEC));
        let (output, report) = (File::from(output?), File::from(report?));
        let bash = which::which("bash").ok().or_else(|| which::which("/bin/bash").ok());
        let mut command = Command::new(bash.unwrap_or_else(|| "/bin/sh".into()));
        command.arg("-c").arg(script(&start.setup)).current_dir(&start.work_dir).envs(&start.env).envs(env);
        let assigned = start.workers.iter().take(1).flat_map(|worker| &worker.env);
        command.envs(assigned.filter(|(name, _)| SHARED.contains(&name.as_str())));
        command.stdin(report.try_clone()?).stdout(output.try_clone()?).stderr(output.try_clone()?);
        spawn::tie_to_agent(&mut command);
        Ok(Self {
            pid: command.spawn()?.id() as i32,
            lines: start.setup.clone(),
            output: Arc::new(output),
            logged: 0,
            report,
        })
    }

    fn outcome(&mut self, status: ExitStatus) -> io::Result<Outcome> {
        let mut report = Vec::new();
        self.report.rewind()?;
        self.report.read_to_end(&mut report)?;
        let entries: Vec<&[u8]> = report.split(|byte| *byte == 0).collect();
        let parts: Vec<&[&[u8]]> = entries.split(|entry| *entry == b"line").collect();
        let begun = parts.len() - 1;
        if status.success() && begun > self.lines.len() {
            return Ok(Ok(changes(parts[0], parts[begun])));
        }

        let mut cause = postmortem::examine_output(status, &self.output).unwrap_or_else(|| {
            Cause::new(CauseKind::Start, "ended the shell; leave out `exit` and `exec`")
                .exit_code(exit::BROKEN)
        });
        let subject = match begun.checked_sub(1).and_then(|index| self.lines.get(index)) {
            Some(line) => format!("the setup line `{}`", postmortem::clip(&line.trim().replace('\n', "; "))),
            None => "the setup's shell".to_owned(),
        };
        // Module systems say what is wrong first, and end with general advice.
        if let Some(error) = cause.stderr.iter().find(|line| line.to_lowercase().contains("error"))
            && cause.message.starts_with("exited ")
        {
            cause.message = format!("exited with status {}: {}", cause.exit_code, error.trim());
        }
        let is_a_verb = ["exited ", "ended "].iter().any(|verb| cause.message.starts_with(verb));
        cause.message = format!("{subject}{} {}", if is_a_verb { "" } else { " failed:" }, cause.message);
        cause.kind = CauseKind::Start;
        Ok(Err(cause))
    }
}

/// The report comes as stdin, and is closed for the lines themselves.
fn script(lines: &[String]) -> String {
    let mut script = "exec 7<&0 </dev/null\ncommand -p env -0 >&7 || exit\n".to_owned();
    script += DEFINE_MODULE;
    script += "runyard_mark() { printf 'line\\0' >&7; }\nrunyard_check() { [ $1 = 0 ] || exit $1; }\n";
    for line in lines {
        // A block stops at its first failure. Alone, `set -e` would also break scripts that a line sources.
        let (strict, lax) = if line.trim().contains('\n') { ("set -e; ", "; set +e") } else { ("", "") };
        let quoted = line.replace('\'', r"'\''");
        script += &format!("runyard_mark; {strict}eval '{quoted}' 7>&-; runyard_check $?{lax}\n");
    }
    script + "runyard_mark; command -p env -0 >&7\n"
}

fn changes(before: &[&[u8]], after: &[&[u8]]) -> Changes {
    let variables = |entries: &[&[u8]]| -> Changes {
        let variable = |entry: &&[u8]| {
            let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
            Some((OsStr::from_bytes(name).to_owned(), Some(OsStr::from_bytes(&value[1..]).to_owned())))
        };
        entries.iter().filter_map(variable).collect()
    };
    let (before, after) = (variables(before), variables(after));
    let mut changes: Changes = before.keys().map(|name| (name.clone(), None)).chain(after).collect();
    changes.retain(|name, value| before.get(name) != Some(value) && SHELLS_OWN.iter().all(|own| name != own));
    changes
}
