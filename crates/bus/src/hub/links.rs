//! Sessions with other hubs: their start, their packets, and when a silent one is given up on.

use std::collections::BTreeSet;
use std::time::Duration;

use runyard_proto::directory::Directory;

use super::peer::{Marks, Peer};
use super::{Hub, listed};
use crate::HubId;
use crate::frames::FrameDecoder;
use crate::peer_messages::{Envelope, PeerMessage};
use crate::requests::WorkerNotice;
use crate::session::{LEAST_WINDOW_BYTES, Packet, Session, WINDOW_BYTES};

/// Silence is counted in these, so that a job that was suspended does not wake up to find all others gone.
pub const TICK: Duration = Duration::from_secs(1);
/// For a hub of another run.
pub(super) const TIMEOUT_TICKS: u32 = 60;
/// What is left of that once its connection has been closed.
const TIMEOUT_TICKS_AFTER_HANG_UP: u32 = 5;
/// For a hub of this run, which the leader still hears. Giving up fails this node's workers.
pub(super) const TIMEOUT_TICKS_IN_RUN: u32 = 300;
/// How long a hub keeps its part of the window after its last piece.
const SENDING_TICKS: u32 = 2;

impl Hub {
    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    pub fn set_directory(&mut self, directory: Directory) {
        let old = std::mem::replace(&mut self.directory, directory);
        let listed = self.listed_hubs();
        old.endpoints
            .iter()
            .filter(|endpoint| !listed.contains(&endpoint.hub))
            .for_each(|endpoint| self.give_up(endpoint.hub));
        // From now on its silence is counted.
        for hub in listed.into_iter().filter(|hub| *hub != self.id).collect::<Vec<_>>() {
            if !self.links.contains_key(&hub) {
                self.on_carrier(hub);
            }
        }
        self.is_stirred = true;
    }

    fn listed_hubs(&self) -> BTreeSet<HubId> {
        self.directory.endpoints.iter().map(|endpoint| endpoint.hub).collect()
    }

    pub fn has_reached(&self, marks: &Marks) -> bool {
        marks.are_reached(&self.links)
    }

    pub fn hubs_heard(&self) -> usize {
        self.links.values().filter(|link| link.has_spoken).count()
    }

    /// There is a new way to that hub. What was sent before may have been lost.
    pub fn on_carrier(&mut self, hub: HubId) {
        if hub != self.id {
            self.link(hub).session.speak();
        }
    }

    pub fn on_hang_up(&mut self, hub: HubId) {
        if let Some(link) = self.links.get_mut(&hub) {
            link.silence = link.silence.max(TIMEOUT_TICKS - TIMEOUT_TICKS_AFTER_HANG_UP);
        }
    }

    pub fn on_packet(&mut self, packet: Packet) -> postcard::Result<()> {
        let hub = packet.from;
        if packet.to != self.id || hub == self.id {
            return Ok(());
        }
        if packet.generation > self.link(hub).session.generation {
            self.give_up(hub);
            self.generations.insert(hub, packet.generation);
        }
        let link = self.link(hub);
        if packet.generation < link.session.generation {
            link.session.speak();
            return Ok(());
        }
        (link.silence, link.has_spoken) = (0, true);
        let Some(piece) = link.session.receive(packet) else { return Ok(()) };
        let mut decoder = std::mem::take(&mut link.decoder);
        decoder.buffer().extend_from_slice(&piece);
        if std::mem::replace(&mut link.sending, SENDING_TICKS) == 0 {
            self.share_window();
        }
        while let Some(frame) = decoder.next() {
            if frame.head.is_empty() {
                self.apply(postcard::from_bytes(&frame.body)?);
            } else {
                let Envelope { from, topic, to } = postcard::from_bytes(&frame.head)?;
                self.deliver(from, topic, &to, &frame);
            }
        }
        self.link(hub).decoder = decoder;
        Ok(())
    }

    /// Redis hangs up on a subscriber that falls too far behind, however many hubs have sent to it.
    fn share_window(&mut self) {
        if !self.has_one_inbox {
            return;
        }
        // Rounded, so that few new senders change the others' parts.
        let senders = self.links.values().filter(|link| link.sending > 0).count().next_power_of_two();
        let part = (WINDOW_BYTES / senders as u64).max(LEAST_WINDOW_BYTES);
        for (hub, link) in &mut self.links {
            if link.session.offer(if link.sending > 0 { part } else { LEAST_WINDOW_BYTES }) {
                self.busy.insert(*hub);
            }
        }
    }

