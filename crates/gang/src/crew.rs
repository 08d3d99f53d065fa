//! Keeps a runner on each node of a job of tasks, and tells the dispatcher which of them it may use.
//!
//! A runner is a node's one worker, and its rank is the node's number. So the rules that keep a rank from running twice
//! do the same for tasks: the dispatcher gives a node's tasks to others only once its runner is known to be gone.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::{RestartScope, Signal};
use runyard_core::state::Outcome;
use runyard_core::tally::Tally;
use runyard_proto::control::{Briefing, Directive, Failure, Report};

use crate::ledger::{Ledger, Revision};
use crate::timing::LAST_SAVE;
use crate::work::{Context, Effect, Verdict, Work};
use crate::{Now, OWN, budget, ranks};

/// A runner that has ended by itself is replaced after this long. By then a signal to the whole job has explained it.
const REPLACEMENT: Duration = Duration::from_secs(1);
/// The least time between two writes of the store for the sake of a tally.
const TALLY_WRITES: Duration = Duration::from_secs(1);

/// From the lead to its dispatcher.
#[derive(Debug, Clone, PartialEq)]
pub enum Duty {
    Begin {
        plan: Arc<Plan>,
        launch: u32,
        epoch: u64,
    },
    /// This attempt of the node's runner is about to start, and may have tasks.
    Admit {
        node: u32,
        attempt: u32,
        name: String,
    },
    /// It gets no more tasks.
    Drain(u32),
    /// Nothing that it started is left.
    Lose(u32),
    AllocationLeft(Duration),
    /// No runner is left. [`News::Closed`] answers it, once the journal has all that they reported.
    Close,
    /// This agent leads no more.
    Abandon,
}

/// From the dispatcher to its lead.
#[derive(Debug, Clone)]
pub enum News {
    Tally(Box<Tally>),
    Event(Box<EventKind>),
    /// For the run's state.
    Warning(String),
    /// Every task has ended, or the rest never can.
    End(Box<Outcome>),
    /// The tasks that are left might not end within this allocation.
    OutOfTime,
    Closed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Runner {
    None,
    /// It starts once the store has the roster.
    Booked,
    Running,
    /// Or its node is lost.
    Stopping,
}

#[derive(Debug, Clone)]
struct Hand {
    runner: Runner,
    agent: u64,
    /// Why its last runner ended by itself.
    mishap: Option<Cause>,
    /// Its runner cannot start there.
    is_unfit: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Working,
    /// Since then.
    Ending(Duration),
    /// The dispatcher may be stuck on a shared folder, so it has until then.
    Closing(Duration),
}

#[derive(Debug)]
pub(super) struct Crew {
    plan: Arc<Plan>,
    hands: Vec<Hand>,
    /// Runners that are running or stopping.
    busy: u32,
    /// Nodes that are to get a runner, and when.
    vacancies: BTreeSet<(Duration, u32)>,
    booked: Vec<u32>,
    /// The revision whose roster has those, and how long the store has to take it.
    roster: Option<(Revision, Duration)>,
    next_tally_write: Duration,
    /// The state has a tally that the store has not been asked to take.
    has_unwritten_tally: bool,
    phase: Phase,
    /// The dispatcher has gone, or is waited for no longer.
    is_closed: bool,
    /// All tasks have ended, and they were commands.
    is_finished: bool,
    is_killing: bool,
    effects: Vec<Effect>,
    verdict: Option<Verdict>,
}

impl Crew {
    pub fn new(plan: Arc<Plan>, cx: &mut Context<'_>) -> Self {
        cx.ledger.progress_mut().starts.resize(plan.nodes() as usize, 0);
        cx.ledger.progress_mut().waiting = None;
        let (launch, epoch) = (cx.ledger.state().launch, cx.ledger.state().epoch);
        Self {
            hands: vec![
                Hand { runner: Runner::None, agent: 0, mishap: None, is_unfit: false };
                plan.nodes() as usize
            ],
            busy: 0,
            vacancies: cx.seats.occupants().map(|(node, _)| (cx.now.clock, node)).collect(),
            booked: Vec::new(),
            roster: None,
            next_tally_write: cx.now.clock,
            has_unwritten_tally: false,
            phase: Phase::Working,
            is_closed: false,
            is_finished: false,
            is_killing: false,
            effects: vec![Effect::Dispatcher(Duty::Begin { plan: plan.clone(), launch, epoch })],
            verdict: None,
            plan,
        }
    }

