//! Each end sends a greeting of fixed size with a nonce, then signs both greetings with the secret.
//!
//! Each direction's key comes from the secret and both greetings, so no two connections share one.

use std::time::Duration;

use hmac::Mac;
use runyard_core::secret::Secret;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::cipher::{Cipher, Signer, signer};
use crate::frames::{Receiver, Sender};
use crate::{Error, VERSION};

/// How long a peer has to prove the secret.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const PROOF_BYTES: usize = 32;
const MAGIC: &[u8; 8] = b"runyard\0";
/// Magic, version, purpose and a nonce.
type Greeting = [u8; 8 + 2 + 2 + 32];

/// What a connection is for. Each purpose has its own connection, so that bulk data never delays a heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u16)]
#[non_exhaustive]
pub enum Purpose {
    Control = 1,
    /// Between a role's workers, before their program starts.
    Bootstrap = 2,
    /// From a node's runner of tasks to the leader's dispatcher.
    Tasks = 3,
    /// From an Executor's caller to the leader's dispatcher.
    Calls = 4,
    /// To any agent, for the large values of calls.
    Values = 5,
    /// Between two nodes' hubs of the bus.
    Bus = 6,
    /// Between two agents, for the parts of kept training state.
    KeptState = 7,
    /// From a client, for `exec`, `attach` and `forward`.
    Session = 8,
    /// From the command on one host to the command that holds the run's record.
    Rendezvous = 16,
}

