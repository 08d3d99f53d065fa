//! An agent is two processes, each a subreaper. When either dies, the other ends all descendants.
//!
//! The parent-death signal alone would miss a worker's children. The outer process, the guardian, only waits.

use std::io::{self, PipeReader};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::prctl::set_child_subreaper;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, fork, setsid};
use tempfile::TempDir;

use crate::processes::{self, DEATH_WAIT};

/// The inner process has already waited for whatever it leaves behind.
const SECOND_WAIT: Duration = Duration::from_secs(1);

/// Proof that this is the inner process of an agent. Its signals are blocked until it has handlers.
#[derive(Debug)]
pub struct Guarded {
    /// Hangs up when the guardian dies.
    pub(crate) lifeline: PipeReader,
    /// A private folder on this node, if any is writable.
    pub(crate) scratch: Option<TempDir>,
}

/// Splits this process in two, and returns in the inner one only. `tag` names the launch.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn guard(tag: &str) -> io::Result<Guarded> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG};
    let signals = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG]);
    signals.thread_set_mask()?;
    restore_default_signals();
    use_built_in_name_lookups();
    // NCCL opens sockets by the thousand.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    set_child_subreaper(true)?;

    let prefix = scratch_prefix(tag);
    let scratch = scratch_parents().into_iter().find_map(|parent| {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        tempfile::Builder::new().prefix(&prefix).permissions(private).tempdir_in(parent).ok()
    });
    let (lifeline, _held) = io::pipe()?;
    // SAFETY: the caller promises that there is one thread.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        // In a session of its own, a signal to one process group cannot take both halves.
        setsid()?;
        set_child_subreaper(true)?;
        return Ok(Guarded { lifeline, scratch });
    };

    let status = loop {
        match signals.wait()? {
            SIGCHLD => {
                let mut inner = None;
                processes::reap(|pid, status| inner = inner.or((pid == child.as_raw()).then_some(status)));
                if let Some(status) = inner {
                    break status;
                }
            }
            signal => processes::signal(child.as_raw(), signal),
        }
    };
    for process in processes::kill_descendants(if status.code().is_some() { SECOND_WAIT } else { DEATH_WAIT })
    {
        crate::node::complain(&format!("could not end {process} with SIGKILL"));
    }
    drop(scratch);
    std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
}

/// Workers inherit what is ignored. Only an ignored SIGHUP is meant that way, by `nohup`.
fn restore_default_signals() {
    // Rust ignores SIGPIPE for itself, and restores it in each child.
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| ![libc::SIGHUP, libc::SIGPIPE].contains(signal)) {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// The node's NSS modules were built for its own libc, not for the one that travelled here, and may crash it.
pub fn use_built_in_name_lookups() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: both are C strings, and no other thread is looking up a name.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// TMPDIR is often a shared folder on clusters, so it comes last.
fn scratch_parents() -> [PathBuf; 3] {
    ["/tmp".into(), "/dev/shm".into(), std::env::temp_dir()]
}

fn scratch_prefix(tag: &str) -> String {
    format!("runyard-{tag}-")
}

/// Removes the scratch folders of a launch whose agents were killed outright.
pub fn remove_scratch(tag: &str) {
    let prefix = scratch_prefix(tag);
    for entry in scratch_parents().iter().flat_map(std::fs::read_dir).flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}
