//! One node's queue: it says which task may start, and knows nothing of what a task is.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::TaskId;
use crate::resources::{Available, Capacity, Grant, ResourceRequest, Share};

#[derive(Debug)]
struct Queued<T> {
    task: TaskId,
    share: Share,
    value: T,
}

#[derive(Debug)]
struct Running<T> {
    grant: Grant,
    /// It started ahead of the task that is first in the queue.
    has_passed: bool,
    value: T,
}

/// Admits tasks in order, as their resources come free. It keeps a `T` with each.
///
/// Later tasks pass one that does not fit, but only while older tasks keep it out anyway. So it waits for those, and at
/// most for one more round of tasks.
#[derive(Debug)]
pub struct Admission<T> {
    capacity: Capacity,
    room: Available,
    queue: VecDeque<Queued<T>>,
    /// No queued task needs less, so the queue is not searched when even this does not fit.
    least: Option<Share>,
    running: FxHashMap<TaskId, Running<T>>,
    passers: usize,
}

impl<T> Admission<T> {
    pub fn new(capacity: Capacity) -> Self {
        let (room, (queue, running)) = (Available::all_of(&capacity), Default::default());
        Self { capacity, room, queue, least: None, running, passers: 0 }
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    /// The node must [hold](Capacity::holds) the task, and not have it already.
    pub fn push(&mut self, task: TaskId, need: ResourceRequest, value: T) {
        let share = self.capacity.share(need);
        self.least = Some(self.least.map_or(share, |least| least.least(share)));
        self.queue.push_back(Queued { task, share, value });
    }

    /// The next task to start. It counts as running until [`Self::release`].
    pub fn admit(&mut self) -> Option<(TaskId, Grant, &mut T)> {
        self.room.offer(self.least?)?;
        let offer = |(place, queued): (usize, &Queued<T>)| Some((place, self.room.offer(queued.share)?));
        let (place, grant) = self.queue.iter().enumerate().find_map(offer)?;
        if place > 0 && !self.may_pass() {
            return None;
        }
        let Queued { task, value, .. } = self.unqueue(place)?;
        self.room.take(&grant);
        self.passers += usize::from(place > 0);
        let running = self.running.entry(task).insert_entry(Running { grant, has_passed: place > 0, value });
        Some((task, grant, &mut running.into_mut().value))
    }

    /// A running task has ended.
    pub fn release(&mut self, task: TaskId) -> Option<(Grant, T)> {
        let Running { grant, has_passed, value } = self.running.remove(&task)?;
        self.room.give_back(&grant);
        self.passers -= usize::from(has_passed);
        Some((grant, value))
    }

    /// Gives back a task that has not been admitted.
    pub fn recall(&mut self, task: TaskId) -> Option<T> {
        let place = self.queue.iter().rposition(|queued| queued.task == task)?;
        Some(self.unqueue(place)?.value)
    }

    /// Whether a task that is pushed now would be admitted at once.
    pub fn would_admit(&self, need: ResourceRequest) -> bool {
        self.room.offer(self.capacity.share(need)).is_some() && self.may_pass()
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = (TaskId, &Grant, &T)> {
        self.running.iter().map(|(task, running)| (*task, &running.grant, &running.value))
    }

    pub fn get_mut(&mut self, task: TaskId) -> Option<(&Grant, &mut T)> {
        self.running.get_mut(&task).map(|running| (&running.grant, &mut running.value))
    }

    /// In order.
    pub fn queued(&self) -> impl ExactSizeIterator<Item = (TaskId, &T)> + DoubleEndedIterator {
        self.queue.iter().map(|queued| (queued.task, &queued.value))
    }

    pub(crate) fn room(&self) -> &Available {
        &self.room
    }

    fn may_pass(&self) -> bool {
        let Some(first) = self.queue.front().filter(|_| self.passers > 0) else { return true };
        let mut without_passers = self.room.clone();
        let passers = self.running.values().filter(|running| running.has_passed);
        passers.for_each(|passer| without_passers.give_back(&passer.grant));
        without_passers.offer(first.share).is_none()
    }

    fn unqueue(&mut self, place: usize) -> Option<Queued<T>> {
        if place == 0 && std::mem::take(&mut self.passers) > 0 {
            self.running.values_mut().for_each(|running| running.has_passed = false);
        }
        let queued = self.queue.remove(place);
        self.least.take_if(|_| self.queue.is_empty());
        queued
    }
}
