//! Finds and ends a process's own descendants.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{Process, Stat};

/// How long a process may take to die of SIGKILL. Releasing a GPU's memory takes seconds.
pub const DEATH_WAIT: Duration = Duration::from_secs(30);

/// The machine's processes at one moment, by parent.
#[derive(Debug, Default)]
pub struct Table(HashMap<i32, Vec<Stat>>);

impl Table {
    pub fn read() -> Self {
        let mut table = Self::default();
        for stat in procfs::process::all_processes()
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|process| process.stat())
        {
            table.0.entry(stat.ppid).or_default().push(stat);
        }
        table
    }

    pub fn all(&self) -> impl Iterator<Item = &Stat> {
        self.0.values().flatten()
    }

    pub fn children(&self, parent: i32) -> &[Stat] {
        self.0.get(&parent).map_or(&[], Vec::as_slice)
    }

    /// `root` and all below it.
    pub fn family<'a>(&'a self, root: &'a Stat) -> Vec<&'a Stat> {
        let mut family = vec![root];
        let mut next = 0;
        while let Some(parent) = family.get(next) {
            // A table read while ids were reused could hold a loop.
            family.extend(self.children(parent.pid).iter().filter(|child| child.pid != root.pid));
            next += 1;
        }
        family
    }
}

pub fn stat(pid: i32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// `root` and all below it. Every process of the machine is read only where the kernel lists no children.
pub fn family_of(root: Stat, table: &OnceCell<Table>) -> Vec<Stat> {
    if !Path::new("/proc/thread-self/children").exists() {
        return table.get_or_init(Table::read).family(&root).into_iter().cloned().collect();
    }
    let (mut family, mut next) = (vec![root], 0);
    while let Some(parent) = family.get(next).map(|parent| parent.pid) {
        for thread in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            family.extend(children.split_whitespace().filter_map(|pid| stat(pid.parse().ok()?)));
        }
        next += 1;
    }
    family
}

/// What a process and all below it have done since they began.
#[derive(Debug, Default, Clone, Copy)]
pub struct Work {
    pub cpu: Duration,
    /// Read or written.
    pub bytes: u64,
    /// One of them waits for a disk, or a debugger holds it.
    pub is_held: bool,
}

pub fn work_of(pid: i32) -> Work {
    let family = stat(pid).map(|root| family_of(root, &OnceCell::new())).unwrap_or_default();
    let ticks = family.iter().map(|it| it.utime + it.stime + (it.cutime + it.cstime) as u64).sum::<u64>();
    let counters = family.iter().flat_map(|it| Process::new(it.pid)?.io());
    Work {
        cpu: Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()),
        bytes: counters.map(|io| io.rchar + io.wchar + io.read_bytes).sum(),
        is_held: family.iter().any(|it| matches!(it.state, 't' | 'D')),
    }
}

/// All below `root`.
pub fn descendants(root: i32) -> Vec<Stat> {
    stat(root).map(|root| family_of(root, &OnceCell::new()).split_off(1)).unwrap_or_default()
}

/// The value that a variable had when the process started.
pub fn variable_of(pid: i32, name: &str) -> Option<String> {
    Process::new(pid).ok()?.environ().ok()?.remove(std::ffi::OsStr::new(name))?.into_string().ok()
}

/// A process that has gone in the meantime needs no signal.
pub fn signal(pid: i32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid), signal);
}

pub fn group_exists(group: i32) -> bool {
    kill(Pid::from_raw(-group), None).is_ok()
}

/// Collects every child that has ended. Returns whether any child is left.
pub fn reap(mut ended: impl FnMut(i32, ExitStatus)) -> bool {
    loop {
        let mut status = 0;
        // nix's wrapper fails on a child that died of a real-time signal.
        // SAFETY: `status` outlives the call.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            0 => return true,
            ..0 => return false,
            pid => ended(pid, ExitStatus::from_raw(status)),
        }
    }
}

/// Collects every child that has ended, and returns the status of this one if it is among them.
pub fn reap_for(child: Pid) -> Option<ExitStatus> {
    let mut found = None;
    reap(|pid, status| found = found.or((pid == child.as_raw()).then_some(status)));
    found
}

/// The status as a shell would give it.
pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

/// Kills all descendants of this process, which must be a subreaper. Returns those that outlast `timeout`.
pub fn kill_descendants(timeout: Duration) -> Vec<String> {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_millis(1);
    while reap(|_, _| ()) {
        let table = Table::read();
        let left: Vec<&Stat> =
            table.children(own_pid()).iter().flat_map(|child| table.family(child)).collect();
        left.iter().for_each(|process| signal(process.pid, Signal::SIGKILL));
        if Instant::now() >= deadline {
            return left.into_iter().map(describe).collect();
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
    Vec::new()
}

pub fn own_pid() -> i32 {
    Pid::this().as_raw()
}

pub fn describe(process: &Stat) -> String {
    format!("process {} ({})", process.pid, process.comm)
}

/// Gives the command a session of its own. If it `outlives_caller`, no pipe or lock that was left open goes with it.
pub fn detach(command: &mut Command, outlives_caller: bool) {
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            nix::unistd::setsid()?;
            if outlives_caller {
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            }
            Ok(())
        });
    }
}

/// Whether `signal` is ignored, as `nohup` leaves SIGHUP.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: a zeroed `sigaction` is valid, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
