//! Carries the client's stdin to a worker on another host, through the shared folder.
//!
//! Only the client can say that the input has ended. While it waits for more it touches the file, so that the agent
//! can tell a slow input from a client that has died.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Record;
use crate::{read_json, replace_json, sync, with_path};

/// The client cannot tell whether the worker reads, so an endless stdin would fill the disk.
const LIMIT_BYTES: u64 = 64 << 20;
const BLOCK_BYTES: usize = 64 << 10;
const POLL: Duration = Duration::from_millis(200);
const TOUCH_INTERVAL: Duration = Duration::from_secs(3);
/// A client that has given no sign for this long has gone.
const SILENCE: Duration = Duration::from_secs(30);

/// The client's stdin. A read that fails means that some of it will never come.
pub trait StdinSource {
    fn open(self) -> Box<dyn Read + Send>;

    /// What a person types has no end to wait for, and is for the attempt that runs then.
    fn is_terminal(&self) -> bool;
}

/// What there is of stdin at some offset.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StdinPiece {
    Bytes(Vec<u8>),
    /// Nothing yet.
    Pending,
    End,
    /// The rest will never come, for this reason.
    Cut(String),
}

#[derive(Serialize, Deserialize)]
struct StdinEnd {
    length: u64,
    cut: Option<String>,
}

#[derive(Debug, Clone)]
pub struct StdinRelay {
    path: PathBuf,
    /// The file's length and time when the agent last saw them change, and when that was.
    last_sign: Option<(Option<(u64, SystemTime)>, Instant)>,
}

impl Record {
    pub fn stdin(&self, launch: u32) -> StdinRelay {
        StdinRelay::new(self.stdin_file(launch))
    }
}

impl StdinRelay {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, last_sign: None }
    }

    fn end_mark(&self) -> PathBuf {
        self.path.with_added_extension("end")
    }

    fn terminal_mark(&self) -> PathBuf {
        self.path.with_added_extension("terminal")
    }

    /// The client's side. Returns at the end of `input`.
    pub fn fill_from(&self, input: impl StdinSource) -> io::Result<()> {
        if input.is_terminal() {
            File::create(self.terminal_mark()).map_err(with_path(&self.path))?;
        }
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.path)
            .map_err(with_path(&self.path))?;
        let (mut length, file) = (0, &file);
        let copied = std::thread::scope(|scope| {
            let (_copying, stopped) = mpsc::channel::<()>();
            scope.spawn(move || {
                while stopped.recv_timeout(TOUCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    let _ = file.set_modified(SystemTime::now());
                }
            });
            self.copy(input.open(), file, &mut length)
        });
        // The run may have ended meanwhile.
        if !self.path.exists() {
            return Ok(());
        }
        replace_json(
            &self.end_mark(),
            &StdinEnd { length, cut: copied.as_ref().err().map(ToString::to_string) },
        )?;
        copied.map_err(|error| io::Error::other(format!("the run fails if it reads all of stdin: {error}")))
    }

    fn copy(&self, mut input: impl Read, mut file: &File, length: &mut u64) -> io::Result<()> {
        let mut block = vec![0; 16 * BLOCK_BYTES];
        loop {
            let count = match input.read(&mut block) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count?,
            };
            let taken = count.min((LIMIT_BYTES - *length) as usize);
            // NFS sends a write to its server only when asked.
            file.write_all(&block[..taken]).and_then(|()| sync(file)).map_err(with_path(&self.path))?;
            *length += taken as u64;
            if taken < count {
                return Err(io::Error::other(
                    "it is longer than the limit of 64 MiB; pass a file's path instead",
                ));
            }
        }
    }

    /// For a client that is about to exit: waits a while for [`Self::fill_from`] on another thread, if there is one.
    pub fn wait_until_filled(&self) {
        let began = Instant::now();
        while !self.end_mark().exists() && began.elapsed() < if self.path.exists() { SILENCE } else { POLL } {
            std::thread::sleep(POLL / 10);
        }
    }

    pub fn is_terminal(&self) -> bool {
        self.terminal_mark().exists()
    }

    /// The agent's side. It waits a moment before it says that there is nothing yet.
    pub fn read_at(&mut self, offset: u64) -> StdinPiece {
        // NFS shows another host's writes to a file only once it is opened anew, and a new file once its folder is.
        let _ = self.path.parent().map(File::open);
        let (file, mut block) = (File::open(&self.path).ok(), vec![0; BLOCK_BYTES]);
        if let Some(Ok(count @ 1..)) = file.as_ref().map(|file| file.read_at(&mut block, offset)) {
            block.truncate(count);
            return StdinPiece::Bytes(block);
        }
        if let Some(StdinEnd { cut, .. }) =
            read_json(&self.end_mark()).ok().filter(|end: &StdinEnd| offset >= end.length)
        {
            return cut.map_or(StdinPiece::End, StdinPiece::Cut);
        }
        let sign =
            file.and_then(|file| file.metadata().ok()).and_then(|it| Some((it.len(), it.modified().ok()?)));
        self.last_sign.take_if(|(last, _)| *last != sign);
        let (_, since) = self.last_sign.get_or_insert((sign, Instant::now()));
        if since.elapsed() > SILENCE && !self.is_terminal() {
            return StdinPiece::Cut("the command that was sending it has gone".to_owned());
        }
        std::thread::sleep(POLL);
        StdinPiece::Pending
    }

    /// What was typed is no part of the record.
    pub fn remove(&self) {
        if fs::remove_file(&self.path).is_ok() {
            [self.end_mark(), self.terminal_mark()].iter().for_each(|mark| _ = fs::remove_file(mark));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl StdinSource for io::Take<io::Repeat> {
        fn open(self) -> Box<dyn Read + Send> {
            Box::new(self)
        }

        fn is_terminal(&self) -> bool {
            false
        }
    }

    #[test]
    fn input_past_the_limit_has_no_end() {
        let dir = tempfile::tempdir().unwrap();
        for extra in [0, 1] {
            let mut relay = StdinRelay::new(dir.path().join("stdin"));
            let filled = relay.fill_from(io::repeat(b'x').take(LIMIT_BYTES + extra));
            assert_eq!(
                (filled.is_ok(), relay.read_at(LIMIT_BYTES) == StdinPiece::End),
                (extra == 0, extra == 0)
            );
            assert_eq!(relay.read_at(LIMIT_BYTES - 1), StdinPiece::Bytes(b"x".to_vec()));
            relay.remove();
        }
    }

    #[test]
    fn a_silent_client_has_gone_unless_it_reads_a_terminal() {
        let dir = tempfile::tempdir().unwrap();
        let mut relay = StdinRelay::new(dir.path().join("stdin"));
        assert_eq!(relay.read_at(0), StdinPiece::Pending);
        relay.last_sign = Some((None, Instant::now() - SILENCE));
        assert!(matches!(relay.read_at(0), StdinPiece::Cut(_)));
        File::create(relay.terminal_mark()).unwrap();
        assert_eq!(relay.read_at(0), StdinPiece::Pending);
    }
}
