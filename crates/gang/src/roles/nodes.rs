//! Puts roles on nodes, and goes on when a node is lost, taken away, unhealthy or back.

use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::state::Wait;
use runyard_core::units::Span;
use runyard_proto::control::NodeCommand;

use super::{Effect, LeaderAction, RestartGroup, RolePhase, Roles, WorkContext, WorkerState};
use crate::timing::SETTLE;
use crate::{budget, ranks};

/// A role has too few nodes.
#[derive(Debug)]
pub(super) struct Shortage {
    cause: Cause,
    pub until: Duration,
    /// It has used a restart, or needed none.
    is_paid: bool,
}

impl Roles {
    fn choose(&self, cx: &WorkContext<'_>, role: usize) -> Option<Vec<u32>> {
        let plan = &self.plan.roles[role];
        if cx.membership.present(role) < plan.fewest_nodes() {
            return None;
        }
        let is_usable = |node| {
            let has_devices =
                cx.membership.entry(node).is_some_and(|at| ranks::workers_on(&at.join.node, plan).is_ok());
            cx.membership.is_present(node) && has_devices
        };
        self.roles[role].pool.choose(&self.lineup(role), is_usable)
    }

    fn lineup(&self, role: usize) -> Vec<u32> {
        self.ranks.places(role).iter().map(|place| place.node).collect()
    }

    /// Ranks move between the nodes of a role, so less than a role cannot restart.
    fn scope_of(&self, role: usize) -> RestartGroup {
        if self.plan.roles[role].restart_scope == RestartScope::Job {
            RestartGroup::Job
        } else {
            RestartGroup::Role(role)
        }
    }

    /// Begins an attempt of a role that is ready for one.
    pub(super) fn line_up(&mut self, cx: &mut WorkContext<'_>, role: usize) {
        let Some(nodes) = self.choose(cx, role) else {
            let unknown = || Cause::new(CauseKind::NodeLost, "too few nodes are left");
            return self.fall_short(cx, role, self.roles[role].last_loss.clone().unwrap_or_else(unknown));
        };
        let before = self.ranks.places(role).to_vec();
        self.ranks.line_up(&self.plan, role, &nodes, cx.membership);
        self.describe_lineup(cx, role, &before);
        (self.roles[role].shortage, self.roles[role].grow_at) = (None, None);

        let roster: Vec<u64> = self.ranks.all_places().map(|place| place.join.node.agent).collect();
        let waiting = cx.cache.progress().waiting.clone();
        let still_waiting = waiting.clone().filter(|_| self.roles.iter().any(|role| role.shortage.is_some()));
        if (&roster, &still_waiting) != (&cx.cache.progress().roster, &waiting) {
            (cx.cache.progress_mut().roster, cx.cache.progress_mut().waiting) = (roster, still_waiting);
            let until = cx.now.clock + self.plan.placement.gather_timeout.0;
            self.unsaved_roster = Some((cx.cache.revision(), until));
        }

        let Some(health) = self.plan.recovery.health.clone() else { return self.pick_port(role) };
        let request_id = self.request_id();
        self.roles[role].phase = RolePhase::Checking { request_id, awaited: nodes.len() };
        for place in self.ranks.places(role) {
            let check = self.ranks.check(&self.plan, cx.cache.progress(), place, &health, request_id);
            self.effects.push(Effect::Command(place.node, NodeCommand::Start(Box::new(check))));
        }
    }

    fn describe_lineup(&mut self, cx: &WorkContext<'_>, role: usize, before: &[ranks::RankedNode]) {
        let (plan, now) = (&self.plan.roles[role], self.ranks.places(role));
        let mut notes = Vec::new();
        for old in before.iter().filter(|old| self.ranks.place(old.node).is_none()) {
            if cx.membership.is_present(old.node) && self.roles[role].pool.keeps_failing(old.node) {
                notes.push(format!("{} keeps causing failures, so it is left out", old.join.node.name));
            }
        }
        let was = if before.is_empty() { plan.working_nodes() as usize } else { before.len() };
        if now.len() != was {
            let (count, most) = (now.len(), plan.working_nodes());
            notes.push(format!("{} runs on {count} of its {most} nodes", self.called(role)));
        } else {
            let moves = before.iter().zip(now).filter(|(old, new)| old.node != new.node);
            notes.extend(moves.map(|(old, new)| {
                format!("{} takes the ranks of {}", new.join.node.name, old.join.node.name)
            }));
        }
        notes.into_iter().for_each(|note| self.tell(EventKind::note(note)));
    }

    fn called(&self, role: usize) -> String {
        if self.roles.len() == 1 { "the job".to_owned() } else { self.plan.roles[role].name.clone() }
    }

