//! Finds what a project's scripts take from outside it: paths above its folder, and environment variables.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use runyard_core::checkpoints::is_checkpoint;
use runyard_core::paths::has_ending;
use runyard_host::Environment;

use super::kinds::{is_environment, is_library};
use super::{Scope, git, normal, relative};

const SOURCES: [&str; 6] = ["py", "sh", "bash", "yaml", "yml", "gin"];
/// A larger file is generated, or data.
const SOURCE_BYTES: u64 = 256 << 10;
const ENTRIES_PER_FOLDER: usize = 20_000;

/// The text of a script or a configuration. A file with no ending is a script if it starts like one.
pub(super) fn source_text(path: &Path) -> Option<String> {
    let is_source = path.extension().is_none() || has_ending(path, &SOURCES);
    let is_small = || path.metadata().is_ok_and(|file| file.is_file() && file.len() <= SOURCE_BYTES);
    let text = (is_source && is_small()).then(|| fs::read_to_string(path).ok())??;
    (path.extension().is_some() || text.starts_with("#!")).then_some(text)
}

/// What a snapshot's scripts and configurations, and its job's commands, have in them.
#[derive(Debug, Default)]
pub(super) struct Mentions {
    /// The words that may be names of files.
    pub names: BTreeSet<OsString>,
    pub variables: BTreeSet<String>,
    /// The checkpoints whose absolute paths are there, whole or as a folder and a name.
    pub checkpoints: BTreeSet<PathBuf>,
    /// An absolute path is that of a file which its folder lacks.
    pub has_absent_file: bool,
    pub has_update_mode: bool,
    /// The names of files in configurations.
    pub configured: BTreeSet<OsString>,
    pub leaves_snapshot: bool,
}

impl Mentions {
    pub fn read<'a>(scope: &Scope, files: impl Iterator<Item = &'a Path>, commands: &str) -> Self {
        let (mut found, here) = (Self::default(), scope.here());
        let sources = files.filter_map(|file| Some((file, source_text(&scope.root.join(file))?)));
        for (file, text) in sources.chain([(Path::new(""), commands.to_owned())]) {
            found.names.extend(file_names(&text, has_ending(file, &["py"])).map(OsString::from));
            found.variables.extend(variables(&text).map(String::from));
            found.leaves_snapshot |= leaves_snapshot(&text, &here);
            found.has_update_mode |= ["\"r+", "'r+", "\"rb+", "'rb+"].iter().any(|mode| text.contains(mode));
            let is_configuration = has_ending(file, &["yaml", "yml", "gin"]);
            let lines = text.lines().filter(|line| is_configuration || line.contains('/'));
            let words = lines
                .flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"',[]()".contains(c)))
                .map(Path::new);
            let mut paths = BTreeSet::new();
            for word in words.filter(|word| is_configuration || word.to_string_lossy().contains('/')) {
                // Lightning's `epoch=3.ckpt` has the sign of an assignment in it.
                let value =
                    word.to_str().and_then(|word| word.split_once('=')).map(|(_, value)| Path::new(value));
                for path in [word].into_iter().chain(value).filter(|path| path.is_absolute()) {
                    found.checkpoints.extend(is_checkpoint(path).then(|| path.to_owned()));
                    paths.insert(path);
                }
                found.configured.extend(word.file_name().filter(|_| is_configuration).map(OsString::from));
            }
            let is_absent = |path: &&Path| {
                let folder = path.parent().filter(|folder| folder.parent().is_some());
                path.extension().is_some() && folder.is_some_and(Path::is_dir) && !path.exists()
            };
            found.has_absent_file |= !file.as_os_str().is_empty() && paths.iter().any(is_absent);
            if !paths.is_empty() && has_ending(file, &["py"]) {
                let names =
                    BTreeSet::from_iter(file_names(&text, true).filter(|name| is_checkpoint(name.as_ref())));
                for name in names.into_iter().filter(|name| is_only_loaded(&text, name)) {
                    let wholes = paths.iter().map(|folder| folder.join(name));
                    found.checkpoints.extend(wholes.filter(|whole| whole.is_file()));
                }
            }
        }
        found
    }
}

/// As against a checkpoint that a script saves, or resumes if it finds it, by its name or through a variable.
fn is_only_loaded(text: &str, name: &str) -> bool {
    let assignments = text.lines().filter_map(|line| line.split_once('='));
    let paths = assignments.filter(|(_, value)| value.contains(name) && !value.contains("load("));
    let variables = Vec::from_iter(paths.filter_map(|(left, _)| left.trim().rsplit(|c| !is_name(c)).next()));
    let signs = ["save", "dump", "exists", "isfile", "is_file", "resume", "ckpt_path=", "wb'", "wb\""];
    let mut lines = text.lines().filter(|line| signs.iter().any(|sign| line.contains(sign)));
    let is_variable = |word: &str| !word.is_empty() && variables.contains(&word);
    !lines.any(|line| line.contains(name) || line.split(|c| !is_name(c)).any(is_variable))
}

