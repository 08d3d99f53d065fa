//! Keeps a point of a sweep from a result that is not its own: from data that has changed since the sweep was submitted,
//! from an earlier training's checkpoint, and from the checkpoints of other points.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use runyard_core::checkpoints::{
    is_checkpoint, is_foreign_training_state, is_saved_model, is_training_state, series, whole,
};
use runyard_core::links::Point;
use runyard_core::paths::{has_ending, is_dotenv, normal, relative};
use runyard_record::Record;

use super::calls::PathIntent;
use super::claims::{Claims, Writer};
use super::detach::Detacher;
use super::inputs::{copy_of, is_edited, source_of, time};
use super::uses::{DATABASES, Uses};

const SETTINGS: [&str; 7] = ["gin", "json", "py", "sh", "toml", "yaml", "yml"];

pub(super) struct ReadChecker {
    output_dir: PathBuf,
    /// None in a single run.
    claims: Option<Claims>,
    pub uses: Option<Uses>,
    seen: Mutex<Seen>,
}

/// What this node's workers have done so far.
#[derive(Default)]
struct Seen {
    /// For each checkpoint of another training that they have read: where a write shows that they have resumed it, and
    /// what to say then. That is the file if the user has named it, and otherwise its series.
    loaded: HashMap<PathBuf, String>,
    /// The checkpoints that they have saved since.
    derived: HashSet<PathBuf>,
}

impl ReadChecker {
    pub fn new(detacher: &Detacher, record: Option<&(Record, String)>, output_dir: &Path) -> Self {
        let owners = detacher.links.point.as_ref().and_then(|point| point.owners.as_deref());
        let claims = owners.map(|folder| Claims::new(folder, detacher, output_dir));
        let uses = owners.map(|_| Uses::new(record, &detacher.top, output_dir));
        Self { output_dir: output_dir.to_owned(), claims, uses, seen: Mutex::default() }
    }

    pub fn problem(&self, detacher: &Detacher, path: &Path, intent: PathIntent) -> Option<String> {
        let (point, path) = (detacher.links.point.as_ref()?, &normal(path));
        let observe = || self.uses.as_ref()?.observe(detacher, self.claims.as_ref()?, path, intent);
        self.check(detacher, point, path, intent).or_else(observe)
    }

    pub fn note_database_write(&self, detacher: &Detacher, real: &Path) {
        let real = runyard_record::FileUses::database_of(real);
        if let (Some(uses), Some(claims), true) = (&self.uses, &self.claims, has_ending(real, &DATABASES)) {
            uses.observe(detacher, claims, real, PathIntent::Append);
        }
    }

    fn check(&self, detacher: &Detacher, point: &Point, path: &Path, intent: PathIntent) -> Option<String> {
        let edited = self.claims.as_ref().and_then(|claims| edited_input(detacher, claims, path, intent));
        let problem = edited.or_else(|| self.note_write(detacher, path, intent));
        if problem.is_some() || !(intent.saves() || intent.reads() || intent == PathIntent::Entry) {
            return problem;
        }
        let shared = || self.shared(detacher, self.claims.as_ref()?, path, intent);
        let Some(inner) = detacher.inner(path) else { return shared() };
        let source = detacher.source_above(&inner);
        if !intent.reads() {
            return source.is_none().then(shared).flatten();
        }
        let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_data = source.as_ref().is_some_and(|source| {
            is_dotenv(source)
                || has_ending(source, &["sh", "yaml", "yml"])
                || !detacher.links.is_never_copied(source)
        }) && inner.extension().is_none_or(|kind| kind != "pyc");
        if point.owners.is_some() && is_data && time(file.ctime(), file.ctime_nsec()) > detacher.links.taken {
            return Some(format!(
                "{} has changed since the sweep was submitted, and the snapshot has no copy of it; use --new-code or --rerun",
                relative(&inner, &point.folder).display()
            ));
        }
        if !is_checkpoint(&inner) || is_chosen(point, &inner) || is_data_set(path) {
            return None;
        }
        if source.is_none() && point.copied.get(&inner) != Some(&(file.len(), file.mtime())) {
            return shared();
        }
        // A training that has nothing left to do saves nothing, so it cannot be caught later.
        let is_named = point.named.contains(&inner);
        if point.may_train && is_training_state(&inner) && !is_named {
            return Some(resumed(point, &inner));
        }
        // A single run that names a checkpoint is meant to go on from it.
        if point.owners.is_some() || !is_named {
            let place = if is_named { path.to_owned() } else { series(&inner) };
            self.seen.lock().ok()?.loaded.insert(place, resumed(point, &inner));
        }
        None
    }

    /// Has a problem if this write shows that the point has resumed another training.
    fn note_write(&self, detacher: &Detacher, path: &Path, intent: PathIntent) -> Option<String> {
        if !intent.saves() {
            return None;
        }
        let Seen { loaded, derived } = &mut *self.seen.lock().ok()?;
        let inner = detacher.inner(path);
        if loaded.is_empty() || !is_checkpoint(inner.as_deref().unwrap_or(last_names(path))) {
            return None;
        }
        let mut places =
            inner.as_deref().map(series).into_iter().chain([series_in_folder(path), path.to_owned()]);
        let Some(problem) = places.find_map(|place| loaded.get(&place)) else {
            derived.insert(path.to_owned());
            return None;
        };
        // The point may be resumed without that checkpoint, and must then not go on from these.
        for saved in derived.drain() {
            if let Err(error) = fs::rename(&saved, saved.with_added_extension("discarded")) {
                tracing::debug!(%error, "cannot set {} aside", saved.display());
            }
        }
        Some(problem.clone())
    }

