//! Puts a task's items into its stage's command and variables. No shell ever reads an item as code.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use runyard_core::job::Command;
use runyard_core::limits;
use runyard_core::plan::{ItemSource, StagePlan};
use runyard_core::template::Holes;
use runyard_tasks::{Grant, WHOLE};

use crate::node::gpus::Gpus;
use crate::node::{self, program};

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
    ["RUNYARD_TASK", "RUNYARD_ITEM", "RUNYARD_ATTEMPT", "RUNYARD_TASK_CPUS", "RUNYARD_TASK_MEMORY"];
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "ksh", "zsh"];

/// What all of a stage's tasks have in common.
pub(super) struct Recipe {
    /// None if the program is an item.
    path: Option<CString>,
    words: Vec<Holes>,
    /// The place of the word that a shell reads as code.
    script: Option<usize>,
    inherited: Vec<CString>,
    declared: Vec<(String, Holes)>,
    thread_variables: Vec<&'static str>,
    search_path: Option<String>,
    is_batched: bool,
}

pub(super) struct Task<'a> {
    pub name: &'a str,
    pub attempt: u32,
    pub items: Vec<&'a [u8]>,
    pub grant: &'a Grant,
}

pub(super) struct Invocation {
    pub path: CString,
    pub arguments: Vec<CString>,
    /// Beside [`Recipe::inherited`].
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

/// The place of the script in `sh -c SCRIPT`, also behind a program such as `env` or `timeout`.
fn script_among(words: &[String]) -> Option<usize> {
    let is_shell = |word: &String| {
        Path::new(word).file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell))
    };
    let is_c = |word: &String| {
        word.strip_prefix('-').is_some_and(|flags| !flags.starts_with('-') && flags.contains('c'))
    };
    let mut rest =
        words.iter().enumerate().skip_while(|(_, word)| !is_shell(word)).skip_while(|(_, word)| !is_c(word));
    // A script that is nothing but the item is meant to be run.
    rest.find(|(_, word)| !word.starts_with('-')).filter(|(_, word)| *word != "{}").map(|(place, _)| place)
}

impl Recipe {
    /// `job_variables` are the names that the job declares.
    pub fn new(stage: &StagePlan, job_variables: &[String], gpus: &Gpus) -> Result<Self, String> {
        let holes =
            |text: &str| if stage.items == ItemSource::None { Holes::none_in(text) } else { Holes::of(text) };
        let search_path = node::variable(&[&stage.env], "PATH");
        let (path, words) = match &stage.command {
            Command::Words(words) if holes(&words[0]).count() > 0 => (None, words.clone()),
            command => {
                let (path, words) = resolve(command, search_path.clone())?;
                (Some(path), words.iter().map(|word| word.to_string_lossy().into_owned()).collect())
            }
        };
        let is_declared =
            |name: &str| stage.env.contains_key(name) || job_variables.iter().any(|other| other == name);
        let thread_variables: Vec<&str> =
            THREAD_VARIABLES.into_iter().filter(|name| !is_declared(name)).collect();
        let is_ours = |name: &str| {
            OWN_VARIABLES.contains(&name) || name == gpus.variable || name.starts_with("RUNYARD_ITEM_")
        };
        let is_replaced =
            |name: &str| is_ours(name) || thread_variables.contains(&name) || stage.env.contains_key(name);
        let inherited = std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_replaced));
        Ok(Self {
            path,
            script: script_among(&words),
            words: words.iter().map(|word| holes(word)).collect(),
            inherited: inherited
                .map(|(name, value)| c_string([name.into_vec(), value.into_vec()].join(&b'=')))
                .collect(),
            declared: stage
                .env
                .iter()
                .filter(|(name, _)| !is_ours(name))
                .map(|(name, value)| (name.clone(), holes(value)))
                .collect(),
            thread_variables,
            search_path,
            is_batched: stage.batch > 1,
        })
    }

    pub fn inherited(&self) -> &[CString] {
        &self.inherited
    }

    pub fn invocation(&self, task: &Task<'_>, gpus: &Gpus) -> Result<Invocation, String> {
        let (mut arguments, mut env) = (Vec::new(), self.variables(task, gpus));
        for (place, word) in self.words.iter().enumerate() {
            if word.count() == 0 {
                arguments.push(c_string(word.fill(b"")));
            } else if Some(place) == self.script && self.is_batched {
                let names: Vec<String> =
                    (0..task.items.len()).map(|place| format!("RUNYARD_ITEM_{place}")).collect();
                arguments.push(c_string(
                    word.fill_shell(names.iter().map(String::as_str).zip(task.items.iter().copied())),
                ));
                env.extend(names.iter().zip(&task.items).map(|(name, item)| variable(name, item)));
            } else if Some(place) == self.script {
                arguments
                    .push(c_string(word.fill_shell(task.items.iter().map(|item| ("RUNYARD_ITEM", *item)))));
            } else {
                arguments.extend(task.items.iter().map(|item| c_string(word.fill(item))));
            }
        }
        if let Some(path) = self.path.clone() {
            return Ok(Invocation { path, arguments, env });
        }
        let program = Command::Words(vec![arguments[0].to_string_lossy().into_owned()]);
        let (path, start) = resolve(&program, self.search_path.clone())?;
        arguments.splice(..1, start.into_iter().map(|word| c_string(word.into_vec())));
        Ok(Invocation { path, arguments, env })
    }

    fn variables(&self, Task { name, attempt, items, grant }: &Task<'_>, gpus: &Gpus) -> Vec<CString> {
        let (item, threads) = (items.join(&b'\n'), (grant.cpus / WHOLE).max(1).to_string());
        let devices: Vec<&str> =
            grant.device_places().filter_map(|place| gpus.devices.get(place)).map(String::as_str).collect();
        let mut env = vec![
            variable("RUNYARD_TASK", name),
            variable("RUNYARD_ATTEMPT", attempt.to_string()),
            variable("RUNYARD_TASK_CPUS", &threads),
            variable("RUNYARD_TASK_MEMORY", grant.memory.to_string()),
            variable(gpus.variable, devices.join(",")),
        ];
        // A large batch is too long for one variable, and still fits the arguments.
        let has_item = !items.is_empty() && item.len() + "RUNYARD_ITEM=".len() <= limits::ARGUMENT_BYTES;
        env.extend(has_item.then(|| variable("RUNYARD_ITEM", &item)));
        env.extend(self.thread_variables.iter().map(|name| variable(name, &threads)));
        env.extend(self.declared.iter().map(|(name, value)| variable(name, value.fill(&item))));
        env
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shells_script_is_found_behind_flags_and_wrappers() {
        for (line, expected) in [
            ("sh -c x{}", Some(2)),
            ("timeout 5 /bin/bash -o pipefail -ec x{} y", Some(6)),
            ("sh -c {}", None),
            ("bash script.sh {}", None),
            ("gcc -c x{}", None),
        ] {
            assert_eq!(script_among(&Vec::from_iter(line.split(' ').map(String::from))), expected, "{line}");
        }
    }
}
