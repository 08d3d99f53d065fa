//! What a worker and its hub say to each other beside messages, in JSON. `bus/_connection.py` is the other end.

use serde::{Deserialize, Serialize};

use crate::MemberId;

/// What a message counts for beyond its length, since each takes room in a queue.
pub const OVERHEAD_BYTES: u64 = 128;

/// A worker's first frame.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WorkerHello {
    pub rank: u32,
    pub attempt: u32,
    pub node_id: Option<i64>,
    pub labels: Vec<String>,
    pub topology: Topology,
    pub attach_to: Vec<Attachment>,
    /// Those that its barriers wait for. None means all.
    pub roles: Option<Vec<String>>,
    pub listen: Option<String>,
    pub redis: Option<String>,
    /// In place of the run's, for `listen`, addresses and Redis.
    pub secret: Option<String>,
    /// It passes a barrier of number 1 before its program starts. The program's own count from 2.
    pub gathers: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Topology {
    #[default]
    Mesh,
    Star,
    Alone,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attachment {
    Node(i64),
    Role(String),
    /// From the first, up to and without the second.
    Ranks(u32, u32),
    Address(String),
}

/// The head of a worker's message.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Destination {
    pub topic: String,
    pub role: Option<String>,
    pub label: Option<String>,
    pub node: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkerRequest {
    /// A message's head will have that number and its sender.
    Subscribe {
        topic: String,
        number: u32,
        latest: bool,
    },
    Unsubscribe {
        topic: String,
    },
    /// Asks for a `latest` subscription's message, now or when there is one.
    Fetch {
        topic: String,
    },
    /// It has taken that many bytes of one sender's out of its queues.
    Consumed {
        from: MemberId,
        bytes: u64,
    },
    /// Answered with [`WorkerNotice::Credit`] once its receivers have caught up.
    Credit,
    Barrier {
        count: u64,
    },
    /// It waits in its barrier no more. If it has arrived, that stands.
    Withdraw,
    /// Answered at once, to wake the thread that reads.
    Echo,
    /// A thread waits for credit or in a barrier, and no other will consume these bytes of each sender's.
    Stalled {
        held: Vec<(MemberId, u64)>,
        in_emit: bool,
    },
    /// Answered at once, with what it waits for.
    Explain {
        request_id: u64,
    },
    /// Answered once every other hub has all that this one has said so far.
    Flush {
        request_id: u64,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkerNotice {
    /// `passed` barriers are behind it already. Its peers can have only those `roles`, unless they may be of other runs.
    Welcome {
        node_id: i64,
        role: String,
        address: Option<String>,
        passed: u64,
        roles: Option<Vec<String>>,
    },
    Joined {
        member: MemberId,
        node_id: i64,
        role: String,
        labels: Vec<String>,
        attempt: u32,
    },
    Left {
        member: MemberId,
    },
    /// It may emit until it has used this up.
    Credit {
        bytes: u64,
    },
    /// The same, for a stalled thread alone. None means that it has had all that it can get.
    Overdraft {
        bytes: Option<u64>,
    },
    Passed {
        count: u64,
    },
    Echo {
        member: MemberId,
    },
    Answer {
        request_id: u64,
        text: String,
    },
    /// An address that it attaches to speaks nng.
    DiEngine {
        address: String,
    },
    Warning {
        message: String,
    },
    /// The last.
    Failed {
        message: String,
    },
}
