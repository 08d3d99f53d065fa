//! The wait for nodes, before this leader has started any worker.

use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;

use super::Leader;
use super::ending::Departure;
use crate::ranks::{self, Ranks};
use crate::roles::Roles;
use crate::runner_set::RunnerSet;
use crate::timing::SETTLE;
use crate::work::WorkContext;
use crate::{Now, Replacement, budget};

const NODES_NAMED: usize = 8;

impl Leader {
    /// The last leader's workers must be dead before anything is decided.
    pub(super) fn is_gathering(&self) -> bool {
        self.awaits_work() && self.fences.is_empty()
    }

    fn awaits_work(&self) -> bool {
        self.work.is_none() && self.outcome().is_none() && self.departure.is_none()
    }

    pub(super) fn gather(&mut self, now: Now) {
        if !self.awaits_work() {
            return;
        }
        // Tasks that have once started go on with whatever nodes there are.
        let takes_any = self.plan.tasks.is_some() && self.cache.progress().started.is_some();
        let has_enough = self.plan.roles.iter().enumerate().all(|(number, role)| {
            self.membership.present(number) >= if takes_any { 1 } else { role.fewest_nodes() }
                || self.cache.progress().finished.contains(&role.name)
        });
        let is_overdue = self.gather_by.is_some_and(|time| now.clock >= time);
        self.settle_by = has_enough.then(|| self.settle_by.unwrap_or(now.clock + SETTLE));
        match self.settle_by {
            _ if !self.fences.is_empty() => {}
            Some(settled) if self.membership.is_whole() || now.clock >= settled || is_overdue => {
                self.begin(now)
            }
            None if is_overdue => self.give_up(now),
            _ => {}
        }
    }

    fn begin(&mut self, now: Now) {
        let ranks = match Ranks::new(&self.plan, &self.membership) {
            Ok(ranks) => ranks,
            Err(cause) => return self.fail(now, *cause),
        };
        self.cache.lease_mut().into_iter().for_each(|lease| lease.is_taking_over = false);
        self.cache.start_clock(now);
        self.time_limit = self.plan.time.map(|time| now.clock + time.0.saturating_sub(self.cache.ran(now)));
        let progress = self.cache.progress_mut();
        progress.started.get_or_insert(now.wall);
        progress.waiting.iter_mut().for_each(|wait| wait.requeued = false);
        if let Replacement::Requeue { since } = self.replacement {
            progress.allocated = Some(since);
        }
        let used = now.wall.duration_since(*progress.allocated.get_or_insert(now.wall));

        let nodes = self.membership.entries().map(|(_, entry)| entry.join.node.name.clone()).collect();
        self.tell(EventKind::Gathered { nodes, workers: ranks.room() });
        ranks::shortfall(&self.plan, &self.membership)
            .into_iter()
            .for_each(|message| self.tell(EventKind::warning(message)));
        let (plan, cx) = (
            self.plan.clone(),
            &mut WorkContext {
                now,
                cache: &mut self.cache,
                membership: &self.membership,
                is_flushing: false,
            },
        );
        self.work = Some(match plan.tasks {
            Some(_) => Box::new(RunnerSet::new(plan, cx)),
            None => Box::new(Roles::new(plan, self.replacement, ranks, cx.cache)),
        });
        self.name_standbys(now);
        self.begin_allocation(now, Duration::try_from(used).unwrap_or_default());
        // Workers that would be stopped at once are not started.
        self.keep_limits(now);
    }

    fn give_up(&mut self, now: Now) {
        let missing: Vec<String> = self.membership.missing().map(|node| node.to_string()).collect();
        let more = if missing.len() > NODES_NAMED { ", ..." } else { "" };
        let (count, nodes) = (missing.len(), self.plan.nodes());
        let named = missing[..count.min(NODES_NAMED)].join(", ") + more;
        if self.cache.progress().started.is_none() {
            let time = self.plan.placement.gather_timeout;
            let message = format!("{count} of {nodes} nodes did not join within {time}: node {named}");
            return self.fail(now, Cause::new(CauseKind::Start, message));
        }
        let absence = format!("{count} of {nodes} nodes did not come back: node {named}");
        let paid_for = self.cache.progress().waiting.as_ref().map(|wait| wait.cause.clone());
        let mut cause = paid_for.clone().unwrap_or_else(|| Cause::new(CauseKind::NodeLost, &absence));
        if self.replacement.requeues() {
            let restarting = match paid_for {
                Some(_) => Some(EventKind::note(&absence)),
                None => budget::spend(&self.plan, &mut self.cache, &cause, RestartScope::Job),
            };
            if let Some(restarting) = restarting {
                self.tell(restarting);
                return self.depart(now, Departure::All, cause, false);
            }
        } else if paid_for.is_some() {
            cause.message += &format!("; {absence}");
        }
        self.fail(now, cause);
    }
}
