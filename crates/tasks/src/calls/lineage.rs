//! The caller's side: where each value is, and how to make it again for as long as anything could need that.

mod checkpoints;

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use self::checkpoints::Chain;
use super::{
    Bytes, CallEnd, CallFailure, CallInput, CallWork, CallerRequest, FileName, Key, MOST_WORK_BYTES, Reply,
    TOO_MUCH_WORK, Value,
};
use crate::{TaskId, TaskSpec};

/// A value that is lost more often than this is out of reach, as behind a firewall between nodes.
const MOST_LOSSES: u8 = 8;
/// Ends after which the leader is told that they were heard, though there is nothing else to say.
const HEARD_EVERY: u64 = 256;

#[derive(Debug, Clone)]
pub struct NewCall {
    /// The function's. The call's own name adds its number, counted from 0.
    pub name: String,
    pub spec: TaskSpec,
    /// Earlier keys that have not been released. The first is the function.
    pub inputs: Vec<Key>,
    pub arguments: Arc<Bytes>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LineageEffect {
    /// Given once for each call.
    Ended(Key, Result<Value, CallFailure>),
    /// Answers a [`Lineage::cancel`] of a call that has started or ended. Otherwise [`LineageEffect::Ended`] does.
    Uncancelled(Key),
    /// Answers a [`Lineage::fetch`].
    Located(Key, Result<Value, CallFailure>),
    /// Send the caller's file of that key to the leader, under this name. [`Lineage::uploaded`] goes on.
    Upload(FileName),
    /// Fetch it from that agent, as the caller's file of that key. [`Lineage::saved`] goes on.
    Save(FileName, SocketAddr),
    /// That agent may delete the file.
    Discard(FileName, SocketAddr),
    /// The caller's own file of that key is needed no more.
    Forget(Key),
}

#[derive(Debug)]
enum ValueSource {
    Call(NewCall),
    /// A file of the caller's: an argument, or its copy of a call's value.
    File {
        size: u64,
        is_checkpoint: bool,
    },
    /// It will never be made again.
    Spent,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum ValueState {
    /// It has no value, and nothing waits for one.
    Dormant,
    Queued,
    Sent(TaskId),
    Ended(Result<Value, CallFailure>),
}

#[derive(Debug)]
struct ValueEntry {
    source: ValueSource,
    state: ValueState,
    /// Those who need its value: the caller, fetches, and calls that are under way.
    holds: u32,
    /// The calls that would need it if they had to be made again.
    mentions: u32,
    version: u32,
    losses: u8,
    chain: Chain,
    /// Copies of its large value, and earlier versions that were lost to some node.
    files: Vec<(FileName, SocketAddr)>,
    /// The caller has yet to learn of its end.
    is_awaited: bool,
    is_cancelling: bool,
    is_sought: bool,
}

/// Call [`Self::take_requests`] and drain [`Self::next_effect`] after any number of changes.
#[derive(Debug, Default)]
pub struct Lineage {
    entries: FxHashMap<Key, ValueEntry>,
    calls: u32,
    /// Inputs have lower keys than their calls, so this order sends them first.
    queue: BTreeSet<Key>,
    /// None while there is no connection.
    next_task: Option<u32>,
    sent: FxHashMap<TaskId, Key>,
    uploading: Option<Key>,
    /// Values on their way to the caller as checkpoints. Each is held meanwhile.
    saving: FxHashSet<Key>,
    /// Ends on this connection, and how many of them the leader knows to have been heard.
    heard: [u64; 2],
    requests: Vec<CallerRequest>,
    effects: VecDeque<LineageEffect>,
}

impl Lineage {
    /// A value of the caller's own. The caller holds each new key until [`Self::release`].
    pub fn put(&mut self, key: Key, bytes: Bytes) {
        self.insert(key, ValueSource::Spent, ValueState::Ended(Ok(Value::Small(Arc::new(bytes)))));
    }

    /// Like [`Self::put`], for a value in the caller's file of that key.
    pub fn put_file(&mut self, key: Key, size: u64) {
        self.insert(key, ValueSource::File { size, is_checkpoint: false }, ValueState::Dormant);
    }

    /// Its key must be higher than those of its inputs.
    pub fn call(&mut self, key: Key, mut call: NewCall) {
        call.name = format!("{}/{}", call.name, self.calls);
        self.calls += 1;
        call.inputs.iter().for_each(|input| self.entry(*input).mentions += 1);
        self.insert(key, ValueSource::Call(call), ValueState::Dormant);
        self.entry(key).is_awaited = true;
        self.want(key);
    }

    /// Keys that are still remembered.
    pub fn held(&self) -> usize {
        self.entries.len()
    }

    /// A call that is under way still runs.
    pub fn release(&mut self, key: Key) {
        self.entry(key).holds -= 1;
        self.tidy(vec![key]);
    }

    pub fn cancel(&mut self, key: Key) {
        match self.entries.get_mut(&key).filter(|entry| entry.is_awaited) {
            Some(ValueEntry { state: ValueState::Sent(task), is_cancelling, .. }) => {
                *is_cancelling = true;
                self.requests.push(CallerRequest::Cancel(*task));
            }
            Some(_) => self.end(key, Err(CallFailure::Cancelled)),
            None => self.effects.push_back(LineageEffect::Uncancelled(key)),
        }
    }

