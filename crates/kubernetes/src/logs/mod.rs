//! Reads pods' logs, and fills what they lack from the agents' copies, on the output claim or in the pods.

pub(crate) mod mirror;

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{AsyncReadExt, FutureExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::LogParams;
use runyard_backend::{Error, Result};
use runyard_core::state::Outcome;
use tokio::sync::OnceCell;

use self::mirror::{Gaps, Mirror};
use crate::api::cluster::{RECONNECT_PAUSE, ask};
use crate::api::run::ClusterRun;
use crate::api::{names, pods};
use crate::files::fetch::SourceContainer;
use crate::files::helper_pod::HelperPod;
use crate::files::{self, Keeping};

const AT_ONCE: usize = 16;
const BLOCK_BYTES: usize = 64 << 10;
const BATCH_BYTES: usize = 1 << 20;
/// The times on the claim's copy and in the pod's log differ a little.
const OVERLAP_SECONDS: i64 = 1;
/// How long the log of a run that has ended may stay silent, or unavailable.
const LAST_LINES: Duration = Duration::from_secs(15);
const NOT_YET_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Until {
    Now,
    End,
    /// The end, which is due.
    EndOrSilence,
}

pub struct Logs<'a> {
    run: &'a ClusterRun,
    helper: OnceCell<Option<HelperPod>>,
}

impl<'a> Logs<'a> {
    pub fn new(run: &'a ClusterRun) -> Self {
        Self { run, helper: OnceCell::new() }
    }

    /// Copies what the pods have printed so far.
    pub async fn fetch(&self) -> Result<()> {
        let pods = self.run.pods().await?;
        let fetch = async |pod: &Pod| {
            let mirror = self.mirror_of(pod)?;
            if mirror.cursor()?.is_complete {
                return Ok(());
            }
            // One that is being removed may be on a machine that has gone.
            self.read(&mirror, pod, Until::Now)
                .await
                .or_else(|error| if pods::is_intact(pod) { Err(error) } else { Ok(()) })
        };
        let started = pods.iter().filter(|pod| pods::has_started(pod));
        let results: Vec<_> = stream::iter(started).map(&fetch).buffer_unordered(AT_ONCE).collect().await;
        results.into_iter().collect()
    }

