//! Decides what becomes of each file: a copy, a link, or nothing.

mod ignored;
mod neighbours;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytesize::ByteSize;
use ignore::WalkBuilder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use runyard_core::units::Memory;
use runyard_core::{Invalid, links};
use runyard_host::Environment;

pub use self::ignored::Writer;
use super::kinds::{is_environment, is_library, is_module, is_output_folder};
use super::mentions::Mentions;
use super::sent::{SENT_FILE, Sent, SentEntry, mirror_of};
use super::{Reach, Scope, Snapshot, Variables, biggest, credentials, git, relative};
use crate::{Reporter, Result};

const MAX_FILES: usize = 100_000;
const SMALLER: &str = "add what the job does not need to .gitignore, or submit from the project's own folder";
/// Tools make these again by themselves.
const CACHES: [&str; 7] =
    [".git", SENT_FILE, "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".ipynb_checkpoints"];

/// A larger file that need not travel is linked.
const SMALL_FILE_BYTES: u64 = 1 << 20;
/// How much is copied of ignored files, and of modules or code that need not travel.
const INPUT_BYTES: u64 = 8 << 20;
const CODE_BYTES: u64 = 64 << 20;
/// How many entries of ignored folders are made one by one. A folder with more is linked whole.
const INPUT_ENTRIES: usize = 2_000;
/// With more files than this and no Python among them, a folder is data.
const DATA_FOLDER_FILES: usize = 2_000;

/// What a job and its backend say of any snapshot of it.
pub struct Rules<'a> {
    pub reach: Reach,
    pub exclude: &'a [String],
    /// runyard's own folders, which may lie in the project.
    pub skipped: &'a [PathBuf],
    pub limit: Memory,
    /// What wrote an ignored file that was last changed then.
    pub writer: &'a dyn Fn(SystemTime) -> Option<Writer>,
    pub variables: Variables,
    pub environment: &'a Environment,
}

struct Scan<'a> {
    snapshot: Snapshot,
    rules: &'a Rules<'a>,
    reporter: &'a dyn Reporter,
    /// The files of the project, as against what git ignores.
    code: BTreeSet<PathBuf>,
    /// With the pattern of `--include` that asks for each.
    included: BTreeMap<PathBuf, Vec<String>>,
    excluded: Gitignore,
    /// The next submission may change any of its files.
    is_of_mirror: bool,
    /// Those in which ignored files count as the job's inputs.
    homes: BTreeSet<PathBuf>,
    ignored: Vec<(PathBuf, Metadata)>,
    input_bytes: u64,
    code_bytes: u64,
    input_entries: usize,
}

fn patterns(root: &Path, lines: &[String]) -> std::result::Result<Gitignore, Invalid> {
    let mut builder = GitignoreBuilder::new(root);
    for line in lines {
        // A pattern that starts with `/` starts at the root.
        let absolute =
            root.to_str().and_then(|root| line.strip_prefix(root)).filter(|rest| rest.starts_with('/'));
        let added = builder.add_line(None, absolute.or(line.strip_prefix("./")).unwrap_or(line));
        added.map_err(|error| bad_pattern(line, &format!("is no pattern: {error}")))?;
    }
    builder.build().map_err(|error| bad_pattern(&lines.join(" "), &format!("is no pattern: {error}")))
}

fn bad_pattern(pattern: &str, problem: &str) -> Invalid {
    Invalid::new(format!("`{pattern}` {problem}")).help("write it as in .gitignore, like data/*.json")
}

fn holds(set: &BTreeSet<PathBuf>, path: &Path) -> bool {
    set.range(path.to_owned()..).next().is_some_and(|first| first.starts_with(path))
}

/// Takes `size` from `budget` if that has it.
fn spend(budget: &mut u64, size: u64) -> bool {
    budget.checked_sub(size).map(|rest| *budget = rest).is_some()
}

