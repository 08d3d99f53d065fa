//! Both halves of a connection, whatever kind of stream carries it.

use std::io;

use runyard_core::secret::Secret;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, ToSocketAddrs};

use crate::{Error, HANDSHAKE_TIME, Keys, Purpose, Receiver, Sender};

type Reader = Box<dyn AsyncRead + Unpin + Send>;
type Writer = Box<dyn AsyncWrite + Unpin + Send>;

pub struct Link {
    pub receiver: Receiver<Reader>,
    pub sender: Sender<Writer>,
}

impl Link {
    pub async fn connect(
        mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        secret: &Secret,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        let keys = crate::connect(&mut stream, secret, purpose).await?;
        Ok(Self::authenticated(stream, keys))
    }

    /// For a listener that serves one purpose.
    pub async fn accept(
        mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        secret: &Secret,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        match crate::authenticate(&mut stream, secret).await? {
            (asked, keys) if asked == purpose => Ok(Self::authenticated(stream, keys)),
            (other, _) => Err(Error::Purpose(other as u16)),
        }
    }

    /// For a connection whose handshake is done.
    pub fn authenticated(stream: impl AsyncRead + AsyncWrite + Send + 'static, keys: Keys) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        let (receiver, sender) = keys.attach::<Reader, Writer>(Box::new(reader), Box::new(writer));
        Self { receiver, sender }
    }
}

/// A connection that sends small messages at once. A host that does not answer is given the time of a handshake.
pub async fn connect_tcp(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(HANDSHAKE_TIME, TcpStream::connect(address)).await??;
    stream.set_nodelay(true).map(|()| stream)
}
