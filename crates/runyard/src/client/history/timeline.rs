//! Divides a run's time, and each node's, into phases. `docs/watching.md` has the definition.

use std::collections::HashMap;
use std::ops::Range;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::plan::RolePlan;
use runyard_core::state::RunState;
use serde::Serialize;

use super::signs::Signs;
use super::{Clock, Launch};

/// The longest that other nodes run on before they notice that one is lost.
const SECONDS_TO_NOTICE: f64 = 60.0;

/// Where several hold at once, as with several roles, the last of these counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Stopping,
    Queued,
    Starting,
    Silent,
    Productive,
}

impl Phase {
    pub const ALL: [Self; 5] = [Self::Productive, Self::Queued, Self::Starting, Self::Silent, Self::Stopping];
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Stretch {
    pub phase: Phase,
    pub from: f64,
    pub to: f64,
}

/// It has gaps where the node had no workers.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Lane {
    pub name: String,
    pub timeline: Vec<Stretch>,
}

/// One start of a role's workers, or of those of them that also ended together.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Attempt {
    pub number: u32,
    pub role: String,
    pub ranks: Range<u32>,
    /// Each with its number of ranks, which an old record does not have.
    pub nodes: Vec<(String, u32)>,
    pub started: f64,
    pub first_progress: Option<f64>,
    /// When the silence began that ended it.
    pub silent: Option<f64>,
    /// When it finished or was told to stop. None while it runs.
    pub stopped: Option<f64>,
    pub ending: String,
    /// When its ranks next started, or the nodes were given up.
    #[serde(skip)]
    replaced: Option<f64>,
    #[serde(skip)]
    has_finished: bool,
}

impl Attempt {
    /// `end` is that of the whole timeline.
    pub fn stretches(&self, end: f64) -> [Stretch; 4] {
        let stopped = self.stopped.unwrap_or(end).max(self.started);
        let silent = self.silent.unwrap_or(stopped).clamp(self.started, stopped);
        // Nothing tells start-up from work in a program that succeeds without a word.
        let wordless = if self.has_finished { self.started } else { silent };
        let working = self.first_progress.unwrap_or(wordless).clamp(self.started, silent);
        let replaced = if self.has_finished { stopped } else { self.replaced.unwrap_or(end) };
        [
            Stretch { phase: Phase::Starting, from: self.started, to: working },
            Stretch { phase: Phase::Productive, from: working, to: silent },
            Stretch { phase: Phase::Silent, from: silent, to: stopped },
            Stretch { phase: Phase::Stopping, from: stopped, to: replaced },
        ]
    }

    fn ranks_on(&self, node: &str) -> Option<Range<u32>> {
        let mut first = self.ranks.start;
        self.nodes.iter().find_map(|(name, count)| {
            let ranks = first..first.saturating_add(*count);
            first = ranks.end;
            (name == node).then_some(ranks)
        })
    }

    fn part(&self, ranks: Range<u32>) -> Self {
        let mut part = Self { ranks, ..self.clone() };
        let mut first = self.ranks.start;
        part.nodes.retain_mut(|(_, count)| {
            let (is_unknown, end) = (*count == 0, first.saturating_add(*count));
            *count = end.min(part.ranks.end).saturating_sub(first.max(part.ranks.start));
            first = end;
            is_unknown || *count > 0
        });
        part
    }

    fn stop(&mut self, at: f64, ending: &str) {
        (self.stopped, self.ending) = (Some(at), ending.to_owned());
    }
}

pub(super) struct Timeline {
    pub run: Vec<Stretch>,
    pub nodes: Vec<Lane>,
    pub attempts: Vec<Attempt>,
}

struct Draft<'a> {
    clock: &'a Clock<'a>,
    roles: &'a [RolePlan],
    has_tasks: bool,
    signs: &'a Signs,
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

