use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;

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
        let _ = pass_on(io::stdin(), &outward);
        outward.shutdown(Shutdown::Both)
    });
    // Not through `Stdout`, which waits for the end of a line.
    pass_on(&agent, File::from(io::stdout().as_fd().try_clone_to_owned()?))?;
    Ok(0)
}

fn pass_on(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut block = vec![0; 1 << 18];
    while let count @ 1.. = from.read(&mut block)? {
        to.write_all(&block[..count])?;
    }
    Ok(())
}
