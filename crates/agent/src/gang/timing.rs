//! The times that keep a split gang from running twice. Each is measured on one node's own clock.

use std::time::Duration;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const PING: Duration = seconds(3);
/// A member kills its workers this long after it sent the last ping that was answered.
pub const FENCE: Duration = seconds(20);
/// The lead gives up on a member that has been silent this long. Its workers are dead by then.
pub const SILENCE: Duration = seconds(30);

pub const RENEWAL: Duration = seconds(10);
/// The lead answers pings for this long after it renewed the lease, or after every member last backed it.
pub const AUTHORITY: Duration = seconds(25);
/// A member may take a lease that it has watched stay the same for this long.
pub const LEASE: Duration = seconds(60);

const _: () = assert!(FENCE.as_secs() + PING.as_secs() < SILENCE.as_secs());
const _: () = assert!(AUTHORITY.as_secs() + FENCE.as_secs() + PING.as_secs() < LEASE.as_secs());

/// How long a member that has lost its lead looks for another.
pub const REJOIN: Duration = seconds(150);
/// How long a cancelled member that has no lead looks for one to tell.
pub const LAST_WORD: Duration = seconds(5);
/// How long the end of a run is offered to a store that fails.
pub const LAST_SAVE: Duration = seconds(20);

/// How long a worker that only lost a peer waits for the real culprit to show itself.
pub const CULPRIT: Duration = seconds(5);
/// A scheduler that cancels a job signals workers and agents at once. The worker's death waits this long for the
/// agent's signal, which explains it.
pub const SIGNAL_RACE: Duration = Duration::from_millis(500);
