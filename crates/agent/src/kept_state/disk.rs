//! Copies of kept state in the output folder. `docs/kept-state.md` has their format.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use runyard_proto::kept_state::{FORMAT, FileEntry, Label, Manifest, Part, Version};
use runyard_record::{read_json, replace_json, sync};
use serde::Deserialize;

use super::Held;
use super::slots::Slot;

const MANIFEST: &str = "manifest.json";
const PREFIX: &str = "step-";
/// One may turn out to be damaged.
const COPIES_KEPT: usize = 2;

fn name(step: u64, version: &Version) -> String {
    format!("{PREFIX}{step:09}-{:08x}", crc32fast::hash(format!("{version:?}").as_bytes()))
}

fn draft(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!(".{name}"))
}

fn entries(folder: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let has_prefix = |entry: &fs_err::DirEntry| entry.file_name().to_string_lossy().starts_with(prefix);
    match fs_err::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => Ok(entries?.flatten().filter(has_prefix).map(|entry| entry.path()).collect()),
    }
}

fn read_manifest(copy: &Path) -> io::Result<Manifest> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let path = copy.join(MANIFEST);
    match read_json::<Header>(&path)?.format {
        FORMAT => read_json(&path),
        other => Err(io::Error::other(format!(
            "{} has format {other}, which takes a newer runyard",
            path.display()
        ))),
    }
}

pub(super) fn list(folder: &Path) -> Vec<Result<Manifest, String>> {
    let copies =
        entries(folder, PREFIX).map(|copies| copies.iter().map(|copy| read_manifest(copy)).collect());
    let copies: Vec<_> = copies.unwrap_or_else(|error| vec![Err(error)]);
    copies.into_iter().map(|copy| copy.map_err(|error| error.to_string())).collect()
}

/// Opens a part of a copy, and checks all of it.
pub(super) fn load(folder: &Path, manifest: &Manifest, part: Part) -> io::Result<Held> {
    let is_it = |copy: &PathBuf| read_manifest(copy).is_ok_and(|it| it.version == manifest.version);
    let copy = entries(folder, PREFIX)?.into_iter().find(is_it);
    let (Some(copy), Some(entry)) = (copy, manifest.files.iter().find(|file| file.part == part)) else {
        return Err(io::Error::other(format!(
            "{} does not see it in {}",
            runyard_host::host_name(),
            folder.display()
        )));
    };
    let path = copy.join(part.file_name());
    let (slot, mut checksum) =
        (Slot { id: 0, file: fs_err::File::open(&path)?.into(), offset: 0 }, crc32fast::Hasher::new());
    for piece in slot.pieces(0, slot.capacity()) {
        checksum.update(&piece?);
    }
    if (slot.capacity(), checksum.finalize()) != (entry.bytes, entry.crc32) {
        return Err(io::Error::other(format!("{} is damaged", path.display())));
    }
    let Manifest { version, step, ranks, digest, .. } = manifest.clone();
    Ok(Held { label: Label { version, part, step, ranks, digest }, bytes: entry.bytes, slot: Arc::new(slot) })
}

/// Into a hidden folder, which [`publish`] renames.
pub(super) fn write(folder: &Path, step: u64, Held { label, bytes, slot }: &Held) -> io::Result<FileEntry> {
    let (draft, name) = (draft(folder, &name(step, &label.version)), label.part.file_name());
    fs_err::create_dir_all(&draft)?;
    let (mut file, mut checksum) = (fs_err::File::create(draft.join(&name))?, crc32fast::Hasher::new());
    let written = slot.pieces(0, *bytes).try_for_each(|piece| {
        let piece = piece?;
        checksum.update(&piece);
        file.write_all(&piece)
    });
    // What has filled the disk must not stay.
    written.and_then(|()| sync(file.file())).inspect_err(|_| _ = std::fs::remove_dir_all(&draft))?;
    Ok(FileEntry {
        name,
        part: label.part,
        bytes: *bytes,
        crc32: checksum.finalize(),
        has_nan: has_nan(slot)?,
    })
}

/// Every node that has written does this. Where they share the folder, the first one's rename counts.
pub(super) fn publish(folder: &Path, manifest: &Manifest) -> io::Result<()> {
    let name = name(manifest.step, &manifest.version);
    let (draft, copy) = (draft(folder, &name), folder.join(&name));
    let sync_folder = |folder: &Path| sync(fs_err::File::open(folder)?.file());
    let renamed = replace_json(&draft.join(MANIFEST), manifest)
        .and_then(|()| sync_folder(&draft))
        .and_then(|()| fs_err::rename(&draft, &copy));
    if renamed.is_err() {
        return renamed.or_else(|error| read_manifest(&copy).map(drop).map_err(|_| error));
    }
    sync_folder(folder)?;
    let copies =
        entries(folder, PREFIX)?.into_iter().filter_map(|path| Some((read_manifest(&path).ok()?, path)));
    let mut copies = Vec::from_iter(copies);
    copies.sort_by(|(a, _), (b, _)| Reverse(a.merit()).cmp(&Reverse(b.merit())));
    for (_, old) in copies.iter().skip(COPIES_KEPT).filter(|(_, path)| *path != copy) {
        // Hidden first, so that no reader finds half of it.
        fs_err::rename(old, self::draft(folder, &old.file_name().unwrap_or_default().to_string_lossy()))?;
    }
    // One that a reader has open on NFS goes the next time.
    entries(folder, &format!(".{PREFIX}"))?.iter().for_each(|draft| _ = std::fs::remove_dir_all(draft));
    Ok(())
}

/// Looks at the tensors that the part's header lists as weights.
fn has_nan(slot: &Slot) -> io::Result<bool> {
    #[derive(Deserialize)]
    struct Entry {
        #[serde(default)]
        dtype: String,
        #[serde(default)]
        data_offsets: [u64; 2],
        weights: Option<String>,
    }
    let mut length = [0; 8];
    slot.file.read_exact_at(&mut length, slot.offset)?;
    let start = u64::from_le_bytes(length).saturating_add(8);
    let header = slot.pieces(8, start).collect::<io::Result<Vec<_>>>()?.concat();
    let header: HashMap<String, Entry> = serde_json::from_slice(&header)?;
    let weights = header.get("__metadata__").and_then(|it| it.weights.as_deref()).unwrap_or("[]");
    for name in serde_json::from_str::<Vec<String>>(weights)? {
        let Some(Entry { dtype, data_offsets: [from, to], .. }) = header.get(&name) else { continue };
        for piece in slot.pieces(start + from, start + to) {
            let piece = piece?;
            let halves = |infinity| any(&piece, |bytes| u16::from_le_bytes(bytes) & 0x7fff > infinity);
            let is_found = match dtype.as_str() {
                "F64" => any(&piece, |bytes| f64::from_le_bytes(bytes).is_nan()),
                "F32" | "C64" => any(&piece, |bytes| f32::from_le_bytes(bytes).is_nan()),
                "F16" => halves(0x7c00),
                "BF16" => halves(0x7f80),
                _ => false,
            };
            if is_found {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// It does not stop early, so that the compiler can use vector instructions.
fn any<const WIDTH: usize>(piece: &[u8], is_nan: impl Fn([u8; WIDTH]) -> bool) -> bool {
    piece.as_chunks().0.iter().fold(false, |is_found, value| is_found | is_nan(*value))
}
