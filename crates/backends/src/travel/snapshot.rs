//! A copy of the submitter's folder, so that editing a file does not change a queued job.
//!
//! The copy is also the workers' working folder. Its manifest tells their writes from the code, so that those are
//! never deleted with it.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use bytesize::ByteSize;
use ignore::WalkBuilder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use runyard_core::Invalid;
use runyard_core::record::{Record, about, read_json, replace_json};
use runyard_core::units::Memory;
use serde::{Deserialize, Serialize};

use crate::{Reporter, Result};

const MAX_FILES: usize = 100_000;
const BIGGEST_NAMED: usize = 5;
const SMALLER: &str = "add what the job does not need to .gitignore, or submit from the project's own folder";

/// The files to copy. Paths are relative to the root.
#[derive(Debug)]
pub struct Snapshot {
    root: PathBuf,
    include: Vec<String>,
    /// With their sizes.
    files: BTreeMap<PathBuf, u64>,
    folders: Vec<PathBuf>,
}

/// `code.json`: what was copied, and how to copy it again.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    pub root: PathBuf,
    pub include: Vec<String>,
    /// Each copy's size and time of change, as it was made.
    pub files: BTreeMap<PathBuf, (u64, i64, i64)>,
}

fn patterns(root: &Path, lines: &[String]) -> std::result::Result<Gitignore, Invalid> {
    let mut builder = GitignoreBuilder::new(root);
    for line in lines {
        let added = builder.add_line(None, line.strip_prefix("./").unwrap_or(line));
        added.map_err(|error| bad_pattern(line, &format!("is no pattern: {error}")))?;
    }
    builder.build().map_err(|error| bad_pattern(&lines.join(" "), &format!("is no pattern: {error}")))
}

fn bad_pattern(pattern: &str, problem: &str) -> Invalid {
    Invalid::new(format!("`{pattern}` {problem}")).help("write it as in .gitignore, like data/*.json")
}

impl Snapshot {
    /// Lists what is under `root`, less what git or `exclude` ignores, `.git`, environments and the `excluded` folders.
    pub fn scan(
        root: &Path,
        include: &[String],
        exclude: &[String],
        excluded: &[PathBuf],
        limit: Memory,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let mut snapshot = Self {
            root: root.to_owned(),
            include: include.to_vec(),
            files: BTreeMap::new(),
            folders: Vec::new(),
        };
        let unwanted = patterns(root, exclude).map_err(|invalid| invalid.at("exclude"))?;
        let walk = |honour_ignores: bool| {
            let (excluded, unwanted) = (excluded.to_vec(), unwanted.clone());
            let mut walk = WalkBuilder::new(root);
            walk.standard_filters(honour_ignores).hidden(false).ignore(false).require_git(false);
            walk.filter_entry(move |entry| {
                let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
                let is_environment = is_folder
                    && ["pyvenv.cfg", "conda-meta"].iter().any(|mark| entry.path().join(mark).exists());
                let is_unwanted = honour_ignores && unwanted.matched(entry.path(), is_folder).is_ignore();
                entry.file_name() != ".git"
                    && !is_environment
                    && !is_unwanted
                    && !excluded.iter().any(|folder| folder == entry.path())
            });
            walk.build()
        };
        for entry in walk(true) {
            snapshot.add(entry, reporter)?;
        }
        for pattern in include {
            let wanted =
                patterns(root, std::slice::from_ref(pattern)).map_err(|invalid| invalid.at("include"))?;
            let mut matches = walk(false)
                .flatten()
                .filter(|entry| entry.depth() > 0)
                .filter(|entry| {
                    wanted.matched_path_or_any_parents(entry.path(), entry.path().is_dir()).is_ignore()
                })
                .peekable();
            matches.peek().ok_or_else(|| {
                bad_pattern(pattern, &format!("matches no file in {}", root.display())).at("include")
            })?;
            matches.try_for_each(|entry| snapshot.add(Ok(entry), reporter))?;
        }
        if snapshot.bytes() > limit.0 {
            let (size, root) = (ByteSize(snapshot.bytes()), root.display());
            let message = format!(
                "the code in {root} takes {size}, past the snapshot's limit of {limit}; the biggest files are:"
            );
            let help = format!("{SMALLER}; or use --in-place, or `-o snapshot_limit=SIZE`");
            return Err(Invalid::new(message + &biggest(&snapshot.files)).help(help).into());
        }
        Ok(snapshot)
    }

