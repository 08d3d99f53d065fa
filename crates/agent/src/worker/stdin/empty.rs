//! The stdin of a worker that is given none: a pipe with no writer.
//!
//! It reads like /dev/null until `runyard attach` opens its other end again, through /proc.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use nix::sys::stat::{Mode, fchmod};

/// Other pipes have mode 600. `_runyard_prompts.py` knows it by this too.
const MARK: Mode = Mode::S_IRWXU;

pub(crate) fn new() -> Stdio {
    let Ok((reader, _)) = io::pipe() else { return Stdio::null() };
    let _ = fchmod(&reader, MARK);
    reader.into()
}

pub(crate) fn is_one(found: &Metadata) -> bool {
    found.mode() == libc::S_IFIFO | MARK.bits()
}
