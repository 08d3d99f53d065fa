//! The connections to runners.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use runyard_tasks::NodeId;
use runyard_tasks::protocol::ToRunner;
use runyard_wire::batches::frames;
use runyard_wire::{Keys, Purpose};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::mailbox::{Mailbox, Message};
use crate::tasks::RunnerHello;

/// How long a runner that is known to be gone may take to be read to its end.
const LAST_REPORTS: Duration = Duration::from_millis(500);

/// A connection that has proved the secret, on its way from the main thread.
pub(crate) struct Caller {
    pub stream: std::net::TcpStream,
    pub keys: Keys,
    pub purpose: Purpose,
}

/// Dropping it closes the connection.
pub(super) type RunnerSender = mpsc::UnboundedSender<Vec<ToRunner>>;

impl Caller {
    pub(super) fn greet(self, mailbox: Mailbox) {
        tokio::spawn(async move {
            let (reader, writer) = TcpStream::from_std(self.stream).ok()?.into_split();
            let (mut receiver, mut sender) = self.keys.attach(reader, writer);
            let hello @ RunnerHello { node, attempt, .. } = receiver.receive().await.ok()?;
            let (link, mut batches) = mpsc::unbounded_channel::<Vec<ToRunner>>();
            mailbox.send(Message::Greeted(hello, link)).ok()?;
            let reading = async {
                while let Ok(reports) = receiver.receive_packed().await {
                    let _ = mailbox.send(Message::Reports(node, attempt, reports));
                }
            };
            let writing = async {
                let payload =
                    |order: &ToRunner| if let ToRunner::Assign(it) = order { it.payload.len() } else { 0 };
                while let Some(batch) = batches.recv().await {
                    for frame in frames(&batch, payload) {
                        match sender.send_packed(&frame).await {
                            Ok(()) => {}
                            // What the runner said before it left must still be read.
                            Err(runyard_wire::Error::Io(_)) => return std::future::pending().await,
                            Err(_) => return,
                        }
                    }
                }
            };
            tokio::select! { () = reading => {}, () = writing => {} }
            mailbox.send(Message::HungUp(node, attempt)).ok()
        });
    }
}

struct ConnectedRunner {
    attempt: u32,
    name: String,
    link: Option<RunnerSender>,
    /// It has not greeted yet, and is still welcome.
    is_awaited: bool,
    lost_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Links {
    runners: HashMap<NodeId, ConnectedRunner>,
    losses: BTreeSet<(Instant, NodeId)>,
}

impl Links {
    pub fn admit(&mut self, node: NodeId, attempt: u32, name: String) {
        self.losses.retain(|(_, lost)| *lost != node);
        self.runners
            .insert(node, ConnectedRunner { attempt, name, link: None, is_awaited: true, lost_at: None });
    }

    /// Returns whether the runner is welcome.
    pub fn connect(&mut self, hello: &RunnerHello, link: RunnerSender) -> bool {
        let runner = self.runners.get_mut(&hello.node).filter(|runner| runner.attempt == hello.attempt);
        runner.is_some_and(|runner| {
            // One that is being stopped must not take a closed connection for a fault.
            runner.link.get_or_insert(link);
            std::mem::take(&mut runner.is_awaited)
        })
    }

    pub fn drain(&mut self, node: NodeId) {
        self.runners.entry(node).and_modify(|runner| runner.is_awaited = false);
    }

    pub fn hang_up(&mut self, node: NodeId, now: Instant) {
        let Some(runner) = self.runners.get_mut(&node) else { return };
        runner.link = None;
        if runner.lost_at.is_some() {
            self.lose(node, now);
        }
    }

    /// [`Self::next_lost`] gives the node once its last reports are in.
    pub fn lose(&mut self, node: NodeId, now: Instant) {
        let Some(runner) = self.runners.get_mut(&node) else { return };
        let time = if runner.link.is_some() { now + LAST_REPORTS } else { now };
        runner.lost_at.replace(time).inspect(|earlier| _ = self.losses.remove(&(*earlier, node)));
        self.losses.insert((time, node));
    }

    pub fn next_lost(&mut self, now: Instant) -> Option<NodeId> {
        self.losses.first().filter(|(time, _)| now >= *time)?;
        self.losses.pop_first().map(|(_, node)| node).inspect(|node| drop(self.runners.remove(node)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.losses.first().map(|(time, _)| *time)
    }

    pub fn is_current(&self, node: NodeId, attempt: u32) -> bool {
        self.runners.get(&node).is_some_and(|runner| runner.attempt == attempt)
    }

    pub fn awaits_any(&self) -> bool {
        self.runners.values().any(|runner| runner.is_awaited)
    }

    pub fn is_empty(&self) -> bool {
        self.runners.is_empty()
    }

    pub fn name(&self, node: NodeId) -> &str {
        self.runners.get(&node).map_or("a node", |runner| &runner.name)
    }

    pub fn send(&self, node: NodeId, orders: Vec<ToRunner>) {
        // A connection that cannot take them reports its own end.
        let _ = self.runners.get(&node).and_then(|runner| runner.link.as_ref()).map(|link| link.send(orders));
    }
}
