//! Keeps a point of a sweep from a result that is not its own: from data that has changed since the sweep was submitted,
//! from an earlier training's checkpoint, and from the checkpoints of other points.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use runyard_core::checkpoints::{is_checkpoint, is_foreign_training_state, is_training_state, series, whole};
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
        let Some(inner) = detacher.inner(path) else { return shared(detacher, point, path, saves) };
        let source = detacher.source_above(&inner);
        if saves {
            return source.is_none().then(|| shared(detacher, point, path, true)).flatten();
        }
        let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_data = source.as_ref().is_some_and(|source| !detacher.links.is_never_copied(source))
            && inner.extension().is_none_or(|kind| kind != "pyc");
        if point.owners.is_some() && is_data && time(file.ctime(), file.ctime_nsec()) > detacher.links.taken {
            return Some(format!(
                "{} has changed since the sweep was submitted, and was too large to copy; use --new-code or --rerun",
                relative(&inner, &point.folder).display()
            ));
        }
        if !is_checkpoint(&inner) || is_chosen(point, &inner) || is_data_set(path) {
            return None;
        }
        if source.is_none() && point.copied.get(&inner) != Some(&(file.len(), file.mtime())) {
            return shared(detacher, point, path, false);
        }
        // A training that has nothing left to do saves nothing, so it cannot be caught later.
        if point.may_train && is_training_state(&inner) && !point.named.contains(&inner) {
            return Some(resumed(point, &inner));
        }
        // A single run that names a checkpoint is meant to go on from it.
        if point.owners.is_some() || !point.named.contains(&inner) {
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
    let (path, owners) = (normal(path), point.owners.as_ref()?);
    if !(writes || intent.reads()) || path.starts_with(&detacher.top) || copy_of(detacher, &path).is_none() {
        return None;
    }
    let mark = owners.join(format!("{:016x}.written", shared_hash(&path)));
    let is_written =
        mark.metadata().is_ok_and(|mark| time(mark.mtime(), mark.mtime_nsec()) > detacher.links.taken);
    if !is_written && intent.reads() && is_edited(detacher, &path) {
        return Some(format!(
            "{} has changed since the sweep was submitted; give its relative path, which leads to the snapshot's copy, \
             or use --new-code or --rerun",
            path.display()
        ));
    }
    if writes && let Err(error) = fs::create_dir_all(owners).and_then(|()| fs::write(&mark, "\n")) {
        tracing::debug!(%error, "cannot note a write to {}", path.display());
    }
    None
}

fn is_chosen(point: &Point, name: &Path) -> bool {
    name.ancestors().any(|above| point.chosen.contains(above))
}

/// Hugging Face's `datasets` keeps a `state.json` too.
fn is_data_set(path: &Path) -> bool {
    path.with_file_name("dataset_info.json").exists()
}

fn resumed(point: &Point, loaded: &Path) -> String {
    let name = relative(whole(loaded), &point.folder).to_string_lossy().into_owned();
    let mut pattern = Vec::from_iter(name.chars().map(|c| if c.is_ascii_digit() { '*' } else { c }));
    pattern.dedup_by(|next, last| (*next, *last) == ('*', '*'));
    let (pattern, run) = (String::from_iter(pattern), if point.owners.is_some() { "point" } else { "run" });
    let again = if point.owners.is_some() { "--new-code " } else { "" };
    format!(
        "this {run} would resume from {name}, which an earlier training left in the project; add `{again}--exclude \
         '{pattern}'` to start afresh, or `{again}--include {name}` to start from it"
    )
}

/// A link of the user's, or an absolute path, leads every point to the same file. The first to write it keeps it.
fn shared(detacher: &Detacher, point: &Point, path: &Path, saves: bool) -> Option<String> {
    let (links, owners, path) = (&detacher.links, point.owners.as_ref()?, normal(path));
    let in_project = path.strip_prefix(&links.root).ok().filter(|_| path.starts_with(&links.project));
    let inner = detacher.inner(&path).or(in_project.map(Path::to_owned));
    let is_state = inner.as_deref().map_or_else(|| is_foreign_training_state(&path), is_training_state);
    if !is_state || !(saves || point.may_train) || is_data_set(&path) {
        return None;
    }
    let real = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
    // A run's id is on the path to its snapshot, and names its output folder.
    let is_own = |folder: &Path| {
        folder.parent().is_some_and(|all| all.ends_with("output"))
            && detacher.top.iter().any(|part| folder.file_name() == Some(part))
    };
    if real.starts_with(&detacher.top) || real.ancestors().any(is_own) {
        return None;
    }
    let claim_of = |path: &Path| owners.join(format!("{:016x}", shared_hash(path)));
    // A folder that was written under another name is claimed as a whole.
    let claim = real.ancestors().take(2).map(claim_of).find(|claim| claim.is_symlink());
    let owner = claim.as_ref().and_then(|claim| fs::read_link(claim).ok());
    if owner.as_ref() == Some(&detacher.top) {
        return None;
    }
    let is_new = |file: fs::Metadata| time(file.mtime(), file.mtime_nsec()) > links.taken;
    let is_of_this_sweep = claim.is_some_and(|claim| claim.symlink_metadata().is_ok_and(is_new));
    let name = inner.as_deref().unwrap_or(&path);
    let is_meant = [name, &path].iter().any(|name| point.named.contains(*name) || is_chosen(point, name));
    let is_anothers = match owner {
        // A folder is opened to be listed or removed.
        _ if !real.exists() || (!saves && real.is_dir()) => false,
        Some(owner) if saves => owner.exists(),
        Some(_) => is_of_this_sweep || !is_meant,
        None => !saves && !is_meant && !real.metadata().is_ok_and(is_new),
    };
    if is_anothers {
        let (writer, fix) = match is_of_this_sweep {
            true => ("another point", "or put the point's values in the path"),
            false => {
                ("an earlier training", "move that file away, or name it in the command to start from it")
            }
        };
        return Some(format!(
            "{writer} has written {}; save under $RUNYARD_OUTPUT_DIR, {fix}",
            real.display()
        ));
    }
    let take = |draft: &Path| symlink(&detacher.top, draft);
    let claimed = saves.then(|| {
        fs::create_dir_all(owners)?;
        Ok::<_, std::io::Error>(
            tempfile::Builder::new().make_in(owners, take)?.into_temp_path().persist(claim_of(&real))?,
        )
    });
    if let Some(Err(error)) = claimed {
        tracing::debug!("cannot claim {}: {error}", real.display());
    }
    None
}
