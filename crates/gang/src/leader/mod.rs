//! The leader: it gathers the nodes, runs the roles or tasks on them, and brings the run to one end or hands it on.

mod authority;
mod ending;
mod gathering;
mod kept_state;
mod members;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::state::Outcome;
use runyard_proto::control::{AgentMessage, Join, LeaderCommand, LeaderMessage, Urgency};

use self::authority::Backing;
use self::ending::Departure;
use crate::fences::Fences;
use crate::kept_state::KeptState;
use crate::member::LeaseGrant;
use crate::membership::Membership;
use crate::state_cache::{Revision, StateCache};
use crate::timing::Timing;
use crate::work::{Effect, LeaderAction, WorkContext, Workload};
use crate::{Action, Connection, Disconnect, DispatcherEvent, Now, Replacement, StoreReply, failover};

#[derive(Debug)]
pub(super) struct Leader {
    plan: Arc<Plan>,
    replacement: Replacement,
    /// The times that hold now, and those for when nothing can take over from a silent node.
    timing: Timing,
    patient: Timing,
    is_quick: bool,
    cache: StateCache,
    membership: Membership,
    fences: Fences,
    /// Nodes that their backend is taking away, until their workers have stopped.
    leaving: Vec<u32>,
    /// And then, until the kept state has been written.
    emptied: Vec<u32>,
    kept_state: KeptState,
    kept_state_ids: u64,
    /// The end of the wait for its last write.
    last_write_by: Option<Duration>,
    /// A cancel has asked for no grace.
    is_killed: bool,
    /// Present once enough nodes have joined.
    work: Option<Box<dyn Workload>>,
    /// The end of the wait for nodes.
    gather_by: Option<Duration>,
    /// The end of the wait for more nodes than are needed.
    settle_by: Option<Duration>,
    time_limit: Option<Duration>,
    /// When workers must begin their checkpoint, to be done within the allocation.
    allocation_limit: Option<Duration>,
    backing: Backing,
    next_roll_call: Duration,
    may_resign: bool,
    /// It has lost all the others at once, so it is more likely the one that is cut off.
    pub has_resigned: bool,
    departure: Option<Departure>,
    /// Set when the last state is written, to bound the wait for the store.
    leave_by: Option<Duration>,
    dismissed: bool,
    notices: HashSet<String>,
    pending: Vec<Action>,
}

impl Leader {
    pub fn new(now: Now, grant: LeaseGrant) -> Self {
        let LeaseGrant { plan, replacement, latest, since, predecessor, has_led_or_followed, may_resign } =
            grant;
        let timing = Timing::of(&plan);
        let fences =
            failover::inherited_fences(now.clock, &plan, &latest.state.progress, predecessor.as_ref());
        // Within a running allocation, nodes that are coming at all are there already.
        let timeout = if has_led_or_followed && latest.state.progress.started.is_some() {
            replacement.rejoin_timeout(&plan)
        } else {
            plan.placement.gather_timeout.0
        };
        let mut leader = Self {
            cache: StateCache::new(latest, since, timing.renewal),
            membership: Membership::new(&plan),
            leaving: Vec::new(),
            emptied: Vec::new(),
            kept_state: KeptState::default(),
            kept_state_ids: 0,
            last_write_by: None,
            is_killed: false,
            work: None,
            gather_by: Some(now.clock + timeout),
            settle_by: None,
            time_limit: None,
            allocation_limit: None,
            backing: Backing::default(),
            next_roll_call: now.clock + timing.ping,
            has_resigned: false,
            departure: None,
            leave_by: None,
            dismissed: false,
            notices: HashSet::new(),
            pending: Vec::new(),
            timing,
            patient: timing,
            is_quick: false,
            fences,
            may_resign,
            replacement,
            plan,
        };
        match predecessor
            .map(|predecessor| failover::settle(now, &leader.plan, &mut leader.cache, &predecessor))
        {
            Some(Ok(events)) => events.into_iter().for_each(|event| leader.tell(event)),
            Some(Err(cause)) => leader.fail(now, *cause),
            None => {}
        }
        leader.choose_times(now);
        leader
    }

    pub fn agent_of(&self, rank: u32) -> Option<Join> {
        self.membership.join(self.work.as_ref()?.node_of(rank)?)
    }

