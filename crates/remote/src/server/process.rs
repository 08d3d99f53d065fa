//! The command's process, with pipes or a terminal as the client has them.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::termios::{LocalFlags, OutputFlags, SetArg, tcgetattr, tcsetattr};
use nix::unistd::Pid;
use runyard_host::processes::shell_status;
use runyard_host::terminal;

use super::login::Variables;
use crate::caller::{self, Caller};
use crate::channel::Channel;
use crate::message::{CONTROL, Event, Input, Output, Request, Terminal};

/// What the command has left running may hold its output open.
const LAST_OUTPUT_MILLIS: u8 = 200;

pub(super) struct Handle {
    pid: Pid,
    terminal: Option<OwnedFd>,
    is_closed: [AtomicBool; 2],
}

pub(super) struct Process {
    child: Child,
    pub handle: Arc<Handle>,
    pub stdin: Option<ProcessStdin>,
    pub ids: Option<PipeReader>,
    outputs: Vec<(Output, File)>,
}

pub(super) struct ProcessStdin {
    file: File,
    is_terminal: bool,
}

impl Handle {
    pub fn signal(&self, signal: Signal) {
        let _ = kill(self.pid, signal);
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.terminal.iter().for_each(|ours| _ = terminal::resize(ours, rows, columns));
    }

    pub fn close(&self, stream: Output) {
        self.is_closed[stream as usize].store(true, Ordering::Relaxed);
    }
}

/// Our end, and the command's.
fn open_terminal(terminal: Terminal) -> io::Result<(OwnedFd, OwnedFd)> {
    let (ours, theirs) = terminal::open(terminal.rows, terminal.columns)?;
    if !terminal.is_interactive {
        // The client's terminal does these.
        let mut settings = tcgetattr(&theirs)?;
        settings.local_flags.remove(LocalFlags::ECHO | LocalFlags::ISIG);
        settings.output_flags.remove(OutputFlags::OPOST);
        tcsetattr(&theirs, SetArg::TCSANOW, &settings)?;
    }
    Ok((ours, theirs))
}

impl Process {
    pub fn start(request: &Request, variables: &Variables, folder: Option<&Path>) -> io::Result<Self> {
        let (ours, theirs) = request.terminal.map(open_terminal).transpose()?.unzip();
        let streams = request.terminal.map_or([false; 3], |terminal| terminal.streams);
        let copy = |end: &Option<OwnedFd>| end.as_ref().ok_or(io::ErrorKind::NotFound)?.try_clone();
        let mut outputs = Vec::new();
        if streams[1] || streams[2] {
            outputs.push((if streams[1] { Output::Stdout } else { Output::Stderr }, copy(&ours)?.into()));
        }
        let mut open = |stream: Output| -> io::Result<OwnedFd> {
            if streams[1 + stream as usize] {
                return copy(&theirs);
            }
            let (reader, writer) = io::pipe()?;
            outputs.push((stream, OwnedFd::from(reader).into()));
            Ok(writer.into())
        };
        let stdout = open(Output::Stdout)?;
        let stderr = if request.joins_output { stdout.try_clone()? } else { open(Output::Stderr)? };
        let (stdin, their_stdin) = match (request.has_stdin, streams[0]) {
            (_, true) => (Some(copy(&ours)?), Stdio::from(copy(&theirs)?)),
            (true, false) => io::pipe().map(|(reader, writer)| (Some(writer.into()), reader.into()))?,
            (false, false) => (None, Stdio::null()),
        };

        let (ids, their_ids) = io::pipe()?;
        let caller = Caller { pipe: their_ids.as_raw_fd(), attachments: request.attachments.clone() };
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(&request.words)
            .env_clear()
            .envs(variables)
            .env(caller::VARIABLE, serde_json::to_string(&caller)?);
        if let Some(folder) = folder {
            command.current_dir(folder).env("PWD", folder);
        }
        command.stdin(their_stdin).stdout(stdout).stderr(stderr);
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                nix::unistd::setsid()?;
                [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP]
                    .into_iter()
                    .try_for_each(|it| signal(it, SigHandler::SigDfl).map(drop))?;
                if let Some(terminal) = &theirs {
                    Errno::result(libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0))?;
                }
                Ok(fcntl(&their_ids, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)
            });
        }
        let child = command.spawn()?;
        let handle =
            Handle { pid: Pid::from_raw(child.id() as i32), terminal: ours, is_closed: Default::default() };
        let stdin = stdin.map(|file| ProcessStdin { file: file.into(), is_terminal: streams[0] });
        Ok(Self { child, handle: Arc::new(handle), stdin, ids: Some(ids), outputs })
    }

    /// Sends all of its output, and returns its status. `on_exit` is called as soon as its id is free.
    pub fn wait(mut self, channel: &Channel, on_exit: impl FnOnce()) -> io::Result<u8> {
        let (has_ended, handle) = (&AtomicBool::new(false), &self.handle);
        std::thread::scope(|scope| {
            for (stream, mut file) in self.outputs {
                scope.spawn(move || {
                    let mut block = vec![0; 64 << 10];
                    while !handle.is_closed[stream as usize].load(Ordering::Relaxed) {
                        let had_ended = has_ended.load(Ordering::Relaxed);
                        match poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], LAST_OUTPUT_MILLIS) {
                            Ok(0) if had_ended => break,
                            Ok(1) => match file.read(&mut block) {
                                Ok(count @ 1..) => {
                                    channel.send(CONTROL, &Event::Output(stream, block[..count].to_vec()))
                                }
                                _ => break,
                            },
                            _ => {}
                        }
                    }
                });
            }
            let status = self.child.wait();
            on_exit();
            has_ended.store(true, Ordering::Relaxed);
            Ok(shell_status(status?) as u8)
        })
    }
}

impl ProcessStdin {
    /// If the client goes before the end, the input stays open, since a part must not pass for the whole.
    pub fn fill(mut self, mut next: impl FnMut() -> Option<Input>) {
        loop {
            match next() {
                Some(Input::Stdin(bytes)) => drop(self.file.write_all(&bytes)),
                Some(_) if self.is_terminal => return drop(self.file.write_all(b"\x04")),
                Some(_) => return,
                None => return std::mem::forget(self),
            }
        }
    }
}
