//! Starts roles in order, finds the cause of a failure, and restarts its scope.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::state::Outcome;
use runyard_wire::control::{Blame, Directive, Failure};

use super::Now;
use super::ledger::{Ledger, Revision};
use super::ranks::Ranks;
use super::timing::{CULPRIT, SIGNAL_RACE};

/// Clashes in a row that use no restart. More than that is not chance.
const FREE_CLASHES: u32 = 5;

#[derive(Debug)]
pub(super) enum Effect {
    Order(u32, Directive),
    Event(EventKind),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Worker {
    Idle,
    Running,
    /// Its main process has ended, and its children may not have.
    Exited,
    /// Whatever it does from now on is our doing, and no cause.
    Stopping,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Waiting,
    Picking { ticket: u64 },
    Active { port: u16 },
    Finished,
}

#[derive(Debug)]
struct Role {
    phase: Phase,
    after: Vec<usize>,
    /// Others came after it, so once finished it is never run again.
    runs_once: bool,
    /// Workers that are not idle.
    busy: u32,
    /// Workers that have yet to succeed.
    unfinished: u32,
    /// Ranks that start once their attempt numbers, counted at `booked_at`, have gone to the store.
    booked: Vec<u32>,
    booked_at: Revision,
    clashes: u32,
    /// Why it cannot be started again.
    obstacle: Option<Cause>,
}

#[derive(Debug)]
pub(super) struct Roles {
    plan: Arc<Plan>,
    ranks: Ranks,
    roles: Vec<Role>,
    workers: Vec<Worker>,
    running: u32,
    /// Failures that have not been judged, in the order that they came.
    failures: Vec<(u32, Failure)>,
    judge_at: Option<Duration>,
    /// A failure is in hand that no other explains.
    has_culprit: bool,
    /// The whole job is restarting: nothing starts until all has stopped.
    draining: bool,
    ending: bool,
    killing: bool,
    /// The run ends with a worker that only lost a peer, for want of a better cause.
    pub blames_a_victim: bool,
    tickets: u64,
    effects: Vec<Effect>,
}

impl Roles {
    pub fn new(plan: Arc<Plan>, ranks: Ranks, ledger: &mut Ledger) -> Self {
        let progress = ledger.progress_mut();
        if progress.starts.len() != ranks.workers() as usize {
            // Resumed on nodes of another size: no rank may reuse an attempt's logs.
            progress.starts =
                vec![progress.starts.iter().copied().max().unwrap_or(0); ranks.workers() as usize];
        }
        let roles = plan.roles.iter().map(|role| Role {
            phase: if progress.finished.contains(&role.name) { Phase::Finished } else { Phase::Waiting },
            after: (0..plan.roles.len())
                .filter(|other| role.after.contains(&plan.roles[*other].name))
                .collect(),
            runs_once: !role.service && plan.roles.iter().any(|other| other.after.contains(&role.name)),
            busy: 0,
            unfinished: 0,
            booked: Vec::new(),
            booked_at: 0,
            clashes: 0,
            obstacle: None,
        });
        Self {
            roles: roles.collect(),
            workers: vec![Worker::Idle; ranks.workers() as usize],
            running: 0,
            failures: Vec::new(),
            judge_at: None,
            has_culprit: false,
            draining: false,
            ending: false,
            killing: false,
            blames_a_victim: false,
            tickets: 0,
            effects: Vec::new(),
            plan,
            ranks,
        }
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.judge_at
    }

    pub fn is_ending(&self) -> bool {
        self.ending
    }

    pub fn has_workers(&self) -> bool {
        self.roles.iter().any(|role| role.busy > 0)
    }

    pub fn on_port(&mut self, node: u32, ticket: u64, port: Result<u16, String>, ledger: &mut Ledger) {
        let role = self.ranks.node(node).role;
        if self.roles[role].phase != (Phase::Picking { ticket }) {
            return;
        }
        match port {
            Ok(port) => {
                self.roles[role].phase = Phase::Active { port };
                self.roles[role].unfinished = self.ranks.of_role(role).len() as u32;
                self.ranks.of_role(role).for_each(|rank| self.book(rank, ledger));
            }
            Err(error) => {
                self.roles[role].phase = Phase::Waiting;
                self.roles[role].obstacle =
                    Some(Cause::new(CauseKind::Start, error).on(self.ranks.node_name(node)));
            }
        }
    }

