//! The leader's thread for tasks: it feeds the scheduler with what runners report, and sends them its orders.

mod calls;
mod failures;
mod links;
mod mailbox;
mod source;
mod stages;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::state::Outcome;
use runyard_gang::{DispatcherCommand, DispatcherEvent};
use runyard_tasks::protocol::{Ended, FromRunner, ToRunner};
use runyard_tasks::{Capacity, NodeId, Notice, Scheduler};
use runyard_wire::Purpose;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::calls::Calls;
pub(crate) use self::links::Caller;
use self::links::RunnerLinks;
use self::mailbox::{DispatcherMessage, LeaderHandle, Mailbox};
use self::source::TaskSource;
use self::stages::Stages;
use super::Alarm;
use crate::sender::QueueSender;

/// Messages that are taken in before the next dispatch.
const ROUND: usize = 1_024;
/// How long the first runner waits for the others, so that a short job is spread over them too.
const GATHER_TIMEOUT: Duration = Duration::from_secs(1);
/// New counts follow a change within these bounds. The older the run, the later, since each is kept in the record.
const COUNT_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];

/// The main thread's handle.
pub(crate) struct Dispatcher(Mailbox);

impl Dispatcher {
    /// `dir` is for the journal. If it cannot start, the leader is told to fail the run.
    pub fn start(
        plan: Arc<Plan>,
        launch: u32,
        epoch: u64,
        node: Option<NodeId>,
        dir: Option<PathBuf>,
        events: QueueSender<DispatcherEvent>,
    ) -> Option<Self> {
        let ((mailbox, messages), leader) = (mpsc::unbounded_channel(), LeaderHandle { events, epoch });
        let (own, to_leader) = (mailbox.clone(), leader.clone());
        let work = move |leader: LeaderHandle| {
            let mut scheduler = Scheduler::new();
            let source = match plan.tasks.as_ref().filter(|tasks| tasks.takes_calls) {
                Some(tasks) => TaskSource::Calls(
                    Calls::new(tasks.stages[0].name.clone(), leader.clone(), &mut scheduler).into(),
                ),
                None => TaskSource::Stages(Stages::open(&plan, launch, dir, &leader, &mut scheduler)?.into()),
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(DispatcherState::new(plan, node, scheduler, source, leader, own).work(messages));
            // A list may still be being read.
            runtime.shutdown_background();
            Ok(())
        };
        let thread = std::thread::Builder::new().name("dispatcher".into());
        let started = thread.spawn(move || to_leader.finish(work(to_leader.clone())));
        started.map_err(|error| leader.finish(Err(error))).ok().map(|_| Self(mailbox))
    }

    /// A dispatcher that has ended has said so, and needs no more.
    pub fn send(&self, command: DispatcherCommand) {
        let _ = self.0.send(DispatcherMessage::Command(command));
    }

    pub fn accept(&self, caller: Box<Caller>) {
        let _ = self.0.send(DispatcherMessage::Called(caller));
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum DispatcherPhase {
    /// No task starts before it is known that all can. With the time until which more runners are awaited.
    Gathering(Option<Instant>),
    Dispatching,
    /// The leader has been told the outcome.
    Concluded,
    Closing,
    Abandoned,
}

struct DispatcherState {
    plan: Arc<Plan>,
    /// The leader's own.
    node: Option<NodeId>,
    scheduler: Scheduler,
    source: TaskSource,
    links: RunnerLinks,
    leader: LeaderHandle,
    mailbox: Mailbox,
    phase: DispatcherPhase,
    /// The scheduler's clock starts here.
    began: Instant,
    last_size: Option<Capacity>,
    /// Whether the allocation has an end, and then whether any task has been assigned in it.
    allocation_was_used: Option<bool>,
    /// When to stop waiting for a node that the remaining tasks fit.
    give_up_at: Option<Instant>,
    next_count: Instant,
    has_changed: bool,
}

impl DispatcherState {
    fn new(
        plan: Arc<Plan>,
        node: Option<NodeId>,
        scheduler: Scheduler,
        source: TaskSource,
        leader: LeaderHandle,
        mailbox: Mailbox,
    ) -> Self {
        let began = Instant::now();
        Self {
            plan,
            node,
            scheduler,
            source,
            links: RunnerLinks::default(),
            leader,
            mailbox,
            phase: DispatcherPhase::Gathering(None),
            began,
            last_size: None,
            allocation_was_used: None,
            give_up_at: None,
            next_count: began + COUNT_PAUSES[0],
            has_changed: true,
        }
    }

    async fn work(mut self, mut messages: mpsc::UnboundedReceiver<DispatcherMessage>) {
        let (mut alarm, mut round) = (Alarm::new(), Vec::new());
        loop {
            let now = Instant::now();
            self.has_changed |= !round.is_empty();
            round.drain(..).for_each(|message| self.receive(now, message));
            if self.phase == DispatcherPhase::Abandoned {
                return;
            }
            self.advance(now);
            if self.phase == DispatcherPhase::Closing && self.links.is_empty() {
                return self.task_counts(now);
            }
            tokio::select! {
                _ = messages.recv_many(&mut round, ROUND) => {}
                () = alarm.at(self.deadline()) => {}
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let own = match self.phase {
            DispatcherPhase::Gathering(until) => [until.filter(|until| *until > Instant::now()), None],
            DispatcherPhase::Dispatching => [
                self.scheduler.deadline().map(|time| self.began + time),
                self.give_up_at.into_iter().chain(self.source.deadline()).min(),
            ],
            _ => [None; 2],
        };
        own.into_iter()
            .chain([self.links.deadline(), self.has_changed.then_some(self.next_count)])
            .flatten()
            .min()
    }

    fn receive(&mut self, now: Instant, message: DispatcherMessage) {
        match message {
            DispatcherMessage::Command(command) => self.obey(now, command),
            DispatcherMessage::Called(caller) if caller.purpose == Purpose::Tasks => {
                caller.greet(self.mailbox.clone())
            }
            DispatcherMessage::Called(caller) => {
                if let Some(calls) = self.source.calls() {
                    calls.connect(caller, self.mailbox.clone(), &mut self.scheduler);
                }
            }
            DispatcherMessage::Requests(connection, requests) => {
                if let Some(calls) = self.source.calls() {
                    calls.on_requests(now, connection, requests, &mut self.scheduler);
                }
                self.take_notices(None);
            }
            DispatcherMessage::Greeted(hello, link) => {
                if self.links.connect(&hello, link) {
                    self.scheduler.join(hello.node, hello.capacity);
                    self.last_size = Some(hello.capacity);
                    self.source
                        .calls()
                        .into_iter()
                        .for_each(|calls| calls.on_join(hello.node, hello.capacity));
                }
            }
            DispatcherMessage::Reports(node, attempt, reports) if self.links.is_current(node, attempt) => {
                for report in &reports {
                    self.scheduler.report(now - self.began, node, report);
                    let ended = if let FromRunner::Ended(ended) = report { Some(ended) } else { None };
                    if let Some((calls, ended)) = self.source.calls().zip(ended) {
                        calls.on_ended(ended, &mut self.scheduler);
                    }
                    self.take_notices(ended);
                }
            }
            DispatcherMessage::HungUp(node, attempt) if self.links.is_current(node, attempt) => {
                // A runner that stops in good order has reported the end of each.
                for (task, memory) in self.scheduler.running_on(node) {
                    self.scheduler.note_killed(task, memory);
                }
                self.links.hang_up(node, now);
                self.scheduler.drain(node);
            }
            DispatcherMessage::Reports(..) | DispatcherMessage::HungUp(..) => {}
            DispatcherMessage::Listed(stage, list) => {
                if let Some(stages) = self.source.stages() {
                    stages.supply(stage, list, &mut self.scheduler);
                }
            }
        }
    }

    fn obey(&mut self, now: Instant, command: DispatcherCommand) {
        match command {
            DispatcherCommand::Admit { node, attempt, name } => {
                self.scheduler.lose(node);
                self.links.admit(node, attempt, name);
            }
            DispatcherCommand::Drain(node) => {
                self.links.drain(node);
                self.scheduler.drain(node);
            }
            DispatcherCommand::Lose(node) => self.links.lose(node, now),
            DispatcherCommand::AllocationLeft(left) => {
                self.scheduler.set_allocation_end(Some(now - self.began + left));
                self.allocation_was_used = Some(false);
            }
            DispatcherCommand::Close => self.phase = DispatcherPhase::Closing,
            DispatcherCommand::Abandon => self.phase = DispatcherPhase::Abandoned,
            DispatcherCommand::Begin { .. } => {}
        }
    }

    /// `ended` is the report that these notices come of.
    fn take_notices(&mut self, ended: Option<&Ended>) {
        while let Some(notice) = self.scheduler.next_notice() {
            if let Notice::SetAside(node) = notice {
                let name = self.links.name(node);
                self.leader.warn(format!("{name} fails task after task, so it is set aside for a while"));
            }
            self.source.on_notice(notice, ended, &self.links, &mut self.scheduler);
        }
    }

    fn advance(&mut self, now: Instant) {
        while let Some(node) = self.links.next_lost(now) {
            self.scheduler.lose(node);
        }
        if self.source.calls().is_some() && self.last_size.is_some() && !self.links.awaits_any() {
            self.scheduler.settle();
        }
        self.take_notices(None);
        self.gather(now);
        if matches!(self.phase, DispatcherPhase::Gathering(_) | DispatcherPhase::Dispatching) {
            self.source.stages().into_iter().for_each(|stages| stages.read_wanted(&self.mailbox));
        }
        // Before any order, so that no task starts on the strength of an end that a new leader would not know.
        self.source.flush();
        if self.phase == DispatcherPhase::Dispatching {
            self.scheduler.dispatch(now - self.began);
        }
        if let Some((stages, node)) = self.source.stages().zip(self.node) {
            stages.list_running(node, &self.scheduler);
        }
        if self.phase == DispatcherPhase::Dispatching {
            self.send_orders();
            if let Some(outcome) = self.source.outcome(now, &self.scheduler) {
                self.conclude(outcome);
            } else {
                self.watch_for_a_stall(now);
            }
        }
        if self.has_changed && now >= self.next_count {
            self.task_counts(now);
        }
    }

    fn gather(&mut self, now: Instant) {
        let (DispatcherPhase::Gathering(until), Some(size)) = (&mut self.phase, self.last_size) else {
            return;
        };
        let (is_overdue, is_whole) =
            (now >= *until.get_or_insert(now + GATHER_TIMEOUT), !self.links.awaits_any());
        match self.source.misfit(&self.scheduler, size) {
            None if is_whole || is_overdue => self.phase = DispatcherPhase::Dispatching,
            Some(cause) if is_whole => self.conclude(Outcome::Failed(cause)),
            _ => {}
        }
    }

    fn send_orders(&mut self) {
        while let Some((node, mut orders)) = self.scheduler.next_orders() {
            for order in &mut orders {
                if let ToRunner::Assign(assignment) = order {
                    assignment.payload = self.source.payload(assignment);
                    self.allocation_was_used = self.allocation_was_used.and(Some(true));
                    self.has_changed = true;
                }
            }
            self.links.send(node, orders);
        }
    }

    fn watch_for_a_stall(&mut self, now: Instant) {
        if !self.scheduler.is_stalled() {
            self.give_up_at = None;
            return;
        }
        let timeout = self.plan.placement.gather_timeout.0;
        let (kind, message) = match self.allocation_was_used.take() {
            Some(true) => return self.leader.tell(DispatcherEvent::OutOfTime),
            Some(false) => {
                (CauseKind::Timeout, "the allocation is too short for any task to start within its time-out")
            }
            None if now < *self.give_up_at.get_or_insert(now + timeout) => return,
            None => (CauseKind::NodeLost, "no node is left that the remaining tasks fit"),
        };
        self.conclude(Outcome::Failed(Cause::new(kind, message)));
    }

    fn conclude(&mut self, outcome: Outcome) {
        self.phase = DispatcherPhase::Concluded;
        self.leader.tell(DispatcherEvent::End(Box::new(outcome)));
    }

    fn task_counts(&mut self, now: Instant) {
        let task_counts = self.source.task_counts(&self.scheduler);
        let pause = ((now - self.began) / 50).clamp(COUNT_PAUSES[0], COUNT_PAUSES[1]);
        (self.has_changed, self.next_count) =
            (false, now + pause * (1 + task_counts.stages.len() as u32 / 16));
        self.leader.tell(DispatcherEvent::TaskCounts(Box::new(task_counts)));
    }
}
