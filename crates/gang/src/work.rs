//! What a leader runs on its nodes: a job's roles, or its tasks.

use std::fmt::Debug;
use std::time::Duration;

use runyard_core::cause::Cause;
use runyard_core::event::EventKind;
use runyard_core::job::Signal;
use runyard_core::state::Outcome;
use runyard_proto::control::{AgentMessage, NodeCommand};

use crate::kept_state::Lineup;
use crate::membership::Membership;
use crate::{DispatcherCommand, DispatcherEvent, Now};

use crate::state_cache::StateCache;

/// The rest of the leader, as its work sees it.
pub(super) struct WorkContext<'a> {
    pub now: Now,
    pub cache: &'a mut StateCache,
    pub membership: &'a Membership,
    /// Kept state is on its way to the output folder.
    pub is_flushing: bool,
}

#[derive(Debug)]
pub(super) enum Effect {
    Command(u32, NodeCommand),
    Event(EventKind),
    Dispatcher(DispatcherCommand),
    /// All of a role's workers are being started.
    Lineup(Lineup),
    /// This role has finished, and later ones may read its kept state.
    Flush(usize),
}

/// What only the leader can carry out.
#[derive(Debug)]
pub(super) enum LeaderAction {
    End(Outcome),
    Requeue(Cause),
    /// Nothing more can be done in what is left of the allocation.
    EndAllocation(Cause),
}

pub(super) trait Workload: Debug {
    fn advance(&mut self, cx: &mut WorkContext<'_>) -> Option<LeaderAction>;

    fn take_effects(&mut self) -> Vec<Effect>;

    fn deadline(&self) -> Option<Duration>;

    /// The run neither ends nor gives up its nodes while it has.
    fn has_workers(&self) -> bool;

    fn has_running_workers(&self) -> bool;

    fn has_workers_on(&self, node: u32) -> bool;

    fn node_of(&self, rank: u32) -> Option<u32>;

    /// A node's report about its workers.
    fn on_message(&mut self, cx: &mut WorkContext<'_>, node: u32, message: AgentMessage);

    fn on_node_joined(&mut self, cx: &mut WorkContext<'_>, node: u32);

    /// Its workers may live on until [`Self::on_node_fenced`].
    fn on_node_lost(&mut self, cx: &mut WorkContext<'_>, node: u32, cause: Cause);

    /// Nothing that a lost node's agent started is running any more.
    fn on_node_fenced(&mut self, cx: &mut WorkContext<'_>, node: u32);

    /// The backend is taking a node away, and will supply another.
    fn on_node_leaving(&mut self, cx: &mut WorkContext<'_>, node: u32, cause: Cause);

    /// Has all workers write a checkpoint and start again where they are.
    fn interrupt(&mut self, cx: &mut WorkContext<'_>, cause: Cause);

    /// Stops everything for good, as far as this leader goes.
    fn shut_down(&mut self, cx: &mut WorkContext<'_>, checkpoint: Option<Signal>);

    /// Cuts short the grace of workers that are stopping.
    fn kill_all(&mut self);

    fn take_stacks(&mut self, now: Now, request: u32);

    /// Workers will be stopped after that long.
    fn on_allocation(&mut self, _left: Duration) {}

    fn on_dispatcher(&mut self, _cx: &mut WorkContext<'_>, _news: DispatcherEvent) {}
}
