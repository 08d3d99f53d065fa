//! Starts roles in order and stops them. What calls for a restart is decided in the modules below.

mod deadlocks;
mod directory;
mod failures;
mod hangs;
mod nodes;
mod stack_collection;
mod stalls;
mod steps;
mod stragglers;
mod work;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::{RestartScope, Signal};
use runyard_core::state::Outcome;
use runyard_proto::control::{Failure, NodeCommand, Stop};

use self::deadlocks::Standstills;
use self::directory::Readers;
use self::stack_collection::StackCollection;
use self::steps::Steps;
use crate::Replacement;
use crate::crash_loop::CrashLoop;
use crate::kept_state::Lineup;
use crate::pool::Pool;
use crate::ranks::Ranks;
use crate::state_cache::{Revision, StateCache};
use crate::timing::SIGNAL_RACE;
use crate::watch::HangDetector;
use crate::work::{Effect, LeaderAction, WorkContext, Workload};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum WorkerState {
    Idle,
    Running,
    /// Its main process has ended, and its children may not have.
    Exited,
    /// Whatever it does from now on is our doing, or its node is lost. It is no cause.
    Stopping,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum RolePhase {
    Waiting,
    Checking { request_id: u64, awaited: usize },
    Picking { request_id: u64 },
    Active { port: u16 },
    Finished,
}

/// What one failure restarts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum RestartGroup {
    Job,
    Role(usize),
    Worker(u32),
}

impl From<RestartGroup> for RestartScope {
    fn from(scope: RestartGroup) -> Self {
        match scope {
            RestartGroup::Job => Self::Job,
            RestartGroup::Role(_) => Self::Role,
            RestartGroup::Worker(_) => Self::Worker,
        }
    }
}

#[derive(Debug)]
struct RoleProgress {
    phase: RolePhase,
    after: Vec<usize>,
    /// Others came after it, so once finished it is never run again.
    runs_once: bool,
    /// Workers that are not idle.
    busy: u32,
    /// Workers that have yet to succeed.
    unfinished: u32,
    /// All have succeeded, which counts from then unless a stop comes first.
    finish_at: Option<Duration>,
    /// Ranks that start once their attempt numbers, counted at `booked_at`, have gone to the store.
    booked: Vec<u32>,
    booked_at: Revision,
    clashes: u32,
    /// Nothing of it starts before then.
    held_until: Option<Duration>,
    pool: Pool,
    shortage: Option<nodes::Shortage>,
    last_loss: Option<Cause>,
    grow_at: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Roles {
    plan: Arc<Plan>,
    replacement: Replacement,
    ranks: Ranks,
    roles: Vec<RoleProgress>,
    workers: Vec<WorkerState>,
    /// When each rank was last started.
    launched: Vec<Duration>,
    running: u32,
    /// The revision that holds the roster, and how long the store has to take it. No worker starts before it has.
    unsaved_roster: Option<(Revision, Duration)>,
    /// Failures that have not been judged, in the order that they came.
    failures: Vec<(u32, Failure)>,
    judge_at: Option<Duration>,
    /// A failure is in hand that no other explains.
    has_root_cause: bool,
    /// The nodes that have yet to answer before a worker that only lost a peer is blamed.
    roll_call: Option<(u64, BTreeSet<u32>)>,
    crash_loops: HashMap<RestartGroup, CrashLoop>,
    kept_at_last_death: Option<u64>,
    /// The nodes have been told to preload for a restart.
    is_preloading: bool,
    standstills: Standstills,
    watch: HangDetector,
    steps: Steps,
    stack_collections: Vec<StackCollection>,
    readers: Readers,
    /// The whole job is restarting: nothing starts until all has stopped.
    draining: bool,
    ending: bool,
    killing: bool,
    request_ids: u64,
    effects: Vec<Effect>,
    verdict: Option<LeaderAction>,
}

impl Roles {
    pub fn new(plan: Arc<Plan>, replacement: Replacement, ranks: Ranks, cache: &mut StateCache) -> Self {
        let (progress, room) = (cache.progress_mut(), ranks.room() as usize);
        if progress.starts.len() != room {
            // On nodes of another size: no rank may reuse an attempt's logs.
            progress.starts = vec![progress.starts.iter().copied().max().unwrap_or(0); room];
        }
        let roles = plan.node_ranges().map(|(role, nodes)| RoleProgress {
            phase: if progress.finished.contains(&role.name) {
                RolePhase::Finished
            } else {
                RolePhase::Waiting
            },
            after: (0..plan.roles.len())
                .filter(|other| role.after.contains(&plan.roles[*other].name))
                .collect(),
            runs_once: !role.service && plan.roles.iter().any(|other| other.after.contains(&role.name)),
            busy: 0,
            unfinished: 0,
            finish_at: None,
            booked: Vec::new(),
            booked_at: 0,
            clashes: 0,
            held_until: None,
            pool: Pool::new(role, nodes),
            shortage: None,
            last_loss: None,
            grow_at: None,
        });
        Self {
            roles: roles.collect(),
            workers: vec![WorkerState::Idle; room],
            launched: vec![Duration::ZERO; room],
            running: 0,
            unsaved_roster: None,
            failures: Vec::new(),
            judge_at: None,
            has_root_cause: false,
            roll_call: None,
            crash_loops: HashMap::new(),
            kept_at_last_death: None,
            is_preloading: false,
            standstills: Standstills::default(),
            watch: HangDetector::new(&plan.recovery),
            steps: Steps::default(),
            stack_collections: Vec::new(),
            readers: Readers::default(),
            draining: false,
            ending: false,
            killing: false,
            request_ids: 0,
            effects: Vec::new(),
            verdict: None,
            plan,
            replacement,
            ranks,
        }
    }