    /// Finds the value of a key that the caller holds, and makes it again if it must.
    pub fn fetch(&mut self, key: Key) {
        if let ValueState::Ended(result) = self.entry(key).state.clone() {
            return self.effects.push_back(LineageEffect::Located(key, result));
        }
        self.entry(key).is_sought = true;
        self.want(key);
    }

    /// That file cannot be fetched.
    pub fn lose(&mut self, file: FileName, reason: &str) {
        let is_current = |entry: &&mut ValueEntry| matches!(entry.state, ValueState::Ended(Ok(Value::Large(own, _))) if own == file);
        let Some(entry) = self.entries.get_mut(&file.key).filter(is_current) else { return };
        entry.losses += 1;
        let is_hopeless = entry.losses > MOST_LOSSES;
        self.forget_value(file.key);
        if is_hopeless {
            let message =
                format!("a value was made {MOST_LOSSES} times over, and still cannot be fetched: {reason}");
            self.entry(file.key).state = ValueState::Ended(Err(CallFailure::Other(message)));
        }
    }

    /// With the agent that has it now, or why it could not be kept.
    pub fn uploaded(&mut self, file: FileName, at: Result<SocketAddr, String>) {
        if self
            .uploading
            .take_if(|key| *key == file.key && self.entries[key].version == file.version)
            .is_some()
        {
            self.end(file.key, at.map(|at| Value::Large(file, at)).map_err(CallFailure::Other));
        }
    }

    pub fn connected(&mut self) {
        self.disconnected();
        self.next_task = Some(0);
    }

    /// What was under way is sent again on the next connection.
    pub fn disconnected(&mut self) {
        (self.next_task, self.uploading, self.heard, self.requests) = Default::default();
        let mut unheard = Vec::from_iter(std::mem::take(&mut self.sent).into_values());
        unheard.sort_unstable();
        unheard.into_iter().for_each(|key| self.requeue(key));
        self.give_up_saving();
    }

    pub fn reply(&mut self, reply: Reply) {
        match reply {
            Reply::Ended(task, ending, at) => {
                self.heard[0] += 1;
                let Some(key) = self.sent.remove(&task) else { return };
                at.into_iter().for_each(|at| self.note_copies(key, at));
                match ending {
                    CallEnd::Returned(value) => self.end(key, Ok(value)),
                    CallEnd::Failed(failure) => self.end(key, Err(failure)),
                    CallEnd::Cancelled => self.end(key, Err(CallFailure::Cancelled)),
                    // Whether that input has failed for good is seen when this call's turn comes.
                    CallEnd::HeldBack => self.requeue(key),
                    CallEnd::InputLost(file, reason) => {
                        self.lose(file, &reason);
                        self.requeue(key);
                    }
                }
            }
            Reply::Uncancelled(task) => {
                if let Some(&key) = self.sent.get(&task) {
                    self.entry(key).is_cancelling = false;
                    self.effects.push_back(LineageEffect::Uncancelled(key));
                }
            }
            Reply::Slots(_) => {}
        }
    }

    pub fn take_requests(&mut self) -> Vec<CallerRequest> {
        while let (Some(&key), Some(task), None) = (self.queue.first(), self.next_task, self.uploading) {
            self.send(key, TaskId(task));
        }
        let [heard, told] = self.heard;
        if heard > told && (!self.requests.is_empty() || self.sent.is_empty() || heard - told >= HEARD_EVERY)
        {
            self.requests.push(CallerRequest::Heard(heard));
            self.heard[1] = heard;
        }
        std::mem::take(&mut self.requests)
    }

    pub fn next_effect(&mut self) -> Option<LineageEffect> {
        self.effects.pop_front()
    }

    /// Sends the first of the queue, or ends it, or puts an input before it.
    fn send(&mut self, key: Key, task: TaskId) {
        let ValueSource::Call(call) = &self.entries[&key].source else {
            self.uploading = Some(key);
            let file = self.next_file(key);
            return self.effects.push_back(LineageEffect::Upload(file));
        };
        let (mut inputs, mut missing) = (Vec::with_capacity(call.inputs.len()), Vec::new());
        for input in &call.inputs {
            match &self.entries[input].state {
                ValueState::Ended(Ok(value)) => inputs.push(CallInput::Known(value.clone())),
                ValueState::Sent(giver) => inputs.push(CallInput::Of(*giver)),
                ValueState::Dormant | ValueState::Queued => missing.push(*input),
                ValueState::Ended(Err(CallFailure::Cancelled)) => {
                    let message =
                        format!("{} did not run, because one of its arguments was cancelled", call.name);
                    return self.end(key, Err(CallFailure::Other(message)));
                }
                ValueState::Ended(Err(failure)) => return self.end(key, Err(failure.clone())),
            }
        }
        if !missing.is_empty() {
            return missing.into_iter().for_each(|input| self.want(input));
        }
        let (name, function) = (call.name.clone(), call.inputs[0]);
        let (spec, arguments) = (call.spec, call.arguments.clone());
        let work = CallWork { name, file: self.next_file(key), function, inputs, arguments };
        if work.bytes() > MOST_WORK_BYTES {
            return self.end(key, Err(CallFailure::Other(format!("{}: {TOO_MUCH_WORK}", work.name))));
        }
        self.requests.push(CallerRequest::Call(spec, work));
        self.queue.remove(&key);
        self.entry(key).state = ValueState::Sent(task);
        self.sent.insert(task, key);
        self.next_task = Some(task.0 + 1);
    }

