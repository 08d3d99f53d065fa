//! Finds the program that a command names.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use runyard_core::Invalid;
use runyard_core::cause::exit;
use runyard_core::invalid::nearest;
use runyard_core::job::Command;

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// What to execute.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Program {
    pub path: PathBuf,
    /// With the program's own name first.
    pub arguments: Vec<OsString>,
}

#[derive(Debug)]
pub struct Missing {
    pub invalid: Invalid,
    /// What a shell would exit with.
    pub exit_code: u8,
}

/// `search_path` is the PATH that the worker will have.
pub fn resolve(command: &Command, work_dir: &Path, search_path: Option<String>) -> Result<Program, Missing> {
    let search_path = search_path.unwrap_or_else(|| DEFAULT_PATH.to_owned());
    let on_path = |name: &str| which::which_in(name, Some(&search_path), work_dir).ok();
    let words = match command {
        Command::Words(words) if !words.is_empty() => words,
        other => {
            let arguments = ["sh", "-c", &other.to_string()].map(OsString::from).into();
            return Ok(Program { path: "/bin/sh".into(), arguments });
        }
    };
    let (name, file) = (&words[0], work_dir.join(&words[0]));
    let mut arguments: Vec<OsString> = words.iter().map(OsString::from).collect();

    if name == "-m" || name.to_lowercase().ends_with(".py") {
        if name != "-m" && !file.exists() {
            arguments[0] = on_path(name).ok_or_else(|| not_found(name, &file, &search_path))?.into();
        }
        let python = on_path("python3").or_else(|| on_path("python")).ok_or_else(|| Missing {
            invalid: Invalid::new("there is no python3 or python on PATH")
                .help("activate the environment that has it"),
            exit_code: exit::NOT_FOUND,
        })?;
        arguments.splice(0..0, [python.clone().into(), "-u".into()]);
        return Ok(Program { path: python, arguments });
    }
    match on_path(name).or_else(|| on_path(file.to_str()?)) {
        Some(path) => Ok(Program { path, arguments }),
        None if file.exists() => {
            let help = if file.is_dir() {
                "it is a folder; name a program".to_owned()
            } else if [".yaml", ".yml", ".json"].iter().any(|suffix| name.ends_with(suffix)) {
                format!("if it is a job file, write `-f {name}`")
            } else {
                format!("run `chmod +x {name}`")
            };
            Err(Missing {
                invalid: Invalid::new(format!("`{name}` is not executable")).help(help),
                exit_code: exit::CANNOT_EXECUTE,
            })
        }
        None => Err(not_found(name, &file, &search_path)),
    }
}

fn not_found(name: &str, file: &Path, search_path: &str) -> Missing {
    let folder = file.parent().unwrap_or(file);
    let is_path = name.contains('/');
    let searched = std::env::split_paths(search_path).filter(|_| !is_path && !name.ends_with(".py"));
    let neighbours: Vec<String> = searched
        .chain([folder.to_owned()])
        .flat_map(std::fs::read_dir)
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect();
    let typed = name.rsplit('/').next().unwrap_or(name);
    let help = if name.contains(char::is_whitespace) {
        "give the program and each argument as separate words".to_owned()
    } else if let Some(neighbour) =
        nearest(typed, neighbours.iter().map(String::as_str)).filter(|found| *found != typed)
    {
        format!("did you mean `{}{neighbour}`?", &name[..name.len() - typed.len()])
    } else {
        "check the name, or give the program's path".to_owned()
    };
    let places = if is_path { String::new() } else { " or on PATH".to_owned() };
    let invalid =
        Invalid::new(format!("there is no program `{typed}` in {}{places}", folder.display())).help(help);
    Missing { invalid, exit_code: exit::NOT_FOUND }
}
