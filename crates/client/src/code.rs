//! Decides what a job's snapshot is taken of, and points the job at it.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use runyard_backend::options::RemoteOptions;
use runyard_backend::staging::snapshot::{
    self, Digests, Outgoing, Reach, Rules, Scope, Selection, normal, relative,
};
use runyard_backend::staging::{self, Snapshot};
use runyard_backend::{Capabilities, Images, Result};
use runyard_core::job::{Command, Options};
use runyard_core::links::Origin;
use runyard_core::units::Memory;
use runyard_core::{Invalid, Job, Plan};
use runyard_host::Environment;
use runyard_host::program;
use runyard_record::{Home, Record};

use crate::requirements::{self, PythonEnvironment};
use crate::{Client, earlier, inherited};

const FILES_NAMED: usize = 10;
/// An absolute path to such a file of the project means the code, which a job only reads.
const SCRIPTS: [&str; 5] = ["py", "sh", "yaml", "yml", "toml"];

/// All that could be a path in a job's commands, variables and setup lines.
pub(super) fn words_of(job: &Job) -> BTreeSet<String> {
    let roles = job.roles.values().map(|role| (&role.command, &role.env));
    let stages = job.tasks.values().map(|stage| (&stage.command, &stage.env));
    let mut texts = Vec::from_iter(job.setup.iter().chain(&job.requirements).cloned());
    for (command, env) in roles.chain(stages).chain([(&job.command, &job.env)]) {
        texts.extend(command.iter().flat_map(Command::words).chain(env.values().cloned()));
    }
    texts.extend(job.tasks.values().flat_map(|stage| stage.lines.iter().chain(&stage.glob).cloned()));
    let parts = |text: &String| {
        let value = text.rsplit_once('=').map_or(text.as_str(), |(_, value)| value);
        let first_value = text.split_once('=').map_or(value, |(_, value)| value);
        let words = text.split(|c: char| c.is_whitespace() || "=,:;'\"()[]<>|&".contains(c));
        Vec::from_iter(
            words.chain([text, value, first_value]).filter(|word| !word.is_empty()).map(String::from),
        )
    };
    texts.iter().flat_map(parts).collect()
}

pub(super) fn reach(plan: &Plan, capabilities: Capabilities) -> Reach {
    match capabilities {
        Capabilities { remote: false, .. } => Reach::Local,
        Capabilities { shared_folder: false, .. } => Reach::Nothing,
        _ if plan.roles.iter().any(|role| role.image.is_some()) => Reach::Container,
        _ => Reach::SharedFolder,
    }
}

/// The snapshot starts high enough for `../` to lead where it does here.
pub(super) fn scope(
    here: &Path,
    include: &[String],
    words: &BTreeSet<String>,
    reach: Reach,
    environment: &Environment,
) -> Scope {
    let mentioned = if reach == Reach::Nothing {
        BTreeSet::new()
    } else {
        snapshot::paths_above(environment, here, words)
    };
    let ups = |word: &String| normal(word.as_ref()).iter().take_while(|part| *part == "..").count();
    let asked = words.iter().chain(&mentioned).map(ups).max().unwrap_or(0);
    let depth =
        || snapshot::repository_of(environment, here).map_or(0, |top| relative(here, top).iter().count());
    let levels = match reach {
        Reach::Local => asked.max(depth()).max(1),
        Reach::SharedFolder => asked.max(depth()),
        Reach::Container => asked,
        Reach::Nothing => 0,
    };
    let root = here.ancestors().take(levels + 1).last().unwrap_or(here).to_owned();
    let path_of = |word: &String| {
        let whole = normal(&here.join(word));
        let is_ours = whole.starts_with(here) || (ups(word) > 0 && whole.starts_with(&root));
        let is_the_kernels = ["/dev", "/proc", "/sys"].iter().any(|folder| whole.starts_with(folder));
        // An output's folder must be there, though the output is not yet.
        ((whole.exists() || ups(word) > 0) && !is_the_kernels)
            .then(|| if is_ours { relative(&whole, &root) } else { whole })
    };
    let [asked, mentioned] =
        [words, &mentioned].map(|words| BTreeSet::from_iter(words.iter().filter_map(path_of)));
    let (named, mentioned) = (&asked | &mentioned, &mentioned - &asked);
    Scope { folder: relative(here, &root), named, mentioned, include: include.to_vec(), root }
}

fn listed(files: &[PathBuf]) -> String {
    let mut names = Vec::from_iter(files.iter().take(FILES_NAMED).map(|path| path.display().to_string()));
    names.extend((files.len() > names.len()).then(|| format!("and {} more", files.len() - names.len())));
    names.join(", ")
}

