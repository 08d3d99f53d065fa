//! Brings the files of a run that has no claim to the client's machine.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use runyard_backend::staging::packed;
use runyard_backend::{Error, Reporter, Result};
use runyard_core::cause::CauseKind;
use runyard_core::state::{self, Outcome};
use runyard_record::{Record, remove_tree, with_path};

use super::helper_pod::HelperPod;
use super::holder::HELD_DIR;
use super::locations::{self, FileLocations, FilesLocation, LocationEntry};
use super::pods::{PROGRAM, SIDECAR};
use super::sidecar::{OUTPUT_PART, WORK_PART};
use super::tree::{self, Clash};
use super::{Keeping, folders, is_handed_on, is_in_place, loss, needs_its_pods_files};
use crate::api::cluster::RECONNECT_PAUSE;
use crate::api::run::ClusterRun;
use crate::api::{names, pods};
use crate::logs::Logs;
use crate::options::KubernetesOptions;

const AT_ONCE: usize = 4;
const TRIES: u32 = 3;
const POLL: Duration = Duration::from_millis(100);
/// How long a pod that is being deleted, or whose machine is silent, has to say where its files are.
const DOUBTFUL_TIME: Duration = Duration::from_secs(45);
/// The same for a pod that is in good health, and may be copying them out of its image.
const LONGEST_TIME: Duration = Duration::from_secs(1_800);
const STEP: &str = "fetching the run's files";

/// Whether the launch's files are where they will stay.
pub fn is_done(record: &Record, launch: u32) -> bool {
    done_mark(record, launch).exists()
}

fn done_mark(record: &Record, launch: u32) -> PathBuf {
    record.kubernetes_dir().join(format!("launch{launch}.fetched"))
}

/// Whether an ended run's pods have anything to do with its files before they are deleted.
pub fn is_needed(plan: &runyard_core::Plan) -> bool {
    match Keeping::of(plan) {
        Keeping::Nothing => false,
        Keeping::OnClaim => is_in_place(plan),
        Keeping::AtHome => true,
    }
}

/// For a run that has ended. After an error the files are still in the cluster, and this may be called again.
pub async fn fetch(run: &ClusterRun, reporter: &dyn Reporter) -> Result<()> {
    if !is_needed(&run.plan) {
        return Ok(());
    }
    let lock = run.note("fetch.lock")?;
    let lock = File::create(&lock).map_err(with_path(&lock))?;
    // Some file systems have no locks.
    if let Err(error) = lock.lock() {
        tracing::debug!(%error, "fetching without a lock");
    }
    if is_done(&run.record, run.launch) {
        return Ok(());
    }
    let has_begun = run.record.state()?.progress.started.is_some();
    let fetched = match Keeping::of(&run.plan) {
        Keeping::AtHome if has_begun => bring_home(run, reporter).await,
        _ if has_begun => await_pods(run, |pod, _| pods::has_ended(pod, Timestamp::now())).await.map(drop),
        _ => Ok(()),
    };
    fetched.map_err(|error| {
        let id = &run.plan.run_id;
        let why = error.to_string().lines().next().unwrap_or_default().to_owned();
        Error::backend_with_help(
            format!("the files that {id} wrote could not be fetched: {why}"),
            format!(
                "they stay in the cluster until its `keep` option ends, and `runyard wait {id}` tries again"
            ),
        )
    })?;
    Ok(File::create(done_mark(&run.record, run.launch)).map(drop)?)
}

/// Waits until each pod that ran `is_ready`, or cannot be. There are no locations if the run's objects have gone.
async fn await_pods(
    run: &ClusterRun,
    is_ready: impl Fn(&Pod, &FileLocations) -> bool,
) -> Result<Option<FileLocations>> {
    let began = Instant::now();
    loop {
        // In this order, the locations have all that ended pods have written.
        let pods = run.pods().await?;
        let Some(locations) = read_locations(run).await? else { return Ok(None) };
        let is_awaited = |pod: &&Pod| {
            let is_well = pods::is_intact(pod) && pods::is_reachable(pod);
            // One that replaces a pod of a run that has ended writes nothing, and may never start.
            let may_have_run = pods::has_started(pod)
                || locations.entries.contains_key(&pod.name_any())
                || (pods::predecessors(pod) == 0 && pods::is_about_to_start(pod));
            may_have_run
                && !pods::is_over(pod)
                && !is_ready(pod, &locations)
                && (is_well || began.elapsed() < DOUBTFUL_TIME)
        };
        match pods.iter().find(is_awaited) {
            None => return Ok(Some(locations)),
            Some(pod) if began.elapsed() > LONGEST_TIME => {
                return Err(Error::backend(format!("the pod {} has not made them ready", pod.name_any())));
            }
            Some(_) => tokio::time::sleep(POLL.max(began.elapsed() / 10).min(RECONNECT_PAUSE)).await,
        }
    }
}

