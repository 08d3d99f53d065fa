//! A run's folder. `docs/records.md` describes the format.
//!
//! Each file has one writer, and is either appended to or replaced by a rename, since cluster file systems give
//! nothing stronger.

mod access;
mod appender;
mod file_uses;
mod files;
mod gaps;
mod header;
mod home;
mod journal;
mod lists;
pub mod metrics;
mod paths;
mod reader;
mod recent;
mod recorder;
mod stdin;
mod store;
mod sweep;
mod traces;
mod workspace;
mod writer;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use runyard_core::job::Webhook;
use runyard_core::secret::Secret;
use runyard_core::state::{State, Store};
use runyard_core::{Invalid, Plan};
use serde::Deserialize;

pub use self::access::{create_own_dir, create_shared_dir};
pub use self::appender::{Appended, Appender, Budget, Syncer};
pub use self::file_uses::{FileUse, FileUses};
use self::files::{Wait, parse};
pub use self::files::{
    is_damage, open_log, read_end, read_json, read_secret, read_webhook, remove_tree, replace, replace_json,
    sync, with_path,
};
pub use self::gaps::Gap;
pub use self::header::{FORMAT, Header, Launch};
pub use self::home::{FindError, Home, enclosing_run};
pub use self::lists::KeptList;
pub use self::paths::CodeFile;
pub use self::reader::{Filter, Reader};
pub use self::recent::OutputLine;
pub use self::recorder::Recorder;
pub use self::stdin::{StdinPiece, StdinRelay, StdinSource};
pub use self::store::FileStore;
pub use self::sweep::{SweepHeader, SweepRecord};
pub use self::writer::FileStreams;

/// The default is nowhere, for a run that has no record.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Record {
    dir: PathBuf,
}

