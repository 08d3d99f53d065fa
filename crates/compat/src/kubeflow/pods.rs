//! On Kubernetes: all that a role cannot say about its pods, as the backend's options.

use runyard_core::Invalid;
use runyard_core::job::Options;
use serde_json::{Value, json};

use super::api::{Claim, Container, JobSet, Metadata, PodGroupPolicy, Rest, VolumeMount, name_of};
use super::resources::{CPU, MEMORY, is_gpu};
use super::step::{Step, TRAINER, merge_metadata};
use super::{NAME_LABEL, STEP_LABEL};

/// What the backend calls the agent's container in a patch.
const MAIN: &str = "main";
/// How a variable refers to one of the labels or annotations that JobSet gives a pod.
const JOBSET_FIELD: &str = "['jobset.sigs.k8s.io/";
const VOLCANO_QUEUE: &str = "scheduling.volcano.sh/queue-name";
/// Options that a flag may give, and what they then replace in a pod.
const FLAGS: [(&str, &str); 7] = [
    ("service_account", "/spec/serviceAccountName"),
    ("priority_class", "/spec/priorityClassName"),
    ("node_selector", "/spec/nodeSelector"),
    ("pull_policy", "/spec/containers/0/imagePullPolicy"),
    ("user", "/spec/securityContext/runAsUser"),
    ("user", "/spec/securityContext/runAsGroup"),
    ("user", "/spec/containers/0/securityContext/runAsUser"),
];

/// What the steps' pods have in common.
pub struct Pods<'a> {
    /// The TrainJob's.
    pub name: &'a str,
    pub set: &'a JobSet,
    pub steps: &'a [Step],
    pub flags: &'a Options,
}

