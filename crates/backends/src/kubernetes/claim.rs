//! Reaches the files on a run's output claim, through a pod that has it mounted.

use std::fs;
use std::io::{self, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{AttachParams, DeleteParams, ListParams};
use runyard_core::Invalid;
use runyard_core::record::about;
use tokio::io::AsyncReadExt;

use super::cluster::{Cluster, ask, block_on};
use super::run::ClusterRun;
use super::{names, pods, template};
use crate::{Error, Reporter, Result, options, output};

/// A run's options are fixed when it is submitted, and the lack of a tool may show only later.
const IMAGE_VARIABLE: &str = "RUNYARD_HELPER_IMAGE";
const START_TIME: std::time::Duration = std::time::Duration::from_secs(300);
const BLOCK_BYTES: usize = 256 << 10;

/// Prints `file SIZE`, `folder KIBIBYTES`, or `missing` and then the names beside it.
const LOOK: &str = r#"
if [ -d "$1" ]; then echo folder $(du -sk "$1/." | cut -f1)
elif [ -f "$1" ]; then echo file $(wc -c <"$1")
else echo missing; ls -A "${1%/*}" 2>/dev/null || true
fi"#;

pub struct Visit {
    cluster: Cluster,
    pod: String,
    /// The pod was made for this, and goes with it.
    is_helper: bool,
}

impl Visit {
    pub async fn begin(run: &ClusterRun) -> Result<Self> {
        let (cluster, options) = (run.cluster.clone(), &run.plan.options);
        let from_env = std::env::var(IMAGE_VARIABLE).ok().filter(|image| !image.is_empty());
        let helper_image = from_env.as_deref().or(options::text(options, "helper_image"));
        let has_claim = options::text(options, "output_claim").is_some();
        let goes_on = run.recorded_state()?.progress.outcome.is_none();
        let running = run.pods().await?.into_iter().find(|pod| goes_on && pods::is_running(pod));
        if !has_claim {
            let none = Invalid::new(format!(
                "{} has no output claim, so only its running pods hold its files",
                run.plan.run_id
            ))
            .help("submit with `-o output_claim=NAME` to keep them");
            return Ok(Self { cluster, pod: running.ok_or(none)?.name_any(), is_helper: false });
        }

        let job_image = run.plan.roles.first().and_then(|role| role.image.as_deref());
        let mut helper = template::helper(&run.plan, helper_image.or(job_image).unwrap_or_default())?;
        // A claim may be for one machine at a time. The run's own pod would not do: it may end midway.
        if let Some(machine) = running.and_then(|pod| pod.spec?.node_name) {
            helper["spec"]["nodeName"] = machine.into();
        }
        let abandoned =
            ListParams::default().labels(&format!("{}=helper", names::PART)).fields("status.phase=Failed");
        ask(cluster.api::<Pod>().delete_collection(&DeleteParams::default(), &abandoned)).await?;
        let pod = cluster.create(&helper).await?["name"].as_str().unwrap_or_default().to_owned();
        let visit = Self { cluster, pod, is_helper: true };
        visit.await_start().await?;
        Ok(visit)
    }

    async fn await_start(&self) -> Result<()> {
        let mut changes =
            self.cluster.watch::<Pod>(ListParams::default().fields(&format!("metadata.name={}", self.pod)));
        let deadline = tokio::time::Instant::now() + START_TIME;
        let mut trouble = "it did not start in time".to_owned();
        while let Ok(Some(pod)) = tokio::time::timeout_at(deadline, changes.next()).await {
            if pods::is_running(&pod) {
                return Ok(());
            }
            if pods::has_ended(&pod, Timestamp::now()) {
                let words = pods::termination(&pod).and_then(|end| end.message.clone());
                trouble =
                    words.or(pod.status.and_then(|status| status.message)).unwrap_or("it ended".to_owned());
                break;
            }
            if let Some(obstacle) = pods::obstacle(&pod) {
                trouble = obstacle.to_string();
                if obstacle.reason.contains("Image") || obstacle.message.contains("not found") {
                    break;
                }
            }
        }
        Err(self.failure(&trouble))
    }

    /// Runs a shell script in the pod, and hands over its stdout as it comes.
    pub async fn run(
        &self,
        script: &str,
        arguments: &[&str],
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let params = AttachParams::default().container(names::CONTAINER).max_stdout_buf_size(BLOCK_BYTES);
        let command = [&["sh", "-ec", script, "sh"], arguments].concat();
        let mut process = ask(self.cluster.api::<Pod>().exec(&self.pod, command, &params)).await?;
        let (Some(mut stdout), Some(mut stderr), Some(status)) =
            (process.stdout(), process.stderr(), process.take_status())
        else {
            return Err(self.failure("it gave no output"));
        };
        let (mut block, mut complaint) = (vec![0; BLOCK_BYTES], Vec::new());
        let output = async {
            while let count @ 1.. = stdout.read(&mut block).await? {
                take(&block[..count])?;
            }
            Ok(())
        };
        tokio::try_join!(output, stderr.read_to_end(&mut complaint))?;
        match status.await {
            Some(status) if status.status.as_deref() == Some("Success") => Ok(()),
            _ if !complaint.is_empty() => Err(self.failure(String::from_utf8_lossy(&complaint).trim())),
            Some(status) => Err(self.failure(&status.message.unwrap_or_default())),
            None => Err(self.failure("the connection was lost")),
        }
    }

    fn failure(&self, trouble: &str) -> Error {
        Error::backend_with_help(
            format!("cannot reach the run's files through the pod {}: {trouble}", self.pod),
            format!("if its image lacks sh, tar or the like, name another in {IMAGE_VARIABLE}"),
        )
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if self.is_helper {
            // If this fails, the pod's own deadline ends it.
            let _ = block_on(async {
                Ok(ask(self.cluster.api::<Pod>().delete(&self.pod, &DeleteParams::default())).await?)
            });
        }
    }
}

pub async fn copy(run: &ClusterRun, path: &Path, destination: &Path, reporter: &dyn Reporter) -> Result<()> {
    let absolute = std::path::absolute(destination)?;
    let Some(folder) = absolute.parent().filter(|folder| folder.is_dir()) else {
        let message = format!("the folder for {} does not exist", destination.display());
        return Err(Invalid::new(message).help("make it first").into());
    };
    let source = Path::new(&run.plan.placement.output_dir).join(path);
    let source = source.to_string_lossy();
    let source = source.trim_end_matches('/');
    let visit = Visit::begin(run).await?;
    let mut found = Vec::new();
    visit.run(LOOK, &[source], |bytes| found.write_all(bytes)).await?;
    let found = String::from_utf8_lossy(&found);
    let mut lines = found.lines();
    let (is_folder, size) = match lines.next().and_then(|line| line.split_once(' ')) {
        Some(("file", size)) => (false, size.parse().unwrap_or(0)),
        Some(("folder", size)) => (true, size.parse().unwrap_or(0_u64).saturating_mul(1_024)),
        _ => {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let mut invalid = Invalid::unknown("file", &name, lines.clone().take(20));
            invalid.message = format!("there is no {source}");
            return Err(if lines.next().is_none() {
                invalid.help("the run has written nothing there")
            } else {
                invalid
            }
            .into());
        }
    };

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
        Ok(draft.persist(destination).map(drop).map_err(|failed| about(destination)(failed.error))?)
    }
}

pub async fn remove(run: &ClusterRun) -> Result<()> {
    let folders = [names::output_dir(&run.plan.run_id), names::logs_dir(&run.plan.run_id)];
    Visit::begin(run).await?.run(r#"rm -rf "$@""#, &[&folders[0], &folders[1]], |_| Ok(())).await
}
