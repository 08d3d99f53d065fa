//! The leader's side: it adds a caller's calls to the scheduler, and passes each value to the calls that wait for it.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rustc_hash::FxHashMap;

use super::{CallEnd, CallFailure, CallInput, CallWork, CallerRequest, Reply, Value};
use crate::{Cancellation, NewTask, Notice, Scheduler, StageId, StageSpec, TaskEnd, TaskId};

#[derive(Debug)]
struct PendingCall {
    work: CallWork,
    /// The calls that wait for its value, each with its place among their inputs.
    takers: Vec<(TaskId, usize)>,
    /// How its last attempt ended, and where.
    attempt: Option<(CallEnd, Option<SocketAddr>)>,
}

/// It serves one caller's connection. After another has connected, earlier tasks run out unheard.
#[derive(Debug)]
pub struct Exchange {
    stage: StageId,
    /// What the caller calls task 0.
    first: u32,
    calls: FxHashMap<TaskId, PendingCall>,
    /// Values that the caller may still name by their tasks, and all the ends that it has yet to hear of.
    unheard: FxHashMap<TaskId, Value>,
    unheard_ends: VecDeque<TaskId>,
    heard: u64,
    replies: Vec<Reply>,
}

impl Exchange {
    pub fn new(scheduler: &mut Scheduler) -> Self {
        let (calls, unheard, unheard_ends, replies) = Default::default();
        let stage = scheduler.add_stage(&StageSpec::default());
        Self { stage, first: 0, calls, unheard, unheard_ends, heard: 0, replies }
    }

    /// The caller has connected anew, and will send again all that it has not heard the end of.
    pub fn restart(&mut self, scheduler: &mut Scheduler) {
        let mut earlier = Vec::from_iter(self.calls.keys().copied());
        earlier.sort_unstable();
        earlier.into_iter().for_each(|task| _ = scheduler.cancel(task));
        (self.first, self.heard) = (scheduler.next_id().0, 0);
        (self.unheard, self.unheard_ends, self.replies) = Default::default();
    }

    pub fn request(&mut self, request: CallerRequest, scheduler: &mut Scheduler) {
        match request {
            CallerRequest::Call(spec, mut work) => {
                let (task, mut after) = (scheduler.next_id(), Vec::new());
                for (place, input) in work.inputs.iter_mut().enumerate() {
                    let CallInput::Of(giver) = *input else { continue };
                    let giver = TaskId(self.first + giver.0);
                    if let Some(value) = self.unheard.get(&giver) {
                        *input = CallInput::Known(value.clone());
                    } else {
                        self.calls.entry(giver).and_modify(|giver| giver.takers.push((task, place)));
                        after.push(giver);
                    }
                }
                self.calls.insert(task, PendingCall { work, takers: Vec::new(), attempt: None });
                scheduler.add(NewTask { after: &after, ..NewTask::new(self.stage, spec) });
            }
            CallerRequest::Cancel(task) => {
                if scheduler.cancel(TaskId(self.first + task.0)) == Cancellation::TooLate {
                    self.replies.push(Reply::Uncancelled(task));
                }
            }
            CallerRequest::Heard(count) => {
                let newly = (count - std::mem::replace(&mut self.heard, count)) as usize;
                self.unheard_ends.drain(..newly).for_each(|task| drop(self.unheard.remove(&task)));
            }
            CallerRequest::Finish => {}
        }
    }

    /// All its inputs are known once the scheduler has assigned it.
    pub fn work(&self, task: TaskId) -> Option<&CallWork> {
        Some(&self.calls.get(&task)?.work)
    }

    /// Call once the scheduler has the same report, and before its notices are taken.
    pub fn attempt_ended(
        &mut self,
        task: TaskId,
        ending: CallEnd,
        at: Option<SocketAddr>,
        scheduler: &mut Scheduler,
    ) {
        let Some(call) = self.calls.get_mut(&task) else { return };
        // Only the caller can make that value again.
        if matches!(ending, CallEnd::InputLost(..)) {
            scheduler.cancel(task);
        }
        call.attempt = Some((ending, at));
    }

    /// Returns the name of a task that has failed, and why. `node` is the name of the one in the notice.
    pub fn on_notice(&mut self, notice: Notice, node: Option<&str>) -> Option<(String, String)> {
        let (task, end) = match notice {
            Notice::Ended { task, end, .. } => (task, end),
            Notice::Uncancelled(task) => {
                self.replies.extend(self.as_called(task).map(Reply::Uncancelled));
                return None;
            }
            _ => return None,
        };
        let PendingCall { work, takers, attempt } = self.calls.remove(&task)?;
        let (mut ending, at) = match (end, attempt) {
            (TaskEnd::Succeeded | TaskEnd::Failed(_), Some(attempt)) => attempt,
            (TaskEnd::Cancelled, Some(attempt @ (CallEnd::InputLost(..), _))) => attempt,
            (TaskEnd::Cancelled, _) => (CallEnd::Cancelled, None),
            (TaskEnd::HeldBack(_), _) => (CallEnd::HeldBack, None),
            _ => {
                let message = "it can never fit, since it needs more than any node has".to_owned();
                (CallEnd::Failed(CallFailure::Other(message)), None)
            }
        };
        if let CallEnd::Returned(value) = &ending {
            for (taker, place) in takers {
                self.calls
                    .entry(taker)
                    .and_modify(|taker| taker.work.inputs[place] = CallInput::Known(value.clone()));
            }
        }
        let called = self.as_called(task)?;
        let failure = match &mut ending {
            CallEnd::Returned(value) => self.unheard.insert(task, value.clone()).and(None),
            CallEnd::Failed(CallFailure::Raised(line, _) | CallFailure::Other(line)) => {
                // The caller may meet it in a later call, which took this one's value.
                let placed = format!(
                    "{}{}: {line}",
                    work.name,
                    node.map(|node| format!(" on {node}")).unwrap_or_default()
                );
                Some((work.name, std::mem::replace(line, placed)))
            }
            _ => None,
        };
        self.unheard_ends.push_back(task);
        self.replies.push(Reply::Ended(called, ending, at));
        failure
    }

    pub fn take_replies(&mut self) -> Vec<Reply> {
        std::mem::take(&mut self.replies)
    }

    /// Calls under way, and values that are kept for the caller.
    pub fn held(&self) -> usize {
        self.calls.len() + self.unheard.len()
    }

    fn as_called(&self, task: TaskId) -> Option<TaskId> {
        task.0.checked_sub(self.first).map(TaskId)
    }
}
