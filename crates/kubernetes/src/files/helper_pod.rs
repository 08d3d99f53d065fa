//! Runs commands in a pod that has a run's files: one of the run's own, or one that is made to mount its claim.

use std::io;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{AttachParams, DeleteParams, ListParams};
use runyard_backend::{Error, Result};
use tokio::io::AsyncReadExt;

use crate::api::cluster::{Cluster, ask, block_on};
use crate::api::run::ClusterRun;
use crate::api::{names, pods};
use crate::options::KubernetesOptions;
use crate::render::template;
use crate::submit::limit_ranges;

/// A run's options are fixed when it is submitted, and the lack of a tool may show only later.
const IMAGE_VARIABLE: &str = "RUNYARD_HELPER_IMAGE";
const START_TIME: std::time::Duration = std::time::Duration::from_secs(300);
const BLOCK_BYTES: usize = 256 << 10;

pub struct HelperPod {
    cluster: Cluster,
    pod: String,
    container: String,
    /// The pod was made for this, and goes with it.
    is_helper: bool,
}

impl HelperPod {
    pub fn to(cluster: &Cluster, pod: &Pod, container: &str) -> Self {
        Self {
            cluster: cluster.clone(),
            pod: pod.name_any(),
            container: container.to_owned(),
            is_helper: false,
        }
    }

    pub async fn to_claim(run: &ClusterRun) -> Result<Self> {
        let (cluster, options) = (run.cluster.clone(), KubernetesOptions::of(&run.plan.options));
        let from_env = run.cluster.environment.non_empty(IMAGE_VARIABLE);
        let helper_image = from_env.or(options.helper_image.as_deref());
        let goes_on = run.record.state()?.progress.outcome.is_none();
        let running = run.pods().await?.into_iter().find(|pod| goes_on && pods::is_running(pod));
        let job_image = run.plan.roles.first().and_then(|role| role.image.as_deref());
        let mut helper = template::helper(&run.plan, helper_image.or(job_image).unwrap_or_default())?;
        // The job's image may have been built for one architecture only.
        if let Some(architecture) = run.noted_architecture().filter(|_| helper_image.is_none()) {
            helper["spec"]["nodeSelector"][template::ARCHITECTURE] = architecture.into();
        }
        // A claim may be for one machine at a time. The run's own pod would not do: it may end midway.
        if let Some(machine) = running.and_then(|pod| pod.spec?.node_name) {
            helper["spec"]["nodeName"] = machine.into();
        }
        let abandoned =
            ListParams::default().labels(&format!("{}=helper", names::PART)).fields("status.phase=Failed");
        ask(cluster.api::<Pod>().delete_collection(&DeleteParams::default(), &abandoned)).await?;
        let helper = limit_ranges::fitted(&cluster, &helper).await;
        let pod = cluster.create(&helper).await?["name"].as_str().unwrap_or_default().to_owned();
        let helper = Self { cluster, pod, container: names::CONTAINER.to_owned(), is_helper: true };
        helper.await_start().await?;
        Ok(helper)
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
            if let Some(waiting) = pods::waiting_reason(&pod) {
                trouble = waiting.to_string();
                if waiting.reason.contains("Image") || waiting.message.contains("not found") {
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
        take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let words = ["sh", "-ec", script, "sh"].into_iter().chain(arguments.iter().copied());
        self.exec(words.map(String::from).collect(), take).await
    }

    pub async fn exec(
        &self,
        command: Vec<String>,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let params = AttachParams::default().container(&self.container).max_stdout_buf_size(BLOCK_BYTES);
        let mut process = ask(self.cluster.api::<Pod>().exec(&self.pod, command, &params)).await?;
        let (Some(mut stdout), Some(mut stderr), Some(status)) =
            (process.stdout(), process.stderr(), process.take_status())
        else {
            return Err(self.failure("it gave no output"));
        };
        let (mut block, mut error_text) = (vec![0; BLOCK_BYTES], Vec::new());
        let output = async {
            while let count @ 1.. = stdout.read(&mut block).await? {
                take(&block[..count])?;
            }
            Ok(())
        };
        tokio::try_join!(output, stderr.read_to_end(&mut error_text))?;
        match status.await {
            Some(status) if status.status.as_deref() == Some("Success") => Ok(()),
            _ if !error_text.is_empty() => Err(self.failure(String::from_utf8_lossy(&error_text).trim())),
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

impl Drop for HelperPod {
    fn drop(&mut self) {
        if self.is_helper {
            // If this fails, the pod's own deadline ends it.
            if block_on(async {
                Ok(ask(self.cluster.api::<Pod>().delete(&self.pod, &DeleteParams::default())).await?)
            })
            .is_err()
            {
                tracing::debug!("cannot delete the helper pod");
            }
        }
    }
}
