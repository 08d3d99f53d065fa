//! Files that are appended to, reach the disk within about a second, and lose nothing to a disk that is full a while.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use runyard_core::sync::lock;

use crate::files::{FILE_MODE, Wait, check_writes, is_local, sync};

pub(super) const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// How many bytes some files may hold in memory.
#[derive(Debug, Clone)]
pub struct Budget {
    /// For each, of those that are written and not yet synced. NFS may still refuse them.
    unsynced: usize,
    /// What is left for all together, of those that the disk has refused.
    refused: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(unsynced: usize, refused: usize) -> Self {
        Self { unsynced, refused: Arc::new(refused.into()) }
    }

    fn take(&self, bytes: usize) -> bool {
        self.refused
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes))
            .is_ok()
    }
}

/// What has become of bytes that were appended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Appended {
    Written,
    /// They wait in memory for this place in the file.
    Held(u64),
    /// The budget is used up.
    Dropped,
}

type OnError = Arc<dyn Fn(&io::Error) + Send + Sync>;

/// Syncs its files on a thread of its own, and tries again what the disk has refused.
pub struct Syncer {
    files: Arc<Mutex<Vec<Weak<Appender>>>>,
    on_error: OnError,
}

impl Syncer {
    /// `on_error` is called, on any thread, whenever the disk starts to refuse a file.
    pub fn start(on_error: impl Fn(&io::Error) + Send + Sync + 'static) -> io::Result<Self> {
        let syncer = Self { files: Arc::default(), on_error: Arc::new(on_error) };
        let files = Arc::downgrade(&syncer.files);
        std::thread::Builder::new().name("sync".into()).spawn(move || {
            loop {
                std::thread::sleep(SYNC_INTERVAL);
                let Some(files) = files.upgrade().map(|files| lock(&files).clone()) else { return };
                files.iter().rev().filter_map(Weak::upgrade).for_each(|file| _ = file.sync_in_turn());
            }
        })?;
        Ok(syncer)
    }

    /// The file is made by its first bytes. Later files are synced first, so open an index before its logs.
    pub fn open(&self, path: PathBuf, budget: &Budget) -> Arc<Appender> {
        let length = fs::metadata(&path).map_or(0, |file| file.len());
        let state =
            Mutex::new(AppenderState { length, written: length, synced: length, ..AppenderState::default() });
        let (budget, on_error) = (budget.clone(), self.on_error.clone());
        let appender = Arc::new(Appender { path, budget, on_error, state, syncing: Mutex::new(()) });
        let mut files = lock(&self.files);
        files.retain(|file| file.strong_count() > 0);
        files.push(Arc::downgrade(&appender));
        appender
    }
}

pub struct Appender {
    path: PathBuf,
    budget: Budget,
    on_error: OnError,
    state: Mutex<AppenderState>,
    /// The kernel reports a failed write once, so only one thread at a time may ask.
    syncing: Mutex<()>,
}

#[derive(Default)]
struct AppenderState {
    file: Option<Arc<File>>,
    /// What the file's length is to be, how much of that is written, and how much is known to have arrived.
    length: u64,
    written: u64,
    synced: u64,
    /// The bytes just before `length`. They include all that are not written.
    held: Vec<u8>,
    /// What it has taken of the budget.
    charged: usize,
    lost: u64,
    /// Set from a refusal until a sync succeeds. Meanwhile only syncs write.
    refusal: Option<io::ErrorKind>,
}

impl Appender {
    pub fn append(&self, bytes: &[u8]) -> Appended {
        let mut state = lock(&self.state);
        let offset = state.length;
        if state.refusal.is_none() {
            if state.held.len() + bytes.len() > self.budget.unsynced {
                state.held.clear();
            }
        } else if self.budget.take(bytes.len()) {
            state.charged += bytes.len();
        } else {
            state.lost += bytes.len() as u64;
            return Appended::Dropped;
        }
        state.held.extend(bytes);
        state.length += bytes.len() as u64;
        if state.refusal.is_none() && self.write(&mut state).is_ok() {
            Appended::Written
        } else {
            Appended::Held(offset)
        }
    }

    /// The file's length once it has all that is held.
    pub fn length(&self) -> u64 {
        lock(&self.state).length
    }

    /// How many bytes the file will never have.
    pub fn lost(&self) -> u64 {
        lock(&self.state).lost
    }

    /// Why bytes are held, if they are.
    pub fn refusal(&self) -> Option<io::ErrorKind> {
        lock(&self.state).refusal
    }

    /// Returns once a power cut would spare all that was appended.
    pub fn sync(&self) -> io::Result<()> {
        self.confirm(sync)
    }

    /// Returns once other hosts can read all that was appended. It waits for no local disk.
    pub fn publish(&self) -> io::Result<()> {
        self.confirm(check_writes)
    }

