//! What the client can tell of a job's tasks before it takes any node.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use runyard_backend::{Backend, Result};
use runyard_core::job::Command;
use runyard_core::plan::{ItemSource, StagePlan};
use runyard_core::template::ItemCommand;
use runyard_core::{At, Invalid, Plan, items};
use runyard_host::Environment;
use runyard_host::program;
use runyard_record::{KeptList, Record};

use crate::Client;
use crate::prepare::Prepared;

/// Lists of items that were read here, for nodes that see the record.
#[derive(Default)]
pub(super) struct Lists(Vec<(StagePlan, Vec<u8>)>);

impl Lists {
    pub fn keep_in(&self, record: &Record) -> io::Result<()> {
        self.0.iter().try_for_each(|(stage, list)| KeptList::new(&record.tasks_dir(), stage).keep(list))
    }
}

impl Client {
    /// Refuses what would fail once the nodes are there. It may read stdin, so call it once.
    pub(super) fn check_tasks(&self, prepared: &Prepared) -> Result<Lists> {
        let (plan, mut lists) = (&prepared.plan, Lists::default());
        let Some(tasks) = &plan.tasks else { return Ok(lists) };
        self.warn_without_journal(plan, prepared.backend.as_ref());
        for stage in &tasks.stages {
            check_program(stage, prepared, &self.environment)
                .map_err(|invalid| stage.blame(invalid.at("command")))?;
            if stage.is_first() {
                let list =
                    first_list(stage, prepared, &self.environment).map_err(|invalid| stage.blame(invalid))?;
                if let Some(item) = list.as_deref().and_then(padded_item) {
                    self.reporter
                        .warn(&format!("the item {item:?} begins or ends with a space, which is kept"));
                }
                lists.0.extend(list.map(|list| (stage.clone(), list)));
            }
        }
        Ok(lists)
    }

    pub(super) fn warn_without_journal(&self, plan: &Plan, backend: &dyn Backend) {
        if plan.tasks.as_ref().is_some_and(|tasks| !tasks.takes_calls)
            && let Some(warning) = backend.files().journal_warning(plan)
        {
            self.reporter.warn(warning);
        }
    }
}

/// A file's name may be like that, but it is more likely a slip.
fn padded_item(list: &[u8]) -> Option<String> {
    let padded = list.split(|byte| *byte == 0).find(|item| item.trim_ascii() != *item)?;
    Some(String::from_utf8_lossy(padded).into_owned())
}

/// As with roles: on another machine, only a relative path can be checked.
fn check_program(stage: &StagePlan, prepared: &Prepared, environment: &Environment) -> Result<(), Invalid> {
    let (Command::Words(words), role) = (&stage.command, &prepared.plan.roles[0]) else { return Ok(()) };
    let (name, here) = (&words[0], environment.folder()?);
    let is_checked = if prepared.capabilities.remote {
        let is_ours = Path::new(name).is_relative() && (name.contains('/') || name.ends_with(".py"));
        prepared.snapshot.is_some() && prepared.plan.setup.is_empty() && is_ours && !here.join(name).exists()
    } else {
        prepared.plan.setup_of(role).is_empty() && name != "runyard"
    };
    if is_checked && !name.contains("{}") {
        program::resolve(&stage.command, here, environment.under(&[&stage.env, &role.env], "PATH"))
            .map_err(|missing| missing.invalid)?;
    }
    Ok(())
}

/// None where the leader is to read it: the nodes may have files that this machine lacks.
fn first_list(
    stage: &StagePlan,
    prepared: &Prepared,
    environment: &Environment,
) -> Result<Option<Vec<u8>>, Invalid> {
    let (Prepared { plan, capabilities, snapshot, .. }, here) = (prepared, environment.folder()?);
    let (key, path) = match &stage.items {
        ItemSource::Lines(path) => ("lines", Path::new(path)),
        ItemSource::Glob(pattern) => ("glob", Path::new(pattern)),
        _ => return Ok(None),
    };
    let is_stream = key == "lines"
        && here.join(path).metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
        || path == "/dev/stdin";
    if is_stream && !capabilities.shared_folder {
        let invalid = Invalid::new("this backend's nodes cannot read a list from a pipe on this machine");
        return Err(invalid.help("save it to a file in this folder, which travels with the code").at(key));
    }
    let is_mounted = plan.mounts.iter().any(|mount| path.starts_with(&mount.target));
    let is_here = key == "lines" && capabilities.shared_folder && !is_mounted && here.join(path).exists();
    // The job's own setup lines may make the files.
    let sees_the_same =
        plan.setup.is_empty() && (!capabilities.remote || (path.is_relative() && snapshot.is_some()));
    if !is_here && !sees_the_same {
        ItemCommand::of(stage).check_for_any_item().at("command")?;
        return Ok(None);
    }
    let list = items::read(stage, here)?;
    if list.is_empty() {
        let name = if path == "/dev/stdin" { "stdin".into() } else { path.to_string_lossy() };
        return Err(Invalid::new(format!("{name} has no items")).help("give it one item a line").at(key));
    }
    let mut needed: Vec<&Path> = Vec::from_iter((key == "lines" && !is_here).then_some(path));
    needed.extend(
        list.split(|byte| *byte == 0)
            .filter(|item| key == "glob" && !item.is_empty())
            .map(|item| Path::new(OsStr::from_bytes(item))),
    );
    match snapshot.as_ref().and_then(|snapshot| needed.into_iter().find(|file| !snapshot.contains(file))) {
        Some(file) => Err(Invalid::new(format!(
            "{} is left out of the snapshot, in which the tasks run",
            file.display()
        ))
        .help("give a path that the nodes can see, or use --include or --in-place")
        .at(key)),
        None => Ok(capabilities.shared_folder.then_some(list)),
    }
}
