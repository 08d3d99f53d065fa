//! Takes each message from its sender to its subscribers.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;

use super::Hub;
use crate::frames::{BusFrame, WriteQueue};
use crate::peer_messages::{Envelope, PeerMessage};
use crate::requests::{Destination, OVERHEAD_BYTES};
use crate::{HubId, MemberId};

/// Remembered for each worker. One that names a new topic each time must not fill the memory.
const ROUTES: usize = 1_024;

#[derive(Debug)]
pub(super) struct TopicRoute {
    topic: String,
    receivers: Vec<MemberId>,
    /// Those of them on this node.
    near: Vec<MemberId>,
    /// The other hubs, each with its packed [`Envelope`].
    far: Vec<(HubId, Vec<u8>)>,
}

#[derive(Debug)]
pub(super) struct Subscription {
    number: u32,
    latest: Option<Slot>,
}

/// The latest message stays here until it is asked for, so that a stale one never waits in a socket.
#[derive(Debug, Default)]
struct Slot {
    message: Option<(MemberId, u16, Bytes)>,
    is_wanted: bool,
}

impl Subscription {
    pub fn new(number: u32, latest: bool) -> Self {
        Self { number, latest: latest.then(Slot::default) }
    }

    pub fn fetch(&mut self, outbox: &mut WriteQueue) {
        let Some(slot) = &mut self.latest else { return };
        slot.is_wanted = slot.message.is_none();
        if let Some((from, form, body)) = slot.message.take() {
            self.write(from, form, &body, outbox);
        }
    }

    /// Returns whether the worker will say when it has consumed the message.
    fn offer(&mut self, from: MemberId, frame: &BusFrame, outbox: &mut WriteQueue) -> bool {
        match &mut self.latest {
            Some(slot) if !slot.is_wanted => slot.message = Some((from, frame.form, frame.body.clone())),
            latest => {
                latest.iter_mut().for_each(|slot| slot.is_wanted = false);
                self.write(from, frame.form, &frame.body, outbox);
            }
        }
        self.latest.is_none()
    }

    fn write(&self, from: MemberId, form: u16, body: &Bytes, outbox: &mut WriteQueue) {
        let mut head = [0; 12];
        head[..4].copy_from_slice(&self.number.to_le_bytes());
        head[4..].copy_from_slice(&from.to_le_bytes());
        outbox.push_frame(form, &head, body);
    }
}

impl Hub {
    pub(super) fn emit(&mut self, from: MemberId, frame: BusFrame) -> serde_json::Result<()> {
        let known = self.locals.get(&from).and_then(|local| local.routes.get(&frame.head[..])).cloned();
        let route = match known {
            Some(route) => route,
            None => self.find_route(from, &frame.head)?,
        };
        let Some(local) = self.locals.get_mut(&from) else { return Ok(()) };
        for receiver in &route.receivers {
            *local.backlog.entry(*receiver).or_default() += cost(&frame);
        }
        for (hub, envelope) in &route.far {
            if let Some(link) = self.links.get_mut(hub) {
                link.session.unsent.push_frame(frame.form, envelope, &frame.body);
                self.busy.insert(*hub);
            }
        }
        self.deliver(from, &route.topic, &route.near, &frame);
        Ok(())
    }

    fn find_route(&mut self, from: MemberId, head: &[u8]) -> serde_json::Result<Rc<TopicRoute>> {
        let Destination { topic, role, label, node } = serde_json::from_slice(head)?;
        let peers = self.locals.get(&from).into_iter().flat_map(|local| &local.peers);
        let mut by_hub: BTreeMap<HubId, Vec<MemberId>> = BTreeMap::new();
        for peer in peers.map(|peer| &self.members[peer]).filter(|peer| peer.topics.contains(&topic)) {
            if role.as_ref().is_none_or(|role| peer.info.role == *role)
                && label.as_ref().is_none_or(|label| peer.info.labels.contains(label))
                && node.is_none_or(|node| peer.info.node_id == node)
            {
                by_hub.entry(peer.info.hub).or_default().push(peer.info.member);
            }
        }
        let receivers = by_hub.values().flatten().copied().collect();
        let near = by_hub.remove(&self.id).unwrap_or_default();
        let pack = |to| postcard::to_stdvec(&Envelope { from, topic: &topic, to }).unwrap_or_default();
        let far = by_hub.into_iter().map(|(hub, to)| (hub, pack(to))).collect();
        let route = Rc::new(TopicRoute { topic, receivers, near, far });
        if let Some(local) = self.locals.get_mut(&from) {
            if local.routes.len() >= ROUTES {
                local.routes.clear();
            }
            local.routes.insert(head.to_vec(), route.clone());
        }
        Ok(route)
    }

    pub(super) fn deliver(&mut self, from: MemberId, topic: &str, to: &[MemberId], frame: &BusFrame) {
        for receiver in to {
            let Some(local) = self.locals.get_mut(receiver) else { continue };
            let subscription = local.subscriptions.get_mut(topic);
            if !subscription.is_some_and(|subscription| subscription.offer(from, frame, &mut local.outbox)) {
                self.consume(*receiver, from, cost(frame));
            }
        }
    }

    pub(super) fn consume(&mut self, by: MemberId, from: MemberId, bytes: u64) {
        let Some(hub) = self.members.get(&from).map(|sender| sender.info.hub) else { return };
        let record = PeerMessage::Consumed { by, from, bytes };
        match self.links.get_mut(&hub) {
            Some(link) => {
                link.push_message(&record);
                self.busy.insert(hub);
            }
            None => self.apply(record),
        }
    }
}

fn cost(frame: &BusFrame) -> u64 {
    frame.body.len() as u64 + OVERHEAD_BYTES
}
