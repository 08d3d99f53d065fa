//! Addresses as nng writes them, and connections to them.

use std::io;
use std::path::PathBuf;
use std::str::FromStr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

pub(super) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}
pub(super) type Stream = Box<dyn Duplex>;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum SocketAddress {
    Tcp(String, u16),
    Ipc(PathBuf),
}

impl FromStr for SocketAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tcp = |rest: &str| {
            let (host, port) = rest.rsplit_once(':')?;
            Some(Self::Tcp(host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?))
        };
        match text.split_once("://") {
            Some(("tcp", rest)) => tcp(rest),
            Some(("ipc", path)) => Some(Self::Ipc(path.into())),
            _ => None,
        }
        .ok_or_else(|| format!("`{text}` is not an address; write tcp://HOST:PORT or ipc://PATH"))
    }
}

impl SocketAddress {
    pub async fn connect(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(host, port) => promptly(TcpStream::connect((host.as_str(), *port)).await?),
            Self::Ipc(path) => Ok(Box::new(UnixStream::connect(path).await?)),
        }
    }
}

pub(super) enum Listener {
    Tcp(TcpListener),
    Ipc(UnixListener),
}

impl Listener {
    pub async fn accept(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(listener) => promptly(listener.accept().await?.0),
            Self::Ipc(listener) => Ok(Box::new(listener.accept().await?.0)),
        }
    }
}

fn promptly(stream: TcpStream) -> io::Result<Stream> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}
