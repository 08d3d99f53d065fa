//! For a program that submits runs from within a cluster, and keeps no record of them: their objects are all there is.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use runyard_backend::options::RemoteOptions;
use runyard_backend::staging::Binary;
use runyard_backend::{Nodes, Quiet, Request, Result, options};
use runyard_core::Plan;
use runyard_core::job::{Command, Options};
use runyard_core::plan::Placement;
use runyard_core::state::State;
use runyard_core::sync::lock;
use runyard_host::Environment;
use runyard_record::{Launch, Record};
use serde_json::json;

pub use crate::api::cluster::{ApiError, ApiResult, Cluster, ClusterAddress, NamespacedKind, ask};
use crate::api::names::NodeSlot;
use crate::api::pods;
pub use crate::api::pods::{has_ended as pod_has_ended, is_finished, is_running as pod_is_running};
pub use crate::api::store::{ClusterStore, cancel, data as state_data, state_in, stop_in};
use crate::observe::diagnosis::Observed;
pub use crate::observe::latest_news;
use crate::options::KubernetesOptions;
use crate::render::bundle::Bundle;
pub use crate::render::claims::make as make_claim;
pub use crate::render::manifests::Manifests;
use crate::render::settings;
use crate::submit::upload;

pub mod names {
    pub use crate::api::names::{MANAGED_BY, PART, PLAN_KEY, RUN, SECRET_KEY, TAG};
}

/// The part of a ConfigMap that owns the agent in a namespace. Were each run an owner, each would rewrite a long list.
const HOLDER: &str = "agent-holder";
/// A namespace that had the agent this recently is not asked again.
const TRUSTED: Duration = Duration::from_secs(5);
/// The Jobs for which it was supplied are in any cache by now.
const SETTLED: Duration = Duration::from_secs(600);

/// The binary that pods run, and the options that all runs start from.
pub struct Agent {
    environment: Environment,
    binary: Binary,
    bundle: Bundle,
    given: Options,
    resolved: Options,
    started: Instant,
    /// By namespace: when it was last seen to have the agent.
    supplied: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Instant>>>>>,
}

impl Agent {
    pub fn new(binary: PathBuf, given: &Options, environment: Environment) -> Result<Self> {
        // Nothing copies them into a record, and they would crowd the logs.
        let given: Options =
            [("samples".to_owned(), false.into())].into_iter().chain(given.clone()).collect();
        let resolved = resolve(&given)?;
        settings::user(&resolved)?;
        let binary =
            Binary::portable(RemoteOptions::of(&resolved).agent.map_or(binary, PathBuf::from), &environment)?;
        let bundle = Bundle::agent(&binary, KubernetesOptions::of(&resolved).compress)?;
        Ok(Self {
            environment,
            binary,
            bundle,
            given,
            resolved,
            started: Instant::now(),
            supplied: Mutex::default(),
        })
    }

    /// It changes with the binary.
    pub fn name(&self) -> &str {
        &self.bundle.name
    }

    pub fn options(&self) -> &Options {
        &self.resolved
    }