    fn book_vacancies(&mut self, cx: &mut Context<'_>) {
        let before = self.booked.len();
        while let Some(&(_, node)) = self.vacancies.first().filter(|(due, _)| cx.now.clock >= *due) {
            self.vacancies.pop_first();
            let hand = &mut self.hands[node as usize];
            let occupant = cx.seats.occupant(node).filter(|_| cx.seats.is_present(node));
            let Some(occupant) = occupant.filter(|_| hand.runner == Runner::None && !hand.is_unfit) else {
                continue;
            };
            (hand.runner, hand.agent) = (Runner::Booked, occupant.join.node.agent);
            if let Some(mishap) = hand.mishap.take() {
                self.pay_for(cx, mishap, "its tasks start again");
            }
            cx.ledger.progress_mut().starts[node as usize] += 1;
            self.booked.push(node);
        }
        if self.booked.len() > before {
            let manned = self.hands.iter().filter(|hand| hand.runner != Runner::None);
            cx.ledger.progress_mut().roster = manned.map(|hand| hand.agent).collect();
            self.roster = Some((cx.ledger.revision(), cx.now.clock + self.plan.placement.gather_timeout.0));
        }
    }

    fn start_booked(&mut self, cx: &Context<'_>) {
        if self.roster.take_if(|(revision, _)| cx.ledger.has_saved(*revision)).is_some() {
            std::mem::take(&mut self.booked).into_iter().for_each(|node| self.start(cx, node));
        } else if self.roster.take_if(|(_, until)| cx.now.clock >= *until).is_some() {
            self.fail(Cause::new(
                CauseKind::Start,
                "tasks cannot start on new nodes while the run's record cannot be written",
            ));
        }
    }

    fn start(&mut self, cx: &Context<'_>, node: u32) {
        let listener = cx.ledger.state().lease.as_ref().and_then(|lease| lease.addresses.first().copied());
        let (Runner::Booked, Some(occupant), Some(listener), Some(tasks)) =
            (self.hands[node as usize].runner, cx.seats.occupant(node), listener, self.plan.tasks.clone())
        else {
            return;
        };
        let (role, name) = (&self.plan.roles[0], occupant.join.node.name.clone());
        let attempt = cx.ledger.progress().starts[node as usize] - 1;
        let lead = match occupant.connection {
            OWN => listener,
            _ => SocketAddr::new(occupant.join.lead_address, listener.port()),
        };
        let briefing = Briefing {
            lead,
            node,
            attempt,
            tasks,
            resources: role.resources.clone(),
            declared: role.env.keys().cloned().collect(),
            grace: self.plan.grace.0,
        };
        let (role, master, nodes) = (role.name.clone(), lead.to_string(), vec![(name.clone(), 1)]);
        self.effects.extend([
            Effect::Dispatcher(Duty::Admit { node, attempt, name }),
            Effect::Event(EventKind::Started { role, first_rank: node, workers: 1, attempt, master, nodes }),
            Effect::Order(node, Directive::Start(Box::new(ranks::start_runner(&self.plan, briefing)))),
        ]);
        self.hands[node as usize].runner = Runner::Running;
        self.busy += 1;
    }

    fn stop(&mut self, node: u32, grace: Duration, checkpoint: Option<Signal>) {
        let runner = &mut self.hands[node as usize].runner;
        match runner {
            Runner::Booked => *runner = Runner::None,
            Runner::Running => {
                *runner = Runner::Stopping;
                let stop =
                    Directive::Stop { ranks: vec![node], grace, checkpoint, is_finished: self.is_finished };
                self.effects.extend([Effect::Dispatcher(Duty::Drain(node)), Effect::Order(node, stop)]);
            }
            Runner::None | Runner::Stopping => {}
        }
    }

