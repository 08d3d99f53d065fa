//! Joins what the record says with what the backend says. The record comes first.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use nix::sys::statvfs::statvfs;
use nix::unistd::Pid;
use runyard_backend::{Backend, Intent, Launched, Nodes, Result, Urgency};
use runyard_backends::Registry;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::log_failure;
use runyard_core::state::{self, Outcome, State};
use runyard_host::Environment;
use runyard_record::{Record, read_end};

/// How long a backend has to explain an end that the agents could not.
pub(super) const EXPLANATION: Duration = Duration::from_secs(30);
/// How long a client on another machine may take to submit.
const SUBMISSION_TIME: SignedDuration = SignedDuration::from_mins(30);
const BACKEND_LOG_BYTES: u64 = 4 << 10;
const BACKEND_LOG_LINES: usize = 15;

#[derive(Debug, Clone)]
pub(super) struct RunView {
    pub launched: Launched,
    pub state: State,
    pub reason: Option<String>,
    /// The backend has said that no agent is left.
    pub gone: bool,
    /// When the backend was last asked.
    pub asked: Option<Instant>,
}

impl RunView {
    pub fn new(launched: Launched, state: State) -> Self {
        Self { launched, state, reason: None, gone: false, asked: None }
    }

    pub fn load(record: Record, environment: &Environment) -> io::Result<Self> {
        let (header, state) = (record.header()?, record.state()?);
        Ok(Self::new(Launched { record, header, environment: environment.clone() }, state))
    }

    /// Reads the record again. An end that could not be written to it is kept.
    pub fn reload(&mut self) -> io::Result<()> {
        let state = self.launched.record.state()?;
        if self.launched.header.launch.submitter.is_some()
            || state.launch != self.launched.header.launch.number
        {
            self.launched.header = self.launched.record.header()?;
        }
        self.gone &= state.launch == self.state.launch;
        // A success is taken back if its files turn out to be lost.
        if !self.gone || (state.ended.is_some() && self.state.outcome() == Some(&Outcome::Succeeded)) {
            // Why it was pending no longer holds.
            self.reason.take_if(|_| state.run_state() != self.state.run_state());
            self.state = state;
        }
        Ok(())
    }

    pub fn is_released(&self) -> bool {
        self.launched.record.released_mark(self.state.launch).exists()
    }

    /// Without the mark, the next command only releases the run again.
    pub fn mark_released(&self) {
        log_failure!(
            File::create(self.launched.record.released_mark(self.state.launch)),
            "cannot note a release"
        );
    }

    /// Whether the backend may know something that the record does not.
    pub fn has_questions(&self) -> bool {
        !self.gone && (self.state.ended.is_none() || (is_unexplained(&self.state) && !self.is_released()))
    }

    /// The backend has had its time to explain an end that the agents could not.
    pub fn is_explanation_overdue(&self) -> bool {
        self.state.ended.is_some_and(|ended| {
            Timestamp::now().duration_since(ended).as_secs() > EXPLANATION.as_secs() as i64
        })
    }

    /// It waits for its turn in a sweep, and its backend knows nothing of it.
    pub fn is_queued(&self) -> bool {
        let launch = &self.launched.header.launch;
        launch.queue.is_some() && launch.submitter.is_some() && launch.number == self.state.launch
    }

    /// Writes down that the run is to stop. Returns true if that has ended it, so the backend need not be told.
    pub fn note_cancel(&self, urgency: Urgency) -> bool {
        let is_waiting =
            |state: &State| self.is_queued() && state.lease.is_none() && state.launch == self.state.launch;
        // On a full disk, the backend's signal must do.
        let noted = state::update(&mut self.launched.record.store(), |state| {
            state.cancel |= state.ended.is_none();
            state.kill |= state.ended.is_none() && urgency == Urgency::Immediate;
            if is_waiting(state) {
                state.close(Outcome::Cancelled);
            }
        });
        let has_ended = noted.is_ok_and(|state| is_waiting(&state));
        if has_ended {
            self.mark_released();
        }
        has_ended
    }

    fn is_being_submitted(&self) -> bool {
        let launch = &self.launched.header.launch;
        if launch.number != self.state.launch {
            return self
                .state
                .resuming
                .is_some_and(|since| Timestamp::now().duration_since(since).as_secs() < 60);
        }
        launch.submitter.as_ref().is_some_and(|(host, pid)| {
            if let Some(queue) = &launch.queue {
                let is_locked = || File::open(queue).is_ok_and(|file| file.try_lock_shared().is_err());
                return *host != runyard_host::host_name() || is_locked();
            }
            let has_died = *host == runyard_host::host_name()
                && nix::sys::signal::kill(Pid::from_raw(*pid as i32), None) == Err(nix::Error::ESRCH);
            !has_died && Timestamp::now().duration_since(launch.submitted) < SUBMISSION_TIME
        })
    }

