//! Marks the true end of stdin on a connection that also ends when its client dies, as one to a pod does.
//!
//! Each frame is its length in four bytes, and then its bytes. An empty one comes first, to show that the client is
//! there.

use std::collections::VecDeque;
use std::io::{self, Read};

/// In place of a length.
const END: u32 = u32::MAX;
const FRAME_BYTES: usize = 32 << 10;

/// Gives `R`'s bytes in frames. If a read of `R` fails, so does this, and the end is never marked.
pub struct Framed<R> {
    /// None after its end.
    input: Option<R>,
    unsent: VecDeque<u8>,
}

impl<R> Framed<R> {
    pub fn new(input: R) -> Self {
        Self { input: Some(input), unsent: 0_u32.to_le_bytes().into() }
    }
}

impl<R: Read> Read for Framed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let (true, Some(input)) = (self.unsent.is_empty(), &mut self.input) {
            let mut block = vec![0; FRAME_BYTES];
            let count = input.read(&mut block)?;
            self.input.take_if(|_| count == 0);
            self.unsent.extend(if count == 0 { END } else { count as u32 }.to_le_bytes());
            self.unsent.extend(&block[..count]);
        }
        self.unsent.read(buffer)
    }
}

#[derive(Default)]
pub struct Decoder {
    has_begun: bool,
    /// The start of a length.
    header: Vec<u8>,
    /// What is to come of this frame.
    left: usize,
}

impl Decoder {
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Returns whether the end has come.
    pub fn decode(&mut self, mut bytes: &[u8], into: &mut Vec<u8>) -> bool {
        self.has_begun = true;
        loop {
            let (data, rest) = bytes.split_at(self.left.min(bytes.len()));
            into.extend(data);
            self.left -= data.len();
            let (header, rest) = rest.split_at((4 - self.header.len()).min(rest.len()));
            self.header.extend(header);
            bytes = rest;
            match self.header[..].try_into().map(u32::from_le_bytes) {
                Ok(END) => return true,
                Ok(length) => self.left = length as usize,
                Err(_) => return false,
            }
            self.header.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_comes_with_the_last_byte_however_the_frames_are_split() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in [0, 1, FRAME_BYTES, 3 * FRAME_BYTES + 5] {
            let input = Vec::from_iter(std::iter::repeat_with(|| rng.u8(254..)).take(length));
            let mut sent = Vec::new();
            Framed::new(&input[..]).read_to_end(&mut sent).unwrap();
            let (mut decoder, mut decoded, mut rest) = (Decoder::default(), Vec::new(), &sent[..]);
            while !rest.is_empty() {
                let piece = rest.split_off(..rng.usize(1..9).min(rest.len())).unwrap();
                assert_eq!(decoder.decode(piece, &mut decoded), rest.is_empty());
            }
            assert_eq!(decoded, input);
        }
    }
}
