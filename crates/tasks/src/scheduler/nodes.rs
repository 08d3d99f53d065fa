//! The leader's picture of the nodes, kept in the orders in which it searches them.
//!
//! Each has a copy of the node's own [`Admission`], fed with the same tasks and ends. So the leader knows what runs
//! without being told of any start. Where the two differ for a moment, the node's keeps it within its resources.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::protocol::ToRunner;
use crate::resources::WHOLE;
use crate::{Admission, Capacity, NodeId, ResourceRequest};

/// A queue whose tasks weigh this much takes no more.
pub(super) const FULL_QUEUE: u32 = 1 << 16;

/// One copy of a task, on a node.
#[derive(Debug, Clone, Copy)]
pub(super) struct Placed {
    /// Its part of the node's queue, until it is admitted.
    pub weight: u32,
    pub started: Duration,
    /// The memory that it was assigned.
    pub memory: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum QuarantineState {
    InUse,
    /// `is_told` once another node has shown that tasks can succeed.
    Aside {
        until: Duration,
        is_told: bool,
    },
    /// It is going or out of reach, and its tasks may still run.
    Draining,
}

#[derive(Debug)]
pub(super) struct NodeState {
    pub admission: Admission<Placed>,
    pub backlog: u32,
    pub standing: QuarantineState,
    /// Failures since its last success.
    pub strikes: u32,
    pub has_succeeded: bool,
    pub times_aside: u32,
    /// Recalls that it has yet to answer.
    pub recalls: u32,
    orders: Vec<ToRunner>,
    /// Its keys in the two indexes.
    keys: [Option<u32>; 2],
    is_changed: bool,
}

impl NodeState {
    /// The greatest part that is in use of any resource, if it could start another task.
    fn load(&self) -> Option<u32> {
        let (all, free) = (self.admission.capacity(), self.admission.room());
        if free.slots == 0 || free.cpus == 0 {
            return None;
        }
        let used = |free: f32, all: f32| if all > 0.0 { 1.0 - free / all } else { 0.0 };
        let parts = [
            used(free.cpus as f32, all.cpus as f32),
            used(free.gpus() as f32, (all.gpus * WHOLE) as f32),
            used(free.memory as f32, all.memory as f32),
            used(free.slots as f32, all.slots as f32),
        ];
        Some((parts.into_iter().fold(0.0, f32::max) * 1e4) as u32)
    }
}

#[derive(Debug, Default)]
pub(super) struct NodePool {
    nodes: Vec<Option<NodeState>>,
    /// Nodes in use that are not full, by load.
    by_load: BTreeSet<(u32, NodeId)>,
    /// Nodes in use, by the weight of their queues.
    by_backlog: BTreeSet<(u32, NodeId)>,
    /// Their keys may be out of date.
    changed: Vec<NodeId>,
    addressees: Vec<NodeId>,
    /// Each size that has ever joined.
    sizes: Vec<Capacity>,
    pub aside: BTreeSet<NodeId>,
}

impl NodePool {
    pub fn join(&mut self, node: NodeId, capacity: Capacity) {
        if !self.sizes.contains(&capacity) {
            self.sizes.push(capacity);
        }
        self.nodes.resize_with(self.nodes.len().max(node as usize + 1), || None);
        self.nodes[node as usize] = Some(NodeState {
            admission: Admission::new(capacity),
            backlog: 0,
            standing: QuarantineState::InUse,
            strikes: 0,
            has_succeeded: false,
            times_aside: 0,
            recalls: 0,
            orders: Vec::new(),
            keys: [None; 2],
            is_changed: true,
        });
        self.changed.push(node);
    }

    pub fn remove(&mut self, node: NodeId) -> Option<NodeState> {
        self.set_standing(node, QuarantineState::Draining);
        self.nodes.get_mut(node as usize)?.take()
    }

    pub fn get(&self, node: NodeId) -> Option<&NodeState> {
        self.nodes.get(node as usize)?.as_ref()
    }

    pub fn get_mut(&mut self, id: NodeId) -> Option<&mut NodeState> {
        let node = self.nodes.get_mut(id as usize)?.as_mut()?;
        if !std::mem::replace(&mut node.is_changed, true) {
            self.changed.push(id);
        }
        Some(node)
    }

    pub fn all(&self) -> impl Iterator<Item = (NodeId, &NodeState)> {
        (0..).zip(&self.nodes).filter_map(|(id, node)| Some((id, node.as_ref()?)))
    }

