//! The append-only side of a record: workers' output, events, and resource use.

use std::io;

use serde::{Deserialize, Serialize};

use crate::event::Event;
use crate::usage::Usage;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
    /// What a worker appends to `RUNYARD_METRICS`. A record's reader of output leaves it out.
    Metrics,
}

impl Stream {
    pub const ALL: [Self; 3] = [Self::Stdout, Self::Stderr, Self::Metrics];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::Metrics => "metrics",
        }
    }
}

/// One stream of one worker in one attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub attempt: u32,
    pub rank: u32,
    pub stream: Stream,
}

/// Where an agent sends output and events, and where a reader of a record delivers them.
pub trait Streams {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()>;

    /// Nothing more will come from `origin`.
    fn close(&mut self, _origin: Origin) -> io::Result<()> {
        Ok(())
    }

    fn event(&mut self, event: &Event) -> io::Result<()>;

    /// Only what leads to a record keeps this.
    fn usage(&mut self, _usage: &Usage) -> io::Result<()> {
        Ok(())
    }

    /// Makes all that was written visible to readers.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps all that it is given, in order.
#[derive(Debug, Default)]
pub struct Collected {
    pub output: Vec<(Origin, Vec<u8>)>,
    pub closed: Vec<Origin>,
    pub events: Vec<Event>,
}

impl Collected {
    pub fn bytes_of(&self, origin: Origin) -> Vec<u8> {
        self.output.iter().filter(|(from, _)| *from == origin).flat_map(|(_, bytes)| bytes).copied().collect()
    }
}

impl Streams for Collected {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        self.output.push((origin, bytes.to_vec()));
        Ok(())
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        self.closed.push(origin);
        Ok(())
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        self.events.push(event.clone());
        Ok(())
    }
}
