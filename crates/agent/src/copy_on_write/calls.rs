//! The system calls that change files or walk trees, and the paths that one of them names.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::detach::Intent;

const WRITE_FLAGS: i32 = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
/// Opening a file to read, which a data loader does all the time, is held only where links are unreadable.
pub(super) const OPEN_FLAGS: i32 = WRITE_FLAGS | libc::O_DIRECTORY;
/// Ends the path in a listing that will not tell links from folders, as when Python imports.
const NAMES_ONLY: &[u8] = b"/./.";

pub(super) struct Call {
    pub number: libc::c_long,
    /// For each path: the argument that holds its folder's descriptor, if any, and its own.
    paths: &'static [(Option<usize>, usize)],
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// With the argument that holds its flags.
    Open(usize),
    /// With the argument that points to its flags.
    OpenHow(usize),
    /// With the argument that says whether it follows links.
    Stat(usize),
    /// Its first path is moved to its second.
    Move,
    /// Its first argument is the new link's target.
    Symlink,
    Always(Intent),
}

const fn call(number: libc::c_long, paths: &'static [(Option<usize>, usize)], kind: Kind) -> Call {
    Call { number, paths, kind }
}

const ENTRY: Kind = Kind::Always(Intent::Entry);
const UPDATE: Kind = Kind::Always(Intent::Update);
const AT: &[(Option<usize>, usize)] = &[(Some(0), 1)];
const BOTH_AT: &[(Option<usize>, usize)] = &[(Some(0), 1), (Some(2), 3)];
const FIRST: &[(Option<usize>, usize)] = &[(None, 0)];

pub(super) const CALLS: &[Call] = &[
    call(libc::SYS_openat, AT, Kind::Open(2)),
    call(libc::SYS_openat2, AT, Kind::OpenHow(2)),
    call(libc::SYS_newfstatat, AT, Kind::Stat(3)),
    call(libc::SYS_statx, AT, Kind::Stat(2)),
    call(libc::SYS_execve, FIRST, Kind::Always(Intent::Execute)),
    call(libc::SYS_truncate, FIRST, UPDATE),
    call(libc::SYS_fchmodat, AT, UPDATE),
    call(libc::SYS_mkdirat, AT, ENTRY),
    call(libc::SYS_mknodat, AT, ENTRY),
    call(libc::SYS_unlinkat, AT, ENTRY),
    call(libc::SYS_renameat2, BOTH_AT, Kind::Move),
    call(libc::SYS_linkat, BOTH_AT, Kind::Move),
    call(libc::SYS_symlinkat, &[(Some(1), 2)], Kind::Symlink),
    call(libc::SYS_readlinkat, AT, Kind::Always(Intent::Resolve)),
    #[cfg(target_arch = "aarch64")]
    call(38, BOTH_AT, Kind::Move), // renameat, which the libc crate leaves out here.
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_renameat, BOTH_AT, Kind::Move),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_open, FIRST, Kind::Open(1)),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_creat, FIRST, Kind::Always(Intent::Overwrite)),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_lstat, FIRST, Kind::Always(Intent::Inspect)),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_chmod, FIRST, UPDATE),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_mkdir, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_mknod, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_rmdir, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_unlink, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_rename, &[(None, 0), (None, 1)], Kind::Move),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_link, &[(None, 0), (None, 1)], Kind::Move),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_symlink, &[(None, 1)], Kind::Symlink),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_readlink, FIRST, Kind::Always(Intent::Resolve)),
];

fn intent_of(flags: i32, process: &Path) -> Intent {
    let has = |flag| flags & flag == flag;
    // Python's walks take a link to a file for a file.
    let is_python = || {
        fs::read_link(process.join("exe")).is_ok_and(|program| {
            program.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"))
        })
    };
    match () {
        () if flags & WRITE_FLAGS == 0 && has(libc::O_DIRECTORY) => Intent::List { files_too: !is_python() },
        () if flags & WRITE_FLAGS == 0 && has(libc::O_PATH) => Intent::Resolve,
        () if flags & WRITE_FLAGS == 0 => Intent::Read,
        () if has(libc::O_CREAT | libc::O_EXCL) => Intent::Entry,
        () if has(libc::O_TRUNC) => Intent::Overwrite,
        () if has(libc::O_WRONLY | libc::O_APPEND) => Intent::Append,
        () => Intent::Update,
    }
}

fn call_of(held: &libc::seccomp_notif) -> Option<&'static Call> {
    CALLS.iter().find(|call| call.number == libc::c_long::from(held.data.nr))
}

fn read_path(memory: &File, address: u64) -> Option<PathBuf> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let length = memory.read_at(&mut bytes, address).ok()?;
    Some(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_bytes()).into())
}

/// For a call that makes a link.
pub(super) fn link_target(held: &libc::seccomp_notif) -> Option<PathBuf> {
    call_of(held).filter(|call| matches!(call.kind, Kind::Symlink))?;
    read_path(&File::open(format!("/proc/{}/mem", held.pid)).ok()?, held.data.args[0])
}

/// Absolute paths. One that cannot be read is left to the kernel, which will refuse it.
pub(super) fn paths(held: &libc::seccomp_notif) -> Vec<(PathBuf, Intent)> {
    let (process, arguments) = (PathBuf::from(format!("/proc/{}", held.pid)), held.data.args);
    let (Some(call), Ok(memory)) = (call_of(held), File::open(process.join("mem"))) else {
        return Vec::new();
    };
    let path = |(place, (folder, path)): (usize, &(Option<usize>, usize))| {
        let intent = match call.kind {
            Kind::Always(intent) => intent,
            Kind::Move if place == 0 => Intent::Move,
            Kind::Move | Kind::Symlink => Intent::Entry,
            Kind::Stat(_) => Intent::Inspect,
            Kind::Open(flags) => intent_of(arguments[flags] as i32, &process),
            Kind::OpenHow(how) => {
                let mut flags = [0; 8];
                memory.read_exact_at(&mut flags, arguments[how]).ok()?;
                intent_of(u64::from_ne_bytes(flags) as i32, &process)
            }
        };
        let path = read_path(&memory, arguments[*path])?;
        if matches!(intent, Intent::List { .. }) && path.as_os_str().as_bytes().ends_with(NAMES_ONLY) {
            return None;
        }
        let start = match folder.map_or(libc::AT_FDCWD, |folder| arguments[folder] as i32) {
            _ if path.is_absolute() => return Some((path, intent)),
            libc::AT_FDCWD => process.join("cwd"),
            descriptor => process.join(format!("fd/{descriptor}")),
        };
        Some((fs::read_link(start).ok()?.join(path), intent))
    };
    call.paths.iter().enumerate().filter_map(path).collect()
}
