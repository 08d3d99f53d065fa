//! Compare-and-swap on a plain folder, with no locks.
//!
//! Version N of the state is the file `N.json`. A writer drafts a file and hard-links it under the next number,
//! which succeeds for one writer only, on NFS too.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use runyard_core::state::{State, Store, Versioned};

use crate::Record;
use crate::appender::SYNC_INTERVAL;
use crate::files::{
    FILE_MODE, check_writes, draft_in, is_local, parse_names, read_json, replace_with, sync, with_path,
};

/// Old versions stay a while, so that a reader rarely has to look twice.
const VERSIONS_KEPT: u64 = 8;
/// Disk space that is set aside for the end state.
const RESERVE_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct FileStore {
    dir: PathBuf,
    /// While it is set, versions are listed here for a later sync.
    postponed: Arc<Mutex<Option<Vec<File>>>>,
}

impl Record {
    pub fn store(&self) -> FileStore {
        FileStore::new(self.state_dir())
    }
}

impl FileStore {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir, postponed: Arc::default() }
    }

    /// For an agent, whose first workers would wait for several syncs. On a local disk, the versions of its first
    /// second are synced when that is over, as logs are. One that a power cut empties gives way to the one before it.
    pub fn with_quick_start(mut self) -> io::Result<Self> {
        self.postponed = Arc::new(Mutex::new(Some(Vec::new())));
        let postponed = self.postponed.clone();
        std::thread::Builder::new().name("first-sync".into()).spawn(move || {
            std::thread::sleep(SYNC_INTERVAL);
            let files = postponed.lock().ok().and_then(|mut files| files.take());
            // A disk that fails refuses the next version too.
            files.iter().flatten().rev().for_each(|file| _ = sync(file));
        })?;
        Ok(self)
    }

    /// An end never waits, and nor does a version that has an older one deleted.
    fn sync_now_or_later(&self, file: &File, state: &State, version: u64) -> io::Result<()> {
        if state.ended.is_none()
            && version <= VERSIONS_KEPT
            && is_local(file)
            && let Ok(Some(files)) = self.postponed.lock().as_deref_mut()
        {
            files.push(file.try_clone()?);
            return Ok(());
        }
        sync(file)
    }

    /// Sets space aside, so that the end of the run can be written to a full disk.
    pub fn reserve_space(&self) -> io::Result<()> {
        replace_with(&self.dir.join("reserve"), &[b' '; RESERVE_BYTES], FILE_MODE, check_writes)
    }

    fn path(&self, version: u64) -> PathBuf {
        self.dir.join(format!("{version}.json"))
    }

    /// Newest first.
    fn versions(&self) -> io::Result<Vec<u64>> {
        let versions = parse_names(&self.dir, |name| name.strip_suffix(".json")?.parse::<u64>().ok())?;
        Ok(versions.into_iter().rev().collect())
    }

    fn write_and_link(&self, file: &mut File, path: &Path, state: &State, version: u64) -> io::Result<bool> {
        file.write_all(&serde_json::to_vec(state)?)?;
        self.sync_now_or_later(file, state, version)?;
        match fs::hard_link(path, self.path(version)) {
            Ok(()) => Ok(true),
            // NFS may repeat a link whose reply was lost, and then report the first one as a clash.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Ok(std::os::unix::fs::MetadataExt::nlink(&fs::metadata(path)?) > 1)
            }
            Err(error) => Err(error),
        }
    }

    fn publish(&self, state: &State, version: u64) -> io::Result<bool> {
        let published = draft_in(&self.dir, FILE_MODE).and_then(|draft| {
            let (mut file, path) = draft.into_parts();
            self.write_and_link(&mut file, &path, state, version)
        });
        if published.is_ok() || state.ended.is_none() {
            return published;
        }
        // The reserve is all spaces, so JSON written over its start is still JSON. Moving it makes it ours.
        let path = self.dir.join(format!(".{:x}", fastrand::u64(..)));
        if fs::rename(self.dir.join("reserve"), &path).is_err() {
            return published;
        }
        let path = tempfile::TempPath::try_from_path(path)?;
        self.write_and_link(&mut File::options().write(true).open(&path)?, &path, state, version)
    }
}

impl Store for FileStore {
    fn load(&mut self) -> io::Result<Versioned> {
        let mut versions = self.versions()?;
        loop {
            let Some(&newest) = versions.first() else { return Ok(Versioned::default()) };
            let error = match read_json(&self.path(newest)) {
                Ok(state) => return Ok(Versioned { version: newest.to_string(), state }),
                Err(error) => error,
            };
            if error.kind() == io::ErrorKind::InvalidData {
                // A power cut can leave the newest file empty.
                let older = versions[1..].iter().find_map(|version| read_json(&self.path(*version)).ok());
                return Ok(Versioned { version: newest.to_string(), state: older.unwrap_or_default() });
            }
            versions = self.versions()?;
            if versions.first() == Some(&newest) {
                return Err(error);
            }
        }
    }

    fn swap(&mut self, expected: &str, state: &State) -> io::Result<Option<String>> {
        let version = expected.parse::<u64>().unwrap_or(0) + 1;
        if !self.publish(state, version).map_err(with_path(&self.dir))? {
            return Ok(None);
        }
        let versions = self.versions()?;
        let oldest_kept = versions.first().map_or(0, |newest| newest.saturating_sub(VERSIONS_KEPT - 1));
        for old in versions.iter().filter(|old| **old < oldest_kept) {
            // Another writer may be tidying too.
            let _ = fs::remove_file(self.path(*old));
        }
        // A number that old was free only because its first holder had been tidied away.
        Ok((version >= oldest_kept).then(|| version.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use runyard_core::state::update;

    #[test]
    fn only_the_holder_of_the_latest_version_may_write() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = FileStore::new(dir.path().into());
        let first = store.load().unwrap();
        for epoch in 1..=3 * VERSIONS_KEPT {
            update(&mut store, |state| state.epoch = epoch).unwrap();
            assert_eq!(store.swap(&first.version, &first.state).unwrap(), None);
            assert_eq!(store.load().unwrap().state.epoch, epoch);
        }
        assert_eq!(fs::read_dir(dir.path()).unwrap().count() as u64, VERSIONS_KEPT);
    }

    #[test]
    fn racing_writers_lose_no_update() {
        let dir = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for writer in 0..4 {
                let mut store = FileStore::new(dir.path().into());
                scope.spawn(move || {
                    for step in 0..50 {
                        let name = format!("{writer}.{step}");
                        let add = |state: &mut State| {
                            if !state.progress.finished.contains(&name) {
                                state.progress.finished.push(name.clone());
                            }
                        };
                        update(&mut store, add).unwrap();
                    }
                });
            }
        });
        assert_eq!(FileStore::new(dir.path().into()).load().unwrap().state.progress.finished.len(), 200);
    }

    #[test]
    fn an_emptied_file_gives_way_to_the_one_before() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = FileStore::new(dir.path().into());
        update(&mut store, |state| state.epoch = 1).unwrap();
        update(&mut store, |state| state.epoch = 2).unwrap();
        fs::write(store.path(2), "").unwrap();
        assert_eq!(store.load().unwrap().state.epoch, 1);
        assert_eq!(update(&mut store, |state| state.epoch += 5).unwrap().epoch, 6);
    }
}