impl Client {
    pub(super) fn tell_of_ignored_files(&self, snapshot: &Snapshot, has_shared_folder: bool) {
        if !snapshot.outputs().is_empty() {
            self.reporter.note(&format!(
                "an earlier run of this script wrote these checkpoints, so they are left out unless --include names them: {}",
                listed(snapshot.outputs())
            ));
        }
        match (listed(snapshot.ignored()), has_shared_folder) {
            (names, _) if names.is_empty() => {}
            (names, true) => self
                .reporter
                .note(&format!("workers also see these ignored files, unless --exclude names them: {names}")),
            (names, false) => self
                .reporter
                .note(&format!("these ignored files stay behind, unless --include sends them: {names}")),
        }
    }

    pub(super) fn scan(&self, scope: Scope, plan: &Plan, reach: Reach) -> Result<Snapshot> {
        let mut skipped = self.own_folders();
        // Other runs' output folders may be beside this one's, in the project.
        let place = Path::new(&plan.placement.output_dir).parent();
        let beside =
            place.filter(|place| place.starts_with(&scope.root) && !skipped.iter().any(|own| own == place));
        let is_a_runs =
            |entry: &std::fs::DirEntry| self.home.output_dir(&entry.file_name().to_string_lossy()).exists();
        skipped.extend(
            beside
                .into_iter()
                .flat_map(std::fs::read_dir)
                .flatten()
                .flatten()
                .filter(is_a_runs)
                .map(|it| it.path()),
        );
        let limit = RemoteOptions::of(&plan.options).snapshot_limit.filter(|_| reach != Reach::Local);
        let (here, runs) = (scope.here(), OnceCell::new());
        let writer = |time| {
            let runs = runs.get_or_init(|| earlier::runs(&self.home, &here, &plan.roles[0].command));
            let time = Timestamp::try_from(time).ok()?;
            runs.iter().filter(|(span, _)| span.contains(&time)).map(|(_, writer)| *writer).min()
        };
        let (limit, variables) =
            (limit.unwrap_or(Memory(u64::MAX)), inherited::variables(plan, reach, &self.environment));
        let rules = Rules {
            reach,
            exclude: &plan.exclude,
            skipped: &skipped,
            limit,
            writer: &writer,
            variables,
            environment: &self.environment,
        };
        Snapshot::scan(scope, &rules, self.reporter.as_ref())
            .inspect(|snapshot| self.tell_of_credentials(snapshot))
    }

    /// They may lie in the project.
    fn own_folders(&self) -> Vec<PathBuf> {
        let home = self.home.root().canonicalize().unwrap_or_else(|_| self.home.root().to_owned());
        let remote = format!("remote.{}", nix::unistd::geteuid());
        ["runs", "output", "binaries", "sweeps", "points", "homes", requirements::FOLDER, &remote]
            .map(|name| home.join(name))
            .into()
    }

    /// Which of this folder's files go to another machine, for a job that is submitted there.
    pub fn selection(&self, job: &Job, options: &Options) -> Result<Selection> {
        let mut words = words_of(job);
        words.extend(job.grid.values().flatten().cloned());
        let scope =
            scope(self.environment.folder()?, &job.include, &words, Reach::SharedFolder, &self.environment);
        let limits = [options]
            .into_iter()
            .chain(job.options.values())
            .filter_map(|it| RemoteOptions::of(it).snapshot_limit);
        let default = RemoteOptions::specs().into_iter().find(|spec| spec.name == "snapshot_limit");
        let limit = limits.chain(default.and_then(|spec| spec.default?.parse().ok())).next();
        Ok(Selection {
            scope,
            exclude: job.exclude.clone(),
            limit_bytes: limit.map_or(u64::MAX, |limit| limit.0),
        })
    }

    pub fn outgoing(&self, selection: &Selection) -> Result<Outgoing> {
        let outgoing =
            Outgoing::scan(selection, &self.own_folders(), &self.environment, self.reporter.as_ref())?;
        self.tell_of_credentials(&outgoing.snapshot);
        self.tell_of_ignored_files(&outgoing.snapshot, false);
        Ok(outgoing)
    }

    fn tell_of_credentials(&self, snapshot: &Snapshot) {
        if let [first, ..] = snapshot.credentials() {
            self.reporter.note(&format!(
                "credentials are left out of the snapshot: {}; pass their values with --secret NAME, or send one with `--include {}`",
                listed(snapshot.credentials()),
                first.display()
            ));
        }
    }

