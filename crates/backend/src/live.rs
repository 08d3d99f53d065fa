//! How the client reaches a run that is going.

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use runyard_core::state::State;

use crate::{Launched, Result};

pub type Wake = Arc<dyn Fn() + Send + Sync>;
/// Does its work until it is dropped.
pub type Watch = Box<dyn Send>;

/// With the defaults, the client polls, and connects to nodes directly.
pub trait Live {
    /// Without a shared folder: the run's state as its agents have it now. It writes nothing.
    fn read_state(&self, _run: &Launched) -> Result<Option<State>> {
        Ok(None)
    }

    /// Has the leader take its workers' stacks, and returns the number of that request. The leader finds it in the store
    /// within ten seconds, or at once if the agents are sent SIGURG.
    fn ask_for_stacks(&self, run: &Launched) -> Result<u32> {
        run.note_request_for_stacks()
    }

    /// Calls `wake` when the nodes may have changed, until the result is dropped. Without a shared folder, it
    /// keeps the record's logs and state up to date meanwhile.
    fn watch(&self, _run: &Launched, _wake: Wake) -> Result<Option<Watch>> {
        Ok(None)
    }

    /// A connection to a port of one node, where the client may have no route to it. With None, it connects directly.
    fn tunnel(&self, _run: &Launched, _node: u32, _port: u16) -> Result<Option<UnixStream>> {
        Ok(None)
    }

    /// A slower way to one of an agent's addresses, for a client that has found no route to any.
    fn detour(&self, _run: &Launched, _addresses: &[SocketAddr]) -> Result<Option<UnixStream>> {
        Ok(None)
    }
}

pub(crate) struct RecordOnly;

impl Live for RecordOnly {}

/// What may be done while looking at a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    /// Nothing changes, on disk or on the cluster.
    Read,
    /// The record and the cluster are brought in line with each other.
    Reconcile,
}
