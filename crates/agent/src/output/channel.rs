//! What a worker's stdout and stderr lead into: a pipe, or a pseudo-terminal where the client has a terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use runyard_core::terminal::{Size, Terminals};

/// The agent's ends, and the worker's.
pub(crate) fn open([stdout, stderr]: Terminals) -> io::Result<([Option<OwnedFd>; 2], [OwnedFd; 2])> {
    let (stdout, stderr) = (open_one(stdout)?, open_one(stderr)?);
    Ok(([Some(stdout.0), Some(stderr.0)], [stdout.1, stderr.1]))
}

fn open_one(size: Option<Size>) -> io::Result<(OwnedFd, OwnedFd)> {
    match size.map(open_terminal) {
        Some(Ok(ends)) => return Ok(ends),
        Some(Err(error)) => tracing::debug!(%error, "a worker gets a pipe in place of a terminal"),
        None => {}
    }
    io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()))
}

/// It never becomes the worker's controlling terminal, so it sends no signals.
fn open_terminal(Size { columns, rows }: Size) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    grantpt(&ours)?;
    unlockpt(&ours)?;
    let theirs = File::options().write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&ours)?)?;
    let mut settings = tcgetattr(&theirs)?;
    // Each newline would get a carriage return.
    settings.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&theirs, SetArg::TCSANOW, &settings)?;
    runyard_host::terminal::resize(&theirs, rows, columns)?;
    Ok((ours.into(), theirs.into()))
}
