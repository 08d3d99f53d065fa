//! One node's part of the bus, as a state machine. Frames, packets and ticks go in; frames and packets come out.
//!
//! A hub takes all that it is given at once, so no connection ever waits behind a slow worker. What bounds its memory
//! is that workers emit only on credit.

mod barriers;
mod credit;
mod links;
mod members;
mod messages;
mod peer;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::{Buf, Bytes};
use runyard_proto::directory::Directory;
use rustc_hash::{FxHashMap, FxHashSet};

use self::barriers::Barrier;
pub use self::links::TICK;
use self::messages::{Subscription, TopicRoute};
pub use self::peer::Marks;
use self::peer::Peer;
use crate::frames::{BusFrame, WriteQueue};
use crate::peer_messages::{MemberInfo, PeerMessage, Stall};
use crate::requests::{WorkerNotice, WorkerRequest};
use crate::{HubId, MemberId};

/// What is at an address that a worker attaches to.
#[derive(Debug, Clone, PartialEq)]
pub enum AttachPeer {
    /// With what the last try met.
    Nothing(String),
    Worker(HubId, u32),
    /// A node of DI-engine's own.
    Nng,
    Refusal(String),
}

/// What every hub knows of a worker.
#[derive(Debug)]
struct BusMember {
    info: MemberInfo,
    topics: FxHashSet<String>,
    arrived: u64,
    stall: Option<Stall>,
}

/// What only its own hub knows.
#[derive(Debug, Default)]
struct LocalMember {
    outbox: WriteQueue,
    peers: BTreeSet<MemberId>,
    subscriptions: FxHashMap<String, Subscription>,
    /// By the heads that it has sent, until any member or subscription changes.
    routes: FxHashMap<Vec<u8>, Rc<TopicRoute>>,
    /// The bytes of its messages that each receiver has yet to consume.
    backlog: FxHashMap<MemberId, u64>,
    wants_credit: bool,
    roles: Option<Vec<String>>,
    /// The addresses that it attaches to, where it has yet to find a peer.
    unmet: Vec<String>,
    barrier: Option<Barrier>,
    flushes: Vec<(u64, Marks)>,
}

#[derive(Debug, Default)]
pub struct Hub {
    id: HubId,
    directory: Directory,
    joins: u64,
    members: BTreeMap<MemberId, BusMember>,
    locals: BTreeMap<MemberId, LocalMember>,
    /// For each rank of this run, its newest attempt and the last barrier of that. It outlives the member.
    arrivals: FxHashMap<u32, (u32, u64)>,
    reaches: FxHashMap<String, AttachPeer>,
    links: BTreeMap<HubId, Peer>,
    /// Of the next session with each hub that has been given up on.
    generations: FxHashMap<HubId, u32>,
    /// The links that may have a packet to send.
    busy: BTreeSet<HubId>,
    /// All other hubs' packets wait for this one in one buffer, so those that send share one window.
    pub has_one_inbox: bool,
    /// Something has changed that a barrier depends on.
    is_stirred: bool,
}

impl LocalMember {
    fn tell(&mut self, notice: &WorkerNotice) {
        self.outbox.push_frame(0, &[], &Bytes::from(serde_json::to_vec(notice).unwrap_or_default()));
    }
}

impl Hub {
    pub fn new(id: HubId) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn on_frame(&mut self, member: MemberId, frame: BusFrame) -> serde_json::Result<()> {
        if frame.head.is_empty() {
            self.on_request(member, serde_json::from_slice(&frame.body)?);
            return Ok(());
        }
        self.emit(member, frame)
    }

    /// Call after any inputs, and before taking the outputs.
    pub fn settle(&mut self) {
        self.advance_barriers();
        self.grant_credit();
        for local in self.locals.values_mut().filter(|local| !local.flushes.is_empty()) {
            let done = local.flushes.extract_if(.., |(_, marks)| marks.are_reached(&self.links));
            for (request_id, _) in Vec::from_iter(done) {
                local.tell(&WorkerNotice::Answer { request_id, text: String::new() });
            }
        }
    }

    pub fn members_with_output(&self) -> impl Iterator<Item = MemberId> {
        self.locals.iter().filter(|(_, local)| local.outbox.has_remaining()).map(|(member, _)| *member)
    }

