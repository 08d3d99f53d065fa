//! The running binary, which may have been started through a loader that travelled with it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// The words that start this binary. The last is its own path.
pub fn command() -> io::Result<Vec<OsString>> {
    // A loader takes its own arguments out of the program's, but not out of the kernel's copy.
    let all = fs::read("/proc/self/cmdline").unwrap_or_default();
    let all: Vec<&[u8]> = all.strip_suffix(b"\0").unwrap_or(&all).split(|byte| *byte == 0).collect();
    let leading = all.iter().take((all.len() + 1).saturating_sub(std::env::args_os().len())).skip(1);
    let leading = leading.map(|word| std::os::unix::ffi::OsStringExt::from_vec(word.to_vec()));
    Ok([std::env::current_exe()?.into()].into_iter().chain(leading).collect())
}

pub fn path() -> io::Result<PathBuf> {
    Ok(command()?.pop().unwrap_or_default().into())
}

/// Returns a folder in `scratch` that has a `runyard` for workers to run.
pub fn offer(scratch: &Path) -> io::Result<PathBuf> {
    let folder = scratch.join("bin");
    let program = folder.join("runyard");
    match fs::create_dir(&folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(folder),
        created => created?,
    }
    match &command()?[..] {
        [path] => std::os::unix::fs::symlink(path, program)?,
        words => {
            let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
            let line = shlex::try_join(words.iter().map(|word| &**word)).map_err(io::Error::other)?;
            let mut script = File::options().write(true).create_new(true).mode(0o755).open(program)?;
            script.write_all(format!("#!/bin/sh\nexec {line} \"$@\"\n").as_bytes())?;
        }
    }
    Ok(folder)
}