    pub fn on_port(
        &mut self,
        cx: &mut WorkContext<'_>,
        node: u32,
        request_id: u64,
        port: Result<u16, String>,
    ) {
        let role = cx.membership.role_of(node);
        if self.roles[role].phase != (RolePhase::Picking { request_id }) {
            return;
        }
        match port {
            Ok(port) => {
                self.roles[role].phase = RolePhase::Active { port };
                self.roles[role].unfinished = self.ranks.of_role(role).len() as u32;
                if self.plan.roles[role].min_nodes.is_some() {
                    // Ranks that sat attempts out have the same number for this one as the others.
                    let room = self.ranks.room_of(role);
                    let starts = &mut cx.cache.progress_mut().starts[room.start as usize..room.end as usize];
                    starts.fill(starts.iter().copied().max().unwrap_or(0));
                }
                self.ranks.of_role(role).for_each(|rank| self.book(rank, cx.cache));
            }
            Err(error) => {
                self.fail(Cause::new(CauseKind::Start, error).on(&self.ranks.places(role)[0].join.node.name))
            }
        }
    }

    fn on_success(&mut self, cx: &WorkContext<'_>, role: usize) {
        self.roles[role].unfinished -= 1;
        if self.roles[role].unfinished == 0 {
            let wait = if self.replacement.signals_workers() { SIGNAL_RACE } else { Duration::ZERO };
            self.roles[role].finish_at = Some(cx.now.clock + wait);
        }
    }

    fn finish_if_due(&mut self, cx: &mut WorkContext<'_>, role: usize) {
        if self.roles[role].finish_at.is_some_and(|at| cx.now.clock >= at) {
            let name = self.plan.roles[role].name.clone();
            if self.roles[role].runs_once {
                cx.cache.progress_mut().finished.push(name.clone());
            }
            self.tell(EventKind::Finished { role: name });
            self.effects.push(Effect::Flush(role));
            self.stop_role(cx, role, RolePhase::Finished, self.plan.grace.0, None);
        }
    }

    pub fn on_cleared(&mut self, ranks: impl IntoIterator<Item = u32>, cache: &mut StateCache) {
        for rank in ranks {
            if self.workers.get(rank as usize) == Some(&WorkerState::Stopping) {
                self.set(rank, WorkerState::Idle);
                // In an active role, only a worker that restarts alone is stopped.
                if matches!(self.roles[self.ranks.role_of(rank)].phase, RolePhase::Active { .. }) {
                    self.book(rank, cache);
                }
            }
        }
    }

