//! Where the links that workers have made lead, so that they are of use after the run and outside its pods.

use std::fs;
use std::path::{Path, PathBuf};

use runyard_backend::staging::snapshot::normal;
use walkdir::WalkDir;

use crate::api::names::CODE_DIR;

/// The links below a folder, as paths within it.
pub fn below(folder: &Path) -> Vec<PathBuf> {
    let links =
        WalkDir::new(folder).min_depth(1).into_iter().flatten().filter(|entry| entry.path_is_symlink());
    links.filter_map(|link| Some(link.path().strip_prefix(folder).ok()?.to_owned())).collect()
}

/// Where a pod's link at `place` leads, given its `text`. `code` is the folder that [`CODE_DIR`] stands for.
pub fn follow(place: &Path, text: &Path, code: &Path) -> PathBuf {
    let target = normal(&place.parent().unwrap_or(place).join(text));
    let in_code = target.strip_prefix(CODE_DIR).map(|inner| normal(&code.join(inner)));
    // A link of that very name leads to a volume that is mounted there.
    in_code.ok().filter(|in_code| in_code != place).unwrap_or(target)
}

/// In a pod: the files and folders that `links` lead to, and those of `others` that they lead through or to.
pub fn reached(mut links: Vec<PathBuf>, mut others: Vec<PathBuf>, code: &Path) -> Vec<PathBuf> {
    let mut reached = Vec::new();
    while let Some(link) = links.pop() {
        let next = fs::read_link(&link).map(|text| follow(&link, &text, code));
        // A link to a folder above the code does not dangle without it.
        for target in [next, link.canonicalize()].into_iter().flatten().filter(|path| path.starts_with(code))
        {
            for other in
                others.extract_if(.., |other| other.starts_with(&target) || target.starts_with(other))
            {
                reached.push(other.clone());
                links.push(other);
            }
            reached.push(target);
        }
    }
    reached
}
