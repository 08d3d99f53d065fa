//! Streams of bytes in pieces: how messages are cut out of one, and queued for another without a copy.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes, BytesMut};

pub const MESSAGE_BYTES: usize = 2 << 30;
/// A form, the head's length and the body's.
const HEADER_BYTES: usize = 2 + 2 + 4;
const READ_BYTES: usize = 64 << 10;
/// A smaller body is copied, so that many leave in one write.
const SHARED_BYTES: usize = 16 << 10;

/// One with no head is a request or a record. One with a head is a message, and the head says where it goes.
#[derive(Debug)]
pub struct BusFrame {
    /// How Python reads the body. No hub looks into one.
    pub form: u16,
    pub head: Bytes,
    pub body: Bytes,
}

#[derive(Debug, Default)]
pub struct FrameDecoder(BytesMut);

impl FrameDecoder {
    /// Where to put the next bytes. A large frame gets its room in one piece.
    pub fn buffer(&mut self) -> &mut BytesMut {
        match self.lengths().map(|(head, body)| HEADER_BYTES + head + body.min(MESSAGE_BYTES)) {
            Some(whole) if whole > READ_BYTES => self.0.reserve(whole.saturating_sub(self.0.len())),
            _ if self.0.capacity() - self.0.len() < READ_BYTES / 4 => self.0.reserve(READ_BYTES),
            _ => {}
        }
        &mut self.0
    }

    pub fn next(&mut self) -> Option<BusFrame> {
        let (head, body) =
            self.lengths().filter(|(head, body)| self.0.len() >= HEADER_BYTES + head + body)?;
        let form = u16::from_le_bytes([self.0[0], self.0[1]]);
        self.0.advance(HEADER_BYTES);
        let frame =
            BusFrame { form, head: self.0.split_to(head).freeze(), body: self.0.split_to(body).freeze() };
        if body > READ_BYTES {
            // What is left would keep that body's memory.
            self.0 = BytesMut::from(&self.0[..]);
        }
        Some(frame)
    }

    fn lengths(&self) -> Option<(usize, usize)> {
        let mut lengths = self.0.get(2..HEADER_BYTES)?;
        Some((lengths.get_u16_le().into(), lengths.get_u32_le() as usize))
    }
}

/// Bytes that wait to be written.
#[derive(Debug, Default)]
pub struct WriteQueue {
    pieces: VecDeque<Bytes>,
    tail: BytesMut,
    length: usize,
}

impl WriteQueue {
    pub fn push_frame(&mut self, form: u16, head: &[u8], body: &Bytes) {
        self.push(&form.to_le_bytes());
        self.push(&(head.len() as u16).to_le_bytes());
        self.push(&(body.len() as u32).to_le_bytes());
        self.push(head);
        if body.len() < SHARED_BYTES {
            return self.push(body);
        }
        self.pieces.extend([self.tail.split().freeze(), body.clone()]);
        self.length += body.len();
    }

    fn push(&mut self, bytes: &[u8]) {
        if self.tail.len() >= READ_BYTES {
            self.pieces.push_back(self.tail.split().freeze());
        }
        self.tail.put_slice(bytes);
        self.length += bytes.len();
    }

    /// The first bytes that lie together, up to `most`.
    pub fn pop(&mut self, most: usize) -> Bytes {
        let count = self.chunk().len().min(most);
        self.length -= count;
        let Some(first) = self.pieces.front_mut() else { return self.tail.split_to(count).freeze() };
        let piece = first.split_to(count);
        self.pieces.pop_front_if(|first| first.is_empty());
        piece
    }
}

impl Buf for WriteQueue {
    fn remaining(&self) -> usize {
        self.length
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&self.tail, |piece| piece)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let chunks = self.pieces.iter().map(|piece| &piece[..]).chain([&self.tail[..]]);
        slices.iter_mut().zip(chunks).map(|(slice, chunk)| *slice = IoSlice::new(chunk)).count()
    }

    fn advance(&mut self, mut count: usize) {
        while count > 0 {
            count -= self.pop(count).len();
        }
    }
}
