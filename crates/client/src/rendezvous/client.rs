//! A command that joins another's run: it starts this host's agent, and shows and passes on its output.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::mpsc as blocking;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runyard_backend::{Reporter, Result};
use runyard_core::cause::exit;
use runyard_core::event::EventKind;
use runyard_core::log_failure;
use runyard_core::secret::Secret;
use runyard_core::streams::Streams;
use runyard_core::transcript::Entry;
use runyard_core::{Invalid, Plan};
use runyard_host::Environment;
use runyard_proto::control::CommandOverride;
use runyard_wire::{HANDSHAKE_TIME, Link, Purpose};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Answer, JoinRequest, SILENCE, notice_silence};

const BLOCK_BYTES: usize = 64 << 10;
/// Blocks that may wait for the console, or for the host.
const BACKLOG: usize = 64;
/// Lets the console show a prompt.
const REST: Duration = Duration::from_millis(200);
/// How long after its agent has left the host has to say why.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection on which the secret has been proved.
pub(super) struct HostConnection {
    link: Link,
    host: IpAddr,
    runtime: Runtime,
}

pub struct Joiner {
    line: HostConnection,
    welcome: Result<Welcome, Ending>,
    address: Option<IpAddr>,
}

struct Welcome {
    run_id: String,
    node: u32,
    leader: SocketAddr,
    secret: Secret,
}

pub struct Ending {
    pub code: u8,
    /// What to tell the user.
    pub report: String,
}

enum Heard {
    Block(String),
    AgentLeft,
    Answer(Answer),
    HostLeft,
}

impl HostConnection {
    pub fn dial(targets: &[SocketAddr], secret: &Secret) -> Result<Self, runyard_wire::Error> {
        let runtime = super::runtime()?;
        let (link, host) = runtime.block_on(async {
            let stream =
                timeout(HANDSHAKE_TIME, TcpStream::connect(targets)).await.map_err(io::Error::from)??;
            notice_silence(&stream)?;
            let host = stream.peer_addr()?.ip();
            Link::connect(stream, secret, Purpose::Rendezvous).await.map(|link| (link, host))
        })?;
        Ok(Self { link, host, runtime })
    }

    /// Waits for a node. None if the host goes away first.
    pub fn greet(
        mut self,
        hello: &JoinRequest,
        secret: &Secret,
        address: Option<IpAddr>,
        reporter: &dyn Reporter,
    ) -> Result<Option<Joiner>> {
        log_failure!(self.runtime.block_on(self.link.sender.send(hello)), "cannot greet the host");
        let welcome = loop {
            match self.runtime.block_on(self.link.receiver.receive()) {
                Ok(Answer::Welcome { run_id, node, leader_port }) => {
                    let secret = runyard_wire::derive(secret, &run_id)?;
                    break Ok(Welcome { run_id, node, leader: (self.host, leader_port).into(), secret });
                }
                Ok(Answer::Ended { code, report }) => break Err(Ending { code, report }),
                Ok(Answer::Refused { message, help }) => return Err(Invalid::new(message).help(help).into()),
                Ok(Answer::Wait(reason)) => {
                    reporter.note(&format!("{reason}, so this host waits for a node to leave"))
                }
                Ok(Answer::Event(_)) => {}
                Err(_) => return Ok(None),
            }
        };
        Ok(Some(Joiner { line: self, welcome, address }))
    }
}

impl Joiner {
    /// None if the run ended while this host waited for a node.
    pub fn place(&self) -> Option<(&str, u32)> {
        self.welcome.as_ref().ok().map(|welcome| (&*welcome.run_id, welcome.node))
    }

