//! What a command knows when a server has started it for a client on another machine.

use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use serde::{Deserialize, Serialize};

pub(crate) const VARIABLE: &str = "RUNYARD_CALLER";

#[derive(Serialize, Deserialize)]
pub(crate) struct Caller {
    /// Takes a line for each run or sweep that is submitted.
    pub pipe: RawFd,
    pub attachments: Vec<(PathBuf, PathBuf)>,
}

static CALLER: OnceLock<(Caller, File)> = OnceLock::new();

/// Takes the server's word out of this process's variables, which runs inherit.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn adopt() {
    let Some(caller) =
        std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str::<Caller>(&text).ok())
    else {
        return;
    };
    // SAFETY: the caller promises one thread, and the server has passed this descriptor for this purpose.
    let pipe = unsafe {
        std::env::remove_var(VARIABLE);
        File::from_raw_fd(caller.pipe)
    };
    let _ = fcntl(&pipe, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
    let _ = CALLER.set((caller, pipe));
}

pub fn is_remote() -> bool {
    CALLER.get().is_some()
}

/// The copy of a file of the client's, if it has sent one, and otherwise the path itself.
pub fn attached(path: &Path) -> &Path {
    let copies = CALLER.get().into_iter().flat_map(|(caller, _)| &caller.attachments);
    copies.filter(|(given, _)| given == path).map(|(_, copy)| copy.as_path()).next().unwrap_or(path)
}

/// Call it once the project has been read, since another command may then change its mirror.
pub fn tell_of(id: &str) {
    if let Some((_, pipe)) = CALLER.get() {
        let _ = writeln!(&*pipe, "{id}");
    }
}
