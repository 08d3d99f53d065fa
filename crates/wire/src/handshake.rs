//! Each end sends a greeting of fixed size with a nonce, then signs both greetings with the secret.
//!
//! Each direction's key comes from the secret and both greetings, so no two connections share one.

use hmac::Mac;
use runyard_core::secret::Secret;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Error;
use crate::cipher::{Cipher, Signer, signer};
use crate::frames::{Receiver, Sender};

pub const VERSION: u16 = 2;
const PROOF_BYTES: usize = 32;
const MAGIC: &[u8; 8] = b"runyard\0";
/// Magic, version, purpose and a nonce.
type Greeting = [u8; 8 + 2 + 2 + 32];

/// What a connection is for. Each purpose has its own connection, so that bulk data never delays a heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
    /// From the command on one host to the command that holds the run's record.
    Rendezvous = 16,
}

/// The dialling end. It proves itself first, so a stranger who connects to an agent learns nothing signed.
pub async fn connect<R, W>(
    reader: R,
    writer: W,
    secret: &Secret,
    purpose: Purpose,
) -> Result<(Receiver<R>, Sender<W>), Error>
where
    R: AsyncRead + Unpin,
    W: AsyncWrite + Unpin,
{
    let mut log = HandshakeLog::new("dialler");
    let connected = as_dialler(reader, writer, secret, purpose).await;
    log.finish(connected.as_ref().map(|_| purpose));
    connected
}

async fn as_dialler<R, W>(
    mut reader: R,
    mut writer: W,
    secret: &Secret,
    purpose: Purpose,
) -> Result<(Receiver<R>, Sender<W>), Error>
where
    R: AsyncRead + Unpin,
    W: AsyncWrite + Unpin,
{
    let ours = greeting(purpose as u16)?;
    writer.write_all(&ours).await?;
    let theirs = read_greeting(&mut reader).await?;
    check_version(&theirs)?;
    let session = Session::new(secret, &ours, &theirs);
    writer.write_all(&session.sign(b"dialler").finalize().into_bytes()).await?;
    match session.verify(b"listener", &mut reader).await {
        // The listener hangs up on a wrong proof.
        Err(Error::Io(error)) if error.kind() == std::io::ErrorKind::UnexpectedEof => Err(Error::WrongSecret),
        verified => verified,
    }?;
    Ok((Receiver::new(reader, session.key(b"to dialler")), Sender::new(writer, session.key(b"to listener"))))
}

/// The listening end.
pub async fn accept<R, W>(
    mut reader: R,
    mut writer: W,
    secret: &Secret,
) -> Result<(Purpose, Receiver<R>, Sender<W>), Error>
where
    R: AsyncRead + Unpin,
    W: AsyncWrite + Unpin,
{
    let (purpose, keys) = authenticate(&mut reader, &mut writer, secret).await?;
    let (receiver, sender) = keys.attach(reader, writer);
    Ok((purpose, receiver, sender))
}

/// What the listening end of a connection encrypts with.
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

/// Like [`accept`], for a connection that may yet move to another thread. Nothing is read beyond the proof.
pub async fn authenticate(
    reader: impl AsyncRead + Unpin,
    writer: impl AsyncWrite + Unpin,
    secret: &Secret,
) -> Result<(Purpose, Keys), Error> {
    let mut log = HandshakeLog::new("listener");
    let authenticated = as_listener(reader, writer, secret).await;
    log.finish(authenticated.as_ref().map(|(purpose, _)| *purpose));
    authenticated
}

