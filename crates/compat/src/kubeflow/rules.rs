//! What Trainer's CRDs and webhooks, and JobSet's, refuse. An error's field starts at its object's root.

use runyard_core::job::{Nodes, Procs};
use runyard_core::{At, Invalid};
use serde_json::Value;

use super::api::{Container, JobTemplate, ReplicatedJob, Runtime, TrainJob, Variable, name_of};
use super::step::{ANCESTOR_LABEL, DATASET, MODEL, NODE, TRAINER};
use super::{CLUSTER_RUNTIME, DEFAULT_MANAGER, GROUP, RUNTIME, resources};

const MANAGERS: [&str; 2] = [DEFAULT_MANAGER, "kueue.x-k8s.io/multikueue"];
pub const TORCH_VARIABLES: [&str; 5] =
    ["PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"];
pub const JAX_VARIABLES: [&str; 3] = ["JAX_NUM_PROCESSES", "JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS"];
pub const XGBOOST_VARIABLES: [&str; 4] =
    ["DMLC_TRACKER_URI", "DMLC_TRACKER_PORT", "DMLC_TASK_ID", "DMLC_NUM_WORKER"];
const PATCHABLE_IN_POD: [&str; 7] = [
    "affinity",
    "imagePullSecrets",
    "nodeSelector",
    "schedulingGates",
    "securityContext",
    "serviceAccountName",
    "tolerations",
];
const SHARED_VOLUME: &str = "initializer";

type Checked = Result<(), Invalid>;

/// Places an error below keys that are joined by dots.
pub fn under(path: &str) -> impl Fn(Invalid) -> Invalid {
    move |invalid| path.rsplit('.').fold(invalid, Invalid::at)
}

fn refuse(path: &str, message: impl Into<String>, help: impl Into<String>) -> Checked {
    Err(under(path)(Invalid::new(message).help(help)))
}

fn one_of(path: &str, what: &str, value: &str, known: &[&str]) -> Checked {
    if known.contains(&value) {
        Ok(())
    } else {
        Err(under(path)(Invalid::unknown(what, value, known.iter().copied())))
    }
}

fn each<T>(path: &str, items: &[T], check: impl Fn(usize, &T) -> Checked) -> Checked {
    let checked = |(number, item)| check(number, item).map_err(under(&format!("{path}.{number}")));
    items.iter().enumerate().try_for_each(checked)
}

/// For lists whose items are known by a key.
fn distinct<T>(path: &str, items: &[T], key: impl Fn(&T) -> &str) -> Checked {
    let mut seen = std::collections::HashSet::new();
    match items.iter().map(key).enumerate().find(|(_, key)| key.is_empty() || !seen.insert(*key)) {
        Some((number, "")) => refuse(&format!("{path}.{number}"), "this has no name", "give it one"),
        Some((number, key)) => {
            refuse(&format!("{path}.{number}"), format!("`{key}` is given twice"), "remove one")
        }
        None => Ok(()),
    }
}

fn dns_label(path: &str, name: &str) -> Checked {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(is_allowed)
    {
        return Ok(());
    }
    refuse(
        path,
        format!("`{name}` cannot be its name"),
        "use up to 63 lower-case letters, digits and `-`, starting with a letter",
    )
}

pub fn nodes(count: u32) -> Result<Nodes, Invalid> {
    count.to_string().parse().map_err(Invalid::new)
}

/// Earlier releases also took `auto`, `cpu` and `gpu`.
pub fn procs(value: &Value) -> Result<Procs, Invalid> {
    value.as_str().map_or_else(|| value.to_string(), String::from).parse().map_err(Invalid::new)
}

fn check_nodes(path: &str, count: Option<u32>) -> Checked {
    count.map(nodes).transpose().map(drop).map_err(under(path))
}

fn check_procs(path: &str, value: &Option<Value>) -> Checked {
    value.as_ref().map(procs).transpose().map(drop).map_err(under(path))
}

