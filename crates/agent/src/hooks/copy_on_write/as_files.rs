//! Answers for a link to a file as the file itself would, so that `find -type f`, `tar` and `realpath` need no copy.
//!
//! Each function returns whether it has answered the call.

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libc::dirent64;
use nix::errno::Errno;
use runyard_core::links::{self, Links};

use super::calls::{HeldSyscall, PathIntent, SyscallKind};
use super::detach::Detacher;

const LISTING_BYTES: u64 = 1 << 20;

fn file_behind(links: &Links, link: &Path) -> Option<PathBuf> {
    links::source_of(link).filter(|source| {
        source.symlink_metadata().is_ok_and(|entry| entry.is_file()) && !links.is_never_copied(source)
    })
}

/// For the kinds of `stat`, and for `readlink`.
pub(super) fn inspect(detacher: &Detacher, held: &HeldSyscall<'_>, link: &Path) -> io::Result<bool> {
    let Some(source) = file_behind(&detacher.links, link).filter(|_| !held.is_runyard()) else {
        return Ok(false);
    };
    let true_size = (source == Path::new(links::UNREADABLE)).then(|| detacher.size_left_out(link)).flatten();
    let (source, mut facts) =
        (CString::new(source.into_os_string().into_vec())?, [0u8; size_of::<libc::statx>()]);
    let (here, path, buffer) = (libc::AT_FDCWD, source.as_ptr(), facts.as_mut_ptr());
    // SAFETY: the path ends with a NUL, and the buffer is as large as the larger of the two answers.
    let stat = || unsafe { libc::syscall(libc::SYS_newfstatat, here, path, buffer, 0) };
    let (stat_size, stat_offset) = (size_of::<libc::stat>(), offset_of!(libc::stat, st_size));
    let (result, size, size_offset, address) = match held.kind() {
        SyscallKind::Stat { buffer: place, .. } => (stat(), stat_size, stat_offset, held.argument(place)),
        SyscallKind::Always(PathIntent::Measure) => (stat(), stat_size, stat_offset, held.argument(1)),
        SyscallKind::Statx => (
            // SAFETY: as above.
            unsafe { libc::syscall(libc::SYS_statx, here, path, 0, held.argument(3), buffer) },
            facts.len(),
            offset_of!(libc::statx, stx_size),
            held.argument(4),
        ),
        // This is how `readlink` says that it is no link.
        _ => return Err(Errno::EINVAL.into()),
    };
    Errno::result(result)?;
    if let Some(bytes) = true_size {
        facts[size_offset..][..8].copy_from_slice(&bytes.to_ne_bytes());
    }
    held.write(address, &facts[..size])?;
    held.finish(0).map(|()| true)
}

/// For an `open` that refuses to follow a link.
pub(super) fn open(links: &Links, held: &HeldSyscall<'_>, link: &Path) -> io::Result<bool> {
    let Some(source) = file_behind(links, link).filter(|_| !held.is_runyard()) else { return Ok(false) };
    let descriptor = held.give(&File::open(source)?, None, held.open_flags().unwrap_or_default())?;
    held.finish(descriptor.into()).map(|()| true)
}

/// For `getdents64`, whose entries have types. The agent reads on from the caller's place in the folder, and its own
/// descriptor then replaces the caller's.
pub(super) fn list(links: &Links, held: &HeldSyscall<'_>, folder: &Path) -> io::Result<bool> {
    // A call that a signal has interrupted is made again, and must find its place as it was.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let descriptor = held.argument(0) as i32;
    let details = fs::read_to_string(held.process().join(format!("fdinfo/{descriptor}")))?;
    let detail = |name| details.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim();
    let (Ok(place), Ok(flags), Ok(mut own)) =
        (detail("pos:").parse(), i32::from_str_radix(detail("flags:"), 8), File::open(folder))
    else {
        return Ok(false);
    };
    let mut entries = vec![0u8; held.argument(2).min(LISTING_BYTES) as usize];
    if own.seek(SeekFrom::Start(place)).is_err() {
        return Ok(false);
    }
    // SAFETY: the buffer has the length that is given.
    let length =
        unsafe { libc::syscall(libc::SYS_getdents64, own.as_raw_fd(), entries.as_mut_ptr(), entries.len()) };
    entries.truncate(usize::try_from(length).unwrap_or_default());
    if !retype(&mut entries, |name| file_behind(links, &folder.join(name)).is_some()) || held.is_runyard() {
        return Ok(false);
    }
    held.write(held.argument(1), &entries)?;
    held.give(&own, Some(descriptor), flags)?;
    held.finish(length).or_else(|_| own.seek(SeekFrom::Start(place)).map(drop))?;
    Ok(true)
}

/// Marks the links that stand for files as files, and returns whether there were any.
fn retype(mut entries: &mut [u8], is_file: impl Fn(&OsStr) -> bool) -> bool {
    let mut has_changed = false;
    while let Some(&[low, high]) = entries.get(offset_of!(dirent64, d_reclen)..offset_of!(dirent64, d_type)) {
        let (entry, rest) = entries.split_at_mut(u16::from_ne_bytes([low, high]).into());
        let name = CStr::from_bytes_until_nul(&entry[offset_of!(dirent64, d_name)..]).unwrap_or_default();
        if entry[offset_of!(dirent64, d_type)] == libc::DT_LNK && is_file(OsStr::from_bytes(name.to_bytes()))
        {
            entry[offset_of!(dirent64, d_type)] = libc::DT_REG;
            has_changed = true;
        }
        entries = rest;
    }
    has_changed
}
