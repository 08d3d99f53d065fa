//! One run, and what can be done to it.

use std::io::{self, PipeReader};
use std::sync::Arc;

use runyard_backend::{Backend, Intent, Result, Urgency, Watch};
use runyard_core::event::Event;
use runyard_core::{Invalid, Plan};
use runyard_record::metrics::Metrics;
use runyard_record::{Filter, Record};

use crate::refresh::{self, RunView};
use crate::{Client, Status};

pub struct Run {
    pub(super) client: Client,
    pub(super) view: RunView,
    pub(super) tethers: Vec<PipeReader>,
    pub(super) _attachment: Option<Watch>,
}

impl Run {
    pub(super) fn new(client: &Client, view: RunView) -> Self {
        Self { client: client.clone(), view, tethers: Vec::new(), _attachment: None }
    }

    pub(super) fn open(client: &Client, record: Record) -> io::Result<Self> {
        Ok(Self::new(client, RunView::load(record, &client.environment)?))
    }

    pub fn id(&self) -> &str {
        self.record().id()
    }

    pub fn record(&self) -> &Record {
        &self.view.launched.record
    }

    pub fn plan(&self) -> Result<Plan> {
        Ok(self.record().plan()?)
    }

    /// A second handle, such as for another thread to cancel with.
    pub fn share(&self) -> Self {
        Self::new(&self.client, self.view.clone())
    }

    pub(super) fn backend(&self) -> Result<Arc<dyn Backend>> {
        let header = &self.view.launched.header;
        Ok(self.client.registry.find_again(&header.backend, header.built_in)?.build())
    }

    /// See [`Backend::is_local`].
    pub fn is_local(&self) -> bool {
        self.backend().is_ok_and(|backend| backend.is_local())
    }

    /// The status as last seen, with no one asked.
    pub fn last_status(&self) -> Status {
        Status::of(&self.view)
    }

    fn refresh(&mut self, intent: Intent) -> Result<()> {
        self.view.reload()?;
        refresh::all(&self.client.registry, std::slice::from_mut(&mut self.view), intent);
        Ok(())
    }

    /// Reads the record, and asks the backend only what the record cannot say. It changes nothing, on disk or on the cluster.
    pub fn status(&self) -> Result<Status> {
        let mut copy = self.share();
        copy.refresh(Intent::Read)?;
        Ok(copy.last_status())
    }

    /// Like [`Self::status`], and acts on what it finds. It writes the end of a run whose agents have gone, lets the backend
    /// start a node again, and has it bring an ended run's files home and clear up.
    pub fn reconcile(&mut self) -> Result<Status> {
        self.refresh(Intent::Reconcile)?;
        if !self.view.has_questions() {
            self.release();
            self.view.reload()?;
        }
        Ok(self.last_status())
    }

    /// Lets the backend clear up after a run that has ended. What fails is tried again by the next command.
    pub(super) fn release(&self) {
        if self.view.state.ended.is_none() || self.view.is_released() || self.record().ensure_own().is_err() {
            return;
        }
        self.record().stdin(self.view.state.launch).remove();
        match self.backend().and_then(|backend| backend.release(&self.view.launched)) {
            Ok(()) => self.view.mark_released(),
            Err(error) => {
                self.client.reporter.warn(&format!("could not clear up after {}: {error}", self.id()))
            }
        }
    }

    /// Reconciles, and brings the record's logs up to date where nodes cannot write to it themselves.
    pub fn fetch_logs(&mut self) -> Result<()> {
        self.reconcile()?;
        if !self.view.is_released()
            && let Err(error) =
                self.backend().and_then(|backend| backend.files().fetch_logs(&self.view.launched))
        {
            self.client.reporter.warn(&format!("the newest logs could not be fetched: {error}"));
        }
        Ok(())
    }

    /// All that the record has of what the agents have told, in order. [`Self::fetch_logs`] brings it up to date.
    pub fn events(&self) -> Result<Vec<Event>> {
        Ok(self.record().reader(Filter::default()).events()?)
    }

    /// What the record has of the workers' metrics: whole series, or the latest values.
    pub fn metrics(&self) -> Result<Metrics> {
        Ok(self.record().metrics())
    }

    /// Asks the run to stop, and returns at once. A run that has ended is left as it is.
    pub fn cancel(&mut self, urgency: Urgency) -> Result<()> {
        self.record().ensure_own()?;
        self.view.reload()?;
        if self.view.state.ended.is_some() || self.view.note_cancel(urgency) {
            return Ok(());
        }
        self.backend()?.cancel(&self.view.launched, urgency)
    }

    pub(super) fn ensure_ended(&mut self, verb: &str) -> Result<()> {
        self.refresh(Intent::Reconcile)?;
        let (launch, state) = (self.view.state.launch, self.last_status().state);
        let state = if state.has_ended() {
            self.wait_for_launch(launch)?;
            if self.view.state.launch == launch {
                return Ok(());
            }
            "being resumed by someone else".to_owned()
        } else {
            state.to_string()
        };
        let id = self.id();
        Err(Invalid::new(format!("{id} is {state}, so it cannot be {verb}"))
            .help(format!("end it first with `runyard cancel {id}`"))
            .into())
    }
}
