//! The system calls that change files or walk trees, and the paths that one of them names.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use runyard_core::links::Links;

use super::seccomp;

const WRITE_FLAGS: i32 = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
pub(super) const OPEN_FLAGS: i32 = WRITE_FLAGS | libc::O_DIRECTORY | libc::O_NOFOLLOW;
/// Those of `opendir`. A folder that is opened in another way may be where later paths start.
const LISTING_FLAGS: i32 = libc::O_DIRECTORY | libc::O_NONBLOCK | libc::O_CLOEXEC;
/// Ends the path in a listing that will not tell links from folders, as when Python imports.
const NAMES_ONLY: &[u8] = b"/./.";

const MOST_ARGUMENTS: u64 = 1_000;

/// What a call does with the last name on its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PathIntent {
    /// Makes, renames or removes the name, and follows no link there.
    Entry,
    /// Gives what is there another name.
    Move,
    /// Gives the name to another file.
    Replace,
    /// Asks whether something is there, and follows links.
    Look,
    /// Asks for its size and kind, and follows links.
    Measure,
    Read,
    /// Opens it to read, unless it is a link.
    ReadNoLink,
    Execute,
    Overwrite,
    /// Adds to the file or writes in it, and cannot read it.
    Append,
    /// Changes the file, and may read it.
    Update,
    /// Changes its mode, owner or times.
    SetAttributes,
    /// Asks whether it is a link or where that leads, as `find`, `rmtree` and `realpath` do.
    Inspect,
    /// Opens a folder to list it.
    List,
    /// Reads from a folder that is open.
    ReadEntries,
    /// Makes a folder the start of later paths.
    Enter,
}

impl PathIntent {
    pub fn reads(self) -> bool {
        matches!(self, Self::Read | Self::ReadNoLink | Self::Update)
    }

    pub fn writes(self) -> bool {
        self.saves()
            || matches!(self, Self::Entry | Self::Move | Self::Append | Self::Update | Self::SetAttributes)
    }

    pub fn saves(self) -> bool {
        matches!(self, Self::Overwrite | Self::Replace)
    }
}

/// Programs open files and look for them all the time, so those calls are held only where one may have to fail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Holding {
    Changes,
    Reads,
    Looks,
}

impl Holding {
    pub fn of(links: &Links) -> Self {
        match () {
            () if links.are_unreadable || !links.partial.is_empty() || !links.outward.is_empty() => {
                Self::Looks
            }
            () if links.point.as_ref().is_some_and(|point| point.may_miss) => Self::Looks,
            () if links.may_use_project || links.point.is_some() => Self::Reads,
            () => Self::Changes,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Syscall {
    pub number: libc::c_long,
    /// For each path: the argument that holds its folder's descriptor, if any, and its own.
    paths: &'static [(Option<usize>, usize)],
    pub kind: SyscallKind,
}

#[derive(Clone, Copy)]
pub(super) enum SyscallKind {
    /// With the argument that holds its flags.
    Open(usize),
    /// With the argument that points to its flags.
    OpenHow(usize),
    /// With the arguments that say whether it follows links, if it may, and where its answer goes.
    Stat {
        flags: Option<usize>,
        buffer: usize,
    },
    Statx,
    /// Its first path is moved to its second.
    Move,
    /// Writes to a file that is open, as databases do.
    WriteAt,
    Always(PathIntent),
}

const fn call(number: libc::c_long, paths: &'static [(Option<usize>, usize)], kind: SyscallKind) -> Syscall {
    Syscall { number, paths, kind }
}

const ENTRY: SyscallKind = SyscallKind::Always(PathIntent::Entry);
const ATTRIBUTES: SyscallKind = SyscallKind::Always(PathIntent::SetAttributes);
const LOOK: SyscallKind = SyscallKind::Always(PathIntent::Look);
const AT: &[(Option<usize>, usize)] = &[(Some(0), 1)];
const BOTH_AT: &[(Option<usize>, usize)] = &[(Some(0), 1), (Some(2), 3)];
const FIRST: &[(Option<usize>, usize)] = &[(None, 0)];

/// The calls that a run's filter knows. Only a sweep has a use for writes.
pub(super) fn of(links: &Links) -> Vec<Syscall> {
    let is_in_sweep = links.point.as_ref().is_some_and(|point| point.owners.is_some());
    CALLS.iter().filter(|call| is_in_sweep || !matches!(call.kind, SyscallKind::WriteAt)).copied().collect()
}

const CALLS: &[Syscall] = &[
    call(libc::SYS_pwrite64, &[], SyscallKind::WriteAt),
    call(libc::SYS_openat, AT, SyscallKind::Open(2)),
    call(libc::SYS_openat2, AT, SyscallKind::OpenHow(2)),
    call(libc::SYS_newfstatat, AT, SyscallKind::Stat { flags: Some(3), buffer: 2 }),
    call(libc::SYS_statx, AT, SyscallKind::Statx),
    call(libc::SYS_execve, FIRST, SyscallKind::Always(PathIntent::Execute)),
    call(libc::SYS_truncate, FIRST, SyscallKind::Always(PathIntent::Update)),
    call(libc::SYS_chdir, FIRST, SyscallKind::Always(PathIntent::Enter)),
    call(libc::SYS_getdents64, &[], SyscallKind::Always(PathIntent::ReadEntries)),
    call(libc::SYS_faccessat, AT, LOOK),
    call(libc::SYS_faccessat2, AT, LOOK),
    call(libc::SYS_fchmod, &[], ATTRIBUTES),
    call(libc::SYS_fchown, &[], ATTRIBUTES),
    call(libc::SYS_fchmodat, AT, ATTRIBUTES),
    call(452, AT, ATTRIBUTES), // fchmodat2, which the libc crate has only for some targets.
    call(libc::SYS_fchownat, AT, ATTRIBUTES),
    call(libc::SYS_utimensat, AT, ATTRIBUTES),
    call(libc::SYS_setxattr, FIRST, ATTRIBUTES),
    call(libc::SYS_removexattr, FIRST, ATTRIBUTES),
    call(libc::SYS_mkdirat, AT, ENTRY),
    call(libc::SYS_mknodat, AT, ENTRY),
    call(libc::SYS_unlinkat, AT, ENTRY),
    call(libc::SYS_renameat2, BOTH_AT, SyscallKind::Move),
    call(libc::SYS_linkat, BOTH_AT, SyscallKind::Move),
    call(libc::SYS_symlinkat, &[(Some(1), 2)], ENTRY),
    call(libc::SYS_readlinkat, AT, SyscallKind::Always(PathIntent::Inspect)),
    #[cfg(target_arch = "aarch64")]
    call(38, BOTH_AT, SyscallKind::Move), // renameat, which the libc crate leaves out here.
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_renameat, BOTH_AT, SyscallKind::Move),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_open, FIRST, SyscallKind::Open(1)),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_creat, FIRST, SyscallKind::Always(PathIntent::Overwrite)),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_lstat, FIRST, SyscallKind::Stat { flags: None, buffer: 1 }),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_stat, FIRST, SyscallKind::Always(PathIntent::Measure)),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_access, FIRST, LOOK),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_chmod, FIRST, ATTRIBUTES),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_chown, FIRST, ATTRIBUTES),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_mkdir, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_mknod, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_rmdir, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_unlink, FIRST, ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_rename, &[(None, 0), (None, 1)], SyscallKind::Move),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_link, &[(None, 0), (None, 1)], SyscallKind::Move),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_symlink, &[(None, 1)], ENTRY),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_readlink, FIRST, SyscallKind::Always(PathIntent::Inspect)),
];

