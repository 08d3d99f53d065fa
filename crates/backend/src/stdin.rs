//! The client's stdin, for a run's only worker.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::{SFlag, fstat};
use nix::unistd::{getpgrp, tcgetpgrp};
use runyard_proto::stdin::Framed;
use runyard_record::StdinSource;

const POLL_MILLIS: u8 = 200;
/// A hang-up also kills what writes to a pipe, and may be noticed this much later than that pipe's end.
const HANGUP_RACE: Duration = Duration::from_millis(100);

static HAS_HUNG_UP: AtomicBool = AtomicBool::new(false);

/// Reads a terminal only while this process is in its foreground. Otherwise what is typed is meant for the shell,
/// and reading it would stop this process.
#[derive(Debug, Clone, Copy)]
pub struct Stdin;

impl Stdin {
    /// From now on a terminal has ended and a pipe has broken off. A file can still be read whole.
    pub fn hang_up(self) {
        HAS_HUNG_UP.store(true, Ordering::Relaxed);
    }

    /// Whether it is a file or a pipe that has not ended.
    pub fn may_have_data(self) -> bool {
        let examine = || {
            let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            let found = file.metadata()?;
            if !found.file_type().is_fifo() {
                return Ok(found.is_file() && file.stream_position()? < found.len());
            }
            let mut pipe = [PollFd::new(file.as_fd(), PollFlags::POLLIN)];
            poll(&mut pipe, 0_u8)?;
            Ok::<_, io::Error>(pipe[0].revents() != Some(PollFlags::POLLHUP))
        };
        examine().unwrap_or(false)
    }

    /// The flag for an agent whose own stdin gets what [`Self::for_attach`] gives.
    pub fn attach_flag(self) -> &'static str {
        if self.is_terminal() { "--stdin=terminal" } else { "--stdin=framed" }
    }

    /// What to send on a connection whose end could also mean that this process has died.
    pub fn for_attach(self) -> Box<dyn Read + Send> {
        if self.is_terminal() { Box::new(self) } else { Box::new(Framed::new(self.open())) }
    }
}

/// Reads a file without moving the offset that it shares with the caller's shell.
struct Aside(File, u64);

impl Read for Aside {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

/// All of stdin, if that can be had without taking it from a `while read` loop that runs this command.
fn copy_of_stdin() -> Option<Box<dyn Read + Send>> {
    let mut file = File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    let kind = file.metadata().ok()?.file_type();
    if kind.is_file() {
        let start = file.stream_position().ok()?;
        return Some(Box::new(Aside(file, start)));
    }
    let has_ended =
        kind.is_fifo() && poll(&mut [PollFd::new(file.as_fd(), PollFlags::empty())], POLL_MILLIS) == Ok(1);
    let capacity = fcntl(&file, FcntlArg::F_GETPIPE_SZ).ok().filter(|_| has_ended)?;
    let (mut copy, into_copy) = io::pipe().ok()?;
    fcntl(&copy, FcntlArg::F_SETPIPE_SZ(capacity)).ok()?;
    // SAFETY: the call is given no memory.
    let count = unsafe { nix::libc::tee(file.as_raw_fd(), into_copy.as_raw_fd(), capacity as usize, 0) };
    let mut bytes = vec![0; usize::try_from(count).ok()?];
    copy.read_exact(&mut bytes).ok()?;
    std::thread::sleep(HANGUP_RACE);
    (!HAS_HUNG_UP.load(Ordering::Relaxed)).then(|| Box::new(io::Cursor::new(bytes)) as _)
}

impl StdinSource for Stdin {
    fn open(self) -> Box<dyn Read + Send> {
        copy_of_stdin().unwrap_or_else(|| Box::new(self))
    }

    fn is_terminal(&self) -> bool {
        // One that has hung up no longer says that it is one.
        io::stdin().is_terminal() || nix::sys::termios::tcgetattr(io::stdin()) == Err(Errno::EIO)
    }
}

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (stdin, is_terminal) = (io::stdin(), self.is_terminal());
        let kind = SFlag::from_bits_truncate(fstat(&stdin)?.st_mode) & SFlag::S_IFMT;
        let is_pipe = [SFlag::S_IFIFO, SFlag::S_IFSOCK].contains(&kind);
        let broken = || is_pipe && HAS_HUNG_UP.load(Ordering::Relaxed);
        while !broken() {
            if is_terminal && HAS_HUNG_UP.load(Ordering::Relaxed) {
                return Ok(0);
            }
            if poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], POLL_MILLIS) != Ok(1) {
                continue;
            }
            if is_terminal && tcgetpgrp(&stdin).is_ok_and(|foreground| foreground != getpgrp()) {
                std::thread::sleep(Duration::from_millis(POLL_MILLIS.into()));
                continue;
            }
            match nix::unistd::read(&stdin, buffer) {
                Err(Errno::EINTR | Errno::EAGAIN) => {}
                // nohup leaves a stdin that cannot be read.
                Err(Errno::EBADF) => return Ok(0),
                Err(Errno::EIO) if is_terminal => return Ok(0),
                Ok(0) if is_pipe => {
                    std::thread::sleep(HANGUP_RACE);
                    if !broken() {
                        return Ok(0);
                    }
                }
                read => return Ok(read?),
            }
        }
        Err(io::Error::other("the command that was sending it has lost its terminal"))
    }
}
