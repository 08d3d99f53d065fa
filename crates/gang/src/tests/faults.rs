//! What can go wrong in the world, and what a right account of it says.

use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_proto::control::{Blame, Urgency};

use super::world::{Happening, World};
use crate::{Disconnect, Input, Replacement};

#[derive(Debug, Clone, Copy)]
pub enum Target {
    Node(u32),
    Leader,
}

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// The rest of its role die of it, and may be seen to die first.
    Crash(u32),
    /// All workers fall silent, and this one has a stack of its own.
    Hang(u32),
    Finish(u32),
    /// With `replaced`, its node starts another agent at once.
    Kill {
        target: Target,
        replaced: bool,
    },
    /// From the other nodes, but for one `companion`, and with `from_store` from that too.
    Cut {
        target: Target,
        companion: Option<u32>,
        from_store: bool,
        seconds: u64,
    },
    /// The leader sees this node's connection break, and the node hears nothing.
    Reset(u32),
    /// Every message and write takes up to two seconds.
    Delays {
        seconds: u64,
    },
    Preempt(Target),
    Cancel(Target, Urgency),
    /// The store takes no write but the end.
    DiskFull {
        seconds: u64,
    },
    /// The store answers nobody until then.
    StoreStall {
        seconds: u64,
    },
}

/// A fault that has hit the run.
#[derive(Debug, Clone, PartialEq)]
pub enum Blow {
    Crash(u32),
    Hang(u32),
    /// A node that had workers.
    Kill(u32),
    /// A working node, for long enough to be given up. Either side may be the one that is lost.
    Cut,
    /// It may or may not cost a node, or hide another fault.
    Other,
}

impl Blow {
    /// How long the gang may take to name it.
    pub fn detection_time(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Crash(_) => 2,
            Self::Hang(_) => 31,
            Self::Kill(_) => 8,
            Self::Cut | Self::Other => 130,
        })
    }

    pub fn is_named_by(&self, cause: &Cause) -> bool {
        match self {
            Self::Crash(rank) => (cause.rank, &*cause.message) == (Some(*rank), "injected"),
            Self::Hang(rank) => cause.kind == CauseKind::Hang && cause.rank.is_none_or(|odd| odd == *rank),
            Self::Kill(node) => {
                cause.kind == CauseKind::NodeLost && cause.node == Some(format!("node{node}"))
            }
            Self::Cut => cause.kind == CauseKind::NodeLost,
            Self::Other => cause.rank.is_none() && cause.kind != CauseKind::Hang,
        }
    }
}

impl World {
    fn agent_for(&self, target: Target) -> Option<usize> {
        let is_it = |agent: &usize| match target {
            Target::Node(number) => self.agents[*agent].facts.number == Some(number),
            Target::Leader => {
                self.state().lease.as_ref().is_some_and(|lease| lease.addresses[0].port() as usize == *agent)
            }
        };
        self.living().rev().find(is_it)
    }

    fn is_working(&self, agent: usize) -> bool {
        self.workers.values().any(|worker| worker.agent == agent && worker.is_unharmed())
    }

    /// The workers that `is_source` talk to die soon after, each saying that it lost a peer.
    fn spread(&mut self, is_source: impl Fn(u32, usize) -> bool, within_millis: u64) {
        let sources = self.workers.iter().filter(|(rank, worker)| is_source(**rank, worker.agent));
        let Some(role) = sources.map(|(_, worker)| worker.role.clone()).find(|role| role != "actor") else {
            return;
        };
        let peers = self
            .workers
            .iter()
            .filter(|(rank, worker)| worker.role == role && !is_source(**rank, worker.agent));
        for rank in peers.map(|(rank, _)| *rank).collect::<Vec<_>>() {
            self.doom(rank, within_millis, "lost a peer", Blame::Peer);
        }
    }

    fn doom(&mut self, rank: u32, within_millis: u64, message: &'static str, blame: Blame) {
        let time = self.delay(within_millis);
        let worker = self.workers.get_mut(&rank).unwrap();
        if !std::mem::replace(&mut worker.is_doomed, true) {
            let serial = worker.serial;
            self.at(time, Happening::Exit { rank, serial, failure: Some((message, blame)) });
        }
    }

