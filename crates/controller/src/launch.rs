//! Makes a launch's objects. Each has a name that follows from the TrainJob, so none can be made twice.

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use runyard_backend::Error;
use runyard_compat::kubeflow::{KubeflowManifest, KubeflowTranslation, NodeKind, translate};
use runyard_core::state::State;
use runyard_core::{Invalid, Job, Plan};
use runyard_kubernetes::in_cluster::{self, ApiError, Cluster, Manifests, ask, names};
use serde_json::{Value, json};

use crate::reconcile::ReconcileContext;
use crate::seen::PLAN_PART;
use crate::status::Reason;
use crate::train_job::{LABEL, TrainJob};

const RUNTIME_KEY: &str = "runtime.json";
/// On a Job: the agent that its pods need.
pub const AGENT_LABEL: &str = "runyard/agent";

/// Why a pass could not do its work.
#[derive(Debug)]
pub enum ReconcileError {
    /// No retry would change it, so the TrainJob fails.
    Final(Reason),
    /// It may pass, so the TrainJob is stalled.
    Passing(Reason),
    /// What the pass saw was out of date.
    Stale,
}

impl From<ApiError> for ReconcileError {
    fn from(ApiError { code, message }: ApiError) -> Self {
        match code {
            Some(409) => Self::Stale,
            Some(400 | 413 | 422) => {
                Self::Final(Reason::new("InvalidSpec", format!("Kubernetes refused: {message}")))
            }
            _ => Self::Passing(Reason::new("RequestFailed", message)),
        }
    }
}

impl From<Error> for ReconcileError {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(invalid) => invalid.into(),
            Error::Backend { message, .. } => Self::Passing(Reason::new("RequestFailed", message)),
            other => Self::Passing(Reason::new("RequestFailed", other.to_string())),
        }
    }
}

impl From<Invalid> for ReconcileError {
    fn from(Invalid { message, help, .. }: Invalid) -> Self {
        Self::Final(Reason::new(
            "InvalidSpec",
            help.iter().fold(message, |message, help| format!("{message}; {help}")),
        ))
    }
}

/// A TrainJob's next launch, worked out and not yet made.
pub struct PreparedLaunch<'a> {
    context: &'a ReconcileContext,
    train_job: TrainJob<'a>,
    cluster: &'a Cluster,
    pub translation: KubeflowTranslation,
    pub plan: Plan,
}

impl<'a> PreparedLaunch<'a> {
    /// The first call keeps a copy of the runtime, and all later ones use that.
    pub async fn new(
        context: &'a ReconcileContext,
        train_job: TrainJob<'a>,
        cluster: &'a Cluster,
    ) -> Result<Self, ReconcileError> {
        // A TrainJob with no status seldom has a copy yet, and looking for one first would cost each a request.
        let is_new = train_job.status().jobs_status.is_empty();
        let tried = if is_new { Some(Self::freezing(context, train_job, cluster).await) } else { None };
        if let Some(Ok(prepared)) = tried {
            return Ok(prepared);
        }
        let frozen = ask(cluster.api::<Secret>().get_opt(&frozen_name(train_job))).await?;
        match (frozen.and_then(|copy| serde_json::from_slice(&copy.data?.get(RUNTIME_KEY)?.0).ok()), tried) {
            (Some(runtime), _) => Self::with_runtime(context, train_job, cluster, runtime),
            (None, Some(trouble)) => trouble,
            (None, None) => Self::freezing(context, train_job, cluster).await,
        }
    }