    pub fn on_checked(
        &mut self,
        cx: &mut WorkContext<'_>,
        node: u32,
        request_id: u64,
        error: Option<String>,
    ) {
        let role = cx.membership.role_of(node);
        let RolePhase::Checking { request_id: asked, awaited } = &mut self.roles[role].phase else { return };
        let Some(place) = self.ranks.place(node).filter(|_| *asked == request_id) else { return };
        *awaited -= 1;
        let is_last = *awaited == 0;
        if let Some(error) = error {
            let name = place.join.node.name.clone();
            let cause = Cause::new(CauseKind::Start, format!("the health command failed on {name}: {error}"));
            self.tell(EventKind::Failed { cause: cause.clone().on(&name), consequence: false });
            self.roles[role].last_loss = Some(cause.on(&name));
            self.roles[role].pool.unfit.insert(node);
            if !cx.cache.progress().unhealthy.contains(&name) {
                cx.cache.progress_mut().unhealthy.push(name);
            }
        }
        if !is_last {
            return;
        }
        let Some(cause) = (self.roles[role].last_loss.clone())
            .filter(|_| self.lineup(role).iter().any(|node| self.roles[role].pool.unfit.contains(node)))
        else {
            return self.pick_port(role);
        };
        self.roles[role].phase = RolePhase::Waiting;
        if self.choose(cx, role).is_some() {
            return self.tell(EventKind::Interrupted { reason: "leaving it out".into(), cause: Some(cause) });
        }
        let Some(restarting) = budget::spend(&self.plan, cx.cache, &cause, self.scope_of(role).into()) else {
            return self.fail(cause);
        };
        self.tell(restarting);
        if self.replacement.requeues() {
            self.verdict.get_or_insert(LeaderAction::Requeue(cause));
        } else {
            // There are no other nodes to be had, and these may recover.
            self.roles[role].pool.unfit.clear();
            self.roles[role].held_until = Some(cx.now.clock + SETTLE);
        }
    }

    pub fn on_node_joined(&mut self, cx: &WorkContext<'_>, node: u32) {
        let number = cx.membership.role_of(node);
        let could_grow = self.ranks.places(number).len() < self.plan.roles[number].working_nodes() as usize;
        let role = &mut self.roles[number];
        role.pool.unfit.remove(&node);
        if could_grow {
            role.grow_at.get_or_insert(cx.now.clock + SETTLE);
        }
        if matches!(role.phase, RolePhase::Active { .. }) && role.booked.is_empty() {
            self.warm_up(cx, node);
        }
    }

    /// It pays only if the same agents may start another attempt.
    pub(super) fn wants_auto_preload(&self, cx: &WorkContext<'_>) -> bool {
        let renews_in_place = self.plan.recovery.allocation_time.is_some() && !self.replacement.requeues();
        let has_restart = cx.cache.progress().has_restart(&self.plan);
        self.plan.recovery.auto_preload && (has_restart || renews_in_place || self.plan.can_spare_a_node())
    }

    /// Has a node that stands by get ready, once its role has started.
    pub(super) fn warm_up(&mut self, cx: &WorkContext<'_>, node: u32) {
        let auto_preload = self.wants_auto_preload(cx);
        let preloads = auto_preload || !self.plan.recovery.preload.is_empty();
        let stands_by = preloads && self.ranks.place(node).is_none();
        if let Some(spare) = cx.membership.join(node).filter(|_| stands_by) {
            let mut order =
                self.ranks.warm_up(&self.plan, cx.cache.progress(), cx.membership.role_of(node), spare);
            order.auto_preload = auto_preload;
            self.effects.push(Effect::Command(node, NodeCommand::Start(Box::new(order))));
        }
    }

    /// That a run can restart may show only when a worker asks for its kept state.
    pub(super) fn preload_late(&mut self, cx: &mut WorkContext<'_>) {
        if self.is_preloading || self.running == 0 || !self.wants_auto_preload(cx) {
            return;
        }
        self.is_preloading = true;
        for place in self.ranks.all_places() {
            let mut order =
                self.ranks.warm_up(&self.plan, cx.cache.progress(), place.role, place.join.clone());
            order.auto_preload = true;
            self.effects.push(Effect::Command(place.node, NodeCommand::Start(Box::new(order))));
        }
    }

    /// Its ranks stay busy until it is fenced.
    pub fn on_node_lost(&mut self, cx: &mut WorkContext<'_>, node: u32, cause: Cause) {
        let role = cx.membership.role_of(node);
        let ranks = self.ranks.on_node(node);
        let had_workers = ranks.clone().any(|rank| self.is_live(rank));
        for rank in ranks.clone().filter(|rank| self.is_live(*rank)).collect::<Vec<_>>() {
            self.set(rank, WorkerState::Stopping);
        }
        self.roles[role].last_loss = Some(cause.clone());
        if ranks.is_empty()
            || self.ending
            || matches!(self.roles[role].phase, RolePhase::Finished | RolePhase::Waiting)
        {
            // Nothing that runs needs it. If the next attempt does, the loss is paid for then.
            return self.tell(EventKind::warning(cause.message));
        }
        let scope = self.scope_of(role);
        self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
        self.roles[role].pool.blame(node, &cause);
        self.stop_scope(cx, scope, self.plan.grace.0, None);
        self.dismiss_stopped(true);
        if had_workers {
            self.note_death(cx, scope, ranks.start, &cause);
        }
        let pause = self.crash_loops.entry(scope).or_default().pause();
        if self.choose(cx, role).is_some() && budget::is_free_loss(cx.now, &self.plan, cx.cache) {
            self.tell(EventKind::Interrupted { reason: "going on without it".into(), cause: Some(cause) });
        } else {
            self.fall_short(cx, role, cause);
        }
        if self.verdict.is_none() {
            self.hold(cx, scope, pause);
        }
    }

