//! Runs the binary in a folder and a home of its own.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

pub const RUNYARD: &str = env!("CARGO_BIN_EXE_runyard");
/// Only there to turn a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(240);
const LONGEST_TEST: Duration = Duration::from_secs(900);

/// Two ordinary users. `testbed/slurm.sh` gives them accounts.
pub const ADA: u32 = 61_001;
pub const BOB: u32 = 61_002;

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

/// The binary, or a copy if other users cannot reach it. A hard link would change its ctime, by which it is cached.
pub fn binary_for_all() -> &'static str {
    static COPY: OnceLock<String> = OnceLock::new();
    if Path::new(RUNYARD).ancestors().all(|path| path.metadata().unwrap().permissions().mode() & 0o001 != 0) {
        return RUNYARD;
    }
    COPY.get_or_init(|| {
        // One for each checkout, which its next test run replaces.
        let name = format!("runyard-test-binary{}", RUNYARD.replace('/', "-"));
        let (draft, path) =
            (tempfile::NamedTempFile::new().unwrap().into_temp_path(), std::env::temp_dir().join(name));
        // In a process of its own, since a child forked meanwhile would hold it open for writing.
        assert!(Command::new("install").arg(RUNYARD).arg(&draft).status().unwrap().success());
        draft.persist(&path).unwrap();
        path.to_str().unwrap().to_owned()
    })
}

/// The variable that says where something outside is. A test that needs one is marked `#[ignore = "needs ..."]`.
pub fn require(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; see testbed/README.md"))
}

/// Ends all tests unless the result is dropped in time. A test may be stuck in a call that has no time limit of its own.
fn limit_time() -> mpsc::Sender<()> {
    let (alive, ended) = mpsc::channel();
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    std::thread::spawn(move || {
        if ended.recv_timeout(LONGEST_TEST) == Err(mpsc::RecvTimeoutError::Timeout) {
            // The test runner would swallow `eprintln!`.
            std::io::stderr()
                .write_all(format!("{name} has not ended in {LONGEST_TEST:?}\n").as_bytes())
                .unwrap();
            std::process::exit(101);
        }
    });
    alive
}

/// Waits until `probe` gives a value.
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    poll(what, Duration::from_millis(400), probe)
}

/// The same, for a probe that costs nothing.
fn soon<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    poll(what, Duration::from_millis(10), probe)
}

fn poll<T>(what: &str, longest_pause: Duration, mut probe: impl FnMut() -> Option<T>) -> T {
    let (deadline, mut pause) = (Instant::now() + TIMEOUT, Duration::from_millis(1).max(longest_pause / 80));
    loop {
        let began = Instant::now();
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        // A probe that starts a program must leave most of a busy machine to what it waits for.
        std::thread::sleep(pause.max((3 * began.elapsed()).min(5 * pause)));
        pause = (pause * 2).min(longest_pause);
    }
}

pub struct Sandbox {
    _root: tempfile::TempDir,
    _time_limit: mpsc::Sender<()>,
    /// The folder that commands run in.
    pub dir: PathBuf,
    pub home: PathBuf,
    /// Set for every command.
    pub env: Vec<(String, String)>,
    binary: &'static str,
    /// Who runs the commands and owns the project, if that is not the test itself.
    user: Option<u32>,
    /// A process of the host on which that user is logged in, if that is not this machine.
    login: Option<String>,
}

