//! The diagnostic log's lines for what goes into the gang and what it decides.
//!
//! No message is logged whole: orders hold variables, and causes quote what workers have printed.

use std::fmt::Debug;

use runyard_core::cause::Cause;
use runyard_core::event::EventKind;
use runyard_proto::control::{AgentMessage, LeaderCommand, NodeCommand, Stop};
use runyard_proto::kept_state::{Order, Report};
use tracing::{debug, trace};

use crate::{Action, Input};

pub(crate) fn input(input: &Input) {
    match input {
        // The leader's line for an order, and the actions that follow, say it all.
        Input::Tick | Input::FromLeader(_) | Input::Local(_) => {}
        Input::Store(reply) => trace!(reply = %variant(reply), "the store has answered"),
        Input::Dialled(Ok(route)) => debug!(at = route.target, "reached the leader"),
        Input::Dialled(Err(error)) => debug!(error = error.message, "cannot reach the leader"),
        Input::LeaderClosed(disconnect) => debug!(?disconnect, "the connection to the leader has ended"),
        Input::FromAgent(connection, message) => report(*connection, message),
        Input::Closed(connection, disconnect) => debug!(connection, ?disconnect, "a connection has ended"),
        Input::Dispatcher(epoch, event) => trace!(epoch, event = %variant(event), "from the dispatcher"),
        Input::Cancel(urgency) => debug!(?urgency, "asked to cancel"),
        Input::Leave => debug!("the backend is taking this node away"),
        Input::Resumed => debug!("this agent was suspended"),
    }
}

fn report(connection: u64, report: &AgentMessage) {
    match report {
        AgentMessage::Ping { .. }
        | AgentMessage::Activity { .. }
        | AgentMessage::Steps(_)
        | AgentMessage::Standstills(_)
        | AgentMessage::KeptState(Report::Committed(_)) => {
            trace!(connection, "got {}", variant(report))
        }
        AgentMessage::Join(join) => {
            debug!(connection, name = join.node.name, node = join.node.number, epoch = join.epoch, "got Join")
        }
        AgentMessage::Exited { rank, failure } => {
            let failure = failure.as_ref().map(|failure| (failure.cause.kind, failure.blame));
            debug!(connection, rank, ?failure, "got Exited")
        }
        AgentMessage::Port { port, .. } => debug!(connection, ?port, "got Port"),
        AgentMessage::Cleared { ranks } => debug!(connection, ?ranks, "got Cleared"),
        AgentMessage::Checked { error, .. } => {
            debug!(connection, passed = error.is_none(), "got Checked")
        }
        AgentMessage::KeptState(report) => debug!(connection, "got {} of kept state", variant(report)),
        _ => debug!(connection, "got {}", variant(report)),
    }
}

pub(crate) fn action(action: &Action) {
    match action {
        Action::Load | Action::Save(_) => trace!("{}", variant(action)),
        Action::ToLeader(report) => trace!("sending {}", variant(report)),
        Action::ToAgent(connection, order) => match &order.command {
            LeaderCommand::Pong { .. } => trace!(connection, "ordering Pong"),
            LeaderCommand::Node(NodeCommand::Probe { .. }) => trace!(connection, "ordering Probe"),
            LeaderCommand::Node(NodeCommand::KeptState(Order::Whole { .. })) => {
                trace!(connection, "ordering Whole")
            }
            LeaderCommand::Node(NodeCommand::KeptState(order)) => {
                debug!(connection, "ordering {} of kept state", variant(order))
            }
            LeaderCommand::Node(command) => {
                debug!(connection, epoch = order.epoch, "ordering {}", variant(command))
            }
            command => debug!(connection, epoch = order.epoch, "ordering {}", variant(command)),
        },
        Action::Dial(targets, _) => debug!(?targets, "dialling the leader"),
        Action::Close(connection) => debug!(connection, "closing a connection"),
        Action::Node(NodeCommand::Start(start)) => {
            let ranks = || Vec::from_iter(start.workers.iter().map(|worker| worker.rank));
            let attempt = start.workers.first().map(|worker| worker.attempt);
            debug!(kind = ?start.kind, ranks = ?ranks(), attempt, "starting workers")
        }
        Action::Node(NodeCommand::Stop(Stop { ranks, grace, checkpoint, .. })) => {
            debug!(?ranks, ?grace, ?checkpoint, "stopping workers")
        }
        Action::Node(NodeCommand::Probe { .. }) => trace!("Probe"),
        Action::Node(NodeCommand::KeptState(order)) => trace!("{}", variant(order)),
        Action::Node(command) => debug!("{}", variant(command)),
        Action::Pause(is_paused) => debug!(is_paused, "pausing or continuing workers"),
        Action::Dispatcher(command) => debug!("telling the dispatcher {}", variant(command)),
        Action::Event(event) if event.is_count() => trace!("event {}", variant(event)),
        Action::Event(
            event @ (EventKind::Failed { cause, .. }
            | EventKind::Restarting { cause, .. }
            | EventKind::Requeued { cause }
            | EventKind::Interrupted { cause: Some(cause), .. }),
        ) => decision(&format_args!("event {}", variant(event)), cause),
        Action::Event(event) => debug!("event {}", variant(event)),
        Action::Exit { code, .. } => debug!(code, "leaving"),
        _ => debug!("{}", variant(action)),
    }
}

pub(crate) fn decision(what: &dyn std::fmt::Display, cause: &Cause) {
    debug!(cause = ?cause.kind, rank = cause.rank, node = cause.node.as_deref(), "{what}");
}

/// An enum's variant, without what it holds.
pub(crate) fn variant(value: &impl Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}
