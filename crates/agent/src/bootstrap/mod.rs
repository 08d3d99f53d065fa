//! Some frameworks need more than variables: every worker's port, a tracker, or mpirun's daemons.
//!
//! Such a worker starts as `runyard meet`. The first leaves a server in the background, on the master port. Each learns
//! its variables there, and then becomes the user's program. So it keeps its own logs, stacks, signals and exit status,
//! and the gang's state machine knows nothing of any framework.

mod client;
pub(crate) mod context;
mod daemon_launcher;
mod gathering;
mod link;
mod log;
mod mpi;
mod server;
mod shims;
mod tracker;

pub use self::client::join;
pub use self::shims::{act_as_rank, launch_daemon};
