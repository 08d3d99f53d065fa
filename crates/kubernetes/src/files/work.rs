//! The workers' working folder, as an agent makes it and leaves it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use runyard_backend::output;
use runyard_core::Plan;
use runyard_record::{about, read_json, remove_tree, replace_json};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::tree::{self, Change, Clash, Moment};
use super::{Keeping, PARENT_FOLDER, is_in_place, links, sidecar};
use crate::api::names::{self, CODE_DIR};
use crate::render::bundle::{self, CODE_FILE, OUTPUT_FILE};

/// Each file's size and time of modification.
type Stamps = BTreeMap<PathBuf, (u64, i64, i64)>;

pub enum Work {
    /// The pod's own copy of the snapshot, or a folder of which nothing is kept.
    InPod,
    OnClaim(SharedCode),
    InImage(ImageFolder),
}

impl Work {
    /// Unpacks the code and what earlier launches wrote. The plan then names the folder in which workers start.
    pub fn prepare(plan: &mut Plan, launch: u32, node: u32) -> io::Result<Self> {
        let (keeping, on_claim) = (Keeping::of(plan), names::work_dir(&plan.run_id));
        if keeping == Keeping::OnClaim && !is_in_place(plan) {
            let code =
                SharedCode { dir: on_claim, output_dir: plan.placement.output_dir.clone().into(), launch };
            code.unpack().and_then(|()| link(Path::new(CODE_DIR), &code.dir)).map_err(about(&code.dir))?;
            plan.placement.work_dir = code.dir.to_string_lossy().into_owned();
            plan.placement.links.iter_mut().for_each(|links| links.snapshot.clone_from(&code.dir));
            return Ok(Self::OnClaim(code));
        }
        let dir = if is_in_place(plan) { std::env::current_dir()? } else { CODE_DIR.into() };
        let names = fs::read_dir("/")?.flatten().map(|entry| entry.file_name());
        let system = names.filter(|_| dir == Path::new("/")).collect();
        bundle::unpack(CODE_FILE, &dir).map_err(about(&dir))?;
        bundle::unpack(OUTPUT_FILE, Path::new(&plan.placement.output_dir))?;
        if keeping == Keeping::AtHome {
            move_in(
                &Path::new(&plan.placement.output_dir).join(PARENT_FOLDER),
                names::ROOT_DIR,
                Clash::Yield,
            )?;
        }
        let restored = if keeping == Keeping::OnClaim { stamps(&on_claim) } else { Stamps::new() };
        if !restored.is_empty() {
            output::copy(&on_claim, Path::new(""), &dir).map_err(io::Error::other)?;
        }
        // A volume outlasts the pod by itself.
        let is_volume = fs::metadata(&dir).ok().map(|dir| dir.dev()) != Some(fs::metadata("/")?.dev());
        if keeping == Keeping::Nothing {
            return Ok(Self::InPod);
        }
        let since = Moment::mark(Path::new(sidecar::START_MARK))?;
        if !is_in_place(plan) || is_volume {
            return Ok(Self::InPod);
        }
        let store = if keeping == Keeping::OnClaim { on_claim } else { CODE_DIR.into() };
        Ok(Self::InImage(ImageFolder { dir, since, system, store, restored, node }))
    }

    /// Puts an earlier pod's files in their places. They are newer than the start mark, so they count as this pod's.
    pub(super) fn inherit(&mut self, stage: &Path, plan: &Plan) -> io::Result<()> {
        let output = stage.join(sidecar::OUTPUT_PART);
        move_in(&output.join(PARENT_FOLDER), names::ROOT_DIR, Clash::Replace)?;
        move_in(&output, &plan.placement.output_dir, Clash::Replace)?;
        move_in(&stage.join(sidecar::WORK_PART), CODE_DIR, Clash::Replace)?;
        if let Self::InImage(folder) = self
            && folder.store.exists()
        {
            folder.restored = stamps(&folder.store);
            output::copy(&folder.store, Path::new(""), &folder.dir).map_err(io::Error::other)?;
        }
        remove_tree(stage)
    }

