//! What the leader and the agents say about the training state that workers keep.
//!
//! Ranks count from the first of their role here.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One start of a role's workers: the leader's epoch, and a count of its own. Two starts may both reach a step, with
/// states that must not be mixed.
pub type Lineage = (u64, u64);
/// A place in a program's loops. For each open loop, it has which loop that is and its finished turns.
pub type Position = Vec<u64>;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub position: Position,
    pub lineage: Lineage,
}

/// A version is whole with each rank's part and, if the ranks share tensors, all the pieces of one split of those.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    Rank(u32),
    /// Of what all ranks have alike. A node's ranks copy a piece each, so every node has all of it.
    Shared {
        piece: u32,
        of: u32,
    },
}

impl Part {
    pub fn file_name(self) -> String {
        match self {
            Self::Rank(rank) => format!("rank-{rank}.safetensors"),
            Self::Shared { piece, of } => format!("shared-{piece}-of-{of}.safetensors"),
        }
    }
}

/// What a whole copy of a part is marked with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub version: Version,
    pub part: Part,
    pub step: u64,
    pub ranks: u32,
    /// Of a sample of the shared tensors, if there are any. It shows whether the ranks really have them alike.
    pub digest: Option<u32>,
}

pub const FORMAT: u32 = 1;

/// Describes a copy in the output folder.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub step: u64,
    pub ranks: u32,
    pub version: Version,
    pub digest: Option<u32>,
    pub files: Vec<FileEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileEntry {
    pub name: String,
    pub part: Part,
    pub bytes: u64,
    pub crc32: u32,
    /// Among its weights or its optimizers' state.
    pub has_nan: bool,
}

impl Manifest {
    pub fn is_finite(&self) -> bool {
        self.files.iter().all(|file| !file.has_nan)
    }

    /// The greatest is the one to go on from.
    pub fn merit(&self) -> (bool, &Version) {
        (self.is_finite(), &self.version)
    }
}

/// From an agent to the leader.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Report {
    /// A worker asks for the state to go on from, and waits for [`Order::Begin`].
    Attached {
        rank: u32,
        attempt: u32,
    },
    /// `port` is zero on an agent that does not listen.
    Holdings {
        request_id: u64,
        labels: Vec<Label>,
        copies: Vec<Result<Manifest, String>>,
        port: u16,
    },
    Committed(Commit),
    /// A worker has given up waiting for its peers to keep the same step.
    Waiting,
    /// Answers a fetch, a write with its files, or a publication.
    Done {
        request_id: u64,
        result: Result<Vec<FileEntry>, String>,
    },
}

/// A rank's parts of a version are whole on its node, and its own part on the next node too.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub rank: u32,
    pub version: Version,
    pub step: u64,
    pub digest: Option<u32>,
    pub timings: Timings,
    /// The training has ended here.
    pub is_last: bool,
}

/// In seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timings {
    /// For which this copy has held the training up.
    pub copy: f64,
    /// From then until it was on the other node.
    pub delay: f64,
    pub step: Option<f64>,
    /// Of the whole attempt: the time in its loops, and that of it in keeping.
    pub looping: f64,
    pub keeping: f64,
}

/// From the leader to an agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    /// Asks for [`Report::Holdings`], with the copies in `folder`.
    ListHoldings {
        request_id: u64,
        folder: Option<String>,
    },
    /// The node is to have these parts, each from that agent unless it has it already.
    Fetch {
        request_id: u64,
        version: Version,
        parts: Vec<(Part, Option<SocketAddr>)>,
    },
    /// The same, from a copy in `folder`.
    Load {
        request_id: u64,
        folder: String,
        manifest: Manifest,
        parts: Vec<Part>,
    },
    /// Of earlier lineages, nothing but this version is needed any more.
    Chosen {
        lineage: Lineage,
        version: Option<Version>,
    },
    Begin(Box<Begin>),
    /// Every rank has kept it, so older versions can go.
    Whole {
        version: Version,
        pace: Pace,
    },
    /// No version between the last whole one and this can become whole.
    Wanted {
        version: Version,
        pace: Pace,
    },
    Write {
        request_id: u64,
        folder: String,
        version: Version,
        step: u64,
        parts: Vec<Part>,
    },
    /// Every part has been written, so the copy may count.
    Publish {
        request_id: u64,
        folder: String,
        manifest: Manifest,
    },
}

/// How workers are to keep their state.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub every: u32,
    /// False once the ranks have turned out to differ where they should not.
    pub shares: bool,
    pub step_seconds: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Begin {
    pub rank: u32,
    pub attempt: u32,
    pub ranks: u32,
    /// The rank's place among those of its node.
    pub piece: u32,
    pub pieces: u32,
    pub lineage: Lineage,
    pub restore: Option<(Version, Vec<Part>)>,
    /// The agent that gets a copy of the rank's own part.
    pub mirror: Option<SocketAddr>,
    pub pace: Pace,
    /// The job has asked for every step, so the training waits for each to be on the other node.
    pub is_strict: bool,
    pub restarts_unasked: bool,
}

/// A worker that has finished no turn of its loop, and has neither read nor written, for a while.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Standstill {
    /// Among all of the run's.
    pub rank: u32,
    pub attempt: u32,
    pub step: u64,
    pub quiet_for: Duration,
    pub is_in_loop: bool,
    pub uses_cpu: bool,
    /// By a signal, so it will not go on by itself.
    pub is_stopped: bool,
    /// It has gone on by itself.
    pub is_over: bool,
}

/// What a node has heard from the leader about versions.
#[derive(Debug, Clone, Default)]
pub struct Verdicts {
    whole: Option<Version>,
    wanted: Option<Version>,
}

impl Verdicts {
    /// Takes note of an order, and returns whether a version is still needed after it.
    pub fn hear<'a>(&'a mut self, order: &'a Order) -> impl Fn(&Version) -> bool + 'a {
        match order {
            Order::Chosen { version, .. } => (self.whole, self.wanted) = (version.clone(), None),
            Order::Whole { version, .. } => self.whole = Some(version.clone()),
            Order::Wanted { version, .. } => self.wanted = Some(version.clone()),
            _ => {}
        }
        move |it| match order {
            _ if Some(it) == self.whole.as_ref() => true,
            Order::Chosen { lineage, .. } => it.lineage == *lineage,
            Order::Whole { version, .. } => it.lineage == version.lineage && it > version,
            Order::Wanted { version, .. } => it.lineage != version.lineage || it >= version,
            _ => true,
        }
    }

    /// Until then a rank begins no other, since it has room for two and its peers may yet make this one whole.
    pub fn has_decided(&self, pending: &Version) -> bool {
        self.whole.as_ref().is_some_and(|whole| whole.lineage == pending.lineage && whole >= pending)
            || self.wanted.as_ref().is_some_and(|wanted| wanted > pending)
    }

    /// The place that a rank at `version` has yet to reach, before what it keeps is of use.
    pub fn wanted_after(&self, version: &Version) -> Option<&Position> {
        self.wanted.as_ref().map(|wanted| &wanted.position).filter(|wanted| **wanted > version.position)
    }
}