    pub fn advance(&mut self, cx: &mut WorkContext<'_>) -> Option<LeaderAction> {
        self.close_stack_collections(cx);
        self.judge_steps(cx);
        if self.ending {
            return None;
        }
        (0..self.roles.len()).for_each(|role| self.finish_if_due(cx, role));
        // Before judging: a service that fails because its peers have finished is no failure.
        let mut roles = self.roles.iter().zip(&self.plan.roles);
        if roles.all(|(role, plan)| plan.service || role.phase == RolePhase::Finished) {
            return Some(LeaderAction::End(Outcome::Succeeded));
        }
        for step in [Self::judge, Self::preload_late, Self::poll_nodes, Self::probe, Self::start_roles] {
            if self.verdict.is_none() {
                step(self, cx);
            }
        }
        self.verdict.take()
    }

    fn start_roles(&mut self, cx: &mut WorkContext<'_>) {
        self.unsaved_roster.take_if(|(revision, _)| cx.cache.has_saved(*revision));
        if self.unsaved_roster.is_some_and(|(_, until)| cx.now.clock >= until) {
            let message = "workers cannot start on new nodes while the run's record cannot be written";
            return self.fail(Cause::new(CauseKind::Start, message));
        }
        for role in &mut self.roles {
            role.held_until.take_if(|until| cx.now.clock >= *until);
        }
        self.draining &= self.has_workers();
        if self.draining {
            return;
        }
        (0..self.roles.len()).for_each(|role| self.launch_booked(cx, role));
        for role in 0..self.roles.len() {
            let awaits_state = cx.is_flushing && !self.roles[role].after.is_empty();
            if self.is_ready(role) && !awaits_state && self.verdict.is_none() {
                self.line_up(cx, role);
            }
        }
    }

    fn is_ready(&self, role: usize) -> bool {
        let has_passed = |other: &usize| match &self.roles[*other] {
            RoleProgress { phase: RolePhase::Finished, busy, .. } => *busy == 0,
            RoleProgress { phase: RolePhase::Active { .. }, booked, .. } => {
                self.plan.roles[*other].service && booked.is_empty()
            }
            _ => false,
        };
        let role = &self.roles[role];
        (role.phase, role.busy, role.held_until) == (RolePhase::Waiting, 0, None)
            && role.after.iter().all(has_passed)
    }

    fn pick_port(&mut self, role: usize) {
        let request_id = self.request_id();
        self.roles[role].phase = RolePhase::Picking { request_id };
        self.effects
            .push(Effect::Command(self.ranks.places(role)[0].node, NodeCommand::PickPort { request_id }));
    }

    fn book(&mut self, rank: u32, cache: &mut StateCache) {
        cache.progress_mut().starts[rank as usize] += 1;
        let role = &mut self.roles[self.ranks.role_of(rank)];
        role.booked.push(rank);
        role.booked_at = cache.revision();
    }

    fn launch_booked(&mut self, cx: &WorkContext<'_>, role: usize) {
        let RoleProgress { phase: RolePhase::Active { port }, booked_at, held_until: None, .. } =
            self.roles[role]
        else {
            return;
        };
        if self.roles[role].booked.is_empty()
            || !cx.cache.has_tried(booked_at)
            || self.unsaved_roster.is_some()
        {
            return;
        }
        let mut booked = std::mem::take(&mut self.roles[role].booked);
        booked.sort_unstable();
        let starts = &cx.cache.progress().starts;
        for ranks in booked.chunk_by(|a, b| a + 1 == *b && starts[*a as usize] == starts[*b as usize]) {
            let nodes = self.ranks.by_node(ranks);
            self.tell(EventKind::Started {
                role: self.plan.roles[role].name.clone(),
                first_rank: ranks[0],
                workers: ranks.len() as u32,
                attempt: starts[ranks[0] as usize] - 1,
                master: self.ranks.master(role, port).to_string(),
                nodes: nodes
                    .map(|(place, ranks)| (place.join.node.name.clone(), ranks.len() as u32))
                    .collect(),
            });
        }
        if booked.len() == self.ranks.of_role(role).len() {
            let own = |ranks: &std::ops::Range<u32>| ranks.start - booked[0]..ranks.end - booked[0];
            let places =
                self.ranks.places(role).iter().map(|place| (place.node, own(&place.ranks))).collect();
            self.effects.push(Effect::Lineup(Lineup { role, places }));
        }
        self.is_preloading |= self.wants_auto_preload(cx);
        for (place, ranks) in self.ranks.by_node(&booked) {
            let mut start = self.ranks.start(&self.plan, cx.cache.progress(), place, ranks, port);
            start.auto_preload = self.wants_auto_preload(cx);
            self.effects.push(Effect::Command(place.node, NodeCommand::Start(Box::new(start))));
        }
        if booked.len() == self.ranks.of_role(role).len() {
            self.roles[role].pool.nodes().for_each(|node| self.warm_up(cx, node));
        }
        for rank in booked {
            self.steps.on_start(role, rank, cx.now);
            self.launched[rank as usize] = cx.now.clock;
            self.set(rank, WorkerState::Running);
        }
        self.reset_watch(cx.now);
    }

