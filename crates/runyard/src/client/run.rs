//! One run, and what can be done to it.

use std::io::{self, PipeReader};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use runyard_backends::travel::{Binary, snapshot};
use runyard_backends::{Backend, Launched, Urgency, Watch, output};
use runyard_core::event::Event;
use runyard_core::record::metrics::Metrics;
use runyard_core::record::{Filter, Home, Record, about, is_damage};
use runyard_core::state::RunState;
use runyard_core::streams::Collected;
use runyard_core::{Invalid, Plan};
use serde::Serialize;

use super::refresh::{self, View};
use super::{Client, Status};
use crate::Result;

pub struct Run {
    pub(super) client: Client,
    pub(super) view: View,
    pub(super) tethers: Vec<PipeReader>,
    pub(super) _attachment: Option<Watch>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Removed {
    pub id: String,
    /// The output folder, if it was kept.
    pub output_dir: Option<PathBuf>,
    /// Where files that workers wrote to relative paths now are, if there were any.
    pub rescued: Option<PathBuf>,
}

impl Run {
    pub(super) fn open(client: Client, record: Record) -> io::Result<Self> {
        Ok(Self { client, view: View::load(record)?, tethers: Vec::new(), _attachment: None })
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
        Self { client: self.client.clone(), view: self.view.clone(), tethers: Vec::new(), _attachment: None }
    }

    pub(super) fn backend(&self) -> Result<Arc<dyn Backend>> {
        let header = &self.view.launched.header;
        Ok(self.client.registry.find_again(&header.backend, header.built_in)?.build())
    }

    /// The status as last seen, with no one asked.
    pub fn last_status(&self) -> Status {
        Status::of(&self.view)
    }

    /// Reads the record, and asks the backend only what the record cannot say.
    pub fn status(&mut self) -> Result<Status> {
        self.view.reload()?;
        refresh::all(&self.client.registry, std::slice::from_mut(&mut self.view));
        if !self.view.has_questions() {
            self.release();
        }
        Ok(self.last_status())
    }

    /// Lets the backend clear up after a run that has ended. What fails is tried again by the next command.
    pub(super) fn release(&self) {
        let mark = self.view.released_mark();
        if self.view.state.ended.is_none() || mark.exists() {
            return;
        }
        self.record().stdin(self.view.state.launch).remove();
        match self.backend().and_then(|backend| backend.release(&self.view.launched)) {
            Ok(()) => drop(std::fs::File::create(mark)),
            Err(error) => {
                self.client.reporter.warn(&format!("could not clear up after {}: {error}", self.id()))
            }
        }
    }

    /// Brings the record's logs up to date, where nodes cannot write to it themselves.
    pub fn fetch_logs(&mut self) -> Result<()> {
        self.status()?;
        if !self.view.released_mark().exists()
            && let Err(error) = self.backend().and_then(|backend| backend.fetch_logs(&self.view.launched))
        {
            self.client.reporter.warn(&format!("the newest logs could not be fetched: {error}"));
        }
        Ok(())
    }

    /// All that the agents have told, in order.
    pub fn events(&mut self) -> Result<Vec<Event>> {
        self.fetch_logs()?;
        let mut collected = Collected::default();
        self.record().reader(Filter::default()).read_events(&mut collected)?;
        Ok(collected.events)
    }

    /// What the workers have logged so far: whole series, or the latest values.
    pub fn metrics(&mut self) -> Result<Metrics> {
        self.fetch_logs()?;
        Ok(self.record().metrics())
    }

    /// Asks the run to stop, and returns at once. A run that has ended is left as it is.
    pub fn cancel(&mut self, urgency: Urgency) -> Result<()> {
        self.view.reload()?;
        if self.view.state.ended.is_some() || self.view.note_cancel(urgency) {
            return Ok(());
        }
        self.backend()?.cancel(&self.view.launched, urgency)
    }

    pub(super) fn ensure_ended(&mut self, verb: &str) -> Result<()> {
        self.view.reload()?;
        refresh::all(&self.client.registry, std::slice::from_mut(&mut self.view));
        let state = match self.last_status().state {
            state @ (RunState::Pending | RunState::Running) => state,
            _ => return self.wait().map(drop),
        };
        let id = self.id();
        Err(Invalid::new(format!("{id} is {state}, so it cannot be {verb}"))
            .help(format!("end it first with `runyard cancel {id}`"))
            .into())
    }

    /// Copies a file or folder from the output folder, as `cp -r` would. Returns where the copy is.
    pub fn copy(&self, path: &Path, destination: &Path) -> Result<PathBuf> {
        let Launched { header, .. } = &self.view.launched;
        let path: PathBuf = path
            .strip_prefix(&header.output_dir)
            .unwrap_or(path)
            .components()
            .filter(|part| *part != Component::CurDir)
            .collect();
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            let help = format!(
                "give a path within {}, such as {}:checkpoint.pt",
                header.output_dir.display(),
                self.id()
            );
            return Err(Invalid::new(format!("{} is outside the run's output folder", path.display()))
                .help(help)
                .into());
        }
        if destination.as_os_str().as_encoded_bytes().ends_with(b"/") {
            std::fs::create_dir_all(destination).map_err(about(destination))?;
        }
        let destination = path
            .file_name()
            .filter(|_| destination.is_dir())
            .map_or(destination.to_owned(), |name| destination.join(name));
        self.backend()?.copy_output(
            &self.view.launched,
            &path,
            &destination,
            self.client.reporter.as_ref(),
        )?;
        Ok(destination)
    }
}

impl Client {
    /// Removes the record of a run that has ended, and with `output` its output folder too.
    pub fn remove(&self, name: &str, output: bool) -> Result<Removed> {
        self.remove_record(self.home.find(name)?, output)
    }

    pub(super) fn remove_record(&self, record: Record, output: bool) -> Result<Removed> {
        let own_output = Home::of(&record).output_dir(record.id());
        let output_dir = match Run::open(self.clone(), record.clone()) {
            Ok(mut run) => {
                run.ensure_ended("removed")?;
                if output && run.view.launched.header.output_dir != own_output {
                    run.backend()?.remove_output(&run.view.launched, self.reporter.as_ref())?;
                }
                run.view.launched.header.output_dir
            }
            // A damaged record can only be removed.
            Err(error) if is_damage(&error) => own_output.clone(),
            Err(error) => return Err(error.into()),
        };
        let mut rescued = None;
        if output {
            output::remove(&own_output)?;
        } else if snapshot::remove_code(&record)? {
            std::fs::create_dir_all(&own_output).map_err(about(&own_output))?;
            let folder = rescued.insert(own_output.join("working-folder"));
            std::fs::rename(record.code_dir(), &folder).map_err(about(folder))?;
        }
        self.home.remove(&record)?;
        Binary::prune(&super::binary_cache(&record));
        Ok(Removed { id: record.id().to_owned(), output_dir: (!output).then_some(output_dir), rescued })
    }
}
