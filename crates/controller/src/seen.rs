//! One TrainJob's objects, from the cache or from the API server.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use runyard_backend::{Result, Urgency};
use runyard_core::Plan;
use runyard_core::state::State;
use runyard_kubernetes::in_cluster::{self, Cluster, names};

use crate::status::TrainJobPhase;
use crate::train_job::TrainJob;

pub const STATE_PART: &str = "state";
pub const PLAN_PART: &str = "plan";
/// On a launch's state, once the launch has been suspended. It never runs again: resuming makes the next.
pub const RETIRED: &str = "runyard/retired";

/// The TrainJob's latest launch. Its state is made first, and is the last to go.
#[derive(Debug, Clone)]
pub struct SeenLaunch {
    pub name: String,
    pub version: String,
    pub state: State,
    pub is_retired: bool,
    /// How its agents have been told to stop, if they have.
    pub stop: Option<Urgency>,
    /// It lacks commands, variables and options.
    pub plan: Option<Plan>,
}

#[derive(Debug, Clone, Default)]
pub struct Observation {
    pub launch: Option<SeenLaunch>,
    pub jobs: Vec<Job>,
    pub pods: Vec<Pod>,
    /// The names of what is left of earlier launches.
    pub old_states: Vec<String>,
    pub old_jobs: Vec<String>,
}

impl Observation {
    pub fn new(
        train_job: TrainJob<'_>,
        maps: &[Arc<ConfigMap>],
        mut jobs: Vec<Job>,
        mut pods: Vec<Pod>,
    ) -> Result<Self> {
        let of_part = |part: &'static str| {
            maps.iter().filter(move |map| map.labels().get(names::PART).is_some_and(|label| label == part))
        };
        let mut states = of_part(STATE_PART)
            .map(|map| Ok((in_cluster::state_in(map)?, map)))
            .collect::<Result<Vec<_>>>()?;
        states.sort_by_key(|(state, _)| state.launch);
        let Some((state, map)) = states.pop() else { return Ok(Self { jobs, pods, ..Self::default() }) };

        let tag = train_job.tag(state.launch);
        let is_current =
            |labels: &std::collections::BTreeMap<String, String>| labels.get(names::TAG) == Some(&tag);
        let plan = of_part(PLAN_PART).find(|map| is_current(map.labels())).and_then(|map| plan_in(map));
        // A cache may have a later launch's Jobs before it has that launch's state.
        let is_earlier = |job: &&Job| {
            (0..state.launch).any(|number| job.labels().get(names::TAG) == Some(&train_job.tag(number)))
        };
        let old_jobs = jobs.iter().filter(is_earlier).map(ResourceExt::name_any).collect();
        jobs.retain(|job| is_current(job.labels()));
        pods.retain(|pod| is_current(pod.labels()));
        let launch = SeenLaunch {
            name: map.name_any(),
            version: map.resource_version().unwrap_or_default(),
            is_retired: map.annotations().contains_key(RETIRED),
            stop: in_cluster::stop_in(map),
            state,
            plan,
        };
        Ok(Self {
            launch: Some(launch),
            jobs,
            pods,
            old_states: states.iter().map(|(_, map)| map.name_any()).collect(),
            old_jobs,
        })
    }

    /// In this order, the state holds all that ended pods have written.
    pub async fn read(train_job: TrainJob<'_>, cluster: &Cluster) -> Result<Self> {
        let selector = format!("{}={}", names::RUN, train_job.run_id());
        let (jobs, pods) = (cluster.list(&selector).await?, cluster.list(&selector).await?);
        let maps = cluster.list(&format!("{selector},{} in ({STATE_PART},{PLAN_PART})", names::PART)).await?;
        Self::new(train_job, &Vec::from_iter(maps.into_iter().map(Arc::new)), jobs, pods)
    }

    pub fn has_live_pods(&self, now: Timestamp) -> bool {
        self.pods.iter().any(|pod| !in_cluster::pod_has_ended(pod, now))
    }

    pub fn lacks_a_job(&self) -> bool {
        self.launch
            .as_ref()
            .and_then(|launch| launch.plan.as_ref())
            .is_none_or(|plan| self.jobs.len() < plan.roles.len())
    }

    pub fn has_finished(&self, step: &str) -> bool {
        self.launch
            .as_ref()
            .is_some_and(|launch| launch.state.progress.finished.iter().any(|role| role == step))
    }

    /// Of a replicated job, while the launch goes on.
    pub fn phase(&self, step: &str) -> TrainJobPhase {
        let Some((launch, plan)) =
            self.launch.as_ref().and_then(|launch| Some((launch, launch.plan.as_ref()?)))
        else {
            return TrainJobPhase::Starting;
        };
        // Under MPI, the trainer's role also does the nodes' work.
        let role = plan.roles.iter().find(|role| role.name == step).or(plan.roles.first());
        let is_cleared = |other: &String| {
            self.has_finished(other) || plan.roles.iter().any(|role| role.name == *other && role.service)
        };
        let progress = &launch.state.progress;
        if self.has_finished(step) {
            TrainJobPhase::Succeeded
        } else if progress.started.is_some()
            && progress.waiting.is_none()
            && role.is_some_and(|role| role.after.iter().all(is_cleared))
        {
            TrainJobPhase::Ready
        } else {
            TrainJobPhase::Starting
        }
    }
}

fn plan_in(map: &ConfigMap) -> Option<Plan> {
    serde_json::from_str(map.data.as_ref()?.get(names::PLAN_KEY)?).ok()
}
