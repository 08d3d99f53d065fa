//! Encrypted, framed connections between a run's agents, and the messages that they carry.
//!
//! Both ends prove that they know the run's secret before any message is parsed, and each message is encrypted and
//! authenticated with keys that come from it.

pub mod batches;
mod cipher;
mod error;
mod frames;
mod handshake;
mod link;
pub mod objects;
pub mod posts;
pub mod sessions;

pub use error::{Error, VERSION};
pub use frames::{MAX_MESSAGE_BYTES, Receiver, Sender};
pub use handshake::{HANDSHAKE_TIME, Keys, Purpose, authenticate, connect, derive};
pub use link::{Link, connect_tcp};
