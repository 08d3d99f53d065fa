//! Sends the files that a command needs.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use runyard_backend::Reporter;
use runyard_backend::staging::snapshot::{Outgoing, Sent, SentEntry};
use runyard_record::{read_json, with_path};

use crate::Known;
use crate::channel::Channel;
use crate::message::{BLOCK_BYTES, BULK, Input, Mirror, Place};

/// A file or folder that the command names, and that need not be in the project.
pub enum Attachment {
    Text(String),
    Path(PathBuf),
}

pub struct Project {
    outgoing: Outgoing,
    path: PathBuf,
    /// Holds what was last sent to this host. It only saves a round trip.
    last: PathBuf,
}

impl Project {
    pub fn new(outgoing: Outgoing, known: &Known, host: &str) -> io::Result<Self> {
        let root = &outgoing.scope().root;
        let key = crate::digest([known.machine()?.as_bytes(), root.as_os_str().as_encoded_bytes()].concat());
        let path = Path::new(&key).join(root.file_name().unwrap_or("project".as_ref()));
        Ok(Self { last: known.last_sent(host, &key)?, path, outgoing })
    }

    pub(crate) fn mirror(&self) -> Mirror {
        Mirror {
            path: self.path.clone(),
            folder: self.outgoing.scope().folder.clone(),
            sent: self.outgoing.sent.clone(),
        }
    }

    /// The files that the host is likely to lack. With no record of it, the host is asked.
    pub(crate) fn changed(&self) -> Vec<PathBuf> {
        let Ok(last) = read_json::<Sent>(&self.last) else { return Vec::new() };
        let is_new = |(path, entry): &(&PathBuf, &SentEntry)| {
            entry.size().is_some() && last.entries.get(*path) != Some(entry)
        };
        self.outgoing.sent.entries.iter().filter(is_new).map(|(path, _)| path.clone()).collect()
    }

    pub(crate) fn note_sent(&self) -> io::Result<()> {
        fs_err::write(&self.last, serde_json::to_vec(&self.outgoing.sent)?)
    }

    pub(crate) fn send(
        &self,
        files: &[PathBuf],
        channel: &Channel,
        step: &str,
        reporter: &dyn Reporter,
    ) -> io::Result<()> {
        // The host gets only what the project's rules let go, whatever it asks for.
        let sized =
            files.iter().filter_map(|path| Some((path, self.outgoing.sent.entries.get(path)?.size()?)));
        let (mut done, total) = (0, sized.clone().map(|(_, size)| size).sum());
        for (path, size) in sized {
            let source = self.outgoing.source(path);
            let mut progress = |bytes| {
                done += bytes;
                reporter.progress(step, done, total);
            };
            // A log may have grown since.
            if send_file(
                channel,
                Place::Project,
                path,
                fs_err::File::open(&source)?.take(size),
                &mut progress,
            )? < size
            {
                return Err(with_path(&source)(io::Error::other(
                    "it has changed while it was sent; try again",
                )));
            }
        }
        Ok(())
    }
}

impl Attachment {
    pub(crate) fn send(&self, name: &Path, channel: &Channel) -> io::Result<()> {
        let send = |name: &Path, from: &mut dyn Read| {
            send_file(channel, Place::Attachments, name, from, &mut |_| {}).map(drop)
        };
        match self {
            Self::Text(text) => send(name, &mut text.as_bytes()),
            Self::Path(path) if path.is_dir() => fs_err::read_dir(path)?.try_for_each(|entry| {
                entry.and_then(|it| Self::Path(it.path()).send(&name.join(it.file_name()), channel))
            }),
            Self::Path(path) => send(name, &mut fs_err::File::open(path)?),
        }
    }
}

fn send_file(
    channel: &Channel,
    place: Place,
    name: &Path,
    mut from: impl Read,
    progress: &mut dyn FnMut(u64),
) -> io::Result<u64> {
    let mut size = 0;
    loop {
        let mut block = Vec::new();
        let count = (&mut from).take(BLOCK_BYTES as u64).read_to_end(&mut block)?;
        channel.send_deflated(BULK, &Input::File(place, name.to_owned(), block))?;
        size += count as u64;
        progress(count as u64);
        if count < BLOCK_BYTES {
            return Ok(size);
        }
    }
}