    /// What is to be written to a worker.
    pub fn outbox(&mut self, member: MemberId) -> Option<&mut WriteQueue> {
        Some(&mut self.locals.get_mut(&member)?.outbox)
    }

    pub fn tell_all(&mut self, notice: &WorkerNotice) {
        self.locals.values_mut().for_each(|local| local.tell(notice));
    }

    fn on_request(&mut self, member: MemberId, request: WorkerRequest) {
        let Some(local) = self.locals.get_mut(&member) else { return };
        match request {
            WorkerRequest::Subscribe { topic, number, latest } => {
                local.subscriptions.insert(topic.clone(), Subscription::new(number, latest));
                self.publish(PeerMessage::Topic { member, topic, is_on: true });
            }
            WorkerRequest::Unsubscribe { topic } => {
                local.subscriptions.remove(&topic);
                self.publish(PeerMessage::Topic { member, topic, is_on: false });
            }
            WorkerRequest::Fetch { topic } => {
                if let Some(subscription) = local.subscriptions.get_mut(&topic) {
                    subscription.fetch(&mut local.outbox);
                }
            }
            WorkerRequest::Consumed { from, bytes } => self.consume(member, from, bytes),
            WorkerRequest::Credit => local.wants_credit = true,
            WorkerRequest::Barrier { count } => {
                local.barrier = Some(Barrier::new(count));
                self.is_stirred = true;
            }
            WorkerRequest::Withdraw => local.barrier = None,
            WorkerRequest::Echo => local.tell(&WorkerNotice::Echo { member }),
            WorkerRequest::Stalled { held, in_emit } => self.stall(member, held, in_emit),
            WorkerRequest::Explain { request_id } => {
                let text = self.explain(member);
                self.tell(member, &WorkerNotice::Answer { request_id, text });
            }
            WorkerRequest::Flush { request_id } => {
                local.flushes.push((request_id, Marks::of(&mut self.links, &mut self.busy)))
            }
        }
    }

    /// A change in one of this hub's workers, for all hubs.
    fn publish(&mut self, record: PeerMessage) {
        self.links.values_mut().for_each(|link| link.push_message(&record));
        self.busy.extend(self.links.keys());
        self.apply(record);
    }

    fn apply(&mut self, record: PeerMessage) {
        match record {
            PeerMessage::MemberInfo(info) => self.on_member_info(info),
            PeerMessage::Topic { member, topic, is_on } => {
                let Some(BusMember { topics, .. }) = self.members.get_mut(&member) else { return };
                _ = if is_on { topics.insert(topic) } else { topics.remove(&topic) };
                self.forget_routes();
            }
            PeerMessage::Arrived { member, count } => self.on_arrived(member, count),
            PeerMessage::Stalled { member, stall } => {
                let Some(member) = self.members.get_mut(&member) else { return };
                member.stall = stall;
                self.break_deadlocks();
            }
            PeerMessage::Left { member } => self.on_left(member),
            PeerMessage::Consumed { by, from, bytes } => {
                if let Some(backlog) = self.locals.get_mut(&from).and_then(|local| local.backlog.get_mut(&by))
                {
                    *backlog = backlog.saturating_sub(bytes);
                }
            }
        }
    }

    fn forget_routes(&mut self) {
        self.locals.values_mut().for_each(|local| local.routes.clear());
    }

    pub fn tell(&mut self, member: MemberId, notice: &WorkerNotice) {
        if let Some(local) = self.locals.get_mut(&member) {
            local.tell(notice);
        }
    }

    fn explain(&self, member: MemberId) -> String {
        let in_barrier =
            self.locals[&member].barrier.iter().flat_map(|barrier| self.missing(member, barrier.count));
        let reasons = listed(in_barrier.chain(self.laggards(member)));
        if reasons.is_empty() { "another node to answer".to_owned() } else { reasons }
    }
}

fn listed(items: impl Iterator<Item = String>) -> String {
    const SHOWN: usize = 5;
    let mut items = Vec::from_iter(items);
    if items.len() > SHOWN + 1 {
        let rest = items.split_off(SHOWN).len();
        items.push(format!("{rest} more"));
    }
    items.join(", ")
}
