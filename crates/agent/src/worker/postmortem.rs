//! Works out why a worker failed, from its status and the end of its stderr.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::job;
use runyard_host::ports;
use runyard_proto::control::{Blame, Failure};

const LINES_KEPT: usize = 15;
const LINE_BYTES: usize = 400;
const TAIL_BYTES: usize = 64 << 10;
const ERROR_FILE_BYTES: u64 = 1 << 20;

/// What gloo, NCCL, torch's store and plain sockets say when the other end has died, in lower case.
const LOST_PEER: &[&str] = &[
    "socket closed",
    "closed by peer",
    "reset by peer",
    "connectionreseterror",
    "broken pipe",
    "brokenpipeerror",
    "remote process exited",
    "ncclremoteerror",
    "distnetworkerror",
    "connection was likely closed",
];

const MPI_LOST_PEER: &str = "*** An error occurred in Socket closed";

/// What libraries print as a process ends, whatever it has failed of.
const AFTERWORDS: &[&str] = &[
    "Warning: ",
    "warnings.warn(",
    "HYDRA_FULL_ERROR",
    "wandb: ",
    "for more information",
    "terminate called without an active exception",
];

pub(crate) struct Death<'a> {
    pub status: ExitStatus,
    pub stderr: &'a [u8],
    /// The kernel killed something in this cgroup for memory while the worker ran.
    pub out_of_memory: bool,
    pub listened_on: Option<u16>,
}

pub(crate) fn examine(death: &Death<'_>) -> Option<Failure> {
    if death.status.success() {
        return None;
    }
    let text = String::from_utf8_lossy(death.stderr);
    // A terminal shows only the last redraw of a progress bar.
    let lines: Vec<&str> = text
        .lines()
        .filter_map(|line| line.rsplit('\r').find(|shown| !shown.trim().is_empty()))
        .map(str::trim_end)
        .collect();
    let said = || lines.iter().rev().map(|line| without_prefix(line).trim_start());
    let last_line =
        said().find(|line| !AFTERWORDS.iter().any(|words| line.contains(words))).or(said().next());

    let (mut cause, last_words) = match death.status.signal() {
        // The agent has ended it, and has said why.
        Some(libc::SIGIO)
            if let Some(reason) = lines.iter().rev().find_map(|line| line.split_once("runyard: ")) =>
        {
            (Cause::new(CauseKind::Exit, clip(reason.1)).exit_code(128 + libc::SIGIO as u8), None)
        }
        Some(number) => {
            // An uncaught C++ exception, as NCCL's watchdog throws, ends in abort.
            let thrown = lines.iter().rev().find_map(|line| line.trim_start().strip_prefix("what():"));
            let thrown = thrown.map(str::trim).filter(|_| number == libc::SIGABRT);
            (killed(number, thrown, death.out_of_memory), thrown)
        }
        None => {
            let code = death.status.code().unwrap_or(1) as u8;
            // Python exits 1 on an uncaught exception. With another status, an earlier traceback was handled.
            let gives_a_reason = last_line
                .is_some_and(|line| ["error: ", "fatal: "].iter().any(|start| line.starts_with(start)));
            let exception = python_exception(&lines)
                .filter(|(exception, _)| (code == 1 && !gives_a_reason) || Some(*exception) == last_line);
            let mut cause = match (exception, last_line) {
                // A shell reports a child's SIGKILL as 137.
                _ if code == 137 && death.out_of_memory => killed(libc::SIGKILL, None, true),
                (Some((exception, Some(next))), _) if exception.ends_with(':') => {
                    Cause::new(CauseKind::Exit, clip(&format!("{exception} {next}")))
                }
                (Some((exception, _)), _) => Cause::new(CauseKind::Exit, clip(exception)),
                (None, Some(line)) => {
                    Cause::new(CauseKind::Exit, format!("exited with status {code}: {}", clip(line)))
                }
                (None, None) => Cause::new(CauseKind::Exit, format!("exited with status {code}")),
            };
            if let Some(first) = exception.and_then(|(exception, _)| interrupted_exception(&lines, exception))
            {
                cause.message += &format!(", while handling {}", clip(first));
            }
            (cause.exit_code(code), exception.map(|(exception, _)| exception).or(last_line))
        }
    };
    cause.stderr = lines[lines.len().saturating_sub(LINES_KEPT)..].iter().map(|line| clip(line)).collect();
    // Open MPI says so in the first line of several.
    let last_words =
        cause.stderr.iter().map(String::as_str).find(|line| line.contains(MPI_LOST_PEER)).or(last_words);
    let blame = blame(&last_words.unwrap_or_default().to_lowercase(), death);
    Some(Failure { cause, blame })
}