    pub(super) fn inject(&mut self, fault: Fault) {
        if let Some(blow) = self.strike(fault) {
            self.blows.push((self.time, blow));
        }
    }

    fn strike(&mut self, fault: Fault) -> Option<Blow> {
        match fault {
            Fault::Crash(root_cause) => {
                self.workers.get(&root_cause).filter(|worker| worker.is_unharmed())?;
                self.doom(root_cause, 1_000, "injected", Blame::Itself);
                self.spread(|rank, _| rank == root_cause, 1_000);
                return Some(Blow::Crash(root_cause));
            }
            Fault::Hang(root_cause) => {
                self.plan.recovery.hang_timeout?;
                self.workers.get(&root_cause).filter(|worker| worker.is_unharmed())?;
                for (rank, worker) in &mut self.workers {
                    worker.hung = worker.hung.or(Some((self.time, *rank == root_cause)));
                }
                return Some(Blow::Hang(root_cause));
            }
            Fault::Finish(rank) => {
                let serial = self.workers.get(&rank)?.serial;
                self.soon(Happening::Exit { rank, serial, failure: None });
                return None;
            }
            Fault::Kill { target, replaced } => {
                let agent = self.agent_for(target)?;
                let (was_working, facts) = (self.is_working(agent), self.agents[agent].facts.clone());
                self.spread(|_, theirs| theirs == agent, 1_000);
                self.bury(agent, replaced);
                // The loss of the batch host comes as a requeue.
                let is_noticed = was_working && !self.is_queueing;
                return Some(if is_noticed { Blow::Kill(facts.number?) } else { Blow::Other });
            }
            Fault::Cut { target, companion, from_store, seconds } => {
                let agent = self.agent_for(target)?;
                let side = self.sequence();
                let cut = [Some(agent), companion.and_then(|node| self.agent_for(Target::Node(node)))];
                if cut.iter().flatten().any(|agent| self.agents[*agent].side != 0) {
                    return None;
                }
                for agent in cut.into_iter().flatten() {
                    (self.agents[agent].side, self.agents[agent].has_store) = (side, !from_store);
                    if from_store {
                        self.at(self.time + Duration::from_secs(45), Happening::Evict(agent));
                    }
                }
                self.at(self.time + Duration::from_secs(seconds), Happening::Heal(side));
                if seconds >= 200
                    && self.is_working(agent)
                    && self.living().any(|other| self.agents[other].side == 0)
                {
                    self.spread(|_, theirs| cut.contains(&Some(theirs)), 20_000);
                    return Some(Blow::Cut);
                }
            }
            Fault::Reset(node) => {
                let connection = self.agents[self.agent_for(Target::Node(node))?].leader?;
                let link = self.links.remove(&connection)?;
                self.soon(Happening::Input(link.leader, Input::Closed(connection, Disconnect::Broken)));
            }
            Fault::Delays { seconds } => self.slow_until = self.time + Duration::from_secs(seconds),
            Fault::Preempt(_) if self.replacement == Replacement::None => return None,
            Fault::Preempt(target) => {
                let taken = match self.replacement {
                    Replacement::PerNode => vec![self.agent_for(target)?],
                    _ => self.living().collect(),
                };
                for agent in taken {
                    self.soon(Happening::Input(agent, Input::Leave));
                    self.at(self.time + Duration::from_secs(45), Happening::Kill(agent));
                }
            }
            Fault::Cancel(target, urgency) => {
                self.was_cancelled = true;
                self.soon(Happening::Input(self.agent_for(target)?, Input::Cancel(urgency)));
            }
            Fault::StoreStall { seconds } => self.stalled_until = self.time + Duration::from_secs(seconds),
            Fault::DiskFull { seconds } => self.full_until = self.time + Duration::from_secs(seconds),
        }
        Some(Blow::Other)
    }
}
