//! A second container in each pod of a run that has no claim. It keeps the pod's files when the agent has gone, even
//! if the agent's whole container was killed.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ConfigMap;
use runyard_backend::Result;
use runyard_core::Plan;
use runyard_core::state::{Lease, Outcome};
use runyard_record::with_path;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use walkdir::DirEntry;

use super::holder::Upload;
use super::locations::{self, FileLocations, FilesLocation, LocationEntry};
use super::tree::{self, Change, Moment};
use super::{PARENT_FOLDER, is_own};
use crate::api::cluster::{self, Cluster, ask, block_on};
use crate::api::names;
use crate::api::store::{self, ClusterStore};
use crate::options::KubernetesOptions;
use crate::pod::input;

/// Older files are the run's input.
pub(super) const START_MARK: &str = "/runyard/.runyard-started";
/// The agent has this locked for as long as it lives.
const AGENT_LOCK: &str = "/runyard/.runyard-agent.lock";
/// A client's fetch has this locked.
const FETCH_LOCK: &str = "/runyard/.runyard-fetch.lock";
pub(super) const OUTPUT_PART: &str = "output";
pub(super) const WORK_PART: &str = "work";

/// The agent's container starts first, so by now it has failed to.
const AGENT_START: Duration = Duration::from_secs(300);
/// A client that follows the run, or its sweep, has come by then.
const CLIENT_TIME: Duration = Duration::from_secs(15);
/// The longest that a pod stays for the sake of other pods' files.
const OTHERS_TIME: Duration = Duration::from_secs(600);
const QUICK_POLL: Duration = Duration::from_millis(250);
const SLOW_POLL: Duration = Duration::from_secs(5);
/// The kubelet rotates a log at 10 MiB, and its lines are a little longer than the copy's.
const ROTATED_BYTES: u64 = 6 << 20;

/// In the agent. The sidecar takes over when the result is closed.
pub(crate) fn announce_agent() -> io::Result<File> {
    let draft = Path::new(AGENT_LOCK).with_extension("new");
    let lock = File::create(&draft).and_then(|file| file.lock().map(|()| file)).map_err(with_path(&draft))?;
    fs::rename(draft, AGENT_LOCK).map(|()| lock)
}

fn written(plan: &Plan) -> Vec<(String, Vec<Change>)> {
    let Ok(mark) = fs::metadata(START_MARK) else { return Vec::new() };
    let changes = |dir: &str, is_left_out: &dyn Fn(&DirEntry) -> bool| {
        tree::changes(Path::new(dir), Moment::of(&mark), |entry| {
            !tree::is_bytecode(entry) && !is_left_out(entry)
        })
    };
    let (output_dir, logs) = (plan.placement.output_dir.as_str(), format!("{}/.logs", names::CLAIM_DIR));
    let is_not_above = |entry: &DirEntry| {
        (entry.depth() == 1 && is_own(entry.path()))
            || [output_dir, &logs].map(Path::new).contains(&entry.path())
    };
    vec![
        (OUTPUT_PART.to_owned(), changes(output_dir, &|_| false)),
        (WORK_PART.to_owned(), changes(names::CODE_DIR, &|_| false)),
        (format!("{OUTPUT_PART}/{PARENT_FOLDER}"), changes(names::ROOT_DIR, &is_not_above)),
    ]
}

/// For a client: writes an archive of this pod's files to stdout.
pub fn pack() -> Result<()> {
    let lock = File::create(FETCH_LOCK)?;
    lock.lock_shared()?;
    Ok(tree::pack(&written(&input::plan()?), BufWriter::with_capacity(1 << 18, io::stdout().lock()))?)
}

/// Returns when the pod may end.
pub fn keep(launch: u32, node: u32) -> Result<()> {
    let is_removed = Arc::new(AtomicBool::new(false));
    let (mut signals, flag) = (block_on(async { Ok(signal(SignalKind::terminate())?) })?, is_removed.clone());
    let _listener =
        cluster::spawn(async move { flag.store(signals.recv().await.is_some(), Ordering::Relaxed) })?;
    let began = Instant::now();
    while !Path::new(AGENT_LOCK).exists() {
        if is_removed.load(Ordering::Relaxed) || began.elapsed() > AGENT_START {
            return Ok(());
        }
        std::thread::sleep(QUICK_POLL);
    }
    let lock = File::open(AGENT_LOCK)?;
    lock.lock()?;
    let lifetime =
        Timestamp::try_from(lock.metadata()?.modified()?).unwrap_or(Timestamp::MAX)..Timestamp::now();
    drop(lock);

    let (plan, pod) = (input::plan()?, input::name());
    let log = PathBuf::from(names::log_copy(&plan.run_id, launch, node, &pod));
    let parts = written(&plan);
    let has_any = parts.iter().any(|(_, changes)| !changes.is_empty())
        || log.metadata().is_ok_and(|log| log.len() > ROTATED_BYTES);
    let entry = LocationEntry {
        place: if has_any { FilesLocation::Pod } else { FilesLocation::Nowhere },
        node,
        bytes: parts.iter().flat_map(|(_, changes)| changes).map(|change| change.bytes).sum(),
        made: Timestamp::now(),
    };
    let store =
        ClusterStore { cluster: block_on(Cluster::own())?, name: names::launch(&plan.run_id, launch) };
    let longest = KubernetesOptions::of(&plan.options).keep.map_or(Duration::MAX, |keep| keep.0);
    let _beat = cluster::spawn(locations::beat(store.clone()))?;
    let mut sidecar = Sidecar { plan, store, pod, log, entry, is_removed, lifetime, began: Instant::now() };
    let mut last_error = String::new();
    loop {
        match sidecar.step() {
            Ok(true) => break,
            Ok(false) => {}
            Err(error) if error.to_string() == last_error => {}
            Err(error) => {
                last_error = error.to_string();
                let _ = writeln!(io::stderr(), "runyard: {error}");
            }
        }
        let waited = sidecar.began.elapsed();
        if waited > longest.max(CLIENT_TIME) {
            break;
        }
        std::thread::sleep(if waited < 4 * CLIENT_TIME { QUICK_POLL } else { SLOW_POLL });
    }
    Ok(File::create(FETCH_LOCK)?.lock()?)
}