impl Sandbox {
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("runyard-test-").tempdir().unwrap();
        // Paths are users' text too.
        let [dir, home] =
            ["my project", "it's 100%j home"].map(|name| root.path().canonicalize().unwrap().join(name));
        std::fs::create_dir(&dir).unwrap();
        Self {
            _root: root,
            _time_limit: limit_time(),
            dir,
            home,
            env: Vec::new(),
            binary: RUNYARD,
            user: None,
            login: None,
        }
    }

    /// Gives it to an ordinary user, in a folder that others may enter. Tests that do not run as root are one already.
    pub fn of_user(mut self, user: u32) -> Self {
        if !nix::unistd::geteuid().is_root() {
            return self;
        }
        let (root, home) = (self.dir.parent().unwrap().to_owned(), self.dir.with_file_name("user-home"));
        std::fs::set_permissions(&root, std::fs::Permissions::from_mode(0o755)).unwrap();
        std::fs::create_dir(&home).unwrap();
        self.user = Some(user);
        [&self.dir, &home].into_iter().for_each(|dir| self.give(dir));
        self.binary = binary_for_all();
        self.set("HOME", home.to_str().unwrap());
        // The Python on PATH may be in root's home.
        self.set("PATH", "/usr/bin:/bin");
        self
    }

    /// An ordinary user's, on the login host of the testbed's Slurm.
    pub fn on_login_host(self, user: u32) -> Self {
        let mut sandbox = self.of_user(user);
        sandbox.login = Some(require("RUNYARD_TEST_SLURM_LOGIN"));
        let commands = Path::new(&require("SLURM_CONF")).with_file_name("bin");
        sandbox.set("PATH", &format!("{}:/usr/bin:/bin", commands.display()));
        sandbox
    }

    /// Makes the user the owner of a path in the sandbox, and of the folders above it.
    fn give(&self, path: &Path) {
        let root = self.dir.parent().unwrap();
        for path in path.ancestors().take_while(|path| self.user.is_some() && path.starts_with(root)) {
            std::os::unix::fs::chown(path, self.user, self.user).unwrap();
        }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.env.push((name.to_owned(), value.to_owned()));
    }

    /// For a test that waits until a silent node is given up.
    pub fn shorten_node_timeout(&self) {
        self.set_node_timeout("12s");
    }

    /// For a cluster of the testbed, whose containers get little of a busy machine's CPU, and may stand still for seconds.
    pub fn patient(self) -> Self {
        self.set_node_timeout("30s");
        self
    }

    fn set_node_timeout(&self, time: &str) {
        let teams = self.dir.with_file_name("user-config").join("runyard/teams");
        std::fs::create_dir_all(&teams).unwrap();
        std::fs::write(teams.join("default.yaml"), format!("default: {{node_timeout: {time}}}")).unwrap();
    }

    /// Writes a file in the project. One that starts with `#!` is executable.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.dir.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        if text.starts_with("#!") {
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
        }
        self.give(&path);
        path
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir.join(name)).unwrap()
    }

    pub fn copy_example(&self, name: &str) {
        let copy = self.dir.join(name.rsplit('/').next().unwrap());
        std::fs::copy(repository().join("examples").join(name), &copy).unwrap();
        self.give(&copy);
    }

    /// Any program, with runyard's path in `$RUNYARD`.
    pub fn program(&self, program: &str) -> Command {
        let Some((user, login)) = self.user.map(|user| user.to_string()).zip(self.login.as_ref()) else {
            let mut command = self.administrators(program);
            self.user.inspect(|user| _ = command.uid(*user).gid(*user));
            return command;
        };
        let mut command = self.administrators("nsenter");
        command.args(["--target", login, "--net", "--uts", "--mount", "--setuid", &user, "--setgid", &user]);
        command.args(["env", "-C"]).arg(&self.dir).arg(program);
        command
    }

    /// The same, with the test's own rights.
    pub fn administrators(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for name in [
            "RUNYARD_BACKEND",
            "RUNYARD_NOTIFY",
            "HTTP_PROXY",
            "http_proxy",
            "CUDA_VISIBLE_DEVICES",
            "HIP_VISIBLE_DEVICES",
            "ROCR_VISIBLE_DEVICES",
            "OMP_NUM_THREADS",
            "PYTHONDONTWRITEBYTECODE",
            "PYTHONUNBUFFERED",
        ] {
            command.env_remove(name);
        }
        let is_the_users_site = |name: &str| {
            name.starts_with("AUDIOCRAFT_")
                || ["TEAM", "CLUSTER", "CONFIG", "REFERENCE_DIR", "SITE"]
                    .contains(&name.trim_start_matches("RUNYARD_"))
        };
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_the_users_site(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command
            .current_dir(&self.dir)
            .env("XDG_CONFIG_HOME", self.dir.with_file_name("user-config"))
            .env("RUNYARD_HOME", &self.home)
            .env("RUNYARD", self.binary)
            .envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(self.binary);
        command.args(arguments);
        command
    }

    pub fn start(&self, arguments: &[&str]) -> Running {
        Running::start(&mut self.command(arguments))
    }

    pub fn run(&self, arguments: &[&str]) -> Finished {
        self.start(arguments).finish()
    }

    /// A shell line, in which `"$RUNYARD"` is the binary.
    pub fn shell(&self, line: &str) -> Running {
        Running::start(self.program("bash").args(["-c", line]))
    }

    pub fn status(&self, run: &str) -> Value {
        self.run(&["status", run, "--json"]).expect(0).json()
    }

    pub fn wait_for_log(&self, run: &str, text: &str, times: usize) -> String {
        eventually(&format!("{text:?} in the logs"), || {
            let had_ended = !self.status(run)["exit_code"].is_null();
            let logs = self.run(&["logs", run]).expect(0).stdout;
            let found = logs.matches(text).count() >= times;
            assert!(
                found || !had_ended,
                "the run ended without {text:?}:\n{logs}\n{}",
                self.run(&["why", run]).stdout
            );
            found.then_some(logs)
        })
    }

    pub fn has_no_runs(&self) -> bool {
        ["runs", "output"]
            .iter()
            .flat_map(|dir| std::fs::read_dir(self.home.join(dir)))
            .flatten()
            .next()
            .is_none()
    }
}

