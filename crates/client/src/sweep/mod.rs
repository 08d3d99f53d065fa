//! Sweeps: one ordinary run for each point of a grid.

mod draft;
mod edits;
mod exports;
mod identity;
mod queue;
mod resume;
mod start;
mod status;
mod submit;

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::time::{Duration, Instant};

use runyard_backend::{Backend, Batches, Intent, Launched, Result, Urgency};
use runyard_core::Invalid;
use runyard_core::job::Point;
use runyard_core::state::RunState;
use runyard_record::{SweepHeader, SweepRecord, is_damage, remove_tree};

pub use self::draft::SweepDryRun;
pub use self::start::{Code, SweepOptions};
pub use self::status::{Goal, PointStatus, SweepStatus};
use crate::refresh::{self, RunView};
use crate::{Client, Removed, Run};

/// Records are read this often while a sweep is waited for, and less often if it is large.
const POLL: Duration = Duration::from_millis(100);
const POLL_PER_RUN: Duration = Duration::from_millis(1);

pub struct Sweep {
    client: Client,
    record: SweepRecord,
    header: SweepHeader,
    members: Vec<PointRun>,
    /// The runs that this handle has started or resumed.
    started: HashSet<String>,
    /// The records that it has warned of.
    damaged: HashSet<String>,
}

/// A point, and its run.
struct PointRun {
    key: String,
    values: Point,
    /// How many runs it has had.
    runs: u32,
    view: Option<RunView>,
}

impl PointRun {
    fn state(&self) -> Option<RunState> {
        self.view.as_ref().map(|view| view.state.run_state())
    }

    fn going(&self) -> Option<&RunView> {
        self.view.as_ref().filter(|view| view.state.ended.is_none())
    }
}

impl Client {
    /// Finds a sweep by its id, by a prefix that no run's id has, or as `last` if no run has been submitted since.
    pub fn find_sweep(&self, name: &str) -> Result<Option<Sweep>> {
        let (name, mut sweeps) = (name.trim().to_lowercase(), self.home.sweeps());
        let found = if name == "last" {
            let dated = sweeps
                .into_iter()
                .filter(SweepRecord::is_own)
                .filter_map(|sweep| Some((sweep.header().ok()?.submitted, sweep)));
            let last_run =
                || Some(self.home.find("last", &self.environment).ok()?.header().ok()?.launch.submitted);
            dated
                .max_by_key(|(time, _)| *time)
                .filter(|(time, _)| Some(*time) >= last_run())
                .map(|(_, sweep)| sweep)
        } else {
            sweeps.retain(|sweep| !name.is_empty() && sweep.id().starts_with(&name));
            let names_a_run =
                || self.home.records().is_ok_and(|runs| runs.iter().any(|run| run.id().starts_with(&name)));
            match (sweeps.iter().find(|sweep| sweep.id() == name), &sweeps[..]) {
                (Some(exact), _) => Some(exact.clone()),
                (None, []) => None,
                _ if names_a_run() => None,
                (None, [only]) => Some(only.clone()),
                (None, several) => {
                    let ids: Vec<&str> = several.iter().take(5).map(SweepRecord::id).collect();
                    return Err(Invalid::new(format!("`{name}` starts the ids of {} sweeps", several.len()))
                        .help(format!("type more of it, as in: {}", ids.join(", ")))
                        .into());
                }
            }
        };
        found.map(|record| Ok(Sweep::new(self.clone(), record.header()?, record))).transpose()
    }
}

impl Sweep {
    fn new(client: Client, header: SweepHeader, record: SweepRecord) -> Self {
        let member = |(key, values): (String, Point)| PointRun { key, values, runs: 0, view: None };
        let members = header.points.iter().cloned().map(member).collect();
        Self { client, record, header, members, started: HashSet::new(), damaged: HashSet::new() }
    }

    pub fn id(&self) -> &str {
        self.record.id()
    }

    /// See [`Backend::is_local`].
    pub fn is_local(&self) -> bool {
        self.backend().is_ok_and(|backend| backend.is_local())
    }

    fn backend(&self) -> Result<std::sync::Arc<dyn Backend>> {
        Ok(self.client.registry.find_again(&self.header.backend, self.header.built_in)?.build())
    }

    /// Finds each point's run, and reads its record. A point whose record is damaged has no run.
    fn load(&mut self) -> Result<()> {
        for member in &mut self.members {
            let (runs, record) = self.record.runs_of(&member.key)?;
            member.runs = runs;
            member.view = None;
            let Some(record) = record else { continue };
            match RunView::load(record.clone(), &self.client.environment) {
                Err(error) if is_damage(&error) => {
                    if record.dir().exists() && self.damaged.insert(record.id().to_owned()) {
                        self.client.reporter.warn(&format!("a point counts as not submitted: {error}"));
                    }
                }
                view => member.view = Some(view?),
            }
        }
        Ok(())
    }

    fn views(&mut self) -> Vec<&mut RunView> {
        self.members.iter_mut().filter_map(|member| member.view.as_mut()).collect()
    }

    /// Asks the backend once about all runs, and lets it clear up after those that have ended.
    fn ask(&mut self, backend: &dyn Backend) -> Result<()> {
        refresh::with(backend, self.views(), Intent::Reconcile);
        let keeps_nothing = !backend.needs_cleanup();
        for place in 0..self.members.len() {
            let Some(view) = self.members[place].view.as_ref().filter(|view| view.launched.record.is_own())
            else {
                continue;
            };
            if view.gone && keeps_nothing {
                // A release would ask the cluster again, for each run.
                view.mark_released();
            } else if !view.has_questions() && !view.is_released() {
                Run::new(&self.client, view.clone()).release();
                // A point whose files turn out to be lost has not succeeded.
                self.members[place].view.as_mut().map(RunView::reload).transpose()?;
            }
        }
        Ok(())
    }

