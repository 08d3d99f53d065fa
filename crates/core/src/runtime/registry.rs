//! Runtimes by name, and the order in which they are initialised.

use std::sync::Arc;

use indexmap::IndexMap;
use itertools::Itertools;
use serde::Serialize;

use super::view::Initialised;
use super::{Definition, Runtime, Runtimes, built_in};
use crate::{At, Invalid, Job};

/// The names at each end of a long chain that an error shows.
const CHAIN_ENDS: usize = 10;

pub type FactoryError = Box<dyn std::error::Error + Send + Sync>;
type Factory = Arc<dyn Fn(&Runtimes) -> Result<Runtime, FactoryError> + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Origin {
    BuiltIn,
    /// Added by the program, through [`Registry::register`].
    Registered,
    Team,
    Job,
}

/// What is known of a runtime before it is initialised.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Listed {
    pub name: String,
    pub depends: Vec<String>,
    /// The last that has added to it.
    pub origin: Origin,
    pub summary: Option<&'static str>,
}

#[derive(Clone)]
struct Registered {
    listed: Listed,
    factories: Vec<Factory>,
}

/// The built-in runtimes, and those added since. Names may be in any letter case.
#[derive(Clone)]
pub struct Registry {
    entries: IndexMap<String, Registered>,
}

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self { entries: IndexMap::new() };
        for (name, depends, summary, build) in built_in::ALL {
            registry.add(name, depends, Origin::BuiltIn, Arc::new(move |_| Ok(build()))).summary =
                Some(summary);
        }
        registry
    }
}

impl Registry {
    /// Adds a runtime, or adds to the one of that name.
    ///
    /// `factory` is called after those of `depends`, and can read what they gave. It returns its own part alone.
    pub fn register(
        &mut self,
        name: &str,
        depends: &[&str],
        factory: impl Fn(&Runtimes) -> Result<Runtime, FactoryError> + Send + Sync + 'static,
    ) {
        self.add(name, depends, Origin::Registered, Arc::new(factory));
    }

    /// The same for those that a file defines.
    pub fn define(&mut self, definitions: &IndexMap<String, Definition>, origin: Origin) {
        for (name, definition) in definitions {
            let runtime = definition.runtime();
            self.add(name, &definition.depends, origin, Arc::new(move |_| Ok(runtime.clone())));
        }
    }

    fn add(
        &mut self,
        name: &str,
        depends: &[impl AsRef<str>],
        origin: Origin,
        factory: Factory,
    ) -> &mut Listed {
        let name = key(name);
        let listed = Listed { name: name.clone(), depends: Vec::new(), origin, summary: None };
        let entry = self.entries.entry(name.clone()).or_insert(Registered { listed, factories: Vec::new() });
        // `torch: {depends: [torch]}` means the one that it adds to.
        let adds = !entry.factories.is_empty();
        let depends =
            depends.iter().map(|other| key(other.as_ref())).filter(|other| !(adds && *other == name));
        entry.listed.depends = entry.listed.depends.drain(..).chain(depends).unique().collect();
        entry.listed.origin = origin;
        entry.factories.push(factory);
        &mut entry.listed
    }

    /// In the order that they were added.
    pub fn list(&self) -> impl Iterator<Item = &Listed> {
        self.entries.values().map(|entry| &entry.listed)
    }

    /// Initialises what a job needs, its own `runtimes` included. A fault in any other does not hold it up.
    pub fn initialise_for(&self, job: &Job) -> Result<Runtimes, Invalid> {
        for (name, definition) in &job.runtimes {
            definition.check(name).at(name).at("runtimes")?;
        }
        let mut registry = self.clone();
        registry.define(&job.runtimes, Origin::Job);
        let name = job.runtime_name();
        registry.find(name).at("runtime")?;
        let mut names = if job.roles.is_empty() { vec![name] } else { Vec::new() };
        for (role, own) in &job.roles {
            let name = own.runtime.as_deref().unwrap_or(name);
            registry.find(name).at("runtime").at(role).at("roles")?;
            names.push(name);
        }
        registry.initialise(names)
    }

    /// Calls the factories of `names` and of all that they depend on: each once, dependencies first, and otherwise in
    /// the order given. An error about a definition is placed at `runtimes.NAME`.
    pub fn initialise<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Runtimes, Invalid> {
        let mut runtimes = Runtimes(IndexMap::new());
        for name in names {
            // Not recursion: a chain may be of any length. Each link has the number of its dependencies that are done.
            let mut chain: IndexMap<&str, usize> =
                IndexMap::from([(self.find(name)?.listed.name.as_str(), 0)]);
            while let Some((&name, done)) = chain.last_mut() {
                let entry = &self.entries[name];
                let blame = |invalid: Invalid| invalid.at(name).at("runtimes");
                let next = entry.listed.depends.get(std::mem::replace(done, *done + 1));
                match next.map(String::as_str) {
                    _ if runtimes.0.contains_key(name) => drop(chain.pop()),
                    Some(next) => {
                        self.check_link(&chain, next).map_err(|invalid| blame(invalid.at("depends")))?;
                        chain.insert(next, 0);
                    }
                    None => {
                        let own =
                            build(entry, &runtimes).map_err(|error| blame(failure(name, &error, &chain)))?;
                        let depends = entry.listed.depends.clone();
                        runtimes.0.insert(name.to_owned(), Initialised { own, depends });
                    }
                }
            }
        }
        Ok(runtimes)
    }

    fn check_link(&self, chain: &IndexMap<&str, usize>, next: &str) -> Result<(), Invalid> {
        let shown = || show(chain.keys().copied().chain([next]).collect());
        if chain.contains_key(next) {
            return Err(Invalid::new(format!("runtimes depend on each other in a cycle: {}", shown()))
                .help("remove one of these from `depends`"));
        }
        self.find(next).map(drop).map_err(|mut unknown| {
            unknown.message += &format!(", which is needed by {}", shown());
            unknown
        })
    }

    fn find(&self, name: &str) -> Result<&Registered, Invalid> {
        let unknown = || Invalid::unknown("runtime", name, self.entries.keys().map(String::as_str));
        self.entries.get(&key(name)).ok_or_else(unknown)
    }
}

pub(super) fn key(name: &str) -> String {
    name.trim().to_lowercase()
}

fn build(entry: &Registered, so_far: &Runtimes) -> Result<Runtime, FactoryError> {
    let mut own = Runtime::default();
    for factory in &entry.factories {
        own.add(&factory(so_far)?);
    }
    Ok(own)
}

fn failure(name: &str, error: &FactoryError, chain: &IndexMap<&str, usize>) -> Invalid {
    let needed = match chain.len() {
        1 => String::new(),
        _ => format!(", which is needed by {},", show(chain.keys().copied().collect())),
    };
    Invalid::new(format!("the runtime `{name}`{needed} cannot be initialised: {error}"))
}

fn show(mut chain: Vec<&str>) -> String {
    if chain.len() > 2 * CHAIN_ENDS {
        chain.splice(CHAIN_ENDS..chain.len() - CHAIN_ENDS, ["..."]);
    }
    chain.join(" -> ")
}
