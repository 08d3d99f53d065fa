//! Waits for a run to end, delivering its output on the way.

use std::io::{BufRead, BufReader, PipeReader};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use runyard_backend::{Intent, Result};
use runyard_core::streams::Streams;
use runyard_record::{Reader, Record};

use crate::refresh::{self, EXPLANATION};
use crate::{Run, Status};

/// Closing an inotify instance takes longer than a short run does, so the first moments are polled.
const UNWATCHED: Duration = Duration::from_millis(300);
const UNWATCHED_POLL: Duration = Duration::from_millis(20);
/// Another host's writes to a shared folder raise no event here.
const POLL: Duration = Duration::from_millis(200);
/// Output is gathered for this long, so that a chatty run does not keep the client busy.
const GATHER: Duration = Duration::from_millis(5);
/// Lines of a transcript held in memory.
const BACKLOG: usize = 1_024;

enum Wake {
    Record,
    Backend,
    /// A line that an agent could not write to the record.
    Spilled(Vec<u8>),
    TetherClosed,
}

impl Run {
    /// Returns when the run has ended and its nodes are released.
    pub fn wait(&mut self) -> Result<Status> {
        self.watch(None, None)
    }

    /// Like [`Self::wait`], but returns as soon as someone has resumed the run.
    pub(super) fn wait_for_launch(&mut self, launch: u32) -> Result<Status> {
        self.watch(None, Some(launch))
    }

    /// Like [`Self::wait`], and delivers all that `reader` has yet to read. `to` is flushed whenever it has caught up.
    pub fn follow(&mut self, reader: &mut Reader, to: &mut dyn Streams) -> Result<Status> {
        self.watch(Some((reader, to)), None)
    }

    fn watch(
        &mut self,
        mut output: Option<(&mut Reader, &mut dyn Streams)>,
        only: Option<u32>,
    ) -> Result<Status> {
        self.view.reload()?;
        if self.view.has_questions() || !self.tethers.is_empty() {
            self.until_ended(&mut output, only)?;
        }
        let fetched = self.fetch_files();
        if fetched.is_ok() {
            self.release();
            self.view.reload()?;
        }
        if let Some((reader, to)) = output {
            reader.read_to_end(to)?;
            to.flush()?;
        }
        fetched.map(|()| self.last_status())
    }

    /// A release does this too, but only warns if it fails. Whoever has waited for the run counts on its files.
    fn fetch_files(&self) -> Result<()> {
        if self.view.state.ended.is_none() || self.view.is_released() {
            return Ok(());
        }
        // The release says so if the backend has been uninstalled.
        let Ok(backend) = self.backend() else { return Ok(()) };
        backend.files().fetch_files(&self.view.launched, self.client.reporter.as_ref())
    }

    fn until_ended(
        &mut self,
        output: &mut Option<(&mut Reader, &mut dyn Streams)>,
        only: Option<u32>,
    ) -> Result<()> {
        let backend = self.backend()?;
        let interval = backend.describe()?.poll_interval();
        let (waker, wakes) = mpsc::sync_channel(BACKLOG);
        let mut tethers = self.tethers.len();
        self.tethers.drain(..).for_each(|tether| read_tether(tether, waker.clone()));
        let to_us = waker.clone();
        let _watch = backend
            .live()
            .watch(&self.view.launched, Arc::new(move || drop(to_us.try_send(Wake::Backend))))?;

        let began = Instant::now();
        // There is nothing to ask about a run that was submitted just now.
        let is_fresh =
            jiff::Timestamp::now().duration_since(self.view.launched.header.launch.submitted).as_secs() < 1;
        let first = began + if is_fresh { Duration::from_secs(1) } else { Duration::ZERO };
        let mut ask_at = self.view.asked.map_or(first, |asked| asked + interval);
        let (mut watcher, mut ended_at, mut told, mut spilled) = (None, None, None, Vec::<Vec<u8>>::new());
        loop {
            self.view.reload()?;
            if only.is_some_and(|launch| launch != self.view.state.launch) {
                return Ok(());
            }
            if Instant::now() >= ask_at {
                refresh::with(backend.as_ref(), vec![&mut self.view], Intent::Reconcile);
                ask_at = Instant::now() + interval;
            }
            if let Some(reason) = self
                .last_status()
                .reason
                // Whoever reads the output has the agents' own account of why they wait.
                .filter(|_| output.is_none() || self.view.reason.is_some())
                .filter(|reason| self.view.state.ended.is_none() && told.as_ref() != Some(reason))
            {
                self.client.reporter.note(&format!(
                    "{} is {}: {reason}",
                    self.id(),
                    self.view.state.run_state()
                ));
                told = Some(reason);
            }
            if let Some((reader, to)) = output {
                reader.read(*to)?;
                spilled.iter().try_for_each(|line| reader.read_transcript_line(line, *to))?;
                to.flush()?;
            }
            if self.view.state.ended.is_some() {
                let is_overdue =
                    ended_at.get_or_insert_with(Instant::now).elapsed() > EXPLANATION && spilled.is_empty();
                if is_overdue || (tethers == 0 && !self.view.has_questions()) {
                    return Ok(());
                }
            }

            spilled.clear();
            if watcher.is_none() && began.elapsed() > UNWATCHED {
                watcher = Some(watch_record(self.record(), output.is_some(), waker.clone()));
            }
            let first = wakes.recv_timeout(if watcher.is_some() { POLL } else { UNWATCHED_POLL }).ok();
            if matches!(first, Some(Wake::Record)) {
                std::thread::sleep(GATHER);
            }
            for wake in first.into_iter().chain(wakes.try_iter().take(BACKLOG)) {
                match wake {
                    Wake::Record => {}
                    Wake::Spilled(line) => spilled.push(line),
                    Wake::Backend => ask_at = Instant::now(),
                    Wake::TetherClosed => (tethers, ask_at) = (tethers - 1, Instant::now()),
                }
            }
        }
    }
}

fn read_tether(tether: PipeReader, waker: SyncSender<Wake>) {
    std::thread::spawn(move || {
        let lines = BufReader::new(tether).split(b'\n').map_while(|line| line.ok().map(Wake::Spilled));
        let _ = lines.chain([Wake::TetherClosed]).try_for_each(|wake| waker.send(wake));
    });
}

/// None if the user's inotify instances are used up. Polling goes on either way.
fn watch_record(record: &Record, with_output: bool, waker: SyncSender<Wake>) -> Option<RecommendedWatcher> {
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        // Our own reading raises events too.
        if event.is_ok_and(|event| !event.kind.is_access()) {
            let _ = waker.try_send(Wake::Record);
        }
    })
    .ok()?;
    for dir in [record.state_dir()].into_iter().chain(with_output.then(|| record.agents_dir())) {
        watcher.watch(&dir, RecursiveMode::NonRecursive).ok()?;
    }
    Some(watcher)
}