    /// A flood of output to a local disk is left to the kernel, since an agent cannot exit during a sync.
    fn sync_in_turn(&self) -> io::Result<()> {
        let state = lock(&self.state);
        let flooded = state.file.clone().filter(|_| state.held_from() > state.synced);
        drop(state);
        if flooded.is_some_and(|file| is_local(&file)) { self.publish() } else { self.sync() }
    }

    fn confirm(&self, wait: Wait) -> io::Result<()> {
        let _syncing = lock(&self.syncing);
        let mut state = lock(&self.state);
        if state.synced == state.length {
            return Ok(());
        }
        let (file, length) = (self.write(&mut state)?, state.length);
        drop(state);
        let waited = wait(&file);
        let mut state = lock(&self.state);
        if let Err(error) = waited {
            state.rewind();
            return Err(self.refuse(&mut state, error));
        }
        // Otherwise a write has failed meanwhile, and may have taken the error that was this sync's.
        if state.written >= length {
            let confirmed = length.saturating_sub(state.held_from());
            state.held.drain(..confirmed as usize);
            state.synced = length;
        }
        self.write(&mut state)?;
        if state.refusal.take().is_some() {
            state.held.shrink_to_fit();
            self.budget.refused.fetch_add(std::mem::take(&mut state.charged), Ordering::Relaxed);
        }
        Ok(())
    }

    fn write(&self, state: &mut AppenderState) -> io::Result<Arc<File>> {
        let mut write = || {
            let file = match &state.file {
                Some(file) => file.clone(),
                None => {
                    let file = Arc::new(self.open(state)?);
                    state.file.insert(file).clone()
                }
            };
            while state.written < state.length {
                match (&*file).write(state.unwritten())? {
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    count => state.written += count as u64,
                }
            }
            Ok(file)
        };
        write().map_err(|error| {
            // A file server's refusal may be of an earlier write.
            if state.file.as_deref().is_some_and(|file| !is_local(file)) {
                state.rewind();
            }
            self.refuse(state, error)
        })
    }

    fn open(&self, state: &AppenderState) -> io::Result<File> {
        let mut options = File::options();
        options.create(true).mode(FILE_MODE);
        if state.refusal.is_none() {
            return options.append(true).open(&self.path);
        }
        // What did arrive is written over and not cut off, since the disk may never take it again.
        let mut file = options.read(true).write(true).open(&self.path)?;
        let (mut found, unwritten) = (Vec::new(), state.unwritten());
        file.seek(SeekFrom::Start(state.written))?;
        (&file).take(unwritten.len() as u64).read_to_end(&mut found)?;
        let arrived = found.iter().zip(unwritten).take_while(|(found, held)| found == held).count();
        file.set_len(state.written + arrived as u64)?;
        file.seek(SeekFrom::Start(state.written))?;
        Ok(file)
    }

    fn refuse(&self, state: &mut AppenderState, error: io::Error) -> io::Error {
        if state.refusal.replace(error.kind()).is_none() {
            (self.on_error)(&error);
        }
        error
    }
}

impl AppenderState {
    fn held_from(&self) -> u64 {
        self.length - self.held.len() as u64
    }

    fn unwritten(&self) -> &[u8] {
        &self.held[(self.written - self.held_from()) as usize..]
    }

    /// Has all since the last sync written again. What is no longer held may be zeros in the file.
    fn rewind(&mut self) {
        self.lost += self.held_from().saturating_sub(self.synced);
        (self.written, self.synced, self.file) = (self.held_from(), self.held_from(), None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn over_quota(_: &File) -> io::Result<()> {
        Err(io::ErrorKind::QuotaExceeded.into())
    }

    #[test]
    fn what_is_refused_is_held_within_the_budget_and_written_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("later/log");
        let log = Syncer::start(|_| ()).unwrap().open(path.clone(), &Budget::new(4, 4));
        let fates = [&b"ab"[..], b"cdef", b"g"].map(|bytes| log.append(bytes));
        assert_eq!(fates, [Appended::Held(0), Appended::Held(2), Appended::Dropped]);
        fs::create_dir(dir.path().join("later")).unwrap();
        log.sync().unwrap();
        assert_eq!(log.append(b"h"), Appended::Written);
        assert_eq!((fs::read(path).unwrap(), log.lost()), (b"abcdefh".to_vec(), 1));
    }

    #[test]
    fn what_a_sync_refuses_is_written_again() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let log = Syncer::start(|_| ()).unwrap().open(path.clone(), &Budget::new(4, 4));
        log.append(b"ab");
        log.sync().unwrap();
        log.append(b"cd");
        log.confirm(over_quota).unwrap_err();
        fs::write(&path, b"ab\0").unwrap();
        assert_eq!(log.append(b"e"), Appended::Held(4));
        log.sync().unwrap();
        assert_eq!((fs::read(&path).unwrap(), log.lost()), (b"abcde".to_vec(), 0));

        [b"fgh", b"ijk"].iter().for_each(|bytes| _ = log.append(*bytes));
        log.confirm(over_quota).unwrap_err();
        assert_eq!(log.lost(), 3, "more was unsynced than the budget holds");
    }
}