/// For a helper process whose stdout and stderr are in a file.
pub(crate) fn examine_output(status: ExitStatus, output: &File) -> Option<Cause> {
    let (mut tail, length) = (vec![0; TAIL_BYTES], output.metadata().map_or(0, |file| file.len()));
    let count = output.read_at(&mut tail, length.saturating_sub(TAIL_BYTES as u64)).unwrap_or(0);
    let death = Death { status, stderr: &tail[..count], out_of_memory: false, listened_on: None };
    examine(&death).map(|failure| failure.cause)
}

/// What torch's `@record` has written to a worker's error file, which no later output can bury.
pub(crate) fn recorded_traceback(file: &Path) -> Option<Vec<u8>> {
    let error: serde_json::Value =
        serde_json::from_reader(BufReader::new(File::open(file).ok()?.take(ERROR_FILE_BYTES))).ok()?;
    let message = &error["message"];
    let places = [&message["extraInfo"]["py_callstack"], &message["message"], message];
    places.into_iter().find_map(|text| text.as_str()).map(Vec::from)
}

/// `stderr`, unless other threads or processes have printed so much since that `traceback` is not its last.
pub(crate) fn with_traceback(stderr: Vec<u8>, traceback: Option<String>) -> Vec<u8> {
    let exception =
        |text: &str| python_exception(&Vec::from_iter(text.lines())).map(|found| found.0.to_owned());
    let is_buried = |traceback: &String| exception(traceback) != exception(&String::from_utf8_lossy(&stderr));
    traceback.filter(is_buried).map_or(stderr, String::into_bytes)
}

/// What to tell of a worker that was asked for a checkpoint, if it ended in a way that shows a fault.
pub(crate) fn failed_checkpoint(
    rank: u32,
    signal: job::Signal,
    status: ExitStatus,
    stderr: &[u8],
) -> Option<String> {
    let Failure { cause, blame } =
        examine(&Death { status, stderr, out_of_memory: false, listened_on: None })?;
    // Many scripts leave their handler by the signal itself, or with a status or an exception that only means "stopped".
    let is_usual = status.signal() == Some(signal.number())
        || cause.message.starts_with("exited with status")
        || ["KeyboardInterrupt", "SIGTERM", "SignalException"]
            .iter()
            .any(|word| cause.message.contains(word));
    let advice = cause.advice().map(|advice| format!("; {advice}")).unwrap_or_default();
    (!is_usual && blame == Blame::Itself).then(|| {
        format!(
            "rank {rank} failed after SIG{signal}, and may have written no checkpoint: {}{advice}",
            cause.message
        )
    })
}

fn killed(number: i32, thrown: Option<&str>, out_of_memory: bool) -> Cause {
    let name =
        Signal::try_from(number).map_or_else(|_| format!("signal {number}"), |signal| signal.to_string());
    let mut cause = match thrown {
        _ if number == libc::SIGKILL && out_of_memory => {
            Cause::new(CauseKind::Oom, "killed by SIGKILL: out of memory")
        }
        Some(thrown) => Cause::new(CauseKind::Signal, format!("killed by {name}: {}", clip(thrown))),
        None => Cause::new(CauseKind::Signal, format!("killed by {name}")),
    };
    cause.signal = Some(name);
    cause.exit_code(128 + number as u8)
}

