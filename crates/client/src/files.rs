//! Gets at the files that a run wrote, and removes a run without losing them.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use runyard_backend::output::{self, Copier};
use runyard_backend::staging::Binary;
use runyard_backend::staging::snapshot::{self, normal, relative};
use runyard_backend::{Error, Launched, Result};
use runyard_core::state::{self, Store};
use runyard_core::{Invalid, links};
use runyard_record::{Home, Record, is_damage, with_path};
use serde::Serialize;

use crate::{Client, Run};

/// In a copy of the output folder, or in the one that `rm` keeps: what workers wrote to relative paths.
const WORKING_FOLDER: &str = "working-folder";
/// The same for what they wrote above the top of the snapshot.
const PARENT_FOLDER: &str = "parent-folder";
/// The same for what they wrote to the `HOME` that a container was given.
const HOME_FOLDER: &str = "home-folder";
/// How far a file's clock may be from the one that timed the run.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_millis(50);

#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Removed {
    pub id: String,
    /// The output folder, if it was kept.
    pub output_dir: Option<PathBuf>,
    /// Where files that workers wrote to relative paths now are, if there were any.
    pub rescued: Option<PathBuf>,
}

/// Where the submitter's folder lies in a record's snapshot.
fn folder_in(record: &Record) -> PathBuf {
    snapshot::manifest(record).ok().flatten().map(|manifest| manifest.scope.folder).unwrap_or_default()
}

/// The innermost folder of the snapshot that holds the working folder and all that workers wrote.
fn top_of_writes(record: &Record, written: &[PathBuf]) -> PathBuf {
    let folder = folder_in(record);
    folder
        .ancestors()
        .find(|above| written.iter().all(|file| file.starts_with(above)))
        .unwrap_or(&folder)
        .to_owned()
}

/// What workers wrote above the snapshot: the innermost folder that holds the snapshot and those files, and their paths in it.
fn written_above(record: &Record) -> (PathBuf, Vec<PathBuf>) {
    let (top, files) = (record.code_dir(), snapshot::written_above(record));
    let holds_all = |above: &&Path| files.iter().all(|file| file.starts_with(above));
    let folder = top.ancestors().find(holds_all).unwrap_or(&top);
    (folder.to_owned(), files.iter().map(|file| relative(file, folder)).collect())
}

impl Run {
    /// Copies a file or folder from the output folder, or else from the working folder, as `cp -r` would. Returns
    /// where the copy is.
    pub fn copy(&mut self, path: &Path, destination: &Path) -> Result<PathBuf> {
        // A backend with no shared folder brings an ended run's files here.
        self.reconcile()?;
        let Launched { header, record, .. } = &self.view.launched;
        let work_dir = header.work_dir.clone().or_else(|| Some(self.plan().ok()?.placement.work_dir.into()));
        let in_work_dir = work_dir.as_ref().and_then(|work_dir| path.strip_prefix(work_dir).ok());
        let in_output = path.strip_prefix(&header.output_dir).ok();
        let inner = normal(in_output.or(in_work_dir).unwrap_or(path));
        let in_snapshot = normal(&folder_in(record).join(&inner));
        let backend = self.backend()?;
        let has_shared_folder = backend.describe()?.capabilities.shared_folder;
        // The folders above the snapshot are the run's own too.
        let (is_above, whole) =
            (in_snapshot.starts_with(".."), normal(&record.code_dir().join(&in_snapshot)));
        let is_outside = match has_shared_folder {
            true => is_above && !whole.starts_with(record.workspace()),
            false => in_snapshot.starts_with("../.."),
        };
        if inner.is_absolute() || is_outside {
            let help = format!(
                "give a path within its output folder or its working folder, such as {}:checkpoint.pt",
                self.id()
            );
            return Err(Invalid::new(format!("{} is outside the run's output folder", path.display()))
                .help(help)
                .into());
        }
        let copy = place_of_copy(inner.file_name(), &self.client.environment.resolve(destination))?;
        // What is there already must not be mixed with the run's files, so those are first copied apart.
        let is_taken = std::fs::read_dir(&copy).is_ok_and(|mut entries| entries.next().is_some());
        let drafts = is_taken.then(|| tempfile::tempdir_in(&copy)).transpose().map_err(with_path(&copy))?;
        let destination = drafts.as_ref().map_or(copy.clone(), |drafts| drafts.path().join("copy"));

        let wants_work_dir = inner.starts_with("..") || (in_output.is_none() && in_work_dir.is_some());
        let from_output = if wants_work_dir && has_shared_folder && record.code_dir().exists() {
            Err(Invalid::new(format!("{} has no {}", self.id(), path.display())).into())
        } else {
            let path = if wants_work_dir && !has_shared_folder {
                Path::new(".").join(&inner)
            } else {
                inner.clone()
            };
            backend.files().copy_output(
                &self.view.launched,
                &path,
                &destination,
                self.client.reporter.as_ref(),
            )
        };
        match from_output {
            Ok(()) if inner.as_os_str().is_empty() && in_output.is_none() => {
                let written = snapshot::written(record, Path::new(""));
                let (top, copy) = (top_of_writes(record, &written), destination.join(WORKING_FOLDER));
                self.copy_written(&record.code_dir(), &written, &top, &copy)?;
                let (folder, above) = written_above(record);
                self.copy_written(&folder, &above, Path::new(""), &destination.join(PARENT_FOLDER))?;
            }
            Err(Error::Invalid(missing))
                if in_output.is_none() && (wants_work_dir || !header.output_dir.join(&inner).exists()) =>
            {
                let is_found = match work_dir {
                    _ if is_above => {
                        let files = snapshot::written_above(record)
                            .into_iter()
                            .filter(|file| file.starts_with(&whole));
                        let files = Vec::from_iter(files.map(|file| relative(&file, record.dir())));
                        self.copy_written(
                            record.dir(),
                            &files,
                            &relative(&whole, record.dir()),
                            &destination,
                        )?;
                        !files.is_empty()
                    }
                    _ if record.code_dir().exists() => self.copy_from_snapshot(&in_snapshot, &destination)?,
                    Some(folder) if folder.is_absolute() && has_shared_folder => {
                        self.copy_from_project(&folder, &inner, &destination)?
                    }
                    _ => false,
                };
                if !is_found {
                    return Err(missing.into());
                }
            }
            copied => copied?,
        }
        if is_taken {
            renew(&copy, &destination)?;
        }
        Ok(copy)
    }