fn intent_of(flags: i32) -> PathIntent {
    let has = |flag| flags & flag == flag;
    match () {
        () if flags & !libc::O_LARGEFILE == LISTING_FLAGS => PathIntent::List,
        () if flags & WRITE_FLAGS == 0 && has(libc::O_DIRECTORY) => PathIntent::Enter,
        () if flags & WRITE_FLAGS == 0 && has(libc::O_NOFOLLOW) && !has(libc::O_PATH) => {
            PathIntent::ReadNoLink
        }
        () if flags & WRITE_FLAGS == 0 => PathIntent::Read,
        () if has(libc::O_TMPFILE) => PathIntent::Enter,
        () if has(libc::O_CREAT | libc::O_EXCL) => PathIntent::Entry,
        () if has(libc::O_TRUNC) => PathIntent::Overwrite,
        () if has(libc::O_WRONLY) => PathIntent::Append,
        () => PathIntent::Update,
    }
}

/// A call that the kernel holds, and its caller.
pub(super) struct HeldSyscall<'a> {
    listener: &'a OwnedFd,
    notice: &'a libc::seccomp_notif,
    call: &'static Syscall,
    memory: File,
}

impl<'a> HeldSyscall<'a> {
    /// None if the caller has gone, or hides its memory.
    pub fn open(listener: &'a OwnedFd, notice: &'a libc::seccomp_notif) -> Option<Self> {
        let call = CALLS.iter().find(|call| call.number == libc::c_long::from(notice.data.nr))?;
        let memory = File::options().read(true).write(true).open(format!("/proc/{}/mem", notice.pid)).ok()?;
        Some(Self { listener, notice, call, memory })
    }

    pub fn pid(&self) -> u32 {
        self.notice.pid
    }

    pub fn process(&self) -> PathBuf {
        format!("/proc/{}", self.pid()).into()
    }

    pub fn kind(&self) -> SyscallKind {
        self.call.kind
    }

    pub fn argument(&self, place: usize) -> u64 {
        self.notice.data.args[place]
    }

    /// The agent, and a client that a worker has started, must see links as they are.
    pub fn is_runyard(&self) -> bool {
        let (program, own) = (self.process().join("exe"), Path::new("/proc/self/exe"));
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        identity(&program) == identity(own)
            || fs::read_link(program).is_ok_and(|path| path.ends_with("runyard"))
    }

    fn read_word(&self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        self.memory.read_exact_at(&mut word, address).ok().map(|()| u64::from_ne_bytes(word))
    }

