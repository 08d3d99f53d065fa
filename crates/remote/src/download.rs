//! Brings a folder from the server to the client.

use std::fs::Permissions;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use runyard_backend::Reporter;
use runyard_core::links;
use runyard_core::paths::relative;

use crate::message::{BLOCK_BYTES, Download};

/// A [marked link](links) is sent as the file that it stands for. `deliver` says whether anyone still takes it.
pub(crate) fn send(folder: &Path, deliver: impl Fn(Download) -> bool) -> io::Result<()> {
    let send = |part| deliver(part).then_some(()).ok_or(io::ErrorKind::BrokenPipe);
    let entries = walkdir::WalkDir::new(folder).min_depth(1).into_iter().collect::<Result<Vec<_>, _>>()?;
    let is_file =
        |entry: &walkdir::DirEntry| entry.file_type().is_file() || links::source_of(entry.path()).is_some();
    let sizes = entries.iter().filter(|entry| is_file(entry)).flat_map(|entry| entry.path().metadata());
    send(Download::Size(sizes.map(|file| file.len()).sum()))?;
    for entry in &entries {
        let path = relative(entry.path(), folder);
        if entry.file_type().is_dir() {
            send(Download::Folder(path))?;
        } else if is_file(entry) {
            let mut file = fs_err::File::open(
                links::source_of(entry.path()).unwrap_or_else(|| entry.path().to_owned()),
            )?;
            send(Download::File(path, file.metadata()?.permissions().mode() & 0o777))?;
            let mut block = Vec::new();
            while (&mut file).take(BLOCK_BYTES as u64).read_to_end(&mut block)? > 0 {
                send(Download::Bytes(std::mem::take(&mut block)))?;
            }
        } else {
            send(Download::Link(path, fs_err::read_link(entry.path())?))?;
        }
    }
    Ok(())
}

pub(crate) struct Receiver {
    folder: PathBuf,
    file: Option<fs_err::File>,
    /// They are made last, so that nothing is written through one.
    links: Vec<(PathBuf, PathBuf)>,
    done: u64,
    total: u64,
}

impl Receiver {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, file: None, links: Vec::new(), done: 0, total: 0 }
    }

    fn place(&self, path: &Path) -> io::Result<PathBuf> {
        let whole = self.folder.join(path);
        let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
        if !is_inside || !whole.parent().is_some_and(Path::is_dir) {
            return Err(io::Error::other(format!(
                "the host has sent {}, which is outside the copy",
                path.display()
            )));
        }
        Ok(whole)
    }

    pub fn take(&mut self, part: Download, reporter: &dyn Reporter) -> io::Result<()> {
        match part {
            Download::Size(total) => self.total = total,
            Download::Folder(path) => fs_err::create_dir(self.place(&path)?)?,
            Download::Link(path, target) => self.links.push((self.place(&path)?, target)),
            Download::File(path, mode) => {
                self.close_file()?;
                let file = fs_err::File::create(self.place(&path)?)?;
                self.file.insert(file).set_permissions(Permissions::from_mode(mode & 0o777))?;
            }
            Download::Bytes(bytes) => {
                self.file.as_mut().ok_or(io::ErrorKind::InvalidData)?.write_all(&bytes)?;
                self.done += bytes.len() as u64;
                reporter.progress("copying", self.done, self.total);
            }
        }
        Ok(())
    }

    fn close_file(&mut self) -> io::Result<()> {
        self.file.take().map_or(Ok(()), |file| runyard_record::sync(file.file()))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.close_file()?;
        self.links.iter().try_for_each(|(link, target)| fs_err::os::unix::fs::symlink(target, link))
    }
}
