//! Divides a run's time, and each node's, into phases. `docs/watching.md` has the definition.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;
use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::plan::RolePlan;
use runyard_core::state::RunState;
use serde::Serialize;

use super::attempt::Attempt;
use super::liveness::Liveness;
use super::phases::{Phase, Stretch, flatten};
use super::{HistoryClock, LaunchSpan, steps};

/// The longest that other nodes run on before they notice that one is lost.
const SECONDS_TO_NOTICE: f64 = 60.0;

/// It has gaps where the node had no workers.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Lane {
    pub name: String,
    pub timeline: Vec<Stretch>,
}

pub(super) struct Timeline {
    pub run: Vec<Stretch>,
    pub nodes: Vec<Lane>,
    pub attempts: Vec<Attempt>,
    /// It is known which steps were kept.
    pub is_proven: bool,
    pub redone_steps: Option<u64>,
}

struct TimelineBuilder<'a> {
    clock: &'a HistoryClock<'a>,
    roles: &'a [RolePlan],
    has_tasks: bool,
    liveness: &'a Liveness,
    attempts: Vec<Attempt>,
    /// Those before this one were on nodes that have been given up.
    current: usize,
    /// What belongs to no attempt.
    waits: Vec<Stretch>,
    /// The wait that has not ended, and its start.
    waiting: Option<(Phase, f64)>,
    names: Vec<String>,
    gathered: Vec<String>,
    /// The start of the silence of the hang that is being reported.
    quiet_since: Option<f64>,
}

pub(super) fn draw(
    clock: &HistoryClock<'_>,
    plan: Option<&Plan>,
    liveness: &Liveness,
    state: RunState,
) -> Timeline {
    let (roles, has_tasks) = plan.map_or((&[][..], false), |plan| (&plan.roles, plan.tasks.is_some()));
    let (attempts, current, waits, waiting, names, gathered, quiet_since) = Default::default();
    let mut draft = TimelineBuilder {
        clock,
        roles,
        has_tasks,
        liveness,
        attempts,
        current,
        waits,
        waiting,
        names,
        gathered,
        quiet_since,
    };
    clock.0.iter().for_each(|launch| draft.add_launch(launch, state));
    let TimelineBuilder { mut attempts, mut waits, names, .. } = draft;
    let redone = steps::account(clock, &mut attempts);
    let is_whole = attempts.iter().flat_map(|attempt| &attempt.steps).all(|steps| !steps.may_have_more);
    let (is_proven, redone_steps) = (redone.is_some(), redone.filter(|_| is_whole));

    let end = clock.seconds(jiff::Timestamp::MAX);
    waits.push(Stretch { phase: Phase::Stopping, from: 0.0, to: end });
    let is_service = |attempt: &Attempt| roles.iter().any(|role| role.service && role.name == attempt.role);
    let mut by_node = HashMap::<&str, Vec<Stretch>>::new();
    for attempt in &attempts {
        let stretches = attempt.stretches(end);
        waits.extend(stretches.iter().filter(|_| !is_service(attempt)));
        attempt.nodes.iter().for_each(|(name, _)| by_node.entry(name).or_default().extend(&stretches));
    }
    let used = attempts.iter().flat_map(|attempt| &attempt.nodes).map(|node| &node.0);
    let timeline = |name: &str| flatten(by_node.get(name).map_or(&[], Vec::as_slice));
    let lane = |name: &String| Lane { name: name.clone(), timeline: timeline(name) };
    let nodes = names.iter().chain(used).unique().map(lane).collect();
    Timeline { run: flatten(&waits), nodes, attempts, is_proven, redone_steps }
}

