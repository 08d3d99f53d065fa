//! The fields of Trainer's objects. A key that is not here is refused, so none is dropped in silence.

use indexmap::IndexMap;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{CLUSTER_RUNTIME, GROUP, RUNTIME, VERSION};

pub type Labels = IndexMap<String, String>;
/// Fields that are passed on, or else named in a warning.
pub type Rest = Map<String, Value>;

macro_rules! objects {
    ($($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Default, Deserialize)]
        #[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "keys with their values")]
        pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }
    )*};
}

objects! {
    Metadata {
        name: Option<String>,
        generate_name: Option<String>,
        namespace: Option<String>,
        labels: Labels,
        annotations: Labels,
    }
    TrainJob {
        metadata: Metadata,
        spec: TrainJobSpec,
    }
    TrainJobSpec {
        runtime_ref: RuntimeRef,
        initializer: Initializers,
        trainer: Trainer,
        runtime_patches: Vec<RuntimePatch>,
        suspend: bool,
        managed_by: Option<String>,
        active_deadline_seconds: Option<u32>,
    }
    /// Names a TrainJob's runtime.
    RuntimeRef {
        name: String,
        api_group: Option<String>,
        kind: Option<String>,
    }
    Initializers {
        dataset: Option<Initializer>,
        model: Option<Initializer>,
    }
    Initializer {
        storage_uri: Option<String>,
        env: Vec<Variable>,
        secret_ref: Option<Named>,
    }
    Named {
        name: String,
    }
    Trainer {
        image: Option<String>,
        command: Option<Vec<String>>,
        args: Option<Vec<String>>,
        env: Vec<Variable>,
        num_nodes: Option<u32>,
        num_proc_per_node: Option<Value>,
        resources_per_node: Option<Requirements>,
    }
    #[derive(Serialize)]
    Variable {
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        value: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        value_from: Option<Value>,
    }
    #[derive(Serialize)]
    Requirements {
        requests: Rest,
        limits: Rest,
        claims: Option<Vec<Value>>,
    }
    RuntimePatch {
        manager: String,
        #[allow(dead_code)]
        time: IgnoredAny,
        training_runtime_spec: PatchedSpec,
    }
    PatchedSpec {
        template: PatchedTemplate,
    }
    PatchedTemplate {
        metadata: Metadata,
        spec: PatchedJobs,
    }
    PatchedJobs {
        replicated_jobs: Vec<PatchedJob>,
    }
    PatchedJob {
        name: String,
        template: JobTemplate,
    }

    Runtime {
        metadata: Metadata,
        spec: RuntimeSpec,
    }
    RuntimeSpec {
        ml_policy: MlPolicy,
        pod_group_policy: PodGroupPolicy,
        template: JobSet,
    }
    MlPolicy {
        num_nodes: Option<u32>,
        torch: Option<Torch>,
        mpi: Option<Mpi>,
        jax: Option<Empty>,
        xgboost: Option<Empty>,
        flux: Option<Value>,
    }
    Empty {}
    Torch {
        /// Of Trainer 2.0 and 2.1.
        num_proc_per_node: Option<Value>,
        env_injection: EnvInjection,
    }
    EnvInjection {
        targets: Vec<Value>,
    }
    Mpi {
        num_proc_per_node: Option<Value>,
        mpi_implementation: Option<String>,
        /// Has no use, since no sshd runs.
        #[allow(dead_code)]
        ssh_auth_mount_path: IgnoredAny,
        run_launcher_as_node: bool,
    }
    PodGroupPolicy {
        coscheduling: Option<Coscheduling>,
        volcano: Option<Volcano>,
    }
    Coscheduling {
        schedule_timeout_seconds: Option<u32>,
    }
    Volcano {
        network_topology: Option<Value>,
    }
    JobSet {
        metadata: Metadata,
        spec: JobSetSpec,
    }
    JobSetSpec {
        replicated_jobs: Vec<ReplicatedJob>,
        network: Network,
        success_policy: Option<SuccessPolicy>,
        failure_policy: FailurePolicy,
        startup_policy: StartupPolicy,
        volume_claim_policies: Vec<ClaimPolicy>,
        ttl_seconds_after_finished: Option<u32>,
        coordinator: Option<Value>,
        managed_by: Option<String>,
        suspend: bool,
    }
    /// A run's pods always have names, and publish them before they are ready.
    #[allow(dead_code)]
    Network {
        #[serde(rename = "enableDNSHostnames")]
        enable_dns_hostnames: bool,
        publish_not_ready_addresses: bool,
        subdomain: Option<String>,
    }
    SuccessPolicy {
        operator: String,
        target_replicated_jobs: Vec<String>,
    }
    FailurePolicy {
        max_restarts: Option<u32>,
        /// Workers are always restarted in place.
        #[allow(dead_code)]
        restart_strategy: IgnoredAny,
        rules: Vec<Value>,
    }
    StartupPolicy {
        startup_policy_order: String,
    }
    ClaimPolicy {
        templates: Vec<Claim>,
        retention_policy: Retention,
    }
    #[allow(dead_code)]
    Claim {
        api_version: IgnoredAny,
        kind: IgnoredAny,
        metadata: Metadata,
        spec: Value,
        status: IgnoredAny,
    }
    Retention {
        when_deleted: String,
    }
    ReplicatedJob {
        name: String,
        /// Only names a label.
        group_name: Option<String>,
        replicas: Option<u32>,
        depends_on: Vec<Dependency>,
        template: JobTemplate,
    }
    Dependency {
        name: String,
        status: String,
    }
    JobTemplate {
        metadata: Metadata,
        spec: JobSpec,
    }
    PodTemplate {
        metadata: Metadata,
        spec: PodSpec,
    }
}

