use std::fs::File;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;

use runyard_host::streams::copy_as_it_comes;

use crate::Result;

/// Join stdin and stdout to a port of a node. A backend's tunnel starts this
#[derive(clap::Args)]
pub struct Args {
    port: u16,

    /// The addresses to try
    #[arg(long = "host", default_value = "127.0.0.1")]
    hosts: Vec<IpAddr>,
}

pub fn run(args: &Args) -> Result<u8> {
    let agent = TcpStream::connect(
        &Vec::from_iter(args.hosts.iter().map(|host| SocketAddr::new(*host, args.port)))[..],
    )?;
    agent.set_nodelay(true)?;
    let outward = agent.try_clone()?;
    std::thread::spawn(move || {
        let _ = copy_as_it_comes(io::stdin(), &outward);
        outward.shutdown(Shutdown::Both)
    });
    // Not through `Stdout`, which waits for the end of a line.
    copy_as_it_comes(&agent, File::from(io::stdout().as_fd().try_clone_to_owned()?))?;
    Ok(0)
}
