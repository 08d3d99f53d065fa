//! The folder that holds all records, and how a run is found in it.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use itertools::Itertools;
use runyard_core::Invalid;
use runyard_core::invalid::nearest;
use runyard_core::secret::Secret;
use runyard_host::Environment;

use crate::access::{self, create_shared_dir};
use crate::files::confirm_absence;
use crate::{Header, Record, sync, with_path};

/// Leaves room for the suffixes that backends add within a 63-character label.
const SLUG_CHARS: usize = 32;
/// No vowels, so no words; and nothing that looks like something else.
const ID_ALPHABET: &[u8] = b"23456789bcdfghjkmnpqrstvwxz";
/// The folder of links to sites' homes.
const LINKS: &str = "homes";

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    /// No run, or several, answer to the name.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug, Clone)]
pub struct Home {
    root: PathBuf,
    /// The user's own home, which keeps a link to each site's that they have used. Runs are looked for in all.
    own: Option<PathBuf>,
    /// The user's state folder. It is private, unlike a `runs_dir`, which a team may share.
    state: Option<PathBuf>,
    /// A site names it, so colleagues are meant to read it.
    is_a_sites: bool,
}

impl Home {
    pub fn at(root: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::alone(std::path::absolute(root)?))
    }

    fn alone(root: PathBuf) -> Self {
        Self { root, own: None, state: None, is_a_sites: false }
    }

    /// The home that holds a record.
    pub fn of(record: &Record) -> Self {
        Self::alone(record.dir().ancestors().nth(2).unwrap_or(record.dir()).to_owned())
    }

    /// Like [`Self::in_environment`], with this process's.
    pub fn from_env(runs_dir: Option<&str>) -> Result<Self, Invalid> {
        Self::in_environment(&Environment::current(), runs_dir)
    }

    /// `RUNYARD_HOME` and no other. Else the site's `runs_dir`, else `runyard` in the XDG state folder.
    pub fn in_environment(environment: &Environment, runs_dir: Option<&str>) -> Result<Self, Invalid> {
        let path = |name| environment.path(name);
        let state = || path("XDG_STATE_HOME").or_else(|| Some(path("HOME")?.join(".local/state")));
        let chosen = path("RUNYARD_HOME");
        let state = state().and_then(|state| environment.absolute(state.join("runyard")).ok());

        let own = state.clone().filter(|_| chosen.is_none());
        let is_a_sites = chosen.is_none() && runs_dir.is_some();
        let root = chosen.or(runs_dir.map(PathBuf::from)).or(own.clone());
        let root = root.and_then(|root| environment.absolute(root).ok()).ok_or_else(|| {
            Invalid::new("there is no folder to keep runs in").help("set RUNYARD_HOME or HOME")
        })?;
        Ok(Self { is_a_sites, root, own, state })
    }

    /// Closes the user's state folder to others, if it was made open.
    pub fn make_private(&self) {
        self.state.iter().for_each(|state| access::make_private(state));
    }

    pub fn create_root(&self) -> io::Result<()> {
        self.make_private();
        if self.state.as_ref() == Some(&self.root) {
            access::create_private_dir(&self.root)
        } else {
            access::create_runs_dir(&self.root, self.is_a_sites)
        }
    }

    /// Makes one of the home's folders, such as `runs`, so that each of its users can add to it.
    pub fn create_folder(&self, name: &str) -> io::Result<()> {
        self.create_root()?;
        create_shared_dir(&self.root.join(name))
    }

    /// What commands on several hosts prove to each other: `RUNYARD_SECRET`, else a file that the first of them makes.
    pub fn shared_secret(&self, environment: &Environment) -> io::Result<Secret> {
        if let Some(text) = environment.var(Secret::VARIABLE) {
            return Secret::new(text).map_err(with_path(Path::new(Secret::VARIABLE)));
        }
        let path = self.shared_secret_file();
        if !path.exists() {
            let make = || {
                self.create_root()?;
                let draft = tempfile::NamedTempFile::new_in(&self.root)?;
                fs::write(&draft, Secret::generate()?.expose())?;
                sync(draft.as_file())?;
                fs::hard_link(&draft, &path)
            };
            match make() {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made.map_err(with_path(&path))?,
            }
        }
        // In a folder that others can write to, one of them may have made it first.
        if fs_err::metadata(&path)?.mode() & 0o077 != 0 {
            let message = "other users can read or write this secret; remove the file, or set RUNYARD_SECRET";
            return Err(with_path(&path)(io::Error::new(io::ErrorKind::PermissionDenied, message)));
        }
        crate::read_secret(&path)
    }

    /// Each user of a home has their own.
    pub fn shared_secret_file(&self) -> PathBuf {
        self.root.join(format!("secret.{}", access::user()))
    }

    /// Makes this home's runs findable from any site.
    pub fn remember(&self) -> io::Result<()> {
        let Some(own) = self.own.as_ref().filter(|own| **own != self.root) else { return Ok(()) };
        if self.remembered().contains(&self.root) {
            return Ok(());
        }
        let links = own.join(LINKS);
        let link = links.join(Self::new_id(&self.root.file_name().unwrap_or_default().to_string_lossy()));
        access::create_private_dir(own)
            .and_then(|()| fs_err::create_dir_all(&links))
            .and_then(|()| fs_err::os::unix::fs::symlink(&self.root, link))
    }

    fn remembered(&self) -> Vec<PathBuf> {
        let links = self.own.iter().flat_map(|own| fs::read_dir(own.join(LINKS))).flatten().flatten();
        links.flat_map(|link| fs::read_link(link.path())).collect()
    }

    /// The other homes that can be reached from here, each once.
    pub(super) fn others(&self) -> Vec<Self> {
        let mut roots: Vec<PathBuf> = self.own.iter().cloned().chain(self.remembered()).collect();
        let mut seen = HashSet::<PathBuf>::from_iter(self.root.canonicalize());
        roots.retain(|root| root.canonicalize().is_ok_and(|real| seen.insert(real)));
        roots.into_iter().map(Self::alone).collect()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn record(&self, id: &str) -> Record {
        Record::at(self.root.join("runs").join(id))
    }

    /// Apart from the record, so that removing one leaves the other.
    pub fn output_dir(&self, id: &str) -> PathBuf {
        self.root.join("output").join(id)
    }

    /// A new id, such as `train-7k2m9q`. It is a valid DNS label whatever the name.
    pub fn new_id(name: &str) -> String {
        let suffix: String =
            (0..6).map(|_| char::from(ID_ALPHABET[fastrand::usize(..ID_ALPHABET.len())])).collect();
        format!("{}-{suffix}", Self::slug(name))
    }

    /// What the ids of a name start with.
    pub fn slug(name: &str) -> String {
        let name = deunicode::deunicode(name).to_lowercase();
        let mut slug =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).join("-");
        if !slug.starts_with(|c: char| c.is_ascii_alphabetic()) {
            slug.insert_str(0, "run-");
        }
        slug.truncate(SLUG_CHARS);
        slug.trim_end_matches('-').to_owned()
    }

    /// Makes the two folders of a run. Returns `None` if the id is taken.
    pub fn claim(&self, id: &str) -> io::Result<Option<Record>> {
        let record = self.record(id);
        let output_dir = self.output_dir(id);
        self.create_folder("output")?;
        create_shared_dir(&self.root.join("runs"))?;
        if !access::create_new_dir(&output_dir)? {
            return Ok(None);
        }
        let created = access::create_new_dir(record.dir());
        if !matches!(created, Ok(true)) {
            fs::remove_dir(&output_dir)?;
        }
        Ok(created?.then_some(record))
    }

    /// Every record's folder, in no order. One that is being made or removed may have no header.
    pub fn records(&self) -> io::Result<Vec<Record>> {
        let mut records = self.own_records()?;
        records.extend(self.others().iter().flat_map(Self::own_records).flatten());
        Ok(records)
    }

    fn own_records(&self) -> io::Result<Vec<Record>> {
        let runs = self.root.join("runs");
        let entries = match confirm_absence(&runs, fs_err::read_dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut records = Vec::new();
        for entry in entries {
            let entry = entry?;
            if !entry.file_type()?.is_file() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
                records.push(Record::at(entry.path()));
            }
        }
        Ok(records)
    }

    /// Finds a run by its id, a unique prefix of that, or as `last`, which is this user's last.
    pub fn find(&self, name: &str, environment: &Environment) -> Result<Record, FindError> {
        let name = name.trim().to_lowercase();
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            let help = "give an id from `runyard list`, the start of one, or `last`";
            return Err(Invalid::new(format!("`{name}` is not a run's id")).help(help).into());
        }
        if self.record(&name).dir().is_dir() {
            return Ok(self.record(&name));
        }
        let records = self.records()?;
        if name == "last" {
            // What a worker has started, as for its Executor, is not what the user last did.
            let own = enclosing_run(environment);
            let is_callers = |header: &Header| header.parent.is_none() || header.parent == own;
            let submitted =
                |record: Record| Some((record.header().ok().filter(is_callers)?.launch.submitted, record));
            let last = records
                .into_iter()
                .filter(Record::is_own)
                .filter_map(submitted)
                .max_by_key(|(submitted, _)| *submitted);
            let none = Invalid::new(format!("there are no runs of yours in {}", self.root.display()));
            return Ok(last.ok_or(none.help("start one with `runyard run`"))?.1);
        }
        if let Some(record) = records.iter().find(|record| record.id() == name) {
            return Ok(record.clone());
        }
        let ids = records.iter().map(Record::id).filter(|id| id.starts_with(&name)).sorted().collect_vec();
        Err(match ids[..] {
            [id] => return self.find(id, environment),
            [] => Invalid::new(format!("there is no run `{name}` in {}", self.root.display())).help(
                match nearest(&name, records.iter().map(Record::id)) {
                    Some(id) => format!("did you mean `{id}`?"),
                    None => "see `runyard list`".to_owned(),
                },
            ),
            _ => Invalid::new(format!("`{name}` starts the ids of {} runs", ids.len()))
                .help(format!("type more of it, as in: {}", ids[..ids.len().min(5)].join(", "))),
        }
        .into())
    }

    /// Removes a record. It vanishes from lists at once, even if deleting its files is cut short.
    pub fn remove(&self, record: &Record) -> io::Result<()> {
        let doomed = record.dir().with_file_name(format!(".{}.removed", record.id()));
        // On a full disk there may be no room for the new name.
        let dir = if fs::rename(record.dir(), &doomed).is_ok() { &doomed } else { record.dir() };
        crate::remove_tree(dir)
    }
}

/// The run whose worker has this environment.
pub fn enclosing_run(environment: &Environment) -> Option<String> {
    environment.non_empty("RUNYARD_RUN_ID").map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_dns_labels() {
        let slug = |name: &str| Home::new_id(name).rsplit_once('-').unwrap().0.to_owned();
        assert_eq!(slug("train"), "train");
        assert_eq!(slug("My GPT/2 $(run)"), "my-gpt-2-run");
        assert_eq!(slug("7b"), "run-7b");
        assert_eq!(slug("!?"), "run");
        assert_eq!([slug("résumé"), slug("re\u{301}sume\u{301}")], ["resume", "resume"]);
        assert_eq!(slug(&"a".repeat(100)).len(), SLUG_CHARS);
    }

    #[test]
    fn an_id_is_claimed_once_even_after_its_record_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::at(dir.path()).unwrap();
        let record = home.claim("a-1").unwrap().unwrap();
        assert_eq!(home.claim("a-1").unwrap(), None);
        home.remove(&record).unwrap();
        assert_eq!(home.claim("a-1").unwrap(), None, "the output folder still holds the old run's files");
    }
}
