use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::str::FromStr;

use runyard_client::sessions::{Answer, Connector, Frame, Target};
use runyard_core::Invalid;
use runyard_host::ports;

use crate::Result;
use crate::cli::session::WorkerArgs;
use crate::cli::{Context, print};

/// Open a port here that leads to a port of a worker's node, as for TensorBoard, until the run ends
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard forward last 0:6006 --rank 0")]
pub struct Args {
    #[command(flatten)]
    worker: WorkerArgs,

    /// The node's port. LOCAL is the one here, and 0 takes any free one [default: the same]
    #[arg(value_name = "[LOCAL:]PORT")]
    ports: Ports,

    /// Print the address as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
struct Ports {
    local: u16,
    remote: u16,
}

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        match (local.parse(), remote.parse()) {
            (Ok(local), Ok(remote @ 1..)) => Ok(Self { local, remote }),
            _ => Err("write a port from 1 to 65535, such as 6006 or 8080:6006"),
        }
    }
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let (Ports { local, remote }, rank) = (args.ports, args.worker.rank);
    args.worker.with_session(context, &Target::Nothing, |mut run, connector, session| {
        // A listener on the port itself would lead to itself, and keep the worker's server from starting.
        let local = if local == remote && run.is_local() { 0 } else { local };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).map_err(|error| {
            Invalid::new(format!("cannot listen on port {local} here: {error}"))
                .help(format!("`runyard forward {} 0:{remote}` takes a free one", run.id()))
        })?;
        let address = listener.local_addr()?;
        if args.json {
            print::json(
                &serde_json::json!({"address": address, "port": address.port(), "node": session.node}),
            )?;
        } else {
            print::out(&format!("http://{address} leads to port {remote} of {}", session.node))?;
        }
        drop(session);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let connector = connector.clone();
                std::thread::spawn(move || {
                    if let Err(error) = serve(stream, &connector, rank, remote) {
                        print::note(&error.to_string());
                    }
                });
            }
        });
        let state = run.wait()?.state;
        print::note(&format!("{} is {state}", run.id()));
        Ok(0)
    })
}

fn serve(mut stream: TcpStream, connector: &Connector, rank: u32, port: u16) -> Result<()> {
    // Every user of a login node can connect to loopback.
    if ports::owner_of(stream.peer_addr()?, stream.local_addr()?) != Some(nix::unistd::geteuid().as_raw()) {
        return Err(io::Error::other("turned away a connection that is not known to be yours").into());
    }
    let mut session = match connector.open(rank, &Target::Port(port))? {
        Answer::Open(session) => session,
        Answer::Refused(_, reason) => return Err(io::Error::other(reason).into()),
        Answer::NotStarted => {
            return Err(io::Error::other(format!("rank {rank} has no node at the moment")).into());
        }
    };
    stream.set_nodelay(true)?;
    let (input, reader) = (session.input.clone(), stream.try_clone()?);
    let sending =
        std::thread::spawn(move || input.send_all(reader).inspect_err(|_| _ = input.send(Frame::End)));
    let has_ended = loop {
        match session.receive() {
            Some(Frame::Data(data)) if stream.write_all(&data).is_ok() => {}
            last => break matches!(last, Some(Frame::End)),
        }
    };
    // A client may go on sending after the server's last word.
    let _ = stream.shutdown(if has_ended { Shutdown::Write } else { Shutdown::Both });
    let _ = sending.join();
    if has_ended {
        session.close();
    }
    Ok(())
}