pub(super) fn draw(clock: &Clock<'_>, plan: Option<&Plan>, signs: &Signs, state: RunState) -> Timeline {
    let (roles, has_tasks) = plan.map_or((&[][..], false), |plan| (&plan.roles, plan.tasks.is_some()));
    let (attempts, current, waits, waiting, names, gathered, quiet_since) = Default::default();
    let mut draft = Draft {
        clock,
        roles,
        has_tasks,
        signs,
        attempts,
        current,
        waits,
        waiting,
        names,
        gathered,
        quiet_since,
    };
    clock.0.iter().for_each(|launch| draft.add_launch(launch, state));
    let Draft { attempts, mut waits, names, .. } = draft;

    let end = clock.seconds(jiff::Timestamp::MAX);
    waits.push(Stretch { phase: Phase::Stopping, from: 0.0, to: end });
    let is_service = |attempt: &Attempt| roles.iter().any(|role| role.service && role.name == attempt.role);
    let (mut by_node, mut order) = (HashMap::<&str, Vec<Stretch>>::new(), Vec::new());
    for name in names.iter().chain(attempts.iter().flat_map(|attempt| &attempt.nodes).map(|node| &node.0)) {
        by_node.entry(name).or_insert_with(|| {
            order.push(name);
            Vec::new()
        });
    }
    for attempt in &attempts {
        let stretches = attempt.stretches(end);
        waits.extend(stretches.iter().filter(|_| !is_service(attempt)));
        attempt.nodes.iter().for_each(|(name, _)| by_node.entry(name).or_default().extend(stretches));
    }
    let lane = |name: &String| Lane { name: name.clone(), timeline: flatten(&by_node[name.as_str()]) };
    Timeline { run: flatten(&waits), nodes: order.into_iter().map(lane).collect(), attempts }
}