struct Sidecar {
    plan: Plan,
    store: ClusterStore,
    pod: String,
    /// The agent's copy of the pod's log.
    log: PathBuf,
    entry: LocationEntry,
    /// The pod is being deleted, and has only its grace period left.
    is_removed: Arc<AtomicBool>,
    /// That of the agent's container.
    lifetime: Range<Timestamp>,
    /// When the agent left.
    began: Instant,
}

impl Sidecar {
    /// Returns whether the pod may end.
    fn step(&mut self) -> Result<bool> {
        let is_removed = self.is_removed.load(Ordering::Relaxed);
        let has_no_reason_to_stay = is_removed || self.entry.place == FilesLocation::Nowhere;
        let map: ConfigMap = match block_on(async {
            Ok(ask(self.store.cluster.api().get(&self.store.name)).await)
        })? {
            // The run has been deleted, and its rights with it.
            Err(error)
                if error.is_missing() || (has_no_reason_to_stay && matches!(error.code, Some(401 | 403))) =>
            {
                return Ok(true);
            }
            map => map?,
        };
        let (state, mut locations) = (store::state_in(&map)?, FileLocations::of(&map));
        if let Some(lease) = state.lease.as_ref().filter(|it| state.ended.is_none() && self.has_held(it)) {
            block_on(self.store.end_lease(lease, store::CONTAINER_ENDED.to_owned()))?;
        }
        let known = locations.entries.get(&self.pod);
        if known.is_none_or(|entry| entry.place == FilesLocation::InUse) {
            match known {
                Some(entry) => self.entry.made = entry.made,
                // No worker has run here, and what is here may be only a part of the last pod's files.
                None => self.entry.place = FilesLocation::Nowhere,
            }
            self.record(self.entry.place)?;
            locations.entries.insert(self.pod.clone(), self.entry);
        }
        // A run that goes on needs this pod's place for the next.
        let is_urgent = is_removed || state.ended.is_none();
        let waited = self.began.elapsed();
        if locations.entries[&self.pod].place == FilesLocation::Pod {
            let is_being_fetched = File::create(FETCH_LOCK)?.try_lock().is_err();
            if is_urgent || (waited > CLIENT_TIME && !is_being_fetched) {
                self.hand_over(&locations)?;
            }
            return Ok(false);
        }
        // A pod that fails is replaced, and enough failures have the Job delete the pods that still hold files.
        let holds_files = |entry: &LocationEntry| {
            entry.place == FilesLocation::Pod || (entry.place == FilesLocation::InUse && waited < CLIENT_TIME)
        };
        let others_hold_files = locations.entries.values().any(holds_files);
        Ok(is_urgent
            || state.outcome() == Some(&Outcome::Succeeded)
            || !others_hold_files
            || waited > OTHERS_TIME)
    }

    /// Whether it is the lease of this pod's agent, which has died with it. A later pod on this machine may have the same
    /// address, but it writes later.
    fn has_held(&self, lease: &Lease) -> bool {
        let is_own = |address: &SocketAddr| UdpSocket::bind((address.ip(), 0)).is_ok();
        lease.holder_end.is_none()
            && lease.node == self.entry.node
            && self.lifetime.contains(&lease.renewed)
            && lease.addresses.iter().all(is_own)
    }

    /// Gives the files to the holder, or else has it start.
    fn hand_over(&self, locations: &FileLocations) -> Result<()> {
        let Some(holder) = &locations.holder else {
            let (job, start) = (names::holder(&self.store.name), json!({"spec": {"parallelism": 1}}));
            return block_on(async { Ok(self.store.cluster.patch::<Job>(&job, start).await.map(drop)?) });
        };
        let mut upload = Upload::begin(holder.address, &input::secret()?)?;
        upload.file(&format!("{}.tar", self.pod), |to| tree::pack(&written(&self.plan), to))?;
        if let Ok(mut log) = File::open(&self.log) {
            upload.file(&format!("{}.log", self.pod), |to| io::copy(&mut log, to).map(drop))?;
        }
        self.record(FilesLocation::Holder)
    }

    fn record(&self, place: FilesLocation) -> Result<()> {
        block_on(async {
            Ok(locations::write(&self.store, [(&self.pod, LocationEntry { place, ..self.entry })]).await?)
        })
    }
}
