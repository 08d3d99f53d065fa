//! Adds the scalars in a worker's TensorBoard event files to its metrics.
//!
//! Python's writers say which files they open. Others are looked for, on behalf of a role's first rank.

mod event_file;
mod files;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use runyard_core::sync::lock;

use self::files::WorkerFiles;
use crate::folders;
use crate::hooks::hook::Node;

const READ: Duration = Duration::from_secs(2);
/// A search is followed by a pause of this many times its length, and of this part of the worker's age.
const PAUSE_FACTOR: u32 = 3_000;
const AGE_PER_SEARCH: u32 = 4;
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
    workers: BTreeMap<u32, Shared>,
    read: Option<Instant>,
    reader: Option<JoinHandle<()>>,
}

impl TensorBoard {
    pub fn add(
        &mut self,
        rank: u32,
        pid: i32,
        list: Option<PathBuf>,
        places: Vec<PathBuf>,
        began: SystemTime,
    ) {
        let files = WorkerFiles::new(pid, began, list);
        let worker = Worker { files, places, next_search: Instant::now() + READ, lines: Vec::new() };
        self.workers.insert(rank, Arc::new(Mutex::new(worker)));
    }

    pub fn finish(&mut self, node: &Node, rank: u32) {
        let Some(worker) = self.workers.remove(&rank) else { return };
        node.log_forwarder.queue(move |pipes| {
            let places = std::mem::take(&mut lock(&worker).places);
            search(&worker, &places[..places.len().min(1)], folders::LONGEST_WALK);
            search(&worker, &places, LAST_SEARCH);
            read(&worker);
            pipes.add_metrics(rank, &std::mem::take(&mut lock(&worker).lines), false);
        });
    }

    /// The files may be on a server that hangs, so they are read on a thread, and forwarded at the next turn.
    pub fn look(&mut self, node: &Node) {
        let is_reading = self.reader.as_ref().is_some_and(|reader| !reader.is_finished());
        if is_reading || self.read.is_some_and(|time| time.elapsed() < READ) {
            return;
        }
        self.read = Some(Instant::now());
        let mut due = Vec::new();
        for (&rank, shared) in &self.workers {
            let mut worker = lock(shared);
            let lines = std::mem::take(&mut worker.lines);
            if !lines.is_empty() {
                node.log_forwarder.queue(move |pipes| pipes.add_metrics(rank, &lines, false));
            }
            let is_searching = !worker.places.is_empty() && Instant::now() >= worker.next_search;
            due.extend((is_searching || worker.files.has_any()).then(|| shared.clone()));
        }
        if !due.is_empty() {
            let read_all = move || due.iter().for_each(search_and_read);
            self.reader = std::thread::Builder::new().name("tensorboard".into()).spawn(read_all).ok();
        }
    }
}

fn search_and_read(worker: &Shared) {
    let (began, places) = (Instant::now(), lock(worker).places.clone());
    if began >= lock(worker).next_search {
        search(worker, &places, folders::LONGEST_WALK);
        let age = lock(worker).files.began.elapsed().unwrap_or_default();
        let pause = (began.elapsed() * PAUSE_FACTOR).max(age / AGE_PER_SEARCH);
        lock(worker).next_search = began + pause.min(LONGEST_PAUSE);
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