    pub fn on_exit(&mut self, now: Now, rank: u32, failure: Option<Box<Failure>>, ledger: &mut Ledger) {
        if self.workers.get(rank as usize) != Some(&Worker::Running) {
            return;
        }
        self.set(rank, Worker::Exited);
        let role = self.ranks.role_of(rank);
        let Some(mut failure) = failure else { return self.on_success(role, ledger) };
        failure.cause.rank = Some(rank);
        failure.cause.role = Some(self.plan.roles[role].name.clone());
        failure.cause.node = Some(self.ranks.node_name(self.ranks.node_of(rank)).to_owned());
        failure.cause.attempt = Some(ledger.progress().starts[rank as usize] - 1);
        if !self.has_culprit {
            self.has_culprit = failure.blame != Blame::Peer;
            self.judge_at = match failure.cause.signal.as_deref() {
                _ if !self.has_culprit => self.judge_at.or(Some(now.clock + CULPRIT)),
                Some("SIGTERM") => Some(now.clock + SIGNAL_RACE),
                _ => Some(now.clock),
            };
        }
        self.failures.push((rank, *failure));
    }

    fn on_success(&mut self, role: usize, ledger: &mut Ledger) {
        self.roles[role].unfinished -= 1;
        if self.roles[role].unfinished == 0 {
            let name = self.plan.roles[role].name.clone();
            if self.roles[role].runs_once {
                ledger.progress_mut().finished.push(name.clone());
            }
            self.effects.push(Effect::Event(EventKind::Finished { role: name }));
            self.stop_role(role, Phase::Finished, ledger);
        }
    }

    pub fn on_cleared(&mut self, ranks: &[u32], ledger: &mut Ledger) {
        for &rank in ranks {
            if self.workers.get(rank as usize) == Some(&Worker::Stopping) {
                self.set(rank, Worker::Idle);
                // In an active role, only a worker that restarts alone is stopped.
                if matches!(self.roles[self.ranks.role_of(rank)].phase, Phase::Active { .. }) {
                    self.book(rank, ledger);
                }
            }
        }
    }

    /// Returns whether the run cannot go on without that node.
    pub fn on_node_lost(&mut self, node: u32, cause: &Cause) -> bool {
        self.ranks.node(node).ranks.clone().for_each(|rank| self.set(rank, Worker::Idle));
        let role = &mut self.roles[self.ranks.node(node).role];
        role.obstacle = Some(cause.clone());
        role.phase != Phase::Finished
    }

    /// Stops everything for good.
    pub fn wind_up(&mut self, ledger: &mut Ledger) {
        self.ending = true;
        let failures = self.take_failures();
        if ledger.progress().outcome != Some(Outcome::Cancelled) {
            failures.into_iter().for_each(|(_, failure)| self.note_consequence(failure.cause));
        }
        (0..self.roles.len()).for_each(|role| self.stop_role(role, Phase::Waiting, ledger));
    }

    /// Cuts short the grace of workers that are stopping.
    pub fn kill_all(&mut self) {
        if std::mem::replace(&mut self.killing, true) {
            return;
        }
        let stopping =
            (0..self.ranks.workers()).filter(|rank| self.workers[*rank as usize] == Worker::Stopping);
        self.stop(&stopping.collect::<Vec<_>>(), Duration::ZERO);
    }

