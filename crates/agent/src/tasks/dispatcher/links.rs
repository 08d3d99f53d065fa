//! The connections to runners.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use runyard_tasks::NodeId;
use runyard_tasks::protocol::ToRunner;

use runyard_wire::{Keys, Link, Purpose};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::mailbox::{DispatcherMessage, Mailbox};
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
    pub(super) fn into_link(self) -> Option<Link> {
        Some(Link::authenticated(TcpStream::from_std(self.stream).ok()?, self.keys))
    }

    pub(super) fn greet(self, mailbox: Mailbox) {
        tokio::spawn(async move {
            let mut link = self.into_link()?;
            let hello @ RunnerHello { node, attempt, .. } = link.receiver.receive().await.ok()?;
            tracing::debug!(node, attempt, "a runner has connected");
            let (outbox, batches) = mpsc::unbounded_channel();
            mailbox.send(DispatcherMessage::Greeted(hello, outbox)).ok()?;
            let payload =
                |order: &ToRunner| if let ToRunner::Assign(it) = order { it.payload.len() } else { 0 };
            carry(link, batches, payload, &mailbox, |reports| {
                DispatcherMessage::Reports(node, attempt, reports)
            })
            .await;
            tracing::debug!(node, attempt, "a runner's connection has ended");
            mailbox.send(DispatcherMessage::HungUp(node, attempt)).ok()
        });
    }
}

/// Sends `batches` and mails those that arrive, until either side has ended.
pub(super) async fn carry<In: DeserializeOwned, Out: Serialize>(
    Link { mut receiver, mut sender }: Link,
    mut batches: mpsc::UnboundedReceiver<Vec<Out>>,
    payload: fn(&Out) -> usize,
    mailbox: &Mailbox,
    wrap: impl Fn(Vec<In>) -> DispatcherMessage,
) {
    let reading = async {
        while receiver.receive_packed().await.is_ok_and(|batch| mailbox.send(wrap(batch)).is_ok()) {}
    };
    let writing = async {
        while let Some(batch) = batches.recv().await {
            match sender.send_batch(&batch, payload).await {
                Ok(()) => {}
                // What the peer said before it left must still be read.
                Err(runyard_wire::Error::Io(_)) => return std::future::pending().await,
                Err(error) => return tracing::debug!(%error, "cannot send a batch"),
            }
        }
    };
    tokio::select! { () = reading => {}, () = writing => {} }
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
pub(super) struct RunnerLinks {
    runners: HashMap<NodeId, ConnectedRunner>,
    losses: BTreeSet<(Instant, NodeId)>,
}

impl RunnerLinks {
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