    /// When this pod's workers have gone.
    pub fn leave(&self, has_run_ended: bool) -> io::Result<()> {
        match self {
            Self::OnClaim(code) if has_run_ended => code.remove(),
            Self::InImage(folder) => folder.save().map_err(about(&folder.store)),
            _ => Ok(()),
        }
    }
}

fn move_in(folder: &Path, target: &str, clash: Clash) -> io::Result<()> {
    if folder.is_dir() { tree::merge(folder, Path::new(target), clash) } else { Ok(()) }
}

/// One folder on the claim for all of a run's pods, as nodes with a shared file system have.
pub struct SharedCode {
    dir: PathBuf,
    output_dir: PathBuf,
    launch: u32,
}

/// Tells the code in a working folder from what workers have made of it.
#[derive(Default, Serialize, Deserialize)]
struct Unpacked {
    /// Set once all of it is there.
    launch: Option<u32>,
    files: Stamps,
    digests: BTreeMap<PathBuf, String>,
}

impl SharedCode {
    /// Where the claim has no locks, each pod unpacks for itself, and the first copy of each file stays.
    fn lock(&self) -> io::Result<(File, Unpacked)> {
        fs::create_dir_all(&self.dir)?;
        let lock = File::create(beside(&self.dir, "unpack.lock"))?;
        if let Err(error) = lock.lock() {
            tracing::debug!(%error, "unpacking without a lock");
        }
        Ok((lock, read_json(&self.manifest()).unwrap_or_default()))
    }

    fn manifest(&self) -> PathBuf {
        beside(&self.dir, "code.json")
    }

    fn unpack(&self) -> io::Result<()> {
        let (_lock, earlier) = self.lock()?;
        if earlier.launch == Some(self.launch) {
            return Ok(());
        }
        self.remove_unchanged(&earlier.files);
        let draft = new_draft(&self.dir);
        fs::create_dir(&draft)?;
        bundle::unpack(CODE_FILE, &draft)?;
        let files = stamps(&draft);
        let digests: BTreeMap<_, _> =
            files.keys().map(|path| (path.clone(), digest(&draft.join(path)))).collect();
        // A file that workers wrote keeps its name, unless the user has edited that file too.
        let is_edited = |(path, digest): &(&PathBuf, &String)| {
            !earlier.digests.is_empty()
                && earlier.digests.get(*path) != Some(digest)
                && !draft.join(path).is_symlink()
        };
        for (path, new) in digests.iter().filter(is_edited) {
            let own = self.dir.join(path);
            if own.is_file() && (own.metadata()?.len() != files[path].0 || digest(&own) != *new) {
                let aside = own.with_added_extension(format!("before-new-code.{}", self.launch));
                fs::rename(&own, aside)?;
            }
        }
        let mut unpacked = Unpacked { launch: None, files, digests };
        replace_json(&self.manifest(), &unpacked)?;
        tree::merge(&draft, &self.dir, Clash::Yield)?;
        unpacked.launch = Some(self.launch);
        replace_json(&self.manifest(), &unpacked)
    }

    /// Others may read the claim, and the record has the code.
    fn remove(&self) -> io::Result<()> {
        let (_lock, unpacked) = self.lock()?;
        if unpacked.launch == Some(self.launch) {
            let linked = self.linked(&unpacked.files);
            let is_linked = |path: &Path| self.dir.join(path).ancestors().any(|above| linked.contains(above));
            let (files, unused) = unpacked.files.into_iter().partition(|(path, _)| is_linked(path));
            self.remove_unchanged(&unused);
            replace_json(&self.manifest(), &Unpacked { launch: None, files, digests: unpacked.digests })?;
        }
        Ok(())
    }