    fn on_exit(&mut self, cx: &Context<'_>, node: u32, failure: Option<Box<Failure>>) {
        let (hand, occupant) = (&mut self.hands[node as usize], cx.seats.occupant(node));
        let Some(name) = occupant.filter(|_| hand.runner == Runner::Running).map(|at| &at.join.node.name)
        else {
            return;
        };
        let mut cause = failure
            .map_or_else(|| Cause::new(CauseKind::Signal, "stopped from outside"), |it| it.cause)
            .on(name);
        if cause.kind == CauseKind::Start {
            cause.message = format!("{name} cannot run tasks: {}", cause.message);
            hand.is_unfit = true;
            if cx.seats.occupants().all(|(node, _)| self.hands[node as usize].is_unfit) {
                self.fail(cause);
            } else {
                self.effects.push(Effect::Event(EventKind::warning(cause.message)));
            }
        } else {
            cause.message = format!("the runner of {name}'s tasks has ended: {}", cause.message);
            hand.mishap = Some(cause);
        }
        self.stop(node, Duration::ZERO, None);
    }

    fn on_cleared(&mut self, now: Now, node: u32) {
        let hand = &mut self.hands[node as usize];
        if hand.runner == Runner::Stopping {
            (hand.runner, self.busy) = (Runner::None, self.busy - 1);
            self.effects.push(Effect::Dispatcher(Duty::Lose(node)));
            self.vacancies
                .insert((now.clock + if hand.mishap.is_some() { REPLACEMENT } else { Duration::ZERO }, node));
        }
    }

    /// A loss is free, but a task that brings down every node it is given must not go on for ever.
    fn pay_for(&mut self, cx: &mut Context<'_>, mut cause: Cause, sequel: &str) {
        self.effects.push(Effect::Event(EventKind::Failed { cause: cause.clone(), consequence: false }));
        let event = if budget::excuse(cx.now, &self.plan, cx.ledger) {
            Some(EventKind::Interrupted { reason: sequel.to_owned(), cause: Some(cause.clone()) })
        } else {
            budget::spend(&self.plan, cx.ledger, &cause, RestartScope::Worker)
        };
        match event {
            Some(event) => self.effects.push(Effect::Event(event)),
            None => {
                cause.message += "; that keeps happening, so a task may be the cause";
                self.fail(cause);
            }
        }
    }

    fn write_tally(&mut self, now: Now, ledger: &mut Ledger) {
        if self.has_unwritten_tally && now.clock >= self.next_tally_write {
            (self.has_unwritten_tally, self.next_tally_write) = (false, now.clock + TALLY_WRITES);
            ledger.write_now(now);
        }
    }