    /// A link of the user's, or an absolute path, leads every point to the same file. The first to write it keeps it.
    fn shared(
        &self,
        detacher: &Detacher,
        claims: &Claims,
        path: &Path,
        intent: PathIntent,
    ) -> Option<String> {
        let (links, point) = (&detacher.links, detacher.links.point.as_ref()?);
        let in_project = path.strip_prefix(&links.root).ok().filter(|_| path.starts_with(&links.project));
        let inner = detacher.inner(path).or(in_project.map(Path::to_owned));
        let is_state = inner.as_deref().map_or_else(|| is_foreign_training_state(path), is_training_state);
        let is_model = is_saved_model(inner.as_deref().unwrap_or(path));
        if !(is_state || is_model) || is_data_set(path) {
            return None;
        }
        let real = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        if real.starts_with(&detacher.top)
            || self.output_dir.canonicalize().is_ok_and(|own| real.starts_with(own))
        {
            return None;
        }
        if intent.saves() {
            let taken = claims
                .take(&real)
                .inspect_err(|error| tracing::debug!("cannot claim {}: {error}", real.display()));
            return taken
                .ok()
                .filter(|writer| *writer != Writer::ThisPoint)
                .map(|writer| written_by(writer, &real));
        }
        let file = real.metadata().ok().filter(fs::Metadata::is_file)?;
        if intent == PathIntent::Entry {
            claims.give_up(&real);
            return None;
        }
        let names = [inner.as_deref().unwrap_or(path), path];
        let is_named = names.iter().any(|name| point.named.contains(*name));
        match claims.writer(&real) {
            Some(Writer::ThisPoint) => return None,
            // That another point has saved it shows that the job trains, whatever its script looks like.
            Some(Writer::AnotherPoint) => {
                return (point.may_train || !is_named).then(|| written_by(Writer::AnotherPoint, &real));
            }
            // A model that no point has saved is a pretrained one.
            None if !is_state || time(file.mtime(), file.mtime_nsec()) > links.taken => return None,
            _ if names.iter().any(|name| is_chosen(point, name)) => return None,
            _ => {}
        }
        let problem = written_by(Writer::EarlierRun, &real);
        if point.may_train && !is_named {
            return Some(problem);
        }
        let place = if is_named { path.to_owned() } else { series_in_folder(path) };
        self.seen.lock().ok()?.loaded.insert(place, problem);
        None
    }
}

/// Outside the project, the folders further up say nothing about a file.
fn last_names(path: &Path) -> &Path {
    path.ancestors().nth(2).and_then(|above| path.strip_prefix(above).ok()).unwrap_or(path)
}

/// What all of a checkpoint's series have in common, in the folder where a training keeps them.
fn series_in_folder(path: &Path) -> PathBuf {
    let is_part = whole(last_names(path)) != last_names(path);
    let folder = path.ancestors().nth(if is_part { 2 } else { 1 }).unwrap_or(path);
    folder.join(series(&relative(path, folder)))
}

/// An absolute path leads past the snapshot's copy, or to code that has none. What points write there themselves is no edit.
fn edited_input(detacher: &Detacher, claims: &Claims, path: &Path, intent: PathIntent) -> Option<String> {
    let writes = matches!(
        intent,
        PathIntent::Overwrite | PathIntent::Replace | PathIntent::Append | PathIntent::Update
    );
    if !(writes || intent.reads()) || path.starts_with(&detacher.top) {
        return None;
    }
    let (point, path) =
        (detacher.links.point.as_ref()?, &if writes { path.to_owned() } else { source_of(path) });
    let has_copy = copy_of(detacher, path).is_some();
    let is_imported =
        has_ending(path, &["py"]) && point.libraries.iter().any(|folder| path.starts_with(folder));
    if !(has_copy || is_imported || (point.named.contains(path) && has_ending(path, &SETTINGS))) {
        return None;
    }
    let is_newer =
        || path.metadata().is_ok_and(|file| time(file.ctime(), file.ctime_nsec()) > detacher.links.taken);
    if intent.reads()
        && !claims.is_written(path)
        && if has_copy { is_edited(detacher, path) } else { is_newer() }
    {
        let fix = if has_copy {
            "give its relative path, which leads to the snapshot's copy"
        } else {
            "move it into the project"
        };
        return Some(format!(
            "{} has changed since the sweep was submitted; {fix}, or use --new-code or --rerun",
            path.display()
        ));
    }
    if writes && let Err(error) = claims.note_write(path) {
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

fn written_by(writer: Writer, real: &Path) -> String {
    let (writer, fix) = match writer {
        Writer::AnotherPoint => ("another point", "or put the point's values in the path"),
        _ => ("an earlier training", "and to start from that file name it in the command; or move it away"),
    };
    format!("{writer} has written {}; save under $RUNYARD_OUTPUT_DIR, {fix}", real.display())
}
