//! The binary and the user's files, cut into pieces that each fit one object.
//!
//! The binary's pieces are ConfigMaps, which are named after their content and shared by all runs. The others are
//! Secrets, which a user need not be able to read or list, so each submission sends its own.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use elf::ElfStream;
use elf::endian::AnyEndian;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use itertools::Itertools;
use runyard_backend::staging::{Binary, snapshot};
use runyard_backend::{Request, Result};
use runyard_core::Invalid;
use runyard_record::with_path;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::api::names::INPUT_DIR;
use crate::files::{self, Keeping};
use crate::options::KubernetesOptions;

/// A ConfigMap or a Secret holds 1 MiB.
pub const PIECE_BYTES: usize = 1_000_000;
/// A fast one, since a run waits for it.
const LEVEL: u32 = 2;
const CALL_FILE: &str = "call";
pub const CODE_FILE: &str = "code";
pub const OUTPUT_FILE: &str = "output";

#[derive(Clone)]
pub struct Bundle {
    pub name: String,
    /// For people: such as `the agent` or `the code`.
    pub what: &'static str,
    pub pieces: Vec<BundlePiece>,
    pub is_secret: bool,
    /// The owner that its pieces had when this process last sent them all.
    pub sent_under: Arc<Mutex<Value>>,
    /// Each piece is compressed as it is sent, so a bundle that the cluster has costs no such work.
    compress: bool,
}

#[derive(Clone)]
pub struct BundlePiece {
    /// Of its object.
    pub name: String,
    /// Of its file in a pod. Those of one file sort in their order.
    pub key: String,
    pub length: usize,
    offset: usize,
    source: Arc<BundleContent>,
}

/// A file is kept open and read by the piece, so a controller does not hold its own binary in memory.
enum BundleContent {
    Bytes(Vec<u8>),
    File { file: fs::File, length: usize },
}

impl BundleContent {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::File { length, .. } => *length,
        }
    }
}

impl BundlePiece {
    fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        match &*self.source {
            BundleContent::Bytes(all) => bytes.copy_from_slice(&all[self.offset..][..self.length]),
            BundleContent::File { file, .. } => file.read_exact_at(&mut bytes, self.offset as u64)?,
        }
        Ok(bytes)
    }
}

/// What the keys of the binary's file of that number start with.
pub fn agent_file(number: usize) -> String {
    format!("agent{number}")
}

impl Bundle {
    /// With the `tag` of the launch that sends it, it is secret.
    fn new(
        kind: &str,
        what: &'static str,
        files: Vec<(String, BundleContent)>,
        compress: bool,
        tag: Option<&str>,
    ) -> io::Result<Self> {
        let (mut digest, mut pieces) = (Sha256::new_with_prefix([u8::from(compress)]), Vec::new());
        digest.update(tag.unwrap_or_default());
        for (file, source) in files {
            let source = Arc::new(source);
            digest.update((source.len() as u64).to_le_bytes());
            for offset in (0..source.len()).step_by(PIECE_BYTES) {
                let (key, length) =
                    (format!("{file}.{:05}", pieces.len()), PIECE_BYTES.min(source.len() - offset));
                let piece = BundlePiece { name: String::new(), key, length, offset, source: source.clone() };
                digest.update(piece.read()?);
                pieces.push(piece);
            }
        }
        let name = format!("runyard-{kind}-{}", hex::encode(&digest.finalize()[..12]));
        pieces.iter_mut().zip(0..).for_each(|(piece, number)| piece.name = format!("{name}-{number}"));
        Ok(Self { name, what, pieces, is_secret: tag.is_some(), sent_under: Arc::default(), compress })
    }

    fn of_bytes(file: &str, what: &'static str, bytes: Vec<u8>, tag: &str) -> io::Result<Self> {
        Self::new(file, what, vec![(file.to_owned(), BundleContent::Bytes(bytes))], false, Some(tag))
    }

