//! The files in memory that hold parts of kept state.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use nix::fcntl::posix_fallocate;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use runyard_host::memory;
use runyard_proto::kept_state::{Label, Lineage, Part};

use crate::supervise::file_store::FileStore;

/// The label comes first. A worker maps what follows, so it takes the largest size of a page.
const LABEL_BYTES: u64 = 64 << 10;
const PIECE_BYTES: u64 = 1 << 20;
/// Of the memory, or of a disk, stays free.
const SPARE_SHARE: f64 = 0.15;

#[derive(Debug)]
pub(super) struct Slot {
    pub id: u64,
    pub file: File,
    /// Where the part begins.
    pub offset: u64,
}

impl Slot {
    /// Says that the slot has a whole copy, also to an agent that replaces this one.
    pub fn mark(&self, label: &Label, bytes: u64) -> io::Result<()> {
        let mut text = serde_json::to_vec(&(label, bytes))?;
        text.push(0);
        self.file.write_all_at(&text, 0)
    }

    fn label(&self) -> Option<(Label, u64)> {
        let mut text = vec![0; LABEL_BYTES as usize];
        self.file.read_exact_at(&mut text, 0).ok()?;
        serde_json::from_slice(text.split(|byte| *byte == 0).next()?).ok()
    }

    pub fn capacity(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.len().saturating_sub(self.offset))
    }

    /// That range of the part, a piece at a time.
    pub fn pieces(&self, start: u64, end: u64) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        (start..end).step_by(PIECE_BYTES as usize).map(move |at| {
            let mut piece = vec![0; PIECE_BYTES.min(end - at) as usize];
            self.file.read_exact_at(&mut piece, self.offset + at).map(|()| piece)
        })
    }

    fn is_in_memory(&self) -> bool {
        fstatfs(&self.file).is_ok_and(|disk| disk.filesystem_type() == TMPFS_MAGIC)
    }

    /// The room is taken at once, since a write to a mapped page that has none kills the writer.
    fn grow(&self, bytes: u64, headroom: u64) -> io::Result<()> {
        let more = bytes.saturating_sub(self.capacity());
        if more == 0 {
            return Ok(());
        }
        let (free, spare) = if self.is_in_memory() {
            (memory::available(), headroom + (memory::limit() as f64 * SPARE_SHARE) as u64)
        } else {
            let disk = nix::sys::statvfs::fstatvfs(&self.file)?;
            let free = disk.blocks_available() * disk.fragment_size();
            (free, (free as f64 * SPARE_SHARE) as u64)
        };
        // A part's size varies a little, and a worker maps a slot anew when it has grown.
        let wanted = (bytes + bytes / 64 + LABEL_BYTES).next_multiple_of(LABEL_BYTES);
        if free < spare + wanted - self.capacity() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(posix_fallocate(&self.file, 0, (self.offset + wanted) as libc::off_t)?)
    }
}

/// With what it was last taken for.
type Pooled = (Arc<Slot>, Option<(Part, Lineage)>);

/// A slot is free while nothing but this has it.
pub(super) struct Slots {
    all: Vec<Pooled>,
    store: FileStore,
    /// Where to go when memory is short.
    disks: Vec<PathBuf>,
}

impl Slots {
    /// With the slots that an earlier agent has left.
    pub fn new(store: FileStore, disks: Vec<PathBuf>) -> io::Result<Self> {
        let slot = |(id, file)| (Arc::new(Slot { id, file, offset: LABEL_BYTES }), None);
        Ok(Self { all: (1..).zip(store.files()?).map(slot).collect(), store, disks })
    }

    /// The whole copies among them, with their lengths.
    pub fn marked(&self) -> impl Iterator<Item = (Label, u64, Arc<Slot>)> {
        self.all
            .iter()
            .filter_map(|(slot, _)| slot.label().map(|(label, bytes)| (label, bytes, slot.clone())))
    }

    /// An unmarked slot of at least that size. `headroom` is memory that the workers will want back.
    pub fn take(&mut self, part: Part, lineage: Lineage, bytes: u64, headroom: u64) -> io::Result<Arc<Slot>> {
        // A worker has mapped the slots that it has used before.
        let fits = |(slot, user): &&mut Pooled| {
            Arc::strong_count(slot) == 1
                && user.is_none_or(|(other, since)| other == part || since != lineage)
        };
        let mut free = Vec::from_iter(self.all.iter_mut().filter(fits));
        free.sort_by_cached_key(|(slot, user)| {
            (user.is_none_or(|(other, _)| other != part), slot.capacity().abs_diff(bytes))
        });
        if let Some((slot, user)) = free.into_iter().find(|(slot, _)| slot.grow(bytes, headroom).is_ok()) {
            *user = Some((part, lineage));
            return slot.file.write_all_at(&[0], 0).map(|()| slot.clone());
        }
        let in_memory = memfd_create(c"runyard-kept-state", MFdFlags::MFD_CLOEXEC).map(File::from).ok();
        let files = in_memory.into_iter().chain(self.disks.iter().flat_map(tempfile::tempfile_in));
        let mut slots = files.map(|file| Slot { id: self.all.len() as u64 + 1, file, offset: LABEL_BYTES });
        let slot = Arc::new(slots.find(|slot| slot.grow(bytes, headroom).is_ok()).ok_or_else(|| {
            let (host, size) = (runyard_host::host_name(), bytes.div_ceil(1 << 20));
            io::Error::other(format!("{host} has no room for {size} MiB more, in memory or in TMPDIR"))
        })?);
        tracing::debug!(?part, bytes, is_in_memory = slot.is_in_memory(), "a new slot for kept state");
        self.all.push((slot.clone(), Some((part, lineage))));
        self.store.replace(&Vec::from_iter(self.all.iter().map(|(slot, _)| slot.file.as_raw_fd())))?;
        Ok(slot)
    }
}