impl Draft<'_> {
    fn add_launch(&mut self, launch: &Launch, state: RunState) {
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
            first_progress: self.signs.first_progress(number, &ranks).map(|time| self.clock.seconds(time)),
            ranks,
            nodes,
            started: at,
            silent: None,
            stopped: None,
            ending: "running".to_owned(),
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
        self.signs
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

/// Makes stretches that overlap into ones that follow each other.
fn flatten(stretches: &[Stretch]) -> Vec<Stretch> {
    let mut edges: Vec<(f64, Phase, i32)> = (stretches.iter().filter(|stretch| stretch.from < stretch.to))
        .flat_map(|stretch| [(stretch.from, stretch.phase, 1), (stretch.to, stretch.phase, -1)])
        .collect();
    edges.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut flat, mut open) = (Vec::<Stretch>::new(), [0; Phase::ALL.len()]);
    for (&(from, phase, change), &(to, ..)) in edges.iter().zip(edges.iter().skip(1)) {
        open[phase as usize] += change;
        let phase = Phase::ALL.into_iter().filter(|phase| open[*phase as usize] > 0).max();
        match (phase.filter(|_| from < to), flat.last_mut()) {
            (Some(phase), Some(last)) if (last.phase, last.to) == (phase, from) => last.to = to,
            (Some(phase), _) => flat.push(Stretch { phase, from, to }),
            (None, _) => {}
        }
    }
    flat
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use runyard_core::event::Event;
    use runyard_core::plan::Placement;
    use runyard_core::{Job, Plan};
    use serde_json::{Value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn gathered() -> Value {
        json!({"event": "gathered", "nodes": ["a", "b", "spare"], "workers": 2})
    }

    fn started(role: &str, first_rank: u32, attempt: u32, nodes: &[&str]) -> Value {
        json!({"event": "started", "role": role, "first_rank": first_rank, "workers": nodes.len(), "master": "",
            "attempt": attempt, "nodes": Vec::from_iter(nodes.iter().map(|node| json!([node, 1])))})
    }

    fn caused(event: &str, kind: &str, rank: Option<u32>, node: Option<&str>) -> Value {
        let cause = json!({"kind": kind, "rank": rank, "node": node, "message": kind, "exit_code": 1});
        json!({"event": event, "cause": cause, "consequence": false, "reason": ""})
    }

    fn launch(seconds: Range<i64>, events: Vec<(i64, Value)>) -> Launch {
        let event = |(second, kind)| Event { time: at(second), kind: serde_json::from_value(kind).unwrap() };
        let events = events.into_iter().map(event).collect();
        Launch { began: at(seconds.start), ended: at(seconds.end), has_known_end: true, events }
    }

    /// The run's line and then each node's. `output` has the attempt, the rank and the second.
    fn drawn(job: Value, launches: &[Launch], output: &[(u32, u32, i64)]) -> Vec<String> {
        let job: Job = serde_json::from_value(job).unwrap();
        let plan = Plan::new(&job, "id", Placement::new("/".as_ref(), "/".as_ref()).unwrap()).unwrap();
        let mut signs = Signs::default();
        output.iter().for_each(|(attempt, rank, second)| signs.note(*attempt, *rank, at(*second), true));
        let Timeline { run, nodes, .. } = draw(&Clock(launches), Some(&plan), &signs, RunState::Failed);
        let words = |stretch: &Stretch| format!("{:?} {}-{}", stretch.phase, stretch.from, stretch.to);
        let lanes = [run].into_iter().chain(nodes.into_iter().map(|lane| lane.timeline));
        lanes.map(|lane| Vec::from_iter(lane.iter().map(words)).join(", ")).collect()
    }

    fn plain() -> Value {
        json!({"command": ["true"], "nodes": 2})
    }

    #[test]
    fn the_queue_start_up_silence_and_back_off_are_not_productive() {
        let events = vec![
            (10, gathered()),
            (11, started("default", 0, 0, &["a", "b"])),
            (50, json!({"event": "stacks", "groups": [], "quiet_for": "20s"})),
            (50, caused("failed", "hang", None, None)),
            (55, started("default", 0, 1, &["a", "b"])),
            (70, caused("interrupted", "timeout", None, None)),
            (72, caused("requeued", "timeout", None, None)),
        ];
        assert_eq!(
            drawn(plain(), &[launch(0..90, events)], &[(0, 1, 15), (0, 0, 17), (1, 0, 60)])[0],
            "Queued 0-10, Starting 10-15, Productive 15-30, Silent 30-50, Stopping 50-55, Starting 55-60, \
             Productive 60-70, Stopping 70-72, Queued 72-90"
        );
    }

    #[test]
    fn a_lost_node_is_silent_from_its_last_sign_and_a_spare_idle_until_then() {
        let events = vec![
            (0, gathered()),
            (0, started("default", 0, 0, &["a", "b"])),
            (50, caused("failed", "node-lost", None, Some("b"))),
            (50, caused("interrupted", "node-lost", None, Some("b"))),
            (52, started("default", 0, 1, &["a", "spare"])),
            (60, json!({"event": "finished", "role": "default"})),
        ];
        let lanes = drawn(plain(), &[launch(0..60, events)], &[(0, 1, 0), (0, 1, 20), (0, 0, 49)]);
        assert_eq!(lanes[2..], ["Productive 0-20, Silent 20-50, Stopping 50-52", "Productive 52-60"]);
    }

    #[test]
    fn a_node_whose_log_was_lost_with_it_does_not_make_the_whole_attempt_silent() {
        let lost = caused("failed", "node-lost", None, Some("b"));
        let events = vec![(0, gathered()), (0, started("default", 0, 0, &["a", "b"])), (900, lost)];
        let lanes = drawn(plain(), &[launch(0..900, events)], &[(0, 0, 0), (0, 0, 890)]);
        assert_eq!(lanes[0], "Productive 0-830, Silent 830-900");
    }

    #[test]
    fn neither_a_wait_after_a_kill_nor_one_for_a_resume_is_productive() {
        let start =
            |second, attempt| [(second, gathered()), (second, started("default", 0, attempt, &["a", "b"]))];
        let launches =
            [launch(0..110, [start(0, 0), start(100, 1)].concat()), launch(900..920, start(905, 2).into())];
        assert_eq!(
            drawn(plain(), &launches, &[(0, 0, 0), (0, 0, 10), (1, 0, 100), (2, 0, 905)])[0],
            "Productive 0-10, Queued 10-100, Productive 100-110, Queued 110-115, Productive 115-130"
        );
    }

    #[test]
    fn workers_that_restart_alone_are_productive_while_any_of_them_is() {
        let job = json!({"roles": {"actor": {"command": ["true"], "nodes": 2, "restart_scope": "worker"}}});
        let events = vec![
            (0, gathered()),
            (0, started("actor", 0, 0, &["a", "b"])),
            (10, caused("failed", "exit", Some(1), Some("b"))),
            (15, caused("failed", "exit", Some(0), Some("a"))),
            (20, started("actor", 1, 1, &["b"])),
        ];
        let lanes = drawn(job, &[launch(0..30, events)], &[(0, 0, 0), (1, 1, 20)]);
        assert_eq!(lanes[0], "Productive 0-15, Stopping 15-20, Productive 20-30");
        assert_eq!(lanes[1], "Productive 0-15, Stopping 15-30");
        assert_eq!(lanes[2], "Productive 0-10, Stopping 10-20, Productive 20-30");
    }

    #[test]
    fn a_service_is_not_the_work_and_its_restarts_cost_none() {
        let job = json!({"roles": {
            "learner": {"command": ["true"], "restart_scope": "role"},
            "actor": {"command": ["true"], "service": true, "restart_scope": "worker"},
        }});
        let events = vec![
            (0, gathered()),
            (0, started("learner", 0, 0, &["a"])),
            (0, started("actor", 1, 0, &["b"])),
            (10, caused("failed", "exit", Some(1), Some("b"))),
            (12, started("actor", 1, 1, &["b"])),
            (20, caused("failed", "exit", Some(0), Some("a"))),
        ];
        let lanes = drawn(job, &[launch(0..30, events)], &[(0, 0, 0), (0, 1, 0), (1, 1, 12)]);
        assert_eq!(lanes[0], "Productive 0-20, Stopping 20-30");
        assert_eq!(lanes[2], "Productive 0-10, Stopping 10-12, Productive 12-30");
    }
}
