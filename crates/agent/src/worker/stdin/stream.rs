//! Reads a pipe or a socket, and keeps its bytes for later attempts.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, recv};
use runyard_proto::stdin::Decoder;
use runyard_record::StdinPiece;

use super::feeder::POLL_MILLIS;

const BLOCK_BYTES: usize = 64 << 10;
/// Longer input serves one attempt only.
const KEPT_BYTES: usize = 16 << 20;
/// How long a client has to attach to its pod.
const ATTACH_TIME: Duration = Duration::from_secs(60);

pub(super) struct StdinStream {
    file: File,
    decoder: Option<Decoder>,
    opened: Instant,
    /// The bytes that have been read, from offset `kept_from` on.
    kept: Vec<u8>,
    kept_from: u64,
    /// What follows them, once nothing more will come.
    end: Option<StdinPiece>,
}

impl StdinStream {
    pub fn plain(file: File) -> Self {
        Self { file, decoder: None, opened: Instant::now(), kept: Vec::new(), kept_from: 0, end: None }
    }

    pub fn framed(file: File) -> Self {
        Self { decoder: Some(Decoder::default()), ..Self::plain(file) }
    }

    /// Whether the caller's pipe still has all its bytes. Those that no worker reads may be meant for a shell's loop.
    pub fn is_untouched(&self) -> bool {
        self.decoder.is_none() && self.kept.is_empty()
    }

    /// Ask an untouched stream for more than its start only once a worker has read from that.
    pub fn read_at(&mut self, offset: u64) -> StdinPiece {
        let Some(skipped) = offset.checked_sub(self.kept_from) else {
            return StdinPiece::Cut(
                "a pipe is kept for a restart up to 16 MiB; give it a file with <".to_owned(),
            );
        };
        if let Some(bytes @ [_, ..]) = self.kept.get(skipped as usize..) {
            return StdinPiece::Bytes(bytes[..bytes.len().min(BLOCK_BYTES)].to_vec());
        }
        if let Some(end) = &self.end {
            return end.clone();
        }
        if poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)], POLL_MILLIS) != Ok(1) {
            let is_abandoned = self.decoder.as_ref().is_some_and(|it| !it.has_begun())
                && self.opened.elapsed() > ATTACH_TIME;
            return if is_abandoned {
                StdinPiece::Cut("no command is sending it".into())
            } else {
                StdinPiece::Pending
            };
        }
        let mut block = vec![0; BLOCK_BYTES];
        if let (0, true) = (offset, self.is_untouched())
            && let Ok(count @ 1..) = self.peek(&mut block)
        {
            block.truncate(count);
            return StdinPiece::Bytes(block);
        }
        match (self.file.read(&mut block), &mut self.decoder) {
            (Ok(0), None) => self.end = Some(StdinPiece::End),
            (Ok(0), Some(_)) => {
                self.end = Some(StdinPiece::Cut("the command that was sending it has gone".into()))
            }
            (Ok(count), decoder) => {
                if self.kept.len() + count > KEPT_BYTES {
                    self.kept_from += std::mem::take(&mut self.kept).len() as u64;
                }
                match decoder {
                    Some(decoder) => {
                        self.end = decoder.decode(&block[..count], &mut self.kept).then_some(StdinPiece::End)
                    }
                    None => self.kept.extend(&block[..count]),
                }
            }
            (Err(error), _)
                if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => {}
            (Err(error), _) => self.end = Some(StdinPiece::Cut(error.to_string())),
        }
        StdinPiece::Pending
    }

    /// Reads bytes, and leaves them to be read again.
    fn peek(&self, block: &mut [u8]) -> io::Result<usize> {
        let (mut copy, into_copy) = io::pipe()?;
        // SAFETY: the call is given no memory.
        match unsafe {
            libc::tee(self.file.as_raw_fd(), into_copy.as_raw_fd(), block.len(), libc::SPLICE_F_NONBLOCK)
        } {
            0 => Ok(0),
            1.. => copy.read(block),
            _ => Ok(recv(self.file.as_raw_fd(), block, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT)?),
        }
    }
}
