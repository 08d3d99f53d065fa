//! Makes or reopens the records of a batch of points, hands them over, and takes back those that were not taken.

use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use runyard_backend::batch::{self, Batch};
use runyard_backend::staging::packed::Packed;
use runyard_backend::staging::{Binary, snapshot};
use runyard_backend::{
    Backend, Batches, Capabilities, Error, Launched, Reporter, Request, Result, Submitted,
};
use runyard_core::Plan;
use runyard_core::state::{Outcome, RunState};
use runyard_record::{Launch, Record};

use super::queue::{self, QueueFile};
use super::{PointRun, Sweep};
use crate::binary_cache;
use crate::launch::{
    check_snapshot, describe, discard, end_unstarted, new_launch, note_submitted, refit, unwritable,
};
use crate::prepare::Prepared;

pub(super) fn launch(number: u32, batch: &str, place: usize) -> Launch {
    let mut launch = new_launch(number);
    launch.tag = batch::tag(batch, place);
    launch
}

pub(super) struct BatchSubmission {
    backend: Arc<dyn Backend>,
    capabilities: Capabilities,
    binary: Binary,
    tag: String,
    /// The caller stays, and so can bring the points' files home.
    foreground: bool,
    pub withholds_stdin: bool,
    /// Where the backend cannot hold runs back itself.
    queue: Option<QueueFile>,
    entries: Vec<PendingPoint>,
}

struct PendingPoint {
    /// Among the sweep's points.
    place: usize,
    launched: Launched,
    plan: Plan,
    /// How a run that is resumed had ended.
    earlier: Option<Outcome>,
}

impl BatchSubmission {
    pub fn new(
        sweep: &Sweep,
        backend: Arc<dyn Backend>,
        plan: &Plan,
        binary: Binary,
        foreground: bool,
    ) -> Result<Self> {
        let (tag, capabilities) = (batch::new_tag(), backend.describe()?.capabilities);
        let is_queued = queue::is_needed(backend.as_ref(), plan, &sweep.header);
        let queue =
            is_queued.then(|| QueueFile::create(sweep.record.dir(), &tag)).transpose().map_err(unwritable)?;
        Ok(Self {
            backend,
            capabilities,
            binary,
            tag,
            foreground,
            withholds_stdin: false,
            queue,
            entries: Vec::new(),
        })
    }

    fn launch(&self, number: u32) -> Launch {
        let mut launch = launch(number, &self.tag, self.entries.len());
        launch.withholds_stdin = self.withholds_stdin;
        launch.queue = self.queue.as_ref().map(|queue| queue.path.clone());
        launch
    }

    /// Returns false if the plan's id is taken. A point that someone else has just started is passed over.
    pub fn add_new(
        &mut self,
        sweep: &Sweep,
        place: usize,
        plan: &Plan,
        prepared: &Prepared,
        commit: Option<String>,
        add_code: &dyn Fn(&Record) -> io::Result<()>,
    ) -> Result<bool> {
        let (home, PointRun { key, runs, .. }) = (sweep.record.home(), &sweep.members[place]);
        let Some(record) = home.claim(&plan.run_id).map_err(unwritable)? else { return Ok(false) };
        let mut header = prepared.header(plan, &record, self.launch(0));
        (header.commit, header.sweep) = (commit, Some(sweep.id().to_owned()));
        crate::launch::settle_output(&record, &header, self.capabilities.shared_folder)
            .inspect_err(|_| discard(&record))?;
        // The claim comes last, so that a point never has half a record.
        let claimed = add_code(&record)
            .and_then(|()| record.fill(&header, plan))
            .and_then(|()| sweep.record.claim(key, *runs, &record));
        if !matches!(claimed, Ok(true)) {
            discard(&record);
            return claimed.map(|_| true).map_err(unwritable);
        }
        self.entries.push(PendingPoint {
            place,
            launched: Launched { record, header, environment: sweep.client.environment.clone() },
            plan: plan.clone(),
            earlier: None,
        });
        Ok(true)
    }

    /// A point that someone else has just resumed is passed over.
    pub fn add_resumed(
        &mut self,
        sweep: &Sweep,
        place: usize,
        plan: Plan,
        code: Option<&Packed>,
    ) -> Result<()> {
        let Some(view) = &sweep.members[place].view else { return Ok(()) };
        let Launched { record, mut header, environment } = view.launched.clone();
        if record.ensure_own().is_err() {
            sweep
                .client
                .reporter
                .warn(&format!("only its owner can resume {}; --rerun starts runs of your own", record.id()));
            return Ok(());
        }
        let reporter = sweep.client.reporter.as_ref();
        snapshot::settle(&record, reporter)?;
        if code.is_none() {
            check_snapshot(&view.launched, &plan)?;
        }
        describe(&mut header, self.backend.as_ref(), &plan, &record);
        header.commit = code.and_then(Packed::commit).or(header.commit);
        (header.launch, header.sweep) = (self.launch(view.next_launch()), Some(sweep.id().to_owned()));
        if !view.reopen(&header.launch)? {
            return Ok(());
        }
        let launched = Launched { record: record.clone(), header, environment };
        let written = record
            .write_plan(&plan)
            .map_err(unwritable)
            .and_then(|()| refit(&launched, self.capabilities.shared_folder));
        self.entries.push(PendingPoint { place, launched, plan, earlier: view.state.outcome().cloned() });
        written?;
        Ok(code.map_or(Ok(()), |code| code.replace_in(&record, reporter))?)
    }

