//! Why a connection or a message fails.

/// Of the protocol. Both ends must have the same.
pub const VERSION: u16 = 2;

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
