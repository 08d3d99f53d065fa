//! Looks for the files that workers have written, in a bounded time.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use runyard_core::checkpoints;
use runyard_core::paths::has_ending;
use runyard_proto::control::Start;

pub(crate) const LONGEST_WALK: Duration = Duration::from_secs(2);
/// A file's time comes from a clock that is this far behind.
pub(crate) const CLOCK_TICK: Duration = Duration::from_millis(10);
/// A folder with more entries holds data, or what is installed.
const MOST_ENTRIES: usize = 5_000;
const LOG_FOLDERS: [&str; 4] = ["lightning_logs", "logs", "mlruns", "wandb"];
const INSTALLED: [&str; 3] = ["__pycache__", "node_modules", "site-packages"];

pub(crate) struct Written {
    pub path: PathBuf,
    /// Which of the roots it is below.
    pub root: usize,
    pub time: SystemTime,
    pub bytes: u64,
}

/// Where a program may save: in the output folder, the working folder, a folder that its command or
/// variables name, and one where it has saved before.
pub(crate) fn places(start: &Start) -> Vec<PathBuf> {
    let words = start.command.words();
    let values = words.iter().skip(1).chain(start.env.values()).filter_map(|word| word.rsplit('=').next());
    let named = values.filter(|value| value.len() > 1).map(|value| Path::new(&start.work_dir).join(value));
    let known = start.monitor.earlier.iter().flat_map(|earlier| &earlier.folders).map(PathBuf::from);
    [&start.monitor.output_dir, &start.work_dir]
        .map(PathBuf::from)
        .into_iter()
        .chain(named)
        .chain(known)
        .collect()
}

/// Those of `places` that are folders, with no link in their paths, unless a walk of an earlier one reaches them.
pub(crate) fn roots(places: &[PathBuf]) -> Vec<PathBuf> {
    let mut roots = Vec::new();
    for place in places.iter().filter_map(|place| place.canonicalize().ok()) {
        let is_covered = roots.iter().any(|root| {
            place
                .strip_prefix(root)
                .is_ok_and(|inner| !inner.iter().any(|name| name.as_encoded_bytes().starts_with(b".")))
        });
        roots.extend((place.is_dir() && !is_covered).then_some(place));
    }
    roots
}

/// Gives `each` the files below `roots` whose names start with `prefix`, the shallowest first, and returns whether it had
/// the time for all. It follows no link, and leaves out what is hidden or installed.
pub(crate) fn walk(roots: &[PathBuf], prefix: &str, time: Duration, mut each: impl FnMut(Written)) -> bool {
    let (deadline, mut folders) =
        (Instant::now() + time, VecDeque::from_iter(roots.iter().cloned().zip(0..)));
    while let Some((folder, root)) = folders.pop_front() {
        // With this ending, a snapshot's links to folders stay links.
        for entry in std::fs::read_dir(folder.join("./.")).into_iter().flatten().flatten().take(MOST_ENTRIES)
        {
            if Instant::now() > deadline {
                return false;
            }
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            let path = folder.join(&name);
            if name.as_encoded_bytes().starts_with(b".") || INSTALLED.iter().any(|it| name == *it) {
                continue;
            } else if kind.is_dir() && !roots.contains(&path) {
                folders.push_back((path, root));
            } else if let Some(file) = (kind.is_file()
                && name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            .then(|| entry.metadata().ok())
            .flatten()
            {
                each(Written {
                    path,
                    root,
                    time: file.modified().unwrap_or(SystemTime::UNIX_EPOCH),
                    bytes: file.len(),
                });
            }
        }
    }
    true
}

/// How long ago a file below `folder` was last written. It returns in time even if the file server does not answer.
pub(crate) fn last_write(folder: PathBuf) -> Option<Duration> {
    let (sender, times) = mpsc::channel();
    let look = move || walk(&[folder], "", LONGEST_WALK, |file| _ = sender.send(file.time));
    std::thread::Builder::new().name("folders".into()).spawn(look).ok()?;
    let newest = std::iter::from_fn(|| times.recv_timeout(LONGEST_WALK).ok()).max()?;
    Some(newest.elapsed().unwrap_or_default())
}

/// Whether a program only writes to it for people to read.
pub(crate) fn is_log(path: &Path) -> bool {
    let is_of_logs = |name: &OsStr| LOG_FOLDERS.iter().any(|folder| name == *folder);
    path.file_name().is_some_and(|name| name.to_string_lossy().contains("tfevents"))
        || has_ending(path, &["err", "log", "out", "wandb"])
        || (path.iter().any(is_of_logs) && !checkpoints::is_checkpoint(path))
}
