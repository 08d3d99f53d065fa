//! Keys, and AES-256-GCM with a counter for its nonce.

use hmac::{Hmac, KeyInit, Mac};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use sha2::Sha256;

use crate::Error;

pub(crate) const TAG_BYTES: usize = 16;
/// A key is replaced after this much, far below where AES-GCM's margin of safety begins to shrink.
const BYTES_PER_KEY: u64 = 16 << 30;

pub(crate) type Signer = Hmac<Sha256>;

pub(crate) fn signer(key: &[u8]) -> Signer {
    Signer::new_from_slice(key).expect("HMAC takes a key of any length")
}

/// One key, and the number of messages that it has sealed or opened. It cannot be cloned, so no nonce is used twice.
pub(crate) struct Cipher {
    key: LessSafeKey,
    /// What the next key comes from.
    next: Signer,
    pub messages: u64,
    bytes: u64,
}

impl Cipher {
    /// `source` has been fed all that sets this key apart from every other.
    pub fn new(source: Signer) -> Self {
        let seed = signer(&source.finalize().into_bytes());
        let key = seed.clone().chain_update(b"key").finalize().into_bytes();
        let key = UnboundKey::new(&AES_256_GCM, &key).expect("SHA-256 gives 256 bits");
        Self { key: LessSafeKey::new(key), next: seed.chain_update(b"next"), messages: 0, bytes: 0 }
    }

    pub fn is_worn(&self) -> bool {
        self.bytes >= BYTES_PER_KEY
    }

    /// Both ends of a stream count the same bytes, so they change keys at the same message.
    pub fn renew_if_worn(&mut self) {
        if self.is_worn() {
            *self = Self::new(self.next.clone());
        }
    }

    /// Encrypts what follows `start` in place, and appends the tag.
    pub fn seal(&mut self, buffer: &mut Vec<u8>, start: usize) {
        let tag =
            self.key.seal_in_place_separate_tag(nonce(self.messages), Aad::empty(), &mut buffer[start..]);
        buffer.extend_from_slice(tag.expect("no message has 64 GiB").as_ref());
        self.count(buffer.len() - start);
    }

    /// Decrypts the message of that number in place, and takes off its tag.
    pub fn open(&mut self, number: u64, sealed: &mut Vec<u8>) -> Result<(), Error> {
        self.key.open_in_place(nonce(number), Aad::empty(), sealed).map_err(|_| Error::Tampered)?;
        self.count(sealed.len());
        sealed.truncate(sealed.len() - TAG_BYTES);
        Ok(())
    }

    fn count(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }

    #[cfg(test)]
    pub fn nearly_worn(mut self) -> Self {
        self.bytes = BYTES_PER_KEY - 1;
        self
    }
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; _];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}
