//! Keeps the broker connected to its run's leader, through the backend's tunnel where it has one.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use runyard_core::log_failure;
use runyard_core::state::Lease;
use runyard_tasks::calls::{CallerRequest, FileName, Reply};
use runyard_wire::batches::frames;
use runyard_wire::objects::ObjectClient;
use runyard_wire::{HANDSHAKE_TIME, Link, Purpose};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::{BrokerEvent, Events};
use crate::dial::{Fault, RunAccess, dial};

/// The pause between two looks at the record is this share of the time waited so far, within these bounds.
const PAUSE_SHARE: u32 = 20;
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(500)];
/// The leader answers an empty batch, so both know that the other lives.
const PING: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(40);
/// A leader that goes on renewing its lease, and cannot be reached for this long, never will be.
const OUT_OF_REACH: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub(super) enum Transfer {
    Upload(FileName, PathBuf),
    Download(FileName, SocketAddr, PathBuf),
    Save(FileName, SocketAddr, PathBuf),
    Discard(FileName, SocketAddr),
}

pub(super) struct Connection {
    /// The leader's, as the nodes know it.
    pub address: SocketAddr,
    requests: mpsc::UnboundedSender<Vec<CallerRequest>>,
    transfers: mpsc::UnboundedSender<Transfer>,
}

/// A connection that cannot take something reports its own end.
impl Connection {
    pub fn request(&self, requests: Vec<CallerRequest>) {
        let _ = (!requests.is_empty()).then(|| self.requests.send(requests));
    }

    pub fn send_on(&self, transfer: Transfer) {
        let _ = self.transfers.send(transfer);
    }
}

pub(super) async fn keep_connected(run: RunAccess, events: Events) {
    let (mut waiting_since, mut failing) = (Instant::now(), None);
    loop {
        let state = run
            .launched
            .record
            .state()
            .ok()
            .filter(|state| state.progress.started.is_some() && state.progress.waiting.is_none());
        if let Some((epoch, lease)) = state.and_then(|state| Some((state.epoch, state.lease?))) {
            match serve(&run, epoch, &lease, &events).await {
                Ok(()) => (waiting_since, failing) = (Instant::now(), None),
                Err(fault) => {
                    failing.take_if(|(earlier, _)| *earlier != epoch);
                    let (_, first) = failing.get_or_insert((epoch, lease.renewed));
                    if lease.renewed.duration_since(*first).unsigned_abs() > OUT_OF_REACH {
                        let help =
                            "start the Executor on a machine that can reach the nodes, such as a login node";
                        let message = format!(
                            "cannot reach {}, which leads {}: {fault}\n  help: {help}",
                            lease.name,
                            run.launched.record.id()
                        );
                        return drop(events.send(BrokerEvent::Broken(message)));
                    }
                }
            }
        }
        sleep((waiting_since.elapsed() / PAUSE_SHARE).clamp(PAUSES[0], PAUSES[1])).await;
    }
}

/// Fails only if no dispatcher was reached. Otherwise it returns when the connection has ended.
async fn serve(run: &RunAccess, epoch: u64, lease: &Lease, events: &Events) -> Result<(), Fault> {
    let Link { mut receiver, mut sender } = dial(run, lease, Purpose::Calls).await?;
    let welcome: Vec<Reply> = timeout(HANDSHAKE_TIME, receiver.receive_packed()).await??;
    let ((requests, mut batches), (transfers, queue)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let _ =
        events.send(BrokerEvent::Connected(Connection { address: lease.addresses[0], requests, transfers }));
    let _ = events.send(BrokerEvent::Replies(welcome));

    let reading = async {
        while let Ok(Ok(replies)) = timeout(SILENCE, receiver.receive_packed()).await {
            let _ = events.send(BrokerEvent::Replies(replies));
        }
    };
    let writing = async {
        let mut pings = tokio::time::interval(PING);
        loop {
            tokio::select! {
                Some(batch) = batches.recv() => for frame in frames(&batch, CallerRequest::bytes) {
                    sender.send_packed(&frame).await.ok()?;
                },
                _ = pings.tick() => sender.send_packed(&Vec::<CallerRequest>::new()).await.ok()?,
            }
        }
    };
    let replaced = async {
        while run.launched.record.state().map_or(true, |state| state.epoch == epoch) {
            sleep(PING).await;
        }
    };
    tokio::select! {
        () = reading => {}
        None::<()> = writing => {}
        () = replaced => {}
        moved = run_transfers(run, lease, queue, events) => log_failure!(moved, "cannot move a large value"),
    }
    let _ = events.send(BrokerEvent::Disconnected);
    Ok(())
}

/// On a connection of their own, which is opened for the first, so that no call waits behind a large value.
async fn run_transfers(
    run: &RunAccess,
    lease: &Lease,
    mut queue: mpsc::UnboundedReceiver<Transfer>,
    events: &Events,
) -> Result<(), Fault> {
    let mut next = queue.recv().await;
    let mut object_client = ObjectClient(dial(run, lease, Purpose::Values).await?);
    while let Some(transfer) = next {
        let done = match transfer {
            Transfer::Upload(file, path) => {
                Some(BrokerEvent::Uploaded(file, object_client.put(file, &path).await?))
            }
            Transfer::Download(file, holder, path) => {
                Some(BrokerEvent::Downloaded(file, object_client.get(file, Some(holder), &path).await?))
            }
            Transfer::Save(file, holder, path) => {
                let saved = object_client
                    .get(file, Some(holder), &path)
                    .await?
                    .ok()
                    .and_then(|()| path.metadata().ok());
                Some(BrokerEvent::Saved(file, saved.map(|saved| saved.len())))
            }
            Transfer::Discard(file, holder) => {
                object_client.discard(file, Some(holder)).await.map(|()| None)?
            }
        };
        let _ = done.map(|done| events.send(done));
        next = queue.recv().await;
    }
    Ok(())
}
