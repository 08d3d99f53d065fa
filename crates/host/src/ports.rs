//! Picks a port for a role's first worker to listen on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use socket2::{Domain, Socket, Type};

/// Above most services, and below torchrun's defaults and Kubernetes' node ports.
const PREFERRED: RangeInclusive<u16> = 15_000..=29_399;
const ANY: RangeInclusive<u16> = 1_024..=u16::MAX;
const TRIES: usize = 1_000;

/// A port that no other run on this machine picks while this lives, though nothing listens on it yet.
#[derive(Debug)]
pub struct Reservation {
    pub port: u16,
    claim: UnixDatagram,
}

impl Reservation {
    /// Holds the port for the rest of this process's life, whatever program it becomes.
    pub fn keep_across_exec(self) -> io::Result<u16> {
        fcntl(&self.claim, FcntlArg::F_SETFD(FdFlag::empty()))?;
        std::mem::forget(self.claim);
        Ok(self.port)
    }
}

pub fn reserve() -> Result<Reservation, String> {
    // The kernel hands ephemeral ports to outgoing connections at any moment.
    let ephemeral = ephemeral_range().unwrap_or(32_768..=60_999);
    let draws = |range: RangeInclusive<u16>| (0..TRIES).map(move |_| fastrand::u16(range.clone()));
    let outside = draws(PREFERRED).chain(draws(ANY)).filter(|port| !ephemeral.contains(port));
    outside
        .chain(draws(PREFERRED))
        .find_map(claim)
        .ok_or_else(|| "there is no free port for the workers to meet at".to_owned())
}

fn claim(port: u16) -> Option<Reservation> {
    // An abstract socket belongs to the same namespace as the port, and goes with its process.
    let name = net::SocketAddr::from_abstract_name(format!("runyard-port-{port}")).ok()?;
    let claim = UnixDatagram::bind_addr(&name).ok()?;
    (!is_taken(port, false)).then_some(Reservation { port, claim })
}

/// Whether another program holds the port. Closed connections that linger do not count.
pub fn is_held(port: u16) -> bool {
    is_taken(port, true)
}

/// The user whose socket on this machine is at `peer`, and connected to `here`.
pub fn owner_of(peer: SocketAddr, here: SocketAddr) -> Option<u32> {
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let mut sockets = [procfs::net::tcp, procfs::net::tcp6].into_iter().flat_map(|read| read()).flatten();
    // The kernel lists a socket that has been closed as root's.
    let is_it = |it: &procfs::net::TcpNetEntry| {
        it.inode != 0 && plain(it.local_address) == plain(peer) && plain(it.remote_address) == plain(here)
    };
    sockets.find(is_it).map(|socket| socket.uid)
}

fn is_taken(port: u16, reuse: bool) -> bool {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(reuse)?;
        socket.bind(&address.into())
    };
    [(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()]
        .into_iter()
        .any(|address| bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))
}

fn ephemeral_range() -> Option<RangeInclusive<u16>> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut bounds = text.split_whitespace().flat_map(str::parse);
    Some(bounds.next()?..=bounds.next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_given_out_once_and_never_while_in_use() {
        let reservation = reserve().unwrap();
        let port = reservation.port;
        assert!(!ephemeral_range().unwrap().contains(&port));
        assert!(claim(port).is_none());

        let _listener = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        drop(reservation);
        assert!(claim(port).is_none() && is_held(port));
    }
}
