//! Listens on a port.

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

const BACKLOG: i32 = 4_096;

/// Needs no async runtime yet.
pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket
        .bind(&address.into())
        .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
