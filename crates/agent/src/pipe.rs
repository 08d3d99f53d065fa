//! Reads the output of a tool that may hang.

use std::io::Read;
use std::os::fd::AsFd;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const MOST_BYTES: usize = 16 << 20;

/// None if the output has not ended by the deadline, or never seems to.
pub(crate) fn read_by(pipe: &mut (impl Read + AsFd), deadline: Instant) -> Option<Vec<u8>> {
    let (mut output, mut block) = (Vec::new(), [0; 4_096]);
    while output.len() < MOST_BYTES {
        let left = PollTimeout::try_from(deadline.checked_duration_since(Instant::now())?).ok()?;
        if poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], left) == Ok(1) {
            match pipe.read(&mut block) {
                Ok(count @ 1..) => output.extend(&block[..count]),
                _ => return Some(output),
            }
        }
    }
    None
}
