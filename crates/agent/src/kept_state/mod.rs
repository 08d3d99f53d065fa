//! Holds the training state that this node's workers keep, so that it outlives them. The leader says what to do with it.

mod disk;
mod slots;
mod transfer;
mod worker;

use std::collections::{BTreeMap, HashMap, hash_map};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use runyard_core::secret::Secret;
use runyard_core::sync::lock;
use runyard_proto::control::AgentMessage;
use runyard_proto::kept_state::{
    Begin, Commit, FileEntry, Label, Lineage, Order, Pace, Part, Report, Verdicts, Version,
};
use runyard_wire::Keys;

use self::slots::{Slot, Slots};
use self::transfer::Peer;
use crate::sender::QueueSender;
use crate::supervise::file_store::FileStore;

/// A whole copy of a part. Its slot is not used again while one of these is left.
#[derive(Debug, Clone)]
struct Held {
    label: Label,
    bytes: u64,
    slot: Arc<Slot>,
}

/// A worker that has been started, by its rank among all of the run's.
#[derive(Default)]
struct Expected {
    attempt: u32,
    first_rank: u32,
    has_attached: bool,
    begin: Option<(Begin, io::Result<Vec<Held>>)>,
    /// What it had when it left its loop early. That is whole only if the worker then succeeds.
    if_succeeds: Option<(Commit, Vec<Held>)>,
}

#[derive(Default)]
struct Holdings {
    parts: HashMap<(Version, Part), Held>,
    workers: BTreeMap<u32, Expected>,
    verdicts: Verdicts,
    pace: Option<Pace>,
}

pub(crate) struct Service {
    holdings: Mutex<Holdings>,
    changed: Condvar,
    /// Apart, since making room takes long.
    slots: Mutex<Slots>,
    /// The most memory that the workers have had and given back.
    headroom: AtomicU64,
    pub port: AtomicU16,
    secret: Secret,
    to_leader: QueueSender<AgentMessage>,
}

impl Service {
    pub fn new(
        store: FileStore,
        secret: Secret,
        to_leader: QueueSender<AgentMessage>,
    ) -> io::Result<Arc<Self>> {
        let slots = Slots::new(store, vec![std::env::temp_dir(), "/var/tmp".into()])?;
        let held = |(label, bytes, slot): (Label, _, _)| {
            ((label.version.clone(), label.part), Held { label, bytes, slot })
        };
        let holdings =
            Mutex::new(Holdings { parts: slots.marked().map(held).collect(), ..Holdings::default() });
        let (changed, headroom, port) = Default::default();
        Ok(Arc::new(Self { holdings, changed, slots: Mutex::new(slots), headroom, port, secret, to_leader }))
    }