impl Pods<'_> {
    pub fn options(&self, group: &PodGroupPolicy) -> Options {
        // Trainer leaves the user to the image.
        let mut options = Options::from([("user".to_owned(), "image".into())]);
        options.extend(self.gpu_resource().map(|name| ("gpu_resource".to_owned(), name.into())));
        let keep = self.set.spec.ttl_seconds_after_finished;
        // With less, the logs could be gone before anyone had seen the end.
        options.extend(keep.map(|seconds| ("keep".to_owned(), format!("{}s", seconds.max(60)).into())));
        options.extend(self.pod_group(group).map(|group| ("pod_group".to_owned(), group)));
        let retained = self.retained_claims();
        let claims: Vec<Value> = self.claims(|_| true).map(|claim| {
            let Metadata { labels, annotations, .. } = &claim.metadata;
            // JobSet deletes the others with their TrainJob, so an initializer counts on an empty one.
            let (name, reuse) = (self.claim_name(claim), retained.contains(&self.claim_name(claim)));
            json!({"metadata": {"name": name, "labels": labels, "annotations": annotations}, "spec": claim.spec, "reuse": reuse})
        }).collect();
        options.extend((!claims.is_empty()).then(|| ("new_claims".to_owned(), claims.into())));
        options
    }

    /// The trainer's name for a GPU comes first.
    fn gpu_resource(&self) -> Option<&str> {
        self.steps.iter().find_map(|step| {
            step.gpu_resource.as_deref().or(step.main.resources.names().find(|name| is_gpu(name)))
        })
    }

    fn pod_group(&self, policy: &PodGroupPolicy) -> Option<Value> {
        if let Some(coscheduling) = &policy.coscheduling {
            return Some(
                json!({"coscheduling": {"scheduleTimeoutSeconds": coscheduling.schedule_timeout_seconds.unwrap_or(60)}}),
            );
        }
        let queue = self.set.metadata.annotations.get(VOLCANO_QUEUE);
        Some(
            json!({"volcano": {"queue": queue, "networkTopology": policy.volcano.as_ref()?.network_topology}}),
        )
    }

    fn claims(&self, is_retained: impl Fn(bool) -> bool) -> impl Iterator<Item = &Claim> {
        let policies = self.set.spec.volume_claim_policies.iter();
        policies
            .filter(move |policy| is_retained(policy.retention_policy.when_deleted == "Retain"))
            .flat_map(|policy| &policy.templates)
    }

    /// The claims that are to outlive the TrainJob.
    pub fn retained_claims(&self) -> Vec<String> {
        self.claims(|is_retained| is_retained).map(|claim| self.claim_name(claim)).collect()
    }

    /// As JobSet names it.
    fn claim_name(&self, claim: &Claim) -> String {
        format!("{}-{}", claim.metadata.name.as_deref().unwrap_or_default(), self.name)
    }

    /// One role's entry in the `roles` option.
    pub fn role(&self, step: &Step, warnings: &mut Vec<String>) -> Result<Value, Invalid> {
        let (pod, mut main) = (step.pod(), step.main.clone());
        let mut spec = pod.rest.clone();
        if spec.remove("automountServiceAccountToken") == Some(false.into()) {
            return Err(Invalid::new("its pods are to have no service account token, and their agents need one to reach the run's state")
                .help("remove automountServiceAccountToken, and name a service account that has no other rights"));
        }
        let waits = !step.role.after.is_empty();
        if let Some(first) =
            pod.init_containers.iter().find(|container| waits && !container.contains_key("restartPolicy"))
        {
            return Err(Invalid::new(format!(
                "all pods start together, so the init container {} would run before {} has",
                name_of(first),
                step.role.after[0]
            ))
            .help("do its work in the step's command, or in a replicated job of its own"));
        }
        // The agent restarts workers, and a pod that fails is replaced.
        spec.remove("restartPolicy");
        let mut unused: Vec<&str> =
            ["hostname", "subdomain"].into_iter().filter(|key| spec.remove(*key).is_some()).collect();
        unused
            .extend(["stdin", "stdinOnce", "tty"].into_iter().filter(|key| main.rest.remove(*key).is_some()));
        // They would end a container whose command has not had its turn.
        unused.extend(
            ["livenessProbe", "startupProbe"]
                .into_iter()
                .filter(|key| waits && main.rest.remove(*key).is_some()),
        );
        if !unused.is_empty() {
            warnings.push(format!("{}: runyard's pods do not use {}", step.name, unused.join(", ")));
        }

        let containers = [agents_container(&main, self.gpu_resource())]
            .into_iter()
            .chain(pod.containers.iter().map(container));
        spec.insert("containers".to_owned(), containers.collect());
        spec.extend(
            (!pod.init_containers.is_empty())
                .then(|| ("initContainers".to_owned(), json!(pod.init_containers))),
        );
        spec.insert("volumes".to_owned(), self.volumes(step)?.into());
        let labels = json!({
            NAME_LABEL: self.name,
            STEP_LABEL: step.name,
            "jobset.sigs.k8s.io/job-index": "0",
            "jobset.sigs.k8s.io/group-name": step.group.as_deref().unwrap_or("default"),
        });
        let with_labels = |Metadata { labels: theirs, annotations, .. }: &Metadata| {
            let mut labels = labels.clone();
            theirs.iter().for_each(|(key, value)| labels[key] = value.as_str().into());
            json!({"labels": labels, "annotations": annotations})
        };
        let mut patch = json!({"metadata": with_labels(&step.template.spec.template.metadata), "spec": spec});
        ensure_fields_exist(step, &patch["metadata"])?;
        self.follow_trainer(step, &mut patch);
        let is_flagged =
            |option: &str| self.flags.keys().any(|flag| flag.to_lowercase().replace('-', "_") == option);
        for (parent, key) in FLAGS
            .iter()
            .filter(|(option, _)| is_flagged(option))
            .filter_map(|(_, path)| path.rsplit_once('/'))
        {
            patch.pointer_mut(parent).and_then(Value::as_object_mut).map(|keys| keys.remove(key));
        }
        let mut job = self.set.metadata.clone();
        merge_metadata(&mut job, &step.template.metadata);
        Ok(json!({"container": main.name, "pod_patch": patch, "job_metadata": with_labels(&job)}))
    }

    /// The pod's own, and those of the claim templates that it mounts.
    fn volumes(&self, step: &Step) -> Result<Vec<Value>, Invalid> {
        let pod = step.pod();
        let mut volumes = pod.volumes.clone();
        let mounts = pod.containers.iter().chain([&step.main]).flat_map(|container| &container.volume_mounts);
        let first_mounts = pod
            .init_containers
            .iter()
            .filter_map(|container| container.get("volumeMounts")?.as_array())
            .flatten();
        for name in mounts
            .map(|mount| mount.name.as_str())
            .chain(first_mounts.filter_map(|mount| mount["name"].as_str()))
        {
            if volumes.iter().any(|volume| name_of(volume) == name) {
                continue;
            }
            let Some(claim) = self.template_named(name) else {
                let known = pod
                    .volumes
                    .iter()
                    .map(name_of)
                    .chain(self.claims(|_| true).filter_map(|claim| claim.metadata.name.as_deref()));
                return Err(Invalid::unknown("volume", name, known));
            };
            let source = json!({"claimName": self.claim_name(claim)});
            volumes.push(Rest::from_iter([
                ("name".to_owned(), name.into()),
                ("persistentVolumeClaim".to_owned(), source),
            ]));
        }
        Ok(volumes.into_iter().map(Value::Object).collect())
    }

    fn template_named(&self, name: &str) -> Option<&Claim> {
        self.claims(|_| true).find(|claim| claim.metadata.name.as_deref() == Some(name))
    }

    /// A run holds all its pods at once, and only one machine can mount a ReadWriteOnce claim. The trainer chooses it.
    fn follow_trainer(&self, step: &Step, patch: &mut Value) {
        let Some(trainer) = self.steps.iter().find(|other| other.is(TRAINER) && other.name != step.name)
        else {
            return;
        };
        let is_exclusive = |claim: &Claim| claim.spec["accessModes"] == json!(["ReadWriteOnce"]);
        let is_shared = |mount: &VolumeMount| {
            self.template_named(&mount.name).is_some_and(is_exclusive)
                && trainer.main.volume_mounts.iter().any(|theirs| theirs.name == mount.name)
        };
        if step.main.volume_mounts.iter().any(is_shared) && patch["spec"].get("affinity").is_none() {
            let term = json!({
                "labelSelector": {"matchLabels": {NAME_LABEL: self.name, STEP_LABEL: trainer.name}},
                "topologyKey": "kubernetes.io/hostname",
            });
            patch["spec"]["affinity"] =
                json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
            if let (None, Some(theirs)) =
                (patch["spec"].get("tolerations"), trainer.pod().rest.get("tolerations"))
            {
                patch["spec"]["tolerations"] = theirs.clone();
            }
        }
    }
}

