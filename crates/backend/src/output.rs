//! An output folder that the client can see.

use std::path::{Path, PathBuf};
use std::{fs, io};

use runyard_core::Invalid;
use runyard_core::paths::{normal, relative};
use runyard_record::{remove_tree, sync, with_path};

use crate::Result;

/// Folders may lead to each other.
const LINKS_FOLLOWED: u8 = 3;

pub fn copy(output_dir: &Path, path: &Path, destination: &Path) -> Result<()> {
    copy_with(output_dir, path, destination, LINKS_FOLLOWED)
}

fn copy_with(output_dir: &Path, path: &Path, destination: &Path, links_left: u8) -> Result<()> {
    let source = output_dir.join(path);
    if !source.exists() {
        let entries = fs::read_dir(source.parent().unwrap_or(output_dir)).into_iter().flatten().flatten();
        let mut names: Vec<String> =
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut invalid = Invalid::unknown("file", &name, names.iter().take(20).map(String::as_str));
        invalid.message = format!("there is no {}", source.display());
        return Err(if names.is_empty() {
            invalid.help("the run has written nothing there")
        } else {
            invalid
        }
        .into());
    }
    let folder = std::path::absolute(destination)?.parent().and_then(|folder| folder.canonicalize().ok());
    let Some(folder) = folder else {
        return Err(Invalid::new(format!("the folder for {} does not exist", destination.display()))
            .help("make it first")
            .into());
    };
    if folder.join(destination.file_name().unwrap_or_default()).starts_with(source.canonicalize()?) {
        return Err(Invalid::new(format!("{} would be copied into itself", source.display()))
            .help("choose another destination")
            .into());
    }
    // A link that is named, such as `latest`, gives what it points to.
    let top = source.canonicalize()?;
    for entry in walkdir::WalkDir::new(&top) {
        let entry = entry.map_err(io::Error::from).map_err(with_path(&source))?;
        let below = entry.path().components().skip(entry.path().components().count() - entry.depth());
        let target = below.fold(destination.to_owned(), |target, name| target.join(name));
        // The copy must not need the run, which may be removed.
        let real = entry.path_is_symlink().then(|| entry.path().canonicalize().ok()).flatten();
        let link = match real {
            Some(real) if real.starts_with(&top) => {
                Some(Path::new(".").join(relative(&real, entry.path().parent().unwrap_or(&top))))
                    .filter(|_| !leads_within(entry.path(), &top))
            }
            Some(real) if is_of_the_run(&real, output_dir) && !top.starts_with(&real) && links_left > 0 => {
                let _ = fs::remove_file(&target);
                copy_with(output_dir, &real, &target, links_left - 1)?;
                continue;
            }
            elsewhere => elsewhere,
        };
        copy_entry(&entry, link, &target).map_err(with_path(&target))?;
    }
    Ok(())
}

fn leads_within(link: &Path, top: &Path) -> bool {
    fs::read_link(link)
        .is_ok_and(|text| text.is_relative() && normal(&link.with_file_name(text)).starts_with(top))
}

/// A run's id names both its output folder and its record.
fn is_of_the_run(real: &Path, folder: &Path) -> bool {
    let is_id =
        |path: &&Path| path.parent().is_some_and(|all| all.ends_with("output") || all.ends_with("runs"));
    let ids = Vec::from_iter(folder.ancestors().filter(is_id).filter_map(Path::file_name));
    real.ancestors().filter(is_id).filter_map(Path::file_name).any(|id| ids.contains(&id))
}

/// A link gets the text `link`, or else its own.
fn copy_entry(entry: &walkdir::DirEntry, link: Option<PathBuf>, target: &Path) -> io::Result<()> {
    if entry.file_type().is_dir() {
        return fs::create_dir_all(target);
    }
    // A copy that is cut short must not look like a checkpoint, nor destroy the one before it.
    let folder = std::path::absolute(target)?.parent().map(Path::to_owned).unwrap_or_default();
    let draft = if entry.file_type().is_symlink() {
        let link = link.map_or_else(|| fs::read_link(entry.path()), Ok)?;
        tempfile::Builder::new()
            .make_in(folder, |draft| std::os::unix::fs::symlink(&link, draft))?
            .into_temp_path()
    } else if entry.file_type().is_file() {
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        fs::copy(entry.path(), &draft)?;
        sync(draft.as_file())?;
        draft.into_temp_path()
    } else {
        // Sockets and pipes hold nothing.
        return Ok(());
    };
    Ok(draft.persist(target)?)
}

pub fn remove(output_dir: &Path) -> Result<()> {
    match remove_tree(output_dir) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