pub fn train_job(name: &str, TrainJob { spec, .. }: &TrainJob) -> Checked {
    dns_label("metadata.name", name)?;
    let wanted = &spec.runtime_ref;
    if wanted.name.is_empty() || !wanted.name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c)) {
        return refuse(
            "spec.runtimeRef",
            "this names no runtime",
            "write it like `runtimeRef: {name: torch-distributed}`",
        );
    }
    one_of("spec.runtimeRef.kind", "kind", wanted.kind(), &[CLUSTER_RUNTIME, RUNTIME])?;
    one_of("spec.runtimeRef.apiGroup", "API group", wanted.api_group.as_deref().unwrap_or(GROUP), &[GROUP])?;
    one_of("spec.managedBy", "manager", spec.managed_by.as_deref().unwrap_or(DEFAULT_MANAGER), &MANAGERS)?;
    if spec.active_deadline_seconds == Some(0) {
        return refuse(
            "spec.activeDeadlineSeconds",
            "the deadline is zero",
            "leave it out to run without one",
        );
    }
    let trainer = &spec.trainer;
    check_nodes("spec.trainer.numNodes", trainer.num_nodes)?;
    check_procs("spec.trainer.numProcPerNode", &trainer.num_proc_per_node)?;
    trainer
        .resources_per_node
        .iter()
        .try_for_each(resources::check)
        .map_err(under("spec.trainer.resourcesPerNode"))?;
    distinct("spec.trainer.env", &trainer.env, |variable| &variable.name)?;
    variables("spec.trainer.env", &trainer.env)?;
    for (key, initializer) in [("dataset", &spec.initializer.dataset), ("model", &spec.initializer.model)] {
        let Some(initializer) = initializer else { continue };
        variables(&format!("spec.initializer.{key}.env"), &initializer.env)?;
        if let Some(uri) = initializer.storage_uri.as_deref().filter(|uri| !uri.is_empty() && !is_uri(uri)) {
            let path = format!("spec.initializer.{key}.storageUri");
            return refuse(
                &path,
                format!("`{uri}` has no scheme"),
                "write it like hf://OWNER/NAME or s3://BUCKET/PATH",
            );
        }
    }
    distinct("spec.runtimePatches", &spec.runtime_patches, |patch| &patch.manager)
}

fn is_uri(text: &str) -> bool {
    text.split_once("://").is_some_and(|(scheme, rest)| {
        scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+.-".contains(c))
            && !rest.is_empty()
    })
}

fn variables(path: &str, env: &[Variable]) -> Checked {
    each(path, env, |_, variable| match (&variable.value, &variable.value_from) {
        _ if variable.name.is_empty() => refuse("name", "this variable has no name", "give it one"),
        (Some(value), Some(_)) if !value.is_empty() => {
            refuse("valueFrom", "it also has a `value`", "remove one")
        }
        _ => Ok(()),
    })
}

pub fn runtime(Runtime { spec, .. }: &Runtime) -> Checked {
    let (policy, set) = (&spec.ml_policy, &spec.template.spec);
    let given = [
        policy.torch.is_some(),
        policy.mpi.is_some(),
        policy.jax.is_some(),
        policy.xgboost.is_some(),
        policy.flux.is_some(),
    ];
    if given.into_iter().filter(|given| *given).count() > 1 {
        return refuse(
            "spec.mlPolicy",
            "it has several frameworks",
            "keep one of torch, mpi, jax, xgboost and flux",
        );
    }
    check_nodes("spec.mlPolicy.numNodes", policy.num_nodes)?;
    if let Some(torch) = &policy.torch {
        check_procs("spec.mlPolicy.torch.numProcPerNode", &torch.num_proc_per_node)?;
    }
    if let Some(mpi) = &policy.mpi {
        check_procs("spec.mlPolicy.mpi.numProcPerNode", &mpi.num_proc_per_node)?;
        let implementation = mpi.mpi_implementation.as_deref().filter(|name| !name.is_empty());
        one_of(
            "spec.mlPolicy.mpi.mpiImplementation",
            "implementation",
            implementation.unwrap_or("OpenMPI"),
            &["OpenMPI"],
        )?;
    }
    if spec.pod_group_policy.coscheduling.is_some() && spec.pod_group_policy.volcano.is_some() {
        return refuse("spec.podGroupPolicy", "it has two schedulers", "keep coscheduling or volcano");
    }

    let (path, jobs) = ("spec.template.spec.replicatedJobs", &set.replicated_jobs);
    if jobs.is_empty() {
        return refuse(path, "there is nothing to run", "add a replicated job, with a container named node");
    }
    distinct(path, jobs, |job| &job.name)?;
    each(path, jobs, |number, job| replicated_job(job, &jobs[..number]))?;
    let order = &set.startup_policy.startup_policy_order;
    one_of("spec.template.spec.startupPolicy", "order", order, &["AnyOrder", "InOrder", ""])?;
    if order == "InOrder" && jobs.iter().any(|job| !job.depends_on.is_empty()) {
        return refuse(
            "spec.template.spec.startupPolicy",
            "InOrder cannot be combined with dependsOn",
            "remove one",
        );
    }
    if let Some(success) = &set.success_policy {
        one_of("spec.template.spec.successPolicy.operator", "operator", &success.operator, &["All", "Any"])?;
        let names: Vec<&str> = jobs.iter().map(|job| job.name.as_str()).collect();
        let path = "spec.template.spec.successPolicy.targetReplicatedJobs";
        success
            .target_replicated_jobs
            .iter()
            .try_for_each(|target| one_of(path, "replicated job", target, &names))?;
    }
    each("spec.template.spec.volumeClaimPolicies", &set.volume_claim_policies, |_, policy| {
        one_of(
            "retentionPolicy",
            "policy",
            &policy.retention_policy.when_deleted,
            &["Delete", "Retain", ""],
        )?;
        distinct("templates", &policy.templates, |claim| claim.metadata.name.as_deref().unwrap_or_default())
    })
}