/// Kubernetes' own objects have many fields, and gain more. `rest` has those that only a cluster can act on.
macro_rules! open_objects {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {$(
        #[derive(Debug, Clone, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase", expecting = "keys with their values")]
        pub struct $name { $(pub $field: $type,)* #[serde(flatten)] pub rest: Rest }
    )*};
}

open_objects! {
    JobSpec {
        parallelism: Option<u32>,
        backoff_limit: Option<u32>,
        template: PodTemplate,
    }
    PodSpec {
        containers: Vec<Container>,
        init_containers: Vec<Rest>,
        volumes: Vec<Rest>,
        termination_grace_period_seconds: Option<u32>,
    }
    Container {
        name: String,
        image: Option<String>,
        command: Vec<String>,
        args: Vec<String>,
        env: Vec<Variable>,
        env_from: Vec<Value>,
        resources: Requirements,
        volume_mounts: Vec<VolumeMount>,
    }
    VolumeMount {
        name: String,
        mount_path: String,
    }
}

impl TrainJobSpec {
    /// What its patches say of one replicated job, in order.
    pub fn patches_of<'a>(&'a self, job: &'a str) -> impl Iterator<Item = &'a JobTemplate> {
        let jobs = self.runtime_patches.iter().flat_map(RuntimePatch::jobs);
        jobs.filter(move |patch| patch.name == job).map(|patch| &patch.template)
    }
}

impl RuntimePatch {
    pub fn jobs(&self) -> &[PatchedJob] {
        &self.training_runtime_spec.template.spec.replicated_jobs
    }
}

impl RuntimeRef {
    pub fn kind(&self) -> &str {
        self.kind.as_deref().unwrap_or(CLUSTER_RUNTIME)
    }

    /// Where an API server has the runtime, for a TrainJob in that namespace.
    pub fn api_path(&self, namespace: &str) -> String {
        let scope = if self.kind() == RUNTIME { format!("namespaces/{namespace}/") } else { String::new() };
        format!("/apis/{GROUP}/{VERSION}/{scope}{}s/{}", self.kind().to_lowercase(), self.name)
    }
}

impl Variable {
    pub fn new(name: &str, value: &str) -> Self {
        Self { name: name.to_owned(), value: Some(value.to_owned()), value_from: None }
    }
}

/// A mapping's `name`.
pub fn name_of(object: &Rest) -> &str {
    object.get("name").and_then(Value::as_str).unwrap_or_default()
}
