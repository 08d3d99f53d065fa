//! Carries the client's stdin to a worker on another host, through the shared folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use super::about;

/// The client cannot tell whether the worker reads, so an endless stdin would fill the disk.
const LIMIT_BYTES: u64 = 64 << 20;
const POLL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone)]
pub struct StdinRelay {
    pub(super) path: PathBuf,
}

impl StdinRelay {
    fn end_mark(&self) -> PathBuf {
        self.path.with_added_extension("end")
    }

    /// The client's side. Returns at the end of `input`.
    pub fn fill_from(&self, input: impl Read) -> io::Result<()> {
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.path)
            .map_err(about(&self.path))?;
        let mut input = input.take(LIMIT_BYTES);
        let mut block = vec![0; 64 << 10];
        while let Ok(count @ 1..) = input.read(&mut block) {
            // NFS sends a write to its server only when asked.
            file.write_all(&block[..count]).and_then(|()| file.sync_data()).map_err(about(&self.path))?;
        }
        super::replace_json(&self.end_mark(), &(LIMIT_BYTES - input.limit()))?;
        if input.limit() == 0 && input.into_inner().read_exact(&mut [0]).is_ok() {
            return Err(io::Error::other("stdin was cut off at the limit of 64 MiB; pass a file instead"));
        }
        Ok(())
    }

    /// The agent's side. Returns when all of the client's input has gone to `worker`.
    pub fn drain_into(&self, mut worker: impl Write) -> io::Result<()> {
        let (mut offset, mut block) = (0, vec![0; 64 << 10]);
        loop {
            match File::open(&self.path).and_then(|file| file.read_at(&mut block, offset)) {
                Ok(count @ 1..) => {
                    worker.write_all(&block[..count])?;
                    offset += count as u64;
                }
                _ if super::read_json(&self.end_mark()).is_ok_and(|length: u64| offset >= length) => {
                    return Ok(());
                }
                _ => std::thread::sleep(POLL),
            }
        }
    }

    /// What was typed is no part of the record.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path).and_then(|()| fs::remove_file(self.end_mark()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_input_past_the_limit_is_cut_off() {
        let dir = tempfile::tempdir().unwrap();
        for extra in [0, 1] {
            let relay = StdinRelay { path: dir.path().join("stdin") };
            let filled = relay.fill_from(io::repeat(b'x').take(LIMIT_BYTES + extra));
            assert_eq!((filled.is_ok(), relay.path.metadata().unwrap().len()), (extra == 0, LIMIT_BYTES));
            relay.remove();
        }
    }
}