    /// Copies one pod's log as it grows, until the pod has ended.
    pub async fn follow(&self, mut pod: Pod) -> Result<()> {
        let mirror = self.mirror_of(&pod)?;
        loop {
            let had_ended = pods::has_ended(&pod, Timestamp::now());
            let read = self.read(&mirror, &pod, Until::End).await;
            if mirror.cursor()?.is_complete || (had_ended && read.is_ok()) {
                return Ok(());
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
            match self.run.cluster.get(&pod.name_any()).await {
                Ok(Some(latest)) => pod = latest,
                Ok(None) => return Ok(()),
                Err(_) => {}
            }
        }
    }

    /// Copies all that is left of a run that has ended, and marks what cannot be had.
    pub async fn finish(&self) -> Result<()> {
        let (pods, state) = (self.run.pods().await?, self.run.record.state()?);
        // A lost run may have begun and ended unseen.
        let has_begun = state.progress.started.is_some()
            || (pods.is_empty() && matches!(state.outcome(), Some(Outcome::Lost(_))));
        let cursors: Vec<String> = (std::fs::read_dir(self.run.note("")?)?.flatten())
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".cursor")?.to_owned()))
            .collect();
        let finish = async |slot: names::NodeSlot| {
            let pods: Vec<&Pod> = pods.iter().filter(|pod| pods::node(pod) == Some(slot.node)).collect();
            let prefix = names::log_prefix(self.run.launch, slot.node);
            let own = |files: &[String]| {
                Vec::from_iter(files.iter().filter_map(|file| Some(file.strip_prefix(&prefix)?.to_owned())))
            };
            let mut known: BTreeSet<String> =
                pods.iter().map(|pod| pod.name_any()).chain(own(&cursors)).collect();
            let expected = pods.iter().map(|pod| pods::predecessors(pod) + 1).max().unwrap_or(1);
            if has_begun && known.len() < expected {
                known.extend(own(&self.copies().await));
            }
            if has_begun && known.len() < expected {
                known.insert(slot.host());
            }
            for name in known {
                let pod = pods.iter().copied().find(|pod| pod.name_any() == name);
                self.finish_one(&self.mirror(slot.node, name)?, pod, has_begun).await?;
            }
            Ok(())
        };
        let results: Vec<_> =
            stream::iter(self.run.slots()).map(&finish).buffer_unordered(AT_ONCE).collect().await;
        results.into_iter().collect()
    }

    async fn finish_one(&self, mirror: &Mirror, pod: Option<&Pod>, has_begun: bool) -> Result<()> {
        let cursor = mirror.cursor()?;
        // One that is still waiting for a machine has printed nothing.
        let may_have_run = |pod: &Pod| pods::has_started(pod) || (has_begun && pods::is_about_to_start(pod));
        if cursor.is_complete || !(cursor.line > 0 || pod.map_or(has_begun, may_have_run)) {
            return Ok(());
        }
        let loss = match pod {
            None => "its pod is gone".to_owned(),
            Some(pod) => match self.read_last_lines(mirror, pod).await {
                Ok(()) => return Ok(mirror.close(None)?),
                // The record could not be written. The pod keeps the lines for the next try.
                Err(error @ Error::Io(_)) => return Err(error),
                Err(error) if pods::termination(pod).is_some() && pods::is_intact(pod) => return Err(error),
                Err(error) => error.to_string().lines().next().unwrap_or_default().to_owned(),
            },
        };
        let is_recovered = self.recover(mirror).await;
        Ok(mirror.close((!is_recovered).then_some(&loss))?)
    }

    /// A short run can end before the cluster has noticed that its pods started.
    async fn read_last_lines(&self, mirror: &Mirror, pod: &Pod) -> Result<()> {
        let deadline = tokio::time::Instant::now() + LAST_LINES;
        loop {
            match self.read(mirror, pod, Until::EndOrSilence).await {
                _ if mirror.cursor()?.is_complete => return Ok(()),
                Err(_) if !pods::has_started(pod) && tokio::time::Instant::now() < deadline => {
                    tokio::time::sleep(NOT_YET_PAUSE).await;
                }
                // A followed log also ends when it is rotated.
                Ok(()) => return self.read(mirror, pod, Until::Now).await,
                failed => return failed,
            }
        }
    }

    fn mirror_of(&self, pod: &Pod) -> Result<Mirror> {
        self.mirror(pods::node(pod).unwrap_or(0), pod.name_any())
    }

    fn mirror(&self, node: u32, pod: String) -> Result<Mirror> {
        let (record, launch) = (self.run.record.clone(), self.run.launch);
        let cursor_path = self.run.note(&format!("{}{pod}.cursor", names::log_prefix(launch, node)))?;
        Ok(Mirror { record, launch, node, pod, cursor_path })
    }

    /// None without an output claim.
    async fn helper(&self) -> Option<&HelperPod> {
        files::has_claim(&self.run.plan).then_some(())?;
        self.helper.get_or_init(async || HelperPod::to_claim(self.run).await.ok()).await.as_ref()
    }

    /// The names of the logs on the claim, among them those of pods that came and went unseen.
    async fn copies(&self) -> Vec<String> {
        let mut listing = Vec::new();
        if let Some(helper) = self.helper().await {
            let take = |bytes: &[u8]| std::io::Write::write_all(&mut listing, bytes);
            if helper.run(r#"ls "$1""#, &[&names::logs_dir(&self.run.plan.run_id)], take).await.is_err() {
                tracing::debug!("cannot list the logs on the claim");
            }
        }
        String::from_utf8_lossy(&listing).lines().map(String::from).collect()
    }

    async fn read(&self, mirror: &Mirror, pod: &Pod, until: Until) -> Result<()> {
        let params = LogParams {
            container: Some(pods::container(pod).to_owned()),
            follow: until != Until::Now,
            since_time: mirror
                .cursor()?
                .time
                .and_then(|time| Timestamp::from_second(time.as_second() - OVERLAP_SECONDS).ok()),
            timestamps: true,
            ..LogParams::default()
        };
        let api = self.run.cluster.api::<Pod>();
        let mut log = Box::pin(ask(api.log_stream(&pod.name_any(), &params)).await?);
        let cut_off = |why: &dyn std::fmt::Display| {
            Error::backend(format!("the log of {} was cut off: {why}", mirror.pod))
        };
        let timeout = if until == Until::End { Duration::MAX } else { LAST_LINES };
        let (mut held, mut block) = (Vec::new(), vec![0; BLOCK_BYTES]);
        loop {
            let mut next =
                Some(tokio::time::timeout(timeout, log.read(&mut block)).await.map_err(|why| cut_off(&why))?);
            while let Some(Ok(count @ 1..)) = next {
                held.extend_from_slice(&block[..count]);
                next = if held.len() < BATCH_BYTES { log.read(&mut block).now_or_never() } else { None };
            }
            let lines = whole_lines(&mut held);
            if !mirror.append(&lines, Gaps::Stop)? {
                self.recover(mirror).await;
                mirror.append(&lines, Gaps::Mark)?;
            }
            match next {
                Some(end) => return end.map(drop).map_err(|why| cut_off(&why)),
                None if params.follow && mirror.cursor()?.is_complete => return Ok(()),
                None => {}
            }
        }
    }

    /// Reads on from the agent's copy of a log. Returns whether there is one.
    async fn recover(&self, mirror: &Mirror) -> bool {
        let mut path = names::log_copy(&self.run.plan.run_id, mirror.launch, mirror.node, &mirror.pod);
        let mut source = None;
        if Keeping::of(&self.run.plan) == Keeping::AtHome {
            source = SourceContainer::find(self.run, &mirror.pod).await.ok().flatten();
            path = source.iter().fold(path, |path, source| source.log(&mirror.pod, path));
        }
        let helper = source.as_ref().map(|source| &source.helper).or(self.helper().await);
        let (Some(helper), Ok(cursor)) = (helper, mirror.cursor()) else { return false };
        let mut held = Vec::new();
        let take = |bytes: &[u8]| {
            held.extend_from_slice(bytes);
            if held.len() < BATCH_BYTES {
                Ok(())
            } else {
                mirror.append(&whole_lines(&mut held), Gaps::Mark).map(drop)
            }
        };
        let read = helper.run(r#"tail -n "+$1" "$2""#, &[&(cursor.line + 1).to_string(), &path], take).await;
        mirror.append(&whole_lines(&mut held), Gaps::Mark).is_ok() && read.is_ok()
    }
}

fn whole_lines(held: &mut Vec<u8>) -> Vec<u8> {
    let length = held.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    let rest = held.split_off(length);
    std::mem::replace(held, rest)
}
