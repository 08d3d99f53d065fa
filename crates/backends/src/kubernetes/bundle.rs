//! The binary and the code, cut into pieces that each fit a ConfigMap and named after their content.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use elf::ElfStream;
use elf::endian::AnyEndian;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use runyard_core::Invalid;
use runyard_core::record::about;
use sha2::{Digest, Sha256};

use crate::travel::Binary;
use crate::{Request, Result, options};

/// A ConfigMap holds 1 MiB.
pub const PIECE_BYTES: usize = 1_000_000;
/// A fast one, since a run waits for it.
const LEVEL: u32 = 2;
const CALL_FILE: &str = "call";
const CODE_FILE: &str = "code";

#[derive(Clone)]
pub struct Bundle {
    pub name: String,
    /// For people: `the agent`, `the code` or `the function`.
    pub what: &'static str,
    pub pieces: Vec<Piece>,
    /// Each piece is compressed as it is sent, so a bundle that the cluster has costs no such work.
    compress: bool,
}

#[derive(Clone)]
pub struct Piece {
    /// Of its ConfigMap.
    pub name: String,
    /// Of its file in a pod. Those of one file sort in their order.
    pub key: String,
    pub length: usize,
    offset: usize,
    source: Arc<Source>,
}

/// A file is kept open and read by the piece, so a controller does not hold its own binary in memory.
enum Source {
    Bytes(Vec<u8>),
    File { file: fs::File, length: usize },
}

impl Source {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::File { length, .. } => *length,
        }
    }
}

impl Piece {
    fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        match &*self.source {
            Source::Bytes(all) => bytes.copy_from_slice(&all[self.offset..][..self.length]),
            Source::File { file, .. } => file.read_exact_at(&mut bytes, self.offset as u64)?,
        }
        Ok(bytes)
    }
}

/// What the keys of the binary's file of that number start with.
pub fn agent_file(number: usize) -> String {
    format!("agent{number}")
}

impl Bundle {
    fn new(kind: &str, what: &'static str, files: Vec<(String, Source)>, compress: bool) -> io::Result<Self> {
        let (mut digest, mut pieces) = (Sha256::new_with_prefix([u8::from(compress)]), Vec::new());
        for (file, source) in files {
            let source = Arc::new(source);
            digest.update((source.len() as u64).to_le_bytes());
            for offset in (0..source.len()).step_by(PIECE_BYTES) {
                let (key, length) =
                    (format!("{file}.{:05}", pieces.len()), PIECE_BYTES.min(source.len() - offset));
                let piece = Piece { name: String::new(), key, length, offset, source: source.clone() };
                digest.update(piece.read()?);
                pieces.push(piece);
            }
        }
        let name = format!("runyard-{kind}-{}", hex::encode(&digest.finalize()[..12]));
        pieces.iter_mut().zip(0..).for_each(|(piece, number)| piece.name = format!("{name}-{number}"));
        Ok(Self { name, what, pieces, compress })
    }

    fn of_bytes(file: &str, what: &'static str, bytes: Vec<u8>) -> io::Result<Self> {
        Self::new(file, what, vec![(file.to_owned(), Source::Bytes(bytes))], false)
    }

    pub fn agent(binary: &Binary, compress: bool) -> io::Result<Self> {
        let mut files = Vec::new();
        for (number, (_, path)) in binary.files().iter().enumerate() {
            let file = fs::File::open(path).map_err(about(path))?;
            let length = loaded_length(&file).unwrap_or(u64::MAX).min(file.metadata()?.len()) as usize;
            files.push((agent_file(number), Source::File { file, length }));
        }
        Self::new("agent", "the agent", files, compress)
    }

    /// None for a run that has no snapshot.
    pub fn code(request: &Request<'_>) -> io::Result<Option<Self>> {
        let copy = request.record.code_dir();
        let archive = match request.snapshot {
            Some(snapshot) => archive(
                snapshot.root(),
                snapshot.folders().chain(snapshot.files()).map(Path::to_owned).collect(),
            )?,
            None if copy.exists() => {
                let entries =
                    walkdir::WalkDir::new(&copy).into_iter().collect::<walkdir::Result<Vec<_>>>()?;
                let paths = entries.iter().flat_map(|entry| entry.path().strip_prefix(&copy));
                archive(&copy, paths.map(Path::to_owned).collect())?
            }
            None => return Ok(None),
        };
        Self::of_bytes(CODE_FILE, "the code", archive).map(Some)
    }

