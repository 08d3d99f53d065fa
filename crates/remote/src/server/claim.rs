//! Gives each command one server, whichever of a cluster's login nodes its connections reach.

use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use runyard_host::streams::copy_as_it_comes;

use crate::channel::Frame;

/// Set for a server that one on another login node has started, to pass a client on.
pub(super) const RELAYED: &str = "RUNYARD_RELAYED";

/// A link beside the binary, in the home folder that login nodes share. It reads `HOST:SOCKET`.
pub(super) struct Claim(PathBuf);

fn path_of(token: &str) -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(format!("command-{}", crate::digest(token))))
}

impl Claim {
    /// None if the command has had a server.
    pub fn take(token: &str, has_heard: bool, socket: &Path) -> io::Result<Option<Self>> {
        let path = path_of(token)?;
        match (!has_heard)
            .then(|| symlink(format!("{}:{}", runyard_host::host_name(), socket.display()), &path))
        {
            Some(Ok(())) => Ok(Some(Self(path))),
            // A full quota must not keep anyone from `rm` and `cancel`. Such a command only cannot be found again.
            Some(Err(error))
                if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =>
            {
                Ok(Some(Self(path)))
            }
            Some(Err(error)) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(runyard_record::with_path(&path)(error))
            }
            _ => Ok(None),
        }
    }

    pub fn release(self) {
        let _ = std::fs::remove_file(self.0);
    }
}

pub(super) fn pass_on(token: &str, mut input: File, mut output: File) -> io::Result<()> {
    let claim = std::fs::read_link(path_of(token)?).unwrap_or_default();
    let claim = claim.to_string_lossy();
    let (host, socket) = claim.split_once(':').unwrap_or_default();
    if !host.is_empty() && host != runyard_host::host_name() && std::env::var_os(RELAYED).is_none() {
        return hop(host, token, input, output);
    }
    if let Ok(mut server) = UnixStream::connect(socket) {
        let mut inward = server.try_clone()?;
        std::thread::spawn(move || {
            let _ = copy_as_it_comes(&mut input, &mut inward);
            inward.shutdown(Shutdown::Both)
        });
        return copy_as_it_comes(&mut server, &mut output);
    }
    output.write_all(&Frame::Lost.encode())
}

fn hop(host: &str, token: &str, mut input: File, mut output: File) -> io::Result<()> {
    let binary = std::env::current_exe()?;
    let line = format!(
        "echo; echo {RELAYED}; exec env {RELAYED}=1 '{}' remote",
        binary.to_string_lossy().replace('\'', r"'\''")
    );
    let mut ssh = Command::new("ssh");
    ssh.args(["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "--", host, &line]);
    let Ok(mut child) = ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn() else {
        return output.write_all(&Frame::Lost.encode());
    };
    let (Some(mut inward), Some(outward)) = (child.stdin.take(), child.stdout.take()) else { return Ok(()) };
    let mut outward = io::BufReader::new(outward);
    if io::BufRead::split(&mut outward, b'\n').map_while(Result::ok).any(|line| line == RELAYED.as_bytes()) {
        inward.write_all(&Frame::Hello { token: token.to_owned(), has_heard: true }.encode())?;
        std::thread::spawn(move || copy_as_it_comes(&mut input, &mut inward));
        copy_as_it_comes(&mut outward, &mut output)?;
    } else {
        output.write_all(&Frame::Lost.encode())?;
    }
    child.wait().map(drop)
}
