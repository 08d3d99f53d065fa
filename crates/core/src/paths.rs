//! What can be said of a path by its names alone.

use std::path::{Component, Path, PathBuf};

/// Without `.` and `..`, going by names alone.
pub fn normal(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, part| {
        match part {
            Component::CurDir => {}
            Component::ParentDir if normal.has_root() || normal.file_name().is_some() => drop(normal.pop()),
            part => normal.push(part),
        }
        normal
    })
}

/// The way to `path` from `folder`. Both are absolute, or both start at the same folder.
pub fn relative(path: &Path, folder: &Path) -> PathBuf {
    let shared = path.iter().zip(folder).take_while(|(own, theirs)| own == theirs).count();
    folder.iter().skip(shared).map(|_| "..".as_ref()).chain(path.iter().skip(shared)).collect()
}

/// Whether its extension is one of these.
pub fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|kind| endings.iter().any(|ending| kind == *ending))
}

/// Such a file holds a program's settings as often as its tokens.
pub fn is_dotenv(path: &Path) -> bool {
    has_ending(path, &["env"])
        || path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".env"))
}
