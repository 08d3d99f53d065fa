//! A stream of bytes between two hubs that loses nothing, over carriers that may.
//!
//! Each piece is numbered, and kept until the other end has acknowledged it. Every packet says how far its sender has
//! come, so the receiver sees a gap, even at the end, and asks for everything from there.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use crate::HubId;
use crate::frames::WriteQueue;

const PIECE_BYTES: usize = 128 << 10;
/// The most bytes that may be unacknowledged. It is under the 8 MiB that Redis lets a subscriber fall behind by for long.
pub const WINDOW_BYTES: u64 = 4 << 20;
/// What a hub may send before it has been offered more.
pub const LEAST_WINDOW_BYTES: u64 = 16 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Packet {
    pub from: HubId,
    pub to: HubId,
    /// One more each time that either hub has given up on the other. Both then start afresh.
    pub generation: u32,
    /// One more each time that the sender has gone back, so that one gap sends it back once.
    round: u32,
    /// The number of `piece` or, if that is empty, of the next.
    number: u64,
    received: u64,
    /// How many unacknowledged bytes the sender takes.
    window: u64,
    /// The round in which the sender has seen a gap.
    gap: Option<u32>,
    wants_answer: bool,
    piece: Bytes,
}

#[derive(Debug, Default)]
pub struct Session {
    pub generation: u32,
    pub unsent: WriteQueue,
    unacknowledged: VecDeque<Bytes>,
    /// The numbers of the first of those, and of the next piece to send.
    first: u64,
    next: u64,
    sent_bytes: u64,
    pub acknowledged_bytes: u64,
    /// Somebody waits for this many bytes to be acknowledged.
    awaited_bytes: u64,
    round: u32,
    received: u64,
    /// What the other end takes, and what this one does.
    window: u64,
    offered_window: u64,
    bytes_since_answer: u64,
    gap: Option<u32>,
    must_speak: bool,
}

impl Session {
    pub fn new(generation: u32, offered_window: u64) -> Self {
        Self { generation, window: LEAST_WINDOW_BYTES, offered_window, must_speak: true, ..Self::default() }
    }

    /// Tells the other end how much it may send ahead. Returns whether that is news.
    pub fn offer(&mut self, window: u64) -> bool {
        let is_new = std::mem::replace(&mut self.offered_window, window) != window;
        self.must_speak |= is_new;
        is_new
    }

    /// Sends a packet even if there is nothing to say. Call it now and then, and when a carrier is new.
    pub fn speak(&mut self) {
        self.must_speak = true;
    }

    /// What `acknowledged_bytes` will be once all that is queued has arrived. The other end is asked to say so at once.
    pub fn flush(&mut self) -> u64 {
        self.awaited_bytes = self.sent_bytes + self.unsent.remaining() as u64;
        self.must_speak |= self.awaited_bytes > self.acknowledged_bytes;
        self.awaited_bytes
    }

    /// Returns the next bytes of the stream, if the packet has them.
    pub fn receive(&mut self, packet: Packet) -> Option<Bytes> {
        while self.first < packet.received
            && let Some(piece) = self.unacknowledged.pop_front()
        {
            self.first += 1;
            self.acknowledged_bytes += piece.len() as u64;
        }
        self.window = packet.window;
        if packet.gap == Some(self.round) {
            (self.round, self.next) = (self.round + 1, self.first);
        }
        self.next = self.next.max(self.first);

        let gap = (packet.number > self.received).then_some(packet.round);
        self.must_speak |= packet.wants_answer || (gap.is_some() && gap != self.gap);
        self.gap = gap;
        if packet.number != self.received || packet.piece.is_empty() {
            return None;
        }
        self.received += 1;
        self.bytes_since_answer += packet.piece.len() as u64;
        self.must_speak |= self.bytes_since_answer >= self.offered_window / 4;
        Some(packet.piece)
    }

    pub fn next_packet(&mut self, from: HubId, to: HubId) -> Option<Packet> {
        let (number, place) = (self.next, (self.next - self.first) as usize);
        let room = self.window.saturating_sub(self.sent_bytes - self.acknowledged_bytes);
        if place == self.unacknowledged.len() && room > 0 && self.unsent.has_remaining() {
            let piece = self.unsent.pop(PIECE_BYTES.min(room as usize));
            self.sent_bytes += piece.len() as u64;
            self.unacknowledged.push_back(piece);
        }
        let piece = self.unacknowledged.get(place).cloned();
        self.next += u64::from(piece.is_some());
        if !std::mem::take(&mut self.must_speak) && piece.is_none() {
            return None;
        }
        self.bytes_since_answer = 0;
        let Self { generation, round, received, offered_window: window, gap, .. } = *self;
        let wants_answer = (self.acknowledged_bytes + 1..=self.sent_bytes).contains(&self.awaited_bytes);
        let piece = piece.unwrap_or_default();
        Some(Packet { from, to, generation, round, number, received, window, gap, wants_answer, piece })
    }
}
