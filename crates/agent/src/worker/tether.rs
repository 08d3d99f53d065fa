//! Has the kernel kill a worker's process group when the agent ends, even if no process of runyard's is left to do it.

use std::collections::BTreeSet;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;

use runyard_host::processes;

pub(crate) const F_SETSIG: i32 = 10;

/// Whichever end of this pipe is closed first, the other end signals its owner. See O_ASYNC in fcntl(2).
#[derive(Debug)]
pub(crate) struct Tether {
    _ends: (PipeReader, PipeWriter),
}

impl Tether {
    /// One for each process group below a worker, other than its own.
    pub fn for_groups_below(worker: i32) -> Vec<Self> {
        let groups = BTreeSet::from_iter(processes::descendants(worker).iter().map(|process| process.pgrp));
        groups.into_iter().filter(|group| *group != worker && *group > 1).flat_map(Self::new).collect()
    }

    pub fn new(group: i32) -> io::Result<Self> {
        let ends = io::pipe()?;
        for end in [ends.0.as_raw_fd(), ends.1.as_raw_fd()] {
            for (command, argument) in
                [(libc::F_SETOWN, -group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
            {
                // SAFETY: the descriptor is open, and each of these commands takes a number.
                nix::errno::Errno::result(unsafe { libc::fcntl(end, command, argument) })?;
            }
        }
        Ok(Self { _ends: ends })
    }
}
