//! Keeps a point of a sweep from a result that is not its own: from data that has changed since the sweep was submitted,
//! from an earlier training's checkpoint, and from the checkpoints of other points.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use runyard_core::checkpoints::{is_checkpoint, is_training_state, series, whole};
use runyard_core::links::Point;
use runyard_core::paths::{normal, relative};

use super::calls::PathIntent;
use super::detach::{Detacher, shared_hash};
use super::inputs::{copy_of, is_edited, time};

#[derive(Default)]
pub(super) struct ReadChecker {
    /// The project's checkpoints that workers have read, by their series.
    loaded: Mutex<HashMap<PathBuf, PathBuf>>,
    /// The checkpoints that they have saved since.
    derived: Mutex<HashSet<PathBuf>>,
}

impl ReadChecker {
    pub fn problem(&self, detacher: &Detacher, path: &Path, intent: PathIntent) -> Option<String> {
        let point = detacher.links.point.as_ref()?;
        let saves = matches!(intent, PathIntent::Overwrite | PathIntent::Replace);
        if let Some(problem) = edited_input(detacher, point, path, intent) {
            return Some(problem);
        }
        if !saves && !intent.reads() {
            return None;
        }
        if saves && let Some(loaded) = self.note_save(detacher, path) {
            return Some(resumed(point, &loaded));
        }
        let Some(inner) = detacher.inner(path) else {
            let inner = path
                .strip_prefix(&detacher.links.root)
                .ok()
                .filter(|_| path.starts_with(&detacher.links.project))?;
            return shared(detacher, point, path, inner, saves);
        };
        let source = detacher.source_above(&inner);
        if saves {
            return source.is_none().then(|| shared(detacher, point, path, &inner, true)).flatten();
        }
        let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_data = source.as_ref().is_some_and(|source| !detacher.links.is_never_copied(source))
            && inner.extension().is_none_or(|kind| kind != "pyc");
        if is_data && time(file.ctime(), file.ctime_nsec()) > detacher.links.taken {
            return Some(format!(
                "{} has changed since the sweep was submitted, and was too large to copy; use --new-code or --rerun",
                relative(&inner, &point.folder).display()
            ));
        }
        if !is_checkpoint(&inner) || inner.ancestors().any(|above| point.chosen.contains(above)) {
            return None;
        }
        if source.is_none() && point.copied.get(&inner) != Some(&(file.len(), file.mtime())) {
            return shared(detacher, point, path, &inner, false);
        }
        // A training that has nothing left to do saves nothing, so it cannot be caught later.
        if would_resume(point, &inner) {
            return Some(resumed(point, &inner));
        }
        if is_training_state(&inner) {
            self.loaded.lock().ok()?.insert(series(&inner), inner);
        }
        None
    }

    /// Returns the project's checkpoint that the point has resumed from, if this save shows that it has.
    fn note_save(&self, detacher: &Detacher, path: &Path) -> Option<PathBuf> {
        let (loaded, mut derived) = (self.loaded.lock().ok()?, self.derived.lock().ok()?);
        let inner = detacher.inner(path);
        // The output folder lies outside, where the last two names have to tell.
        let name = || path.strip_prefix(path.ancestors().nth(2)?).ok();
        if loaded.is_empty() || !is_checkpoint(inner.as_deref().or_else(name)?) {
            return None;
        }
        let Some(origin) = inner.and_then(|inner| loaded.get(&series(&inner))) else {
            derived.insert(path.to_owned());
            return None;
        };
        // The point may be resumed without that checkpoint, and must then not go on from these.
        for saved in derived.drain() {
            if let Err(error) = fs::rename(&saved, saved.with_added_extension("discarded")) {
                tracing::debug!(%error, "cannot set {} aside", saved.display());
            }
        }
        Some(origin.clone())
    }
}

/// An absolute path leads past the snapshot's copy. What points write there themselves is no edit.
fn edited_input(detacher: &Detacher, point: &Point, path: &Path, intent: PathIntent) -> Option<String> {
    let writes = matches!(
        intent,
        PathIntent::Overwrite | PathIntent::Replace | PathIntent::Append | PathIntent::Update
    );
    let path = normal(path);
    if !(writes || intent.reads()) || path.starts_with(&detacher.top) || copy_of(detacher, &path).is_none() {
        return None;
    }
    let mark = point.owners.join(format!("{:016x}.written", shared_hash(&path)));
    let is_written =
        mark.metadata().is_ok_and(|mark| time(mark.mtime(), mark.mtime_nsec()) > detacher.links.taken);
    if !is_written && intent.reads() && is_edited(detacher, &path) {
        return Some(format!(
            "{} has changed since the sweep was submitted; give its relative path, which leads to the snapshot's copy, \
             or use --new-code or --rerun",
            path.display()
        ));
    }
    if writes && let Err(error) = fs::create_dir_all(&point.owners).and_then(|()| fs::write(&mark, "\n")) {
        tracing::debug!(%error, "cannot note a write to {}", path.display());
    }
    None
}

fn would_resume(point: &Point, inner: &Path) -> bool {
    point.may_train && is_training_state(inner) && !point.named.contains(inner)
}

fn resumed(point: &Point, loaded: &Path) -> String {
    let name = relative(whole(loaded), &point.folder).to_string_lossy().into_owned();
    let mut pattern = Vec::from_iter(name.chars().map(|c| if c.is_ascii_digit() { '*' } else { c }));
    pattern.dedup_by(|next, last| (*next, *last) == ('*', '*'));
    format!(
        "this point would resume from {name}, which an earlier training left in the project; add `--new-code --exclude '{}'` \
         to start afresh, or `--new-code --include {name}` to start each point from it",
        String::from_iter(pattern)
    )
}

/// A link of the user's, or an absolute path, leads every point to the same file. The first to write it keeps it.
fn shared(detacher: &Detacher, point: &Point, path: &Path, inner: &Path, saves: bool) -> Option<String> {
    if !is_training_state(inner) || !(saves || point.may_train) {
        return None;
    }
    let real = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
    // runyard's home may lie in the project.
    if real.starts_with(&detacher.top)
        || point.owners.ancestors().nth(2).is_some_and(|home| real.starts_with(home))
    {
        return None;
    }
    let claim = point.owners.join(format!("{:016x}", shared_hash(&real)));
    let take = || fs::create_dir_all(&point.owners).and_then(|()| symlink(&detacher.top, &claim));
    if saves && take().is_ok() {
        return None;
    }
    let (owner, entry) = (fs::read_link(&claim).ok()?, claim.symlink_metadata().ok()?);
    let is_of_this_sweep = time(entry.mtime(), entry.mtime_nsec()) > detacher.links.taken;
    // An earlier sweep's checkpoint may be named as the one to start from.
    if owner == detacher.top || !(saves || is_of_this_sweep || would_resume(point, inner)) {
        return None;
    }
    if owner.exists() && (real.exists() || (saves && is_of_this_sweep)) {
        let fix =
            if is_of_this_sweep { "or put the point's values in the path" } else { "or move that file away" };
        return Some(format!(
            "another point has written {}; save under $RUNYARD_OUTPUT_DIR, {fix}",
            real.display()
        ));
    }
    if saves && let Err(error) = fs::remove_file(&claim).and_then(|()| take()) {
        tracing::debug!("cannot claim {}: {error}", real.display());
    }
    None
}