async fn read_locations(run: &ClusterRun) -> Result<Option<FileLocations>> {
    Ok(run.cluster.get::<ConfigMap>(&run.name).await?.as_ref().map(FileLocations::of))
}

async fn bring_home(run: &ClusterRun, reporter: &dyn Reporter) -> Result<()> {
    let is_ready = |pod: &Pod, locations: &FileLocations| {
        locations.entries.get(&pod.name_any()).is_some_and(|entry| entry.place != FilesLocation::InUse)
    };
    let locations = await_pods(run, is_ready).await?;
    let mut warnings = Vec::from_iter(locations.is_none().then(|| {
        "any files that the run wrote are lost: its Job was deleted, or nobody fetched them within `keep`"
            .to_owned()
    }));
    let entries = locations.into_iter().flat_map(|locations| locations.entries);
    let (lost, mut entries): (Vec<_>, Vec<_>) = entries
        .filter(|(_, entry)| entry.place != FilesLocation::Nowhere)
        .partition(|(_, entry)| entry.place == FilesLocation::InUse);
    let mut lost = Vec::from_iter(lost.into_iter().map(|(pod, _)| pod));
    // The first to be merged keeps the plain names.
    entries.sort_by_key(|(_, entry)| (entry.node, Reverse(entry.made)));
    if is_handed_on(&run.plan) {
        entries.truncate(1);
    }
    let was_deleted = was_deleted(run).await?;

    // The pods' copies of their logs go when the files do.
    let logs = Logs::new(run).finish().await;
    let stage = run.note(&format!("launch{}.files", run.launch))?;
    // Once this exists, every pod's files are here.
    let merged = stage.join("all");
    if !merged.exists() {
        fs_err::create_dir_all(&stage)?;
        let (done, total) = (AtomicU64::new(0), entries.iter().map(|(_, entry)| entry.bytes).sum::<u64>());
        let count = |bytes: u64| {
            reporter.progress(
                STEP,
                (done.fetch_add(bytes, Ordering::Relaxed) + bytes).min(total.saturating_sub(1)),
                total,
            )
        };
        let download = async |(pod, _): &(String, LocationEntry)| {
            let has_come = download(run, pod, &stage.join(pod), &count).await?;
            Ok((!has_come).then(|| pod.clone()))
        };
        let results: Vec<Result<_>> =
            stream::iter(&entries).map(&download).buffer_unordered(AT_ONCE).collect().await;
        reporter.progress(STEP, total, total);
        lost.extend(results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten());
        fs_err::create_dir(&merged)?;
    }
    for (pod, entry) in entries.iter().filter(|(pod, _)| stage.join(pod).exists()) {
        tree::merge(&stage.join(pod), &merged, Clash::KeepBoth(entry.node))?;
    }
    install(run, &merged, reporter)?;
    logs?;

    warnings.extend(lost.iter().map(|pod| format!("any files that the pod {pod} wrote are lost")));
    warnings.iter().for_each(|warning| reporter.warn(warning));
    state::update(&mut run.record.store(), |state| {
        state.progress.warnings.extend(warnings.clone());
        if was_deleted {
            state.progress.outcome = Some(Outcome::Cancelled);
        } else if let (Some(pod), Some(Outcome::Succeeded)) = (lost.first(), state.outcome())
            && needs_its_pods_files(&run.plan)
        {
            let cause = loss(pod, "were lost before they could be fetched, though its workers succeeded");
            state.progress.outcome = Some(Outcome::Failed(cause));
        }
    })?;
    File::create(done_mark(&run.record, run.launch))?;
    let _ = remove_tree(&stage);
    if !entries.is_empty() {
        // Without this, the sidecars leave when their pods are deleted.
        let fetched =
            entries.iter().map(|(pod, entry)| (pod, LocationEntry { place: FilesLocation::Home, ..*entry }));
        if locations::write(&run.store(), fetched).await.is_err() {
            tracing::debug!("cannot tell the sidecars that their files are fetched");
        }
    }
    Ok(())
}