    /// Makes a new plan use the snapshot's code, and warns of what it names that is not there.
    pub(super) fn point_at(
        &self,
        snapshot: &Snapshot,
        plan: &mut Plan,
        import_folders: &[PathBuf],
        capabilities: Capabilities,
        is_point: bool,
    ) {
        let (scope, record) = (snapshot.scope(), self.home.record(&plan.run_id));
        let top = match PathBuf::from(&plan.placement.work_dir) {
            top if capabilities.shared_folder && top == record.code_dir() => {
                record.code_dir_for(snapshot.root())
            }
            top => top,
        };
        let text = |path: &Path| normal(&top.join(path)).to_string_lossy().into_owned();
        plan.placement.work_dir = text(&scope.folder);
        plan.placement.import_paths = import_folders.iter().map(|folder| text(folder)).collect();
        plan.placement.links =
            snapshot.links(&top, &inherited::commands(plan), is_point.then(|| owners(&record)).as_deref());
        let origin = Origin { project: snapshot.root().to_owned(), snapshot: top.clone() };
        plan.placement.origin = capabilities.shared_folder.then_some(origin);

        let here = scope.here();
        let copy_of = |path: &Path| {
            let is_copied = path.strip_prefix(snapshot.root()).is_ok_and(|inner| snapshot.has_code_at(inner));
            is_copied.then(|| Path::new(".").join(relative(path, &here)))
        };
        let stages =
            plan.tasks.iter_mut().flat_map(|tasks| &mut tasks.stages).map(|stage| &mut stage.command);
        for command in plan.roles.iter_mut().map(|role| &mut role.command).chain(stages) {
            let Command::Words(words) = command else { continue };
            for (place, word) in words.iter_mut().enumerate() {
                let start = word.find("=/").map_or(0, |sign| sign + 1);
                let path = Path::new(&word[start..]);
                let is_script = path.extension().is_some_and(|kind| {
                    SCRIPTS.iter().any(|known| kind == *known)
                        || (kind == "json"
                            && path.file_name().is_some_and(|name| name.to_string_lossy().contains("config")))
                });
                if let Some(copy) = copy_of(path).filter(|_| place == 0 || is_script) {
                    word.replace_range(start.., &copy.to_string_lossy());
                }
            }
        }

        let mounted = |path: &Path| plan.mounts.iter().any(|mount| path.starts_with(&mount.target));
        for role in &plan.roles {
            let sees_host = role.image.is_none() && capabilities.shared_folder;
            for word in role.command.words() {
                let path = Path::new(word.rsplit_once('=').map_or(&*word, |(_, value)| value));
                if path.as_os_str().is_empty()
                    || !here.join(path).exists()
                    || mounted(path)
                    || path.ends_with(".git")
                {
                    continue;
                }
                let (shown, whole) = (path.display(), normal(&here.join(path)));
                self.reporter.warn(&match copy_of(path).filter(|_| path.starts_with(&here)) {
                    Some(copy) => format!("{shown} is not the snapshot's copy; write it as {}", copy.display()),
                    None if path.starts_with(&here) && !sees_host => format!("{shown} is not in the snapshot; add it with --include, or --mount it"),
                    None if path.is_absolute() || snapshot.contains(path) => continue,
                    None if path.starts_with("..") => format!("{shown} is outside the snapshot; give {} where nodes can see it, or submit from a folder above", whole.display()),
                    None => format!("{shown} is left out of the snapshot; add it with `--include {shown}`, or give a path that nodes can see"),
                });
            }
        }
    }
}

fn owners(record: &Record) -> PathBuf {
    Home::of(record).root().join("points").join("owners")
}

/// A point that got another value would share a table with the rest, and nothing would tell them apart.
pub(super) fn check_variables(
    record: &Record,
    plan: &Plan,
    capabilities: Capabilities,
    environment: &Environment,
) -> Result<()> {
    let (then, now) = (
        Digests::of(record).unwrap_or_default(),
        inherited::variables(plan, reach(plan, capabilities), environment),
    );
    let Some(name) = then.changed_variable(&now) else { return Ok(()) };
    let message = format!(
        "{} has changed since {} was submitted, and its code reads that",
        name.display(),
        record.id()
    );
    Err(Invalid::new(message).help("set it as it was, or add --new-code").into())
}