    /// Stops workers so that they start again.
    fn stop_scope(
        &mut self,
        cx: &mut WorkContext<'_>,
        scope: RestartGroup,
        grace: Duration,
        checkpoint: Option<Signal>,
    ) {
        match scope {
            RestartGroup::Worker(rank) if self.ranks.of_role(self.ranks.role_of(rank)).len() > 1 => {
                self.order_stop(&[rank], grace, checkpoint)
            }
            // A role's only worker gets a fresh rendezvous too.
            RestartGroup::Worker(rank) => {
                self.stop_role(cx, self.ranks.role_of(rank), RolePhase::Waiting, grace, checkpoint)
            }
            RestartGroup::Role(role) => self.stop_role(cx, role, RolePhase::Waiting, grace, checkpoint),
            RestartGroup::Job => {
                self.draining = true;
                for role in 0..self.roles.len() {
                    if !(self.roles[role].runs_once && self.roles[role].phase == RolePhase::Finished) {
                        self.stop_role(cx, role, RolePhase::Waiting, grace, checkpoint);
                    }
                }
            }
        }
    }

    fn stop_role(
        &mut self,
        cx: &mut WorkContext<'_>,
        role: usize,
        then: RolePhase,
        grace: Duration,
        checkpoint: Option<Signal>,
    ) {
        (self.roles[role].phase, self.roles[role].finish_at) = (then, None);
        for rank in std::mem::take(&mut self.roles[role].booked) {
            cx.cache.progress_mut().starts[rank as usize] -= 1;
        }
        if self.roles[role].busy > 0 {
            // The next attempt may ask them again.
            self.roles[role].pool.unfit.clear();
            let live: Vec<u32> = self.ranks.of_role(role).filter(|rank| self.is_live(*rank)).collect();
            self.order_stop(&live, grace, checkpoint);
            self.reset_watch(cx.now);
        }
    }

    fn order_stop(&mut self, ranks: &[u32], grace: Duration, checkpoint: Option<Signal>) {
        for (place, ranks) in self.ranks.by_node(ranks) {
            let stop = Stop { ranks: ranks.to_vec(), grace, checkpoint, is_finished: false };
            self.effects.push(Effect::Command(place.node, NodeCommand::Stop(stop)));
        }
        ranks.iter().for_each(|rank| self.set(*rank, WorkerState::Stopping));
    }

    fn is_live(&self, rank: u32) -> bool {
        matches!(self.workers[rank as usize], WorkerState::Running | WorkerState::Exited)
    }

    fn set(&mut self, rank: u32, new: WorkerState) {
        let old = std::mem::replace(&mut self.workers[rank as usize], new);
        self.readers.note_change();
        self.steps.has_news = true;
        let role = &mut self.roles[self.ranks.role_of(rank)];
        role.busy = role.busy + u32::from(new != WorkerState::Idle) - u32::from(old != WorkerState::Idle);
        self.running =
            self.running + u32::from(new == WorkerState::Running) - u32::from(old == WorkerState::Running);
    }

    fn request_id(&mut self) -> u64 {
        self.request_ids += 1;
        self.request_ids
    }

    fn tell(&mut self, event: EventKind) {
        self.effects.push(Effect::Event(event));
    }

    /// The first verdict stands.
    fn fail(&mut self, cause: Cause) {
        self.verdict.get_or_insert(LeaderAction::End(Outcome::Failed(cause)));
    }
}