    /// Returns the run's outcome, when that is decided here.
    pub fn advance(&mut self, now: Now, ledger: &mut Ledger) -> Option<Outcome> {
        if self.ending {
            return None;
        }
        // Before judging: a service that fails because its peers have finished is no failure.
        if self
            .roles
            .iter()
            .zip(&self.plan.roles)
            .all(|(role, plan)| plan.service || role.phase == Phase::Finished)
        {
            return Some(Outcome::Succeeded);
        }
        let nobody_left_to_blame = self.running == 0 && !self.has_culprit;
        if self.judge_at.is_some_and(|at| now.clock >= at || nobody_left_to_blame)
            && let Some(cause) = self.judge(ledger)
        {
            return Some(Outcome::Failed(cause));
        }
        self.draining &= self.has_workers();
        if self.draining {
            return None;
        }
        (0..self.roles.len()).for_each(|role| self.launch_booked(role, ledger));
        for role in 0..self.roles.len() {
            if self.is_ready(role) {
                if let Some(cause) = self.roles[role].obstacle.clone() {
                    return Some(Outcome::Failed(cause));
                }
                self.tickets += 1;
                self.roles[role].phase = Phase::Picking { ticket: self.tickets };
                self.effects.push(Effect::Order(
                    self.ranks.master_node(role),
                    Directive::PickPort { ticket: self.tickets },
                ));
            }
        }
        None
    }

    fn is_ready(&self, role: usize) -> bool {
        let has_passed = |other: &usize| match &self.roles[*other] {
            Role { phase: Phase::Finished, busy, .. } => *busy == 0,
            Role { phase: Phase::Active { .. }, booked, .. } => {
                self.plan.roles[*other].service && booked.is_empty()
            }
            _ => false,
        };
        let role = &self.roles[role];
        role.phase == Phase::Waiting && role.busy == 0 && role.after.iter().all(has_passed)
    }

    fn take_failures(&mut self) -> Vec<(u32, Failure)> {
        (self.judge_at, self.has_culprit) = (None, false);
        std::mem::take(&mut self.failures)
    }

    /// Restarts what the failures in hand call for. Returns the cause if they end the run.
    fn judge(&mut self, ledger: &mut Ledger) -> Option<Cause> {
        let mut failures = self.take_failures();
        failures.sort_by_key(|(_, failure)| failure.blame == Blame::Peer);
        let first = failures.first()?.1.clone();
        if first.blame == Blame::Peer {
            self.effects
                .extend(self.suspects(&failures).map(|message| Effect::Event(EventKind::warning(message))));
        }
        let mut fatal = false;
        for (position, (rank, Failure { cause, blame })) in failures.into_iter().enumerate() {
            let role = self.ranks.role_of(rank);
            let covered = self.workers[rank as usize] != Worker::Exited;
            if !covered && blame == Blame::PortClash && self.retry_clash(role, ledger) {
                continue;
            }
            if position == 0 {
                self.effects
                    .push(Effect::Event(EventKind::Failed { cause: cause.clone(), consequence: false }));
            } else {
                self.note_consequence(cause.clone());
            }
            // What could not be started will not start the next time either.
            fatal |= !covered
                && (cause.kind == CauseKind::Start || ledger.progress().restarts >= self.plan.restarts);
            if !covered && !fatal {
                self.restart(rank, cause, ledger);
            }
        }
        self.blames_a_victim = fatal && first.blame == Blame::Peer;
        fatal.then_some(first.cause)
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
            peer(Worker::Exited).map(|rank| format!("rank {rank} had exited with status 0 before it"));
        let suspect = suspect.or_else(|| {
            peer(Worker::Running).map(|rank| format!("rank {rank}, which has not exited, may be stuck"))
        })?;
        Some(format!("rank {victim} only lost a connection; {suspect}"))
    }

    fn note_consequence(&mut self, mut cause: Cause) {
        cause.stderr.clear();
        self.effects.push(Effect::Event(EventKind::Failed { cause, consequence: true }));
    }

    fn retry_clash(&mut self, role: usize, ledger: &mut Ledger) -> bool {
        let Role { phase: Phase::Active { port }, clashes: ..FREE_CLASHES, .. } = self.roles[role] else {
            return false;
        };
        self.roles[role].clashes += 1;
        self.effects
            .push(Effect::Event(EventKind::PortClash { role: self.plan.roles[role].name.clone(), port }));
        self.stop_role(role, Phase::Waiting, ledger);
        true
    }

