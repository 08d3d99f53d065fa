//! Puts a task's items into its stage's command and variables.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;

use runyard_core::job::Command;
use runyard_core::plan::{ItemSource, StagePlan};
use runyard_core::template::{Filled, ITEM_VARIABLE, ItemCommand, Template};
use runyard_host::gpus::Gpus;
use runyard_host::program;
use runyard_tasks::{Grant, WHOLE};

/// Each is set to the task's CPUs, unless the job sets it.
const THREAD_VARIABLES: [&str; 7] = [
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
];
const OWN_VARIABLES: [&str; 5] =
    ["RUNYARD_TASK", ITEM_VARIABLE, "RUNYARD_ATTEMPT", "RUNYARD_TASK_CPUS", "RUNYARD_TASK_MEMORY"];

/// What all of a stage's tasks have in common.
pub(super) struct StageProcessSpec {
    /// None if the program is an item.
    path: Option<CString>,
    command: ItemCommand,
    inherited: Vec<CString>,
    thread_variables: Vec<&'static str>,
    search_path: Option<String>,
}

pub(super) struct TaskAttempt<'a> {
    pub name: &'a str,
    pub attempt: u32,
    pub items: Vec<&'a [u8]>,
    pub grant: &'a Grant,
}

pub(super) struct Invocation {
    pub path: CString,
    pub arguments: Vec<CString>,
    /// Beside [`StageProcessSpec::inherited`].
    pub env: Vec<CString>,
}

/// Planning has refused NUL characters, and no item has one.
fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
}

fn variable(name: &str, value: impl AsRef<[u8]>) -> CString {
    c_string([name.as_bytes(), b"=", value.as_ref()].concat())
}

fn resolve(command: &Command, search_path: Option<String>) -> Result<(CString, Vec<OsString>), String> {
    let here = std::env::current_dir().map_err(|error| format!("the working folder is gone: {error}"))?;
    let found = program::resolve(command, &here, search_path).map_err(|missing| {
        format!("{}; {}", missing.invalid.message, missing.invalid.help.unwrap_or_default())
    })?;
    Ok((c_string(found.path.into_os_string().into_vec()), found.arguments))
}

fn is_ours(name: &str, gpus: &Gpus) -> bool {
    OWN_VARIABLES.contains(&name) || name == gpus.variable
}

impl StageProcessSpec {
    /// `job_variables` are the names that the job declares.
    pub fn new(stage: &StagePlan, job_variables: &[String], gpus: &Gpus) -> Result<Self, String> {
        let search_path = runyard_host::variable(&[&stage.env], "PATH");
        let (path, words) = match &stage.command {
            Command::Words(words)
                if stage.items != ItemSource::None && Template::of_item(&words[0]).has_holes() =>
            {
                (None, words.clone())
            }
            command => {
                let (path, words) = resolve(command, search_path.clone())?;
                (Some(path), words.iter().map(|word| word.to_string_lossy().into_owned()).collect())
            }
        };
        let is_declared =
            |name: &str| stage.env.contains_key(name) || job_variables.iter().any(|other| other == name);
        let thread_variables: Vec<&str> =
            THREAD_VARIABLES.into_iter().filter(|name| !is_declared(name)).collect();
        let is_replaced = |name: &str| {
            is_ours(name, gpus) || thread_variables.contains(&name) || stage.env.contains_key(name)
        };
        let inherited = std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_replaced));
        Ok(Self {
            path,
            command: ItemCommand::new(stage, &words),
            inherited: inherited
                .map(|(name, value)| c_string([name.into_vec(), value.into_vec()].join(&b'=')))
                .collect(),
            thread_variables,
            search_path,
        })
    }

    pub fn inherited(&self) -> &[CString] {
        &self.inherited
    }

    pub fn invocation(&self, task: &TaskAttempt<'_>, gpus: &Gpus) -> Result<Invocation, String> {
        let Filled { arguments, variables } = self
            .command
            .fill(&task.items)
            .map_err(|refusal| format!("{}; {}", refusal.message, refusal.help.unwrap_or_default()))?;
        let mut arguments = Vec::from_iter(arguments.into_iter().map(c_string));
        let mut env = self.variables(task, gpus);
        let filled = variables.iter().filter(|(name, _)| name == ITEM_VARIABLE || !is_ours(name, gpus));
        env.extend(filled.map(|(name, value)| variable(name, value)));
        if let Some(path) = self.path.clone() {
            return Ok(Invocation { path, arguments, env });
        }
        let program = Command::Words(vec![arguments[0].to_string_lossy().into_owned()]);
        let (path, start) = resolve(&program, self.search_path.clone())?;
        arguments.splice(..1, start.into_iter().map(|word| c_string(word.into_vec())));
        Ok(Invocation { path, arguments, env })
    }

    fn variables(
        &self,
        TaskAttempt { name, attempt, grant, .. }: &TaskAttempt<'_>,
        gpus: &Gpus,
    ) -> Vec<CString> {
        let threads = (grant.cpus / WHOLE).max(1).to_string();
        let devices: Vec<&str> =
            grant.device_places().filter_map(|place| gpus.devices.get(place)).map(String::as_str).collect();
        let mut env = vec![
            variable("RUNYARD_TASK", name),
            variable("RUNYARD_ATTEMPT", attempt.to_string()),
            variable("RUNYARD_TASK_CPUS", &threads),
            variable("RUNYARD_TASK_MEMORY", grant.memory.to_string()),
            variable(gpus.variable, devices.join(",")),
        ];
        env.extend(self.thread_variables.iter().map(|name| variable(name, &threads)));
        env
    }
}
