//! An output folder that the client can see.

use std::path::Path;
use std::{fs, io};

use runyard_core::Invalid;
use runyard_record::{remove_tree, sync, with_path};

use crate::Result;

pub fn copy(output_dir: &Path, path: &Path, destination: &Path) -> Result<()> {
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
    // A link that is named, such as `latest`, gives what it points to. Links further down stay links.
    for entry in walkdir::WalkDir::new(source.canonicalize()?) {
        let entry = entry.map_err(io::Error::from).map_err(with_path(&source))?;
        let below = entry.path().components().skip(entry.path().components().count() - entry.depth());
        let target = below.fold(destination.to_owned(), |target, name| target.join(name));
        copy_entry(&entry, &target).map_err(with_path(&target))?;
    }
    Ok(())
}

fn copy_entry(entry: &walkdir::DirEntry, target: &Path) -> io::Result<()> {
    if entry.file_type().is_dir() {
        return fs::create_dir_all(target);
    }
    // A copy that is cut short must not look like a checkpoint, nor destroy the one before it.
    let folder = std::path::absolute(target)?.parent().map(Path::to_owned).unwrap_or_default();
    let draft = if entry.file_type().is_symlink() {
        let link = fs::read_link(entry.path())?;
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