    fn fail(&mut self, cause: Cause) {
        self.verdict.get_or_insert(Verdict::End(Outcome::Failed(cause)));
    }
}

impl Work for Crew {
    fn advance(&mut self, cx: &mut Context<'_>) -> Option<Verdict> {
        self.write_tally(cx.now, cx.ledger);
        match self.phase {
            Phase::Working => {
                self.book_vacancies(cx);
                if self.verdict.is_none() {
                    self.start_booked(cx);
                }
                return self.verdict.take();
            }
            Phase::Ending(_) if self.busy == 0 => {
                self.phase = Phase::Closing(cx.now.clock + LAST_SAVE);
                self.effects.push(Effect::Dispatcher(Duty::Close));
            }
            Phase::Closing(until) if cx.now.clock >= until => self.is_closed = true,
            _ => {}
        }
        None
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    fn deadline(&self) -> Option<Duration> {
        let own = match self.phase {
            Phase::Working => {
                [self.vacancies.first().map(|(due, _)| *due), self.roster.map(|(_, until)| until)]
            }
            Phase::Ending(since) => [(self.busy == 0).then_some(since), None],
            Phase::Closing(until) => [(!self.is_closed).then_some(until), None],
        };
        own.into_iter().flatten().chain(self.has_unwritten_tally.then_some(self.next_tally_write)).min()
    }

    fn has_workers(&self) -> bool {
        self.busy > 0 || !self.is_closed
    }

    fn has_running_workers(&self) -> bool {
        self.hands.iter().any(|hand| hand.runner == Runner::Running)
    }

    fn has_workers_on(&self, node: u32) -> bool {
        matches!(self.hands[node as usize].runner, Runner::Running | Runner::Stopping)
    }

    fn on_report(&mut self, cx: &mut Context<'_>, node: u32, report: Report) {
        match report {
            Report::Exited { failure, .. } => self.on_exit(cx, node, failure),
            Report::Cleared { .. } => self.on_cleared(cx.now, node),
            _ => {}
        }
    }

    fn on_node_joined(&mut self, cx: &mut Context<'_>, node: u32) {
        (self.hands[node as usize].is_unfit, self.hands[node as usize].mishap) = (false, None);
        self.vacancies.insert((cx.now.clock, node));
    }

    fn on_node_lost(&mut self, cx: &mut Context<'_>, node: u32, cause: Cause) {
        self.stop(node, Duration::ZERO, None);
        if self.phase != Phase::Working {
            return self.effects.push(Effect::Event(EventKind::warning(cause.message)));
        }
        if cx.seats.occupants().all(|(node, _)| self.hands[node as usize].is_unfit) {
            return self.fail(cause);
        }
        self.pay_for(cx, cause, "its tasks go to other nodes");
    }

    fn on_node_fenced(&mut self, cx: &mut Context<'_>, node: u32) {
        self.on_cleared(cx.now, node);
    }

    fn on_node_leaving(&mut self, _: &mut Context<'_>, node: u32, cause: Cause) {
        if self.phase == Phase::Working {
            self.effects.push(Effect::Event(EventKind::note(format!(
                "{}; its tasks go to other nodes",
                cause.message
            ))));
            self.stop(node, self.plan.grace.0, Some(self.plan.recovery.signal));
        }
    }

    fn interrupt(&mut self, _: &mut Context<'_>, cause: Cause) {
        if self.phase != Phase::Working {
            return;
        }
        self.effects.push(Effect::Event(EventKind::Interrupted {
            reason: self.plan.checkpoint_notice(),
            cause: Some(cause),
        }));
        for node in 0..self.plan.nodes() {
            if self.hands[node as usize].runner == Runner::Running {
                self.stop(node, self.plan.grace.0, Some(self.plan.recovery.signal));
            }
        }
    }

    fn wind_up(&mut self, cx: &mut Context<'_>, checkpoint: Option<Signal>) {
        if self.phase == Phase::Working {
            self.phase = Phase::Ending(cx.now.clock);
            (0..self.plan.nodes()).for_each(|node| self.stop(node, self.plan.grace.0, checkpoint));
        }
    }

    fn kill_all(&mut self) {
        if std::mem::replace(&mut self.is_killing, true) {
            return;
        }
        for (node, _) in (0..).zip(&self.hands).filter(|(_, hand)| hand.runner == Runner::Stopping) {
            let stop = Directive::Stop {
                ranks: vec![node],
                grace: Duration::ZERO,
                checkpoint: None,
                is_finished: false,
            };
            self.effects.push(Effect::Order(node, stop));
        }
    }

    fn take_stacks(&mut self, _: Now, request: u32) {
        self.effects.push(Effect::Event(EventKind::Stacks {
            groups: Vec::new(),
            quiet_for: None,
            request: Some(request),
        }));
    }

    fn on_allocation(&mut self, left: Duration) {
        self.effects.push(Effect::Dispatcher(Duty::AllocationLeft(left)));
    }

    fn on_news(&mut self, cx: &mut Context<'_>, news: News) {
        match news {
            News::Tally(tally) => {
                self.effects.push(Effect::Event(EventKind::Tasks { stages: tally.stages.clone() }));
                cx.ledger.note_tally(*tally);
                self.has_unwritten_tally = true;
            }
            News::Event(event) => self.effects.push(Effect::Event(*event)),
            News::Warning(message) => {
                self.effects.push(Effect::Event(EventKind::warning(&message)));
                cx.ledger.warn(message);
            }
            News::End(outcome) => {
                self.effects
                    .push(Effect::Event(EventKind::Finished { role: self.plan.roles[0].name.clone() }));
                self.is_finished = self.plan.tasks.as_ref().is_some_and(|tasks| !tasks.takes_calls);
                self.verdict.get_or_insert(Verdict::End(*outcome));
            }
            News::OutOfTime => {
                let message = "the tasks that are left could outlast this allocation";
                self.verdict.get_or_insert(Verdict::EndAllocation(Cause::new(CauseKind::Timeout, message)));
            }
            News::Closed => self.is_closed = true,
        }
    }
}