/// Gives `plan` the folders that go with the snapshot of another plan.
pub(super) fn place_like(plan: &mut Plan, record: &Record, other: &Plan, its_record: &Record) {
    // A backend's own folders are named after the run too.
    let text = |path: &str| match Path::new(path).strip_prefix(its_record.dir()) {
        Ok(inner) => record.dir().join(inner).to_string_lossy().into_owned(),
        Err(_) => path.replace(its_record.id(), record.id()),
    };
    let (own, theirs) = (&mut plan.placement, &other.placement);
    own.work_dir = text(&theirs.work_dir);
    own.import_paths = theirs.import_paths.iter().map(|path| text(path)).collect();
    own.links.clone_from(&theirs.links);
    own.requirements.clone_from(&theirs.requirements);
    own.origin.clone_from(&theirs.origin);
    let tops = own.links.iter_mut().map(|links| &mut links.snapshot);
    for top in tops.chain(own.origin.iter_mut().map(|origin| &mut origin.snapshot)) {
        *top = text(&top.to_string_lossy()).into();
    }
}

/// For a run whose snapshot is taken again. Its plan stays right for the old one too, in case that is cut short.
pub(super) fn add_links(plan: &mut Plan, snapshot: &Snapshot, point: Option<&Record>) {
    let depth = snapshot.scope().folder.iter().count();
    let work_dir = Path::new(&plan.placement.work_dir);
    let (top, commands) = (work_dir.ancestors().nth(depth).unwrap_or(work_dir), inherited::commands(plan));
    let Some(mut links) = snapshot.links(top, &commands, point.map(owners).as_deref()) else { return };
    let were_unreadable = plan.placement.links.as_ref().is_some_and(|old| old.are_unreadable);
    links.mounts.extend(plan.placement.links.take().into_iter().flat_map(|old| old.mounts));
    links.are_unreadable |= were_unreadable;
    plan.placement.links = Some(links);
}

/// The snapshot's folders that go first on Python's import path.
pub(super) fn import_folders(
    plan: &Plan,
    snapshot: &Snapshot,
    python: Option<&PythonEnvironment>,
    environment: &Environment,
) -> Vec<PathBuf> {
    if python.is_none() && plan.roles.iter().all(|role| role.image.is_some()) {
        return Vec::new();
    }
    let is_package =
        |file: &Path| ["pyproject.toml", "setup.py", "setup.cfg"].iter().any(|name| file.ends_with(name));
    staging::import_paths(
        snapshot.root(),
        |folder| snapshot.has_modules_at(folder),
        python.is_some() || snapshot.files().any(is_package),
        &python.map_or_else(|| environment.clone(), |python| python.activated(environment)),
    )
}

/// A container would make such a folder in its own layer, and what is written there would end with it.
pub(super) fn check_project_paths(
    plan: &Plan,
    snapshot: &Snapshot,
    capabilities: Capabilities,
) -> Result<()> {
    let (here, options) = (snapshot.scope().here(), serde_json::to_string(&plan.options).unwrap_or_default());
    if capabilities.images != Images::Required || !plan.keeps_files || here.parent().is_none() {
        return Ok(());
    }
    let is_mounted = |above: &Path| {
        let in_options =
            ["\"", ",", ":"].iter().any(|end| options.contains(&format!("{}{end}", above.display())));
        (above.parent().is_some() && in_options)
            || plan.mounts.iter().any(|mount| above == Path::new(&mount.target))
            || above == Path::new(&plan.placement.output_dir)
    };
    for role in &plan.roles {
        for word in role.command.words() {
            let path = Path::new(word.rsplit_once('=').map_or(&*word, |(_, value)| value));
            if path.starts_with(&here) && !path.is_file() && !path.ancestors().any(is_mounted) {
                let (shown, own) = (path.display(), Path::new(".").join(relative(path, &here)));
                let invalid = Invalid::new(format!(
                    "{shown} is not in the container, so files written there would be lost"
                ))
                .help(format!("write it as {}, use {{output_dir}}, or mount it", own.display()));
                return Err(plan.blame(role, invalid.at("command")).into());
            }
        }
    }
    Ok(())
}

/// A program that can only be in the snapshot, and is not, would fail after the wait for nodes.
pub(super) fn check_programs(plan: &Plan, snapshot: &Snapshot, environment: &Environment) -> Result<()> {
    let here = snapshot.scope().here();
    for role in &plan.roles {
        let Command::Words(words) = &role.command else { continue };
        let (name, path) = (&words[0], Path::new(&words[0]));
        if path.is_relative() && (name.contains('/') || name.ends_with(".py")) && !here.join(path).exists() {
            let mut invalid =
                match program::resolve(&role.command, &here, environment.under(&[&role.env], "PATH")) {
                    Ok(_) => continue,
                    Err(missing) => missing.invalid,
                };
            if role.image.is_some() {
                invalid.help =
                    invalid.help.map(|help| help + " (a program in the image needs its absolute path)");
            }
            return Err(plan.blame(role, invalid.at("command")).into());
        }
    }
    Ok(())
}
