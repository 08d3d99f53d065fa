//! A frame is a length, a message, and a signature over the message and its number in the stream.
//!
//! A message is JSON or, where there are many thousands a second, packed with postcard.

use hmac::{Hmac, KeyInit, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::Error;

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// One call may take the small values of very many others.
const MAX_PACKED_BYTES: usize = 2 << 30;
/// From this size a message is signed by its BLAKE3 hash, which is several times faster than SHA-256.
const BULK_BYTES: usize = 8 << 10;
pub(crate) const SIGNATURE_BYTES: usize = 32;

pub(crate) type Signer = Hmac<Sha256>;

pub(crate) fn signer(key: &[u8]) -> Signer {
    Signer::new_from_slice(key).expect("HMAC takes a key of any length")
}

/// One direction of a connection.
struct Direction {
    key: Signer,
    frames: u64,
}

impl Direction {
    fn sign(&mut self, message: &[u8]) -> Signer {
        self.frames += 1;
        let signer = self.key.clone().chain_update(self.frames.to_be_bytes());
        if message.len() < BULK_BYTES {
            return signer.chain_update([0]).chain_update(message);
        }
        signer.chain_update([1]).chain_update(blake3::hash(message).as_bytes())
    }
}

pub struct Sender<W> {
    writer: W,
    direction: Direction,
}

impl<W: AsyncWrite + Unpin> Sender<W> {
    pub(crate) fn new(writer: W, key: Signer) -> Self {
        Self { writer, direction: Direction { key, frames: 0 } }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        self.send_bytes(serde_json::to_vec(message)?, MAX_MESSAGE_BYTES).await
    }

    pub async fn send_packed(&mut self, message: &impl Serialize) -> Result<(), Error> {
        self.send_bytes(postcard::to_stdvec(message)?, MAX_PACKED_BYTES).await
    }

    /// The peer reads the end of the connection, and may still send.
    pub async fn close(&mut self) -> Result<(), Error> {
        Ok(self.writer.shutdown().await?)
    }

    async fn send_bytes(&mut self, message: Vec<u8>, limit: usize) -> Result<(), Error> {
        if message.len() > limit {
            return Err(Error::TooLarge(message.len()));
        }
        let signature = self.direction.sign(&message).finalize().into_bytes();
        let frame = [&(message.len() as u32).to_be_bytes()[..], &message, &signature].concat();
        Ok(self.writer.write_all(&frame).await?)
    }
}

pub struct Receiver<R> {
    reader: BufReader<R>,
    direction: Direction,
}

impl<R: AsyncRead + Unpin> Receiver<R> {
    pub(crate) fn new(reader: R, key: Signer) -> Self {
        Self { reader: BufReader::with_capacity(1024, reader), direction: Direction { key, frames: 0 } }
    }

    /// If this future is dropped before it is ready, the connection cannot be read again.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        Ok(serde_json::from_slice(&self.receive_bytes(MAX_MESSAGE_BYTES).await?)?)
    }

    /// Like [`Self::receive`], for what [`Sender::send_packed`] has sent.
    pub async fn receive_packed<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        Ok(postcard::from_bytes(&self.receive_bytes(MAX_PACKED_BYTES).await?)?)
    }

    async fn receive_bytes(&mut self, limit: usize) -> Result<Vec<u8>, Error> {
        let length = self.reader.read_u32().await? as usize;
        if length > limit {
            return Err(Error::TooLarge(length));
        }
        let mut frame = vec![0; length + SIGNATURE_BYTES];
        self.reader.read_exact(&mut frame).await?;
        let (message, signature) = frame.split_at(length);
        self.direction.sign(message).verify_slice(signature).map_err(|_| Error::Tampered)?;
        frame.truncate(length);
        Ok(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn changed_repeated_and_oversized_frames_are_refused() {
        let mut sender = Sender::new(Vec::new(), signer(b"key"));
        sender.send(&1).await.unwrap();
        let frame = sender.writer;

        let twice = frame.repeat(2);
        let mut receiver = Receiver::new(&twice[..], signer(b"key"));
        assert_eq!(receiver.receive::<u8>().await.unwrap(), 1);
        assert!(matches!(receiver.receive::<u8>().await, Err(Error::Tampered)));

        let mut sender = Sender::new(Vec::new(), signer(b"key"));
        sender.send(&"a".repeat(BULK_BYTES)).await.unwrap();
        let mut bulk = sender.writer;
        assert!(Receiver::new(&bulk[..], signer(b"key")).receive::<String>().await.is_ok());
        bulk[BULK_BYTES] = b'b';
        assert!(matches!(
            Receiver::new(&bulk[..], signer(b"key")).receive::<String>().await,
            Err(Error::Tampered)
        ));

        let mut changed = frame;
        changed[4] = b'2';
        assert!(matches!(
            Receiver::new(&changed[..], signer(b"key")).receive::<u8>().await,
            Err(Error::Tampered)
        ));
        assert!(matches!(
            Receiver::new(&[0xff; 4][..], signer(b"key")).receive::<u8>().await,
            Err(Error::TooLarge(_))
        ));
    }
}
