//! `runyard cp` and `runyard rm --output`, for files that are in the cluster.

use std::fs;
use std::io::{self, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use runyard_core::record::{Record, about};
use runyard_core::{Invalid, Plan};

use super::visit::Visit;
use super::{Keeping, PARENT_FOLDER, fetch, folders, has_claim};
use crate::kubernetes::run::ClusterRun;
use crate::kubernetes::{names, pods};
use crate::{Error, Reporter, Result, output};

/// Prints `file SIZE`, `folder KIBIBYTES`, or `missing` and then the names beside it.
const LOOK: &str = r#"
if [ -d "$1" ]; then echo folder $(du -sk "$1/." | cut -f1)
elif [ -f "$1" ]; then echo file $(wc -c <"$1")
else echo missing; ls -A "${1%/*}" 2>/dev/null || true
fi"#;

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
    let in_pods = Vec::from_iter(running.map(|pod| Visit::to(&run.cluster, &pod, pods::container(&pod))));
    let on_claim = if has_claim(plan) { Some(Visit::to_claim(run).await?) } else { None };
    let on_claim_work = on_claim.iter().map(|visit| (visit, names::work_dir(&plan.run_id)));
    let work =
        on_claim_work.chain(in_pods.iter().map(|visit| (visit, PathBuf::from(&plan.placement.work_dir))));
    let output = on_claim.iter().chain(in_pods.iter().filter(|_| on_claim.is_none()));
    let output = output
        .filter(|_| !names_work_dir(path))
        .map(|visit| (visit, PathBuf::from(&plan.placement.output_dir)));

    let (mut beside, mut first) = (Vec::new(), None);
    for (visit, root) in output.chain(work) {
        let source = root.join(path).to_string_lossy().trim_end_matches('/').to_owned();
        let Some(found) = look(visit, &source, &mut beside).await? else {
            first.get_or_insert(source);
            continue;
        };
        download(visit, found, folder, destination, reporter).await?;
        // The whole of an ended run includes what it wrote to relative paths.
        if has_ended && path.as_os_str().is_empty() && Keeping::of(plan) == Keeping::OnClaim {
            let (work, mut files) =
                (names::work_dir(&plan.run_id).to_string_lossy().into_owned(), Vec::new());
            visit
                .run(r#"test ! -d "$1" || find "$1" ! -type d | head -n 1"#, &[&work], |bytes| {
                    files.write_all(bytes)
                })
                .await?;
            if let Some(found) = look(visit, &work, &mut beside).await?.filter(|_| !files.is_empty()) {
                download(visit, found, destination, &destination.join("working-folder"), reporter).await?;
            }
        }
        return Ok(());
    }
    let Some(source) = first else {
        if Keeping::of(plan) == Keeping::AtHome {
            return from_home(plan, &run.record, path, destination);
        }
        let message = format!("{} has no output claim, so only its running pods hold its files", plan.run_id);
        return Err(Invalid::new(message).help("submit with `-o output_claim=NAME` to keep them").into());
    };
    beside.sort();
    beside.dedup();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut invalid = Invalid::unknown("file", &name, beside.iter().take(20).map(String::as_str));
    invalid.message = format!("there is no {source}");
    Err(if beside.is_empty() { invalid.help("the run has written nothing there") } else { invalid }.into())
}

fn names_work_dir(path: &Path) -> bool {
    path.starts_with(".") || path.starts_with("..")
}

/// For files that have been fetched. The client looks in the record's working folder by itself.
pub fn from_home(plan: &Plan, record: &Record, path: &Path, destination: &Path) -> Result<()> {
    let output_dir = folders(plan, record).output_dir;
    match path.strip_prefix(".").unwrap_or(path).strip_prefix("..") {
        Ok(above) => output::copy(&output_dir.join(PARENT_FOLDER), above, destination),
        _ if names_work_dir(path) => {
            Err(Invalid::new(format!("{} has no {}", plan.run_id, path.display())).into())
        }
        _ => output::copy(&output_dir, path, destination),
    }
}

/// If it is missing, the names in its folder are added to `beside`.
async fn look<'a>(visit: &Visit, source: &'a str, beside: &mut Vec<String>) -> Result<Option<Found<'a>>> {
    let mut answer = Vec::new();
    visit.run(LOOK, &[source], |bytes| answer.write_all(bytes)).await?;
    let answer = String::from_utf8_lossy(&answer);
    let mut lines = answer.lines();
    let (is_folder, size) = match lines.next().and_then(|line| line.split_once(' ')) {
        Some(("file", size)) => (false, size.parse().unwrap_or(0)),
        Some(("folder", size)) => (true, size.parse().unwrap_or(0_u64).saturating_mul(1_024)),
        _ => {
            beside.extend(lines.map(String::from));
            return Ok(None);
        }
    };
    Ok(Some(Found { source, is_folder, size }))
}

struct Found<'a> {
    source: &'a str,
    is_folder: bool,
    size: u64,
}

/// `folder` is the destination's.
async fn download(
    visit: &Visit,
    Found { source, is_folder, size }: Found<'_>,
    folder: &Path,
    destination: &Path,
    reporter: &dyn Reporter,
) -> Result<()> {
    // A copy that is cut short must not look like a checkpoint, nor destroy the one before it.
    let drafts_in = if destination.is_dir() { destination } else { folder };
    let readable = fs::Permissions::from_mode(0o666);
    let mut draft =
        tempfile::Builder::new().permissions(readable).tempfile_in(drafts_in).map_err(about(drafts_in))?;
    let (step, mut done) = (format!("copying {source}"), 0);
    let take = |bytes: &[u8]| {
        done += bytes.len() as u64;
        reporter.progress(&step, done.min(size.saturating_sub(1)), size);
        draft.write_all(bytes)
    };
    let fetched =
        visit.run(if is_folder { r#"cd "$1"; tar -cf - ."# } else { r#"cat "$1""# }, &[source], take).await;
    reporter.progress(&step, size, size);
    fetched?;
    if is_folder {
        let unpacked = tempfile::tempdir_in(drafts_in).map_err(about(drafts_in))?;
        draft.rewind()?;
        tar::Archive::new(io::BufReader::new(draft)).unpack(unpacked.path())?;
        output::copy(unpacked.path(), Path::new(""), destination)
    } else if done < size {
        Err(Error::backend_with_help(
            format!("only {done} of the {size} bytes of {source} came"),
            "try again",
        ))
    } else {
        runyard_core::record::sync(draft.as_file()).map_err(about(destination))?;
        Ok(draft.persist(destination).map(drop).map_err(|failed| about(destination)(failed.error))?)
    }
}

pub async fn remove(run: &ClusterRun) -> Result<()> {
    let id = &run.plan.run_id;
    let folders = [names::output_dir(id), names::logs_dir(id), names::work_root(id)];
    let folders = folders.each_ref().map(String::as_str);
    Visit::to_claim(run).await?.run(r#"rm -rf "$@""#, &folders, |_| Ok(())).await
}
