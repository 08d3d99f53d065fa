//! Both halves of a connection, whatever kind of stream carries it.

use std::time::Duration;

use runyard_core::secret::Secret;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Error, Keys, Purpose, Receiver, Sender};

/// How long a peer has to prove the secret.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

type Reader = Box<dyn AsyncRead + Unpin + Send>;
type Writer = Box<dyn AsyncWrite + Unpin + Send>;

pub struct Link {
    pub receiver: Receiver<Reader>,
    pub sender: Sender<Writer>,
}

impl Link {
    pub async fn connect(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        secret: &Secret,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        let (reader, writer) = halves(stream);
        let connected =
            tokio::time::timeout(HANDSHAKE_TIME, crate::connect(reader, writer, secret, purpose)).await;
        let (receiver, sender) = connected.map_err(std::io::Error::from)??;
        Ok(Self { receiver, sender })
    }

    /// For a connection that [`crate::authenticate`] has let in.
    pub fn authenticated(stream: impl AsyncRead + AsyncWrite + Send + 'static, keys: Keys) -> Self {
        let (reader, writer) = halves(stream);
        let (receiver, sender) = keys.attach(reader, writer);
        Self { receiver, sender }
    }
}

fn halves(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> (Reader, Writer) {
    let (reader, writer) = tokio::io::split(stream);
    (Box::new(reader), Box::new(writer))
}
