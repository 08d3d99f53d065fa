//! Finds the cause among failed workers, and restarts its scope.

use std::collections::HashSet;
use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::units::Span;
use runyard_proto::control::{Blame, Failure, NodeCommand};

use super::{RestartGroup, RolePhase, RoleProgress, Roles, WorkContext, WorkerState};
use crate::crash_loop::CrashLoop;
use crate::timing::{LATE, ROOT_CAUSE_WAIT, SIGNAL_RACE};
use crate::{Now, budget};

/// Clashes in a row that use no restart. More than that is not chance.
const FREE_CLASHES: u32 = 5;
/// How often a judgement that waits for a late node looks again.
const RECHECK: Duration = Duration::from_secs(1);

impl Roles {
    pub fn on_exit(&mut self, cx: &mut WorkContext<'_>, rank: u32, failure: Option<Box<Failure>>) {
        if self.workers.get(rank as usize) != Some(&WorkerState::Running) {
            return;
        }
        self.set(rank, WorkerState::Exited);
        let Some(mut failure) = failure else { return self.on_success(cx, self.ranks.role_of(rank)) };
        self.attribute(cx, rank, &mut failure.cause);
        if !self.has_root_cause {
            self.has_root_cause = failure.blame != Blame::Peer;
            self.judge_at = if !self.has_root_cause {
                self.judge_at.or(Some(cx.now.clock + ROOT_CAUSE_WAIT))
            } else if self.replacement.signals_workers() || failure.cause.signal.as_deref() == Some("SIGTERM")
            {
                Some(cx.now.clock + SIGNAL_RACE)
            } else {
                Some(cx.now.clock)
            };
        }
        self.failures.push((rank, *failure));
    }

    pub(super) fn attribute(&self, cx: &WorkContext<'_>, rank: u32, cause: &mut Cause) {
        let place = self.ranks.place_of(rank);
        cause.rank = Some(rank);
        cause.role = Some(self.plan.roles[place.role].name.clone());
        cause.node = Some(place.join.node.name.clone());
        cause.attempt = Some(cx.cache.progress().starts[rank as usize] - 1);
    }

