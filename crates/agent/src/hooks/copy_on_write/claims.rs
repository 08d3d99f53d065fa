//! Says which point has written a checkpoint that all points can reach. A claim is a link to its owner.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nix::unistd::{AccessFlags, access};
use runyard_core::links::OWNERS_ON_VOLUME;

use super::detach::{Detacher, shared_hash};
use super::inputs::time;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Writer {
    ThisPoint,
    AnotherPoint,
    /// It wrote before this sweep was submitted.
    EarlierRun,
    /// Its run has been removed since.
    RemovedRun,
}

pub(super) struct Claims {
    /// None in a container that does not see it. Claims are then at the top of each file's volume.
    folder: Option<PathBuf>,
    /// A folder of the point's. That of a snapshot lasts as long as its run.
    own: PathBuf,
    submitted: Timestamp,
}

impl Claims {
    pub fn new(folder: &Path, detacher: &Detacher, output_dir: &Path) -> Self {
        let folder = Some(folder).filter(|folder| folder.parent().is_some_and(Path::exists));
        // Such containers may all have their snapshots at one path.
        let own = if folder.is_some() { &detacher.top } else { output_dir };
        Self { folder: folder.map(Path::to_owned), own: own.to_owned(), submitted: detacher.links.taken }
    }

    fn claim_of(&self, real: &Path) -> PathBuf {
        let on_volume = || {
            let device = |folder: &Path| folder.metadata().ok().map(|folder| folder.dev());
            let folders = real.ancestors().skip(1);
            let top = folders.take_while(|folder| device(folder) == real.parent().and_then(device)).last();
            top.unwrap_or(real).join(OWNERS_ON_VOLUME)
        };
        self.folder.clone().unwrap_or_else(on_volume).join(format!("{:016x}", shared_hash(real)))
    }

    fn is_of_this_sweep(&self, entry: &fs::Metadata) -> bool {
        time(entry.mtime(), entry.mtime_nsec()) > self.submitted
    }

    fn holder(&self, claim: &Path) -> Option<Writer> {
        let (owner, link) = (fs::read_link(claim).ok()?, claim.symlink_metadata().ok()?);
        Some(match () {
            () if owner == self.own => Writer::ThisPoint,
            () if self.folder.is_some() && !owner.exists() => Writer::RemovedRun,
            () if self.is_of_this_sweep(&link) => Writer::AnotherPoint,
            () => Writer::EarlierRun,
        })
    }

    /// A folder that was written under another name is claimed as a whole.
    pub fn writer(&self, real: &Path) -> Option<Writer> {
        real.ancestors().take(2).find_map(|path| self.holder(&self.claim_of(path)))
    }

