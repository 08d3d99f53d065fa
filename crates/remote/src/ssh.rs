//! The system's ssh, with one connection that all commands share.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Stdio};

use flate2::Compression;
use flate2::write::GzEncoder;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::geteuid;
use runyard_backend::staging::Binary;
use runyard_backend::{Error, Reporter, Result};
use runyard_core::Invalid;
use runyard_host::Environment;

use crate::message::READY;

/// Whatever the user's config says, a session has no terminal and runs our command, and their forwarded ports stay free.
const PLAIN: [&str; 7] =
    ["-T", "-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes", "-o", "PermitLocalCommand=no"];
/// The connection lasts a working day, and notices within half a minute that the network has gone.
const SHARED: [&str; 4] =
    ["ControlMaster=auto", "ControlPersist=12h", "ServerAliveInterval=10", "ServerAliveCountMax=3"];
const LACKS: &str = "runyard-is-missing";
const FOLDER: &str = "${XDG_CACHE_HOME:-$HOME/.cache}/runyard/bin";

#[derive(Clone)]
pub struct Host {
    name: String,
    environment: Environment,
    /// This program.
    binary: PathBuf,
}

/// An ssh that runs a command.
pub(crate) struct Session {
    pub child: Child,
    stdout: BufReader<ChildStdout>,
    stderr: File,
}

pub(crate) enum Greeting {
    Ready,
    /// With the machine's system and CPU, as `uname -sm` prints them.
    LacksBinary(String),
}

impl Host {
    pub fn new(name: &str, environment: Environment, binary: PathBuf) -> Result<Self> {
        if name.is_empty() || name.starts_with('-') || name.contains(char::is_whitespace) {
            let help = "give what you would give ssh, such as `campus` or `ada@login.example.org`, and put its options in ~/.ssh/config";
            return Err(Invalid::new(format!("`{name}` is not a host")).help(help).into());
        }
        if environment.which("ssh").is_none() {
            return Err(Invalid::new(format!("there is no ssh on PATH to reach {name} with"))
                .help("install OpenSSH")
                .into());
        }
        Ok(Self { name: name.to_owned(), environment, binary })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether a command would need no new login.
    pub fn is_connected(&self) -> bool {
        self.folder().is_ok_and(|folder| self.live_socket(&self.sockets(&folder, 0)).is_some())
    }

    /// For sockets, whose paths must be short. Whoever can enter it can use the login.
    fn folder(&self) -> io::Result<PathBuf> {
        let above = self.environment.path("XDG_RUNTIME_DIR").filter(|folder| folder.is_dir());
        let folder = above.unwrap_or_else(|| "/tmp".into()).join(format!("runyard-ssh-{}", geteuid()));
        let _ = fs::DirBuilder::new().mode(0o700).create(&folder);
        let found = fs_err::symlink_metadata(&folder)?;
        if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
            let message =
                format!("{} is not yours alone; remove it, or set XDG_RUNTIME_DIR", folder.display());
            return Err(io::Error::other(message));
        }
        Ok(folder)
    }

    /// Our socket for this host as the user's config has it now, and for the first connection also the config's own.
    fn sockets(&self, folder: &Path, connection: u32) -> Vec<String> {
        let mut ssh = self.environment.command("ssh");
        let config =
            ssh.args(["-G", "--", &self.name]).stdin(Stdio::null()).output().map(|output| output.stdout);
        let config = String::from_utf8_lossy(&config.unwrap_or_default()).into_owned();
        let setting = |key: &str| config.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        let route = ["hostname", "user", "port", "proxyjump", "proxycommand"].map(setting);
        let own = folder.join(crate::digest(format!("{:?}", (&self.name, route, connection))));
        let (own, theirs) = (own.to_string_lossy(), setting("controlpath").filter(|_| connection == 0));
        [&*own].into_iter().chain(theirs).map(|path| path.replace('%', "%%")).collect()
    }

    fn live_socket(&self, sockets: &[String]) -> Option<String> {
        let is_live = |socket: &&String| {
            let mut check = self.environment.command("ssh");
            check.args(["-S", socket, "-O", "check", "--", &self.name]).stdin(Stdio::null());
            check.process_group(0).output().is_ok_and(|output| output.status.success())
        };
        sockets.iter().find(is_live).cloned()
    }