fn replicated_job(job: &ReplicatedJob, earlier: &[ReplicatedJob]) -> Checked {
    dns_label("name", &job.name)?;
    if job.replicas.is_some_and(|replicas| replicas != 1) {
        return refuse(
            "replicas",
            "a replicated job must have 1 replica",
            "give the number of pods in numNodes, or in the Job's parallelism",
        );
    }
    each("dependsOn", &job.depends_on, |_, dependency| {
        one_of("status", "status", &dependency.status, &["Complete", "Ready"])?;
        if earlier.iter().all(|job| job.name != dependency.name) {
            let message = format!("no replicated job before this one is called `{}`", dependency.name);
            return refuse("name", message, "list a job before those that depend on it");
        }
        Ok(())
    })?;
    check_nodes("template.spec.parallelism", job.template.spec.parallelism)?;
    let (path, containers) =
        ("template.spec.template.spec.containers", &job.template.spec.template.spec.containers);
    distinct(path, containers, |container| &container.name)?;
    each(path, containers, |_, container| {
        variables("env", &container.env)?;
        resources::check(&container.resources).map_err(under("resources"))
    })?;
    let ancestor = ancestor_of(job);
    if ancestor == Some(TRAINER) && earlier.iter().any(is_trainer) {
        return refuse(
            "template.metadata.labels",
            "an earlier job is the trainer already",
            "label only one as the trainer",
        );
    }
    match ancestor.and_then(container_of) {
        Some(name) if containers.iter().all(|container| container.name != name) => {
            refuse(path, format!("this step needs a container named {name}"), "rename its container")
        }
        _ if containers.is_empty() => refuse(path, "there is no container", "add one"),
        _ => Ok(()),
    }
}

pub fn ancestor_of(job: &ReplicatedJob) -> Option<&str> {
    job.template.metadata.labels.get(ANCESTOR_LABEL).map(String::as_str)
}

fn is_trainer(job: &ReplicatedJob) -> bool {
    ancestor_of(job) == Some(TRAINER)
}

/// The container to which a TrainJob's settings for that step go.
pub fn container_of(ancestor: &str) -> Option<&'static str> {
    match ancestor {
        TRAINER => Some(NODE),
        DATASET => Some(DATASET),
        MODEL => Some(MODEL),
        _ => None,
    }
}

