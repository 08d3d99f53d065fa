//! The client's stdin, for a run's only worker.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{getpgrp, tcgetpgrp};

const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// Reads a terminal only while this process is in its foreground. Otherwise what is typed is meant for the shell,
/// and reading it would stop this process.
#[derive(Debug, Clone, Copy)]
pub struct Stdin;

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let stdin = io::stdin();
        while stdin.is_terminal() {
            let has_input =
                poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).is_ok();
            if has_input && !tcgetpgrp(&stdin).is_ok_and(|foreground| foreground != getpgrp()) {
                break;
            }
            std::thread::sleep(BACKGROUND_PAUSE);
        }
        Ok(nix::unistd::read(&stdin, buffer)?)
    }
}
