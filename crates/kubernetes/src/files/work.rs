//! The workers' working folder, as an agent makes it and leaves it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use runyard_core::Plan;
use runyard_core::sync::lock;
use runyard_record::{read_json, remove_tree, replace_json, with_path};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::image_folder::{self, ImageFolder};
use super::tree::{self, Clash, Moment, Stamps, beside, new_draft, stamps};
use super::{Keeping, PARENT_FOLDER, is_in_place, links, sidecar};
use crate::api::names::{self, CODE_DIR};
use crate::render::bundle::{self, CODE_FILE, OUTPUT_FILE};

pub enum WorkFolder {
    /// The pod's own copy of the snapshot, or a folder of which nothing is kept.
    InPod,
    OnClaim(SharedCode),
    InImage(Arc<Mutex<ImageFolder>>),
}

impl WorkFolder {
    /// Unpacks the code and what earlier launches wrote. The plan then names the folder in which workers start.
    ///
    /// With `is_unpacked`, an earlier agent in this pod has done that, and its workers' files must stay as they are.
    pub fn prepare(plan: &mut Plan, launch: u32, node: u32, is_unpacked: bool) -> io::Result<Self> {
        let (keeping, on_claim) = (Keeping::of(plan), names::work_dir(&plan.run_id));
        if keeping == Keeping::OnClaim && !is_in_place(plan) {
            let code =
                SharedCode { dir: on_claim, output_dir: plan.placement.output_dir.clone().into(), launch };
            if !is_unpacked {
                code.unpack()
                    .and_then(|()| link(Path::new(CODE_DIR), &code.dir))
                    .map_err(with_path(&code.dir))?;
            }
            plan.placement.work_dir = code.dir.to_string_lossy().into_owned();
            if let Some(links) = &mut plan.placement.links {
                links.snapshot.clone_from(&code.dir);
                // The claim is what all points share.
                let owners = links.point.iter_mut().flat_map(|point| &mut point.owners);
                owners.for_each(|owners| *owners = Path::new(names::CLAIM_DIR).join(".owners"));
            }
            return Ok(Self::OnClaim(code));
        }
        let dir = if is_in_place(plan) { std::env::current_dir()? } else { CODE_DIR.into() };
        let names = fs::read_dir("/")?.flatten().map(|entry| entry.file_name());
        let system = names.filter(|_| dir == Path::new("/")).collect();
        let store = if keeping == Keeping::OnClaim { on_claim } else { CODE_DIR.into() };
        let mut folder = ImageFolder::new(dir.clone(), system, store, node);
        if !is_unpacked {
            let output = Path::new(&plan.placement.output_dir);
            bundle::unpack(CODE_FILE, &dir).map_err(with_path(&dir))?;
            bundle::unpack(OUTPUT_FILE, output)?;
            match keeping {
                Keeping::AtHome => move_in(&output.join(PARENT_FOLDER), names::ROOT_DIR, Clash::Yield)?,
                Keeping::OnClaim => folder.restore()?,
                Keeping::Nothing => {}
            }
        }
        // A volume outlasts the pod by itself.
        let is_volume = fs::metadata(&dir).ok().map(|dir| dir.dev()) != Some(fs::metadata("/")?.dev());
        if keeping == Keeping::Nothing {
            return Ok(Self::InPod);
        }
        let mark = Path::new(sidecar::START_MARK);
        let since = if is_unpacked { Moment::of(&mark.metadata()?) } else { Moment::mark(mark)? };
        if !is_in_place(plan) || is_volume {
            return Ok(Self::InPod);
        }
        folder.since = since;
        if is_unpacked {
            folder.find_copies();
        }
        Ok(Self::InImage(Arc::new(Mutex::new(folder))))
    }

    /// Puts an earlier pod's files in their places. They are newer than the start mark, so they count as this pod's.
    pub(super) fn inherit(&mut self, stage: &Path, plan: &Plan) -> io::Result<()> {
        let output = stage.join(sidecar::OUTPUT_PART);
        move_in(&output.join(PARENT_FOLDER), names::ROOT_DIR, Clash::Replace)?;
        move_in(&output, &plan.placement.output_dir, Clash::Replace)?;
        move_in(&stage.join(sidecar::WORK_PART), CODE_DIR, Clash::Replace)?;
        if let Self::InImage(folder) = self {
            lock(folder).restore()?;
        }
        remove_tree(stage)
    }

    /// Before this pod's workers start.
    pub fn enter(&self) -> io::Result<()> {
        match self {
            Self::InImage(folder) => image_folder::keep_saving(folder.clone()),
            _ => Ok(()),
        }
    }

    /// When this pod's workers have gone.
    pub fn leave(&self, has_run_ended: bool) -> io::Result<()> {
        match self {
            Self::OnClaim(code) if has_run_ended => code.remove(),
            Self::InImage(folder) => lock(folder).finish(),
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