    pub fn in_use(&self) -> impl Iterator<Item = (NodeId, &NodeState)> {
        self.all().filter(|(_, node)| node.standing == QuarantineState::InUse)
    }

    pub fn count_in_use(&self) -> u32 {
        self.by_backlog.len() as u32
    }

    pub fn set_standing(&mut self, id: NodeId, standing: QuarantineState) {
        let Some(node) = self.get_mut(id) else { return };
        node.standing = standing;
        match standing {
            QuarantineState::Aside { .. } => self.aside.insert(id),
            _ => self.aside.remove(&id),
        };
        self.reindex();
    }

    pub fn next_release(&self) -> Option<Duration> {
        let until = |node: &NodeId| match self.get(*node)?.standing {
            QuarantineState::Aside { until, .. } => Some(until),
            _ => None,
        };
        self.aside.iter().filter_map(until).min()
    }

    pub fn could_hold(&self, need: ResourceRequest) -> bool {
        self.sizes.iter().any(|size| size.holds(need))
    }

    /// The most memory that a task with these CPUs and GPUs could have.
    pub fn most_memory(&self, need: ResourceRequest) -> u64 {
        let sizes = self.sizes.iter().filter(|size| size.holds(ResourceRequest { memory: None, ..need }));
        sizes.map(|size| size.memory).max().unwrap_or(0)
    }

    pub fn are_idle(&self) -> bool {
        self.count_in_use() > 0 && self.all().all(|(_, node)| node.admission.running().len() == 0)
    }

    /// Call before a search.
    pub fn reindex(&mut self) {
        while let Some(id) = self.changed.pop() {
            let Some(node) = &mut self.nodes[id as usize] else { continue };
            let keys = [node.load(), Some(node.backlog)];
            let keys = keys.map(|key| key.filter(|_| node.standing == QuarantineState::InUse));
            let old = std::mem::replace(&mut node.keys, keys);
            node.is_changed = false;
            for (place, index) in [&mut self.by_load, &mut self.by_backlog].into_iter().enumerate() {
                if old[place] != keys[place] {
                    old[place].inspect(|key| _ = index.remove(&(*key, id)));
                    index.extend(keys[place].map(|key| (key, id)));
                }
            }
        }
    }

    /// How many nodes are not full.
    pub fn count_open(&self) -> usize {
        self.by_load.len()
    }

    pub fn can_take_more(&self) -> bool {
        !self.by_load.is_empty() || self.by_backlog.first().is_some_and(|(backlog, _)| *backlog < FULL_QUEUE)
    }

    /// The least loaded node that would start the task now.
    pub fn with_room(&self, need: ResourceRequest, except: Option<NodeId>) -> Option<NodeId> {
        let mut nodes = self.by_load.iter().map(|(_, node)| *node).filter(|node| Some(*node) != except);
        nodes.find(|node| self.get(*node).is_some_and(|node| node.admission.would_admit(need)))
    }

    /// The node with the shortest queue among those that could take the task.
    pub fn with_queue(&self, need: ResourceRequest, except: Option<NodeId>) -> Option<NodeId> {
        let nodes = self.by_backlog.iter().take_while(|(backlog, _)| *backlog < FULL_QUEUE);
        let mut nodes = nodes.map(|(_, node)| *node).filter(|node| Some(*node) != except);
        nodes.find(|node| self.get(*node).is_some_and(|node| node.admission.capacity().holds(need)))
    }

    /// The longest queue first.
    pub fn with_backlog(&self) -> impl Iterator<Item = (NodeId, &NodeState)> {
        let nodes = self.by_backlog.iter().rev().take_while(|(backlog, _)| *backlog > 0);
        nodes.filter_map(|(_, node)| Some((*node, self.get(*node)?)))
    }

    pub fn order(&mut self, id: NodeId, order: ToRunner) {
        let Some(Some(node)) = self.nodes.get_mut(id as usize) else { return };
        if node.orders.is_empty() {
            self.addressees.push(id);
        }
        node.recalls += u32::from(matches!(order, ToRunner::Recall(_)));
        node.orders.push(order);
    }

    pub fn next_orders(&mut self) -> Option<(NodeId, Vec<ToRunner>)> {
        loop {
            let id = self.addressees.pop()?;
            if let Some(node) = self.nodes[id as usize].as_mut().filter(|node| !node.orders.is_empty()) {
                return Some((id, std::mem::take(&mut node.orders)));
            }
        }
    }
}
