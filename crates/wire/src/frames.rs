//! A frame is a length, an encrypted message, and its tag. Its number in the stream is its nonce.
//!
//! A message is JSON or, where there are many thousands a second, packed with postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::Error;
use crate::cipher::{Cipher, TAG_BYTES};

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// One call may take the small values of very many others.
const MAX_PACKED_BYTES: usize = 2 << 30;
const LENGTH_BYTES: usize = 4;

/// `head` and then the message, with room for a tag, so that a large one is copied once.
pub(crate) fn pack(head: &[u8], message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let size = postcard::serialize_with_flavor(message, postcard::ser_flavors::Size::default())?;
    let mut packed = Vec::with_capacity(head.len() + size + TAG_BYTES);
    packed.extend_from_slice(head);
    Ok(postcard::to_io(message, packed)?)
}

pub struct Sender<W> {
    writer: W,
    cipher: Cipher,
}

impl<W: AsyncWrite + Unpin> Sender<W> {
    pub(crate) fn new(writer: W, cipher: Cipher) -> Self {
        Self { writer, cipher }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        let mut frame = vec![0; LENGTH_BYTES];
        serde_json::to_writer(&mut frame, message)?;
        self.send_frame(frame, MAX_MESSAGE_BYTES).await
    }

    pub async fn send_packed(&mut self, message: &impl Serialize) -> Result<(), Error> {
        self.send_frame(pack(&[0; LENGTH_BYTES], message)?, MAX_PACKED_BYTES).await
    }

    /// Sends a batch as packed lists, each with about a megabyte of `payload`.
    pub async fn send_batch<T: Serialize>(
        &mut self,
        batch: &[T],
        payload: impl Fn(&T) -> usize,
    ) -> Result<(), Error> {
        for frame in crate::batches::frames(batch, payload) {
            self.send_packed(&frame).await?;
        }
        Ok(())
    }

    /// The peer reads the end of the connection, and may still send.
    pub async fn close(&mut self) -> Result<(), Error> {
        Ok(self.writer.shutdown().await?)
    }

    /// `frame` starts with room for the length.
    async fn send_frame(&mut self, mut frame: Vec<u8>, limit: usize) -> Result<(), Error> {
        let length = frame.len() - LENGTH_BYTES;
        if length > limit {
            return Err(Error::TooLarge(length));
        }
        frame[..LENGTH_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
        self.cipher.renew_if_worn();
        self.cipher.seal(&mut frame, LENGTH_BYTES);
        Ok(self.writer.write_all(&frame).await?)
    }
}

pub struct Receiver<R> {
    reader: BufReader<R>,
    cipher: Cipher,
}

impl<R: AsyncRead + Unpin> Receiver<R> {
    pub(crate) fn new(reader: R, cipher: Cipher) -> Self {
        Self { reader: BufReader::with_capacity(1024, reader), cipher }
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
        let mut frame = vec![0; length + TAG_BYTES];
        self.reader.read_exact(&mut frame).await?;
        self.cipher.renew_if_worn();
        self.cipher.open(self.cipher.messages, &mut frame)?;
        Ok(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cipher::signer;

    fn cipher() -> Cipher {
        Cipher::new(signer(b"key"))
    }

    #[tokio::test]
    async fn changed_repeated_and_oversized_frames_are_refused() {
        let mut sender = Sender::new(Vec::new(), cipher());
        sender.send(&1).await.unwrap();
        let frame = sender.writer;

        let twice = frame.repeat(2);
        let mut receiver = Receiver::new(&twice[..], cipher());
        assert_eq!(receiver.receive::<u8>().await.unwrap(), 1);
        assert!(matches!(receiver.receive::<u8>().await, Err(Error::Tampered)));

        let mut changed = frame;
        changed[LENGTH_BYTES] ^= 3;
        assert!(matches!(Receiver::new(&changed[..], cipher()).receive::<u8>().await, Err(Error::Tampered)));
        assert!(matches!(
            Receiver::new(&[0xff; 4][..], cipher()).receive::<u8>().await,
            Err(Error::TooLarge(_))
        ));
    }

    #[tokio::test]
    async fn no_two_frames_look_alike_also_when_the_key_is_replaced() {
        let mut sender = Sender::new(Vec::new(), cipher().nearly_worn());
        for _ in 0..4 {
            sender.send_packed(&"the same").await.unwrap();
        }
        assert_eq!(sender.cipher.messages, 3);
        let frames = std::collections::HashSet::<_>::from_iter(sender.writer.chunks(sender.writer.len() / 4));
        assert_eq!(frames.len(), 4);
        let mut receiver = Receiver::new(&sender.writer[..], cipher().nearly_worn());
        for _ in 0..4 {
            assert_eq!(receiver.receive_packed::<String>().await.unwrap(), "the same");
        }
    }
}
