//! Finds, packs and merges the files that workers have written. Nothing here knows the cluster.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use runyard_record::{remove_tree, with_path};
use walkdir::{DirEntry, WalkDir};

use crate::api::names::OWN_PREFIX;

/// An archive's last entry, without which it was cut short.
const END: &str = "end";

/// A time of change by a file system's own clock. Unlike the time of modification, no program can set it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(i64, i64);

impl Moment {
    pub fn of(file: &fs::Metadata) -> Self {
        Self(file.ctime(), file.ctime_nsec())
    }

    /// Makes a file whose moment is later than that of anything written so far, though the clock moves in steps.
    pub fn mark(path: &Path) -> io::Result<Self> {
        let touch = || fs::write(path, "\n").and_then(|()| Ok(Self::of(&fs::metadata(path)?)));
        let first = touch()?;
        loop {
            match touch()? {
                later if later != first => return Ok(later),
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}

/// A file or link, or a folder that is empty.
pub struct Change {
    pub root: PathBuf,
    /// Below the root.
    pub path: PathBuf,
    pub bytes: u64,
    pub moment: Moment,
}

/// Each file's size and time of modification.
pub type Stamps = BTreeMap<PathBuf, (u64, i64, i64)>;

pub fn stamps(root: &Path) -> Stamps {
    let stamp = |entry: DirEntry| {
        let file = entry.metadata().ok().filter(|file| !file.is_dir())?;
        Some((
            entry.path().strip_prefix(root).ok()?.to_owned(),
            (file.len(), file.mtime(), file.mtime_nsec()),
        ))
    };
    WalkDir::new(root).into_iter().flatten().filter_map(stamp).collect()
}

/// A file of runyard's own beside a working folder.
pub fn beside(folder: &Path, name: &str) -> PathBuf {
    folder.with_file_name(format!("{OWN_PREFIX}{name}"))
}

pub fn new_draft(folder: &Path) -> PathBuf {
    beside(folder, &format!("draft.{:016x}", fastrand::u64(..)))
}

pub fn is_bytecode(entry: &DirEntry) -> bool {
    entry.file_name() == "__pycache__"
}

/// What was made or changed under `root`, leaving out other file systems and what `is_wanted` rejects.
pub fn changes(root: &Path, since: Moment, is_wanted: impl Fn(&DirEntry) -> bool) -> Vec<Change> {
    // With walkdir's `same_file_system`, to reject a mount point is to skip the rest of the folder that it is in.
    let device = |path: &Path| fs::metadata(path).ok().map(|file| file.dev());
    let own_device = device(root);
    let is_mounted = |entry: &DirEntry| entry.file_type().is_dir() && device(entry.path()) != own_device;
    let walk = WalkDir::new(root).min_depth(1).into_iter();
    let change = |entry: DirEntry| {
        let file = entry.metadata().ok().filter(|file| Moment::of(file) >= since)?;
        let is_empty_folder = || fs::read_dir(entry.path()).is_ok_and(|mut names| names.next().is_none());
        // Sockets and pipes hold nothing.
        (file.is_file() || file.is_symlink() || (file.is_dir() && is_empty_folder())).then_some(Change {
            root: root.to_owned(),
            path: entry.path().strip_prefix(root).ok()?.to_owned(),
            bytes: if file.is_file() { file.len() } else { 0 },
            moment: Moment::of(&file),
        })
    };
    walk.filter_entry(|entry| is_wanted(entry) && !is_mounted(entry)).flatten().filter_map(change).collect()
}

impl Change {
    /// A link to an absolute path under the root must still lead there when the root has moved.
    fn link(&self) -> Option<PathBuf> {
        let target = fs::read_link(self.root.join(&self.path)).ok()?;
        let Ok(inner) = target.strip_prefix(&self.root) else { return Some(target) };
        let up: PathBuf = self.path.components().skip(1).map(|_| "..").collect();
        Some(up.join(if inner == Path::new("") { Path::new(".") } else { inner }))
    }

    pub fn copy_into(&self, folder: &Path) -> io::Result<()> {
        let (source, target) = (self.root.join(&self.path), folder.join(&self.path));
        fs::create_dir_all(target.parent().unwrap_or(folder))?;
        match self.link() {
            Some(link) => std::os::unix::fs::symlink(link, target),
            None if source.is_dir() => fs::create_dir_all(target),
            None => fs::copy(source, target).map(drop),
        }
    }
}

/// Writes an archive in which each part's changes are in a folder of that part's name.
pub fn pack(parts: &[(String, Vec<Change>)], to: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(to);
    archive.sparse(false);
    for (part, change) in parts.iter().flat_map(|(part, all)| all.iter().map(move |change| (part, change))) {
        let (source, name) = (change.root.join(&change.path), Path::new(part).join(&change.path));
        let mut append = || {
            let (file, mut header) = (fs::symlink_metadata(&source)?, tar::Header::new_gnu());
            header.set_metadata(&file);
            if let Some(link) = change.link() {
                return archive.append_link(&mut header, &name, link);
            }
            if file.mode() & 0o400 == 0 {
                fs::set_permissions(&source, fs::Permissions::from_mode(file.mode() | 0o400))?;
            }
            archive.append_path_with_name(&source, &name)
        };
        append().map_err(with_path(&source))?;
    }
    let mut end = tar::Header::new_gnu();
    end.set_size(0);
    archive.append_data(&mut end, END, io::empty())?;
    archive.into_inner()?.flush()
}

/// An archive whose files keep the mark of [`runyard_core::links::APPENDED`], and no setuid or setgid bit.
pub fn keeping_modes<R: Read>(from: R) -> tar::Archive<R> {
    let mut archive = tar::Archive::new(from);
    archive.set_preserve_permissions(true);
    archive.set_mask(0o6000);
    archive
}

/// Unpacks what [`pack`] wrote. The folder exists only once all of it is on the disk.
pub fn unpack(from: impl Read, folder: &Path) -> io::Result<()> {
    let partial = folder.with_added_extension("partial");
    let _ = remove_tree(&partial);
    let mut archive = keeping_modes(BufReader::new(from));
    archive.unpack(&partial)?;
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    fs::remove_file(partial.join(END))
        .map_err(|_| io::Error::other("the files were cut short on their way"))?;
    sync(&partial)?;
    fs::rename(&partial, folder)
}

pub fn sync(folder: &Path) -> io::Result<()> {
    for entry in WalkDir::new(folder) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            File::open(entry.path())
                .map_or(Ok(()), |file| runyard_record::sync(&file))
                .map_err(with_path(entry.path()))?;
        }
    }
    Ok(())
}

/// What becomes of a file whose name is taken.
#[derive(Clone, Copy)]
pub enum Clash {
    /// It is dropped.
    Yield,
    Replace,
    /// Unless the two are the same, it gets this node's number in its name: `model.node1.pt`.
    KeepBoth(u32),
}

/// Moves all that is in `source` to `target`, on one file system, and follows no link. If it is cut short, a second
/// call finishes the work.
pub fn merge(source: &Path, target: &Path, clash: Clash) -> io::Result<()> {
    let ours = fs::symlink_metadata(source)?;
    let Ok(theirs) = fs::symlink_metadata(target) else {
        match move_to_free_name(source, target, &ours) {
            // Another pod has just taken it.
            Err(_) if target.symlink_metadata().is_ok() => return merge(source, target, clash),
            moved => return moved.map_err(with_path(target)),
        }
    };
    if ours.is_dir() && theirs.is_dir() {
        for entry in fs::read_dir(source)?.collect::<io::Result<Vec<_>>>()? {
            merge(&entry.path(), &target.join(entry.file_name()), clash)?;
        }
        return fs::remove_dir(source);
    }
    let label = match clash {
        Clash::Yield if ours.is_dir() => return remove_tree(source),
        Clash::Yield => return fs::remove_file(source),
        Clash::Replace if !theirs.is_dir() => {
            ours.is_dir().then(|| fs::remove_file(target)).transpose()?;
            return fs_err::rename(source, target);
        }
        Clash::Replace => "new".to_owned(),
        Clash::KeepBoth(_) if are_same((source, &ours), (target, &theirs))? => {
            return fs::remove_file(source);
        }
        Clash::KeepBoth(node) => format!("node{node}"),
    };
    let mut name = target.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{label}"));
    merge(
        source,
        &target.with_file_name(name).with_added_extension(target.extension().unwrap_or_default()),
        clash,
    )
}

/// A rename would replace a file that has come meanwhile, and a link does not. Some file systems have no links.
fn move_to_free_name(source: &Path, target: &Path, file: &fs::Metadata) -> io::Result<()> {
    match file.is_file().then(|| fs::hard_link(source, target)) {
        Some(Ok(())) => fs::remove_file(source),
        Some(Err(error)) if error.kind() == io::ErrorKind::AlreadyExists => Err(error),
        _ => fs::rename(source, target),
    }
}

fn are_same((a, of_a): (&Path, &fs::Metadata), (b, of_b): (&Path, &fs::Metadata)) -> io::Result<bool> {
    if of_a.is_symlink() && of_b.is_symlink() {
        return Ok(fs::read_link(a)? == fs::read_link(b)?);
    }
    if !(of_a.is_file() && of_b.is_file() && of_a.len() == of_b.len()) {
        return Ok(false);
    }
    let (mut a, mut b) = (BufReader::new(File::open(a)?), BufReader::new(File::open(b)?));
    loop {
        let (left, right) = (a.fill_buf()?, b.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left.is_empty() && right.is_empty());
        }
        a.consume(length);
        b.consume(length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, files: &[(&str, &str)]) {
        for (path, text) in files {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), text).unwrap();
        }
    }

    fn listing(root: &Path) -> Vec<String> {
        let files = WalkDir::new(root).sort_by_file_name().into_iter().flatten();
        let line = |file: DirEntry| {
            let text = fs::read_to_string(file.path()).ok()?;
            Some(format!("{}={text}", file.path().strip_prefix(root).unwrap().display()))
        };
        files.filter_map(line).collect()
    }

    #[test]
    fn only_what_has_changed_is_packed_and_an_archive_that_is_cut_short_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let (pod, home) = (dir.path().join("pod"), dir.path().join("home"));
        write(&pod, &[("code.py", "a"), ("old", "b"), ("edited", "c")]);
        let since = Moment::mark(&dir.path().join("mark")).unwrap();
        write(&pod, &[("edited", "d"), ("deep/new", "e"), ("__pycache__/code.pyc", "f")]);
        fs::rename(pod.join("old"), pod.join("moved")).unwrap();
        std::os::unix::fs::symlink(pod.join("edited"), pod.join("deep/latest")).unwrap();
        let mut archive = Vec::new();
        pack(&[("work".into(), changes(&pod, since, |entry| !is_bytecode(entry)))], &mut archive).unwrap();
        remove_tree(&pod).unwrap();

        assert!(unpack(&archive[..archive.len() - 1536], &home).is_err() && !home.exists());
        unpack(&archive[..], &home).unwrap();
        assert_eq!(listing(&home.join("work")), ["deep/latest=d", "deep/new=e", "edited=d", "moved=b"]);
    }

    #[test]
    fn different_files_of_one_name_all_survive_a_merge() {
        let dir = tempfile::tempdir().unwrap();
        let (pod, all) = (dir.path().join("pod"), dir.path().join("all"));
        for (node, text, other) in [(0, "a", "x"), (1, "b", "x/y"), (1, "c", "x/z")] {
            write(&pod, &[("d/model.pt", text), ("same", "s"), (other, text)]);
            merge(&pod, &all, Clash::KeepBoth(node)).unwrap();
        }
        let models = ["d/model.node1.node1.pt=c", "d/model.node1.pt=b", "d/model.pt=a"];
        assert_eq!(listing(&all), [&models[..], &["same=s", "x=a", "x.node1/y=b", "x.node1/z=c"]].concat());
    }

    #[test]
    fn a_merge_never_writes_through_a_link() {
        let dir = tempfile::tempdir().unwrap();
        write(dir.path(), &[("project/a", "mine"), ("code/b", ""), ("pod/data/a", "theirs")]);
        std::os::unix::fs::symlink(dir.path().join("project"), dir.path().join("code/data")).unwrap();
        merge(&dir.path().join("pod"), &dir.path().join("code"), Clash::Replace).unwrap();
        assert_eq!(listing(dir.path()), ["code/b=", "code/data/a=theirs", "project/a=mine"]);
    }
}
