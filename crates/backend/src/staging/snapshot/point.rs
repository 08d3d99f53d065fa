//! What a sweep's agents must know of the checkpoints in its snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runyard_core::checkpoints::{is_checkpoint, series};
use runyard_core::links::Point;
use runyard_core::paths::has_ending;

use super::kinds::is_output_folder;
use super::{Reach, Snapshot, mentions, normal, relative};

const TRAINING_CALLS: [&str; 7] =
    [".save(", "save_", ".fit(", ".train(", "backward(", "pickle.dump(", "joblib.dump("];
/// These give a model to start from, as `--init out/teacher` does.
const STARTING_OPTIONS: [&str; 5] = ["base_model", "init", "name_or_path", "pretrained", "teacher"];
/// A script with such a name may import a module that can train.
const EVALUATING_SCRIPTS: [&str; 8] =
    ["bench", "eval", "generate", "infer", "predict", "sample", "score", "test"];
const EVALUATING_OPTIONS: [&str; 2] = ["eval_only", "test_only"];

/// The options in a command, as in `--name value`, `--name=value` and `name=value`. Each name is given as `_its_words_`.
fn options(commands: &str) -> Vec<(String, &str)> {
    let words = Vec::from_iter(commands.split_whitespace().map(|word| word.trim_matches(['"', '\''])));
    let options = words.iter().enumerate().filter_map(|(place, word)| {
        let next =
            || word.starts_with('-').then(|| (*word, words.get(place + 1).copied().unwrap_or_default()));
        word.split_once('=').or_else(next)
    });
    let words_of = |name: &str| format!("_{name}_").to_lowercase().replace(|c: char| !c.is_alphabetic(), "_");
    options.map(|(name, value)| (words_of(name), value)).collect()
}

impl Snapshot {
    pub(super) fn point(&self, commands: &str, owners: Option<&Path>) -> Point {
        let (mut point, here) =
            (self.point.get_or_init(|| self.find_point(owners)).clone(), self.scope.here());
        for (name, value) in options(commands) {
            let is_one_of = |names: &[&str]| names.iter().any(|known| name.contains(&format!("_{known}_")));
            point.may_train &=
                !is_one_of(&EVALUATING_OPTIONS) || ["0", "false", "no"].contains(&&*value.to_lowercase());
            let folder = normal(&here.join(value));
            if is_one_of(&STARTING_OPTIONS) && folder.is_dir() && !here.starts_with(&folder) {
                point.chosen.extend([relative(&folder, self.root()), folder]);
            }
        }
        point
    }

    /// Whether a script may train, by itself or through the project's modules that it imports.
    fn trains(&self, script: &Path) -> bool {
        let name = script.file_name().unwrap_or_default().to_string_lossy();
        let follows_imports = !EVALUATING_SCRIPTS.iter().any(|word| name.contains(word));
        let modules = self.files().filter(|file| follows_imports && has_ending(file, &["py"]));
        let (mut others, mut unread) = (Vec::from_iter(modules), vec![script]);
        while let Some(file) = unread.pop() {
            let Some(text) = mentions::source_text(&self.root().join(file)) else { return true };
            if name.contains("train") || TRAINING_CALLS.iter().any(|call| text.contains(call)) {
                return true;
            }
            let lines = text.lines().map(str::trim_start);
            let imports = lines.filter(|line| line.starts_with("import ") || line.starts_with("from "));
            let words = BTreeSet::from_iter(imports.flat_map(|line| line.split(|c| !mentions::is_name(c))));
            unread.extend(others.extract_if(.., |other| {
                let module = if other.ends_with("__init__.py") { other.parent() } else { Some(*other) };
                module
                    .and_then(|module| module.file_stem()?.to_str())
                    .is_some_and(|name| words.contains(name))
            }));
        }
        false
    }

    /// The folders in which a file may come, go or change, and the snapshot not show it.
    fn data_folders(&self) -> BTreeMap<PathBuf, PathBuf> {
        let (project, mut folders) = (self.project(), BTreeMap::new());
        let ignored = self.ignored.iter().filter(|path| !is_output_folder(path));
        let ignored = ignored.map(|path| normal(&self.scope.folder.join(path)));
        let inside = self.links.keys().cloned().chain(ignored).filter_map(|path| {
            let whole = self.root().join(&path);
            let is_data = whole.starts_with(&project) && !self.never_copied.contains(&path);
            (is_data && whole.symlink_metadata().ok()?.is_dir()).then_some((path, whole))
        });
        for (path, real) in inside.chain(self.outside_folders()).filter(|_| self.reach != Reach::Nothing) {
            folders.extend([self.root().join(&path), path, real.clone()].map(|way| (way, real.clone())));
        }
        folders
    }

    fn find_point(&self, owners: Option<&Path>) -> Point {
        let scope = &self.scope;
        let scripts =
            Vec::from_iter(scope.named.difference(&scope.mentioned).filter(|path| has_ending(path, &["py"])));
        let stamp = |path: &PathBuf| {
            let file = self.root().join(path).symlink_metadata().ok()?;
            Some((path.clone(), (file.len(), file.mtime())))
        };
        let copies = || {
            self.files
                .keys()
                .filter(|_| owners.is_some())
                .chain(&self.inputs)
                .filter(|path| is_checkpoint(path))
        };
        let configured = copies().chain(self.links.keys().filter(|path| is_checkpoint(path)));
        let configured = configured
            .filter(|path| path.file_name().is_some_and(|name| self.mentions.configured.contains(name)));
        let spelled_out = self.mentions.checkpoints.iter().filter(|path| path.exists());
        let mut named = BTreeSet::from_iter(scope.named.iter().chain(configured).chain(spelled_out).cloned());
        let inherited = self.variables.inherited.values().map(PathBuf::from);
        named.extend(inherited.filter(|path| path.is_absolute() && is_checkpoint(path) && path.is_file()));
        // Later checkpoints get other numbers, so a folder that is named with its number was meant.
        let is_numbered = |path: &&PathBuf| {
            path.file_name().map(Path::new).is_some_and(|name| series(name) != name)
                && self.root().join(path).is_dir()
        };
        let numbered = named.iter().filter(is_numbered);
        Point {
            folder: scope.folder.clone(),
            may_train: scripts.is_empty() || scripts.iter().any(|script| self.trains(script)),
            may_miss: owners.is_some() && self.mentions.has_absent_file,
            updates_arrays: self.mentions.has_update_mode,
            copied: copies().filter_map(stamp).collect(),
            chosen: self
                .included
                .iter()
                .filter(|path| is_checkpoint(path))
                .chain(numbered)
                .cloned()
                .collect(),
            named,
            libraries: self.libraries().cloned().collect(),
            folders: owners.map(|_| self.data_folders()).unwrap_or_default(),
            owners: owners.map(Path::to_owned),
        }
    }
}
