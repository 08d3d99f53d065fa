//! The pods that runyard asks for. Nothing here does I/O.

use std::path::Path;

use runyard_backend::Request;
use runyard_backend::options::RemoteOptions;
use runyard_backend::request::shell_line;
use runyard_core::job::Resources;
use runyard_core::plan::RolePlan;
use runyard_core::{Invalid, Plan};
use serde_json::{Map, Value, json};

use super::bundle::{self, Bundle};
use super::settings;
use crate::api::names::{self, BIN_DIR, CLAIM_DIR, CONTAINER, HOME_DIR, INPUT_DIR, ROOT_DIR};
use crate::files::{self, Keeping};
use crate::options::{KubernetesOptions, PullPolicy, refuse};

pub const ARCHITECTURE: &str = "kubernetes.io/arch";
/// What an agent needs, after its workers' grace, to write the end of the run.
const AGENT_GRACE_SECONDS: u64 = 15;
/// And what a sidecar may need to hand its files over. The pod goes as soon as it has.
const HANDOVER_SECONDS: u64 = 300;
const LOST_MACHINE_SECONDS: u64 = 30;
/// Ends a helper pod whose client was killed.
const HELPER_SECONDS: u64 = 6 * 3_600;
/// The kinds of volume that `fsGroup` applies to, and whose files may be others' too.
const SHARED_SOURCES: [&str; 5] = ["persistentVolumeClaim", "csi", "iscsi", "fc", "flexVolume"];
const OUTPUT_VOLUME: &str = "runyard-output";
const PATCH_EXAMPLE: &str = "{spec: {schedulerName: volcano}}";

pub fn secret_key(number: usize) -> String {
    format!("variable-{number}")
}

/// The template of one role's pods.
pub fn node(
    request: &Request<'_>,
    role: &RolePlan,
    first_node: u32,
    bundles: &[Bundle],
) -> Result<Value, Invalid> {
    let (plan, options) = (request.plan, KubernetesOptions::of(&request.plan.options));
    let name = names::launch(&plan.run_id, request.launch.number);
    let mut pod = base(plan, role.image.as_deref().unwrap_or_default())?;

    let own_mounts = json!([
        {"name": "runyard", "mountPath": ROOT_DIR},
        {"name": "runyard-bin", "mountPath": BIN_DIR},
        {"name": "runyard-input", "mountPath": INPUT_DIR, "readOnly": true},
    ]);
    let join = join_script(request);
    let agent = agent_command(request, first_node);
    let command = match &options.helper_image {
        Some(image) => {
            let mut unpack = base(plan, image)?["spec"]["containers"][0].take();
            merge(&mut unpack, &json!({"name": "unpack", "command": literal(["sh", "-ec", &join])}));
            // A pod is only `Guaranteed` if its init containers are, and a quota may demand it.
            (unpack["resources"], unpack["volumeMounts"]) = (resources(plan, role), own_mounts.clone());
            pod["spec"]["initContainers"] = json!([unpack]);
            literal(agent)
        }
        // An init container would add a second or so to every start.
        None => after_joining(request, agent),
    };
    let has_sidecar = Keeping::of(plan) == Keeping::AtHome;
    let after_grace = AGENT_GRACE_SECONDS + if has_sidecar { HANDOVER_SECONDS } else { 0 };
    let own = json!({
        "metadata": {"labels": {names::TAG: request.launch.tag, names::FIRST_NODE: first_node.to_string()}},
        "spec": {
            "subdomain": name,
            "automountServiceAccountToken": true,
            "terminationGracePeriodSeconds": plan.grace.0.as_secs().saturating_add(after_grace),
            "nodeSelector": {ARCHITECTURE: architecture(request)?},
            "volumes": [
                {"name": "runyard", "emptyDir": {}},
                {"name": "runyard-bin", "emptyDir": {}},
                {"name": "runyard-input", "projected": {"sources": inputs(request, bundles)}},
            ],
            "containers": [{
                "name": CONTAINER,
                "command": command,
                "env": variables(plan, &name)?,
                "resources": resources(plan, role),
                "volumeMounts": own_mounts,
                "stdin": request.stdin.then_some(true),
                "stdinOnce": request.stdin.then_some(true),
            }],
        },
    });
    merge(&mut pod, &own);
    let mut volumes = settings::volumes(plan)?;
    if volumes.iter().all(|volume| volume.mount["mountPath"] != "/dev/shm") {
        volumes.push(settings::Volume {
            source: json!({"name": "runyard-shm", "emptyDir": {"medium": "Memory"}}),
            mount: json!({"name": "runyard-shm", "mountPath": "/dev/shm"}),
        });
    }
    volumes.into_iter().for_each(|volume| add_volume(&mut pod, volume));
    let settings = settings::role(plan, &role.name)?;
    let patches = settings::mappings(&options.pod_patch, "pod_patch", PATCH_EXAMPLE)?
        .into_iter()
        .chain([settings.pod_patch.clone()]);
    let chooses_group =
        patches.map(Value::Object).any(|patch| patch.pointer("/spec/securityContext/fsGroup").is_some());
    apply_patch(&mut pod, settings.pod_patch, "roles")?;
    if plan.may_lose_a_node() || plan.recovery.keep_state {
        pod["spec"]["tolerations"] = short_tolerations(&pod);
    }
    patch(&mut pod, plan)?;
    join_claims(&mut pod);
    protect_read_only(&mut pod);
    if !chooses_group && writes_to_other_volumes(&pod) {
        merge(
            &mut pod,
            &json!({"spec": {"securityContext": {"fsGroup": null, "fsGroupChangePolicy": null}}}),
        );
    }
    if let Some(name) = settings.container {
        pod["metadata"]["annotations"][names::RENAMED] = name.as_str().into();
        pod["spec"]["containers"][0]["name"] = name.into();
    }
    if has_sidecar {
        files::pods::add_sidecar(&mut pod, request, first_node);
    }
    Ok(pod)
}

