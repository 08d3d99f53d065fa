//! Offers workers the node's hub of the bus.

use runyard_bus::Service;
use runyard_proto::control::{AgentMessage, NodeCommand};

use super::hook::{Hook, Node, StartOrder};
use crate::worker::spawn::ProcessSpec;

/// Without the service, only a worker that asks for the bus fails.
pub(super) struct Bus(Option<Service>);

impl Bus {
    pub fn offer(Node { spawner, to_leader, .. }: &Node) -> Self {
        let to_leader = to_leader.clone();
        let register = move |endpoint| to_leader.send(AgentMessage::Bus { endpoint });
        Self(spawner.scratch.as_deref().and_then(|scratch| {
            Service::offer(scratch, spawner.secret.clone(), register)
                .inspect_err(|error| tracing::debug!(%error, "cannot offer the bus"))
                .ok()
        }))
    }
}

impl Hook for Bus {
    fn prepare(&mut self, node: &Node, order: &StartOrder, spec: &mut ProcessSpec) {
        // Tasks have no bus, and must not inherit that of a worker that submitted them.
        let scratch = node.spawner.scratch.as_deref().filter(|_| order.start.runner_config.is_none());
        let socket = scratch.map(runyard_bus::socket_in).unwrap_or_default();
        spec.env.insert(runyard_bus::VARIABLE.into(), socket.to_string_lossy().into_owned());
    }

    fn on_command(&mut self, _: &Node, command: &NodeCommand) {
        if let (Some(service), NodeCommand::Directory(directory, address)) = (&self.0, command) {
            service.update((**directory).clone(), *address);
        }
    }
}
