//! The command that listens: it gives the others their nodes, and writes their output to the record.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use runyard_backend::Reporter;
use runyard_core::log_failure;
use runyard_core::state::Store;
use runyard_core::streams::Origin;
use runyard_core::sync::lock;
use runyard_core::transcript::Entry;
use runyard_record::{Filter, Record, Recorder};
use runyard_wire::{HANDSHAKE_TIME, Link, Purpose};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Answer, Hosting, JoinRequest, notice_silence};
use crate::{Run, Submission};

const LEADER_POLL: Duration = Duration::from_millis(5);
const POLL: Duration = Duration::from_millis(50);
/// How long joiners have to send their last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Host {
    pub(super) listener: std::net::TcpListener,
    pub(super) hello: JoinRequest,
    pub(super) nodes: u32,
    pub(super) hosting: Hosting,
}

/// The host while its run lasts.
pub struct Serving {
    state: Arc<ServerState>,
    ending: oneshot::Sender<Answer>,
    thread: JoinHandle<()>,
}

/// What the joiners' connections share.
struct ServerState {
    record: Record,
    terms: String,
    nodes: u32,
    hosting: Hosting,
    reporter: Arc<dyn Reporter>,
    /// The name of each node's host.
    hosts: Mutex<BTreeMap<u32, String>>,
    foreign: Mutex<HashSet<Origin>>,
    /// The run's events, and at last its end.
    news: watch::Sender<Vec<Answer>>,
}

impl Host {
    pub fn prepare(&self, submission: &mut Submission) {
        submission.hosting = Some(self.hosting.clone());
    }

    pub fn serve(self, run: &Run) -> io::Result<Serving> {
        let Self { listener, hello, nodes, hosting } = self;
        let state = Arc::new(ServerState {
            record: run.record().clone(),
            terms: hello.terms,
            nodes,
            hosts: Mutex::new([(hosting.node.number, hello.name)].into()),
            hosting,
            reporter: run.client.reporter.clone(),
            foreign: Mutex::default(),
            news: watch::Sender::default(),
        });
        let ((ending, end), runtime, shared) = (oneshot::channel(), super::runtime()?, state.clone());
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        let thread = std::thread::Builder::new()
            .name("host".into())
            .spawn(move || runtime.block_on(shared.serve(listener, end)))?;
        Ok(Serving { state, ending, thread })
    }
}

impl Serving {
    /// Whether it is from another host, whose own command shows it.
    pub fn is_foreign(&self, origin: Origin) -> bool {
        lock(&self.state.foreign).contains(&origin)
    }

    /// Tells each joiner how the run has ended, and returns once their output is in the record.
    pub fn finish(self, code: u8, report: String) {
        let _ = self.ending.send(Answer::Ended { code, report });
        let _ = self.thread.join();
    }
}

impl ServerState {
    async fn serve(self: Arc<Self>, listener: TcpListener, mut end: oneshot::Receiver<Answer>) {
        let (mut joiners, mut reader) = (JoinSet::new(), self.record.reader(Filter::default()));
        let mut relay_events = || {
            if let Ok(new) = reader.events()
                && !new.is_empty()
            {
                self.news.send_modify(|news| news.extend(new.into_iter().map(Box::new).map(Answer::Event)));
            }
        };
        let mut ticks = tokio::time::interval(POLL);
        let ended = loop {
            tokio::select! {
                Ok((stream, _)) = listener.accept() => drop(joiners.spawn(self.clone().serve_joiner(stream))),
                Some(_) = joiners.join_next() => {}
                _ = ticks.tick() => relay_events(),
                ended = &mut end => break ended,
            }
        };
        // First, so that a joiner's next command cannot take this run for its own.
        drop(listener);
        relay_events();
        if let Ok(ended) = ended {
            self.news.send_modify(|news| news.push(ended));
            let _ = timeout(FLUSH_TIMEOUT, joiners.join_all()).await;
        }
    }

