//! `runyard cp` and `runyard rm --output`, for files that are in the cluster.

use std::fs;
use std::path::{Path, PathBuf};

use runyard_backend::staging::packed;
use runyard_backend::staging::snapshot::normal;
use runyard_backend::{Reporter, Result, output};
use runyard_core::{Invalid, Plan};
use runyard_record::{Record, with_path};

use super::download::{Download, MOST_LINKS, PodFolder};
use super::helper_pod::HelperPod;
use super::{Keeping, PARENT_FOLDER, fetch, folders, has_claim, links};
use crate::api::run::ClusterRun;
use crate::api::{names, pods};

/// Looks in the output folder and then in the working folder, on the claim and then in each pod that runs.
pub async fn copy(run: &ClusterRun, path: &Path, destination: &Path, reporter: &dyn Reporter) -> Result<()> {
    let absolute = std::path::absolute(destination)?;
    let Some(folder) = absolute.parent().filter(|folder| folder.is_dir()) else {
        let message = format!("the folder for {} does not exist", destination.display());
        return Err(Invalid::new(message).help("make it first").into());
    };
    let (plan, has_ended) = (&run.plan, run.latest_state().await?.ended.is_some());
    if has_ended {
        fetch::fetch(run, reporter).await?;
    }
    let running =
        pods::by_node(run.pods().await?).0.into_values().filter(|pod| !has_ended && pods::is_running(pod));
    let in_pods = Vec::from_iter(running.map(|pod| HelperPod::to(&run.cluster, &pod, pods::container(&pod))));
    let on_claim = if has_claim(plan) { Some(HelperPod::to_claim(run).await?) } else { None };
    let on_claim_work = on_claim.iter().map(|helper| (helper, names::work_dir(&plan.run_id)));
    let work =
        on_claim_work.chain(in_pods.iter().map(|helper| (helper, PathBuf::from(&plan.placement.work_dir))));
    let output = on_claim.iter().chain(in_pods.iter().filter(|_| on_claim.is_none()));
    let output = output
        .filter(|_| !names_work_dir(path))
        .map(|helper| (helper, PathBuf::from(&plan.placement.output_dir)));

    let (mut beside, mut first) = (Vec::new(), None);
    for (helper, root) in output.chain(work) {
        let source = root.join(path).to_string_lossy().trim_end_matches('/').to_owned();
        let download = Download { helper, plan, reporter };
        let Some(found) = download.look(Path::new(&source), &mut beside).await? else {
            first.get_or_insert(source);
            continue;
        };
        // A copy that is cut short must not look like a checkpoint, nor destroy the one before it.
        let drafts_in = if destination.is_dir() { destination } else { folder };
        if !found.is_folder {
            return download.file(&found, drafts_in, destination).await;
        }
        let stage = tempfile::tempdir_in(drafts_in).map_err(with_path(drafts_in))?;
        let copy = stage.path().join("copy");
        download.folder(&found, &copy).await?;
        let mut parts = vec![PodFolder::new(found.source, copy.clone())];
        // The whole of an ended run includes what it wrote to relative paths.
        if has_ended && path.as_os_str().is_empty() && Keeping::of(plan) == Keeping::OnClaim {
            parts.extend(download.work(stage.path()).await?);
        }
        download.join(parts, &copy).await?;
        return output::copy(&copy, Path::new(""), destination);
    }
    let Some(source) = first else {
        if Keeping::of(plan) == Keeping::AtHome {
            return from_home(plan, &run.record, path, destination);
        }
        let message = format!("{} has no output claim, so only its running pods hold its files", plan.run_id);
        return Err(Invalid::new(message).help("submit with `-o output_claim=NAME` to keep them").into());
    };
    Err(output::no_such_file(Path::new(&source), beside, path))
}

fn names_work_dir(path: &Path) -> bool {
    path.starts_with(".") || path.starts_with("..")
}

/// For files that have been fetched. The client looks in the record's working folder by itself.
pub fn from_home(plan: &Plan, record: &Record, path: &Path, destination: &Path) -> Result<()> {
    let output_dir = folders(plan, record).output_dir;
    let home = LinkRewriter { in_pod: Path::new(&plan.placement.output_dir), output_dir, record };
    let inner = normal(path);
    let (root, inner) = match inner.strip_prefix("..") {
        Ok(above) => (home.output_dir.join(PARENT_FOLDER), above),
        _ if names_work_dir(path) => (record.code_dir(), &*inner),
        _ => (home.output_dir.clone(), &*inner),
    };
    let named = [root.join(inner), record.code_dir().join(normal(path))];
    let dangling = named.iter().find(|file| file.symlink_metadata().is_ok()).filter(|file| !file.exists());
    let source = match dangling.map(|link| home.follow(link)).transpose()?.flatten() {
        Some(target) => output::copy(Path::new("/"), &target, destination).map(|()| target)?,
        None if root == record.code_dir() => {
            return Err(Invalid::new(format!("{} has no {}", plan.run_id, path.display())).into());
        }
        None => output::copy(&root, inner, destination).map(|()| root.join(inner))?,
    };
    for link in links::below(&source) {
        let leads_out = |file: PathBuf| source.canonicalize().is_ok_and(|source| !file.starts_with(source));
        if source.join(&link).canonicalize().is_ok_and(|file| !leads_out(file)) {
            continue;
        }
        if let Some(target) = home.follow(&source.join(&link))? {
            fs::remove_file(destination.join(&link))?;
            output::copy(Path::new("/"), &target, &destination.join(&link))?;
        }
    }
    Ok(())
}

/// Fetched links still name the pod's folders, since a resume sends them back there.
struct LinkRewriter<'a> {
    /// The output folder.
    in_pod: &'a Path,
    output_dir: PathBuf,
    record: &'a Record,
}

impl LinkRewriter<'_> {
    /// Which of the run's files such a link stands for.
    fn follow(&self, link: &Path) -> Result<Option<PathBuf>> {
        packed::unpack(self.record)?;
        let (code, above) = (Path::new(names::CODE_DIR), self.output_dir.join(PARENT_FOLDER));
        let folders = [
            PodFolder::new(code.into(), self.record.code_dir()),
            PodFolder::new(self.in_pod.into(), self.output_dir.clone()),
            PodFolder::new(names::ROOT_DIR.into(), above),
        ];
        let follow = |link: &PathBuf| {
            let place = folders
                .iter()
                .rev()
                .find_map(|part| Some(part.in_pod.join(link.strip_prefix(&part.here).ok()?)))?;
            let target = links::follow(&place, &fs::read_link(link).ok()?, code);
            folders.iter().find_map(|part| part.holds(&target))
        };
        let found =
            std::iter::successors(Some(link.to_owned()), follow).take(MOST_LINKS).find(|file| file.exists());
        let is_the_runs = |file: &PathBuf| {
            folders.iter().any(|part| part.here.canonicalize().is_ok_and(|folder| file.starts_with(folder)))
        };
        Ok(found.and_then(|file| file.canonicalize().ok()).filter(is_the_runs))
    }
}

pub async fn remove(run: &ClusterRun) -> Result<()> {
    let id = &run.plan.run_id;
    let folders = [names::output_dir(id), names::logs_dir(id), names::work_root(id)];
    let folders = folders.each_ref().map(String::as_str);
    HelperPod::to_claim(run).await?.run(r#"rm -rf "$@""#, &folders, |_| Ok(())).await
}