/// Whether the agents took the deletion of their Job for an eviction, since both send them the same signal.
async fn was_deleted(run: &ClusterRun) -> Result<bool> {
    let state = run.record.state()?;
    let is_evicted =
        state.outcome().and_then(Outcome::cause).is_some_and(|cause| cause.kind == CauseKind::Preempted);
    let age =
        state.ended.and_then(|ended| Duration::try_from(jiff::Timestamp::now().duration_since(ended)).ok());
    if !is_evicted || age >= KubernetesOptions::of(&run.plan.options).keep.map(|keep| keep.0) {
        return Ok(false);
    }
    let jobs = run.cluster.list::<Job>(&run.selector()).await?;
    Ok(jobs.iter().filter(|job| job.metadata.deletion_timestamp.is_none()).count() < run.plan.roles.len())
}

/// What an earlier launch left was sent to the pods, so a file of the same name is its newer version.
fn install(run: &ClusterRun, merged: &Path, reporter: &dyn Reporter) -> io::Result<()> {
    let (output_dir, work_dir) = (folders(&run.plan, &run.record).output_dir, run.record.code_dir());
    fs_err::create_dir_all(&output_dir)?;
    for (part, target, what) in [
        (OUTPUT_PART, &output_dir, "its output folder is"),
        (WORK_PART, &work_dir, "what it wrote to relative paths is"),
    ] {
        if merged.join(part).exists() {
            packed::unpack(&run.record)?;
            tree::merge(&merged.join(part), target, Clash::Replace)?;
            tree::sync(target)?;
            reporter.note(&format!("{} has ended, and {what} now in {}", run.plan.run_id, target.display()));
        }
    }
    Ok(())
}

/// Returns false if no pod has the files any more.
async fn download(run: &ClusterRun, pod: &str, folder: &Path, count: &dyn Fn(u64)) -> Result<bool> {
    let mut tries = 0;
    while !folder.exists() {
        let Some(source) = SourceContainer::find(run, pod).await? else { return Ok(false) };
        let (reader, mut writer) = io::pipe()?;
        let target = folder.to_owned();
        let unpacker = std::thread::spawn(move || tree::unpack(reader, &target).map_err(with_path(&target)));
        let take = |bytes: &[u8]| writer.write_all(bytes).map(|()| count(bytes.len() as u64));
        let read = source.helper.exec(source.pack, take).await;
        drop(writer);
        let unpacked =
            unpacker.join().unwrap_or_else(|_| Err(io::Error::other("they could not be unpacked")));
        tries += 1;
        match (read, unpacked) {
            (_, Ok(())) => {}
            // The holder was lost, and the new one has nothing.
            (Err(error), _) if source.is_holder && error.to_string().contains("No such file") => {
                return Ok(false);
            }
            // The pod may have handed them over meanwhile.
            _ if tries < TRIES => tokio::time::sleep(RECONNECT_PAUSE).await,
            (Err(Error::Io(_)) | Ok(()), Err(error)) => return Err(error.into()),
            (Err(error), _) => return Err(error),
        }
    }
    Ok(true)
}

/// The container that has one pod's files.
pub struct SourceContainer {
    pub helper: HelperPod,
    is_holder: bool,
    /// The command that prints their archive.
    pack: Vec<String>,
}

impl SourceContainer {
    pub async fn find(run: &ClusterRun, pod: &str) -> Result<Option<Self>> {
        let living = async |name: &str| {
            Ok::<_, Error>(run.cluster.get::<Pod>(name).await?.filter(|pod| !pods::is_over(pod)))
        };
        // In this order, a pod that has ended has made its last entry.
        let own = living(pod).await?;
        let Some(locations) = read_locations(run).await? else { return Ok(None) };
        let is_held = locations.entries.get(pod).is_some_and(|entry| entry.place == FilesLocation::Holder);
        let (found, container) = match locations.holder.filter(|_| is_held) {
            Some(holder) => match living(&holder.pod).await? {
                // It ends only when the locations name its replacement.
                None => match read_locations(run).await?.and_then(|locations| locations.holder) {
                    Some(next) => (living(&next.pod).await?, names::CONTAINER),
                    None => return Ok(None),
                },
                found => (found, names::CONTAINER),
            },
            None => (own, SIDECAR),
        };
        Ok(found.map(|found| {
            let program = found.annotations().get(PROGRAM).and_then(|words| serde_json::from_str(words).ok());
            let mut pack: Vec<String> = program.unwrap_or_default();
            pack.extend(["files".into(), "pack".into()]);
            pack.extend(is_held.then(|| format!("--held={pod}")));
            Self { helper: HelperPod::to(&run.cluster, &found, container), is_holder: is_held, pack }
        }))
    }

    /// Where it has the copy of the pod's log, given where the pod itself has it.
    pub fn log(&self, pod: &str, in_pod: String) -> String {
        if self.is_holder { format!("{HELD_DIR}/{pod}.log") } else { in_pod }
    }
}