/// The dialling end. It proves itself first, so a stranger who connects to an agent learns nothing signed.
pub async fn connect(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    secret: &Secret,
    purpose: Purpose,
) -> Result<Keys, Error> {
    let handshake = async {
        let ours = greeting(purpose as u16)?;
        stream.write_all(&ours).await?;
        let theirs = read_greeting(&mut stream).await?;
        check_version(&theirs)?;
        let session = HandshakeSecret::new(secret, &ours, &theirs);
        stream.write_all(&session.sign(b"dialler").finalize().into_bytes()).await?;
        session.verify(b"listener", &mut stream).await.map_err(|error| match error {
            // The listener hangs up on a wrong proof.
            Error::Io(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Error::WrongSecret,
            error => error,
        })?;
        Ok((purpose, Keys { inbound: session.key(b"to dialler"), outbound: session.key(b"to listener") }))
    };
    in_time("dialler", handshake).await.map(|(_, keys)| keys)
}

/// What one end of a connection encrypts with.
pub struct Keys {
    inbound: Cipher,
    outbound: Cipher,
}

impl Keys {
    pub fn attach<R: AsyncRead + Unpin, W: AsyncWrite + Unpin>(
        self,
        reader: R,
        writer: W,
    ) -> (Receiver<R>, Sender<W>) {
        (Receiver::new(reader, self.inbound), Sender::new(writer, self.outbound))
    }
}

/// The listening end. Nothing is read beyond the proof, so the connection may yet move to another thread.
pub async fn authenticate(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    secret: &Secret,
) -> Result<(Purpose, Keys), Error> {
    let handshake = async {
        let theirs = read_greeting(&mut stream).await?;
        let ours = greeting(0)?;
        stream.write_all(&ours).await?;
        check_version(&theirs)?;
        let session = HandshakeSecret::new(secret, &theirs, &ours);
        session.verify(b"dialler", &mut stream).await?;
        let number = u16::from_be_bytes([theirs[10], theirs[11]]);
        let purpose = Purpose::from_repr(number).ok_or(Error::Purpose(number))?;
        stream.write_all(&session.sign(b"listener").finalize().into_bytes()).await?;
        Ok((purpose, Keys { inbound: session.key(b"to listener"), outbound: session.key(b"to dialler") }))
    };
    in_time("listener", handshake).await
}

async fn in_time(
    side: &str,
    handshake: impl Future<Output = Result<(Purpose, Keys), Error>>,
) -> Result<(Purpose, Keys), Error> {
    let ended = tokio::time::timeout(HANDSHAKE_TIME, handshake).await;
    ended
        .unwrap_or_else(|elapsed| Err(Error::Io(elapsed.into())))
        .inspect(|(purpose, _)| tracing::debug!(side, ?purpose, "handshake done"))
        .inspect_err(|error| tracing::debug!(side, %error, "handshake failed"))
}

/// One run's secret, which tells nothing of the lasting one that it comes from.
pub fn derive(lasting: &Secret, run_id: &str) -> std::io::Result<Secret> {
    let signed = signer(lasting.expose().as_bytes()).chain_update(b"run ").chain_update(run_id);
    Secret::new(&hex::encode(signed.finalize().into_bytes()))
}

fn greeting(purpose: u16) -> Result<Greeting, Error> {
    let mut greeting: Greeting = [0; _];
    greeting[..8].copy_from_slice(MAGIC);
    greeting[8..10].copy_from_slice(&VERSION.to_be_bytes());
    greeting[10..12].copy_from_slice(&purpose.to_be_bytes());
    getrandom::fill(&mut greeting[12..]).map_err(std::io::Error::other)?;
    Ok(greeting)
}

async fn read_greeting(reader: &mut (impl AsyncRead + Unpin)) -> Result<Greeting, Error> {
    let mut greeting: Greeting = [0; _];
    reader.read_exact(&mut greeting).await?;
    if greeting.starts_with(MAGIC) { Ok(greeting) } else { Err(Error::Stranger) }
}

fn check_version(greeting: &Greeting) -> Result<(), Error> {
    match u16::from_be_bytes([greeting[8], greeting[9]]) {
        VERSION => Ok(()),
        other => Err(Error::Version(other)),
    }
}

/// The secret, bound to one connection's two greetings.
struct HandshakeSecret(Signer);

impl HandshakeSecret {
    fn new(secret: &Secret, dialler: &Greeting, listener: &Greeting) -> Self {
        Self(signer(secret.expose().as_bytes()).chain_update(dialler).chain_update(listener))
    }

    fn sign(&self, label: &[u8]) -> Signer {
        self.0.clone().chain_update(label)
    }

    fn key(&self, label: &[u8]) -> Cipher {
        Cipher::new(self.sign(label))
    }

    async fn verify(&self, label: &[u8], reader: &mut (impl AsyncRead + Unpin)) -> Result<(), Error> {
        let mut proof = [0; PROOF_BYTES];
        reader.read_exact(&mut proof).await?;
        self.sign(label).verify_slice(&proof).map_err(|_| Error::WrongSecret)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{duplex, join, split};

    use super::*;
    use crate::Link;

    #[tokio::test]
    async fn peers_with_one_secret_talk_both_ways() {
        let secret = Secret::generate().unwrap();
        let (a, b) = duplex(1 << 16);
        let (dialled, accepted) = tokio::join!(
            Link::connect(a, &secret, Purpose::Control),
            Link::accept(b, &secret, Purpose::Control)
        );
        let (mut dialler, mut listener) = (dialled.unwrap(), accepted.unwrap());
        dialler.sender.send(&"ping").await.unwrap();
        assert_eq!(listener.receiver.receive::<String>().await.unwrap(), "ping");
        listener.sender.send(&7).await.unwrap();
        assert_eq!(dialler.receiver.receive::<u8>().await.unwrap(), 7);
    }

    #[tokio::test]
    async fn each_connection_and_direction_has_a_key_of_its_own() {
        let (secret, mut seen) = (Secret::generate().unwrap(), std::collections::HashSet::new());
        for _ in 0..2 {
            let (a, b) = duplex(1 << 16);
            let (_, authenticated) =
                tokio::join!(connect(a, &secret, Purpose::Control), authenticate(b, &secret));
            let Keys { inbound, outbound } = authenticated.unwrap().1;
            for mut cipher in [inbound, outbound] {
                let mut message = b"the same".to_vec();
                cipher.seal(&mut message, 0);
                assert!(seen.insert(message));
            }
        }
    }

    #[tokio::test]
    async fn both_ends_refuse_another_secret() {
        let (ours, theirs) = (Secret::generate().unwrap(), Secret::generate().unwrap());
        let (a, b) = duplex(1 << 16);
        let (dialled, accepted) = tokio::join!(connect(a, &ours, Purpose::Control), authenticate(b, &theirs));
        assert!(matches!(dialled, Err(Error::WrongSecret)));
        assert!(matches!(accepted, Err(Error::WrongSecret)));
    }

    #[tokio::test]
    async fn a_listener_that_echoes_the_proof_is_refused() {
        let (a, b) = duplex(1 << 16);
        let mut b = split(b);
        let mirror = tokio::spawn(async move { tokio::io::copy(&mut b.0, &mut b.1).await });
        let dialled = connect(a, &Secret::generate().unwrap(), Purpose::Control).await;
        assert!(matches!(dialled, Err(Error::WrongSecret)));
        mirror.abort();
    }

    #[tokio::test]
    async fn strangers_and_other_versions_are_named() {
        let secret = Secret::generate().unwrap();
        let http = [b'G'; 100];
        assert!(matches!(authenticate(join(&http[..], Vec::new()), &secret).await, Err(Error::Stranger)));
        let mut newer = greeting(1).unwrap();
        newer[9] += 1;
        assert!(matches!(authenticate(join(&newer[..], Vec::new()), &secret).await, Err(Error::Version(3))));
    }
}
