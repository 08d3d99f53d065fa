use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::str::FromStr;

use runyard_client::sessions::{Answer, Connector, Frame, Target};
use runyard_core::Invalid;
use runyard_host::ports;
use runyard_remote::{Call, Listener, Output, Stdin};

use crate::cli::remote::{Attention, Located};
use crate::cli::session::WorkerArgs;
use crate::cli::{Context, print};
use crate::{Error, Result};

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

    /// For a client on another machine: join stdin and stdout to the port
    #[arg(long, hide = true)]
    stdio: bool,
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
    if let Some(located) = Located::find(context, &args.worker.name)? {
        return forward_through(args, &located, context);
    }
    let (rank, port) = (args.worker.rank, args.ports.remote);
    if args.stdio {
        let connector = context.client()?.find(&args.worker.name)?.connector()?;
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        return serve(&connector, rank, port, io::stdin(), stdout, None).map(|()| 0);
    }
    args.worker.with_session(context, &Target::Nothing, |mut run, connector, session| {
        let serve = move |stream: TcpStream| {
            serve(&connector, rank, port, stream.try_clone()?, stream.try_clone()?, Some(stream))
        };
        listen(args, run.id(), &session.node, run.is_local(), serve)?;
        drop(session);
        let state = run.wait()?.state;
        print::note(&format!("{} is {state}", run.id()));
        Ok(0)
    })
}

/// Each connection is a command of its own on the login node.
fn forward_through(args: &Args, Located { remote, name, .. }: &Located<'_>, context: &Context) -> Result<u8> {
    let rank = format!("--rank={}", args.worker.rank);
    let status: serde_json::Value = remote.ask_json(&["status", "--json", "--", name])?;
    let id = status["id"].as_str().unwrap_or_default();
    let node = remote.ask(remote.call(["exec", id, &rank, "uname", "-n"]))?;
    let (words, host) = (
        ["forward", id, &args.ports.remote.to_string(), &rank, "--stdio"].map(String::from),
        remote.host.clone(),
    );
    let reporter = context.terminal.clone();
    listen(args, id, String::from_utf8_lossy(&node).trim(), false, move |stream| {
        let call = Call { stdin: Stdin::Stream(Box::new(stream.try_clone()?)), ..Call::new(&words) };
        let mut peer = Peer(stream);
        let ended = call.start(&host, reporter.clone()).wait(&mut peer);
        let _ = peer.0.shutdown(Shutdown::Both);
        ended.map(drop)
    })?;
    remote.attend(remote.call(["wait", id]), Attention::default()).map(|_| 0)
}

struct Peer(TcpStream);

impl Listener for Peer {
    fn output(&mut self, stream: Output, bytes: &[u8]) -> io::Result<()> {
        match stream {
            Output::Stdout => self.0.write_all(bytes).map_err(|_| io::ErrorKind::BrokenPipe.into()),
            Output::Stderr => io::stderr().write_all(bytes),
        }
    }
}

/// Prints the address, and gives `serve` each of this user's connections, on a thread of its own.
fn listen(
    args: &Args,
    id: &str,
    node: &str,
    is_here: bool,
    serve: impl Fn(TcpStream) -> Result<()> + Clone + Send + 'static,
) -> Result<()> {
    let Ports { local, remote } = args.ports;
    // A listener on the port itself would lead to itself, and keep the worker's server from starting.
    let local = if local == remote && is_here { 0 } else { local };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).map_err(|error| {
        Invalid::new(format!("cannot listen on port {local} here: {error}"))
            .help(format!("`runyard forward {id} 0:{remote}` takes a free one"))
    })?;
    let address = listener.local_addr()?;
    if args.json {
        print::json(&serde_json::json!({"address": address, "port": address.port(), "node": node}))?;
    } else {
        print::out(&format!("http://{address} leads to port {remote} of {}", print::plain(node)))?;
    }
    let admit = move |stream: TcpStream| {
        // Every user of a login node can connect to loopback.
        let owner = ports::owner_of(stream.peer_addr()?, address);
        if !owner.is_some_and(|user| [nix::unistd::geteuid().as_raw(), 0].contains(&user)) {
            return Err(Error::backend("turned away a connection that is not known to be yours"));
        }
        stream.set_nodelay(true)?;
        serve(stream)
    };
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let admit = admit.clone();
            std::thread::spawn(move || admit(stream).inspect_err(|error| print::note(&error.to_string())));
        }
    });
    Ok(())
}

/// With the `socket` that `from` and `to` are, its client may go on sending after the server's last word.
fn serve(
    connector: &Connector,
    rank: u32,
    port: u16,
    from: impl Read + Send + 'static,
    mut to: impl Write,
    socket: Option<TcpStream>,
) -> Result<()> {
    let mut session = match connector.open(rank, &Target::Port(port))? {
        Answer::Open(session) => session,
        Answer::Refused(_, reason) => return Err(Error::backend(reason)),
        Answer::NotStarted => return Err(Error::backend(format!("rank {rank} has no node at the moment"))),
    };
    let input = session.input.clone();
    let sending =
        std::thread::spawn(move || input.send_all(from).inspect_err(|_| _ = input.send(Frame::End)));
    let has_ended = loop {
        match session.receive() {
            Some(Frame::Data(data)) if to.write_all(&data).is_ok() => {}
            last => break matches!(last, Some(Frame::End)),
        }
    };
    if let Some(socket) = socket
        && socket.shutdown(if has_ended { Shutdown::Write } else { Shutdown::Both }).is_ok()
        && has_ended
    {
        let _ = sending.join();
        session.close();
    }
    Ok(())
}
