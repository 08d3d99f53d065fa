//! The leader's side of kept training state: which step is whole, which to go on from, and when to write one out.
//!
//! A node keeps a version until the leader has said that a later one is whole, so one is always left to go on from.

mod choice;
mod commits;
mod context;
mod requests;
mod restore;
mod role;
mod write;

use std::collections::BTreeMap;

use runyard_proto::kept_state::Report;

pub(super) use self::context::{Context, Lineup};
use self::role::RoleState;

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
