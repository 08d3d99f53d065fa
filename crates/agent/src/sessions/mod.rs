//! Serves `runyard exec`, `attach` and `forward`. All of it runs on the main thread, which must start any child.

mod command;
mod stdin;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use runyard_core::cause::exit;
use runyard_core::job::Env;
use runyard_core::secret::Secret;
use runyard_proto::control::Join;
use runyard_wire::sessions::{self, Frame, Incoming, Outgoing, Request, Target};
use runyard_wire::{Link, Purpose, connect_tcp};
use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;

use crate::sender::QueueSender;
use crate::worker::spawn::Surroundings;

/// Asks the gang which agent has a rank.
pub(crate) type Question = (u32, oneshot::Sender<Option<Join>>);

#[derive(Clone)]
pub(crate) struct SessionWorker {
    pub surroundings: Arc<Surroundings>,
    pub variables: Env,
    /// None before it has started, and after it has ended.
    pub pid: Option<i32>,
    /// This exists while it is at a debugger's prompt.
    pub prompt: Option<std::path::PathBuf>,
}

#[derive(Default)]
pub(crate) struct Known {
    /// The latest of each rank.
    pub workers: HashMap<u32, SessionWorker>,
    /// By process, which is also the session of all that it starts. An entry outlasts it for their sake.
    pub commands: HashMap<i32, Option<oneshot::Sender<ExitStatus>>>,
}

pub(crate) struct Sessions {
    known: Mutex<Known>,
    agent: u64,
    name: String,
    secret: Secret,
    questions: QueueSender<Question>,
}

/// The status for the client to exit with, and why.
type Refusal = (u8, String);

impl Sessions {
    pub fn new(agent: u64, name: String, secret: Secret, questions: QueueSender<Question>) -> Arc<Self> {
        Arc::new(Self { known: Mutex::default(), agent, name, secret, questions })
    }

    pub fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn serve(&self, mut link: Link) -> Result<(), runyard_wire::Error> {
        let request: Request = link.receiver.receive().await?;
        tracing::debug!(rank = request.rank, request.is_relayed, "a client asks for a session");
        // A client may be suspended for any time.
        let (outgoing, incoming) = sessions::carry(link, Duration::MAX);
        if let Err((status, reason)) = self.route(request, &outgoing, incoming).await {
            let _ = outgoing.send(Frame::Refused(status, reason)).await;
        }
        Ok(())
    }

    async fn route(&self, request: Request, outgoing: &Outgoing, incoming: Incoming) -> Result<(), Refusal> {
        let mut is_here = request.is_relayed;
        if !is_here {
            let (answer, answered) = oneshot::channel();
            self.questions.send((request.rank, answer));
            match answered.await.ok().flatten() {
                Some(join) if join.node.agent != self.agent => {
                    return self.relay(&join, request, outgoing, incoming).await;
                }
                found => is_here = found.is_some(),
            }
        }
        let Some(worker) = self.known().workers.get(&request.rank).filter(|_| is_here).cloned() else {
            let _ = outgoing.send(Frame::NotStarted).await;
            return Ok(());
        };
        let opened = Frame::Opened(self.name.clone());
        match request.target {
            Target::Command { words, terminal } => {
                let command = command::start(self, &worker, &words, terminal)?;
                let _ = outgoing.send(opened).await;
                command.serve(outgoing, incoming).await;
            }
            Target::Port(port) => {
                let stream = self.connect(port).await?;
                let _ = outgoing.send(opened).await;
                serve_port(stream, outgoing, incoming).await;
            }
            Target::Stdin => {
                let pipe = stdin::open(request.rank, &worker)?;
                let _ = outgoing.send(opened).await;
                stdin::serve(pipe, &worker, outgoing, incoming).await;
            }
            Target::Nothing => _ = outgoing.send(opened).await,
        }
        Ok(())
    }

    async fn relay(
        &self,
        to: &Join,
        request: Request,
        outgoing: &Outgoing,
        mut incoming: Incoming,
    ) -> Result<(), Refusal> {
        let name = &to.node.name;
        if to.node.port == 0 {
            let reason = format!("{name} has joined by a command of its own, and takes no connections");
            return Err((exit::BAD_INPUT, reason));
        }
        let dial = async {
            let stream = connect_tcp((to.address, to.node.port)).await?;
            let mut link = Link::connect(stream, &self.secret, Purpose::Session).await?;
            link.sender.send(&Request { is_relayed: true, ..request }).await.map(|()| link)
        };
        let link = dial
            .await
            .map_err(|error| (exit::BROKEN, format!("{} cannot reach {name}: {error}", self.name)))?;
        let (onward, mut answers) = sessions::carry(link, sessions::PING * 4);
        let out = async move {
            while let Some(frame) = incoming.recv().await
                && onward.send(frame).await.is_ok()
            {}
            drop(onward);
            std::future::pending::<()>().await;
        };
        let back = async {
            while let Some(frame) = answers.recv().await
                && outgoing.send(frame).await.is_ok()
            {}
        };
        tokio::select! { () = out => {}, () = back => {}, () = outgoing.closed() => {} }
        Ok(())
    }

    /// Servers listen on loopback, on every address, or on that of the host's name.
    async fn connect(&self, port: u16) -> Result<tokio::net::TcpStream, Refusal> {
        let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let own = if_addrs::get_if_addrs().into_iter().flatten().map(|interface| interface.ip());
        let addresses = Vec::from_iter(loopback.into_iter().chain(own).map(|ip| SocketAddr::new(ip, port)));
        let refusal = |_| (exit::BROKEN, format!("nothing listens on port {port} of {}", self.name));
        connect_tcp(&addresses[..]).await.map_err(refusal)
    }
}

async fn serve_port(stream: tokio::net::TcpStream, outgoing: &Outgoing, mut incoming: Incoming) {
    let (reader, mut writer) = stream.into_split();
    let out = async {
        sessions::send_all(reader, outgoing, Frame::Data).await;
        let _ = outgoing.send(Frame::End).await;
        std::future::pending::<()>().await;
    };
    let inward = async {
        while let Some(frame) = incoming.recv().await {
            // What the server has said before it closed must still go out.
            let _ = match frame {
                Frame::Data(data) => writer.write_all(&data).await,
                _ => writer.shutdown().await,
            };
        }
    };
    tokio::select! { () = out => {}, () = inward => {}, () = outgoing.closed() => {} }
}
