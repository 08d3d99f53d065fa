//! The sidecar's container and the holder's pod. Nothing here does I/O.

use std::path::Path;

use runyard_backend::Request;
use runyard_core::Invalid;
use serde_json::{Value, json};

use super::holder::{ADDRESS_VARIABLE, HELD_DIR};
use crate::api::names::{self, BIN_DIR, CONTAINER, INPUT_DIR, ROOT_DIR};
use crate::options::KubernetesOptions;
use crate::render::bundle::Bundle;
use crate::render::template::{self, merge};

pub const SIDECAR: &str = "runyard-files";
/// An annotation: the words that start runyard in the pod, as JSON.
pub(super) const PROGRAM: &str = "runyard/program";
/// The longest that a holder waits for its replacement.
const REPLACEMENT_SECONDS: u64 = 600;

fn program(request: &Request<'_>) -> Vec<String> {
    request.binary.command(Path::new(BIN_DIR))
}

fn from_pod(name: &str, field: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
}

/// For a node's pod that has been patched. A patch may have a container of the sidecar's name, which then wins.
pub fn add_sidecar(pod: &mut Value, request: &Request<'_>, first_node: u32) {
    let words = [
        "files".into(),
        "keep".into(),
        format!("--launch={}", request.launch.number),
        format!("--first-node={first_node}"),
    ];
    let words = program(request).into_iter().chain(words);
    // The agent's container may not have joined its own copy of the binary yet, or may fail to.
    let (command, bin) = match &KubernetesOptions::of(&request.plan.options).helper_image {
        Some(_) => (template::literal(words), "runyard-bin"),
        None => (template::after_joining(request, words), "runyard-files-bin"),
    };
    let main = &pod["spec"]["containers"][0];
    // A quota that demands an amount of one container demands it of all. Otherwise a LimitRange's default is right.
    let amounts = |cpu: &str, memory: &str| {
        let is_stated =
            |name: &str| ["requests", "limits"].iter().any(|side| !main["resources"][side][name].is_null());
        json!({"cpu": is_stated("cpu").then_some(cpu), "memory": is_stated("memory").then_some(memory)})
    };
    let own = json!({
        "name": SIDECAR,
        "image": main["image"],
        "imagePullPolicy": main["imagePullPolicy"],
        "securityContext": main["securityContext"],
        "command": command,
        "env": [from_pod(names::POD_VARIABLE, "metadata.name")],
        "resources": {"requests": amounts("10m", "32Mi"), "limits": amounts("1", "256Mi")},
        "volumeMounts": [
            {"name": "runyard", "mountPath": ROOT_DIR},
            {"name": bin, "mountPath": BIN_DIR},
            {"name": "runyard-input", "mountPath": INPUT_DIR, "readOnly": true},
        ],
    });
    let theirs =
        pod["spec"]["containers"].as_array().into_iter().flatten().find(|other| other["name"] == SIDECAR);
    let patch = json!({
        "metadata": {"annotations": {
            PROGRAM: json!(program(request)).to_string(),
            "kubectl.kubernetes.io/default-container": main["name"],
        }},
        "spec": {"containers": Vec::from_iter([&own].into_iter().chain(theirs)), "volumes": [{"name": bin, "emptyDir": {}}]},
    });
    merge(pod, &patch);
}

/// The spec of the holder's Job.
pub fn holder(request: &Request<'_>, agent: Option<&Bundle>) -> Result<Value, Invalid> {
    let words = ["files".into(), "hold".into(), format!("--launch={}", request.launch.number)];
    let mut pod = template::small(request, template::inputs(request, agent), &words)?;
    let own = json!({
        "metadata": {"labels": {names::PART: "holder"}, "annotations": {PROGRAM: json!(program(request)).to_string()}},
        "spec": {
            "terminationGracePeriodSeconds": REPLACEMENT_SECONDS,
            "volumes": [{"name": "runyard-held", "emptyDir": {}}],
            "containers": [{
                "name": CONTAINER,
                "env": [from_pod(names::POD_VARIABLE, "metadata.name"), from_pod(ADDRESS_VARIABLE, "status.podIP")],
                "volumeMounts": [{"name": "runyard-held", "mountPath": HELD_DIR}],
            }],
        },
    });
    merge(&mut pod, &own);
    Ok(json!({"parallelism": 0, "completions": 1, "backoffLimit": i32::MAX, "template": pod}))
}
