//! The agent's binary. A dynamically linked one travels with its loader and libraries, so it starts in an image
//! with an older libc, or none.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};
use runyard_core::Invalid;
use runyard_host::Environment;
use runyard_record::{Record, create_own_dir, create_shared_dir, sync, with_path};
use sha2::{Digest, Sha256};

use crate::Result;
use crate::words::text;

const EXECUTABLE: &str = "runyard";
const LOADER: &str = "ld.so";

#[derive(Debug, Clone)]
pub struct Binary {
    /// Each file's name on a node, and its path here. The executable is first.
    files: Vec<(String, PathBuf)>,
    architecture: &'static str,
    travels: bool,
}

impl Binary {
    /// A binary that runs where it is.
    pub fn in_place(path: PathBuf) -> Self {
        Self {
            files: vec![(EXECUTABLE.to_owned(), path)],
            architecture: std::env::consts::ARCH,
            travels: false,
        }
    }

    /// A binary with all that it needs to start elsewhere.
    pub fn portable(path: PathBuf, environment: &Environment) -> Result<Self> {
        let unfit = |problem: String| {
            Invalid::new(format!("{} cannot be the agent: {problem}", path.display()))
                .help("give `-o agent=PATH` a static Linux build of runyard, as `cargo build-static` makes")
        };
        let file = File::open(&path).map_err(|error| unfit(error.to_string()))?;
        let elf = ElfStream::<AnyEndian, _>::open_stream(file)
            .map_err(|_| unfit("it is no Linux program".to_owned()))?;
        let architecture = match elf.ehdr.e_machine {
            abi::EM_X86_64 => "x86_64",
            abi::EM_AARCH64 => "aarch64",
            abi::EM_PPC64 => "ppc64le",
            abi::EM_RISCV => "riscv64",
            other => return Err(unfit(format!("its CPU architecture ({other}) is unknown")).into()),
        };
        let mut binary = Self { architecture, travels: true, ..Self::in_place(path.clone()) };
        if elf.segments().iter().any(|segment| segment.p_type == abi::PT_INTERP) {
            binary.files.extend(libraries(&path, environment).map_err(unfit)?);
        }
        Ok(binary)
    }

    pub fn path(&self) -> &Path {
        &self.files[0].1
    }

    /// As `uname -m` prints it.
    pub fn architecture(&self) -> &'static str {
        self.architecture
    }

    /// The name that each file must have in one folder on a node, and its path here.
    pub fn files(&self) -> &[(String, PathBuf)] {
        &self.files
    }

    /// The command that runs it, given the folder that holds its files.
    pub fn command(&self, dir: &Path) -> Vec<String> {
        Self::command_in(dir, self.files.iter().any(|(name, _)| name == LOADER))
    }

    /// The command that runs the one that a record has.
    pub fn staged_command(record: &Record) -> Vec<String> {
        let dir = record.bin_dir();
        Self::command_in(&dir, dir.join(LOADER).exists())
    }

    fn command_in(dir: &Path, has_loader: bool) -> Vec<String> {
        let executable = text(&dir.join(EXECUTABLE));
        if has_loader {
            // The loader splits this path at colons, so it is not given literally.
            vec![text(&dir.join(LOADER)), "--library-path".to_owned(), "$ORIGIN".to_owned(), executable]
        } else {
            vec![executable]
        }
    }

    /// The command that runs it on a node that shares the record's folder.
    pub fn command_for(&self, record: &Record) -> Vec<String> {
        if self.travels { self.command(&record.bin_dir()) } else { vec![text(self.path())] }
    }

    /// What to tell a user whose node, of the given architecture, cannot run this.
    pub fn mismatch(&self, theirs: &str) -> String {
        format!(
            "the node's CPU architecture is {theirs}, and the runyard that travels is built for {}; \
             supply one for {theirs} with `-o agent=PATH`",
            self.architecture
        )
    }

    /// Puts the files in the record, as hard links to one copy in `cache` that all runs share.
    pub fn stage(&self, record: &Record, cache: &Path) -> io::Result<()> {
        let dir = record.bin_dir();
        create_shared_dir(cache)?;
        if !dir.exists() {
            create_own_dir(&dir)?;
        }
        let owner = fs_err::metadata(&dir)?.uid();
        for (name, source) in &self.files {
            let (cached, target) =
                (cache.join(cache_name(source).map_err(with_path(source))?), dir.join(name));
            let _ = fs::remove_file(&target);
            // Another user of the home could change a copy of theirs.
            let is_own = fs::symlink_metadata(&cached).is_ok_and(|copy| copy.uid() == owner);
            if !is_own || fs::hard_link(&cached, &target).is_err() {
                fs_err::copy(source, &target)?;
                fs::set_permissions(&target, fs::Permissions::from_mode(0o755))?;
                File::open(&target).and_then(|copy| sync(&copy)).map_err(with_path(&target))?;
                // Only whole copies reach the cache. Another run may have been first.
                let _ = fs::hard_link(&target, &cached);
            }
        }
        Ok(())
    }

    /// Removes the copies that no record links to.
    pub fn prune(cache: &Path) {
        for entry in fs::read_dir(cache).into_iter().flatten().flatten() {
            if entry.metadata().is_ok_and(|metadata| metadata.nlink() == 1) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// Changes whenever the file does, and costs no reading of it. Each user has copies of their own.
fn cache_name(path: &Path) -> io::Result<String> {
    let file = fs::metadata(path)?;
    let identity = format!(
        "{:?}",
        (nix::unistd::geteuid(), path, file.ino(), file.len(), file.ctime(), file.ctime_nsec())
    );
    Ok(hex::encode(&Sha256::digest(identity)[..12]))
}

/// Asks the loader, as `ldd` does.
fn libraries(executable: &Path, environment: &Environment) -> Result<Vec<(String, PathBuf)>, String> {
    let traced = environment
        .command(executable)
        .arg("--version")
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env_remove("LD_PRELOAD")
        .output();
    let traced =
        traced.map_err(|error| format!("it is linked dynamically, and does not start here ({error})"))?;
    let mut files = Vec::new();
    for line in String::from_utf8_lossy(&traced.stdout).lines().map(str::trim) {
        let described = line.rsplit_once(" (0x").map_or(line, |(described, _)| described);
        let (name, path) = described.split_once(" => ").unwrap_or((described, described));
        match path {
            "not found" => return Err(format!("its library {name} is missing")),
            _ if name.starts_with('/') => files.push((LOADER.to_owned(), path.into())),
            _ if path.starts_with('/') => files.push((name.to_owned(), path.into())),
            // The kernel supplies the vDSO.
            _ => {}
        }
    }
    Ok(files)
}
