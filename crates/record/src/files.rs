//! Writes files so that a name never stands for bytes that the disk does not have.
//!
//! A write that succeeds says little: NFS reports a full quota only at a sync or a close, and a power cut may keep a
//! rename and lose the data.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fs_err::os::unix::fs::FileExt;
use itertools::Itertools;
use nix::sys::statfs;
use runyard_core::job::Webhook;
use runyard_core::secret::Secret;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Before the umask. Whoever can write to a record can change what its job runs, so no umask allows that.
pub(super) const FILE_MODE: u32 = 0o644;

/// Adds the path to the error of a step that is more than one call of `fs_err`.
pub fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error + '_ {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Whether a file is missing or makes no sense, as against being out of reach or of a newer format.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound)
}

/// Waits until the disk has all that was written. Call it before a rename, link or delete makes the file count.
pub fn sync(file: &File) -> io::Result<()> {
    match file.sync_data() {
        // Some FUSE file systems have no sync.
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => {
            check_writes(file)
        }
        synced => synced,
    }
}

/// Has a file server take what was written, and gives its refusal. On a local disk it waits for nothing.
pub(super) fn check_writes(file: &File) -> io::Result<()> {
    // Until a sync has reported a refusal, Linux gives it again to whoever opens the file, though there is room by then.
    Ok(nix::unistd::close(file.try_clone()?).inspect_err(|_| drop(file.sync_data()))?)
}

/// Whether a write that the file system cannot take fails at once.
pub(super) fn is_local(file: &File) -> bool {
    use statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, FsType, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC};
    // nix has no name for it under musl.
    const XFS: FsType = FsType(0x5846_5342);
    let local = [EXT4_SUPER_MAGIC, XFS, BTRFS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC];
    statfs::fstatfs(file).is_ok_and(|found| local.contains(&found.filesystem_type()))
}

/// A hidden file in `dir`. The umask applies to `mode`.
pub(super) fn draft_in(dir: &Path, mode: u32) -> io::Result<tempfile::NamedTempFile> {
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(mode)).tempfile_in(dir)
}

/// Replaces a file so that readers see the old bytes or the new ones, also after a crash.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with(path, bytes, FILE_MODE, sync)
}

/// [`sync`] or [`check_writes`].
pub(super) type Wait = fn(&File) -> io::Result<()>;

pub(super) fn replace_with(path: &Path, bytes: &[u8], mode: u32, wait: Wait) -> io::Result<()> {
    let replace = || {
        let mut draft = draft_in(path.parent().unwrap_or(Path::new(".")), mode)?;
        draft.as_file_mut().write_all(bytes)?;
        wait(draft.as_file())?;
        draft.persist(path)?;
        Ok(())
    };
    replace().map_err(with_path(path))
}

/// Like [`replace`].
pub fn replace_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec_pretty(value)?)
}

pub(super) fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> io::Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {error}", path.display()))
    })
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    parse(path, &confirm_absence(path, fs_err::read)?)
}

/// NFS remembers for up to a minute that a name was missing, unless its folder is opened. So what `look` does not
/// find is looked for once more after that.
pub(super) fn confirm_absence<'a, T>(path: &'a Path, look: fn(&'a Path) -> io::Result<T>) -> io::Result<T> {
    look(path).or_else(|error| {
        if error.kind() != io::ErrorKind::NotFound {
            return Err(error);
        }
        path.ancestors().skip(1).find_map(|folder| File::open(folder).ok());
        look(path)
    })
}

pub fn read_secret(path: &Path) -> io::Result<Secret> {
    Secret::new(&fs_err::read_to_string(path)?).map_err(with_path(path))
}

/// None if there is no such file.
pub fn read_webhook(path: &Path) -> io::Result<Option<Webhook>> {
    match fs_err::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => Ok(Some(Webhook::new(String::from_utf8_lossy(&bytes?)))),
    }
}

/// At most `most` bytes before the place that `end` makes of the file's length, and where they start.
pub fn read_end(path: &Path, most: u64, end: impl Fn(u64) -> u64) -> io::Result<(u64, Vec<u8>)> {
    let file = fs_err::File::open(path)?;
    let end = end(file.metadata()?.len());
    let mut bytes = vec![0; end.min(most) as usize];
    let start = end - bytes.len() as u64;
    file.read_exact_at(&mut bytes, start)?;
    Ok((start, bytes))
}

/// What `parse` makes of the names in a folder, in order. It passes over those of which it makes nothing.
pub(super) fn parse_names<T: Ord>(dir: &Path, parse: impl Fn(&str) -> Option<T>) -> io::Result<Vec<T>> {
    let parsed = fs_err::read_dir(dir)?.filter_map_ok(|entry| parse(entry.file_name().to_str()?));
    parsed.process_results(|found| found.sorted_unstable().collect())
}

pub(super) fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line
}

/// Opens a file to append to, and makes it if need be.
pub fn open_log(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.create(true).append(true).mode(FILE_MODE);
    Ok(fs_err::OpenOptions::from_options(options).open(path)?.into())
}

/// Removes a folder, though workers may have left read-only ones in it, as some caches do.
pub fn remove_tree(dir: &Path) -> io::Result<()> {
    if fs::remove_dir_all(dir).is_ok() {
        return Ok(());
    }
    for entry in walkdir::WalkDir::new(dir)
        .follow_root_links(false)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_dir())
    {
        // What cannot be changed shows in the error below.
        let _ = fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o700));
    }
    fs_err::remove_dir_all(dir)
}