    /// Runs this host's own plan as its node of the run. `on_start` gets the id of the agent's process.
    pub fn work(
        self,
        binary: &Path,
        environment: &Environment,
        plan: &Plan,
        on_start: impl FnOnce(u32),
        to: &mut dyn Streams,
    ) -> Result<Ending> {
        let Self { line, welcome, address } = self;
        let welcome = match welcome {
            Ok(welcome) => welcome,
            Err(ending) => return Ok(ending),
        };
        let role = &plan.roles[0];
        let own = CommandOverride {
            command: role.command.clone(),
            work_dir: plan.placement.work_dir.clone(),
            procs: role.procs,
        };
        let files = [
            unnamed(environment, welcome.secret.expose().as_bytes())?,
            unnamed(environment, &serde_json::to_vec(&own).map_err(io::Error::from)?)?,
        ];
        let [secret, own] =
            files.each_ref().map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        let mut command = environment.command(binary);
        let (leader, node) = (welcome.leader.to_string(), welcome.node.to_string());
        let tag = format!("{}.{}", welcome.run_id, std::process::id());
        command.args(["agent", "--tethered", "--join", &leader, "--node", &node]);
        command.args(["--secret-file", &secret, "--command-override", &own, "--tag", &tag]);
        command
            .args(address.map(|address| format!("--address={address}")))
            .args(plan.may_lose_a_node().then_some("--may-leave"));
        // Ctrl-C then reaches this process alone, which passes it on once.
        let mut agent = command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        on_start(agent.id());

        let (hear, heard) = blocking::sync_channel(BACKLOG);
        let (pass_on, blocks) = mpsc::channel(BACKLOG);
        read_transcript(&mut agent, hear.clone(), pass_on.clone());
        let carrier = std::thread::spawn(move || line.carry(blocks, hear));
        let (mut status, mut ending, mut has_host) = (None, None, true);
        while status.is_none() || (ending.is_none() && has_host && status != Some(exit::REQUEUED)) {
            match heard.recv_timeout(if status.is_some() { DRAIN_TIMEOUT } else { REST }) {
                Ok(Heard::Block(block)) => show_output(&block, to)?,
                Ok(Heard::AgentLeft) => {
                    status = Some(agent.wait()?.code().map_or(exit::BROKEN, |code| code as u8))
                }
                Ok(Heard::Answer(Answer::Event(event))) => to.event(&event)?,
                Ok(Heard::Answer(Answer::Ended { code, report })) => {
                    ending = Some(Ending { code, report });
                    // An agent that had not yet reached the leader would go on looking for it.
                    status.is_none().then(|| kill(Pid::from_raw(agent.id() as i32), Signal::SIGINT));
                }
                Ok(Heard::HostLeft) if ending.is_none() => {
                    has_host = false;
                    let lost = "the link to the command at the endpoint is lost, so the record gets no more of this host's output";
                    to.event(&EventKind::warning(lost).now())?;
                }
                Err(_) if status.is_some() => break,
                _ => {}
            }
            to.flush()?;
        }
        drop((pass_on, heard));
        let _ = carrier.join();
        let (code, run) = (status.unwrap_or(exit::BROKEN), welcome.run_id);
        let (code, report) = match code {
            exit::REQUEUED => (exit::CANCELLED, format!("this host has left {run}, which goes on")),
            _ if has_host => (code, format!("this host's agent has left {run} with status {code}")),
            _ => (code, format!("the command that held {run}, on {}, has gone", welcome.leader.ip())),
        };
        Ok(ending.unwrap_or(Ending { code, report }))
    }
}

impl HostConnection {
    /// Returns once the host has all the blocks, or has gone.
    fn carry(self, mut blocks: mpsc::Receiver<String>, hear: blocking::SyncSender<Heard>) {
        let Link { mut receiver, mut sender } = self.link;
        let (answered, answers) = blocking::channel();
        // The console may be stuck, and the host must get its blocks all the same.
        std::thread::spawn(move || {
            answers.into_iter().chain([Heard::HostLeft]).try_for_each(|answer| hear.send(answer))
        });
        let reading = self.runtime.spawn(async move {
            while let Ok(answer) = receiver.receive().await {
                let _ = answered.send(Heard::Answer(answer));
            }
        });
        self.runtime.block_on(async {
            while let Some(block) = blocks.recv().await {
                if !matches!(timeout(SILENCE, sender.send_packed(&block)).await, Ok(Ok(()))) {
                    return;
                }
            }
            // Closing with an answer unread would reset the connection, and lose the last blocks.
            if sender.close().await.is_ok() {
                let _ = timeout(DRAIN_TIMEOUT, reading).await;
            }
        });
    }
}

/// In whole lines.
fn read_transcript(agent: &mut Child, hear: blocking::SyncSender<Heard>, pass_on: mpsc::Sender<String>) {
    let stdout = agent.stdout.take();
    std::thread::spawn(move || {
        let mut reader = io::BufReader::with_capacity(BLOCK_BYTES, stdout?);
        let mut block = String::new();
        while let Ok(1..) = io::BufRead::read_line(&mut reader, &mut block) {
            if !reader.buffer().contains(&b'\n') {
                let _ = pass_on.blocking_send(block.clone());
                hear.send(Heard::Block(std::mem::take(&mut block))).ok()?;
            }
        }
        hear.send(Heard::AgentLeft).ok()
    });
}

/// A file that goes with this process, however that ends.
fn unnamed(environment: &Environment, bytes: &[u8]) -> io::Result<std::fs::File> {
    let mut file = tempfile::tempfile_in(environment.temp_dir())?;
    file.write_all(bytes).map(|()| file)
}

/// The agent's own events come back from the host, among the run's.
fn show_output(block: &str, to: &mut dyn Streams) -> io::Result<()> {
    block.split_terminator('\n').try_for_each(|line| match Entry::parse(line.as_bytes()) {
        Some(Entry::Output { origin, bytes, .. }) => to.output(origin, &bytes),
        _ => Ok(()),
    })
}
