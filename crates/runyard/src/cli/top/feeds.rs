//! Threads that ask backends and read records, so that neither a slow cluster nor a slow disk holds up a key.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ratatui::crossterm::event::KeyCode;
use runyard_core::state::RunState;
use runyard_core::usage::{LONGEST_GAP, Total};

use crate::{Activity, Client, Status};

/// Between two listings, each of which asks a backend once about all its runs.
const LIST_PAUSE: Duration = Duration::from_secs(5);
const READ_PAUSE: Duration = Duration::from_secs(1);
/// A pause is also this many times as long as the reading before it, which grows with the nodes.
const PAUSE_FACTOR: u32 = 5;
const OUTPUT_LINES: usize = 100;

/// What reaches the view's loop.
pub(super) enum ViewMessage {
    Key(KeyCode),
    Resized,
    Suspend,
    Repaint,
    Quit(io::Result<u8>),
    Runs(Runs),
    Detail(Detail),
}

#[derive(Default)]
pub(super) struct Runs {
    /// Those that have not ended come first.
    pub runs: Vec<(Status, Option<Total>)>,
    pub trouble: Option<String>,
}

pub(super) struct Detail {
    pub id: String,
    pub activity: io::Result<Activity>,
}

type Chosen = Arc<Mutex<Option<Status>>>;

pub(super) struct Feeds {
    chosen: Chosen,
    changes: Sender<()>,
}

impl Feeds {
    pub fn start(client: Client, to: &Sender<ViewMessage>) -> Self {
        let (changes, changed) = mpsc::channel();
        let feeds = Self { chosen: Chosen::default(), changes };
        let [(chosen, sender), (same, another)] = [(); 2].map(|()| (feeds.chosen.clone(), to.clone()));
        std::thread::spawn(move || list(&client, &chosen, &sender));
        std::thread::spawn(move || read(&same, &changed, &another));
        feeds
    }

    pub fn choose(&self, run: Option<&Status>) {
        if let Ok(mut chosen) = self.chosen.lock()
            && chosen.as_ref() != run
        {
            *chosen = run.cloned();
            let _ = self.changes.send(());
        }
    }
}

fn current(chosen: &Chosen) -> Option<Status> {
    chosen.lock().ok()?.clone()
}

fn list(client: &Client, chosen: &Chosen, to: &Sender<ViewMessage>) {
    let (mut fetched, mut fetch_trouble) = (HashMap::<String, Instant>::new(), None);
    loop {
        let (mut runs, trouble) = match client.reconcile() {
            Ok(listing) => (listing.runs, listing.unreadable.first().map(ToString::to_string)),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        runs.sort_by_key(|run| (run.state.has_ended(), run.state == RunState::Pending));
        let running: Vec<Status> =
            runs.iter().filter(|run| run.state == RunState::Running).cloned().collect();
        let with_total = |run: Status| {
            let total = Activity::of(&run, 0).ok().and_then(|activity| activity.total);
            (run, total)
        };
        let runs = Runs {
            runs: runs.into_iter().map(with_total).collect(),
            trouble: fetch_trouble.take().or(trouble),
        };
        if to.send(ViewMessage::Runs(runs)).is_err() {
            return;
        }
        let listed = Instant::now();
        // Of the runs that are not shown, only the samples are wanted.
        let is_due = |run: &Status| fetched.get(&run.id).is_none_or(|time| time.elapsed() > LONGEST_GAP);
        let due: Vec<Status> = running.into_iter().filter(is_due).collect();
        let shown = current(chosen).filter(|shown| !due.iter().any(|run| run.id == shown.id));
        for run in shown.into_iter().chain(due) {
            if let Err(error) = client.fetch_logs_of(&run) {
                fetch_trouble = Some(format!("the newest logs of {} could not be fetched: {error}", run.id));
            }
            fetched.insert(run.id, Instant::now());
        }
        std::thread::sleep(LIST_PAUSE.saturating_sub(listed.elapsed()));
    }
}

fn read(chosen: &Chosen, changed: &Receiver<()>, to: &Sender<ViewMessage>) {
    let mut pause = READ_PAUSE;
    while changed.recv_timeout(pause) != Err(RecvTimeoutError::Disconnected) {
        changed.try_iter().for_each(drop);
        let Some(run) = current(chosen) else { continue };
        let began = Instant::now();
        let activity = Activity::of(&run, OUTPUT_LINES);
        pause = READ_PAUSE.max(began.elapsed() * PAUSE_FACTOR);
        let _ = to.send(ViewMessage::Detail(Detail { id: run.id, activity }));
    }
}