pub(super) fn is_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The words that stand as a variable's name does in a shell, in Python or in Hydra's `${oc.env:NAME}`.
fn variables(text: &str) -> impl Iterator<Item = &str> {
    let starts = text.match_indices(['$', '{', '"', '\'', ':']);
    let words = starts.filter_map(|(place, _)| text[place + 1..].split(|c| !is_name(c)).next());
    words.filter(|word| word.contains(char::is_uppercase) && !word.contains(char::is_lowercase))
}

/// The words that may be the name of a file or a folder. In Python those are in strings.
fn file_names(text: &str, is_python: bool) -> impl Iterator<Item = &str> {
    let starts = text.match_indices(move |c| {
        matches!(c, '"' | '\'' | '/') || (!is_python && matches!(c, ' ' | '\t' | '\n' | '=' | ',' | '['))
    });
    starts.filter_map(|(place, _)| text[place + 1..].split(|c| !is_name(c) && !".-".contains(c)).next())
}

/// Whether a script goes to the project's own folder, or starts a Python that finds an editable install there.
fn leaves_snapshot(text: &str, here: &Path) -> bool {
    let drops_our_path = |line: &str| {
        line.split_once("PYTHONPATH=").is_some_and(|(_, value)| !value.contains("PYTHONPATH"))
            || ["python -I", "python3 -I", "python -E", "python3 -E", "unset PYTHONPATH"]
                .iter()
                .any(|words| line.contains(words))
    };
    let enters = |line: &str| {
        (line.contains("cd ") || line.contains("sys.path")) && line.contains(&*here.to_string_lossy())
    };
    // Searching the whole text is much quicker than searching each line.
    ["PYTHONPATH", " -I", " -E", &*here.to_string_lossy()].iter().any(|sign| text.contains(sign))
        && text
            .lines()
            .any(|line| !line.trim_start().starts_with('#') && (drops_our_path(line) || enters(line)))
}

fn files(environment: &Environment, folder: &Path) -> Vec<PathBuf> {
    if let Some(files) = git::files(environment, folder) {
        return files.iter().take(ENTRIES_PER_FOLDER).map(|file| folder.join(file)).collect();
    }
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.require_git(false)
        .parents(false)
        .git_global(false)
        .filter_entry(|entry| !is_environment(entry.path()));
    walk.build().flatten().take(ENTRIES_PER_FOLDER).map(ignore::DirEntry::into_path).collect()
}

/// The words that start with `../`.
fn upward_paths(text: &str) -> impl Iterator<Item = &str> {
    let lines =
        text.contains("../").then(|| text.lines()).into_iter().flatten().filter(|line| line.contains("../"));
    lines
        .flat_map(|line| line.split(|c| !is_name(c) && !"./-".contains(c)))
        .map(|word| word.trim_start_matches('/'))
        .filter(|word| word.starts_with("../"))
}

/// What the scripts in `here` use of the folders above it, relative to `here`. `words` are those of the job's commands.
pub fn paths_above(environment: &Environment, here: &Path, words: &BTreeSet<String>) -> BTreeSet<String> {
    let is_outside = |path: &Path| !path.starts_with(here) && !here.starts_with(path);
    let (mut found, mut unread, mut modules) = (BTreeSet::new(), files(environment, here), BTreeSet::new());
    let mut imports_from_above = words.contains("..")
        || environment.var_os("PYTHONPATH").is_some_and(|list| {
            std::env::split_paths(list).any(|folder| here.parent() == Some(&normal(&here.join(folder))))
        });
    while !unread.is_empty() {
        let mut paths = Vec::new();
        for (text, file) in unread.drain(..).filter_map(|file| Some((source_text(&file)?, file))) {
            for word in upward_paths(&text) {
                let wholes = [here, file.parent().unwrap_or(here)].map(|start| normal(&start.join(word)));
                // A path may be completed by the script, or name what it is going to write.
                paths.extend(
                    wholes
                        .iter()
                        .filter_map(|whole| Some(whole.ancestors().find(|above| above.exists())?.to_owned())),
                );
            }
            let names_path = |text: &str| text.contains("sys.path") || text.contains("PYTHONPATH");
            let may_extend_path = names_path(&text);
            for line in text.lines().map(str::trim_start) {
                let extends_path = may_extend_path && names_path(line);
                imports_from_above |= extends_path;
                if extends_path || line.starts_with("import ") || line.starts_with("from ") {
                    let line = line.split(" import ").next().unwrap_or(line);
                    modules.extend(
                        line.split(|c| !is_name(c)).filter(|name| !name.is_empty()).map(String::from),
                    );
                }
            }
        }
        if let Some(parent) = here.parent().filter(|_| imports_from_above) {
            let names =
                std::mem::take(&mut modules).into_iter().flat_map(|name| [format!("{name}.py"), name]);
            let beside = names.filter(|name| !here.join(name).exists()).map(|name| parent.join(name));
            paths.extend(
                beside.filter(|path| is_library(path) || (path.is_file() && path.extension().is_some())),
            );
        }
        for path in paths.into_iter().filter(|path| is_outside(path)) {
            if found.insert(relative(&path, here).to_string_lossy().into_owned()) {
                unread.extend(if is_library(&path) { files(environment, &path) } else { vec![path] });
            }
        }
    }
    found
}
