//! The stdin of a run's only worker. Each attempt gets all of it, or the run fails.
//!
//! Input that breaks off is never ended. So a worker that has no use for it goes on, and one that reads it all is
//! stopped before it can take a part for the whole.

pub(crate) mod empty;
mod feeder;
mod stream;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;

use runyard_record::StdinRelay;

use self::feeder::{Feeder, FeederSource};
use self::stream::StdinStream;

const SPENT: &str = "an agent that was killed may have read some; give it a file with <";
const READ_BEFORE: &str =
    "its first start may have read from the pipe; give it a file with <, or give --restarts";
const WITHHELD: &str = "only a run's one worker gets that, in the foreground; pass the input as a file's path, or give \
                        --no-stdin for an empty one";

/// Where it comes from.
pub struct AgentStdin(StdinOrigin);

enum StdinOrigin {
    /// A terminal or a device, which every attempt simply reads on.
    Device(File),
    /// With the offset at which the input starts.
    File(File, u64),
    Pipe(File),
    Framed(File),
    Relay(StdinRelay),
    Withheld,
}

fn own() -> io::Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

impl AgentStdin {
    /// This process's own. Call it before any agent could have read from that.
    pub fn inherited() -> io::Result<Self> {
        let mut file = own()?;
        let kind = file.metadata()?.file_type();
        Ok(Self(if kind.is_file() {
            let start = file.stream_position()?;
            StdinOrigin::File(file, start)
        } else if kind.is_fifo() || kind.is_socket() {
            StdinOrigin::Pipe(file)
        } else {
            StdinOrigin::Device(file)
        }))
    }

    /// This process's own, which carries what a person types.
    pub fn terminal() -> io::Result<Self> {
        Ok(Self(StdinOrigin::Device(own()?)))
    }

    /// This process's own, which carries what a [`Framed`] gives.
    pub fn framed() -> io::Result<Self> {
        Ok(Self(StdinOrigin::Framed(own()?)))
    }

    pub fn relayed(relay: StdinRelay) -> Self {
        Self(StdinOrigin::Relay(relay))
    }

    /// The client has input that no worker gets. An end of file would pass for all of it.
    pub fn withheld() -> Self {
        Self(StdinOrigin::Withheld)
    }

    pub(crate) fn is_withheld(&self) -> bool {
        matches!(self.0, StdinOrigin::Withheld)
    }
}

/// What the agent knows of its run.
pub(crate) struct Outlook {
    pub may_restart: bool,
    /// An agent that was killed had this stdin before.
    pub is_replacement: bool,
}

/// Readies stdin for each attempt.
#[derive(Default)]
pub(crate) enum Supplier {
    #[default]
    Nothing,
    File(File, u64),
    /// The worker has the caller's pipe itself, so that it takes no more than it reads. With how often it has started.
    Pipe(u32),
    Feeder(Arc<Feeder>),
    /// All workers share it, so the start of one must not hide that another has read.
    Withheld(Arc<Feeder>),
}

impl Supplier {
    /// Also returns what workers get. `on_shortage` is called, on another thread, when [`Self::shortage`] has news.
    pub fn new(
        AgentStdin(kind): AgentStdin,
        outlook: &Outlook,
        on_shortage: impl Fn() + Send + 'static,
    ) -> io::Result<(Self, OwnedFd)> {
        let source = match kind {
            StdinOrigin::Device(file) => return Ok((Self::Nothing, file.into())),
            StdinOrigin::File(file, start) => return Ok((Self::File(file.try_clone()?, start), file.into())),
            StdinOrigin::Pipe(_) | StdinOrigin::Framed(_) if outlook.is_replacement => {
                FeederSource::Missing(SPENT)
            }
            StdinOrigin::Pipe(file) if !outlook.may_restart => return Ok((Self::Pipe(0), file.into())),
            StdinOrigin::Pipe(file) => FeederSource::Stream(StdinStream::plain(file)),
            StdinOrigin::Framed(file) => FeederSource::Stream(StdinStream::framed(file)),
            StdinOrigin::Relay(relay) => FeederSource::Relay(relay),
            StdinOrigin::Withheld => {
                let (feeder, pipe) = Feeder::start(FeederSource::Missing(WITHHELD), on_shortage)?;
                return Ok((Self::Withheld(feeder), pipe));
            }
        };
        let (feeder, pipe) = Feeder::start(source, on_shortage)?;
        Ok((Self::Feeder(feeder), pipe))
    }

    /// For a run that restarts unexpectedly. Returns a stdin for later attempts, which stops only one that reads.
    pub fn withhold_spent_pipe(&mut self, on_shortage: impl Fn() + Send + 'static) -> Option<OwnedFd> {
        let Self::Pipe(1) = self else { return None };
        let (feeder, pipe) = Feeder::start(FeederSource::Missing(READ_BEFORE), on_shortage).ok()?;
        *self = Self::Feeder(feeder);
        Some(pipe)
    }

    /// Call before each start of the worker, when nothing is left of the last.
    pub fn rewind(&mut self) {
        match self {
            Self::Nothing | Self::Withheld(_) => {}
            Self::File(file, start) => {
                if let Err(error) = file.seek(SeekFrom::Start(*start)) {
                    tracing::debug!(%error, "cannot rewind stdin");
                }
            }
            Self::Pipe(starts) => *starts += 1,
            Self::Feeder(feeder) => feeder.rewind(),
        }
    }

    /// Why the worker must not go on, if it wants input that it cannot have.
    pub fn shortage(&self) -> Option<String> {
        let reason = match self {
            Self::Pipe(2..) => READ_BEFORE.to_owned(),
            Self::Feeder(feeder) | Self::Withheld(feeder) => feeder.shortage()?,
            _ => return None,
        };
        Some(format!("it was stopped because its stdin is incomplete: {reason}"))
    }
}
