//! The client library: all that the command line can do, with no printing.

mod activity;
mod changes;
mod code;
mod dial;
mod earlier;
pub mod executor;
mod files;
mod follow;
pub mod history;
mod inherited;
mod launch;
mod left_out;
mod machine;
mod options;
mod prepare;
mod refresh;
pub mod rendezvous;
mod requirements;
mod run;
mod runtimes;
pub mod sessions;
mod site;
mod stacks;
mod status;
mod submission;
mod submit;
mod sweep;
mod tasks;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use runyard_backend::{Intent, Quiet, Reporter, Result};
use runyard_backends::Registry;
use runyard_core::job::Webhook;
use runyard_core::state::Store;
use runyard_core::{Invalid, runtime};
use runyard_host::Environment;
use runyard_record::{Home, Record};

pub use self::activity::{Activity, NodeActivity};
pub use self::files::{Landing, Removed};
pub use self::run::Run;
pub use self::site::{LoadedSite, Login};
pub use self::status::Status;
pub use self::submission::Submission;
pub use self::submit::DryRun;
pub use self::sweep::{Code, Goal, PointStatus, Sweep, SweepDryRun, SweepOptions, SweepStatus};

#[derive(Clone)]
pub struct Client {
    environment: Environment,
    /// From the variable, which is taken out of `environment` so that no node inherits it.
    webhook: Option<Webhook>,
    home: Home,
    site: Arc<LoadedSite>,
    registry: Registry,
    runtimes: runtime::Registry,
    binary: Option<PathBuf>,
    reporter: Arc<dyn Reporter>,
}

/// All runs, the newest first.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Listing {
    pub runs: Vec<Status>,
    /// Why each record that is left out could not be read.
    pub unreadable: Vec<io::Error>,
}

impl Client {
    /// A client with no site, and this process's variables and folder.
    pub fn new(home: Home, registry: Registry) -> Self {
        let (environment, site, runtimes, binary) = Default::default();
        Self { environment, webhook: None, home, site, registry, runtimes, binary, reporter: Arc::new(Quiet) }
            .with_environment(Environment::current())
    }

    /// A client at this machine's site, as the command line is.
    pub fn from_env() -> Result<Self> {
        Self::in_environment(Environment::current(), Registry::default())
    }

    /// A client as the command line would be with these variables, in this folder.
    pub fn in_environment(environment: Environment, registry: Registry) -> Result<Self> {
        Self::at_site(LoadedSite::load(None, &environment)?, registry, environment)
    }

    /// It keeps runs under `RUNYARD_HOME`, else the site's `runs_dir`, else the XDG state folder.
    pub fn at_site(site: LoadedSite, registry: Registry, environment: Environment) -> Result<Self> {
        // A pod inherits its run's site, and not the submitter's folders.
        let is_here = |dir: &&str| !site.is_inherited || std::path::Path::new(dir).is_dir();
        let home = Home::in_environment(&environment, site.site.runs_dir.as_deref().filter(is_here))?;
        Ok(Self { site: Arc::new(site), ..Self::new(home, registry) }.with_environment(environment))
    }

    /// The variables and the folder that jobs are submitted with. The home and the site stay as they are.
    pub fn with_environment(self, environment: Environment) -> Self {
        let webhook = environment.non_empty(Webhook::VARIABLE).map(Webhook::new);
        let environment = environment.without(Webhook::VARIABLE);
        Self { registry: self.registry.with_environment(environment.clone()), environment, webhook, ..self }
    }

    /// The runyard binary to start as the agent. Default: `runyard` on PATH.
    pub fn with_binary(mut self, binary: impl Into<PathBuf>) -> Self {
        self.binary = Some(binary.into());
        self
    }

    /// Runtimes of the program's own. Those of the team file are added to them.
    pub fn with_runtimes(mut self, runtimes: runtime::Registry) -> Self {
        self.runtimes = runtimes;
        self
    }

    pub fn with_reporter(mut self, reporter: Arc<dyn Reporter>) -> Self {
        self.reporter = reporter;
        self
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn site(&self) -> &LoadedSite {
        &self.site
    }

    /// Finds a run by its id, a unique prefix of that, or `last`.
    pub fn find(&self, name: &str) -> Result<Run> {
        let record =
            self.home.find(name, &self.environment).map_err(|unknown| match self.find_sweep(name) {
                Ok(Some(sweep)) => Invalid::new(format!("{} is a sweep, and this needs one run", sweep.id()))
                    .help(format!("`runyard status {}` lists its runs", sweep.id()))
                    .into(),
                _ => runyard_backend::Error::from(unknown),
            })?;
        Ok(Run::open(self, record)?)
    }

    /// Asks each backend once about all of its runs that have not ended. It changes nothing, on disk or on a cluster.
    pub fn list(&self) -> Result<Listing> {
        self.list_to(Intent::Read)
    }

    /// Like [`Self::list`], and writes the ends that it finds, and lets backends start nodes again.
    pub fn reconcile(&self) -> Result<Listing> {
        self.list_to(Intent::Reconcile)
    }

    fn list_to(&self, intent: Intent) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut views = Vec::new();
        for record in self.home.records()? {
            match refresh::RunView::load(record.clone(), &self.environment) {
                Ok(view) => views.push(view),
                // With no state either, it is being made or removed.
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound
                        && record.store().load().unwrap_or_default().version.is_empty() => {}
                Err(error) => listing.unreadable.push(error),
            }
        }
        refresh::all(&self.registry, &mut views, intent);
        listing.runs = views.iter().map(Status::of).collect();
        listing.runs.sort_by(|a, b| (b.submitted, &a.id).cmp(&(a.submitted, &b.id)));
        Ok(listing)
    }

    fn binary(&self) -> Result<PathBuf> {
        let on_path =
            || self.environment.paths("PATH").map(|dir| dir.join("runyard")).find(|path| path.is_file());
        let missing = || {
            Invalid::new("there is no runyard on PATH to be the agent")
                .help("install it, or use `Client::with_binary`")
        };
        Ok(self.environment.absolute(self.binary.clone().or_else(on_path).ok_or_else(missing)?)?)
    }
}

/// One copy of each binary that has travelled, which the records of one home link to.
fn binary_cache(record: &Record) -> PathBuf {
    Home::of(record).root().join("binaries")
}