    fn copier(&self) -> Copier {
        Copier::of(&self.view.launched)
    }

    /// Of a folder, it copies what workers wrote there, and not the project's files beside that.
    fn copy_from_snapshot(&self, path: &Path, destination: &Path) -> Result<bool> {
        let (top, written) = (self.record().code_dir(), snapshot::written(self.record(), path));
        let source = top.join(path);
        if source.is_dir() && !source.is_symlink() && !written.is_empty() {
            return self.copy_written(&top, &written, path, destination).map(|()| true);
        }
        let is_linked = source.ancestors().any(|above| links::source_of(above).is_some());
        if !source.exists()
            || (written.is_empty() && !source.parent().is_some_and(Path::is_symlink))
            || is_linked
        {
            return Ok(false);
        }
        self.copier().copy(&top, path, destination).map(|()| true)
    }

    /// Copies `files`, which are at `from` or below it. These paths start at `top`.
    fn copy_written(&self, top: &Path, files: &[PathBuf], from: &Path, destination: &Path) -> Result<()> {
        match files {
            [] => return Ok(()),
            [file] if file == from => return self.copier().copy(top, file, destination),
            _ => {}
        }
        let entries = files.iter().map(|file| relative(file, from)).collect();
        self.copier().copy_some(&top.join(from), &entries, destination)?;
        let (backend, run) = (self.backend()?, &self.view.launched);
        if backend.describe()?.capabilities.shared_folder {
            return Ok(());
        }
        // A link that leads nowhere names a folder as the nodes had it, which only the backend knows.
        for link in files.iter().filter(|file| !top.join(file).exists()) {
            let path = Path::new(".").join(relative(link, &folder_in(&run.record)));
            let target = destination.join(relative(link, from));
            match backend.files().copy_output(run, &path, &target, self.client.reporter.as_ref()) {
                Err(Error::Invalid(_)) => {}
                copied => copied?,
            }
        }
        Ok(())
    }

    /// Other runs write to the project too, so only a file that dates from this one is taken for its own.
    fn copy_from_project(&self, folder: &Path, path: &Path, destination: &Path) -> Result<bool> {
        let source = folder.join(path);
        if !source.exists() || path.as_os_str().is_empty() {
            return Ok(false);
        }
        let (created, ended) = (self.view.launched.header.created, self.view.state.ended);
        let entries =
            walkdir::WalkDir::new(&source).into_iter().flatten().filter(|entry| !entry.file_type().is_dir());
        let changed = |entry: walkdir::DirEntry| {
            entry.metadata().ok().and_then(|file| Timestamp::new(file.ctime(), file.ctime_nsec() as i32).ok())
        };
        let problem = match entries.filter_map(changed).max() {
            Some(time) if time < created - CLOCK_SKEW => "is older than the run",
            Some(time) if ended.is_some_and(|ended| time > ended + CLOCK_SKEW) => {
                "has changed since the run ended"
            }
            _ => return self.copier().copy(folder, path, destination).map(|()| true),
        };
        Err(Invalid::new(format!("{} {problem}, so it is not what {} wrote", source.display(), self.id()))
            .help("to keep each run's files apart, write them under $RUNYARD_OUTPUT_DIR")
            .into())
    }

