//! Commands whose run is on another machine: `--on`, a site's `login`, and the ids that came of them.

mod foreground;
mod locate;
pub(super) mod submit;

use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, ArgMatches};
use runyard_backend::request::LOG_VARIABLE;
use runyard_core::Invalid;
use runyard_core::cause::exit;
use runyard_core::yaml::Source;
use runyard_record::Home;
use runyard_remote::{Call, Host, Known, caller};

pub(super) use self::foreground::{Attention, StdinUse};
pub(super) use self::locate::Located;
use super::{Context, print};
use crate::{Environment, Error, Result};

const FLAG: &str = "on";
const SUBMITTING: [&str; 3] = ["run", "map", "sweep"];
const WITHOUT_FLAG: [&str; 6] = ["torchrun", "torchx", "ditask", "controller", "schema", "completions"];
/// Of this machine's variables, only these and a job's secrets reach the other.
const PASSED_ON: [&str; 5] = ["RUNYARD_BACKEND", "RUNYARD_NOTIFY", LOG_VARIABLE, "TERM", "NO_COLOR"];
/// These too, for a command that needs the site.
const SITE_VARIABLES: [&str; 2] = ["RUNYARD_CLUSTER", "RUNYARD_TEAM"];

/// The command as it was typed.
#[derive(Default)]
pub(super) struct Invocation {
    /// After the program's name.
    words: Vec<OsString>,
    name: String,
    on: Option<String>,
}

pub(super) fn with_flag(program: clap::Command) -> clap::Command {
    program.mut_subcommands(|command| {
        let help = match command.get_name() {
            name if command.is_hide_set() || WITHOUT_FLAG.contains(&name) => return command,
            name if SUBMITTING.contains(&name) => {
                "Submit on this login node, through ssh [default: the site's `login`]"
            }
            _ => "Do it on this login node, through ssh. A run that was submitted from here needs no flag",
        };
        command.arg(Arg::new(FLAG).long(FLAG).value_name("HOST").help(help).help_heading(None::<&str>))
    })
}

impl Invocation {
    pub fn new(words: &[OsString], matches: &ArgMatches) -> Self {
        let Some((name, own)) = matches.subcommand().filter(|_| !caller::is_remote()) else {
            return Self::default();
        };
        let on = own.try_get_one::<String>(FLAG).ok().flatten().cloned();
        Self { words: words[1..].to_vec(), name: name.to_owned(), on }
    }
}

/// A job file, which the client may have sent.
pub(super) fn read_source(path: &Path) -> Result<Source, Invalid> {
    Source::read(caller::attached(path)).map(|source| Source::new(path.display().to_string(), source.text()))
}

/// One other machine, as a command here uses it.
pub(super) struct Remote<'a> {
    pub host: Host,
    context: &'a Context,
}

impl Context {
    /// A site's `runs_dir` is the cluster's, and need not be here.
    pub(super) fn known(&self) -> Result<Known> {
        Ok(Known::in_home(Home::from_env(None)?))
    }

    pub(super) fn remote(&self, host: &str) -> Result<Remote<'_>> {
        Ok(Remote {
            host: Host::new(host, Environment::current(), runyard_host::binary::path()?)?,
            context: self,
        })
    }

    /// The machine that `--on` names.
    pub(super) fn flagged_remote(&self) -> Result<Option<Remote<'_>>> {
        self.invocation.on.as_deref().map(|host| self.remote(host)).transpose()
    }
}

impl Remote<'_> {
    pub fn call(&self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Call {
        let mut call = Call::new(words);
        pass_on(&mut call, PASSED_ON);
        call
    }

    /// The command as it was typed.
    pub fn same_call(&self) -> Call {
        self.call(&self.context.invocation.words)
    }

    /// Returns what the command prints. Its error becomes this one's.
    pub fn ask(&self, mut call: Call) -> Result<Vec<u8>> {
        call.variables.retain(|(name, _)| name != LOG_VARIABLE);
        let mut output = [Vec::new(), Vec::new()];
        let status = call.start(&self.host, self.context.terminal.clone()).wait(&mut output)?;
        let [stdout, stderr] = output;
        let said = String::from_utf8_lossy(&stderr);
        let (notes, error) = said.split_once("error: ").unwrap_or((&said, "it has failed"));
        notes.lines().for_each(print::err);
        match (status, format!("on {}, {}", self.host.name(), error.trim_end())) {
            (0, _) => Ok(stdout),
            (exit::BAD_INPUT, message) => Err(Invalid::new(message).into()),
            (_, message) => Err(Error::backend(message)),
        }
    }

    pub fn ask_json<T: serde::de::DeserializeOwned>(&self, words: &[&str]) -> Result<T> {
        Ok(serde_json::from_slice(&self.ask(self.call(words))?).map_err(std::io::Error::from)?)
    }
}

fn pass_on(call: &mut Call, names: impl IntoIterator<Item = impl AsRef<str>>) {
    let variable = |name: &str| Some((name.into(), std::env::var_os(name)?));
    call.variables.extend(names.into_iter().filter_map(|name| variable(name.as_ref())));
}

/// Carries out a command that is the same on any machine, if it is for another. `name` is its run's.
pub(super) fn relay(context: &Context, name: Option<&str>, stdin: StdinUse) -> Result<Option<u8>> {
    let (remote, mut call) = match name.map(|name| Located::find(context, name)).transpose()?.flatten() {
        Some(located) => {
            let call = located.same_call();
            (located.remote, call)
        }
        None => match context.flagged_remote()? {
            Some(remote) => {
                let call = remote.same_call();
                (remote, call)
            }
            None => return Ok(None),
        },
    };
    if stdin != StdinUse::Worker {
        // Times are shown as they are here. A job must not inherit that.
        let zone = jiff::tz::TimeZone::system();
        call.variables.extend(zone.iana_name().map(|name| ("TZ".into(), name.into())));
    }
    remote.attend(call, Attention { stdin, ..Attention::default() }).map(Some)
}

/// The same for a command that shows what a job would find there. It goes only where `--on` says.
pub(super) fn relay_with_site(context: &Context, cluster: Option<&str>) -> Result<Option<u8>> {
    let flagged = context.invocation.on.is_some().then(|| submit::destination(context, None, cluster, None));
    flagged.transpose()?.flatten().map(|(remote, call)| remote.attend(call, Attention::default())).transpose()
}
