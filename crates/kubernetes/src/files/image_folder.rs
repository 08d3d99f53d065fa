//! The image's own working folder, which no other container can see.
//!
//! What workers change there is copied out as the run goes on, since a container that is killed whole takes it along.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use runyard_backend::output;
use runyard_core::sync::lock;
use runyard_record::{remove_tree, with_path};

use super::tree::{self, Change, Clash, Moment, Stamps, new_draft, stamps};

const PAUSE: Duration = Duration::from_secs(1);
/// The pause is at least this many times as long as a look through the folder.
const PAUSE_PER_WALK: u32 = 20;
/// A larger file is copied only once it has stopped changing, so that no half of a checkpoint replaces a whole one.
const SMALL_BYTES: u64 = 1 << 20;

pub struct ImageFolder {
    dir: PathBuf,
    /// Older files are the run's input.
    pub since: Moment,
    /// Where that folder is `/`, names such as `tmp` and `var`, below which no relative path is meant to lead.
    system: BTreeSet<OsString>,
    /// Gets the changes: the claim, or the volume that the sidecar has.
    store: PathBuf,
    node: u32,
    /// For each file, its copy's path in the store and that copy's stamp. Another pod may have replaced it since.
    copies: BTreeMap<PathBuf, (PathBuf, (u64, i64, i64))>,
    /// The moment of each file when it was last copied, and when it was last seen.
    saved: BTreeMap<PathBuf, Moment>,
    seen: BTreeMap<PathBuf, Moment>,
    is_finished: bool,
}

pub fn keep_saving(folder: Arc<Mutex<ImageFolder>>) -> io::Result<()> {
    let save = move || {
        let mut pause = PAUSE;
        loop {
            std::thread::sleep(pause);
            let (mut folder, began) = (lock(&folder), Instant::now());
            if folder.is_finished {
                return;
            }
            let changes = folder.changes();
            pause = PAUSE.max(began.elapsed() * PAUSE_PER_WALK);
            // A worker may just have moved a file. An error that lasts is reported at the end.
            if let Err(error) = folder.save(changes) {
                tracing::debug!(%error, "cannot copy the working folder's changes");
            }
        }
    };
    std::thread::Builder::new().name("image-folder".into()).spawn(save).map(drop)
}

impl ImageFolder {
    pub fn new(dir: PathBuf, system: BTreeSet<OsString>, store: PathBuf, node: u32) -> Self {
        let (since, copies, saved, seen, is_finished) = Default::default();
        Self { dir, since, system, store, node, copies, saved, seen, is_finished }
    }

    /// Brings in what earlier pods have left in the store.
    pub fn restore(&mut self) -> io::Result<()> {
        self.copies =
            stamps(&self.store).into_iter().map(|(path, stamp)| (path.clone(), (path, stamp))).collect();
        if self.copies.is_empty() {
            return Ok(());
        }
        output::copy(&self.store, Path::new(""), &self.dir).map_err(io::Error::other)
    }

    /// Finds those that an earlier agent in this pod has made, so that newer versions replace them.
    pub fn find_copies(&mut self) {
        for (at, stamp) in stamps(&self.store) {
            let path = self.unlabelled(&at);
            if self.dir.join(&path).symlink_metadata().is_ok()
                && (path != at || !self.copies.contains_key(&path))
            {
                self.copies.insert(path, (at, stamp));
            }
        }
    }

    /// A copy has this node's label if another pod's file had its name.
    fn unlabelled(&self, copy: &Path) -> PathBuf {
        copy.to_string_lossy().replace(&format!(".node{}", self.node), "").into()
    }

    /// When this pod's workers have gone.
    pub fn finish(&mut self) -> io::Result<()> {
        self.is_finished = true;
        // A file that was the same as another pod's has no copy of its own.
        let present = stamps(&self.store);
        self.saved.retain(|path, _| {
            self.copies.get(path).is_some_and(|(at, stamp)| present.get(at) == Some(stamp))
        });
        self.save(self.changes()).map_err(with_path(&self.store))
    }

    fn changes(&self) -> Vec<Change> {
        tree::changes(&self.dir, self.since, |entry| {
            !(tree::is_bytecode(entry) || (entry.depth() == 1 && self.system.contains(entry.file_name())))
        })
    }

