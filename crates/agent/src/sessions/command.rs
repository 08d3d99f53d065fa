//! A command in a worker's folder and variables, on pipes or on a terminal.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use runyard_core::cause::exit;
use runyard_core::job;
use runyard_host::{processes, program, terminal};
use runyard_wire::sessions::{Frame, Incoming, Outgoing, Terminal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{oneshot, watch};

use super::{Refusal, SessionWorker, Sessions};
use crate::worker::spawn::tie_to_agent;

const SHELL: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
/// What a command has left in the background may hold its output open. That is given up after this much silence.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

pub(super) struct Started {
    pid: i32,
    ended: oneshot::Receiver<ExitStatus>,
    stdin: pipe::Sender,
    stdout: pipe::Receiver,
    stderr: Option<pipe::Receiver>,
}

pub(super) fn start(
    sessions: &Sessions,
    worker: &SessionWorker,
    words: &[String],
    terminal: Option<Terminal>,
) -> Result<Started, Refusal> {
    let place = &worker.surroundings;
    let words = if words.is_empty() { SHELL.map(String::from).into() } else { words.to_vec() };
    let program = program::resolve(&job::Command::Words(words), &place.work_dir, place.variable("PATH"))
        .map_err(|missing| (missing.exit_code, missing.invalid.message))?;
    let mut command = Command::new(&program.path);
    command.arg0(&program.arguments[0]).args(&program.arguments[1..]);
    place.apply_to(&mut command, &worker.variables);
    tie_to_agent(&mut command);
    let (sender, ended) = oneshot::channel();
    let started = spawn(command, terminal, ended)
        .map_err(|error| (exit::BROKEN, format!("cannot run {}: {error}", program.path.display())))?;
    sessions.known().commands.insert(started.pid, Some(sender));
    Ok(started)
}

// The main loop reaps every child.
#[allow(clippy::zombie_processes)]
fn spawn(
    mut command: Command,
    terminal: Option<Terminal>,
    ended: oneshot::Receiver<ExitStatus>,
) -> io::Result<Started> {
    let Some(Terminal { kind, rows, columns }) = terminal else {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let end = |end: Option<OwnedFd>| end.ok_or(io::ErrorKind::BrokenPipe);
        return Ok(Started {
            pid: child.id() as i32,
            ended,
            stdin: pipe::Sender::from_owned_fd(end(child.stdin.map(Into::into))?)?,
            stdout: pipe::Receiver::from_owned_fd(end(child.stdout.map(Into::into))?)?,
            stderr: Some(pipe::Receiver::from_owned_fd(end(child.stderr.map(Into::into))?)?),
        });
    };
    let (ours, theirs) = terminal::open(rows, columns)?;
    fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    command.env("TERM", kind).stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(Errno::result(libc::ioctl(0, libc::TIOCSCTTY, 0)).map(drop)?)) };
    Ok(Started {
        pid: command.spawn()?.id() as i32,
        ended,
        stdin: pipe::Sender::from_owned_fd_unchecked(ours.try_clone()?)?,
        stdout: pipe::Receiver::from_owned_fd_unchecked(ours)?,
        stderr: None,
    })
}

impl Started {
    /// Returns when the command has ended, or has been sent SIGHUP because the client has gone.
    pub async fn serve(self, outgoing: &Outgoing, mut incoming: Incoming) {
        let Self { pid, ended, stdin, stdout, stderr } = self;
        let (tell, has_ended) = watch::channel(false);
        let inward = async {
            let mut stdin = Some(stdin);
            while let Some(frame) = incoming.recv().await {
                match (frame, &mut stdin) {
                    // The command need not read all.
                    (Frame::Data(data), Some(stdin)) => _ = stdin.write_all(&data).await,
                    (Frame::Resize { rows, columns }, Some(stdin)) => {
                        _ = terminal::resize(stdin, rows, columns)
                    }
                    _ => stdin = None,
                }
            }
        };
        let send = |from, frame| send_output(from, outgoing, frame, has_ended.clone());
        let wait = async {
            let status = ended.await;
            tell.send_replace(true);
            status
        };
        let out = async {
            let (status, ..) = tokio::join!(
                wait,
                send(Some(stdout), Frame::Data as fn(_) -> _),
                send(stderr, Frame::Stderr)
            );
            let code = status.map_or(exit::BROKEN, |status| processes::shell_status(status) as u8);
            let _ = outgoing.send(Frame::Exited(code)).await;
        };
        tokio::select! { () = out => return, () = inward => {}, () = outgoing.closed() => {} }
        if !*has_ended.borrow() {
            processes::signal(-pid, Signal::SIGHUP);
        }
    }
}

async fn send_output(
    from: Option<pipe::Receiver>,
    to: &Outgoing,
    frame: fn(Vec<u8>) -> Frame,
    mut has_ended: watch::Receiver<bool>,
) -> Option<()> {
    let (mut from, mut block) = (from?, vec![0; 64 << 10]);
    loop {
        let silence = async {
            let _ = has_ended.wait_for(|has_ended| *has_ended).await;
            tokio::time::sleep(LAST_OUTPUT).await;
        };
        let count = tokio::select! {
            biased;
            read = from.read(&mut block) => read.ok().filter(|count| *count > 0)?,
            () = silence => break,
        };
        to.send(frame(block[..count].to_vec())).await.ok()?;
    }
    // A server that was left running would die of SIGPIPE.
    tokio::spawn(async move { tokio::io::copy(&mut from, &mut tokio::io::sink()).await });
    Some(())
}