fn is_lost_peer(lower_case: &str) -> bool {
    LOST_PEER.iter().any(|words| lower_case.contains(words))
}

fn blame(last_words: &str, death: &Death<'_>) -> Blame {
    let could_not_bind = last_words.contains("address already in use") || last_words.contains("eaddrinuse");
    let clashed =
        |port: u16| could_not_bind && (last_words.contains(&port.to_string()) || ports::is_held(port));
    if death.listened_on.is_some_and(clashed) {
        Blame::PortClash
    } else if death.status.signal() == Some(libc::SIGPIPE) || is_lost_peer(last_words) {
        Blame::Peer
    } else {
        Blame::Itself
    }
}

/// The line that names the exception of the last traceback, and the line after it. A connection that is lost while another
/// exception is handled, as in a `finally` that waits for the peers, does not take its place.
fn python_exception<'a>(lines: &[&'a str]) -> Option<(&'a str, Option<&'a str>)> {
    let (mut exception, mut in_traceback, mut ignored, mut is_chained) = (None, false, false, false);
    let mut lines = lines.iter().map(|line| without_prefix(line)).peekable();
    while let Some(line) = lines.next() {
        if line.starts_with("Exception ignored") {
            // Raised while Python shuts down, after the one that matters.
            ignored = true;
        } else if line.starts_with("During handling of the above exception") {
            is_chained = true;
        } else if line.starts_with("  File \"") {
            in_traceback = true;
        } else if in_traceback && !line.is_empty() && !line.starts_with(' ') {
            ignored |= is_chained && exception.is_some() && is_lost_peer(&line.to_lowercase());
            exception = if ignored { exception } else { Some((line, lines.peek().map(|next| next.trim()))) };
            (in_traceback, ignored, is_chained) = (false, false, false);
        }
    }
    exception
}

/// The exception whose `finally` or `except` has failed with `last`, unless that raised it on purpose.
fn interrupted_exception<'a>(lines: &[&'a str], last: &str) -> Option<&'a str> {
    let end = lines.iter().rposition(|line| without_prefix(line) == last)?;
    let start = lines[..end].iter().rposition(|line| without_prefix(line).starts_with("Traceback "))?;
    let is_chained = lines[start.saturating_sub(2)..start]
        .iter()
        .any(|line| line.contains("During handling of the above"));
    let is_meant = lines[start..end]
        .iter()
        .rev()
        .take(2)
        .any(|line| without_prefix(line).trim_start().starts_with("raise "));
    python_exception(&lines[..start]).filter(|_| is_chained && !is_meant).map(|(first, _)| first)
}

/// Drops the `[rank3]: ` that torch puts before a traceback's lines, and the margin of an exception group.
fn without_prefix(line: &str) -> &str {
    let ranked = line
        .strip_prefix("[rank")
        .and_then(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("]:"));
    let line = ranked.map_or(line, |rest| rest.strip_prefix(' ').unwrap_or(rest));
    line.trim_start().strip_prefix("| ").unwrap_or(line)
}

pub(crate) fn clip(line: &str) -> String {
    if line.len() <= LINE_BYTES {
        line.to_owned()
    } else {
        format!("{}...", &line[..line.floor_char_boundary(LINE_BYTES)])
    }
}