    fn add(
        &mut self,
        entry: std::result::Result<ignore::DirEntry, ignore::Error>,
        reporter: &dyn Reporter,
    ) -> Result<()> {
        reporter.go_on()?;
        let read = entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path())));
        let (metadata, path) =
            read.map_err(|error| Invalid::new(format!("cannot take a snapshot: {error}")).help(SMALLER))?;
        let relative = path.strip_prefix(&self.root).unwrap_or(&path).to_owned();
        if relative.to_str().is_none() {
            reporter.warn(&format!("{} is left out of the snapshot: its name is not UTF-8", path.display()));
        } else if metadata.is_dir() {
            self.folders.push(relative);
        } else if metadata.is_file() || metadata.is_symlink() {
            self.files.insert(relative, metadata.len());
        }
        if self.files.len() + self.folders.len() > MAX_FILES {
            let message =
                format!("{} has more than the snapshot's limit of {MAX_FILES} files", self.root.display());
            return Err(Invalid::new(message).help(format!("{SMALLER}; or use --in-place")).into());
        }
        Ok(())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().sum()
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(PathBuf::as_path)
    }

    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(PathBuf::as_path)
    }

    /// Whether a relative path is there for workers: a file, a folder, or something behind a link.
    pub fn contains(&self, path: &Path) -> bool {
        let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        let holds_a_file =
            || self.files.range(path.clone()..).next().is_some_and(|(file, _)| file.starts_with(&path));
        let is_empty_folder = || {
            self.folders.contains(&path)
                && fs::read_dir(self.root.join(&path)).is_ok_and(|mut entries| entries.next().is_none())
        };
        path.ancestors().any(|above| self.files.contains_key(above)) || holds_a_file() || is_empty_folder()
    }

    /// Copies the files into the record, in place of any earlier snapshot. What a run wrote there stays.
    pub fn copy_into(&self, record: &Record, reporter: &dyn Reporter) -> Result<()> {
        let dir = record.code_dir();
        remove_code(record)?;
        for folder in &self.folders {
            self.copy_folder(folder, &dir.join(folder)).map_err(about(&dir.join(folder)))?;
        }
        let mut manifest =
            Manifest { root: self.root.clone(), include: self.include.clone(), files: BTreeMap::new() };
        let (mut done, total) = (0, self.bytes());
        for (file, size) in &self.files {
            reporter.go_on()?;
            let copied = self.copy_file(file, &dir.join(file)).map_err(about(&self.root.join(file)))?;
            manifest.files.insert(file.clone(), stamp(&copied));
            done += size;
            reporter.progress("taking a snapshot of the code", done, total);
        }
        Ok(replace_json(&manifest_path(record), &manifest)?)
    }

    /// The copy of a private folder is private, since its files may count on that.
    fn copy_folder(&self, folder: &Path, target: &Path) -> io::Result<()> {
        let mode = fs::metadata(self.root.join(folder))?.mode();
        fs::DirBuilder::new().recursive(true).mode(mode & 0o777 | 0o700).create(target)
    }

    fn copy_file(&self, file: &Path, target: &Path) -> io::Result<fs::Metadata> {
        let source = self.root.join(file);
        target.parent().map(fs::create_dir_all).transpose()?;
        let _ = fs::remove_file(target);
        match fs::read_link(&source) {
            Ok(link) => {
                // A link to something that is not copied, such as a data set, must go on pointing at it.
                let destination = source.canonicalize().ok();
                let is_copied = |destination: &PathBuf| {
                    destination.strip_prefix(&self.root).is_ok_and(|inner| self.contains(inner))
                };
                std::os::unix::fs::symlink(
                    destination.filter(|destination| !is_copied(destination)).unwrap_or(link),
                    target,
                )?;
            }
            Err(_) => drop(fs::copy(&source, target)?),
        }
        fs::symlink_metadata(target)
    }
}

/// Lines that name the largest of these files.
pub fn biggest(files: &BTreeMap<PathBuf, u64>) -> String {
    let mut files: Vec<_> = files.iter().collect();
    files.sort_by_key(|(_, size)| std::cmp::Reverse(**size));
    files
        .iter()
        .take(BIGGEST_NAMED)
        .map(|(file, size)| format!("\n  {:>10}  {}", ByteSize(**size).to_string(), file.display()))
        .collect()
}

fn stamp(file: &fs::Metadata) -> (u64, i64, i64) {
    (file.len(), file.mtime(), file.mtime_nsec())
}

pub(super) fn manifest_path(record: &Record) -> PathBuf {
    record.dir().join("code.json")
}

/// None for a run that has no snapshot.
pub fn manifest(record: &Record) -> io::Result<Option<Manifest>> {
    match read_json(&manifest_path(record)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        manifest => manifest.map(Some),
    }
}

/// Removes the copied files that are unchanged. Returns whether anything is left: the workers wrote that.
pub fn remove_code(record: &Record) -> io::Result<bool> {
    let dir = record.code_dir();
    let copied = manifest(record).ok().flatten().map(|manifest| manifest.files).unwrap_or_default();
    for entry in walkdir::WalkDir::new(&dir).contents_first(true).into_iter().flatten() {
        let relative = entry.path().strip_prefix(&dir).unwrap_or(entry.path());
        if entry.file_type().is_dir() {
            // It stays if anything is left in it.
            let _ = fs::remove_dir(entry.path());
        } else if relative.parent().is_some_and(|folder| folder.ends_with("__pycache__"))
            || entry.metadata().is_ok_and(|file| copied.get(relative) == Some(&stamp(&file)))
        {
            fs::remove_file(entry.path()).map_err(about(entry.path()))?;
        }
    }
    let archive = super::packed::path_in(record);
    if archive.exists() {
        fs::remove_file(&archive).map_err(about(&archive))?;
    }
    Ok(dir.exists())
}