    fn read_path(&self, address: u64) -> Option<PathBuf> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let length = self.memory.read_at(&mut bytes, address).ok()?;
        let text = CStr::from_bytes_until_nul(&bytes[..length]).map_or(&bytes[..length], CStr::to_bytes);
        Some(OsStr::from_bytes(text).into())
    }

    /// For a call that starts a program.
    pub fn program_arguments(&self) -> impl Iterator<Item = PathBuf> {
        (0..MOST_ARGUMENTS).map_while(|place| self.read_path(self.read_word(self.argument(1) + 8 * place)?))
    }

    pub fn open_flags(&self) -> Option<i32> {
        match self.kind() {
            SyscallKind::Open(flags) => Some(self.argument(flags) as i32),
            SyscallKind::OpenHow(how) => Some(self.read_word(self.argument(how))? as i32),
            _ => None,
        }
    }

    fn follows(&self, flags: usize) -> bool {
        self.argument(flags) as i32 & libc::AT_SYMLINK_NOFOLLOW == 0
    }

    /// A file that the caller has open only to read, and now changes by its descriptor.
    pub fn changed_input(&self) -> Option<PathBuf> {
        let descriptor = match (self.kind(), self.call.paths) {
            (SyscallKind::Always(PathIntent::SetAttributes), []) => self.argument(0),
            (SyscallKind::Always(PathIntent::SetAttributes), [(Some(0), 1)]) if self.argument(1) == 0 => {
                self.argument(0)
            }
            (SyscallKind::Open(_), [(_, path)]) if self.open_flags()? & WRITE_FLAGS != 0 => {
                let path = self.read_path(self.argument(*path))?;
                let number =
                    ["/dev/fd", "/proc/self/fd"].iter().find_map(|folder| path.strip_prefix(folder).ok());
                if path == Path::new("/dev/stdin") { 0 } else { number?.to_str()?.parse().ok()? }
            }
            _ => return None,
        };
        // The link has the modes that the file was opened with.
        let link = self.process().join(format!("fd/{}", descriptor as i32));
        fs::read_link(&link)
            .ok()
            .filter(|_| link.symlink_metadata().is_ok_and(|entry| entry.mode() & 0o200 == 0))
    }

    pub fn file_written(&self) -> Option<PathBuf> {
        let link = || self.process().join(format!("fd/{}", self.argument(0) as i32));
        matches!(self.kind(), SyscallKind::WriteAt).then(|| fs::read_link(link()).ok()).flatten()
    }

    /// Absolute paths. One that cannot be read is left to the kernel, which will refuse it.
    pub fn paths(&self) -> Vec<(PathBuf, PathIntent)> {
        let folder_at =
            |place: Option<usize>| match place.map_or(libc::AT_FDCWD, |place| self.argument(place) as i32) {
                libc::AT_FDCWD => fs::read_link(self.process().join("cwd")).ok(),
                descriptor => fs::read_link(self.process().join(format!("fd/{descriptor}"))).ok(),
            };
        if let SyscallKind::Always(PathIntent::ReadEntries) = self.kind() {
            return Vec::from_iter(folder_at(Some(0)).map(|folder| (folder, PathIntent::ReadEntries)));
        }
        let path = |(place, (folder, path)): (usize, &(Option<usize>, usize))| {
            let intent = match self.kind() {
                SyscallKind::Always(intent) => intent,
                SyscallKind::WriteAt => return None,
                SyscallKind::Move if place == 0 => PathIntent::Move,
                SyscallKind::Move => PathIntent::Replace,
                SyscallKind::Stat { flags: Some(flags), .. } if self.follows(flags) => PathIntent::Measure,
                SyscallKind::Statx if self.follows(2) => PathIntent::Measure,
                SyscallKind::Stat { .. } | SyscallKind::Statx => PathIntent::Inspect,
                SyscallKind::Open(_) | SyscallKind::OpenHow(_) => intent_of(self.open_flags()?),
            };
            let path = self.read_path(self.argument(*path))?;
            if matches!(intent, PathIntent::List | PathIntent::Enter)
                && path.as_os_str().as_bytes().ends_with(NAMES_ONLY)
            {
                return None;
            }
            Some((if path.is_absolute() { path } else { folder_at(*folder)?.join(path) }, intent))
        };
        self.call.paths.iter().enumerate().filter_map(path).collect()
    }

    /// Puts a result in the caller's memory.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        seccomp::check_waiting(self.listener, self.notice)?;
        self.memory.write_all_at(bytes, address)
    }

    /// Gives the caller a descriptor, with this number or a free one. `flags` are those of an `open`.
    pub fn give(&self, file: &File, number: Option<i32>, flags: i32) -> io::Result<i32> {
        seccomp::add_descriptor(self.listener, self.notice, file, number, flags & libc::O_CLOEXEC)
    }

    /// Ends the call with this result.
    pub fn finish(&self, result: i64) -> io::Result<()> {
        seccomp::finish(self.listener, self.notice, result)
    }
}