    /// Has `add` enrol points, and submits them.
    pub fn carry_out(
        mut self,
        sweep: &mut Sweep,
        add: impl FnOnce(&Sweep, &mut Self) -> Result<()>,
    ) -> Result<()> {
        let going: Vec<Launched> =
            sweep.members.iter().filter_map(|member| Some(member.going()?.launched.clone())).collect();
        let mut taken = 0;
        let result = add(sweep, &mut self).and_then(|()| self.hand_over(sweep, &going, &mut taken));
        let (taken, left) = self.entries.split_at(taken);
        left.iter().for_each(|entry| entry.take_back(sweep));
        if let Some(entry) = left.first() {
            Binary::prune(&binary_cache(&entry.launched.record));
        }
        sweep.started.extend(taken.iter().map(|entry| entry.plan.run_id.clone()));
        let (reporter, id) = (sweep.client.reporter.clone(), sweep.id().to_owned());
        let rest = format!("{} of {} points are not submitted", left.len(), sweep.members.len());
        match result {
            Ok(()) => {}
            Err(Error::Full(limit)) if taken.len() + going.len() > 0 => {
                reporter.warn(&format!("{limit}, so {rest}; run this command again when some have ended"));
            }
            // The caller sees the interruption, and has the sweep to cancel.
            Err(Error::Interrupted) if !taken.is_empty() => {}
            Err(error) if taken.is_empty() => return Err(error),
            Err(error) => {
                reporter
                    .warn(&format!("{rest}, and the others go on as {id}; this command submits the rest"));
                return Err(error);
            }
        }
        let resumed = taken.iter().filter(|entry| entry.earlier.is_some()).count();
        let is_skipped = |(place, member): &(usize, &PointRun)| {
            member.state() == Some(RunState::Succeeded)
                && self.entries.binary_search_by_key(place, |entry| entry.place).is_err()
        };
        let counts = [
            (taken.len() - resumed, "submitted"),
            (resumed, "resumed"),
            (going.len(), "still going"),
            (sweep.members.iter().enumerate().filter(is_skipped).count(), "already succeeded"),
        ];
        let counts =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
        let limit = sweep.header.max_parallel.filter(|_| !taken.is_empty());
        let limit = limit.map(|limit| format!("at most {limit} at a time"));
        let (backend, size) = (&sweep.header.backend, sweep.members.len());
        reporter.note(&format!(
            "{id} has {size} point(s) on {backend}: {}",
            Vec::from_iter(counts.chain(limit)).join(", ")
        ));

        // Later than any of its runs, so that `last` means the sweep.
        sweep.header.submitted = Timestamp::now();
        if let Err(error) = sweep.record.write_header(&sweep.header) {
            reporter.warn(&format!("`last` may not mean {id}: {error}"));
        }
        sweep.load()
    }

    fn hand_over(&mut self, sweep: &Sweep, going: &[Launched], taken: &mut usize) -> Result<()> {
        if self.entries.is_empty() {
            return Ok(());
        }
        if let Some(queue) = &mut self.queue {
            queue.hand_over(
                sweep,
                self.backend.as_ref(),
                self.entries.iter().map(|entry| &entry.launched),
            )?;
            *taken = self.entries.len();
            return Ok(());
        }
        let (reporter, mut requests) = (Once::new(sweep.client.reporter.as_ref()), Vec::new());
        for PendingPoint { launched: Launched { record, header, environment }, plan, .. } in &self.entries {
            if self.capabilities.remote && self.capabilities.shared_folder {
                self.binary.stage(record, &binary_cache(record))?;
            }
            let mut request =
                Request::new(plan, record, &header.launch, &self.binary, environment, &reporter);
            request.foreground = self.foreground && !self.capabilities.shared_folder;
            requests.push(request);
        }
        let (dir, limit) = (sweep.record.dir(), sweep.header.max_parallel);
        let batch = Batch { sweep: sweep.id(), tag: &self.tag, dir, requests: &requests, limit, going };
        self.backend.submit_batch(&batch, &mut |Submitted { backend_id, handle, .. }| {
            let Some(entry) = self.entries.get(*taken) else { return };
            note_submitted(&mut entry.launched.clone(), backend_id, handle, &reporter);
            *taken += 1;
        })
    }
}

impl PendingPoint {
    fn take_back(&self, sweep: &Sweep) {
        let (record, PointRun { key, runs, .. }) = (&self.launched.record, &sweep.members[self.place]);
        match &self.earlier {
            Some(outcome) => end_unstarted(record, self.launched.header.launch.number, outcome),
            None => {
                sweep.record.release(key, *runs);
                discard(record);
            }
        }
    }
}

/// A backend has the same to say of every point.
struct Once<'a> {
    reporter: &'a dyn Reporter,
    noted: std::sync::Mutex<std::collections::HashSet<String>>,
}

impl<'a> Once<'a> {
    fn new(reporter: &'a dyn Reporter) -> Self {
        Self { reporter, noted: Default::default() }
    }

    fn is_new(&self, message: &str) -> bool {
        self.noted.lock().is_ok_and(|mut noted| noted.insert(message.to_owned()))
    }
}

impl Reporter for Once<'_> {
    fn note(&self, message: &str) {
        if self.is_new(message) {
            self.reporter.note(message);
        }
    }

    fn warn(&self, message: &str) {
        if self.is_new(message) {
            self.reporter.warn(message);
        }
    }

    fn progress(&self, step: &str, done: u64, total: u64) {
        self.reporter.progress(step, done, total);
    }

    fn is_interrupted(&self) -> bool {
        self.reporter.is_interrupted()
    }
}