    /// None unless the run is of a Python function.
    pub fn call(request: &Request<'_>) -> Result<Option<Self>> {
        let (plan, path) = (request.plan, request.record.call_file());
        // An Executor's results come through its tunnel.
        if plan.placement.call.is_some()
            && plan.tasks.is_none()
            && options::text(&plan.options, "output_claim").is_none()
        {
            return Err(Invalid::new("a function's results would be lost with its pods")
                .help(r#"name a claim to keep them on: options={"output_claim": NAME}"#)
                .into());
        }
        let Ok(file) = path.metadata() else { return Ok(None) };
        if let Some(limit) =
            options::size(&plan.options, "snapshot_limit").filter(|limit| file.len() > limit.0)
        {
            return Err(Invalid::new(format!(
                "the function and its arguments pass the snapshot's limit of {limit}"
            ))
            .help("pass the paths of large data, or raise the option `snapshot_limit`")
            .into());
        }
        Ok(Some(Self::of_bytes(CALL_FILE, "the function", fs::read(&path).map_err(about(&path))?)?))
    }

    /// What a piece's ConfigMap holds. gzip reads joined pieces as one file.
    pub async fn content(&self, piece: &Piece) -> io::Result<Vec<u8>> {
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

/// The same files give the same bytes, whoever owns them and whenever they were written.
fn archive(root: &Path, mut paths: Vec<PathBuf>) -> io::Result<Vec<u8>> {
    paths.retain(|path| !path.as_os_str().is_empty());
    paths.sort();
    paths.dedup();
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.sparse(false);
    for path in paths {
        let source = root.join(&path);
        archive.append_path_with_name(&source, &path).map_err(about(&source))?;
    }
    archive.into_inner()?.finish()
}

/// In a pod: unpacks the code whose pieces are in `input`, if there are any.
pub fn unpack_code(input: &Path, target: &Path) -> io::Result<()> {
    let bytes = join(input, CODE_FILE)?;
    if bytes.is_empty() { Ok(()) } else { tar::Archive::new(GzDecoder::new(&bytes[..])).unpack(target) }
}

pub fn unpack_call(input: &Path, target: &Path) -> io::Result<()> {
    fs::write(target, join(input, CALL_FILE)?)
}

fn join(input: &Path, file: &str) -> io::Result<Vec<u8>> {
    let mut pieces = fs::read_dir(input)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    pieces.retain(|path| path.file_stem().is_some_and(|stem| stem == file));
    pieces.sort();
    let mut bytes = Vec::new();
    for piece in &pieces {
        fs::File::open(piece)?.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn code_of_several_pieces_comes_back_whole_and_is_named_by_content_alone() {
        let [source, input, target] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let noise: Vec<u8> =
            (0..40_000_u32).flat_map(|number| Sha256::digest(number.to_le_bytes())).collect();
        let script = source.path().join("run it");
        fs::write(&script, &noise).unwrap();
        fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
        std::os::unix::fs::symlink("/data", source.path().join("link")).unwrap();
        let pack = || {
            let archive = archive(source.path(), vec!["run it".into(), "link".into()]).unwrap();
            Bundle::of_bytes(CODE_FILE, "the code", archive).unwrap()
        };

        let bundle = pack();
        assert_eq!(bundle.pieces.len(), 2);
        bundle
            .pieces
            .iter()
            .for_each(|piece| fs::write(input.path().join(&piece.key), piece.read().unwrap()).unwrap());
        unpack_code(input.path(), target.path()).unwrap();
        assert!(fs::read(target.path().join("run it")).unwrap() == noise);
        assert_eq!(fs::metadata(target.path().join("run it")).unwrap().permissions().mode() & 0o777, 0o755);
        assert_eq!(fs::read_link(target.path().join("link")).unwrap(), Path::new("/data"));

        fs::File::open(&script).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(pack().name, bundle.name);
        fs::write(&script, "other").unwrap();
        assert_ne!(pack().name, bundle.name);
    }
}
