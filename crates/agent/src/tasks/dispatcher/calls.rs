//! An Executor's caller as the source of tasks.

use std::collections::HashMap;
use std::time::Duration;

use runyard_core::state::Outcome;
use runyard_core::task_counts::TaskCounts;
use runyard_tasks::calls::{CallerRequest, Exchange, MOST_WORK_BYTES, Reply};
use runyard_tasks::journal::{JournalEntry, TaskMark};
use runyard_tasks::protocol::Ended;
use runyard_tasks::{Capacity, NodeId, Notice, Scheduler, StageId, TaskEnd, TaskId};

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::failures::Failures;
use super::links::{Caller, RunnerLinks, carry};
use super::mailbox::{DispatcherMessage, LeaderHandle, Mailbox};
use crate::tasks::stage_counts;

/// A caller says something every few seconds. One that is silent this long has died with no word, and frees its nodes.
const CALLER_TIMEOUT: Duration = Duration::from_secs(90);

pub(super) struct Calls {
    exchange: Exchange,
    name: String,
    /// The newest connection's number, and the way to it.
    caller: Option<(u64, mpsc::UnboundedSender<Vec<Reply>>)>,
    pub give_up_at: Instant,
    is_finished: bool,
    slots: HashMap<NodeId, u32>,
    retried: u32,
    seconds: f64,
    failures: Failures,
    leader: LeaderHandle,
}

impl Calls {
    pub fn new(name: String, leader: LeaderHandle, scheduler: &mut Scheduler) -> Self {
        let (caller, is_finished, slots, retried, seconds, failures) = Default::default();
        let (exchange, give_up_at) = (Exchange::new(scheduler), Instant::now() + CALLER_TIMEOUT);
        Self { exchange, name, caller, give_up_at, is_finished, slots, retried, seconds, failures, leader }
    }

    /// The connection replaces any earlier one.
    pub fn connect(&mut self, caller: Box<Caller>, mailbox: Mailbox, scheduler: &mut Scheduler) {
        let (number, (outbox, batches)) =
            (self.caller.as_ref().map_or(0, |(last, _)| last + 1), mpsc::unbounded_channel());
        self.exchange.restart(scheduler);
        self.caller = Some((number, outbox));
        // The first reply tells the caller that it has reached a dispatcher.
        self.tell_slots();
        tokio::spawn(async move {
            let wrap = |requests| DispatcherMessage::Requests(number, requests);
            carry(caller.into_link()?, batches, Reply::bytes, &mailbox, wrap).await;
            tracing::debug!(number, "a caller's connection has ended");
            Some(())
        });
    }

    pub fn on_requests(
        &mut self,
        now: Instant,
        connection: u64,
        requests: Vec<CallerRequest>,
        scheduler: &mut Scheduler,
    ) {
        if self.caller.as_ref().is_none_or(|(newest, _)| *newest != connection) {
            return;
        }
        self.give_up_at = now + CALLER_TIMEOUT;
        if requests.is_empty() {
            self.tell_slots();
        }
        for request in requests {
            self.is_finished |= request == CallerRequest::Finish;
            self.exchange.request(request, scheduler);
        }
    }

    pub fn on_join(&mut self, node: NodeId, Capacity { cpus, usual_cpus, slots, .. }: Capacity) {
        self.slots.insert(node, slots.min(cpus / usual_cpus.max(1)));
        self.tell_slots();
    }

    fn tell_slots(&self) {
        self.send(vec![Reply::Slots(self.slots.values().sum())]);
    }

    fn send(&self, replies: Vec<Reply>) {
        // A caller whose connection has ended makes another.
        let _ = self.caller.as_ref().filter(|_| !replies.is_empty()).map(|(_, outbox)| outbox.send(replies));
    }

    /// Empty if it would be too large.
    pub fn payload(&self, task: TaskId) -> Vec<u8> {
        let work = self.exchange.work(task).filter(|work| work.bytes() <= MOST_WORK_BYTES);
        work.and_then(|work| postcard::to_stdvec(work).ok()).unwrap_or_default()
    }

    /// Call between the scheduler's taking that report and its notices.
    pub fn on_ended(&mut self, ended: &Ended, scheduler: &mut Scheduler) {
        if let Ok((ending, at)) = postcard::from_bytes(&ended.payload) {
            self.exchange.attempt_ended(ended.task, ending, Some(at), scheduler);
        }
    }

    pub fn on_notice(&mut self, notice: Notice, ended: Option<&Ended>, links: &RunnerLinks) {
        match notice {
            Notice::Retrying { .. } => self.retried += 1,
            Notice::Ended { end: TaskEnd::Succeeded, .. } => {
                self.seconds += ended.map_or(0.0, |ended| ended.took.as_secs_f64())
            }
            _ => {}
        }
        let node =
            if let Notice::Ended { node: Some(node), .. } = notice { Some(links.name(node)) } else { None };
        if let Some((name, message)) = self.exchange.on_notice(notice, node) {
            let (message, node) = (Some(message), node.map(str::to_owned));
            self.failures
                .add(&JournalEntry { message, node, ..JournalEntry::new(name, TaskMark::Failed, 0, 0) }, &[]);
        }
    }

    pub fn flush(&mut self) {
        let replies = self.exchange.take_replies();
        self.send(replies);
    }

    /// A call that fails is for its caller to judge.
    pub fn outcome(&self, now: Instant) -> Option<Outcome> {
        if now >= self.give_up_at && !self.is_finished {
            self.leader.warn("the Executor's caller has gone, so its nodes are given up");
            return Some(Outcome::Cancelled);
        }
        self.is_finished.then_some(Outcome::Succeeded)
    }

    pub fn task_counts(&self, scheduler: &Scheduler) -> TaskCounts {
        let stage =
            stage_counts(&self.name, scheduler.counts(StageId(0)), (self.retried, self.seconds), false);
        TaskCounts { counts: stage.counts, stages: vec![stage], failures: self.failures.largest() }
    }
}
