//! Restarts a training that keeps its state when all of its ranks stand still. That costs it only a step.

use std::collections::BTreeMap;
use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::stacks::{self, Stack};
use runyard_core::units::Span;
use runyard_proto::kept_state::Standstill;

use super::hangs::Purpose;
use super::{RestartGroup, Roles, WorkContext, WorkerState};

/// Agents repeat a standstill several times in this.
const FRESH: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Standstills {
    /// By rank, each with when it was last reported.
    workers: BTreeMap<u32, (Duration, Standstill)>,
    /// Taking stacks disturbs workers, so after they have shown work it is not done again before then.
    next_look: Duration,
}

impl Roles {
    pub(super) fn on_standstills(&mut self, cx: &mut WorkContext<'_>, workers: Vec<Standstill>) {
        let Some(role) =
            workers.first().filter(|it| it.rank < self.ranks.room()).map(|it| self.ranks.role_of(it.rank))
        else {
            return;
        };
        if workers.iter().any(|worker| worker.is_over) {
            let survived =
                self.standstill(cx, role).filter(|all| all.iter().all(|it| !it.uses_cpu && !it.is_stopped));
            let pause = survived.and_then(|all| all.iter().map(|it| it.quiet_for).min()).unwrap_or_default();
            cx.cache
                .kept_mut()
                .into_iter()
                .for_each(|kept| kept.longest_pause = kept.longest_pause.max(pause));
        }
        self.standstills
            .workers
            .extend(workers.into_iter().map(|worker| (worker.rank, (cx.now.clock, worker))));
        let is_looking = self.stack_collections.iter().any(|it| !matches!(it.purpose, Purpose::Request(_)));
        if !is_looking
            && cx.now.clock >= self.standstills.next_look
            && let Some((_, quiet_for)) = self.deadlock(cx, role)
        {
            self.standstills.next_look = cx.now.clock + quiet_for / 2;
            self.collect_stacks(cx.now, Purpose::Deadlock(role));
        }
    }

    /// Of each of the role's running workers, if all stand still.
    fn standstill(&self, cx: &WorkContext<'_>, role: usize) -> Option<Vec<Standstill>> {
        let running =
            self.ranks.of_role(role).filter(|rank| self.workers[*rank as usize] == WorkerState::Running);
        let current = |rank: u32| {
            let (time, worker) = self.standstills.workers.get(&rank)?;
            let is_current = cx.cache.progress().starts[rank as usize] == worker.attempt + 1;
            let is_debugged = self.steps.workers.get(&rank).is_some_and(|it| it.pause.is_debugged);
            (is_current && !is_debugged && !worker.is_over && cx.now.clock < *time + FRESH).then_some(*worker)
        };
        running
            .map(current)
            .collect::<Option<Vec<_>>>()
            .filter(|all| all.iter().any(|it| it.is_in_loop || it.is_stopped))
    }

    /// The step after which the role has stood still for too long, and that time, if it may be restarted for it.
    fn deadlock(&self, cx: &WorkContext<'_>, role: usize) -> Option<(u64, Duration)> {
        let (progress, recovery) = (cx.cache.progress(), &self.plan.recovery);
        let may_restart = progress.has_restart(&self.plan)
            && !recovery.ignores_hangs
            && recovery.hang_timeout.is_none()
            && !recovery.final_statuses.contains(&exit::TIME_LIMIT)
            && !self.ending
            && self.failures.is_empty();
        let is_suspended = |all: &Vec<Standstill>| all.len() > 1 && all.iter().all(|it| it.is_stopped);
        let all = self.standstill(cx, role).filter(|all| may_restart && !is_suspended(all))?;
        let (step, quiet_for) =
            (all.iter().map(|it| it.step).min()?, all.iter().map(|it| it.quiet_for).min()?);
        let is_sure = all.iter().any(|it| it.is_stopped);
        (quiet_for >= progress.kept.as_ref()?.patience(step) || is_sure).then_some((step, quiet_for))
    }

    /// A rank that waits in a collective may spin, so its stack decides.
    pub(super) fn on_deadlock(&mut self, cx: &mut WorkContext<'_>, role: usize, groups: Vec<Stack>) {
        let (Some((step, quiet_for)), Some(all)) = (self.deadlock(cx, role), self.standstill(cx, role))
        else {
            return;
        };
        let waits = |rank| groups.iter().any(|group| group.ranks.contains(&rank) && group.is_in_collective());
        let is_spinning = all.iter().any(|worker| worker.uses_cpu);
        // A long backward pass looks like a wait for its peers, but only while all of them are in it too.
        let is_stuck = all.iter().any(|worker| !worker.uses_cpu)
            || groups.iter().all(|group| group.collective.as_ref().is_some_and(|it| !it.is_finished));
        if is_spinning && (!is_stuck || all.iter().any(|worker| worker.uses_cpu && !waits(worker.rank))) {
            return;
        }
        let quiet_for = Span(Duration::from_secs(quiet_for.as_secs()));
        let message =
            format!("no step for {quiet_for}, and no rank is working; {}", stacks::summary(&groups));
        let mut cause = Cause::new(CauseKind::Hang, message);
        let odd = stacks::odd_one(&groups).map(|odd| odd.ranks[0]);
        if let Some(rank) = odd.filter(|rank| all.iter().any(|worker| worker.rank == *rank)) {
            self.attribute(cx, rank, &mut cause);
        }
        self.tell(EventKind::Stacks { groups, quiet_for: Some(quiet_for), request: None });
        self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
        // It is no failure that counts towards ending the run.
        let progress = cx.cache.progress_mut();
        progress.kept.iter_mut().for_each(|kept| kept.note_deadlock(step));
        progress.restarts += 1;
        let (restart, of) = (progress.restarts, self.plan.restarts);
        self.tell(EventKind::Restarting { cause, scope: RestartScope::Job, restart, of });
        self.stop_scope(cx, RestartGroup::Job, Duration::ZERO, None);
        self.standstills = Standstills::default();
    }
}