    fn save(&mut self, mut changes: Vec<Change>) -> io::Result<()> {
        changes.retain(|change| self.saved.get(&change.path) != Some(&change.moment));
        let (wanted, seen) = (changes.len(), std::mem::take(&mut self.seen));
        self.seen = changes.iter().map(|change| (change.path.clone(), change.moment)).collect();
        changes.retain(|change| {
            self.is_finished || change.bytes <= SMALL_BYTES || seen.get(&change.path) == Some(&change.moment)
        });
        if !changes.is_empty() {
            let draft = new_draft(&self.store);
            let copied = self.copy(&mut changes, &draft);
            if draft.exists() {
                remove_tree(&draft)?;
            }
            copied?;
        }
        // An old checkpoint goes only when the new one is safe.
        if changes.len() == wanted {
            self.repeat_deletions()?;
        }
        Ok(())
    }

    /// Leaves in `changes` those that it has copied.
    fn copy(&mut self, changes: &mut Vec<Change>, draft: &Path) -> io::Result<()> {
        fs::create_dir_all(&self.store).and_then(|()| fs::create_dir(draft))?;
        changes.iter().try_for_each(|change| change.copy_into(draft))?;
        let has_changed = |change: &mut Change| {
            let now = self.dir.join(&change.path).symlink_metadata();
            !self.is_finished && now.is_ok_and(|now| now.is_file() && Moment::of(&now) != change.moment)
        };
        changes.extract_if(.., has_changed).try_for_each(|torn| fs::remove_file(draft.join(torn.path)))?;
        tree::sync(draft)?;
        let (drafts, present) = (stamps(draft), stamps(&self.store));
        // A newer version replaces this pod's own, and none that another pod has put there.
        for path in drafts.keys() {
            if let Some(at) = self.own_copy(path, &present) {
                fs::rename(draft.join(path), at)?;
            }
        }
        tree::merge(draft, &self.store, Clash::KeepBoth(self.node))?;
        for (at, stamp) in stamps(&self.store) {
            let plain = self.unlabelled(&at);
            if let Some(path) = [&at, &plain].into_iter().find(|path| drafts.get(*path) == Some(&stamp)) {
                self.copies.insert(path.clone(), (at.clone(), stamp));
            }
        }
        self.saved.extend(changes.iter().map(|change| (change.path.clone(), change.moment)));
        Ok(())
    }

    fn own_copy(&self, path: &Path, present: &Stamps) -> Option<PathBuf> {
        let (at, stamp) = self.copies.get(path)?;
        (present.get(at) == Some(stamp)).then(|| self.store.join(at))
    }

    fn repeat_deletions(&mut self) -> io::Result<()> {
        let is_gone = |path: &&PathBuf| self.dir.join(path).symlink_metadata().is_err();
        let gone = Vec::from_iter(self.copies.keys().filter(is_gone).cloned());
        let present = if gone.is_empty() { Stamps::new() } else { stamps(&self.store) };
        for path in gone {
            self.own_copy(&path, &present).map(fs::remove_file).transpose()?;
            self.copies.remove(&path);
            // An empty `checkpoint-500` would still be taken for a checkpoint.
            for folder in path.ancestors().skip(1).take_while(|folder| !self.dir.join(folder).exists()) {
                if fs::remove_dir(self.store.join(folder)).is_err() {
                    break;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pod_keeps_one_current_copy_and_an_old_checkpoint_outlasts_an_unfinished_one() {
        let dir = tempfile::tempdir().unwrap();
        let store = dir.path().join("store");
        let mut pods = [0, 1].map(|node| {
            let folder = dir.path().join(node.to_string());
            fs::create_dir_all(folder.join("ckpt-1")).unwrap();
            ImageFolder::new(folder, BTreeSet::new(), store.clone(), node)
        });
        let save = |pod: &mut ImageFolder| {
            pod.save(pod.changes()).unwrap();
            Moment::mark(&dir.path().join("mark")).unwrap();
            let sizes =
                stamps(&store).into_iter().map(|(path, (size, ..))| format!("{}={size}", path.display()));
            Vec::from_iter(sizes).join(" ")
        };
        for (node, size) in [(0, 1), (1, 2), (1, 3), (0, 4)] {
            fs::write(pods[node].dir.join("log.txt"), vec![0; size]).unwrap();
            save(&mut pods[node]);
        }
        let first = &mut pods[0];
        fs::write(first.dir.join("ckpt-1/model"), "old").unwrap();
        assert_eq!(save(first), "ckpt-1/model=3 log.node1.txt=3 log.txt=4");
        fs::write(first.dir.join("large"), vec![0; 2_000_000]).unwrap();
        remove_tree(&first.dir.join("ckpt-1")).unwrap();
        assert_eq!(save(first), "ckpt-1/model=3 log.node1.txt=3 log.txt=4");
        assert_eq!(save(first), "large=2000000 log.node1.txt=3 log.txt=4");
        assert!(!store.join("ckpt-1").exists());
    }
}