    pub fn agent(binary: &Binary, compress: bool) -> io::Result<Self> {
        let mut files = Vec::new();
        for (number, (_, path)) in binary.files().iter().enumerate() {
            let file = fs::File::from(fs_err::File::open(path)?);
            let length = loaded_length(&file).unwrap_or(u64::MAX).min(file.metadata()?.len()) as usize;
            files.push((agent_file(number), BundleContent::File { file, length }));
        }
        Self::new("agent", "the agent", files, compress, None)
    }

    /// The snapshot, if the run has one. A run that is resumed also gets back the files that came from its pods.
    pub fn files(request: &Request<'_>) -> Result<Vec<Self>> {
        let Request { plan, record, launch, .. } = *request;
        let mut sources = Vec::new();
        match request.snapshot {
            Some(snapshot) => {
                let paths = snapshot.folders().chain(snapshot.files()).map(Path::to_owned).collect();
                sources.push((CODE_FILE, "the code", snapshot.root().to_owned(), paths));
            }
            None => {
                sources.push((CODE_FILE, "the code", record.code_dir(), paths_below(&record.code_dir())?))
            }
        }
        if launch.number > 0 && Keeping::of(plan) == Keeping::AtHome {
            let folder = files::folders(plan, record).output_dir;
            sources.push((OUTPUT_FILE, "the output folder", folder.clone(), paths_below(&folder)?));
            let sizes =
                sources.iter().flat_map(|(_, _, root, paths)| paths.iter().map(move |path| root.join(path)));
            // A new snapshot is only asked about, and will be joined by what the run has written.
            let written =
                request.snapshot.map(|_| snapshot::written(record, Path::new(""))).unwrap_or_default();
            let sizes = sizes.chain(written.iter().map(|path| record.code_dir().join(path)));
            let bytes =
                sizes.flat_map(fs::symlink_metadata).filter(fs::Metadata::is_file).map(|file| file.len());
            let bytes: u64 = bytes.sum();
            if let Some(limit) =
                KubernetesOptions::of(&plan.options).snapshot_limit.filter(|limit| bytes > limit.0)
            {
                let (id, size) = (&plan.run_id, bytesize::ByteSize(bytes));
                return Err(Invalid::new(format!(
                    "{id} has no output claim, and its code and files take {size}, past the {limit} that can be sent back to its pods"
                ))
                .help(format!(
                    "move what it can go on without out of {} and {}, or start a new run with `-o output_claim=NAME`",
                    folder.display(),
                    record.code_dir().display()
                ))
                .into());
            }
        }
        let bundle = |(file, what, root, paths): (_, _, PathBuf, _)| {
            Ok(Self::of_bytes(file, what, archive(&root, paths)?, &launch.tag)?)
        };
        sources.into_iter().filter(|(_, _, _, paths)| !paths.is_empty()).map(bundle).collect()
    }

    pub fn is_call(&self) -> bool {
        self.pieces.iter().any(|piece| piece.key.starts_with(CALL_FILE))
    }

    /// None unless the run is of a Python function.
    pub fn call(request: &Request<'_>) -> Result<Option<Self>> {
        let (plan, path) = (request.plan, request.record.call_file());
        // An Executor's results come through its tunnel.
        if plan.placement.call.is_some()
            && plan.tasks.is_none()
            && KubernetesOptions::of(&plan.options).output_claim.is_none()
        {
            return Err(Invalid::new("a function's results would be lost with its pods")
                .help(r#"name a claim to keep them on: options={"output_claim": NAME}"#)
                .into());
        }
        let Ok(file) = path.metadata() else { return Ok(None) };
        if let Some(limit) =
            KubernetesOptions::of(&plan.options).snapshot_limit.filter(|limit| file.len() > limit.0)
        {
            return Err(Invalid::new(format!(
                "the function and its arguments pass the snapshot's limit of {limit}"
            ))
            .help("pass the paths of large data, or raise the option `snapshot_limit`")
            .into());
        }
        Ok(Some(Self::of_bytes(CALL_FILE, "the function", fs_err::read(&path)?, &request.launch.tag)?))
    }

    /// What a piece's object holds. gzip reads joined pieces as one file.
    pub async fn content(&self, piece: &BundlePiece) -> io::Result<Vec<u8>> {
        if !self.compress {
            return piece.read();
        }
        let piece = piece.clone();
        let compress = move || {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::new(LEVEL));
            encoder.write_all(&piece.read()?)?;
            encoder.finish()
        };
        tokio::task::spawn_blocking(compress).await?
    }

    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.length as u64).sum()
    }
}

