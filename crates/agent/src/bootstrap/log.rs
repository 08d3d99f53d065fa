//! Takes the bootstrap's diagnostic log to the agent's, since the stderr of its processes is a worker's output.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use tracing::Level;

const SOCKET: &str = "log";

/// In the agent. It listens only if its own log would show the lines, and only once.
pub(super) fn listen(folder: &Path) {
    let bound = tracing::enabled!(Level::DEBUG).then(|| UnixDatagram::bind(folder.join(SOCKET)));
    let Some(Ok(socket)) = bound else { return };
    std::thread::spawn(move || {
        let mut line = [0; 8 << 10];
        while let Ok(length) = socket.recv(&mut line) {
            tracing::debug!("{}", String::from_utf8_lossy(&line[..length]).trim());
        }
    });
}

/// In a process of the bootstrap, for the rest of its life.
pub(super) fn connect(folder: &Path, rank: u32) {
    let connected =
        UnixDatagram::unbound().and_then(|socket| socket.connect(folder.join(SOCKET)).map(|()| socket));
    let Ok(socket) = connected else { return };
    let lines = tracing_subscriber::fmt()
        .without_time()
        .with_level(false)
        .with_target(false)
        .log_internal_errors(false);
    let lines = lines.with_max_level(Level::DEBUG).with_writer(File::from(OwnedFd::from(socket)));
    std::mem::forget(tracing::subscriber::set_default(lines.finish()));
    std::mem::forget(tracing::debug_span!("worker", rank).entered());
}
