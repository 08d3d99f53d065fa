//! Finds backends by name, and builds each only when it is used.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use runyard_backend::{Backend, Environment};
use runyard_core::Invalid;
use runyard_kubernetes::Kubernetes;
use serde::Serialize;

use crate::docker::Docker;
use crate::local::Local;
use crate::plugin::{self, Plugin};
use crate::slurm::Slurm;

/// TorchX's names for the same things.
const ALIASES: [(&str, &str); 2] = [("local_cwd", "local"), ("local_docker", "docker")];

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "origin", content = "path", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Origin {
    /// An executable on PATH.
    Plugin(PathBuf),
    /// Added by the program, through [`Registry::register`].
    Registered,
    BuiltIn,
}

#[derive(Clone)]
pub struct BackendEntry {
    pub name: String,
    pub origin: Origin,
    factory: Arc<dyn Fn() -> Arc<dyn Backend> + Send + Sync>,
}

impl BackendEntry {
    fn new<B: Backend + 'static>(
        name: &str,
        origin: Origin,
        factory: impl Fn() -> B + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.to_owned(), origin, factory: Arc::new(move || Arc::new(factory())) }
    }

    pub fn build(&self) -> Arc<dyn Backend> {
        (self.factory)()
    }
}

/// Plugins, then registered backends, then the built-in ones. The first of a name wins, and the first of all is the
/// default.
#[derive(Clone, Default)]
pub struct Registry {
    /// PATH is read once, when all are first needed.
    plugins: Arc<OnceLock<Vec<BackendEntry>>>,
    registered: Vec<BackendEntry>,
    environment: Environment,
}

impl Registry {
    /// Adds a backend, which `factory` builds each time that it is used.
    pub fn register<B: Backend + 'static>(
        &mut self,
        name: &str,
        factory: impl Fn() -> B + Send + Sync + 'static,
    ) {
        self.registered.retain(|entry| entry.name != name);
        self.registered.push(BackendEntry::new(name, Origin::Registered, factory));
    }

    /// Plugins are found on its PATH, and they and the built-in backends work in it. A client gives it its own.
    pub fn with_environment(self, environment: Environment) -> Self {
        Self { plugins: Arc::default(), environment, ..self }
    }

    pub fn entries(&self) -> Vec<BackendEntry> {
        let added = self.plugins.get_or_init(|| self.discover()).iter().chain(&self.registered).cloned();
        added.chain(self.built_in()).unique_by(|entry| entry.name.clone()).collect()
    }

    /// The backend of that name, or with none the default.
    pub fn find(&self, name: Option<&str>) -> Result<BackendEntry, Invalid> {
        if let Some(entry) = name.and_then(|name| self.named_exactly(name)) {
            return Ok(entry);
        }
        let entries = self.entries();
        let named = |name: &str| entries.iter().find(|entry| entry.name.eq_ignore_ascii_case(name));
        let Some(name) = name else {
            return Ok(entries[0].clone());
        };
        let aliased = || {
            ALIASES
                .iter()
                .find(|(alias, _)| alias.eq_ignore_ascii_case(name))
                .and_then(|(_, name)| named(name))
        };
        let unknown = || Invalid::unknown("backend", name, entries.iter().map(|entry| entry.name.as_str()));
        named(name).or_else(aliased).cloned().ok_or_else(unknown)
    }

    fn named_exactly(&self, name: &str) -> Option<BackendEntry> {
        let own = || self.registered.iter().cloned().chain(self.built_in()).find(|entry| entry.name == name);
        plugin::find(self.search_path(), name).map(|found| self.plugin(found)).or_else(own)
    }

    /// The backend that a run was submitted to, though a plugin of the same name may have appeared since.
    pub fn find_again(&self, name: &str, built_in_then: bool) -> Result<BackendEntry, Invalid> {
        let same = self.built_in().into_iter().find(|entry| built_in_then && entry.name == name);
        same.map_or_else(|| self.find(Some(name)), Ok)
    }

    fn search_path(&self) -> &OsStr {
        self.environment.var_os("PATH").unwrap_or_default()
    }

    fn discover(&self) -> Vec<BackendEntry> {
        plugin::discover(self.search_path()).into_iter().map(|found| self.plugin(found)).collect()
    }

    fn plugin(&self, (name, path): (String, PathBuf)) -> BackendEntry {
        let plugin = Plugin { path: path.clone(), environment: self.environment.clone() };
        BackendEntry::new(&name, Origin::Plugin(path), move || plugin.clone())
    }

    fn built_in(&self) -> [BackendEntry; 4] {
        fn entry<B: Backend + Clone + 'static>(name: &str, backend: B) -> BackendEntry {
            BackendEntry::new(name, Origin::BuiltIn, move || backend.clone())
        }
        [
            entry("local", Local(self.environment.clone())),
            entry("docker", Docker(self.environment.clone())),
            entry("slurm", Slurm(self.environment.clone())),
            entry("kubernetes", Kubernetes(self.environment.clone())),
        ]
    }
}