/// The keys of the run's Secret that are files in its pods.
pub fn secret_files(request: &Request<'_>) -> impl Iterator<Item = &'static str> + use<> {
    let has_webhook = request.plan.webhook.is_some() || matches!(request.record.webhook(), Ok(Some(_)));
    [names::SECRET_KEY].into_iter().chain(has_webhook.then_some(names::WEBHOOK_KEY))
}

/// The sources of a volume with the plan, the run's secret and these bundles.
pub fn inputs<'a>(request: &Request<'_>, bundles: impl IntoIterator<Item = &'a Bundle>) -> Vec<Value> {
    let name = names::launch(&request.plan.run_id, request.launch.number);
    let items: Value = secret_files(request).map(|key| json!({"key": key, "path": key})).collect();
    let own =
        [json!({"secret": {"name": names::plan(&name)}}), json!({"secret": {"name": name, "items": items}})];
    own.into_iter().chain(bundles.into_iter().flat_map(pieces)).collect()
}

pub fn pieces(bundle: &Bundle) -> impl Iterator<Item = Value> {
    let kind = if bundle.is_secret { "secret" } else { "configMap" };
    bundle.pieces.iter().map(move |piece| json!({kind: {"name": piece.name}}))
}

/// A pod that asks for almost nothing, has none of the run's volumes, and runs runyard with these arguments.
pub fn small(request: &Request<'_>, inputs: Vec<Value>, arguments: &[String]) -> Result<Value, Invalid> {
    let plan = request.plan;
    let image = KubernetesOptions::of(&plan.options).helper_image.or(plan.roles[0].image.clone());
    let mut pod = base(plan, &image.unwrap_or_default())?;
    // A patch may be what lets pods into this namespace, or names their user.
    patch(&mut pod, plan)?;
    let words = request.binary.command(Path::new(BIN_DIR)).into_iter().chain(arguments.iter().cloned());
    let main = &pod["spec"]["containers"][0];
    pod["spec"]["containers"] = json!([{ "name": CONTAINER, "image": main["image"],
        "imagePullPolicy": main["imagePullPolicy"],
        "securityContext": main["securityContext"],
        "command": after_joining(request, words),
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
        "volumeMounts": [
            {"name": "runyard-bin", "mountPath": BIN_DIR},
            {"name": "runyard-input", "mountPath": INPUT_DIR, "readOnly": true},
        ],
    }]);
    pod["spec"]["volumes"] = json!([{"name": "runyard-bin", "emptyDir": {}}, {"name": "runyard-input", "projected": {"sources": inputs}}]);
    let own = json!({"spec": {
        "initContainers": null,
        "automountServiceAccountToken": true,
        "terminationGracePeriodSeconds": 0,
        "nodeSelector": {ARCHITECTURE: architecture(request)?},
    }});
    merge(&mut pod, &own);
    Ok(pod)
}