async fn as_listener(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    secret: &Secret,
) -> Result<(Purpose, Keys), Error> {
    let theirs = read_greeting(&mut reader).await?;
    let ours = greeting(0)?;
    writer.write_all(&ours).await?;
    check_version(&theirs)?;
    let session = Session::new(secret, &theirs, &ours);
    session.verify(b"dialler", &mut reader).await?;
    let purpose = match u16::from_be_bytes([theirs[10], theirs[11]]) {
        1 => Purpose::Control,
        2 => Purpose::Bootstrap,
        3 => Purpose::Tasks,
        4 => Purpose::Calls,
        5 => Purpose::Values,
        6 => Purpose::Bus,
        16 => Purpose::Rendezvous,
        other => return Err(Error::Purpose(other)),
    };
    writer.write_all(&session.sign(b"listener").finalize().into_bytes()).await?;
    Ok((purpose, Keys { inbound: session.key(b"to listener"), outbound: session.key(b"to dialler") }))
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

/// Logs how a handshake ends, also when its caller stops waiting for it.
struct HandshakeLog {
    side: &'static str,
    is_finished: bool,
}

impl HandshakeLog {
    fn new(side: &'static str) -> Self {
        Self { side, is_finished: false }
    }

    fn finish(&mut self, outcome: Result<Purpose, &Error>) {
        self.is_finished = true;
        match outcome {
            Ok(purpose) => tracing::debug!(side = self.side, ?purpose, "handshake done"),
            Err(error) => tracing::debug!(side = self.side, %error, "handshake failed"),
        }
    }
}

impl Drop for HandshakeLog {
    fn drop(&mut self) {
        if !self.is_finished {
            tracing::debug!(side = self.side, "handshake given up before the peer answered");
        }
    }
}

/// The secret, bound to one connection's two greetings.
struct Session(Signer);

impl Session {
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
    use tokio::io::{DuplexStream, ReadHalf, WriteHalf, duplex, split};

    use super::*;

    type Halves = (ReadHalf<DuplexStream>, WriteHalf<DuplexStream>);

    fn ends() -> (Halves, Halves) {
        let (a, b) = duplex(1 << 16);
        (split(a), split(b))
    }

    #[tokio::test]
    async fn peers_with_one_secret_talk_both_ways() {
        let secret = Secret::generate().unwrap();
        let (a, b) = ends();
        let (dialled, accepted) =
            tokio::join!(connect(a.0, a.1, &secret, Purpose::Control), accept(b.0, b.1, &secret));
        let ((mut from_listener, mut to_listener), (purpose, mut from_dialler, mut to_dialler)) =
            (dialled.unwrap(), accepted.unwrap());
        assert_eq!(purpose, Purpose::Control);
        to_listener.send(&"ping").await.unwrap();
        assert_eq!(from_dialler.receive::<String>().await.unwrap(), "ping");
        to_dialler.send(&7).await.unwrap();
        assert_eq!(from_listener.receive::<u8>().await.unwrap(), 7);
    }

    #[tokio::test]
    async fn each_connection_and_direction_has_a_key_of_its_own() {
        let (secret, mut seen) = (Secret::generate().unwrap(), std::collections::HashSet::new());
        for _ in 0..2 {
            let (a, b) = ends();
            let (_, authenticated) =
                tokio::join!(connect(a.0, a.1, &secret, Purpose::Control), authenticate(b.0, b.1, &secret));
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
        let (a, b) = ends();
        let (dialled, accepted) =
            tokio::join!(connect(a.0, a.1, &ours, Purpose::Control), accept(b.0, b.1, &theirs));
        assert!(matches!(dialled, Err(Error::WrongSecret)));
        assert!(matches!(accepted, Err(Error::WrongSecret)));
    }

    #[tokio::test]
    async fn a_listener_that_echoes_the_proof_is_refused() {
        let (a, mut b) = ends();
        let mirror = tokio::spawn(async move { tokio::io::copy(&mut b.0, &mut b.1).await });
        let dialled = connect(a.0, a.1, &Secret::generate().unwrap(), Purpose::Control).await;
        assert!(matches!(dialled, Err(Error::WrongSecret)));
        mirror.abort();
    }

    #[tokio::test]
    async fn strangers_and_other_versions_are_named() {
        let secret = Secret::generate().unwrap();
        let http = [b'G'; 100];
        assert!(matches!(accept(&http[..], Vec::new(), &secret).await, Err(Error::Stranger)));
        let mut newer = greeting(1).unwrap();
        newer[9] += 1;
        assert!(matches!(accept(&newer[..], Vec::new(), &secret).await, Err(Error::Version(3))));
    }
}
