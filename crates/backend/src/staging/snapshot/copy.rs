//! Writes a snapshot to a folder of its own, which no run uses until it is whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use runyard_core::links;
use runyard_record::{CodeFile, Record, with_path};
use tempfile::TempDir;

use super::archive::sync_tree;
use super::working::{self, Manifest};
use super::{Fingerprint, Reach, Snapshot, git, relative};
use crate::{Reporter, Result};

/// The files of a snapshot, laid out as in a record.
pub(crate) struct Draft(pub TempDir);

impl Draft {
    /// `dir` must be on the records' file system.
    pub fn new(dir: &Path, fingerprint: &Fingerprint) -> io::Result<Self> {
        let draft = Self(tempfile::tempdir_in(dir).map_err(with_path(dir))?);
        fingerprint.write_in(draft.0.path()).map_err(with_path(dir))?;
        Ok(draft)
    }

    pub fn record(&self) -> Record {
        Record::at(self.0.path())
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> io::Result<()> {
        let path = self.0.path().join(CodeFile::Manifest.name());
        fs_err::write(&path, serde_json::to_vec(manifest)?)
    }
}

/// Whether each folder above a path has one of these bits in its mode.
fn all_above_allow(path: &Path, bits: u32) -> bool {
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    real.ancestors().skip(1).all(|folder| folder.metadata().is_ok_and(|folder| folder.mode() & bits != 0))
}

impl Snapshot {
    /// Copies the files into the record, in place of any earlier snapshot. What a run wrote there stays.
    ///
    /// If this is cut short, the record has its earlier snapshot or this one, whole.
    pub fn copy_into(&self, record: &Record, is_point: bool, reporter: &dyn Reporter) -> Result<()> {
        let fingerprint = if is_point { self.fingerprint(reporter) } else { self.fingerprint_of_code() };
        let draft = Draft::new(record.dir(), &fingerprint?)?;
        draft.write_manifest(&self.write_in(&draft, reporter)?)?;
        sync_tree(draft.0.path())?;
        reporter.check_interrupted()?;
        Ok(working::stage(draft.0, record, reporter)?)
    }

    pub(crate) fn write_in(&self, draft: &Draft, reporter: &dyn Reporter) -> Result<Manifest> {
        let top = draft.record().code_dir();
        for folder in &self.folders {
            self.copy_folder(folder, &top.join(folder)).map_err(with_path(&top.join(folder)))?;
        }
        let (mut done, total) = (0, self.bytes());
        // Code may have a token or a webhook's URL in it, and count on a closed folder above to hide that.
        let is_shown = all_above_allow(draft.0.path(), 0o011) && !all_above_allow(self.root(), 0o001);
        let modes = if is_shown { 0o700 } else { 0o755 };
        for (file, size) in &self.files {
            reporter.check_interrupted()?;
            self.copy_file(file, &top.join(file), modes).map_err(with_path(&self.root().join(file)))?;
            done += size;
            reporter.progress("taking a snapshot of the code", done, total);
        }
        for file in &self.inputs {
            reporter.check_interrupted()?;
            // What git ignores is often private. It is often a log too, which may be gone by now.
            match self.copy_file(file, &top.join(file), 0o700) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                copied => copied.map_err(with_path(&self.root().join(file)))?,
            }
        }
        for (link, source) in &self.links {
            reporter.check_interrupted()?;
            links::make(source, &top.join(link)).map_err(with_path(&top.join(link)))?;
        }
        let unreadable = self.links.iter().filter(|(_, source)| *source == Path::new(links::UNREADABLE));
        let found = |link| Some(fs::metadata(self.root().join(link)).ok()?.len());
        let size = |link| Some((link, self.sizes.get(link).copied().or_else(|| found(link))?));
        let sizes: BTreeMap<&PathBuf, u64> = unreadable.filter_map(|(link, _)| size(link)).collect();
        if !sizes.is_empty() {
            let path = top.join(links::SIZES_FILE);
            fs_err::write(&path, serde_json::to_vec(&sizes).map_err(io::Error::from)?)?;
        }
        self.add_repository(&top).map_err(with_path(&top))?;