    async fn serve_joiner(self: Arc<Self>, mut stream: TcpStream) -> Option<()> {
        notice_silence(&stream).ok()?;
        let authenticated = runyard_wire::authenticate(&mut stream, &self.hosting.secret).await;
        if matches!(authenticated, Err(runyard_wire::Error::WrongSecret)) {
            self.reporter.warn(&format!(
                "a command on {} has another secret, and was turned away",
                stream.peer_addr().ok()?.ip().to_canonical()
            ));
        }
        let (_, keys) = authenticated.ok().filter(|(purpose, _)| *purpose == Purpose::Rendezvous)?;
        let Link { mut receiver, mut sender } = Link::authenticated(stream, keys);
        let hello: JoinRequest = timeout(HANDSHAKE_TIME, receiver.receive()).await.ok()?.ok()?;
        if hello.terms != self.terms {
            let differing =
                hello.terms.split(" --").zip(self.terms.split(" --")).filter(|(theirs, ours)| theirs != ours);
            let (theirs, ours): (Vec<_>, Vec<_>) = differing
                .map(|(theirs, ours)| (theirs.trim_start_matches('-'), ours.trim_start_matches('-')))
                .unzip();
            let message = format!(
                "{} has --{}, and the command at the endpoint has --{}",
                hello.name,
                theirs.join(" --"),
                ours.join(" --")
            );
            self.reporter.warn(&message);
            let help = "give every host of a job the same, and each job an endpoint of its own".to_owned();
            return sender.send(&Answer::Refused { message, help }).await.ok();
        }

        let (mut news, mut assigned) = (self.news.subscribe(), None);
        // Earlier starts were of other nodes.
        let mut told = news.borrow().len();
        let (streams, recorder_ready) = oneshot::channel();
        let speaking = async {
            let mut has_told_wait = false;
            let (node, leader_port) = loop {
                let ended = news.borrow().last().filter(|last| matches!(last, Answer::Ended { .. })).cloned();
                if let Some(ended) = ended {
                    return sender.send(&ended).await.ok();
                }
                match self.leader_port().map(|port| self.assign_node(&hello).map(|node| (node, port))) {
                    Some(Ok(found)) => break found,
                    Some(Err(reason)) if !std::mem::replace(&mut has_told_wait, true) => {
                        sender.send(&Answer::Wait(reason)).await.ok()?
                    }
                    Some(Err(_)) => sleep(POLL).await,
                    None => sleep(LEADER_POLL).await,
                }
            };
            assigned = Some(node);
            let (reporter, name) = (self.reporter.clone(), hello.name.clone());
            let warn = move |error: &io::Error| {
                reporter.warn(&format!(
                    "the record may lack some output of {name}, whose own command shows it: {error}"
                ))
            };
            let _ = streams.send(
                self.record
                    .recorder(&Record::journal_name(0, node), warn)
                    .inspect_err(|error| tracing::debug!(%error, node, "cannot record another host's output"))
                    .ok()?,
            );
            sender
                .send(&Answer::Welcome { run_id: self.record.id().to_owned(), node, leader_port })
                .await
                .ok()?;
            loop {
                let fresh = news.borrow_and_update()[told..].to_vec();
                told += fresh.len();
                for answer in fresh {
                    // What the joiner has sent must still be read.
                    log_failure!(
                        sender.send(&answer).await,
                        "cannot tell another host how the run has ended"
                    );
                }
                news.changed().await.ok()?;
            }
        };
        let listening = async {
            let mut block: String = receiver.receive_packed().await.ok()?;
            let mut recorder = recorder_ready.await.ok()?;
            loop {
                self.record_block(&block, &mut recorder);
                block = receiver.receive_packed().await.ok()?;
            }
        };
        let _: Option<()> = tokio::select! { end = speaking => end, end = listening => end };
        lock(&self.hosts).remove(&assigned?).map(drop)
    }

    fn record_block(&self, block: &str, recorder: &mut Recorder) {
        for entry in block.split_terminator('\n').filter_map(|line| Entry::parse(line.as_bytes())) {
            match entry {
                Entry::Output { origin, bytes, .. } => {
                    lock(&self.foreign).insert(origin);
                    recorder.output(origin, &bytes);
                }
                Entry::Event(event) => _ = recorder.event(&event),
                Entry::Usage(usage) => recorder.usage(&usage),
            }
        }
        recorder.flush();
    }

    fn leader_port(&self) -> Option<u16> {
        Some(self.record.store().load().ok()?.state.lease?.addresses.first()?.port())
    }

    /// Takes a node for the joiner, or says why it must wait.
    fn assign_node(&self, hello: &JoinRequest) -> Result<u32, String> {
        let mut hosts = lock(&self.hosts);
        let others = (0..self.nodes).filter(|_| !hello.insists);
        let node =
            hello.node.into_iter().chain(others).find(|node| !hosts.contains_key(node)).ok_or_else(|| {
                match hello.node.filter(|_| hello.insists).and_then(|node| hosts.get_key_value(&node)) {
                    Some((node, name)) => format!("{name} has --node-rank={node} too"),
                    None => format!("the run has all its {} nodes", self.nodes),
                }
            })?;
        hosts.insert(node, hello.name.clone());
        Ok(node)
    }
}