/// Kubernetes would wait five minutes before it replaced the pods of a machine that has gone.
fn short_tolerations(pod: &Value) -> Value {
    let theirs = pod["spec"]["tolerations"].as_array().cloned().unwrap_or_default();
    let keys = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"].into_iter();
    let keys = keys.filter(|key| theirs.iter().all(|toleration| toleration["key"] != *key));
    let toleration = |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": LOST_MACHINE_SECONDS});
    Value::Array(theirs.iter().cloned().chain(keys.map(toleration)).collect())
}

/// A pod that has the output claim, and waits to be given commands.
pub fn helper(plan: &Plan, image: &str) -> Result<Value, Invalid> {
    let mut pod = base(plan, image)?;
    // A patch may be what lets pods into this namespace, or names their user.
    patch(&mut pod, plan)?;
    let main = &pod["spec"]["containers"][0];
    let on_claim = |mount: &&Value| mount["mountPath"] == CLAIM_DIR;
    let mounts: Vec<&Value> =
        main["volumeMounts"].as_array().into_iter().flatten().filter(on_claim).collect();
    let small = json!({"cpu": "500m", "memory": "256Mi"});
    pod["spec"]["containers"] = json!([{
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": main["imagePullPolicy"],
        "securityContext": main["securityContext"],
        "volumeMounts": mounts,
        "command": ["sh", "-c", "read line"],
        "stdin": true,
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": small},
    }]);
    let own = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": format!("{}-files-", plan.run_id), "labels": {names::PART: "helper"}},
        "spec": {
            "initContainers": null,
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 0,
            "activeDeadlineSeconds": HELPER_SECONDS,
        },
    });
    merge(&mut pod, &own);
    Ok(pod)
}

/// What all of a run's pods have in common.
pub fn base(plan: &Plan, image: &str) -> Result<Value, Invalid> {
    let options = KubernetesOptions::of(&plan.options);
    let (user, claim) = (settings::user(&plan.options)?, options.output_claim);
    let is_unprivileged = user.is_some_and(|(uid, _)| uid != 0);
    let tolerations =
        settings::mappings(&options.tolerations, "tolerations", "[{key: gpu, operator: Exists}]")?;
    let pull_secrets: Vec<Value> = options.pull_secrets.iter().map(|name| json!({"name": name})).collect();
    let pull_policy = options.pull_policy.map(|policy| match policy {
        PullPolicy::Always => "Always",
        PullPolicy::Never => "Never",
        PullPolicy::Missing => "IfNotPresent",
    });
    let group = user.filter(|_| claim.is_some() && is_unprivileged).map(|(_, gid)| gid);
    let own = json!({
        "metadata": {
            "labels": {names::MANAGED_BY: "runyard", names::RUN: plan.run_id, "sidecar.istio.io/inject": "false"},
            "annotations": {
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
                "karpenter.sh/do-not-disrupt": "true",
            },
        },
        "spec": {
            "restartPolicy": "Never",
            "enableServiceLinks": false,
            "serviceAccountName": options.service_account,
            "priorityClassName": options.priority_class,
            "nodeSelector": options.node_selector,
            "tolerations": (!tolerations.is_empty()).then_some(tolerations),
            "imagePullSecrets": (!pull_secrets.is_empty()).then_some(pull_secrets),
            "securityContext": {
                "runAsUser": user.map(|(uid, _)| uid),
                "runAsGroup": user.map(|(_, gid)| gid),
                "runAsNonRoot": is_unprivileged.then_some(true),
                "fsGroup": group,
                "fsGroupChangePolicy": group.map(|_| "OnRootMismatch"),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": CONTAINER,
                "image": image,
                "imagePullPolicy": pull_policy,
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "capabilities": is_unprivileged.then(|| json!({"drop": ["ALL"]})),
                },
            }],
        },
    });
    let mut pod = Value::Null;
    merge(&mut pod, &own);
    if let Some(claim) = claim {
        let source = json!({"name": OUTPUT_VOLUME, "persistentVolumeClaim": {"claimName": claim}});
        let mount = json!({"name": OUTPUT_VOLUME, "mountPath": CLAIM_DIR});
        add_volume(&mut pod, settings::Volume { source, mount });
    }
    Ok(pod)
}

fn add_volume(pod: &mut Value, settings::Volume { source, mount }: settings::Volume) {
    let push = |list: &mut Value, item| match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    };
    push(&mut pod["spec"]["volumes"], source);
    push(&mut pod["spec"]["containers"][0]["volumeMounts"], mount);
}

pub fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

