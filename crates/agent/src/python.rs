//! Carries the Python package to the node, so that `import runyard` works in an image that never installed it.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// Paths below `python/`, each with its text.
macro_rules! embed {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../../../python/", $path)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "runyard/__init__.py",
    "runyard/_binary.py",
    "runyard/_broker.py",
    "runyard/_bus_line.py",
    "runyard/_bus_payloads.py",
    "runyard/_bus_socket.py",
    "runyard/_call.py",
    "runyard/_callee.py",
    "runyard/_ditask.py",
    "runyard/_ditask_ding.py",
    "runyard/_ditask_entry.py",
    "runyard/_errors.py",
    "runyard/_executor.py",
    "runyard/_functions.py",
    "runyard/_future.py",
    "runyard/_job.py",
    "runyard/_outgoing.py",
    "runyard/_pickling.py",
    "runyard/_run.py",
    "runyard/_serve.py",
    "runyard/_session.py",
    "runyard/_site.py",
    "runyard/_status.py",
    "runyard/_submit.py",
    "runyard/_values.py",
    "runyard/_worker.py",
    "runyard/bus.py",
    "runyard/torchx.py",
    "startup/_runyard_forks.py",
    "startup/_runyard_jax.py",
    "startup/_runyard_preload.py",
    "startup/_runyard_tracker.py",
    "startup/sitecustomize.py",
];
/// Goes first on PYTHONPATH, or a `sitecustomize` of the user's would hide the one in it.
pub(crate) const STARTUP: &str = "startup";

/// Returns the folder in `scratch` for workers' PYTHONPATH. Only the first call writes it.
pub(crate) fn install(scratch: &Path) -> io::Result<PathBuf> {
    let folder = scratch.join("python");
    if !folder.exists() {
        let written = (["runyard", STARTUP].iter())
            .try_for_each(|name| fs::create_dir_all(folder.join(name)))
            .and_then(|()| FILES.iter().try_for_each(|(path, text)| fs::write(folder.join(path), text)));
        // Half a package would hide an installed one.
        written.inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_of_the_package_is_carried() {
        let scratch = tempfile::tempdir().unwrap();
        let modules = |python: &Path| {
            let files = fs::read_dir(python.join("runyard")).unwrap().map(|file| file.unwrap().file_name());
            std::collections::BTreeSet::from_iter(
                files.filter(|name| name.as_encoded_bytes().ends_with(b".py")),
            )
        };
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python");
        assert_eq!(modules(&install(scratch.path()).unwrap()), modules(&source));
    }
}