        let mut files = BTreeMap::new();
        for entry in walkdir::WalkDir::new(&top)
            .into_iter()
            .filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()))
        {
            let (metadata, entry) =
                entry.and_then(|entry| Ok((entry.metadata()?, entry))).map_err(io::Error::from)?;
            files.insert(relative(entry.path(), &top), working::stamp(&metadata));
        }
        let stamp = |path: &PathBuf| {
            let file = fs::metadata(self.root().join(path)).ok().filter(fs::Metadata::is_file)?;
            Some((path.clone(), working::stamp(&file)))
        };
        let linked_code = self.large.iter().filter_map(stamp).collect();
        let (scope, left_out) = (self.scope.clone(), self.left_out.clone());
        Ok(Manifest {
            commit: self.commit.clone(),
            scope,
            files,
            left_out,
            links: self.links.keys().cloned().collect(),
            linked_code,
        })
    }

    pub(super) fn add_repository(&self, top: &Path) -> io::Result<()> {
        // A repository within the project would otherwise answer with the project's commit.
        for folder in &self.folders {
            let source = self.root().join(folder);
            let is_inner = source.starts_with(self.project()) && source != self.project();
            if let Some(commit) = (is_inner && source.join(".git").exists())
                .then(|| git::commit(&self.environment, &source))
                .flatten()
            {
                git::imitate(&self.environment, &source, &commit, &top.join(folder), None)?;
            }
        }
        let (Some(repository), Some(commit)) = (&self.repository, &self.commit) else { return Ok(()) };
        let inner = repository.strip_prefix(self.root()).ok();
        let is_copied = |path: &Path| self.files.contains_key(&inner.unwrap_or(Path::new("")).join(path));
        let has_history = inner.is_some()
            && super::mirror_of(repository).is_none()
            && matches!(self.reach, Reach::Local | Reach::SharedFolder);
        git::imitate(
            &self.environment,
            repository,
            commit,
            &top.join(inner.unwrap_or(Path::new(""))),
            has_history.then_some(&is_copied),
        )
    }

    /// The copy of a private folder is private, since its files may count on that.
    fn copy_folder(&self, folder: &Path, target: &Path) -> io::Result<()> {
        let mode = fs::metadata(self.root().join(folder)).map_or(0, |folder| folder.mode());
        fs::DirBuilder::new().recursive(true).mode(mode & 0o755 | 0o700).create(target)
    }

    fn copy_file(&self, file: &Path, target: &Path, modes: u32) -> io::Result<()> {
        let source = self.root().join(file);
        if let Ok(link) = fs::read_link(&source) {
            return symlink(self.destination(file, link), target);
        }
        let mut source = File::open(source)?;
        let original = source.metadata()?;
        let mode = original.mode() & modes | 0o400;
        let mut copy = File::options().write(true).create_new(true).mode(mode).open(target)?;
        io::copy(&mut source, &mut copy)?;
        // Build tools compare these times.
        copy.set_modified(original.modified()?)?;
        // NFS reports a full quota here.
        Ok(nix::unistd::close(copy)?)
    }

    /// A link into the project leads to the snapshot's copy. One to something else, such as a data set, goes on
    /// pointing at it.
    pub(super) fn destination(&self, file: &Path, link: PathBuf) -> PathBuf {
        let (source, here) = (self.root().join(file), self.scope.here());
        let folder = source.parent().unwrap_or(self.root());
        let named = super::normal(&folder.join(&link));
        let is_ours = |path: &PathBuf| match path.strip_prefix(self.root()) {
            // A link may be made ahead of the file that a worker writes.
            Ok(inner) if !path.exists() => path.starts_with(&here) || self.has(inner),
            Ok(inner) if path.starts_with(&here) => self.has(inner),
            Ok(inner) => self.has_code_at(inner),
            Err(_) => false,
        };
        let is_as_written = link.is_relative() && is_ours(&named);
        let real = source.canonicalize().unwrap_or(named);
        if is_as_written && is_ours(&real) {
            return link;
        }
        if is_ours(&real) { Path::new(".").join(relative(&real, folder)) } else { real }
    }
}