    fn restart(&mut self, rank: u32, mut cause: Cause, ledger: &mut Ledger) {
        let role = self.ranks.role_of(rank);
        let scope = self.plan.roles[role].restart_scope;
        self.roles[role].clashes = 0;
        ledger.progress_mut().restarts += 1;
        cause.stderr.clear();
        let (restart, of) = (ledger.progress().restarts, self.plan.restarts);
        self.effects.push(Effect::Event(EventKind::Restarting { cause, scope, restart, of }));
        match scope {
            RestartScope::Worker if self.ranks.of_role(role).len() > 1 => {
                self.stop(&[rank], self.plan.grace.0)
            }
            // A role's only worker gets a fresh rendezvous too.
            RestartScope::Worker | RestartScope::Role => self.stop_role(role, Phase::Waiting, ledger),
            RestartScope::Job => {
                self.draining = true;
                for role in 0..self.roles.len() {
                    if !(self.roles[role].runs_once && self.roles[role].phase == Phase::Finished) {
                        self.stop_role(role, Phase::Waiting, ledger);
                    }
                }
            }
        }
    }

    fn book(&mut self, rank: u32, ledger: &mut Ledger) {
        ledger.progress_mut().starts[rank as usize] += 1;
        let role = &mut self.roles[self.ranks.role_of(rank)];
        role.booked.push(rank);
        role.booked_at = ledger.revision();
    }

    fn launch_booked(&mut self, role: usize, ledger: &Ledger) {
        let Role { phase: Phase::Active { port }, booked_at, .. } = self.roles[role] else { return };
        if !ledger.has_tried(booked_at) {
            return;
        }
        let mut booked = std::mem::take(&mut self.roles[role].booked);
        booked.sort_unstable();
        let starts = &ledger.progress().starts;
        for ranks in booked.chunk_by(|a, b| a + 1 == *b && starts[*a as usize] == starts[*b as usize]) {
            self.effects.push(Effect::Event(EventKind::Started {
                role: self.plan.roles[role].name.clone(),
                first_rank: ranks[0],
                workers: ranks.len() as u32,
                attempt: ledger.progress().starts[ranks[0] as usize] - 1,
                master: self.ranks.master(role, port).to_string(),
            }));
        }
        for (node, ranks) in self.ranks.by_node(&booked) {
            let start = self.ranks.start(&self.plan, ledger.progress(), node, ranks, port);
            self.effects.push(Effect::Order(node, Directive::Start(Box::new(start))));
        }
        booked.into_iter().for_each(|rank| self.set(rank, Worker::Running));
    }

    fn stop_role(&mut self, role: usize, then: Phase, ledger: &mut Ledger) {
        self.roles[role].phase = then;
        for rank in std::mem::take(&mut self.roles[role].booked) {
            ledger.progress_mut().starts[rank as usize] -= 1;
        }
        let is_live = |rank: &u32| matches!(self.workers[*rank as usize], Worker::Running | Worker::Exited);
        self.stop(&self.ranks.of_role(role).filter(is_live).collect::<Vec<_>>(), self.plan.grace.0);
    }

    fn stop(&mut self, ranks: &[u32], grace: Duration) {
        let order = |(node, ranks): (u32, &[u32])| {
            Effect::Order(node, Directive::Stop { ranks: ranks.to_vec(), grace })
        };
        self.effects.extend(self.ranks.by_node(ranks).map(order));
        ranks.iter().for_each(|rank| self.set(*rank, Worker::Stopping));
    }

    fn set(&mut self, rank: u32, new: Worker) {
        let old = std::mem::replace(&mut self.workers[rank as usize], new);
        let role = &mut self.roles[self.ranks.role_of(rank)];
        role.busy = role.busy + u32::from(new != Worker::Idle) - u32::from(old != Worker::Idle);
        self.running = self.running + u32::from(new == Worker::Running) - u32::from(old == Worker::Running);
    }
}