impl Snapshot {
    pub fn scan(scope: Scope, rules: &Rules<'_>, reporter: &dyn Reporter) -> Result<Self> {
        let here = scope.here();
        if !here.is_dir() {
            let invalid = Invalid::new(format!("the project's folder {} is gone", here.display()));
            return Err(invalid.help("move it back, or link to it from there").into());
        }
        let repository = git::repository_of(rules.environment, &here);
        // A job imports from the rest of its repository and from the libraries that it names, unless those are too much to take.
        let top = repository.filter(|top| *top != here && rules.reach != Reach::Container);
        let top = top.and_then(|top| top.strip_prefix(&scope.root).ok());
        let is_beside = |path: &&PathBuf| {
            path.is_relative() && !path.starts_with(&scope.folder) && !scope.folder.starts_with(path)
        };
        let libraries =
            scope.named.iter().filter(is_beside).filter(|path| is_library(&scope.root.join(path)));
        let libraries = Vec::from_iter(libraries.cloned());
        let mut choices =
            vec![Vec::from_iter(libraries.iter().cloned().chain(top.map(Path::to_owned))), libraries];
        choices.retain(|folders| !folders.is_empty());
        choices.dedup();
        let scan = |folders| Self::scan_with(scope.clone(), folders, rules, reporter);
        let fitting =
            choices.into_iter().map(scan).find(|scanned| !matches!(scanned, Err(crate::Error::Invalid(_))));
        let snapshot = fitting.unwrap_or_else(|| scan(Vec::new()))?;
        let (commit, variables) =
            (repository.and_then(|top| git::commit(rules.environment, top)), rules.variables.clone());
        Ok(Self {
            environment: rules.environment.clone(),
            repository: repository.map(Path::to_owned),
            commit,
            variables,
            ..snapshot
        })
    }

    fn scan_with(
        scope: Scope,
        folders: Vec<PathBuf>,
        rules: &Rules<'_>,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let excluded = patterns(&scope.here(), rules.exclude).map_err(|invalid| invalid.at("exclude"))?;
        // A script imports what lies beside it.
        let is_script =
            |path: &&PathBuf| path.is_relative() && path.extension().is_some_and(|kind| kind == "py");
        let beside =
            scope.named.difference(&scope.mentioned).filter(is_script).filter_map(|script| script.parent());
        let beside = beside.filter(|folder| !folder.starts_with(&scope.folder)).map(Path::to_owned);
        let homes = beside.chain(folders).chain([scope.folder.clone()]).collect();
        let mut scan = Scan {
            snapshot: Self { scope, reach: rules.reach, taken: jiff::Timestamp::now(), ..Self::default() },
            rules,
            reporter,
            code: BTreeSet::new(),
            included: BTreeMap::new(),
            excluded,
            is_of_mirror: false,
            homes,
            ignored: Vec::new(),
            input_bytes: INPUT_BYTES,
            code_bytes: CODE_BYTES,
            input_entries: INPUT_ENTRIES,
        };
        scan.list_code()?;
        scan.list_included()?;
        scan.add_folder(Path::new(""))?;
        scan.snapshot.mentions =
            Mentions::read(&scan.snapshot.scope, scan.snapshot.files(), &rules.variables.commands);
        // Loose files first, so that no folder of old logs uses up their share.
        scan.ignored.sort_by_key(|(path, entry)| (entry.is_dir(), entry.len(), path.clone()));
        for (path, entry) in std::mem::take(&mut scan.ignored) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if !name.starts_with('.') && !name.ends_with(".egg-info") {
                scan.snapshot.ignored.push(relative(&path, &scan.snapshot.scope.folder));
            }
            scan.add_ignored(path, &entry)?;
        }
        let mut snapshot = scan.snapshot;
        snapshot.credentials.sort();
        snapshot.included = scan.included.into_keys().collect();
        let leads_out = |path: &&PathBuf| {
            let link = snapshot.root().join(path);
            link.is_symlink()
                && link.canonicalize().is_ok_and(|real| !real.starts_with(snapshot.scope.here()))
        };
        snapshot.outward = snapshot.files.keys().chain(&snapshot.inputs).filter(leads_out).cloned().collect();
        let ignored = std::mem::take(&mut snapshot.ignored);
        let is_present = |path: &PathBuf| {
            let path = super::normal(&snapshot.scope.folder.join(path));
            let mut links =
                snapshot.links.range(path.clone()..).take_while(|(link, _)| link.starts_with(&path));
            (rules.reach != Reach::Nothing && holds(&snapshot.inputs, &path))
                || links.any(|(link, _)| rules.reach == Reach::Nothing || !snapshot.left_out.contains(link))
        };
        snapshot.ignored = BTreeSet::from_iter(ignored.into_iter().filter(is_present)).into_iter().collect();
        if snapshot.bytes() > rules.limit.0 {
            let (size, root, limit) = (ByteSize(snapshot.bytes()), snapshot.scope.here(), rules.limit);
            let message = format!(
                "the code in {} takes {size}, past the snapshot's limit of {limit}; the biggest files are:",
                root.display()
            );
            let help = format!("{SMALLER}; or use --in-place, or `-o snapshot_limit=SIZE`");
            return Err(Invalid::new(message + &biggest(&snapshot.files)).help(help).into());
        }
        Ok(snapshot)
    }
}

