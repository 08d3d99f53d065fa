//! The environment variables and the current folder that a client works with.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{fmt, io};

use runyard_core::Invalid;
use runyard_core::job::Env;

/// The library reads this in place of the process's own, and gives it to the programs that it starts.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Environment {
    variables: Arc<BTreeMap<OsString, OsString>>,
    /// Or why it cannot be read. Most commands work without one.
    folder: Result<PathBuf, String>,
}

impl Environment {
    pub fn new(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
        folder: impl AsRef<Path>,
    ) -> io::Result<Self> {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Ok(Self { variables: Arc::new(variables.collect()), folder: Ok(folder.as_ref().canonicalize()?) })
    }

    /// This process's, as it is now.
    pub fn current() -> Self {
        let folder = std::env::current_dir().map_err(|error| error.to_string());
        Self { variables: Arc::new(std::env::vars_os().collect()), folder }
    }

    pub fn without(mut self, name: &str) -> Self {
        if self.var_os(name).is_some() {
            Arc::make_mut(&mut self.variables).remove(OsStr::new(name));
        }
        self
    }

    pub fn var_os(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// None also if it is not UTF-8.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.var_os(name)?.to_str()
    }

    /// A variable that is set and not empty.
    pub fn non_empty(&self, name: &str) -> Option<&str> {
        self.var(name).filter(|value| !value.is_empty())
    }

    /// A variable that names a file or folder.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.var_os(name).filter(|value| !value.is_empty()).map(|path| self.resolve(path))
    }

    /// A variable that lists files or folders, as PATH does.
    pub fn paths(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        self.var_os(name).into_iter().flat_map(std::env::split_paths).map(|path| self.resolve(path))
    }

    /// A variable as a worker will see it: from the first of `layers` that has it, else inherited.
    pub fn under(&self, layers: &[&Env], name: &str) -> Option<String> {
        layers.iter().find_map(|env| env.get(name).cloned()).or_else(|| self.var(name).map(String::from))
    }

    pub fn vars(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter()
    }

    /// Those that are UTF-8.
    pub fn text_vars(&self) -> impl Iterator<Item = (&str, &str)> {
        self.vars().filter_map(|(name, value)| name.to_str().zip(value.to_str()))
    }

    /// HOME, else the user's entry in the system's list.
    pub fn home(&self) -> PathBuf {
        let listed = || Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.dir);
        self.path("HOME").or_else(listed).unwrap_or_default()
    }

    pub fn temp_dir(&self) -> PathBuf {
        self.path("TMPDIR").unwrap_or_else(|| "/tmp".into())
    }

    pub fn folder(&self) -> Result<&Path, Invalid> {
        self.folder.as_deref().map_err(|error| {
            Invalid::new(format!("cannot read the current folder: {error}"))
                .help("change to a folder that exists")
        })
    }

    /// What this process must open to reach `path`. Where the folder is its own, that is the path as it was typed.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        match &self.folder {
            Ok(folder) if path.is_relative() && std::env::current_dir().ok().as_ref() != Some(folder) => {
                folder.join(path)
            }
            _ => path.to_owned(),
        }
    }

    pub fn absolute(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        std::path::absolute(self.resolve(path))
    }

    /// Finds a program on PATH.
    pub fn which(&self, program: &str) -> Option<PathBuf> {
        which::which_in(program, self.var_os("PATH"), self.folder().unwrap_or(Path::new("/"))).ok()
    }

    /// A command with these variables alone. A folder that has been removed or closed since does not stop it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let folder = self.folder.as_deref().ok().filter(|folder| folder.join(".").is_dir());
        let mut command = Command::new(program);
        command.env_clear().envs(self.vars()).current_dir(folder.unwrap_or(Path::new("/")));
        command
    }
}

/// No variables, in the root folder.
impl Default for Environment {
    fn default() -> Self {
        Self { variables: Arc::default(), folder: Ok("/".into()) }
    }
}

/// Variables may be secrets.
impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment").field("folder", &self.folder).finish_non_exhaustive()
    }
}
