//! What commands are given.

use std::sync::{Arc, OnceLock};

use runyard_core::Plan;
use runyard_core::runtime;

use super::console::{Console, Style};
use super::raw_stdio::RawStdio;
use super::remote::Invocation;
use super::reporter::Terminal;
use crate::{Client, Environment, LoadedSite, Registry, Reporter, Result};

pub(super) struct Context {
    pub registry: Registry,
    pub runtimes: runtime::Registry,
    pub terminal: Arc<Terminal>,
    pub invocation: Invocation,
    /// The first that the command has made.
    pub used: OnceLock<Client>,
}

impl Context {
    /// For commands on runs that exist. A slip in the team file must not keep anyone from cancelling one.
    pub fn client(&self) -> Result<Client> {
        let site = LoadedSite::load(None, &Environment::current()).unwrap_or_else(|invalid| {
            self.terminal.warn(&format!("the site is left out: {}; see `runyard site`", invalid.message));
            LoadedSite::default()
        });
        self.client_with(site)
    }

    /// The same, with no word of such a slip.
    pub fn quiet_client(&self) -> Result<Client> {
        self.client_with(LoadedSite::load(None, &Environment::current()).unwrap_or_default())
    }

    /// For a job whose site is another machine's.
    pub fn client_without_site(&self) -> Result<Client> {
        self.client_with(LoadedSite::default())
    }

    /// For commands that need the site: that of `cluster`, else of this machine.
    pub fn client_at(&self, cluster: Option<&str>) -> Result<Client> {
        let site = LoadedSite::load(cluster, &Environment::current())?;
        site.warnings.iter().for_each(|warning| self.terminal.warn(warning));
        self.client_with(site)
    }

    pub fn console(&self, plan: &Plan, style: Style, stdio: [RawStdio; 2]) -> Console<RawStdio> {
        Console::standard(plan, style, self.terminal.clone(), stdio)
    }

    fn client_with(&self, site: LoadedSite) -> Result<Client> {
        let client = Client::at_site(site, self.registry.clone(), Environment::current())?
            .with_runtimes(self.runtimes.clone());
        client.home().make_private();
        self.used.get_or_init(|| client.clone());
        Ok(client.with_binary(runyard_host::binary::path()?).with_reporter(self.terminal.clone()))
    }
}
