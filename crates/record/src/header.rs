//! What the client that submitted a run knows of it.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::access;

/// The format that this version writes, and the newest that it reads.
pub const FORMAT: u32 = 1;

/// `run.json`: what the client that submitted the run knows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Header {
    pub format: u32,
    pub name: String,
    pub backend: String,
    /// Whether `backend` names a built-in one, as against a plugin of that name.
    pub built_in: bool,
    pub created: Timestamp,
    pub output_dir: PathBuf,
    pub launch: Launch,
    /// The sweep that last started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sweep: Option<String>,
    /// The run whose worker last started it, on that worker's node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// The id of the user who submitted it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<u32>,
    /// What the workers run, as a shell line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The git commit that the project had checked out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// The folder that its snapshot was taken of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<PathBuf>,
    /// Where this machine finds what workers wrote to relative paths.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub work_dir: Option<PathBuf>,
}

impl Header {
    pub fn new(name: &str, backend: &str, output_dir: PathBuf, launch: Launch) -> Self {
        let (name, backend, user) = (name.to_owned(), backend.to_owned(), Some(access::user()));
        Self {
            format: FORMAT,
            name,
            backend,
            created: launch.submitted,
            output_dir,
            launch,
            user,
            ..Self::default()
        }
    }
}

/// One request for nodes: the first submission of a run, or a resume.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Launch {
    pub number: u32,
    /// Random. A backend marks what it creates with this, so it can find it even if the client dies midway.
    pub tag: String,
    pub submitted: Timestamp,
    /// The client's host and process id, while it is still submitting.
    pub submitter: Option<(String, u32)>,
    /// A file that is locked while the process that is to submit this launch, in its turn, lives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<PathBuf>,
    /// The command that submitted this point of a sweep had input, which no point can be given.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withholds_stdin: bool,
    /// What the backend calls this launch.
    pub backend_id: Option<String>,
    /// Whatever else the backend needs to find it again.
    pub handle: serde_json::Value,
}

impl Launch {
    pub fn new(number: u32, host: String) -> Self {
        Self {
            number,
            tag: format!("{:016x}", fastrand::u64(..)),
            submitted: Timestamp::now(),
            submitter: Some((host, std::process::id())),
            ..Self::default()
        }
    }
}
