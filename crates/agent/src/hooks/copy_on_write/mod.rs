//! Keeps workers' writes from following a snapshot's [links](runyard_core::links) into the project.
//!
//! The kernel holds each call that would change a file until the agent has looked at its path. A link on that path
//! is first replaced by the run's own file or folder, and the call then goes on unchanged. Programs that
//! walk a tree pass over links to folders, so such a link also becomes a folder of links when one comes near. A link
//! to a file is shown as the file itself.

mod as_files;
mod browse;
mod calls;
mod claims;
mod detach;
mod inputs;
mod launchers;
mod points;
mod seccomp;
mod uses;

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgid, getpgrp};
use runyard_core::links::{self, Links};
use runyard_record::Record;

use self::calls::{HeldSyscall, PathIntent};
use self::detach::Detacher;

/// Tells a worker's Python that its snapshot has links. Its value is the target of those that cannot be read, if there are any.
pub(crate) const VARIABLE: &str = "RUNYARD_LINKS";

struct SyscallServer {
    listener: OwnedFd,
    detacher: Detacher,
    points: points::ReadChecker,
    idle_threads: AtomicUsize,
}

/// A process can have one listener.
static SERVER: OnceLock<Arc<SyscallServer>> = OnceLock::new();

/// Call it once the workers have ended.
pub(crate) fn finish() {
    if let Some(uses) = SERVER.get().and_then(|server| server.points.uses.as_ref()) {
        uses.note_changes();
    }
}

/// Covers the calling thread, and every thread and process that it starts from now on.
pub(crate) fn start(links: &Links, record: Option<(Record, String)>, output_dir: &Path) -> io::Result<()> {
    // Made before the filter, this thread and those that it starts are free of it.
    let (hand_over, handed) = mpsc::channel();
    let (detacher, output_dir) = (Detacher::new(links), output_dir.to_owned());
    std::thread::Builder::new().name("copy-on-write".into()).spawn(move || {
        let _ = SigSet::all().thread_block();
        if let Ok(listener) = handed.recv() {
            let points = points::ReadChecker::new(&detacher, record.as_ref(), &output_dir);
            let server = SyscallServer { listener, detacher, points, idle_threads: AtomicUsize::new(1) };
            serve(SERVER.get_or_init(|| Arc::new(server)));
        }
    })?;
    match seccomp::check_support()
        .and_then(|()| seccomp::install(&calls::of(links), calls::Holding::of(links)))
    {
        Ok(listener) => hand_over.send(listener).map_err(io::Error::other),
        // A process can have one listener. In a run that a worker has started, that worker's agent serves both.
        Err(_) if is_served() => Ok(()),
        Err(error) => {
            tracing::warn!(
                "the agent on {} cannot keep writes out of the project ({error}), so its large \
                 ignored files cannot be read",
                runyard_host::host_name()
            );
            break_links(&links.snapshot)
        }
    }
}

fn serve(server: &Arc<SyscallServer>) {
    while let Ok(call) = seccomp::receive(&server.listener) {
        // A copy may take minutes, which other calls must not wait for.
        if server.idle_threads.fetch_sub(1, Ordering::SeqCst) == 1 {
            let another = server.clone();
            server.idle_threads.fetch_add(1, Ordering::SeqCst);
            if std::thread::Builder::new().spawn(move || serve(&another)).is_err() {
                server.idle_threads.fetch_sub(1, Ordering::SeqCst);
            }
        }
        let result =
            HeldSyscall::open(&server.listener, &call).map_or(Ok(false), |held| handle(server, &held));
        server.idle_threads.fetch_add(1, Ordering::SeqCst);
        if !matches!(result, Ok(true)) {
            seccomp::release(&server.listener, &call, result.map(drop));
        }
    }
}

/// Returns whether it has answered in the kernel's place.
fn handle(
    SyscallServer { detacher, points, .. }: &SyscallServer,
    held: &HeldSyscall<'_>,
) -> io::Result<bool> {
    if held.changed_input().is_some_and(|real| detacher.is_linked(&real)) {
        return Err(io::Error::from_raw_os_error(libc::EROFS));
    }
    if let Some(real) = held.file_written() {
        points.note_database_write(detacher, &real);
    }
    for (path, intent) in held.paths() {
        let problem =
            inputs::problem(detacher, &path, intent).or_else(|| points.problem(detacher, &path, intent));
        if let Some(problem) = problem.filter(|_| !held.is_runyard() || inputs::is_unreadable(&path)) {
            end_worker(&problem, held.pid());
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        match intent {
            PathIntent::SetAttributes if inputs::is_unreadable(&path) => {
                return held.finish(0).map(|()| true);
            }
            PathIntent::Measure if inputs::is_unreadable(&path) => {
                return as_files::inspect(detacher, held, &path);
            }
            PathIntent::Read | PathIntent::Look | PathIntent::Measure => {}
            PathIntent::ReadNoLink => {
                // tar opens a folder so, and fails if that changes while it is read.
                detacher.open_up_entries(&path)?;
                return as_files::open(&detacher.links, held, &path);
            }
            PathIntent::Inspect => {
                detacher.open_up(&path)?;
                return as_files::inspect(detacher, held, &path);
            }
            PathIntent::List => detacher.open_up_entries(&path)?,
            PathIntent::Enter => {
                detacher.prepare(&path.join("any"), PathIntent::Entry)?;
                if held.open_flags().is_some() {
                    detacher.open_up_entries(&path)?;
                }
            }
            PathIntent::ReadEntries if path.starts_with(&detacher.top) => {
                return as_files::list(&detacher.links, held, &path);
            }
            PathIntent::ReadEntries => {}
            PathIntent::Execute => detacher.before_start_of(&path, held)?,
            PathIntent::Replace => detacher.prepare(&path, PathIntent::Entry)?,
            PathIntent::Entry
            | PathIntent::Move
            | PathIntent::Overwrite
            | PathIntent::Append
            | PathIntent::Update
            | PathIntent::SetAttributes => {
                detacher.prepare(&path, intent)?;
            }
        }
    }
    Ok(false)
}

/// A script may catch the error and go on with a default, so the worker is ended.
fn end_worker(problem: &str, caller: u32) {
    let Some(worker) = getpgid(Some(Pid::from_raw(caller as i32))).ok().filter(|group| *group != getpgrp())
    else {
        return;
    };
    let line = format!("runyard: {problem}\n");
    let stderr = std::fs::File::options().append(true).open(format!("/proc/{worker}/fd/2"));
    let _ = stderr.and_then(|mut stderr| stderr.write_all(line.as_bytes()));
    // Unlike SIGKILL, this is not taken for a lack of memory.
    let _ = killpg(worker, Signal::SIGIO);
}

fn is_served() -> bool {
    let probe = || {
        let folder = tempfile::tempdir()?;
        let link = folder.path().join("link");
        links::make(Path::new(links::UNREADABLE), &link)?;
        std::fs::File::create(&link)?;
        io::Result::Ok(!link.is_symlink())
    };
    probe().unwrap_or(false)
}

/// Reading and writing then both fail.
fn break_link(link: &Path) -> io::Result<()> {
    let make = |draft: &Path| links::make(Path::new(links::UNREADABLE), draft);
    Ok(tempfile::Builder::new()
        .make_in(link.parent().unwrap_or(link), make)?
        .into_temp_path()
        .persist(link)?)
}

fn break_links(folder: &Path) -> io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            break_links(&entry.path())?;
        } else if links::source_of(&entry.path()).is_some_and(|source| source != Path::new(links::UNREADABLE))
        {
            break_link(&entry.path())?;
        }
    }
    Ok(())
}
