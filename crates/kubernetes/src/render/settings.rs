//! The backend's options.

use std::path::Path;

use indexmap::IndexMap;
use runyard_backend::options::{self, Kind, OptionSpec};
use runyard_core::job::Options;
use runyard_core::{Invalid, Plan};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::names::ROOT_DIR;

pub fn specs() -> Vec<OptionSpec> {
    let text = |name, help| OptionSpec::new(name, Kind::Text, help);
    vec![
        text("context", "The kubeconfig's context, in place of the current one"),
        text("namespace", "The namespace, in place of the context's"),
        text(
            "output_claim",
            "A PersistentVolumeClaim that holds the files that workers write, and a copy of the logs",
        ),
        OptionSpec::new("claims", Kind::List, "More claims to mount, each as NAME:PATH or NAME:PATH:ro"),
        OptionSpec::new("volumes", Kind::Yaml, "A list of pod volumes, each with a mountPath"),
        OptionSpec::new("node_selector", Kind::Map, "Labels that nodes must have"),
        OptionSpec::new("tolerations", Kind::Yaml, "A list of tolerations, as in a pod"),
        text("service_account", "A service account for the pods, in place of one that is made for the run"),
        text("priority_class", "The pods' priority class"),
        OptionSpec::new("pull_secrets", Kind::List, "Secrets with which to pull the image"),
        text("pull_policy", "When to pull the image").choices(&["always", "missing", "never"]),
        text("queue", "A Kueue local queue"),
        text("gpu_resource", "What the cluster calls a GPU").default("nvidia.com/gpu"),
        text("user", "Who the pods run as: UID, UID:GID, or `image` for the image's own user")
            .default("1000"),
        text("helper_image", "An image with sh and the usual tools, for a job whose image has none"),
        OptionSpec::new("compress", Kind::Flag, "Send the agent compressed, which takes gzip in the image")
            .default("true"),
        OptionSpec::new(
            "samples",
            Kind::Flag,
            "Put samples of resource use in the pods' logs, for top and report",
        )
        .default("true"),
        OptionSpec::new("pod_patch", Kind::Yaml, "Merged into the pod template, with lists merged by name"),
        OptionSpec::new("roles", Kind::Yaml, "By role: its own pod_patch, job_metadata and container name"),
        OptionSpec::new(
            "pod_group",
            Kind::Yaml,
            "A PodGroup for all pods: coscheduling or volcano, with its spec",
        ),
        OptionSpec::new(
            "new_claims",
            Kind::Yaml,
            "A list of claims to make if they are missing. They are kept",
        ),
        OptionSpec::new(
            "keep",
            Kind::Duration,
            "How long the cluster keeps the pods and files of an ended run that nobody asks about",
        )
        .default("7d"),
        // The cluster's database holds it.
        OptionSpec::new("snapshot_limit", Kind::Size, "The largest code snapshot to take").default("32MiB"),
    ]
}

pub fn refuse(option: &str, problem: &str, help: &str) -> Invalid {
    Invalid::new(format!("the kubernetes option `{option}` {problem}"))
        .help(help)
        .at(option)
        .at("kubernetes")
        .at("options")
}

/// The user and group ids, or none for the image's own.
pub fn user(options: &Options) -> Result<Option<(u32, u32)>, Invalid> {
    let Some(user) = options::text(options, "user").filter(|user| *user != "image") else { return Ok(None) };
    let (uid, gid) = user.split_once(':').unwrap_or((user, user));
    let wrong = || refuse("user", &format!("cannot be `{user}`"), "write UID, UID:GID or `image`");
    uid.parse().ok().zip(gid.parse().ok()).map(Some).ok_or_else(wrong)
}

/// An option that is a list of mappings. One mapping alone is taken as a list of one.
pub fn mappings(options: &Options, name: &str, example: &str) -> Result<Vec<Map<String, Value>>, Invalid> {
    let items = match options.get(name) {
        None | Some(Value::Null) => &[],
        Some(Value::Array(items)) => &items[..],
        Some(item) => std::slice::from_ref(item),
    };
    let mappings = items.iter().map(|item| item.as_object().cloned()).collect::<Option<_>>();
    mappings.ok_or_else(|| refuse(name, "has the wrong form", &format!("write it like {example}")))
}

/// One role's entry in the `roles` option.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RoleSettings {
    /// Applied before the run's own.
    pub pod_patch: Map<String, Value>,
    pub job_metadata: Map<String, Value>,
    /// What the agent's container is called once it has been patched.
    pub container: Option<String>,
}

pub fn role(plan: &Plan, name: &str) -> Result<RoleSettings, Invalid> {
    let example = "write it like {ROLE: {pod_patch: {spec: {schedulerName: volcano}}}}";
    let mut roles: IndexMap<String, RoleSettings> = match plan.options.get("roles") {
        None | Some(Value::Null) => IndexMap::new(),
        Some(roles) => Deserialize::deserialize(roles)
            .map_err(|error| refuse("roles", &format!("has the wrong form: {error}"), example))?,
    };
    let known = || plan.roles.iter().map(|role| role.name.as_str());
    match roles.keys().find(|given| known().all(|role| role != *given)) {
        Some(other) => {
            Err(Invalid::unknown("role", other, known()).at(other).at("roles").at("kubernetes").at("options"))
        }
        None => Ok(roles.swap_remove(name).unwrap_or_default()),
    }
}

/// A pod's volume, and where its container has it.
pub struct Volume {
    pub source: Value,
    pub mount: Value,
}

/// The job's mounts, and the `claims` and `volumes` options.
pub fn volumes(plan: &Plan) -> Result<Vec<Volume>, Invalid> {
    let mut volumes = Vec::new();
    for mount in &plan.mounts {
        volumes.push(Volume {
            source: json!({"hostPath": {"path": mount.source}}),
            mount: json!({"mountPath": mount.target, "readOnly": mount.read_only}),
        });
    }
    for claim in options::list(&plan.options, "claims") {
        let mount: runyard_core::job::Mount = claim.parse().map_err(|_| {
            refuse("claims", &format!("cannot hold `{claim}`"), "write NAME:/PATH or NAME:/PATH:ro")
        })?;
        volumes.push(Volume {
            source: json!({"persistentVolumeClaim": {"claimName": mount.source}}),
            mount: json!({"mountPath": mount.target, "readOnly": mount.read_only}),
        });
    }
    let example = "[{mountPath: /data, nfs: {server: files, path: /data}}]";
    for mut source in mappings(&plan.options, "volumes", example)? {
        let take = |key| source.remove_entry(key);
        let mount: Value = ["mountPath", "subPath", "readOnly"].into_iter().filter_map(take).collect();
        if !mount["mountPath"].is_string() {
            return Err(refuse(
                "volumes",
                "has a volume with no mountPath",
                &format!("write it like {example}"),
            ));
        }
        volumes.push(Volume { source: source.into(), mount });
    }
    for (number, Volume { source, mount }) in volumes.iter_mut().enumerate() {
        if let Some(path) = mount["mountPath"].as_str().filter(|path| Path::new(path) == Path::new(ROOT_DIR))
        {
            return Err(Invalid::new(format!("{path} is runyard's own folder in a pod"))
                .help("mount it at another path"));
        }
        let name = source.get("name").cloned().unwrap_or_else(|| format!("volume-{number}").into());
        (source["name"], mount["name"]) = (name.clone(), name);
    }
    Ok(volumes)
}