    fn next_file(&mut self, key: Key) -> FileName {
        let entry = self.entry(key);
        entry.version += 1;
        FileName { key, version: entry.version }
    }

    fn insert(&mut self, key: Key, source: ValueSource, state: ValueState) {
        let (mentions, version, losses, files, is_awaited, is_cancelling, is_sought) = Default::default();
        let entry = ValueEntry {
            source,
            state,
            holds: 1,
            mentions,
            version,
            losses,
            chain: Chain::default(),
            files,
            is_awaited,
            is_cancelling,
            is_sought,
        };
        self.entries.insert(key, entry);
    }

    fn entry(&mut self, key: Key) -> &mut ValueEntry {
        self.entries.get_mut(&key).expect("a key is remembered while it is held or mentioned")
    }

    fn inputs(&self, key: Key) -> Vec<Key> {
        if let ValueSource::Call(call) = &self.entries[&key].source {
            call.inputs.clone()
        } else {
            Vec::new()
        }
    }

    fn want(&mut self, key: Key) {
        if self.entry(key).state == ValueState::Dormant {
            self.inputs(key).into_iter().for_each(|input| self.entry(input).holds += 1);
            self.requeue(key);
        }
    }

    fn requeue(&mut self, key: Key) {
        self.entry(key).state = ValueState::Queued;
        self.queue.insert(key);
        if self.entry(key).is_cancelling {
            self.end(key, Err(CallFailure::Cancelled));
        }
    }

    fn note_copies(&mut self, key: Key, at: SocketAddr) {
        for input in self.inputs(key) {
            let ValueEntry { state, files, .. } = self.entry(input);
            if let ValueState::Ended(Ok(Value::Large(file, holder))) = *state
                && holder != at
                && !files.contains(&(file, at))
            {
                files.push((file, at));
            }
        }
    }

    fn end(&mut self, key: Key, result: Result<Value, CallFailure>) {
        if matches!(result, Ok(Value::Large(..))) {
            self.extend_chain(key);
        }
        let mut touched = self.inputs(key);
        touched.iter().for_each(|input| self.entry(*input).holds -= 1);
        self.queue.remove(&key);
        let entry = self.entry(key);
        let (is_awaited, is_sought) =
            (std::mem::take(&mut entry.is_awaited), std::mem::take(&mut entry.is_sought));
        (entry.state, entry.is_cancelling) = (ValueState::Ended(result.clone()), false);
        if !matches!(result, Ok(Value::Large(..))) {
            self.spend(key);
        }
        self.effects.extend(is_sought.then(|| LineageEffect::Located(key, result.clone())));
        self.effects.extend(is_awaited.then_some(LineageEffect::Ended(key, result)));
        touched.push(key);
        self.tidy(touched);
    }

    /// Forgets how to make it, and returns the inputs of that.
    fn spend(&mut self, key: Key) -> Vec<Key> {
        match std::mem::replace(&mut self.entry(key).source, ValueSource::Spent) {
            ValueSource::Call(NewCall { inputs, .. }) => {
                inputs.iter().for_each(|input| self.entry(*input).mentions -= 1);
                return inputs;
            }
            ValueSource::File { .. } => self.effects.push_back(LineageEffect::Forget(key)),
            ValueSource::Spent => {}
        }
        Vec::new()
    }

    /// Its files stay until nobody holds the key, since a task that is under way may be about to read one.
    fn forget_value(&mut self, key: Key) {
        let entry = self.entry(key);
        if let ValueState::Ended(Ok(Value::Large(file, holder))) = entry.state {
            entry.state = ValueState::Dormant;
            entry.files.push((file, holder));
        }
    }

    /// Lets go of whatever nobody needs, among these keys and then their inputs. A chain may be deeper than the stack.
    fn tidy(&mut self, mut keys: Vec<Key>) {
        while let Some(key) = keys.pop() {
            let is_idle = |entry: &&ValueEntry| {
                entry.holds == 0 && matches!(entry.state, ValueState::Dormant | ValueState::Ended(_))
            };
            let Some(&ValueEntry { mentions, .. }) = self.entries.get(&key).filter(is_idle) else { continue };
            self.forget_value(key);
            let files = std::mem::take(&mut self.entry(key).files);
            self.effects.extend(files.into_iter().map(|(file, at)| LineageEffect::Discard(file, at)));
            if mentions == 0 {
                keys.extend(self.spend(key));
                self.entries.remove(&key);
            }
        }
    }
}
