//! Off Kubernetes: what of a pod can still be honoured, what is only named, and what is refused.

use std::path::Path;

use runyard_core::job::Mount;
use runyard_core::{Invalid, Job};
use serde_json::Value;

use super::api::{JobSet, Rest, Variable, VolumeMount, name_of};
use super::command::INDEX_VARIABLE;
use super::resources::{CPU, MEMORY, is_gpu};
use super::step::{ANCESTOR_LABEL, Step};
use super::{NAME_LABEL, STEP_LABEL};

/// They say where and how a pod runs, and not what it computes.
const POD_FIELDS: [&str; 31] = [
    "activeDeadlineSeconds",
    "affinity",
    "automountServiceAccountToken",
    "dnsConfig",
    "dnsPolicy",
    "enableServiceLinks",
    "hostAliases",
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostUsers",
    "hostname",
    "imagePullSecrets",
    "nodeName",
    "nodeSelector",
    "os",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "readinessGates",
    "resources",
    "runtimeClassName",
    "schedulerName",
    "schedulingGates",
    "securityContext",
    "serviceAccount",
    "serviceAccountName",
    "shareProcessNamespace",
    "subdomain",
    "tolerations",
    "topologySpreadConstraints",
];
const CONTAINER_FIELDS: [&str; 13] = [
    "imagePullPolicy",
    "livenessProbe",
    "ports",
    "readinessProbe",
    "resizePolicy",
    "securityContext",
    "startupProbe",
    "stdin",
    "stdinOnce",
    "terminationMessagePath",
    "terminationMessagePolicy",
    "tty",
    "workingDir",
];
/// Without what these supply or run, the result would differ.
const NEEDED: [&str; 3] = ["resourceClaims", "lifecycle", "volumeDevices"];
/// The fields that are read, for a hint at a slip.
const READ: [&str; 11] = [
    "containers",
    "initContainers",
    "volumes",
    "name",
    "image",
    "command",
    "args",
    "env",
    "envFrom",
    "resources",
    "volumeMounts",
];
/// Every node has these already.
const SCRATCH: [&str; 2] = ["/dev/shm", "/tmp"];

/// One step, on a backend that has no pods.
pub struct StepAdapter<'a> {
    /// The TrainJob's.
    pub name: &'a str,
    pub namespace: &'a str,
    pub set: &'a JobSet,
    /// What the command line gives.
    pub flags: &'a Job,
    pub job: &'a mut Job,
    pub warnings: &'a mut Vec<String>,
}