    pub fn state(&self) -> &runyard_core::state::State {
        self.cache.state()
    }

    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        self.membership.connections()
    }

    pub fn deadline(&self) -> Option<Duration> {
        let own = [Some(self.next_roll_call), self.time_limit, self.allocation_limit];
        let gathering = [self.gather_by, self.settle_by].map(|time| time.filter(|_| self.is_gathering()));
        let parts = [
            self.cache.deadline().filter(|_| !self.dismissed),
            self.fences.deadline(),
            self.work.as_ref().and_then(|work| work.deadline()),
        ];
        own.into_iter().chain(gathering).chain(parts).flatten().min()
    }

    /// The answer to that revision shows whether another has taken the lease.
    pub fn ask_store(&mut self, now: Now) -> Revision {
        self.cache.write_now(now);
        self.cache.revision()
    }

    pub fn has_tried(&self, revision: Revision) -> bool {
        self.cache.has_tried(revision)
    }

    pub fn on_store(&mut self, now: Now, reply: StoreReply) {
        self.cache.on_reply(now, reply);
    }

    pub fn on_message(&mut self, now: Now, connection: Connection, message: AgentMessage) {
        let Some(node) = self.membership.node_of(connection) else {
            return match message {
                AgentMessage::Join(join) => self.on_join(now, connection, join),
                _ => self.pending.push(Action::Close(connection)),
            };
        };
        self.membership.hear(node, now.clock, None);
        match message {
            AgentMessage::Ping { sent, echo } => {
                self.membership.hear(node, now.clock, Some(echo));
                self.pong(now, connection, sent);
            }
            AgentMessage::Cancel { urgency } => self.cancel(now, urgency),
            AgentMessage::Refresh => self.cache.write_now(now),
            AgentMessage::Spawned
                if self.cache.progress().idle_allocations > 0 && self.departure.is_none() =>
            {
                self.cache.progress_mut().idle_allocations = 0
            }
            AgentMessage::Signalled { signal } if signal == self.plan.recovery.signal => {
                let cause = Cause::new(CauseKind::Timeout, format!("SIG{signal} has asked for a checkpoint"));
                // All of the agents report it, and one stop serves them.
                if self.work.as_ref().is_some_and(|work| work.has_running_workers()) {
                    self.end_allocation(now, cause);
                }
            }
            AgentMessage::Leaving => self.on_leaving(now, node),
            AgentMessage::Stuck { process } => self.on_stuck(now, node, connection, &process),
            AgentMessage::Notice { message } => {
                if self.notices.insert(message.clone()) {
                    self.tell(EventKind::warning(message));
                }
            }
            AgentMessage::Note { message } => self.tell(EventKind::note(message)),
            // Every rank may report it, and the first tells enough.
            AgentMessage::Diverged { attempt, what } => {
                if self.notices.insert(format!("diverged in {attempt}")) {
                    let message =
                        format!("{} in attempt {attempt}", what.chars().take(200).collect::<String>());
                    self.tell(EventKind::note(&message));
                    self.cache.warn(message);
                }
            }
            AgentMessage::Shortfalls(shortfalls) => self.cache.progress_mut().note_shortfalls(shortfalls),
            AgentMessage::Warning { message } => self.cache.warn(message),
            AgentMessage::KeptState(report) => {
                self.with_kept_state(now, |state, cx| state.on_report(cx, node, report))
            }
            AgentMessage::FailedAfter { step } => {
                self.cache.kept_mut().into_iter().for_each(|kept| kept.reached = kept.reached.max(step))
            }
            about_workers => self.with_work(now, |work, cx| work.on_message(cx, node, about_workers)),
        }
    }

    pub fn has_dispatcher(&self) -> bool {
        self.plan.tasks.is_some() && self.work.is_some()
    }

    pub fn on_dispatcher(&mut self, now: Now, epoch: u64, event: DispatcherEvent) {
        if epoch == self.cache.state().epoch {
            self.with_work(now, |work, cx| work.on_dispatcher(cx, event));
        }
    }

    pub fn on_closed(&mut self, now: Now, connection: Connection, disconnect: Disconnect) {
        if let Some(node) = self.membership.node_of(connection) {
            self.lose(now, node, disconnect, "the connection to its agent was closed");
        }
    }

    pub fn advance(&mut self, now: Now, out: &mut Vec<Action>) {
        self.poll_members(now);
        self.with_kept_state(now, KeptState::advance);
        self.release_emptied();
        self.serve_clients(now);
        self.keep_limits(now);
        self.gather(now);
        let mut verdict = None;
        self.with_work(now, |work, cx| verdict = work.advance(cx));
        match verdict {
            Some(LeaderAction::End(outcome)) => self.conclude(now, outcome),
            Some(LeaderAction::Requeue(cause)) => self.depart(now, Departure::All, cause, false),
            Some(LeaderAction::EndAllocation(cause)) => self.end_allocation(now, cause),
            None => {}
        }
        self.finish(now);
        if !self.dismissed && !self.has_resigned {
            self.cache.advance(now, out);
        }
        out.append(&mut self.pending);
    }

    fn serve_clients(&mut self, now: Now) {
        let state = self.cache.state();
        let (cancel, kill, request) = (state.cancel, state.kill, state.stacks_asked);
        if cancel {
            self.cancel(now, if kill { Urgency::Immediate } else { Urgency::Graceful });
        }
        if request > self.cache.progress().stacks_taken {
            self.cache.progress_mut().stacks_taken = request;
            match &mut self.work {
                Some(work) => work.take_stacks(now, request),
                None => self.tell(EventKind::Stacks {
                    groups: Vec::new(),
                    quiet_for: None,
                    request: Some(request),
                }),
            }
        }
    }

    fn keep_limits(&mut self, now: Now) {
        if let Some(time) = self.time_limit.take_if(|limit| now.clock >= *limit).and(self.plan.time) {
            self.fail(now, Cause::new(CauseKind::Timeout, format!("the time limit of {time} was reached")));
        }
        let is_up = self.allocation_limit.take_if(|limit| now.clock >= *limit);
        let Some(time) = is_up.and(self.plan.recovery.allocation_time) else { return };
        let cause = Cause::new(CauseKind::Timeout, format!("the allocation of {time} is about to end"));
        self.end_allocation(now, cause);
    }

    fn end_allocation(&mut self, now: Now, cause: Cause) {
        if let Some(steps) = self.cache.steps_mut() {
            steps.timed_out = Some(steps.latest.attempt);
        }
        if self.replacement.requeues() {
            return self.depart(now, Departure::All, cause, true);
        }
        // The same nodes serve as the next allocation.
        if self.outcome().is_none() && self.count_allocation(now, &cause) {
            self.cache.progress_mut().allocated = Some(now.wall);
            self.with_work(now, |work, cx| work.interrupt(cx, cause));
            self.begin_allocation(now, Duration::ZERO);
        }
    }

    /// That much of it is `used` already.
    fn begin_allocation(&mut self, now: Now, used: Duration) {
        if let Some(time) = self.plan.recovery.allocation_time {
            let left = time.0.saturating_sub(used + self.plan.grace.0);
            self.allocation_limit = Some(now.clock + left);
            self.with_work(now, |work, _| work.on_allocation(left));
        }
    }

    /// Does nothing while nodes are being gathered.
    fn with_work(&mut self, now: Now, step: impl FnOnce(&mut dyn Workload, &mut WorkContext<'_>)) {
        let Some(work) = &mut self.work else { return };
        let is_flushing = self.kept_state.is_flushing();
        step(
            work.as_mut(),
            &mut WorkContext { now, cache: &mut self.cache, membership: &self.membership, is_flushing },
        );
        let effects = work.take_effects();
        self.carry_out(effects);
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Dispatcher(command) => self.pending.push(Action::Dispatcher(command)),
                Effect::Event(event) => self.tell(event),
                Effect::Command(node, command) => {
                    if let Some(entry) = self.membership.entry(node) {
                        self.send(entry.connection, LeaderCommand::Node(command));
                    }
                }
                Effect::Lineup(lineup) => self.kept_state.on_lineup(lineup),
                Effect::Flush(role) => self.flush(role),
            }
        }
    }

    fn tell(&mut self, event: EventKind) {
        self.pending.push(Action::Event(event));
    }

    fn send(&mut self, connection: Connection, command: LeaderCommand) {
        self.pending
            .push(Action::ToAgent(connection, LeaderMessage { epoch: self.cache.state().epoch, command }));
    }

    fn pong(&mut self, now: Now, connection: Connection, echo: Duration) {
        let node_timeout = self.plan.recovery.node_timeout;
        let (is_quick, valid_for) = (self.is_quick, self.vouches_for(now));
        self.send(
            connection,
            LeaderCommand::Pong { sent: now.clock, echo, node_timeout, is_quick, valid_for },
        );
    }

    fn outcome(&self) -> Option<&Outcome> {
        self.cache.progress().outcome.as_ref()
    }
}
