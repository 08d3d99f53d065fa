//! With no time-out to go by: reports a training that has stalled, and restarts one that is proven to hang.

use std::time::Duration;

use runyard_core::cause::exit;
use runyard_core::event::EventKind;
use runyard_core::stacks::{self, Stack};
use runyard_core::steps::Stall;
use runyard_proto::control::WorkerSteps;

use super::stack_collection::Purpose;
use super::{Roles, WorkContext};
use crate::watch::Hang;

impl Roles {
    pub(super) fn find_stall(&mut self, cx: &mut WorkContext<'_>) {
        let is_reported = cx.cache.progress().steps.as_ref().is_some_and(|steps| steps.stall.is_some());
        if is_reported && !self.is_stalled() {
            cx.cache.progress_mut().steps.iter_mut().for_each(|steps| steps.stall = None);
            let is_going_on =
                |it: &WorkerSteps| !it.pause.is_stalled && (!it.pause.is_over || it.mark.best().is_none());
            if self.steps.workers.values().any(|it| self.is_running(it.mark.rank) && is_going_on(it)) {
                self.tell(EventKind::Recovered);
            }
        }
        if self.is_looking() || self.plan.recovery.ignores_hangs || !self.failures.is_empty() {
            return;
        }
        let Some(quiet_for) = self.training().map(|worker| worker.quiet_for).min() else { return };
        if self.stopped_rank(cx).is_some() {
            let hang =
                Hang { quiet_for, symptom: "the others are waiting for a rank that is stopped".to_owned() };
            self.collect_stacks(cx.now, Purpose::Stopped(hang));
        } else if self.is_stalled() && !is_reported {
            self.mark_steps(cx);
            self.collect_stacks(cx.now, Purpose::Stall(quiet_for));
        }
    }

    fn is_stalled(&self) -> bool {
        // Before its first step a worker is heard of only if it is idle, and it may be waiting for one that is not.
        let is_service = |rank: &u32| self.plan.roles[self.ranks.role_of(*rank)].service;
        let running = (0..self.ranks.room()).filter(|rank| self.is_running(*rank) && !is_service(rank));
        self.training().next().is_some()
            && self.training().all(|worker| worker.pause.is_stalled && !worker.pause.is_debugged)
            && (self.training().any(|worker| worker.mark.best().is_some())
                || (self.training().any(|worker| worker.pause.is_to_train)
                    && self.training().count() == running.count()))
    }

    /// The one rank that is stopped while the rest of its role waits, if a restart can get past it.
    fn stopped_rank(&self, cx: &WorkContext<'_>) -> Option<u32> {
        let has_restart = cx.cache.progress().has_restart(&self.plan)
            && !self.plan.recovery.final_statuses.contains(&exit::TIME_LIMIT);
        let rank = self.training().find(|worker| has_restart && worker.pause.is_stopped)?.mark.rank;
        let ranks = self.ranks.of_role(self.ranks.role_of(rank));
        let waiting = self.training().filter(|worker| {
            let pause = worker.pause;
            ranks.contains(&worker.mark.rank) && pause.is_waiting && !pause.is_stopped && !pause.is_debugged
        });
        (ranks.len() > 1 && waiting.count() == ranks.len() - 1).then_some(rank)
    }

    /// A peer that is idle may be waiting for something else, so its stack must show a collective.
    pub(super) fn is_waited_for(&self, cx: &WorkContext<'_>, groups: &[Stack]) -> bool {
        self.stopped_rank(cx).is_some_and(|stopped| {
            let peers = self.ranks.of_role(self.ranks.role_of(stopped));
            let mut others =
                groups.iter().filter(|group| group.ranks != [stopped] && peers.contains(&group.ranks[0]));
            others.all(Stack::is_in_collective)
        })
    }

    pub(super) fn on_stall(&mut self, cx: &mut WorkContext<'_>, quiet_for: Duration, groups: Vec<Stack>) {
        if !self.is_stalled() {
            return;
        }
        let stall = Stall {
            since: cx.now.wall.checked_sub(quiet_for).unwrap_or(cx.now.wall),
            rank: stacks::odd_one(&groups).map(|odd| odd.ranks[0]),
            message: stacks::summary(&groups),
        };
        cx.cache.progress_mut().steps.get_or_insert_default().stall = Some(stall.clone());
        self.tell(EventKind::Stalled { stall, groups });
    }
}
