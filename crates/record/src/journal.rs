//! The names of log files, and the index that gives their order.
//!
//! Log files hold a worker's bytes and nothing else. Each agent also appends fixed-size marks to an index, which
//! say how far a log had grown at what time. A reader then follows one file per node, and can replay all workers'
//! output in the order that it came.

use runyard_core::streams::{Origin, Stream};

pub(super) const INDEX_SUFFIX: &str = ".index";
pub(super) const EVENTS_SUFFIX: &str = ".events";
pub(super) const USAGE_SUFFIX: &str = ".usage";

pub(super) fn log_name(origin: Origin) -> String {
    format!("rank{}.attempt{}.{}", origin.rank, origin.attempt, origin.stream.name())
}

pub(super) fn parse_log_name(name: &str) -> Option<Origin> {
    let (rank, rest) = name.strip_prefix("rank")?.split_once(".attempt")?;
    let (attempt, stream) = rest.split_once('.')?;
    let stream = Stream::ALL.into_iter().find(|known| known.name() == stream)?;
    Some(Origin { rank: rank.parse().ok()?, attempt: attempt.parse().ok()?, stream })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark {
    /// Since the Unix epoch.
    pub micros: i64,
    pub origin: Origin,
    /// The length of the log.
    pub length: u64,
    pub closed: bool,
}

const STDERR: u64 = 1 << 63;
const CLOSED: u64 = 1 << 62;

impl Mark {
    pub const BYTES: usize = 24;

    pub fn encode(self, into: &mut Vec<u8>) {
        let stream = if self.origin.stream == Stream::Stderr { STDERR } else { 0 };
        into.extend(self.micros.to_le_bytes());
        into.extend(self.origin.rank.to_le_bytes());
        into.extend(self.origin.attempt.to_le_bytes());
        into.extend((self.length | stream | if self.closed { CLOSED } else { 0 }).to_le_bytes());
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let (words, _) = bytes.as_chunks::<8>();
        let [micros, worker, tail] = [0, 1, 2].map(|word| u64::from_le_bytes(words[word]));
        let stream = if tail & STDERR != 0 { Stream::Stderr } else { Stream::Stdout };
        Self {
            micros: micros as i64,
            origin: Origin { rank: worker as u32, attempt: (worker >> 32) as u32, stream },
            length: tail & !(STDERR | CLOSED),
            closed: tail & CLOSED != 0,
        }
    }
}