    /// Returns whose the file is from now on. Another point may have claimed it, and not made it yet.
    pub fn take(&self, real: &Path) -> io::Result<Writer> {
        let claim = self.claim_of(real);
        let folder = claim.parent().unwrap_or(&claim);
        make_folder(folder)?;
        // Two points must not both clear a stale claim. Without locks, the first claim is still exclusive.
        let _turn = File::create(folder.join("lock")).inspect(|file| drop(file.lock()));
        match self.writer(real) {
            Some(Writer::EarlierRun) if real.exists() => return Ok(Writer::EarlierRun),
            Some(Writer::EarlierRun | Writer::RemovedRun) => drop(fs::remove_file(&claim)),
            Some(writer) => return Ok(writer),
            None => {}
        }
        match symlink(&self.own, &claim) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(self.holder(&claim).unwrap_or(Writer::AnotherPoint)),
        }
    }

    /// For a file that all points may write to.
    pub fn note_write(&self, path: &Path) -> io::Result<()> {
        renew(&self.claim_of(path).with_extension("written"))
    }

    pub fn is_written(&self, path: &Path) -> bool {
        self.claim_of(path)
            .with_extension("written")
            .metadata()
            .is_ok_and(|mark| self.is_of_this_sweep(&mark))
    }

    /// Whether claims have a place that is runyard's own.
    pub fn has_folder(&self) -> bool {
        self.folder.is_some()
    }

    pub fn note_read(&self, real: &Path) {
        if self.has_folder() && !self.was_read_before(real, Timestamp::MAX) {
            let _ = renew(&self.claim_of(real).with_extension("read"));
        }
    }

    /// Whether a point has read the file between this sweep's submission and that time.
    pub fn was_read_before(&self, real: &Path, moment: Timestamp) -> bool {
        let mark =
            self.has_folder().then(|| self.claim_of(real).with_extension("read").metadata().ok()).flatten();
        mark.is_some_and(|mark| {
            self.is_of_this_sweep(&mark) && time(mark.mtime(), mark.mtime_nsec()) <= moment
        })
    }

    /// Whether a point of this sweep found something else at that path, before it changed. With `may_be_first`, this
    /// point's finding is kept if no other's is.
    pub fn differs(&self, path: &Path, found: &str, changed: Timestamp, may_be_first: bool) -> bool {
        let Some(folder) = &self.folder else { return false };
        let mark = self.claim_of(path).with_extension(self.submitted.as_nanosecond().to_string());
        if may_be_first {
            let _ = make_folder(folder).and_then(|()| symlink(found, &mark));
        }
        changed > self.submitted
            && fs::read_link(&mark).is_ok_and(|first| first != Path::new(found))
            && mark.symlink_metadata().is_ok_and(|mark| time(mark.mtime(), mark.mtime_nsec()) <= changed)
            && !self.is_written(path)
    }

    /// Whether it is certain that no point has written the file, or a folder above it. One of an earlier sweep may still run.
    pub fn lacks_write(&self, real: &Path) -> bool {
        let is_writable = |path: &Path| access(path, AccessFlags::W_OK).is_ok();
        let can_note = self.claim_of(real).ancestors().skip(1).take(2).any(is_writable);
        (can_note || !real.ancestors().take(2).any(is_writable))
            && !real.ancestors().any(|above| self.claim_of(above).with_extension("written").exists())
    }

    /// For a file that the point is about to remove.
    pub fn give_up(&self, real: &Path) {
        let claim = self.claim_of(real);
        if self.holder(&claim) == Some(Writer::ThisPoint) {
            let _ = fs::remove_file(claim);
        }
    }
}

/// Only a mark's time counts, and a teammate's point must be able to renew it.
fn renew(mark: &Path) -> io::Result<()> {
    let folder = mark.parent().unwrap_or(mark);
    make_folder(folder)?;
    // In a sticky folder, Linux may refuse to create over another user's file.
    let mut file = File::options().write(true).open(mark).or_else(|_| File::create(mark))?;
    let above = folder.metadata()?;
    let _ = chown(mark, None, Some(above.gid()));
    let _ = file.set_permissions(fs::Permissions::from_mode(above.mode() & 0o666));
    file.write_all(b"\n")
}

/// It is as open as the folder that holds it, which a team may share.
fn make_folder(folder: &Path) -> io::Result<()> {
    match fs::create_dir(folder) {
        Ok(()) => {
            let above = folder.join("..").metadata()?;
            // A volume may allow neither, and is then open as it is.
            let _ = chown(folder, None, Some(above.gid()));
            let _ = fs::set_permissions(folder, above.permissions());
        }
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        Err(_) => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn of_points_that_save_at_once_one_gets_the_file() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, start) = (dir.path().join("owners"), Barrier::new(4));
        let claims = |own: &PathBuf| Claims {
            folder: Some(folder.clone()),
            own: own.clone(),
            submitted: Timestamp::UNIX_EPOCH,
        };
        let points = ["a", "b", "c", "d"].map(|name| dir.path().join(name));
        points.iter().for_each(|point| fs::create_dir(point).unwrap());
        let removed = dir.path().join("removed");
        for round in 0..40 {
            let file = dir.path().join(format!("{round}.pt"));
            if round % 2 == 0 {
                claims(&removed).take(&file).unwrap();
            }
            let writers = std::thread::scope(|scope| {
                let saves = points.each_ref().map(|point| {
                    let (claims, start, file) = (claims(point), &start, &file);
                    scope.spawn(move || {
                        start.wait();
                        claims.take(file).unwrap()
                    })
                });
                saves.map(|save| save.join().unwrap())
            });
            assert_eq!(writers.iter().filter(|writer| **writer == Writer::ThisPoint).count(), 1);
        }
    }
}
