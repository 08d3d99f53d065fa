//! What is written to a record around a launch, whether the run is alone or a point of a sweep.

use std::io;

use runyard_backends::{Launched, Reporter};
use runyard_core::record::{Home, Launch, Record, about};
use runyard_core::state::Store;

use super::refresh::View;
use crate::{Error, Result};

pub(super) fn new_launch(number: u32) -> Launch {
    Launch::new(number, runyard_agent::node::host_name())
}

impl View {
    /// A state that was damaged may be behind the header.
    pub fn next_launch(&self) -> u32 {
        self.state.launch.max(self.launched.header.launch.number) + 1
    }

    /// Takes a run that has ended for `launch`. Returns false if someone else has just done so.
    pub fn reopen(&self, launch: &Launch) -> Result<bool> {
        let mut store = self.launched.record.store();
        let before = store.load()?;
        if before.state.launch != self.state.launch {
            return Ok(false);
        }
        let mut after = before.state.resumed();
        (after.launch, after.resuming) = (launch.number, Some(launch.submitted));
        // The space comes first, so that a launch that fails can always be ended.
        let swapped = store.reserve_space().and_then(|()| store.swap(&before.version, &after));
        Ok(swapped.map_err(unwritable)?.is_some())
    }
}

/// Makes a record that was reopened fit for its new launch.
pub(super) fn refit(Launched { record, header }: &Launched, has_shared_folder: bool) -> Result<()> {
    record.write_header(header).and_then(|()| record.mend_secret()).map_err(unwritable)?;
    if has_shared_folder {
        std::fs::create_dir_all(&header.output_dir).map_err(about(&header.output_dir))?;
    }
    Ok(())
}

pub(super) fn note_submitted(
    Launched { record, header }: &mut Launched,
    backend_id: String,
    handle: serde_json::Value,
    reporter: &dyn Reporter,
) {
    let launch = &mut header.launch;
    (launch.submitter, launch.backend_id, launch.handle) = (None, Some(backend_id), handle);
    // The run is under way, and its backend can find it by the launch's tag.
    if let Err(error) = record.write_header(header) {
        reporter.warn(&format!("the run was submitted, but its record lacks the backend's id: {error}"));
    }
}

/// Removes all of a run that never started.
pub(super) fn discard(record: &Record) {
    let home = Home::of(record);
    let _ = home.remove(record);
    let _ = std::fs::remove_dir(home.output_dir(record.id()));
}

pub(super) fn unwritable(error: io::Error) -> Error {
    let fix = match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => "make that writable",
        _ => "free some space there",
    };
    Error::backend_with_help(
        format!("cannot write the run's record: {error}"),
        format!("{fix}, or set RUNYARD_HOME or the site's `runs_dir` to a folder that you can write to"),
    )
}
