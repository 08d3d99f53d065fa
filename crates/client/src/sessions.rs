//! Opens sessions beside a live run's workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use runyard_backend::{Error, Result};
use runyard_core::Invalid;
use runyard_core::state::{Lease, RunState};
use runyard_wire::sessions::{self, Incoming, Outgoing, Request};
pub use runyard_wire::sessions::{Frame, Target, Terminal};
use runyard_wire::{Link, Purpose};
use tokio::sync::oneshot;

use crate::Run;
use crate::dial::{Fault, RunAccess, dial, dial_by_detour};

const POLL: Duration = Duration::from_millis(200);
/// Each look at a queued run asks its cluster.
const QUEUED_POLL: Duration = Duration::from_secs(2);
/// Long enough for another agent to take over.
const OUT_OF_REACH: Duration = Duration::from_secs(20);

/// It ends when this is dropped.
pub struct Session {
    /// Where the worker is.
    pub node: String,
    pub input: SessionInput,
    incoming: Incoming,
    _alive: oneshot::Sender<()>,
}

#[derive(Clone)]
pub struct SessionInput(Outgoing);

pub enum Answer {
    Open(Session),
    NotStarted,
    /// With the status to exit with.
    Refused(u8, String),
}

/// Opens sessions from any thread.
#[derive(Clone)]
pub struct Connector {
    access: RunAccess,
    /// Finding that out may take seconds each time.
    needs_detour: Arc<AtomicBool>,
}

impl Session {
    /// None once the connection has ended.
    pub fn receive(&mut self) -> Option<Frame> {
        self.incoming.blocking_recv()
    }

    /// Waits until all that was sent has arrived. No copy of `input` may be left.
    pub fn close(self) {
        let Self { input, mut incoming, _alive, .. } = self;
        drop(input);
        while incoming.blocking_recv().is_some() {}
    }
}

impl SessionInput {
    /// Returns whether the session goes on.
    pub fn send(&self, frame: Frame) -> bool {
        self.0.blocking_send(frame).is_ok()
    }

    /// Sends all that `from` gives. An error leaves the input open, since a part must not pass for the whole.
    pub fn send_all(&self, mut from: impl std::io::Read) -> std::io::Result<()> {
        let mut block = vec![0; 64 << 10];
        while let count @ 1.. = from.read(&mut block)?
            && self.send(Frame::Data(block[..count].to_vec()))
        {}
        self.send(Frame::End);
        Ok(())
    }
}

impl Run {
    pub fn connector(&self) -> Result<Connector> {
        self.record().ensure_own()?;
        let access = RunAccess { backend: self.backend()?, launched: self.view.launched.clone() };
        Ok(Connector { access, needs_detour: Arc::default() })
    }

    /// Waits until that rank has had a worker, and calls `on_wait` if it has to. The answer is never `NotStarted`.
    pub fn open_session(
        &mut self,
        rank: u32,
        target: &Target,
        on_wait: impl FnOnce(),
    ) -> Result<(Connector, Answer)> {
        let (mut on_wait, mut failing_since) = (Some(on_wait), None);
        loop {
            let (state, id) = (self.reconcile()?.state, self.id());
            if state.has_ended() {
                let help =
                    format!("`runyard cp {id}` fetches its files, and `runyard resume {id}` starts it again");
                return Err(Invalid::new(format!("{id} is {state}, so it has no workers")).help(help).into());
            }
            self.ensure_rank(rank)?;
            let connector = self.connector()?;
            match (state == RunState::Running).then(|| connector.open(rank, target)) {
                None | Some(Ok(Answer::NotStarted)) => failing_since = None,
                Some(Ok(answer)) => return Ok((connector, answer)),
                Some(Err(error))
                    if failing_since.get_or_insert_with(Instant::now).elapsed() > OUT_OF_REACH =>
                {
                    return Err(error);
                }
                Some(Err(error)) => tracing::debug!(%error, "trying again"),
            }
            on_wait.take().into_iter().for_each(|tell| tell());
            std::thread::sleep(if state == RunState::Running || self.is_local() {
                POLL
            } else {
                QUEUED_POLL
            });
        }
    }

    /// Silence would look like a worker that is slow to start, or that prints nothing.
    pub fn ensure_rank(&self, rank: u32) -> Result<()> {
        let starts = self.record().state()?.progress.starts.len() as u32;
        match if starts == 0 { self.plan()?.workers() } else { Some(starts) } {
            Some(workers) if rank >= workers => {
                let help = format!("its ranks go from 0 to {}", workers - 1);
                Err(Invalid::new(format!("{} has no rank {rank}", self.id())).help(help).into())
            }
            _ => Ok(()),
        }
    }
}

impl Connector {
    pub fn open(&self, rank: u32, target: &Target) -> Result<Answer> {
        let Some(lease) = self.access.launched.record.state()?.lease else { return Ok(Answer::NotStarted) };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let request = Request { rank, target: target.clone(), is_relayed: false };
        let asked = runtime.block_on(async {
            let mut link = self.dial(&lease).await?;
            link.sender.send(&request).await?;
            let (outgoing, mut incoming) = sessions::carry(link, sessions::PING * 4);
            let first = incoming.recv().await.ok_or("it has hung up")?;
            Ok::<_, Fault>((first, outgoing, incoming))
        });
        let id = self.access.launched.record.id();
        let (first, outgoing, incoming) = asked.map_err(|fault| {
            let message = format!("cannot reach {}, which leads {id}: {fault}", lease.name);
            Error::backend_with_help(
                message,
                "try from a machine that can reach the nodes, such as a login node",
            )
        })?;
        Ok(match first {
            Frame::Opened(node) => {
                let (alive, dropped) = oneshot::channel();
                std::thread::Builder::new()
                    .name("session".into())
                    .spawn(move || runtime.block_on(dropped))?;
                Answer::Open(Session { node, input: SessionInput(outgoing), incoming, _alive: alive })
            }
            Frame::Refused(status, reason) => Answer::Refused(status, reason),
            _ => Answer::NotStarted,
        })
    }

    async fn dial(&self, lease: &Lease) -> std::result::Result<Link, Fault> {
        let mut direct = Fault::from("there is no route");
        if !self.needs_detour.load(Ordering::Relaxed) {
            match dial(&self.access, lease, Purpose::Session).await {
                Ok(link) => return Ok(link),
                Err(fault) => direct = fault,
            }
        }
        let link = dial_by_detour(&self.access, lease, Purpose::Session).await;
        let link = link.map_err(|fault| format!("{direct}; through its cluster: {fault}"))?.ok_or(direct)?;
        self.needs_detour.store(true, Ordering::Relaxed);
        Ok(link)
    }
}