    /// Logs in unless that is done, and returns the connection's socket. A host allows only some sessions on each, so
    /// there may be several, which count from 0.
    pub fn log_in(&self, connection: u32) -> Result<String> {
        let folder = self.folder()?;
        let mut sockets = self.sockets(&folder, connection);
        if let Some(socket) = self.live_socket(&sockets) {
            return Ok(socket);
        }
        // Commands that start together ask for one password.
        let turn = File::create(folder.join(crate::digest(&self.name) + ".lock"))?;
        turn.lock()?;
        if let Some(socket) = self.live_socket(&sockets) {
            return Ok(socket);
        }
        tracing::debug!(host = self.name, "logging in");
        let (socket, mut stderr, mut ssh) =
            (sockets.swap_remove(0), tempfile::tempfile()?, self.environment.command("ssh"));
        ssh.args(["-S", &socket]).args(PLAIN).args(SHARED.iter().flat_map(|option| ["-o", option]));
        ssh.args(["-f", "-N", "--", &self.name]).current_dir("/");
        ssh.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        // It needs the terminal to ask on. Its proxy stays in our process group, and must outlive a Ctrl-C whether it sets
        // handlers or clears its mask.
        let typed = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP];
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe {
            ssh.pre_exec(move || {
                typed.into_iter().try_for_each(|kind| signal(kind, SigHandler::SigIgn).map(drop))?;
                // It would go on asking after this process has ended. The fork that keeps the connection is not affected.
                set_pdeathsig(Signal::SIGTERM)?;
                Ok(SigSet::from_iter(typed).thread_block()?)
            });
        }
        if ssh.status()?.success() {
            return Ok(socket);
        }
        let message = format!("cannot log in to {}: {}", self.name, last_words(&mut stderr));
        Err(Error::backend_with_help(message, format!("make `ssh {}` work first", self.name)))
    }

    /// `script` goes through the user's shell, which may be csh or fish. So it is one line with no `'`, `!` or `\`.
    fn run(&self, socket: &str, script: &str) -> io::Result<Session> {
        let (stderr, mut ssh) = (tempfile::tempfile()?, self.environment.command("ssh"));
        // With the proxy, ssh cannot fall back on a login of its own, whose failures would get the address banned.
        ssh.args(["-S", socket]).args(PLAIN).args([
            "-o",
            "ControlMaster=no",
            "-o",
            "ProxyCommand=false",
            "--",
            &self.name,
        ]);
        ssh.arg(format!("exec sh -c '{script}'")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = ssh.stderr(stderr.try_clone()?).process_group(0).spawn()?;
        let stdout = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        Ok(Session { child, stdout, stderr })
    }

    /// Sets `d` to this build's folder there. Its name costs no reading of the binary.
    fn locate_binary(&self) -> io::Result<String> {
        let file = fs_err::metadata(&self.binary)?;
        let build = crate::digest(format!("{:?}", (file.len(), file.mtime(), file.mtime_nsec())));
        Ok(format!(r#"d="{FOLDER}/{}-{build}-$(uname -m)""#, env!("CARGO_PKG_VERSION")))
    }

    pub(crate) fn start_server(&self, socket: &str) -> io::Result<Session> {
        let start =
            format!(r#"test -x "$d/runyard" && exec "$d/runyard" remote; echo; echo {LACKS} $(uname -sm)"#);
        self.run(socket, &format!("{}; {start}", self.locate_binary()?))
    }

    /// The binary for a machine: this one, or `runyard-linux-CPU` beside it.
    fn binary_for(&self, machine: &str) -> Result<PathBuf> {
        let Some(cpu) = machine.strip_prefix("Linux ") else {
            return Err(
                Invalid::new(format!("{} runs {machine}, and runyard needs Linux there", self.name)).into()
            );
        };
        let fits = |path: &PathBuf| {
            Binary::portable(path.clone(), &self.environment).is_ok_and(|it| it.architecture() == cpu)
        };
        let beside = self.binary.with_file_name(format!("runyard-linux-{cpu}"));
        let help = format!("put a static build of this version for it at {}", beside.display());
        let missing =
            Invalid::new(format!("the CPU of {} is {cpu}, for which this runyard is not built", self.name));
        Ok([beside, self.binary.clone()].into_iter().find(fits).ok_or(missing.help(help))?)
    }

    /// gzip refuses a part, and the rename shows only a whole binary that starts. It replaces none, which may be running.
    pub(crate) fn install(&self, socket: &str, machine: &str, reporter: &dyn Reporter) -> Result<()> {
        let mut file = fs_err::File::open(self.binary_for(machine)?)?;
        let script = format!(
            r#"{}; umask 077; t="$d/draft.$$"; mkdir -p "$d" && gzip -dc >"$t" && chmod 700 "$t" && "$t" --version && mv -n "$t" "$d/runyard"; rm -f "$t"; test -x "$d/runyard""#,
            self.locate_binary()?
        );
        let mut session = self.run(socket, &script)?;
        let (step, total) = (format!("sending runyard to {}", self.name), file.metadata()?.len());
        let mut packed = GzEncoder::new(
            session.child.stdin.take().ok_or(io::Error::other("no stdin"))?,
            Compression::fast(),
        );
        let mut done = 0;
        while let Ok(count @ 1..) = io::copy(&mut (&mut file).take(1 << 20), &mut packed) {
            done += count;
            reporter.progress(&step, done, total);
        }
        reporter.progress(&step, total, total);
        drop(packed.finish());
        if session.child.wait()?.success() {
            return Ok(());
        }
        let help = "it needs room in ~/.cache there, and a static build, as the wheel has and `cargo build-static` makes";
        Err(Error::backend_with_help(
            format!("cannot put runyard on {}: {}", self.name, session.last_words()),
            help,
        ))
    }
}

impl Session {
    /// Reads past what the user's shell prints. None if the session ends first.
    pub fn greeting(&mut self) -> Option<Greeting> {
        (&mut self.stdout).split(b'\n').map_while(io::Result::ok).find_map(|line| {
            let line = String::from_utf8_lossy(&line);
            let machine =
                line.strip_prefix(LACKS).map(|machine| Greeting::LacksBinary(machine.trim().to_owned()));
            machine.or((line == READY).then_some(Greeting::Ready))
        })
    }

    /// The host allows no more sessions on this connection.
    pub fn was_refused(&mut self) -> bool {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        text_of(&mut self.stderr).contains("Session open refused")
    }

    pub fn output(&mut self) -> impl Read {
        &mut self.stdout
    }

    /// Ends the session, and returns what ssh or the shell has said.
    pub fn last_words(&mut self) -> String {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        last_words(&mut self.stderr)
    }
}

fn text_of(file: &mut File) -> String {
    let mut bytes = Vec::new();
    let _ = file.rewind().and_then(|()| file.read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

fn last_words(stderr: &mut File) -> String {
    let text = text_of(stderr);
    let lines = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
    match &lines[lines.len().saturating_sub(3)..] {
        [] => "the connection has ended".to_owned(),
        last => last.join("; ").replace(char::is_control, " "),
    }
}