impl StepAdapter<'_> {
    pub fn fit(&mut self, step: &mut Step) -> Result<(), Invalid> {
        let pod = step.pod();
        let others = pod
            .init_containers
            .iter()
            .map(name_of)
            .chain(pod.containers.iter().map(|container| &*container.name));
        if let Some(other) = others.into_iter().next() {
            return Err(Invalid::new(format!(
                "its pods also have the container {other}, which only Kubernetes can run"
            ))
            .help("use `-b kubernetes`, or do that work in the step's command"));
        }
        let mut unused = Vec::new();
        let pod_fields =
            pod.rest.iter().filter(|(key, _)| *key != "restartPolicy").map(|(key, _)| (key, &POD_FIELDS[..]));
        for (key, harmless) in pod_fields.chain(step.main.rest.keys().map(|key| (key, &CONTAINER_FIELDS[..])))
        {
            if NEEDED.contains(&key.as_str()) {
                return Err(Invalid::new(format!("only Kubernetes can honour its {key}"))
                    .help("use `-b kubernetes`, or remove that"));
            }
            if !harmless.contains(&key.as_str()) {
                return Err(Invalid::unknown("key", key, harmless.iter().copied().chain(READ)));
            }
            unused.push(key.clone());
        }
        for name in step.main.resources.names().filter(|name| ![CPU, MEMORY].contains(name) && !is_gpu(name))
        {
            if name.contains('/') && !name.contains("rdma") && !name.contains("efa") {
                return Err(Invalid::new(format!("only Kubernetes can supply its resource {name}"))
                    .help("use `-b kubernetes`, or remove that"));
            }
            unused.push(format!("the resource {name}"));
        }
        if step.main.resources.claims.is_some() {
            return Err(Invalid::new("only Kubernetes can supply its resources' claims")
                .help("use `-b kubernetes`, or remove them"));
        }
        let metadata = [&step.template.metadata, &step.template.spec.template.metadata];
        if metadata.iter().any(|theirs| theirs.labels.keys().any(|key| key != ANCESTOR_LABEL)) {
            unused.push("labels".to_owned());
        }
        if metadata.iter().any(|theirs| !theirs.annotations.is_empty()) {
            unused.push("annotations".to_owned());
        }
        let is_mounted =
            |volume: &&Rest| step.main.volume_mounts.iter().any(|mount| mount.name == name_of(volume));
        let unmounted = pod.volumes.iter().filter(|volume| !is_mounted(volume));
        unused.extend(unmounted.map(|volume| format!("the volume {}", name_of(volume))));
        if !unused.is_empty() {
            self.warnings.push(format!("{}: not used off Kubernetes: {}", step.name, unused.join(", ")));
        }

        step.main.volume_mounts.iter().try_for_each(|mount| self.mount(mount, step))?;
        self.whole_sources(&std::mem::take(&mut step.main.env_from))?;
        let name = step.name.clone();
        step.main.env.iter_mut().try_for_each(|variable| self.variable(variable, &name))
    }

    fn mount(&mut self, mount: &VolumeMount, step: &Step) -> Result<(), Invalid> {
        let (name, target) = (&mount.name, &mount.mount_path);
        if self.flags.mounts.iter().any(|flagged| Path::new(&flagged.target) == Path::new(target)) {
            return Ok(());
        }
        let volume = step.pod().volumes.iter().find(|volume| name_of(volume) == name);
        let mut templates = self.set.spec.volume_claim_policies.iter().flat_map(|policy| &policy.templates);
        if volume.is_none() && templates.all(|claim| claim.metadata.name.as_ref() != Some(name)) {
            return Err(Invalid::unknown("volume", name, step.pod().volumes.iter().map(name_of)));
        }
        if volume.is_some_and(|volume| volume.contains_key("emptyDir"))
            && SCRATCH.contains(&target.trim_end_matches('/'))
        {
            self.warnings
                .push(format!("{}: the node's own {target} stands in for the volume {name}", step.name));
            return Ok(());
        }
        let host_path = volume.and_then(|volume| volume.get("hostPath")?["path"].as_str());
        let Some(folder) = host_path.filter(|_| !mount.rest.contains_key("subPathExpr")) else {
            return Err(Invalid::new(format!("only Kubernetes can supply the volume {name} at {target}")).help(format!(
                "put a folder in its place with `--mount FOLDER:{target}`; with no image, that folder must be {target} itself"
            )));
        };
        let below = mount
            .rest
            .get("subPath")
            .and_then(Value::as_str)
            .map(|path| format!("/{path}"))
            .unwrap_or_default();
        let mode = if mount.rest.get("readOnly") == Some(&true.into()) { ":ro" } else { "" };
        let mount: Mount = format!("{folder}{below}:{target}{mode}").parse().map_err(Invalid::new)?;
        match self.job.mounts.iter_mut().find(|other| other.target == mount.target) {
            Some(other) if other.source != mount.source => {
                let message = format!(
                    "another step has {} at {target}, and off Kubernetes all have the same mounts",
                    other.source
                );
                return Err(Invalid::new(message).help("mount one of them at another path"));
            }
            Some(other) => other.read_only &= mount.read_only,
            None => self.job.mounts.push(mount),
        }
        Ok(())
    }

    /// The cluster alone knows which variables these hold.
    fn whole_sources(&mut self, sources: &[Value]) -> Result<(), Invalid> {
        for source in sources {
            let (kind, reference) = source
                .get("secretRef")
                .map_or(("ConfigMap", &source["configMapRef"]), |secret| ("Secret", secret));
            let problem = format!(
                "the variables of the {kind} {} are in the cluster",
                reference["name"].as_str().unwrap_or_default()
            );
            if self.flags.secrets.is_empty() && reference["optional"] != true {
                return Err(Invalid::new(problem).help("export them, and name each with --secret"));
            }
            self.warnings.push(format!("{problem}; only those named with --secret are passed on"));
        }
        Ok(())
    }

    fn variable(&mut self, variable: &mut Variable, step: &str) -> Result<(), Invalid> {
        let Some(source) = &variable.value_from else { return Ok(()) };
        let name = &variable.name;
        if let Some(value) = self.flags.env.get(name) {
            *variable = Variable::new(name, &value.replace('$', "$$"));
            return Ok(());
        }
        let field = source["fieldRef"]["fieldPath"].as_str().unwrap_or_default();
        let label = field.strip_prefix("metadata.labels['").or(field.strip_prefix("metadata.annotations['"));
        let value = match label.and_then(|label| label.strip_suffix("']")).unwrap_or(field) {
            "metadata.namespace" => self.namespace,
            NAME_LABEL => self.name,
            STEP_LABEL => step,
            "batch.kubernetes.io/job-completion-index" => &format!("$({INDEX_VARIABLE})"),
            _ if self.flags.secrets.contains(name) => return Ok(()),
            _ if source["secretKeyRef"]["optional"] == true
                || source["configMapKeyRef"]["optional"] == true =>
            {
                self.warnings.push(format!("{step}: {name} is not set, since its value is in the cluster"));
                return Ok(());
            }
            _ => {
                let flag = if source.get("secretKeyRef").is_some() {
                    format!("export it, and add `--secret {name}`")
                } else {
                    format!("add `-e {name}=VALUE`")
                };
                return Err(
                    Invalid::new(format!("only Kubernetes can supply the value of {name}")).help(flag)
                );
            }
        };
        *variable = Variable::new(name, value);
        Ok(())
    }
}
