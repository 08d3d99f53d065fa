//! The gang's times. Each is measured on one node's own clock, and the first nine keep a split gang from running twice.

use std::time::Duration;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const PING: Duration = seconds(3);
/// A member kills its workers this long after it sent the last ping that was answered.
pub const FENCE: Duration = seconds(20);
/// An agent whose main loop has not turned for this long is killed by its watchdog, and its workers with it.
pub const STALL: Duration = seconds(24);
/// The leader gives up on a member that has been silent this long. Its workers are dead by then.
pub const SILENCE: Duration = seconds(30);
/// An agent that has died or hung up has killed its workers within this time.
pub const KILL: Duration = seconds(1);

pub const RENEWAL: Duration = seconds(10);
/// The leader answers pings for this long after it renewed the lease, or after every member last backed it.
pub const AUTHORITY: Duration = seconds(25);
/// A member may take a lease that it has watched stay the same for this long.
pub const LEASE: Duration = seconds(30);
/// This long after a lease was taken, the last leader's members have fenced themselves even if that leader lives.
pub const HANDOVER: Duration = seconds(AUTHORITY.as_secs() + SILENCE.as_secs());

const _: () = assert!(FENCE.as_secs() + KILL.as_secs() < STALL.as_secs());
const _: () = assert!(STALL.as_secs() + PING.as_secs() + KILL.as_secs() < SILENCE.as_secs());
const _: () = assert!(AUTHORITY.as_secs() < LEASE.as_secs());

/// How long a member that has lost its leader looks for another.
pub const REJOIN: Duration = seconds(150);
/// The same, in a run that could take it back.
pub const REJOIN_ELASTIC_TIMEOUT: Duration = seconds(3_600);
/// How long a leader that has found itself cut off leaves the lease to the others.
pub const RESIGNATION: Duration = seconds(3 * LEASE.as_secs());
/// How long a member that is cancelled or leaving, and has no leader, looks for one to tell.
pub const CANCEL_NOTIFY_TIMEOUT: Duration = seconds(5);
/// How long the end of a run is offered to a store that fails.
pub const LAST_SAVE: Duration = seconds(20);

/// How long a worker that only lost a peer waits for the root cause to show itself.
pub const ROOT_CAUSE_WAIT: Duration = seconds(5);
/// A node that has missed a ping by this much may be what killed the workers of others.
pub const LATE: Duration = Duration::from_millis(3_500);
/// A scheduler may signal a job's workers before its agents. A worker's end waits this long for the agent's signal,
/// which explains it.
pub const SIGNAL_RACE: Duration = Duration::from_millis(500);

/// Nodes come in bunches, so a role that could start or grow waits this long for more.
pub const SETTLE: Duration = seconds(5);
/// How long nodes have to send their workers' stacks.
pub const STACKS: Duration = seconds(20);
/// After this long without a lost node, earlier losses are forgotten.
pub const LOSS_RESET_AFTER: Duration = seconds(600);
