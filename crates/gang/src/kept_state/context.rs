//! What each part of the leader's kept state is told of the run.

use std::ops::Range;
use std::path::Path;

use runyard_core::Plan;
use runyard_core::cause::Cause;
use runyard_core::event::EventKind;
use runyard_core::kept_state::{FOLDER, Kept};
use runyard_proto::control::NodeCommand;
use runyard_proto::kept_state::Order;

use crate::Now;
use crate::membership::Membership;
use crate::state_cache::StateCache;
use crate::work::Effect;

/// Where a role's workers have been started, with ranks that count from the role's first.
#[derive(Debug, Clone)]
pub(crate) struct Lineup {
    pub role: usize,
    pub places: Vec<(u32, Range<u32>)>,
}

impl Lineup {
    pub(super) fn nodes(&self) -> impl Iterator<Item = u32> {
        self.places.iter().map(|(node, _)| *node)
    }

    pub(super) fn ranks(&self) -> u32 {
        self.places.last().map_or(0, |(_, ranks)| ranks.end)
    }
}

/// The rest of the leader, and what is to be done for it.
pub(crate) struct Context<'a> {
    pub now: Now,
    pub plan: &'a Plan,
    pub cache: &'a mut StateCache,
    pub membership: &'a Membership,
    pub ids: &'a mut u64,
    pub effects: Vec<Effect>,
    /// Why the run must fail.
    pub failure: Option<Cause>,
}

impl Context<'_> {
    pub(super) fn next_id(&mut self) -> u64 {
        *self.ids += 1;
        *self.ids
    }

    pub(super) fn order(&mut self, node: u32, order: Order) {
        self.effects.push(Effect::Command(node, NodeCommand::KeptState(order)));
    }

    /// Spares too, since they may have had ranks, or be mirrors.
    pub(super) fn nodes_of(&self, role: usize) -> Vec<u32> {
        let nodes = self.plan.node_ranges().nth(role).map(|(_, nodes)| nodes).unwrap_or_default();
        nodes.filter(|node| self.membership.entry(*node).is_some()).collect()
    }

    pub(super) fn order_all(&mut self, role: usize, order: &Order) {
        self.nodes_of(role).into_iter().for_each(|node| self.order(node, order.clone()));
    }

    pub(super) fn folder_of(&self, role: usize) -> String {
        let folder =
            Path::new(&self.plan.placement.output_dir).join(FOLDER).join(&self.plan.roles[role].name);
        folder.to_string_lossy().into_owned()
    }

    /// If this is the role that stands for the run.
    pub(super) fn kept(&mut self, role: usize) -> Option<&mut Kept> {
        self.cache.kept_mut().filter(|kept| kept.role == role)
    }

    pub(super) fn tell(&mut self, event: EventKind) {
        self.effects.push(Effect::Event(event));
    }

    pub(super) fn warn(&mut self, message: String) {
        if !self.cache.progress().warnings.contains(&message) {
            self.tell(EventKind::warning(&message));
            self.cache.warn(message);
        }
    }
}