impl Record {
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into() }
    }

    pub fn id(&self) -> &str {
        self.dir.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Fills a new record's folder. The header goes last: with it, the record exists.
    pub fn fill(&self, header: &Header, plan: &Plan) -> io::Result<()> {
        self.fill_with(header, plan, sync)
    }

    /// Like [`Self::fill`], but waits for no local disk. It is for a run that a power cut here would end, and whose
    /// client calls [`Self::sync_plan`] and writes the header again as soon as the agents are on their way.
    pub fn fill_unsynced(&self, header: &Header, plan: &Plan) -> io::Result<()> {
        self.fill_with(header, plan, files::check_writes)
    }

    fn fill_with(&self, header: &Header, plan: &Plan, wait: Wait) -> io::Result<()> {
        for dir in [self.agents_dir(), self.logs_dir(), self.state_dir()] {
            create_own_dir(&dir)?;
        }
        self.replace_secret(&Secret::generate()?)?;
        self.store().reserve_space()?;
        self.write_plan_with(plan, wait)?;
        self.write_header_with(header, wait)
    }

    pub fn header(&self) -> io::Result<Header> {
        #[derive(Deserialize)]
        struct Format {
            format: u32,
        }

        let path = self.header_file();
        let advise = |error| self.beyond_repair(error);
        let bytes = fs_err::read(&path).map_err(advise)?;
        match parse::<Format>(&path, &bytes).map_err(advise)?.format {
            ..=FORMAT => parse(&path, &bytes).map_err(advise),
            newer => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!(
                    "{} has format {newer}, and this runyard reads up to {FORMAT}; upgrade runyard",
                    path.display()
                ),
            )),
        }
    }

    /// For a file that nothing else can stand in for.
    fn beyond_repair(&self, error: io::Error) -> io::Error {
        if !is_damage(&error) || !self.dir.exists() {
            return error;
        }
        let (logs, id) = (self.logs_dir(), self.id());
        with_help(
            error,
            &format!("what its workers printed is in {}, and `runyard rm {id}` removes it", logs.display()),
        )
    }

    pub fn write_header(&self, header: &Header) -> io::Result<()> {
        self.write_header_with(header, sync)
    }

    fn write_header_with(&self, header: &Header, wait: Wait) -> io::Result<()> {
        let json = serde_json::to_vec_pretty(header)?;
        files::replace_with(&self.header_file(), &json, files::FILE_MODE, wait)
    }

    pub fn plan(&self) -> io::Result<Plan> {
        read_json(&self.plan_file()).map_err(|error| self.beyond_repair(error))
    }

    /// The latest state in its store.
    pub fn state(&self) -> io::Result<State> {
        Ok(self.store().load()?.state)
    }

    pub fn write_plan(&self, plan: &Plan) -> io::Result<()> {
        self.write_plan_with(plan, sync)
    }

    fn write_plan_with(&self, plan: &Plan, wait: Wait) -> io::Result<()> {
        self.link_workspace(&plan.placement)?;
        plan.webhook.iter().try_for_each(|webhook| self.write_webhook(webhook))?;
        let mode = access::mode_for(&serde_json::to_value(plan)?);
        files::replace_with(&self.plan_file(), &serde_json::to_vec_pretty(plan)?, mode, wait)
    }

    pub fn sync_plan(&self) -> io::Result<()> {
        let path = self.plan_file();
        fs::File::open(&path).and_then(|file| sync(&file)).map_err(with_path(&path))
    }

    pub fn secret(&self) -> io::Result<Secret> {
        read_secret(&self.secret_file())
    }

    pub fn webhook(&self) -> io::Result<Option<Webhook>> {
        if *self == Self::default() { Ok(None) } else { read_webhook(&self.webhook_file()) }
    }

    pub fn write_webhook(&self, webhook: &Webhook) -> io::Result<()> {
        files::replace_with(&self.webhook_file(), webhook.expose().as_bytes(), 0o600, sync)
    }

    /// Replaces a secret that is damaged. Call it while the run has no agents.
    pub fn repair_secret(&self) -> io::Result<()> {
        match self.secret() {
            Ok(secret) if secret.expose().contains('\0') => self.replace_secret(&Secret::generate()?),
            Err(error) if is_damage(&error) => self.replace_secret(&Secret::generate()?),
            _ => Ok(()),
        }
    }

    /// Call it before any agent starts. It waits for no local disk: after a power cut, a resume makes another.
    pub fn replace_secret(&self, secret: &Secret) -> io::Result<()> {
        let path = self.secret_file();
        let write = || {
            let mut file =
                fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
            file.write_all(secret.expose().as_bytes())?;
            files::check_writes(&file)
        };
        write().map_err(with_path(&path))
    }

    /// Only its owner can read it, since it has a script's code and variables.
    pub fn write_call(&self, call: &[u8]) -> io::Result<()> {
        files::replace_with(&self.call_file(), call, 0o600, files::sync)
    }

    fn other_owner(&self) -> Option<u32> {
        access::other_owner(self.dir(), || self.header().ok()?.user)
    }

    /// Whether this user has submitted it.
    pub fn is_own(&self) -> bool {
        self.other_owner().is_none()
    }

    /// Call it before anything that would change the run.
    pub fn ensure_own(&self) -> Result<(), Invalid> {
        access::refuse_other(self.id(), self.other_owner())
    }

    /// A name for one agent's journal. A node that is replaced gets another.
    pub fn journal_name(launch: u32, node: u32) -> String {
        format!("launch{launch}.node{node}.{:08x}", fastrand::u32(..))
    }

    /// The files of all agents' journals.
    pub fn journals(&self) -> io::Result<Vec<PathBuf>> {
        fs_err::read_dir(self.agents_dir())?.map(|entry| Ok(entry?.path())).collect()
    }
}

fn with_help(error: io::Error, help: &str) -> io::Error {
    io::Error::new(error.kind(), format!("{error}\n  help: {help}"))
}

#[cfg(test)]
mod tests {
    /// One with folders for journals and logs, and nothing else.
    pub fn record() -> (tempfile::TempDir, super::Record) {
        let dir = tempfile::tempdir().unwrap();
        let record = super::Record::at(dir.path());
        [record.agents_dir(), record.logs_dir()].iter().for_each(|dir| std::fs::create_dir(dir).unwrap());
        (dir, record)
    }
}