pub(crate) fn cannot_run(program: impl std::fmt::Display, error: &io::Error) -> Cause {
    let (advice, code) = match error.kind() {
        io::ErrorKind::NotFound => {
            ("; the interpreter on its #! line is missing, or that line ends in CRLF", exit::NOT_FOUND)
        }
        _ => ("", exit::CANNOT_EXECUTE),
    };
    let message = format!("cannot run {program}: {error}{advice}");
    Cause::new(CauseKind::Start, message).exit_code(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACEBACK: &str =
        "Traceback (most recent call last):\n  File \"a.py\", line 1, in <module>\n    f()\n";

    fn after(raw_status: i32, stderr: &str) -> (String, Blame) {
        let status = ExitStatus::from_raw(raw_status);
        let failure = examine(&Death {
            status,
            stderr: stderr.as_bytes(),
            out_of_memory: false,
            listened_on: Some(21_345),
        })
        .unwrap();
        (failure.cause.message, failure.blame)
    }

    #[test]
    fn the_exception_is_found_among_other_lines() {
        let bad_batch = format!("{TRACEBACK}ValueError: bad batch\n");
        for stderr in [
            format!("10%\r20%\r{bad_batch}"),
            format!(
                "{bad_batch}[rank0]:[W1225 ProcessGroupNCCL.cpp:1] Warning: destroy_process_group() was not called\n"
            ),
            format!("{bad_batch}Exception ignored in: <function f>\n{TRACEBACK}TypeError: late\n"),
            bad_batch.lines().map(|line| format!("[rank12]: {line}\r\n")).collect(),
            bad_batch.lines().map(|line| format!("    | {line}\n")).collect(),
        ] {
            assert_eq!(after(1 << 8, &stderr), ("ValueError: bad batch".into(), Blame::Itself), "{stderr}");
        }
    }

    #[test]
    fn what_follows_the_first_real_error_is_not_the_cause() {
        let stderr = format!(
            "{TRACEBACK}ValueError: bad batch\n\nDuring handling of the above exception, another exception occurred:\n\n\
             {TRACEBACK}RuntimeError: Connection closed by peer\n"
        );
        assert_eq!(after(1 << 8, &stderr), ("ValueError: bad batch".into(), Blame::Itself));
        let stderr = stderr.replace("RuntimeError: Connection closed by peer", "NameError: x");
        assert_eq!(after(1 << 8, &stderr).0, "NameError: x, while handling ValueError: bad batch");
        assert_eq!(after(1 << 8, &stderr.replace("f()", "raise x")).0, "NameError: x");
        assert_eq!(
            after(1 << 8, &format!("{stderr}error: no data\n")).0,
            "exited with status 1: error: no data"
        );
        let stderr = "no such dataset\nwandb: View run at: x\na.py:3: UserWarning: leaked\n  warnings.warn('leaked')\n";
        assert_eq!(after(2 << 8, stderr).0, "exited with status 2: no such dataset");
    }

    #[test]
    fn a_message_that_starts_on_the_next_line_is_kept() {
        let stderr = format!("{TRACEBACK}RuntimeError: Error(s) in loading state_dict:\n\tMissing key(s)\n");
        assert_eq!(after(1 << 8, &stderr).0, "RuntimeError: Error(s) in loading state_dict: Missing key(s)");
    }

    #[test]
    fn a_handled_exception_is_not_the_cause() {
        let stderr = format!("{TRACEBACK}ConnectionResetError: retrying\nloss is nan\n");
        assert_eq!(after(3 << 8, &stderr), ("exited with status 3: loss is nan".into(), Blame::Itself));
        assert_eq!(after(libc::SIGSEGV, &stderr), ("killed by SIGSEGV".into(), Blame::Itself));
    }

    #[test]
    fn lost_peers_and_taken_ports_are_not_the_workers_fault() {
        let gloo =
            format!("{TRACEBACK}RuntimeError: [pair.cc:544] Connection closed by peer [127.0.0.1]:4242\n");
        assert_eq!(after(1 << 8, &gloo).1, Blame::Peer);
        let nccl =
            "terminate called after throwing\n  what():  NCCL error: remote process exited\nframe #0: ...\n";
        assert_eq!(
            after(libc::SIGABRT, nccl),
            ("killed by SIGABRT: NCCL error: remote process exited".into(), Blame::Peer)
        );
        let mpi = "[n:0] *** An error occurred in Socket closed\n[n:0] ***    and MPI will try to terminate your MPI job as well)\n";
        assert_eq!(after(14 << 8, mpi).1, Blame::Peer);
        let store = format!("{TRACEBACK}torch.distributed.DistNetworkError: port: 21345, name: EADDRINUSE\n");
        assert_eq!(after(1 << 8, &store).1, Blame::PortClash);
    }
}
