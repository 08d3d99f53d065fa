//! Encrypts messages for a carrier that has no handshake and may lose some, as Redis's channels do.
//!
//! A post is its sender's random salt, its number, and the sealed message. Its key comes from the secret and the salt.

use std::collections::HashMap;

use hmac::Mac;
use runyard_core::secret::Secret;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::cipher::{Cipher, Signer, signer};

type Salt = [u8; 24];
/// Of senders whose keys are kept at hand. One that is forgotten is worked out again.
const KEPT_KEYS: usize = 8_192;

/// A name that only those who have the secret can come to, and that tells nothing of it.
pub fn channel(secret: &Secret) -> String {
    hex::encode(
        &signer(secret.expose().as_bytes()).chain_update(b"redis channel").finalize().into_bytes()[..16],
    )
}

fn root(secret: &Secret) -> Signer {
    signer(secret.expose().as_bytes()).chain_update(b"posts ")
}

/// The sending side of one connection.
pub struct Sealer {
    secret: Secret,
    salt: Salt,
    cipher: Cipher,
}

impl Sealer {
    pub fn new(secret: &Secret) -> Result<Self, Error> {
        let mut salt: Salt = [0; _];
        getrandom::fill(&mut salt).map_err(std::io::Error::other)?;
        Ok(Self { secret: secret.clone(), salt, cipher: Cipher::new(root(secret).chain_update(salt)) })
    }

    pub fn seal(&mut self, message: &impl Serialize) -> Result<Vec<u8>, Error> {
        if self.cipher.is_worn() {
            *self = Self::new(&self.secret)?;
        }
        let head = [&self.salt[..], &self.cipher.messages.to_be_bytes()].concat();
        let mut post = crate::frames::pack(&head, message)?;
        self.cipher.seal(&mut post, head.len());
        Ok(post)
    }
}

/// Opens the posts of any sender that has the secret.
pub struct Opener {
    root: Signer,
    ciphers: HashMap<Salt, Cipher>,
}

impl Opener {
    pub fn new(secret: &Secret) -> Self {
        Self { root: root(secret), ciphers: HashMap::new() }
    }

    pub fn open<T: DeserializeOwned>(&mut self, post: &[u8]) -> Result<T, Error> {
        let (salt, rest): (&Salt, _) = post.split_first_chunk().ok_or(Error::Tampered)?;
        let (number, sealed) = rest.split_first_chunk().ok_or(Error::Tampered)?;
        if self.ciphers.len() >= KEPT_KEYS {
            self.ciphers.clear();
        }
        let cipher =
            self.ciphers.entry(*salt).or_insert_with(|| Cipher::new(self.root.clone().chain_update(salt)));
        let mut message = sealed.to_vec();
        cipher.open(u64::from_be_bytes(*number), &mut message)?;
        Ok(postcard::from_bytes(&message)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn posts_open_in_any_order_and_only_whole_and_with_the_secret() {
        let secret = Secret::generate().unwrap();
        let (mut first, mut second) = (Sealer::new(&secret).unwrap(), Sealer::new(&secret).unwrap());
        second.cipher = second.cipher.nearly_worn();
        let posts = [first.seal(&"same"), first.seal(&"same"), second.seal(&"same"), second.seal(&"same")];
        let posts = posts.map(Result::unwrap);
        let bodies = std::collections::HashSet::<_>::from_iter(posts.iter().map(|post| &post[32..]));
        assert_eq!(bodies.len(), posts.len());
        assert_ne!(posts[2][..24], posts[3][..24], "a worn key is kept");

        let mut opener = Opener::new(&secret);
        for post in posts.iter().rev() {
            for at in 0..post.len() {
                let mut changed = post.clone();
                changed[at] ^= 1;
                assert!(
                    opener.open::<String>(&changed).is_err() && opener.open::<String>(&post[..at]).is_err()
                );
            }
            assert_eq!(opener.open::<String>(post).unwrap(), "same");
            assert!(Opener::new(&Secret::generate().unwrap()).open::<String>(post).is_err());
        }
    }
}