impl TimelineBuilder<'_> {
    fn add_launch(&mut self, launch: &LaunchSpan, state: RunState) {
        self.waiting = Some((Phase::Queued, self.clock.seconds(launch.began)));
        for event in &launch.events {
            self.add_event(self.clock.seconds(event.time.max(launch.began).min(launch.ended)), &event.kind);
        }
        let end = self.clock.seconds(launch.ended);
        self.wait(end, None);
        if !launch.has_known_end {
            self.leave_nodes(end, "ended with its agents");
        } else if state.has_ended() {
            self.leave_nodes(
                end,
                if state == RunState::Cancelled { "cancelled" } else { "ended with the run" },
            );
        }
    }

    fn add_event(&mut self, at: f64, event: &EventKind) {
        match event {
            EventKind::Gathered { nodes, .. } => {
                // Agents that were killed outright have left no event.
                let heard =
                    self.running().map(|attempt| self.last_sign(attempt, &attempt.ranks)).reduce(f64::max);
                if let Some(heard) = heard {
                    self.leave_nodes(heard.min(at), "lost its nodes");
                    self.wait(heard.min(at), Some(Phase::Queued));
                }
                self.leave_nodes(at, "lost its nodes");
                self.wait(at, Some(Phase::Starting));
                self.names.extend_from_slice(nodes);
                self.gathered.clone_from(nodes);
            }
            EventKind::Started { role, first_rank, workers, attempt, nodes, .. } => {
                self.wait(at, None);
                let nodes = if nodes.is_empty() { self.usual_nodes(role) } else { nodes.clone() };
                self.start(at, role, *first_rank..first_rank.saturating_add(*workers), *attempt, nodes);
            }
            EventKind::Stacks { quiet_for: Some(quiet), .. } => {
                self.quiet_since = Some(at - quiet.0.as_secs_f64())
            }
            EventKind::Failed { cause, consequence: false } => self.fail(at, cause),
            // A worker that restarts alone may have failed with another.
            EventKind::Restarting { cause, .. } => self.fail(at, cause),
            EventKind::Interrupted { cause: Some(cause), .. } => self.fail(at, cause),
            EventKind::Interrupted { reason, cause: None } => {
                let growing = self.roles.iter().find(|role| role.min_nodes.is_some());
                self.stop_role(at, growing.map(|role| role.name.as_str()), reason);
            }
            EventKind::PortClash { role, .. } => {
                let clashed = self.running_mut().filter(|attempt| attempt.role == *role);
                clashed.for_each(|attempt| attempt.stop(at, "another program took its port"));
            }
            EventKind::Requeued { cause } => {
                self.leave_nodes(at, &cause.to_string());
                self.wait(at, Some(Phase::Queued));
            }
            // Tasks need not print anything.
            EventKind::Tasks { stages }
                if stages.iter().any(|stage| stage.counts.waiting < stage.counts.total) =>
            {
                for attempt in self.running_mut() {
                    attempt.first_progress = Some(attempt.first_progress.map_or(at, |first| first.min(at)));
                }
            }
            EventKind::Finished { role } => {
                for attempt in self.running_mut().filter(|attempt| attempt.role == *role) {
                    attempt.stop(at, "finished");
                    attempt.has_finished = true;
                }
            }
            _ => {}
        }
    }

    fn start(&mut self, at: f64, role: &str, ranks: Range<u32>, number: u32, nodes: Vec<(String, u32)>) {
        let overlaps =
            |earlier: &&mut Attempt| earlier.ranks.start < ranks.end && ranks.start < earlier.ranks.end;
        for earlier in self.attempts[self.current..].iter_mut().filter(overlaps) {
            if earlier.stopped.is_none() && earlier.ranks == ranks {
                earlier.stop(at, "started again");
            }
            earlier.replaced = earlier.replaced.or(earlier.stopped.map(|_| at));
        }
        self.attempts.push(Attempt {
            number,
            role: role.to_owned(),
            first_progress: self.liveness.first_progress(number, &ranks).map(|time| self.clock.seconds(time)),
            ranks,
            nodes,
            started: at,
            silent: None,
            stopped: None,
            ending: "running".to_owned(),
            steps: None,
            without_steps: Phase::Productive,
            has_hung: false,
            unheard: 0..0,
            replaced: None,
            has_finished: false,
        });
    }

    /// Before events named the nodes, a role always had those of its place in the plan.
    fn usual_nodes(&self, name: &str) -> Vec<(String, u32)> {
        let before: u32 = self.roles.iter().take_while(|role| role.name != name).map(|role| role.nodes).sum();
        let count = self.roles.iter().find(|role| role.name == name).map_or(u32::MAX, |role| role.nodes);
        self.gathered
            .iter()
            .skip(before as usize)
            .take(count as usize)
            .map(|node| (node.clone(), 0))
            .collect()
    }

    fn fail(&mut self, at: f64, cause: &Cause) {
        let ranks_there = |attempt: &Attempt| attempt.ranks_on(cause.node.as_ref()?);
        let hit = self.running().filter(|attempt| match cause.rank {
            Some(rank) => attempt.ranks.contains(&rank),
            None => ranks_there(attempt).is_some(),
        });
        let hit = hit.last().cloned();
        let silent = match (cause.kind, &hit) {
            (CauseKind::Hang, _) => self.quiet_since.take(),
            (CauseKind::NodeLost, Some(hit)) => {
                let ranks = ranks_there(hit).filter(|ranks| !ranks.is_empty()).unwrap_or(hit.ranks.clone());
                // Its own last signs may have been lost with it.
                Some(self.last_sign(hit, &ranks).max(self.last_sign(hit, &hit.ranks) - SECONDS_TO_NOTICE))
            }
            _ => None,
        };
        let role = match &hit {
            _ if matches!(cause.kind, CauseKind::Hang | CauseKind::Timeout) => None,
            Some(hit) => Some(hit.role.as_str()),
            // It is of a node with no workers, or of workers that are stopping already.
            None if cause.node.is_some() => return,
            None => None,
        };
        if let Some(rank) = cause.rank.filter(|_| self.scope_of(role) == RestartScope::Worker) {
            return self.stop_worker(at, rank, &cause.to_string());
        }
        let was_running: Vec<usize> = (self.current..self.attempts.len())
            .filter(|place| self.attempts[*place].stopped.is_none())
            .collect();
        match hit.as_ref().filter(|_| self.has_tasks) {
            Some(runner) => self.stop_worker(at, runner.ranks.start, &cause.to_string()),
            None => self.stop_role(at, role, &cause.to_string()),
        }
        for place in was_running {
            self.attempts[place].silent = self.attempts[place].stopped.and(silent);
            self.attempts[place].has_hung = cause.kind == CauseKind::Hang;
            if cause.kind == CauseKind::NodeLost {
                let attempt = &mut self.attempts[place];
                let all = cause.message.contains(Cause::LEADER_GONE).then(|| attempt.ranks.clone());
                attempt.unheard = all.or(ranks_there(attempt)).unwrap_or(0..0);
            }
        }
    }

    fn scope_of(&self, role: Option<&str>) -> RestartScope {
        let role = self.roles.iter().find(|plan| Some(plan.name.as_str()) == role);
        role.map_or(RestartScope::Job, |role| role.restart_scope)
    }

    /// The others that started with it go on, as attempts of their own.
    fn stop_worker(&mut self, at: f64, rank: u32, ending: &str) {
        let has_it = |attempt: &Attempt| attempt.stopped.is_none() && attempt.ranks.contains(&rank);
        let Some(place) = self.attempts.iter().rposition(has_it) else { return };
        let whole = &self.attempts[place];
        let mut parts = [whole.ranks.start..rank, rank..rank + 1, rank + 1..whole.ranks.end]
            .map(|ranks| whole.part(ranks));
        parts[1].stop(at, ending);
        self.attempts.splice(place..=place, parts.into_iter().filter(|part| !part.ranks.is_empty()));
    }

    /// With all that its scope takes along.
    fn stop_role(&mut self, at: f64, role: Option<&str>, ending: &str) {
        let is_all = self.scope_of(role) == RestartScope::Job;
        let stopped = self.running_mut().filter(|attempt| is_all || Some(attempt.role.as_str()) == role);
        stopped.for_each(|attempt| attempt.stop(at, ending));
    }

    fn leave_nodes(&mut self, at: f64, ending: &str) {
        self.running_mut().for_each(|attempt| attempt.stop(at, ending));
        self.attempts[self.current..].iter_mut().for_each(|attempt| _ = attempt.replaced.get_or_insert(at));
        self.current = self.attempts.len();
    }

    fn wait(&mut self, at: f64, next: Option<Phase>) {
        let ended = std::mem::replace(&mut self.waiting, next.map(|phase| (phase, at)));
        self.waits.extend(ended.map(|(phase, from)| Stretch { phase, from, to: at }));
    }

    fn last_sign(&self, attempt: &Attempt, ranks: &Range<u32>) -> f64 {
        self.liveness
            .last(attempt.number, ranks)
            .map_or(0.0, |time| self.clock.seconds(time))
            .max(attempt.started)
    }

    fn running(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts[self.current..].iter().filter(|attempt| attempt.stopped.is_none())
    }

    fn running_mut(&mut self) -> impl Iterator<Item = &mut Attempt> {
        self.attempts[self.current..].iter_mut().filter(|attempt| attempt.stopped.is_none())
    }
}

#[cfg(test)]
mod tests;