impl Scan<'_> {
    fn whole(&self, path: &Path) -> PathBuf {
        super::normal(&self.snapshot.root().join(path))
    }

    /// Everything below a folder, but for environments, caches and runyard's own folders.
    fn walk(&self, folder: &Path, honours_ignores: bool) -> impl Iterator<Item = ignore::DirEntry> + use<> {
        let (mut walk, skipped) = (WalkBuilder::new(folder), self.rules.skipped.to_vec());
        let (is_in_repository, excluded) =
            (git::repository_of(self.rules.environment, folder).is_some(), self.excluded.clone());
        walk.standard_filters(honours_ignores).hidden(false).ignore(false).require_git(is_in_repository);
        walk.parents(honours_ignores && is_in_repository).git_global(honours_ignores && is_in_repository);
        walk.filter_entry(move |entry| {
            let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
            !(CACHES.iter().any(|cache| entry.file_name() == *cache)
                || (is_folder && is_environment(entry.path()))
                || (honours_ignores && excluded.matched(entry.path(), is_folder).is_ignore())
                || skipped.iter().any(|folder| folder == entry.path()))
        });
        walk.build().flatten().filter(|entry| entry.depth() > 0)
    }

    fn list_sent(&mut self, mirror: &Path) -> Result<()> {
        let (Sent { entries, partial }, root) = (Sent::of(mirror)?, self.snapshot.root().to_owned());
        let own = |path: PathBuf| Some(mirror.join(path).strip_prefix(&root).ok()?.to_owned());
        self.snapshot.partial.extend(partial.into_iter().filter_map(own));
        for (path, entry) in entries.into_iter().filter_map(|(path, entry)| Some((own(path)?, entry))) {
            if let SentEntry::LeftBehind(size) = entry {
                self.snapshot.sizes.insert(path.clone(), size);
                self.snapshot.left_out.insert(path);
            } else {
                self.code.insert(path);
            }
        }
        Ok(())
    }

    fn list_code(&mut self) -> Result<()> {
        if let Some(mirror) = mirror_of(&self.snapshot.scope.here()) {
            self.is_of_mirror = true;
            return self.list_sent(mirror);
        }
        for home in self.homes.clone() {
            let folder = self.whole(&home);
            if let Some(files) = git::files(self.rules.environment, &folder) {
                self.code.extend(files.iter().map(|file| home.join(file)));
                continue;
            }
            for entry in self.walk(&folder, true) {
                self.reporter.check_interrupted()?;
                self.code.insert(relative(entry.path(), self.snapshot.root()));
                if self.rules.reach != Reach::Local {
                    self.check_count(self.code.len())?;
                }
            }
        }
        Ok(())
    }

    fn list_included(&mut self) -> Result<()> {
        let here = self.snapshot.scope.here();
        for pattern in self.snapshot.scope.include.clone() {
            let wanted =
                patterns(&here, std::slice::from_ref(&pattern)).map_err(|invalid| invalid.at("include"))?;
            let mut has_matched = false;
            for entry in self.walk(&here, false) {
                self.reporter.check_interrupted()?;
                if wanted.matched_path_or_any_parents(entry.path(), entry.path().is_dir()).is_ignore() {
                    let path = relative(entry.path(), self.snapshot.root());
                    self.code.insert(path.clone());
                    self.included.entry(path).or_default().push(pattern.clone());
                    has_matched = true;
                }
            }
            if !has_matched {
                return Err(bad_pattern(&pattern, &format!("matches no file in {}", here.display()))
                    .at("include")
                    .into());
            }
        }
        Ok(())
    }

    fn check_count(&self, count: usize) -> Result<()> {
        if count > MAX_FILES {
            let here = self.snapshot.scope.here();
            let message =
                format!("{} has more than the snapshot's limit of {MAX_FILES} files", here.display());
            return Err(Invalid::new(message).help(format!("{SMALLER}; or use --in-place")).into());
        }
        Ok(())
    }

    /// The patterns of `--include` that match a path, or something below it.
    fn includers(&self, path: &Path) -> impl Iterator<Item = &String> {
        let below = self.included.range(path.to_owned()..).take_while(move |(own, _)| own.starts_with(path));
        below.flat_map(|(_, patterns)| patterns)
    }

    /// A folder's entries that may be in a snapshot, in the order of their names. It deals with the others.
    fn entries(&mut self, folder: &Path, most: usize) -> Result<Vec<(PathBuf, Metadata)>> {
        let (whole, mut entries) = (self.whole(folder), Vec::new());
        let listing = match fs::read_dir(&whole) {
            Err(error) if holds(&self.code, folder) && self.is_at_home(folder) => {
                let message = format!("cannot take a snapshot: {}: {error}", whole.display());
                return Err(Invalid::new(message).help(SMALLER).into());
            }
            listing => listing.into_iter().flatten().flatten(),
        };
        for entry in listing.take(most) {
            self.reporter.check_interrupted()?;
            let (path, Ok(metadata)) = (folder.join(entry.file_name()), entry.metadata()) else { continue };
            let is_plain = metadata.is_dir() || metadata.is_file() || metadata.is_symlink();
            if !is_plain
                || CACHES.iter().any(|cache| entry.file_name() == *cache)
                || self.rules.skipped.contains(&entry.path())
            {
                continue;
            }
            if path.to_str().is_none() {
                let is_excluded = entry.path().starts_with(self.snapshot.scope.here())
                    && self.excluded.matched_path_or_any_parents(entry.path(), metadata.is_dir()).is_ignore();
                if self.is_at_home(folder) && !is_excluded {
                    let message = format!("cannot take a snapshot: the name {:?} is not UTF-8", entry.path());
                    let help =
                        "rename it, leave it out with an --exclude such as 'caf*.txt', or use --in-place";
                    return Err(Invalid::new(message).help(help).into());
                }
            } else if self.admits(&path, &metadata) {
                entries.push((path, metadata));
            }
        }
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    fn is_at_home(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.homes.contains(above))
    }

    fn admits(&mut self, path: &Path, entry: &Metadata) -> bool {
        let (whole, reach, scope) = (self.whole(path), self.rules.reach, &self.snapshot.scope);
        if holds(&self.homes, path) {
            return true;
        }
        let is_linked = if entry.is_dir() && is_environment(&whole) {
            reach == Reach::Local
                || (reach == Reach::SharedFolder && (holds(&scope.named, path) || self.is_in_a_script(path)))
        } else if credentials::is_credential(&scope.root, path, entry)
            && !self.includers(path).any(|pattern| credentials::is_named_by(pattern, path))
        {
            if reach != Reach::Local && self.is_at_home(path) {
                self.snapshot.credentials.push(relative(path, &scope.folder));
            }
            // On one machine nothing travels, and the job would miss its `.env`.
            reach == Reach::Local && self.is_at_home(path)
        } else if path.starts_with(&scope.folder)
            && self.excluded.matched_path_or_any_parents(&whole, entry.is_dir()).is_ignore()
            && self.includers(path).next().is_none()
        {
            false
        } else {
            return true;
        };
        if is_linked {
            self.snapshot.never_copied.insert(path.to_owned());
            self.link(path);
        } else {
            self.snapshot.left_out.insert(path.to_owned());
        }
        false
    }

    /// Whether a shell script or a Makefile of the project mentions it.
    fn is_in_a_script(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy() + "/bin";
        let is_script = |file: &&PathBuf| {
            file.extension()
                .is_none_or(|kind| ["sh", "bash", "slurm", "sbatch"].iter().any(|known| kind == *known))
        };
        let mut scripts = self.code.iter().filter(is_script).map(|file| self.whole(file));
        scripts.any(|file| {
            file.metadata().is_ok_and(|entry| entry.is_file() && entry.len() <= SMALL_FILE_BYTES)
                && fs::read_to_string(file).is_ok_and(|text| text.contains(&*name))
        })
    }

    fn link(&mut self, path: &Path) {
        let source = if self.rules.reach == Reach::Nothing {
            self.snapshot.left_out.insert(path.to_owned());
            links::UNREADABLE.into()
        } else {
            self.whole(path)
        };
        self.snapshot.links.insert(path.to_owned(), source);
    }

    /// Adds a folder that has code in it, or is on the way to one.
    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        self.snapshot.folders.insert(folder.to_owned());
        if !self.is_at_home(folder) {
            return self.add_neighbours(folder);
        }
        for (path, entry) in self.entries(folder, usize::MAX)? {
            self.check_count(self.snapshot.files.len() + self.snapshot.folders.len())?;
            // A run may be submitted from within another's snapshot.
            if let Some(source) = links::source_of(&self.whole(&path)).filter(|_| entry.is_symlink()) {
                self.snapshot.links.insert(path, source);
            } else if !holds(&self.code, &path) && !holds(&self.homes, &path) {
                self.ignored.push((path, entry));
            } else if (self.rules.reach == Reach::Local && !self.is_of_mirror && self.is_large(&path, &entry))
                || self.is_huge_checkpoint(&path, &entry)
            {
                self.link(&path);
                self.snapshot.large.insert(path);
            } else if entry.is_dir() {
                self.add_folder(&path)?;
            } else {
                self.snapshot.files.insert(path, entry.len());
            }
        }
        Ok(())
    }

    /// `--include` also says to start from a checkpoint, which must work whatever its size.
    fn is_huge_checkpoint(&self, path: &Path, entry: &Metadata) -> bool {
        self.rules.reach != Reach::Nothing
            && entry.len() > self.rules.limit.0 / 2
            && self.included.contains_key(path)
            && runyard_core::checkpoints::is_checkpoint(path)
    }

    /// Whether it is data that git does not ignore.
    fn is_large(&mut self, path: &Path, entry: &Metadata) -> bool {
        if entry.is_dir() {
            let below = || self.code.range(path.to_owned()..).take_while(|file| file.starts_with(path));
            return below().nth(DATA_FOLDER_FILES).is_some()
                && !below().any(|file| is_module(file))
                && !holds(&self.homes, path);
        }
        let is_text = entry.len() <= SMALL_FILE_BYTES / 16;
        !(is_module(path)
            || is_text
            || (entry.len() <= SMALL_FILE_BYTES && spend(&mut self.code_bytes, entry.len())))
    }
}
