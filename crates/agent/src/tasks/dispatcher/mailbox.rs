//! What reaches the dispatcher's thread, and its way back to the leader.

use std::io;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::state::Outcome;
use runyard_gang::{DispatcherCommand, DispatcherEvent};
use runyard_tasks::calls::CallerRequest;
use runyard_tasks::protocol::FromRunner;
use runyard_tasks::{NodeId, StageId};
use tokio::sync::mpsc;

use super::links::{Caller, RunnerSender};
use crate::sender::QueueSender;
use crate::tasks::RunnerHello;

pub(super) enum DispatcherMessage {
    Command(DispatcherCommand),
    Called(Box<Caller>),
    Greeted(RunnerHello, RunnerSender),
    Reports(NodeId, u32, Vec<FromRunner>),
    HungUp(NodeId, u32),
    /// From an Executor's caller, on its connection of that number.
    Requests(u64, Vec<CallerRequest>),
    Listed(StageId, Result<Vec<u8>, String>),
}

pub(super) type Mailbox = mpsc::UnboundedSender<DispatcherMessage>;

/// The way to the leader that began this dispatcher, and to no later one.
#[derive(Clone)]
pub(super) struct LeaderHandle {
    pub events: QueueSender<DispatcherEvent>,
    pub epoch: u64,
}

impl LeaderHandle {
    pub fn tell(&self, event: DispatcherEvent) {
        self.events.send(event);
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.tell(DispatcherEvent::Warning(message.into()));
    }

    pub fn event(&self, event: EventKind) {
        self.tell(DispatcherEvent::Event(Box::new(event)));
    }

    pub fn finish(&self, result: io::Result<()>) {
        if let Err(error) = result {
            let cause = Cause::new(CauseKind::Start, format!("the leader cannot dispatch tasks: {error}"));
            self.tell(DispatcherEvent::End(Box::new(Outcome::Failed(cause))));
        }
        self.tell(DispatcherEvent::Closed);
    }
}