/// What follows a program's last segment, such as its symbols, is not needed to run it.
fn loaded_length(program: &fs::File) -> Option<u64> {
    let program = ElfStream::<AnyEndian, _>::open_stream(program).ok()?;
    program.segments().iter().map(|segment| segment.p_offset.saturating_add(segment.p_filesz)).max()
}

/// With the folder itself, if it exists.
fn paths_below(root: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = walkdir::WalkDir::new(root).into_iter().filter(|_| root.exists());
    entries.map(|entry| Ok(entry?.path().strip_prefix(root).unwrap_or(root).to_owned())).collect()
}

fn archive(root: &Path, paths: Vec<PathBuf>) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    archive.follow_symlinks(false);
    archive.sparse(false);
    for path in paths.into_iter().filter(|path| !path.as_os_str().is_empty()).sorted().dedup() {
        let source = root.join(&path);
        archive.append_path_with_name(&source, &path).map_err(with_path(&source))?;
    }
    archive.into_inner()?.finish()
}

/// In a pod: unpacks the archive of that name, if it has been given one.
pub fn unpack(file: &str, target: &Path) -> io::Result<()> {
    unpack_from(Path::new(INPUT_DIR), file, target)
}

fn unpack_from(input: &Path, file: &str, target: &Path) -> io::Result<()> {
    let bytes = join(input, file)?;
    if bytes.is_empty() {
        Ok(())
    } else {
        crate::files::tree::keeping_modes(GzDecoder::new(&bytes[..])).unpack(target)
    }
}

pub fn unpack_call(input: &Path, target: &Path) -> io::Result<()> {
    fs::write(target, join(input, CALL_FILE)?)
}

fn join(input: &Path, file: &str) -> io::Result<Vec<u8>> {
    let paths = fs::read_dir(input)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let mut bytes = Vec::new();
    for piece in paths.iter().filter(|path| path.file_stem().is_some_and(|stem| stem == file)).sorted() {
        fs::File::open(piece)?.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn code_of_several_pieces_comes_back_whole_with_its_modes() {
        let [source, input, target] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let noise: Vec<u8> =
            (0..40_000_u32).flat_map(|number| Sha256::digest(number.to_le_bytes())).collect();
        let script = source.path().join("run it");
        fs::write(&script, &noise).unwrap();
        fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
        std::os::unix::fs::symlink("/data", source.path().join("link")).unwrap();
        let archive = archive(source.path(), vec!["run it".into(), "link".into()]).unwrap();
        let bundle = Bundle::of_bytes(CODE_FILE, "the code", archive, "tag").unwrap();
        assert_eq!(bundle.pieces.len(), 2);
        bundle
            .pieces
            .iter()
            .for_each(|piece| fs::write(input.path().join(&piece.key), piece.read().unwrap()).unwrap());
        unpack_from(input.path(), CODE_FILE, target.path()).unwrap();
        assert!(fs::read(target.path().join("run it")).unwrap() == noise);
        assert_eq!(fs::metadata(target.path().join("run it")).unwrap().permissions().mode() & 0o777, 0o700);
        assert_eq!(fs::read_link(target.path().join("link")).unwrap(), Path::new("/data"));
    }
}
