//! Encrypted, framed connections between a run's agents, and the messages that they carry.
//!
//! Both ends prove that they know the run's secret before any message is parsed, and each message is encrypted and
//! authenticated with keys that come from it.

pub mod batches;
mod cipher;
mod frames;
mod handshake;
mod link;
pub mod objects;
pub mod posts;

pub use frames::{MAX_MESSAGE_BYTES, Receiver, Sender};
pub use handshake::{Keys, Purpose, VERSION, accept, authenticate, connect, derive};

pub use link::{HANDSHAKE_TIME, Link};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection broke or was closed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the peer is not a runyard agent")]
    Stranger,
    #[error(
        "the peer speaks version {0} of the protocol and this agent version {VERSION}; use one runyard on all nodes"
    )]
    Version(u16),
    #[error("the peer asked for an unknown kind of connection ({0})")]
    Purpose(u16),
    #[error("the peer does not share this run's secret")]
    WrongSecret,
    /// A frame was changed, repeated or reordered on the way.
    #[error("a message was changed on its way")]
    Tampered,
    #[error("a message of {0} bytes passes the limit")]
    TooLarge(usize),
    #[error("a message cannot be read: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("a message cannot be read: {0}")]
    Mispacked(#[from] postcard::Error),
}