    pub fn next_packet(&mut self) -> Option<Packet> {
        loop {
            let hub = *self.busy.first()?;
            match self.links.get_mut(&hub).and_then(|link| link.session.next_packet(self.id, hub)) {
                None => self.busy.remove(&hub),
                packet => return packet,
            };
        }
    }

    pub fn tick(&mut self) {
        let in_run = self.listed_hubs();
        let mut lost = Vec::new();
        for (hub, link) in &mut self.links {
            link.silence += 1;
            link.sending = link.sending.saturating_sub(1);
            link.session.speak();
            self.busy.insert(*hub);
            lost.extend(
                (link.silence > if in_run.contains(hub) { TIMEOUT_TICKS_IN_RUN } else { TIMEOUT_TICKS })
                    .then_some(*hub),
            );
        }
        for hub in lost {
            if in_run.contains(&hub) {
                let message = format!(
                    "the bus has not reached another node of this run for {} minutes; {}",
                    (TICK * TIMEOUT_TICKS_IN_RUN).as_secs() / 60,
                    "the nodes must be able to connect to each other, or all to Redis"
                );
                self.tell_all(&WorkerNotice::Failed { message });
            } else {
                self.warn_of_loss(hub);
            }
            self.give_up(hub);
        }
        self.share_window();
    }

    fn warn_of_loss(&mut self, hub: HubId) {
        for local in self.locals.values_mut() {
            let infos =
                local.peers.iter().map(|peer| &self.members[peer].info).filter(|info| info.hub == hub);
            let nodes = listed(infos.map(|info| format!("node {}", info.node_id)));
            if !nodes.is_empty() {
                let message =
                    format!("the bus has lost {nodes}, of another run, and the messages that were under way");
                local.tell(&WorkerNotice::Warning { message });
            }
        }
    }

    /// A new one starts with all that there is to know of this hub's workers.
    fn link(&mut self, hub: HubId) -> &mut Peer {
        self.busy.insert(hub);
        self.links.entry(hub).or_insert_with(|| {
            let window = if self.has_one_inbox { LEAST_WINDOW_BYTES } else { WINDOW_BYTES };
            let session = Session::new(self.generations.remove(&hub).unwrap_or(0), window);
            let mut link = Peer {
                session,
                members: 0,
                decoder: FrameDecoder::default(),
                silence: 0,
                has_spoken: false,
                sending: 0,
            };
            for (&member, known) in self.locals.keys().map(|member| (member, &self.members[member])) {
                link.push_message(&PeerMessage::MemberInfo(known.info.clone()));
                for topic in &known.topics {
                    link.push_message(&PeerMessage::Topic { member, topic: topic.clone(), is_on: true });
                }
                link.push_message(&PeerMessage::Arrived { member, count: known.arrived });
                link.push_message(&PeerMessage::Stalled { member, stall: known.stall.clone() });
            }
            link
        })
    }

    fn give_up(&mut self, hub: HubId) {
        let Some(link) = self.links.remove(&hub) else { return };
        self.generations.insert(hub, link.session.generation + 1);
        let theirs = self.members.iter().filter(|(_, member)| member.info.hub == hub);
        Vec::from_iter(theirs.map(|(member, _)| *member)).into_iter().for_each(|member| self.on_left(member));
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    /// What `senders` of 40 hubs have under way to one more, in each of several round trips.
    fn under_way(senders: usize) -> Vec<u64> {
        let mut receiver = Hub { has_one_inbox: true, ..Hub::new(0) };
        let mut sessions = Vec::from_iter((0..40).map(|_| Session::new(0, WINDOW_BYTES)));
        // A frame that does not end in this test, so that the hub only collects it.
        let body = Bytes::from(vec![0; 32 << 20]);
        sessions[..senders].iter_mut().for_each(|session| session.unsent.push_frame(0, &[], &body));
        let round_trip = |_| {
            let mut bytes = 0;
            for (hub, session) in (1..).zip(&mut sessions) {
                while let Some(packet) = session.next_packet(hub, 0) {
                    bytes += postcard::to_stdvec(&packet).unwrap().len() as u64;
                    receiver.on_packet(packet).unwrap();
                }
            }
            while let Some(packet) = receiver.next_packet() {
                sessions[packet.to as usize - 1].receive(packet);
            }
            bytes
        };
        (0..3).map(round_trip).collect()
    }

    #[test]
    fn all_senders_together_stay_within_what_redis_holds_for_a_subscriber() {
        for senders in [1, 3, 40] {
            let bytes = under_way(senders);
            assert!(bytes.iter().all(|bytes| *bytes < 5 << 20) && bytes[2] > 2 << 20, "{senders}: {bytes:?}");
        }
    }
}
