//! Holds files open for an agent, so that the one that replaces it finds them.
//!
//! They wait as messages in a socket that all of the agent's processes have, and the kernel closes them with the last.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixDatagram;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// Linux takes 253.
const FILES_PER_MESSAGE: usize = 250;

#[derive(Debug)]
pub(crate) struct FileStore {
    entrance: UnixDatagram,
    exit: UnixDatagram,
}

impl FileStore {
    pub fn new() -> io::Result<Self> {
        UnixDatagram::pair().map(|(entrance, exit)| Self { entrance, exit })
    }

    /// The files that it holds. It goes on holding them.
    pub fn files(&self) -> io::Result<Vec<File>> {
        let files = self.take();
        self.put(&Vec::from_iter(files.iter().map(File::as_raw_fd))).map(|()| files)
    }

    /// It holds these in place of the earlier ones.
    pub fn replace(&self, files: &[RawFd]) -> io::Result<()> {
        drop(self.take());
        self.put(files)
    }

    fn put(&self, files: &[RawFd]) -> io::Result<()> {
        for files in files.chunks(FILES_PER_MESSAGE) {
            let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(files)]);
            sendmsg::<()>(self.entrance.as_raw_fd(), &data, &rights, MsgFlags::MSG_DONTWAIT, None)?;
        }
        Ok(())
    }

    fn take(&self) -> Vec<File> {
        let (mut files, mut byte, mut space) =
            (Vec::new(), [0], nix::cmsg_space!([RawFd; FILES_PER_MESSAGE]));
        let (mut data, flags) =
            ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC);
        while let Ok(message) = recvmsg::<()>(self.exit.as_raw_fd(), &mut data, Some(&mut space), flags) {
            for control in message.cmsgs().into_iter().flatten() {
                if let ControlMessageOwned::ScmRights(received) = control {
                    // SAFETY: the kernel has just made these descriptors, and nothing else has them.
                    files.extend(received.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) }));
                }
            }
        }
        files
    }
}
