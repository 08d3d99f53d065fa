//! One pass over one TrainJob: carries out what [`decide`] says.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::{Api, ResourceExt};
use runyard_backend::Urgency;
use runyard_core::state::{Outcome, State};
use runyard_core::sync::lock;
use runyard_kubernetes::in_cluster::{self, Agent, Cluster, ClusterStore, NamespacedKind, ask, is_finished};
use serde_json::json;

use crate::cache::Cache;
use crate::decide::{Next, decide};
use crate::events::{self, Level};
use crate::launch::{AGENT_LABEL, PreparedLaunch, ReconcileError};
use crate::log::log;
use crate::metrics::ControllerMetrics;
use crate::seen::{Observation, RETIRED};
use crate::status::{COMPLETE, FAILED, Reason, STALLED, SUSPENDED, TrainJobPhase, TrainJobStatus};
use crate::train_job::{self, TrainJob};

/// Some things are only known by the time that has passed, such as that a pod's machine is gone.
const LOOK_AGAIN: Duration = Duration::from_secs(15);
/// Pods that have waited this long are said to be stalled.
const SETTLE_TIME: SignedDuration = SignedDuration::from_secs(30);
/// How long the cache may lack what this process has just made, before the API server is asked.
const CACHE_LAG: Duration = Duration::from_secs(10);
const SOON: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub struct ReconcileContext {
    cluster: Cluster,
    cache: Cache,
    pub agent: Agent,
    pub defaults: runyard_core::Job,
    metrics: Arc<ControllerMetrics>,
    /// By a TrainJob's uid.
    notes: Mutex<HashMap<String, Notes>>,
}

/// They only save requests. Nothing goes wrong without them.
#[derive(Default, Clone)]
struct Notes {
    /// Versions of the TrainJob that this process has replaced.
    superseded: Vec<String>,
    launched: Option<Instant>,
    failures: u32,
    /// The launch, and how many of its restarts have had their event.
    restarts: (u32, u32),
}

impl ReconcileContext {
    pub fn new(
        cluster: Cluster,
        cache: Cache,
        agent: Agent,
        defaults: runyard_core::Job,
        metrics: Arc<ControllerMetrics>,
    ) -> Self {
        Self { cluster, cache, agent, defaults, metrics, notes: Mutex::default() }
    }

    /// Lets go of agents that no Job needs any more, and of notes on TrainJobs that have gone.
    pub async fn sweep(&self, namespace: Option<&str>) {
        let present: HashSet<String> =
            self.cache.train_jobs.state().iter().filter_map(|object| object.uid()).collect();
        lock(&self.notes).retain(|uid, _| present.contains(uid));
        let is_needed = |namespace: &str, agent: &str| {
            let needs_it = |job: &Job| {
                job.labels().get(AGENT_LABEL).is_some_and(|name| name == agent)
                    && job.namespace().as_deref() == Some(namespace)
            };
            self.cache.jobs.find(|job| needs_it(job) && !is_finished(job)).is_some()
        };
        if let Err(error) = self.agent.release_unused(&self.cluster, namespace, is_needed).await {
            log(format!("cannot remove agents that are no longer needed: {}", error.message));
        }
    }
}

/// Trouble with one TrainJob goes into its status, and holds up no other.
pub async fn reconcile(
    object: Arc<DynamicObject>,
    context: Arc<ReconcileContext>,
) -> Result<Action, Infallible> {
    let train_job = TrainJob(&object);
    let version = object.resource_version().unwrap_or_default();
    let all_notes = || lock(&context.notes);
    let mut notes = all_notes().get(train_job.uid()).cloned().unwrap_or_default();
    if !train_job.is_ours()
        || object.metadata.deletion_timestamp.is_some()
        || notes.superseded.contains(&version)
    {
        return Ok(Action::await_change());
    }
    notes.superseded.clear();
    let cluster = Cluster { namespace: train_job.namespace().to_owned(), ..context.cluster.clone() };
    let (status, began) = (train_job.status(), Instant::now());
    let mut pass = Pass {
        context: &context,
        train_job,
        cluster: &cluster,
        written: status.clone(),
        status,
        version,
        notes,
        now: Timestamp::now(),
    };
    let (result, wait) = match pass.advance().await {
        Ok(wait) => {
            pass.notes.failures = 0;
            ("ok", wait)
        }
        Err(ReconcileError::Stale) => ("stale", Some(SOON)),
        Err(trouble) => {
            pass.report(trouble).await;
            pass.notes.failures += 1;
            ("error", Some(SOON.saturating_mul(1 << pass.notes.failures.min(8)).min(LONGEST_RETRY)))
        }
    };
    context.metrics.observe(result, began.elapsed());
    let left =
        train_job.deadline().and_then(|deadline| Duration::try_from(deadline.duration_since(pass.now)).ok());
    all_notes().insert(train_job.uid().to_owned(), pass.notes);
    Ok(wait
        .map_or_else(Action::await_change, |wait| Action::requeue(left.map_or(wait, |left| left.min(wait)))))
}

