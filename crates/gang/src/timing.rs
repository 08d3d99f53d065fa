//! The gang's times. Each is measured on one node's own clock.

use std::time::Duration;

use runyard_core::Plan;
use runyard_core::node_timeout::NodeTimeout;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The times that keep a split gang from running twice.
#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub ping: Duration,
    /// A longer gap in an agent's running time is a suspension, and counts as this long.
    pub gap: Duration,
    /// A member kills its workers this long after it sent the last ping that was answered.
    pub fence: Duration,
    /// An agent whose main loop has not turned for this long is killed by its watchdog, and its workers with it.
    pub stall: Duration,
    /// The leader gives up on a member that has been silent this long. Its workers are dead by then.
    pub silence: Duration,
    pub renewal: Duration,
    /// The leader answers pings for this long after it renewed the lease, or after every member last backed it.
    pub authority: Duration,
    /// A member may take a lease that it has watched stay the same for this long.
    pub lease: Duration,
}

impl Timing {
    pub fn new(node_timeout: NodeTimeout) -> Self {
        let timeout = node_timeout.get();
        // This and the renewal never grow, since clients take them for signs of life.
        let ping = (timeout / 10).min(seconds(3));
        Self {
            ping,
            gap: 2 * ping,
            fence: timeout * 2 / 3,
            stall: timeout * 4 / 5,
            silence: timeout,
            renewal: (timeout / 3).min(seconds(10)),
            authority: timeout * 5 / 6,
            lease: timeout,
        }
    }

    /// The times between a leader and its members while something can take over from a silent node.
    pub fn quickened(self, is_quick: bool) -> Self {
        let (fence, stall, silence) = (seconds(7), Duration::from_millis(6_500), seconds(9));
        let quick =
            Self { ping: seconds(1), gap: seconds(3), fence, stall, silence, renewal: seconds(4), ..self };
        if is_quick { quick } else { self }
    }

    pub fn of(plan: &Plan) -> Self {
        Self::new(plan.recovery.node_timeout)
    }

    /// This long after a lease was taken, the last leader's members have fenced themselves even if that leader lives.
    pub fn handover(&self) -> Duration {
        self.authority + self.silence
    }

    /// How long a member that has lost its leader looks for another. It waits longer for a run that could take it back.
    pub fn rejoin(&self, could_return: bool) -> Duration {
        if could_return { seconds(3_600) } else { 5 * self.lease }
    }

    /// How long a leader that has found itself cut off leaves the lease to the others.
    pub fn resignation(&self) -> Duration {
        3 * self.lease
    }
}

/// A standby may take a lease that it has watched stay the same for this long.
pub const STANDBY_LEASE: Duration = seconds(7);
/// A leader's workers, on all nodes, run for at most this long after a renewal or after every standby last backed it.
pub const STANDBY_AUTHORITY: Duration = seconds(13);
/// So they are dead this long after a standby began to watch the lease.
pub const STANDBY_HANDOVER: Duration = seconds(15);
/// How long a member tries to reach a leader that has fallen silent, before it looks at the lease again.
pub const REDIAL: Duration = seconds(2);
/// Under the quick times, a leader that its members back goes on for this long after a renewal.
pub const STORE_STALL: Duration = seconds(75);
/// So its workers are dead this long after any agent began to watch the lease.
pub const STALLED_HANDOVER: Duration = seconds(84);

/// An agent that has died or hung up has killed its workers within this time.
pub const KILL: Duration = seconds(1);
/// How long a member that is cancelled or leaving, and has no leader, looks for one to tell.
pub const CANCEL_NOTIFY_TIMEOUT: Duration = seconds(5);
/// How long the end of a run is offered to a store that fails.
pub const LAST_SAVE: Duration = seconds(20);

/// How long a worker that only lost a peer waits for the root cause to show itself.
pub const ROOT_CAUSE_WAIT: Duration = seconds(5);
/// A node that has been silent this long has missed a ping, and may be what killed the workers of others.
pub const LATE: Duration = Duration::from_millis(3_500);
/// A scheduler may signal a job's workers before its agents. A worker's end waits this long for the agent's signal,
/// which explains it.
pub const SIGNAL_RACE: Duration = Duration::from_millis(500);

/// Nodes come in bunches, so a role that could start or grow waits this long for more.
pub const SETTLE: Duration = seconds(5);
/// How long nodes have to send their workers' stacks.
pub const STACKS: Duration = seconds(35);
/// After this long without a lost node, earlier losses are forgotten.
pub const LOSS_RESET_AFTER: Duration = seconds(600);
