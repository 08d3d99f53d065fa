//! Adds the scalars in a worker's TensorBoard event files to its metrics.
//!
//! Python's writers say which files they open. Others are looked for, on behalf of a role's first rank.

mod event_file;
mod files;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use self::files::WorkerFiles;
use super::hook::{Ending, Hook, NewWorker, Node, StartOrder};
use crate::folders;
use crate::worker::spawn::ProcessSpec;

const READ: Duration = Duration::from_secs(2);
/// A search is followed by a pause of this many times its length.
const THRIFT: u32 = 3_000;
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// For the folders that are not the run's own, when a worker has ended: a large project must not delay a restart.
const LAST_SEARCH: Duration = Duration::from_millis(5);

struct Worker {
    files: WorkerFiles,
    /// Where to search, and when next.
    places: Vec<PathBuf>,
    next_search: Instant,
    /// What has been read, and waits for the log forwarder.
    lines: Vec<u8>,
}

type Shared = Arc<Mutex<Worker>>;

#[derive(Default)]
pub(super) struct TensorBoard {
    /// None in a job of tasks.
    places: Option<Vec<PathBuf>>,
    workers: BTreeMap<u32, Shared>,
    due: Option<Instant>,
    is_reading: Arc<AtomicBool>,
}

impl Hook for TensorBoard {
    fn prepare(&mut self, _: &Node, StartOrder { start, .. }: &StartOrder, _: &mut ProcessSpec) {
        self.places = start.runner_config.is_none().then(|| folders::places(start));
    }

    fn before_spawn(&mut self, node: &Node, _: &ProcessSpec, NewWorker { assignment, .. }: &mut NewWorker) {
        let Some(places) = &self.places else { return };
        let files = WorkerFiles::new(node.spawner.scratch_file(
            assignment.rank,
            assignment.attempt,
            "runyard_probe.events",
        ));
        let places = if assignment.listens_on.is_some() { places.clone() } else { Vec::new() };
        let worker = Worker { files, places, next_search: Instant::now(), lines: Vec::new() };
        self.workers.insert(assignment.rank, Arc::new(Mutex::new(worker)));
        self.due.get_or_insert(Instant::now() + READ);
    }

    fn on_spawn(&mut self, _: &Node, rank: u32, pid: i32) {
        self.workers.get(&rank).into_iter().for_each(|worker| lock(worker).files.pid = pid);
    }

    fn on_worker_exit(&mut self, node: &Node, rank: u32, _: &mut Ending) {
        let Some(worker) = self.workers.remove(&rank) else { return };
        self.due.take_if(|_| self.workers.is_empty());
        node.log_forwarder.queue(move |pipes| {
            let places = std::mem::take(&mut lock(&worker).places);
            search(&worker, &places[..places.len().min(1)], folders::LONGEST_WALK);
            search(&worker, &places, LAST_SEARCH);
            read(&worker);
            pipes.add_metrics(rank, &std::mem::take(&mut lock(&worker).lines), false);
        });
    }

    fn deadline(&self) -> Option<Instant> {
        self.due
    }

    /// The files may be on a server that hangs, so they are read on a thread, and forwarded at the next turn.
    fn on_deadline(&mut self, node: &Node) {
        if self.is_reading.swap(true, Ordering::SeqCst) {
            self.due = Some(Instant::now() + READ);
            return;
        }
        for (rank, worker) in &self.workers {
            let (rank, lines) = (*rank, std::mem::take(&mut lock(worker).lines));
            if !lines.is_empty() {
                node.log_forwarder.queue(move |pipes| pipes.add_metrics(rank, &lines, false));
            }
        }
        self.due = Some(Instant::now() + READ);
        let (workers, is_reading) = (Vec::from_iter(self.workers.values().cloned()), self.is_reading.clone());
        let read_all = move || {
            workers.iter().for_each(search_and_read);
            is_reading.store(false, Ordering::SeqCst);
        };
        if std::thread::Builder::new().name("tensorboard".into()).spawn(read_all).is_err() {
            self.is_reading.store(false, Ordering::SeqCst);
        }
    }
}

fn search_and_read(worker: &Shared) {
    let (began, places) = (Instant::now(), lock(worker).places.clone());
    if began >= lock(worker).next_search {
        search(worker, &places, folders::LONGEST_WALK);
        lock(worker).next_search = began + (began.elapsed() * THRIFT).min(LONGEST_PAUSE);
    }
    read(worker);
}

fn search(worker: &Shared, places: &[PathBuf], time: Duration) {
    lock(worker).files.read_list();
    if !places.is_empty() && !lock(worker).files.has_listed {
        let mut found = Vec::new();
        folders::walk(&folders::roots(places), files::PREFIX, time, |file| found.push(file));
        found.sort_by(|a, b| a.path.cmp(&b.path));
        let files = &mut lock(worker).files;
        // A writer may have started during the search.
        files.read_list();
        found.into_iter().for_each(|file| files.offer(file));
    }
}

fn read(worker: &Shared) {
    let worker = &mut *lock(worker);
    worker.files.read_list();
    worker.lines.extend(worker.files.read());
}

fn lock(worker: &Shared) -> MutexGuard<'_, Worker> {
    worker.lock().unwrap_or_else(PoisonError::into_inner)
}
