//! Runs one of runyard's commands on another machine, through the system's ssh.
//!
//! The client sends its binary if that machine lacks it, and starts a [server](serve) there. That brings a mirror of the
//! project up to date, runs the command in it, and outlives a lost connection. See "On another machine" in the architecture.

mod call;
pub mod caller;
mod channel;
mod download;
mod known;
mod message;
mod server;
mod ssh;
mod upload;

use sha2::{Digest, Sha256};

pub use self::call::{Call, Control, Listener, Running, Stdin};
pub use self::known::{Known, KnownRun};
pub use self::message::{Output, Terminal};
pub use self::server::{print_environment, serve};
pub use self::ssh::Host;
pub use self::upload::{Attachment, Project};

/// A short name for any text.
fn digest(text: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}

fn random_name() -> String {
    format!("{:032x}", fastrand::u128(..))
}