    /// What the links that workers have made need of the working folder.
    fn linked(&self, code: &Stamps) -> BTreeSet<PathBuf> {
        let present = stamps(&self.dir);
        let is_code = |link: &PathBuf| {
            link.strip_prefix(&self.dir)
                .is_ok_and(|path| code.get(path).is_some_and(|stamp| present.get(path) == Some(stamp)))
        };
        let folders = self.dir.parent().into_iter().chain([self.output_dir.as_path()]);
        let all =
            folders.flat_map(|folder| links::below(folder).into_iter().map(move |link| folder.join(link)));
        let (of_code, of_workers) = all.partition(is_code);
        links::reached(of_workers, of_code, &self.dir).into_iter().collect()
    }

    /// What cannot be removed only takes space.
    fn remove_unchanged(&self, code: &Stamps) {
        for (path, _) in stamps(&self.dir).iter().filter(|(path, stamp)| code.get(*path) == Some(stamp)) {
            let _ = fs::remove_file(self.dir.join(path));
            for folder in path.ancestors().skip(1).map(|folder| self.dir.join(folder)) {
                let _ = remove_tree(&folder.join("__pycache__"));
                if folder == self.dir || fs::remove_dir(folder).is_err() {
                    break;
                }
            }
        }
    }
}

/// A file of runyard's own beside a working folder.
fn beside(folder: &Path, name: &str) -> PathBuf {
    folder.with_file_name(format!("{}{name}", names::OWN_PREFIX))
}

fn new_draft(folder: &Path) -> PathBuf {
    beside(folder, &format!("draft.{:016x}", fastrand::u64(..)))
}

/// Makes the usual path of the code lead to the claim. If volumes are mounted below it, the claim leads to those.
fn link(usual: &Path, on_claim: &Path) -> io::Result<()> {
    let Ok(entries) = fs::read_dir(usual) else { return symlink(on_claim, usual) };
    for entry in entries {
        let (mounted, target) = entry.map(|entry| (entry.path(), on_claim.join(entry.file_name())))?;
        match symlink(&mounted, &target) {
            Err(_) if mounted.is_dir() && target.symlink_metadata()?.is_dir() => link(&mounted, &target)?,
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Empty for a link, or for what cannot be read.
fn digest(file: &Path) -> String {
    let bytes = (!file.is_symlink()).then(|| fs::read(file).ok()).flatten();
    bytes.map(|bytes| hex::encode(Sha256::digest(bytes))).unwrap_or_default()
}

fn stamps(root: &Path) -> Stamps {
    let stamp = |entry: walkdir::DirEntry| {
        let file = entry.metadata().ok().filter(|file| !file.is_dir())?;
        Some((
            entry.path().strip_prefix(root).ok()?.to_owned(),
            (file.len(), file.mtime(), file.mtime_nsec()),
        ))
    };
    WalkDir::new(root).into_iter().flatten().filter_map(stamp).collect()
}

/// The image's own working folder, which no other container can see.
pub struct ImageFolder {
    dir: PathBuf,
    since: Moment,
    /// Where that folder is `/`, names such as `tmp` and `var`, below which no relative path is meant to lead.
    system: BTreeSet<OsString>,
    /// Gets the changes: the claim, or the volume that the sidecar has.
    store: PathBuf,
    /// What came from the store at the start.
    restored: Stamps,
    node: u32,
}

impl ImageFolder {
    fn save(&self) -> io::Result<()> {
        let changes: Vec<Change> = tree::changes(&self.dir, self.since, |entry| {
            !(tree::is_bytecode(entry) || (entry.depth() == 1 && self.system.contains(entry.file_name())))
        });
        if changes.is_empty() {
            return Ok(());
        }
        fs::create_dir_all(&self.store)?;
        let draft = new_draft(&self.store);
        changes.iter().try_for_each(|change| change.copy_into(&draft))?;
        tree::sync(&draft)?;
        // A newer version replaces the one that this pod began with, and none that another pod has put there since.
        let present = stamps(&self.store);
        for Change { path, .. } in &changes {
            if self.restored.get(path).is_some_and(|stamp| present.get(path) == Some(stamp)) {
                let _ = fs::remove_file(self.store.join(path));
            }
        }
        tree::merge(&draft, &self.store, Clash::KeepBoth(self.node))
    }
}
