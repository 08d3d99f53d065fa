//! What is written to a record around a launch, whether the run is alone or a point of a sweep.

use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use runyard_backend::staging::snapshot;
use runyard_backend::{Backend, Error, Launched, Reporter, Result};
use runyard_backends::Origin;
use runyard_core::log_failure;
use runyard_core::state::{self, Outcome, State, Store};
use runyard_core::{Invalid, Plan};
use runyard_record::{Header, Home, Launch, Record, with_path};

use crate::prepare::Prepared;
use crate::refresh::RunView;

pub(super) fn new_launch(number: u32) -> Launch {
    Launch::new(number, runyard_host::host_name())
}

impl Prepared {
    /// For a new run. `plan` is its own, or like it.
    pub fn header(&self, plan: &Plan, record: &Record, launch: Launch) -> Header {
        let output_dir = self.backend.files().folders(plan, record).output_dir;
        let mut header = Header::new(&plan.name, &self.entry.name, output_dir, launch);
        (header.built_in, header.commit) = (self.entry.origin == Origin::BuiltIn, self.commit.clone());
        header.project = self.snapshot.as_ref().map(|snapshot| snapshot.scope().here());
        describe(&mut header, self.backend.as_ref(), plan, record);
        header
    }
}

/// Says what a plan runs, and where.
pub(super) fn describe(header: &mut Header, backend: &dyn Backend, plan: &Plan, record: &Record) {
    let commands = match &plan.tasks {
        Some(tasks) => Vec::from_iter(tasks.stages.iter().map(|stage| (&stage.name, &stage.command))),
        None => Vec::from_iter(plan.roles.iter().map(|role| (&role.name, &role.command))),
    };
    header.command = Some(match commands[..] {
        [(_, only)] => only.to_string(),
        _ => Vec::from_iter(commands.iter().map(|(name, command)| format!("{name}: {command}"))).join("; "),
    });
    header.work_dir = Some(backend.files().folders(plan, record).work_dir);
}

/// A client that was killed may have left a record whose snapshot it never finished.
pub(super) fn check_snapshot(Launched { record, header, .. }: &Launched, plan: &Plan) -> Result<()> {
    let code = record.code_dir();
    let work_dir = Path::new(&plan.placement.work_dir);
    // A run in its image's own folder has no snapshot, and a `code/` for the files that have come home.
    let needs_one =
        header.project.is_some() || (code.exists() && work_dir.is_absolute()) || work_dir.starts_with(&code);
    if needs_one && snapshot::is_missing(record) {
        let id = record.id();
        return Err(Invalid::new(format!("{id} has no whole snapshot of its code, so it cannot be resumed"))
            .help(format!(
                "its submission was cut short; submit it again, and remove this one with `runyard rm {id}`"
            ))
            .into());
    }
    Ok(())
}

impl RunView {
    /// A state that was damaged may be behind the header.
    pub fn next_launch(&self) -> u32 {
        self.state.launch.max(self.launched.header.launch.number) + 1
    }

    /// Takes a run that has ended for `launch`. Returns false if someone else has just done so.
    pub fn reopen(&self, launch: &Launch) -> Result<bool> {
        let mut store = self.launched.record.store();
        let before = store.load()?;
        if before.state.removed {
            let id = self.launched.record.id();
            return Err(Invalid::new(format!("{id} is being removed, so it cannot be resumed"))
                .help(format!("if that was cut short, finish it with `runyard rm {id}`"))
                .into());
        }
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
pub(super) fn refit(Launched { record, header, .. }: &Launched, has_shared_folder: bool) -> Result<()> {
    record.write_header(header).and_then(|()| record.repair_secret()).map_err(unwritable)?;
    if has_shared_folder {
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(&header.output_dir)
            .map_err(with_path(&header.output_dir))?;
    }
    Ok(())
}

pub(super) fn note_submitted(
    Launched { record, header, .. }: &mut Launched,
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

/// Ends a launch that no backend has taken.
pub(super) fn end_unstarted(record: &Record, launch: u32, outcome: &Outcome) {
    let close = |state: &mut State| {
        if state.launch == launch {
            state.close(outcome.clone());
        }
    };
    log_failure!(state::update(&mut record.store(), close), "cannot end a launch that never started");
}

/// Makes a new run's output folder, if that is not the home's. The home's one stays then, to keep the id taken.
pub(super) fn settle_output(record: &Record, header: &Header, has_shared_folder: bool) -> Result<()> {
    let (own, folder) = (Home::of(record).output_dir(record.id()), &header.output_dir);
    if !has_shared_folder {
        // The output folder is the cluster's.
        let _ = std::fs::remove_dir(own);
    } else if *folder != own {
        let make =
            folder.parent().map_or(Ok(()), fs_err::create_dir_all).and_then(|()| fs_err::create_dir(folder));
        make.map_err(|error| {
            Invalid::new(error.to_string()).help("give a folder that you can write to").at("output_dir")
        })?;
    }
    Ok(())
}

/// Removes all of a run that never started.
pub(super) fn discard(record: &Record) {
    let home = Home::of(record);
    let _ = record.header().map(|header| std::fs::remove_dir(header.output_dir));
    log_failure!(home.remove(record), "cannot remove the record of a run that never started");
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