struct Pass<'a> {
    context: &'a ReconcileContext,
    train_job: TrainJob<'a>,
    /// In the TrainJob's namespace.
    cluster: &'a Cluster,
    /// As the pass wants it.
    status: TrainJobStatus,
    /// As the cluster has it, at `version`.
    written: TrainJobStatus,
    version: String,
    notes: Notes,
    now: Timestamp,
}

impl Pass<'_> {
    /// Returns when to look again, if nothing changes before.
    async fn advance(&mut self) -> Result<Option<Duration>, ReconcileError> {
        let mut seen = self.context.cache.seen(self.train_job)?;
        if self.status.has_ended() {
            return Ok(self.stop_remains(&seen).await?.then_some(LOOK_AGAIN));
        }
        let mut next = decide(self.train_job, &seen, self.now);
        if next.needs_certainty() {
            if (seen.launch.is_none() || next == Next::Supplement)
                && self.notes.launched.is_some_and(|at| at.elapsed() < CACHE_LAG)
            {
                return Ok(Some(SOON));
            }
            seen = Observation::read(self.train_job, self.cluster).await?;
            next = decide(self.train_job, &seen, self.now);
        }
        self.delete::<Job>(&seen.old_jobs).await?;
        self.delete::<ConfigMap>(&seen.old_states).await?;
        self.announce_restarts(&seen).await;
        match (next, &seen.launch) {
            (Next::Start(state), earlier) => {
                if let Some(earlier) = earlier {
                    // Should a replica that has lost its lease still make a Job for it, its agents leave at once.
                    self.store(&earlier.name)
                        .stop(Urgency::Immediate, |state| state.close(Outcome::Cancelled))
                        .await?;
                }
                self.launch(&state).await?;
            }
            (Next::Supplement, Some(launch)) => self.launch(&launch.state).await?,
            (Next::Watch(reason), _) => self.watch(&seen, reason).await?,
            (Next::Cancel, Some(launch)) => {
                drop(self.store(&launch.name).stop(Urgency::Graceful, |state| state.cancel = true).await?)
            }
            (Next::Retire, Some(launch)) => {
                let mark = json!({"metadata": {"resourceVersion": launch.version, "annotations": {RETIRED: "true"}}});
                self.cluster.patch::<ConfigMap>(&launch.name, mark).await?;
            }
            (Next::Drain, _) => {
                self.suspend(&seen, TrainJobPhase::Draining).await?;
                // Their pods get SIGTERM, which agents take as a preemption: workers write a checkpoint.
                self.delete::<Job>(&Vec::from_iter(seen.jobs.iter().map(ResourceExt::name_any))).await?;
            }
            (Next::Hold, _) => {
                if self.status.jobs_status.is_empty() {
                    let prepared = PreparedLaunch::new(self.context, self.train_job, self.cluster).await?;
                    self.status.name_jobs(&prepared.translation.steps);
                }
                self.suspend(&seen, TrainJobPhase::Suspended).await?;
                return Ok(None);
            }
            (Next::End(reason), _) => self.end(&reason, &seen).await?,
            (Next::Supplement | Next::Cancel | Next::Retire, None) => {}
        }
        Ok(Some(LOOK_AGAIN))
    }

    async fn launch(&mut self, state: &State) -> Result<(), ReconcileError> {
        let prepared = PreparedLaunch::new(self.context, self.train_job, self.cluster).await?;
        let (manifests, occasion) = (prepared.manifests(state.launch)?, state.launch.to_string());
        let owner = prepared.make_state(&manifests, state).await?;

        let resumed = self.status.is(SUSPENDED).then(|| Reason::new("Resumed", "the TrainJob is resumed"));
        resumed.iter().for_each(|resumed| self.status.set(SUSPENDED, false, resumed, self.now));
        self.status.name_jobs(&prepared.translation.steps);
        self.status.set_phases(|step| {
            if state.progress.finished.iter().any(|role| role == step) {
                TrainJobPhase::Succeeded
            } else {
                TrainJobPhase::Starting
            }
        });
        self.write_status().await?;
        if let Some(resumed) = resumed {
            self.emit(Level::Normal, &resumed, &occasion).await;
        }

        prepared.make_rest(&manifests, &owner, state.launch).await?;
        self.notes.launched = Some(Instant::now());
        self.context.metrics.launches.inc();
        self.status.clear(STALLED);
        self.write_status().await?;
        let message =
            format!("the run {} has its Jobs, for {} node(s)", prepared.plan.run_id, prepared.plan.nodes());
        self.emit(Level::Normal, &Reason::new("JobsCreated", message), &occasion).await;
        for (number, warning) in prepared.translation.warnings.iter().enumerate() {
            self.emit(Level::Warning, &Reason::new("FieldNotUsed", warning), &number.to_string()).await;
        }
        Ok(())
    }

    async fn watch(&mut self, seen: &Observation, reason: Option<String>) -> Result<(), ReconcileError> {
        self.status.set_phases(|step| seen.phase(step));
        let is_overdue = |job: &Job| {
            job.creation_timestamp().is_some_and(|made| self.now.duration_since(made.0) > SETTLE_TIME)
        };
        let reason = match (reason, &seen.launch) {
            _ if !seen.jobs.iter().any(is_overdue) => None,
            (None, Some(launch)) if launch.state.progress.started.is_none() => {
                match launch.plan.as_ref().and_then(|plan| {
                    in_cluster::laggard(plan, &launch.state, &seen.jobs, &seen.pods, self.now)
                }) {
                    Some(laggard) => in_cluster::latest_news(self.cluster, &laggard).await,
                    None => None,
                }
            }
            (reason, _) => reason,
        };
        match reason {
            Some(reason) => self.stall(Reason::new("PodsPending", reason)).await,
            None => {
                self.status.clear(STALLED);
                self.write_status().await
            }
        }
    }

    async fn suspend(&mut self, seen: &Observation, phase: TrainJobPhase) -> Result<(), ReconcileError> {
        let (reason, is_news) =
            (Reason::new("Suspended", "the TrainJob is suspended"), !self.status.is(SUSPENDED));
        self.status.clear(STALLED);
        self.status.set(SUSPENDED, true, &reason, self.now);
        self.status.set_phases(|step| if seen.has_finished(step) { TrainJobPhase::Succeeded } else { phase });
        self.write_status().await?;
        if is_news {
            self.emit(Level::Normal, &reason, &self.version).await;
        }
        Ok(())
    }

    async fn stall(&mut self, reason: Reason) -> Result<(), ReconcileError> {
        let is_news = self.written.condition(STALLED).is_none_or(|before| before.reason != reason.name);
        self.status.set(STALLED, true, &reason, self.now);
        self.write_status().await?;
        if is_news {
            self.emit(Level::Warning, &reason, &self.version).await;
        }
        Ok(())
    }

    async fn end(&mut self, reason: &Reason, seen: &Observation) -> Result<(), ReconcileError> {
        let is_complete = reason.name == Reason::COMPLETED;
        self.status.clear(STALLED);
        self.status.set(if is_complete { COMPLETE } else { FAILED }, true, reason, self.now);
        self.status.set_phases(|step| {
            if is_complete || seen.has_finished(step) {
                TrainJobPhase::Succeeded
            } else {
                TrainJobPhase::Failed
            }
        });
        self.write_status().await?;
        self.emit(if is_complete { Level::Normal } else { Level::Warning }, reason, "end").await;
        Ok(())
    }

    /// An ended TrainJob keeps its ended pods, for their logs, and holds no machine. Returns whether it may still hold one.
    async fn stop_remains(&mut self, seen: &Observation) -> Result<bool, ReconcileError> {
        if let Some(launch) =
            seen.launch.as_ref().filter(|launch| launch.state.ended.is_none() && launch.stop.is_none())
        {
            self.store(&launch.name).stop(Urgency::Graceful, in_cluster::cancel).await?;
        }
        let is_suspended = |job: &Job| job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true));
        let open: Vec<&Job> =
            seen.jobs.iter().filter(|job| !is_finished(job) && !is_suspended(job)).collect();
        let is_in_use =
            |pod: &Pod| pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"));
        let is_overdue = self
            .status
            .conditions
            .iter()
            .all(|condition| self.now.duration_since(condition.last_transition_time.0) > SETTLE_TIME);
        // Agents stop by themselves, unless their state is gone. A pod then takes a moment to end, and a sidecar may never.
        let is_ending = seen.pods.iter().any(in_cluster::pod_is_running)
            || (!is_overdue && (self.status.is(COMPLETE) || seen.pods.iter().any(is_in_use)));
        if seen.launch.is_some() && is_ending {
            return Ok(!open.is_empty());
        }
        // That deletes the pods which have not ended, and makes no more.
        for job in open {
            self.cluster.patch::<Job>(&job.name_any(), json!({"spec": {"suspend": true}})).await?;
        }
        Ok(false)
    }

    async fn announce_restarts(&mut self, seen: &Observation) {
        let Some(launch) = &seen.launch else { return };
        let (number, restarts) = (launch.state.launch, launch.state.progress.restarts);
        if restarts > 0 && self.notes.restarts < (number, restarts) {
            let allowed = launch.plan.as_ref().map_or(restarts, |plan| plan.restarts);
            let reason = Reason::new(
                "Restarted",
                format!(
                    "restart {}; the pods' logs have the cause",
                    runyard_core::event::out_of(restarts, allowed)
                ),
            );
            self.emit(Level::Warning, &reason, &format!("{number}.{restarts}")).await;
            self.notes.restarts = (number, restarts);
        }
    }

    async fn report(&mut self, trouble: ReconcileError) {
        self.status = self.written.clone();
        let reported = match trouble {
            ReconcileError::Final(reason) if !self.status.has_ended() => {
                self.end(&reason, &Observation::default()).await
            }
            ReconcileError::Passing(reason) if !self.status.has_ended() => self.stall(reason).await,
            other => Err(other),
        };
        if let Err(ReconcileError::Final(reason) | ReconcileError::Passing(reason)) = reported {
            log(format!("{}/{}: {}", self.train_job.namespace(), self.train_job.name(), reason.message));
        }
    }

    /// Fails as stale if the TrainJob is not the one that the pass has seen.
    async fn write_status(&mut self) -> Result<(), ReconcileError> {
        if self.status == self.written {
            return Ok(());
        }
        let api: Api<DynamicObject> = Api::namespaced_with(
            self.cluster.client.clone(),
            &self.cluster.namespace,
            &train_job::resource(),
        );
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": self.version}, "status": self.status}));
        let patched = ask(api.patch_status(self.train_job.name(), &PatchParams::default(), &patch)).await;
        let patched =
            patched.map_err(|error| if error.is_missing() { ReconcileError::Stale } else { error.into() })?;
        let version = patched.resource_version().unwrap_or_default();
        if version != self.version {
            self.notes.superseded.push(std::mem::replace(&mut self.version, version));
        }
        self.written = self.status.clone();
        Ok(())
    }

    async fn delete<K: NamespacedKind>(&self, names: &[String]) -> Result<(), ReconcileError> {
        for name in names {
            match ask(self.cluster.api::<K>().delete(name, &DeleteParams::background())).await {
                Err(error) if !error.is_missing() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn store(&self, name: &str) -> ClusterStore {
        ClusterStore { cluster: self.cluster.clone(), name: name.to_owned() }
    }

    async fn emit(&self, level: Level, reason: &Reason, occasion: &str) {
        events::emit(self.cluster, self.train_job, level, reason, occasion).await;
    }
}
