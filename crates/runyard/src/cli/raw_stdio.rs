//! This process's stdout and stderr, unbuffered, with a way to tell from another thread that they are stuck.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::Winsize;
use runyard_core::terminal::{Size, Terminals};

/// Those of this process.
pub(super) fn terminals() -> Terminals {
    let size = |fd: BorrowedFd<'_>| {
        let mut size = Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: this request writes one `winsize`.
        let status = unsafe { nix::libc::ioctl(fd.as_raw_fd(), nix::libc::TIOCGWINSZ, &raw mut size) };
        (status == 0).then_some(Size { columns: size.ws_col, rows: size.ws_row })
    };
    [size(io::stdout().as_fd()), size(io::stderr().as_fd())]
}

/// Counts the starts and ends of writes, so it is odd during one.
#[derive(Debug, Clone, Default)]
pub(super) struct WriteCounter(Arc<AtomicU64>);

impl WriteCounter {
    /// Waits for `time`, and says whether one write took all of it.
    pub fn stalls_for(&self, time: Duration) -> bool {
        let before = self.0.load(Ordering::Relaxed);
        std::thread::sleep(time);
        before % 2 == 1 && self.0.load(Ordering::Relaxed) == before
    }
}

pub(super) struct RawStdio {
    fd: OwnedFd,
    activity: WriteCounter,
}

impl RawStdio {
    pub fn standard() -> io::Result<([Self; 2], WriteCounter)> {
        let activity = WriteCounter::default();
        let fds = [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?];
        Ok((fds.map(|fd| Self { fd, activity: activity.clone() }), activity))
    }

    /// For both of the workers' streams.
    pub fn twice(self) -> io::Result<[Self; 2]> {
        Ok([Self { fd: self.fd.try_clone()?, activity: self.activity.clone() }, self])
    }

    pub fn is_terminal(&self) -> bool {
        io::IsTerminal::is_terminal(&self.fd)
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        let identity =
            |stream: &Self| nix::sys::stat::fstat(&stream.fd).map(|file| (file.st_dev, file.st_ino));
        identity(self) == identity(other)
    }
}

impl Write for RawStdio {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.activity.0.fetch_add(1, Ordering::Relaxed);
        let written = loop {
            match nix::unistd::write(&self.fd, bytes) {
                // Another program on the same terminal or pipe may have made it non-blocking.
                Err(nix::Error::EAGAIN) => {
                    _ = poll(&mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)
                }
                written => break written,
            }
        };
        self.activity.0.fetch_add(1, Ordering::Relaxed);
        Ok(written?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