fn mounts_of<'a>(pod: &'a mut Value, volume: &'a Value) -> impl Iterator<Item = &'a mut Value> {
    let lists = pod["spec"].as_object_mut().into_iter().flatten();
    let lists = lists.filter(|(key, _)| ["containers", "initContainers"].contains(&key.as_str()));
    let containers = lists.flat_map(|(_, list)| items(Some(list)));
    let mounts = containers.flat_map(|container| items(container.get_mut("volumeMounts")));
    mounts.filter(|mount| mount.is_object() && mount["name"] == volume["name"])
}

/// A pod that has one claim as two volumes never starts.
fn join_claims(pod: &mut Value) {
    let claim = |volume: &Value| volume.pointer("/persistentVolumeClaim/claimName").cloned();
    let mut kept: Vec<Value> = Vec::new();
    for mut volume in pod["spec"]["volumes"].as_array().cloned().unwrap_or_default() {
        let source = volume.get_mut("persistentVolumeClaim").and_then(Value::as_object_mut);
        // Another mount of the same claim may write.
        let is_read_only = source.and_then(|source| source.remove("readOnly")) == Some(true.into());
        let same = kept.iter().find(|other| claim(other).is_some() && claim(other) == claim(&volume));
        for mount in mounts_of(pod, &volume) {
            mount["name"] = same.unwrap_or(&volume)["name"].clone();
            if is_read_only {
                mount["readOnly"] = true.into();
            }
        }
        if same.is_none() {
            kept.push(volume);
        }
    }
    pod["spec"]["volumes"] = kept.into();
}

/// The kubelet gives the pod's `fsGroup` every file of a volume whose source is writable, however it is mounted.
fn protect_read_only(pod: &mut Value) {
    let mut volumes = pod["spec"]["volumes"].take();
    for volume in items(Some(&mut volumes)) {
        if mounts_of(pod, volume).all(|mount| mount["readOnly"] == true) {
            for kind in SHARED_SOURCES {
                if let Some(source) = volume.get_mut(kind).filter(|source| source.is_object()) {
                    source["readOnly"] = true.into();
                }
            }
        }
    }
    pod["spec"]["volumes"] = volumes;
}

/// `fsGroup` is meant for the output claim, and would change these too.
fn writes_to_other_volumes(pod: &Value) -> bool {
    let others = pod["spec"]["volumes"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|volume| volume["name"] != OUTPUT_VOLUME);
    others
        .flat_map(|volume| SHARED_SOURCES.map(|kind| volume.get(kind)))
        .flatten()
        .any(|source| source["readOnly"] != true)
}

pub fn patch(pod: &mut Value, plan: &Plan) -> Result<(), Invalid> {
    let patches =
        settings::mappings(&KubernetesOptions::of(&plan.options).pod_patch, "pod_patch", PATCH_EXAMPLE)?;
    patches.into_iter().try_for_each(|patch| apply_patch(pod, patch, "pod_patch"))
}

fn apply_patch(pod: &mut Value, patch: Map<String, Value>, option: &str) -> Result<(), Invalid> {
    let is_part =
        |(key, value): (&String, &Value)| ["metadata", "spec"].contains(&&**key) && value.is_object();
    let has_parts = patch.iter().all(is_part);
    merge(pod, &patch.into());
    let is_mapping = |key| pod["metadata"].get(key).is_none_or(Value::is_object);
    if !has_parts
        || !["labels", "annotations"].into_iter().all(is_mapping)
        || pod["spec"]["containers"][0]["name"] != CONTAINER
    {
        let help = format!(
            "give `metadata` or `spec`, like {PATCH_EXAMPLE}; the agent's container is `{CONTAINER}`"
        );
        return Err(refuse(option, "does not fit a pod template", &help));
    }
    Ok(())
}

/// Mappings merge by key, and null removes one. Items of a list merge by name, and the rest are added to it.
pub fn merge(target: &mut Value, patch: &Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                if value.is_null() {
                    target.remove(key);
                } else {
                    merge(target.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(target), Value::Array(patch)) if patch.iter().all(Value::is_object) => {
            for item in patch {
                // One volume may be mounted at several paths.
                let key = if item.get("mountPath").is_some() { "mountPath" } else { "name" };
                let same =
                    target.iter().position(|old| item.get(key).is_some() && old.get(key) == item.get(key));
                let place = same.unwrap_or_else(|| {
                    target.push(Value::Null);
                    target.len() - 1
                });
                merge(&mut target[place], item);
            }
        }
        (target, Value::Object(_)) => {
            *target = json!({});
            merge(target, patch);
        }
        (target, Value::Array(items)) if items.iter().all(Value::is_object) => {
            *target = json!([]);
            merge(target, patch);
        }
        (target, _) => *target = patch.clone(),
    }
}

