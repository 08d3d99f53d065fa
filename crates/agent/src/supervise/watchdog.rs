//! An agent is two processes, each a subreaper. When either dies, the other ends all descendants.
//!
//! The parent-death signal alone would miss a worker's children. The outer process, the watchdog, only waits.

use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{ForkResult, Pid, fork, geteuid, setsid};
use procfs::process::{MMPermissions, MemoryMap, MemoryPageFlags, PageInfo, Process};

use runyard_host::processes::{self, DEATH_WAIT};
use runyard_host::scratch::Scratch;

use super::file_store::FileStore;
use super::respawner::{self, Replacements};
use super::stall::StallWatch;
use super::supervision::Supervision;

/// The inner process has already waited for whatever it leaves behind.
const SECOND_WAIT: Duration = Duration::from_secs(1);

/// Proof that this is the inner process of an agent. Its signals are blocked until it has handlers.
#[derive(Debug)]
pub struct Guarded {
    /// Hangs up when the watchdog dies. After a byte other than 0, the watchdog expects the next within the limit.
    pub(crate) lifeline: UnixStream,
    pub(crate) supervision: Supervision,
    pub(crate) scratch: Scratch,
    pub(crate) files: FileStore,
    /// Random, and the same for the agents that replace this one.
    pub(crate) id: u64,
    pub is_replacement: bool,
}

impl Guarded {
    /// Keeps the Python package in the user's cache folder, which makes workers start sooner. Without one, it is
    /// written for this run alone.
    pub fn cache_python(&self) {
        let path = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        // Under sudo, HOME may be that of another user, who must not choose what root runs.
        let is_own = |cache: &PathBuf| {
            let nearest = cache.ancestors().find_map(|folder| folder.metadata().ok());
            nearest.is_some_and(|found| found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0)
        };
        let cache = cache.map(|cache| cache.join("runyard")).filter(is_own);
        if let Some((cache, scratch)) = cache.zip(self.scratch.path.as_deref())
            && let Err(error) = crate::hooks::python::install_through(&cache, scratch)
        {
            tracing::debug!(%error, "cannot use the cached Python package");
        }
    }
}

/// Splits this process in two, and returns in the inner one only. `tag` names the launch.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn guard(tag: &str) -> io::Result<Guarded> {
    // SAFETY: the caller promises that.
    unsafe { guard_and_replace(tag, None) }
}

/// Like [`guard`]. With a `pause`, an agent that is killed is replaced that much later, and this returns again.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn guard_and_replace(tag: &str, pause: Option<Duration>) -> io::Result<Guarded> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2};
    let signals = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2]);
    signals.thread_set_mask()?;
    restore_default_signals();
    use_built_in_name_lookups();
    // NCCL opens sockets by the thousand.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if let Err(error) = setrlimit(Resource::RLIMIT_NOFILE, hard, hard) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
    let id = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let (mut scratch, files) = (Scratch::new(tag, id), FileStore::new()?);
    let (supervision, mut is_replacement) = (Supervision::new()?, false);
    if let Some(pause) = pause {
        // SAFETY: the caller promises that there is one thread.
        is_replacement = unsafe { respawner::keep_replacing(&signals, pause, &scratch) }?;
    }
    set_child_subreaper(true)?;

    let mut replacements = Replacements::default();
    let status = loop {
        scratch.create();
        let (lifeline, pulses) = UnixStream::pair()?;
        // SAFETY: the caller promises that there is one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            // In a session of its own, a signal to one process group cannot take both halves.
            setsid()?;
            set_child_subreaper(true)?;
            lifeline.set_nonblocking(true)?;
            return Ok(Guarded { lifeline, supervision, scratch, files, id, is_replacement });
        };
        unmap_startup_code();
        let born = Instant::now();
        let status = wait_child(child, &signals, &pulses, supervision, &mut replacements)?;
        // Where there is a respawner, it does this.
        if pause.is_some() || !supervision.is_worth_replacing() || !replacements.is_due(born, status) {
            break status;
        }
        tracing::debug!(%status, "replacing the agent");
        is_replacement = true;
        scratch.remove();
        respawner::reseed()?;
    };
    tracing::debug!(%status, "the agent has ended");
    for process in processes::kill_descendants(if status.code().is_some() { SECOND_WAIT } else { DEATH_WAIT })
    {
        tracing::warn!("the agent on {} could not end {process} with SIGKILL", runyard_host::host_name());
    }
    drop(scratch);
    if pause.is_some() && status.signal().is_some() {
        // Any exit status may be the run's own, so this is how the respawner learns of it.
        processes::signal(processes::own_pid(), Signal::SIGKILL);
    }
    std::process::exit(processes::shell_status(status));
}

/// Passes signals on to the inner process, and kills it if it stalls.
fn wait_child(
    inner: Pid,
    signals: &SigSet,
    mut pulses: &UnixStream,
    supervision: Supervision,
    replacements: &mut Replacements,
) -> io::Result<ExitStatus> {
    let signals = SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK)?;
    let mut stall = StallWatch::new(inner.as_raw(), supervision);
    loop {
        let mut fds = [signals.as_fd(), pulses.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let timeout = stall.begin_wait().and_then(|wait| PollTimeout::try_from(wait).ok());
        if poll(&mut fds, timeout.unwrap_or(PollTimeout::NONE)) == Ok(0) {
            stall.on_silence();
        }
        let mut bytes = [0; 64];
        if fds[1].any() == Some(true)
            && let count @ 1.. = pulses.read(&mut bytes)?
        {
            stall.on_pulse(bytes[count - 1] != 0);
        }
        while let Some(received) = signals.read_signal()? {
            match Signal::try_from(received.ssi_signo as i32)? {
                Signal::SIGCHLD => {
                    if let Some(status) = processes::reap_for(inner) {
                        return Ok(status);
                    }
                }
                signal => {
                    replacements.note_signal(signal);
                    processes::signal(inner.as_raw(), signal)
                }
            }
        }
    }
}

/// For a process that only waits from now on. Its start has mapped megabytes of the binary, which a scheduler that adds
/// up resident sets would count against the job. What it still needs comes back from the page cache.
pub(crate) fn unmap_startup_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
        static edata: u8;
    }
    let _ = unmap_constants((&raw const etext).addr() as u64..(&raw const edata).addr() as u64);
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker puts only pages of the file that are never written between those two.
    unsafe { libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_DONTNEED) };
}

/// Some read-only pages were written before they became so. Only those that are still the file's can be let go.
fn unmap_constants(addresses: Range<u64>) -> procfs::ProcResult<()> {
    let (process, page) = (Process::myself()?, procfs::page_size() as usize);
    let mut pagemap = process.pagemap()?;
    let is_the_files =
        |it: &PageInfo| matches!(it, PageInfo::MemoryPage(flags) if flags.contains(MemoryPageFlags::FILE));
    for MemoryMap { address: (start, end), perms, .. } in process.maps()? {
        if !addresses.contains(&start) || perms.contains(MMPermissions::WRITE) {
            continue;
        }
        let mut at = start as usize;
        let pages = pagemap.get_range_info(at / page..end as usize / page)?;
        for run in pages.chunk_by(|a, b| is_the_files(a) == is_the_files(b)) {
            if is_the_files(&run[0]) {
                // SAFETY: these pages cannot be written, and the file gives the same bytes again.
                unsafe { libc::madvise(at as *mut libc::c_void, run.len() * page, libc::MADV_DONTNEED) };
            }
            at += run.len() * page;
        }
    }
    Ok(())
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
        for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: both are C strings, and no other thread is looking up a name.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