    /// Makes sure that no resume starts a run that is being removed.
    fn claim_for_removal(&self) -> Result<()> {
        let mut store = self.record().store();
        loop {
            let latest = store.load()?;
            let mut state = latest.state.clone();
            if state.launch != self.view.state.launch {
                let resumed =
                    Invalid::new(format!("{} has just been resumed, so it cannot be removed", self.id()));
                return Err(resumed.help(format!("end it first with `runyard cancel {}`", self.id())).into());
            }
            state.removed = true;
            // Where nothing can be written, as on a full disk, no resume can start either.
            if !matches!(store.swap(&latest.version, &state), Ok(None)) {
                return Ok(());
            }
        }
    }
}

/// Moves the files of a `draft`, which lies in a folder of its own in `copy`, over those of `copy`. None of these may be left.
fn renew(copy: &Path, draft: &Path) -> Result<()> {
    let below = |top: &Path| {
        let entries = walkdir::WalkDir::new(top).min_depth(1).sort_by_file_name().into_iter();
        let entries = entries
            .filter_entry(|entry| Some(entry.file_name()) != draft.parent().and_then(Path::file_name))
            .flatten();
        BTreeSet::from_iter(entries.map(|entry| (relative(entry.path(), top), entry.file_type().is_dir())))
    };
    let new = below(draft);
    if let Some((stale, _)) = below(copy).difference(&new).next() {
        let message = format!("{} would be left among the run's files", copy.join(stale).display());
        return Err(Invalid::new(message).help("copy to a folder that is new or empty").into());
    }
    for (path, is_folder) in new {
        match is_folder {
            true => fs_err::create_dir_all(copy.join(path))?,
            false => fs_err::rename(draft.join(&path), copy.join(path))?,
        }
    }
    Ok(())
}

/// Where `cp -r` would put something of that name. A copy takes its place by a rename, which must not replace a link or a device.
fn place_of_copy(name: Option<&std::ffi::OsStr>, destination: &Path) -> Result<PathBuf> {
    if destination.as_os_str().as_encoded_bytes().ends_with(b"/") {
        fs_err::create_dir_all(destination)?;
    }
    let copy =
        name.filter(|_| destination.is_dir()).map_or(destination.to_owned(), |name| destination.join(name));
    match copy.metadata() {
        Ok(found) if !found.is_file() && !found.is_dir() => {
            let invalid = Invalid::new(format!("{} is neither a file nor a folder", copy.display()));
            Err(invalid.help("copy to a file, and read that").into())
        }
        Ok(found) if found.is_file() && destination.is_symlink() && copy == destination => {
            Ok(fs_err::canonicalize(copy)?)
        }
        _ => Ok(copy),
    }
}

/// Where files from another machine wait until all have come. They then go where [`Run::copy`] would put them.
pub struct Landing {
    copy: PathBuf,
    drafts: tempfile::TempDir,
}

impl Landing {
    /// `name` is the copy's, if `destination` is a folder.
    pub fn new(name: Option<&std::ffi::OsStr>, destination: &Path) -> Result<Self> {
        let copy = place_of_copy(name, destination)?;
        let folder = if copy.is_dir() { copy.clone() } else { Path::new(".").join(&copy).with_file_name("") };
        let folder = folder.as_path();
        if !folder.is_dir() {
            return Err(Invalid::new(format!("the folder for {} does not exist", copy.display()))
                .help("make it first")
                .into());
        }
        Ok(Self { drafts: tempfile::tempdir_in(folder).map_err(with_path(folder))?, copy })
    }

    pub fn folder(&self) -> &Path {
        self.drafts.path()
    }

    /// Moves the folder's entry `name` into place, and returns where that is.
    pub fn finish(self, name: &std::ffi::OsStr) -> Result<PathBuf> {
        let draft = self.folder().join(name);
        if self.copy.is_dir() && draft.is_dir() {
            renew(&self.copy, &draft)?
        } else {
            fs_err::rename(draft, &self.copy)?
        }
        Ok(self.copy)
    }
}

impl Client {
    /// Removes the record of a run that has ended, and with `output` its output folder too.
    pub fn remove(&self, name: &str, output: bool) -> Result<Removed> {
        self.remove_record(self.home.find(name, &self.environment)?, output)
    }