    /// Serves workers at that path. It costs nothing until one connects.
    pub fn listen(self: &Arc<Self>, path: &Path) -> io::Result<()> {
        let (listener, service) = (tokio::net::UnixListener::bind(path)?, self.clone());
        tokio::spawn(async move {
            while let Ok(stream) = listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
                service.spawn(move |service| worker::serve(service, stream));
            }
        });
        Ok(())
    }

    pub fn serve_agent(self: &Arc<Self>, stream: std::net::TcpStream, keys: Keys) {
        self.spawn(move |service| transfer::serve(service, stream, keys).map_err(io::Error::other));
    }

    /// Returns whether there was a thread for it.
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) -> io::Result<()> + Send + 'static) -> bool {
        let service = self.clone();
        let log = |error: &io::Error| tracing::debug!(%error, "a thread for kept state has ended");
        let thread = std::thread::Builder::new().name("kept-state".into());
        thread.spawn(move || work(&service).inspect_err(log)).inspect_err(log).is_ok()
    }

    pub fn expect(&self, rank: u32, attempt: u32, first_rank: u32) {
        lock(&self.holdings).workers.insert(rank, Expected { attempt, first_rank, ..Expected::default() });
        self.changed.notify_all();
    }

    pub fn on_worker_exit(&self, rank: u32, has_succeeded: bool) {
        let worker = lock(&self.holdings).workers.remove(&rank);
        self.changed.notify_all();
        if let Some((commit, parts)) = worker.and_then(|worker| worker.if_succeeds).filter(|_| has_succeeded)
            && parts.into_iter().try_for_each(|held| self.mark(held)).is_ok()
        {
            self.report(Report::Committed(commit));
        }
    }

    pub fn step_seconds(&self) -> Option<f64> {
        lock(&self.holdings).pace?.step_seconds
    }

    fn report(&self, report: Report) {
        self.to_leader.send(AgentMessage::KeptState(report));
    }

    fn take_slot(&self, part: Part, lineage: Lineage, bytes: u64) -> io::Result<Arc<Slot>> {
        lock(&self.slots).take(part, lineage, bytes, self.headroom.load(Ordering::Relaxed))
    }

    fn mark(&self, held: Held) -> io::Result<()> {
        held.slot.mark(&held.label, held.bytes)?;
        self.hold(held);
        Ok(())
    }

    fn hold(&self, held: Held) {
        lock(&self.holdings).parts.insert((held.label.version.clone(), held.label.part), held);
    }

    fn find(&self, version: &Version, part: Part) -> io::Result<Held> {
        let held = lock(&self.holdings).parts.get(&(version.clone(), part)).cloned();
        held.ok_or_else(|| {
            io::Error::other(format!("{} lacks {}", runyard_host::host_name(), part.file_name()))
        })
    }

    fn find_all(&self, version: &Version, parts: &[Part]) -> io::Result<Vec<Held>> {
        parts.iter().map(|part| self.find(version, *part)).collect()
    }

    /// Slow work goes to a thread, but the parts that it needs are set aside here, before a later order lets go of them.
    pub fn obey(self: &Arc<Self>, order: Order) {
        match order {
            Order::ListHoldings { request_id, folder } => {
                let labels =
                    Vec::from_iter(lock(&self.holdings).parts.values().map(|held| held.label.clone()));
                let port = self.port.load(Ordering::Relaxed);
                let answer = move |service: &Self| {
                    let copies =
                        folder.as_ref().map(|folder| disk::list(folder.as_ref())).unwrap_or_default();
                    service.report(Report::Holdings { request_id, labels: labels.clone(), copies, port });
                    Ok(())
                };
                if !self.spawn(answer.clone()) {
                    let _ = answer(self);
                }
            }
            Order::Fetch { request_id, version, parts } => {
                self.answer(request_id, move |service| service.fetch(&version, parts).map(|()| Vec::new()))
            }
            Order::Load { request_id, folder, manifest, parts } => self.answer(request_id, move |service| {
                let load = |part| disk::load(folder.as_ref(), &manifest, part).map(|held| service.hold(held));
                parts.into_iter().try_for_each(load).map(|()| Vec::new())
            }),
            Order::Write { request_id, folder, version, step, parts } => {
                let (parts, folder) = (self.find_all(&version, &parts), PathBuf::from(folder));
                self.answer(request_id, move |_| {
                    parts?.into_iter().map(|held| disk::write(&folder, step, &held)).collect()
                })
            }
            Order::Publish { request_id, folder, manifest } => self
                .answer(request_id, move |_| disk::publish(folder.as_ref(), &manifest).map(|()| Vec::new())),
            Order::Begin(begin) => {
                let parts = begin
                    .restore
                    .as_ref()
                    .map_or(Ok(Vec::new()), |(version, parts)| self.find_all(version, parts));
                let holdings = &mut *lock(&self.holdings);
                holdings.pace = Some(begin.pace);
                let mut workers = holdings.workers.iter_mut();
                if let Some((_, worker)) = workers
                    .find(|(rank, it)| (**rank - it.first_rank, it.attempt) == (begin.rank, begin.attempt))
                {
                    worker.begin = Some((*begin, parts));
                }
            }
            Order::Chosen { .. } | Order::Whole { .. } | Order::Wanted { .. } => {
                let Holdings { parts, verdicts, pace: own, .. } = &mut *lock(&self.holdings);
                let is_needed = verdicts.hear(&order);
                parts.retain(|(version, _), _| is_needed(version));
                if let Order::Whole { pace, .. } | Order::Wanted { pace, .. } = order {
                    *own = Some(pace);
                }
            }
        }
        self.changed.notify_all();
    }

    fn answer(
        self: &Arc<Self>,
        request_id: u64,
        work: impl FnOnce(&Self) -> io::Result<Vec<FileEntry>> + Send + 'static,
    ) {
        let has_begun = self.spawn(move |service| {
            service.report(Report::Done {
                request_id,
                result: work(service).map_err(|error| error.to_string()),
            });
            Ok(())
        });
        if !has_begun {
            self.report(Report::Done {
                request_id,
                result: Err("the agent cannot start a thread".to_owned()),
            });
        }
    }

    fn fetch(&self, version: &Version, parts: Vec<(Part, Option<SocketAddr>)>) -> io::Result<()> {
        let mut peers = HashMap::new();
        for (part, source) in parts {
            let Err(lack) = self.find(version, part) else { continue };
            let address = source.ok_or(lack)?;
            let failure =
                |error| io::Error::other(format!("the agent at {address} does not give its part: {error}"));
            let peer = match peers.entry(address) {
                hash_map::Entry::Occupied(known) => known.into_mut(),
                hash_map::Entry::Vacant(new) => new.insert(Peer::connect(self, address).map_err(failure)?),
            };
            peer.get(self, version, part).map_err(failure)?;
        }
        Ok(())
    }
}