impl Drop for Sandbox {
    /// A test that fails must not leave its runs going.
    fn drop(&mut self) {
        for record in std::fs::read_dir(self.home.join("runs")).into_iter().flatten().flatten() {
            let _ = self.command(&["cancel", "--force", &record.file_name().to_string_lossy()]).output();
        }
    }
}

type Captured = Arc<Mutex<Vec<u8>>>;

pub struct Running {
    pub child: Child,
    output: [Captured; 2],
    readers: Vec<JoinHandle<()>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let output: [Captured; 2] = Default::default();
        let pipes: [Option<Box<dyn Read + Send>>; 2] = [
            child.stdout.take().map(|pipe| Box::new(pipe) as _),
            child.stderr.take().map(|pipe| Box::new(pipe) as _),
        ];
        let read = |(pipe, bytes): (Option<Box<dyn Read + Send>>, Captured)| {
            let (mut pipe, mut block) = (pipe?, vec![0; 1 << 16]);
            Some(std::thread::spawn(move || {
                while let Ok(count @ 1..) = pipe.read(&mut block) {
                    bytes.lock().unwrap().extend(&block[..count]);
                }
            }))
        };
        let readers = pipes.into_iter().zip(output.clone()).filter_map(read).collect();
        Self { child, output, readers }
    }

    fn text(&self, stream: usize) -> String {
        String::from_utf8_lossy(&self.output[stream].lock().unwrap()).into_owned()
    }

    /// Waits until stdout and stderr hold `text` that many times, and returns stdout.
    pub fn wait_for(&self, text: &str, times: usize) -> String {
        poll(&format!("{text:?}"), Duration::from_millis(50), || {
            let had_ended = self.readers.iter().all(JoinHandle::is_finished);
            let (stdout, stderr) = (self.text(0), self.text(1));
            let found = stdout.matches(text).count() + stderr.matches(text).count() >= times;
            assert!(found || !had_ended, "it ended without {text:?}:\n{stdout}\n{stderr}");
            found.then_some(stdout)
        })
    }

    /// Waits for a line of stderr that holds `text`, and returns what follows that.
    pub fn rest_of_line(&self, text: &str) -> String {
        self.wait_for(text, 1);
        soon("the line to end", || Some(self.text(1).split_once(text)?.1.split_once('\n')?.0.to_owned()))
    }

    pub fn has_said(&self, text: &str) -> bool {
        self.text(1).contains(text)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn finish(mut self) -> Finished {
        let status = soon("the command to end", || self.child.try_wait().unwrap());
        soon("its output to end", || self.readers.iter().all(JoinHandle::is_finished).then_some(()));
        let bytes = self.output[0].lock().unwrap().clone();
        let finished = Finished { code: status.code(), stdout: self.text(0), stderr: self.text(1), bytes };
        assert!(!finished.stderr.contains("panicked at"), "{}", finished.stderr);
        finished
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub struct Finished {
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// stdout as it came.
    pub bytes: Vec<u8>,
}

impl Finished {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n--- stdout\n{}\n--- stderr\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{text:?} is not in:\n{}", self.stderr);
        self
    }

    /// The id that `--detach` prints.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "{text:?} is not in:\n{}\n{}", self.stdout, self.stderr);
        self
    }

    pub fn id(self) -> String {
        self.expect(0).stdout.strip_suffix('\n').unwrap().to_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}:\n{}", self.stdout))
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

/// The live processes of this machine, in any container, that have `text` in their command line or variables.
pub fn processes_with(text: &str) -> Vec<i32> {
    let mentions = |pid: &i32| {
        let holds = |file| {
            std::fs::read(format!("/proc/{pid}/{file}"))
                .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
        };
        holds("cmdline") || holds("environ")
    };
    std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(mentions)
        .collect()
}
