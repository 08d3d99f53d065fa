//! What the client and the server say to each other. Both are the same build.

use std::ffi::OsString;
use std::path::PathBuf;

use runyard_backend::staging::snapshot::Sent;
use serde::{Deserialize, Serialize};

/// A line of its own, after whatever the login shell has printed.
pub(crate) const READY: &str = "runyard-is-ready";
pub(crate) const BLOCK_BYTES: usize = 256 << 10;

/// Carries [`Order`]s to the server and [`Event`]s back.
pub(crate) const CONTROL: usize = 0;
/// Carries [`Input`], which may have to wait for the command, so that no signal waits behind it.
pub(crate) const BULK: usize = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub words: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    /// Each path as the command has it, and where below [`Place::Attachments`] its copy is.
    pub attachments: Vec<(PathBuf, PathBuf)>,
    pub project: Option<Mirror>,
    pub terminal: Option<Terminal>,
    /// The client's stdout and stderr are one file, where their order shows.
    pub joins_output: bool,
    pub has_stdin: bool,
    /// The command runs in an empty folder, which is sent back if it succeeds.
    pub downloads: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Mirror {
    /// Below the server's folder of mirrors.
    pub path: PathBuf,
    /// Where in it the command runs.
    pub folder: PathBuf,
    pub sent: Sent,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
    /// Whether stdin, stdout and stderr are it.
    pub streams: [bool; 3],
    /// The client's is raw, so this one echoes, edits lines and sends signals.
    pub is_interactive: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Place {
    Attachments,
    Project,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Input {
    Request(Box<Request>),
    /// More of a file.
    File(Place, PathBuf, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The server starts the command, or says which files it lacks.
    Start,
    Stdin(#[serde(with = "serde_bytes")] Vec<u8>),
    EndOfStdin,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    Stdout,
    Stderr,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Signal(String),
    Resize {
        rows: u16,
        columns: u16,
    },
    /// Nobody reads it any more.
    Close(Output),
    /// After a cut, an older connection may still arrive, and must find the command taken.
    Leave {
        was_cut: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Missing(Vec<PathBuf>),
    Started,
    Output(Output, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The id of a run or a sweep that the command has started.
    Submitted(String),
    Download(Download),
    Exited(u8),
    /// The server has failed.
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Download {
    /// Of all files together.
    Size(u64),
    Folder(PathBuf),
    Link(PathBuf, PathBuf),
    /// With its mode.
    File(PathBuf, u32),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}
