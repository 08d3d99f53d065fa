//! The leader's side of kept training state: which step is whole, which to go on from, and when to write one out.
//!
//! A node keeps a version until the leader has said that a later one is whole, so one is always left to go on from.

mod choice;
mod commits;
mod requests;
mod restore;
mod role;
mod write;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use runyard_core::Plan;
use runyard_core::cause::Cause;
use runyard_core::event::EventKind;
use runyard_core::kept_state::{FOLDER, Kept};
use runyard_proto::control::NodeCommand;
use runyard_proto::kept_state::{Order, Report};

use self::role::RoleState;
use crate::Now;
use crate::membership::Membership;
use crate::state_cache::StateCache;
use crate::work::Effect;

/// Where a role's workers have been started, with ranks that count from the role's first.
#[derive(Debug, Clone)]
pub(super) struct Lineup {
    pub role: usize,
    pub places: Vec<(u32, Range<u32>)>,
}

impl Lineup {
    fn nodes(&self) -> impl Iterator<Item = u32> {
        self.places.iter().map(|(node, _)| *node)
    }

    fn ranks(&self) -> u32 {
        self.places.last().map_or(0, |(_, ranks)| ranks.end)
    }
}

/// The rest of the leader, and what is to be done for it.
pub(super) struct Context<'a> {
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
    fn next_id(&mut self) -> u64 {
        *self.ids += 1;
        *self.ids
    }

    fn order(&mut self, node: u32, order: Order) {
        self.effects.push(Effect::Command(node, NodeCommand::KeptState(order)));
    }

    /// Spares too, since they may have had ranks, or be mirrors.
    fn nodes_of(&self, role: usize) -> Vec<u32> {
        let nodes = self.plan.node_ranges().nth(role).map(|(_, nodes)| nodes).unwrap_or_default();
        nodes.filter(|node| self.membership.entry(*node).is_some()).collect()
    }

    fn order_all(&mut self, role: usize, order: &Order) {
        self.nodes_of(role).into_iter().for_each(|node| self.order(node, order.clone()));
    }

    fn folder_of(&self, role: usize) -> String {
        let folder =
            Path::new(&self.plan.placement.output_dir).join(FOLDER).join(&self.plan.roles[role].name);
        folder.to_string_lossy().into_owned()
    }

    /// If this is the role that stands for the run.
    fn kept(&mut self, role: usize) -> Option<&mut Kept> {
        self.cache.kept_mut().filter(|kept| kept.role == role)
    }

    fn tell(&mut self, event: EventKind) {
        self.effects.push(Effect::Event(event));
    }

    fn warn(&mut self, message: String) {
        if !self.cache.progress().warnings.contains(&message) {
            self.tell(EventKind::warning(&message));
            self.cache.warn(message);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct KeptState {
    roles: BTreeMap<usize, RoleState>,
}

impl KeptState {
    fn role(&mut self, role: usize) -> &mut RoleState {
        self.roles.entry(role).or_insert_with(|| RoleState::new(role))
    }

    pub fn on_lineup(&mut self, lineup: Lineup) {
        self.role(lineup.role).on_lineup(lineup);
    }

    pub fn on_report(&mut self, cx: &mut Context<'_>, node: u32, report: Report) {
        self.role(cx.membership.role_of(node)).on_report(cx, node, report);
    }

    pub fn on_node_lost(&mut self, role: usize, node: u32) {
        self.role(role).on_node_lost(node);
    }

    /// Has the role's newest whole version written, unless the output folder has it.
    pub fn flush(&mut self, role: usize) {
        self.role(role).flush();
    }

    pub fn is_flushing(&self) -> bool {
        self.roles.values().any(RoleState::is_flushing)
    }

    /// Why the last flush of a role has failed.
    pub fn flush_error(&self) -> Option<&str> {
        self.roles.values().find_map(|role| role.flush_error.as_deref())
    }

    pub fn advance(&mut self, cx: &mut Context<'_>) {
        self.roles.values_mut().for_each(|role| role.advance(cx));
    }
}