    /// The backend is taking a node away, and will supply another.
    pub fn on_node_leaving(&mut self, cx: &mut WorkContext<'_>, node: u32, cause: Cause) {
        let role = cx.membership.role_of(node);
        self.roles[role].last_loss = Some(cause.clone());
        let phase = self.roles[role].phase;
        if self.ending || (phase == RolePhase::Finished && self.roles[role].runs_once) {
            return;
        }
        if self.ranks.place(node).is_some() && !matches!(phase, RolePhase::Finished | RolePhase::Waiting) {
            self.interrupt_scope(cx, self.scope_of(role), Some(cause.clone()), "");
        } else {
            self.tell(EventKind::note(cause.message.clone()));
        }
        if phase != RolePhase::Finished
            && self.roles[role].shortage.is_none()
            && self.choose(cx, role).is_none()
        {
            self.await_nodes(cx, role, cause);
        }
    }

    pub(super) fn interrupt_scope(
        &mut self,
        cx: &mut WorkContext<'_>,
        scope: RestartGroup,
        cause: Option<Cause>,
        preface: &str,
    ) {
        self.tell(EventKind::Interrupted {
            reason: format!("{preface}{}", self.plan.checkpoint_notice()),
            cause,
        });
        self.stop_scope(cx, scope, self.plan.grace.0, Some(self.plan.recovery.signal));
        self.dismiss_stopped(false);
    }

    /// Uses a restart in order to wait for nodes, unless the role is waiting already.
    fn fall_short(&mut self, cx: &mut WorkContext<'_>, role: usize, cause: Cause) {
        if self.roles[role].shortage.is_some() {
            return;
        }
        if cause.kind != CauseKind::Preempted {
            match budget::spend(&self.plan, cx.cache, &cause, self.scope_of(role).into()) {
                Some(restarting) => self.tell(restarting),
                // More nodes were given up early than there are spares, and the cut may yet heal.
                None if cx.now.clock < cx.membership.expected_back_by => {
                    self.roles[role].shortage =
                        Some(Shortage { cause, until: cx.membership.expected_back_by, is_paid: false });
                    return;
                }
                None => return self.fail(cause),
            }
        }
        self.await_nodes(cx, role, cause);
    }

    fn await_nodes(&mut self, cx: &mut WorkContext<'_>, role: usize, cause: Cause) {
        cx.cache.progress_mut().waiting.get_or_insert_with(|| Wait::new(cause.clone()));
        let until = cx.now.clock + self.replacement.rejoin_timeout(&self.plan);
        self.roles[role].shortage = Some(Shortage { cause, until, is_paid: true });
    }

    pub(super) fn poll_nodes(&mut self, cx: &mut WorkContext<'_>) {
        let now = cx.now.clock;
        for role in 0..self.roles.len() {
            if self.roles[role].grow_at.take_if(|at| now >= *at).is_some() {
                self.grow(cx, role);
            }
            let Some(Shortage { mut cause, is_paid, .. }) =
                self.roles[role].shortage.take_if(|short| now >= short.until)
            else {
                continue;
            };
            if self.choose(cx, role).is_some() {
                // It has its nodes, and is only waiting for workers to stop.
                continue;
            }
            if !is_paid {
                self.fail(cause);
            } else if self.replacement.requeues() {
                self.verdict.get_or_insert(LeaderAction::Requeue(cause));
            } else {
                cause.message += &format!(
                    "; no node took its place within {}",
                    Span(self.replacement.rejoin_timeout(&self.plan))
                );
                self.fail(cause);
            }
        }
    }

    fn grow(&mut self, cx: &mut WorkContext<'_>, role: usize) {
        // A role that is not yet active looks again once it is. One whose workers have begun to finish is left alone.
        match self.roles[role].phase {
            RolePhase::Checking { .. } | RolePhase::Picking { .. } => {
                self.roles[role].grow_at = Some(cx.now.clock + SETTLE)
            }
            RolePhase::Active { .. }
                if self.roles[role].unfinished == self.ranks.of_role(role).len() as u32 =>
            {
                let size = self.choose(cx, role).map_or(0, |nodes| nodes.len());
                if size > self.ranks.places(role).len() && self.failures.is_empty() {
                    let preface = format!("{} can grow to {size} nodes; ", self.called(role));
                    self.interrupt_scope(cx, self.scope_of(role), None, &preface);
                }
            }
            _ => {}
        }
    }
}
