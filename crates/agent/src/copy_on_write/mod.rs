//! Keeps workers' writes from following a snapshot's [links](runyard_core::links) into the project.
//!
//! The kernel holds each call that would change a file until the agent has looked at its path. A link on that path
//! is first replaced by the run's own file or folder, and the call then goes on unchanged. Programs that
//! walk a tree pass over links to folders, so such a link also becomes a folder of links when one comes near.

mod calls;
mod detach;
mod seccomp;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use nix::sys::signal::SigSet;
use runyard_core::links::{self, Links};

use self::detach::Detacher;

/// Tells a worker's Python that its snapshot has links.
pub(crate) const VARIABLE: &str = "RUNYARD_LINKS";

struct Server {
    listener: OwnedFd,
    detacher: Detacher,
    idle_threads: AtomicUsize,
}

/// Covers the calling thread, and every thread and process that it starts from now on.
pub(crate) fn start(links: &Links) -> io::Result<()> {
    // Made before the filter, this thread and those that it starts are free of it.
    let (hand_over, handed) = mpsc::channel();
    let detacher = Detacher::new(links);
    std::thread::Builder::new().name("copy-on-write".into()).spawn(move || {
        let _ = SigSet::all().thread_block();
        if let Ok(listener) = handed.recv() {
            serve(&Arc::new(Server { listener, detacher, idle_threads: AtomicUsize::new(1) }));
        }
    })?;
    match seccomp::check_support().and_then(|()| seccomp::install(calls::CALLS)) {
        Ok(listener) => hand_over.send(listener).map_err(io::Error::other),
        // A process can have one listener. In a run that a worker has started, that worker's agent serves both.
        Err(_) if is_served() => Ok(()),
        Err(error) => {
            crate::node::complain(&format!(
                "this node cannot keep writes out of the project ({error}), so its large ignored files cannot be read"
            ));
            break_links(&links.snapshot)
        }
    }
}

fn serve(server: &Arc<Server>) {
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
            calls::paths(&call).try_for_each(|(path, intent)| server.detacher.prepare(&path, intent));
        server.idle_threads.fetch_add(1, Ordering::SeqCst);
        seccomp::answer(&server.listener, &call, result);
    }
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

/// Reading and writing then both fail, and the cause names the file.
fn break_links(folder: &Path) -> io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            break_links(&entry.path())?;
        } else if links::source_of(&entry.path()).is_some_and(|source| source != Path::new(links::UNREADABLE))
        {
            let make = |draft: &Path| links::make(Path::new(links::UNREADABLE), draft);
            tempfile::Builder::new().make_in(folder, make)?.into_temp_path().persist(entry.path())?;
        }
    }
    Ok(())
}
