//! Keeps a point of a sweep from a result that is not its own: from data that has changed since the sweep was submitted,
//! from an earlier training's checkpoint, and from the checkpoints of other points.

use std::collections::HashMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use runyard_core::checkpoints::{is_checkpoint, series};
use runyard_core::links::Point;

use super::calls::Intent;
use super::detach::Detacher;
use super::inputs::time;

#[derive(Default)]
pub(super) struct Watch {
    /// The project's checkpoints that workers have read, by their series.
    loaded: Mutex<HashMap<PathBuf, PathBuf>>,
}

impl Watch {
    pub fn problem(&self, detacher: &Detacher, path: &Path, intent: Intent) -> Option<String> {
        let point = detacher.links.point.as_ref()?;
        let (inner, saves) = (detacher.inner(path), matches!(intent, Intent::Overwrite | Intent::Replace));
        if saves {
            let own = inner.as_deref().or_else(|| path.strip_prefix(&detacher.links.project).ok());
            let own = own.filter(|own| is_checkpoint(own))?;
            return self.resumed(detacher, own).or_else(|| shared(detacher, point, path, inner.as_deref()));
        }
        let inner = inner.filter(|_| intent.reads())?;
        let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_data = |source: PathBuf| {
            !detacher.links.is_never_copied(&source) && inner.extension().is_none_or(|kind| kind != "pyc")
        };
        if time(file.ctime(), file.ctime_nsec()) > detacher.links.taken
            && detacher.source_above(&inner).is_some_and(is_data)
        {
            return Some(format!(
                "{} has changed since the sweep was submitted, and was too large to copy; use --new-code or --rerun",
                detacher.links.root.join(inner).display()
            ));
        }
        if time(file.mtime(), file.mtime_nsec()) <= detacher.links.taken
            && is_checkpoint(&inner)
            && !inner.ancestors().any(|above| point.chosen.contains(above))
        {
            self.loaded.lock().ok()?.insert(series(&inner), inner);
        }
        None
    }

    /// To load weights is harmless. To load what one then saves over is to resume.
    fn resumed(&self, detacher: &Detacher, saved: &Path) -> Option<String> {
        let loaded = detacher.links.root.join(self.loaded.lock().ok()?.get(&series(saved))?);
        Some(format!(
            "this point has resumed from {}, which an earlier training left in the project; name that with --exclude to \
             start afresh, or with --include to start each point from it",
            loaded.display()
        ))
    }
}

/// A link of the user's, or an absolute path, leads every point to the same file. The first to write it keeps it.
fn shared(detacher: &Detacher, point: &Point, path: &Path, inner: Option<&Path>) -> Option<String> {
    if inner.is_some_and(|inner| detacher.source_above(inner).is_some()) {
        return None;
    }
    let real = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
    // runyard's home may lie in the project.
    if real.starts_with(&detacher.top)
        || point.owners.ancestors().nth(2).is_some_and(|home| real.starts_with(home))
    {
        return None;
    }
    let claim =
        point.owners.join(format!("{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(&real)));
    let take = || fs::create_dir_all(&point.owners).and_then(|()| symlink(&detacher.top, &claim));
    take().err()?;
    let (owner, entry) = (fs::read_link(&claim).ok()?, claim.symlink_metadata().ok()?);
    if owner == detacher.top {
        return None;
    }
    if owner.exists() && (real.exists() || time(entry.mtime(), entry.mtime_nsec()) > detacher.links.taken) {
        return Some(format!(
            "another point has written {}; save under $RUNYARD_OUTPUT_DIR, or put the point's values in the path",
            real.display()
        ));
    }
    if let Err(error) = fs::remove_file(&claim).and_then(|()| take()) {
        tracing::debug!("cannot claim {}: {error}", real.display());
    }
    None
}
