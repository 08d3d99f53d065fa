//! Looks for the files that workers have written, in a bounded time.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

const LONGEST_WALK: Duration = Duration::from_secs(2);
/// A folder with more entries holds data, or what is installed.
const MOST_ENTRIES: usize = 5_000;
const INSTALLED: [&str; 3] = ["__pycache__", "node_modules", "site-packages"];

pub(crate) struct Written {
    pub path: PathBuf,
    /// Which of the roots it is below.
    pub root: usize,
    pub time: SystemTime,
    pub bytes: u64,
}

/// Gives `each` the files below `roots`, the shallowest first, and returns whether it had the time for all. It follows no
/// link, and leaves out what is hidden or installed.
pub(crate) fn walk(roots: &[PathBuf], mut each: impl FnMut(Written)) -> bool {
    let (deadline, mut folders) =
        (Instant::now() + LONGEST_WALK, VecDeque::from_iter(roots.iter().cloned().zip(0..)));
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
            } else if let Some(file) = kind.is_file().then(|| entry.metadata().ok()).flatten() {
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
    let look = move || walk(&[folder], |file| _ = sender.send(file.time));
    std::thread::Builder::new().name("folders".into()).spawn(look).ok()?;
    let newest = std::iter::from_fn(|| times.recv_timeout(LONGEST_WALK).ok()).max()?;
    Some(newest.elapsed().unwrap_or_default())
}