/// The kubelet would give a variable that names a missing label an empty value.
fn ensure_fields_exist(step: &Step, metadata: &Value) -> Result<(), Invalid> {
    for variable in step.pod().containers.iter().chain([&step.main]).flat_map(|container| &container.env) {
        let path = variable.value_from.as_ref().and_then(|source| source["fieldRef"]["fieldPath"].as_str());
        let Some(path) = path.filter(|path| path.contains(JOBSET_FIELD)) else { continue };
        let (part, key) =
            path.trim_start_matches("metadata.").trim_end_matches("']").split_once("['").unwrap_or_default();
        if metadata[part][key].is_null() {
            return Err(Invalid::new(format!(
                "{} is to have {key} from its pod's {part}, which only JobSet sets",
                variable.name
            ))
            .help("give it a value, or use the variables that the runtime sets, such as PET_MASTER_ADDR"));
        }
    }
    Ok(())
}

fn container(container: &Container) -> Value {
    let mount = |mount: &VolumeMount| {
        let mut keys = Value::Object(mount.rest.clone());
        (keys["name"], keys["mountPath"]) = (json!(mount.name), json!(mount.mount_path));
        keys
    };
    let own = json!({
        "name": container.name,
        "image": container.image,
        "command": container.command,
        "args": container.args,
        "env": container.env,
        "envFrom": container.env_from,
        "resources": container.resources,
        "volumeMounts": Vec::from_iter(container.volume_mounts.iter().map(mount)),
    });
    let is_given = |(_, value): &(&String, &Value)| !value.is_null() && **value != json!([]);
    own.as_object()
        .into_iter()
        .flatten()
        .filter(is_given)
        .chain(&container.rest)
        .map(|(key, value)| (key, value.clone()))
        .collect()
}

/// The role has the image, the command and the variables whose values are written out.
fn agents_container(main: &Container, gpu: Option<&str>) -> Value {
    let env = main.env.iter().filter(|variable| variable.value_from.is_some()).cloned().collect();
    let mut patched = Container {
        name: MAIN.to_owned(),
        image: None,
        command: Vec::new(),
        args: Vec::new(),
        env,
        ..main.clone()
    };
    // The backend makes a role's amount both the request and the limit. Null takes back the one that was not asked for.
    let gpu = gpu.filter(|_| main.resources.names().any(is_gpu));
    for name in main.resources.names().filter(|name| [CPU, MEMORY].contains(name)).chain(gpu) {
        patched.resources.requests.entry(name).or_insert(Value::Null);
        patched.resources.limits.entry(name).or_insert(Value::Null);
    }
    if let Some(Value::Object(context)) = patched.rest.get_mut("securityContext")
        && (context.get("privileged") == Some(&true.into())
            || context.get("capabilities").is_some_and(|set| set.get("add").is_some()))
    {
        // The backend forbids it, which Kubernetes refuses beside these.
        context.entry("allowPrivilegeEscalation").or_insert(Value::Null);
    }
    container(&patched)
}