    fn refresh(&mut self) -> Result<()> {
        self.load()?;
        self.ask(self.backend()?.as_ref())
    }

    /// Each point's state, and the latest metrics that its record has. It changes nothing, on disk or on the cluster.
    pub fn status(&self) -> Result<SweepStatus> {
        let mut copy = Self::new(self.client.clone(), self.header.clone(), self.record.clone());
        copy.load()?;
        refresh::with(self.backend()?.as_ref(), copy.views(), Intent::Read);
        copy.last_status()
    }

    /// Like [`Self::status`], after doing for each point what [`Run::fetch_logs`] does.
    pub fn reconcile(&mut self) -> Result<SweepStatus> {
        self.refresh()?;
        let backend = self.backend()?;
        for view in self
            .members
            .iter()
            .filter_map(PointRun::going)
            .filter(|view| view.state.progress.started.is_some())
        {
            if let Err(error) = backend.files().fetch_logs(&view.launched) {
                self.client.reporter.warn(&format!("the newest metrics could not be fetched: {error}"));
            }
        }
        self.summary(Intent::Reconcile)
    }

    /// Returns when no point is going, and gives `ended` each that ends meanwhile.
    pub fn wait(&mut self, mut ended: impl FnMut(&PointStatus)) -> Result<SweepStatus> {
        let backend = self.backend()?;
        let interval = backend.describe()?.poll_interval();
        self.load()?;
        let mut awaited: Vec<usize> =
            (0..self.members.len()).filter(|at| self.members[*at].going().is_some()).collect();
        let mut ask_at = Instant::now();
        loop {
            if Instant::now() >= ask_at {
                self.ask(backend.as_ref())?;
                ask_at = Instant::now() + interval;
            }
            for at in std::mem::take(&mut awaited) {
                let member = &mut self.members[at];
                match member.view.as_mut().map(RunView::reload) {
                    Some(Err(error)) if is_damage(&error) => member.view = None,
                    reloaded => reloaded.unwrap_or(Ok(()))?,
                }
                match &member.view {
                    Some(view) if view.has_questions() && !view.is_explanation_overdue() => awaited.push(at),
                    _ => ended(&PointStatus::of(member, Intent::Reconcile)?),
                }
            }
            if awaited.is_empty() {
                self.ask(backend.as_ref())?;
                return self.summary(Intent::Reconcile);
            }
            std::thread::sleep(POLL + POLL_PER_RUN * awaited.len().min(2_000) as u32);
            self.client.reporter.check_interrupted()?;
        }
    }

    /// Asks every point that is going to stop, and returns at once with their number.
    pub fn cancel(&mut self, urgency: Urgency) -> Result<usize> {
        self.record.ensure_own()?;
        self.load()?;
        // Another user may have started some of the same points.
        self.members
            .retain(|member| member.going().is_none_or(|view| view.launched.record.ensure_own().is_ok()));
        let going: Vec<&RunView> = self.members.iter().filter_map(PointRun::going).collect();
        // Those that wait go first, or they would start in the places that the others free.
        let (queued, launched): (Vec<&RunView>, Vec<&RunView>) =
            going.iter().partition(|view| view.is_queued());
        let rest = queued.into_iter().chain(launched).filter(|view| !view.note_cancel(urgency));
        let rest: Vec<&Launched> = rest.map(|view| &view.launched).collect();
        if !rest.is_empty() {
            self.backend()?.cancel_all(&rest, urgency)?;
        }
        Ok(going.len())
    }

    /// Leaves out the points that this handle did not start, as for a Ctrl-C that must spare other people's.
    pub fn keep_only_started(&mut self) {
        let is_ours = |view: &RunView| self.started.contains(view.launched.record.id());
        self.members.retain(|member| member.view.as_ref().is_some_and(is_ours));
    }

    /// Removes the sweep and its points' records, and with `output` their output folders too. A point that another
    /// sweep lists is kept.
    pub fn remove(mut self, output: bool, mut removed: impl FnMut(Removed) -> io::Result<()>) -> Result<()> {
        self.record.ensure_own()?;
        // On a full disk there may be no room for the lock, and removing must still work.
        let _turn = self.take_turn().ok();
        self.refresh()?;
        if self.members.iter().any(|member| member.going().is_some()) {
            let id = self.id();
            return Err(Invalid::new(format!("{id} is still going, so it cannot be removed"))
                .help(format!("end it first with `runyard cancel {id}`"))
                .into());
        }
        let home = self.record.home().clone();
        let mut others = home.sweeps();
        others.retain(|other| other.home().root() == home.root() && other.id() != self.record.id());
        for other in others {
            // A list that cannot be read may have any of them.
            let header = other.header().map_err(|error| {
                io::Error::new(error.kind(), format!("cannot tell which runs {} needs: {error}", other.id()))
            })?;
            let (keys, before) =
                (BTreeSet::from_iter(header.points.iter().map(|(key, _)| key)), self.members.len());
            self.members.retain(|member| member.view.is_none() || !keys.contains(&member.key));
            if before > self.members.len() {
                let (kept, id) = (before - self.members.len(), other.id());
                self.client.reporter.note(&format!("kept {kept} run(s) that {id} lists too"));
            }
        }
        let records = self.members.iter().filter_map(|member| Some(&member.view.as_ref()?.launched.record));
        for record in records.filter(|record| record.ensure_own().is_ok()) {
            removed(self.client.remove_record(record.clone(), output)?)?;
        }
        Ok(remove_tree(self.record.dir())?)
    }
}