    fn apply(&mut self, backend: &dyn Backend, mut nodes: Result<Nodes>, intent: Intent) {
        (self.reason, self.asked) = (None, Some(Instant::now()));
        // An agent may have written the end just before it left, or the backend may have fetched it.
        let asked_about = self.state.launch;
        if self.reload().is_err() || self.state.launch != asked_about {
            return;
        }
        if intent == Intent::Read && nodes.is_ok() {
            match backend.live().read_state(&self.launched) {
                Ok(Some(state)) => self.state = state,
                Ok(None) => {}
                Err(error) => nodes = Err(error),
            }
        }
        match nodes {
            Ok(Nodes::Gone(theirs)) => self.close(theirs, intent),
            Ok(Nodes::Pending(reason)) => self.reason = reason,
            Ok(_) => {}
            Err(error) => self.reason = Some(format!("cannot ask {}: {error}", self.launched.header.backend)),
        }
    }

    fn close(&mut self, theirs: Option<Outcome>, intent: Intent) {
        let (launch, last_words) = (self.state.launch, backend_log(&self.launched));
        let was_queued = self.is_queued();
        // Agents that met a full disk could leave no last words.
        let is_full = statvfs(self.launched.record.dir())
            .is_ok_and(|disk| disk.blocks() > 0 && disk.blocks_available() == 0);
        let close = |state: &mut State| {
            if state.launch != launch {
                return;
            }
            if theirs.is_some() && is_unexplained(state) {
                state.progress.outcome.clone_from(&theirs);
            }
            let message = match state.progress.started {
                Some(_) => "every agent has gone without recording an end; they may have been killed",
                None if was_queued => "the process that was to start it in its turn has gone",
                None => "every agent has gone before the run began",
            };
            let message =
                message.to_owned() + if is_full { "; the disk under its record is full" } else { "" };
            state.close(
                theirs.clone().unwrap_or_else(|| Outcome::Lost(Cause::new(CauseKind::NodeLost, message))),
            );
            if let Some(Outcome::Failed(cause) | Outcome::Lost(cause)) = &mut state.progress.outcome
                && cause.rank.is_none()
                && cause.stderr.is_empty()
            {
                cause.stderr.clone_from(&last_words);
            }
        };
        match (intent == Intent::Reconcile).then(|| state::update(&mut self.launched.record.store(), close)) {
            Some(Ok(state)) => self.state = state,
            // The record may be read-only, or its disk full. The run has ended all the same.
            _ => close(&mut self.state),
        }
        self.gone = self.state.launch == launch;
        if intent == Intent::Reconcile {
            runyard_webhook::tell_untold_end(&self.launched.record, launch, None, &self.launched.environment);
        }
    }
}

/// Agents cannot see why a node was lost, nor who sent them a SIGTERM.
fn is_unexplained(state: &State) -> bool {
    match &state.progress.outcome {
        Some(Outcome::Cancelled) => !state.cancel,
        Some(Outcome::Failed(cause)) => {
            let was_gathering = cause.kind == CauseKind::Start && state.progress.started.is_none();
            cause.rank.is_none() && (cause.kind == CauseKind::NodeLost || was_gathering)
        }
        _ => false,
    }
}

/// The end of what the nodes printed outside of any worker.
fn backend_log(launched: &Launched) -> Vec<String> {
    let path = launched.record.backend_log(launched.header.launch.number);
    let (_, bytes) = read_end(&path, BACKEND_LOG_BYTES, |length| length).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.lines().filter(|line| !line.trim().is_empty()).tail(BACKEND_LOG_LINES).map(String::from).collect()
}

/// Asks one backend about those of these runs that it may know more of.
///
/// A plain read leaves a view ahead of its record, so it is for a copy that is then dropped.
pub(super) fn with(backend: &dyn Backend, views: Vec<&mut RunView>, intent: Intent) {
    let mut views: Vec<&mut RunView> =
        views.into_iter().filter(|view| view.has_questions() && !view.is_being_submitted()).collect();
    if !views.is_empty() {
        let runs = Vec::from_iter(views.iter().map(|view| &view.launched));
        let answers = match intent {
            Intent::Read => backend.observe(&runs),
            Intent::Reconcile => backend.reconcile(&runs),
        };
        views.iter_mut().zip(answers).for_each(|(view, nodes)| view.apply(backend, nodes, intent));
    }
}

pub(super) fn all(registry: &Registry, views: &mut [RunView], intent: Intent) {
    let backend_of = |Launched { header, .. }: &Launched| (header.backend.clone(), header.built_in);
    let views = views.iter_mut().filter(|view| view.has_questions());
    for ((name, built_in), views) in views.into_group_map_by(|view| backend_of(&view.launched)) {
        match registry.find_again(&name, built_in) {
            Ok(entry) => with(entry.build().as_ref(), views, intent),
            Err(invalid) => views.into_iter().for_each(|view| view.reason = Some(invalid.message.clone())),
        }
    }
}