    /// For a job that takes no snapshot. Its Jobs stay until they are deleted, unless an option says otherwise.
    pub fn plan(&self, job: &runyard_core::Job, run_id: &str) -> Result<Plan> {
        let mut given = self.given.clone();
        let theirs = job.options.get("kubernetes").into_iter().flatten();
        // A job that leaves the user to its image has not chosen one.
        given.extend(
            theirs
                .filter(|(name, _)| *name != "user" || !self.given.contains_key("user"))
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        let mut options = resolve(&given)?;
        options.retain(|name, _| name != "keep" || given.contains_key(name));
        let mut placement =
            Placement::new(Path::new("."), Path::new(&crate::api::names::output_dir(run_id)))?;
        placement.gather_timeout =
            RemoteOptions::of(&options).gather_timeout.unwrap_or(placement.gather_timeout);
        let mut plan = Plan::new(job, run_id, placement)?;
        plan.options = options;
        Ok(plan)
    }

    /// Among the supports is a ConfigMap with the plan's [`outline`].
    pub fn manifests(&self, plan: &Plan, number: u32, tag: &str) -> Result<Manifests> {
        let (nowhere, mut launch) = (Record::default(), Launch::new(number, String::new()));
        launch.tag = tag.to_owned();
        let request = Request::new(plan, &nowhere, &launch, &self.binary, &self.environment, &Quiet);
        let mut manifests = Manifests::with_bundles(&request, vec![self.bundle.clone()])?;
        let mut map = manifests.outcome.clone();
        map["metadata"]["name"] =
            crate::api::names::plan(&crate::api::names::launch(&plan.run_id, number)).into();
        map["data"] = json!({names::PLAN_KEY: json!(outline(plan)).to_string()});
        map["immutable"] = true.into();
        manifests.supports.push(map);
        Ok(manifests)
    }

    fn last_supplied(&self, namespace: &str) -> Arc<tokio::sync::Mutex<Option<Instant>>> {
        lock(&self.supplied).entry(namespace.to_owned()).or_default().clone()
    }

    /// Sees that the namespace has the agent, until [`Self::release_unused`] lets it go.
    pub async fn supply(&self, cluster: &Cluster) -> Result<()> {
        let mut last = self.last_supplied(&cluster.namespace).lock_owned().await;
        if last.is_none_or(|last| last.elapsed() > TRUSTED) {
            let labels = json!({names::MANAGED_BY: "runyard", names::PART: HOLDER, crate::api::names::BUNDLE: self.name()});
            let metadata = json!({"name": format!("{}-holder", self.name()), "labels": labels});
            let holder = cluster
                .create_or_find(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}))
                .await?;
            upload::upload(cluster, &self.bundle, &holder, &Quiet).await?;
            *last = Some(Instant::now());
        }
        Ok(())
    }

    /// In one namespace, or in all. `is_needed` is given a namespace and an agent's name.
    pub async fn release_unused(
        &self,
        cluster: &Cluster,
        only: Option<&str>,
        is_needed: impl Fn(&str, &str) -> bool,
    ) -> ApiResult<()> {
        let within = |namespace: &str| Api::<ConfigMap>::namespaced(cluster.client.clone(), namespace);
        let holders = ListParams::default().match_any().labels(&format!("{}={HOLDER}", names::PART));
        for holder in
            ask(only.map_or_else(|| Api::all(cluster.client.clone()), within).list_metadata(&holders)).await?
        {
            let (namespace, agent) =
                (holder.namespace().unwrap_or_default(), holder.labels().get(crate::api::names::BUNDLE));
            let last = self.last_supplied(&namespace).lock_owned().await;
            let is_recent =
                |agent: &str| agent == self.name() && last.unwrap_or(self.started).elapsed() < SETTLED;
            if agent.is_some_and(|agent| !is_recent(agent) && !is_needed(&namespace, agent)) {
                ask(within(&namespace).delete(&holder.name_any(), &DeleteParams::background())).await?;
            }
        }
        Ok(())
    }
}

/// What [`judge`] needs of a plan, and no command or variable. The plan itself is a Secret, which the host cannot read.
fn outline(plan: &Plan) -> Plan {
    let mut plan = plan.clone();
    plan.options.clear();
    plan.setup.clear();
    for role in &mut plan.roles {
        (role.command, role.env) = (Command::Words(Vec::new()), Default::default());
    }
    plan
}

fn resolve(given: &Options) -> Result<Options> {
    let specs = [KubernetesOptions::specs(), RemoteOptions::specs()].concat();
    Ok(options::resolve("kubernetes", &specs, given)?)
}

/// Where a launch's nodes stand. The state must be at least as new as the pods.
pub fn judge(plan: &Plan, state: &State, jobs: &[Job], pods: &[Pod], now: Timestamp) -> Nodes {
    look(plan, state, jobs, pods, now, |observed| observed.judge())
}

/// The name of a Job or pod whose events may say why the launch waits.
pub fn laggard(plan: &Plan, state: &State, jobs: &[Job], pods: &[Pod], now: Timestamp) -> Option<String> {
    look(plan, state, jobs, pods, now, |observed| observed.laggard())
}

fn look<T>(
    plan: &Plan,
    state: &State,
    jobs: &[Job],
    pods: &[Pod],
    now: Timestamp,
    ask: fn(&Observed<'_>) -> T,
) -> T {
    let slots = &NodeSlot::all(&crate::api::names::launch(&plan.run_id, state.launch), plan);
    let (pods, replaced) = &pods::by_node(pods.to_vec());
    ask(&Observed {
        plan,
        slots,
        jobs,
        pods,
        replaced,
        state,
        noted_removal: &|_| None,
        now,
        may_have_expired: false,
    })
}
