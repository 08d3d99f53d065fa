//! Carries the Python package to the node, so that `import runyard` works in an image that never installed it.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use super::hook::{Hook, Node, StartOrder};
use crate::worker::spawn::ProcessSpec;

/// Cargo watches each file. A new module comes with an edit of the one that imports it.
#[derive(rust_embed::Embed)]
#[folder = "../../python"]
#[include = "runyard/*.py"]
#[include = "startup/*.py"]
struct Sources;

fn files() -> impl Iterator<Item = (String, rust_embed::EmbeddedFile)> {
    Sources::iter().filter_map(|path| Some((path.to_string(), Sources::get(&path)?)))
}

const NAME: &str = "python";
/// Goes first on PYTHONPATH, or a `sitecustomize` of the user's would hide the one in it.
const STARTUP: &str = "startup";

pub(super) struct Package;

impl Hook for Package {
    fn prepare(&mut self, Node { spawner, .. }: &Node, order: &StartOrder, spec: &mut ProcessSpec) {
        let StartOrder { start, changes: Ok(changes) } = order else { return };
        let carried = spawner.scratch.as_deref().and_then(|scratch| {
            install(scratch)
                .inspect_err(|error| tracing::debug!(%error, "cannot install the Python package"))
                .ok()
        });
        let theirs = spawner.variable(start, changes, "PYTHONPATH").filter(|paths| !paths.is_empty());
        let ours = carried.map(|folder| folder.to_string_lossy().into_owned());
        // Without these, a program would run other code than its snapshot's, or would not start.
        let is_needed = !start.preload.is_empty()
            || ["RUNYARD_SNAPSHOT", "RUNYARD_ADAPT_JAX"].iter().any(|name| spec.env.contains_key(*name));
        let startup = ours
            .iter()
            .filter(|_| is_needed || !start.monitor.no_probe)
            .map(|folder| format!("{folder}/{STARTUP}"));
        let paths: Vec<String> =
            startup.chain(start.import_paths.iter().cloned()).chain(theirs).chain(ours.clone()).collect();
        if !paths.is_empty() {
            spec.env.insert("PYTHONPATH".into(), paths.join(":"));
        }
    }
}

/// Returns the folder in `scratch` for workers' PYTHONPATH. Only the first call writes it.
fn install(scratch: &Path) -> io::Result<PathBuf> {
    let folder = scratch.join(NAME);
    if !folder.exists() {
        // It may be a link to a cache that has been cleared since.
        let _ = fs::remove_file(&folder);
        write(&folder)?;
    }
    Ok(folder)
}

/// Has `scratch` use a copy in `cache` that outlasts the run, and with it the bytecode that Python writes there.
pub(crate) fn install_through(cache: &Path, scratch: &Path) -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    files().for_each(|(path, file)| (path, file.metadata.sha256_hash()).hash(&mut hasher));
    let copy = cache.join(format!("{NAME}-{:016x}", hasher.finish()));
    if !copy.exists() {
        // Another agent may be first.
        let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(cache).and_then(|()| write(&copy));
    }
    // A cleaner of caches may have taken some files, and a crash may have left some empty.
    for (path, file) in files() {
        if copy.join(path).metadata()?.len() != file.data.len() as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    symlink(copy, scratch.join(NAME))
}

/// The folder appears whole or not at all, since half a package would hide an installed one.
fn write(folder: &Path) -> io::Result<()> {
    let partial = tempfile::tempdir_in(folder.parent().unwrap_or(folder))?;
    for (path, file) in files() {
        let path = partial.path().join(path);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(path, file.data)?;
    }
    fs::rename(&partial, folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_is_carried_and_nothing_else() {
        fn modules(folder: &Path) -> usize {
            let count = |path: PathBuf| match path.extension() {
                None => modules(&path),
                Some(suffix) => usize::from(suffix == "py"),
            };
            fs::read_dir(folder).unwrap().map(|entry| count(entry.unwrap().path())).sum()
        }
        let python = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python");
        assert_eq!(files().count(), modules(&python.join("runyard")) + modules(&python.join(STARTUP)));
    }

    #[test]
    fn runs_share_a_cached_copy_and_do_without_a_damaged_one() {
        let [cache, first, second, third] = [(); 4].map(|()| tempfile::tempdir().unwrap());
        let module = |scratch: &Path| install(scratch).unwrap().join("runyard/data/_frame.py").canonicalize();
        install_through(cache.path(), first.path()).unwrap();
        install_through(cache.path(), second.path()).unwrap();
        let shared = module(first.path()).unwrap();
        assert!(shared.starts_with(cache.path().canonicalize().unwrap()));
        assert_eq!(module(second.path()).unwrap(), shared);

        fs::remove_file(&shared).unwrap();
        install_through(cache.path(), third.path()).unwrap_err();
        assert_ne!(module(third.path()).unwrap(), shared);
        drop(cache);
        assert_ne!(module(first.path()).unwrap(), shared);
    }
}