/// The kubelet replaces `$(NAME)` in a command, and `$$` by `$`.
pub fn literal(words: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    words.into_iter().map(|word| word.as_ref().replace('$', "$$")).collect()
}

/// A container's command that joins the binary's pieces, and then runs these words.
pub fn after_joining(request: &Request<'_>, words: impl IntoIterator<Item = String>) -> Vec<String> {
    let script = join_script(request) + "exec \"$@\"";
    literal(["sh", "-ec", &script, "sh"].map(String::from).into_iter().chain(words))
}

fn join_script(request: &Request<'_>) -> String {
    let mut script = String::new();
    let unpack = if KubernetesOptions::of(&request.plan.options).compress { " | gzip -d" } else { "" };
    for (number, (name, _)) in request.binary.files().iter().enumerate() {
        let target = shell_line([format!("{BIN_DIR}/{name}")]);
        script += &format!("cat {INPUT_DIR}/{}.*{unpack} >{target}\n", bundle::agent_file(number));
    }
    script + &format!("chmod +x {BIN_DIR}/*\n")
}

fn agent_command(request: &Request<'_>, first_node: u32) -> Vec<String> {
    let mut command = request.binary.command(Path::new(BIN_DIR));
    command.extend([
        "agent".to_owned(),
        "--pod".to_owned(),
        format!("--launch={}", request.launch.number),
        format!("--tag={}", request.launch.tag),
        format!("--node={first_node}"),
        "--node-variable=JOB_COMPLETION_INDEX".to_owned(),
    ]);
    command.extend(RemoteOptions::of(&request.plan.options).interface.map(|name| format!("--listen={name}")));
    command.extend(request.stdin.then(|| runyard_backend::Stdin.attach_flag().to_owned()));
    command.extend(request.common_flags());
    command
}

/// The image has no passwd entry for the pod's user, and PyTorch asks for a name and a home.
pub fn identity() -> [Value; 2] {
    [json!({"name": "USER", "value": "runyard"}), json!({"name": "HOME", "value": HOME_DIR})]
}

/// The job's own variables reach workers through the plan.
fn variables(plan: &Plan, secret: &str) -> Result<Vec<Value>, Invalid> {
    let mut variables =
        vec![json!({"name": names::POD_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})];
    if settings::user(&plan.options)?.is_some_and(|(uid, _)| uid != 0) {
        variables.extend(identity());
    }
    for (number, name) in plan.secrets.iter().enumerate() {
        variables.retain(|variable| variable["name"] != **name);
        variables.push(
            json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": secret_key(number)}}}),
        );
    }
    Ok(variables)
}

fn resources(plan: &Plan, role: &RolePlan) -> Value {
    let amounts = amounts(plan, [(role, 1)].into_iter());
    json!({"requests": amounts, "limits": amounts})
}

/// What so many pods of each role ask for together.
pub fn amounts<'a>(plan: &Plan, pods: impl Iterator<Item = (&'a RolePlan, u32)> + Clone) -> Value {
    let total = |amount: fn(&Resources) -> Option<u64>| {
        let each = pods
            .clone()
            .filter_map(|(role, count)| Some(amount(&role.resources)?.saturating_mul(count.into())));
        each.reduce(u64::saturating_add)
    };
    let gpu =
        KubernetesOptions::of(&plan.options).gpu_resource.unwrap_or_else(|| "nvidia.com/gpu".to_owned());
    let amounts = [
        ("cpu", total(|each| Some(each.cpus?.thousandths().into())).map(|cpus| format!("{cpus}m"))),
        ("memory", total(|each| Some(each.memory?.0)).map(|bytes| bytes.to_string())),
        (&gpu, total(|each| Some(each.gpus?.rounded_up().into())).map(|gpus| gpus.to_string())),
    ];
    amounts.into_iter().filter_map(|(name, amount)| Some((name, amount?))).collect()
}

/// What Kubernetes calls the binary's CPU architecture.
pub fn architecture(request: &Request<'_>) -> Result<&'static str, Invalid> {
    let ours = match request.binary.architecture() {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    match KubernetesOptions::of(&request.plan.options).node_selector.unwrap_or_default().get(ARCHITECTURE) {
        Some(theirs) if theirs != ours => Err(Invalid::new(request.binary.mismatch(theirs))),
        _ => Ok(ours),
    }
}
