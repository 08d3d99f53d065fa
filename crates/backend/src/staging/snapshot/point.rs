//! What a sweep's agents must know of the checkpoints in its snapshot.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runyard_core::checkpoints::{is_checkpoint, series};
use runyard_core::links::Point;
use runyard_core::paths::has_ending;

use super::{Snapshot, mentions, normal, relative};

const TRAINING_CALLS: [&str; 7] =
    [".save(", "save_", ".fit(", ".train(", "backward(", "pickle.dump(", "joblib.dump("];
const STARTING_OPTIONS: [&str; 5] = ["base_model", "init", "name_or_path", "pretrained", "teacher"];

impl Snapshot {
    pub(super) fn point(&self, owners: Option<&Path>) -> Point {
        self.point.get_or_init(|| self.find_point(owners)).clone()
    }

    /// The folders that the command gives as a model to start from, as `--init out/teacher` does.
    fn starting_folders(&self) -> Vec<PathBuf> {
        let words = Vec::from_iter(self.variables.commands.split(|c: char| c.is_whitespace() || c == '='));
        let pairs =
            words.windows(2).filter(|pair| STARTING_OPTIONS.iter().any(|name| pair[0].contains(name)));
        let folders =
            pairs.filter(|pair| !pair[1].is_empty()).map(|pair| normal(&self.scope.here().join(pair[1])));
        let folders = folders.filter(|folder| folder.is_dir() && !self.scope.here().starts_with(folder));
        folders.flat_map(|folder| [relative(&folder, self.root()), folder]).collect()
    }

    fn find_point(&self, owners: Option<&Path>) -> Point {
        let (scope, text) = (&self.scope, |path: &PathBuf| mentions::source_text(&self.root().join(path)));
        let scripts =
            Vec::from_iter(scope.named.difference(&scope.mentioned).filter(|path| has_ending(path, &["py"])));
        let trains = |script: &&PathBuf| {
            script.file_name().is_some_and(|name| name.to_string_lossy().contains("train"))
                || text(script).is_none_or(|text| TRAINING_CALLS.iter().any(|call| text.contains(call)))
        };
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
        let configurations = self.files.keys().filter(|path| has_ending(path, &["yaml", "yml", "gin"]));
        let mut words = BTreeSet::new();
        for text in configurations.filter_map(text) {
            words
                .extend(text.split(|c: char| c.is_whitespace() || "/\"',[]".contains(c)).map(OsString::from));
        }
        let configured = copies().chain(self.links.keys().filter(|path| is_checkpoint(path)));
        let configured = configured.filter(|path| path.file_name().is_some_and(|name| words.contains(name)));
        let mut named = BTreeSet::from_iter(scope.named.iter().chain(configured).cloned());
        for text in self.files.keys().filter(|_| owners.is_some()).filter_map(text) {
            let words = text.split(|c: char| c.is_whitespace() || "=\"',[]()".contains(c)).map(Path::new);
            named.extend(
                words
                    .filter(|path| path.is_absolute() && is_checkpoint(path) && path.exists())
                    .map(Path::to_owned),
            );
        }
        let inherited = self.variables.inherited.values().map(PathBuf::from);
        named.extend(inherited.filter(|path| path.is_absolute() && is_checkpoint(path) && path.is_file()));
        // Later checkpoints get other numbers, so one that is named with its number was meant.
        let numbered = named.iter().filter(|path| series(path) != **path);
        Point {
            folder: scope.folder.clone(),
            may_train: scripts.is_empty() || scripts.iter().any(trains),
            copied: copies().filter_map(stamp).collect(),
            chosen: self
                .included
                .iter()
                .filter(|path| is_checkpoint(path))
                .chain(numbered)
                .cloned()
                .chain(self.starting_folders())
                .collect(),
            named,
            owners: owners.map(Path::to_owned),
        }
    }
}
