//! The order in which ready tasks are taken.
//!
//! A stage's tasks with one spec share a lane, so if the first of a lane does not fit, the rest need not be looked at.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::ops::Bound;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{LaneId, TaskSpec};
use crate::{StageId, TaskId};

/// A task's place in its stage: whether it is of the kind that goes later, then its id.
pub(super) type Place = (bool, TaskId);

#[derive(Debug)]
pub(super) struct ReadyLane {
    pub stage: StageId,
    pub spec: TaskSpec,
    /// A running mean of the time that its tasks have taken to succeed.
    pub usual_time: Option<Duration>,
    /// The dispatch in which no node had room to start its tasks.
    pub full_in: u64,
    /// Most tasks become ready in order, and need no heap.
    in_order: VecDeque<Place>,
    others: BinaryHeap<Reverse<Place>>,
}

impl ReadyLane {
    fn first(&self) -> Option<Place> {
        self.in_order.front().copied().into_iter().chain(self.others.peek().map(|place| place.0)).min()
    }

    pub fn note_time(&mut self, took: Duration) {
        self.usual_time = Some(self.usual_time.map_or(took, |usual| (usual * 7 + took) / 8));
    }
}

#[derive(Debug, Default)]
struct StageQueue {
    retries_first: bool,
    is_open: bool,
    /// It is in `turns`, or having its turn.
    has_turn: bool,
    /// The first task of each lane that has one.
    firsts: BTreeSet<(Place, LaneId)>,
}

/// It may hold tasks that have since been cancelled or blocked. Whoever takes one checks that.
#[derive(Debug, Default)]
pub(super) struct Ready {
    lanes: Vec<ReadyLane>,
    by_spec: FxHashMap<(StageId, TaskSpec), LaneId>,
    lines: Vec<StageQueue>,
    /// Open stages with ready tasks. The one that has waited longest is first.
    turns: VecDeque<StageId>,
    pub has_speculation: bool,
}

impl Ready {
    pub fn add_stage(&mut self, retries_first: bool) {
        self.lines.push(StageQueue { retries_first, ..StageQueue::default() });
    }

    pub fn open(&mut self, stage: StageId) {
        self.lines[stage.0 as usize].is_open = true;
        self.line_up(stage);
    }

    pub fn lane_for(&mut self, stage: StageId, spec: TaskSpec) -> LaneId {
        self.has_speculation |= spec.speculate;
        *self.by_spec.entry((stage, spec)).or_insert_with(|| {
            let (in_order, others) = Default::default();
            self.lanes.push(ReadyLane { stage, spec, usual_time: None, full_in: 0, in_order, others });
            self.lanes.len() as LaneId - 1
        })
    }

    pub fn lane(&self, lane: LaneId) -> &ReadyLane {
        &self.lanes[lane as usize]
    }

    pub fn lane_mut(&mut self, lane: LaneId) -> &mut ReadyLane {
        &mut self.lanes[lane as usize]
    }

    pub fn lanes(&self) -> impl Iterator<Item = &ReadyLane> {
        self.lanes.iter()
    }

    pub fn push(&mut self, lane: LaneId, task: TaskId, is_retry: bool) {
        let stage = self.lane(lane).stage;
        let place = (is_retry != self.lines[stage.0 as usize].retries_first, task);
        self.edit(lane, |lane| match lane.in_order.back() {
            Some(last) if *last > place => lane.others.push(Reverse(place)),
            _ => lane.in_order.push_back(place),
        });
        self.line_up(stage);
    }

    /// Removes the lane's first task.
    pub fn pop(&mut self, lane: LaneId) {
        self.edit(lane, |lane| {
            if lane.first() == lane.in_order.front().copied() {
                lane.in_order.pop_front();
            } else {
                lane.others.pop();
            }
        });
    }

    /// The first task of the stage's next lane, in the order of those tasks.
    pub fn first_after(&self, stage: StageId, after: Option<(Place, LaneId)>) -> Option<(Place, LaneId)> {
        let firsts = &self.lines[stage.0 as usize].firsts;
        match after {
            None => firsts.first().copied(),
            Some(after) => firsts.range((Bound::Excluded(after), Bound::Unbounded)).next().copied(),
        }
    }

    pub fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Give the stage back with [`Self::end_turn`] or [`Self::keep_turns`].
    pub fn next_turn(&mut self) -> Option<StageId> {
        self.turns.pop_front()
    }

    pub fn end_turn(&mut self, stage: StageId) {
        self.lines[stage.0 as usize].has_turn = false;
        self.line_up(stage);
    }

    /// These stages could not be served, and stay ahead of all that were.
    pub fn keep_turns(&mut self, stages: Vec<StageId>) {
        stages.into_iter().rev().for_each(|stage| self.turns.push_front(stage));
    }

    fn line_up(&mut self, stage: StageId) {
        let line = &mut self.lines[stage.0 as usize];
        if line.is_open && !line.has_turn && !line.firsts.is_empty() {
            line.has_turn = true;
            self.turns.push_back(stage);
        }
    }

    fn edit(&mut self, id: LaneId, edit: impl FnOnce(&mut ReadyLane)) {
        let lane = &mut self.lanes[id as usize];
        let before = lane.first();
        edit(lane);
        let (after, firsts) = (lane.first(), &mut self.lines[lane.stage.0 as usize].firsts);
        if after != before {
            before.inspect(|place| _ = firsts.remove(&(*place, id)));
            firsts.extend(after.map(|place| (place, id)));
        }
    }
}