    /// From the cluster's runtime, of which it keeps a copy. It is stale if there is one.
    async fn freezing(
        context: &'a ReconcileContext,
        train_job: TrainJob<'a>,
        cluster: &'a Cluster,
    ) -> Result<Self, ReconcileError> {
        let wanted = train_job.manifest().runtime_ref()?;
        let Some(found) = cluster.fetch(&wanted.api_path(&cluster.namespace)).await? else {
            let message =
                format!("there is no {} `{}`; the TrainJob starts when there is", wanted.kind(), wanted.name);
            return Err(ReconcileError::Passing(Reason::new("RuntimeNotFound", message)));
        };
        let mut annotations = found["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
        annotations.retain(|key, _| key.starts_with("runyard/"));
        let runtime = json!({"kind": wanted.kind(), "metadata": {"name": wanted.name, "annotations": annotations}, "spec": found["spec"]});
        let data = json!({RUNTIME_KEY: runtime.to_string()});
        let prepared = Self::with_runtime(context, train_job, cluster, runtime)?;
        let labels =
            json!({names::MANAGED_BY: "runyard", names::RUN: train_job.run_id(), names::PART: "runtime"});
        let metadata = json!({"name": frozen_name(train_job), "labels": labels});
        // Its variables may hold tokens.
        let copy = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true, "stringData": data});
        cluster.create(&prepared.owned(copy)).await?;
        Ok(prepared)
    }

    fn with_runtime(
        context: &'a ReconcileContext,
        train_job: TrainJob<'a>,
        cluster: &'a Cluster,
        runtime: Value,
    ) -> Result<Self, ReconcileError> {
        let (manifest, runtime) = (train_job.manifest(), KubeflowManifest::new(runtime));
        let mut translation = translate(&manifest, &runtime, NodeKind::Controller, &Job::default())?;
        let (job, defaults) = (&mut translation.job, &context.defaults);
        (job.restarts, job.hang_timeout) =
            (job.restarts.or(defaults.restarts), job.hang_timeout.or(defaults.hang_timeout));
        let plan = context.agent.plan(job, &train_job.run_id())?;
        Ok(Self { context, train_job, cluster, translation, plan })
    }

    pub fn manifests(&self, launch: u32) -> Result<Manifests, ReconcileError> {
        Ok(self.context.agent.manifests(&self.plan, launch, &self.train_job.tag(launch))?)
    }

    /// Returns an owner reference to the launch's state, whether or not it was there.
    pub async fn make_state(&self, manifests: &Manifests, state: &State) -> Result<Value, ReconcileError> {
        let mut map = self.owned(manifests.state.clone());
        map["data"] = in_cluster::state_data(state).map_err(Error::from)?;
        Ok(self.cluster.create_or_find(&map).await?)
    }

    /// The Jobs come last, so a launch that has them all lacks nothing.
    pub async fn make_rest(
        &self,
        manifests: &Manifests,
        state: &Value,
        launch: u32,
    ) -> Result<(), ReconcileError> {
        let of_launch = |object: &Value| {
            let mut object = self.owned(object.clone());
            object["metadata"]["ownerReferences"] = json!([state]);
            if object["kind"] == "ConfigMap" {
                object["metadata"]["labels"][names::PART] = PLAN_PART.into();
            }
            object
        };
        let mut secret = of_launch(&manifests.secret);
        secret["stringData"][names::SECRET_KEY] =
            runyard_core::secret::Secret::generate().map_err(Error::from)?.expose().into();
        let claims = manifests.claims.iter().map(|claim| {
            let is_retained =
                self.translation.retained_claims.iter().any(|name| claim["metadata"]["name"] == **name);
            if is_retained { claim.clone() } else { self.owned(claim.clone()) }
        });
        let supports: Vec<Value> = manifests.supports.iter().map(of_launch).chain([secret]).collect();
        for claim in claims {
            // One that an earlier TrainJob of this name had may be on its way out.
            in_cluster::make_claim(self.cluster, &claim, launch).await.map_err(|error| {
                match error.into() {
                    ReconcileError::Final(reason) => {
                        ReconcileError::Passing(Reason::new("RequestFailed", reason.message))
                    }
                    other => other,
                }
            })?;
        }
        for made in join_all(supports.iter().map(|object| self.cluster.ensure(object))).await {
            made?;
        }
        manifests.access.grant(self.cluster, of_launch).await?;
        self.context.agent.supply(self.cluster).await?;
        for job in &manifests.jobs {
            let mut job = self.owned(job.clone());
            job["metadata"]["labels"][AGENT_LABEL] = self.context.agent.name().into();
            job["spec"]["template"]["metadata"]["labels"][LABEL] = self.train_job.name().into();
            self.cluster.ensure(&job).await?;
        }
        Ok(())
    }

    /// The cluster removes it with the TrainJob, so deletion needs no finalizer and no controller.
    fn owned(&self, mut object: Value) -> Value {
        let mut owner = self.train_job.reference();
        owner["controller"] = true.into();
        object["metadata"]["ownerReferences"] = json!([owner]);
        object["metadata"]["labels"][LABEL] = self.train_job.name().into();
        object
    }
}

fn frozen_name(train_job: TrainJob<'_>) -> String {
    format!("{}-runtime", train_job.run_id())
}
