//! What a hub keeps for each other hub.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::HubId;
use crate::frames::FrameDecoder;
use crate::peer_messages::PeerMessage;
use crate::session::Session;

#[derive(Debug)]
pub(super) struct Peer {
    pub session: Session,
    /// How many of that hub's workers are on the bus.
    pub members: usize,
    pub decoder: FrameDecoder,
    /// Ticks since its last packet.
    pub silence: u32,
    pub has_spoken: bool,
    /// Ticks for which it still counts as a sender.
    pub sending: u32,
}

impl Peer {
    pub fn push_message(&mut self, record: &PeerMessage) {
        self.session.unsent.push_frame(0, &[], &Bytes::from(postcard::to_stdvec(record).unwrap_or_default()));
    }
}

/// How far each session had been written at some moment.
#[derive(Debug)]
pub struct Marks(Vec<(HubId, u32, u64)>);

impl Marks {
    pub(super) fn of(links: &mut BTreeMap<HubId, Peer>, busy: &mut BTreeSet<HubId>) -> Self {
        busy.extend(links.keys());
        Self(
            links
                .iter_mut()
                .map(|(hub, link)| (*hub, link.session.generation, link.session.flush()))
                .collect(),
        )
    }

    /// A hub with no workers left is not waited for: its run may have ended.
    pub(super) fn are_reached(&self, links: &BTreeMap<HubId, Peer>) -> bool {
        self.0.iter().all(|(hub, generation, bytes)| {
            let session = links.get(hub).filter(|link| link.members > 0).map(|link| &link.session);
            session.is_none_or(|session| {
                session.generation != *generation || session.acknowledged_bytes >= *bytes
            })
        })
    }
}
