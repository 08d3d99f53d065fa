//! Binds each worker to the CPUs that are near its GPU.

use runyard_host::gpus::Gpus;
use runyard_host::numa;
use runyard_proto::control::{AgentMessage, StartKind};

use super::hook::{Hook, Node, StartOrder};
use crate::worker::spawn::ProcessSpec;

pub(super) struct Numa;

impl Hook for Numa {
    fn prepare(&mut self, node: &Node, StartOrder { start, .. }: &StartOrder, spec: &mut ProcessSpec) {
        let (StartKind::Work, Some((binding, ranks))) = (start.kind, start.numa_binding.clone()) else {
            return;
        };
        let gpus = Gpus::discover(|name| runyard_host::variable(&[&spec.env], name));
        match numa::bind(binding, ranks.len(), &gpus) {
            Ok(cpus) => spec.cpus.extend(ranks.zip(cpus)),
            Err(reason) => {
                let message = format!("a node's workers are not bound to CPUs, because {reason}");
                node.to_leader.send(AgentMessage::Notice { message });
            }
        }
    }
}
