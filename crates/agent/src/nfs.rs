//! Makes this node's NFS client forget what is no longer true of the folders that workers write to.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::statfs::{NFS_SUPER_MAGIC, statfs};

use crate::folders;

pub(crate) const LONGEST_WALK: Duration = Duration::from_millis(300);
/// Those that a quota has refused are the last that were written.
const FILES_SYNCED: usize = 128;

pub(crate) fn holds(path: &Path) -> bool {
    statfs(path).is_ok_and(|mount| mount.filesystem_type() == NFS_SUPER_MAGIC)
}

/// A client remembers for up to a minute that a name was missing, unless its folder is opened.
pub(crate) fn forget_absences(places: Vec<PathBuf>, time: Duration) {
    // No name starts with a slash, so only folders are looked at.
    within(time, move || _ = folders::walk(&roots(places), "/", time, drop));
}

/// Also takes the refusals that files still hold. Linux would give one to the next writer, though there is room by then.
pub(crate) fn forget_absences_and_refusals(places: Vec<PathBuf>) {
    within(3 * LONGEST_WALK, move || {
        let mut files = Vec::new();
        folders::walk(&roots(places), "", LONGEST_WALK, |file| files.push((file.time, file.path)));
        files.sort_unstable();
        for (_, path) in files.iter().rev().take(FILES_SYNCED) {
            let _ = File::open(path).and_then(|file| file.sync_data());
        }
    });
}

fn roots(mut places: Vec<PathBuf>) -> Vec<PathBuf> {
    // A place may itself be what was missing.
    let parents = places.iter().filter_map(|place| place.ancestors().skip(1).find(|above| above.is_dir()));
    parents.filter(|parent| holds(parent)).for_each(|parent| drop(File::open(parent)));
    places.retain(|place| holds(place));
    folders::roots(&places)
}

/// Returns in time even if the file server does not answer.
fn within(time: Duration, work: impl FnOnce() + Send + 'static) {
    let (sender, finished) = mpsc::channel();
    let work = move || {
        work();
        sender.send(())
    };
    if std::thread::Builder::new().name("nfs".into()).spawn(work).is_ok() {
        let _ = finished.recv_timeout(time);
    }
}