    pub(super) fn remove_record(&self, record: Record, output: bool) -> Result<Removed> {
        record.ensure_own()?;
        let own_output = Home::of(&record).output_dir(record.id());
        let output_dir = match Run::open(self, record.clone()) {
            Ok(mut run) => {
                run.ensure_ended("removed")?;
                run.claim_for_removal()?;
                if output && run.view.launched.header.output_dir != own_output {
                    run.backend()?
                        .files()
                        .remove_output(&run.view.launched, self.reporter.as_ref())
                        .inspect_err(|_| {
                            if let Err(error) =
                                state::update(&mut record.store(), |state| state.removed = false)
                            {
                                tracing::debug!(%error, "the run stays marked as being removed");
                            }
                        })?;
                }
                run.view.launched.header.output_dir
            }
            // A damaged record can only be removed.
            Err(error) if is_damage(&error) => own_output.clone(),
            Err(error) => return Err(error.into()),
        };
        let rescued = if output {
            output::remove(&own_output)?;
            None
        } else {
            snapshot::settle(&record, self.reporter.as_ref())?;
            rescue(&record, &own_output, &output_dir)?
        };
        self.home.remove(&record)?;
        Binary::prune(&crate::binary_cache(&record));
        Ok(Removed { id: record.id().to_owned(), output_dir: (!output).then_some(output_dir), rescued })
    }
}

/// Moves what workers wrote to relative paths into the home's output folder. The run's own, `used`, may be elsewhere.
fn rescue(record: &Record, output_dir: &Path, used: &Path) -> Result<Option<PathBuf>> {
    let (top, written) = (record.code_dir(), snapshot::written(record, Path::new("")));
    let ((folder, above), parent) = (written_above(record), output_dir.join(PARENT_FOLDER));
    let names = (1..).map(|number| output_dir.join(format!("{WORKING_FOLDER}-{number}")));
    let free = [output_dir.join(WORKING_FOLDER)].into_iter().chain(names).find(|folder| !folder.exists());
    let (inner, kept) = (normal(&top.join(top_of_writes(record, &written))), free.unwrap_or_default());
    let files = written.iter().map(|file| top.join(file)).chain(above.iter().map(|file| folder.join(file)));
    redirect_links(record, used, &Vec::from_iter(files), [(&inner, &kept), (&folder, &parent)])?;
    // Hidden names there are caches and settings.
    let in_home = std::fs::read_dir(record.container_home()).into_iter().flatten().flatten();
    for entry in in_home.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        fs_err::create_dir_all(output_dir.join(HOME_FOLDER))?;
        fs_err::rename(entry.path(), output_dir.join(HOME_FOLDER).join(entry.file_name()))?;
    }
    for file in &above {
        let target = parent.join(file);
        std::fs::create_dir_all(target.parent().unwrap_or(&parent))
            .and_then(|()| std::fs::rename(folder.join(file), &target))
            .map_err(with_path(&target))?;
    }
    if written.is_empty() || !snapshot::remove_code(record)? {
        return Ok((!above.is_empty()).then_some(parent));
    }
    fs_err::create_dir_all(output_dir)?;
    fs_err::rename(inner, &kept)?;
    Ok(Some(kept))
}

/// A link into the record, such as `best`, must lead to the same when `files` have made their `moves` and the record
/// has gone.
fn redirect_links(
    record: &Record,
    output_dir: &Path,
    files: &[PathBuf],
    moves: [(&Path, &Path); 2],
) -> Result<()> {
    let moved = |path: &Path| {
        let later = moves.iter().find_map(|(from, to)| Some(normal(&to.join(path.strip_prefix(from).ok()?))));
        later.unwrap_or_else(|| path.to_owned())
    };
    let (real_dir, outputs) =
        (record.dir().canonicalize()?, walkdir::WalkDir::new(output_dir).into_iter().flatten());
    let as_named =
        |path: PathBuf| path.strip_prefix(&real_dir).map_or(path.clone(), |inner| record.dir().join(inner));
    let destination = |link: PathBuf| {
        let named = normal(&link.parent()?.join(std::fs::read_link(&link).ok()?));
        let real = as_named(link.canonicalize().ok()?);
        (as_named(named).starts_with(record.dir()) || link.starts_with(record.dir())).then_some((link, real))
    };
    let all = outputs.map(walkdir::DirEntry::into_path).chain(files.iter().cloned());
    for (link, real) in Vec::from_iter(all.filter_map(destination)) {
        let text = match real.starts_with(record.dir()) {
            false => real,
            true if files.iter().any(|file| file.starts_with(&real)) => {
                Path::new(".").join(relative(&moved(&real), moved(&link).parent().unwrap_or(output_dir)))
            }
            // Code that no worker has changed goes with the record.
            true => {
                if real.is_dir() {
                    fs_err::remove_file(&link)?;
                }
                output::copy(record.dir(), &relative(&real, record.dir()), &link)?;
                continue;
            }
        };
        output::put_link(&text, &link)?;
    }
    Ok(())
}
