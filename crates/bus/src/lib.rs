//! Topics between workers, under Python's `runyard.bus`.
//!
//! ```text
//! worker --+                                           +-- worker
//!          +-- hub -- TCP, a Unix socket or Redis -- hub --+
//! worker --+                                           +-- worker
//! ```
//!
//! Each agent has one hub, which starts when the first of its workers connects. `hub` is a state machine with no I/O,
//! and `driver` surrounds it. Two hubs share a `session`, which outlives the connections that carry it.

mod driver;
mod frames;
mod hub;
mod peer_messages;
mod requests;
mod session;

pub use driver::{Service, VARIABLE, socket_in};

/// Random, for each start of an agent.
type HubId = u64;
/// One connection of one worker. It is unique across hubs.
type MemberId = u64;
