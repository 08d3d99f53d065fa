//! Keeps the nodes that use the bus up to date. While none does, nothing is built or sent.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use runyard_proto::control::NodeCommand;
use runyard_proto::directory::{Directory, Endpoint, RankState, RoleEntry};

use super::{Effect, RolePhase, Roles, WorkContext, WorkerState};

/// Each reader adds this to the pause between two rounds, so that many workers' exits do not swamp the leader.
const PAUSE_PER_READER: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct Readers {
    endpoints: BTreeMap<u32, Option<Endpoint>>,
    is_stale: bool,
    next_round: Duration,
}

impl Readers {
    pub fn add(&mut self, node: u32, endpoint: Option<Endpoint>) {
        self.is_stale |= self.endpoints.insert(node, endpoint.clone()) != Some(endpoint);
    }

    pub fn remove(&mut self, node: u32) {
        self.endpoints.remove(&node);
        self.note_change();
    }

    pub fn note_change(&mut self) {
        self.is_stale = !self.endpoints.is_empty();
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.is_stale.then_some(self.next_round)
    }
}

impl Roles {
    pub(super) fn publish_directory(&mut self, cx: &WorkContext<'_>) {
        if self.readers.deadline().is_none_or(|time| cx.now.clock < time) {
            return;
        }
        self.readers.is_stale = false;
        self.readers.next_round = cx.now.clock + PAUSE_PER_READER * self.readers.endpoints.len() as u32;
        let directory = Box::new(self.directory(cx));
        for (node, join) in
            self.readers.endpoints.keys().filter_map(|node| Some((*node, cx.membership.join(*node)?)))
        {
            self.effects.push(Effect::Command(node, NodeCommand::Directory(directory.clone(), join.address)));
        }
    }

    fn directory(&self, cx: &WorkContext<'_>) -> Directory {
        let failed: HashSet<u32> = self.failures.iter().map(|(rank, _)| *rank).collect();
        let entry = |role: usize| {
            let booked: HashSet<&u32> = self.roles[role].booked.iter().collect();
            let standing = |rank: u32| {
                let starts = cx.cache.progress().starts[rank as usize];
                match self.workers[rank as usize] {
                    WorkerState::Running => RankState::Running(starts - 1),
                    WorkerState::Exited if !failed.contains(&rank) => RankState::Succeeded,
                    _ => RankState::Coming(starts - u32::from(booked.contains(&rank))),
                }
            };
            RoleEntry {
                name: self.plan.roles[role].name.clone(),
                is_due: self.is_due(role),
                first_rank: self.ranks.room_of(role).start,
                workers: self.ranks.of_role(role).map(standing).collect(),
            }
        };
        Directory {
            run: self.plan.run_id.clone(),
            nodes: self.plan.nodes(),
            roles: (0..self.roles.len()).map(entry).collect(),
            endpoints: self.readers.endpoints.values().flatten().cloned().collect(),
        }
    }

    fn is_due(&self, role: usize) -> bool {
        let mut needed = self.roles[role].after.clone();
        let mut seen = HashSet::new();
        while let Some(other) = needed.pop() {
            if self.roles[other].phase != RolePhase::Finished && seen.insert(other) {
                if !self.plan.roles[other].service {
                    return false;
                }
                needed.extend(&self.roles[other].after);
            }
        }
        self.roles[role].phase != RolePhase::Finished
    }
}
