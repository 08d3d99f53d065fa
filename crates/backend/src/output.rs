//! An output folder that the client can see.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use itertools::Itertools;
use runyard_core::Invalid;
use runyard_core::paths::{normal, relative};
use runyard_record::{remove_tree, sync, with_path};

use crate::{Error, Launched, Result};

/// Folders may lead to each other.
const LINKS_FOLLOWED: u8 = 3;

/// Has a file's copy be a [marked link](runyard_core::links) to it, for a copy that is only read once, to be sent on.
pub const AS_LINKS_VARIABLE: &str = "RUNYARD_COPY_AS_LINKS";

/// Makes copies that do not need their run, which may be removed.
#[derive(Clone, Default)]
pub struct Copier {
    /// The real paths of the run's record and its output folder.
    own: Vec<PathBuf>,
    links_followed: u8,
    makes_links: bool,
}

impl Copier {
    pub fn of(run: &Launched) -> Self {
        let own = [run.record.dir(), &run.header.output_dir].into_iter().flat_map(Path::canonicalize);
        let makes_links = run.environment.var_os(AS_LINKS_VARIABLE).is_some();
        Self { own: own.collect(), links_followed: 0, makes_links }
    }

    /// Copies the file or folder at `path` in `folder`. A link that is named, such as `latest`, gives what it points to.
    pub fn copy(&self, folder: &Path, path: &Path, destination: &Path) -> Result<()> {
        let top = check(folder, path, destination)?;
        let entries = walkdir::WalkDir::new(&top).into_iter().map(|entry| Ok(relative(entry?.path(), &top)));
        self.copy_some(&top, &entries.collect::<io::Result<_>>().map_err(with_path(&top))?, destination)
    }

    /// Copies these `entries` of `folder`. A link leads to its file's copy if there is one, is replaced by its file
    /// if that is the run's, and otherwise leads where it did.
    pub fn copy_some(&self, folder: &Path, entries: &BTreeSet<PathBuf>, destination: &Path) -> Result<()> {
        let top = fs_err::canonicalize(folder)?;
        let is_copied = |path: &Path| {
            let first = |inner: &Path| entries.range(inner.to_owned()..).next();
            path.strip_prefix(&top)
                .is_ok_and(|inner| first(inner).is_some_and(|entry| entry.starts_with(inner)))
        };
        let is_replaced = |real: &Path| {
            self.own.iter().any(|own| real.starts_with(own))
                && !top.starts_with(real)
                && self.links_followed < LINKS_FOLLOWED
        };
        for entry in entries {
            let [source, target] = [&top, destination]
                .map(|start| entry.iter().fold(start.to_owned(), |path, name| path.join(name)));
            target.parent().map(fs_err::create_dir_all).transpose()?;
            let Ok(text) = fs::read_link(&source) else {
                match self.makes_links && source.is_file() {
                    true => put_link(runyard_core::links::target_for(&source).as_ref(), &target)?,
                    false => copy_entry(&source, &target).map_err(with_path(&target))?,
                }
                continue;
            };
            let is_as_written = text.is_relative() && is_copied(&normal(&source.with_file_name(&text)));
            let text = match source.canonicalize() {
                Ok(real) if is_copied(&real) && is_as_written => text,
                Ok(real) if is_copied(&real) => {
                    Path::new(".").join(relative(&real, source.parent().unwrap_or(&top)))
                }
                Ok(real) if is_replaced(&real) => {
                    Self { links_followed: self.links_followed + 1, ..self.clone() }
                        .copy(&top, &real, &target)?;
                    continue;
                }
                elsewhere => elsewhere.unwrap_or(text),
            };
            put_link(&text, &target)?;
        }
        Ok(())
    }
}

/// For a folder whose links that lead out of it are to stay links.
pub fn copy(folder: &Path, path: &Path, destination: &Path) -> Result<()> {
    Copier::default().copy(folder, path, destination)
}

/// Makes a link, in one step also where it replaces another.
pub fn put_link(text: &Path, link: &Path) -> io::Result<()> {
    let make = |draft: &Path| std::os::unix::fs::symlink(text, draft);
    let draft = tempfile::Builder::new().make_in(folder_of(link)?, make).map_err(with_path(link))?;
    draft.into_temp_path().persist(link).map_err(io::Error::from).map_err(with_path(link))
}

fn folder_of(path: &Path) -> io::Result<PathBuf> {
    Ok(std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default())
}

/// Returns the real path of what is to be copied.
fn check(output_dir: &Path, path: &Path, destination: &Path) -> Result<PathBuf> {
    let source = output_dir.join(path);
    if !source.exists() {
        let entries = fs::read_dir(source.parent().unwrap_or(output_dir)).into_iter().flatten().flatten();
        return Err(no_such_file(
            &source,
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned()),
            path,
        ));
    }
    let Ok(folder) = folder_of(destination)?.canonicalize() else {
        return Err(Invalid::new(format!("the folder for {} does not exist", destination.display()))
            .help("make it first")
            .into());
    };
    if folder.join(destination.file_name().unwrap_or_default()).starts_with(source.canonicalize()?) {
        return Err(Invalid::new(format!("{} would be copied into itself", source.display()))
            .help("choose another destination")
            .into());
    }
    Ok(source.canonicalize()?)
}

/// For a `path` that was not found at `source`, which has these names beside it.
pub fn no_such_file(source: &Path, beside: impl IntoIterator<Item = String>, path: &Path) -> Error {
    let names = beside.into_iter().sorted().dedup().take(20).collect_vec();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut invalid = Invalid::unknown("file", &name, names.iter().map(String::as_str));
    invalid.message = format!("there is no {}", source.display());
    if names.is_empty() { invalid.help("the run has written nothing there") } else { invalid }.into()
}

/// Sockets and pipes hold nothing.
fn copy_entry(source: &Path, target: &Path) -> io::Result<()> {
    let entry = source.metadata()?;
    if entry.is_dir() {
        if target.is_symlink() && !target.exists() {
            fs::remove_file(target)?;
        }
        fs::create_dir_all(target)?;
    } else if entry.is_file() {
        // A copy that is cut short must not look like a checkpoint, nor destroy the one before it.
        let draft = tempfile::NamedTempFile::new_in(folder_of(target)?)?;
        fs::copy(source, &draft)?;
        sync(draft.as_file())?;
        draft.persist(target)?;
    }
    Ok(())
}

pub fn remove(output_dir: &Path) -> Result<()> {
    match remove_tree(output_dir) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