/// What a TrainJob may ask of this runtime. Errors are about the TrainJob.
pub fn pair(TrainJob { spec, .. }: &TrainJob, runtime: &Runtime) -> Checked {
    let (policy, jobs) = (&runtime.spec.ml_policy, &runtime.spec.template.spec.replicated_jobs);
    let reserved: &[&str] = match (&policy.torch, &policy.xgboost) {
        (Some(_), _) => &TORCH_VARIABLES,
        (_, Some(_)) => &XGBOOST_VARIABLES,
        _ => &[],
    };
    each("spec.trainer.env", &spec.trainer.env, |_, Variable { name, .. }| {
        match reserved.contains(&name.as_str()) {
            true => refuse(
                "name",
                format!("the runtime sets {name}"),
                "remove it; numNodes and numProcPerNode set the shape",
            ),
            false => Ok(()),
        }
    })?;
    if !jobs.iter().any(is_trainer) {
        let help = format!(
            "give the template of one of its replicated jobs the label `{ANCESTOR_LABEL}: {TRAINER}`"
        );
        return refuse("spec.runtimeRef", "the runtime has no trainer step", help);
    }
    let named = |name: &str| jobs.iter().find(|job| job.name == name);
    if policy.mpi.as_ref().is_some_and(|mpi| mpi.run_launcher_as_node)
        && spec.trainer.num_nodes.is_some_and(|nodes| nodes > 1)
        && named("launcher").and(named(NODE)).is_none()
    {
        let message = "with runLauncherAsNode, several nodes need the replicated jobs launcher and node";
        return refuse("spec.trainer.numNodes", message, "add them to the runtime, or use one node");
    }

    for (key, step, initializer) in
        [("dataset", DATASET, &spec.initializer.dataset), ("model", MODEL, &spec.initializer.model)]
    {
        if initializer.is_none() {
            continue;
        }
        let path = format!("spec.initializer.{key}");
        let Some(job) = named(step).filter(|job| ancestor_of(job) == Some(step)) else {
            let help = format!(
                "use a runtime with a replicated job of that name, labelled `{ANCESTOR_LABEL}: {step}`"
            );
            return refuse(&path, format!("the runtime has no {step}"), help);
        };
        let templates = spec.patches_of(step).chain([&job.template]);
        let containers = templates.flat_map(|template| &template.spec.template.spec.containers);
        let mut mounts = containers
            .filter(|container| container.name == step)
            .flat_map(|container| &container.volume_mounts);
        if mounts.all(|mount| mount.name != SHARED_VOLUME) {
            let message = format!(
                "the runtime's {step} mounts no volume named {SHARED_VOLUME}, so what it fetches would be lost"
            );
            return refuse(
                &path,
                message,
                "mount a claim of that name in it and in the trainer, as from volumeClaimPolicies",
            );
        }
    }

    each("spec.runtimePatches", &spec.runtime_patches, |_, patch| {
        each("trainingRuntimeSpec.template.spec.replicatedJobs", patch.jobs(), |_, patch| {
            let unknown =
                || Invalid::unknown("replicated job", &patch.name, jobs.iter().map(|job| &*job.name));
            job_patch(&patch.template, &named(&patch.name).ok_or_else(unknown).at("name")?.template)
        })
    })
}

fn job_patch(patch: &JobTemplate, job: &JobTemplate) -> Checked {
    let fixed =
        |path: &str| refuse(path, "a patch cannot set this", "set it in the runtime, or under `trainer`");
    let (pod, theirs) = (&patch.spec.template.spec, &job.spec.template.spec);
    let counts = [("parallelism", patch.spec.parallelism), ("backoffLimit", patch.spec.backoff_limit)];
    let counts = counts.into_iter().filter_map(|(key, count)| count.and(Some(key)));
    if let Some(key) = counts.chain(patch.spec.rest.keys().map(String::as_str)).next() {
        return fixed(&format!("template.spec.{key}"));
    }
    let path = "template.spec.template.spec";
    pod.rest
        .keys()
        .try_for_each(|key| one_of(&format!("{path}.{key}"), "key for a patch", key, &PATCHABLE_IN_POD))?;
    let names: Vec<&str> = theirs.init_containers.iter().map(name_of).collect();
    each(&format!("{path}.initContainers"), &pod.init_containers, |_, container| {
        one_of("name", "init container", name_of(container), &names)
    })?;
    let names: Vec<&str> = theirs.containers.iter().map(|container| &*container.name).collect();
    each(&format!("{path}.containers"), &pod.containers, |_, container| {
        let Container { name, image, command, args, env, env_from, resources, rest, .. } = container;
        one_of("name", "container", name, &names)?;
        if !env.is_empty() && [NODE, DATASET, MODEL].contains(&name.as_str()) {
            return refuse(
                "env",
                format!("a patch cannot set the variables of {name}"),
                "set them under `trainer` or `initializer`",
            );
        }
        let given = [
            ("image", image.is_some()),
            ("command", !command.is_empty()),
            ("args", !args.is_empty()),
            ("envFrom", !env_from.is_empty()),
            ("resources", !resources.requests.is_empty() || !resources.limits.is_empty()),
        ];
        let given = given.into_iter().filter(|(_, is_given)| *is_given).map(|(key, _)| key);
        given
            .chain(rest.keys().map(String::as_str))
            .find(|key| *key != "securityContext")
            .map_or(Ok(()), fixed)
    })
}
