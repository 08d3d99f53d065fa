//! What hubs tell each other in a session, packed with postcard. Each speaks only for its own workers.

use serde::{Deserialize, Serialize};

use crate::requests::{Attachment, Topology};
use crate::{HubId, MemberId};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum PeerMessage {
    /// A member is new, or has reached an address.
    MemberInfo(MemberInfo),
    Topic {
        member: MemberId,
        topic: String,
        is_on: bool,
    },
    /// All its subscriptions are in force everywhere, and it waits in the barrier of that number.
    Arrived {
        member: MemberId,
        count: u64,
    },
    Stalled {
        member: MemberId,
        stall: Option<Stall>,
    },
    Left {
        member: MemberId,
    },
    Consumed {
        by: MemberId,
        from: MemberId,
        bytes: u64,
    },
}

/// The head of a message between hubs. It crosses once for all of a node's receivers.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<'a> {
    pub from: MemberId,
    pub topic: &'a str,
    pub to: Vec<MemberId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemberInfo {
    pub member: MemberId,
    pub hub: HubId,
    pub run: String,
    pub rank: u32,
    pub attempt: u32,
    pub role: String,
    pub node_id: i64,
    pub labels: Vec<String>,
    pub topology: Topology,
    pub attach_to: Vec<Attachment>,
    /// The hubs and ranks that have answered at its addresses.
    pub reached: Vec<(HubId, u32)>,
    pub uses_redis: bool,
}

/// A member that consumes nothing more until it gets credit, or passes a barrier.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stall {
    pub held: Vec<(MemberId, u64)>,
    /// Its budget, if it waits for credit.
    pub budget: Option<u64>,
    pub barrier: Option<u64>,
}

impl MemberInfo {
    pub fn is_peer_of(&self, other: &Self) -> bool {
        self.member != other.member && (self.attaches_to(other) || other.attaches_to(self))
    }

    fn attaches_to(&self, other: &Self) -> bool {
        let names = |attachment: &Attachment| match attachment {
            Attachment::Node(id) => other.node_id == *id,
            Attachment::Role(role) => other.role == *role,
            Attachment::Ranks(first, end) => (*first..*end).contains(&other.rank),
            Attachment::Address(_) => false,
        };
        // On Redis, all that share the secret are one bus.
        let is_named = (self.run == other.run || (self.uses_redis && other.uses_redis))
            && (self.topology == Topology::Mesh
                || (self.topology == Topology::Star && other.rank == 0)
                || self.attach_to.iter().any(names));
        is_named || self.reached.contains(&(other.hub, other.rank))
    }
}
