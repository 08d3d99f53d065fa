//! Restarts a training that keeps its state when all of its ranks stand still. That costs it only a step.

use std::collections::BTreeMap;
use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::kept_state::deadlock_time;
use runyard_core::stacks::{self, Condition, Stack};
use runyard_core::units::Span;
use runyard_proto::kept_state::Standstill;

use super::stack_collection::Purpose;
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
            let (all, is_all) = self.standstill(cx, role);
            let was_idle = is_all && all.iter().all(|it| !it.uses_cpu && !it.is_stopped);
            let pause = all.iter().map(|it| it.quiet_for).min().filter(|_| was_idle).unwrap_or_default();
            cx.cache
                .kept_mut()
                .into_iter()
                .for_each(|kept| kept.longest_pause = kept.longest_pause.max(pause));
        }
        self.standstills
            .workers
            .extend(workers.into_iter().map(|worker| (worker.rank, (cx.now.clock, worker))));
        if !self.is_looking()
            && cx.now.clock >= self.standstills.next_look
            && let Some((_, quiet_for)) = self.deadlock(cx, role)
        {
            self.standstills.next_look = cx.now.clock + quiet_for / 2;
            self.collect_stacks(cx.now, Purpose::Deadlock(role));
        }
    }

    /// Those of the role's running workers that stand still, and whether that is all of them.
    fn standstill(&self, cx: &WorkContext<'_>, role: usize) -> (Vec<Standstill>, bool) {
        let running =
            self.ranks.of_role(role).filter(|rank| self.workers[*rank as usize] == WorkerState::Running);
        let current = |rank: u32| {
            let (time, worker) = self.standstills.workers.get(&rank)?;
            let is_current = cx.cache.progress().starts[rank as usize] == worker.attempt + 1;
            let is_debugged = self.steps.workers.get(&rank).is_some_and(|it| it.pause.is_debugged);
            (is_current && !is_debugged && !worker.is_over && cx.now.clock < *time + FRESH).then_some(*worker)
        };
        let still = Vec::from_iter(running.clone().filter_map(current));
        let is_all = still.len() == running.count();
        (still, is_all)
    }

    /// The workers that stand still and for how long, if the role may be restarted for that.
    fn deadlock(&self, cx: &WorkContext<'_>, role: usize) -> Option<(Vec<Standstill>, Duration)> {
        let (progress, recovery) = (cx.cache.progress(), &self.plan.recovery);
        let may_restart = progress.has_restart(&self.plan)
            && !recovery.ignores_hangs
            && recovery.hang_timeout.is_none()
            && !recovery.final_statuses.contains(&exit::TIME_LIMIT)
            && !self.ending
            && self.failures.is_empty();
        let (kept, (still, is_all)) =
            (progress.kept.as_ref().filter(|_| may_restart)?, self.standstill(cx, role));
        let (step, quiet_for) =
            (still.iter().map(|it| it.step).min()?, still.iter().map(|it| it.quiet_for).min()?);
        let is_due = match still.iter().filter(|it| it.is_stopped).count() {
            0 => is_all && still.iter().any(|it| it.is_in_loop) && quiet_for >= kept.timeout(step),
            // A whole job that is stopped has been suspended on purpose.
            stopped if is_all && stopped == still.len() => {
                stopped == 1 && quiet_for >= deadlock_time(kept.step_seconds)
            }
            _ => true,
        };
        is_due.then_some((still, quiet_for))
    }

    pub(super) fn on_deadlock(&mut self, cx: &mut WorkContext<'_>, role: usize, groups: Vec<Stack>) {
        let Some((all, quiet_for)) = self.deadlock(cx, role) else { return };
        let quiet_for = Span(Duration::from_millis(quiet_for.as_millis() as u64 / 100 * 100));
        let is_stopped = all.iter().any(|worker| worker.is_stopped);
        let stopped = Vec::from_iter(groups.iter().map(|group| group.condition == Condition::Stopped));
        let message = match is_stopped {
            true if !stopped.contains(&true) || (!stopped.contains(&false) && self.running > 1) => return,
            true => stacks::summary(&groups),
            false if is_working(&all, &groups) => return,
            false => format!("no step for {quiet_for}, and no rank is working; {}", stacks::summary(&groups)),
        };
        let mut cause = Cause::new(CauseKind::Hang, message);
        let odd = stacks::odd_one(&groups).map(|odd| odd.ranks[0]);
        if let Some(rank) = odd.filter(|rank| all.iter().any(|worker| worker.rank == *rank)) {
            self.attribute(cx, rank, &mut cause);
        }
        self.tell(EventKind::Stacks { groups, quiet_for: Some(quiet_for), request: None });
        self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
        // It is no failure that counts towards ending the run.
        let progress = cx.cache.progress_mut();
        let step = all.iter().map(|worker| worker.step).min().filter(|_| !is_stopped);
        progress.kept.iter_mut().zip(step).for_each(|(kept, step)| kept.note_deadlock(step));
        progress.restarts += 1;
        let (restart, of) = (progress.restarts, self.plan.restarts);
        self.tell(EventKind::Restarting { cause, scope: RestartScope::Job, restart, of });
        self.stop_scope(cx, RestartGroup::Job, Duration::ZERO, None);
        self.standstills = Standstills::default();
    }
}

/// A rank that waits in a collective may spin, so its stack decides.
fn is_working(all: &[Standstill], groups: &[Stack]) -> bool {
    let waits = |rank| groups.iter().any(|group| group.ranks.contains(&rank) && group.is_in_collective());
    // A long backward pass looks like a wait for peers too, so if all spin, it takes the flight recorder's word.
    let is_stuck = all.iter().any(|worker| !worker.uses_cpu)
        || groups.iter().all(|group| group.collective.as_ref().is_some_and(|it| !it.is_finished));
    !is_stuck || all.iter().any(|worker| worker.uses_cpu && !waits(worker.rank))
}