    /// Drops the failures of workers that are being stopped for another reason, which is what they died of.
    pub(super) fn dismiss_stopped(&mut self, are_worth_telling: bool) {
        let (kept, stopped): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.failures).into_iter().partition(|(rank, _)| self.is_live(*rank));
        self.has_root_cause = kept.iter().any(|(_, failure)| failure.blame != Blame::Peer);
        self.judge_at = self.judge_at.filter(|_| !kept.is_empty());
        self.roll_call.take_if(|_| kept.is_empty());
        self.failures = kept;
        for (_, failure) in stopped.into_iter().filter(|_| are_worth_telling) {
            self.note_consequence(failure.cause);
        }
    }

    /// Restarts what the failures in hand call for, or ends the run.
    pub(super) fn judge(&mut self, cx: &mut WorkContext<'_>) {
        let nobody_left_to_blame = self.running == 0
            && !self.has_root_cause
            && self.roles.iter().all(|role| role.finish_at.is_none());
        if !self.judge_at.is_some_and(|at| cx.now.clock >= at || nobody_left_to_blame) {
            return;
        }
        if self.may_hear_of_a_better_cause(cx) {
            self.judge_at = Some(cx.now.clock + RECHECK);
            return;
        }
        (self.judge_at, self.has_root_cause, self.roll_call) = (None, false, None);
        let mut failures = std::mem::take(&mut self.failures);
        failures.sort_by_key(|(_, failure)| failure.blame == Blame::Peer);
        let Some((_, first)) = failures.first().cloned() else { return };
        if let Some(message) = self.suspects(&failures).filter(|_| first.blame == Blame::Peer) {
            self.tell(EventKind::warning(message));
        }
        let mut is_fatal = false;
        for (position, (rank, Failure { cause, blame })) in failures.into_iter().enumerate() {
            let role = self.ranks.role_of(rank);
            let is_covered = self.workers[rank as usize] != WorkerState::Exited;
            if !is_covered && blame == Blame::PortClash && self.retry_clash(cx, role) {
                continue;
            }
            if position == 0 {
                self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
            } else {
                self.note_consequence(cause.clone());
            }
            if is_covered || is_fatal {
                continue;
            }
            if blame == Blame::Itself {
                self.roles[role].pool.blame(self.ranks.place_of(rank).node, &cause);
            }
            let scope = match self.plan.roles[role].restart_scope {
                RestartScope::Job => RestartGroup::Job,
                RestartScope::Role => RestartGroup::Role(role),
                RestartScope::Worker => RestartGroup::Worker(rank),
            };
            is_fatal = self.is_final(cx, &cause) || !self.restart(cx, scope, rank, &cause, self.plan.grace.0);
        }
        if is_fatal {
            self.fail(first.cause);
        }
    }

    /// A cut-off node is given up long after its peers have died of it, and may hold the root cause.
    fn may_hear_of_a_better_cause(&mut self, cx: &WorkContext<'_>) -> bool {
        if !self.has_root_cause && self.roll_call.is_none() {
            let request_id = self.request_id();
            self.roll_call =
                Some((request_id, self.ask_working_nodes(&NodeCommand::Probe { request_id }, true)));
        }
        let unheard = self.roll_call.iter().flat_map(|(_, nodes)| nodes).copied();
        cx.membership
            .silent(cx.now.clock, LATE)
            .chain(unheard)
            .any(|node| self.running_on(node).next().is_some())
    }

    /// All that this node had to report when it was asked has now arrived.
    pub(super) fn on_roll_call(&mut self, now: Now, node: u32, request_id: u64) {
        if let Some((_, unheard)) = self.roll_call.as_mut().filter(|(asked, _)| *asked == request_id)
            && unheard.remove(&node)
            && unheard.is_empty()
        {
            self.judge_at = Some(now.clock);
        }
    }

    pub(super) fn is_final(&mut self, cx: &mut WorkContext<'_>, cause: &Cause) -> bool {
        let is_listed = self.plan.recovery.final_statuses.contains(&cause.exit_code);
        if is_listed && cx.cache.progress().has_restart(&self.plan) {
            cx.cache
                .warn(format!("status {} is final for this job, so it was not restarted", cause.exit_code));
        }
        // What could not be started will not start the next time either, nor will the rest of stdin come.
        is_listed || matches!(cause.kind, CauseKind::Start | CauseKind::Stdin)
    }

    /// Uses a restart on `scope`, whose `rank` has failed. Returns false if none is left.
    pub(super) fn restart(
        &mut self,
        cx: &mut WorkContext<'_>,
        scope: RestartGroup,
        rank: u32,
        cause: &Cause,
        grace: Duration,
    ) -> bool {
        let crash_loop = self.note_death(cx, scope, rank, cause);
        let (pause, alike, warning) = (crash_loop.pause(), crash_loop.alike, crash_loop.warning());
        let Some(restarting) = budget::spend(&self.plan, cx.cache, cause, scope.into()) else {
            if alike >= 2 {
                cx.cache.warn(warning);
            }
            return false;
        };
        self.tell(restarting);
        if alike == 2 {
            self.tell(EventKind::warning(warning));
        }
        self.roles[self.ranks.role_of(rank)].clashes = 0;
        self.stop_scope(cx, scope, grace, None);
        self.hold(cx, scope, pause);
        true
    }

    /// An attempt of a kept training that has got further than the last has not died young.
    pub(super) fn note_death(
        &mut self,
        cx: &WorkContext<'_>,
        scope: RestartGroup,
        rank: u32,
        cause: &Cause,
    ) -> &CrashLoop {
        let kept_step =
            cx.cache.progress().kept.as_ref().map(|kept| kept.reached.max(kept.step.unwrap_or(0)));
        let crash_loop = self.crash_loops.entry(scope).or_default();
        if kept_step > std::mem::replace(&mut self.kept_at_last_death, kept_step) {
            *crash_loop = CrashLoop::default();
        }
        crash_loop.note(cx.now.clock - self.launched[rank as usize], cause);
        crash_loop
    }

    pub(super) fn hold(&mut self, cx: &WorkContext<'_>, scope: RestartGroup, pause: Duration) {
        if pause.is_zero() {
            return;
        }
        self.tell(EventKind::note(format!("attempts keep dying young, so the next waits {}", Span(pause))));
        let roles = match scope {
            RestartGroup::Job => &mut self.roles[..],
            RestartGroup::Role(role) => &mut self.roles[role..=role],
            RestartGroup::Worker(rank) => std::slice::from_mut(&mut self.roles[self.ranks.role_of(rank)]),
        };
        // The first hold stands, or workers that fail in turn would keep each other waiting.
        roles.iter_mut().for_each(|role| _ = role.held_until.get_or_insert(cx.now.clock + pause));
    }

    /// Where to look when all that failed had only lost a connection.
    fn suspects(&self, failures: &[(u32, Failure)]) -> Option<String> {
        let (victim, failed) =
            (failures.first()?.0, failures.iter().map(|(rank, _)| *rank).collect::<HashSet<_>>());
        let peer = |state| {
            self.ranks
                .of_role(self.ranks.role_of(victim))
                .find(|rank| self.workers[*rank as usize] == state && !failed.contains(rank))
        };
        let suspect =
            peer(WorkerState::Exited).map(|rank| format!("rank {rank} had exited with status 0 before it"));
        let suspect = suspect.or_else(|| {
            peer(WorkerState::Running).map(|rank| format!("rank {rank}, which has not exited, may be stuck"))
        })?;
        Some(format!("rank {victim} only lost a connection; {suspect}"))
    }

    fn note_consequence(&mut self, mut cause: Cause) {
        cause.stderr.clear();
        self.tell(EventKind::Failed { cause, consequence: true });
    }

    fn retry_clash(&mut self, cx: &mut WorkContext<'_>, role: usize) -> bool {
        let RoleProgress { phase: RolePhase::Active { port }, clashes: ..FREE_CLASHES, .. } =
            self.roles[role]
        else {
            return false;
        };
        self.roles[role].clashes += 1;
        self.tell(EventKind::PortClash { role: self.plan.roles[role].name.clone(), port });
        self.stop_scope(cx, RestartGroup::Role(role), self.plan.grace.0, None);
        true
    }
}
